"""What an export says of itself: tune.json for programs, and a model card for people.

A card is made to be published, so it holds only what model_card.md.jinja is given here: no text of a row, nothing from
`custom`, and no local path.
"""

import logging
import os
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tuner.checkpoint.adapters import ADAPTER
from tuner.core import atomic_files, ranks
from tuner.core.adaptation import Adaptation
from tuner.data import Data
from tuner.data.chat.bundled_templates import BUNDLED
from tuner.data.system_prompt import SERVING
from tuner.run.metrics.summary import versions
from tuner.run.output.claim import Output
from tuner.run.output.run_folder import CARD
from tuner.run.publish import card_settings, eval_scores
from tuner.run.publish.markdown import as_json, cell, code, replace_section, sealed, table
from tuner.run.publish.serving import Requests, served_rank, user_message

log = logging.getLogger("tuner")

_LOSS = "Loss"  # the heading of that section
_LOSSES = {
    "loss": "training loss, last step",
    "initial_val_loss": "validation loss before training",
    "val_loss": "validation loss",
    "test_loss": "test loss",
}
_REWARDS = {
    "reward": "training reward, last step",
    "initial_val_reward": "validation reward before training",
    "val_reward": "validation reward",
    "test_reward": "test reward",
}


class Card:
    def __init__(self, output: Output, data: Data, adaptation: Adaptation | None) -> None:
        self._cfg, self._source, self._data = output.cfg, output.source, data
        self._identity = output.start.record["identity"]
        self._adaptation = adaptation
        self._quantized_base = bool(self._cfg.lora and self._cfg.lora.quantize_base)
        self._has_adapter = bool(adaptation and adaptation.stands_alone)
        self._has_weights = adaptation is None or adaptation.merges
        parts = [set(selection.corpus.record["parts"]) for selection in data.splits["train"].selections]
        self._parts = set.union(*parts)
        # Plain text has no place for a system prompt, so it has no say in it.
        chats = [
            (keys, own) for keys, own in zip(self._cfg.dataset, parts, strict=True) if own != {"text"} or self._cfg.grpo
        ]
        inherited = data.inherited_system_prompt
        self._ways = list(
            dict.fromkeys(
                (inherited if keys.system_prompt is None else keys.system_prompt, user_message(keys, own))
                for keys, own in chats
            )
        )
        self._prompts = list(dict.fromkeys(prompt for prompt, _ in self._ways))
        if len(self._prompts) > 1 and ranks.rank() == 0:
            log.warning(
                "The sections of dataset differ in system_prompt, so each request to the export must bring its own. "
                "The model card lists them."
            )

    def files(self, step: int, epoch: int, losses: Mapping[str, Any]) -> dict[str, bytes]:
        """For the weights after that step, by their names in the export."""
        serving: dict[str, Any] = {"format": 1, "system_prompt": self._prompts[0] if len(self._prompts) == 1 else None}
        if len(self._prompts) > 1:
            serving["system_prompts"] = self._prompts
        if self._adaptation:  # peft's files name the base model, but do not say what it held
            serving["base"] = {"weights": self._identity["weights"], "quantized": self._quantized_base}
        made = {SERVING: atomic_files.json_bytes(serving)}
        facts = self._facts() | {"losses": _losses(losses), "settings": self._settings(step, epoch)}
        made[CARD] = self._card(facts, adapter_folder=None if self._has_weights else ADAPTER)
        if self._has_adapter:
            made[f"{ADAPTER}/{CARD}"] = self._card(facts, adapter_folder=".")
        return made

    @property
    def _base(self) -> str:
        if self._source.revision:
            return self._source.name
        folder = self._source.folder.resolve()
        return "/".join(folder.parts[-2:]) if folder.name in ("final", "best") else folder.name

    def _card(self, facts: Mapping[str, Any], adapter_folder: str | None) -> bytes:
        """`adapter_folder` is where the adapter lies, seen from the card; None for the card of a whole model."""
        is_adapter = adapter_folder is not None
        front_matter: dict[str, Any] = {
            "library_name": "peft" if is_adapter else "transformers",
            "pipeline_tag": "image-text-to-text" if self._data.has_images else "text-generation",
            "tags": ["tune", *(name for name in ("lora", "grpo") if getattr(self._cfg, name))],
        }
        if dpo := self._cfg.dpo:
            front_matter["tags"].append("dpo" if dpo.loss == "sigmoid" else dpo.loss)
        if self._source.revision:  # the hub refuses a base model that is not one of its ids
            relation = "adapter" if is_adapter else "finetune"
            front_matter |= {"base_model": self._source.name, "base_model_relation": relation}
        text = _template().render(
            facts, front_matter=front_matter, is_adapter=is_adapter, adapter_folder=adapter_folder
        )
        return sealed(text)

    def _facts(self) -> dict[str, Any]:
        cfg, source, adaptation = self._cfg, self._source, self._adaptation
        requests = Requests(cfg.tokenizer, self._data.tokenizer_files.files, source.generation_config)
        has_tools = "tools" in self._parts or bool(cfg.grpo and cfg.grpo.tools)
        rows = max(adaptation.tokens) + 1 if adaptation and adaptation.tokens else 0
        model_class = str((source.config.get("architectures") or [""])[0])  # the adapter's keys fit this one
        return {
            "model_class": model_class if model_class.isidentifier() else "AutoModelForCausalLM",
            "headings": {"scores": eval_scores.HEADING, "loss": _LOSS, "settings": card_settings.HEADING},
            "base": self._base,
            "public_name": self._public_name,
            "revision": source.revision,
            "weights_hash": self._identity["weights"],
            "teacher": cfg.teacher and self._public_name(cfg.teacher.path),
            "on_own_samples": bool(cfg.grpo),
            "has_rewards": bool(cfg.grpo and cfg.grpo.rewards),
            "has_lora": bool(cfg.lora),
            "has_rounded_base": bool(cfg.lora and cfg.lora.quantize_base),
            "served_rank": adaptation and served_rank(adaptation),
            "grown_to": rows if rows > source.architecture.vocab_size else None,
            "has_tools": has_tools,
            "tool_flags": requests.tool_flags if has_tools else "",
            "requests": [requests.for_chat(*way, self._data.has_images) for way in self._ways]
            or [requests.for_plain_text()],
            "fixed_format": cfg.tokenizer.format,
            "inputs": self._data.inputs,
            "versions": [f"{name} {number}" for name, number in versions().items() if name in ("tune", "torch")],
        }

    def _settings(self, step: int, epoch: int) -> dict[str, Any]:
        identity = self._identity
        shown = {"recipe": identity["recipe"]["name"]} if identity["recipe"] else {}
        shown |= {"step": step, "epoch": epoch, "global_batch_size": identity["rows_per_step"]}
        shown |= {"dtype": identity["dtype"]["used"], **card_settings.chosen_settings(identity)}
        if template := self._cfg.tokenizer.chat_template:
            shown["tokenizer.chat_template"] = template if template in BUNDLED else self._public_name(template)
        return shown

    def _public_name(self, name: str) -> str:
        """A hub id as it is; a path or a URL without what leads to its last part."""
        concealed = self._cfg.environment.conceal(name)
        is_place = name.startswith(("/", "~", ".")) or "://" in name or os.path.lexists(name)
        return Path(concealed.partition("?")[0]).name if is_place else concealed


def record_losses(export: Path, losses: Mapping[str, Any]) -> None:
    """For a loss that is measured after the export is written."""
    for card in (export / CARD, export / ADAPTER / CARD):
        replace_section(card, _LOSS, _losses(losses))


def _losses(losses: Mapping[str, Any]) -> str:
    """A training on rewards shows those, since its loss stays near 0."""
    title, names = ("loss", _LOSSES) if losses.get("reward") is None else ("mean reward", _REWARDS)
    rows = [[name, f"{losses[key]:.4f}"] for key, name in names.items() if losses.get(key) is not None]
    return table([title, "value"], rows) if rows else "None was finite."


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tuner.run.publish", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"code": code, "cell": cell, "json": as_json, "shell": shlex.quote, "grouped": "{:,}".format}
    return environment.get_template("model_card.md.jinja")
