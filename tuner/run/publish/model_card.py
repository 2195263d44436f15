"""What an export says of itself: tune.json for programs, and a model card for people.

A card is made to be published, so it holds no row of the data, and no absolute path.
"""

import logging
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tuner.checkpoint.adapters import ADAPTER
from tuner.config.schema.data import DatasetConfig
from tuner.core import atomic_files, ranks
from tuner.core.adaptation import Adaptation
from tuner.data import Data
from tuner.data.readers.examples import in_alpaca_style
from tuner.run.metrics.summary import versions
from tuner.run.output.claim import Output
from tuner.run.output.run_folder import CARD, SERVING
from tuner.run.publish import eval_scores
from tuner.run.publish.markdown import as_json, code, replace_section, sealed, table

log = logging.getLogger("tuner")

_LOSS = "Loss"  # the heading of that section
_LOSSES = {
    "loss": "training loss, last step",
    "initial_val_loss": "validation loss before training",
    "val_loss": "validation loss",
    "test_loss": "test loss",
}
_ALWAYS_SHOWN = ("optimizer._component_", "optimizer.lr", "lr_scheduler.name", "lora.rank", "lora.alpha", "seed")


class Card:
    def __init__(self, output: Output, data: Data, adaptation: Adaptation | None) -> None:
        self._cfg, self._source, self._data = output.cfg, output.source, data
        self._identity = output.start.record["identity"]
        self._has_adapter = bool(adaptation and adaptation.stands_alone)
        self._has_weights = adaptation is None or adaptation.merges
        parts = [set(selection.corpus.record["parts"]) for selection in data.splits["train"].selections]
        self._parts = set.union(*parts)
        # Plain text has no place for a system prompt, so it has no say in it.
        chats = [(keys, own) for keys, own in zip(self._cfg.dataset, parts, strict=True) if own != {"text"}]
        self._ways = list(dict.fromkeys((keys.system_prompt, _asked(keys, own)) for keys, own in chats))
        self._prompts = list(dict.fromkeys(prompt for prompt, _ in self._ways))
        if len(self._prompts) > 1 and ranks.rank() == 0:
            log.warning(
                "The sections of dataset differ in system_prompt, so none is applied when the export answers. Its "
                "model card lists them: send the one that goes with each request."
            )

    def files(self, step: int, epoch: int, losses: Mapping[str, Any]) -> dict[str, bytes]:
        """For the weights after that step, by their names in the export."""
        serving: dict[str, Any] = {"format": 1, "system_prompt": self._prompts[0] if len(self._prompts) == 1 else None}
        if len(self._prompts) > 1:
            serving["system_prompts"] = self._prompts
        made = {SERVING: atomic_files.json_bytes(serving)}
        for name, is_adapter in {CARD: False, **({f"{ADAPTER}/{CARD}": True} if self._has_adapter else {})}.items():
            sections = {
                "How to ask it": self._request(is_adapter),
                eval_scores.HEADING: "None yet. `tune eval` scores its answers to held-out rows, and writes them here.",
                _LOSS: _losses(losses),
                "Data": self._data_table(),
                "Settings": self._settings(step, epoch),
            }
            text = "\n\n".join([self._opening(is_adapter), *(f"## {key}\n\n{body}" for key, body in sections.items())])
            made[name] = sealed(text + "\n")
        return made

    @property
    def _base(self) -> str:
        if self._source.revision:
            return self._source.name
        folder = self._source.folder.resolve()
        return "/".join(folder.parts[-2:]) if folder.name in ("final", "best") else folder.name

    def _opening(self, is_adapter: bool) -> str:
        source, adapts = self._source, is_adapter or not self._has_weights
        front: dict[str, Any] = {
            "library_name": "peft" if adapts else "transformers",
            "pipeline_tag": "text-generation",
            "tags": ["tune", *(name for name in ("lora", "dpo") if getattr(self._cfg, name))],
        }
        if source.revision:  # the hub refuses a base model that is not one of its ids
            front |= {"base_model": source.name, "base_model_relation": "adapter" if adapts else "finetune"}
        where = f"at revision {code(source.revision)}" if source.revision else "(a local folder)"
        text = (
            f"{'A LoRA adapter for' if adapts else 'Finetuned from'} {code(self._base)} {where}, whose weights have "
            f"the hash {code(self._identity['weights'])}."
        )
        if self._cfg.teacher:
            text += f" Distilled from {code(_without_folders(self._cfg.teacher.path))}."
        if self._cfg.lora and not adapts:
            text += " The LoRA adapter is merged into the weights."
        header = "".join(f"{key}: {as_json(value)}\n" for key, value in front.items())
        return f"---\n{header}---\n\n# {code(self._base)}, finetuned\n\n{text}"

    def _request(self, is_adapter: bool) -> str:
        serve = "vllm serve . --served-model-name finetuned"
        if is_adapter or not self._has_weights:
            assert self._cfg.lora
            here = "." if is_adapter else ADAPTER
            base = self._source.name if self._source.revision else "BASE_MODEL_FOLDER"
            revision = f" --revision {shlex.quote(self._source.revision)}" if self._source.revision else ""
            rank = max(8, 1 << (self._cfg.lora.rank - 1).bit_length())  # it takes powers of two
            serve = (
                f"vllm serve {shlex.quote(base)}{revision} --tokenizer {here} \\\n"
                f"  --enable-lora --max-lora-rank {rank} --lora-modules finetuned={here}"
            )
        paragraphs = ["Start an OpenAI-compatible server in this folder:", f"```sh\n{serve}\n```"]
        if not self._prompts:
            paragraphs += ["It was trained on plain text, so give it a text to continue:"]
            return "\n\n".join([*paragraphs, self._curl("completions", '"prompt": "YOUR TEXT",\n  "max_tokens": 256')])
        for index, (prompt, asked) in enumerate(self._ways, 1):
            if len(self._ways) > 1:
                paragraphs += [f"Its data sets ask in different ways. This is way {index} of {len(self._ways)}:"]
            elif prompt is None:
                paragraphs += ["No system prompt was set. If the training rows had their own, send that too."]
            else:
                paragraphs += ["Send the system prompt that it was trained with, exactly. No server adds it for you."]
            turns = [("system", prompt)] * (prompt is not None) + [("user", asked)]
            lines = ",\n".join(f"    {as_json({'role': role, 'content': content})}" for role, content in turns)
            paragraphs += [self._curl("chat/completions", f'"messages": [\n{lines}\n  ]')]
        if fixed := self._cfg.tokenizer.format:
            paragraphs += [
                f"It was trained in the fixed format {code(fixed)}. A server uses the chat template, which may differ."
            ]
        if "tools" in self._parts:
            paragraphs += ["Training rows listed tools: send the same ones as `tools`."]
        return "\n\n".join(paragraphs)

    def _curl(self, route: str, content: str) -> str:
        fields = ['"model": "finetuned"', content, '"temperature": 0']
        # A server takes this from generation_config.json, and it spoils answers that quote their prompt.
        if self._source.generation_config.get("repetition_penalty") not in (None, 1):
            fields.append('"repetition_penalty": 1')
        command = f"curl http://localhost:8000/v1/{route} -H 'Content-Type: application/json' --data-binary @-"
        body = ",\n  ".join(fields)
        # The quotes around JSON keep the shell from expanding anything in the body.
        return f"```sh\n{command} <<'JSON'\n{{\n  {body}\n}}\nJSON\n```"

    def _data_table(self) -> str:
        def rows() -> Iterator[list[str]]:
            for split, sections in self._data.inputs.items():
                for each in sections:
                    named = [
                        f"{code(_without_folders(file['name']))} ({file['xxh128'][:12]})" for file in each["files"]
                    ]
                    shown = ", ".join(named[:3]) + (f" and {len(named) - 3:,} more" if len(named) > 3 else "")
                    yield [split, shown, *(f"{each[key]:,}" for key in ("rows", "rows_skipped", "trained_tokens"))]

        return table(["split", "files (XXH128)", "rows", "rows skipped", "trained tokens"], rows())

    def _settings(self, step: int, epoch: int) -> str:
        identity = self._identity
        shown = {"recipe": identity["recipe"]["name"]} if identity["recipe"] else {}
        shown |= {"step": step, "epoch": epoch, "global_batch_size": identity["rows_per_step"]}
        shown |= {"dtype": identity["dtype"]["used"]}
        for key, value in identity["settings"].items():
            if key in _ALWAYS_SHOWN or not (key in identity["at_default"] or key.endswith("system_prompt")):
                shown[key] = _without_folders(value)
        if template := self._cfg.tokenizer.chat_template:
            shown["tokenizer.chat_template"] = _without_folders(template)
        rows = ([code(key), code(value if isinstance(value, str) else as_json(value))] for key, value in shown.items())
        used = ", ".join(f"{name} {number}" for name, number in versions().items() if name in ("tune", "torch"))
        return f"{table(['setting', 'value'], rows)}\n\nTrained with {used}."


def record_losses(export: Path, losses: Mapping[str, Any]) -> None:
    """For a loss that is measured after the export is written."""
    for card in (export / CARD, export / ADAPTER / CARD):
        replace_section(card, _LOSS, _losses(losses))


def _asked(keys: DatasetConfig, parts: set[str]) -> str:
    """The user's message as a section's rows have it, with capitals for what varies."""
    values = {"prompt": "YOUR PROMPT", **({"input": "YOUR INPUT"} if "input" in parts else {})}
    return in_alpaca_style(values)["prompt"] if keys.prompt_style else "\n\n".join(values.values())


def _losses(losses: Mapping[str, Any]) -> str:
    rows = [[name, f"{losses[key]:.4f}"] for key, name in _LOSSES.items() if losses.get(key) is not None]
    return table(["loss", "value"], rows) if rows else "None was finite."


def _without_folders(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~/")) else value
