"""A config as it was written, before the schema applies: YAML values that remember where they were set."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from tuner.config.limits import Size, check_depth
from tuner.errors import UserError

OVERRIDE = "command-line override"
KEYWORD = "keyword argument"
OVERRIDES = (OVERRIDE, KEYWORD)  # the origins of what was set for this job alone
REQUIRED = "???"  # omegaconf's mark for a value that a later config or an override must give
NO_BREAK_SPACE = "It has a no-break space, as text pasted from a web page often does. Use ordinary spaces."

_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL", "None"]),
    **{spelling: True for word in ["true", "yes", "on"] for spelling in [word, word.title(), word.upper()]},
    **{spelling: False for word in ["false", "no", "off"] for spelling in [word, word.title(), word.upper()]},
    ".inf": float("inf"),
    "-.inf": float("-inf"),
}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_MAX_DIGITS = 100  # a longer number is read as a float
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass
class Node:
    value: Any  # a dict or list of Nodes, or a scalar
    origin: str
    layer: int = 0  # rises from the deepest base to the overrides
    text: str | None = None  # as typed, for keys that hold text: the revision 1234e56 is not a number

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def holding(self, value: Any) -> "Node":
        """A tree of plain values, all set where this node was."""
        if isinstance(value, dict):
            value = {str(key): self.holding(child) for key, child in value.items()}
        elif isinstance(value, list):
            value = [self.holding(child) for child in value]
        elif value is not None:
            return Node(value, self.origin, self.layer, str(value))
        return Node(value, self.origin, self.layer)


def read_scalar(text: str) -> Any:
    """An unquoted value. Unlike YAML 1.1, `2e-5` is a number, `010` is ten, and `1:30` and dates are text."""
    if text in _WORDS:
        return _WORDS[text]
    if len(text) <= _MAX_DIGITS and _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def read_yaml(content: bytes, name: str, layer: int, size: Size | None = None) -> Node:
    """`size` counts what the config's other files hold."""
    try:
        document = _Composer(content, name).get_single_node()
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise UserError(f"{name}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_message(error, name, content)) from None
    if document is None:
        return Node({}, name, layer)
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{name} is not a config: it must hold `key: value` lines, with a space after each colon.")
    return _from_yaml(document, name, layer, name, size or Size())


def read_override_value(text: str, layer: int) -> Node:
    """Only brackets and quotes are YAML here, so that a sentence with a colon or a # arrives whole."""
    Size().add(Size(characters=len(text)), OVERRIDE)
    if text.startswith(("[", "{", "'", '"')):
        try:
            document = _Composer(text, None).get_single_node()
            assert document is not None
            node = _from_yaml(document, OVERRIDE, layer, None, Size())
        except yaml.YAMLError:
            return Node(text, OVERRIDE, layer, text)
        node.text = text if node.text is None else node.text
        return node
    return Node(read_scalar(text), OVERRIDE, layer, text)


def _place(file: str | None, mark: Any) -> str:
    return f"{file}, line {mark.line + 1}" if file else OVERRIDE


class _Composer(yaml.SafeLoader):
    """Stops parsing at a limit, since a file far past one would take a minute, or overflow the stack."""

    def __init__(self, content: bytes | str, file: str | None) -> None:
        super().__init__(content)
        self._file, self._size, self._depth = file, Size(), 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node | None:
        where = _place(self._file, self.peek_event().start_mark)
        check_depth(self._depth, where)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._size.add(Size(values=0 if is_key else 1), where)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _from_yaml(node: yaml.Node, origin: str, layer: int, file: str | None, size: Size, depth: int = 0) -> Node:
    """An alias becomes a copy of what it names, so `size` counts each use."""

    def place(child: yaml.Node) -> str:
        return _place(file, child.start_mark)

    check_depth(depth, origin)
    size.add(Size(values=1, characters=len(node.value) if isinstance(node, yaml.ScalarNode) else 0), origin)
    if not node.tag.startswith("tag:yaml.org"):
        raise UserError(f"The YAML tag {node.tag} ({origin}) is not supported. If it is text, put it in quotes.")
    if isinstance(node, yaml.ScalarNode):
        return Node(node.value if node.style else read_scalar(node.value), origin, layer, node.value)
    if isinstance(node, yaml.SequenceNode):
        return Node([_from_yaml(item, place(item), layer, file, size, depth + 1) for item in node.value], origin, layer)

    children: dict[str, Node] = {}
    for key, value in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "{...}"
        if name in children:
            raise UserError(f"{name} is set twice ({children[name].origin}, and {place(key)}). Keep one of them.")
        children[name] = _from_yaml(value, place(key), layer, file, size, depth + 1)
    if merged := children.pop("<<", None):
        for anchor in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(anchor.value, dict):
                raise UserError(f"<< ({merged.origin}) must name a section, as in `<<: *name`.")
            children = anchor.value | children
    return Node(children, origin, layer)


def _syntax_message(error: yaml.MarkedYAMLError, name: str, content: bytes) -> str:
    # An unclosed quote or a missing colon is noticed lines later; its context has the line to mend.
    began_earlier = error.context_mark and "block" not in (error.context or "")
    mark = error.context_mark if began_earlier else error.problem_mark
    where = f"{name}, line {mark.line + 1}" if mark else name
    if "'\\t'" in (error.problem or ""):
        return f"{where} has a tab, which YAML does not allow there. Use spaces."
    if "'`'" in (error.problem or ""):
        return f"{where} has a backtick, as text pasted from Markdown does. Remove it, or any ``` lines."
    if mark and "\xa0".encode() in b"".join(content.splitlines()[max(0, mark.line - 1) : mark.line + 1]):
        return f"{where} is not valid YAML. {NO_BREAK_SPACE}"
    problem = ", ".join(part for part in [error.context, error.problem] if part)
    return (
        f"{where} is not valid YAML: {problem}.\n"
        "Check the indentation and the space after each colon, and put single quotes around text that has : or \\."
    )
