# SmolLM2 135M Instruct with LoRA, on a CPU or one GPU, with no login.
#
#   tune run full_finetune_distributed --config smollm2_135m_lora
#
# For your own data, add dataset.path=FILE. For DoRA, add lora.use_dora=true.
extends: smollm2_135m
output_dir: runs/smollm2_135m_lora

lora:
  rank: 16
optimizer:
  lr: 5e-4
