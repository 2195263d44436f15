# Mistral 7B Instruct v0.3 on 4 GPUs, as FSDP 4.
#
#   tune run --nproc_per_node 4 full_finetune_distributed --config mistral7b
#
# If the hub asks you to accept its terms, do so, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/mistral7b

model:
  path: mistralai/Mistral-7B-Instruct-v0.3
enable_activation_checkpointing: true
