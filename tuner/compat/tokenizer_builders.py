"""Tokenizers and prompt templates. The tokens come from tokenizer.json, and the builder decides the format."""

from pathlib import Path
from typing import Any

from tuner.compat.model_builders import above_original
from tuner.compat.sections import COMPONENT, TorchtuneSection, is_torchtunes
from tuner.config.keys import keys_of
from tuner.config.schema.data import TokenizerConfig
from tuner.errors import did_you_mean

_TEMPLATES: dict[str, Any] = {
    "Llama2ChatTemplate": "llama2",
    "MistralChatTemplate": {"user": ["[INST] ", " [/INST] "]},
    "ChatMLTemplate": {role: [f"<|im_start|>{role}\n", "<|im_end|>\n"] for role in ("system", "user", "assistant")},
    "GrammarErrorCorrectionTemplate": {"user": ["Correct this to standard English: ", "\n---\nCorrected: "]},
    "SummarizeTemplate": {"user": ["Summarize this dialogue:\n", "\n---\nSummary:\n"]},
    "QuestionAnswerTemplate": {"user": ["Question: ", "\n\nAnswer: "]},
}
# Each tokenizer's builder and class, with our format and its default template.
_TOKENIZERS = {
    name: (format, template)
    for names, format, template in [
        ("llama2_tokenizer Llama2Tokenizer", "llama2", "Llama2ChatTemplate"),
        ("mistral_tokenizer MistralTokenizer", "llama2", "MistralChatTemplate"),
        ("llama3_tokenizer Llama3Tokenizer", "llama3", None),
        ("gemma_tokenizer GemmaTokenizer", "gemma", None),
        ("phi3_mini_tokenizer Phi3MiniTokenizer", "phi3", None),
        ("phi4_tokenizer Phi4Tokenizer", "phi4", None),
        ("qwen2_tokenizer qwen2_5_tokenizer qwen3_tokenizer", "qwen2", None),
        ("Qwen2Tokenizer Qwen2_5Tokenizer Qwen3Tokenizer", "qwen2", None),
        ("HuggingFaceModelTokenizer", None, None),
    ]
    for name in names.split()
}
_FILES = ["tokenizer_json_path", "path", "vocab_path"]
_BESIDE = ["merges_file", "merges_path", "tokenizer_config_json_path", "generation_config_path"]


def translate_tokenizer(top: TorchtuneSection, model_folder: Path, *, trains: bool = True) -> None:
    tokenizer = top.required_section("tokenizer")
    otherwise = "Name your model's own, such as torchtune.models.llama3.llama3_tokenizer."
    format, template = _TOKENIZERS[tokenizer.component(_TOKENIZERS, otherwise)]
    _find_files(tokenizer, model_folder)
    tokenizer.ignore("special_tokens special_tokens_path", "ids are those of tokenizer.json; see tokenizer.add_tokens")
    tokenizer.ignore("errors unk_token pad_token bpe_cache_size", "tokenizer.json decides, and rows are not padded")
    if not trains:
        tokenizer.ignore("max_seq_len prompt_template truncation_type", "prompts use the model's chat template")
        tokenizer.pass_on("tokenizer", keys_of(TokenizerConfig))
        return

    for key, default in {"truncation_type": "right", "bos_token": None, "eos_token": "<|im_end|>"}.items():
        if tokenizer.value(key, str, default) != default:
            raise tokenizer.refuse(key, f"but tune has only the default, {default or 'null'}. Remove it.")
    limit = tokenizer.carry("max_seq_len", "tokenizer.max_seq_len", int)
    # A chat template of the user's choice, or `format: null`, replaces the whole format.
    chosen = tokenizer.left.get("format")
    if format is None or (chosen.value is None if chosen else "chat_template" in tokenizer.left):
        tokenizer.ignore("prompt_template", "the chat template writes the turns")
        if format is None:
            tokenizer.differs(COMPONENT, "an answer's content and end token are trained, and not its role's header")
    else:
        tokenizer.give(COMPONENT, "tokenizer.format", format)
        if tags := _role_tags(tokenizer, template):
            tokenizer.give("prompt_template", "tokenizer.role_tags", tags)
        if format == "qwen2" and limit:
            tokenizer.differs("max_seq_len", "the last <|im_end|> is still trained, where torchtune then masks it")
        if format == "phi4":
            tokenizer.differs(
                COMPONENT, "answers end with <|im_end|>, which 0.6.1 leaves out, and words split as tokenizer.json says"
            )
    tokenizer.pass_on("tokenizer", keys_of(TokenizerConfig))


def _find_files(tokenizer: TorchtuneSection, model_folder: Path) -> None:
    folder = model_folder
    for key in _FILES:
        if not (named := tokenizer.value(key, str)):
            continue
        beside = Path(named) if Path(named).is_dir() else Path(named).parent
        folders = [beside, above_original(beside)]
        folder = next((each for each in folders if (each / "tokenizer.json").is_file()), model_folder)
        if folder.resolve() != model_folder.resolve():
            tokenizer.give(key, "tokenizer.path", str(folder))
        elif model_folder.resolve() not in [each.resolve() for each in folders]:
            tokenizer.differs(key, f"no tokenizer.json is beside it, so that of {model_folder} is read")
    for key in _BESIDE:
        named = tokenizer.value(key, str)
        if named and Path(named).parent.resolve() != folder.resolve():
            tokenizer.differs(key, f"it is not read; the tokenizer is that of {folder}")


def _role_tags(tokenizer: TorchtuneSection, default: str | None) -> Any:
    if "prompt_template" not in tokenizer.left:
        return _TEMPLATES.get(default or "")
    template = tokenizer.value("prompt_template", str | dict[str, tuple[str | None, str | None]])
    if not isinstance(template, str):
        return template and {role: [tag or "" for tag in tags] for role, tags in template.items() if role != "ipython"}
    name = template.rpartition(".")[2]
    if is_torchtunes(template) and name in _TEMPLATES:
        return _TEMPLATES[name]
    nearest = did_you_mean(name, _TEMPLATES) if is_torchtunes(template) else " Python written for torchtune is not run."
    raise tokenizer.refuse(
        "prompt_template",
        f"which tune does not have.{nearest}\n"
        "Give its tags instead: {user: [BEFORE, AFTER], assistant: [BEFORE, AFTER]}.",
    )
