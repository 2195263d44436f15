"""The free `custom` section, for the settings of a user's own recipe."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import FrozenInstanceError
from typing import Any

from tuner.errors import UserError, did_you_mean


class FrozenSetting(UserError, FrozenInstanceError):
    """An assignment to a config."""

    @classmethod
    def of(cls, key: str) -> "FrozenSetting":
        return cls(
            f"{key} cannot be assigned, because a config is frozen.\n"
            f'Derive another instead: cfg = tuner.load_config(cfg, "{key}=VALUE")'
        )


class MissingSetting(UserError, AttributeError):
    """An AttributeError too, so that `hasattr` and `getattr` with a default work."""


class Custom(Mapping[str, Any]):
    """Read as `custom.key`, `custom["key"]` or `custom.get("key", default)`.

    No schema can catch a misspelt key here, so the section remembers which keys were read.
    """

    def __init__(self, values: Mapping[str, Any] | None = None, name: str = "custom") -> None:
        self._name = name
        self._read: set[str] = set()
        self._missed: set[str] = set()  # asked for, and not set
        self._values = {
            key: Custom(value, f"{name}.{key}") if isinstance(value, dict) else value
            for key, value in (values or {}).items()
        }

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            dotted = f"{self._name}.{key}"
            nearest = did_you_mean(str(key), self._values).replace("Did you mean", "Is it misspelt as")
            raise MissingSetting(
                f"The recipe reads {dotted}, which is not set.{nearest}\n"
                f"Add it to the config, or add {dotted}=... to the command."
            )
        self._read.add(key)
        return self._values[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__") or "_values" not in vars(self):  # copy and pickle ask before __init__ has run
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        if not key.startswith("_"):
            raise FrozenSetting.of(f"{self._name}.{key}")
        super().__setattr__(key, value)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __contains__(self, key: object) -> bool:
        if key not in self._values:
            self._missed.add(str(key))
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == (other.to_dict() if isinstance(other, Custom) else other)

    def __repr__(self) -> str:
        return repr(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """The plain values. This does not count as reading them."""
        return {key: value.to_dict() if isinstance(value, Custom) else value for key, value in self._values.items()}

    def unread(self) -> list[str]:
        """The dotted keys that nothing has read, such as `custom.smoothing`."""
        keys = []
        for key, value in self._values.items():
            if key not in self._read:
                keys.append(f"{self._name}.{key}")
            elif isinstance(value, Custom):
                keys += value.unread()
        return keys

    def misspelt(self) -> dict[str, str]:
        """Each unread key that resembles one that the recipe asked for in vain, with that one. Both are dotted."""
        found: dict[str, str] = {}
        for key, value in self._values.items():
            if isinstance(value, Custom):
                found |= value.misspelt()
            if key not in self._read and (near := difflib.get_close_matches(str(key), self._missed, 1, cutoff=0.85)):
                found[f"{self._name}.{key}"] = f"{self._name}.{near[0]}"
        return found
