"""The model's tokenizer and chat template, with the user's changes."""

import json
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import xxhash

from tuner.config.schema.data import TokenizerConfig
from tuner.config.schema.training import VisionConfig
from tuner.core.model_source import ModelSource
from tuner.core.terminal import printable
from tuner.data.chat.bundled_templates import BUNDLED, bundled_source
from tuner.data.chat.fixed_formats import FORMATS
from tuner.data.chat.loss_mask import Chat
from tuner.data.chat.renderer import Renderer
from tuner.data.chat.template_capabilities import (
    TemplateCapabilities,
    marker_pattern,
    probe_template,
    with_image_format,
)
from tuner.data.chat.turn_markers import TurnMarkers
from tuner.data.encoder import Encoded, Encoder
from tuner.data.images.families import image_tokens
from tuner.data.images.processor import ImageProcessor
from tuner.data.images.store import ImageStore
from tuner.data.notes import RowError
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")

FILE_PATTERNS = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "tekken.json",
    "chat_template.*",
)
_CHOICES = "\n".join(f"  tokenizer.chat_template={name:<7} {each.summary}" for name, each in BUNDLED.items())


class Tokenizer:
    """tokenizer.json is the authority. Only rank 0 builds this."""

    def __init__(
        self,
        keys: TokenizerConfig,
        source: ModelSource,
        default_system_prompt: str | None = None,
        vision: VisionConfig | None = None,
        processor_source: ModelSource | None = None,
    ) -> None:
        """`processor_source` has the image processor's files, where `source` does not."""
        self._keys = keys
        self._owner = printable(keys.describe("path") if keys.path else source.describe())
        folder = self._find_folder(source)
        found = (path for pattern in FILE_PATTERNS for path in sorted(folder.glob(pattern)))
        self.files = {path.name: path.read_bytes() for path in found if path.is_file()}
        self.settings: dict[str, Any] = self.json_file("tokenizer_config.json")
        self.backend = self._load_backend()
        self.special_tokens = self._special_tokens(source)
        # What the tokenizer itself puts before a text, such as Llama's beginning-of-text token.
        marked = self.backend.encode("a")
        self.opening: list[int] = (
            marked.ids[: marked.special_tokens_mask.index(0)] if 0 in marked.special_tokens_mask else []
        )
        self.templates = self._find_templates(folder)
        self.end_tokens = self._end_tokens(source)
        self._chats: dict[str, Chat] = {}
        tower, vision = source.architecture.vision, vision or VisionConfig()
        self._image_tokens = image_tokens(tower, self.backend) if tower else None
        self.images: ImageStore | None = None  # for a model that takes no images
        if tower:
            processor = ImageProcessor(vision, processor_source or source, tower, self._image_tokens)
            self.images = ImageStore(processor, vision.cache_gib)
        self.added = self._add_tokens()
        self.default_system_prompt = default_system_prompt  # for conversations that have none

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @property
    def requested(self) -> list[str]:
        """The tokens that were added, and those that the config asks for and the tokenizer already had."""
        return [*self.added, *self._keys.add_tokens]

    @cached_property
    def digest(self) -> str:
        tokens = sorted((index, repr(token)) for index, token in self.backend.get_added_tokens_decoder().items())
        settings = json.dumps([tokens, self.special_tokens, self.templates], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(self.files["tokenizer.json"] + settings.encode())

    @property
    def reads_clock(self) -> bool:
        return any("strftime_now" in template for template in self.templates.values())

    def end_of_text(self) -> int:
        token = self.backend.token_to_id(self.special_tokens.get("eos_token", ""))
        if token is None:
            raise UserError(
                f"{self._owner}, which names no token to end a text. Set eos_token in tokenizer_config.json."
            )
        return token

    def chat(self, with_tools: bool = False) -> Chat:
        """Compiled on first use, so that plain text needs no template."""
        name = "tool_use" if with_tools and "tool_use" in self.templates else "default"
        if name not in self._chats:
            self._chats[name] = self._compile(name)
        return self._chats[name]

    def encode(self, texts: list[str], encoder: Callable[[list[str]], list[Encoded]] | None = None) -> list[Encoded]:
        """Texts in which a chat may have escaped turn markers. `encoder` is a quicker way for the other texts."""
        encoder = encoder or Encoder(self.backend)
        chat = self._chats.get("default") or self._chats.get("tool_use")  # without one, nothing was escaped
        return chat.markers.escaper.encode(texts, encoder) if chat else encoder(texts)

    def json_file(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.files.get(name, b"{}"))
        except ValueError as error:
            raise UserError(f"{self._owner}, whose {name} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise UserError(f"{self._owner}, whose {name} is not a JSON object.")
        return content

    def _find_folder(self, source: ModelSource) -> Path:
        if self._keys.path is None:
            return source.folder
        path = Path(self._keys.path).expanduser()
        if path.exists():
            return path if path.is_dir() else path.parent
        import huggingface_hub

        try:
            patterns = [*FILE_PATTERNS, "additional_chat_templates/*"]
            return Path(huggingface_hub.snapshot_download(self._keys.path, allow_patterns=patterns))
        except Exception as error:  # the client passes on those of the network too
            cause = printable(str(error).strip().partition("\n")[0])
            raise UserError(
                f"{self._owner}, which is no folder, and did not load from the hub: {cause}\n"
                "Check the name. A gated repository needs `hf auth login`."
            ) from None

    def _load_backend(self) -> tokenizers.Tokenizer:
        if "tokenizer.json" not in self.files:
            raise UserError(
                f"{self._owner}, which has no tokenizer.json. Set tokenizer.path to a model that has one; "
                "transformers writes it with AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        try:
            backend = tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"])
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{self._owner}, whose tokenizer.json does not load: {error}. Fetch it again.") from None
        backend.no_truncation()
        backend.no_padding()
        # Some repositories list their newest tokens only in tokenizer_config.json.
        for _, token in sorted(self.settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if backend.token_to_id(token["content"]) is None:
                options = {name: token[name] for name in ("lstrip", "rstrip", "normalized", "special") if name in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
        return backend

    def _special_tokens(self, source: ModelSource) -> dict[str, str]:
        named = {}
        for settings in (self.json_file("special_tokens_map.json"), self.settings):
            for name, token in settings.items():
                content = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(content, str):
                    named[name] = content
        for name in ("bos_token", "eos_token"):  # GPT-2 leaves these to its config
            index = source.config.get(f"{name}_id")
            index = index[0] if isinstance(index, list) and index else index
            token = self.backend.get_added_tokens_decoder().get(index) if isinstance(index, int) else None
            if name not in named and name not in self.settings and token is not None:
                named[name] = token.content
        return named

    def _end_tokens(self, source: ModelSource) -> list[str]:
        """Those at which the model's own settings stop generation."""
        ids = source.generation_config.get("eos_token_id", source.config.get("eos_token_id"))
        added = self.backend.get_added_tokens_decoder()
        names = [added[index].content for index in (ids if isinstance(ids, list) else [ids]) if index in added]
        return sorted(filter(None, {*names, self.special_tokens.get("eos_token", "")}))

    def _find_templates(self, folder: Path) -> dict[str, str]:
        """By name: `default`, and `tool_use` where rows with tools have their own."""
        chosen = self._keys.chat_template
        if chosen in BUNDLED:
            return {"default": bundled_source(chosen, add_bos=bool(self.opening))}
        if chosen is not None:
            try:
                return {"default": Path(chosen).expanduser().read_text("utf-8-sig")}
            except (OSError, UnicodeError) as error:
                raise UserError(
                    f"{printable(self._keys.describe('chat_template'))}, which is no bundled template, and "
                    f"no file that can be read ({getattr(error, 'strerror', 'it is not UTF-8')})."
                    f"{did_you_mean(chosen, BUNDLED)} Give a Jinja file, or one of:\n{_CHOICES}"
                ) from None
        if "chat_template.jinja" in self.files:
            paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
            paths["default"] = folder / "chat_template.jinja"
            return {name: path.read_text("utf-8") for name, path in paths.items()}
        stored = self.settings.get("chat_template") or self.json_file("chat_template.json").get("chat_template")
        if isinstance(stored, list):
            return {each["name"]: each["template"] for each in stored}
        return {"default": stored} if stored else {}

    def _add_tokens(self) -> list[str]:
        """The user's tokens, and those without which a template that the user chose could not end a turn."""
        chosen = self._keys.chat_template
        markers = BUNDLED[chosen].tokens if chosen in BUNDLED else ()
        if self._keys.format:
            markers = FORMATS[self._keys.format].markers
        added = self._add([*markers, *self._keys.add_tokens])
        if chosen is not None:
            added += self._add([self.chat().capabilities.terminator])
            self._chats.clear()  # the terminator may only now be a token
        if added:
            named = ", ".join(f"{token} (id {self.backend.token_to_id(token)})" for token in added)
            log.info("%s", printable(f"Special tokens added to the tokenizer: {named}."))
        return added

    def _add(self, wanted: list[str]) -> list[str]:
        present = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        new = [token for token in dict.fromkeys(wanted) if token not in present]
        self.backend.add_special_tokens([tokenizers.AddedToken(token, normalized=False, special=True) for token in new])
        return new

    def _compile(self, name: str) -> Chat:
        if name not in self.templates:
            raise UserError(
                f"{self._owner}, which has no chat template, and the rows are conversations. Start from its instruct "
                f"version, give a Jinja file, or choose one:\n{_CHOICES}"
            )
        chosen = self._keys.chat_template is not None
        opening = f"{self._keys.describe('chat_template')}, which" if chosen else f"{self._owner}, whose chat template"
        source = self.templates[name]
        try:
            render = Renderer(source, self.special_tokens, printable(opening))
            markers = marker_pattern(token.content for token in self.backend.get_added_tokens_decoder().values())
            capabilities = probe_template(render, markers, self.special_tokens.get("eos_token"), source)
            if self._image_tokens:
                capabilities = with_image_format(capabilities, render, self._image_tokens.written)
            return Chat(render, capabilities, self._turn_markers(name, capabilities))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(printable(f"{opening} is not valid Jinja: line {error.lineno}: {error.message}")) from None
        except RowError as error:
            raise UserError(printable(f"{opening} cannot be trained. {error} Fix it, or choose:\n{_CHOICES}")) from None

    def _turn_markers(self, name: str, capabilities: TemplateCapabilities) -> TurnMarkers:
        """The default template's, for all templates, so that a text is encoded without knowing which one wrote it."""
        if name != "default" and "default" in self.templates:
            return self.chat().markers
        named = [self.special_tokens.get(key, "") for key in ("bos_token", "pad_token", "unk_token")]
        for_images = self._image_tokens.names if self._image_tokens else ()
        return TurnMarkers(self.backend, capabilities, self.end_tokens, named, for_images)
