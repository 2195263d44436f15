"""A cell's value as a spreadsheet shows it under its number format (ECMA-376, part 1, 18.8.31).

A workbook does not store its author's language. So the decimal mark is a point, and months and days are in English.
"""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_LOCALE = re.compile(r"\[\$[^-\]]*-(.+)\]")
_ENGLISH_OR_SYSTEM = re.compile(r"[0-9a-f]{0,2}09|f[48]00|x-sys.*|en\b.*")
_COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt},
    **{">=": operator.ge, "=": operator.eq, "<>": operator.ne},
}
_PLACEHOLDERS = {"0": "0", "#": "", "?": " "}  # what each shows where the number has no digit
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_SERIAL_ZERO = datetime(1899, 12, 30)
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)  # a double has up to 309 digits, and a format 255 places
_MOST_CHARACTERS = 255


class UnknownFormat(Exception):
    """What such a cell shows cannot be told."""


class _Section(NamedTuple):
    """A format has up to four: for positive numbers, negative ones, zero and text."""

    tokens: list[str]
    condition: tuple[str, float] | None


def shown(value: object, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(number_format)
    if isinstance(value, int | float):
        section, signed = _section_for(value, [each for each in sections[:3] if "@" not in each.tokens])
        text = _number(abs(Decimal(value if isinstance(value, int) else f"{value:.15g}")), section.tokens)
        return f"-{text}" if signed and re.search("[1-9]", text) else text
    if isinstance(value, date | time | timedelta):
        return _moment(value, sections[0].tokens)
    tokens = next((each.tokens for each in sections if "@" in each.tokens), ["@"])
    return "".join(str(value) if token == "@" else _literal(token) for token in tokens)


@lru_cache(256)
def _sections(number_format: str) -> list[_Section]:
    if len(number_format) > _MOST_CHARACTERS:
        raise UnknownFormat
    sections = [_Section([], None)]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append(_Section([], None))
        elif match := _CONDITION.fullmatch(token):
            sections[-1] = _Section(sections[-1].tokens, (match[1], float(match[2])))
        else:
            sections[-1].tokens.append(token)
    return sections


def _section_for(value: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """And whether a minus sign goes before it: the section for negative numbers writes its own."""
    general = _Section(["General"], None)
    if any(each.condition for each in sections):
        for section in sections:
            if not section.condition or _COMPARISONS[section.condition[0]](value, section.condition[1]):
                return section, value < 0 and section.condition not in (("<", 0), ("<=", 0))
        return general, value < 0
    if value < 0 and len(sections) > 1:
        return sections[1], False
    if value == 0 and len(sections) > 2:
        return sections[2], False
    return sections[0] if sections else general, value < 0


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    if token.startswith("[$"):  # a currency's sign, and then its locale
        return token[2:-1].partition("-")[0]
    if token.lower().startswith(("[dbnum", "[natnum")):  # other numerals
        raise UnknownFormat
    return {'"': token[1:-1], "\\": token[1], "_": " ", "*": "", "[": ""}.get(token[0], token)


def _number(value: Decimal, tokens: list[str]) -> str:
    lowered = [token.lower() for token in tokens]
    if "general" in lowered or not _PLACEHOLDERS.keys() & tokens:
        plain = f"{value:f}" if not value or -10 < value.adjusted() < 21 else f"{value:E}"
        return "".join(plain if token.lower() == "general" else _literal(token) for token in tokens)
    if "/" in tokens:  # a fraction
        raise UnknownFormat
    value = value.scaleb(2 * tokens.count("%"), _EXACT)
    mark = next((index for index, token in enumerate(lowered) if token in ("e+", "e-")), None)
    if mark is None:
        return _fixed(value, tokens)
    whole, fraction = _around_point(tokens[:mark])
    width = max(1, _count_digits(whole))
    exponent = value.adjusted() // width * width if value else 0
    if _rounded(value.scaleb(-exponent), _count_digits(fraction)) >= 10**width:
        exponent += width
    sign = "-" if exponent < 0 else tokens[mark][1].strip("-")
    power = _whole_digits(str(abs(exponent)), tokens[mark + 1 :])
    return f"{_fixed(value.scaleb(-exponent), tokens[:mark])}{tokens[mark][0]}{sign}{power}"


def _fixed(value: Decimal, tokens: list[str]) -> str:
    """A comma between digits groups thousands. After the last one, it divides by a thousand."""
    pattern = "".join("0" if token in _PLACEHOLDERS else token if token in (",", ".") else "x" for token in tokens)
    commas = {index for match in re.finditer(r"(?<=0),+", pattern) for index in range(*match.span())}
    dividing = sum(len(match) for match in re.findall(r"(?<=0),+(?![,0])", pattern))
    whole, fraction = _around_point([token for index, token in enumerate(tokens) if index not in commas])
    rounded = _rounded(value.scaleb(-3 * dividing, _EXACT), _count_digits(fraction))
    before, _, after = f"{rounded:f}".partition(".")
    text = _whole_digits(before.lstrip("0"), whole, grouped=len(commas) > dividing)
    digits = iter(after.rstrip("0"))
    return text + "".join(
        next(digits, _PLACEHOLDERS[each]) if each in _PLACEHOLDERS else _literal(each) for each in fraction
    )


def _around_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point:]


def _count_digits(tokens: list[str]) -> int:
    return sum(token in _PLACEHOLDERS for token in tokens)


def _rounded(value: Decimal, places: int) -> Decimal:
    return value.quantize(Decimal(1).scaleb(-places), context=_EXACT)


def _whole_digits(digits: str, tokens: list[str], grouped: bool = False) -> str:
    """Placeholders are filled from the right, and the first takes all the digits that are left."""
    if not _count_digits(tokens):
        tokens = [*tokens, "#"]
    unfilled, left, written = _count_digits(tokens), list(digits), 0
    backwards: list[str] = []
    for token in reversed(tokens):
        if token not in _PLACEHOLDERS:
            backwards.append(_literal(token))
            continue
        unfilled -= 1
        taken = [left.pop() for _ in range(min(1, len(left)) if unfilled else len(left))]
        for character in taken or _PLACEHOLDERS[token]:
            if grouped and written and written % 3 == 0 and character != " ":
                backwards.append(",")
            backwards.append(character)
            written += 1
    return "".join(reversed(backwards))


def _moment(value: date | time | timedelta, tokens: list[str]) -> str:
    lowered = [token.lower() for token in tokens]
    if {"e", "g", "b"} & set(lowered):  # the years of another calendar
        raise UnknownFormat
    places = min(6, lowered.count("0"))
    unit = timedelta(microseconds=10 ** (6 - places))
    signed = _since_serial_zero(value)
    is_duration = any(map(_ELAPSED.fullmatch, lowered))
    elapsed = ((abs(signed) if is_duration else signed) + unit / 2) // unit * unit
    moment = _SERIAL_ZERO + elapsed
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p"} & set(lowered) else moment.hour
    locales = [match[1] for token in lowered if (match := _LOCALE.fullmatch(token))]
    fields = [index for index, token in enumerate(lowered) if re.fullmatch(r"\[?([ymdhs])\1*\]?", token)]
    subseconds = iter(f"{moment.microsecond:06}")

    def is_minutes(index: int) -> bool:
        """An `m` is the month, unless it follows hours or comes before seconds."""
        at = fields.index(index)
        before, after = (lowered[fields[each]] if 0 <= each < len(fields) else "" for each in (at - 1, at + 1))
        return len(lowered[index]) <= 2 and ("h" in before or "s" in after)

    def field(index: int) -> str:
        token = lowered[index]
        kind, width = token[0], len(token)
        if match := _ELAPSED.fullmatch(token):
            return f"{elapsed // timedelta(seconds=_SECONDS_IN[match[1][0]]):0{len(match[1])}}"
        if token in ("am/pm", "a/p"):
            return (token.upper() if width == 5 else tokens[index]).split("/")[moment.hour >= 12]
        if index not in fields:
            return next(subseconds, "0") if token == "0" else _literal(tokens[index])
        if kind == "y":
            return f"{moment.year:04}"[0 if width > 2 else 2 :]
        if kind in "md" and width > 2:
            if not all(map(_ENGLISH_OR_SYSTEM.fullmatch, locales)):
                raise UnknownFormat
            name = _MONTHS.split()[moment.month - 1] if kind == "m" else _DAYS.split()[moment.weekday()]
            return name[:3] if width == 3 else name[0] if token == "mmmmm" else name
        minute_or_month = moment.minute if kind == "m" and is_minutes(index) else moment.month
        return f"{ {'m': minute_or_month, 'd': moment.day, 'h': hour, 's': moment.second}[kind]:0{min(width, 2)}}"

    return ("-" if is_duration and signed < timedelta() else "") + "".join(map(field, range(len(tokens))))


def _since_serial_zero(value: date | time | timedelta) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if isinstance(value, time):
        value = datetime.combine(_SERIAL_ZERO, value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return value.replace(tzinfo=None) - _SERIAL_ZERO
