"""Keys that say which rows are trained, and in which steps."""

from typing import Any, Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, found_at, section

# A conversation or a text; a chosen and a rejected answer; an answer that is labelled desirable or not; or a prompt.
RowKind = Literal["single", "pair", "labelled", "prompt"]
LABEL = "label"  # of a labelled row, and the column of a batch that holds it
SIDES = ("chosen", "rejected")  # of a preference pair, in the order of its sequences
# The names that `column_map` gives to a row's columns.
COLUMNS = (
    *("messages", "prompt", "input", "completion", "reasoning", "system", "history", "tools", "text"),
    *("image", *SIDES, LABEL),
)
PAIR_COLUMNS = ("messages", "prompt", "input", "system", "history", "tools", "image", *SIDES)
# Names from Alpaca, ShareGPT and question/answer files that mean the same.
COLUMN_ALIASES = {
    "conversations": "messages",
    "instruction": "prompt",
    "question": "prompt",
    "context": "input",
    "output": "completion",
    "answer": "completion",
    "response": "completion",
    "images": "image",
}
# The arguments of a `_component_` in which `datasets.load_dataset` and fsspec take credentials.
CREDENTIAL_ARGUMENTS = ("token", "storage_options")


@section
class TokenizerConfig(Settings):
    config_key: str = found_at("tokenizer")
    path: str | None = setting(None, doc="Hub id or folder of the tokenizer. Unset: the model's own.", trains=False)
    max_seq_len: int | None = setting(None, doc="Most tokens in a sequence. Unset: the model's limit.", minimum=2)
    chat_template: str | None = setting(
        None, doc="`chatml`, `llama3`, `plain`, `raw` or a Jinja file. Unset: the model's own.", trains=False
    )
    format: Literal["llama2", "llama3", "gemma", "phi3", "phi4", "qwen2"] | None = setting(
        None,
        doc="A model family's [fixed format](data.md#fixed-formats), used in place of the chat template. Messages "
        "are trained whole, with their headers.",
        trains=False,
    )
    role_tags: Literal["llama2"] | dict[str, tuple[str, str]] | None = setting(
        None,
        doc="With `format`: text around each role's messages, as `{user: [before, after]}`, or Llama 2's own tags.",
        trains=False,
    )
    add_tokens: list[str] = setting(factory=list, doc="Special tokens to add. The embedding grows to hold them.")


@section
class RowsConfig(Settings):
    """Where rows come from and how they are read: what training and held-out sections share."""

    path: str | None = setting(None, doc="A file, glob, folder or hub id.", trains=False)
    split: str | None = setting(
        None,
        doc="A split or a slice of one, such as `train[:95%]`. Unset: `train`, `validation` or `test`, by section.",
        trains=False,
    )
    name: str | None = setting(
        None, doc="Which subset of a hub data set, or of a folder that has several.", trains=False
    )
    revision: str | None = setting(None, doc="Branch, tag or commit of a hub data set.", trains=False)
    format: Literal["messages", "sharegpt", "alpaca", "prompt_completion", "text", "preference", "tokenized"] | None = (
        setting(None, doc="The shape of a row. Unset: detected from its columns.", trains=False)
    )
    column_map: dict[str, str] = setting(
        factory=dict, doc=f"`{{our_name: your_column}}`. Our names are {', '.join(COLUMNS)}.", trains=False
    )
    columns: list[str] | None = setting(
        None, doc="The only columns to read, besides those in `column_map`. Unset: any with a known name.", trains=False
    )
    image_dir: str | None = setting(
        None, doc="The folder at which the paths of images start. Unset: the data file's.", trains=False
    )
    encoding: str | None = setting(None, doc="The files' text encoding. Unset: detected.", trains=False)
    allow_garbled_text: bool = setting(
        False, doc="Accept a file whose text looks wrongly decoded (mojibake).", trains=False
    )
    delimiter: str | None = setting(
        None, doc="What separates a table's cells: one character, or `tab`. Unset: detected.", trains=False
    )
    quoting: bool | None = setting(
        None,
        doc="Whether quotes surround a table's cells, or are part of the text. Unset: true, and detected with tabs.",
        trains=False,
    )
    sheet: str | None = setting(None, doc="Which sheet of a workbook. Unset: the only one with rows.", trains=False)
    text_unit: Literal["file", "paragraph", "line"] = setting(
        "file", doc="What one document is, in a plain text file.", trains=False
    )
    system_prompt: str | None = setting(None, doc="The system message of every conversation; replaces a row's own.")
    prompt_style: Literal["alpaca"] | None = setting(
        None, doc="`alpaca` puts each prompt and its input inside Alpaca's preamble and headings.", trains=False
    )
    add_end_token: bool = setting(True, doc="End each document of plain text with the end-of-text token.", trains=False)
    train_on_input: bool = setting(False, doc="Train every token of a conversation, not only the assistant's.")
    drop_reasoning: bool = setting(False, doc="Leave the assistant's reasoning out, and train its answers alone.")
    group_by: str | None = setting(
        None, doc="With `fraction`: rows with the same value in this column stay together. Unset: the prompt."
    )
    on_error: Literal["stop", "skip"] = setting(
        "stop", doc="Whether a broken row stops the run, or is counted and left out.", trains=False
    )
    max_skipped: float = setting(
        0.2, doc="Largest share of the rows that `on_error: skip` may leave out.", minimum=0, maximum=1, trains=False
    )
    transform: str | None = setting(
        None,
        doc="Dotted name of your own function that takes a row. It returns a row, a list of rows, or None to leave "
        "the row out.",
        trains=False,
    )
    _component_: str | None = setting(None, doc="Dotted name of your own function that returns the rows.", trains=False)
    arguments: dict[str, Any] = setting(
        factory=dict, doc="Any other key is an argument of `_component_`.", rest=True, trains=False
    )


@section
class DatasetConfig(RowsConfig):
    weight: float = setting(
        1.0,
        doc="How often each row is trained in an epoch. At 0.5, each epoch takes half of the rows.",
        minimum=0.000001,
        maximum=10_000,
    )
    packed: bool = setting(
        False, doc="Pack sequences into rows of `tokenizer.max_seq_len` tokens (4,096 if unset), by best fit."
    )


@section
class HeldOutConfig(RowsConfig):
    fraction: float | None = setting(
        None, doc="Instead of a path: hold out this share of `dataset`, chosen by hash.", above=0, maximum=1
    )


@section
class DataKeys:
    tokenizer: TokenizerConfig = setting(factory=TokenizerConfig, doc="How text becomes tokens.")
    dataset: list[DatasetConfig] = setting(
        factory=list, doc="The training rows: one section, or a list of sections to mix."
    )
    dataset_val: HeldOutConfig | None = setting(None, doc="Rows to validate on.")
    dataset_test: HeldOutConfig | None = setting(None, doc="Rows scored once, on the best model.")
    global_batch_size: int | None = setting(
        None, doc="Rows in an optimizer step, on any layout. It is 32 unless another batch key is set.", minimum=1
    )
    batch_size: int | None = setting(
        None,
        doc="Most rows in a micro-batch. Unset or `auto`: as many as fit in `micro_batch_tokens`.",
        minimum=1,
        trains=False,
    )
    micro_batch_tokens: int | None = setting(
        None,
        doc="Most tokens in a micro-batch. A longer sequence, pair or pack gets a micro-batch of its own. Unset: "
        "chosen for the device and model.",
        minimum=1,
        trains=False,
    )
    gradient_accumulation_steps: int | None = setting(
        None,
        doc="Without `global_batch_size`, the rows in a step are `batch_size` x `gradient_accumulation_steps` x the "
        "data-parallel size.",
        minimum=1,
        trains=False,
    )
    epochs: int = setting(1, doc="Passes over the training rows.", minimum=1, trains=False)
    max_steps: int | None = setting(None, doc="Stop after this many steps in all.", minimum=1, trains=False)
    max_steps_per_epoch: int | None = setting(
        None, doc="End each epoch after this many steps.", minimum=1, trains=False
    )
    drop_last: bool = setting(False, doc="Leave out the last step of an epoch when it is short of rows.")
    shuffle: bool = setting(True, doc="Shuffle the rows each epoch; false is file order.")
