"""Random bits as a function of what they are for, so that no layout, order of work or resume can change them."""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF
# Both are odd and below 2**31: `_scramble` is one-to-one on 32 bits, and int64 never overflows.
_MULTIPLIERS = 0x21F0AAAD, 0x735A2D97


def key_of(*parts: object) -> int:
    """A 32-bit key for a seed, a step, a name and the like."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def mix(key: Tensor | int, counter: Tensor) -> Tensor:
    """32 random bits for each pair of key and counter, in int64. The result can be the key of a further `mix`."""
    return _scramble(_scramble(counter & _MASK) ^ key)


def mix_with_range(keys: Tensor, count: int) -> Tensor:
    """`mix(keys[:, None], arange(count))` in uint32, and several times as fast: int32's products wrap round."""
    x = _half_mixed(count, keys.device) ^ (keys ^ (keys >> 16)).int()[:, None]
    for multiplier in _MULTIPLIERS:
        x *= multiplier
        x ^= (x >> 15).bitwise_and_(_MASK >> 15)  # the shift repeats the sign
    return x.view(torch.uint32)


def keep_mask(bits: Tensor, drop_rate: float) -> Tensor:
    return bits >= round(drop_rate * 2**32)


@lru_cache(maxsize=4)
def _half_mixed(count: int, device: torch.device) -> Tensor:
    """What no key changes. The first step of a scramble can be taken before its input is XORed with one."""
    x = _scramble(torch.arange(count, device=device))
    return (x ^ (x >> 16)).int()


def _scramble(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * _MULTIPLIERS[0]) & _MASK
    x = ((x ^ (x >> 15)) * _MULTIPLIERS[1]) & _MASK
    return x ^ (x >> 15)
