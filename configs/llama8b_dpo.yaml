# DPO of Llama 3.1 8B Instruct on 4 GPUs, as FSDP 4.
#
#   tune run --nproc_per_node 4 dpo --config llama8b_dpo
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own pairs, add dataset.path=FILE.
extends: bases/pairs
output_dir: runs/llama8b_dpo

model:
  path: meta-llama/Llama-3.1-8B-Instruct
enable_activation_checkpointing: true
