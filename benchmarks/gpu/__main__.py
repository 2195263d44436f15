"""Prove this machine's GPUs, with no network: the whole recipe, the GPU tests, plans, layouts and speed.

python -m benchmarks.gpu                          # everything
python -m benchmarks.gpu recipe plan/lora         # a part, and one case of another
python -m benchmarks.gpu --device cpu             # a few cases on tiny models, to keep this code working
python -m benchmarks.gpu --record results.json    # put a run's results into docs/performance.md
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu import results
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.scheduler import Case, run_cases
from benchmarks.gpu.workspace import Workspace, describe_machine


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="PART[/CASE]", help=", ".join(case.name for case in CASES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="where each run gets a folder (runs/gpu)")
    parser.add_argument("--minutes", type=float, default=7.75, help="what is unfinished by then is stopped (7.75)")
    parser.add_argument("--record", type=Path, metavar="FILE", help="run nothing, and add these results to the docs")
    args = parser.parse_args()
    if args.record:
        results.record(args.record)
        return 0
    if unknown := [word for word in args.only if not any(_is_named(case, word) for case in CASES)]:
        parser.error(f"there is no part or case {unknown[0]}. --help lists them.")
    if args.only:
        cases = [case for case in CASES if any(_is_named(case, word) for word in args.only)]
    else:
        cases = [case for case in CASES if args.device == "cuda" or case.in_cpu_mode]

    out = args.out.resolve() / time.strftime("%Y%m%d-%H%M%S")
    out.mkdir(parents=True)
    with TemporaryDirectory(prefix="tune-gpu-") as scratch:
        workspace = Workspace(args.device, Path(scratch), out / "machine.log", started + 60 * args.minutes)
        try:
            machine = workspace.call(describe_machine, args.device)
        except RuntimeError as error:
            parser.exit(2, f"error: {error}\n")
        report = results.Report(out / "results.json", machine)
        run_cases(cases, workspace, machine, report.add)
    print(f"\n{results.table(report.rows)}\n\nThe results and each case's log are in {out}.")
    return 0 if report.passed else 1


def _is_named(case: Case, word: str) -> bool:
    return word in (case.name, case.name.partition("/")[0])


if __name__ == "__main__":
    sys.exit(main())
