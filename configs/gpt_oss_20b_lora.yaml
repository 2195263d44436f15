# gpt-oss-20b with LoRA, on one GPU.
#
#   tune run --nproc_per_node 1 full_finetune_distributed --config gpt_oss_20b_lora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 1 --gpu-memory 80GiB --config gpt_oss_20b_lora
#
# For your own data, add dataset.path=FILE.
extends: gpt_oss_20b
output_dir: runs/gpt_oss_20b_lora

expert_parallel_dim: 1
lora:
  rank: 8
optimizer:
  lr: 2e-4
