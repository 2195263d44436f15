"""`tune eval`: each model answers the held-out rows, and the answers are scored and written."""

import gc
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tuner.config.schema import Config
from tuner.config.writer import with_values
from tuner.core import atomic_files, ranks
from tuner.core.terminal import printable
from tuner.data.images.shown import logged_messages
from tuner.data.notes import RowError, counted
from tuner.data.readers.image_rows import images_in
from tuner.data.tool_definitions import beside_own_tools, tool_definitions
from tuner.data.trained_rows import TrainedRows, trained_by
from tuner.errors import RunError, UserError
from tuner.evaluation.questions import Question, Trained, hash_of, held_out_split, read_questions
from tuner.evaluation.results import Scored, check_place, write_results, write_trained
from tuner.evaluation.scorers import Scorer
from tuner.evaluation.settings_check import check_against_run
from tuner.generation.answer import Answer
from tuner.generation.generator import Generator, as_asked, configured_system_prompt
from tuner.generation.prompt import Prompt, with_system
from tuner.generation.reasoning import ReasoningMarks
from tuner.inference.generator_loader import open_generator
from tuner.inference.generator_source import GeneratorSource, check_base, find_named
from tuner.run.output.run_folder import STAMP, RunFolder

log = logging.getLogger("tuner")
# The least that max_new_tokens defaults to: for an answer alone, for one that may show its work, and for reasoning.
_ANSWER_TOKENS, _WORKED_ANSWER_TOKENS, _REASONING_TOKENS = 64, 512, 4096
# The keys that a sweep usually varies, and that change no answer of a model without an adapter.
_ONLY_FOR_TRAINING = (
    *("output_dir", "sync_to", "metric_logger", "optimizer", "lr_scheduler", "clip_grad_norm", "lora"),
    *("epochs", "max_steps", "global_batch_size", "dpo", "grpo", "teacher", "kd_ratio"),
)

BaseAnswers = dict[str, list[Answer | None]]  # by all that decides them
AnswerWithTools = Callable[[Config, Generator, Sequence[Prompt], int], list[Answer]]


class _Posed(NamedTuple):
    """A question as one model is asked it."""

    prompt: Prompt
    expected: str  # without its reasoning
    expected_tokens: int = 0  # with its reasoning
    text: str = ""  # the prompt in the model's template
    problem: str | None = None  # why this model cannot be asked it
    runs_tools: bool = False  # the model may call `grpo.tools`, and its last turn is its answer


def evaluate(
    cfg: Config, names: Sequence[str], gated: bool, base_answers: BaseAnswers, with_tools: AnswerWithTools
) -> tuple[dict[str, Any], list[Scored]] | None:
    """Call it on all ranks. Rank 0 gets the scores, and each model's predictions for the rows that were held out.

    Through `base_answers`, a base model that several runs share answers once.
    """
    split, folder = held_out_split(cfg), RunFolder(cfg.output_path)
    labelled = ranks.on_rank_zero(lambda: _choose_models(cfg, folder, names, gated))
    ranks.on_rank_zero(lambda: check_against_run(cfg, folder, list(labelled.values())))
    stamp = atomic_files.read_json(folder.final / STAMP)
    flags = {label: "model.path" if label == "base" else "--model" for label in labelled}
    models = {label: find_named(cfg, name, flags[label], fair=True) for label, name in labelled.items()}
    if "base" in models and len(models) > 1:
        ranks.on_rank_zero(lambda: check_base(models["base"], folder))
    doubts: list[str] = []
    scorers: list[Scorer] = []  # the user's function stays on rank 0
    results: list[Scored] = []

    def prepare() -> tuple[list[Question], dict[str, list[_Posed]], bool]:
        trained = _trained_rows(cfg, folder, models)
        doubts.extend(trained.unknown)
        systems = {model.system_prompt for model in models.values() if model.system_prompt is not None}
        has_tower = any(model.encoder.tokenizer.images for model in models.values())
        questions = read_questions(cfg, Trained(trained.hashes, systems), has_tower)
        _check_held_out(questions, split, doubts, gated)
        posed = {label: _pose_all(cfg, questions, model) for label, model in models.items()}
        scorers.append(Scorer(cfg, questions, [each.expected for each in next(iter(posed.values()))]))
        cleanup.callback(scorers[0].close)
        check_place(cfg, folder, [model.source.folder for model in models.values()])
        return questions, posed, scorers[0].allows_long_answers

    def score(label: str, answers: Sequence[Answer | None]) -> None:
        rows = zip(questions, posed[label], answers, strict=True)
        predictions = [_prediction(scorers[0], models[label], *each) for each in rows]
        results.append(Scored(labelled[label], label, predictions))

    with ExitStack() as cleanup:
        questions, posed, long_answers = ranks.on_rank_zero(prepare)
        for label, model in models.items():
            is_shared = label == "base" and not model.lora and not (cfg.grpo and cfg.grpo.tools)
            asked = _how_asked(cfg, posed[label], long_answers) if is_shared else None
            if asked in base_answers:
                answers = base_answers[asked]
            else:
                rows = counted(len(questions), "row")
                log.info("%s", printable(f"{label}: {model.name} answers {rows} of dataset_{split}."))
                answers = _answers(cfg, model, posed[label], long_answers, with_tools)
            if asked is not None:
                base_answers[asked] = answers
            gc.collect()  # modules refer to each other, and the next model needs their memory
            ranks.on_rank_zero(lambda: score(label, answers))  # noqa: B023
    if ranks.rank() > 0:
        return None
    if "final" in labelled and atomic_files.read_json(folder.final / STAMP) != stamp:
        raise RunError(f"a run replaced {folder.final} while it was being scored. Run this command again.")

    def only(trained: bool) -> list[Scored]:
        wanted = [each.trained == trained for each in questions]
        return [each._replace(predictions=list(compress(each.predictions, wanted))) for each in results]

    rows_hash, metric = hash_of([each for each in questions if not each.trained]), scorers[0].metric
    partial = cfg.limit is not None or bool(doubts)
    images = {file.digest: file for each in questions for file in images_in(each.prompt.messages)}
    evaluation = write_results(
        folder, split, rows_hash, metric, only(trained=False), cfg.environment, partial=partial, images=images
    )
    if any(each.trained for each in questions):
        apart = write_trained(folder, evaluation, only(trained=True), cfg.environment)
        for model, scores in zip(evaluation["models"], apart, strict=True):
            model["trained"] = scores
    return evaluation, only(trained=False)


def _trained_rows(cfg: Config, folder: RunFolder, models: dict[str, GeneratorSource]) -> TrainedRows:
    """Of all the models together, so that their scores compare."""
    places: list[str | Path] = []
    for label, model in models.items():
        places += [model.name, model.source.folder]
        if model.lora and model.lora.adapter:
            places.append(model.lora.adapter)
        if label != "base":  # it may be a copy of this run's export
            places.append(folder.root)
    return trained_by(places, cfg)


def _check_held_out(questions: Sequence[Question], split: str, doubts: Sequence[str], gated: bool) -> None:
    trained = [each.prompt.row for each in questions if each.trained]
    if gated and doubts:
        raise UserError(
            f"{doubts[0]}\nSo --fail-below cannot judge it. Set dataset.path to the files as they were trained."
        )
    if gated and len(trained) == len(questions):
        raise UserError(
            f"A model was trained on every row of dataset_{split}, so --fail-below has nothing to judge.\n"
            f"Set dataset_{split}.path to new rows, or train again in a new output_dir with these rows held out."
        )
    for doubt in doubts:
        log.warning("%s", f"{doubt} Some of these rows may have been trained, so the scores are not published.")
    if trained:
        rows = f"{counted(len(trained), 'row')} of dataset_{split}, such as {trained[0]}"
        log.warning("%s", printable(f"A model was trained on {rows}. They are scored apart, and never published."))


def check_threshold(evaluation: dict[str, Any], least: float) -> None:
    """The base is there to compare with, so it counts only when it is alone."""
    metric, models = evaluation["metric"], evaluation["models"]
    for model in [each for each in models if each["label"] != "base"] or models:
        value = model["scores"].get(metric, {}).get("value")
        if value is None or value < least:
            found = f"has no {metric}" if value is None else f"has {metric} {value:.4g}"
            raise RunError(printable(f"{model['model']} {found}, and --fail-below is {least:g}."))


def _how_asked(cfg: Config, posed: Sequence[_Posed], long_answers: bool) -> str:
    """A hash of all that a base model's answers depend on. It is the same on every rank."""
    ignored = {*_ONLY_FOR_TRAINING, *(() if cfg.temperature else ("seed",))}
    settings = {key: value for key, value in with_values(cfg).items() if key not in ignored}
    settings |= {"grpo.max_new_tokens": cfg.grpo.max_new_tokens} if cfg.grpo else {}
    questions = [(each.prompt, each.text, each.expected_tokens, each.problem) for each in posed]  # with images' hashes
    content = json.dumps([settings, questions, long_answers], default=str).encode()
    return ranks.on_rank_zero(lambda: xxhash.xxh3_128_hexdigest(content))


def _answers(
    cfg: Config, model: GeneratorSource, posed: Sequence[_Posed], long_answers: bool, with_tools: AnswerWithTools
) -> list[Answer | None]:
    """None for a question that the model cannot be asked."""
    least = _WORKED_ANSWER_TOKENS if long_answers else _ANSWER_TOKENS
    if model.encoder.reasoning.in_template:
        least = _REASONING_TOKENS
    if cfg.grpo:  # the model has learnt to use that room, however short the expected answer is
        least = max(least, cfg.grpo.max_new_tokens)
    max_new_tokens = cfg.max_new_tokens or max(least, 2 * max(each.expected_tokens for each in posed))
    has_images = any(images_in(each.prompt.messages) for each in posed if not each.problem)
    with open_generator(model, images=has_images) as generator:
        in_one_turn = [each.prompt for each in posed if not each.problem and not each.runs_tools]
        answers = {False: iter(generator.answer(in_one_turn, max_new_tokens))}
        if cfg.grpo and (in_turns := [each.prompt for each in posed if each.runs_tools]):
            answers[True] = iter(with_tools(cfg, generator, in_turns, cfg.max_new_tokens or cfg.grpo.max_new_tokens))
    return [None if each.problem else next(answers[each.runs_tools]) for each in posed]


def _prediction(
    scorer: Scorer, model: GeneratorSource, question: Question, posed: _Posed, answer: Answer | None
) -> dict[str, Any]:
    notes: dict[str, Any] = {}
    if answer is None:
        text, scores, notes["unanswered"] = "", scorer.score_unanswered(question, posed.expected), posed.problem
    else:
        text = _without_reasoning(model, answer.text, posed.text, answer.cut_off)
        scores = scorer.score(question, posed.expected, text, generated=answer.text.strip(), cut_off=answer.cut_off)
        if text != answer.text.strip():
            notes["generated"] = answer.text.strip()
    return {
        "row": question.prompt.row,
        "prompt": logged_messages(posed.prompt.messages),
        **({"tools": posed.prompt.tools} if posed.prompt.tools else {}),
        "expected": posed.expected,
        "answer": text,
        "correct": scores.get(scorer.metric, scores["exact_match"]) >= 1,
        "scores": scores,
        "cut_off": answer is not None and answer.cut_off,
        **notes,
    }


def _without_reasoning(model: GeneratorSource, text: str, prompt: str = "", cut_off: bool = False) -> str:
    """Rows may also spell reasoning out in their text, in the default marks, whatever the template's are."""
    return ReasoningMarks().answer_in(model.encoder.reasoning.answer_in(text, prompt, cut_off))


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


def _pose_all(cfg: Config, questions: Sequence[Question], model: GeneratorSource) -> list[_Posed]:
    system = _own_system_prompt(cfg, model)
    tools = tool_definitions(cfg)
    posed = [_pose(cfg, question, model, system, tools) for question in questions]
    problems = [printable(f"{each.prompt.row}: {each.problem}") for each in posed if each.problem]
    if len(problems) == len(posed):
        raise UserError(f"No held-out row can be asked. {problems[0]}")
    if problems:
        opening = printable(f"{model.name} cannot be asked {counted(len(problems), 'row')}. Each counts as wrong:")
        log.warning("%s", "\n  ".join([opening, *problems[:5]]))
    return posed


def _own_system_prompt(cfg: Config, model: GeneratorSource) -> str | None:
    """Another run's export is asked as it was trained, unless the held-out section says how."""
    held = getattr(cfg, f"dataset_{held_out_split(cfg)}")
    configured = configured_system_prompt(cfg)
    if model.of_this_run or held.system_prompt is not None or None in (configured, model.system_prompt):
        return None
    if configured != model.system_prompt:
        log.info("%s", printable(f"{model.name} was trained with another system prompt, and is asked with that."))
    return model.system_prompt


def _pose(
    cfg: Config, question: Question, model: GeneratorSource, system: str | None, tools: Sequence[dict[str, Any]]
) -> _Posed:
    prompt = as_asked(model, question.prompt._replace(messages=with_system(question.prompt.messages, system)))
    prompt = prompt._replace(tools=beside_own_tools(prompt.tools, tools))
    expected = question.expected["content"].strip()
    try:
        text = model.encoder.text_of(prompt)
        length = len(model.encoder.tokens_of(prompt)[0])
        if model.encoder.chats:  # an end token that the row spells is not a part of the answer
            expected = model.encoder.tokenizer.chat().markers.without_end(question.expected)["content"].strip()
        if question.expected.keys() & {"tool_calls", "reasoning_content"}:
            expected = model.encoder.answer_text(prompt, question.expected)
        expected_tokens = len(model.encoder.encode(expected))
    except RowError as error:
        if question.may_skip:
            return _Posed(prompt, _without_reasoning(model, expected), problem=str(error))
        raise UserError(printable(f"{prompt.row}, for {model.name}: {error}")) from None
    expected = _without_reasoning(model, expected)
    limit = model.source.architecture.max_positions
    if length >= min(limit, cfg.tokenizer.max_seq_len or limit):
        room = f"{model.name} takes {limit:,}" if length >= limit else cfg.describe("tokenizer.max_seq_len")
        return _Posed(prompt, expected, problem=f"The prompt has {length:,} tokens, and {room}.")
    return _Posed(
        prompt, expected, expected_tokens, text, runs_tools=bool(tools) and "tool_calls" not in question.expected
    )
