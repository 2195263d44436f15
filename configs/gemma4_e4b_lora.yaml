# Gemma 4 E4B with LoRA, on one GPU.
#
#   tune run --nproc_per_node 1 full_finetune_distributed --config gemma4_e4b_lora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 1 --gpu-memory 80GiB --config gemma4_e4b_lora
#
# For your own data, add dataset.path=FILE.
extends: gemma4_e4b
output_dir: runs/gemma4_e4b_lora

lora:
  rank: 16
optimizer:
  lr: 2e-4
