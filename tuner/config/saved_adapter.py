"""The PEFT adapter that `lora.adapter` names: its settings and its tensors' shapes. Nothing here imports torch."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tuner.config.changes import replaced
from tuner.config.schema.transforms import LoraConfig
from tuner.errors import UserError

SETTINGS_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

_READ = {"r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "target_modules", "trainable_token_indices"}
_READ |= {"target_parameters"}
_NARROW_TARGETS = ("layers_to_transform", "exclude_modules")
# These say where an adapter came from, or repeat what its tensors show.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *("fan_in_fan_out", "layers_pattern", "ensure_weight_tying", "megatron_core", "qalora_group_size", "eva_config"),
}
# Other initialisations, such as PiSSA, also change the base model.
_PLAIN_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_HUB_PLACES = ("", "adapter/")  # peft's own layout, and an export's
_BESIDE = ("tokenizer", "chat_template", "special_tokens_map", "added_tokens", "generation_config", "tune.json")


def adapter_folder(name: str) -> Path:
    """The folder that `lora.adapter` names. A hub id is downloaded; a path that does not exist is returned as it is."""
    path = Path(name).expanduser()
    if path.exists() or len(path.parts) != 2 or path.parent.is_dir():  # runs/frist was never meant as a hub id
        return path
    from tuner import hub_client  # slow to import

    return _fetch_adapter(name) if hub_client.is_hub_id(name) else path


def adapter_files(listed: list[str]) -> list[str]:
    """An adapter's settings, weights and tokenizer, among the files of a hub repository. Empty if it holds none."""
    for place in _HUB_PLACES:
        if place + SETTINGS_FILE in listed and place + WEIGHTS_FILE in listed:
            beside = [file for file in listed if file.startswith(tuple(place + name for name in _BESIDE))]
            return [place + SETTINGS_FILE, place + WEIGHTS_FILE, *beside]
    return []


@cache  # so that one launch reads one commit
def _fetch_adapter(name: str) -> Path:
    from tuner import hub_client

    def choose(listed: list[str]) -> list[str]:
        if files := adapter_files(listed):
            return files
        raise UserError(f"{name} has no {SETTINGS_FILE} with an {WEIGHTS_FILE}.\nName a LoRA adapter in peft's format.")

    cached = (hub_client.cached_folder(name, None, place + WEIGHTS_FILE) for place in _HUB_PLACES)
    folder = hub_client.fetch(name, None, choose, next(filter(None, cached), None))
    return next(folder / place for place in _HUB_PLACES if (folder / place / WEIGHTS_FILE).exists())


class SavedAdapter:
    def __init__(self, lora: LoraConfig) -> None:
        from safetensors import SafetensorError, safe_open

        assert lora.adapter is not None
        self._described = lora.describe("adapter")
        try:
            folder = adapter_folder(lora.adapter)
        except UserError as refusal:
            raise UserError(f"{self._described}, but {refusal}") from None
        self.weights = folder / WEIGHTS_FILE
        if missing := [name for name in (SETTINGS_FILE, WEIGHTS_FILE) if not (folder / name).is_file()]:
            nearby = next((path.parent for path in folder.glob(f"**/adapter/{SETTINGS_FILE}")), None)
            raise self.refuse(
                f"is no folder with {missing[0]}.{f' Did you mean {nearby}?' if nearby else ''}\n"
                "Name a folder that peft or tune wrote, or an adapter's hub id"
            )
        try:
            self.settings: dict[str, Any] = dict(json.loads((folder / SETTINGS_FILE).read_bytes()))
            with safe_open(self.weights, "numpy") as file:
                self.shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise self.refuse(f"can't be read ({error}).\nDownload or copy it again") from error
        self.stored_keys = {key: key for key in self.shapes}
        for key, value in self.settings.items():
            if value and key not in {*_READ, *_NARROW_TARGETS, *_WITHOUT_EFFECT, *self._plain_keys()}:
                raise self.refuse(
                    f"has {key}: {json.dumps(value)} in {SETTINGS_FILE}, and tune does not train that.\n"
                    "Merge it with peft, and set model.path to the result"
                )

    def as_keys(self) -> dict[str, Any]:
        """Its settings under the names of the `lora` section."""
        rank, alpha = self.settings.get("r", 8), self.settings.get("lora_alpha", 8)
        if not (isinstance(rank, int) and isinstance(alpha, int | float) and rank > 0 and alpha > 0):
            raise self.refuse(f"has an r or a lora_alpha in {SETTINGS_FILE} that is no positive number. Restore it")
        adapted = [key.removeprefix(KEY_PREFIX).partition(".lora_A.")[0] for key in self.shapes if ".lora_A." in key]
        adapted = [name.removesuffix(".base_layer") for name in adapted]  # peft wraps experts once for each stack
        listed, parameters = self.settings.get("target_modules"), self._parameter_targets(adapted)
        listed = [] if listed is None and parameters else listed
        if isinstance(listed, list) and all(self.settings.get(key) in (None, []) for key in _NARROW_TARGETS):
            # peft lets a target match nothing, as long as another matches.
            adapted = [target for target in listed if any(f".{name}".endswith(f".{target}") for name in adapted)]
        return {
            "rank": rank,
            "alpha": float(alpha * math.sqrt(rank) if self.settings.get("use_rslora") else alpha),
            "use_dora": bool(self.settings.get("use_dora")),
            "dropout": float(self.settings.get("lora_dropout") or 0),
            "targets": sorted({*adapted, *parameters}),
            **({"quantize_base": True} if self._was_trained_on_rounded_weights() else {}),
        }

    def rename_modules(self, rename: Callable[[str], str]) -> None:
        """Know its tensors by other module names. `stored_keys` leads back to those in the file."""
        keys = {KEY_PREFIX + rename(key.removeprefix(KEY_PREFIX)): key for key in self.shapes}
        self.shapes, self.stored_keys = {key: self.shapes[stored] for key, stored in keys.items()}, keys
        if isinstance(indices := self.settings.get("trainable_token_indices"), dict):
            self.settings["trainable_token_indices"] = {rename(layer): ids for layer, ids in indices.items()}

    def digest(self) -> str:
        with self.weights.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def refuse(self, problem: str) -> UserError:
        return UserError(f"{self._described}, which {problem}.")

    def _was_trained_on_rounded_weights(self) -> bool:
        """peft's files do not say so; the tune.json beside them does."""
        try:
            return json.loads(self.weights.with_name("tune.json").read_bytes())["base"]["quantized"] is True
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def _plain_keys(self) -> list[str]:
        plain = [key for key, values in _PLAIN_VALUES.items() if self.settings.get(key) in values]
        return [*plain, "rank_pattern", "alpha_pattern"] if self._patterns_keep_the_scale() else plain

    def _patterns_keep_the_scale(self) -> bool:
        """peft may double the rank and alpha of the experts' joined projections. Their tensors show the rank."""
        settings = self.settings
        ranks, alphas = settings.get("rank_pattern"), settings.get("alpha_pattern")
        if not settings.get("target_parameters") or settings.get("use_rslora"):
            return False
        try:
            scale = settings["lora_alpha"] / settings["r"]
            return all(math.isclose(alphas[key] / ranks[key], scale) for key in {*ranks, *alphas})  # type: ignore[index,misc]
        except (TypeError, LookupError, ZeroDivisionError):
            return False

    def _parameter_targets(self, modules: list[str]) -> list[str]:
        """`target_parameters` as `lora.targets` names them: a stack of experts as it is, and a router by its module."""
        listed, targets = self.settings.get("target_parameters"), []
        for target in map(str, listed if isinstance(listed, list) else ()):
            module = target.rpartition(".")[0]
            if not module or any(f".{name}".endswith(f".{module}") for name in modules):
                targets.append(target.removesuffix(".weight"))
        return targets


def with_adapter_settings(lora: LoraConfig) -> LoraConfig:
    """A key that is set may widen the targets or change the dropout. Any other change would give another model."""
    if lora.adapter is None:
        return lora
    adapter, adopted = SavedAdapter(lora), {}
    for key, value in adapter.as_keys().items():
        if key not in lora.origins or getattr(lora, key) is None:
            adopted[key] = value
        elif key not in ("dropout", "targets") and getattr(lora, key) != value:
            raise adapter.refuse(
                f"has {key} {json.dumps(value)}, but {lora.describe(key)}.\nRemove that with ~lora.{key}"
            )
    return replaced(lora, adopted, f"{lora.adapter}/{SETTINGS_FILE}")
