"""Reference log-probabilities on disk: a file for each starting model, and a record for each row's tokens."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import xxhash
from filelock import FileLock

from tuner.checkpoint.gather import gather_tensors
from tuner.config import Config, bundled
from tuner.core import ranks
from tuner.core.stage import Stages
from tuner.data.mismatched_rows import MismatchedRows
from tuner.data.splits import Split
from tuner.data.token_cache import cache_folder, digest_of
from tuner.errors import UserError
from tuner.run.output.fingerprint import Identity, setting_digests

_ODD = np.uint64(0x9E3779B97F4A7C15)
# Any other setting may change what the starting model computes, so one that is added later is safe by default.
_NOT_THE_MODEL = ("dpo", "dataset", "optimizer", "lr_scheduler", "clip_grad_norm", "shuffle", "tokenizer")
_NOT_THE_MODEL_EITHER = ("data", "rows_per_step", "settings", "from_environment", "at_default", "unset")
_INSTALLED = ("stdlib", "platstdlib", "purelib", "platlib")


def row_keys(split: Split, sequences: int) -> np.ndarray:
    """A hash of each row's tokens and masks, by its id. A row has one sequence, or two."""
    digests = np.concatenate([each.corpus.sequences["digest"][each.sequences] for each in split.selections])
    return digests if sequences == 1 else digests[0::2] * _ODD + digests[1::2]


def mismatched_keys(rows: MismatchedRows, keys: np.ndarray) -> np.ndarray:
    """Likewise, from the `row_keys` of their split."""
    return (keys[rows.prompts] * _ODD + keys[rows.answers]) * _ODD + np.uint64(rows.max_length)


def starting_model_digest(stages: Stages, identity: Identity, cfg: Config) -> str:
    """Of all that decides the model's predictions, and of nothing in the layout. Collective."""
    # The checkpoint's hash does not cover an adapter, or a recipe's own parameters.
    added = {s.parameter for s in stages.shards if s.spec.initializer or (s.spec.derived and s.spec.saved)}
    weights = xxhash.xxh3_128()
    for name, tensor in gather_tensors(stages, lambda parameter: parameter if parameter in added else None):
        weights.update(name.encode() + tensor.view(torch.uint8).numpy().tobytes())
    run = {key: value for key, value in identity.items() if key not in _NOT_THE_MODEL_EITHER}
    settings = {key: value for key, value in setting_digests(identity).items() if not key.startswith(_NOT_THE_MODEL)}
    # The identity leaves out what `custom` takes from the environment, which may change the model too.
    parts = run, settings, cfg.custom.to_dict(), stages.config, stages.mesh.device.type, weights.hexdigest()
    return ranks.on_rank_zero(lambda: digest_of(*parts, _code_version(), _users_code(cfg)))


def _users_code(cfg: Config) -> list[str]:
    """A hash of each module that is imported and not installed: a user's recipe may change the model from any."""
    if cfg.recipe is None or cfg.recipe.path in bundled.recipes().values():
        return []
    installed = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in _INSTALLED)]
    named = (vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    files = {Path(name) for name in named if name} - {cfg.recipe.path}  # the identity has the recipe itself
    own = (file for file in files if not any(map(file.is_relative_to, installed)) and file.is_file())
    return sorted(xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in own)


@cache
def _code_version() -> list[str]:
    package = Path(__file__).parents[1]
    sources = sorted(path for layer in ("core", "models", "transforms") for path in (package / layer).rglob("*.py"))
    return [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in sources]


def _checksums(records: np.ndarray) -> np.ndarray:
    """Of each record's key and values."""
    stored, size = records.tobytes(), records.dtype.itemsize
    checked = size - records.dtype["checksum"].itemsize
    digests = (xxhash.xxh3_64_intdigest(stored[start : start + checked]) for start in range(0, len(stored), size))
    return np.fromiter(digests, np.uint64, len(records))


class ReferenceCache:
    """Rank 0 only. Records are only ever appended, so a pass that is stopped keeps what it has done."""

    def __init__(self, model_digest: str, sequences: int) -> None:
        """A record has a value for each of a row's `sequences`."""
        self._path = cache_folder().with_name("reference") / f"{model_digest}-{sequences}"
        self._record = np.dtype([("key", "<u8"), ("values", "<f8", (sequences,)), ("checksum", "<u8")])

    def read(self, keys: np.ndarray) -> np.ndarray:
        """The values of each of these sorted keys, or NaN. The first whole record of a key counts."""
        with self._locked():
            records = np.fromfile(self._path, self._record)
        records = records[np.isin(records["key"], keys)]
        records = records[records["checksum"] == _checksums(records)]
        stored, first = np.unique(records["key"], return_index=True)
        _, slots, found = np.intersect1d(keys, stored, assume_unique=True, return_indices=True)
        values = np.full((len(keys), *self._record["values"].shape), np.nan)
        values[slots] = records["values"][first[found]]
        return values

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        records = np.empty(len(keys), self._record)
        records["key"], records["values"] = keys, values
        records["checksum"] = _checksums(records)
        with self._locked(), self._path.open("ab") as file:
            file.write(records.tobytes())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._path}.lock"):
                with self._path.open("ab") as file:
                    if torn := file.tell() % self._record.itemsize:  # by a kill, or a full disk
                        file.truncate(file.tell() - torn)
                yield
        except OSError as error:
            raise UserError(
                f"The reference cache in {self._path.parent} cannot be written: {error.strerror or error}. "
                "Set TUNE_CACHE_DIR to a folder that is yours and has room."
            ) from None
