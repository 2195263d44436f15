"""The functions of `grpo.tools`, and their definitions for the chat template."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from tuner.config.components import name_of, resolve
from tuner.config.schema import Config
from tuner.errors import UserError, how_to_install


def tool_functions(cfg: Config) -> dict[str, Callable[..., Any]]:
    """By the name that the model calls. This imports the user's code."""
    found: dict[str, Callable[..., Any]] = {}
    for index, dotted_name in enumerate(cfg.grpo.tools if cfg.grpo else ()):
        described = cfg.describe(f"grpo.tools.{index}")
        function = resolve(dotted_name, described)
        if inspect.isclass(function) or not callable(function) or not name_of(function).isidentifier():
            raise UserError(f"{described}, which is not a function with a name. Write it with `def`.")
        if (name := name_of(function)) in found:
            raise UserError(f"{described}, but another tool is called {name} too. Rename one.")
        found[name] = function
    return found


def tool_definitions(cfg: Config) -> list[dict[str, Any]]:
    """As transformers writes them, so that the trained model meets the same prompt where it is served."""
    return [
        _definition(function, name, cfg.describe(f"grpo.tools.{index}"))
        for index, (name, function) in enumerate(tool_functions(cfg).items())
    ]


def beside_own_tools(own: Sequence[dict[str, Any]], configured: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row's tools, and then the config's, which replace those of the same name."""
    names = {tool["function"]["name"] for tool in configured}
    return [*(tool for tool in own if tool.get("function", tool).get("name") not in names), *configured]


def tool_signature(function: Callable[..., Any]) -> inspect.Signature:
    """The arguments that the model may give: not those that a `partial` has fixed."""
    signature = inspect.signature(function)
    fixed = function.keywords if isinstance(function, partial) else {}
    return signature.replace(parameters=[each for name, each in signature.parameters.items() if name not in fixed])


def _definition(function: Callable[..., Any], name: str, described: str) -> dict[str, Any]:
    try:
        from transformers.utils.chat_template_utils import get_json_schema
    except ImportError:
        raise UserError(
            f"{described}, and describing a tool needs transformers.\n{how_to_install('transformers')}."
        ) from None
    try:
        return get_json_schema(_documented(function, name))
    except Exception as error:  # the library raises its own two kinds, and passes on what a type hint raises
        raise UserError(
            f"{described}, which cannot be described to the model: {str(error).rstrip('.!')}.\n"
            "Give each argument a type hint, and the function a docstring that says what it does."
        ) from None


def _documented(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A stand-in that transformers can read, also for a `partial`, an object, or a docstring with no `Args:`."""
    inner = function.func if isinstance(function, partial) else function

    @wraps(inner if inspect.isroutine(inner) else type(inner).__call__)
    def stand_in() -> None: ...

    signature, doc = tool_signature(function), inspect.getdoc(inner) or inspect.getdoc(stand_in) or ""
    if doc and signature.parameters and not re.search(r"^\s*Args:", doc, re.MULTILINE):
        summary, returns, rest = doc.partition("\nReturns:")
        arguments = "".join(f"    {each}: {each}\n" for each in signature.parameters)
        doc = f"{summary}\n\nArgs:\n{arguments}{returns}{rest}"
    stand_in.__name__, stand_in.__doc__ = name, doc
    stand_in.__signature__ = signature  # type: ignore[attr-defined]
    return stand_in
