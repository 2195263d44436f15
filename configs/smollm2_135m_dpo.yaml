# DPO of SmolLM2 135M Instruct on a CPU or one GPU, with no login.
#
#   tune run dpo --config smollm2_135m_dpo
#
# For your own pairs, add dataset.path=FILE. For a short try on a CPU, add max_steps=10.
extends: bases/pairs
output_dir: runs/smollm2_135m_dpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer:
  max_seq_len: 1024
global_batch_size: 8
optimizer:
  lr: 5e-6
