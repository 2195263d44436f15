# What the bundled configs share: a public set of conversations, and one pass over it.

# Only the path is set, so that dataset.path=YOUR_FILE is the whole change.
dataset:
  path: trl-lib/Capybara
tokenizer:
  max_seq_len: 4096

epochs: 1
global_batch_size: 32
optimizer:
  _component_: torch.optim.AdamW
  lr: 2e-5
lr_scheduler:
  name: cosine
