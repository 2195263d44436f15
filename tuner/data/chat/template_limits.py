"""A chat template is a program. These limits stop one that loops, recurses or builds a huge value."""

import time
from collections.abc import Iterable, Sized
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

MAX_SOURCE_CHARACTERS = 200_000
MAX_CHARACTERS = 64_000_000  # four times the longest row
MAX_SECONDS = 3  # of CPU time, for one rendering
TIMER = "tuner timer"  # the variable that holds a rendering's Timer; no template can spell it
SIZED_OPERATORS = frozenset({"*", "**", "%"})

_UNTIMED_SECONDS = 0.05
_MAX_BITS = 100_000
_PADDING_CALLS = frozenset({"center", "ljust", "rjust", "zfill", "indent", "expandtabs"})


class LimitExceeded(Exception):
    """The message says what the template does, as in "takes more than 3 seconds"."""


def too_large() -> LimitExceeded:
    return LimitExceeded(f"builds a value of more than {MAX_CHARACTERS:,} characters, the most that is allowed")


def too_deep() -> LimitExceeded:
    return LimitExceeded("calls or nests itself more deeply than Python's recursion limit allows")


class Timer:
    """It counts CPU time, so that a busy machine refuses no template. That clock is slow, so it starts late."""

    def __init__(self) -> None:
        self.untimed_until = time.monotonic() + _UNTIMED_SECONDS
        self._started: float | None = None

    def check(self) -> None:
        if self._started is None:
            self._started = time.thread_time()
        if time.thread_time() - self._started > MAX_SECONDS:
            raise LimitExceeded(
                f"takes more than {MAX_SECONDS} seconds to write one conversation, the most that is allowed"
            )


@pass_context
def _check_time(context: Context, value: Any) -> Any:
    timer = context.parent[TIMER]
    if time.monotonic() > timer.untimed_until:
        timer.check()
    return value


def check_size(value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) > MAX_CHARACTERS:
        raise too_large()
    return value


def _check_width(value: Any) -> Any:
    if isinstance(value, int) and value > MAX_CHARACTERS:
        raise too_large()
    return value


FILTERS = {"tuner_time": _check_time, "tuner_size": check_size, "tuner_width": _check_width}


def check_operands(operator: str, left: Any, right: Any) -> None:
    """Refuse a product or a power before it is computed."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        if bits > _MAX_BITS:
            raise LimitExceeded(f"builds a number of more than {_MAX_BITS:,} bits, the most that is allowed")
    elif operator == "*":
        repeated, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(repeated, Sized) and isinstance(times, int) and len(repeated) * times > MAX_CHARACTERS:
            raise too_large()


def join_output(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        if length > MAX_CHARACTERS:
            raise too_large()
        kept.append(piece)
    return "".join(kept)


class AddChecks(NodeTransformer):
    """Checks the time wherever a template can repeat, and the size wherever it can keep a value to build on."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(_through("tuner_time", nodes.Const(None)), lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test is not None:
            node.test = _through("tuner_time", node.test)
        if isinstance(node, nodes.Assign):
            node.node = _through("tuner_size", node.node)
        if isinstance(node, nodes.Call | nodes.Filter):
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)
            check = "tuner_width" if name in _PADDING_CALLS else "tuner_size"
            if check == "tuner_width" or isinstance(node, nodes.Call):
                node.args = [_through(check, argument) for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _through(check, keyword.value)
        return node


def _through(name: str, value: Any) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno or 1)
