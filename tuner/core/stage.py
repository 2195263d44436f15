"""A model as the layers above see it: a list of stages, and one table of parameters."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tuner.core.adaptation import Adaptation, in_whole_model
from tuner.core.architecture import Architecture
from tuner.core.batch import Batch
from tuner.core.decode_cache import DecodeCache, Tier
from tuner.core.head import Score
from tuner.core.mesh import Mesh
from tuner.core.model_inputs import ModelInputs
from tuner.core.model_source import ModelSource
from tuner.core.params import Derived, Fold, Initializer, ParamSpec, Shard
from tuner.core.placement import Placement, Reduction, Replicate, Split
from tuner.core.state_dict_adapter import StateDictAdapter, TensorGroup
from tuner.errors import UserError

# From the next logits of a batch, [rows, vocabulary], to each row's token, [rows], and whether each row is finished.
ChooseTokens = Callable[[Tensor], tuple[Tensor, list[bool]]]


@dataclass
class Provenance:
    """Where a model comes from, and what its recipe declared about its own changes."""

    source: ModelSource
    config: dict[str, Any]  # config.json of the model as it is trained
    initializers: dict[str, Initializer] = field(default_factory=dict)  # by parameter name
    folds: dict[str, Fold] = field(default_factory=dict)  # by module name
    derived: dict[str, Derived] = field(default_factory=dict)  # by parameter name
    adaptation: Adaptation | None = None
    transformed: bool = False  # `apply_transforms` was called
    # Checks of settings that name parameters. They wait for the table, because a recipe may still add to the model.
    table_checks: list[Callable[[Mapping[str, ParamSpec]], None]] = field(default_factory=list)


@dataclass(frozen=True)
class FlopCount:
    """The FLOPs of training a model, without recomputation, padding and the gradients of frozen weights."""

    per_token: int = 0
    per_target: int = 0
    per_pair: Mapping[int | None, int] = field(default_factory=dict)  # of a query and a key, by attention window

    def of(self, batch: Batch) -> int:
        seen = batch.position_ids.numpy() + 1
        attention = sum(flops * int(seen.clip(0, window).sum()) for window, flops in self.per_pair.items())
        return self.per_token * len(seen) + self.per_target * batch.target_count + attention


class Stage(nn.Module):
    """A run of a model's blocks, with the embedding if it is first and the head if it is last.

    A whole model is one stage. Modules keep the names that they have in the whole model.
    """

    seeds_torch_dropout: ClassVar[bool] = False  # torch's own dropout draws the same masks on every layout
    provenance: Provenance
    _index = 0
    _count = 1

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture  # of the whole model, with the recipe's changes to config.json
        self.hidden_size = architecture.hidden_size

    @property
    def index(self) -> int:
        return self._index

    @property
    def is_first(self) -> bool:
        return self._index == 0

    @property
    def is_last(self) -> bool:
        return self._index == self._count - 1

    def forward(self, hidden: Tensor | None, inputs: ModelInputs, score: Score) -> Tensor:
        """From [tokens, received width] to [tokens, sent width]. The first gets None, and the last returns `score`."""
        raise NotImplementedError

    def received_width(self, sequence_parallel: int) -> int:
        """The hidden size, and any further columns that its blocks need from earlier stages, at that degree."""
        return self.hidden_size

    def sent_width(self, sequence_parallel: int) -> int:
        """The next stage's `received_width`."""
        return self.hidden_size

    def embed(self, inputs: ModelInputs) -> Tensor:
        """On the first stage of a model that supports pipelines: the first block's input, [tokens, hidden size]."""
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        """The units of FSDP, activation checkpointing and the pipeline's split."""
        raise NotImplementedError

    def add_tower(self) -> None:
        """Give a whole model its frozen vision tower and projector, so that it takes batches with images."""
        raise UserError(f"The rows have images, but {self.provenance.source.describe()}, which takes none in tune.")

    def vision_part(self, name: str) -> str | None:
        """`tower` or `projector`, if the module or parameter of that name is in one of those."""
        return None

    def image_encoders(self) -> Sequence[nn.Module]:
        """Further units of activation checkpointing. Each call of one is for one picture."""
        return []

    def head_cost(self) -> int:
        """The head's work for one target, in the unit of a block's parameter count."""
        raise NotImplementedError

    def part(self, index: int, count: int, blocks: range) -> "Stage":
        """Stage `index` of `count`, which shares its modules with this whole model."""
        raise NotImplementedError

    def stored_buffers(self) -> dict[str, Tensor]:
        """Before the weights are loaded: the buffers that still wait for their values, which the model's files hold."""
        return {name: buffer for name, buffer in self.named_buffers() if buffer.is_meta}

    def router_modules(self) -> list[str]:
        """In a whole model: the names of the modules that route tokens to experts."""
        names = {module: name for name, module in self.named_modules()}
        routings = (layer.feed_forward.routing for layer in self.architecture.layers)
        return [f"{names[b]}.{each.router_module}" for b, each in zip(self.blocks(), routings, strict=False) if each]

    def settings_of(self, module: nn.Module) -> Mapping[str, Any]:
        """Those attributes of one of its modules that a recipe can't change without changing the model."""
        return {key: value for key, value in vars(module).items() if not key.startswith("_")}

    def stored_groups(self, names: Collection[str], stored: Mapping[str, Any]) -> dict[str, TensorGroup]:
        """Where a checkpoint holds the parameters `names`, and any buffers. `stored` has each tensor's header."""
        raise NotImplementedError

    def stray_tensors(self, unused: Collection[str], stored: Collection[str]) -> list[str]:
        """Those of a checkpoint's `unused` tensors that contradict config.json. An export keeps the others."""
        raise NotImplementedError

    def hf_name(self, name: str) -> str:
        """The name of one of its modules in the class that config.json names, where several may be one."""
        return in_whole_model(name, self.architecture.module_prefixes)

    @property
    def checks_loaded_weights(self) -> bool:
        """Whether `check_loaded` needs the starting weights, even where a checkpoint will replace them."""
        return False

    def check_loaded(self, mesh: Mesh, inputs_of: Callable[[Batch], ModelInputs]) -> None:
        """Refuse a model whose faults show only once it has its weights. Collective, and may run forward passes."""

    def new_cache(self, tiers: Sequence[Tier], device: torch.device) -> DecodeCache:
        """For continuous batching: an empty cache with these slots."""
        raise NotImplementedError

    def generate_batch(self, prompts: Sequence[list[int]], max_new_tokens: int, choose: ChooseTokens) -> None:
        """Without continuous batching: continue the prompts together, until `choose` has finished them all."""
        raise NotImplementedError


class Stages(list[Stage]):
    """This rank's stages of a model, with what every rank knows about the whole."""

    def __init__(
        self, stages: Sequence[Stage], mesh: Mesh, specs: dict[str, ParamSpec], exported_names: list[str]
    ) -> None:
        super().__init__(stages)
        self.mesh = mesh
        self.specs = specs
        self.exported_names = exported_names  # what a Hugging Face folder must hold, tied weights once
        self.applied: set[str] = set()  # the public calls made so far
        self.offloaded = False  # parameters live in host memory
        self.compiled = False
        self.compiling_may_fail = False  # nobody asked for it, so a kernel that fails to compile runs as it is
        self.lacks_compiler = False  # the run has said so once
        self.has_dropout = False  # anywhere in the whole model
        self.flops = FlopCount()  # of the whole model
        self.shards: list[Shard] = []  # filled when weights load
        self.state_dict_adapter = StateDictAdapter()  # of the source's files, found when weights load
        self._placements = {name: _replicated(spec, mesh) for name, spec in specs.items()}
        self._spec_names = {alias: name for name, spec in specs.items() for alias in (name, *spec.tied_names)}

    @property
    def source(self) -> ModelSource:
        return self[0].provenance.source

    @property
    def architecture(self) -> Architecture:
        """Of the model as it is trained, which the recipe may have made differ from its source's."""
        return self[0].architecture

    @property
    def config(self) -> dict[str, Any]:
        return self[0].provenance.config

    @property
    def folds(self) -> dict[str, Fold]:
        return self[0].provenance.folds

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.mesh.compute_dtype

    def record(self, call: str, before: str | None = None) -> None:
        """Note a step of assembly, so that the engine can refuse a setting that no call applied."""
        if call in self.applied:
            raise UserError(f"The recipe calls tuner.{call} twice. Remove one call.")
        if before in self.applied:
            raise UserError(f"The recipe calls tuner.{call} after tuner.{before}. Move it before that call.")
        self.applied.add(call)

    def spec_name(self, name: str) -> str:
        """The name in `specs` of a parameter that may be tied to an earlier one."""
        return self._spec_names.get(name, name)

    def placement(self, name: str) -> Placement:
        """Of a parameter that this rank holds. Tied names have one."""
        return self._placements[self.spec_name(name)]

    def place(self, name: str, axis_name: str, entry: Split | Replicate) -> None:
        """Declare how a parameter lies along one mesh axis."""
        if (name := self.spec_name(name)) in self._placements:  # loading refuses one that the table lacks
            self._placements[name] = self._placements[name].along(axis_name, entry)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for stage in self:
            yield from stage.named_modules()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, each once, under their names in the whole model."""
        for stage in self:
            yield from stage.named_parameters()

    def fp32_parameters(self) -> set[nn.Parameter]:
        """This rank's parameters that no precision rounds."""
        names = {name for name, spec in self.specs.items() if spec.always_fp32}
        return {parameter for name, parameter in self.named_parameters() if name in names}

    def frozen_vision_parameters(self) -> set[nn.Parameter]:
        """They stay whole and on the device, so that a rank encodes its own pictures without waiting for another."""
        named = ((stage, name, parameter) for stage in self for name, parameter in stage.named_parameters())
        return {
            parameter for stage, name, parameter in named if not parameter.requires_grad and stage.vision_part(name)
        }

    def tie_weights(self) -> None:
        """Make tied names one parameter again, after something has replaced each on its own."""
        for stage in self:
            first: dict[str, nn.Parameter] = {}
            for name, parameter in list(stage.named_parameters(remove_duplicate=False)):
                module, _, attribute = name.rpartition(".")
                setattr(stage.get_submodule(module), attribute, first.setdefault(self.spec_name(name), parameter))


def _replicated(spec: ParamSpec, mesh: Mesh) -> Placement:
    """A parameter that no parallelism has claimed yet."""
    entries = {"dp_replicate": Replicate(mesh.dp_replicate, Reduction.SUM), "tp": Replicate(mesh.tp, Reduction.MEAN)}
    if spec.is_buffer:
        entries["fsdp"] = Replicate(mesh.fsdp, Reduction.SUM)
    if spec.tied_names:
        entries["pipeline_ends"] = Replicate(mesh.pipeline_ends, Reduction.SUM)
    return Placement(entries)
