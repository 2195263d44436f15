# Llama 3.1 8B Instruct on 4 GPUs, as FSDP 4.
#
#   tune run --nproc_per_node 4 full_finetune_distributed --config llama8b
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/llama8b

model:
  path: meta-llama/Llama-3.1-8B-Instruct
enable_activation_checkpointing: true
