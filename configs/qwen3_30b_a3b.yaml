# Qwen3 30B-A3B on 8 GPUs, which share out the experts.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config qwen3_30b_a3b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --gpu-memory 80GiB --config qwen3_30b_a3b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/qwen3_30b_a3b

model:
  path: Qwen/Qwen3-30B-A3B
expert_parallel_dim: 8
enable_activation_checkpointing: true
