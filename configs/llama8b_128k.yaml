# Llama 3.1 8B Instruct on rows of up to 128k tokens, on 8 GPUs, as CP 8.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config llama8b_128k
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --gpu-memory 80GiB --config llama8b_128k
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: llama8b
output_dir: runs/llama8b_128k

tokenizer:
  max_seq_len: 131072
global_batch_size: 8
context_parallel_dim: 8 # these ranks shard the weights too
