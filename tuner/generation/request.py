"""What is asked of a model and what it gives back, in tokens."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tuner.core.images import ImageSpan, multi_axis_positions
from tuner.errors import RunError


@dataclass(frozen=True)
class Request:
    """A prompt to continue. Requests that differ in `row` or `sample` draw independently."""

    row: int
    prompt: list[int]
    max_new_tokens: int
    eos_token_ids: Collection[int]
    watch: Callable[[list[int]], object] | None = None  # sees the tokens grow, and stops them by returning true
    sample: int = 0  # which of the row's completions this is
    images: Sequence[ImageSpan] = ()  # in order, by their places in `prompt`. None of them holds its last token

    @property
    def digests(self) -> tuple[str, ...]:
        """Of its pictures."""
        return tuple(span.picture.digest for span in self.images)


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the end token, if one was drawn
    log_probs: list[float] = field(default_factory=list)  # of each token, as `Sampling.choose` gives them
    finish_reason: Literal["eos", "stop", "length"] | None = None  # an end token, `watch`, or `max_new_tokens`

    @property
    def text_tokens(self) -> list[int]:
        """Without the end token."""
        return self.tokens[:-1] if self.finish_reason == "eos" else self.tokens


class ActiveRequest:
    """A request, with its completion as far as that has been generated."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.completion = Completion(finish_reason=None if request.max_new_tokens > 0 else "length")
        self.tokens = list(request.prompt)  # and then the completion's
        grids = [(span.stop - span.start, span.picture.grid) for span in request.images if span.picture.grid]
        self.has_grids = bool(grids)
        # Under M-RoPE, the text after the pictures is at its place in `tokens` less this.
        self.rope_lag = sum(length - max(grid) for length, grid in grids)

    @property
    def done(self) -> bool:
        return self.completion.finish_reason is not None

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_new_tokens

    @property
    def key(self) -> tuple[int, int, int]:
        """Of the next draw. Positions count from the prompt's start, so a conversation's later turn has new ones."""
        return self.request.row, self.request.sample, self.length

    def rope_positions(self, start: int, stop: int) -> np.ndarray:
        """M-RoPE's for that run of its tokens, [stop - start, 3]. The run cuts through no picture."""
        images = self.request.images
        if images and start < images[-1].stop:
            return multi_axis_positions(stop, [span for span in images if span.stop <= stop])[start:]
        return np.arange(start, stop)[:, None].repeat(3, axis=1) - self.rope_lag

    def span_across(self, position: int) -> ImageSpan | None:
        """The picture that a cut before this position would divide."""
        return next((span for span in self.request.images if span.start < position < span.stop), None)

    def add(self, token: int, log_prob: float) -> None:
        if not math.isfinite(log_prob):
            raise RunError("the model's logits are not finite. Its weights are damaged, or need dtype=fp32.")
        request, completion = self.request, self.completion
        self.tokens.append(token)
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        if token in request.eos_token_ids:
            completion.finish_reason = "eos"
        elif request.watch and request.watch(completion.tokens):
            completion.finish_reason = "stop"
        elif self.length >= self.max_length:
            completion.finish_reason = "length"
