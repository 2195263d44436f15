# Llama 3.3 70B Instruct on 8 GPUs, as TP 2 x FSDP 4 with no CPU offload.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config llama70b_tp2
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --gpu-memory 80GiB --config llama70b_tp2
#
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/llama70b
output_dir: runs/llama70b_tp2

optimizer:
  _component_: torchao.optim.AdamW8bit # else weights, gradients and state alone take 66 GiB a rank

tensor_parallel_dim: 2
data_parallel_shard_dim: -1 # the ranks left: 4 of 8
tensor_parallel_plan:
  model.embed_tokens: vocab
  model.layers.*.self_attn.q_proj: colwise
  model.layers.*.self_attn.k_proj: colwise
  model.layers.*.self_attn.v_proj: colwise
  model.layers.*.self_attn.o_proj: rowwise
  model.layers.*.mlp.gate_proj: colwise
  model.layers.*.mlp.up_proj: colwise
  model.layers.*.mlp.down_proj: rowwise
  lm_head: vocab
