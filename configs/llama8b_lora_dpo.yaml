# DPO of Llama 3.1 8B Instruct with LoRA, on one GPU.
#
#   tune run dpo --config llama8b_lora_dpo
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own pairs, add dataset.path=FILE.
extends: bases/pairs
output_dir: runs/llama8b_lora_dpo

model:
  path: meta-llama/Llama-3.1-8B-Instruct
lora:
  rank: 16
optimizer:
  lr: 5e-6
enable_activation_checkpointing: true
