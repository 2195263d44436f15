"""Adapters merged into the frozen weights, as training held those: in its precision, and in NF4 under QLoRA."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from tuner.core.adaptation import Adaptation
from tuner.transforms.lora import SHORTEST_ROW
from tuner.transforms.nf4 import NF4, pack


def as_held(name: str, weight: Tensor, adaptation: Adaptation, dtype: torch.dtype) -> Tensor:
    """One of the base model's tensors, as a run holds it."""
    block = adaptation.nf4_blocks.get(name.removesuffix(".weight"))
    return pack(weight, block, dtype) if block else weight.to(dtype)


def merged(
    held: Iterable[tuple[str, Tensor]], adapters: Mapping[str, Tensor], adaptation: Adaptation
) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors one at a time, each with its adapter merged in fp32."""
    leaders = {part: parts[0] for parts in adaptation.layers.values() for part in parts}
    for name, tensor in held:
        module = name.removesuffix(".weight")
        if block := adaptation.nf4_blocks.get(module):
            tensor = NF4(block).matrix(tensor)
        if module in leaders:
            a, b = adapters[f"{leaders[module]}.adapter.a"], adapters[f"{module}.adapter.b"]
            tensor = torch.addmm(tensor.float(), b.float(), a.float(), alpha=adaptation.scale)
            if (magnitude := adapters.get(f"{module}.adapter.magnitude")) is not None:
                tensor *= (magnitude / tensor.norm(dim=1).clamp(min=SHORTEST_ROW))[:, None]
        elif module in adaptation.token_layers.values():
            rows = adapters[f"{module}.adapter.rows"]
            tensor = tensor.to(rows.dtype).index_copy(0, torch.tensor(adaptation.tokens), rows)
        yield name, tensor
