"""Reading quantised weights as the floats that they stand for: FP8, MXFP4, and the `quantize` recipe's integers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.core.architecture import Quantization
from tuner.errors import UserError

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits. The fourth is the sign
_MXFP4_BLOCK = 32  # values that share an exponent, two to a byte
_EXPONENT_BIAS = 127


class TensorHeader(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class QuantizedTensor(NamedTuple):
    header: TensorHeader  # of the floats
    parts: Sequence[str]  # the stored tensors that `decode` takes
    decode: Callable[..., Tensor]
    obsolete: Sequence[str] = ()  # stored tensors that mean nothing beside floats, such as the scale of the inputs


_Found = Iterator[tuple[str, QuantizedTensor]]


def quantized_tensors(
    stored: Mapping[str, TensorHeader], quantization: Quantization | None, dtype: torch.dtype = torch.float32
) -> dict[str, QuantizedTensor]:
    """By the name that each has in the unquantised model. `quantization` is what config.json declares.

    FP8 times its scale needs fp32 to be exact. Where `dtype` is bf16 it is rounded at once, which halves what is held.
    """
    if quantization is None:
        return dict(_integer_tensors(stored))
    if quantization.method == "mxfp4":
        return dict(_mxfp4_tensors(stored))
    return dict(_fp8_tensors(stored, quantization.block, dtype))


def _integer_tensors(stored: Mapping[str, TensorHeader]) -> _Found:
    for module in _stems(stored, "._weight_qdata"):
        codes, scales, _ = parts = [f"{module}._weight_{part}" for part in ("qdata", "scale", "zero_point")]
        if all(part in stored for part in parts):
            header = stored[codes]._replace(dtype=stored[scales].dtype)
            yield f"{module}.weight", QuantizedTensor(header, parts, _from_integers)


def _from_integers(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    groups = codes.unflatten(1, (scales.shape[1], -1)).to(scales.dtype)
    return ((groups - zeros[..., None]) * scales[..., None]).flatten(1)


def _fp8_tensors(stored: Mapping[str, TensorHeader], block: tuple[int, int] | None, dtype: torch.dtype) -> _Found:
    """Matrices, and stacks of them. Each has a scale for every block, or one for all of its values."""
    for name, codes in stored.items():
        if not codes.dtype.startswith(("F8_E4M3", "F8_E5M2")) or len(codes.shape) < 2:
            continue
        if (scales := f"{name}_scale_inv") not in stored:
            raise _damaged(codes, f"has {name} in FP8, but the model has no {scales}")
        *stack, rows, columns = codes.shape
        own_block: tuple[int, int] = rows, columns
        if stored[scales].shape not in [(), (1,), (*stack,), (*stack, 1, 1)]:
            own_block = block or own_block
            grid = (*stack, -(-rows // own_block[0]), -(-columns // own_block[1]))
            if stored[scales].shape != grid:
                shape = list(stored[scales].shape)
                raise _damaged(
                    stored[scales], f"has {scales} of shape {shape}, but weight_block_size makes it {list(grid)}"
                )
        input_scales = [f"{name.removesuffix('.weight')}.activation_scale", f"{name}_activation_scale"]
        header = codes._replace(dtype="BF16" if dtype == torch.bfloat16 else "F32")
        yield (
            name,
            QuantizedTensor(header, [name, scales], partial(_from_fp8, block=own_block, dtype=dtype), input_scales),
        )


def _from_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """The last block of a row or a column may be short."""
    values, (height, width) = codes.float(), block
    scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    for rows, row_scales in zip(values.split(height, dim=-2), scales.split(1, dim=-2), strict=True):
        rows.mul_(row_scales.repeat_interleave(width, dim=-1)[..., : values.shape[-1]])
    return values.to(dtype)


def _mxfp4_tensors(stored: Mapping[str, TensorHeader]) -> _Found:
    """Stacks of experts. They are stored as [experts, out, blocks, bytes], and stand for [experts, in, out]."""
    for name in _stems(stored, "_blocks"):
        parts = [f"{name}_blocks", f"{name}_scales"]
        blocks, scales = stored[parts[0]], stored.get(parts[1])
        if scales is None:
            raise _damaged(blocks, f"has {parts[0]}, but the model has no {parts[1]}")
        is_bytes = blocks.dtype == "U8" and scales.dtype in ("U8", "F8_E8M0")
        if not is_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MXFP4_BLOCK // 2):
            raise _damaged(blocks, f"has {' and '.join(parts)} in types or shapes that are not MXFP4's")
        experts, outputs, count = scales.shape
        header = TensorHeader(blocks.path, (experts, count * _MXFP4_BLOCK, outputs), "BF16")
        yield name, QuantizedTensor(header, parts, _from_mxfp4)


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """bf16 holds every value exactly. An expert at a time, since the indices are larger than the result."""
    magnitudes, byte = torch.tensor(_FP4_MAGNITUDES), torch.arange(256)
    by_code = torch.cat([magnitudes, -magnitudes])
    by_byte = torch.stack([by_code[byte % 16], by_code[byte // 16]], dim=1)  # the low half of a byte comes first
    experts, outputs, count = exponents.shape
    result = torch.empty(experts, count * _MXFP4_BLOCK, outputs, dtype=torch.bfloat16)
    for matrix, codes, scales in zip(result, blocks, exponents.view(torch.uint8), strict=True):
        values = torch.nn.functional.embedding(codes.int(), by_byte).mul_(_powers_of_two(scales)[..., None, None])
        matrix.copy_(values.flatten(1).T)
    return result


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - _EXPONENT_BIAS).exp2()


def _stems(stored: Mapping[str, TensorHeader], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]


def _damaged(header: TensorHeader, problem: str) -> UserError:
    return UserError(f"{header.path} {problem}.\nRestore the model's own files.")
