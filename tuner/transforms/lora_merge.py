"""Adapters merged into the frozen weights, as training held those: in its precision, and in NF4 under QLoRA."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from tuner.core.adaptation import Adaptation
from tuner.transforms.expert_lora import merged_stack, pack_stack, unpack_stack
from tuner.transforms.lora import SHORTEST_ROW
from tuner.transforms.nf4 import NF4, pack


def as_held(name: str, weight: Tensor, adaptation: Adaptation, dtype: torch.dtype) -> Tensor:
    """One of the base model's tensors, as a run holds it."""
    block = adaptation.nf4_blocks.get(name.removesuffix(".weight"))
    if block and weight.ndim == 3:
        return pack_stack(weight, block, dtype, adaptation.stacks_transposed)
    return pack(weight, block, dtype) if block else weight.to(dtype)


def merged(
    held: Iterable[tuple[str, Tensor]], adapters: Mapping[str, Tensor], adaptation: Adaptation
) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors one at a time, each with its adapter merged in fp32."""
    leaders = {part: parts[0] for parts in adaptation.layers.values() for part in parts}
    stacks, transposed = set(adaptation.stacks.values()), adaptation.stacks_transposed
    for name, tensor in held:
        module = name.removesuffix(".weight")
        if block := adaptation.nf4_blocks.get(module):
            tensor = unpack_stack(tensor, block, transposed) if tensor.ndim == 3 else NF4(block).matrix(tensor)
        if name in stacks:
            tensor = merged_stack(name, tensor, adapters, adaptation.scale, transposed)
        elif module in leaders:
            a, b = adapters[f"{leaders[module]}.adapter.a"], adapters[f"{module}.adapter.b"]
            tensor = torch.addmm(tensor.float(), b.float(), a.float(), alpha=adaptation.scale)
            if (magnitude := adapters.get(f"{module}.adapter.magnitude")) is not None:
                tensor *= (magnitude / tensor.norm(dim=1).clamp(min=SHORTEST_ROW))[:, None]
        elif module in adaptation.token_layers.values():
            rows = adapters[f"{module}.adapter.rows"]
            tensor = tensor.to(rows.dtype).index_copy(0, torch.tensor(adaptation.tokens), rows)
        yield name, tensor
