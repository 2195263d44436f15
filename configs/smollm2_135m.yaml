# SmolLM2 135M Instruct on a CPU or one GPU, with no login.
#
#   tune run full_finetune_distributed --config smollm2_135m
#
# For your own data, add dataset.path=FILE. For a short try on a CPU, add max_steps=10.
extends: bases/chat
output_dir: runs/smollm2_135m

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer:
  max_seq_len: 2048
global_batch_size: 8
optimizer:
  lr: 1e-4
