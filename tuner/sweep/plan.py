"""A sweep's runs as jobs, with every check that needs neither torch nor the data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.config.layers import apply_value
from tuner.config.loader import config_of
from tuner.config.schema import Config
from tuner.config.tree import Node
from tuner.core.terminal import printable
from tuner.errors import UserError
from tuner.launch.console import without_notices
from tuner.launch.job import check_quietly
from tuner.launch.job_folder import JobRequest
from tuner.launch.torchrun import world_size_of
from tuner.run.output.run_folder import RunFolder
from tuner.run.output.sweep_folder import SweepFolder, SweepRun
from tuner.sweep.combinations import combinations

ReadJob = Callable[[Sequence[str]], JobRequest]  # the command's job, with further overrides


@dataclass(frozen=True)
class PlannedRun:
    entry: SweepRun
    request: JobRequest
    cfg: Config


def plan_sweep(read_job: ReadJob, varied: Mapping[str, Sequence[str]]) -> tuple[SweepFolder, list[PlannedRun]]:
    """Nothing is written."""
    first = {key: values[0] for key, values in varied.items()}
    with naming(first):
        cfg = _config(read_job(_overrides(first)))
    folder = SweepFolder(cfg.output_path)
    runs = []
    for entry in combinations(varied, folder.read_runs()):
        with naming(entry.values):
            request = read_job(_overrides(entry.values))
            _check(_config(request), folder)
            request = replace(request, tree=_in_subfolder(request.tree, entry.name), must_train=True)
            request = replace(request, recipe=check_quietly(request))
            runs.append(PlannedRun(entry, request, _config(request)))
    _check_folder(cfg, folder, [run.entry.name for run in runs])
    return folder, runs


@contextmanager
def naming(values: Mapping[str, str]) -> Iterator[None]:
    """Adds to a refusal which combination it is about."""
    try:
        yield
    except UserError as error:
        combination = printable(" ".join(_overrides(values)))
        raise UserError(f"{error}\nThat is for the combination {combination}. No run was started.") from None


def _overrides(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={text}" for key, text in values.items()]


def _config(request: JobRequest) -> Config:
    with without_notices():
        return config_of(request.tree, world_size_of(request.flags))


def _check(cfg: Config, folder: SweepFolder) -> None:
    if not cfg.dataset_val:
        raise UserError(
            "A sweep ranks its runs by validation, and dataset_val is not set.\n"
            "Add dataset_val.fraction=0.1, or dataset_val.path=FILE. The test rows must not choose a run, or its test "
            "score would be too good."
        )
    if cfg.output_path != folder.root:
        raise UserError(
            f"{cfg.describe('output_dir')}, which depends on a varied key.\n"
            "Set it to one folder. Each run gets a subfolder of it."
        )


def _in_subfolder(tree: Node, name: str) -> Node:
    """The name is added to the text as it was written, so that a reference to the environment stays one."""
    tree = deepcopy(tree)
    logger = tree.value["metric_logger"].value if "metric_logger" in tree.value else None
    places = {key: tree.value.get(key) for key in ("output_dir", "sync_to")}
    places["metric_logger.run_name"] = logger.get("run_name") if isinstance(logger, dict) else None
    for key, node in places.items():
        if node is not None and node.value is not None and "${output_dir}" not in node.text:
            apply_value(tree, key, f"{node.text.rstrip('/')}/{name}", node.origin)
    return tree


def _check_folder(cfg: Config, folder: SweepFolder, names: Sequence[str]) -> None:
    if folder.exists() or not folder.root.is_dir():
        return
    if RunFolder(folder.root).read_record():
        raise UserError(
            f"{cfg.describe('output_dir')}, which holds a run.\nSet output_dir to a new folder for the sweep."
        )

    def is_foreign(path: Path) -> bool:
        return path.name not in (*names, folder.report.name, "lost+found") and not path.name.startswith(".")

    if foreign := sorted(path.name for path in folder.root.iterdir() if is_foreign(path)):
        shown = printable(", ".join(foreign[:3])) + (", ..." if len(foreign) > 3 else "")
        raise UserError(
            f"{cfg.describe('output_dir')}, which holds other files ({shown}).\n"
            "Set output_dir to a new or empty folder."
        )
