"""The steps of the recipe `generate`: a prompt, a file of prompts, or a chat in the terminal."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tuner.config.data_checks import _check_column_map, _check_reading
from tuner.config.generation_keys import check_generation_keys
from tuner.config.schema import Config
from tuner.config.schema.data import COLUMN_ALIASES, DatasetConfig
from tuner.config.schema.generation import PROMPT_FILE_KEYS, PromptConfig
from tuner.core import ranks
from tuner.core.terminal import printable
from tuner.data.images.shown import logged_messages
from tuner.data.notes import Notes, Place, RowError, counted, describe_places, excerpt, in_section
from tuner.data.readers.api_rows import from_api_row
from tuner.data.readers.columns import NAMES, listed, pasted, plain_name
from tuner.data.readers.examples import ExampleReader
from tuner.data.readers.image_parts import NO_TOWER
from tuner.data.readers.image_rows import PLACEHOLDER, ImageRows, RowImages, images_in, possible_prompts
from tuner.data.readers.image_values import ImageFinder
from tuner.data.readers.messages import Message
from tuner.data.readers.sources import Section, open_rows
from tuner.data.readers.values import MEDIA_KEYS
from tuner.data.system_prompt import SERVING, serving_record
from tuner.errors import UserError
from tuner.generation.answer import Answer
from tuner.generation.generator import Generator, as_asked, configured_system_prompt, encode_prompt
from tuner.generation.prompt import Prompt, with_system
from tuner.inference.generator_source import GeneratorSource

log = logging.getLogger("tuner")
_NEW_CHAT = "/new"


def read_prompts(cfg: Config, source: GeneratorSource) -> list[Prompt]:
    """Read the config's `prompt`, or the file `prompt.path`, and check them against the model. Call it on every rank.

    Args:
        cfg: The config.
        source: The model, from `find_generator`.

    Returns:
        The prompts. The list is empty if the config gives none, as for a chat.

    Raises:
        UserError: The file can't be read, or a prompt does not suit the model.
    """
    check_generation_keys(cfg, "generate")
    keys = cfg.prompt or PromptConfig()
    has_tower = source.encoder.tokenizer.images is not None
    for key in ("images", "image_dir"):
        if getattr(keys, key) and not has_tower:
            raise UserError(f"{cfg.describe(f'prompt.{key}')}, but {NO_TOWER}.")
    if keys.path is not None:
        prompts = ranks.on_rank_zero(lambda: _read_file(cfg, keys, has_tower))
    elif keys.user is not None:
        prompts = [Prompt([{"role": "user", "content": keys.user}], images=keys.images)]
    else:
        prompts = []
        if keys.images:  # they are checked before the chat begins
            encode_prompt(source, Prompt([{"role": "user", "content": "?"}], row="prompt.images", images=keys.images))
    return _checked(prompts, cfg, source)


def prompts_from_rows(rows: Sequence[Any], cfg: Config, source: GeneratorSource) -> list[Prompt]:
    """As `read_prompts`, for the `prompts` of `tuner.generate`."""
    check_generation_keys(cfg, "generate")
    images = ImageRows(DatasetConfig(), ImageFinder([Path()], in_files=False))
    reader, prompts = _PromptReader(DatasetConfig(), images if source.encoder.tokenizer.images else None), []
    for index, row in enumerate(rows):
        try:
            prompts.append(reader.read(Place(0, index + 1), row)._replace(row=f"prompts[{index}]"))
        except RowError as error:
            raise UserError(in_section(f"prompts[{index}]: {error}", "prompt")) from None
    return _checked(prompts, cfg, source)


def _checked(prompts: list[Prompt], cfg: Config, source: GeneratorSource) -> list[Prompt]:
    if not prompts:
        source.encoder.tokenizer.chat()  # refuses a model that has no template
    prompts = [as_asked(source, each._replace(messages=with_system(each.messages, _system(cfg)))) for each in prompts]
    if _system(cfg) is None:
        ranks.on_rank_zero(lambda: _require_system_prompt(prompts, source))
    for prompt in prompts:
        encode_prompt(source, prompt)
    return prompts


def _require_system_prompt(prompts: Sequence[Prompt], source: GeneratorSource) -> None:
    """A model that was trained with several system prompts, and never without one, must be told which applies."""
    trained_with = serving_record(source.lora, source.source).get("system_prompts")
    all_have_one = prompts and all(each.messages[0]["role"] == "system" for each in prompts)
    if trained_with and None not in trained_with and not all_have_one:
        choices = "".join(f"\n  {excerpt(each, 200)}" for each in trained_with)
        raise UserError(
            printable(
                f"{source.name} was trained with several system prompts, and never without one.\n"
                f"Set prompt.system to one of these, which its {SERVING} has in full:{choices}"
            )
        )


def print_answers(prompts: Sequence[Prompt], answers: Sequence[Answer]) -> None:
    """Print a line of JSON for each answer, from rank 0, with the keys `row`, `prompt`, `answer` and `cut_off`.

    It warns if any answer was cut off. `prompts` and `answers` must have the same length.
    """
    if ranks.rank() > 0:
        return
    for prompt, answer in zip(prompts, answers, strict=True):
        line = {"row": prompt.row, "prompt": logged_messages(prompt.messages)}
        print(json_line(line | {"answer": answer.text.strip(), "cut_off": answer.cut_off}))
    if cut := sum(answer.cut_off for answer in answers):
        log.warning(f"{counted(cut, 'answer')} of {len(answers):,} did not end. Raise max_new_tokens for more.")


def stream_answer(generator: Generator, prompt: Prompt) -> Answer:
    """Print the answer to one prompt as it is generated, and return it. Call it on every rank."""
    shown = printable if sys.stdout.isatty() else str
    answer = generator.stream(prompt, lambda piece: print(shown(piece), end="", flush=True))
    if ranks.rank() == 0:
        print(flush=True)
    if answer.cut_off:
        log.warning(f"The answer did not end in {counted(len(answer.tokens), 'token')}. Raise max_new_tokens for more.")
    return answer


def chat(generator: Generator, cfg: Config) -> None:
    """Answer each line of standard input as a turn of one conversation, until the input ends. Call it on every rank.

    Args:
        generator: From `open_generator`.
        cfg: The config, for the system prompt and the images that each conversation begins with.
    """
    log.info(f"Type a message. {_NEW_CHAT} starts another conversation, and Ctrl-D ends.")
    history: list[Message] = []
    while (line := ranks.on_rank_zero(_read_line)) is not None:
        if line.strip() == _NEW_CHAT:
            history = []
            generator._draw_anew()
        elif line.strip():
            asked = with_system([*history, {"role": "user", "content": line.strip()}], _system(cfg))
            images = cfg.prompt.images if cfg.prompt and not history else ()
            try:
                prompt = as_asked(generator._found, Prompt(asked, row="The conversation", images=images))
                answer = stream_answer(generator, prompt)
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                log.warning(f"{error} {_NEW_CHAT} starts another conversation.")
            else:
                said = generator._encoder.reasoning.answer_in(answer.text)  # templates drop or refuse old reasoning
                history = [*prompt.messages, {"role": "assistant", "content": said}]


def json_line(value: Any) -> str:
    """Readable in any script, and with nothing in it that could act on a terminal."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if printable(text) == text else json.dumps(value, default=str)


def _system(cfg: Config) -> str | None:
    return cfg.prompt.system if cfg.prompt and cfg.prompt.system is not None else configured_system_prompt(cfg)


def _read_line() -> str | None:
    typed = sys.stdin.isatty()
    if typed and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    elif typed:
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if typed and sys.stdout.isatty() else "")
    except EOFError:
        return None


def _read_file(cfg: Config, keys: PromptConfig, has_tower: bool) -> list[Prompt]:
    rows = DatasetConfig(path=keys.path, **{name: getattr(keys, name) for name in PROMPT_FILE_KEYS})
    _check_reading(cfg, "prompt", rows)
    _check_column_map(cfg, "prompt", rows)
    if any(section.column_map for section in cfg.dataset) and not keys.column_map:
        log.info("dataset.column_map does not apply to prompt.path; prompt.column_map does.")
    notes = Notes()
    source = open_rows(Section(cfg, "prompt", rows))
    if not keys.delimiter and all(file.name.lower().endswith((".txt", ".text", ".txt.gz")) for file in source.files):
        source = open_rows(Section(cfg, "prompt", replace(rows, text_unit="line")))
    reader, prompts = _PromptReader(rows, ImageRows.of_files(rows, source.files) if has_tower else None), []
    for place, row in list(islice(source.read(notes), cfg.limit)):
        where = describe_places([place], source.files)
        try:
            prompts.append(reader.read(place, row)._replace(row=where))
        except RowError as error:
            raise UserError(in_section(f"{where}: {error}", "prompt")) from None
    for header in reader.headers:
        log.info("%s", printable(f"The prompts are in the column {header!r}; a table's first line names its columns."))
    if reader.unasked:
        choice = in_section(pasted({"prompt": next(iter(reader.unasked))}), "prompt")
        unasked = f"Rows are asked with their images alone, without {listed(tuple(reader.unasked))}."
        log.warning("%s", printable(f"{unasked} If one of those is the question: {choice}"))
    for file, notice in source.encoding_notices.items():
        log.warning("%s", in_section(f"{source.files[file].name} {notice}", "prompt"))
    for serious, text in notes.sentences("prompt", source.files):
        log.log(logging.WARNING if serious else logging.INFO, "%s", text)
    if not prompts:
        raise UserError(f"{cfg.describe('prompt.path')}, which has no prompts.")
    if keys.image_dir is not None and not any(images_in(each.messages) for each in prompts):
        raise UserError(f"{cfg.describe('prompt.image_dir')}, but no prompt has an image. Remove it.")
    return prompts


class _PromptReader:
    """Rows as a training reads them, but an answer need not be there, and is left out."""

    def __init__(self, keys: DatasetConfig, images: ImageRows | None) -> None:
        """Without `images`, as for a model that has no vision tower, a row with one is refused."""
        self._mapped = {COLUMN_ALIASES.get(part, part) for part in keys.column_map}
        self.headers: dict[str, None] = {}  # of lone columns, any of which may be a first prompt
        self.unasked: dict[str, None] = {}  # columns of text beside images that were asked alone
        if keys.columns:  # `read` may give a row these two
            keys = replace(keys, columns=[*keys.columns, "prompt", "completion"])
        self._examples = ExampleReader(keys, None, Notes(), reads_answers=False, images=images)
        self._keys, self._images = keys, images

    def read(self, place: Place, row: Any) -> Prompt:
        if isinstance(row, str):
            row = {"prompt": row}
        images = None
        if isinstance(row, dict):
            row = from_api_row(row, self._keys)
            images = self._images.in_columns(row) if self._images else RowImages()
            row = images.without(row)
            parts = self._mapped | {part for name in row for part in NAMES if plain_name(name) in NAMES[part]}
            if images.values and not parts & {"messages", "prompt"}:  # as a caption is trained: the images alone ask
                self.unasked |= dict.fromkeys(possible_prompts(row) if not self._keys.columns else ())
                system = {name: row[name] for name in row if plain_name(name) in NAMES["system"]}
                row = {"prompt": PLACEHOLDER * len(images.values), **system}
            elif not parts & {"messages", "prompt"}:
                texts = [name for name in row if len(row) == 1 or plain_name(name) in NAMES["text"]]
                if not texts:
                    raise RowError(
                        f"None of the columns {listed(tuple(row))} is known to hold prompts. Say which does: "
                        "prompt.column_map.prompt=COLUMN"
                    )
                if plain_name(texts[0]) not in NAMES["text"]:
                    self.headers[texts[0]] = None
                media = {name: row[name] for name in row if name != texts[0] and plain_name(name) in MEDIA_KEYS}
                row = {"prompt": row[texts[0]], **media}
            if not parts & {"messages", "completion"} or not parts & {"messages", "prompt"}:
                row = row if "messages" in parts else {**row, "completion": ""}
        example = self._examples.read(place, row, images)
        messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in example.messages]
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not any(turn["role"] == "user" for turn in messages):
            raise RowError("The row has no message of the user's to answer.")
        return Prompt(messages, example.tools)
