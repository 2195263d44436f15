"""A loaded model that answers prompts, on any number of processes."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import psutil
import torch
from tokenizers.decoders import DecodeStream
from tqdm import tqdm

from tuner.assembly.build import build_meta_model, load_weights, split_pipeline
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.devices import auto_micro_batch_tokens
from tuner.core.out_of_memory import failed_allocation
from tuner.core.stage import Stages
from tuner.data.notes import RowError, counted, printable
from tuner.errors import RunError, UserError
from tuner.generation.decode import decode_loop
from tuner.generation.prompt import Prompt, with_system
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling
from tuner.inference.generator_source import GeneratorSource
from tuner.parallel.process_groups import open_mesh
from tuner.parallel.tensor_parallel import apply_tensor_parallel
from tuner.transforms import apply_transforms

log = logging.getLogger("tuner")

T = TypeVar("T")
R = TypeVar("R")
NEW_TOKENS = 512
_MOST_SLOTS = {"cpu": 64, "cuda": 256}
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.6}  # of the memory that the weights leave


class Answer(NamedTuple):
    text: str
    tokens: list[int]  # without the one that ends it
    cut_off: bool  # by max_new_tokens, or by the model's length


@contextmanager
def open_generator(source: GeneratorSource) -> Iterator["Generator"]:
    """Assemble the model as a training does. Each TP group has a copy, and takes its share of the prompts."""
    cfg = source.cfg
    try:
        with open_mesh(source.layout, cfg) as mesh:
            model = build_meta_model(source.source, vocab_size=source.encoder.tokenizer.vocab_size)
            with _without_notices():  # they speak of training
                apply_transforms(model, cfg)
            stages = split_pipeline(model, mesh)
            apply_tensor_parallel(stages, mesh, source.tp_plan)
            load_weights(stages, source.source, mesh, seed=cfg.seed)
            stages[0].requires_grad_(False).eval()
            yield Generator(stages, source)
    except (RuntimeError, MemoryError) as error:
        if not failed_allocation(error):
            raise
        raise RunError(
            f"{source.name} ran out of memory.\nLower batch_size or max_new_tokens, or split the model over more "
            "devices with --nproc_per_node N tensor_parallel_dim=N."
        ) from error


class Generator:
    """Call its methods on every rank, with the same arguments. Every rank gets all the results."""

    def __init__(self, stages: Stages, found: GeneratorSource) -> None:
        cfg = found.cfg
        self._stages, self._found, self._encoder = stages, found, found.encoder
        self._sampling = Sampling(cfg.temperature, cfg.top_k, cfg.top_p, cfg.seed)
        self._max_length = stages.source.architecture.max_positions
        self._tokens_a_pass = cfg.micro_batch_tokens or auto_micro_batch_tokens(
            replace(cfg, optimizer_in_bwd=False), stages.source.architecture
        )
        self._asked = 0  # so that the same prompt, asked again, draws other tokens

    def answer(self, prompts: Sequence[Prompt], max_new_tokens: int | None = None) -> list[Answer]:
        """An answer to each prompt, in order."""
        return self._answers([self._request(encode_prompt(self._found, each), max_new_tokens) for each in prompts])

    def stream(self, prompt: Prompt, write: Callable[[str], object]) -> Answer:
        """Rank 0 calls `write` with each piece of the answer, as soon as it is whole characters."""
        request, pieces = self._request(encode_prompt(self._found, prompt)), DecodeStream(skip_special_tokens=False)

        def watch(tokens: list[int]) -> None:
            if piece := pieces.step(self._encoder.tokenizer.backend, tokens[-1]):
                write(piece)

        request.watch = watch if ranks.rank() == 0 else None
        return self._answers([request])[0]

    def _request(self, prompt: list[int], max_new_tokens: int | None = None) -> Request:
        max_new_tokens = min(
            max_new_tokens or self._found.cfg.max_new_tokens or NEW_TOKENS, self._max_length - len(prompt)
        )
        self._asked += 1
        return Request(self._asked, prompt, max_new_tokens, self._encoder.eos_token_ids)

    def _answers(self, requests: Sequence[Request], sampling: Sampling | None = None) -> list[Answer]:
        if not requests:
            return []
        decoding = decode_loop(self._stages, sampling or self._sampling, self._slots(requests), self._tokens_a_pass)

        def generate(own: Sequence[Request]) -> list[Answer]:
            with self._progress("Answering", len(own)) as bar:
                decoding.run(own, bar.update)
            return [Answer(self._encoder.decode(each.tokens), each.tokens, not each.ended) for each in own]

        return self._shared(requests, generate)

    @torch.no_grad()
    def _shared(self, items: Sequence[T], work: Callable[[Sequence[T]], list[R]]) -> list[R]:
        """Each TP group works on its share."""
        mesh = self._stages.mesh
        own = items[mesh.dp_rank :: mesh.dp_size]
        results = ranks.on_every_rank(lambda: work(own) if own else [])
        shares = ranks.from_all_ranks(results if mesh.tp.rank == 0 else [])[:: mesh.tp.size]
        return [shares[index % mesh.dp_size][index // mesh.dp_size] for index in range(len(items))]

    def _progress(self, title: str, total: int) -> tqdm:
        return tqdm(desc=title, total=total, leave=False, disable=ranks.rank() > 0 or total < 2 or None)

    def _slots(self, requests: Sequence[Request]) -> int:
        """As many as fit, by all the device's memory: what is free just now would differ from run to run."""
        if self._found.cfg.batch_size:
            return self._found.cfg.batch_size
        mesh, a = self._stages.mesh, self._stages.source.architecture
        if mesh.device.type == "cuda":
            memory = torch.cuda.get_device_properties(mesh.device).total_memory
        else:
            memory = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        size = mesh.compute_dtype.itemsize
        room = _CACHE_SHARE[mesh.device.type] * (memory - size * a.parameter_count / mesh.tp.size)
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        fitting = int(room / a.cache_bytes(longest, mesh.tp.size, size))
        return max(1, min(_MOST_SLOTS[mesh.device.type], *ranks.from_all_ranks(fitting)))


def as_asked(found: GeneratorSource, prompt: Prompt) -> Prompt:
    """With the system prompt that the model was trained with, unless the conversation has one."""
    if prompt.messages[0]["role"] == "system":
        return prompt
    return prompt._replace(messages=with_system(prompt.messages, found.system_prompt))


def encode_prompt(found: GeneratorSource, prompt: Prompt) -> list[int]:
    try:
        tokens = found.encoder.encode(found.encoder.text_of(as_asked(found, prompt)))
    except RowError as error:
        raise UserError(printable(f"{prompt.row}: {error}")) from None
    if not 0 < len(tokens) < (limit := found.source.architecture.max_positions):
        raise UserError(
            f"{prompt.row} has {counted(len(tokens), 'token')}, but {found.name} takes from 1 to {limit:,}, its answer "
            "included. Shorten it."
        )
    return tokens


def configured_system_prompt(cfg: Config) -> str | None:
    """The one that all the training's rows have."""
    prompts = {section.system_prompt for section in cfg.dataset}
    return prompts.pop() if len(prompts) == 1 else None


@contextmanager
def _without_notices() -> Iterator[None]:
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
