# Llama 3.1 405B Instruct on 16 nodes of 8 GPUs, as pipeline 4 x FSDP 4 x TP 8.
#
#   tune run --nproc_per_node 8 --nnodes 16 --rdzv_backend c10d --rdzv_endpoint HOST:PORT --config llama405b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --nnodes 16 --gpu-memory 80GiB --config llama405b
#
# Run that first command on every node, or use the job script: `tune cp slurm job.sbatch`.
# The model is gated: accept its licence on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/llama405b # on a file system that every node shares

model:
  path: meta-llama/Llama-3.1-405B-Instruct
optimizer:
  lr: 1e-5
global_batch_size: 128 # 32 micro-batches keep a pipeline of 4 busy

tensor_parallel_dim: 8 # within a node
sequence_parallel: true
pipeline_parallel_dim: 4
enable_activation_checkpointing: true
micro_batch_tokens: 4096
