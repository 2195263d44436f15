"""What the prompts of a call begin with, which is computed and held once: all of them, and then each group's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np

from tuner.core.decode_cache import Tier
from tuner.core.images import token_identities
from tuner.generation.request import ActiveRequest, Request

# Every pass reads a prefix apart from the tokens after it. For a prefix that spares fewer tokens, that costs more.
FEWEST_SPARED_TOKENS = 32


@dataclass(eq=False)
class Prefix:
    """The positions from `start` to `stop` of several prompts."""

    request: ActiveRequest  # one of them
    parent: "Prefix | None"
    stop: int
    users: int  # requests that have not finished

    @property
    def start(self) -> int:
        return self.parent.stop if self.parent else 0


class PromptTree:
    def __init__(self, requests: Sequence[ActiveRequest], *, may_share: bool = True) -> None:
        by_number: dict[int, list[ActiveRequest]] = {}
        for request, number in zip(requests, group_numbers([each.request for each in requests]), strict=True):
            by_number.setdefault(number, []).append(request)
        # Rows of like length come together, so that few keys are masked.
        groups = sorted(by_number.values(), key=lambda group: -group[0].length)
        self.requests = [request for group in groups for request in group]  # in the order in which they start
        self.common = _prefix_of(requests, None, copies=len(groups)) if may_share else None
        self.groups: list[Prefix] = []
        self.prefixes: dict[ActiveRequest, Prefix | None] = {}  # the last one before each request's own tokens
        for group in groups:
            if prefix := _prefix_of(group, self.common, copies=len(group)) if may_share else None:
                self.groups.append(prefix)
            self.prefixes |= dict.fromkeys(group, prefix or self.common)

    def tiers(self, slots: int) -> list[Tier]:
        """For the requests' own tokens, the groups' prefixes and the common one, with `slots` requests at a time."""
        own = max(request.max_length - (prefix.stop if prefix else 0) for request, prefix in self.prefixes.items())
        # A group's prefix stays until its last request ends. Slots stand idle only if most groups are half done.
        smallest = min((group.users for group in self.groups), default=1)
        held = len(self.groups) if slots >= len(self.requests) else min(len(self.groups), 2 * slots // smallest + 1)
        return [
            Tier(slots, own),
            Tier(min(held, slots), max((group.stop - group.start for group in self.groups), default=0)),
            Tier(1, self.common.stop) if self.common else Tier(0, 0),
        ]


def group_numbers(requests: Sequence[Request]) -> list[int]:
    """A row's samples are a group. So are rows that have one request each, and ask about the same pictures."""
    samples = Counter(request.row for request in requests)
    first_rows: dict[tuple[str, ...], int] = {}
    return [
        first_rows.setdefault(each.digests, each.row) if each.images and samples[each.row] == 1 else each.row
        for each in requests
    ]


def shared_length(requests: Sequence[ActiveRequest]) -> int:
    """Of what they all begin with. Each keeps its last token, whose logits it needs."""
    tokens, images = [each.tokens[:-1] for each in requests], [each.request.images for each in requests]
    if any(images):  # then they share all of a picture or none of it
        tokens = [each.tolist() for each in token_identities(list(map(np.array, tokens)), images)]
    return len(commonprefix(tokens))  # noqa: RUF071


def _prefix_of(requests: Sequence[ActiveRequest], parent: Prefix | None, copies: int) -> Prefix | None:
    """None unless it is worth holding apart. Without it, its tokens would be computed `copies` times."""
    prefix = Prefix(requests[0], parent, shared_length(requests), len(requests))
    return prefix if (copies - 1) * (prefix.stop - prefix.start) >= FEWEST_SPARED_TOKENS else None
