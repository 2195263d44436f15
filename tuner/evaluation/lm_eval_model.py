"""A generator as lm-eval's model."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from tuner.config.data_checks import has_rows
from tuner.config.tree import OVERRIDES
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.head import Head
from tuner.errors import UserError
from tuner.evaluation.lm_eval_settings import TaskSettings, task_settings
from tuner.generation.completions import progress_bar
from tuner.generation.generator import Answer, Generator
from tuner.generation.replicas import share_among_replicas
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling
from tuner.parallel.context_parallel import make_inputs
from tuner.parallel.expert_parallel import announce_pass

log = logging.getLogger("tuner")
_Pair = tuple[list[int], list[int]]  # a context and its continuation


class HarnessModel(TemplateLM):
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self._generator, self._encoder, self._cfg = generator, generator._encoder, generator._found.cfg
        self.max_length, cfg = generator._max_length, self._cfg
        # The length that a training cut its rows to must not cut a benchmark's questions.
        if not has_rows(cfg) or cfg.origins.get("tokenizer.max_seq_len") in OVERRIDES:
            self.max_length = min(self.max_length, cfg.tokenizer.max_seq_len or self.max_length)

    @property
    def eot_token_id(self) -> int:
        return self._encoder.tokenizer.end_of_text()

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self._encoder.tokenizer
        opening = tokenizer.backend.token_to_id(tokenizer.special_tokens.get("bos_token", ""))
        return self.eot_token_id if opening is None else opening

    @property
    def tokenizer_name(self) -> str:
        return self._encoder.tokenizer.digest

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens, opening = self._encoder.encode(string), self._encoder.tokenizer.opening
        return tokens if add_special_tokens is False or tokens[: len(opening)] == opening else opening + tokens

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        chat = self._encoder.tokenizer.chat()
        chat_history, _ = chat.markers.escape(chat_history, [])
        text = chat.render(chat.capabilities.message_format(chat_history), None, prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"].strip()  # the answer that the model is to go on with
        return text[: text.rindex(begun) + len(begun)]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._shared_likelihoods([(context, ending) for _, context, ending in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        scores = self._shared_likelihoods([pair for _, pair in windows])
        return np.bincount([index for index, _ in windows], [value for value, _ in scores], len(requests)).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[Sampling, list[Request]] = defaultdict(list)
        settings = [task_settings(each.args[1], self._cfg, each.task_name) for each in requests]
        contexts, shortened = [each.args[0] for each in requests], 0
        for index, (context, own) in enumerate(zip(contexts, settings, strict=True)):
            if (room := self.max_length - own.max_new_tokens) < 1:
                raise UserError(
                    f"The task asks for {own.max_new_tokens:,} new tokens, but only {self.max_length:,} tokens fit.\n"
                    "Lower max_new_tokens."
                )
            prompt = self.tok_encode(context) or [self.prefix_token_id]
            shortened += len(prompt) > room
            watch = self._watch_for(own.stops, context)
            groups[own.sampling].append(
                Request(index, prompt[-room:], own.max_new_tokens, self._encoder.eos_token_ids, watch)
            )
        if shortened:
            log.warning(f"{shortened:,} prompts do not fit beside their answers. As in lm-eval, their start is cut.")
        texts = [""] * len(requests)
        for sampling, group in groups.items():
            for request, answer in zip(group, self._generator._answers(group, sampling), strict=True):
                texts[request.row] = self._text_of(answer, contexts[request.row], settings[request.row])
        return texts

    def _text_of(self, answer: Answer, context: str, settings: TaskSettings) -> str:
        """Up to the first stop string. In the chat template, only what follows the reasoning."""
        text, tokens = answer.text, answer.tokens
        if self._cfg.apply_chat_template:
            alone = self._encoder.reasoning.answer_in(text, context, answer.cut_off)
            if alone != text.strip():
                text, tokens = alone, self._encoder.encode(alone)
        if settings.skip_special_tokens:
            text = self._encoder.tokenizer.backend.decode(tokens)
        return text[: min((text.find(stop) for stop in settings.stops if stop in text), default=None)]

    def _watch_for(self, stops: list[str], context: str) -> Callable[[list[int]], bool]:
        recent = max((len(stop.encode()) for stop in stops), default=0) + 2  # a token has a byte or more

        def has_stopped(tokens: list[int]) -> bool:
            if not any(stop in self._encoder.decode(tokens[-recent:]) for stop in stops):
                return False
            if not self._cfg.apply_chat_template:
                return True
            # A stop string ends the answer, and not the reasoning or the blank line before the answer.
            text = self._encoder.decode(tokens)
            begun = self._encoder.reasoning.answer_in(text, context, cut_off=True)
            if begun == text.strip():
                return True
            return bool(begun) and any(stop in text[text.rindex(begun) :] for stop in stops)

        return has_stopped

    @torch.no_grad()
    def _shared_likelihoods(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        return share_among_replicas(self._generator._stages, pairs, self._likelihoods)

    def _likelihoods(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        stages, scores = self._generator._stages, []
        with progress_bar("Scoring", len(pairs)) as bar:
            for rows in self._micro_batches(pairs):
                inputs = make_inputs(Batch.from_rows(rows), stages.mesh)
                announce_pass(stages.mesh)
                scores += [(value, not misses) for value, misses in stages[0](None, inputs, score=_sums).tolist()]
                bar.update(len(rows))
        return scores

    def _micro_batches(self, pairs: Sequence[_Pair]) -> Iterator[list[Row]]:
        rows: list[Row] = []
        held = 0
        for index, (context, ending) in enumerate(pairs):
            tokens = np.array((context + ending)[-self.max_length - 1 :])
            if rows and (held + len(tokens) > self._generator._tokens_a_pass or len(rows) == self._cfg.batch_size):
                yield rows
                rows, held = [], 0
            rows.append(Row(index, [TokenSequence(index, tokens, np.arange(len(tokens)) >= len(tokens) - len(ending))]))
            held += len(tokens)
        yield rows


def _sums(head: Head) -> Tensor:
    """For each sequence, its log-probability and the number of its tokens that are not the likeliest."""

    def judge(logits: Tensor, index: Tensor) -> Tensor:
        targets = head.tokens[index]
        picked = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
        return torch.stack([picked, (logits.argmax(-1) != targets).float()], dim=1)

    return torch.stack([head.sequence_sums(values) for values in head.map_logits(judge).unbind(1)], dim=1)
