"""A copy of `sweep.json` beside the runs' mirrors, from which `tune report URL` ranks them."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tuner.config.urls import without_credentials
from tuner.core.store import Store
from tuner.errors import UserError
from tuner.run.output.sweep_folder import SweepFolder, SweepRun
from tuner.sweep.plan import PlannedRun

log = logging.getLogger("tuner")


def common_mirror(runs: Sequence[PlannedRun]) -> str | None:
    """The place in which each run's mirror is the subfolder of its name, if there is one."""
    places = {(run.cfg.sync_to or "").rstrip("/").rpartition("/") for run in runs}
    parents = {parent for parent, _, _ in places}
    is_common = len(parents) == 1 and {name for _, _, name in places} == {run.entry.name for run in runs}
    return parents.pop() if is_common else None


def upload_list(url: str, runs: Sequence[SweepRun]) -> None:
    """A failure only warns: no run needs the list to continue, and the next launch sends it again."""
    try:
        store = Store(url, f"The sweep's mirror is {without_credentials(url)}")
        with store.explained("written to"), tempfile.TemporaryDirectory(prefix="tune-") as scratch:
            copy = SweepFolder(Path(scratch))
            name, present = copy.record.name, store.names_in()
            if name in present and store.size(name):  # a kill can leave an empty one on a file system
                store.download(name, copy.record)
                if not copy.is_readable():
                    raise UserError(f"{store.described}, whose {name} is not one that this version of tune wrote.")
            # A machine that began with an empty disk does not know the runs of earlier launches.
            earlier = {each.name: each for each in copy.read_runs() if each.name in present}
            copy.write_runs((earlier | {each.name: each for each in runs}).values())
            store.upload(copy.record, name)
    except UserError as error:
        log.warning("%s", f"{error}\nThe list of runs was not sent, so `tune report` may not rank them there.")
