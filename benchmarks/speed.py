"""tune against TRL and torchtune, job by job. It rewrites the tables and the chart of docs/performance.md.

    python benchmarks/speed.py GSM8K_TRAIN_JSONL DPO_EN_DEMO_JSON --torchtune PYTHON [--jobs reference,lora]

PYTHON is an interpreter that has torchtune 0.6.1. It needs Linux, about 8 GiB, and up to three hours on two cores.
"""

import argparse
import statistics
import sys
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import ROWS_PER_STEP, STEPS, WARM_STEPS, matmul_rate
from jobs import COLD, THREADS, Job, Setting, step_jobs, write_pairs
from race import Runner, race
from speed_page import Result, record, recorded

JOBS = ("reference", "lora", "system", "dpo", "ranks", "start", "scale", "lean")
_SCALE_ROWS = 2  # a step: the shorter it is, the more any cost that grows with the run shows
_LEAN = ("enable_activation_checkpointing=true", "batch_size=1", "compile=false")


def best_setting(job: Job, peer: str) -> Setting:
    """First the rows at a time, then whether to compile. Steps are cut to one or two micro-batches here."""
    short = replace(job, steps=WARM_STEPS + job.swept_steps, warm=WARM_STEPS)

    @cache
    def seconds(setting: Setting) -> float:
        runner = short.theirs(setting, rows_per_step=1 if job.long_rows else 2)
        runner.run()
        # The median, so that a step which compiles again does not count against compiling.
        return statistics.median(runner.timed())

    best = Setting(peer) if job.long_rows else min(Setting(peer, 1), Setting(peer, 2), key=seconds)
    return min(best, replace(best, compiled=True), key=seconds)


def settings_for(job: Job) -> list[Setting]:
    if not job.same_model:
        return [best_setting(job, peer) for peer in job.pythons]
    swept = [Setting(**each) for each in recorded()["reference"]["settings"] if each["peer"] in job.pythons]
    return [replace(setting, rows=1) if job.long_rows else setting for setting in swept]


def figures(runner: Runner) -> dict[str, float]:
    return {"seconds": round(runner.seconds(), 2), "gib": round(runner.peak_gib(), 2)}


def against_peers(job: Job, with_our_allocator: bool) -> Result:
    best = settings_for(job)
    aside = [replace(setting, our_allocator=True) for setting in best] if with_our_allocator else []
    ours, rates = job.ours(), []
    theirs = [job.theirs(setting) for setting in best]
    race([ours, *theirs], between=lambda: rates.append(matmul_rate(THREADS)))
    result = {
        "title": job.title,
        "tune": figures(ours),
        "peers": {runner.name: figures(runner) for runner in theirs},
        "settings": list(map(asdict, best)),
        "flops": ours.flops() * job.ranks,
        "peak": max(rates),
    }
    if aside:
        job = replace(job, steps=WARM_STEPS + 2)
        again, theirs = job.ours(), [job.theirs(setting) for setting in aside]
        race([again, *theirs])
        result["aside"] = {"tune": figures(again), "peers": {runner.name: figures(runner) for runner in theirs}}
    return result


def start(job: Job) -> Result:
    """A whole epoch of the whole file is asked for, and tune has its defaults. Compiling would only delay the peers."""
    job = replace(job, variables=COLD, steps=1)
    runners = [job.ours("compile=auto"), *(job.theirs(Setting(peer)) for peer in job.pythons)]
    for runner in runners + runners[::-1]:
        runner.run()
    means = {each.name: {"seconds": round(statistics.mean(run.ends[0] for run in each.runs), 2)} for each in runners}
    return {"title": "from the command to the end of step 1", "tune": means.pop("tune"), "peers": means}


def scale(job: Job, gsm8k: Path, folder: Path) -> Result:
    """All three time the same rows. The long run has first trained on nine times as many others."""
    lines = gsm8k.read_text().splitlines(keepends=True)
    timed = STEPS * _SCALE_ROWS
    files = {
        "GSM8K, steps 3 to 6": lines,
        "ten times the rows": lines * 10,
        "ten times the steps": lines[timed : 10 * timed] + lines,
    }
    runners = []
    for number, (name, rows) in enumerate(files.items()):
        (path := folder / f"scale{number}.jsonl").write_text("".join(rows))
        runners.append(replace(job, rows=path).ours(f"global_batch_size={_SCALE_ROWS}", name=name))
    runners[-1].steps += 9 * STEPS
    runners[-1].warm += 9 * STEPS
    race(runners)
    return {"runs": {runner.name: figures(runner) for runner in runners}}


def lean(job: Job) -> Result:
    """The peak comes in step 2, the first with both optimizer state and gradients."""
    job = replace(job, flags=["--checkpointing"], steps=3, warm=1)
    runners = [job.ours(*_LEAN), *(job.theirs(Setting(peer)) for peer in job.pythons)]
    race(runners)
    return {"runs": {runner.name.split(",")[0]: figures(runner) for runner in runners}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--torchtune", metavar="PYTHON", required=True)
    parser.add_argument("--jobs", default=",".join(JOBS), help="the others keep their recorded figures")
    args = parser.parse_args()
    if unknown := set(args.jobs.split(",")) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}. The jobs are {', '.join(JOBS)}.")
    with TemporaryDirectory() as held:
        folder, rows = Path(held), Path(held, "rows.jsonl")
        rows.write_text("".join(args.gsm8k.read_text().splitlines(keepends=True)[: (STEPS + 1) * ROWS_PER_STEP]))
        jobs = step_jobs(rows, write_pairs(args.pairs, folder / "pairs.jsonl"), args.torchtune)
        others = {
            "start": lambda: start(replace(jobs["reference"], rows=args.gsm8k)),
            "scale": lambda: scale(jobs["reference"], args.gsm8k, folder),
            "lean": lambda: lean(jobs["reference"]),
        }
        for name in args.jobs.split(","):
            print(name, file=sys.stderr)
            record(name, others[name]() if name in others else against_peers(jobs[name], name == "reference"))


if __name__ == "__main__":
    main()
