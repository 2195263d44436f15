# Teach SmolLM2 to route support tickets. `make demo` writes the rows, runs this on 2 processes, and scores it.
extends: small_data
output_dir: runs/tickets

dataset:
  path: demo/tickets.csv
  system_prompt: Route the ticket. Answer in JSON, with its team, priority and order.
epochs: 2
device: cpu
save_at_end: false
