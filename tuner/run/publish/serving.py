"""How a server must be started and asked, for an export to answer as it was trained."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tuner.config.schema.data import DatasetConfig, TokenizerConfig
from tuner.core.adaptation import Adaptation
from tuner.data.chat.fixed_formats import BOS, EOS, FORMATS, Turn, with_tags
from tuner.data.readers.examples import in_alpaca_style

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes, from 8
# vLLM's parser for each notation of a tool call, by what the chat template spells. The first that fits counts.
_TOOL_PARSERS = {
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "glm45": ("<tool_call>", "<arg_key>"),
    "hermes": ("<tool_call>", "</tool_call>", '"arguments"'),
    "mistral": ("[TOOL_CALLS]",),
    "llama3_json": ("<|start_header_id|>", '"parameters"'),
    "openai": ("<|channel|>commentary", "<|call|>"),
}
_NEW_TOKENS = 256  # without it, a completion ends after 16


@dataclass(frozen=True, kw_only=True)
class ServerRequest:
    route: str
    body: dict[str, Any]
    system_prompt: str | None = None
    is_plain_text: bool = False


def tool_parser(chat_template: str) -> str | None:
    spelt = chat_template.replace("\\", "")  # a template's own strings escape their quotes
    return next((name for name, marks in _TOOL_PARSERS.items() if all(mark in spelt for mark in marks)), None)


def served_rank(adaptation: Adaptation) -> int | None:
    """vLLM's --max-lora-rank. None for an adapter that it rejects: DoRA, token rows, stacked experts or a vast rank."""
    settings = adaptation.peft_settings
    if settings["use_dora"] or adaptation.tokens or settings.get("target_parameters"):
        return None
    return next((rank for rank in _VLLM_RANKS if rank >= settings["r"]), None)


def user_message(keys: DatasetConfig, parts: set[str]) -> str:
    """As a section's rows have it, with capitals for what varies."""
    values = {"prompt": "YOUR PROMPT", **({"input": "YOUR INPUT"} if "input" in parts else {})}
    return in_alpaca_style(values)["prompt"] if keys.prompt_style else "\n\n".join(values.values())


class Requests:
    def __init__(self, keys: TokenizerConfig, files: Mapping[str, bytes], generation_config: Mapping[str, Any]) -> None:
        self._keys = keys
        self._tokenizer_settings = json.loads(files.get("tokenizer_config.json", b"{}"))
        self._sampling: dict[str, Any] = {"temperature": 0}
        # A server takes this from generation_config.json, and it spoils answers that quote their prompt.
        if generation_config.get("repetition_penalty") not in (None, 1):
            self._sampling["repetition_penalty"] = 1

    @property
    def tool_flags(self) -> str:
        """For `vllm serve`, which otherwise refuses a request that has tools. Empty for an unknown notation."""
        stored = self._tokenizer_settings.get("chat_template") or ""
        templates = {each["name"]: each["template"] for each in stored} if isinstance(stored, list) else {}
        parser = tool_parser(templates.get("tool_use", templates.get("default", "")) if templates else stored)
        return f" --enable-auto-tool-choice --tool-call-parser {parser}" if parser else ""

    def for_plain_text(self) -> ServerRequest:
        body = self._body(prompt="YOUR TEXT", max_tokens=_NEW_TOKENS)
        return ServerRequest(route="completions", body=body, is_plain_text=True)

    def for_chat(self, system_prompt: str | None, user: str, with_image: bool = False) -> ServerRequest:
        turns = [("user", user)] if system_prompt is None else [("system", system_prompt), ("user", user)]
        if self._keys.format:
            body = self._body(prompt=self._in_fixed_format(turns), add_special_tokens=False, max_tokens=_NEW_TOKENS)
            return ServerRequest(route="completions", body=body, system_prompt=system_prompt)
        messages: list[dict[str, Any]] = [{"role": role, "content": content} for role, content in turns]
        if with_image:
            image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,YOUR IMAGE"}}
            messages[-1]["content"] = [image, {"type": "text", "text": user}]
        return ServerRequest(route="chat/completions", body=self._body(messages=messages), system_prompt=system_prompt)

    def _body(self, **fields: Any) -> dict[str, Any]:
        return {"model": "finetuned", **fields, **self._sampling}

    def _in_fixed_format(self, messages: list[tuple[str, str]]) -> str:
        """The conversation's text, up to where the answer begins."""
        answer = "\0"
        turns = [Turn(role, [content], False) for role, content in [*messages, ("assistant", answer)]]
        parts = FORMATS[self._keys.format or ""].parts(with_tags(turns, self._keys.role_tags))
        text, after_token = "", True
        for part in takewhile(lambda part: part.text != answer, parts):
            if part.is_token and part.text in (BOS, EOS):
                text += self._tokenizer_settings.get(part.text) or ""
            else:
                text += f" {part.text}" if part.starts_word and not after_token else part.text
            after_token = part.is_token
        return text
