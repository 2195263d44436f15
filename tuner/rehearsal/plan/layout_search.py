"""What else would fit: longer rows, and other layouts and settings. Everything that is reported has been traced."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tuner.assembly.build import unsupported_axes
from tuner.config import Config
from tuner.config.batches import rows_per_step
from tuner.config.changes import replaced
from tuner.config.layout import Layout, check_layout
from tuner.core.devices import resolve_device, resolve_dtype
from tuner.errors import UserError
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan.heuristic import guess_peak
from tuner.rehearsal.plan.memory_estimate import Estimate, estimate
from tuner.rehearsal.plan.trace import quiet
from tuner.rehearsal.settings import value_of

LoadConfig = Callable[[Sequence[str]], Config]  # the user's config, with further overrides
_ROW_STEP = 256
_ALTERNATIVES = 3
_MOST_TRIES = 5
_LOW_BIT_ADAMW = "torchao.optim.AdamW8bit"


@dataclass(frozen=True)
class Alternative:
    overrides: list[str]
    layout: Layout
    peak: int
    same_training: bool  # false where it rounds more coarsely


@dataclass(frozen=True)
class _Candidate:
    cost: float  # roughly, the share by which it slows a step; coarser rounding counts as much as a large slowdown
    changes: dict[str, Any]
    layout: Layout
    guess: float


def longest_row(job: Job, known: Estimate, limit: float) -> int | None:
    """A length that fits with one row to a micro-batch, near the longest that does. None if no row fits."""
    job = replace(job, cfg=replaced(job.cfg, {"micro_batch_tokens": 1}, "set by tune plan"))
    architecture = job.source.architecture
    lengths = [*range(_ROW_STEP, architecture.max_positions, _ROW_STEP), architecture.max_positions]

    def guess(tokens: int) -> float:
        return guess_peak(job.cfg, architecture, job.layout, tokens)

    fitting = job.row_tokens if known.peak <= limit else 0
    too_long = math.inf
    sequences = 2 if known.trace.row_kind == "pair" else 1
    last, slope = (known.trace.micro_batch_tokens // sequences, known.peak), 1.0
    for attempt in range(4):
        # Follow the guess's curve from the last trace, and aim a little lower each time.
        wanted = guess(last[0]) + (limit * (1 - 0.005 * attempt**2) - last[1]) / slope
        options = [tokens for tokens in lengths if fitting < tokens < too_long]
        reach = bisect_right(options, wanted, key=guess)
        if not options or (fitting and (not reach or (attempt >= 2 and fitting != job.row_tokens))):
            break
        tokens = options[max(0, reach - 1)]
        peak = estimate(replace(job, row_tokens=tokens)).peak
        fitting, too_long = (tokens, too_long) if peak <= limit else (fitting, tokens)
        if 0.98 * limit <= peak <= limit:
            break
        if rise := guess(tokens) - guess(last[0]):
            slope = max(0.1, (peak - last[1]) / rise)
        last = tokens, peak
    return fitting or None


def alternatives(job: Job, load: LoadConfig, limit: float, per_node: int) -> list[Alternative]:
    """The cheapest settings that fit for this layout and for a few others, least costly first."""
    ladders = {layout: _ladder(job, layout, limit) for layout in dict.fromkeys([job.layout, *_layouts(job, per_node)])}
    found: list[tuple[float, Alternative]] = []
    tries = 0
    while len(found) < _ALTERNATIVES and tries < _MOST_TRIES and any(ladders.values()):
        cheapest = min((ladder for ladder in ladders.values() if ladder), key=lambda ladder: ladder[0].cost)
        ladder = ladders[job.layout] or cheapest
        candidate = ladder.pop(0)
        if not candidate.changes:  # the config as it is
            ladder.clear()
            continue
        overrides = [f"{key}={_written(value)}" for key, value in candidate.changes.items()]
        try:
            with quiet():
                cfg = load(overrides)
            layout = check_layout(cfg, job.layout.world_size)
            peak = estimate(replace(job, cfg=cfg, layout=layout)).peak
        except UserError:  # the model, the recipe or another setting rules it out
            continue
        tries += 1
        if peak <= limit:
            same = not {"dtype", "optimizer._component_"} & candidate.changes.keys()
            found.append((candidate.cost, Alternative(overrides, layout, peak, same)))
            ladder.clear()
        else:
            ladder[:] = [other for other in ladder if other.guess * peak / candidate.guess <= limit]
    return [alternative for _, alternative in sorted(found, key=lambda each: each[0])]


def _layouts(job: Job, per_node: int) -> Iterator[Layout]:
    a, world = job.source.architecture, job.layout.world_size
    degrees = [n for n in range(1, world + 1) if world % n == 0]
    for tp, cp, pp in product(degrees, repeat=3):
        if world % (tp * cp * pp) == 0 and per_node % tp == 0 and tp <= a.max_tp and pp <= a.num_layers:
            layout = Layout(pp=pp, dp_shard=world // (tp * cp * pp), cp=cp, tp=tp, sequence_parallel=tp > 1)
            if not unsupported_axes(a, layout):
                yield layout
                # Within a machine, whose links are fast enough for the tokens.
                ep = math.gcd(world // pp, per_node)
                if a.routings and tp < ep <= a.routings[0].num_experts:
                    yield replace(layout, ep=ep)
    yield Layout(dp_replicate=world)


def _ladder(job: Job, layout: Layout, limit: float) -> list[_Candidate]:
    """The settings that may fit on a layout, cheapest first."""
    cfg, rows = job.cfg, rows_per_step(job.cfg, job.layout.dp_size)
    base: dict[str, Any] = {}
    if layout != job.layout:
        if replace(layout, sequence_parallel=job.layout.sequence_parallel) == job.layout and layout.tp == 1:
            return []
        base = {
            "tensor_parallel_dim": layout.tp,
            "sequence_parallel": layout.sequence_parallel,
            "context_parallel_dim": layout.cp,
            "pipeline_parallel_dim": layout.pp,
            "expert_parallel_dim": layout.ep,
            "pipeline_schedule": layout.pipeline_schedule,
            "data_parallel_replicate_dim": layout.dp_replicate,
            "data_parallel_shard_dim": -1,
        }
        if layout.tp > 1 and cfg.tensor_parallel_dim == 1:
            base["tensor_parallel_plan"] = "auto"
        if rows_per_step(cfg, layout.dp_size) != rows:  # the same rows in a step, so the same training
            base |= {"global_batch_size": rows, "gradient_accumulation_steps": None}
    micro_batches = -(-rows // layout.dp_size)
    cost = (0.02 if layout.dp_shard > 1 else 0) + 0.04 * math.log2(layout.tp) + 0.06 * math.log2(layout.cp)
    if job.source.architecture.routings:  # FSDP gathers every expert that a rank computes, for each micro-batch
        cost += 0.1 * (1 / layout.ep_across_tokens - 1 / (layout.dp_shard * layout.cp))
    cost += (layout.pp - 1) / micro_batches + (micro_batches * layout.dp_size / rows - 1)  # idle ranks
    ladder = []
    for choices in product(*_choices(job)):
        settings = base | {key: value for _, choice in choices for key, value in choice.items()}
        changes = {key: value for key, value in settings.items() if value_of(cfg, key) != value}
        guess = guess_peak(_changed(cfg, changes), job.source.architecture, layout, job.row_tokens)
        if guess <= limit * 1.03:
            ladder.append(_Candidate(cost + sum(price for price, _ in choices), changes, layout, guess))
    return sorted(ladder, key=lambda candidate: candidate.cost)


def _choices(job: Job) -> Iterator[list[tuple[float, dict[str, Any]]]]:
    """For each kind of setting, what it can be and what that costs."""
    cfg, on_cuda = job.cfg, resolve_device(job.cfg) == "cuda"
    levels = [(0.0, False, False), (0.15, "selective", False), (0.3, True, False)]
    if on_cuda:
        levels.append((0.4, True, True))
    yield [
        (cost, {"enable_activation_checkpointing": level, "enable_activation_offloading": offloads})
        for cost, level, offloads in levels
    ]
    one_row = min(job.row_tokens, cfg.micro_batch_tokens or job.row_tokens)
    yield [(0.0, {}), (0.03, {"micro_batch_tokens": one_row, "fsdp_reshard_after_forward": True})]
    precisions: list[tuple[float, dict[str, Any]]] = [(0.0, {})]
    if on_cuda:
        bf16 = {} if resolve_dtype(cfg) == "bf16" else {"dtype": "bf16"}
        if bf16:
            precisions.append((0.5, bf16))
        if cfg.optimizer._component_ == "torch.optim.AdamW":
            precisions.append((0.7, bf16 | {"optimizer._component_": _LOW_BIT_ADAMW}))
        yield [(0.0, {"fsdp_cpu_offload": False}), (3.0, {"fsdp_cpu_offload": True})]
    yield precisions


def _changed(cfg: Config, changes: dict[str, Any]) -> Config:
    """A shallow copy, since thousands are looked at."""
    optimizer = replace(cfg.optimizer, _component_=changes.get("optimizer._component_", cfg.optimizer._component_))
    return replace(cfg, optimizer=optimizer, **{key: value for key, value in changes.items() if "." not in key})


def _written(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
