"""The system prompt that a run takes over from the export that it starts from."""

from typing import Any

from tuner.config.saved_adapter import adapter_folder
from tuner.config.schema import Config
from tuner.config.schema.transforms import LoraConfig
from tuner.core import atomic_files
from tuner.core.model_source import ModelSource
from tuner.data.readers.examples import Example
from tuner.data.readers.identity import pair_prompt_and_turns, prompt_and_turns
from tuner.data.readers.pairs import Pair

SERVING = "tune.json"  # in an export: how it must be asked


def serving_record(lora: LoraConfig | None, source: ModelSource) -> dict[str, Any]:
    """The adapter's tune.json, or else the model's. Empty if neither has one. Rank 0 only."""
    adapter = [adapter_folder(lora.adapter)] if lora and lora.adapter else []
    records = (atomic_files.read_json(folder / SERVING) for folder in [*adapter, source.folder])
    return next(filter(None, records), {})


def inherited_system_prompt(cfg: Config, source: ModelSource) -> str | None:
    """What the starting adapter or model was trained with, unless every section sets its own. Rank 0 only."""
    if all(section.system_prompt is not None for section in cfg.dataset):
        return None
    prompt = serving_record(cfg.lora, source).get("system_prompt")
    return prompt if isinstance(prompt, str) else None


def with_default_system(example: Example | Pair, prompt: str) -> Example | Pair:
    """As when the export answers, a conversation keeps a system message of its own. Plain text has none."""
    if isinstance(example, Pair):
        chosen, rejected = (_with_system(side, prompt) for side in example.sides)
        example = example._replace(sides=[chosen, rejected])
        context, turns = pair_prompt_and_turns(chosen.messages, rejected.messages, chosen.tools)
    elif example.messages:
        example = _with_system(example, prompt)
        context, turns = prompt_and_turns(example.messages, example.tools)
    else:
        return example
    # Rows are told apart by what the model is shown.
    return example._replace(identity=example.identity._replace(prompt=context), turns=turns)


def _with_system(example: Example, prompt: str) -> Example:
    if not example.messages or example.messages[0]["role"] in ("system", "developer"):
        return example
    return example._replace(messages=[{"role": "system", "content": prompt}, *example.messages])
