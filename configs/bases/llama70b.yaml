# What the 70B configs share. They differ only in layout, so they train the same.
extends: bases/chat

model:
  path: meta-llama/Llama-3.3-70B-Instruct
optimizer:
  _component_: torchao.optim.AdamW8bit
  lr: 1e-5

dtype: bf16
enable_activation_checkpointing: true
micro_batch_tokens: 4096
fsdp_cpu_offload: false
