"""Frozen weights in 4-bit NormalFloat: each block of a row is a scale, and one of 16 levels for each weight.

FSDP takes only floats of the compute type, so the bits travel as those: each block is its codes, a key and its scale,
in 16-bit words. A copy through floats may rewrite a NaN, so the key is XORed into the codes to keep every word finite.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, WeightFormat
from tuner.core.params import local

# Quantiles of the normal distribution, to the digits that torchao has.
LEVELS = (
    *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1.0),
)
_LARGEST_BLOCK = 64
_EXPONENT_SHIFT = 7  # of bf16, which is also the upper half of fp32
_WEIGHTS_AT_A_TIME = 2**24


def block_for(column_block: int) -> int:
    """For a matrix with that `column_block`."""
    return math.gcd(_LARGEST_BLOCK, column_block)


def packed_width(features: int, block: int, dtype: torch.dtype) -> int:
    return features // block * _words(block) * 2 // dtype.itemsize


def pack(weight: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """[rows, features] to [rows, packed width], where `dtype` is bf16 or fp32. The bits do not depend on it."""
    chunks = weight.split(max(1, _WEIGHTS_AT_A_TIME // weight.shape[1]))
    return torch.cat([_pack_rows(chunk, block) for chunk in chunks]).view(dtype)


class NF4(WeightFormat):
    plain_product = True

    def __init__(self, block: int) -> None:
        self.block = block
        self.decode = Kernel(_decode, varying=0)
        self._level_pairs: Tensor | None = None  # kept, since making it on a GPU waits for the device

    def matrix(self, held: Tensor) -> Tensor:
        """The weights, in the type of `held`. Zeros give zeros, so padding needs no care."""
        if self._level_pairs is None:
            self._level_pairs = _level_pairs(held)
        words = held.detach().view(torch.int16).unflatten(1, (-1, _words(self.block)))
        return self.decode(words, self._level_pairs, self.block)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        return _Product.apply(x, local(projection.weight), self)


def _words(block: int) -> int:
    """An even number, to make whole fp32 values."""
    return 2 * -(-block // 8) + 2


def _pack_rows(weight: Tensor, block: int) -> Tensor:
    blocks = weight.bfloat16().unflatten(1, (-1, block))
    scales = blocks.abs().amax(2, keepdim=True)
    levels = torch.tensor(LEVELS, device=weight.device)
    shares = (blocks.float() / scales).nan_to_num_(0.0).contiguous()
    codes = torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8)
    codes = torch.nn.functional.pad(codes, (0, -block % 8))
    words = (codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.int16)
    # A word becomes a NaN under just one key, so of one more key than there are words, some key is free.
    count = words.shape[2]
    harmful = ((~words >> _EXPONENT_SHIFT) & 0xFF).clamp(max=count + 1).long()
    taken = words.new_zeros(*words.shape[:2], count + 2).scatter_(2, harmful, 1)
    keys = (taken[..., :-1].argmin(2, keepdim=True) << _EXPONENT_SHIFT).to(torch.int16)
    return torch.cat([words ^ keys, keys, scales.view(torch.int16)], dim=2).flatten(1)


def _decode(words: Tensor, level_pairs: Tensor, block: int) -> Tensor:
    code_pairs = (words[..., :-2] ^ words[..., -2:-1]).view(torch.uint8)
    levels = torch.nn.functional.embedding(code_pairs.int(), level_pairs).flatten(2)
    return (levels[..., :block] * words[..., -1:].view(torch.bfloat16)).flatten(1)


def _level_pairs(like: Tensor) -> Tensor:
    """The two levels that each byte stands for."""
    return like.new_tensor([(LEVELS[byte & 15], LEVELS[byte >> 4]) for byte in range(256)])


class _Product(torch.autograd.Function):
    """Unpacks again in the backward pass, so that no whole weight is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, held: Tensor, nf4: NF4) -> Tensor:
        ctx.held, ctx.nf4 = held, nf4
        return x @ nf4.matrix(held).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad @ ctx.nf4.matrix(ctx.held), None, None
