# Teach SmolVLM a rule about pictures, on a CPU.
#
#   python demo/parcels.py parcel_labels
#   tune run --config demo/parcels.yaml
#   tune eval runs/parcels
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: runs/parcels

dataset:
  path: parcel_labels/train.csv
dataset_test:
  path: parcel_labels/test.csv
vision:
  processor:
    do_image_splitting: false  # one tile a picture

global_batch_size: 6  # two pictures
epochs: 4
optimizer:
  lr: 1e-4
lr_scheduler:
  warmup_steps: 4
eval:
  scorer: demo.parcels.same_last_word
max_new_tokens: 16
save_at_end: false
