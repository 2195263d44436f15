"""What is asked of a model, in tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field


@dataclass(eq=False)
class Request:
    """One answer, as far as it has been generated."""

    id: int  # keys its random draws
    prompt: list[int]
    max_new_tokens: int  # new tokens
    eos_token_ids: Collection[int]
    watch: Callable[[list[int]], object] | None = None  # sees the answer grow, and ends it by returning true
    tokens: list[int] = field(default_factory=list)  # without the token that ends it
    ended: bool = False  # and was not cut off at `max_new_tokens`

    @property
    def done(self) -> bool:
        return self.ended or len(self.tokens) >= self.max_new_tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def key(self) -> tuple[int, int]:
        return self.id, len(self.tokens)

    def add(self, token: int) -> None:
        if token in self.eos_token_ids:
            self.ended = True
            return
        self.tokens.append(token)
        self.ended = bool(self.watch and self.watch(self.tokens))
