# Qwen3 30B-A3B with LoRA, on one GPU.
#
#   tune run --nproc_per_node 1 full_finetune_distributed --config qwen3_30b_a3b_lora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 1 --gpu-memory 80GiB --config qwen3_30b_a3b_lora
#
# For your own data, add dataset.path=FILE.
extends: qwen3_30b_a3b
output_dir: runs/qwen3_30b_a3b_lora

expert_parallel_dim: 1
lora:
  rank: 8
optimizer:
  lr: 2e-4
