"""The books of a translation: every key of the user's config is carried over, reported or refused."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tuner.config.builder import convert
from tuner.config.components import see_working_folder
from tuner.config.tree import Node
from tuner.errors import UserError, did_you_mean

COMPONENT = "_component_"
_IMPORTS_TORCHTUNE = re.compile(rb"^\s*(from|import)\s+torchtune\b", re.MULTILINE)


@dataclass
class Translation:
    recipe: str | None  # as the user named it
    needs_model: bool  # whether the model's folder must be there
    tree: Node  # of native keys
    without_effect: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def put(self, key: str, node: Node) -> None:
        *sections, name = key.split(".")
        parent = self.tree
        for section in sections:
            parent = parent.value.setdefault(section, node.holding({}))
        parent.value[name] = node

    def notice(self) -> str:
        """One message for the whole config."""
        groups = {"These differ from torchtune": self.differences, "These have no effect here": self.without_effect}
        return "\n".join(
            f"{title}:" + "".join(f"\n  {line}" for line in lines) for title, lines in groups.items() if lines
        )


class TorchtuneSection:
    """One mapping of the user's config. Reading a key takes it out, so that what is left has not been dealt with."""

    def __init__(self, name: str, node: Node, out: Translation) -> None:
        if not isinstance(node.value, dict):
            raise UserError(f"{name} is {_shown(node)} ({node.origin}), but must be a section.")
        self.name, self.node, self.out = name, node, out
        self.left: dict[str, Node] = dict(node.value)
        self.asked: list[str] = []

    def dotted(self, key: str) -> str:
        return ".".join(filter(None, [self.name, key]))

    def describe(self, key: str) -> str:
        if key not in self.node.value:
            return f"{self.dotted(key)} is not set" + (f" ({self.node.origin})" if self.name else "")
        return f"{self.dotted(key)} is {_shown(self.node.value[key])} ({self.node.value[key].origin})"

    def take(self, key: str) -> Node | None:
        """None where the key is absent or null."""
        self.asked.append(key)
        node = self.left.pop(key, None)
        return None if node is None or node.value is None else node

    def value(self, key: str, hint: Any, default: Any = None) -> Any:
        node = self.take(key)
        return default if node is None else convert(hint, node, self.dotted(key))

    def required(self, key: str, hint: Any = str) -> Any:
        if (value := self.value(key, hint)) is None:
            nearest = did_you_mean(key, self.left).replace("Did you mean", "Is it misspelt as")
            raise UserError(
                f"{self.describe(key)}.{nearest} Add it to the config, or add {self.dotted(key)}=... to the command."
            )
        return value

    def section(self, key: str) -> "TorchtuneSection | None":
        node = self.take(key)
        return TorchtuneSection(self.dotted(key), node, self.out) if node else None

    def required_section(self, key: str) -> "TorchtuneSection":
        if section := self.section(key):
            return section
        raise UserError(f"{self.describe(key)}, and a config in torchtune's format needs that section. Add it.")

    def component(self, known: Collection[str], otherwise: str) -> str:
        """The last part of the name of one of torchtune's components, which has moved between its modules."""
        name = self.required(COMPONENT)
        module, _, last = name.rpartition(".")
        if is_torchtunes(name) and last in known:
            return last
        nearest = did_you_mean(last, known).replace("mean ", f"mean {module}.") if is_torchtunes(name) else ""
        raise self.refuse(COMPONENT, f"which tune does not have.{nearest}\n{otherwise}")

    def node_for(self, key: str, native: str, value: Any) -> Node:
        """A native key's value. Messages about it will name the user's own key too."""
        source = self.node.value.get(key, self.node)
        mine = self.dotted(key if key in self.node.value else "")
        if not mine:
            return Node(None, "as in torchtune", source.layer).holding(value)
        origin = source.origin if mine == native else f"from {mine}, {source.origin}"
        return Node(None, origin, source.layer).holding(value)

    def give(self, key: str, native: str, value: Any) -> None:
        self.out.put(native, self.node_for(key, native, value))

    def carry(self, key: str, native: str, hint: Any, default: Any = None) -> Any:
        if (value := self.value(key, hint, default)) is not None:
            self.give(key, native, value)
        return value

    def ignore(self, keys: str, why: str, *, unless: Iterable[Any] = ()) -> None:
        """Report those of the keys that are set, except to a value that asks for what happens anyway."""
        nodes = {key: self.take(key) for key in keys.split()}
        if named := [
            f"{self.dotted(key)} ({node.origin})" for key, node in nodes.items() if node and node.plain() not in unless
        ]:
            self.out.without_effect.append(f"{', '.join(named)}: {why}.")

    def differs(self, key: str, how: str) -> None:
        self.out.differences.append(f"{self.describe(key)}: {how}.")

    def refuse(self, key: str, problem: str) -> UserError:
        return UserError(f"{self.describe(key)}, {problem}")

    def rest(self, native: Collection[str] = ()) -> dict[str, Node]:
        """What is left, which may only be keys of our own."""
        for key, node in self.left.items():
            if key not in native:
                nearest = did_you_mean(self.dotted(key), map(self.dotted, [*self.asked, *native]))
                raise UserError(f"{self.dotted(key)} ({node.origin}) is not a setting.{nearest or ' Remove it.'}")
        return self.left

    def pass_on(self, native_section: str, native: Collection[str]) -> None:
        for key, node in self.rest(native).items():
            self.out.put(f"{native_section}.{key}", node)

    def refuse_code_for_torchtune(self, key: str, dotted_name: str, instead: str) -> None:
        """Judged by its text, since importing it would fail."""
        see_working_folder()
        folders = None
        for part in dotted_name.split(".")[:-1]:
            if not (spec := part.isidentifier() and PathFinder.find_spec(part, folders)):
                return
            if spec.origin and imports_torchtune(Path(spec.origin)):
                raise self.refuse(key, f"but {spec.origin} imports torchtune, which tune does not provide.\n{instead}")
            folders = list(spec.submodule_search_locations or [])


def is_torchtunes(dotted_name: str) -> bool:
    return dotted_name.startswith("torchtune.")


def imports_torchtune(source: Path) -> bool:
    return source.suffix == ".py" and bool(_IMPORTS_TORCHTUNE.search(source.read_bytes()))


def _shown(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return "set"
    return "null" if node.value is None else str(node.text)
