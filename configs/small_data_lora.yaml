# A few hundred rows of your own with LoRA, and a fifth held out for `tune eval`.
#
#   tune run full_finetune_distributed --config small_data_lora
#
# Add dataset.path=FILE, and afterwards run: tune eval runs/small_data_lora
# For a model of a billion parameters or more, add model.path=MODEL optimizer.lr=3e-4.
extends: small_data
output_dir: runs/small_data_lora

lora:
  rank: 16
optimizer:
  lr: 1.5e-3
