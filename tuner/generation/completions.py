"""`generate`: completions from a model's stages, under any layout, also in the middle of a training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from tuner.core import ranks
from tuner.core.layer_spec import Feature
from tuner.core.module_mode import eval_mode
from tuner.core.ops.frozen_weights import frozen_weights
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.generation.decode import DecodeLoop
from tuner.generation.memory import COPIES_SHARE, Capacity, spare_memory
from tuner.generation.prompt_tree import group_numbers
from tuner.generation.replicas import deal_rows, replica_count, share_among_replicas
from tuner.generation.request import ActiveRequest, Completion, Request
from tuner.generation.sampling import Sampling
from tuner.generation.static_batches import StaticBatchLoop
from tuner.parallel.fsdp import gathered_weights

# Not cuDNN, which plans anew for each length of the keys, and is reported to compute single queries wrongly on B200s.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class _Session:
    spare_bytes: int
    loop: DecodeLoop | None = None  # this replica's latest, with its cache
    owners: dict[tuple[int, int], int] = field(default_factory=dict)  # the replica of each row and sample


_sessions: dict[int, _Session] = {}  # the open ones, by the id of their stages


def generate(
    stages: Stages,
    requests: Sequence[Request],
    sampling: Sampling,
    *,
    max_batch_tokens: int,
    max_batch_size: int | None = None,
    show_progress: bool = False,
) -> list[Completion]:
    """A completion for each request, in order. Every rank passes the same arguments, and gets all the completions.

    Weights, gradients, dropout modes and torch's random state are as they were afterwards. `max_batch_tokens` bounds
    the prompt tokens in one forward pass, and `max_batch_size` the sequences; by default, as many as fit in memory.
    Requests with the same `row` are a group, whose prompt is computed once. Likewise a picture that rows ask about.
    """
    _check_requests(stages, requests, sampling)
    if not requests:
        return []

    def complete(own: Sequence[Request]) -> list[Completion]:
        active = [ActiveRequest(request) for request in own]
        with progress_bar("Answering", len(own) if show_progress else 0) as bar, sdpa_kernel(_ATTENTION_BACKENDS):
            if unfinished := [each for each in active if not each.done]:
                _loop_for(unfinished, session, sampling, capacity).run(bar.update)
        return [each.completion for each in active]

    gpus = [stages.mesh.device] if stages.mesh.device.type == "cuda" else []
    with sampling_session(stages), torch.no_grad(), torch.random.fork_rng(gpus):
        session = _sessions[id(stages)]
        capacity = Capacity(stages, session.spare_bytes, max_batch_tokens, max_batch_size)
        keys = [(request.row, request.sample) for request in requests]
        if all(key in session.owners for key in keys):  # later turns go where the earlier ones are cached
            owners = [session.owners[key] for key in keys]
        else:
            owners = deal_rows(group_numbers(requests), replica_count(stages.mesh))
            session.owners = dict(zip(keys, owners, strict=True))
        return share_among_replicas(stages, requests, complete, owners)


@contextmanager
def sampling_session(stages: Stages) -> Iterator[None]:
    """Around several calls of `generate` between which no weight changes, such as a step's turns. Collective.

    Weights are gathered and adapters folded in once for all. A call whose prompts all continue the last call's answers,
    each under its row and sample, goes on from their cache if that still holds them.
    """
    if id(stages) in _sessions:
        yield
        return
    shards = [parameter for _, parameter in stages.named_parameters()]
    with eval_mode(*stages), gathered_weights(stages):
        spare_bytes = spare_memory(stages, shards)
        _sessions[id(stages)] = _Session(spare_bytes)
        try:
            with frozen_weights(stages, copy_bytes=int(COPIES_SHARE * spare_bytes)):
                yield
        finally:
            _sessions.pop(id(stages)).loop = None


def _loop_for(
    requests: Sequence[ActiveRequest], session: _Session, sampling: Sampling, capacity: Capacity
) -> DecodeLoop | StaticBatchLoop:
    if not capacity.stages.architecture.supports(Feature.CONTINUOUS_BATCHING):
        return StaticBatchLoop(requests, sampling, capacity)
    if not (session.loop and session.loop.resume(requests, sampling, capacity)):
        session.loop = None  # frees its cache first
        session.loop = DecodeLoop(requests, sampling, capacity)
    return session.loop


def progress_bar(title: str, total: int) -> tqdm:
    return tqdm(desc=title, total=total, leave=False, disable=ranks.rank() > 0 or total < 2 or None)


def _check_requests(stages: Stages, requests: Sequence[Request], sampling: Sampling) -> None:
    """Ranks that disagreed would wait for each other for ever, or get the completions of other prompts."""
    hashes = [hash((each.row, each.sample, each.max_new_tokens, *each.prompt)) for each in requests]
    own = sampling, hashes, [each.digests for each in requests]
    if any(other != own for other in ranks.from_all_ranks(own)):
        raise UserError(
            "The ranks were given different prompts or sampling settings to generate with.\n"
            "Pass the same ones on every rank: they are shared out, and every rank gets all the answers."
        )
    limit = stages.architecture.max_positions
    for request in requests:
        if not request.prompt or len(request.prompt) + request.max_new_tokens > limit:
            raise UserError(
                f"Row {request.row} has {len(request.prompt):,} tokens and asks for {request.max_new_tokens:,} more. "
                f"The model needs at least one, and takes {limit:,} in all."
            )
