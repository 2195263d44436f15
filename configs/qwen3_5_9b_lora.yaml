# Qwen3.5 9B with LoRA, on one GPU.
#
#   tune run --nproc_per_node 1 full_finetune_distributed --config qwen3_5_9b_lora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 1 --gpu-memory 80GiB --config qwen3_5_9b_lora
#
# For your own data, add dataset.path=FILE.
extends: qwen3_5_9b
output_dir: runs/qwen3_5_9b_lora

lora:
  rank: 16
optimizer:
  lr: 2e-4
