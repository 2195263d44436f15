"""The benchmark's jobs in TRL's SFTTrainer, DPOTrainer and GRPOTrainer."""

import argparse
import json
import os
import time
from typing import Any

import torch
from common import GROUP_SIZE, GRPO_LR, LORA_RANK, LR, NEW_TOKENS, arguments, end_step, variety
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SAMPLERS: dict[str, dict[str, Any]] = {
    "static-cache": {"cache_implementation": "static"},
    # Its default cache takes half of the machine's memory. This one holds a step's sequences.
    "continuous-batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 192, "max_batch_tokens": 512},
    },
}


def turn(role: str, content: str | None) -> list[dict[str, str]]:
    return [{"role": role, "content": content}] if content else []


def settings(args: argparse.Namespace) -> dict[str, Any]:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return {
        "output_dir": str(args.out),
        "per_device_train_batch_size": args.at_a_time,
        "gradient_accumulation_steps": args.rows_per_step // args.at_a_time // ranks,
        "gradient_checkpointing": args.checkpointing,
        "torch_compile": args.compile,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "max_length": args.max_length,
        **{"learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 1.0, "bf16": False, "use_cpu": True},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        **({"ddp_backend": "gloo", "ddp_find_unused_parameters": False} if ranks > 1 else {}),
    }


def train_grpo(args: argparse.Namespace, model: Any, rows: list[dict[str, str]]) -> None:
    """A step's rows are its prompts, and `--at-a-time` counts completions."""
    from trl import GRPOConfig, GRPOTrainer

    step: dict[str, float] = {}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        step["tokens"] = sum(map(len, completion_ids))
        step["sampling_time_s"] = time.perf_counter() - step["began"]
        return variety(completion_ids)

    class Steps(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            step["began"] = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            end_step(args.out, step_time_s=time.perf_counter() - step.pop("began"), **step)

    own = settings(args) | SAMPLERS.get(args.sampler, {})
    own |= {"gradient_accumulation_steps": args.rows_per_step * GROUP_SIZE // args.at_a_time, "learning_rate": GRPO_LR}
    del own["max_length"], own["train_sampling_strategy"]
    config = GRPOConfig(**own, num_generations=GROUP_SIZE, max_completion_length=NEW_TOKENS, shuffle_dataset=False)
    prompts = Dataset.from_list([{"prompt": turn("user", row["question"])} for row in rows])
    GRPOTrainer(model, reward, config, train_dataset=prompts, callbacks=[Steps()]).train()


def train_on_images(args: argparse.Namespace, rows: list[dict[str, str]], callback: TrainerCallback) -> None:
    """At one tile a picture. The tower and the projector are frozen, so no backward pass goes through them."""
    from datasets import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
    exchanges = [
        {"image": r["image"], "prompt": turn("user", r["question"]), "completion": turn("assistant", r["answer"])}
        for r in rows
    ]
    dataset = Dataset.from_list(exchanges).cast_column("image", Image())
    config = SFTConfig(**settings(args) | {"num_train_epochs": 3})
    SFTTrainer(model, config, train_dataset=dataset, processing_class=processor, callbacks=[callback]).train()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--dpo", action="store_true")
    parser.add_argument("--grpo", action="store_true")
    parser.add_argument("--images", action="store_true")
    parser.add_argument("--sampler", choices=SAMPLERS, help="for GRPO, in place of transformers' plain `generate`")
    parser.add_argument("--experts", action="store_true", help="adapt them, with no balancing loss")
    parser.add_argument("--max-length", type=int, default=2048)
    args = parser.parse_args()
    rows = list(map(json.loads, args.rows.read_text().splitlines()))

    class Steps(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            end_step(args.out)

    if args.images:
        train_on_images(args, rows, Steps())
        return
    options: dict[str, Any] = {"callbacks": [Steps()]}
    if args.lora:
        from peft import LoraConfig

        targets: dict[str, Any] = {"target_modules": "all-linear"}
        if args.experts:  # `all-linear` would also adapt the routers, and double the rank of gate_up_proj
            targets = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
        options["peft_config"] = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, **targets)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.grpo:
        train_grpo(args, model, rows)
        return
    if args.dpo:
        from trl import DPOConfig, DPOTrainer

        reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        DPOTrainer(
            model, reference, DPOConfig(**settings(args)), train_dataset=Dataset.from_list(rows), **options
        ).train()
        return
    from trl import SFTConfig, SFTTrainer

    # As prompt and completion, so that TRL too trains the answer alone.
    system = turn("system", args.system_prompt)
    rows = [
        {"prompt": system + turn("user", r["question"]), "completion": turn("assistant", r["answer"])} for r in rows
    ]
    config = SFTConfig(**settings(args), router_aux_loss_coef=0.0)
    SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), **options).train()


if __name__ == "__main__":
    main()
