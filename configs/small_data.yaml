# A few hundred rows of your own, with a fifth held out for `tune eval`. SmolLM2 135M, on a CPU or one GPU.
#
#   tune run full_finetune_distributed --config small_data
#
# Add dataset.path=FILE, and afterwards run: tune eval runs/small_data
# For a model of a billion parameters or more, add model.path=MODEL optimizer.lr=2e-5.
extends: smollm2_135m
output_dir: runs/small_data

dataset_test:
  fraction: 0.2

# What teaches is the number of steps: 160 rows make 60 here, and 5 at the defaults.
global_batch_size: 8
epochs: 3
optimizer:
  lr: 3e-4
lr_scheduler:
  warmup_steps: 4
