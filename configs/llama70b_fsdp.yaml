# Llama 3.3 70B Instruct on 8 GPUs, as FSDP 8.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config llama70b_fsdp
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --gpu-memory 80GiB --config llama70b_fsdp
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/llama70b
output_dir: runs/llama70b_fsdp

optimizer:
  _component_: torchao.optim.AdamW8bit # else weights, gradients and state alone take 66 GiB a rank
