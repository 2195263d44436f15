"""torchtune's half of parity.py, which starts this in torchtune's own environment: JOBS_FILE."""

import json
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchtune
from omegaconf import OmegaConf
from torchtune import config

IGNORED = -100


def tokens(cfg: Any) -> list[dict[str, list[int]]]:
    tokenizer = config.instantiate(cfg.tokenizer)
    if "phi4" in cfg.tokenizer._component_:  # without this, no answer gets its end token
        tokenizer.tokenize_messages = partial(tokenizer.tokenize_messages, add_eos=True)
    found = []
    for row in config.instantiate(cfg.dataset, tokenizer):
        pair = [(f"{side}_input_ids", f"{side}_labels") for side in ("chosen", "rejected")]
        for ids, labels in [("tokens", "labels")] if "tokens" in row else pair:
            trained = [0] + [int(label != IGNORED) for label in row[labels][1:]]
            found.append({"input_ids": list(map(int, row[ids])), "trained": trained})
    return found


def losses(cfg: Any, recipe_name: str, adapter: str | None) -> list[float]:
    names = runpy.run_path(str(Path(torchtune.__file__).parents[1] / "recipes" / f"{recipe_name}.py"))
    recipe = next(kind for name, kind in names.items() if name.endswith("SingleDevice"))(cfg)
    recipe.setup(cfg)
    if adapter:  # its recipes read an adapter only with a whole run's state
        loaded = recipe._model.load_state_dict(torch.load(Path(adapter, "adapter_model.pt")), strict=False)
        assert not loaded.unexpected_keys
    recipe.train()
    recipe.cleanup()
    log = recipe._metric_logger.path_to_log_file().read_text()
    return [float(loss) for loss in re.findall(r"\| loss:(\S+)", log)]


def main() -> None:
    file = Path(sys.argv[1])
    jobs = json.loads(file.read_text())
    for job in jobs:
        cfg = OmegaConf.load(job["config"])
        job["theirs"] = losses(cfg, job["recipe"], job["adapter"]) if "recipe" in job else tokens(cfg)
    file.write_text(json.dumps(jobs))


if __name__ == "__main__":
    main()
