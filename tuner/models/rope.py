"""Rotary position embeddings. They hold no buffer, so none can be left unset by the meta device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tuner.core.model_inputs import ModelInputs
from tuner.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    parameters: Mapping[str, Any] = field(hash=False)  # rope_type, rope_theta and the scaling's own keys
    head_dim: int
    max_positions: int
    share: float = 1.0  # of each head, which is rotated
    axis_sections: tuple[int, ...] = ()  # M-RoPE: how many pairs of features turn by time, by row and by column

    def with_partial_factor(self) -> "RopeSpec":
        """For the families that heed `partial_rotary_factor`."""
        return replace(self, share=self.partial_factor)

    @property
    def partial_factor(self) -> float:
        """The share that config.json asks for. Proportional RoPE spans the whole head, and stops its slow pairs."""
        is_proportional = self.parameters.get("rope_type") == "proportional"
        return 1.0 if is_proportional else self.parameters.get("partial_rotary_factor", 1.0)

    @property
    def width(self) -> int:
        return int(self.head_dim * self.share)

    @property
    def original_max_positions(self) -> int:
        """The length that the model was first trained for, before any scaling."""
        return self.parameters.get("original_max_position_embeddings", self.max_positions)

    @property
    def is_longrope(self) -> bool:
        return self.parameters.get("rope_type") == "longrope"


def rotation(spec: RopeSpec, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
    """The cosine and sine for each token, [tokens, 1, rotary width / 2] in fp32, computed once a micro-batch."""
    if spec not in inputs.shared:
        _check_length(spec, inputs)
        frequencies, scale = _long_rope(spec, inputs) if spec.is_longrope else _on_device(spec, inputs)
        angles = _positions(spec, inputs)[:, None].float() * frequencies
        inputs.shared[spec] = angles.cos() * scale, angles.sin() * scale
    return inputs.shared[spec]


def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """From [tokens, heads x head_dim] to rotated [tokens, heads, head_dim]."""
    heads = -1, head_dim
    return rotated(queries.unflatten(1, heads), cos, sin), rotated(keys.unflatten(1, heads), cos, sin)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """From and to [tokens, heads, head_dim]. Features past the rotary width stay as they are."""
    half, head_dim = cos.shape[-1], x.shape[2]
    widths = [half, half] if 2 * half == head_dim else [half, half, head_dim - 2 * half]
    first, second, *unturned = x.split(widths, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *unturned], dim=-1).to(x.dtype)


def _positions(spec: RopeSpec, inputs: ModelInputs) -> Tensor:
    """[tokens, 1], or under M-RoPE [tokens, rotary width / 2]: the pairs take the axes in turn, while those last."""
    if inputs.rope_positions is None or not spec.axis_sections:
        return inputs.position_ids[:, None]
    pairs = torch.arange(spec.width // 2, device=inputs.rope_positions.device)
    _, rows, columns = spec.axis_sections
    axes = ((pairs % 3 == 1) & (pairs < 3 * rows)) + 2 * ((pairs % 3 == 2) & (pairs < 3 * columns))
    return inputs.rope_positions[:, axes]


def _check_length(spec: RopeSpec, inputs: ModelInputs) -> None:
    if spec.parameters["rope_type"] == "dynamic" and (inputs.batch.position_ids >= spec.max_positions).any():
        raise UserError(
            "This model has dynamic RoPE scaling, whose angles past its own limit depend on the other rows of a batch."
            f"\nSet tokenizer.max_seq_len to {spec.max_positions} or less."
        )


def _on_device(spec: RopeSpec, inputs: ModelInputs) -> tuple[Tensor, float]:
    constants = inputs.context.constants
    if spec not in constants:
        frequencies, scale = _frequencies(spec)
        constants[spec] = frequencies.to(inputs.position_ids.device, non_blocking=True), scale
    return constants[spec]


def _long_rope(spec: RopeSpec, inputs: ModelInputs) -> tuple[Tensor, float]:
    """Frequencies, [tokens, 1, rotary width / 2]. A sequence past the original length has others, from its start."""
    rope, limit, segments = spec.parameters, spec.original_max_positions, inputs.batch.segments
    roots: list[int] = []  # sequences that share a prefix can only turn it one way
    for index, segment in enumerate(segments):
        roots.append(index if segment.parent < 0 else roots[segment.parent])
    lengths = inputs.context.sequence_lengths
    if lengths is None:  # a sequence's last token is a target only, so the batch holds one token fewer
        lengths = (inputs.batch.position_ids[[s.start + s.length - 1 for s in segments]] + 2).tolist()
    long_roots = {root for root, length in zip(roots, lengths, strict=True) if length > limit}
    long_ids = [s.sequence_id for s, root in zip(segments, roots, strict=True) if root in long_roots]
    is_long = torch.isin(inputs.sequence_ids, inputs.sequence_ids.new_tensor(long_ids))
    both = _frequencies(spec)[0] / torch.tensor([rope["short_factor"], rope["long_factor"]])
    growth = max(1, rope.get("factor", spec.max_positions / limit))
    scale = rope.get("attention_factor", math.sqrt(1 + math.log(growth) / math.log(limit)))
    return both.to(is_long.device)[is_long.long(), None], scale


def _frequencies(spec: RopeSpec) -> tuple[Tensor, float]:
    """The angle a position of each pair of features, [rotary width / 2], and a factor for the cosine and sine."""
    rope, width = spec.parameters, spec.width
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    match rope["rope_type"]:
        case "linear":
            return plain / rope["factor"], 1.0
        case "proportional":
            turning = int(rope.get("partial_rotary_factor", 1.0) * width // 2)
            return plain.where(torch.arange(len(plain)) < turning, 0) / rope.get("factor", 1.0), 1.0
        case "llama3":
            turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1)), 1.0
        case "yarn":
            stretched = _yarn_ramp(rope, width, spec.original_max_positions)
            return torch.lerp(plain, plain / rope["factor"], stretched), _yarn_scale(rope)
    return plain, 1.0


def _yarn_ramp(rope: Mapping[str, Any], width: int, trained_length: int) -> Tensor:
    def pair_with(turns: float) -> float:
        return width * math.log(trained_length / (turns * 2 * math.pi)) / (2 * math.log(rope["rope_theta"]))

    low, high = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return ((torch.arange(width // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def yarn_growth(rope: Mapping[str, Any], rate: float) -> float:
    """How much longer queries and keys are made, to keep attention as sharp over a stretched context."""
    return 1 + 0.1 * rate * math.log(max(rope.get("factor", 1), 1))


def _yarn_scale(rope: Mapping[str, Any]) -> float:
    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_growth(rope, rope["mscale"]) / yarn_growth(rope, rope["mscale_all_dim"])
    return yarn_growth(rope, 1)
