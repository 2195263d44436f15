# Llama 3.1 8B Instruct with QLoRA, on one GPU.
#
#   tune run full_finetune_distributed --config llama8b_qlora
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: llama8b_lora
output_dir: runs/llama8b_qlora

lora:
  quantize_base: true
