"""What `tune data` prints."""

import json
from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np
import tokenizers
from rich.console import Console
from rich.text import Text

from tuner.config.schema.data import LABEL, SIDES
from tuner.core.terminal import printable
from tuner.data.images.display import images_of_sequence, shortened
from tuner.data.notes import counted, describe_places, excerpt
from tuner.data.overlap import overlaps, repeats
from tuner.data.preparation import Data, describe_counts
from tuner.data.splits import Selection, Split

_PLACES = 20
_BINS = 8
_BAR = 40
_TITLES = {"train": "Training", "val": "Validation", "test": "Test"}
_OPEN, _CLOSE = "[[", "]]"


def json_lines(data: Data, rows: int | None) -> Iterator[str]:
    """An object for each training sequence of the first rows, in file order."""
    split = data.splits["train"]
    packs = [_pack_ids(selection, int(start)) for selection, start in zip(split.selections, split.starts, strict=False)]
    for which, example in islice(_examples(split), rows):
        selection = split.selections[which]
        for number, index in enumerate(_sequences(selection, example)):
            tokens, trained = selection.sequence(index)
            line = {"input_ids": tokens.tolist(), "trained": trained.astype(int).tolist()}
            line |= {"side": SIDES[number]} if selection.corpus.has_pairs else {}
            line |= {LABEL: bool(selection.corpus.labels[example])} if selection.corpus.has_labels else {}
            line |= {"columns": selection.corpus.prompts[example]["columns"]} if selection.corpus.has_prompts else {}
            line |= {"images": images_of_sequence(selection, index)} if selection.corpus.images else {}
            yield json.dumps(line | {"pack": int(packs[which][index])} if selection.pack_length else line)


def problems(data: Data, most: int = _PLACES) -> list[str]:
    found = [f"{corpus.key}: {text}" for corpus in data.corpora for _, text in corpus.findings(most)]
    found += [f"{name}: {text}" for name, split in data.splits.items() for text in repeats(split, most)]
    return found + data.split_notes + overlaps(data.splits, most)


def print_report(data: Data, rows: int | None, console: Console) -> None:
    def heading(text: str) -> None:
        console.print(Text(text, style="bold"))

    def line(text: str = "") -> None:
        console.print(Text(printable(text)))

    for corpus in data.corpora:
        heading(corpus.key)
        names = [file.name for file in corpus.files]
        line(f"  files    {', '.join(names[:5])}" + (f" and {len(names) - 5:,} more" if len(names) > 5 else ""))
        line(f"  read     {counted(corpus.record['rows_read'], 'row')}")
        for shape, count in corpus.record["formats"].items():
            line(f"  format   {shape}" + (f": {counted(count, 'row')}" if len(corpus.record["formats"]) > 1 else ""))
    for name, split in data.splits.items():
        line()
        heading(_TITLES[name])
        for selection in split.selections:
            line(f"  {selection.corpus.key}: {describe_counts(selection)}")
    line()
    heading(f"Length of the training sequences, in tokens (limit {data.max_length:,})")
    for text in _histogram(data.splits["train"]):
        line(f"  {text}")
    line()
    heading("Problems and notes")
    for text in problems(data) or ["none"]:
        line(f"  {text}".replace("\n", "\n  "))
    if rows != 0:
        coloured = console.color_system is not None and not console.no_color
        line()
        if data.row_kind == "prompt":
            heading("Sample prompts, each with the columns that the rewards get")
        else:
            heading(f"Sample rows: trained tokens are {'green' if coloured else f'between {_OPEN} and {_CLOSE}'}")
        for sample in _samples(data, rows, coloured):
            console.print(sample)


def _histogram(split: Split) -> Iterator[str]:
    lengths = np.concatenate([each.corpus.sequences["length"][each.sequences] for each in split.selections])
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width)
    digits = len(f"{longest:,}")
    for index, count in enumerate(counts):
        low = shortest + index * width
        bar = "#" * int(np.ceil(_BAR * count / counts.max()))
        yield f"{low:>{digits},} to {min(low + width - 1, longest):>{digits},}  {bar:<{_BAR}} {count:,}"
    yield f"median {np.median(lengths):,.0f}, 99th percentile {np.percentile(lengths, 99):,.0f}, longest {longest:,}"


def _samples(data: Data, rows: int | None, coloured: bool) -> Iterator[Text]:
    tokenizer = tokenizers.Tokenizer.from_buffer(data.tokenizer_files.files["tokenizer.json"])
    split = data.splits["train"]
    for which, example in islice(_examples(split), rows):
        selection = split.selections[which]
        place = describe_places(selection.corpus.places(np.array([example])), selection.corpus.files)
        for number, index in enumerate(_sequences(selection, example)):
            tokens, trained = selection.sequence(index)
            title = f"{place}, {SIDES[number]}" if selection.corpus.has_pairs else place
            if selection.corpus.has_labels:
                title += ", desirable" if selection.corpus.labels[example] else ", undesirable"
            count = "" if selection.corpus.has_prompts else f", {trained.sum():,} trained"
            yield Text(f"\n--- {title}: {counted(len(tokens), 'token')}{count}", style="dim")
            images = images_of_sequence(selection, index)
            for image in images:
                size = f"{image['width']} x {image['height']} pixels, {counted(image['tokens'], 'token')}"
                yield Text(printable(f"image {image['file']}: {size}"), style="dim")
            text, shown, end = Text(), "", 0
            for is_trained, run in groupby(trained.tolist()):
                end += len(list(run))
                # Decoded with all that comes before, as a token's leading space depends on that.
                whole = tokenizer.decode(tokens[:end].tolist(), skip_special_tokens=False)
                whole = whole.rstrip("\ufffd") if end < len(tokens) else whole
                piece, shown = printable(whole[len(shown) :]), whole
                if images and (image_token := tokenizer.id_to_token(int(tokens[images[0]["start"]]))):
                    piece = shortened(piece, image_token)
                if is_trained and not coloured:
                    piece = f"{_OPEN}{piece}{_CLOSE}"
                text.append(piece, style="green" if is_trained else "")
            yield text
        if selection.corpus.has_prompts:
            for name, value in selection.corpus.prompts[example]["columns"].items():
                yield Text(printable(f"{name}: {excerpt(value, 200)}"), style="dim")


def _examples(split: Split) -> Iterator[tuple[int, int]]:
    for which, selection in enumerate(split.selections):
        for example in selection.examples:
            yield which, int(example)


def _sequences(selection: Selection, example: int) -> range:
    row = selection.corpus.rows[example]
    return range(int(row["first"]), int(row["first"]) + int(row["count"]))


def _pack_ids(selection: Selection, first: int) -> np.ndarray:
    """The pack of each of the corpus's sequences."""
    packs = np.zeros(len(selection.corpus.sequences), np.int64)
    if selection.pack_length:
        for row in range(len(selection)):
            packs[selection.members(row)] = first + row
    return packs
