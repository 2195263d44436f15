# Gemma 4 E4B on 4 GPUs, as FSDP 4. Its towers for images and sound are exported unchanged.
#
#   tune run --nproc_per_node 4 full_finetune_distributed --config gemma4_e4b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 4 --gpu-memory 80GiB --config gemma4_e4b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/gemma4_e4b

model:
  path: google/gemma-4-E4B-it
enable_activation_checkpointing: true
