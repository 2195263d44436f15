"""The speed benchmark's jobs, and the commands that run one in tune and in each peer."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import MODEL, ROWS_PER_STEP, STEPS, WARM_STEPS, reference_settings
from peers.common import LORA_RANK
from race import Runner

THREADS = 2
PAIRS = 24
PAIR_TOKENS = 512
SYSTEM_TOKENS = 600
OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}  # what tune sets for itself on CPU
COLD = {name: "{cold}/" + name for name in ("TUNE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HF_DATASETS_CACHE")}
_SCRIPTS = {"TRL": "trl_trainers.py", "torchtune": "torchtune_recipes.py"}


@dataclass(frozen=True)
class Setting:
    """A peer, and how it is run."""

    peer: str
    rows: int = 1
    compiled: bool = False
    our_allocator: bool = False

    def __str__(self) -> str:
        extras = ["compiled"] * self.compiled + ["tune's allocator settings"] * self.our_allocator
        return ", ".join([self.peer, f"{self.rows} at a time", *extras])


@dataclass
class Job:
    title: str
    rows: Path
    pythons: Mapping[str, str]  # each peer's interpreter
    settings: Sequence[str] = ()  # tune's
    flags: Sequence[str] = ()  # the peers'
    long_rows: bool = False  # one fills the processor, and a second beside it would only bring padding
    same_model: bool = False  # as the reference job's, so the peers keep the settings that won there
    swept_steps: int = 5
    ranks: int = 1
    steps: int = STEPS
    warm: int = WARM_STEPS
    variables: Mapping[str, str] = field(default_factory=dict)

    def ours(self, *settings: str, name: str = "tune", threads: int = THREADS) -> Runner:
        launch = ["--standalone", "--nproc_per_node", self.ranks] if self.ranks > 1 else []
        own = [*reference_settings(self.rows), "compile=true", *self.settings, "output_dir={out}"]
        merged = {each.partition("=")[0]: each for each in [*own, *settings]}.values()
        command = [sys.executable, "-m", "tuner", "run", *launch, *sorted(merged, key=lambda each: "=" in each)]
        variables = {"TUNE_CACHE_DIR": "{cold}", **self.variables}
        return Runner(name, command, threads // self.ranks, variables, self.steps, self.warm)

    def theirs(self, setting: Setting, rows_per_step: int = ROWS_PER_STEP) -> Runner:
        launch = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", self.ranks] * (self.ranks > 1)
        script = Path(__file__).parent / "peers" / _SCRIPTS[setting.peer]
        flags = [*self.flags, "--at-a-time", setting.rows, "--rows-per-step", rows_per_step]
        command = [self.pythons[setting.peer], *launch, script, self.rows, "{out}", *flags]
        variables = dict(self.variables) | (OUR_ALLOCATOR if setting.our_allocator else {})
        command += ["--compile"] * setting.compiled
        return Runner(str(setting), command, THREADS // self.ranks, variables, self.steps, self.warm)


def system_prompt() -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rules = " ".join(f"Rule {n}. Show each step of the sum, and check it before you go on." for n in range(1, 99))
    return tokenizer.decode(tokenizer.encode(rules)[:SYSTEM_TOKENS]).strip()


def write_pairs(source: Path, target: Path) -> Path:
    """The first one-turn pairs that fit the length limit whole, so that neither trainer cuts any."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(MODEL), []
    for row in json.loads(source.read_text()):
        prompt = [{"role": "user", "content": row["conversations"][0]["value"]}]
        answers = {key: [{"role": "assistant", "content": row[key]["value"]}] for key in ("chosen", "rejected")}
        lengths = [len(tokenizer.apply_chat_template(prompt + each)["input_ids"]) for each in answers.values()]
        if len(row["conversations"]) == 1 and max(lengths) <= PAIR_TOKENS:
            pairs.append(json.dumps({"prompt": prompt, **answers}))
    target.write_text("\n".join(pairs[:PAIRS]) + "\n")
    return target


def step_jobs(rows: Path, pairs: Path, torchtune: str) -> dict[str, Job]:
    trl = {"TRL": sys.executable}
    both, system = trl | {"torchtune": torchtune}, system_prompt()
    long_rows = {"long_rows": True, "steps": 3, "warm": 1}
    return {
        "reference": Job("the reference job", rows, both),
        "lora": Job("LoRA, rank 8", rows, both, [f"lora.rank={LORA_RANK}"], ["--lora"]),
        "system": Job(
            "a 600-token system prompt",
            *(rows, both, [f"dataset.system_prompt={system}"], ["--system-prompt", system]),
            same_model=True,
            **long_rows,
        ),
        "dpo": Job(
            "DPO, reference pass included",
            *(pairs, trl, ["dpo.beta=0.1", "compile=auto", f"tokenizer.max_seq_len={PAIR_TOKENS}"]),
            ["--dpo", "--max-length", str(PAIR_TOKENS)],
            swept_steps=3,
            **long_rows,
        ),
        "ranks": Job("2 processes", rows, trl, ["data_parallel_replicate_dim=2"], same_model=True, ranks=2),
    }
