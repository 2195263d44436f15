"""The steps of a recipe that join the model to the parallel layers, which know nothing of each other."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from tuner.assembly.expert_checks import check_expert_settings, check_experts_in_plan
from tuner.assembly.flops import count_flops
from tuner.assembly.model_edits import check_modules, parameter_table, reference_model, unchanged_model
from tuner.assembly.model_transforms import check_adapter_stands_alone
from tuner.checkpoint.weight_loader import read_weights
from tuner.config.layout import Layout
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.architecture import Architecture
from tuner.core.dropout import Dropout
from tuner.core.layer_spec import Feature
from tuner.core.mesh import Mesh
from tuner.core.model_source import ModelSource
from tuner.core.seam import Seam
from tuner.core.stage import Provenance, Stage, Stages
from tuner.errors import UserError, did_you_mean
from tuner.models.builder import build_stage
from tuner.models.families import keys_read
from tuner.models.hf_config import changed_config, text_part
from tuner.parallel.context_parallel import make_inputs
from tuner.parallel.fsdp import needs_fsdp, release_weights
from tuner.parallel.mixed_precision import bf16_copies
from tuner.parallel.pipeline_split import blocks_by_stage, check_depth, own_stages
from tuner.parallel.shards import allocate
from tuner.parallel.tp_plan import auto_plan, plan_for
from tuner.transforms import transforms_wanted

log = logging.getLogger("tuner")
_ACTIVATION_KEYS = ("enable_activation_checkpointing", "enable_activation_offloading")


class WeightLoader:
    """How a model gets its weights. A plan's loader reads no file, and gives fake memory to a few of the blocks."""

    def on_meta_device(self) -> AbstractContextManager[Any]:
        """Around building and sharding a further model, once the first has its weights."""
        return nullcontext()

    def blocks_to_load(self, model: Stage, mesh: Mesh, by_stage: list[range]) -> list[range]:
        return by_stage

    def load(self, stages: Stages, source: ModelSource, seed: int) -> None:
        allocate(stages)
        _log_shares(stages)
        read_weights(stages, source, seed)
        check_loaded(stages)


WEIGHT_LOADER = Seam(WeightLoader())


def check_tp_plan(cfg: Config, architecture: Architecture, layout: Layout) -> Mapping[str, str]:
    """Check that the layout, the tensor-parallel plan and the `moe` keys suit the model.

    Args:
        cfg: The config, for `tensor_parallel_plan` and the keys of experts.
        architecture: `source.architecture`, from `find_model`.
        layout: From `check_layout`.

    Returns:
        The plan for `apply_tensor_parallel`, from module patterns to styles. It is empty without TP.

    Raises:
        UserError: The model can't use this layout, or the plan does not fit its modules.
    """
    check_expert_settings(cfg, architecture)
    return tp_plan_of(cfg.model.path, architecture, cfg, layout)


def tp_plan_of(
    name: str, architecture: Architecture, cfg: Config, layout: Layout, *, auto: bool = False
) -> Mapping[str, str]:
    """`check_tp_plan` for a model of any name. With `auto`, the config's own plan is not used."""
    check_layout_support(cfg, name, architecture, layout)
    if layout.tp == 1:
        return {}
    plan = auto_plan(build_stage(architecture)) if auto else plan_for(cfg, build_stage(architecture))
    if architecture.routings:
        check_experts_in_plan(cfg, layout, plan)
    return plan


def unsupported_axes(architecture: Architecture, layout: Layout) -> dict[str, str]:
    """The config keys of the layout's axes that the model does not support, each with the reason."""
    axes = {
        "tensor_parallel_dim": (layout.tp, Feature.TENSOR_PARALLEL),
        "context_parallel_dim": (layout.cp, Feature.CONTEXT_PARALLEL),
        "pipeline_parallel_dim": (layout.pp, Feature.PIPELINE_PARALLEL),
    }
    return {key: why for key, (size, feature) in axes.items() if size > 1 and (why := architecture.why_not(feature))}


def check_layout_support(cfg: Config, name: str, architecture: Architecture, layout: Layout) -> None:
    """Refuse an axis that the model does not support, and a pipeline that is deeper than the model."""
    if reasons := unsupported_axes(architecture, layout):
        raise UserError(
            f"{' and '.join(map(cfg.describe, reasons))}, but {name} "
            f"{', and '.join(dict.fromkeys(reasons.values()))}.\nSet {' and '.join(f'{key}=1' for key in reasons)}."
        )
    check_depth(architecture.num_layers, layout.pp)


def build_meta_model(source: ModelSource, *, vocab_size: int = 0, **config_changes: Any) -> Stage:
    """Build the whole model on the meta device, where it has shapes and takes no memory.

    A recipe changes the model after this call and before `split_pipeline`. Modules have Hugging Face's names.

    Args:
        source: The model, from `find_model`.
        vocab_size: The embedding and the head grow to this size if they are smaller. Pass `data.vocab_size`.
        **config_changes: Keys of config.json to replace, in the export too, such as `rope_theta=1e6`.

    Returns:
        The model. `model.blocks()` gives its transformer blocks.

    Raises:
        UserError: A key of `config_changes` is not one that this model's config.json can have.
    """
    known = keys_read(source.config, source.name) | text_part(source.config).keys()
    if unknown := [key for key in config_changes if key not in known]:
        hint = did_you_mean(unknown[0], known)
        raise UserError(f"The recipe gives tuner.build_meta_model {unknown[0]}, which config.json can't have.{hint}")
    vocab_size = max(source.architecture.vocab_size, vocab_size)
    provenance = Provenance(source, changed_config(source.config, config_changes, vocab_size))
    model = unchanged_model(provenance)
    model.provenance = provenance
    return model


def split_pipeline(model: Stage, mesh: Mesh, trained_share: float = 1.0) -> Stages:
    """Check the recipe's changes to the model, and keep this rank's pipeline stages.

    Every recipe calls it. Without pipeline parallelism, the whole model is the one stage.

    Args:
        model: From `build_meta_model`.
        mesh: From `open_mesh`.
        trained_share: The fraction of tokens that are trained, `data.trained_share`. Only those reach the head, so it
            decides how many layers the last stage gets.

    Returns:
        This rank's stages, which the `apply_` functions take.

    Raises:
        UserError: A new parameter has no initializer, a changed module has no fold, or every parameter is frozen.
    """
    unchanged = reference_model(model.architecture)
    specs = parameter_table(model, unchanged)
    check_adapter_stands_alone(model, specs)
    for check in model.provenance.table_checks:
        check(specs)
    for name, module in model.named_modules():
        if isinstance(module, Dropout):
            module._name = name
        for key, parameter in module.named_parameters(recurse=False):
            # Under `mixed`, only what is trained needs a master copy.
            is_master = mesh.precision == "mixed" and parameter.requires_grad
            dtype = torch.float32 if is_master or key in getattr(module, "fp32_parameters", ()) else mesh.compute_dtype
            if parameter.is_meta:
                parameter.data = parameter.data.to(dtype)
            else:
                setattr(module, key, torch.nn.Parameter(parameter.to("meta", dtype), parameter.requires_grad))
    exported_names = [*dict(unchanged.named_parameters()), *unchanged.stored_buffers()]
    blocks = WEIGHT_LOADER.current.blocks_to_load(model, mesh, blocks_by_stage(model, mesh, trained_share))
    stages = Stages(own_stages(model, mesh, blocks), mesh, specs, exported_names)
    stages.has_dropout = any(isinstance(m, Dropout | torch.nn.Dropout) and m.p > 0 for m in model.modules())
    stages.flops = count_flops(model)
    return stages


def load_weights(stages: Stages, source: ModelSource, mesh: Mesh, *, seed: int = 0) -> None:
    """Give the sharded stages their values. Call it on every rank, after `apply_fsdp`.

    Rank 0 reads the model's files one tensor at a time, and each rank keeps its share.

    Args:
        stages: From `split_pipeline`.
        source: The model, from `find_model`.
        mesh: From `open_mesh`.
        seed: The seed of new weights, such as LoRA's factors and those given to `initialize`.

    Raises:
        UserError: A tensor is missing from the files or has the wrong shape.
    """
    stages.record("load_weights")
    ranks.on_every_rank(lambda: _check_stages(stages))
    WEIGHT_LOADER.current.load(stages, source, seed)


def check_loaded(stages: Stages) -> None:
    """Let the model test itself, now that it has its weights."""
    with bf16_copies(stages):
        for stage in stages:
            stage.check_loaded(stages.mesh, lambda batch: make_inputs(batch, stages.mesh))
    release_weights(stages)


def check_assembly(stages: Stages, optimizer: Optimizer, cfg: Config) -> None:
    """Refuse a setting that is on and that no call applied, so that an old copy of a recipe ignores nothing."""
    check_expert_settings(cfg, stages.architecture)
    mesh = stages.mesh
    needed = {
        "apply_transforms": not stages[0].provenance.transformed and transforms_wanted(cfg),
        "apply_tensor_parallel": (mesh.tp.size > 1 and cfg.describe("tensor_parallel_dim"))
        or (mesh.ep.size > 1 and cfg.describe("expert_parallel_dim")),
        "apply_context_parallel": mesh.cp.size > 1 and cfg.describe("context_parallel_dim"),
        "apply_activation_checkpointing": next(
            (cfg.describe(key) for key in _ACTIVATION_KEYS if getattr(cfg, key)), ""
        ),
        "apply_compile": cfg.compile is True and cfg.describe("compile"),
        "apply_fsdp": needs_fsdp(mesh, cfg)
        and (cfg.describe("fsdp_cpu_offload") if cfg.fsdp_cpu_offload else f"The run is {mesh.layout}"),
        "load_weights": "The model needs its weights",
    }
    for call, reason in needed.items():
        if reason and call not in stages.applied:
            raise UserError(
                f"{reason}, but the recipe never calls tuner.{call}.\n"
                "Add the call; `tune cp full_finetune_distributed .` shows where it goes."
            )
    _check_stages(stages)
    stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for shard in stages.shards:
        if shard.parameter.requires_grad and shard.parameter not in stepped:
            raise UserError(
                f"The recipe's optimizer lacks {shard.spec.name}, which would get gradients and never change.\n"
                "Build the optimizer after tuner.load_weights, and freeze what is not trained."
            )


def _check_stages(stages: Stages) -> None:
    for name, _ in stages.named_parameters():
        if stages.spec_name(name) not in stages.specs:
            raise UserError(f"The recipe adds {name} after tuner.split_pipeline. Change the model before that call.")
    unchanged = reference_model(stages[0].architecture)
    for stage in stages:
        check_modules(stage, unchanged)


def _log_shares(stages: Stages) -> None:
    mesh = stages.mesh
    total = sum(torch.Size(spec.shape).numel() for spec in stages.specs.values())
    unpacked = sum(torch.Size((s if s.saved else s.derived or s).shape).numel() for s in stages.specs.values())
    log.info("Layout: %s, on %s, in %s. %s parameters.", mesh.layout, mesh.device.type, mesh.precision, f"{unpacked:,}")
    if mesh.layout.world_size == 1:
        return
    held = sum(torch.Size(shard.sizes).numel() for shard in stages.shards)
    share = f"{held:,} parameters ({held / total:.1%})"
    if mesh.pp.size > 1:
        share += "; " + ", ".join(f"stage {stage.index} with {len(stage.blocks())} layers" for stage in stages)
    ranks_of: dict[str, list[int]] = {}
    for rank, text in enumerate(ranks.from_all_ranks(share)):
        ranks_of.setdefault(text, []).append(rank)
    for text, numbers in ranks_of.items():
        log.info("  %s %s: %s", "ranks" if len(numbers) > 1 else "rank", ", ".join(map(str, numbers)), text)
