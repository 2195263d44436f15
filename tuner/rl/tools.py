"""Running the model's calls of the user's Python functions."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NamedTuple

from tuner.config.run_checks import seconds
from tuner.config.schema import Config
from tuner.data.readers.messages import Message
from tuner.data.tool_definitions import tool_definitions, tool_functions, tool_signature
from tuner.generation.prompt import PromptEncoder
from tuner.rl.tool_format import ToolCall, ToolFormat
from tuner.rl.user_calls import Caller, Outcome, TimedOut, seeded

_LONGEST_ERROR = 500  # characters


class ToolResult(NamedTuple):
    message: Message
    failed: bool


class _Refused(Exception):
    """A call that reached no function. The message is for the model."""


class Tools:
    """Empty, and false, without `grpo.tools`. The functions are imported on first use, which is on rank 0."""

    def __init__(self, cfg: Config) -> None:
        assert cfg.grpo is not None
        self._cfg, self._names = cfg, cfg.grpo.tools
        self.max_turns = cfg.grpo.max_turns
        self._timeout = seconds(cfg.grpo, "tool_timeout")
        self._format: ToolFormat | None = None
        self._caller = Caller()

    def __bool__(self) -> bool:
        return bool(self._names)

    def format_for(self, encoder: PromptEncoder) -> ToolFormat:
        """Refuses a chat template in which the model could not call a tool."""
        if self._format is None:
            self._format = ToolFormat(encoder, tool_definitions(self._cfg), self._cfg)
        return self._format

    def run(self, calls: Sequence[ToolCall], seed: int) -> list[ToolResult]:
        """A result for each call. One that fails in any way gets `{'error': ...}`, as in TRL. Rank 0 only."""
        with seeded(seed):
            outcomes = self._caller.run([partial(self._call, call) for call in calls], self._timeout)
        return [self._result(call, outcome) for call, outcome in zip(calls, outcomes, strict=True)]

    def close(self) -> None:
        self._caller.close()

    @cached_property
    def _functions(self) -> dict[str, Callable[..., Any]]:
        return tool_functions(self._cfg)

    def _call(self, call: ToolCall) -> Any:
        """The name only selects one of the user's functions, and the arguments are plain data."""
        tools = ", ".join(self._functions)
        if call.arguments is None:
            raise _Refused(f"The call is malformed. Write it in the format for tool calls. The tools are: {tools}.")
        if call.name not in self._functions:
            raise _Refused(f"There is no tool {call.name}. The tools are: {tools}.")
        function = self._functions[call.name]
        try:
            tool_signature(function).bind(**call.arguments)
        except TypeError as error:
            raise _Refused(f"Wrong arguments for {call.name}: {error}.") from None
        return function(**deepcopy(call.arguments))

    def _result(self, call: ToolCall, outcome: Outcome) -> ToolResult:
        value, error = outcome
        if isinstance(error, TimedOut):
            value = {"error": "The call timed out."}
        elif error is not None:
            cause = str(error) if isinstance(error, _Refused) else f"{type(error).__name__}: {error}"
            value = {"error": self._cfg.environment.conceal(cause)[:_LONGEST_ERROR]}
        content = str(value).encode(errors="replace").decode()  # half of a character would stop the tokenizer
        name = call.name if call.name in self._functions else "unknown"
        return ToolResult({"role": "tool", "name": name, "content": content}, error is not None)
