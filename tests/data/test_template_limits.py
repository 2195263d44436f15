"""A chat template that loops, recurses or builds a huge value is refused quickly, by a stated limit."""

import pytest

from tests.data.helpers import assistant, make_tokenizer, refusal, user, write_chats
from tests.support.tiny import CHATML
from tuner.data.chat import template_limits

TIME, SIZE, DEPTH = "seconds to write one conversation", "more than 64,000,000 characters", "recursion limit"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) BODY %}{% endfor %}{% endfor %}"


@pytest.fixture(autouse=True)
def short_time_limit(monkeypatch):
    monkeypatch.setattr(template_limits, "MAX_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (LOOPS.replace("BODY", ""), TIME),
        (LOOPS.replace("BODY", "if false"), TIME),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", TIME),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", DEPTH),
        ("{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", DEPTH),
        ("{% for a in [1] %}" * 30 + "{% endfor %}" * 30, DEPTH),
        ("{{ 'a' * 10**10 }}", SIZE),
        ("{{ 'a' | center(10000000000) }}", SIZE),
        ("{{ 'a'.ljust(10000000000) }}", SIZE),
        ("{% set n = namespace(s='a') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}", SIZE),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}", SIZE),
        ("{% set s = 'a' * 10**6 %}{% for a in range(99999) %}{{ s }}{% endfor %}", SIZE),
        ("{{ 9 ** (9 ** 9) }}", "more than 100,000 bits"),
        ("{# " + "a" * 200_000 + " #}", "more than 200,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_past_a_limit_is_refused(tmp_path, source, limit):
    message = refusal(make_tokenizer(tmp_path, source + CHATML), write_chats(tmp_path / "rows.jsonl", [assistant("A")]))
    assert limit in message and "whose chat template" in message


def test_a_limit_that_only_a_row_reaches_stops_a_run_that_skips_broken_rows(tmp_path):
    source = "{% if messages[0].content == 'spin' %}" + LOOPS.replace("BODY", "") + "{% endif %}" + CHATML
    path = write_chats(tmp_path / "rows.jsonl", *[[user("spin"), assistant("A")]] * 100)
    assert TIME in refusal(make_tokenizer(tmp_path, source), path, "dataset.on_error=skip")
