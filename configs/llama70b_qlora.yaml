# Llama 3.3 70B Instruct with QLoRA on 2 GPUs, as FSDP 2.
#
#   tune run --nproc_per_node 2 full_finetune_distributed --config llama70b_qlora
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 2 --gpu-memory 80GiB --config llama70b_qlora
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: llama70b_lora
output_dir: runs/llama70b_qlora

lora:
  quantize_base: true
