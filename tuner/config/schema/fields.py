"""How a setting is declared: its type, default, bounds and documentation in one place."""

from dataclasses import MISSING, field
from typing import Any


def setting(
    default: Any = MISSING,
    *,
    doc: str,
    factory: Any = MISSING,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    trains: bool = True,
    rest: bool = False,
) -> Any:
    """Declare a config key.

    `trains` is false for keys that may differ when a run resumes: layout, length, speed, paths and reporting.
    `rest` marks the one mapping of a section that takes its undeclared keys: the arguments of its `_component_`.
    """
    metadata = {"doc": doc, "minimum": minimum, "above": above, "maximum": maximum, "trains": trains, "rest": rest}
    return field(default=default, default_factory=factory, metadata=metadata)
