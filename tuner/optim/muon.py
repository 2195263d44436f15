"""Muon for the matrices of the blocks, and AdamW for the rest, with one process's update on every layout.

Momentum stays sharded like its parameter. Only the orthogonalisation needs whole matrices, so the ranks trade their
parts, each works on its own share of the matrices, and they trade the results back.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from tuner.core.hardware import hardware
from tuner.core.ops.kernels import Kernel
from tuner.core.params import Shard
from tuner.core.randomness import key_of
from tuner.core.stage import Stages
from tuner.optim.low_bit_adamw import LowBitAdamW, random_bits, round_stochastically, row_chunks
from tuner.optim.matrix_exchange import MatrixExchange
from tuner.optim.muon_arguments import MuonArguments
from tuner.optim.muon_matrices import StoredMatrices, block_matrices, stored_matrices
from tuner.optim.newton_schulz import NewtonSchulz

# Small matrices are exchanged and orthogonalised together, up to this many values on a rank.
_VALUES_AT_ONCE = {"cpu": 2**22, "cuda": 2**25}


@dataclass(frozen=True)
class _Kind:
    """What matrices must have in common to be worked on together."""

    exchanges: tuple[MatrixExchange, ...]  # of each parameter that holds some of a matrix's rows
    pieces: int
    newton_schulz: NewtonSchulz


class _Run(NamedTuple):
    """Consecutive experts of a stack. A plain matrix is a stack of one."""

    stored: StoredMatrices
    experts: slice


class Muon(Optimizer):
    """Its groups with `use_muon` have torch.optim.Muon's keys, and the others AdamW's. `step` is collective."""

    state_name = "Muon with AdamW"  # a checkpoint's state fits optimizers of this name

    def __init__(self, groups: list[dict[str, Any]], stages: Stages, seed: int, arguments: Mapping[str, Any]) -> None:
        settings, matrices = MuonArguments(**arguments), block_matrices(stages)

        def select(use_muon: bool) -> list[dict[str, Any]]:
            chosen = [
                group | {"params": [p for p in group["params"] if (p in matrices) == use_muon]} for group in groups
            ]
            return [group | {"use_muon": use_muon} for group in chosen if group["params"]]

        others = select(use_muon=False) or [{"params": []}]
        self.rounds_stochastically = stages.mesh.precision == "bf16"
        self._adamw: Optimizer
        if self.rounds_stochastically:
            self._adamw = LowBitAdamW(others, stages, seed, settings.of_adamw(), bits=None)
        else:
            self._adamw = torch.optim.AdamW(others, **settings.of_adamw())
        own = [settings.of_muon() | group for group in select(use_muon=True)]
        # A group that a recipe adds later gets these defaults, and so is AdamW's.
        super().__init__([*own, *self._adamw.param_groups], self._adamw.defaults | {"use_muon": False})
        self._stages, self._seed = stages, seed
        self._dtype = {"auto": stages.compute_dtype, "fp32": torch.float32, "bf16": torch.bfloat16}[settings.ns_dtype]
        self._rounded_update = Kernel(_rounded_update, varying=2)

    @property
    def is_compiled(self) -> bool:
        return self._rounded_update.compiled

    def compile_update(self, may_fail: bool) -> None:
        """Only stochastic rounding gains from it."""
        assert isinstance(self._adamw, LowBitAdamW)
        self._adamw.compile_update(may_fail)
        self._rounded_update.compiled, self._rounded_update.may_fail = True, may_fail

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._adamw.state = self.state
        self._adamw.param_groups = [group for group in self.param_groups if not group["use_muon"]]
        self._adamw.step()

        own = (group for group in self.param_groups if group["use_muon"])
        groups = {p: group for group in own for p in group["params"] if p.grad is not None}
        for parameter in groups:
            if not (state := self.state[parameter]):
                state.update(step=0, momentum_buffer=torch.zeros_like(parameter))
            state["step"] += 1
        kinds: dict[_Kind, list[StoredMatrices]] = {}  # in the same order on all ranks that hold these layers
        for stored in stored_matrices(self._stages, groups):
            group = groups[stored.shards[0].parameter]
            newton_schulz = NewtonSchulz(tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"])
            kind = _Kind(tuple(map(MatrixExchange.of, stored.shards)), stored.pieces, newton_schulz)
            kinds.setdefault(kind, []).append(stored)
        for kind, members in kinds.items():
            for runs in self._rounds(kind, members):
                self._update(kind, runs, groups)

    def _rounds(self, kind: _Kind, members: Sequence[StoredMatrices]) -> Iterator[list[_Run]]:
        """The matrices in turns that give every rank some, and none more than it should hold at once."""
        values = sum(math.prod(exchange.shape) for exchange in kind.exchanges)
        size = kind.exchanges[0].ranks * max(1, _VALUES_AT_ONCE[hardware().kind(self._stages.mesh.device)] // values)
        matrices = [(index, expert) for index, stored in enumerate(members) for expert in range(stored.held)]
        for start in range(0, len(matrices), size):
            runs = [list(run) for _, run in groupby(matrices[start : start + size], key=lambda each: each[0])]
            yield [_Run(members[run[0][0]], slice(run[0][1], run[-1][1] + 1)) for run in runs]

    def _update(self, kind: _Kind, runs: Sequence[_Run], groups: Mapping[Tensor, dict[str, Any]]) -> None:
        lengths = [run.experts.stop - run.experts.start for run in runs]

        def directions(index: int, exchange: MatrixExchange) -> Tensor:
            parts = torch.zeros(sum(lengths), *exchange.part_shape, dtype=self._dtype, device=self._stages.mesh.device)
            for run, place in zip(runs, parts.split(lengths), strict=True):
                shard = run.stored.shards[index]
                _unpadded(place, shard).copy_(self._advance_momentum(shard, run.experts, groups[shard.parameter]))
            return parts

        wholes = [exchange.collect(directions(index, exchange)) for index, exchange in enumerate(kind.exchanges)]
        for index, result in enumerate(_orthogonalised(wholes, kind)):
            parts = kind.exchanges[index].hand_back(result, sum(lengths))
            for run, update in zip(runs, parts.split(lengths), strict=True):
                shard = run.stored.shards[index]
                self._apply(shard, run, _unpadded(update, shard), groups[shard.parameter])

    def _advance_momentum(self, shard: Shard, experts: slice, group: dict[str, Any]) -> Tensor:
        """Returns the direction to orthogonalise."""
        tensors = shard.parameter.grad, self.state[shard.parameter]["momentum_buffer"]
        grad, momentum = (_as_stack(shard, tensor)[experts] for tensor in tensors)
        momentum.lerp_(grad, 1 - group["momentum"])
        return grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum

    def _apply(self, shard: Shard, run: _Run, update: Tensor, group: dict[str, Any]) -> None:
        weight = _as_stack(shard, shard.parameter)[run.experts]
        update = update.to(weight.device)  # offloaded weights are on the host
        decay = 1 - group["lr"] * group["weight_decay"]
        rate = group["lr"] * _rate_factor(group["adjust_lr_fn"], *run.stored.shape)
        if weight.dtype != torch.bfloat16:
            weight.mul_(decay).add_(update, alpha=-rate)
            return
        key = key_of(self._seed, self.state[shard.parameter]["step"], shard.spec.name)
        numbers = torch.tensor([decay, rate]).to(weight.device, non_blocking=True)
        skipped = run.experts.start * math.prod(shard.spec.shape[1:])
        tensors = [weight, update.contiguous()] if len(shard.sizes) == 3 else [weight[0], update[0].contiguous()]
        for chunk, first, row_length in row_chunks(shard, tensors):
            place = torch.tensor([key, skipped + first, row_length]).to(weight.device, non_blocking=True)
            self._rounded_update(*chunk, numbers, place)


def _orthogonalised(wholes: Sequence[Tensor], kind: _Kind) -> Sequence[Tensor]:
    """Each of `wholes` is [n, its own rows, columns], and so is each result."""
    joined = wholes[0] if len(wholes) == 1 else torch.cat(list(wholes), dim=1)
    if not len(joined):
        return wholes
    matrices = joined.contiguous().unflatten(1, (kind.pieces, -1)).flatten(0, 1)
    if hardware().is_cuda(matrices):  # one launch for all, which matters with many small experts
        matrices = kind.newton_schulz(matrices)
    else:  # singly, a matrix rounds as it does in torch's Muon, whatever travels with it
        matrices = torch.stack([kind.newton_schulz(matrix) for matrix in matrices])
    return matrices.reshape(joined.shape).split([whole.shape[1] for whole in wholes], dim=1)


def _rate_factor(rule: str | None, rows: int, columns: int) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _as_stack(shard: Shard, tensor: Any) -> Tensor:
    chunk = shard.view(tensor)
    return chunk if chunk.ndim == 3 else chunk[None]


def _unpadded(parts: Tensor, shard: Shard) -> Tensor:
    return parts[:, : shard.sizes[-2], : shard.sizes[-1]]


def _rounded_update(weight: Tensor, update: Tensor, numbers: Tensor, place: Tensor) -> None:
    decay, rate = numbers.unbind()
    weight.copy_(round_stochastically(weight.float() * decay - rate * update.float(), random_bits(weight, place)))
