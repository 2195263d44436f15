"""What a resumed run keeps from its start, whichever release resumes it. Nothing here imports torch."""

import json
from pathlib import Path
from typing import Any

from tuner.config.schema import Config
from tuner.config.writer import with_values

KEPT = "the default that the resumed run began with"  # the origin of such a setting
_LEARNING_RATE = "optimizer.lr"
_FIRST_LORA_RATE = 2e-4
_ABSENT = object()


def is_unset(cfg: Config, key: str) -> bool:
    """Whether a setting has its value from a default."""
    return cfg.origins.get(key, KEPT) == KEPT


def recorded_defaults(cfg: Config) -> dict[str, Any]:
    """The defaults of the run that this config resumes, for the keys that it leaves to another default now."""
    identity = resumed_identity(cfg)
    if not identity:
        return {}
    settings, values = identity["settings"], with_values(cfg)
    unset = identity.get("unset")
    if unset is None:  # the first release listed only the keys at the schema's default, which LoRA's rate is not
        unset = [_LEARNING_RATE] if "lora.rank" in settings and settings[_LEARNING_RATE] == _FIRST_LORA_RATE else []
    kept = {}
    for key in dict.fromkeys([*identity["at_default"], *unset]):
        now = _value_at(values, key)
        if key not in settings or now is _ABSENT or not is_unset(cfg, key):
            continue
        if now is None and key not in identity["at_default"]:  # it followed from a section that is gone
            continue
        # The rate depends on the method, which the recipe may yet decide.
        if now != settings[key] or key == _LEARNING_RATE:
            kept[key] = settings[key]
    return kept


def recorded_lora_layers(cfg: Config) -> set[str]:
    """What the resumed run adapts, unless `lora.targets` has changed. A target may mean more today."""
    manifest = _resumed_checkpoint(cfg)
    lora = manifest.get("export", {}).get("lora")
    if (
        not (lora and cfg.lora)
        or manifest.get("identity", {}).get("settings", {}).get("lora.targets") != cfg.lora.targets
    ):
        return set()
    adaptation = lora["adaptation"]
    return {
        *(name for parts in adaptation["layers"].values() for name in parts),
        *adaptation.get("stacks", {}).values(),
    }


def recorded_quantized_layers(cfg: Config) -> set[str]:
    """What the resumed run holds in NF4. The first release left stacked experts out."""
    lora = _resumed_checkpoint(cfg).get("export", {}).get("lora")
    return set(lora["adaptation"]["nf4_blocks"]) if lora else set()


def resumed_identity(cfg: Config) -> dict[str, Any]:
    """What the run that this config resumes recorded about itself. Empty for a new run."""
    if named := _named_checkpoint(cfg):
        return named.get("identity", {})
    if cfg.output_dir is None:
        return {}
    run = cfg.output_path
    if cfg.resume_from_checkpoint is not False and (_resumed_checkpoint(cfg) or (run / "final").is_dir()):
        return _read(run / "run.json").get("identity", {})
    return {}


def _resumed_checkpoint(cfg: Config) -> dict[str, Any]:
    """The manifest of the checkpoint that is named, or else of one in the run's folder."""
    if cfg.resume_from_checkpoint is False:
        return {}
    if cfg.output_dir is None:
        return _named_checkpoint(cfg)
    manifests = map(_read, cfg.output_path.glob("checkpoints/step_*/checkpoint.json"))
    return _named_checkpoint(cfg) or next(filter(None, manifests), {})


def _named_checkpoint(cfg: Config) -> dict[str, Any]:
    named = cfg.resume_from_checkpoint
    return {} if isinstance(named, bool) or named == "auto" else _read(Path(named).expanduser() / "checkpoint.json")


def _read(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing or damaged, which the run itself reports."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _value_at(values: Any, key: str) -> Any:
    for part in key.split("."):
        if isinstance(values, list) and part.isdecimal():
            values = dict(enumerate(values)).get(int(part), _ABSENT)
        else:
            values = values.get(part, _ABSENT) if isinstance(values, dict) else _ABSENT
    return values
