"""Runs at a URL, such as their `sync_to`. The few small files that a report reads are copied to a scratch folder."""

import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.config.urls import is_url, without_credentials
from tuner.core.store import Store, is_inside
from tuner.errors import UserError
from tuner.evaluation.report.comparison import compare
from tuner.run.mirror.contents import FINAL, RECORD, SUMMARY
from tuner.run.output.sweep_folder import SweepFolder

_READ = (RECORD, SUMMARY, "config.yaml")
_READ_LOGS = ("metrics.jsonl", "rollouts.jsonl")


def compare_anywhere(runs: Sequence[str]) -> dict[str, Any]:
    """As `compare`, for paths and URLs. A URL that holds runs, as a sweep's does, stands for all of them."""
    with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
        urls: dict[str, str] = {}  # by the path of the copy
        folders = []
        for run in runs:
            folders += _copies(run, Path(scratch), urls) if is_url(run) else [Path(run).expanduser()]
        with _naming(urls):
            report = compare(folders)
    for each in [*report["runs"], *report["sweeps"], *(run for sweep in report["sweeps"] for run in sweep["runs"])]:
        each["path"] = urls.get(each["path"], each["path"])
    return report


@contextmanager
def _naming(urls: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error)
        for copy, url in urls.items():
            message = message.replace(copy, url)
        raise UserError(message) from None


def _copies(url: str, scratch: Path, urls: dict[str, str]) -> list[Path]:
    store = Store(url, f"A run is {without_credentials(url)}")
    with store.explained("read"):
        names = store.names_in()
        inner = [""] if RECORD in names else [name for name in names if RECORD in store.names_in(name)]
        if not inner:
            raise UserError(f"{store.described}, which holds no run.\nGive the sync_to of `tune run` or `tune sweep`.")

        def copy_of(name: str) -> Path:
            shown = f"{store.shown}/{name}".rstrip("/")
            # Named as the URL is, since the report names a run by the last parts of its path.
            copy = scratch.joinpath(*filter(is_inside, shown.replace(":", "").split("/")))
            urls[str(copy)] = shown
            return copy

        for name in inner:
            _copy_run(store, name, copy_of(name))
        sweep = SweepFolder(copy_of(""))
        if sweep.record.name in names:
            store.download(sweep.record.name, sweep.record)
    with _naming(urls):
        listed = [each.name for each in sweep.read_runs()]
    copies = {name: copy_of(name) for name in [*inner, *listed]}  # one that has not started is shown by its URL too
    unlisted = [copy for name, copy in copies.items() if name not in listed]
    return [sweep.root, *unlisted] if listed else unlisted


def _copy_run(store: Store, run: str, copy: Path) -> None:
    def within(name: str) -> str:
        return posixpath.join(run, name)

    present = store.names_in(run)
    names = [name for name in _READ if name in present]
    names += [f"logs/{name}" for name in store.names_in(within("logs")) if name in _READ_LOGS]
    names += [name.removeprefix(within("")) for name in store.files_under(within("eval"))]
    for name in names:
        store.download(within(name), copy / name)
    if FINAL in present:  # the report only asks whether there is one
        (copy / FINAL).mkdir(exist_ok=True)
