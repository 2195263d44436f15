"""Cutting a model into pipeline stages of about equal cost."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from tuner.core.mesh import Mesh
from tuner.core.stage import Stage
from tuner.errors import UserError


def blocks_by_stage(model: Stage, mesh: Mesh, trained_share: float) -> list[range]:
    """The blocks of every stage of the pipeline, on all ranks."""
    count, blocks = mesh.layout.stage_count, model.blocks()
    if count == 1:
        return [range(len(blocks))]
    costs = [float(sum(p.numel() for p in block.parameters())) for block in blocks]
    check_depth(len(costs), mesh.pp.size)
    # The head sees only the trained tokens.
    cuts = balanced_cuts(costs, model.head_cost() * trained_share, mesh.pp.size, count)
    return [range(start, stop) for start, stop in pairwise(cuts)]


def own_stages(model: Stage, mesh: Mesh, blocks: Sequence[range]) -> list[Stage]:
    """This rank's stages, given the blocks of each: with interleaving, every `pp`th."""
    if list(blocks) == [range(len(model.blocks()))]:
        return [model]
    return [model.part(index, len(blocks), blocks[index]) for index in range(mesh.pp.rank, len(blocks), mesh.pp.size)]


def check_depth(blocks: int, ranks: int) -> None:
    if ranks > blocks + 2:
        raise UserError(
            f"pipeline_parallel_dim is {ranks}, but the model has only {blocks} layers, an embedding and a head.\n"
            f"Set it to {blocks + 2} or less."
        )


def balanced_cuts(costs: Sequence[float], head_cost: float, ranks: int, count: int) -> list[int]:
    """Where each of `count` stages starts, and the last ends. Every rank gets some parameters."""
    before = [0.0, *accumulate(costs)]

    @cache
    def best(stage: int, start: int) -> tuple[float, float, tuple[int, ...]]:
        """The costliest stage, then the sum of squares, and the cuts, from this stage on."""
        if stage == count - 1:
            cost = before[-1] - before[start] + head_cost
            return cost, cost**2, (len(costs),)
        options: list[tuple[float, float, tuple[int, ...]]] = [(float("inf"), 0.0, (start,))]
        for stop in range(start + (0 < stage < ranks - 1), len(costs) + 1):
            cost = before[stop] - before[start]
            worst, squares, cuts = best(stage + 1, stop)
            options.append((max(cost, worst), squares + cost**2, (stop, *cuts)))
        return min(options)

    return [0, *best(0, 0)[2]]
