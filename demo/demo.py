"""Teach SmolLM2 to route support tickets on 2 processes, and score it on held-out ones, before and after."""

import shlex
import subprocess
import sys
from pathlib import Path

from tickets import write_tickets

from tuner.config import load_config

CONFIG = Path(__file__).with_name("tickets.yaml")
TICKET = "Hello, order 4411 has still not arrived. I need help right now."


def main() -> int:
    cfg = load_config(CONFIG)
    if not (rows := Path(str(cfg.dataset[0].path))).exists():  # else from an earlier demo, and perhaps edited since
        write_tickets(rows)
    for arguments in (
        ["run", "--nproc_per_node", "2", "full_finetune_distributed", "--config", str(CONFIG)],
        ["eval", str(cfg.output_dir), "--fail-below", "0.8"],
        ["run", "generate", f"model.path={cfg.output_dir}/final", f"prompt={TICKET}"],
    ):
        print(f"\n$ tune {shlex.join(arguments)}", flush=True)
        if status := subprocess.call([sys.executable, "-m", "tuner", *arguments]):
            return status
    print(f"\nThe finetuned model is in {cfg.output_dir}/final, as an ordinary Hugging Face folder.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
