"""Which parameters `optimizer.no_decay` names."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from tuner.config.schema.training import OptimizerConfig
from tuner.errors import UserError, did_you_mean


def undecayed(optimizer: OptimizerConfig, tied_names: Mapping[str, tuple[str, ...]]) -> set[str]:
    """`tied_names` has every parameter, with its other names. A pattern that matches none is refused."""
    found = set()
    for pattern in optimizer.no_decay:
        glob = pattern if "*" in pattern else f"*{pattern}*"
        names = {name for name, tied in tied_names.items() if any(fnmatchcase(each, glob) for each in (name, *tied))}
        if not names:
            hint = did_you_mean(pattern, {part for name in tied_names for part in name.split(".")})
            raise UserError(f"{optimizer.describe('no_decay')}, but {pattern} matches no parameter.{hint}")
        found |= names
    return found
