"""Checkpoint folders: the manifest, checksums, listing and pruning. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tuner.core import atomic_files
from tuner.errors import UserError

FORMAT = 1
MANIFEST = "checkpoint.json"


class Damaged(UserError):
    """A checkpoint is incomplete, or is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    def read_files(self, subfolder: str) -> dict[str, bytes]:
        """The small files under a subfolder, by their names within it."""
        names = [name for name in self.manifest["files"] if name.startswith(f"{subfolder}/")]
        return {name.removeprefix(f"{subfolder}/"): (self.folder / name).read_bytes() for name in names}


def step_folder(parent: Path, step: int) -> Path:
    return parent / f"step_{step}"


def list_steps(parent: Path) -> dict[int, Path]:
    """The checkpoint folders by step, newest first."""
    matches = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in parent.glob("step_*"))
    steps = sorted((int(match[1]) for match in matches if match), reverse=True)
    return {step: step_folder(parent, step) for step in steps}


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)  # type: ignore[arg-type]
    return {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT, **content}))
    (folder / MANIFEST).write_bytes(atomic_files.json_bytes({**manifest, "checksum": _checksum(manifest)}))


def read_manifest(folder: Path) -> Checkpoint:
    """A checkpoint whose other files have not been checked."""
    manifest = atomic_files.read_json(folder / MANIFEST)
    version = manifest.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UserError(
            f"{folder} is a checkpoint of format {version}, and this version of tune reads up to format {FORMAT}.\n"
            "Upgrade tune."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or has changed.")
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest["files"]):
        raise Damaged(f"{folder} is damaged: {MANIFEST} lists files outside it.")
    return Checkpoint(folder, manifest)


def open_checkpoint(folder: Path) -> Checkpoint:
    """A checkpoint with every file checked. Collective: the ranks share the reading."""
    from tuner.core import ranks  # imports torch, which a reader of run folders does without

    checkpoint = ranks.on_rank_zero(lambda: read_manifest(folder))
    ranks.on_every_rank(lambda: _verify(checkpoint, slice(ranks.rank(), None, ranks.world_size())))
    return checkpoint


def require_checkpoint(folder: Path, opening: str) -> None:
    """Refuse a path that the user gave as a checkpoint, and that is something else."""
    if (folder / MANIFEST).exists():
        return
    problem = "is not a checkpoint" if folder.exists() else "does not exist"
    for parent in (folder / "checkpoints", folder, folder.parent, folder.parent / "checkpoints"):
        if nearby := [str(path) for path in list_steps(parent).values() if (path / MANIFEST).exists()]:
            raise UserError(f"{opening} {problem}.\nThe newest checkpoints near it: {', '.join(nearby[:3])}.")
    raise UserError(f"{opening} {problem}.\nGive a folder such as OUTPUT_DIR/checkpoints/step_100.")


def outdated(parent: Path, keep: int | None, spared_ids: Collection[str] = ()) -> list[Path]:
    """All but the newest `keep`."""
    older = list(list_steps(parent).values())[keep:] if keep else []
    return [folder for folder in older if atomic_files.read_json(folder / MANIFEST).get("id") not in spared_ids]


def discard(folder: Path) -> bool:
    """Delete a checkpoint, unless it holds anything that we did not write."""
    manifest = atomic_files.read_json(folder / MANIFEST)
    present = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
    ours = bool(manifest) and present <= {MANIFEST, *manifest.get("files", ())} and not folder.is_symlink()
    if ours:
        atomic_files.remove(folder)
    return ours


def _verify(checkpoint: Checkpoint, share: slice) -> None:
    for name, expected in sorted(checkpoint.manifest["files"].items())[share]:
        try:
            found = describe_file(checkpoint.folder / name)
        except PermissionError as error:
            raise UserError(f"{checkpoint.folder / name} cannot be read. Give this user access to it.") from error
        except OSError as error:
            raise Damaged(f"{checkpoint.folder} is damaged: {name}: {error.strerror}.") from error
        if found != expected:
            raise Damaged(f"{checkpoint.folder} is damaged: {name} does not match its checksum.")


def _checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
