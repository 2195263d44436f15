# Llama 3.1 8B Instruct with LoRA, trained to be quantised to 4-bit weights and 8-bit inputs, on one GPU.
#
#   tune run full_finetune_distributed --config llama8b_qat_lora
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: llama8b_lora
output_dir: runs/llama8b_qat_lora

qat:
  weight_bits: 4
  group_size: 32
  int8_activations: true
