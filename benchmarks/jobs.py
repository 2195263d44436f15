"""The speed benchmark's jobs, and the commands that run one in tune and in each peer.

To add a job, write a function that changes what it needs of `reference(inputs)`, and list it in STEP_JOBS.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import EXPERTS_MODEL, MODEL, ROWS_PER_STEP, STEPS, VISION_MODEL, WARM_STEPS, reference_settings
from peer_cache import Peer
from peers.common import GROUP_SIZE, GRPO_LR, LORA_RANK, NEW_TOKENS
from race import THIS_CHECKOUT, Runner, tune_runner

from tuner.data.token_cache import cache_folder

THREADS = 2
PAIRS = 24
PAIR_TOKENS = 512
SYSTEM_TOKENS = 600
IMAGE_STEPS = 3  # of an epoch
# Qwen3.5's own sizes of heads. With 12 layers and SmolLM2's vocabulary, it has 148M parameters.
HYBRID = {"model_type": "qwen3_5_text", "hidden_size": 768, "intermediate_size": 2304, "tie_word_embeddings": True}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}  # what tune sets for itself on CPU
COLD = {name: f"cold/{name}" for name in ("TUNE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HF_DATASETS_CACHE")}


@dataclass(frozen=True)
class Setting:
    """A peer, and how it is run."""

    peer: str
    rows: int = 1
    compiled: bool = False
    our_allocator: bool = False
    sampler: str = ""  # for GRPO; empty for its default

    def __str__(self) -> str:
        parts = [self.peer, f"{self.rows} at a time"]
        if self.compiled:
            parts.append("compiled")
        if self.sampler:
            parts.append(self.sampler.replace("-", " "))
        if self.our_allocator:
            parts.append("tune's allocator settings")
        return ", ".join(parts)


@dataclass(frozen=True)
class Inputs:
    """What the command line gives. Paths are absolute."""

    gsm8k: Path
    pairs: Path
    scratch: Path
    peers: Mapping[str, Peer]
    model: str = MODEL
    experts_model: str = EXPERTS_MODEL
    vision_model: str = VISION_MODEL


@dataclass(frozen=True, kw_only=True)
class Job:
    title: str = ""
    rows: Path
    model: str = MODEL
    peers: Mapping[str, Peer] = field(default_factory=dict)
    settings: Sequence[str] = ()  # tune's
    flags: Sequence[str] = ()  # the peers'
    long_rows: bool = False  # one fills the processor, and a second beside it would only bring padding
    settings_from: str | None = None  # the job whose winning settings the peers keep, if they are not swept for this
    swept_steps: int = 5
    swept_rows: Sequence[int] = (2, 1)  # the peers' rows at a time, from the most to the fewest
    samples: bool = False  # each trainer then makes its own number of tokens, so the race is in tokens a second
    compiles: bool = True  # if not, neither tune nor a peer does
    fits_together: bool = True  # whether the contenders fit in memory at once, as taking turns needs
    rows_per_step: int = ROWS_PER_STEP
    ranks: int = 1
    steps: int = STEPS
    warm: int = WARM_STEPS
    variables: Mapping[str, str] = field(default_factory=dict)

    def ours(
        self, *settings: str, name: str = "tune", threads: int = THREADS, checkout: Path = THIS_CHECKOUT
    ) -> Runner:
        own = [*reference_settings(self.rows, self.model), f"global_batch_size={self.rows_per_step}"]
        own += ["compile=true" if self.compiles else "compile=false", *self.settings]
        merged = {each.partition("=")[0]: each for each in [*own, *settings]}.values()
        arguments = [*self._torchrun_flags(), *sorted(merged, key=lambda each: "=" in each)]  # a recipe comes first
        # An empty token cache, so that DPO's reference pass is never skipped.
        variables = {"OMP_NUM_THREADS": threads // self.ranks, "TUNE_CACHE_DIR": "cache", **self.variables}
        return tune_runner(
            arguments, name=name, steps=self.steps, warm=self.warm, variables=variables, checkout=checkout
        )

    def theirs(self, setting: Setting) -> Runner:
        peer = self.peers[setting.peer]
        launch = ["-m", "torch.distributed.run", *self._torchrun_flags()] if self.ranks > 1 else []
        flags = [*self.flags, "--model", self.model, "--at-a-time", setting.rows]
        flags += ["--rows-per-step", self.rows_per_step]
        if setting.compiled:
            flags.append("--compile")
        if setting.sampler:
            flags += ["--sampler", setting.sampler]
        variables = {"OMP_NUM_THREADS": THREADS // self.ranks, "TORCHINDUCTOR_CACHE_DIR": peer.folder / "inductor"}
        variables |= {**self.variables, **(OUR_ALLOCATOR if setting.our_allocator else {})}
        command = [peer.python, *launch, peer.script, self.rows, "out", *flags]
        return Runner(str(setting), command, variables, self.steps, self.warm)

    def with_peer(self, name: str) -> "Job":
        """A copy for a job that only this peer can run."""
        return replace(self, peers={key: peer for key, peer in self.peers.items() if key == name})

    def with_long_rows(self) -> "Job":
        return replace(self, long_rows=True, steps=3, warm=1, swept_steps=3, swept_rows=(1,))

    def _torchrun_flags(self) -> list[str]:
        return ["--standalone", "--nproc_per_node", str(self.ranks)] if self.ranks > 1 else []


def reference(inputs: Inputs) -> Job:
    rows = inputs.scratch / "rows.jsonl"
    rows.write_text("".join(inputs.gsm8k.read_text().splitlines(keepends=True)[: (STEPS + 1) * ROWS_PER_STEP]))
    return Job(title="the reference job", rows=rows, model=inputs.model, peers=inputs.peers)


def lora(inputs: Inputs) -> Job:
    title = f"LoRA, rank {LORA_RANK}"
    return replace(reference(inputs), title=title, settings=[f"lora.rank={LORA_RANK}"], flags=["--lora"])


def system(inputs: Inputs) -> Job:
    job = _with_system_prompt(reference(inputs))
    return replace(job, title=f"a {SYSTEM_TOKENS}-token system prompt", settings_from="reference")


def hybrid(inputs: Inputs) -> Job:
    """Neither compiles, because Inductor fails on TRL's model at the second length of row (torch 2.13)."""
    job = reference(inputs).with_peer("TRL")
    return replace(job, title="a random Qwen3.5 of 150M", model=_write_hybrid(inputs), compiles=False)


def hybrid_system(inputs: Inputs) -> Job:
    return replace(
        _with_system_prompt(hybrid(inputs)), title="that Qwen3.5, with the system prompt", settings_from="hybrid"
    )


def experts(inputs: Inputs) -> Job:
    """LoRA on attention and the experts. Neither trainer adapts the routers, or has a balancing loss."""
    return replace(
        reference(inputs).with_peer("TRL"),
        title="LoRA on Granite's experts",
        model=inputs.experts_model,
        settings=[f"lora.rank={LORA_RANK}", "moe.aux_loss_coef=0"],
        flags=["--lora", "--experts"],
        rows_per_step=4,
        steps=4,
        warm=1,
        swept_steps=1,
        swept_rows=(4, 2, 1),
        compiles=False,
        fits_together=False,
    )


def dpo(inputs: Inputs) -> Job:
    return replace(
        reference(inputs).with_long_rows().with_peer("TRL"),
        title="DPO, reference pass included",
        rows=_write_pairs(inputs),
        settings=["dpo.beta=0.1", "compile=auto", f"tokenizer.max_seq_len={PAIR_TOKENS}"],
        flags=["--dpo", "--max-length", str(PAIR_TOKENS)],
    )


def grpo(inputs: Inputs) -> Job:
    """No group's rewards are all alike, so neither trainer can skip any of the training."""
    sampling = [f"grpo.group_size={GROUP_SIZE}", f"grpo.max_new_tokens={NEW_TOKENS}"]
    return replace(
        reference(inputs).with_peer("TRL"),
        title="GRPO, sampling included",
        settings=["grpo.rewards=[benchmarks.peers.common.variety]", *sampling, f"optimizer.lr={GRPO_LR}"],
        flags=["--grpo"],
        samples=True,
        rows_per_step=2,
        steps=4,
        warm=1,
        swept_rows=(8, 4, 2, 1),
        compiles=False,
    )


def images(inputs: Inputs) -> Job:
    """Two epochs, with one tile and four questions a picture. Both train the language model alone."""
    return replace(
        reference(inputs).with_peer("TRL"),
        title="images",
        rows=_write_pictures(inputs),
        model=inputs.vision_model,
        settings=["vision.processor.do_image_splitting=false", "epochs=3"],
        flags=["--images"],
        steps=2 * IMAGE_STEPS,
        warm=1,
        swept_steps=1,
        swept_rows=(8, 4, 2, 1),
        compiles=False,
    )


def ranks(inputs: Inputs) -> Job:
    job = reference(inputs).with_peer("TRL")
    return replace(
        job, title="2 processes", settings=["data_parallel_replicate_dim=2"], settings_from="reference", ranks=2
    )


STEP_JOBS: dict[str, Callable[[Inputs], Job]] = {
    job.__name__: job for job in (reference, lora, system, dpo, grpo, ranks, hybrid, hybrid_system, experts)
}


def _with_system_prompt(job: Job) -> Job:
    prompt = _system_prompt(job.model)
    return replace(
        job.with_long_rows(), settings=[f"dataset.system_prompt={prompt}"], flags=["--system-prompt", prompt]
    )


def _write_hybrid(inputs: Inputs) -> str:
    """With the usual model's tokenizer, so that the rows are as long. It is kept, since its path keys TRL's sweep."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    layers = 12 if inputs.model == MODEL else 4
    folder = cache_folder().parent / "benchmarks" / f"qwen3_5_{layers}_layers"
    if not (folder / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(inputs.model)
        sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": layers, "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**HYBRID, **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def _system_prompt(model: str) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    rules = " ".join(f"Rule {n}. Show each step of the sum, and check it before you go on." for n in range(1, 99))
    return tokenizer.decode(tokenizer.encode(rules)[:SYSTEM_TOKENS]).strip()


def _write_pictures(inputs: Inputs) -> Path:
    """An epoch's rows, picture by picture. What the pictures show makes no difference to the work."""
    from PIL import Image, ImageDraw

    colours, rows = ("red", "green", "blue", "yellow", "purple", "orange"), []
    for number in range(IMAGE_STEPS * ROWS_PER_STEP // 4):
        colour, count, path = colours[number % len(colours)], 2 + number, inputs.scratch / f"picture{number}.jpg"
        image = Image.new("RGB", (640, 480), "white")
        for disc in range(count):
            ImageDraw.Draw(image).circle((50 + 80 * disc, 240), 30, colour)
        image.save(path)
        answers = {
            "What does the picture show?": f"It shows a row of {count} {colour} discs on a white background.",
            "How many discs are there?": f"There are {count} discs.",
            "What colour are the discs?": f"They are all {colour}.",
            "Do any of the discs touch each other?": "No, there is a small gap between each two of them.",
        }
        rows += [json.dumps({"image": str(path), "question": q, "answer": a}) for q, a in answers.items()]
    target = inputs.scratch / "pictures.jsonl"
    target.write_text("\n".join(rows) + "\n")
    return target


def _write_pairs(inputs: Inputs) -> Path:
    """The first one-turn pairs that fit the length limit whole, so that neither trainer cuts any."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(inputs.model), []
    for row in json.loads(inputs.pairs.read_text()):
        prompt = [{"role": "user", "content": row["conversations"][0]["value"]}]
        answers = {key: [{"role": "assistant", "content": row[key]["value"]}] for key in ("chosen", "rejected")}
        lengths = [len(tokenizer.apply_chat_template(prompt + each)["input_ids"]) for each in answers.values()]
        if len(row["conversations"]) == 1 and max(lengths) <= PAIR_TOKENS:
            pairs.append(json.dumps({"prompt": prompt, **answers}))
    target = inputs.scratch / "pairs.jsonl"
    target.write_text("\n".join(pairs[:PAIRS]) + "\n")
    return target
