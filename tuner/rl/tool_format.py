"""How a chat template writes tool calls and their results, learnt by rendering a made-up call."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tuner.config.schema import Config
from tuner.data.escaping import Escaper, any_of
from tuner.data.notes import RowError
from tuner.data.readers.messages import Message
from tuner.errors import UserError
from tuner.evaluation.answer_parser import NOT_JSON, Untyped, same_arguments
from tuner.evaluation.tool_notations import NOTATIONS, Notation, parse_literal
from tuner.generation.prompt import PromptEncoder

log = logging.getLogger("tuner")

_NAME, _VALUE = "probe_tool", "probeValue"
_ARGUMENTS = {"count": 3, "query": _VALUE}
_ASKED: Message = {"role": "user", "content": "probeQuestion"}
_MARKER = re.compile(r"<[^<>\n=]+>|\[[A-Z_]+\]")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any] | None  # None: the model began a call that cannot be read


class ToolFormat:
    """Only the template's own notation counts as a call, since only that is read where the model is served."""

    def __init__(self, encoder: PromptEncoder, definitions: Sequence[dict[str, Any]], cfg: Config) -> None:
        self._encoder, self._definitions = encoder, list(definitions)
        self._parameters = {each["function"]["name"]: each["function"]["parameters"] for each in definitions}
        self._chat = encoder.tokenizer.chat(with_tools=True)
        owner = cfg.describe("tokenizer.chat_template" if cfg.tokenizer.chat_template else "model.path")
        try:
            self._learn_calls()
            self._text_after([{"role": "tool", "name": _NAME, "content": "probeResult"}])
        except RowError:
            raise UserError(
                f"grpo.tools is set, and {owner}, whose chat template has no format for tool calls and results that "
                "tune can read.\nUse a model whose template has one, or set tokenizer.chat_template=chatml."
            ) from None
        if not self._chat.capabilities.shows_tools:
            log.warning("The chat template does not list the tools. Describe them in dataset.system_prompt.")
        backend, source = encoder.tokenizer.backend, "".join(encoder.tokenizer.templates.values())
        added = backend.get_added_tokens_decoder()
        self._special = any_of(token.content for token in added.values() if token.special)
        markers = (each for each in added.values() if each.special or (each.content.strip() and each.content in source))
        self._escaper = Escaper(backend, {*self._chat.markers.escaper.tokens, *(each.content for each in markers)})

    def read_turn(self, text: str, context: str, cut_off: bool) -> tuple[Message, list[ToolCall]]:
        """The model's turn as a message, and its calls. `context` is the end of the text before the turn."""
        marks = self._encoder.reasoning
        answer = marks.answer_in(text, context, cut_off)  # a call that is only thought about is none
        words, calls = (answer, []) if cut_off else self._split(answer)
        message: Message = {"role": "assistant", "content": self._special.sub("", words).strip()}
        if thought := text.rpartition(marks.closing)[0].rpartition(marks.opening)[2].strip():
            message["reasoning_content"] = thought
        if readable := [call for call in calls if call.arguments is not None]:
            message["tool_calls"] = [_as_message_call(*call) for call in readable]
        return message, calls

    def tokens_after(self, results: Sequence[Message]) -> list[int]:
        """All that comes between the end token of a turn with calls and the model's next turn."""
        escaped = [result | {"content": self._escaper.escape(result["content"])} for result in results]
        # Encoded after the end token, since some tokenizers put a space before the first word of a text.
        encoded = self._escaper.encode([self._end + self._text_after(escaped)], self._encoder.tokenizer.encode)
        return encoded[0].tokens[1:].tolist()

    def _learn_calls(self) -> None:
        """Raises RowError."""
        marked = self._chat.mark([_ASKED, _calling([_NAME])], self._definitions, lambda _: None, withheld=False)[-1]
        tokens = self._encoder.encode(marked.text[slice(*marked.answers[-1])])
        self.end_token_id = tokens[-1]
        self._end = self._encoder.decode(tokens[-1:])
        call = self._encoder.reasoning.answer_in(self._encoder.decode(tokens[:-1]))
        opening = call.rpartition(_NAME)[0]
        own = [each for each in _MARKER.findall(opening) if each not in self._chat.capabilities.between_turns]
        # Llama's call is a bare JSON object, and gpt-oss's is addressed `to=functions.`.
        self._opening = own[0] if own else "" if opening.startswith("{") else opening.strip()
        self._closing = "".join(_MARKER.findall(call.rpartition(_VALUE)[2])[-1:])
        self._before_name = re.compile(re.escape(opening.strip()[-12:]) + r"\s*([\w.-]+)")
        self._notation = next(filter(lambda each: _reads_probe(each, call), NOTATIONS), None)
        ends_with_marker = self.end_token_id in self._encoder.tokenizer.backend.get_added_tokens_decoder()
        if not (self._notation and opening and ends_with_marker):
            raise RowError("The call cannot be told from other text.")

    def _split(self, answer: str) -> tuple[str, list[ToolCall]]:
        """The words before the first call, and the calls. A malformed call stays among the words."""
        if self._opening:
            words, *rest = answer.split(self._opening)
            pieces = [self._opening + piece for piece in rest]
        else:
            bare = self._special.sub("", answer).strip()
            words, pieces = ("", [bare]) if re.match(r'\{\s*"(name|type)"', bare) else (answer, [])
        calls = []
        for piece in pieces:
            found = self._calls_in(piece)
            words += "" if found else piece
            calls += found or [ToolCall("", None)]
        return words, calls

    def _calls_in(self, piece: str) -> list[ToolCall]:
        assert self._notation is not None
        names = {*self._parameters, *self._before_name.findall(piece)[:1]}
        found = self._notation(piece, names) if self._closing in piece else []
        if not all(isinstance(arguments, dict) for _, arguments in found):
            return []
        return [ToolCall(name, self._typed(name, arguments)) for name, arguments in found]

    def _typed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Where the notation writes the text 5 and the number 5 alike, the tool's type hint decides."""
        properties = self._parameters.get(name, {}).get("properties", {})

        def typed(key: str, value: Any) -> Any:
            if not isinstance(value, Untyped):
                return value
            parsed = parse_literal(value)
            wanted = properties.get(key, {})
            if parsed is NOT_JSON or (wanted.get("type") == "string" and not (parsed is None and "nullable" in wanted)):
                return str(value)
            return parsed

        return {key: typed(key, value) for key, value in arguments.items()}

    def _text_after(self, results: Sequence[Message]) -> str:
        """Raises RowError. It is cut from a made-up conversation, so that the model's own turns are never rendered."""
        capabilities, names = self._chat.capabilities, [result["name"] for result in results]
        for called in (names, names[:1]):  # Llama's template takes only one call a turn
            with suppress(RowError):
                messages = capabilities.message_format([_ASKED, _calling(called), *results])
                rest = self._chat.render(messages, self._definitions, prompt=True).partition(_VALUE)[2]
                # OLMo's template ends the last turn with another token than an earlier one.
                end = re.search(re.escape(self._end), rest) or any_of(capabilities.between_turns).search(rest)
                if end and capabilities.shows_results:
                    return rest[end.end() :]
        raise RowError("The chat template does not show the results.")


def _as_message_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _calling(names: Sequence[str]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [_as_message_call(name, _ARGUMENTS) for name in names]}


def _reads_probe(notation: Notation, call: str) -> bool:
    found = notation(call, [_NAME])
    return len(found) == 1 and found[0][0] == _NAME and same_arguments(found[0][1], _ARGUMENTS)
