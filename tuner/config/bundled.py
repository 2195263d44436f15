"""The recipes, configs and job scripts that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package; a checkout has them beside it, where readers look first.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


def recipes() -> dict[str, Path]:
    return _by_name(_ROOT / "recipes", "[!_]*.py")


def scripts() -> dict[str, Path]:
    return _by_name(_ROOT / "recipes", "*.sbatch")


def configs() -> dict[str, Path]:
    return _by_name(_ROOT / "configs", "*.yaml")


def bases() -> dict[str, Path]:
    """Partial configs that others extend. They do not run as they are, so `tune ls` leaves them out."""
    return {f"bases/{name}": path for name, path in _by_name(_ROOT / "configs" / "bases", "*.yaml").items()}


def _by_name(folder: Path, pattern: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob(pattern))}
