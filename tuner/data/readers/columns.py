"""Which column plays which part, judged by the columns' names."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tuner.config.schema.data import COLUMN_ALIASES, LABEL, SIDES, RowsConfig
from tuner.data.notes import RowError
from tuner.data.readers import limits
from tuner.data.readers.roles import is_message, role_of
from tuner.errors import did_you_mean

_SYNONYMS = {
    "messages": "messages conversations conversation dialog dialogue chat",
    "prompt": "instruction instructions prompt prompts question questions query problem user human request q "
    "usermessage userinput userprompt input inputs inputtext",
    "input": "input inputs context passage",
    "completion": "output outputs completion completions response responses answer answers target targets solution "
    "reply assistant a assistantmessage assistantresponse outputtext targettext expectedoutput",
    "reasoning": "reasoning reasoningcontent thinking",
    "system": "system systemprompt systemmessage systeminstruction",
    "history": "history",
    "tools": "tools functions toolconfig",
    "text": "text content document",
    "chosen": "chosen chosenresponse responsechosen preferred preferredoutput responsej",
    "rejected": "rejected rejectedresponse responserejected dispreferred nonpreferredoutput responsek",
}
NAMES = {part: names.split() for part, names in _SYNONYMS.items()}  # the likeliest first
_LABEL = re.compile(
    r".*(label|category|class|sentiment|intent|summary|translation|emotion|polarity)(s|name|text)?"
    r"|tags?|topic|rating|stars|(is)?(spam|toxic)"
)
# Of rows that are already tokenised. Programs write these, so their names are exact.
_TOKEN_COLUMNS = {
    **{name: name for name in ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths")},
    **dict.fromkeys(("completion_mask", "assistant_masks", "loss_mask", "trained"), "mask"),
}
_PARTS = {
    "messages": (["messages"], ["system", "tools"]),
    "prompt_completion": (["prompt", "completion"], ["input", "reasoning", "system", "history", "tools"]),
    "text": (["text"], []),
}
_FAMILY = {"sharegpt": "messages", "alpaca": "prompt_completion"}
_SHAPES_KEPT = 1000


class RowFormat(NamedTuple):
    family: str  # messages, prompt_completion, text or tokenized
    columns: Mapping[str, str]  # by part
    unused: tuple[str, ...]
    description: str


def plain_name(name: object) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((name for name in names if plain_name(name) == plain_name(wanted)), None)


def among(only: list[str] | None, names: Iterable[str]) -> list[str]:
    """The columns that the key `columns` leaves to be read."""
    return [name for name in names if only is None or find_column(name, only)]


def without_tool_settings(names: list[str]) -> list[str]:
    """Bedrock's `toolConfig` holds the tools. Vertex's, beside `tools`, only says when to call them."""
    return [name for name in names if plain_name(name) != "toolconfig"] or names


class Columns:
    """The shape of each row of a section. Rows may differ, as when only some have a system prompt."""

    def __init__(self, keys: RowsConfig, group_by: str | None = None) -> None:
        self._format = keys.format
        self._mapped = {COLUMN_ALIASES.get(part, part): column for part, column in keys.column_map.items()}
        for part in (LABEL, "image"):  # they have no say in the shape
            self._mapped.pop(part, None)
        self._only = keys.columns
        self._group_by = group_by
        self._shapes: dict[tuple[str, ...], RowFormat] = {}

    def recognises(self, names: Iterable[str]) -> bool:
        """Whether these look like a header, even one that is ambiguous."""
        names = tuple(names)
        if len(names) > limits.MAX_COLUMNS:
            return False
        known = {part for name in names for part, synonyms in NAMES.items() if plain_name(name) in synonyms}
        if self._format == "preference" or self._mapped.keys() & SIDES or known.issuperset(SIDES):
            return all(side in known or find_column(self._mapped.get(side, side), names) for side in SIDES)
        with suppress(RowError):
            return bool(self._detect(dict.fromkeys(names)))
        return {"prompt", "completion"} <= known

    def shape(self, row: Mapping[str, Any]) -> RowFormat:
        names = tuple(row)
        if names in self._shapes:
            return self._shapes[names]
        shape = self._detect(row)
        if len(self._shapes) < _SHAPES_KEPT:
            self._shapes[names] = shape
        return shape

    def _detect(self, row: Mapping[str, Any]) -> RowFormat:
        names = tuple(row)
        if len(names) > limits.MAX_COLUMNS:
            raise limits.too_wide()
        mapped = self._find_mapped(names)
        free = [name for name in among(self._only, names) if name not in mapped.values()]
        plain = {name: plain_name(name) for name in free}
        if "b" in plain.values():  # then A is one of a question's choices, and not short for its answer
            free = [name for name in free if plain[name] != "a"]
        found = {part: [name for word in NAMES[part] for name in free if plain[name] == word] for part in NAMES}
        found |= {part: [name] for part, name in mapped.items()}
        if len(found["prompt"]) > 1:  # `input` is the prompt only where nothing else is
            found["prompt"] = [name for name in found["prompt"] if name not in found["input"]] or found["prompt"]
        found["tools"] = without_tool_settings(found["tools"])
        found["input"] = [name for name in found["input"] if name not in found["prompt"]]

        if self._is_tokenized(found, free):
            return self._tokenized(free, names)
        family = self._family(found, row)
        required, optional = _PARTS[family]
        columns = {}
        for part in required + optional:
            if len(found[part]) > 1:
                raise RowError(
                    f"Both {found[part][0]!r} and {found[part][1]!r} could be the {part}. "
                    f"Choose with {pasted({**mapped, part: found[part][0]})}"
                )
            if found[part]:
                columns[part] = found[part][0]
        grouping = find_column(self._group_by, names) if self._group_by else None
        unused = tuple(name for name in names if name not in (*columns.values(), grouping))
        return RowFormat(family, columns, unused, self._describe(family, columns))

    def _is_tokenized(self, found: dict[str, list[str]], names: list[str]) -> bool:
        """A row that still has its text is read from that, unless only the tokens say what is trained."""
        if self._format or self._mapped or "input_ids" not in names:
            return self._format == "tokenized"
        has_turns = found["messages"] or (found["prompt"] and found["completion"])
        has_mask = any(_TOKEN_COLUMNS.get(name) in ("labels", "mask") for name in names)
        return not has_turns and (has_mask or not found["text"])

    def _tokenized(self, free: list[str], names: tuple[str, ...]) -> RowFormat:
        if "input_ids" not in free:
            raise RowError(f"KEY.format is tokenized, but the row has no 'input_ids'. It has {listed(names)}.")
        columns: dict[str, str] = {}
        for name, part in _TOKEN_COLUMNS.items():
            if name in free and columns.setdefault(part, name) != name:
                raise RowError(f"Both {columns[part]!r} and {name!r} could be the loss mask. Choose with KEY.columns.")
        unused = tuple(name for name in names if name not in (*columns.values(), self._group_by))
        return RowFormat("tokenized", columns, unused, f"tokenized ({', '.join(columns.values())})")

    def _find_mapped(self, names: tuple[str, ...]) -> dict[str, str]:
        mapped = {}
        for part, wanted in self._mapped.items():
            name = find_column(wanted, names)
            if name is not None:
                mapped[part] = name
            elif part in ("messages", "prompt", "completion", "text"):
                is_backwards = wanted == part or find_column(part, names)  # the first: `question` is read as `prompt`
                backwards = " The map is {our_name: your_column}." if is_backwards else ""
                raise RowError(
                    f"KEY.column_map names the column {wanted!r}, but the row has {listed(names)}."
                    f"{did_you_mean(wanted, map(str, names))}{backwards}"
                )
        return mapped

    def _family(self, found: dict[str, list[str]], row: Mapping[str, Any]) -> str:
        names = tuple(row)
        families = [_FAMILY.get(self._format, self._format)] if self._format else list(_PARTS)
        families = [each for each in families if set(self._mapped) <= {*_PARTS[each][0], *_PARTS[each][1]}]
        family = next((each for each in families if all(found[part] for part in _PARTS[each][0])), None)
        if found["chosen"] and found["rejected"] and not (self._mapped or self._format):
            prompt, chosen = next(iter(found["messages"] + found["prompt"]), None), found["chosen"][0]
            fix = pasted({"prompt": prompt, "completion": chosen} if prompt else {"messages": chosen})
            raise RowError(
                "The row is a preference pair (chosen, rejected). To train on pairs, run the recipe dpo, or set "
                f"dpo.beta=0.1, which implies it.\nTo train on the chosen answer alone: {fix}"
            )
        if family in (None, "text") and is_message(row) and not (self._mapped or self._format):
            raise RowError(
                'The row is one message, not a conversation. Put each conversation in one row, as {"messages": [...]}. '
                "To learn the messages as plain text: KEY.format=text"
            )
        if family is None:
            raise self._unrecognised(found, row)
        if family == "messages" and found["completion"] and not (self._format or self._mapped):
            turns = row[found["messages"][0]]
            if isinstance(turns, list) and turns and is_message(turns[-1]) and role_of(turns[-1]) == "user":
                fix = pasted({"prompt": found["messages"][0], "completion": found["completion"][0]})
                raise RowError(
                    f"The conversation ends with the user, and {found['completion'][0]!r} may hold the answer. "
                    f"To learn it: {fix}\nTo learn only the conversation's own answers: KEY.format=messages"
                )
        if family == "text" and not (self._format or self._mapped):
            text = found["text"][0]
            labels = found["completion"] + [name for name in names if _LABEL.fullmatch(plain_name(name))]
            if labels or found["prompt"]:
                prompt, completion = (text, labels[0]) if labels else (found["prompt"][0], text)
                raise RowError(
                    f"The columns {listed(names)} are ambiguous. To learn answers to prompts: "
                    f"{pasted({'prompt': prompt, 'completion': completion})}\n"
                    f"To learn {text!r} alone, as plain text: KEY.format=text"
                )
        return family

    def _unrecognised(self, found: dict[str, list[str]], row: Mapping[str, Any]) -> RowError:
        names = tuple(row)
        for earlier in self._shapes.values():
            for part in ["input_ids"] if earlier.family == "tokenized" else _PARTS[earlier.family][0]:
                if earlier.columns[part] not in names:
                    return RowError(f"The row has no {earlier.columns[part]!r}, as earlier rows do: {listed(names)}.")
        if "input_ids" in names:  # the map below would train their digits
            return RowError("The row is already tokenised (input_ids). Remove KEY.format and KEY.column_map.")
        for name, value in row.items():
            inner = value[0] if isinstance(value, list) and value else value
            if isinstance(inner, dict) and not is_message(inner) and self.recognises(inner):
                return RowError(
                    f"The rows seem to be inside {name!r}. Save them one to a line, or return them from KEY.transform."
                )
        family = _FAMILY.get(self._format or "", self._format) or ("text" if len(names) == 1 else "prompt_completion")
        parts = _PARTS[family][0]
        taken = [found[part][0] for part in parts if found[part]]
        spare = [name for name in names if name not in taken]
        spare.sort(key=lambda name: bool(re.search(r"(^|[\W_])(id|index|date|\d+)$|^$", str(name).lower())))
        guess = {part: (found[part] or [spare.pop(0) if spare else "YOUR_COLUMN"])[0] for part in parts}
        turns = [name for name, value in row.items() if isinstance(value, list) and value and is_message(value[-1])]
        if len(turns) == 1 and not (self._format or found["completion"]):
            guess = {"messages": turns[0]}
        expected = f"those of KEY.format={self._format}" if self._format else "a shape that we know"
        return RowError(
            f"The columns {listed(names)} are not {expected}. A table needs a header that names them. "
            f"Say which is which, for example: {pasted(guess)}"
        )

    def _describe(self, family: str, columns: dict[str, str]) -> str:
        name = family
        if family == "messages" and plain_name(columns["messages"]) == "conversations":
            name = "sharegpt"
        elif family == "prompt_completion" and plain_name(columns["prompt"]) == "instruction":
            name = "alpaca"
        parts = ", ".join(part if part == column else f"{part}: {column}" for part, column in columns.items())
        return f"{self._format or name} ({parts})"


def listed(names: tuple[str, ...]) -> str:
    shown = ", ".join(repr(str(name)[:40]) for name in names[:12]) or "no columns"
    return f"{shown}, ..." if len(names) > 12 else shown


def pasted(columns: Mapping[str, str]) -> str:
    """An override that the shell and YAML both take as it stands."""
    pairs = ", ".join(f"{part}: {as_yaml(str(name))}" for part, name in columns.items())
    return f"KEY.column_map='{{{pairs}}}'"


def as_yaml(name: str) -> str:
    """A column's name, to stand within single quotes on a command line."""
    bare = re.fullmatch(r"[^\W\d]\w*", name) and name.lower() not in ("true", "false", "null", "none", "yes", "no")
    return name if bare else '"' + re.sub(r"""['"\\]""", " ", name) + '"'
