# Llama 3.1 8B Instruct distilled into Llama 3.2 1B Instruct on 2 GPUs, as FSDP 2.
#
#   tune run --nproc_per_node 2 distill --config llama1b_distill
#
# Both models are gated: accept their licences on the hub, then run `hf auth login`.
# For your own data, add dataset.path=FILE. To train adapters alone, add lora.rank=16 optimizer.lr=2e-4.
extends: bases/chat
output_dir: runs/llama1b_distill

model:
  path: meta-llama/Llama-3.2-1B-Instruct
teacher:
  path: meta-llama/Llama-3.1-8B-Instruct
kd_ratio: 0.5
