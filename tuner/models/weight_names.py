"""Where a checkpoint keeps each of the decoder's parameters: under a prefix beside a vision tower, fused, or apart."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tuner.core.images import is_vision_name
from tuner.core.state_dict_adapter import TensorGroup

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class TextNames(NamedTuple):
    """The prefixes that stand for `model.` and `lm_head.` in a checkpoint."""

    body: str = "model."
    head: str = "lm_head."

    @staticmethod
    def find(stored: Collection[str]) -> "TextNames":
        # Versions of transformers have nested the language model in each of these ways.
        bodies = (
            "language_model.model.",
            "model.language_model.model.",
            "model.language_model.",
            "language_model.",
            "model.text_model.",
        )
        heads = ("language_model.lm_head.", "model.language_model.lm_head.")
        body, head = (
            next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in stored)), usual)
            for prefixes, usual in zip((bodies, heads), TextNames(), strict=True)
        )
        return TextNames(body, head)

    def stored(self, name: str) -> str:
        return _renamed(name, TextNames(), self) or name

    def own(self, stored: str) -> str | None:
        """None for a tensor outside the language model."""
        if is_vision_name(stored):
            return None
        return stored if self == TextNames() else _renamed(stored, self, TextNames())


def decoder_groups(
    names: Iterable[str], stored: Collection[str], fused: bool, forms: Mapping[str, Sequence[Sequence[str]]]
) -> dict[str, TensorGroup]:
    """The group of each name. `forms` has the layers' `stored_forms`, under whole names."""
    text, groups = TextNames.find(stored), {}
    for name in names:
        if is_vision_name(name):
            groups[name] = TensorGroup([name], [_stored_vision_name(name, stored)])
            continue
        groups[name] = TensorGroup([name], [text.stored(name)])
        for form in forms.get(name, ()) if text.stored(name) not in stored else ():
            if any(text.stored(part) in stored for part in form):
                groups[name] = TensorGroup([name], [text.stored(part) for part in form])
        for whole, parts in _FUSED.items() if fused and text.stored(name) not in stored else ():
            if part := next((part for part in parts if name.endswith(f".{part}.weight")), None):
                groups[name] = TensorGroup(
                    [name.replace(part, p) for p in parts], [text.stored(name.replace(part, whole))]
                )
    return groups


def with_transposed_experts(
    groups: Mapping[str, TensorGroup], stored: Mapping[str, Any], hidden_size: int
) -> dict[str, TensorGroup]:
    """Marks the stacks that are stored as [experts, in, out]. As in transformers, only their shapes tell."""
    found = dict(groups)
    for name, group in groups.items():
        hidden_dim = {"gate_up_proj": 2, "down_proj": 1}.get(name.rpartition(".experts.")[2])
        header = stored.get(group.stored[0])
        if hidden_dim and header and len(header.shape) == 3 and header.shape[hidden_dim] != hidden_size:
            found[name] = group._replace(transposed=True)
    return found


def fused_name(name: str) -> str:
    """The name of the fused projection that holds this one. Any other module keeps its name."""
    parent, dot, last = name.rpartition(".")
    return parent + dot + next((whole for whole, parts in _FUSED.items() if last in parts), last)


def _stored_vision_name(name: str, stored: Collection[str]) -> str:
    """Earlier versions of transformers kept a tower outside `model`, and had one more level in SigLIP."""
    module, _, rest = name.removeprefix("model.").partition(".")
    forms = (f"{outer}{module}.{inner}{rest}" for outer in ("model.", "") for inner in ("", "vision_model."))
    return next((form for form in forms if form in stored), name)


def _renamed(name: str, old: TextNames, new: TextNames) -> str | None:
    for before, after in ((old.head, new.head), (old.body, new.body)):
        if name.startswith(before):
            return after + name.removeprefix(before)
    return None
