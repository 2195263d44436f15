"""A recipe's changes to the model, folded back into the weights that a Hugging Face folder holds."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import reduce
from types import ModuleType

from torch import Tensor

from tuner.core.params import Fold
from tuner.errors import UserError, did_you_mean


def apply_folds(
    tensors: Iterable[tuple[str, Tensor]], names: Collection[str], folds: Mapping[str, Fold]
) -> Iterator[tuple[str, Tensor]]:
    """Hold a folded module's tensors until all have come, and yield its fold's in their place."""
    module_of = {name: module for module in folds for name in names if name.startswith(f"{module}.")}
    counts = Counter(module_of.values())
    held: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        module = module_of.get(name)
        if module is None:
            yield name, tensor
            continue
        held.setdefault(module, {})[name.removeprefix(f"{module}.")] = tensor
        if len(held[module]) == counts[module]:
            yield from ((f"{module}.{key}", value) for key, value in folds[module](held.pop(module)).items())


def name_folds(folds: Mapping[str, Fold]) -> dict[str, str]:
    """Each module's fold by its qualified name. A checkpoint holds no code."""
    return {module: getattr(fold, "__qualname__", f"<{type(fold).__name__}>") for module, fold in folds.items()}


def find_folds(names: Mapping[str, str], recipe: ModuleType | None) -> dict[str, Fold]:
    """The folds that a checkpoint names, from the recipe that trained it."""
    folds = {}
    for module, name in names.items():
        opening = f"This checkpoint's recipe changed {module}, which {name} must fold into the export"
        if "<" in name:
            # The name of a lambda or a nested function leads nowhere, but the user can move the function out.
            name = name.rpartition(".")[2]
            if "<" in name:
                raise UserError(
                    f"{opening}, and that has no name to find it by.\n"
                    "Resume the run to export it, or make the fold a function at the top level of the recipe."
                )
        if recipe is None:
            raise UserError(f"{opening}.\nAdd --recipe with the file that trained it.")
        try:
            folds[module] = reduce(getattr, name.split("."), recipe)
        except AttributeError:
            raise UserError(
                f"{opening}, but {recipe.__file__} has no {name} at its top level.{did_you_mean(name, vars(recipe))}\n"
                "Define or import it there."
            ) from None
    return folds  # type: ignore[return-value]
