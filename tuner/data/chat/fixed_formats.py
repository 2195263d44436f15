"""Fixed formats: a conversation as a list of parts, each of which is tokenised alone. No template takes part."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

BOS, EOS = "bos_token", "eos_token"  # these stand for whichever tokens the tokenizer names so
_LLAMA2_SYSTEM = ("<<SYS>>\n", "\n<</SYS>>\n\n")
_LLAMA2_USER = ("[INST] ", " [/INST] ")


class Turn(NamedTuple):
    role: str
    texts: list[str]  # the content, between its role's tags
    trained: bool


class Part(NamedTuple):
    text: str
    trained: bool
    is_token: bool = False
    starts_word: bool = False  # SentencePiece puts a space before it


class Format(NamedTuple):
    parts: Callable[[list[Turn]], Iterator[Part]]
    markers: tuple[str, ...]  # added to a tokenizer that lacks them
    turn_end: str
    around_text: tuple[str | None, str]  # the tokens that open and end a document
    cut_end: str | None = None  # replaces the last token of a row that is cut
    trains_cut_end: bool = False
    reads_markers: bool = False  # whether text that spells a special token becomes that token


def with_tags(turns: list[Turn], tags: str | Mapping[str, tuple[str, str]] | None) -> list[Turn]:
    if not isinstance(tags, str):
        return [turn._replace(texts=_between(turn.texts, (tags or {}).get(turn.role, ("", "")))) for turn in turns]
    # Llama 2 has no system turn: that message goes inside the user's.
    system = [text for turn in turns if turn.role == "system" for text in _between(turn.texts, _LLAMA2_SYSTEM)]
    return [
        turn._replace(texts=_between(system + turn.texts, _LLAMA2_USER)) if turn.role == "user" else turn
        for turn in turns
        if turn.role != "system"
    ]


def _between(texts: list[str], tags: tuple[str, str]) -> list[str]:
    before, after = ([tag] if tag else [] for tag in tags)
    return before + texts + after


def _token(name: str, trained: bool) -> Part:
    return Part(name, trained, is_token=True)


def _exchanges(turns: list[Turn]) -> Iterator[Part]:
    """No role is marked: each exchange lies between the tokens that begin and end a text."""
    opens, after_space = True, False
    for role, texts, trained in turns:
        if opens:
            yield _token(BOS, trained)
        yield from (Part(text.rstrip(" "), trained, starts_word=opens or after_space) for text in texts)
        opens, after_space = role == "assistant", texts[-1].endswith(" ")
        if opens:
            yield _token(EOS, trained)


def _llama3(turns: list[Turn]) -> Iterator[Part]:
    yield _token("<|begin_of_text|>", False)
    for role, texts, trained in turns:
        yield from (_token("<|start_header_id|>", trained), Part(role, trained), _token("<|end_header_id|>", trained))
        yield from (Part(text, trained) for text in ["\n\n", *map(str.strip, texts)])
        yield _token("<|eot_id|>", trained)
    yield _token("<|end_of_text|>", False)


def _phi3(turns: list[Turn]) -> Iterator[Part]:
    yield _token(BOS, False)
    for role, texts, trained in turns:
        newline = Part("\n", trained, starts_word=True)
        yield from (_token(f"<|{role}|>", trained), newline)
        yield from (Part(text.rstrip(" "), trained) for text in texts)
        yield from (_token("<|end|>", trained), newline)


def _phi4(turns: list[Turn]) -> Iterator[Part]:
    for role, texts, trained in turns:
        yield from (_token("<|im_start|>", trained), Part(role, trained), _token("<|im_sep|>", trained))
        yield from (Part(text.rstrip(" "), trained) for text in texts)
        yield _token("<|im_end|>", trained)


def _qwen2(turns: list[Turn]) -> Iterator[Part]:
    for number, (role, texts, trained) in enumerate(turns, 1):
        yield _token("<|im_start|>", trained)
        yield from (Part(text, trained) for text in [f"{role}\n", *texts])
        if number < len(turns) or role != "assistant":
            yield from (_token("<|im_end|>", trained), Part("\n", trained))
    yield _token("<|im_end|>", turns[-1].trained)


_LLAMA2 = Format(_exchanges, (), EOS, (BOS, EOS), cut_end=EOS, trains_cut_end=True)
FORMATS = {
    "llama2": _LLAMA2,
    "gemma": _LLAMA2._replace(reads_markers=True),
    "llama3": Format(
        _llama3,
        ("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        "<|eot_id|>",
        ("<|begin_of_text|>", "<|end_of_text|>"),
        cut_end="<|end_of_text|>",
    ),
    "phi3": Format(_phi3, ("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"), "<|end|>", (BOS, "</s>")),
    "phi4": Format(
        _phi4,
        ("<|endoftext|>", "<|im_start|>", "<|im_sep|>", "<|im_end|>"),
        "<|im_end|>",
        ("<|endoftext|>", "<|im_end|>"),
        cut_end="<|im_end|>",
        trains_cut_end=True,
    ),
    "qwen2": Format(
        _qwen2,
        ("<|im_start|>", "<|im_end|>"),
        "<|im_end|>",
        (None, "<|im_end|>"),
        cut_end="<|im_end|>",
        reads_markers=True,
    ),
}
