"""How generation shares out the memory that a model and its training leave."""

import os
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tuner.core import ranks
from tuner.core.decode_cache import Tier
from tuner.core.hardware import hardware
from tuner.core.params import local
from tuner.core.stage import Stages

_MOST_SLOTS = {"cpu": 64, "cuda": 256}
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.6}  # of the spare memory
COPIES_SHARE = 0.2  # likewise, for weights that are merged with their adapters, unpacked from NF4 or laid out anew
_TRAINING_COPIES = 3  # of a trained parameter's shard: its gradient and AdamW's two moments


def spare_memory(stages: Stages, shards: Collection[Tensor]) -> int:
    """The least of any rank, in bytes, once weights are gathered. `shards` are the parameters as they were before.

    It goes by all the device's memory, because what other programs leave free would differ from run to run.
    """
    device, gathered = stages.mesh.device, [parameter for _, parameter in stages.named_parameters()]
    taken = sum(local(each.detach()).nbytes for each in {*shards, *gathered})
    taken += _TRAINING_COPIES * sum(local(each.detach()).nbytes for each in shards if each.requires_grad)
    if device.type == "cuda":  # which may hold a teacher too
        taken = max(taken, torch.cuda.memory_allocated(device))
    memory = hardware().memory(device.type, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return max(0, min(ranks.from_all_ranks(memory - taken)))


@dataclass(frozen=True)
class Capacity:
    """How much a replica takes on at a time."""

    stages: Stages
    spare_bytes: int
    tokens_a_pass: int  # of prompts
    slots: int | None  # None: as many sequences as fit in memory

    def holds(self, tiers: Sequence[Tier]) -> bool:
        if self.slots:
            return tiers[0].slots <= self.slots
        mesh, architecture = self.stages.mesh, self.stages.architecture
        kind, share = mesh.device.type, (mesh.tp.size, mesh.compute_dtype.itemsize)
        held = sum(tier.slots * architecture.cache_bytes(tier.tokens, *share) for tier in tiers)
        # In the layer that is running, each sequence's prefill may gather all its keys, the shared ones too.
        longest = sum(tier.tokens for tier in tiers)
        gathered = tiers[0].slots * max(layer.mixer.cache_bytes(longest, *share) for layer in architecture.layers)
        return tiers[0].slots <= _MOST_SLOTS[kind] and held + gathered <= _CACHE_SHARE[kind] * self.spare_bytes

    def most_slots(self, wanted: int, tiers_for: Callable[[int], Sequence[Tier]]) -> int:
        """At least one. `tiers_for` gives the cache that a number of slots needs."""
        return max(1, bisect_left(range(1, wanted + 1), True, key=lambda slots: not self.holds(tiers_for(slots))))
