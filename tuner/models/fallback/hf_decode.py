"""Generating in transformers' own loop and caches, with the caller's choice of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.core.stage import ChooseTokens


def generate(model: Any, prompts: Sequence[list[int]], max_new_tokens: int, choose: ChooseTokens) -> None:
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    width, device = max(map(len, prompts)), model.device
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    done = [False] * len(prompts)

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        chosen, done[:] = choose(logits)
        return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1)

    # With no end token of its own, transformers stops a row only when `choose` says so.
    model.generation_config = GenerationConfig(max_new_tokens=max_new_tokens, pad_token_id=0)
    model.generate(
        input_ids=tokens,
        attention_mask=mask,
        logits_processor=LogitsProcessorList([force_choice]),
        stopping_criteria=StoppingCriteriaList([lambda *_, **__: torch.tensor(done, device=device)]),
    )
