"""The tests that need a GPU, in several processes at once."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.gpu.results import ROOT, Finding
from benchmarks.gpu.workspace import Workspace, require

_MAX_PROCESSES = 10


def gpu_tests(workspace: Workspace) -> Finding:
    """Every tests/**/test_cuda*.py. On CPU they skip themselves, which still shows that they can be collected."""
    count = min(_MAX_PROCESSES, os.cpu_count() or 1) if workspace.device == "cuda" else 1
    with ThreadPoolExecutor(count) as pool:
        shares = list(pool.map(lambda index: workspace.call(_run_share, index, count, workspace.device), range(count)))
    outcomes = {test: outcome for share in shares for test, outcome in share.items()}
    counts = Counter(outcomes.values())
    summary = ", ".join(f"{number} {outcome}" for outcome, number in sorted(counts.items()))
    failed = [test for test, outcome in outcomes.items() if outcome == "failed"]
    require(not failed, f"{summary}: {', '.join(failed)}")
    require(counts["passed" if workspace.device == "cuda" else "skipped"] > 0, "no test ran")
    return Finding(summary, dict(counts))


class _Share:
    """A pytest plugin that keeps every `count`-th test, and notes how each ends."""

    def __init__(self, index: int, count: int) -> None:
        self._own = slice(index, None, count)
        self.outcomes: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = items[self._own]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome


def _run_share(index: int, count: int, device: str) -> dict[str, str]:
    import pytest

    os.chdir(ROOT)
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    files, share = sorted(map(str, ROOT.glob("tests/**/test_cuda*.py"))), _Share(index, count)
    status = pytest.main([*files, "--slow", "-v", "--tb=short", "-p", "no:cacheprovider"], plugins=[share])
    require(status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), f"pytest ended with {status!r}")
    return share.outcomes
