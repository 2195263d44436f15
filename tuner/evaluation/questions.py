"""The held-out rows as questions with their expected answers. They owe nothing to a model or its tokenizer."""

import json
import logging
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tuner.config.data_checks import has_rows
from tuner.config.objective_checks import implied_row_kind
from tuner.config.schema import Config
from tuner.data import held_out
from tuner.data.notes import EMPTY, SKIPPED, counted, describe_places
from tuner.data.readers.identity import content_of, is_trained, turns_of
from tuner.data.readers.messages import Message
from tuner.data.readers.pairs import Pair
from tuner.data.readers.sources import Section
from tuner.data.section_reader import SectionReader
from tuner.errors import UserError
from tuner.generation.generator import configured_system_prompt
from tuner.generation.prompt import Prompt, with_system

log = logging.getLogger("tuner")
_UNDESIRABLE = "undesirable"
_FATES = {
    SKIPPED: "broken, and skipped",
    EMPTY: "no answer to compare with, so left out",
    _UNDESIRABLE: "labelled undesirable, so no answer to compare with, and left out",
}


class Question(NamedTuple):
    prompt: Prompt
    expected: Message
    source: dict[str, Any]  # the row, with the columns that training does not use
    may_skip: bool
    trained: bool = False  # a model was trained on it, so it says nothing of new rows


def held_out_split(cfg: Config) -> str:
    if not (cfg.dataset_test or cfg.dataset_val):
        raise UserError(
            "The config holds no rows out, so there is nothing to score.\nSet dataset_test.path to rows that were not "
            "trained on, or train with dataset_test.fraction=0.2 and give tune eval the same."
        )
    return "test" if cfg.dataset_test else "val"


class Trained(NamedTuple):
    """What the models to be scored were trained on."""

    hashes: np.ndarray
    system_prompts: Collection[str] = ()  # a model may be asked with its own

    def has_contexts(self, messages: list[Message], tools: Sequence[dict[str, Any]]) -> set[int]:
        """The indices of the answers in whose context a model was trained."""
        found = set()
        for asked in [messages, *(with_system(messages, system) for system in self.system_prompts)]:
            turns = turns_of(asked, tools)
            contexts = np.array([turn.context for turn in turns.values()], np.uint64)
            added = len(asked) - len(messages)
            found |= {index - added for index in compress(turns, held_out.contains(self.hashes, contexts))}
        return found


def read_questions(cfg: Config, trained: Trained | None = None, has_tower: bool = False) -> list[Question]:
    """In file order, those that were `trained` last. `has_tower` says whether images are read. Rank 0 only."""
    split = held_out_split(cfg)
    key = f"dataset_{split}"
    held = getattr(cfg, key)
    trained = trained or Trained(held_out.distinct([]))
    if not held.fraction:
        system = configured_system_prompt(cfg) if held.system_prompt is None else None
        reader = SectionReader(Section(cfg, key, held, implied_row_kind(cfg)), None, has_tower)
        found = _questions(reader, None, system, trained)
    elif not has_rows(cfg):
        raise UserError(f"{cfg.describe(f'{key}.fraction')}, but dataset.path is not set. Set it as in the training.")
    else:
        found = _share(cfg, split, trained, has_tower)
    if not found:
        named = "fraction" if held.fraction else "path" if held.path else "_component_"
        raise UserError(f"{cfg.describe(f'{key}.{named}')}, which has no row with an answer to compare with.")
    if cfg.eval.turns == "last" and any("tool_calls" in turn for each in found for turn in each.prompt.messages):
        log.info("Only each conversation's last answer is scored. eval.turns=all also scores the tool calls before it.")
    # The limit counts the two kinds apart, so that trained rows never crowd out the others.
    kept = {kind: [each for each in found if each.trained == kind][: cfg.limit] for kind in (False, True)}
    return kept[False] + kept[True]


def hash_of(questions: Sequence[Question]) -> str:
    """Without system messages: runs that try different ones on the same rows are there to be compared."""
    content = [
        ([turn for turn in each.prompt.messages if turn["role"] != "system"], list(each.prompt.tools), each.expected)
        for each in questions
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, default=str).encode())


def _share(cfg: Config, split: str, trained: Trained, has_tower: bool) -> list[Question]:
    """A row's side depends on the other rows, so the sections are read twice. Only hashes are kept in between."""
    columns = held_out.group_columns(cfg)

    def reader(index: int) -> SectionReader:
        return SectionReader(
            Section(cfg, f"dataset.{index}", cfg.dataset[index], implied_row_kind(cfg)), columns[index], has_tower
        )

    hashes, numbers = zip(*(reader(index).hashes() for index in range(len(columns))), strict=True)
    files = [
        SectionReader(Section(cfg, f"dataset_{name}", keys, implied_row_kind(cfg)), None, has_tower).hashes()[0]
        for name, keys in held_out.held_out_sections(cfg).items()
        if not keys.fraction
    ]
    found = []
    for index, chosen in enumerate(held_out.divide(cfg, hashes, files).shares[split]):
        found += _questions(reader(index), set(numbers[index][chosen].tolist()), None, trained)
    return found


def _questions(reader: SectionReader, wanted: set[int] | None, system: str | None, trained: Trained) -> list[Question]:
    """Of the examples with the `wanted` numbers, or of all."""
    section, source, notes = reader.section, reader.source, reader.notes
    questions = []
    for position, (place, row, example) in enumerate(reader.examples()):
        if wanted is not None and position not in wanted:
            continue
        row_was_trained = held_out.was_trained(example.identity, trained.hashes)
        example = example.sides[0] if isinstance(example, Pair) else example
        if example.desirable is False:
            notes.add(_UNDESIRABLE, place)
            continue
        messages = with_system(example.messages, system) if example.messages else []
        answers = _answers(messages)
        if example.columns is not None and not content_of(messages[-1:]):  # a prompt alone
            answers = []
        if not answers:  # plain text, too
            notes.add(EMPTY, place)
            continue
        plain = [{key: value for key, value in turn.items() if key != "weight"} for turn in messages]
        in_trained_context = trained.has_contexts(messages, example.tools)
        for number, index in list(enumerate(answers, 1))[-1 if section.cfg.eval.turns == "last" else 0 :]:
            where = describe_places([place], source.files) + (f", answer {number}" if len(answers) > 1 else "")
            prompt = Prompt(plain[:index], example.tools, where)
            columns = row if isinstance(row, dict) else {"messages": row}
            seen = row_was_trained or index in in_trained_context
            questions.append(Question(prompt, messages[index], columns, section.keys.on_error == "skip", seen))
    for kind, fate in _FATES.items():
        if count := notes.count(kind):
            places = describe_places(notes[kind].places, source.files, count)
            log.warning("%s", f"{section.key}: {counted(count, 'row')}: {fate} ({places})")
    return questions


def _answers(messages: list[Message]) -> list[int]:
    """The indices of the trained answers that have something to answer."""
    first = next((index for index, turn in enumerate(messages) if turn["role"] != "assistant"), len(messages))
    return [index for index in range(first, len(messages)) if is_trained(messages[index])]
