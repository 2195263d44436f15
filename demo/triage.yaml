# Teach SmolLM2 which team a message is for. `python demo/triage.py triage.xlsx` writes the rows.
extends: small_data_lora
output_dir: runs/triage

dataset:
  path: triage.xlsx
  system_prompt: "Name the team: shipping, billing, repairs or returns."
dataset_val:
  fraction: 0.15
epochs: 1
max_new_tokens: 8
