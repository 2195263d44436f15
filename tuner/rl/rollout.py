"""What reinforcement learning passes around: a prompt, and an episode that the model sampled for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.core.images import ImageSpan
from tuner.data.readers.messages import Message


@dataclass(frozen=True, kw_only=True)
class PromptRow:
    row: int  # its place in its split, counted from 0. It keys the draws, so no two rows of a step share it
    where: str  # as a message names it, such as `train.jsonl, line 12`
    prompt: str | list[Message]  # as reward functions get it: text where the row had text, else its messages
    messages: list[Message]  # as the model is asked, with the system prompt. Empty where it continues plain text
    token_ids: list[int]  # up to and including the opening of the model's turn
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's other columns, such as `answer`
    tools: Sequence[dict[str, Any]] = ()  # the definitions that the chat template was given
    images: Sequence[ImageSpan] = ()  # by their places in `token_ids`. The text has `<image>` for each


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One completion of a prompt. With tools, it runs over several turns, and holds the tools' results too."""

    prompt: PromptRow
    sample: int  # which of its group this is, counted from 0
    token_ids: list[int]  # all that follows the prompt, with the end token if one was drawn
    drawn: list[bool]  # for each of `token_ids`, whether the model drew it. Only those are trained
    log_probs: list[float]  # for each of `token_ids`, in the distribution that it was drawn from; 0 if not drawn
    completion: str | list[Message]  # as reward functions get it: text for a text prompt without tools, else messages
    truncated: bool  # it was cut off, at `grpo.max_new_tokens`, `grpo.max_turns` or the model's length
    answer: str = ""  # the model's last turn without its reasoning, which `tune eval`'s scores compare
    tool_calls: int = 0  # that were answered, malformed ones too
    tool_errors: int = 0  # of those, how many got an error for a result
