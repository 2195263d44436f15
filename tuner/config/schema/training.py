"""Keys that say which model trains, with which optimizer, and on which devices."""

from typing import Any, Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, found_at, section


@section
class ModelConfig(Settings):
    config_key: str = found_at("model")
    path: str = setting(doc="A hub id or a folder.", trains=False)
    revision: str | None = setting(None, doc="Branch, tag or commit of a hub model. Unset: main.", trains=False)


@section
class OptimizerConfig(Settings):
    _component_: str = setting("torch.optim.AdamW", doc="Dotted name of any importable optimizer.")
    lr: float = setting(
        2e-5,
        doc="Peak learning rate. The default is 2e-4 with LoRA, 5e-7 for DPO, and 5e-6 for DPO with LoRA.",
        minimum=0,
    )
    no_decay: list[str] = setting(factory=list, doc="Patterns of parameter names that get no weight decay.")
    arguments: dict[str, Any] = setting(
        factory=dict, doc="Any other key is an argument of the optimizer. `weight_decay` is 0 unless set.", rest=True
    )


@section
class ScheduleConfig(Settings):
    name: Literal["constant", "linear", "cosine", "wsd"] = setting(
        "cosine", doc="Shape after warm-up. `wsd` holds the peak, then falls linearly over the last fifth of the run."
    )
    warmup_steps: int | None = setting(
        None, doc="Steps of linear warm-up. Unset: 3% of the run, or none with `constant`.", minimum=0
    )
    warmup_from_zero: bool = setting(
        False, doc="Start the warm-up from 0, so that the first step's learning rate is 0."
    )
    cycles: float = setting(
        0.5, doc="Number of cosine periods after warm-up. At 0.5, the learning rate falls to 0 once.", above=0
    )


@section
class MoEConfig(Settings):
    config_key: str = found_at("moe")
    aux_loss_coef: float | None = setting(
        None,
        doc="Weight of the loss that balances the experts' load. Unset: `router_aux_loss_coef` of config.json if that "
        "sets `output_router_logits`, else 0.",
        minimum=0,
    )
    bias_update_rate: float = setting(
        0.0, doc="How far each step moves the routers' selection biases towards an even load.", minimum=0
    )
    freeze_router: bool = setting(False, doc="Leave the routers' weights as they are.")


@section
class VisionConfig(Settings):
    config_key: str = found_at("vision")
    train: Literal["none", "projector", "all"] = setting(
        "none", doc="What trains besides the language model: nothing, the projector, or the vision tower too."
    )
    processor: dict[str, Any] = setting(
        factory=dict,
        doc="Settings of the checkpoint's image processor to override, such as `{do_image_splitting: false}`.",
    )
    rows_together: int = setting(
        4,
        doc="Most rows about one image that stay together when rows are shuffled or packed, so that its tokens are "
        "computed once for them. 1 shuffles each row on its own.",
        minimum=1,
    )
    cache_gib: float = setting(
        20.0,
        doc="Most disk space for the features of a frozen tower, which are computed once for each image. 0 keeps none.",
        minimum=0,
        trains=False,
    )


@section
class TrainingKeys:
    model: ModelConfig = setting(doc="The model to start from.")
    seed: int = setting(0, doc="Seeds the order of rows, dropout, rounding and new weights.", minimum=0)
    optimizer: OptimizerConfig = setting(factory=OptimizerConfig, doc="The optimizer.")
    lr_scheduler: ScheduleConfig = setting(factory=ScheduleConfig, doc="The learning-rate schedule.")
    moe: MoEConfig = setting(factory=MoEConfig, doc="Routing, in a mixture of experts.")
    vision: VisionConfig = setting(factory=VisionConfig, doc="Images, in a model with a vision tower.")
    clip_grad_norm: float | None = setting(
        1.0, doc="Clip each step's gradient to this norm; null turns clipping off.", above=0
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", doc="`auto` takes CUDA where there is a GPU.", trains=False
    )
    dtype: Literal["auto", "fp32", "bf16", "mixed"] = setting(
        "auto",
        doc="`mixed` computes in bf16 and keeps fp32 weights and gradients. `bf16` keeps bf16 alone, and AdamW rounds "
        "stochastically. `auto` is `mixed` on CUDA, else `fp32`.",
    )
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = setting(
        None,
        doc="Type of the exported weights. Unset: that of the forward pass, or bf16 for an FP8 or MXFP4 model.",
        trains=False,
    )
    enable_fp8_training: bool = setting(
        False, doc="Multiply in float8 in the blocks' linear layers; emulated where the device can't."
    )
    enable_activation_checkpointing: bool | Literal["selective"] = setting(
        False,
        doc="Keep only each block's input, and recompute its activations in the backward pass. `selective` does so "
        "in every second block.",
        trains=False,
    )
    enable_activation_offloading: bool = setting(
        False, doc="Keep the blocks' saved activations in host memory until the backward pass.", trains=False
    )
    optimizer_in_bwd: bool = setting(
        False,
        doc="Update each weight during the backward pass, and free its gradient at once. Needs `clip_grad_norm: null`.",
        trains=False,
    )
    share_prefixes: bool = setting(
        True,
        doc="Compute a prefix only once when several rows of a micro-batch share it. Dropout turns this off.",
        trains=False,
    )
    compile: bool | Literal["auto"] = setting(
        "auto",
        doc="Compile the [norms, rotary embeddings, activations, loss and low-memory AdamW](memory.md#compiling) "
        "into fused kernels. `auto` does so when a compiler is present and the run is long enough to repay it.",
        trains=False,
    )
    peak_tflops: float | None = setting(
        None,
        doc="One rank's peak TFLOP/s, from which `mfu` is computed. Unset: the bf16 peak of a known GPU.",
        above=0,
        trains=False,
    )


@section
class ParallelKeys:
    data_parallel_shard_dim: int = setting(
        -1, doc="Ranks that shard the weights and split the rows (FSDP); -1 uses all the remaining ranks.", trains=False
    )
    data_parallel_replicate_dim: int = setting(
        1, doc="Copies of the weights that split the rows (DDP; with sharding, HSDP).", minimum=1, trains=False
    )
    tensor_parallel_dim: int = setting(1, doc="Ranks that split each matrix.", minimum=1, trains=False)
    tensor_parallel_plan: Literal["auto"] | dict[str, Any] | None = setting(
        "auto",
        doc="`auto`, a mapping of module patterns to `colwise`, `rowwise`, `vocab`, `experts` or `replicate`, or a "
        "`_component_` that returns such a mapping.",
        trains=False,
    )
    sequence_parallel: bool = setting(
        False, doc="Tensor-parallel ranks also split the tokens between blocks.", trains=False
    )
    pipeline_parallel_dim: int = setting(1, doc="Ranks that split the layers.", minimum=1, trains=False)
    pipeline_schedule: Literal["gpipe", "1f1b", "interleaved_1f1b"] = setting(
        "1f1b", doc="Order of a pipeline's work. `interleaved_1f1b` gives each rank two stages.", trains=False
    )
    context_parallel_dim: int = setting(1, doc="Ranks that split each row's tokens.", minimum=1, trains=False)
    expert_parallel_dim: int = setting(
        1,
        doc="Ranks that split each layer's experts. It adds no ranks, and must divide FSDP x CP x TP.",
        minimum=1,
        trains=False,
    )
    fsdp_reshard_after_forward: bool = setting(
        True,
        doc="True frees gathered weights after each use (ZeRO 3); false keeps them for the step (ZeRO 2).",
        trains=False,
    )
    fsdp_cpu_offload: bool = setting(
        False, doc="Keep weights, gradients and optimizer state in host memory.", trains=False
    )
