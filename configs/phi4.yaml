# Phi-4 (14B) on 8 GPUs, as FSDP 8.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config phi4
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/phi4

model:
  path: microsoft/phi-4
enable_activation_checkpointing: true
