"""Keys for adapters and quantisation."""

from typing import Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, found_at, section

ALL_LINEARS = "all-linear"


@section
class LoraConfig(Settings):
    config_key: str = found_at("lora")
    rank: int = setting(16, doc="Rank of each adapter.", minimum=1)
    alpha: float | None = setting(None, doc="Adapters are scaled by alpha / rank. Unset: twice the rank.", above=0)
    dropout: float = setting(0.0, doc="Dropout on the adapters' inputs.", minimum=0, maximum=0.99)
    targets: list[str] = setting(
        factory=lambda: [ALL_LINEARS],
        doc="Linear layers to adapt, by the end of their names (`q_proj`, `layers.3.mlp.*`). `all-linear` is all but "
        "the head and the routers. `experts` names the routed experts.",
    )
    use_dora: bool = setting(False, doc="Also train the magnitude of each row of an adapted weight (DoRA).")
    quantize_base: bool = setting(False, doc="Hold the frozen linear layers and experts in 4-bit NF4 (QLoRA).")
    tokens: Literal["auto"] | list[int] = setting(
        "auto",
        doc="Ids of tokens whose embedding and head rows train too. `auto`: added tokens, and special tokens of the "
        "data that the model has never trained. Rows by which the vocabulary grows always train.",
        minimum=0,
    )
    adapter: str | None = setting(
        None, doc="Folder or hub id of a PEFT adapter to train further. Its settings become the defaults.", trains=False
    )

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


@section
class QatConfig(Settings):
    config_key: str = found_at("qat")
    weight_bits: Literal[4, 8] = setting(4, doc="Bits of each weight of the linear layers, the head excepted.")
    group_size: int = setting(32, doc="Consecutive weights of a row that share a scale.", minimum=2)
    int8_activations: bool = setting(
        False, doc="Also round the inputs of the quantised layers to 8 bits, with a scale for each token."
    )


@section
class TransformKeys:
    lora: LoraConfig | None = setting(None, doc="Freeze the model and train adapters. Any of its keys turns it on.")
    save_adapter_weights_only: bool = setting(
        False, doc="With LoRA, export the adapter and no merged weights.", trains=False
    )
    qat: QatConfig | bool | None = setting(
        None,
        doc="Train with the rounding that the `quantize` recipe applies. `true`, or any of its keys, turns it on.",
    )

    @property
    def quantization(self) -> QatConfig:
        """The `qat` section, or its defaults."""
        return self.qat if isinstance(self.qat, QatConfig) else QatConfig()
