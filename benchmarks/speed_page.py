"""The speed benchmark's results, kept in docs/speed.json, as the tables and the chart of docs/performance.md."""

import json
from pathlib import Path
from typing import Any

from harness import table
from jobs import STEP_JOBS

Result = dict[str, Any]
DOCS = Path(__file__).parents[1] / "docs"
_KEPT = DOCS / "speed.json"
_RACES = (*STEP_JOBS, "images", "start")


def recorded() -> dict[str, Result]:
    return json.loads(_KEPT.read_text()) if _KEPT.exists() else {}


def record(name: str, result: Result) -> None:
    results = recorded() | {name: result}
    _KEPT.write_text(json.dumps(results, indent=1) + "\n")
    write_page(results)


def write_page(results: dict[str, Result]) -> None:
    jobs = [results[name] for name in _RACES if name in results]
    races = [job | race for job in jobs for race in job.get("races", [{}])]
    tables = {"speed": _races(races)} | {name: _runs(results[name]) for name in ("scale", "lean") if name in results}
    if "allocator" in results:
        tables["allocator"] = _races([results["allocator"]])
    page = (DOCS / "performance.md").read_text()
    for name, text in tables.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        page = f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}"
    (DOCS / "performance.md").write_text(page)
    _chart(races)


def _ratio(result: Result) -> float:
    if "tokens_per_second" in result["tune"]:
        return result["tune"]["tokens_per_second"] / max(peer["tokens_per_second"] for peer in result["peers"].values())
    return min(peer["seconds"] for peer in result["peers"].values()) / result["tune"]["seconds"]


def _races(results: list[Result]) -> str:
    rows = []
    for result in results:
        ours, share = result["tune"], ""
        if "peak" in result:
            share = f"{result['flops'] / ours['seconds'] / result['peak']:.0%} of {result['peak'] / 1e9:.0f} GFLOP/s"
        title = f"{result['title']} ({result['processor']})"
        rows.append((title, "tune", *_cells(ours), f"**{_ratio(result):.2f}×**", share))  # noqa: RUF001
        rows += [("", name, *_cells(peer), "", "") for name, peer in result["peers"].items()]
        if baseline := result.get("baseline"):
            name = f"the earlier release, which took {baseline['ratio']:.2f}× tune's time in a race of the two"  # noqa: RUF001
            rows.append(("", name, *_cells(baseline["earlier"]), "", ""))
    columns = 6 if any("peak" in result for result in results) else 5
    header = ["job", "trainer", "seconds", "peak GiB", "against the faster peer", "share of matmul peak"]
    return table(header[:columns], [row[:columns] for row in rows])


def _runs(result: Result) -> str:
    return table(["run", "seconds a step", "peak GiB"], [(name, *_cells(run)) for name, run in result["runs"].items()])


def _cells(run: dict[str, float]) -> tuple[str, str]:
    seconds = f"{run['seconds']:.1f}"
    if "tokens_per_second" in run:
        seconds += f": {run['tokens_per_second']:.0f} tokens a second"
    return seconds, f"{run['gib']:.2f}" if "gib" in run else ""


def _chart(results: list[Result]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.9 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([result["title"] for result in results], list(map(_ratio, results)), color="#3b6ea5")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="#222222", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("tune's speed, as a multiple of the faster peer's")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tune"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
