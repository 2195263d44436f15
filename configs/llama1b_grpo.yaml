# GRPO of Llama 3.2 1B Instruct on GSM8K, on 2 GPUs, as FSDP 2. A completion's reward is 1 if its result is right.
#
#   tune run --nproc_per_node 2 grpo --config llama1b_grpo
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own task, add dataset.path=FILE dataset.name=null, and name your function in grpo.rewards.
output_dir: runs/llama1b_grpo

model:
  path: meta-llama/Llama-3.2-1B-Instruct
dataset:
  path: openai/gsm8k
  name: main
  system_prompt: "Solve the problem step by step. End with a line of the form `#### NUMBER`."
dataset_val:
  fraction: 0.05
tokenizer:
  max_seq_len: 1024

grpo:
  rewards: [final_number]
  group_size: 8
  max_new_tokens: 512

epochs: 1
global_batch_size: 32
optimizer:
  lr: 1e-6
lr_scheduler:
  name: constant
run_val_every_n_steps: 25
