"""A model that answers conversations in text, whether it was loaded to answer or is being trained."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenizers.decoders import DecodeStream

from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.devices import auto_micro_batch_tokens
from tuner.core.images import ImageSpan
from tuner.core.model_source import ModelSource
from tuner.core.randomness import key_of
from tuner.core.stage import Stages
from tuner.core.terminal import printable
from tuner.data.images.prompts import may_name_images, with_images
from tuner.data.notes import RowError, counted
from tuner.errors import UserError
from tuner.generation.answer import Answer
from tuner.generation.completions import generate
from tuner.generation.prompt import Prompt, PromptEncoder, with_system
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling

NEW_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class PromptedModel:
    """How a model is asked."""

    name: str  # its path or hub id
    cfg: Config
    source: ModelSource
    encoder: PromptEncoder
    system_prompt: str | None  # that it was trained with


class Generator:
    """Generates answers from a loaded model. `open_generator` gives one.

    Call its methods on every rank, with the same arguments. Every rank gets all the results.
    """

    def __init__(self, stages: Stages, found: PromptedModel, sampling: Sampling, *, in_training: bool = False) -> None:
        self._stages, self._found, self._encoder, self._sampling = stages, found, found.encoder, sampling
        self._in_training = in_training
        self._max_length = stages.architecture.max_positions
        self._tokens_a_pass = prefill_tokens(found.cfg, stages)

    def answer(self, prompts: Sequence[Prompt], max_new_tokens: int | None = None) -> list[Answer]:
        """Answer the prompts in batches. A prompt that is listed several times is sampled anew each time.

        Args:
            prompts: The conversations to answer.
            max_new_tokens: The most tokens in an answer. `None` leaves that to the config.

        Returns:
            An answer to each prompt, in order.
        """
        requests = []
        samples = Counter[int]()
        for prompt in prompts:
            request = self._request(prompt, max_new_tokens)
            requests.append(replace(request, sample=samples[request.row]))
            samples[request.row] += 1
        return self._answers(requests)

    def stream(self, prompt: Prompt, write: Callable[[str], object]) -> Answer:
        """Answer one prompt, and pass on the text as it is generated.

        Args:
            prompt: The conversation to answer.
            write: Is called on rank 0 with each new piece of text, which is always whole characters.

        Returns:
            The whole answer.
        """
        pieces = DecodeStream(skip_special_tokens=False)

        def watch(tokens: list[int]) -> None:
            if piece := pieces.step(self._encoder.tokenizer.backend, tokens[-1]):
                write(piece)

        return self._answers([replace(self._request(prompt), watch=watch if ranks.rank() == 0 else None)])[0]

    def _draw_anew(self) -> None:
        """From now on, a prompt that was answered before draws other tokens."""
        self._sampling = replace(self._sampling, step=self._sampling.step + 1)

    def _request(self, prompt: Prompt, max_new_tokens: int | None = None) -> Request:
        """Its row is named by its tokens and images, so the other prompts of a call do not change its draws."""
        tokens, images = encode_prompt(self._found, prompt)
        if images and not self._stages.architecture.has_tower:
            cause = "no row of the run has one" if self._in_training else "`open_generator` was not given images=True"
            raise UserError(f"{prompt.row} has an image, but the model's vision tower is not loaded: {cause}.")
        wanted = max_new_tokens or self._found.cfg.max_new_tokens or NEW_TOKENS
        row, room = key_of(tokens, *(span.picture.digest for span in images)), self._max_length - len(tokens)
        return Request(row, tokens, min(wanted, room), self._encoder.eos_token_ids, images=images)

    def _answers(self, requests: Sequence[Request], sampling: Sampling | None = None) -> list[Answer]:
        completions = generate(
            self._stages,
            requests,
            sampling or self._sampling,
            max_batch_tokens=self._tokens_a_pass,
            max_batch_size=None if self._in_training else self._found.cfg.batch_size,
            show_progress=not self._in_training,
        )
        return [
            Answer(self._encoder.decode(each.text_tokens), each.text_tokens, each.finish_reason == "length")
            for each in completions
        ]


def prefill_tokens(cfg: Config, stages: Stages) -> int:
    """The most prompt tokens in one forward pass: as many as a training pass would take."""
    return cfg.micro_batch_tokens or auto_micro_batch_tokens(replace(cfg, optimizer_in_bwd=False), stages.architecture)


def as_asked(found: PromptedModel, prompt: Prompt) -> Prompt:
    """With its images in its messages, and the system prompt that the model was trained with, unless it has one."""
    if prompt.images or any(map(may_name_images, prompt.messages)):
        try:
            prompt = prompt._replace(messages=with_images(prompt.messages, prompt.images), images=())
        except RowError as error:
            raise UserError(printable(f"{prompt.row}: {error}")) from None
    if prompt.messages[0]["role"] == "system":
        return prompt
    return prompt._replace(messages=with_system(prompt.messages, found.system_prompt))


def encode_prompt(found: PromptedModel, prompt: Prompt) -> tuple[list[int], list[ImageSpan]]:
    try:
        tokens, images = found.encoder.tokens_of(as_asked(found, prompt))
    except RowError as error:
        raise UserError(printable(f"{prompt.row}: {error}")) from None
    if not 0 < len(tokens) < (limit := found.source.architecture.max_positions):
        raise UserError(
            f"{prompt.row} has {counted(len(tokens), 'token')}, but {found.name} takes from 1 to {limit:,}, its answer "
            "included. Shorten it."
        )
    return tokens, images


def eos_token_ids_in(*settings: Mapping[str, Any]) -> list[int]:
    """The end tokens of the first of a model's settings, such as its generation config, that names any."""
    for each in settings:
        ids = each.get("eos_token_id")
        if isinstance(ids, int):
            return [ids]
        if ids:
            return list(ids)
    return []


def configured_system_prompt(cfg: Config) -> str | None:
    """The one that all the training's rows have."""
    prompts = {section.system_prompt for section in cfg.dataset}
    return prompts.pop() if len(prompts) == 1 else None
