"""A config past a limit gets a quick refusal that names the limit, and one below it loads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ROOT
from tuner.config import limits
from tuner.config.loader import load_config

BASE = "model: {path: m}\ndataset: {path: d.jsonl}\noutput_dir: out\n"


def tower(bottom, level, height=12):
    """Each level of `custom` holds the one below nine times."""
    lines = [f"  k{n}: {level(n)}" for n in range(1, height)]
    return "\n".join([f"{BASE}custom:", f"  k0: {bottom}", *lines])


def nine(text, separator=", "):
    return separator.join([text] * 9)


def chain(length, order=1):
    links = [f"  k{n}: ${{custom.k{n + 1}}}" for n in range(length)] + [f"  k{length}: end"]
    return "\n".join([f"{BASE}custom:", *links[::order]])


# Each is a file, its overrides, and the limit that it passes.
PAST = {
    "aliases": (tower("&k0 a", lambda n: f"&k{n} [{nine(f'*k{n - 1}')}]"), [], "50,000 values"),
    "merges": (tower("&k0 {a: 1}", lambda n: f"&k{n} {{<<: [{nine(f'*k{n - 1}')}]}}"), [], "50,000 values"),
    "aliased text": (tower("&k0 " + "a" * 200_000, lambda n: "*k0"), [], "1,000,000 characters"),
    "recursive list": (BASE + "custom: {a: &a [*a]}", [], "32 levels"),
    "recursive section": (BASE + "custom: &a {<<: *a}", [], "32 levels"),
    "deep": (BASE + "custom: " + "[" * 100_000, [], "32 levels"),
    "long list": (BASE + "custom: {a: [" + "1," * 400_000 + "]}", [], "50,000 values"),
    "large file": (BASE + "#" * 2**20, [], "1 MiB"),
    "extends": ("extends: base1.yaml", [], "16 files"),
    "references": (tower("''", lambda n: nine(f"${{custom.k{n - 1}}}", "")), [], "1,000 ${...} references"),
    "relative references": (tower("a", lambda n: nine(f"${{.k{n - 1}}}", "")), [], "1,000 ${...} references"),
    "selected lists": (tower("a", lambda n: f"[{nine(repr(f'${{oc.select:custom.k{n - 1}}}'))}]"), [], "1,000 $"),
    "computed names": (tower("a", lambda n: nine(f"${{custom.${{custom.k}}{n - 1}}}", "")) + "\n  k: k", [], "1,000 $"),
    "repeated text": (tower("a" * 200_000, lambda n: "${custom.k0}"), [], "1,000,000 characters"),
    "chain": (chain(900), [], "16 ${...} references"),
    "chain, last first": (chain(30, -1), [], "16 ${...} references"),
    "nested references": (BASE + "seed: " + "${oc.decode:" * 900 + "1" + "}" * 900, [], "16 ${...} references"),
    "long override": (BASE, ["custom.a=" + "a" * 2_000_000], "1,000,000 characters"),
    "many overrides": (BASE, [f"custom.k{n}=" + "a" * 100_000 for n in range(11)], "1,000,000 characters"),
    "deep override": (BASE, ["custom.a=" + "[" * 5_000], "32 levels"),
    "deep key": (BASE, ["custom" + ".a" * 5_000 + "=1"], "32 levels"),
}
# Processor time, because other work on the machine is no fault of the loader's.
UNDER_A_CAP = """
import json, resource, sys, time
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from tuner.config.loader import load_config
from tuner.errors import UserError
for name, (text, overrides, _) in json.load(sys.stdin).items():
    Path("my.yaml").write_text(text)
    began = time.process_time()
    try:
        load_config("my.yaml", overrides)
    except UserError as error:
        print(json.dumps([name, [str(error), time.process_time() - began]]))
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for n in range(1, 40):
        (folder / f"base{n}.yaml").write_text(f"extends: base{n + 1}.yaml")
    program = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{UNDER_A_CAP}"]
    done = subprocess.run(program, input=json.dumps(PAST), cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit_is_refused_quickly_in_2_gib(refusals, name):
    message, seconds = refusals[name]
    assert f"limit of {PAST[name][2]}" in message
    assert len(message) < 400 and seconds < 10


def test_a_config_within_the_limits_loads(tmp_path):
    nested = "[" * 30 + "1" + "]" * 30
    tokens = [f"<audio_{n}>" for n in range(3_000)]
    (tmp_path / "my.yaml").write_text(
        f"{chain(16)}\n  nested: {nested}\n  sizes: {{small: 1}}\n  size: small\n  long: {'9' * 5_000}\n"
        f"seed: ${{custom.sizes.${{custom.size}}}}\ntokenizer: {{add_tokens: {json.dumps(tokens)}}}"
    )
    cfg = load_config(tmp_path / "my.yaml")
    assert (cfg.custom.k0, cfg.custom.nested, cfg.seed) == ("end", json.loads(nested), 1)
    assert cfg.tokenizer.add_tokens == tokens


def test_the_page_states_each_limit():
    page = Path(ROOT, "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert (f"| {value >> 20} MiB |" if name.endswith("BYTES") else f"| {value:,} |") in page, name
