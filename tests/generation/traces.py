"""A stand-in for CUDA graphs on CPU. It too repeats operators on the same memory, and runs no Python again."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tuner.generation import static_step


class Trace(TorchDispatchMode):
    def __init__(self, function):
        super().__init__()
        self.calls = []
        with self:
            self.result = function()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("called a synchronizing operation")
        outputs = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, tree_leaves(outputs)))
        return outputs

    def __call__(self):
        for operator, args, kwargs, outputs in self.calls:
            for kept, new in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)
        return self.result


def trace_in_place_of_graphs(monkeypatch):
    """Returns the list to which each trace is added."""
    made = []
    monkeypatch.setattr(static_step, "_DEVICES", {"cpu"})
    monkeypatch.setattr(static_step, "capture", lambda function, device: made.append(Trace(function)) or made[-1])
    return made
