# Qwen3.5 35B-A3B with LoRA on 4 GPUs, which share out the experts.
#
#   tune run --nproc_per_node 4 full_finetune_distributed --config qwen3_5_35b_a3b_lora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 4 --gpu-memory 80GiB --config qwen3_5_35b_a3b_lora
#
# For your own data, add dataset.path=FILE.
extends: qwen3_5_35b_a3b
output_dir: runs/qwen3_5_35b_a3b_lora

expert_parallel_dim: 4
lora:
  rank: 8
optimizer:
  lr: 2e-4
