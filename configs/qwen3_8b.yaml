# Qwen3 8B on 4 GPUs, as FSDP 4.
#
#   tune run --nproc_per_node 4 full_finetune_distributed --config qwen3_8b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/qwen3_8b

model:
  path: Qwen/Qwen3-8B
enable_activation_checkpointing: true
