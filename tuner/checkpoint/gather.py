"""Whole tensors on rank 0, one at a time, so that no rank ever holds the whole model."""

from collections.abc import Callable, Iterator, Mapping, Sequence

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
    parts = {name: shard.view(tensor) for name, (shard, tensor) in own.items()}
    if ranks.rank() > 0:
        for name in stages.specs:
            if name in parts and parts[name].numel():
                dist.send(parts[name].cpu().contiguous(), dst=0)
        return

    holders = {name: {rank: held[name] for rank, held in enumerate(chunks) if name in held} for name in stages.specs}
    specs = [spec for name, spec in stages.specs.items() if holders[name]]
    arrivals = (_Arrival(spec.shape, holders[spec.name], parts.get(spec.name)) for spec in specs)
    arrival = next(arrivals, None)
    for spec in specs:
        assert arrival is not None
        whole = arrival.wait()
        arrival = next(arrivals, None)  # the next tensor travels while the caller writes this one
        yield spec.name, whole


class _Arrival:
    """One tensor on its way to rank 0, from all of its holders at once."""

    def __init__(
        self, shape: Sequence[int], holders: Mapping[int, tuple[tuple[slice, ...], torch.dtype]], own: Tensor | None
    ) -> None:
        self._whole = torch.empty(shape, dtype=next(dtype for _, dtype in holders.values()))
        self._receives = []
        for rank, (chunk, _) in holders.items():
            place = self._whole[chunk]
            if rank > 0 and place.numel():
                buffer = place if place.is_contiguous() else place.new_empty(place.shape)
                self._receives.append((dist.irecv(buffer, src=rank), place, buffer))
        if own is not None:
            self._whole[holders[0][0]] = own

    def wait(self) -> Tensor:
        while self._receives:
            work, place, buffer = self._receives.pop()
            assert work is not None
            work.wait()
            if buffer is not place:
                place.copy_(buffer)
        return self._whole
