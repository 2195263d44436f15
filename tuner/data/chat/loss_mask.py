"""Which characters of a rendered conversation are trained, for any chat template.

An answer is what the template adds to the prompt that the model would be given for that turn. It is found from the
messages, never by searching the text, so nothing that a message says can move it.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from tuner.data.chat.lost_parts import REASONING, LostPart, find_lost_parts, is_plain
from tuner.data.chat.renderer import Renderer
from tuner.data.chat.template_capabilities import ANSWER, TemplateCapabilities, shared_length
from tuner.data.chat.turn_markers import Tools, TurnMarkers
from tuner.data.notes import RowError, excerpt
from tuner.data.readers.examples import is_trained
from tuner.data.readers.messages import Message

Span = tuple[int, int]
_OTHER_TEMPLATE = "Use a model whose template has them, or set tokenizer.chat_template=chatml."


class Marked(NamedTuple):
    """The text of one sequence."""

    text: str
    answers: list[Span]
    withheld: list[Span]  # assistant turns of weight 0; found only where the input is trained too


class Chat:
    def __init__(self, render: Renderer, capabilities: TemplateCapabilities, markers: TurnMarkers) -> None:
        self.render = render
        self.capabilities = capabilities
        self.markers = markers

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """The text after which the assistant answers. Like `mark`'s, it is for `Tokenizer.encode`."""
        self._check_support(messages, tools, lambda _: None)
        messages, tools = self.markers.escape(messages, tools)
        return self.render(self.capabilities.message_format(messages), tools, prompt=True)

    def mark(self, messages: list[Message], tools: Tools, note: Callable[[str], None], withheld: bool) -> list[Marked]:
        """One sequence, or several where a later turn's context does not hold an earlier turn as it was generated."""
        self._check_support(messages, tools, note)
        messages, tools = self.markers.escape(messages, tools, note)
        # Where the prompt has already closed the reasoning, there is no place to put it, and the row is refused below.
        inline = not self.capabilities.shows_reasoning and "</think>" not in self.capabilities.header
        if inline and any("reasoning_content" in message for message in messages):
            messages = [_inline_reasoning(message) for message in messages]
            note("reasoning_inlined")
        formatted = self.capabilities.message_format(messages)
        sequences = [] if is_trained(messages[-1]) else [Marked(self.render(formatted, tools), [], [])]
        for index in reversed(range(len(messages))):
            trained = is_trained(messages[index])
            if not (trained or (withheld and messages[index]["role"] == "assistant")):
                continue
            text, start, end = self._turn(messages[: index + 1], formatted[: index + 1], tools)
            generated = text[:end]
            host = next((sequence for sequence in sequences if sequence.text.startswith(generated)), None)
            if trained:
                _check_words(messages[index], text[start:end], index)
                if host is None:
                    sequences.append(host := Marked(text, [], []))
                host.answers.insert(0, (start, end))
            elif host is not None:
                host.withheld.append((start, end))
        sequences = [sequence for sequence in reversed(sequences) if sequence.answers]
        if len(sequences) > 1:
            note("split_turns")
        return sequences

    def _turn(self, messages: list[Message], formatted: list[Message], tools: Tools) -> tuple[str, int, int]:
        """The conversation up to and with its last message, and where that message's answer starts and ends."""
        capabilities, message = self.capabilities, messages[-1]
        text = self._render_every_part(messages, formatted, tools)
        prompt = self.render(formatted[:-1], tools, prompt=True) if len(formatted) > 1 else None
        if prompt is None:
            start = self._answer_start(text, formatted, tools)
        elif text.startswith(prompt):
            start = len(prompt)
        else:
            start = shared_length(prompt, text)
            # Either the prompt opens a reasoning block that this answer lacks, or the context itself was rewritten.
            if not capabilities.header.endswith(prompt[start:]):
                text, start = prompt + text[self._answer_start(text, formatted, tools) :], len(prompt)

        end = len(text.removesuffix(capabilities.trailer).rstrip())
        if stop := capabilities.stop_after_calls if "tool_calls" in message else capabilities.stop:
            text = text[:end] + stop
            end = len(text)
        return text, start, end

    def _render_every_part(self, messages: list[Message], formatted: list[Message], tools: Tools) -> str:
        """Refuses where the last answer, or what came since the trained answer before it, is not all shown."""
        last, text = len(messages) - 1, self.render(formatted, tools)
        first = last
        while first > 0 and not is_trained(messages[first - 1]):
            first -= 1
        if is_plain(messages, first):
            return text
        lost = []
        if is_trained(messages[last]):
            message_format = self.capabilities.message_format
            lost = find_lost_parts(messages, first, text, lambda changed: self.render(message_format(changed), tools))
        content = messages[last]["content"]
        stripped = "</think>" in content and (LostPart(last, REASONING) in lost or _lost_words(content, text))
        if stripped and (restored := self._with_reasoning(messages[last], formatted, tools)):
            text = restored
            if "reasoning_content" not in messages[last]:
                lost = [part for part in lost if part.message != last]
        if lost:
            raise _left_out(lost[0], messages[lost[0].message]["role"])
        return text

    def _stand_in(self, formatted: list[Message], tools: Tools) -> str:
        return self.render(
            formatted[:-1] + self.capabilities.message_format([{"role": "assistant", "content": ANSWER}]), tools
        )

    def _answer_start(self, text: str, formatted: list[Message], tools: Tools) -> int:
        other = self._stand_in(formatted, tools)
        return shared_length(other.rpartition(ANSWER)[0].removesuffix(self.capabilities.lead), text)

    def _with_reasoning(self, message: Message, formatted: list[Message], tools: Tools) -> str | None:
        """DeepSeek-R1's template strips reasoning even from the last answer; the model generates it all the same."""
        capabilities = self.capabilities
        if "tool_calls" in message or capabilities.lead.strip() or "</think>" in capabilities.header:
            return None
        before, _, after = self._stand_in(formatted, tools).rpartition(ANSWER)
        return before + message["content"] + after

    def _check_support(self, messages: list[Message], tools: Tools, note: Callable[[str], None]) -> None:
        capabilities = self.capabilities
        if not capabilities.shows_calls and any("tool_calls" in message for message in messages):
            raise RowError(f"The row has tool calls, which the chat template would leave out. {_OTHER_TEMPLATE}")
        if not capabilities.shows_results and any(message["role"] == "tool" for message in messages):
            raise RowError(f"The row has tool results, which the chat template would leave out. {_OTHER_TEMPLATE}")
        if tools and not capabilities.shows_tools:
            if not capabilities.shows_calls:
                raise RowError(f"The row has tools, which the chat template would leave out. {_OTHER_TEMPLATE}")
            note("tools_not_shown")
        if not capabilities.shows_system and messages[0]["role"] == "system" and messages[0]["content"].strip():
            raise RowError(
                "The row has a system message, and the chat template has no place for one. Move its text into the "
                "user's turn, or set tokenizer.chat_template to a template that has."
            )


def _inline_reasoning(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    inlined = {**message}
    inlined["content"] = f"<think>\n{inlined.pop('reasoning_content').strip()}\n</think>\n\n{message['content']}"
    return inlined


def _lost_words(content: str, text: str) -> str | None:
    """Templates may trim an answer, and set out its reasoning in their own way."""
    if content in text:
        return None
    return next((piece for piece in map(str.strip, re.split("</?think>", content)) if piece not in text), None)


def _check_words(message: Message, answer: str, index: int) -> None:
    """A part that is rendered may still be cut short, or lie outside the answer."""
    words = _lost_words(message["content"], answer)
    thought = message.get("reasoning_content")
    if (thought and _lost_words(thought, answer)) or (words and words in message["content"].rpartition("</think>")[0]):
        raise _left_out(LostPart(index, REASONING), "assistant")
    if words:
        raise _left_out(LostPart(index, f"the text {excerpt(words, 40)}"), "assistant")


def _left_out(part: LostPart, role: str) -> RowError:
    number = part.message + 1
    if role in ("system", "developer") and number > 1:
        return RowError(f"The chat template leaves out message {number}: a system message must come first.")
    effect = "it would not be trained" if role == "assistant" else "the model would not see it"
    fix = "Set tokenizer.chat_template to a template that keeps it, such as chatml."
    if part.description == REASONING:
        fix += " To train without reasoning, set KEY.drop_reasoning=true."
    return RowError(f"The chat template leaves out {part.description} of message {number}, so {effect}. {fix}")
