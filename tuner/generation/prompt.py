"""Conversations into a model's tokens, and its tokens back into text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tuner.core.images import ImageSpan
from tuner.data.escaping import Escaper
from tuner.data.images.processor import ImageLayout
from tuner.data.images.prompts import prompt_tokens
from tuner.data.notes import RowError
from tuner.data.readers.image_rows import images_in, refuse_images
from tuner.data.readers.messages import Message
from tuner.data.tokenizer import Tokenizer
from tuner.generation.reasoning import ReasoningMarks, find_reasoning_marks


class Prompt(NamedTuple):
    """A conversation for the model to answer.

    Attributes:
        messages: The turns so far, such as `[{"role": "user", "content": "Hello"}]`.
        tools: The definitions of the tools that the model may call, for the chat template.
        row: Where the prompt comes from, as error messages and `print_answers` should name it.
        images: Paths or Pillow images, for a model with a vision tower. They take the places of `<image>` in the
            messages, or else go before the user's first words. A message's parts may also hold their own.
    """

    messages: list[Message]
    tools: Sequence[dict[str, Any]] = ()
    row: str = "The prompt"  # where it comes from
    images: Sequence[Any] = ()


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """As in training, it replaces a conversation's own."""
    if system is None:
        return messages
    return [{"role": "system", "content": system}, *messages[messages[0]["role"] == "system" :]]


class PromptEncoder:
    """Every rank holds one, so it pickles: without the compiled templates, which are made again on use."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int], vocab_size: int | None = None) -> None:
        """With `vocab_size`, the model has embeddings only for the tokens below it."""
        self.vocab_size = vocab_size or tokenizer.vocab_size
        self.tokenizer = tokenizer
        self.eos_token_ids = set(eos_token_ids)
        self._layouts: dict[str, ImageLayout] = {}  # of the prompts' images so far, by their hashes
        if self.chats:
            capabilities = tokenizer.chat().capabilities
            found = map(
                tokenizer.backend.token_to_id, filter(None, [capabilities.terminator, capabilities.stop_after_calls])
            )
            self.eos_token_ids |= {token for token in found if token is not None}
        if not self.eos_token_ids and "eos_token" in tokenizer.special_tokens:
            self.eos_token_ids = {tokenizer.end_of_text()}

    def __getstate__(self) -> dict[str, Any]:
        self.tokenizer._chats = {}
        return vars(self)

    @property
    def chats(self) -> bool:
        return "default" in self.tokenizer.templates

    @property
    def has_met_images(self) -> bool:
        """Whether any prompt so far had one."""
        return bool(self._layouts)

    @cached_property
    def reasoning(self) -> ReasoningMarks:
        return find_reasoning_marks(self.tokenizer.chat()) if self.chats else ReasoningMarks()

    def text_of(self, prompt: Prompt) -> str:
        """Raises RowError. A model with no chat template continues a lone prompt without images as plain text."""
        messages = prompt.messages
        if self.tokenizer.images is None:
            refuse_images(messages)
        if not self.chats and len(messages) == 1 and not (prompt.tools or images_in(messages)):
            return self.decode(self.tokenizer.opening) + messages[0]["content"]
        return self.tokenizer.chat(bool(prompt.tools)).prompt(messages, list(prompt.tools))

    def tokens_of(self, prompt: Prompt) -> tuple[list[int], list[ImageSpan]]:
        """With the places of its images, which must be in its messages by now. Raises RowError."""
        return prompt_tokens(self.tokenizer, prompt.messages, self.text_of(prompt), self.encode, self._layouts)

    def answer_text(self, prompt: Prompt, answer: Message) -> str:
        """What a model is trained to generate for that answer, less the token that ends it. Raises RowError."""
        chat = self.tokenizer.chat(bool(prompt.tools))
        context = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt.messages]
        marked = chat.mark([*context, answer], list(prompt.tools), lambda _: None, withheld=False)[-1]
        tokens = self.encode(marked.text[slice(*marked.answers[-1])])
        return self.decode(tokens[:-1] if tokens and tokens[-1] in self.eos_token_ids else tokens).strip()

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError("The text has bytes that are not in its encoding, or half of a character.") from None
        tokens = self.tokenizer.encode([text])[0].tokens
        if tokens.max(initial=0) >= self.vocab_size:
            unknown, every = self._escapers
            tokens = every.encode([unknown.escape(text)], self.tokenizer.encode)[0].tokens
        if (highest := int(tokens.max(initial=0))) >= self.vocab_size:
            raise RowError(f"The text has the token {self.decode([highest])!r}, for which the model has no embedding.")
        return tokens.tolist()

    @cached_property
    def _escapers(self) -> tuple[Escaper, Escaper]:
        """For the added tokens that the model lacks, which stay text; and for those and the turn markers together."""
        backend = self.tokenizer.backend
        added = backend.get_added_tokens_decoder()
        unknown = {token.content for index, token in added.items() if index >= self.vocab_size}
        markers = self.tokenizer.chat().markers.escaper.tokens if self.chats else ()
        return Escaper(backend, unknown), Escaper(backend, unknown.union(markers))

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens stay, since some mark tool calls or reasoning."""
        return self.tokenizer.backend.decode(list(tokens), skip_special_tokens=False)
