# Qwen3.5 35B-A3B on 16 GPUs of two nodes, as FSDP 16. Each node shares out the experts among its 8.
#
#   tune run --nproc_per_node 8 --nnodes 2 --rdzv_backend c10d --rdzv_endpoint HOST:PORT --config qwen3_5_35b_a3b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --nnodes 2 --gpu-memory 80GiB --config qwen3_5_35b_a3b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/qwen3_5_35b_a3b # on a file system that both nodes share

model:
  path: Qwen/Qwen3.5-35B-A3B
expert_parallel_dim: 8
enable_activation_checkpointing: true
