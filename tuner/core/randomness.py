"""Random bits as a function of what they are for, so that no layout, order of work or resume can change them."""

import hashlib

from torch import Tensor

_MASK = 0xFFFFFFFF


def key_of(*parts: object) -> int:
    """A 32-bit key for a seed, a step, a name and the like."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def mix(key: Tensor | int, counter: Tensor) -> Tensor:
    """32 random bits for each pair of key and counter, in int64. The result can be the key of a further `mix`."""
    return _scramble(_scramble(counter & _MASK) ^ key)


def keep_mask(bits: Tensor, drop_rate: float) -> Tensor:
    return bits >= round(drop_rate * 2**32)


def _scramble(x: Tensor) -> Tensor:
    # Both multipliers are odd and below 2**31: the map is one-to-one on 32 bits, and int64 never overflows.
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)
