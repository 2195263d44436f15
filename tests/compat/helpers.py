"""A small config in torchtune's format, and `tune` called in this process."""

import json
import logging
from typing import NamedTuple

from tuner.cli.arguments import config_from
from tuner.cli.main import main

CONFIG = """\
output_dir: run
model:
  _component_: torchtune.models.llama3_2.lora_llama3_2_1b
  lora_attn_modules: [q_proj, output_proj]
  lora_rank: 2
tokenizer:
  _component_: torchtune.models.qwen2_5.qwen2_5_tokenizer
  path: ${checkpointer.checkpoint_dir}/vocab.json
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: MODEL
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
  model_type: LLAMA3_2
dataset:
  _component_: torchtune.datasets.instruct_dataset
  source: json
  data_files: rows.jsonl
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-2
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss
resume_from_checkpoint: False
batch_size: 2
gradient_accumulation_steps: 2
epochs: 1
shuffle: False
device: cpu
dtype: fp32
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


def tune(capsys, *arguments):
    capsys.readouterr()
    return Result(main(list(map(str, arguments))), *capsys.readouterr())


def translated(config, *overrides):
    """The Config, and the notices given on the way."""
    from argparse import Namespace

    notices = []
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("tuner").addHandler(handler)
    try:
        cfg = config_from(Namespace(config=str(config), overrides=list(overrides)), needs_model=False)
    finally:
        logging.getLogger("tuner").removeHandler(handler)
    return cfg, "\n".join(notices)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics(folder):
    return [json.loads(line) for line in (folder / "logs" / "metrics.jsonl").read_text().splitlines()]
