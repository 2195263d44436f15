"""Finding the result in a mathematical answer, and comparing two results."""

import json
import re
import select
import subprocess
import sys
import threading
import unicodedata
from decimal import Decimal
from pathlib import Path

from tuner.errors import RunError

_WORKER = Path(__file__).with_name("math_worker.py")
_PATIENCE = 60  # seconds. math-verify gives up after 5 for each of its steps; this is for a step that can't be stopped.
_LONGEST_RESULT = 1000  # characters

_MINUS_SIGNS = "\N{MINUS SIGN}\N{EN DASH}"
_THOUSANDS = r"(?:[, \N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]|\{,\}|,?\\[,!])"
_NUMBER = rf"(?:(?:\d{{1,3}}(?:{_THOUSANDS}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,4}}(?!\d))?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_FRACTION_SIGN = "[¼-¾⅐-⅞]"
_SUPERSCRIPT = "⁻?[⁰¹²³⁴-⁹]+"
_FACTOR = (
    rf"(?:\d+ \d+/\d+|{_NUMBER}|\\(?:[dt]?frac|sqrt(?:\[\d\])?)(?:{_GROUP})*+|\\pi\b|[π√]|{_FRACTION_SIGN}"
    rf"|(?<=\^){_GROUP}|(?<=\d){_SUPERSCRIPT})"
)
_BETWEEN_DIGITS = rf"(?<=\d)[-+,.{_MINUS_SIGNS}](?=\d)"
_OPERATOR = rf"(?:[:/]|\^-?|{_BETWEEN_DIGITS}| ?(?:\N{{MULTIPLICATION SIGN}}|\\times|\\cdot|[x*](?= ?10\^)) ?)"
# A number with all that is written onto it, such as 2\sqrt{3}, 3:30, 3 1/2 or 2024-01-05. No part stands for the whole.
_QUANTITY = rf"(?:(?<![\w)])[-{_MINUS_SIGNS}])?(?:\\?[$€£])?{_FACTOR}(?:{_OPERATOR}?{_FACTOR})*+"
_POINT_OR_INTERVAL = rf"[(\[](?>{_QUANTITY})(?:, ?{_QUANTITY})++[)\]]"
_TERM = re.compile(f"{_POINT_OR_INTERVAL}|{_QUANTITY}", re.ASCII)
# As in pandoc, a dollar sign before a digit closes no formula, so that two prices are not one.
_FORMULA = re.compile(r"\$\$([^$]+)\$\$|(?<!\\)\$([^\s$](?:[^$\n]*[^\s$\\])?)\$(?!\d)|\\[(\[](.{1,1000}?)\\[)\]]", re.S)
_RESULT_LINE = re.compile(r"####(?!#)[ \t]*(.*)")


def final_result(text: str, *, only_marked: bool = False) -> str | None:
    """The last result that is marked, by `\\boxed{}` or `####`, or else the last number or formula."""
    if marked := [found for found in (_last_boxed(text), _last_result_line(text)) if found]:
        return max(marked)[1]
    terms = [] if only_marked else list(_TERM.finditer(text))
    if not terms:
        return None
    for formula in _FORMULA.finditer(text):
        if formula.start() < terms[-1].end() <= formula.end():
            return formula[formula.lastindex or 0].rpartition("=")[2].strip()
    return terms[-1][0]


def is_numeric_answer(text: str) -> bool:
    """Whether it marks a result, or ends with a number."""
    ends_with_number = text.rstrip("%.$}\\)] \n")[-1:].isdecimal()
    return final_result(text, only_marked=not ends_with_number) is not None


class MathComparer:
    """Compares results exactly where they are plain numbers, and otherwise through math-verify.

    math-verify stops a slow comparison with SIGALRM, which works only on the main thread and cancels the caller's own
    alarm. So it runs in a child process, which starts when it is first needed and ends with `close`.
    """

    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def equal(self, expected: str, given: str | None) -> bool:
        if given is None:
            return False
        expected, given = _normalised(expected), _normalised(given)
        if expected == given:
            return True
        if max(len(expected), len(given)) > _LONGEST_RESULT:
            return False
        if all(re.fullmatch(rf"-?{_NUMBER}", each, re.ASCII) for each in (expected, given)):
            return Decimal(expected) == Decimal(given)
        # To math-verify a time, a date or a range is arithmetic: 2:20 equals 3:30, and 2-3 equals 4-5.
        if any(re.search(r"\d:\d|\d[/.]\d+[/.]\d|^[\d.]+(-[\d.]+)+$", each) for each in (expected, given)):
            return _numbers_in(expected) == _numbers_in(given)
        return self._verify(_as_latex(expected), _as_latex(given))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            self._worker.communicate()
            self._worker = None

    def _verify(self, expected: str, given: str) -> bool:
        with self._lock:
            if self._worker is None:
                pipe = subprocess.PIPE
                self._worker = subprocess.Popen([sys.executable, "-P", _WORKER], stdin=pipe, stdout=pipe, text=True)
            worker = self._worker
            assert worker.stdin is not None and worker.stdout is not None
            print(json.dumps([expected, given]), file=worker.stdin, flush=True)
            if not select.select([worker.stdout], [], [], _PATIENCE)[0]:
                self.close()
                return False
            if verdict := worker.stdout.readline():
                return json.loads(verdict)
            self.close()
            raise RunError(f"math-verify failed while it compared {given!r} with {expected!r}. Its message is above.")


def _last_boxed(text: str) -> tuple[int, str] | None:
    """Its position and content. A box that is never closed holds no result."""
    boxes = list(re.finditer(r"\\boxed *\{", text))
    if not boxes:
        return None
    start, content_start = boxes[-1].span()
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return start, text[content_start : start + brace.start()]
    return None


def _last_result_line(text: str) -> tuple[int, str] | None:
    """`####` also opens a Markdown heading. It marks a result on the last line, or before a number alone."""
    end = len(text.rstrip())
    for line in reversed(list(_RESULT_LINE.finditer(text))):
        content = line[1].strip()
        if _TERM.fullmatch(content):
            return line.start(), content
        if line.end() >= end and (term := _TERM.search(content)):
            in_words = re.search(r"[^\W\d]{2}", re.sub(r"\\[a-z]+", "", content))
            return line.start(), term[0] if in_words else content.strip("*.")
    return None


def _normalised(result: str) -> str:
    """Without currency, a percent sign, or separators of thousands."""
    result = re.sub(r"\\?[$€£%]", "", re.sub(f"[{_MINUS_SIGNS}]", "-", result)).strip()
    return re.sub(_THOUSANDS, "", result) if re.fullmatch(rf"-?{_NUMBER}", result) else result


def _as_latex(result: str) -> str:
    result = re.sub(_SUPERSCRIPT, lambda found: f"^{{{_in_ascii(found[0])}}}", result)
    result = re.sub(f" ?({_FRACTION_SIGN})", lambda found: f" {_in_ascii(found[1])}", result)
    result = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", result)  # a mixed number
    result = re.sub(r"(?<=\d)[eE]([-+]?\d+)", r"\\times 10^{\1}", result)
    result = re.sub(r"\^(-?\d+)", r"^{\1}", re.sub(r"√(\d+)", r"\\sqrt{\1}", result))
    return re.sub(r"\N{MULTIPLICATION SIGN}|(?<=\d) ?x(?= ?10\^)", r"\\times ", result).replace("π", "\\pi ")


def _in_ascii(signs: str) -> str:
    """Such as -2 for ⁻², and 1/2 for ½."""
    return unicodedata.normalize("NFKC", signs).replace("\N{FRACTION SLASH}", "/").replace("\N{MINUS SIGN}", "-")


def _numbers_in(result: str) -> list[str]:
    return [digits.lstrip("0") for digits in re.findall(r"\d+", result)]
