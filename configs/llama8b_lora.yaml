# Llama 3.1 8B Instruct with LoRA, on one GPU.
#
#   tune run full_finetune_distributed --config llama8b_lora
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: llama8b
output_dir: runs/llama8b_lora

lora:
  rank: 16
optimizer:
  lr: 2e-4
