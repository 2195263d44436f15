"""The recipe's calls from `split_pipeline` to `apply_fsdp`, for the models that no recipe assembles line by line."""

from collections.abc import Mapping
from typing import Literal

from tuner.assembly.build import split_pipeline
from tuner.config.schema import Config
from tuner.core.mesh import Mesh
from tuner.core.stage import Stage, Stages
from tuner.parallel.compilation import apply_compile
from tuner.parallel.context_parallel import apply_context_parallel
from tuner.parallel.fsdp import apply_fsdp
from tuner.parallel.tensor_parallel import apply_tensor_parallel


def parallelize(
    model: Stage,
    mesh: Mesh,
    cfg: Config,
    tp_plan: Mapping[str, str],
    purpose: Literal["scoring", "generating"],
    trained_share: float = 1.0,
) -> Stages:
    """This rank's stages, sharded and ready for `load_weights`.

    A model that only scores, as a teacher does, is frozen and has no master weights. One that generates is frozen too,
    and each replica holds all of its weights, because replicas make different numbers of passes.
    """
    stages = split_pipeline(model, mesh, trained_share)
    _freeze(stages)
    apply_tensor_parallel(stages, mesh, tp_plan)
    apply_context_parallel(stages, mesh)
    if purpose == "scoring":
        apply_compile(stages, cfg)
        apply_fsdp(stages, mesh, cfg)
    return stages


def _freeze(stages: Stages) -> None:
    for stage in stages:
        stage.requires_grad_(False).eval()
        for parameter in set(stage.parameters()) - stages.fp32_parameters():
            parameter.data = parameter.data.to(stages.compute_dtype)
