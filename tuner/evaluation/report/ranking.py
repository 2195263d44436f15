"""A sweep's runs in the order of their validation results. Nothing here looks at the test rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tuner.evaluation.report.run_record import RunRecord, read_run
from tuner.run.output.run_folder import RunFolder
from tuner.run.output.sweep_folder import SweepFolder, SweepRun

Conditions = dict[str, Any]  # all that must be equal for two values to compare, by what a message calls it

_TOKENS = "the validation tokens (rows, tokenizer, template or mask)"
_REFERENCE_FREE = ("simpo", "orpo")
# What the validation loss of on-policy distillation depends on.
_ON_POLICY = ("grpo.loss", "grpo.beta", "grpo.temperature", "grpo.max_new_tokens", "grpo.tools", "grpo.max_turns")
_OF_A_LAUNCH = ("sync_to", "metric_logger", "max_time", "resume_from_checkpoint")
_NOT_OF_THE_ROWS = ("path", "system_prompt", "weight", "packed")  # a data section's keys; its files count by hash


class _Value(NamedTuple):
    name: str
    number: float
    export: str  # the model that it was measured on
    conditions: Conditions
    higher_is_better: bool = False


def rank_sweep(folder: SweepFolder) -> dict[str, Any]:
    """The finished runs come first, the best at the top. If they do not all compare, they come in groups that do."""
    listed = folder.read_runs()
    records = {each.name: _read(folder, each) for each in listed}
    finished = [record for record in records.values() if record.status == "finished"]
    values = _best_measure(finished)
    groups: dict[str, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(_key(value), []).append(name)

    entries = {each.name: _entry(each, records[each.name]) for each in listed}
    placed = []
    for number, names in enumerate(groups.values(), 1):
        order = {name: -values[name].number if values[name].higher_is_better else values[name].number for name in names}
        for name in sorted(names, key=order.__getitem__):
            is_alone = len(names) == 1 and len(groups) > 1
            rank = None if is_alone else 1 + sum(other < order[name] for other in order.values())
            value = values[name]
            found = {"rank": rank, "group": number, "measure": value.name, "value": value.number, "model": value.export}
            placed.append(entries.pop(name) | found)
    return {
        "path": str(folder.root),
        "ranked": len(groups) == 1,
        "note": _note(list(values.values()), _first_choices(finished)) + _other_differences(listed, finished),
        "runs": [*placed, *entries.values()],
    }


def _read(folder: SweepFolder, run: SweepRun) -> RunRecord:
    path = folder.root / run.name
    if not RunFolder(path).read_record():
        return RunRecord(run.name, str(path))
    record = read_run(path, run.name)
    # The record has no text of a recipe's own keys, which may decide its loss all the same.
    record.settings |= {key: text for key, text in run.values.items() if key.partition(".")[0] == "custom"}
    return record


def _entry(run: SweepRun, record: RunRecord) -> dict[str, Any]:
    return {
        "name": run.name,
        "path": record.path,
        "values": run.values,
        "status": "failed" if run.error and record.status != "finished" else record.status,
        "error": run.error,
        **dict.fromkeys(["rank", "group", "measure", "value", "model"]),
    }


def _best_measure(runs: Sequence[RunRecord]) -> dict[str, _Value]:
    """The first measure by which all the runs compare; or else each run's own first."""
    for measure in _MEASURES:
        values = {run.name: value for run in runs if (value := measure(run))}
        if len(values) == len(runs) and len(set(map(_key, values.values()))) == 1:
            return values
    return _first_choices(runs)


def _first_choices(runs: Sequence[RunRecord]) -> dict[str, _Value]:
    return {run.name: value for run in runs if (value := _reward(run) or _loss(run))}


def _key(value: _Value) -> str:
    return json.dumps([value.name, value.conditions], sort_keys=True)


def _differing(described: Sequence[Conditions]) -> list[str]:
    names = dict.fromkeys(name for each in described for name in each)
    return [name for name in names if any(each.get(name) != described[0].get(name) for each in described)]


def _other_differences(listed: Sequence[SweepRun], finished: Sequence[RunRecord]) -> str:
    """As when a later launch added runs with another `epochs`, which the varied values would not show."""
    expected = {*_OF_A_LAUNCH, *(key for run in listed for key in run.values)}
    keys = _differing([run.settings for run in finished])
    others = [key for key in keys if not any(f"{key}.".startswith(f"{each}.") for each in expected)]
    shown = ", ".join(others[:5]) + (", ..." if others[5:] else "")
    return f" Besides the varied keys, the runs differ in {shown}." if others else ""


def _note(used: Sequence[_Value], first_choices: Mapping[str, _Value]) -> str:
    if not used:
        return "No run has finished with a validation result, so there is no ranking."
    first = used[0]
    direction = "highest" if first.higher_is_better else "lowest"
    differing = _differing([{"their objective": value.name, **value.conditions} for value in first_choices.values()])
    kind = "rewards" if all(value.higher_is_better for value in first_choices.values()) else "losses"
    reason = f"Their {kind} do not compare, since the runs differ in {', '.join(differing)}."
    groups = len(set(map(_key, used)))
    if groups == 1:
        return f"Ranked by {first.name}, {direction} first." + (f" {reason}" if differing else "")
    opening = "The runs are not ranked." if groups == len(used) else "The runs are ranked only within each group."
    return f"{opening} {reason} To rank them by their answers to the same rows, score dataset_val with `tune eval`."


def _kept(run: RunRecord, name: str, conditions: Conditions, higher_is_better: bool = False) -> _Value | None:
    """A run that exported its best weights is judged by those."""
    for key, export in ((f"best_{name}", "best"), (name, "final")):
        if (number := run.losses.get(key)) is not None:
            return _Value(name, number, export, conditions, higher_is_better)
    return None


def _settings(run: RunRecord, *patterns: str) -> Conditions:
    return {key: value for key, value in run.settings.items() if any(fnmatchcase(key, each) for each in patterns)}


def _tokens(run: RunRecord) -> Conditions:
    return {_TOKENS: run.inputs.get("token_hashes.val")}


def _recipe(run: RunRecord) -> Conditions:
    if bundled := run.inputs.get("recipe.bundled"):
        return {"the recipe": bundled}
    return {"the recipe": run.inputs.get("recipe.code"), **_settings(run, "custom", "custom.*")}


def _reference(run: RunRecord) -> Conditions:
    """DPO's rewards, and GRPO's KL penalty, are measured from the model that the run began with."""
    in_dpo = _settings(run, "dpo.*") and run.settings.get("dpo.loss") not in _REFERENCE_FREE
    if not (in_dpo or run.settings.get("grpo.beta")):
        return {}
    start = [run.inputs.get("model.sha256"), run.inputs.get("adapter"), bool(run.settings.get("lora.quantize_base"))]
    return {"the reference model": start}


def _reward(run: RunRecord) -> _Value | None:
    """A reward judges text, so it compares on the same rows whatever their tokens."""
    sections = _settings(run, "dataset.*", "dataset_val.*")
    is_a_share = "dataset_val.fraction" in sections
    rows = {key: value for key, value in sections.items() if is_a_share or key.startswith("dataset_val.")}
    rows = {key: value for key, value in rows.items() if key.rpartition(".")[2] not in _NOT_OF_THE_ROWS}
    rows |= {k: v for k, v in run.inputs.items() if k.startswith("data.val.") and k.endswith((".xxh128", ".rows"))}
    conditions = {"the validation rows": rows, **_settings(run, "grpo.rewards", "grpo.reward_weights"), **_recipe(run)}
    return _kept(run, "val_reward", conditions, higher_is_better=True)


def _loss(run: RunRecord) -> _Value | None:
    if "val_reward" in run.losses:  # its val_loss is minus that
        return None
    objective = _settings(run, "dpo.*", "kd_ratio", *_ON_POLICY) | {"the teacher": run.inputs.get("teacher.sha256")}
    return _kept(run, "val_loss", _tokens(run) | _recipe(run) | objective | _reference(run))


def _cross_entropy(run: RunRecord) -> _Value | None:
    """The part of a distillation's loss that owes nothing to the teacher."""
    return _kept(run, "val_ce_loss", _tokens(run) | _recipe(run))


def _pairs_in_order(run: RunRecord) -> _Value | None:
    """`dpo.beta` scales the rewards, and so leaves alone which of two is larger."""
    conditions = _tokens(run) | _recipe(run) | _reference(run) | _settings(run, "dpo.loss")
    return _kept(run, "val_reward_accuracy", conditions, higher_is_better=True)


def _answers(run: RunRecord) -> _Value | None:
    evaluation = run.evaluation
    if not evaluation or evaluation["split"] != "val":
        return None
    scores = {model["label"]: model["scores"].get(evaluation["metric"], {}) for model in evaluation["models"]}
    for export in ("best", "final"):
        if (number := scores.get(export, {}).get("value")) is not None:
            return _Value(f"val_{evaluation['metric']}", number, export, {"rows": evaluation["rows_hash"]}, True)
    return None


_MEASURES: Sequence[Callable[[RunRecord], _Value | None]] = (_reward, _loss, _cross_entropy, _pairs_in_order, _answers)
