"""The tokenizer's files as they go into an export: as trained, and readable by transformers 4 and 5."""

import json
from collections.abc import Sequence
from typing import Any

from tuner.core.model_source import TokenizerFiles
from tuner.data.tokenizer import Tokenizer

_TOKEN_OPTIONS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def export_files(tokenizer: Tokenizer, end_token_ids: Sequence[int]) -> TokenizerFiles:
    backend = tokenizer.backend
    files = {name: content for name, content in tokenizer.files.items() if not name.startswith("chat_template.")}
    files["tokenizer.json"] = backend.to_str(pretty=False).encode()
    named = dict(tokenizer.special_tokens)
    if end_token_ids:
        named["eos_token"] = str(backend.id_to_token(end_token_ids[0]))

    settings = {**tokenizer.settings, **named}
    # A model's own class may rebuild the tokenizer in its own way; this one takes tokenizer.json as it is.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    for name in ("auto_map", "chat_template", "max_length", "stride", "truncation_strategy", "pad_to_multiple_of"):
        settings.pop(name, None)
    settings["added_tokens_decoder"] = {
        str(index): {option: getattr(token, option) for option in _TOKEN_OPTIONS}
        for index, token in sorted(backend.get_added_tokens_decoder().items())
    }
    if isinstance(settings.get("extra_special_tokens"), list):  # as transformers 5 writes it, and 4 cannot read it
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")

    templates = {name: _pinned(source, tokenizer, named) for name, source in tokenizer.templates.items()}
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
        files["chat_template.jinja"] = templates["default"].encode()
        if "chat_template.json" in tokenizer.files:
            files["chat_template.json"] = _dumped({"chat_template": templates["default"]})
    elif templates:
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
        if "chat_template.jinja" in tokenizer.files:  # the source keeps a file for each
            paths = {name: f"additional_chat_templates/{name}.jinja" for name in templates}
            paths["default"] = "chat_template.jinja"
            files |= {paths[name]: source.encode() for name, source in templates.items()}
    files["tokenizer_config.json"] = _dumped(settings)

    if "special_tokens_map.json" in files and named != tokenizer.special_tokens:
        changed = {"eos_token": named["eos_token"]}
        files["special_tokens_map.json"] = _dumped(tokenizer.json_file("special_tokens_map.json") | changed)
    if "added_tokens.json" in files and tokenizer.added:
        added = {token: backend.token_to_id(token) for token in tokenizer.added}
        files["added_tokens.json"] = _dumped(tokenizer.json_file("added_tokens.json") | added)
    added_ids = tuple(i for i, token in backend.get_added_tokens_decoder().items() if token.content in tokenizer.added)
    return TokenizerFiles(
        files=files, vocab_size=tokenizer.vocab_size, end_token_ids=tuple(end_token_ids), added_token_ids=added_ids
    )


def _pinned(source: str, tokenizer: Tokenizer, named: dict[str, str]) -> str:
    """A template that prints eos_token must go on printing the token that it was trained with."""
    trained_with = tokenizer.special_tokens.get("eos_token", "")
    if "eos_token" not in source or named.get("eos_token", "") == trained_with:
        return source
    return f"{{% set eos_token = {json.dumps(trained_with, ensure_ascii=False)} %}}\n{source}"


def _dumped(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
