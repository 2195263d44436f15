# What the DPO configs share: a public set of preference pairs, and one pass over it.

# Only the path is set, so that dataset.path=YOUR_FILE is the whole change.
dataset:
  path: trl-lib/ultrafeedback_binarized
tokenizer:
  max_seq_len: 2048
dpo:
  beta: 0.1

epochs: 1
global_batch_size: 32
optimizer:
  _component_: torch.optim.AdamW
  lr: 5e-7
lr_scheduler:
  name: cosine
