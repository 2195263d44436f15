# Gemma 3 1B Instruct on one GPU.
#
#   tune run full_finetune_distributed --config gemma3_1b
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/gemma3_1b

model:
  path: google/gemma-3-1b-it
