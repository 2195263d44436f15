"""The files of a Hugging Face model folder."""

import hashlib
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tuner.errors import UserError, did_you_mean

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
BIN = "pytorch_model.bin"
BIN_INDEX = "pytorch_model.bin.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tune.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "spiece.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
    INDEX,
]
SHA256 = re.compile(r"[0-9a-f]{64}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.\nMend it, or copy it again from its source.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. Copy it again from its source.")
    return content


def read_config(folder: Path, key: str = "model.path") -> dict[str, Any]:
    if (folder / "config.json").exists():
        return read_json(folder / "config.json")
    inside = sorted(file.parent for pattern in ["*", "snapshots/*"] for file in folder.glob(f"{pattern}/config.json"))
    if inside:
        advice = f"Did you mean {inside[-1]}?"
    elif (folder / "adapter_config.json").exists():
        advice = f"It holds an adapter alone. Set {key} to a whole model, such as the merged one."
    else:
        advice = f"Set {key} to a model in Hugging Face format: config.json, a tokenizer and safetensors weights."
    raise UserError(f"{key} is {folder}, which has no config.json.\n{advice}")


def no_such_folder(name: str, key: str) -> str:
    path = Path(name)
    beside = [str(other) for other in path.parent.glob("*") if other.is_dir()]
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    return (
        f"{key} is {name}, but there is no such folder{where}.{did_you_mean(name, beside)}\n"
        "Set it to a model's folder, or to a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def is_small_file(file: str) -> bool:
    """Whether a run reads it, the weights apart."""
    return any(fnmatch(file, pattern) for pattern in _SMALL_FILES)


def no_weights(name: str) -> str:
    return f"{name} has no safetensors weights, nor .bin ones.\nChoose a copy of it that has them."


def weights_entry(files: Collection[str]) -> str:
    """The file that holds or lists the weights. Like transformers: safetensors first, and no index that is stale."""
    return next((name for name in (WEIGHTS, INDEX, BIN, BIN_INDEX) if name in files), WEIGHTS)


def weight_names(folder: Path) -> list[str]:
    entry = weights_entry([file.name for file in folder.glob("*")])
    if entry in (WEIGHTS, BIN):
        return [entry]
    names = sorted(set(read_json(folder / entry).get("weight_map", {}).values()))
    if not names:
        raise UserError(f"{folder / entry} lists no weights. Copy it again from its source.")
    return names


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in weight_names(folder)]
    for file in files:
        if not file.exists():
            raise UserError(_missing_weights(folder, file))
        if not os.access(file, os.R_OK):
            raise UserError(f"{file} cannot be read: permission denied.")
        if file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, not the weights.\nRun `git lfs pull` in {folder}.")
    return files


def sha256(file: Path) -> str:
    """Hashing a large model takes minutes, so the result is kept until the file changes."""
    real = file.resolve()
    if real.parent.name == "blobs" and SHA256.fullmatch(real.name):  # the hub's cache names files by this hash
        return real.name
    stat = real.stat()
    key = hashlib.sha256(os.fsencode(f"{real} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")).hexdigest()
    kept = Path(os.environ.get("TUNE_CACHE_DIR") or "~/.cache/tune").expanduser() / "digests" / key
    with suppress(OSError):
        if SHA256.fullmatch(digest := kept.read_text()):
            return digest
    with real.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    with suppress(OSError):  # a cache that cannot be written only costs time
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(digest)
    return digest


def _missing_weights(folder: Path, file: Path) -> str:
    if file.name != WEIGHTS:
        index = BIN_INDEX if file.suffix == ".bin" else INDEX
        return f"{file} is missing, though {index} lists it.\nCopy or download the model again."
    if other := next((found for kind in ["bin", "pth", "pt", "gguf"] for found in folder.glob(f"*.{kind}")), None):
        return (
            f"{folder} has {other.name}, but only safetensors weights and {BIN} are read.\n"
            "Load the model with transformers and save it again with save_pretrained."
        )
    return f"{folder} has no weights: neither {WEIGHTS} nor {INDEX} is there.\nCopy or download the model again."
