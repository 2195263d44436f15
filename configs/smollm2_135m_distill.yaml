# SmolLM2 360M Instruct distilled into the 135M on a CPU or one GPU, with no login.
#
#   tune run distill --config smollm2_135m_distill
#
# For your own data, add dataset.path=FILE. For a short try on a CPU, add max_steps=10.
extends: smollm2_135m
output_dir: runs/smollm2_135m_distill

teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
kd_ratio: 0.5
