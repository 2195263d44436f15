# GRPO of SmolLM2 135M Instruct in minutes on a CPU: it learns to call a tool, and stops making answers up.
#
#   tune run grpo --config smollm2_135m_tools
#
# The rows and the tool are in tuner/examples/rooms.py. Tools need: pip install ".[transformers]"
output_dir: runs/smollm2_135m_tools

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer:
  chat_template: chatml  # the model's own has no tools
dataset:
  _component_: tuner.examples.rooms.rows
dataset_val:
  fraction: 0.15
  group_by: person  # so that remembering a room does not help
grpo:
  rewards: [final_number]
  tools: [tuner.examples.rooms.room]
  max_turns: 2
  max_new_tokens: 56
  temperature: 0.8

lora:
  rank: 16
global_batch_size: 4
max_steps: 8
run_val_every_n_steps: 4
optimizer:
  lr: 5e-4
lr_scheduler:
  name: constant
