"""How a job's processes are divided among the kinds of parallelism."""

from dataclasses import dataclass
from math import gcd, prod

from tuner.config.schema import Config
from tuner.errors import UserError


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism, as `check_layout` returns it. torchtitan calls this `ParallelDims`.

    The axes are listed outermost first: the least traffic crosses nodes, and the most stays inside one.

    Attributes:
        pp: The pipeline-parallel degree.
        dp_replicate: The number of replicas (DDP, or HSDP with `dp_shard`).
        dp_shard: The FSDP degree.
        cp: The context-parallel degree.
        tp: The tensor-parallel degree.
        sequence_parallel: Whether TP ranks also split the tokens, outside attention and the MLP.
        pipeline_schedule: The name of the pipeline's schedule.
        ep: The expert-parallel degree, which adds no ranks.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    pipeline_schedule: str = "1f1b"
    ep: int = 1  # adds no ranks

    @property
    def ep_across_tokens(self) -> int:
        """TP ranks always share out the experts. This is the rest of `ep`: FSDP or CP ranks, which exchange tokens."""
        return self.ep // gcd(self.ep, self.tp)

    @property
    def dp_size(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        return self.pp * self.dp_size * self.cp * self.tp

    @property
    def stage_count(self) -> int:
        return self.pp * (2 if self.pp > 1 and self.pipeline_schedule == "interleaved_1f1b" else 1)

    def __str__(self) -> str:
        axes = [
            (self.pp, f"pipeline {self.pp} ({self.pipeline_schedule})"),
            (self.dp_replicate, f"DDP {self.dp_replicate}"),
            (self.dp_shard, f"FSDP {self.dp_shard}"),
            (self.cp, f"CP {self.cp}"),
            (self.tp, f"TP {self.tp}" + (" with sequence parallelism" if self.sequence_parallel else "")),
        ]
        experts = f", with EP {self.ep}" if self.ep > 1 else ""
        return (" x ".join(text for degree, text in axes if degree > 1) or "one process") + experts


_DEGREES = (
    "tensor_parallel_dim",
    "context_parallel_dim",
    "pipeline_parallel_dim",
    "data_parallel_replicate_dim",
    "data_parallel_shard_dim",
)


def check_layout(cfg: Config, world_size: int) -> Layout:
    """Work out the parallel layout of a job from the config's degrees.

    Args:
        cfg: The config. With `data_parallel_shard_dim: -1`, FSDP takes the ranks that the other degrees leave.
        world_size: The number of processes, usually `tuner.world_size()`.

    Returns:
        The layout, for `check_tp_plan` and `open_mesh`.

    Raises:
        UserError: The degrees do not fit `world_size`. The message names degrees that would.
    """
    if cfg.sequence_parallel and cfg.tensor_parallel_dim == 1:
        raise UserError(
            f"{cfg.describe('sequence_parallel')}, which splits tokens among tensor-parallel ranks, but "
            f"{cfg.describe('tensor_parallel_dim')}.\n"
            "Raise tensor_parallel_dim, or set sequence_parallel=false. To split long rows, use context_parallel_dim."
        )
    degrees = {key: getattr(cfg, key) for key in _DEGREES if getattr(cfg, key) > 1}
    needed = prod(degrees.values())
    takes_the_rest = cfg.data_parallel_shard_dim == -1
    if world_size % needed or (needed != world_size and not takes_the_rest):
        raise UserError(_misfit(cfg, degrees, needed, world_size))
    layout = Layout(
        pp=cfg.pipeline_parallel_dim,
        dp_replicate=cfg.data_parallel_replicate_dim,
        dp_shard=world_size // needed if takes_the_rest else cfg.data_parallel_shard_dim,
        cp=cfg.context_parallel_dim,
        tp=cfg.tensor_parallel_dim,
        sequence_parallel=cfg.sequence_parallel,
        pipeline_schedule=cfg.pipeline_schedule,
        ep=cfg.expert_parallel_dim,
    )
    if (sharers := layout.dp_shard * layout.cp * layout.tp) % layout.ep:
        raise UserError(
            f"{cfg.describe('expert_parallel_dim')}, which does not divide FSDP {layout.dp_shard} x CP {layout.cp} x "
            f"TP {layout.tp}. It adds no ranks of its own.\n"
            f"Set it to {_divisors(sharers)}, or launch with more processes."
        )
    return layout


def _divisors(number: int) -> str:
    *smaller, largest = (str(n) for n in range(1, number + 1) if number % n == 0)
    return f"{', '.join(smaller)} or {largest}" if smaller else largest


def _misfit(cfg: Config, degrees: dict[str, int], needed: int, world_size: int) -> str:
    processes = f"{world_size} process" + ("es" if world_size > 1 else "")
    settings = " and ".join(cfg.describe(key) for key in degrees or ["data_parallel_shard_dim"])
    if world_size % needed == 0:
        return (
            f"{settings}, which uses {needed} of the {processes}.\n"
            f"Set data_parallel_shard_dim=-1 to take the ranks left, or launch with --nproc_per_node {needed}."
        )
    nearest = needed if cfg.data_parallel_shard_dim != -1 else max(1, world_size // needed) * needed
    if len(degrees) > 1:
        return (
            f"{settings}. Their product, {needed}, does not divide the {processes}.\n"
            f"Lower one of them, or launch with --nproc_per_node {nearest}."
        )
    return (
        f"{settings}, which does not divide the {processes}.\n"
        f"Set it to {_divisors(world_size)}, or keep {needed} and launch with --nproc_per_node {nearest}."
    )
