# gpt-oss-20b on 8 GPUs, which share out the experts. Its MXFP4 weights are trained and exported as floats.
#
#   tune run --nproc_per_node 8 full_finetune_distributed --config gpt_oss_20b
#
# It is planned for this hardware:
#
#   tune plan --nproc_per_node 8 --gpu-memory 80GiB --config gpt_oss_20b
#
# For your own data, add dataset.path=FILE.
extends: bases/chat
output_dir: runs/gpt_oss_20b

model:
  path: openai/gpt-oss-20b
expert_parallel_dim: 8
enable_activation_checkpointing: true
