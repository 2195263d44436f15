# Llama 3.2 1B Instruct on one GPU.
#
#   tune run full_finetune_distributed --config llama1b
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/llama1b

model:
  path: meta-llama/Llama-3.2-1B-Instruct
