# Granite 3.1 1B-A400M with LoRA on its attention and experts, on a CPU or one GPU, with no login.
#
#   tune run full_finetune_distributed --config granite_1b_a400m_lora
#
# For your own data, add dataset.path=FILE. For a short try on a CPU, add max_steps=10.
extends: bases/chat
output_dir: runs/granite_1b_a400m_lora

model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
tokenizer:
  max_seq_len: 2048
global_batch_size: 8
lora:
  rank: 8
optimizer:
  lr: 2e-4
