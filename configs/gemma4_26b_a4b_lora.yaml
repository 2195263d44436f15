# Gemma 4 26B-A4B with LoRA on 2 GPUs, which share out the experts.
#
#   tune run --nproc_per_node 2 full_finetune_distributed --config gemma4_26b_a4b_lora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 2 --gpu-memory 80GiB --config gemma4_26b_a4b_lora
#
# For your own data, add dataset.path=FILE.
extends: gemma4_26b_a4b
output_dir: runs/gemma4_26b_a4b_lora

expert_parallel_dim: 2
lora:
  rank: 8
optimizer:
  lr: 2e-4
