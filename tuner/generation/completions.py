"""`generate`: completions from a model's stages, under any layout, also in the middle of a training."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from tuner.core import ranks
from tuner.core.layer_spec import Feature
from tuner.core.module_mode import eval_mode
from tuner.core.params import local
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.generation.decode import DecodeLoop
from tuner.generation.request import ActiveRequest, Completion, Request
from tuner.generation.sampling import Sampling
from tuner.generation.static_batches import StaticBatchLoop
from tuner.parallel.expert_parallel import serving_experts
from tuner.parallel.fsdp import gathered_weights

T = TypeVar("T")
R = TypeVar("R")
_MOST_SLOTS = {"cpu": 64, "cuda": 256}
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.6}  # of the memory that the weights and the optimizer leave
_TRAINING_COPIES = 4  # of a trained parameter's shard: itself, its gradient and AdamW's two moments
# Not cuDNN, which plans anew for each length of the keys, and is reported to compute single queries wrongly on B200s.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    """
    _check_requests(stages, requests, sampling)
    if not requests:
        return []
    kind = DecodeLoop if stages.architecture.supports(Feature.CONTINUOUS_BATCHING) else StaticBatchLoop
    loop = kind(stages, sampling, max_batch_size or _slots_that_fit(stages, requests), max_batch_tokens)

    def complete(own: Sequence[Request]) -> list[Completion]:
        active = [ActiveRequest(request) for request in own]
        with progress_bar("Answering", len(own) if show_progress else 0) as bar:
            if unfinished := [each for each in active if not each.done]:
                with sdpa_kernel(_ATTENTION_BACKENDS):
                    loop.run(unfinished, bar.update)
        return [each.completion for each in active]

    gpus = [stages.mesh.device] if stages.mesh.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(gpus), eval_mode(*stages), gathered_weights(stages):
        return share_among_replicas(stages, requests, complete)


def share_among_replicas(stages: Stages, items: Sequence[T], work: Callable[[Sequence[T]], list[R]]) -> list[R]:
    """Each replica works on its share of the items, and every rank gets all the results in order.

    A replica is the TP and pipeline ranks that hold one whole model between them. Once FSDP's weights are gathered,
    every data- and context-parallel rank belongs to a replica of its own, and needs no collective with another. Only
    under expert parallelism do replicas compute for each other, so each pass of `work` begins with `announce_pass`.
    """
    mesh = stages.mesh
    count = mesh.dp_replicate.size * mesh.fsdp.size
    replica = mesh.dp_replicate.rank * mesh.fsdp.size + mesh.fsdp.rank
    own = items[replica::count]

    def own_results() -> list[R]:
        with serving_experts(stages):
            return work(own) if own else []

    results = ranks.on_every_rank(own_results)
    is_reporting = mesh.tp.rank == 0 and mesh.pp.rank == 0
    shares = dict(share for share in ranks.from_all_ranks((replica, results) if is_reporting else None) if share)
    return [shares[index % count][index // count] for index in range(len(items))]


def progress_bar(title: str, total: int) -> tqdm:
    return tqdm(desc=title, total=total, leave=False, disable=ranks.rank() > 0 or total < 2 or None)


def _check_requests(stages: Stages, requests: Sequence[Request], sampling: Sampling) -> None:
    """Ranks that disagreed would wait for each other for ever, or get the completions of other prompts."""
    own = sampling, [hash((each.row, each.sample, each.max_new_tokens, *each.prompt)) for each in requests]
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


def _slots_that_fit(stages: Stages, requests: Sequence[Request]) -> int:
    """By all the device's memory, because what is free just now would differ from run to run."""
    mesh, architecture = stages.mesh, stages.architecture
    if mesh.device.type == "cuda":
        memory = torch.cuda.get_device_properties(mesh.device).total_memory
    else:
        memory = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    itemsize = mesh.compute_dtype.itemsize
    on_other_ranks = architecture.expert_parameter_count * (1 - 1 / mesh.ep.size)
    weights = itemsize * (architecture.parameter_count - on_other_ranks) / (mesh.tp.size * mesh.pp.size)
    trained = sum(local(each.detach()).nbytes for _, each in stages.named_parameters() if each.requires_grad)
    room = _CACHE_SHARE[mesh.device.type] * (memory - weights - _TRAINING_COPIES * trained)
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    fitting = int(room / architecture.cache_bytes(longest, mesh.tp.size, itemsize))
    return max(1, min(_MOST_SLOTS[mesh.device.type], *ranks.from_all_ranks(fitting)))
