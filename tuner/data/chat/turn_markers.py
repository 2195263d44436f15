"""The tokens that begin and end turns and texts. Only the template may write them: in a message, they are text.

Every other added token is read wherever a row spells it: reasoning and tool tags, and the tokens that users add.
"""

from collections.abc import Callable, Collection
from typing import Any

import tokenizers

from tuner.data.chat.template_capabilities import TemplateCapabilities
from tuner.data.escaping import Escaper, any_of
from tuner.data.notes import END_WRITTEN_TWICE, MARKER_AS_TEXT
from tuner.data.readers.messages import Message

Tools = list[dict[str, Any]]


class TurnMarkers:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        capabilities: TemplateCapabilities,
        ends: Collection[str],
        others: Collection[str],
        image_tokens: Collection[str] = (),
    ) -> None:
        """`ends` are the tokens at which generation stops; `others` are the rest that the tokenizer names.

        `image_tokens` are text too, in a conversation that has images.
        """
        added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        self._ends = sorted({*ends, capabilities.terminator}, key=len, reverse=True)
        # A template's own system text may mention ordinary tags, as OLMo's does <functions>.
        around_system = [name for name in capabilities.around_system if name in added and added[name].special]
        markers = {*capabilities.between_turns, *around_system, *self._ends, *others}
        # A template that puts nothing between a prompt and its answer leaves the markers to the rows.
        markers = markers & added.keys() if capabilities.separates_turns else set()
        self.escaper = Escaper(backend, {*markers, *image_tokens})
        # `<image>` is how rows name a place for an image, so without one it is text, even where it is a token.
        self._without_images = Escaper(backend, markers | ({"<image>"} & set(image_tokens)))
        self._any_marker = any_of({*self.escaper.tokens, *self._ends})

    def escape(
        self, messages: list[Message], tools: Tools, note: Callable[[str], None] = lambda _: None
    ) -> tuple[list[Message], Tools]:
        """The conversation as the template should get it."""
        values = [str(value) for part in (*messages, *tools) for value in part.values()]
        if not self._any_marker.search("\n".join(values)):  # far quicker than a walk, and true of nearly every row
            return messages, tools
        shortened = [self.without_end(message) for message in messages]
        if shortened != messages:
            note(END_WRITTEN_TWICE)
        escaper = self.escaper if any(message.get("images") for message in messages) else self._without_images
        # The role is the template's to read, even where a token was added for its name.
        escaped = [
            {key: value if key == "role" else escaper.escape(value) for key, value in message.items()}
            for message in shortened
        ]
        escaped_tools = escaper.escape(tools)
        if escaped != shortened or escaped_tools != tools:
            note(MARKER_AS_TEXT)
        return escaped, escaped_tools

    def without_end(self, message: Message) -> Message:
        """The template ends every answer, so an end token that the row put there would be trained twice."""
        if message["role"] != "assistant" or "tool_calls" in message:
            return message
        content = message["content"]
        stop = kept = len(content)
        while True:
            while stop and content[stop - 1].isspace():
                stop -= 1
            end = next((end for end in self._ends if content.endswith(end, 0, stop)), None)
            if end is None:
                break
            stop = kept = stop - len(end)
        if kept == len(content) or stop == 0:  # with nothing before it, the token's name is the answer
            return message
        return {**message, "content": content[:kept]}
