"""The held-out rows as questions with their expected answers. They owe nothing to a model or its tokenizer."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from tuner.config.generation_keys import NO_ROWS
from tuner.config.schema import Config
from tuner.data.notes import EMPTY, SKIPPED, Notes, RowError, counted, describe_places, in_section
from tuner.data.readers.examples import ExampleReader, is_trained
from tuner.data.readers.messages import Message
from tuner.data.readers.pairs import PairReader
from tuner.data.readers.sources import Section, open_rows
from tuner.errors import UserError
from tuner.generation.prompt import Prompt, with_system
from tuner.inference.generator import configured_system_prompt

log = logging.getLogger("tuner")


class Question(NamedTuple):
    prompt: Prompt
    expected: Message
    source: dict[str, Any]  # the row, with the columns that training does not use
    may_skip: bool


def held_out_split(cfg: Config) -> str:
    if not (cfg.dataset_test or cfg.dataset_val):
        raise UserError(
            "The config holds no rows out, so there is nothing to score.\nSet dataset_test.path to rows that were not "
            "trained on, or train with dataset_test.fraction=0.2 and give tune eval the same."
        )
    return "test" if cfg.dataset_test else "val"


def read_questions(cfg: Config) -> list[Question]:
    """In file order. Rank 0 only."""
    split = held_out_split(cfg)
    key = f"dataset_{split}"
    held = getattr(cfg, key)
    if not held.fraction:
        system = configured_system_prompt(cfg) if held.system_prompt is None else None
        found = _questions(Section(cfg, key, held), None, (0.0, 1.0), system)
    elif cfg.dataset[0].path == NO_ROWS:
        raise UserError(f"{cfg.describe(f'{key}.fraction')}, but dataset.path is not set. Set it as in the training.")
    else:
        # As in training: validation takes the lowest hashes, and test the highest.
        interval = (0.0, held.fraction) if split == "val" else (1 - held.fraction, 1.0)
        group_by = next((keys.group_by for keys in (cfg.dataset_val, cfg.dataset_test) if keys and keys.group_by), None)
        found = [
            question
            for index, keys in enumerate(cfg.dataset)
            for question in _questions(
                Section(cfg, f"dataset.{index}", keys), keys.group_by or group_by, interval, None
            )
        ]
    if not found:
        named = "fraction" if held.fraction else "path" if held.path else "_component_"
        raise UserError(f"{cfg.describe(f'{key}.{named}')}, which has no row with an answer to compare with.")
    if cfg.eval.turns == "last" and any("tool_calls" in turn for each in found for turn in each.prompt.messages):
        log.info("Only each conversation's last answer is scored. eval.turns=all also scores the tool calls before it.")
    return found[: cfg.limit]


def hash_of(questions: Sequence[Question]) -> str:
    """Without system messages: runs that try different ones on the same rows are there to be compared."""
    content = [
        ([turn for turn in each.prompt.messages if turn["role"] != "system"], list(each.prompt.tools), each.expected)
        for each in questions
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, default=str).encode())


def _questions(
    section: Section, group_by: str | None, interval: tuple[float, float], system: str | None
) -> list[Question]:
    keys, notes, source = section.keys, Notes(), open_rows(section)
    reader: Any = (PairReader if section.cfg.dpo else ExampleReader)(keys, group_by, Notes())
    low, high = (int(bound * 2**53) for bound in interval)
    questions, read = [], 0
    for place, row in source.read(notes):
        read += 1
        try:
            example = reader.read(place, row)
        except RowError as error:
            if keys.on_error != "skip":
                raise UserError(in_section(f"{describe_places([place], source.files)}: {error}", section.key)) from None
            notes.add(SKIPPED, place, str(error))
            continue
        if not low <= example.identity.group >> 11 < high:
            continue
        example = example.sides[0] if section.cfg.dpo else example
        answers = list(_answers(with_system(example.messages, system) if example.messages else []))
        if not answers:  # plain text, too
            notes.add(EMPTY, place)
        for number, (context, expected) in list(enumerate(answers, 1))[-1 if section.cfg.eval.turns == "last" else 0 :]:
            where = describe_places([place], source.files) + f", answer {number}" * (len(answers) > 1)
            columns = row if isinstance(row, dict) else {"messages": row}
            questions.append(
                Question(Prompt(context, example.tools, where), expected, columns, keys.on_error == "skip")
            )
    if notes.count(SKIPPED) > keys.max_skipped * read:
        raise UserError(
            f"{section.describe('max_skipped')}, but {notes.count(SKIPPED):,} of the {counted(read, 'row')} are broken."
            "\nFix them, or raise that share. `tune data` lists them."
        )
    for kind, fate in ((SKIPPED, "broken, and skipped"), (EMPTY, "no answer to compare with, so left out")):
        if count := notes.count(kind):
            places = describe_places(notes[kind].places, source.files, count)
            log.warning("%s", f"{section.key}: {counted(count, 'row')}: {fate} ({places})")
    return questions


def _answers(messages: list[Message]) -> Iterator[tuple[list[Message], Message]]:
    plain = [{key: value for key, value in turn.items() if key != "weight"} for turn in messages]
    for index, message in enumerate(messages):
        if is_trained(message) and any(turn["role"] != "assistant" for turn in messages[:index]):
            yield plain[:index], message
