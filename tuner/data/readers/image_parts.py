"""Images within a message, in the spellings of TRL, OpenAI, Anthropic, Bedrock, Vertex and Ollama."""

from typing import Any

from tuner.data.notes import RowError

SLOT = "\ufdd0\ufdd1"  # two noncharacters: where a message's text has an image, until that is found and hashed
NO_TOWER = "the model has no vision tower that tune can use. Images need SmolVLM, Qwen3.5, Qwen3-VL, Gemma 3 or Gemma 4"
ENCODED_KEYS = ("bytes", "data", "base64")
VALUE_KEYS = (
    *ENCODED_KEYS,
    *("image", "image_url", "url", "path", "source", "content", "value", "file_id"),
    *("inlineData", "inline_data", "fileData", "file_data", "fileUri", "file_uri"),
)
_KINDS = {"image", "image_url", "input_image"}


def is_image_block(block: dict[str, Any], kind: str | None) -> bool:
    if kind in _KINDS:
        return True
    held = block.get(kind or "")
    return isinstance(held, dict) and str(held.get("mimeType", held.get("mime_type"))).startswith("image/")


def own_image(block: dict[str, Any]) -> Any:
    """None for a placeholder, which the row's column fills."""
    return block if any(block.get(key) is not None and block[key] != "" for key in VALUE_KEYS) else None


def take_images(fields: dict[str, Any], in_blocks: list[Any]) -> list[Any]:
    """A message's images: those of its blocks, or those of its own field, which is removed from `fields`."""
    given = [fields.pop(key) for key in ("image", "images") if fields.get(key)]
    own = [each for value in given for each in (value if isinstance(value, list) else [value])]
    if own and any(each is not None for each in in_blocks):
        raise RowError("it has images in its content, and others in a field of their own. Keep one way.")
    return own or in_blocks
