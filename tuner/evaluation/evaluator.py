"""`tune eval`: each model answers the held-out rows, and the answers are scored and written."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.config.schema import Config
from tuner.core import atomic_files, ranks
from tuner.data.notes import RowError, counted, printable
from tuner.errors import RunError, UserError
from tuner.evaluation.questions import Question, hash_of, held_out_split, read_questions
from tuner.evaluation.results import Scored, check_place, write_results
from tuner.evaluation.scorers import Scorer
from tuner.evaluation.settings_check import check_against_run
from tuner.generation.prompt import Prompt, with_system
from tuner.inference.generator import Answer, as_asked, configured_system_prompt, open_generator
from tuner.inference.generator_source import GeneratorSource, about, find_named
from tuner.run.output.run_folder import STAMP, RunFolder

log = logging.getLogger("tuner")
_FEWEST_NEW_TOKENS = 64


class _Posed(NamedTuple):
    """A question as one model is asked it."""

    prompt: Prompt
    expected: str


def evaluate(cfg: Config, names: Sequence[str], gated: bool) -> tuple[dict[str, Any], list[Scored]] | None:
    """Call it on all ranks. Rank 0 gets what eval/scores.json now holds, and each model's predictions."""
    split, folder = held_out_split(cfg), RunFolder(Path(cfg.output_dir).expanduser())
    labelled = ranks.on_rank_zero(lambda: _choose_models(cfg, folder, names, gated))
    ranks.on_rank_zero(lambda: check_against_run(cfg, folder, split, list(labelled.values())))
    stamp = atomic_files.read_json(folder.final / STAMP)
    flags = {label: "model.path" if label == "base" else "--model" for label in labelled}
    models = {label: find_named(cfg, name, flags[label], fair=True) for label, name in labelled.items()}
    scorers: list[Scorer] = []  # the user's function stays on rank 0

    def prepare() -> tuple[list[Question], dict[str, list[_Posed]]]:
        questions, posed = _pose_all(cfg, read_questions(cfg), models)
        scorers.append(Scorer(cfg, questions, [each.expected for each in next(iter(posed.values()))]))
        check_place(cfg, folder, [model.source.folder for model in models.values()])
        return questions, posed

    questions, posed = ranks.on_rank_zero(prepare)
    results: list[Scored] = []

    def score(label: str, answers: Sequence[Answer]) -> None:
        predictions = [_prediction(scorers[0], *each) for each in zip(questions, posed[label], answers, strict=True)]
        results.append(Scored(labelled[label], label, predictions))

    for label, model in models.items():
        log.info("%s", printable(f"{label}: {model.name} answers {counted(len(questions), 'row')} of dataset_{split}."))
        with about(flags[label]):
            answers = _answers(cfg, model, posed[label])
        gc.collect()  # modules refer to each other, and the next model needs their memory
        ranks.on_rank_zero(lambda: score(label, answers))  # noqa: B023
    if ranks.rank() > 0:
        return None
    if "final" in labelled and atomic_files.read_json(folder.final / STAMP) != stamp:
        raise RunError(f"a run replaced {folder.final} while it was being scored. Run this command again.")
    return write_results(folder, split, hash_of(questions), scorers[0].metric, results), results


def check_threshold(evaluation: dict[str, Any], least: float) -> None:
    """The base is there to compare with, so it counts only when it is alone."""
    metric, models = evaluation["metric"], evaluation["models"]
    for model in [each for each in models if each["label"] != "base"] or models:
        value = model["scores"].get(metric, {}).get("value")
        if value is None or value < least:
            found = f"has no {metric}" if value is None else f"has {metric} {value:.4g}"
            raise RunError(printable(f"{model['model']} {found}, and --fail-below is {least:g}."))


def _answers(cfg: Config, model: GeneratorSource, posed: Sequence[_Posed]) -> list[Answer]:
    longest = max(len(model.encoder.encode(each.expected)) for each in posed)
    with open_generator(model) as generator:
        return generator.answer(
            [each.prompt for each in posed], cfg.max_new_tokens or max(_FEWEST_NEW_TOKENS, 2 * longest)
        )


def _prediction(scorer: Scorer, question: Question, posed: _Posed, answer: Answer) -> dict[str, Any]:
    scores = scorer.score(question, posed.expected, answer.text)
    return {
        "row": question.prompt.row,
        "prompt": posed.prompt.messages,
        **({"tools": posed.prompt.tools} if posed.prompt.tools else {}),
        "expected": posed.expected,
        "answer": answer.text.strip(),
        "correct": scores.get(scorer.metric, scores["exact_match"]) >= 1,
        "scores": scores,
        "cut_off": answer.cut_off,
    }


def _choose_models(cfg: Config, folder: RunFolder, names: Sequence[str], gated: bool) -> dict[str, str]:
    """Each model's path or id, by its label."""
    words = {"base": cfg.model.path, "final": str(folder.final), "best": str(folder.best)}
    if not names and not folder.final.is_dir():
        missing = f"{cfg.describe('output_dir')}, which has no final/"
        if gated:
            raise UserError(f"{missing} for --fail-below to judge.\nFinish the run, or name a model with --model.")
        log.warning(f"{missing} yet, so only the base model is scored.")
        names = ["base"]
    labelled: dict[str, str] = {}
    for given in names or ["base", "final"]:
        name = words[given] if given in words and not (names and Path(given).exists()) else given
        if name != given and given != "base" and not Path(name).is_dir():
            raise UserError(f"--model is {given}, but there is no {name}.")
        place = Path(name).expanduser().resolve()
        label = next((word for word, path in words.items() if Path(path).expanduser().resolve() == place), None)
        if any(Path(other).expanduser().resolve() == place for other in labelled.values()):
            raise UserError(f"--model names {given} twice. Remove one.")
        if label is None:  # as much of its path as tells it from the others
            endings = ["-".join(place.parts[-count:]) for count in range(1, len(place.parts))]
            label = next((each for each in endings if each not in {*words, *labelled}), f"model-{len(labelled) + 1}")
        labelled[label] = cfg.model.path if label == "base" else name
    return labelled


def _pose_all(
    cfg: Config, questions: Sequence[Question], models: dict[str, GeneratorSource]
) -> tuple[list[Question], dict[str, list[_Posed]]]:
    """A question that one model cannot be asked is left out for all, so that their scores compare."""
    systems = {label: _own_system_prompt(cfg, model) for label, model in models.items()}
    kept, left_out = [], []
    posed: dict[str, list[_Posed]] = {label: [] for label in models}
    for question in questions:
        try:
            asked = {label: _pose(cfg, question, model, systems[label]) for label, model in models.items()}
        except RowError as error:
            left_out.append(printable(f"{question.prompt.row}: {error}"))
            continue
        kept.append(question)
        for label, each in asked.items():
            posed[label].append(each)
    if not kept:
        raise UserError(f"No held-out row can be asked. {left_out[0]}")
    if left_out:
        log.warning("%s", "\n  ".join([f"{counted(len(left_out), 'row')} left out of the scores:", *left_out[:5]]))
    return kept, posed


def _own_system_prompt(cfg: Config, model: GeneratorSource) -> str | None:
    """Another run's export is asked as it was trained, unless the held-out section says how."""
    held = getattr(cfg, f"dataset_{held_out_split(cfg)}")
    configured = configured_system_prompt(cfg)
    if model.of_this_run or held.system_prompt is not None or None in (configured, model.system_prompt):
        return None
    if configured != model.system_prompt:
        log.info("%s", printable(f"{model.name} was trained with another system prompt, and is asked with that."))
    return model.system_prompt


def _pose(cfg: Config, question: Question, model: GeneratorSource, system: str | None) -> _Posed:
    prompt = as_asked(model, question.prompt._replace(messages=with_system(question.prompt.messages, system)))
    expected = question.expected["content"].strip()
    try:
        length = len(model.encoder.encode(model.encoder.text_of(prompt)))
        model.encoder.encode(expected)
        if question.expected.keys() & {"tool_calls", "reasoning_content"}:
            expected = model.encoder.answer_text(prompt, question.expected)
    except RowError as error:
        if question.may_skip:
            raise
        raise UserError(printable(f"{prompt.row}, for {model.name}: {error}")) from None
    limit = model.source.architecture.max_positions
    if length >= min(limit, cfg.tokenizer.max_seq_len or limit):
        room = f"{model.name} takes {limit:,}" if length >= limit else cfg.describe("tokenizer.max_seq_len")
        raise RowError(f"The prompt has {length:,} tokens, and {room}.")
    return _Posed(prompt, expected)
