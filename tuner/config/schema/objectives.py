"""Keys that choose another loss than the next token's: DPO, or distillation."""

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, found_at, section
from tuner.config.schema.training import ModelConfig

DEFAULT_KD_RATIO = 0.5


@section
class DPOConfig(Settings):
    config_key: str = found_at("dpo")
    beta: float = setting(
        0.1, doc="Scales the rewards. A higher value keeps the model closer to the reference model.", above=0
    )
    label_smoothing: float = setting(
        0.0, doc="The share of pairs whose preference is taken to be the wrong way round.", minimum=0, maximum=0.5
    )


@section
class TeacherConfig(ModelConfig):
    config_key: str = found_at("teacher")
    path: str = setting(doc="A hub id or a folder. The teacher must have the student's vocabulary.", trains=False)
    revision: str | None = setting(None, doc="Branch, tag or commit of a hub model. Unset: main.", trains=False)


@section
class ObjectiveKeys:
    dpo: DPOConfig | None = setting(None, doc="Train on preference pairs. Any of its keys implies the recipe `dpo`.")
    teacher: TeacherConfig | None = setting(None, doc="The model to distil from. It implies the recipe `distill`.")
    kd_ratio: float | None = setting(
        None,
        doc=f"The teacher's share of the loss; the rest is cross-entropy on the rows. Unset: {DEFAULT_KD_RATIO}.",
        minimum=0,
        maximum=1,
    )
