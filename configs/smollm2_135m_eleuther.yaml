# SmolLM2 135M Instruct on the first rows of two of lm-eval's tasks. It needs the extra `lm-eval`.
#
#   tune run eleuther_eval --config smollm2_135m_eleuther
#
# For whole tasks, add limit=null. For your own model, add model.path=FOLDER.
extends: smollm2_135m
output_dir: runs/smollm2_135m_eleuther

tasks: [arc_easy, hellaswag]
limit: 200
