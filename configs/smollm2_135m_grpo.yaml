# GRPO of SmolLM2 135M Instruct in minutes on a CPU: it learns where a traveller changed planes.
#
#   tune run grpo --config smollm2_135m_grpo
#
# The rows and the reward are in tuner/examples/flights.py.
output_dir: runs/smollm2_135m_grpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset:
  _component_: tuner.examples.flights.rows
  system_prompt: Answer briefly.
dataset_val:
  fraction: 0.1
grpo:
  rewards: [tuner.examples.flights.right_city]
  max_new_tokens: 12

lora:
  rank: 16
global_batch_size: 4
max_steps: 20
run_val_every_n_steps: 5
optimizer:
  lr: 5e-4
lr_scheduler:
  name: constant
