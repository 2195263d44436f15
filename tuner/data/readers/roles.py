"""What a message looks like, in any of its spellings."""

from typing import Any

ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human", "prompter", "customer"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "agent"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")


def role_of(turn: dict[str, Any]) -> str | None:
    return next(filter(None, (ROLES.get(str(turn[key]).lower()) for key in ROLE_KEYS if key in turn)), None)


def is_message(value: Any) -> bool:
    """Strict, because an answer that is an object may well have a field named `role` or `from`."""
    return (
        isinstance(value, dict)
        and role_of(value) is not None
        and any(key in value for key in (*CONTENT_KEYS, "tool_calls"))
    )
