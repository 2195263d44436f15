"""Telling a model's reasoning from its answer, by the marks that its chat template puts around reasoning."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tuner.data.chat.loss_mask import Chat
from tuner.data.chat.template_capabilities import ANSWER, QUESTION, shared_length
from tuner.data.notes import RowError

_THOUGHT = "probeThought"
_CALL = {"type": "function", "function": {"name": "tool", "arguments": {}}}
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass(frozen=True)
class ReasoningMarks:
    """The defaults are the marks that a row's reasoning is trained in where the template has none of its own."""

    opening: str = "<think>"
    closing: str = "</think>"
    answer_openings: tuple[str, ...] = ()  # what may come before the answer's words, such as a channel's name
    always_closed: bool = False  # the template closes the reasoning even before an answer that has none
    in_template: bool = False

    def is_open(self, prompt: str, generated: str) -> bool:
        """Whether the model is still reasoning at the end of `generated`."""
        _, closed, rest = generated.rpartition(self.closing)
        return self.opening in rest or (not closed and prompt.rstrip().endswith(self.opening))

    def answer_in(self, generated: str, prompt: str = "", cut_off: bool = False) -> str:
        """The text after the reasoning. Reasoning that is never closed is no part of it."""
        # Some prompts open reasoning that a finetune was taught to skip. Such a model ends without closing it.
        if self.is_open(prompt if cut_off or self.always_closed else "", generated):
            before, opened, _ = generated.rpartition(self.closing)[2].partition(self.opening)
            answer = before if opened else ""
        else:
            answer = generated.rpartition(self.closing)[2]
        for opening in self.answer_openings:
            answer = answer.lstrip().removeprefix(opening)
        return answer.strip()


def find_reasoning_marks(chat: Chat) -> ReasoningMarks:
    """Learnt by rendering an answer and a tool call that have reasoning."""

    def reply(**message: Any) -> str:
        turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", **message}]
        with suppress(RowError):
            return chat.render(chat.capabilities.message_format(turns)).rpartition(QUESTION)[2]
        return ""

    header, lead = chat.capabilities.header, chat.capabilities.lead.strip()
    answered = reply(content=ANSWER, reasoning_content=_THOUGHT).partition(ANSWER)[0]
    called = reply(content="", reasoning_content=_THOUGHT, tool_calls=[_CALL])
    before, shown, after = (answered if _THOUGHT in answered else called).partition(_THOUGHT)
    if not shown:
        return ReasoningMarks(answer_openings=(lead,), in_template=ReasoningMarks.opening in header)

    opening = before[shared_length(header, before) :].strip()
    if not opening and (markers := list(_MARKER.finditer(before))):  # the prompt opens it
        opening = before[markers[-1].start() :].strip()
    if _THOUGHT not in answered:
        first = _MARKER.search(after)
        closing, answer_opening = first[0] if first else "", ""
    else:
        # What a call has after its reasoning too closes that. The rest announces an answer.
        end = shared_length(after, called.partition(_THOUGHT)[2]) if _THOUGHT in called else len(after)
        closing, answer_opening = after[:end].strip(), after[end:].strip()
    if not (opening and closing):
        return ReasoningMarks()
    always_closed = closing in reply(content=ANSWER).partition(ANSWER)[0]
    return ReasoningMarks(opening, closing, (answer_opening, lead), always_closed, in_template=True)
