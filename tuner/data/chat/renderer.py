"""Jinja's sandbox, set up as chat templates expect it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tuner.data.chat import template_limits
from tuner.data.chat.template_limits import LimitExceeded
from tuner.data.notes import RowError
from tuner.errors import UserError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0"})


class _GenerationTag(Extension):
    """Some templates mark the assistant's text by hand. The marks are not needed, so only their body is kept."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own verdicts, reached sooner: they take most of a template's time."""

    intercepted_binops = template_limits.SIZED_OPERATORS
    concat = staticmethod(template_limits.join_output)  # type: ignore[assignment]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # all that Jinja judges by
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        template_limits.check_operands(operator, left, right)
        return template_limits.check_size(self.binop_table[operator](left, right))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # `message.role`, without an exception on the way
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    if len(source) > (most := template_limits.MAX_SOURCE_CHARACTERS):
        raise LimitExceeded(f"has more than {most:,} characters, the most that is read")
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.filters.update(template_limits.FILTERS)
    try:
        tree = template_limits.AddChecks().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))
    except (RecursionError, SyntaxError):  # Python's compiler has a limit on nested blocks too
        raise template_limits.too_deep() from None


class Renderer:
    """Raises jinja2.TemplateSyntaxError for a template that does not parse. `subject` names it in a refusal."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], subject: str = "The chat template") -> None:
        self._subject = subject
        try:
            self._template = _compiled(source)
        except LimitExceeded as limit:
            raise self._refusal(limit) from None
        self._variables = {
            **self._template.globals,
            **special_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.now().strftime,  # one moment, or midnight would fall between two renderings
        }

    def __call__(self, messages: Sequence[Any], tools: Sequence[Any] | None = None, prompt: bool = False) -> str:
        """The conversation as text; with `prompt`, followed by the header of the assistant's next turn."""
        variables = {**self._variables, "messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        variables[template_limits.TIMER] = template_limits.Timer()
        template = self._template
        try:
            # What `render` does, less its copies of the globals, which take as long as a short template.
            context = Context(template.environment, variables, template.name, template.blocks)
            return template_limits.join_output(template.root_render_func(context))
        except LimitExceeded as limit:
            raise self._refusal(limit) from None
        except MemoryError:
            raise self._refusal(template_limits.too_large()) from None
        except RecursionError:
            raise self._refusal(template_limits.too_deep()) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(f"The chat template refuses the conversation: {str(error).rstrip('.!')}.") from None

    def _refusal(self, limit: LimitExceeded) -> UserError:
        """Not a RowError: a run that skips broken rows would meet the limit again at each of them."""
        return UserError(f"{self._subject} {limit}.\nFix the template, or set tokenizer.chat_template=chatml.")
