# Chat with SmolLM2 135M Instruct in the terminal.
#
#   tune run generate --config smollm2_135m_generate
#
# For one answer, add prompt=TEXT; for many, prompt.path=FILE. For your own model, add model.path=FOLDER.
extends: smollm2_135m
output_dir: runs/smollm2_135m_generate

prompt:
  user: null
max_new_tokens: 300
temperature: 0.6
top_p: 0.9
