"""Keys for generating answers and scoring them. None of them changes a training."""

from typing import Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, section

# The keys of `prompt` that say how its file is read.
PROMPT_FILE_KEYS = ("column_map", "columns", "image_dir", "encoding", "allow_garbled_text", "delimiter", "quoting")


@section
class PromptConfig(Settings):
    user: str | None = setting(None, doc="The one prompt to answer. `tune run` takes `prompt=TEXT` for this.")
    images: list[str] = setting(
        factory=list, doc="Image files that `prompt.user` is about. In a chat, each conversation begins with them."
    )
    system: str | None = setting(
        None, doc="The system message. Unset: `dataset.system_prompt`, or the one that the export records."
    )
    path: str | None = setting(None, doc="A file, glob or folder of prompts; a `.txt` file has one per line.")
    column_map: dict[str, str] = setting(factory=dict, doc="As `dataset.column_map`, for `prompt.path`.")
    columns: list[str] | None = setting(None, doc="As `dataset.columns`, for `prompt.path`.")
    image_dir: str | None = setting(None, doc="As `dataset.image_dir`, for `prompt.path`.")
    encoding: str | None = setting(None, doc="As `dataset.encoding`, for `prompt.path`.")
    allow_garbled_text: bool = setting(False, doc="As `dataset.allow_garbled_text`, for `prompt.path`.")
    delimiter: str | None = setting(None, doc="As `dataset.delimiter`, for `prompt.path`.")
    quoting: bool | None = setting(None, doc="As `dataset.quoting`, for `prompt.path`.")


@section
class EvalConfig(Settings):
    metric: str | None = setting(
        None,
        doc="The score that decides whether an answer is right, and that `--fail-below` reads. Unset: the first "
        "score of `eval.scorer`, or `exact_match`.",
    )
    scorer: str | None = setting(
        None,
        doc="Dotted name of your own function that takes an answer and the expected one, and returns one or more "
        "scores.",
    )
    turns: Literal["last", "all"] = setting("last", doc="Which of a conversation's answers are generated and scored.")


@section
class GenerationKeys:
    prompt: PromptConfig | None = setting(
        None, doc="What the recipe `generate` answers. Any of its keys implies that recipe.", trains=False
    )
    max_new_tokens: int | None = setting(
        None,
        doc="Most tokens in an answer. Unset: 512; in `tune eval`, it [follows from the expected "
        "answers](reference/evaluation.md#rows-and-answers).",
        minimum=1,
        trains=False,
    )
    temperature: float = setting(
        0.0, doc="0 is greedy decoding. Above 0, tokens are sampled, with `seed` as the seed.", minimum=0, trains=False
    )
    top_k: int | None = setting(None, doc="Sample from this many of the likeliest tokens.", minimum=1, trains=False)
    top_p: float | None = setting(
        None,
        doc="Sample from the likeliest tokens whose probabilities add up to this (nucleus sampling).",
        above=0,
        maximum=1,
        trains=False,
    )
    limit: int | None = setting(
        None, doc="Take only this many held-out rows, prompts or rows of each task.", minimum=1, trains=False
    )
    eval: EvalConfig = setting(factory=EvalConfig, doc="How `tune eval` scores.", trains=False)
    tasks: list[str] = setting(
        factory=list, doc="lm-eval's tasks, by name or YAML file. They imply the recipe `eleuther_eval`.", trains=False
    )
    include_path: str | None = setting(None, doc="A folder of your own lm-eval tasks.", trains=False)
    num_fewshot: int | None = setting(
        None, doc="Solved examples before each of lm-eval's questions. Unset: the task's.", minimum=0, trains=False
    )
    apply_chat_template: bool = setting(
        False, doc="Put lm-eval's questions in the chat template, with the system prompt.", trains=False
    )
