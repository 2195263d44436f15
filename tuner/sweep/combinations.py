"""From `--vary KEY=A,B` to the combinations of the values, each with a name for its folder."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from math import prod

from tuner.config.schema.data import CREDENTIAL_ARGUMENTS
from tuner.config.tree import read_override_value
from tuner.config.urls import without_credentials
from tuner.core.terminal import printable
from tuner.errors import UserError
from tuner.run.output.sweep_folder import SweepRun

MAX_COMBINATIONS = 256

_FIXED = {
    **dict.fromkeys(["output_dir", "sync_to"], "each run gets a subfolder of it"),
    **dict.fromkeys(["resume_from_checkpoint", "max_time"], "it applies to the sweep as a whole"),
    **dict.fromkeys(["eval", "metric_logger"], "it changes nothing about a training"),
}
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_URL = re.compile(r"\w+://[^\s,'\"]+")
_KEY = re.compile(r"""[{,]\s*['"]?(\w+)['"]?\s*:""")  # of a mapping that is written on one line
_VAGUE_KEYS = ("path", "name", "_component_")  # they say little without their section
_PLAIN_VALUE = re.compile(r"[A-Za-z0-9_.+-]{0,31}[A-Za-z0-9]")
_LONGEST_SLUG, _LONGEST_NAME = 24, 100


def read_variations(flags: Sequence[str], overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each varied key's values, as they were typed."""
    overridden = {each.partition("=")[0].strip() for each in overrides}
    varied: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, text = flag.partition("=")
        key, opening = key.strip(), printable(f"--vary {flag}")
        if not (key and equals) or key.startswith("~"):
            raise UserError(f"{opening} must be a key and its values, such as --vary optimizer.lr=1e-4,3e-4.")
        if key.startswith("dataset"):
            _refuse_credentials(key, text)
        if reason := _FIXED.get(key.partition(".")[0]):
            raise UserError(f"{key} cannot be varied: {reason}. Set it once, without --vary.")
        if key in varied:
            raise UserError(f"--vary names {key} twice. Give all its values at once, as in {key}=A,B,C.")
        if key in overridden:
            raise UserError(f"{key} is varied, so the override of it would have no effect. Remove one of the two.")
        varied[key] = split_values(text, opening)
    if (count := prod(map(len, varied.values()))) > MAX_COMBINATIONS:
        raise UserError(
            f"--vary gives {count:,} combinations, which passes the limit of {MAX_COMBINATIONS} for a sweep.\n"
            "Vary fewer keys at a time, or give them fewer values."
        )
    for key, values in varied.items():
        meanings = [_meaning({key: value}) for value in values]
        if repeated := [value for value, each in zip(values, meanings, strict=True) if meanings.count(each) > 1]:
            raise UserError(printable(f"--vary gives {key} the value {repeated[0]} twice. Remove one."))
    return varied


def _refuse_credentials(key: str, text: str) -> None:
    """Those that a run's config leaves out of a data section. A varied value is stored, shown, and names a folder."""
    if key.endswith("system_prompt"):
        return
    if secret := next((name for name in [*key.split("."), *_KEY.findall(text)] if name in CREDENTIAL_ARGUMENTS), None):
        raise UserError(
            f"{secret} cannot be varied: it is a secret, and a varied value is stored and shown.\n"
            "Set it once, without --vary."
        )
    if any(without_credentials(url) != url for url in _URL.findall(text)):
        raise UserError(
            f"A value of {key} is a URL with credentials or a query, and a varied value is stored and shown.\n"
            "Put each such URL into a variable of the environment, and give ${oc.env:NAME}."
        )


def split_values(text: str, opening: str) -> list[str]:
    """At each comma outside brackets and quotes. Only a quote that begins a value counts, so `don't` is plain text."""
    values, start, position, last = [], 0, 0, ","
    expected: list[str] = []
    while position < len(text):
        character = text[position]
        if character in "'\"" and (last == "," or (expected and last in "[{:")):
            if not (quoted := _QUOTED.match(text, position)):
                raise UserError(f"{opening} has a {character} that is never closed.")
            position = quoted.end() - 1
        elif character in _CLOSING:
            expected.append(_CLOSING[character])
        elif expected and character == expected[-1]:
            expected.pop()
        elif character == "," and not expected:
            values.append(text[start:position].strip())
            start = position + 1
        last = last if character.isspace() else character
        position += 1
    values.append(text[start:].strip())
    if expected:
        raise UserError(f"{opening} lacks a {expected[-1]}. If the bracket is part of a text, put that text in quotes.")
    if not all(values):
        raise UserError(f"{opening} has an empty value. Write no space after a comma, and null to leave a key unset.")
    return values


def combinations(varied: Mapping[str, Sequence[str]], earlier: Sequence[SweepRun]) -> list[SweepRun]:
    """The last key changes fastest. A combination that an earlier launch had keeps its folder, however it is spelt."""
    names = {_meaning(run.values): run.name for run in earlier}
    taken = {name.casefold() for name in names.values()}  # as some file systems compare names
    runs = []
    for chosen in product(*varied.values()):
        values = dict(zip(varied, chosen, strict=True))
        name = names.get(_meaning(values)) or _new_name(values, taken)
        taken.add(name.casefold())
        runs.append(SweepRun(name, values))
    return runs


def _meaning(values: Mapping[str, str]) -> str:
    """The same for 1e-4 and 0.0001, for 8 and 8.0, and for keys in any order."""
    plain = json.dumps({key: read_override_value(text, 0).plain() for key, text in values.items()})
    whole = json.loads(plain, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True)


def _new_name(values: Mapping[str, str], taken: Collection[str]) -> str:
    """Such as `lr-1e-4_rank-8`. It has no `=` or comma, which servers and shells would read as syntax.

    Where the name has lost a part of the values, it ends with their hash.
    """
    parts, is_whole = [], True
    for key, text in values.items():
        is_plain = bool(_PLAIN_VALUE.fullmatch(text))
        is_whole &= is_plain
        shown = text if is_plain else _slug(text.rstrip("/").rpartition("/")[2])[:_LONGEST_SLUG]
        parts.append(f"{_slug(_short_key(key, values)) or 'key'}-{shown}".rstrip("-."))
    name = "_".join(parts)
    if is_whole and len(name) <= _LONGEST_NAME and name.casefold() not in taken:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(_meaning(values).encode()).hexdigest()[:8]}"


def _short_key(key: str, keys: Collection[str]) -> str:
    section, _, last = key.rpartition(".")
    short = section if section and last in _VAGUE_KEYS else last
    return key if sum(other.rpartition(".")[2] == short for other in keys) > 1 else short


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", text))
