"""Whole tensors on rank 0, one at a time, so that no rank ever holds the whole model."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tuner.core import ranks
from tuner.core.stage import Stages


def gather_tensors(
    stages: Stages, of: Callable[[nn.Parameter], Tensor | None] = lambda parameter: parameter
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter, or what `of` picks for it, in its true shape on the host, in the order of `stages.specs`.

    Only rank 0 gets anything, but every rank must run the iterator to its end.
    """
    own = {s.spec.name: (s, tensor) for s in stages.shards if s.owner and (tensor := of(s.parameter)) is not None}
    chunks = ranks.from_all_ranks({name: (shard.chunk, tensor.dtype) for name, (shard, tensor) in own.items()})
    for name, spec in stages.specs.items():
        part = own[name][0].view(own[name][1]) if name in own else None
        if ranks.rank() > 0:
            if part is not None and part.numel():
                dist.send(part.cpu().contiguous(), dst=0)
        elif holders := [(rank, *held[name]) for rank, held in enumerate(chunks) if name in held]:
            whole = torch.empty(spec.shape, dtype=holders[0][2])
            for rank, chunk, _ in holders:
                if rank == 0 and part is not None:
                    whole[chunk] = part
                elif whole[chunk].numel():
                    received = whole[chunk].contiguous()
                    dist.recv(received, src=rank)
                    whole[chunk] = received
            yield name, whole
