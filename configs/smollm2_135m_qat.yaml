# SmolLM2 135M Instruct, trained to be quantised to 4 bits, on a CPU or one GPU.
#
#   tune run full_finetune_distributed --config smollm2_135m_qat
#   tune run quantize --config smollm2_135m_qat
#
# For your own data, add dataset.path=FILE. To train adapters alone, add lora.rank=16 optimizer.lr=5e-4.
extends: smollm2_135m
output_dir: runs/smollm2_135m_qat

qat:
  weight_bits: 4
  group_size: 32
