"""The tensors in a model's own files, safetensors or `.bin`, read one at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tuner.checkpoint.dequantization import TensorHeader, quantized_tensors
from tuner.config.schema.training import ModelConfig
from tuner.core.architecture import Quantization
from tuner.core.model_source import ModelSource
from tuner.errors import UserError
from tuner.models.hub import fetch_weights, find_model, weights_digest

FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


class SourceFiles:
    """`headers` and `read` show a quantised tensor as floats, under its usual name."""

    def __init__(
        self, paths: Sequence[Path], quantization: Quantization | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        self._stored: dict[str, TensorHeader] = {}
        self._open_bin: tuple[Path, dict[str, Tensor]] | None = None
        for path in paths:
            self._stored |= self._bin_headers(path) if path.suffix == ".bin" else _safetensors_headers(path)
        self.quantized = quantized_tensors(self._stored, quantization, dtype)
        hidden = {name for each in self.quantized.values() for name in (*each.parts, *each.obsolete)}
        self.headers = {name: header for name, header in self._stored.items() if name not in hidden}
        self.headers |= {name: each.header for name, each in self.quantized.items()}

    @staticmethod
    def of(source: ModelSource, dtype: torch.dtype = torch.float32) -> "SourceFiles":
        """Downloads them if they are not here yet. `dtype` is the type that the model computes in. Rank 0 only."""
        return SourceFiles(fetch_weights(source), source.architecture.quantization, dtype)

    def places(self, name: str) -> list[tuple[Path, str]]:
        """The file and the name of each stored tensor that `read` needs."""
        parts = self.quantized[name].parts if name in self.quantized else [name]
        return [(self._stored[part].path, part) for part in parts]

    def read(self, name: str) -> Tensor:
        if quantized := self.quantized.get(name):
            return quantized.decode(*map(self._read_stored, quantized.parts))
        return self._read_stored(name)

    def _read_stored(self, name: str) -> Tensor:
        path = self._stored[name].path
        if path.suffix == ".bin":
            return self._bin(path)[name].detach()
        # Opened for each tensor: an open file's mapped pages would stay resident.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _bin_headers(self, path: Path) -> dict[str, TensorHeader]:
        tensors = self._bin(path).items()
        return {name: TensorHeader(path, tuple(t.shape), _TYPE_NAMES.get(t.dtype, str(t.dtype))) for name, t in tensors}

    def _bin(self, path: Path) -> dict[str, Tensor]:
        if self._open_bin is None or self._open_bin[0] != path:
            self._open_bin = None  # let go of one file before reading the next
            self._open_bin = path, _load_bin(path)
        return self._open_bin[1]


def _safetensors_headers(path: Path) -> dict[str, TensorHeader]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: TensorHeader(path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} can't be read as safetensors ({error}).\nDownload or copy it again.") from error


def _load_bin(path: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and can't be mapped.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or holds Python objects other than tensors, which could run code when read.\n"
            "Download or copy it again, or use a safetensors copy of the model."
        ) from error
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise UserError(f"{path} is not a table of named tensors.\nSave the model with transformers' save_pretrained.")
    return content


def untrained_tensors(source: ModelSource, names: Sequence[str], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Tensors exactly as the model's files hold them, except that quantised ones become floats of `dtype`."""
    files = SourceFiles.of(source)
    return ((name, files.read(name).to(dtype) if name in files.quantized else files.read(name)) for name in names)


def processor_files(source: ModelSource) -> dict[str, bytes]:
    """What prepares images and sound for a model that takes them."""
    return {path.name: path.read_bytes() for path in sorted(source.folder.glob("*processor_config.json"))}


def origin_of(source: ModelSource) -> dict[str, Any]:
    """What a checkpoint records, to find the starting model again."""
    return {"path": source.name if source.revision else str(source.folder), "revision": source.revision}


def find_origin(origin: Mapping[str, Any], digest: str | None) -> ModelSource:
    """The model that a checkpoint's run started from, if its weights are still those of `digest`."""
    opening = f"The export needs the untrained tensors of {origin['path']}, which this run started from"
    fix = "Restore that model, or say where it is now with --model."
    try:
        source = find_model(ModelConfig(**origin))
        changed = digest is not None and weights_digest(source) != digest
    except UserError as refusal:
        raise UserError(f"{opening}, and can't read it: {str(refusal).splitlines()[0]}\n{fix}") from None
    if changed:
        raise UserError(f"{opening}, but its weights have changed since.\n{fix}")
    return source
