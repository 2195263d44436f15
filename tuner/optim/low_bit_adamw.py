"""AdamW in less memory: bf16 weights that round stochastically, and moments in torchao's 8- and 4-bit formats.

torchao's own optimizers draw from the global generator, and cut their blocks from whatever shard a rank holds. Here
the bits are keyed by seed, step, name and index, and blocks follow the whole matrix, so no layout changes either.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tuner.config.schema.training import OptimizerConfig
from tuner.core.hardware import hardware
from tuner.core.layer_spec import LARGEST_BLOCK
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection
from tuner.core.ops.stacked_experts import StackedExperts
from tuner.core.params import BlockState, Shard
from tuner.core.randomness import key_of, mix
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.optim.code_tables import CodeTable, code_tables

_DEFAULTS = {"lr": 0.0, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_OTHER_ARGUMENTS = ("fused", "foreach", "block_size", "bf16_stochastic_round")
_MOMENTS = ("exp_avg", "exp_avg_sq")
_CHUNK = {"cpu": 2**20, "cuda": 2**24}  # bounds the fp32 and int64 temporaries
_SMALLEST_BLOCK = 16  # below this, scales would cost more than the codes save
_SMALLEST_QUANTISED = 4096


def round_stochastically(x: Tensor, bits: Tensor) -> Tensor:
    """fp32 to bf16, away from zero with the probability of the share that is cut off. Uses 16 of the bits."""
    return ((x.view(torch.int32) + (bits & 0xFFFF).int()) & -0x10000).view(torch.float32).bfloat16()


def random_bits(chunk: Tensor, place: Tensor) -> Tensor:
    """For each value of one of `row_chunks`. `place` holds a key, and then the two numbers that came with the chunk."""
    rows, columns = (torch.arange(size, device=chunk.device) for size in chunk.shape)
    return mix(place[0], place[1] + rows[:, None] * place[2] + columns)


def check_arguments(arguments: Mapping[str, Any], optimizer: OptimizerConfig, dtype: str) -> None:
    """Refuse what the optimizer that the config names would accept, and this one would ignore."""
    if others := [key for key, value in arguments.items() if value and key not in (*_DEFAULTS, *_OTHER_ARGUMENTS)]:
        described = optimizer.describe(others[0])
        raise UserError(f"{described}, which works with neither dtype bf16 nor low-bit state. Remove it.")
    if arguments.get("bf16_stochastic_round") is False and dtype == "bf16":
        described = optimizer.describe("bf16_stochastic_round")
        raise UserError(f"{described}, but bf16 always rounds that way. Remove it.")
    block = arguments.get("block_size", _SMALLEST_BLOCK)
    if not isinstance(block, int) or block < 1 or block % _SMALLEST_BLOCK:
        raise UserError(f"{optimizer.describe('block_size')}, but must be a multiple of {_SMALLEST_BLOCK}.")


class LowBitAdamW(torch.optim.Optimizer):
    """With `bits`, the moments of the blocks' matrices are quantised. An embedding's are not: its rare rows blow up."""

    def __init__(
        self, groups: list[dict[str, Any]], stages: Stages, seed: int, arguments: Mapping[str, Any], bits: int | None
    ) -> None:
        super().__init__(groups, {key: arguments.get(key, default) for key, default in _DEFAULTS.items()})
        self.state_name = f"AdamW{bits}bit" if bits else "AdamW"  # a checkpoint's state fits optimizers of this name
        self._bits, self._seed = bits, seed
        self._shards = {shard.parameter: shard for shard in stages.shards}
        self._blocks = {
            f"{name}.weight": math.gcd(module.column_block, arguments.get("block_size", 0))
            for name, module in stages.named_modules()
            if bits and isinstance(module, Projection) and module.style != "vocab"
        }
        for name, module in stages.named_modules() if bits else ():
            if isinstance(module, StackedExperts):  # no layout cuts their last dimension
                for stack in module.features:
                    columns = stages.specs[f"{name}.{stack}"].shape[-1]
                    self._blocks[f"{name}.{stack}"] = math.gcd(LARGEST_BLOCK, columns, arguments.get("block_size", 0))
        self._plain, self._quantised = Kernel(_plain_update, varying=4), Kernel(_quantised_update, varying=6)
        if stages.compiled and not stages.offloaded:  # the host needs another compiler, which is looked for later
            self.compile_update(stages.compiling_may_fail)

    @property
    def is_compiled(self) -> bool:
        return self._plain.compiled

    def compile_update(self, may_fail: bool) -> None:
        for kernel in (self._plain, self._quantised):
            kernel.compiled, kernel.may_fail = True, may_fail

    def block_of(self, shard: Shard) -> int | None:
        """How many values share a scale in this parameter's moments; None if they are not quantised."""
        block = self._blocks.get(shard.spec.name, 0)
        return block if block >= _SMALLEST_BLOCK and math.prod(shard.spec.shape) >= _SMALLEST_QUANTISED else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_one(self._shards[parameter], parameter.grad, group)

    def _step_one(self, shard: Shard, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[shard.parameter]
        if not state:
            state.update(self._new_state(shard))
        state["step"] += 1
        step, lr, (beta1, beta2) = int(state["step"]), group["lr"], group["betas"]
        tensors = [shard.view(shard.parameter), shard.view(grad)]
        device = tensors[0].device
        if self._bits and "exp_avg_scales" in state:
            tensors += [state[f"{moment}_{part}"].values for moment in _MOMENTS for part in ("codes", "scales")]
            update, tables = self._quantised, code_tables(self._bits, device)
        else:
            tensors += [shard.view(state[moment]) for moment in _MOMENTS]
            update, tables = self._plain, ()
        numbers = [1 - lr * group["weight_decay"], 1 - beta1, 1 - beta2, lr / (1 - beta1**step), 1 / (1 - beta2**step)]
        on_device = torch.tensor([*numbers, group["eps"]]).to(device, non_blocking=True)
        for chunk, first, row_length in row_chunks(shard, tensors):
            place = torch.tensor([key_of(self._seed, step, shard.spec.name), first, row_length])
            update(*chunk, on_device, place.to(device, non_blocking=True), *tables)

    def _new_state(self, shard: Shard) -> dict[str, Any]:
        state: dict[str, Any] = {"step": torch.zeros(())}
        for moment in _MOMENTS:
            if self._bits and (block := self.block_of(shard)):
                state[f"{moment}_codes"] = BlockState.zeros(shard, 8 // self._bits, torch.uint8)
                state[f"{moment}_scales"] = BlockState.zeros(shard, block, torch.float32)
            else:
                state[moment] = torch.zeros_like(shard.parameter)
        return state


def row_chunks(shard: Shard, tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], int, int]]:
    """Runs of rows, each with the index of its first value in the whole tensor, and the whole's row length."""
    if not tensors[0].numel():
        return
    for matrices, first, row_length in _as_matrices(shard, tensors):
        rows = max(1, _CHUNK[hardware().kind(tensors[0].device)] // matrices[0].shape[1])
        for start in range(0, len(matrices[0]), rows):
            # `.data` is no view, so a compiled kernel is not tied to where in its base a chunk lies.
            yield [matrix[start : start + rows].data for matrix in matrices], first + start * row_length, row_length


def _as_matrices(shard: Shard, tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], int, int]]:
    """As `row_chunks`, of any length: views whose rows are evenly spaced in the whole tensor."""
    shape, sizes = shard.spec.shape, shard.sizes
    first = sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(shard.offsets))
    if len(shape) != 3:
        yield [tensor.view(len(tensor), -1) for tensor in tensors], first, math.prod(shape[1:])
    elif sizes[1:] == shape[1:]:
        yield [tensor.view(-1, tensor.shape[2]) for tensor in tensors], first, shape[2]
    else:  # a part of each matrix of a stack
        for index in range(len(tensors[0])):
            yield [tensor[index] for tensor in tensors], first + index * shape[1] * shape[2], shape[2]


def _adamw(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, numbers: Tensor, place: Tensor) -> list[Tensor]:
    """Updates the weight. Returns the new moments in fp32, and 16 spare random bits for each value."""
    decay, mean_rate, square_rate, step_size, square_scale, eps = numbers.unbind()
    mean = mean.float().lerp(grad.float(), mean_rate)
    square = square.float().lerp(grad.float().square(), square_rate)
    new_weight = weight.float() * decay - step_size * mean / ((square * square_scale).sqrt() + eps)
    if weight.dtype != torch.bfloat16:
        weight.copy_(new_weight)
        return [mean, square]
    bits = random_bits(weight, place)
    weight.copy_(round_stochastically(new_weight, bits))
    return [mean, square, bits >> 16]


def _plain_update(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, numbers: Tensor, place: Tensor) -> None:
    new_mean, new_square, *bits = _adamw(weight, grad, mean, square, numbers, place)
    mean.copy_(new_mean)
    # Rounded to the nearest, a bf16 square that decays by 0.1% a step would never fall.
    square.copy_(round_stochastically(new_square, *bits) if bits else new_square)


def _quantised_update(
    weight: Tensor,
    grad: Tensor,
    mean_codes: Tensor,
    mean_scales: Tensor,
    square_codes: Tensor,
    square_scales: Tensor,
    numbers: Tensor,
    place: Tensor,
    signed: CodeTable,
    unsigned: CodeTable,
) -> None:
    mean = dequantise(mean_codes, mean_scales, signed.levels)
    square = dequantise(square_codes, square_scales, unsigned.levels)
    mean, square, *_ = _adamw(weight, grad, mean, square, numbers, place)
    _quantise(mean, mean_codes, mean_scales, signed)
    _quantise(square, square_codes, square_scales, unsigned)


def dequantise(codes: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    if len(levels) == 16:
        codes = torch.stack([codes >> 4, codes & 15], dim=-1)
    return (levels[codes.int()].view(*scales.shape, -1) * scales[..., None]).flatten(1)


def _quantise(values: Tensor, codes: Tensor, scales: Tensor, table: CodeTable) -> None:
    blocks = values.view(*scales.shape, -1)
    largest = blocks.abs().amax(-1).clamp(min=1e-30)
    nearest = table.nearest_codes(blocks / largest[..., None]).flatten(1)
    codes.copy_(nearest[:, 0::2] << 4 | nearest[:, 1::2] if len(table.levels) == 16 else nearest)
    scales.copy_(largest)
