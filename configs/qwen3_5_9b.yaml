# Qwen3.5 9B on 4 GPUs, as FSDP 4.
#
#   tune run --nproc_per_node 4 full_finetune_distributed --config qwen3_5_9b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 4 --gpu-memory 80GiB --config qwen3_5_9b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/qwen3_5_9b

model:
  path: Qwen/Qwen3.5-9B
enable_activation_checkpointing: true
