# Llama 3.1 8B Instruct with DoRA, on one GPU.
#
#   tune run full_finetune_distributed --config llama8b_dora
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: llama8b_lora
output_dir: runs/llama8b_dora

lora:
  use_dora: true
