"""One forward pass of generation through a rank's stages, and through the other ranks' in a pipeline."""

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.core.head import Score
from tuner.core.model_inputs import ModelInputs
from tuner.core.stage import Stages
from tuner.parallel.expert_parallel import announce_pass


def forward_through_stages(stages: Stages, inputs: ModelInputs, score: Score, result: Tensor) -> Tensor:
    """What `score` returns, on every rank of the pipeline. `result` is an empty tensor of that shape and type.

    A token depends on the one before it, so the stages take turns. Stage n is on the pipeline's rank n % size.
    """
    mesh, pipeline = stages.mesh, stages.mesh.pp
    sequence_parallel = inputs.sequence_parallel.size
    announce_pass(mesh)
    for stage in stages:
        hidden = None
        if not stage.is_first:
            shape = len(inputs.tokens) // sequence_parallel, stage.received_width(sequence_parallel)
            hidden = torch.empty(shape, dtype=mesh.compute_dtype, device=mesh.device)
            dist.recv(hidden, group=pipeline.group, group_src=(pipeline.rank - 1) % pipeline.size)
        output = stage(hidden, inputs, score=score)
        if stage.is_last:
            result = output
        else:
            dist.send(output.contiguous(), group=pipeline.group, group_dst=(pipeline.rank + 1) % pipeline.size)
    if pipeline.size > 1 and result.numel():
        dist.broadcast(result, group=pipeline.group, group_src=pipeline.size - 1)
    return result
