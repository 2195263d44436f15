"""Keys that choose another loss than the next token's: a preference loss, or distillation."""

from typing import Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, found_at, section
from tuner.config.schema.training import ModelConfig

DEFAULT_KD_RATIO = 0.5


@section
class DPOConfig(Settings):
    config_key: str = found_at("dpo")
    loss: Literal["sigmoid", "ipo", "simpo", "orpo", "kto"] = setting(
        "sigmoid",
        doc="Which [preference loss](dpo.md#the-losses). `sigmoid` is DPO's own. `kto` trains on single answers with "
        "a label, and the others on pairs.",
    )
    beta: float = setting(
        0.1,
        doc="Scales the rewards. With a reference model, a higher value keeps the model closer to it. With `orpo`, the "
        "weight of the odds ratio.",
        above=0,
    )
    label_smoothing: float = setting(
        0.0,
        doc="With `sigmoid` or `simpo`: the share of pairs whose preference is taken to be the wrong way round.",
        minimum=0,
        maximum=0.5,
    )
    simpo_gamma: float = setting(0.5, doc="With `simpo`: the margin by which the chosen reward should lead.", minimum=0)
    desirable_weight: float = setting(1.0, doc="With `kto`: the weight of a desirable answer's loss.", minimum=0)
    undesirable_weight: float = setting(1.0, doc="With `kto`: the weight of an undesirable answer's loss.", minimum=0)

    @property
    def needs_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")


@section
class TeacherConfig(ModelConfig):
    config_key: str = found_at("teacher")
    path: str = setting(doc="A hub id or a folder. The teacher must have the student's vocabulary.", trains=False)
    revision: str | None = setting(None, doc="Branch, tag or commit of a hub model. Unset: main.", trains=False)


@section
class ObjectiveKeys:
    dpo: DPOConfig | None = setting(None, doc="Train on preferences. Any of its keys implies the recipe `dpo`.")
    teacher: TeacherConfig | None = setting(
        None, doc="The model to distil from. Without a `grpo` section, it implies the recipe `distill`."
    )
    kd_ratio: float | None = setting(
        None,
        doc="The teacher's share of the loss; the rest is cross-entropy on the rows, or in GRPO the rewards' loss. "
        f"Unset: {DEFAULT_KD_RATIO}, or 1 in GRPO without rewards.",
        minimum=0,
        maximum=1,
    )
