"""Giving two trainings the same routes where a token's experts are nearly tied.

Rounding may then decide the choice, and another expert changes the gradients by far more than rounding does.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from tuner.core.routing import RouteObserver

_SAME_SCORES = 1e-5  # scores lie between 0 and 1, apart from a selection bias

_RouterKey = tuple[int, int, int]  # its number, experts and top_k: a teacher's routers have the same numbers
Routes = dict[_RouterKey, tuple[np.ndarray, np.ndarray]]  # all tokens' scores and choices


class RouteRecorder(RouteObserver):
    def __init__(self) -> None:
        self._calls: dict[_RouterKey, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def choice(self, router: int, scores: Tensor, chosen: Tensor) -> Tensor:
        self._calls[router, scores.shape[1], chosen.shape[1]].append((scores.cpu(), chosen.cpu()))
        return chosen

    @property
    def routes(self) -> Routes:
        return {
            key: (torch.cat([scores for scores, _ in calls]).numpy(), torch.cat([each for _, each in calls]).numpy())
            for key, calls in self._calls.items()
        }


class RouteReplayer(RouteObserver):
    """A token is known by its scores. One whose scores are off by more than rounding keeps its own choice."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes

    def choice(self, router: int, scores: Tensor, chosen: Tensor) -> Tensor:
        if (recorded := self._routes.get((router, scores.shape[1], chosen.shape[1]))) is None:
            return chosen
        their_scores, their_choices = (torch.from_numpy(each).to(scores.device) for each in recorded)
        distances, nearest = torch.cdist(scores, their_scores, p=torch.inf).min(1)
        return torch.where(distances[:, None] <= _SAME_SCORES, their_choices[nearest], chosen)
