"""tune against TRL, torchtune and an earlier release of its own, job by job.

    python benchmarks/speed.py GSM8K_TRAIN_JSONL DPO_EN_DEMO_JSON --torchtune PYTHON [--jobs reference,lora]

A job's figures replace those in docs/performance.md if it ran the usual model against both peers. It needs Linux, and
about 18 GiB, because the contenders are in memory together (23 GiB for `experts`). A job's first run on a machine also
sweeps the peers' settings and compiles them. Both are kept in tune's cache folder, under benchmarks/.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import EXPERTS_MODEL, MODEL, STEPS, VISION_MODEL, WARM_STEPS, Line, matmul_rate, processor
from jobs import COLD, IMAGE_STEPS, STEP_JOBS, THREADS, Inputs, Job, Setting, reference
from jobs import images as images_job
from peer_cache import Peer
from race import Runner, race
from speed_page import Result, record

_SCALE_ROWS = 2  # a step: the shorter it is, the more any cost that grows with the run shows
_LEAN = ("enable_activation_checkpointing=true", "batch_size=1", "compile=false")


def sweep(job: Job, peer: str) -> dict[str, object]:
    """First the rows at a time, then whether to compile. A step has only the most rows that are tried at a time."""
    warm = WARM_STEPS if job.compiles else 1
    short = replace(job, steps=warm + job.swept_steps, warm=warm, rows_per_step=job.swept_rows[0])

    @cache
    def seconds(setting: Setting) -> float:
        runner = short.theirs(setting)
        runner.run()
        # The median, so that a step which compiles again does not count against compiling.
        return statistics.median(runner.timed())

    best = _best_rows([Setting(peer, rows) for rows in job.swept_rows], seconds)
    if job.compiles:
        best = min(best, replace(best, compiled=True), key=seconds)
    return asdict(best)


def sweep_with_sampling(job: Job, peer: str) -> dict[str, object]:
    """First the completions at a time, then the sampler. Steps are long, so each setting gets one, by its own clock."""

    @cache
    def first_step(setting: Setting) -> Line:
        (line,) = replace(job, steps=1).theirs(setting).run().lines
        print(f"    {line}", file=sys.stderr)
        return line

    def training_seconds(setting: Setting) -> float:
        return first_step(setting)["step_time_s"] - first_step(setting)["sampling_time_s"]

    best = _best_rows([Setting(peer, rows) for rows in job.swept_rows], training_seconds)
    samplers = (replace(best, sampler=name) for name in ("", "static-cache", "continuous-batching"))
    return asdict(max(samplers, key=lambda each: first_step(each)["tokens"] / first_step(each)["sampling_time_s"]))


def _best_rows(settings: list[Setting], seconds: Callable[[Setting], float]) -> Setting:
    """From the most rows at a time to the fewest, until it gets slower."""
    best, *fewer_rows = settings
    for setting in fewer_rows:
        if seconds(setting) > seconds(best):
            break
        best = setting
    return best


def best_settings(job: Job, inputs: Inputs) -> list[Setting]:
    swept = STEP_JOBS[job.settings_from](inputs) if job.settings_from else job
    key, search = f"{swept.title}: {swept.model}", sweep_with_sampling if job.samples else sweep
    best = [Setting(**peer.best_setting(key, partial(search, swept, name))) for name, peer in job.peers.items()]
    return [replace(setting, rows=1) for setting in best] if job.long_rows else best


def figures(runner: Runner, samples: bool = False) -> dict[str, float]:
    found = {"seconds": round(runner.seconds(), 2), "gib": round(runner.peak_gib(), 2)}
    if samples:
        found["tokens_per_second"] = round(runner.tokens_per_second(), 1)
    return found


def against_peers(job: Job, settings: list[Setting]) -> Result:
    ours, theirs, rates = job.ours(), [job.theirs(setting) for setting in settings], []
    if job.fits_together:
        race([ours, *theirs], between=lambda: rates.append(matmul_rate(THREADS)))
    else:
        for runner in [ours, *theirs, ours]:  # tune runs twice, so that a steady drift cancels
            runner.run()
            rates.append(matmul_rate(THREADS))
    if any(line.get("no_signal_share") for run in ours.runs for line in run.lines):
        raise RuntimeError("A group's rewards were all alike, so tune skipped training that its peer did not.")
    return {
        "title": job.title,
        "tune": figures(ours, job.samples),
        "peers": {runner.name: figures(runner, job.samples) for runner in theirs},
        **({} if job.samples else {"flops": ours.flops() * job.ranks, "peak": max(rates)}),  # sampling isn't counted
    }


def against_baseline(job: Job, checkout: Path) -> Result:
    """In a race of its own, which needs less memory than one with the peers too."""
    ours, earlier = job.ours(), job.ours(name="the baseline", checkout=checkout)
    race([ours, earlier])
    return {
        "tune": figures(ours),
        "earlier": figures(earlier),
        "ratio": round(earlier.seconds() / ours.seconds(), 3),
        "loss_difference": ours.loss_difference(earlier),
    }


def step_job(name: str, inputs: Inputs, baseline: Path | None) -> Result:
    job, result = STEP_JOBS[name](inputs), {}
    if job.peers:
        result |= against_peers(job, best_settings(job, inputs))
    if baseline and name not in ("experts", "grpo"):  # the first release had no LoRA on experts, and no GRPO
        result["baseline"] = against_baseline(job, baseline)
    return result


def allocator(inputs: Inputs) -> Result:
    """The reference job, where the peers too keep the memory that they free."""
    job = replace(reference(inputs), steps=WARM_STEPS + 2)
    return against_peers(job, [replace(setting, our_allocator=True) for setting in best_settings(job, inputs)])


def start(inputs: Inputs) -> Result:
    """A whole epoch of the whole file is asked for, and tune has its defaults. Compiling would only delay the peers."""
    job = replace(reference(inputs), rows=inputs.gsm8k, variables=COLD, steps=1)
    runners = [job.ours("compile=auto"), *(job.theirs(Setting(peer)) for peer in job.peers)]
    for runner in runners + runners[::-1]:
        runner.run()
    means = {each.name: {"seconds": round(statistics.mean(run.ends[0] for run in each.runs), 2)} for each in runners}
    return {"title": "from the command to the end of step 1", "tune": means.pop("tune"), "peers": means}


def scale(inputs: Inputs) -> Result:
    """All three time the same rows. The long run has first trained on nine times as many others."""
    lines = inputs.gsm8k.read_text().splitlines(keepends=True)
    timed = STEPS * _SCALE_ROWS
    files = {
        "GSM8K, steps 3 to 6": lines,
        "ten times the rows": lines * 10,
        "ten times the steps": lines[timed : 10 * timed] + lines,
    }
    job, runners = reference(inputs), []
    for number, (name, rows) in enumerate(files.items()):
        (path := inputs.scratch / f"scale{number}.jsonl").write_text("".join(rows))
        runners.append(replace(job, rows=path).ours(f"global_batch_size={_SCALE_ROWS}", name=name))
    runners[-1].steps += 9 * STEPS
    runners[-1].warm += 9 * STEPS
    race(runners)
    return {"runs": {runner.name: figures(runner) for runner in runners}}


def lean(inputs: Inputs) -> Result:
    """The peak comes in step 2, the first with both optimizer state and gradients."""
    job = replace(reference(inputs), flags=["--checkpointing"], steps=3, warm=1)
    runners = [job.ours(*_LEAN), *(job.theirs(Setting(peer)) for peer in job.peers)]
    race(runners)
    return {"runs": {runner.name.split(",")[0]: figures(runner) for runner in runners}}


def images(inputs: Inputs) -> Result:
    """One race, timed epoch by epoch. tune starts with no features in its cache, and step 1 is not timed."""
    job = images_job(inputs)
    ours, theirs = job.ours(), [job.theirs(setting) for setting in best_settings(job, inputs)]
    race([ours, *theirs])

    def epoch(title: str, steps: slice) -> Result:
        def of(runner: Runner) -> dict[str, float]:
            return figures(runner) | {"seconds": round(statistics.mean(runner.timed()[steps]), 2)}

        return {"title": title, "tune": of(ours), "peers": {runner.name: of(runner) for runner in theirs}}

    first = IMAGE_STEPS - job.warm
    return {"races": [epoch("images, first epoch", slice(first)), epoch("images, a later epoch", slice(first, None))]}


OTHER_JOBS: dict[str, Callable[[Inputs], Result]] = {
    job.__name__: job for job in (allocator, images, start, scale, lean)
}


def parse_arguments() -> argparse.Namespace:
    jobs = [*STEP_JOBS, *OTHER_JOBS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("pairs", type=Path)
    against = parser.add_mutually_exclusive_group(required=True)
    against.add_argument("--torchtune", metavar="PYTHON", type=Path, help="an interpreter that has torchtune 0.6.1")
    against.add_argument("--no-peers", action="store_true", help="race only the baseline")
    parser.add_argument("--baseline", metavar="PATH", type=Path, help="a checkout of an earlier release, to race too")
    parser.add_argument("--model", metavar="PATH", type=Path, help="a cut-down SmolLM2, to try the script quickly")
    parser.add_argument("--experts-model", metavar="PATH", type=Path, help="likewise, a tiny model with experts")
    parser.add_argument("--vision-model", metavar="PATH", type=Path, help="likewise, a tiny SmolVLM")
    parser.add_argument("--jobs", default=",".join(jobs), help="the others keep their recorded figures")
    args = parser.parse_args()
    if unknown := set(args.jobs.split(",")) - set(jobs):
        parser.error(f"there is no job {unknown.pop()}. The jobs are {', '.join(jobs)}.")
    if args.no_peers and not args.baseline:
        parser.error("--no-peers leaves nobody to race. Add --baseline.")
    if args.baseline and not (args.baseline / "tuner").is_dir():
        parser.error(f"--baseline is {args.baseline}, which has no folder tuner. Name the root of a checkout.")
    return args


def main() -> None:
    args = parse_arguments()
    # Not resolved: a virtual environment's interpreter is a link.
    pythons = {} if args.no_peers else {"TRL": sys.executable, "torchtune": str(args.torchtune.absolute())}
    peers = {name: Peer(name, python) for name, python in pythons.items()}
    model, baseline = str(args.model.resolve()) if args.model else MODEL, args.baseline and args.baseline.resolve()
    experts_model = str(args.experts_model.resolve()) if args.experts_model else EXPERTS_MODEL
    vision_model = str(args.vision_model.resolve()) if args.vision_model else VISION_MODEL
    with TemporaryDirectory() as scratch:
        inputs = Inputs(
            args.gsm8k.resolve(), args.pairs.resolve(), Path(scratch), peers, model, experts_model, vision_model
        )
        for name in args.jobs.split(","):
            print(name, file=sys.stderr)
            result = OTHER_JOBS[name](inputs) if name in OTHER_JOBS else step_job(name, inputs, baseline)
            print(json.dumps({name: result}), flush=True)
            if peers and not (args.model or args.experts_model or args.vision_model):
                record(name, result | {"processor": processor()})


if __name__ == "__main__":
    main()
