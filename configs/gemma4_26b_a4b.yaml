# Gemma 4 26B-A4B on 8 GPUs, which share out the experts.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config gemma4_26b_a4b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --gpu-memory 80GiB --config gemma4_26b_a4b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/gemma4_26b_a4b

model:
  path: google/gemma-4-26B-A4B-it
expert_parallel_dim: 8
enable_activation_checkpointing: true
