"""One pass over a section's rows that writes their tokens and masks to disk. Its memory does not grow with them."""

import gc
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from tuner.data.chat.loss_mask import Marked, Span
from tuner.data.encoder import TOKEN, Encoded, choose_encoder
from tuner.data.escaping import any_of
from tuner.data.images.placeholders import expanded
from tuner.data.images.table_writer import CheckedImage, ImageTableWriter
from tuner.data.notes import (
    CUT_AWAY,
    EMPTY,
    SKIPPED,
    TRUNCATED,
    Notes,
    Place,
    RowError,
    describe_places,
    excerpt,
    in_section,
)
from tuner.data.packing import pack_length
from tuner.data.readers.examples import Example, ExampleReader
from tuner.data.readers.identity import IDENTITY_FIELDS, TURN, Identity, TurnIdentity, is_trained
from tuner.data.readers.image_rows import ImageRows, images_of
from tuner.data.readers.sources import RowSource, Section
from tuner.data.readers.tokenized_rows import TokenDocument
from tuner.data.system_prompt import with_default_system
from tuner.data.tokenizer import Tokenizer
from tuner.errors import UserError

SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i4"), ("trained", "<i4"), ("digest", "<u8")])
ROW = np.dtype([(name, "<u4") for name in ("first", "count", "piece", "file", "line")] + IDENTITY_FIELDS)
_BATCH_CHARACTERS = 300_000
_BATCH_ROWS = 1000
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Rendered(NamedTuple):
    place: Place
    identity: Identity
    sequences: list[Marked]
    is_text: bool
    turns: list[TurnIdentity]
    documents: Sequence[TokenDocument] = ()
    desirable: bool | None = None
    images: Sequence[CheckedImage] = ()


class RowTokenizer:
    reader: Any = ExampleReader

    def __init__(
        self, section: Section, source: RowSource, tokenizer: Tokenizer, max_length: int, group_by: str | None
    ) -> None:
        self._section, self._source, self._tokenizer, self._max_length = section, source, tokenizer, max_length
        self._notes = Notes()
        self._image_rows = ImageRows.of_files(section.keys, source.files) if tokenizer.images else None
        self._image_table: ImageTableWriter | None = None
        self._examples = self.reader(section.keys, group_by, self._notes, images=self._image_rows)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._added = set(added)
        self._special = any_of(token.content for token in added.values() if token.special)
        self._piece_length = pack_length(section.cfg, max_length)  # a document loses nothing by being split
        self._rows_read = self._row_count = self._token_count = self._sequence_count = 0
        self._formats: Counter[str] = Counter()
        self._parts: set[str] = set()
        self._turn_ends: Counter[int] = Counter()
        self._text_ends: Counter[int] = Counter()
        self._arrays: dict[str, list[Any]] = {"tokens": [], "trained": [], "sequences": [], "rows": [], "turns": []}

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the arrays, and return what was learnt about the rows."""
        backend = self._tokenizer.backend
        # It would trim the white space off the offsets by which trained tokens are found.
        post_processor, backend.post_processor = backend.post_processor, None
        with ExitStack() as stack:
            stack.callback(setattr, backend, "post_processor", post_processor)
            # A batch's objects are freed with it. Looking for cycles among them would take a sixth of the time.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            files = {name: stack.enter_context((folder / name).open("wb")) for name in self._arrays}
            if self._tokenizer.images and self._image_rows:
                self._image_table = ImageTableWriter(self._tokenizer.images.processor, folder, stack)
                self._image_rows.finder.watcher = self._image_table.watch_file
            for batch, encodings in self._encoded_batches():
                for row in batch:
                    if row.documents:
                        self._add_tokenized(row)
                    else:
                        (self._add_text if row.is_text else self._add_conversation)(row, encodings)
                files["tokens"].write(b"".join(self._arrays["tokens"]))
                files["trained"].write(b"".join(self._arrays["trained"]))
                files["sequences"].write(np.array(self._arrays["sequences"], SEQUENCE).data)
                files["rows"].write(np.array(self._arrays["rows"], ROW).data)
                files["turns"].write(np.array(self._arrays["turns"], TURN).data)
                for pending in self._arrays.values():
                    pending.clear()
        return {
            "rows_read": self._rows_read,
            "formats": dict(self._formats.most_common()),
            "parts": sorted(self._parts),
            "notes": {kind: [note.count, sorted(note.places), note.details] for kind, note in self._notes.items()},
            "turn_ends": list(self._turn_ends.items()),
            "text_ends": list(self._text_ends.items()),
            "units": [file.unit for file in self._source.files],
            "encodings": list(self._source.encoding_notices.items()),
            **(self._image_table.record() if self._image_table else {}),
        }

    def _encoder(self) -> Callable[[list[Marked]], list[Encoded]]:
        encode = choose_encoder(self._tokenizer.backend)
        return lambda sequences: self._tokenizer.encode([sequence.text for sequence in sequences], encode)

    def _encoded_batches(self) -> Iterator[tuple[list[Rendered], Iterator[Encoded]]]:
        """The tokenizer works on one batch, on all cores and without the GIL, while Python renders the next."""
        encode = self._encoder()
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(desc=f"Tokenising {self._section.key}", total=1, bar_format=layout, disable=None, leave=False)
        with bar, ThreadPoolExecutor(1) as worker:
            running = None
            for batch in self._rendered_batches():
                sequences = [sequence for row in batch for sequence in row.sequences]
                finished, running = running, (batch, worker.submit(encode, sequences))
                if finished:
                    yield finished[0], iter(finished[1].result())
                if not bar.disable:
                    bar.set_postfix_str(f"{self._rows_read:,} rows", refresh=False)
                    bar.update(min(1, self._source.share_read()) - bar.n)
            if running:
                yield running[0], iter(running[1].result())

    def _records(self) -> Iterator[tuple[Place, Any]]:
        return iter(self._source.read(self._notes))

    def _read_examples(self) -> Iterator[tuple[Place, Any]]:
        """Each row's example, or the RowError in its place."""
        for place, row in self._records():
            try:
                example = self._examples.read(place, row)
                if (system := self._tokenizer.default_system_prompt) is not None:
                    example = with_default_system(example, system)
            except RowError as error:
                example = error
            yield place, example

    def _rendered_batches(self) -> Iterator[list[Rendered]]:
        batch: list[Rendered] = []
        characters = 0
        table = self._image_table
        for place, example in table.ahead(self._read_examples()) if table else self._read_examples():
            self._rows_read += 1
            try:
                if isinstance(example, RowError):
                    raise example
                images = [table.checked(image) for image in images_of(example)] if table else ()
                documents = self._checked(example.documents) if isinstance(example, Example) else ()
                sequences = [] if documents else self._render(example, place)
                if table and images and sequences:
                    sequences = expanded(sequences, table.placeholder, [image.layout for image in images])
            except RowError as error:
                self._skip(place, error)
                continue
            self._formats[example.shape.description] += 1
            self._parts.update(example.shape.columns)
            if not (sequences or documents):
                self._notes.add(EMPTY, place)
                continue
            is_text = example.text is not None
            desirable = example.desirable if isinstance(example, Example) else None
            batch.append(
                Rendered(place, example.identity, sequences, is_text, example.turns, documents, desirable, images)
            )
            characters += sum(len(sequence.text) for sequence in sequences)
            characters += sum(len(document.tokens) for document in documents) if documents else 0
            if characters > _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _skip(self, place: Place, error: RowError) -> None:
        if self._section.keys.on_error != "skip":
            message = f"{describe_places([place], self._source.files)}: {error}"
            if notice := self._source.encoding_notices.get(place.file):
                message += f"\nThe file {notice}"
            if self._formats:  # when the first row fails, the fault is more likely in the whole file
                message += "\nFix the row, or set KEY.on_error=skip to count broken rows and leave them out."
            raise UserError(in_section(message, self._section.key))
        self._notes.add(SKIPPED, place, str(error))

    def _render(self, example: Example, place: Place) -> list[Marked]:
        if example.text is not None:
            sequences = [Marked(example.text, [], [])] if example.text.strip() else []
            written, escaped = [example.text], frozenset[str]()
        elif any(map(is_trained, example.messages)):
            chat = self._tokenizer.chat(bool(example.tools))
            sequences = chat.mark(
                example.messages,
                example.tools,
                lambda kind: self._notes.add(kind, place),
                withheld=self._section.keys.train_on_input,
            )
            written, escaped = [message["content"] for message in example.messages], chat.markers.escaper.tokens
            for message in example.messages:
                written += [str(message[key]) for key in ("reasoning_content", "tool_calls") if key in message]
        else:
            return []
        for sequence in sequences:
            check_characters(sequence.text)
        if spelt := set(self._special.findall("\n".join(written))) - escaped:
            self._notes.add("special_token", place, *sorted(spelt))
        return sequences

    def _checked(self, documents: Sequence[TokenDocument]) -> Sequence[TokenDocument]:
        for tokens, _ in documents:
            size = self._tokenizer.vocab_size
            if len(unknown := tokens[(tokens < 0) | (tokens >= size)]):
                raise RowError(
                    f"The row has the token {unknown[0]}, but the tokenizer's ids go from 0 to {size - 1}. "
                    "Tokenise the rows with this model's tokenizer."
                )
        return documents

    def _add_tokenized(self, row: Rendered) -> None:
        sequences = []
        for tokens, loss_mask in row.documents:
            loss_mask = (loss_mask | self._section.keys.train_on_input) & (np.arange(len(tokens)) > 0)
            sequences.append((tokens.astype(TOKEN), loss_mask))
        trained = np.concatenate([tokens[loss_mask] for tokens, loss_mask in sequences])
        # A template may put a line break after the token that ends the turn.
        end = next((token for token in trained[:-3:-1].tolist() if token in self._added), None)
        self._text_ends[self._tokenizer.end_of_text() if end is None else end] += 1
        if end is None and len(trained) and self._added.isdisjoint(trained.tolist()):
            self._notes.add("no_end_token", row.place)
        self._add_truncated(row, sequences)

    def _add_text(self, row: Rendered, encodings: Iterator[Encoded]) -> None:
        opening, end = self._tokenizer.opening, self._tokenizer.end_of_text()
        ids = next(encodings).tokens.tolist()
        if opening and ids[: len(opening)] == opening:
            ids = ids[len(opening) :]
        if ids[-1:] != [end] and self._section.keys.add_end_token:
            ids.append(end)
        self._text_ends[end] += 1
        # Every piece opens with context that is not trained: the opening token, or else the token before it.
        lead = max(1, len(opening))
        step = max(1, self._piece_length - lead)
        starts = range(0 if opening else 1, len(ids), step)
        for piece, start in enumerate(starts):
            tokens = np.array((opening or ids[start - 1 : start]) + ids[start : start + step], TOKEN)
            self._add_row(row, [(tokens, np.arange(len(tokens)) >= lead)], piece)
        if len(starts) != 1:
            self._notes.add("split_text" if starts else EMPTY, row.place)

    def _add_conversation(self, row: Rendered, encodings: Iterator[Encoded]) -> None:
        # The last sequence is the one with all the input.
        with_input = row.sequences[-1] if self._section.keys.train_on_input else None
        self._add_truncated(row, [self._masked(each, next(encodings), each is with_input) for each in row.sequences])

    def _add_truncated(self, row: Rendered, sequences: list[tuple[np.ndarray, np.ndarray]]) -> None:
        kept, truncated = [], False
        for tokens, trained in sequences:
            truncated |= len(tokens) > self._max_length
            if np.count_nonzero(trained := trained[: self._max_length]):  # several times quicker than `any`
                kept.append((tokens[: self._max_length], trained))
        if kept:
            self._add_row(row, kept)
        if truncated or not kept:
            self._notes.add(TRUNCATED if kept else CUT_AWAY if truncated else EMPTY, row.place)

    def _masked(self, sequence: Marked, encoding: Encoded, with_input: bool) -> tuple[np.ndarray, np.ndarray]:
        tokens = encoding.tokens
        trained = np.zeros(len(tokens), bool)
        if with_input:
            trained[:] = True
            for span in sequence.withheld:
                trained[self._tokens_of(span, sequence.text, encoding)] = False
        for span in sequence.answers:
            answer = self._tokens_of(span, sequence.text, encoding)
            trained[answer] = True
            if (last := int(tokens[answer.stop - 1])) in self._added:
                self._turn_ends[last] += 1
        trained[0] = False  # nothing comes before it to predict it
        return tokens, trained

    def _tokens_of(self, span: Span, text: str, encoding: Encoded) -> slice:
        """The tokens that hold any of these characters."""
        start, end = span
        tokens, starts, ends = encoding
        first = bisect_right(ends, start)
        stop = bisect_left(starts, end, lo=first)
        # Phi-3's role header swallows the white space after it, and is still the header.
        if first < stop and int(tokens[first]) in self._added and text[starts[first] : start].strip():
            first += 1
        return slice(first, stop)

    def _add_row(self, row: Rendered, sequences: list[tuple[np.ndarray, np.ndarray]], piece: int = 0) -> None:
        self._arrays["rows"].append((self._sequence_count, len(sequences), piece, *row.place, *row.identity))
        if row.turns:
            self._arrays["turns"] += [(self._row_count, *turn) for turn in row.turns]
        table = self._image_table if row.images else None
        if table:
            table.add_row(self._row_count, row.images)
        self._row_count += 1
        for tokens, trained in sequences:
            image_bytes = b""
            if table:
                length, image_bytes = table.add_sequence(self._sequence_count, tokens, row.images)
                tokens, trained = tokens[:length], trained[:length]
            token_bytes, mask_bytes = tokens.tobytes(), trained.tobytes()
            digest = xxhash.xxh3_64_intdigest(token_bytes + mask_bytes + image_bytes)
            self._arrays["sequences"].append((self._token_count, len(tokens), np.count_nonzero(trained), digest))
            self._arrays["tokens"].append(token_bytes)
            self._arrays["trained"].append(mask_bytes)
            self._token_count += len(tokens)
            self._sequence_count += 1


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = excerpt(text[max(0, error.start - 15) : error.start + 15], 80)
        if "\udc80" <= text[error.start] <= "\udcff":
            raise RowError(
                f"The byte {ord(text[error.start]) & 0xFF:#x} in {near} is not in the file's encoding. "
                "Set KEY.encoding, for example to cp1252."
            ) from None
        raise RowError(f"The text {near} has half of a character, such as an emoji that was cut in two.") from None
