"""Reading the weights that the `quantize` recipe writes, as the floats that they stand for."""

from collections.abc import Callable, Collection

from torch import Tensor

_CODES = "._weight_qdata"


def integer_weights(stored: Collection[str]) -> dict[str, list[str]]:
    """Each quantised weight's name, with those of its codes, scales and zero points."""
    modules = [name.removesuffix(_CODES) for name in stored if name.endswith(_CODES)]
    parts = {f"{m}.weight": [f"{m}._weight_{part}" for part in ("qdata", "scale", "zero_point")] for m in modules}
    return {weight: names for weight, names in parts.items() if all(name in stored for name in names)}


def dequantized(names: list[str], read: Callable[[str], Tensor]) -> Tensor:
    codes, scales, zeros = map(read, names)
    groups = codes.unflatten(1, (scales.shape[1], -1)).to(scales.dtype)
    return ((groups - zeros[..., None]) * scales[..., None]).flatten(1)
