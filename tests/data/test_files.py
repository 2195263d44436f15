"""Files as people save them give the tokens of a clean one, or a message that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import answers, assistant, call, chatml, decoded, prepare, refusal, user, write_rows
from tuner.data.readers import json_rows, limits, text

PAIRS = [("Où est le café, José?", "Là; “tout droit” €5"), ('Say "hi"\nthen go', "007"), ("Price?", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [chatml(pair) for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), rows=PAIRS, **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAVED = {
    "clean.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no_suffix": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined_boms.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "cp1252.jsonl": JSONL.encode("cp1252"),
    "crlf_and_blank.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50").rstrip(),
    "zipped.JSONL.gz": gzip.compress(JSONL.encode("utf-16")),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS, indent=2).replace("}\n]", "},\n]"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "examples.json": json.dumps({"examples": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: {number: row[name] for number, row in enumerate(ROWS)} for name in ROWS[0]}),
    "clean.csv": table(),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "old_mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(";").encode("cp1252"),
    "hint.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "unicode_text.txt": table("\t").encode("utf-16"),
    "title.csv": "Support tickets, March\nExported by,Ana\n,\n" + table(),
    "padded_title.csv": "Text;\n\n" + table(";") + ";\n;\n",
    "names.csv": table(header=(" Question ", "ANSWER")),
    "all_quoted.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "empty_columns.csv": table(header=("", "question", "answer", ""), rows=[("", *pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "joined_boms.csv": "\ufeff" + table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:], quoting=csv.QUOTE_ALL),
    "joined_in_another_order.csv": table(rows=PAIRS[:1])
    + table(header=("Answer", "Question"), rows=[pair[::-1] for pair in PAIRS[1:]]),
    "utf16_without_bom.csv": table().encode("utf-16-le"),
    "zipped.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_saved_gives_the_clean_tokens(model, tmp_path, name):
    assert decoded(prepare(model, saved(tmp_path, name, SAVED[name]))) == EXPECTED


def test_another_encoding_is_announced_with_a_decoded_line_on_every_start(model, tmp_path, said):
    path = saved(tmp_path, "rows.csv", table().encode("cp1252"))
    for _ in range(2):
        said.clear()
        prepare(model, path)
        assert "Windows-1252" in said.text and "line 2" in said.text and "Où est le café" in said.text


@pytest.mark.parametrize("answer", ["€5", "£3", "±§¶•ªº", "日本語", "😀"])
def test_short_utf8_is_never_taken_for_windows_1252(model, tmp_path, said, answer):
    assert answers(prepare(model, saved(tmp_path, "a.csv", f"q,a\nx,{answer}\n"))) == [f"{answer}<|im_end|>"]
    assert "UTF-8" not in said.text


def test_the_encoding_key_wins(model, tmp_path):
    path = saved(tmp_path, "rows.csv", "question,answer\nКак?,Так\n".encode("cp1251"))  # noqa: RUF001
    assert answers(prepare(model, path, "dataset.encoding=cp1251")) == ["Так<|im_end|>"]
    path = saved(tmp_path, "bare.csv", table(rows=PAIRS[1:]).encode("utf-16-le"))
    assert "full of zero bytes" in refusal(model, path, "dataset.encoding=utf-8")
    assert decoded(prepare(model, path, "dataset.encoding=utf-16-le")) == EXPECTED[1:]


def test_a_foreign_byte_past_the_sample_names_its_line(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 33)
    content = ("question,answer\n" + "q,été\n" * 9).encode() + "q,é\n".encode("cp1252")
    message = refusal(model, saved(tmp_path, "rows.csv", content))
    assert "line 11" in message and "0xe9" in message and "dataset.encoding" in message


def test_a_tsv_without_quoting_keeps_its_quotes(model, tmp_path):
    path = saved(tmp_path, "rows.tsv", 'question\tanswer\n"Hi," she said\tok\n"open\t5" nail\nq\ta\n')
    assert decoded(prepare(model, path)) == [
        chatml(pair) for pair in [('"Hi," she said', "ok"), ('"open', '5" nail'), ("q", "a")]
    ]


def test_one_stray_quote_decides_for_every_row_of_a_tsv(model, tmp_path):
    pairs = [("Say it", '"Good night"'), ("Nail?", '"thin'), ("Length?", '3"'), ('"Hi" is?', "a word")]
    path = saved(tmp_path, "rows.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in pairs))
    assert decoded(prepare(model, path)) == [chatml(pair) for pair in pairs]


def test_a_tsv_whose_quotes_could_be_either_is_refused_until_the_config_says(model, tmp_path):
    path = saved(tmp_path, "rows.tsv", 'question\tanswer\nNail?\t"thin\nLength?\t3"\n')
    assert "line 2: A quote opens here" in refusal(model, path)
    assert answers(prepare(model, path, "dataset.quoting=false")) == ['"thin<|im_end|>', '3"<|im_end|>']
    assert answers(prepare(model, path, "dataset.quoting=true")) == ["thin\nLength?\t3<|im_end|>"]
    path = saved(tmp_path, "both.tsv", table("\t") + 'Length?\t3" or so\n')
    assert "line 6: A quote here is part of the text, but line 3" in refusal(model, path)


def test_the_delimiter_key_wins(model, tmp_path):
    assert decoded(prepare(model, saved(tmp_path, "rows.csv", table("~")), "dataset.delimiter='~'")) == EXPECTED


CELL = st.text(st.sampled_from('ab ,;|\t"\n\\é\u2028'), max_size=8).map(lambda inner: f"x{inner}y")


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_table_is_read_back(model, tmp_path_factory, pairs, delimiter):
    path = saved(tmp_path_factory.mktemp("any"), "rows.csv", table(delimiter, rows=pairs))
    could_be_two_rows = delimiter == "\t" and any("\n" in cell for pair in pairs for cell in pair)
    overrides = ["dataset.quoting=true"] if could_be_two_rows else []
    assert decoded(prepare(model, path, *overrides)) == [chatml(pair) for pair in pairs]


VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.fixed_dictionaries({"a": VALUE}), max_size=5), st.sampled_from([None, 1]), st.integers(1, 40))
def test_any_json_array_is_read_back_across_chunks(rows, indent, chunk):
    content = json.dumps(rows, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        unit, read = json_rows.read_json(io.StringIO(content), content, lambda names: True)
        found = list(read)
    assert [row for _, row in found] == rows
    if unit == "line":
        assert all("{" in content.split("\n")[line - 1] for line, _ in found)
    else:
        assert [number for number, _ in found] == list(range(1, len(rows) + 1))


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.jsonl", JSONL + '\n{"question": "q", "answer": "cut\n', ["line 5", "not valid JSON", "on_error=skip"]),
        ("a.jsonl", '{"question": "q", "answer\n' + JSONL, ["line 1", "not valid JSON"]),
        ("a.jsonl", JSONL + '{"question": "q"}\n', ["line 4", "no 'answer'"]),
        ("a.jsonl", JSONL + '{"question": "q", "answer": null}\n', ["line 4", "'answer' is null"]),
        ("a.jsonl", JSONL + '{"question": "q", "answer": NaN}\n', ["line 4", "'answer' is null"]),
        ("a.jsonl", JSONL + '"words"\n', ["line 4", "not an object"]),
        ("a.jsonl", JSONL + '{"question": "q", "answer": "\\ud83d"}\n', ["line 4", "half of a character"]),
        ("a.json", json.dumps(ROWS, indent=1).replace('"007"', "oops"), ["line 8", "Not valid JSON"]),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], ["ends before the ]"]),
        ("a.json", json.dumps([*ROWS, {"question": "q"}]), ["row 4", "no 'answer'"]),
        ("a.json", json.dumps({"data": [*ROWS, {"question": "q"}]}, indent=1), ["row 4", "no 'answer'"]),
        ("a.json", json.dumps([user("q"), assistant("a")]), ["one message, not a conversation"]),
        ("a.csv", "chat_id,role,content\n1,user,q\n1,assistant,a\n", ["line 2", "one message, not a conversation"]),
        ("a.csv", ",text,label\n0,Lost scan,document\n1,Slow,web\n", ["line 2", "{prompt: text, completion: label}"]),
        ("a.csv", "question,A,B,correct\nWhy?,So,Thus,B\n", ["not a shape that we know"]),
        ("a.csv", "question,history,answer\nWhy?,smoker,So\n", ["history", "rename it"]),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd....", ["cannot be read"]),
        ("a.csv", "question,answer\nWhy\nnot?,So\n", ["line 2", "1 cell,", "line break"]),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), ["inside 'train'", "dataset.transform"]),
        ("a.csv", table() + "one, two,three\n", ["line 6", "3 cells", "quotes"]),
        ("a.csv", table() + '"open,a\nq,a\n', ["line 6", "opens with a quote"]),
        ("a.csv", table() + ",a\n", ["line 6", "'question' is empty"]),
        ("a.csv", "question,answer,answer\nq,a,b\n", ["two columns named 'answer'"]),
        ("a.csv", "How?,So\nWhy?,Because\n", ["needs a header", "column_map"]),
        ("a.csv", "Ticket,Team\nLost scan,document\nSlow,web\n", ["'Ticket', 'Team'", "column_map"]),
        ("a.csv", "question,answer\n", ["no rows"]),
        ("a.jsonl", "", ["no rows"]),
        ("a.csv", "", ["no rows"]),
        ("a.xlsx", b"PK\x03\x04....", ["cannot be read as a workbook"]),
        ("a.parquet", "not parquet", ["cannot be read as Parquet"]),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], ["cannot be read"]),
        ("a.dat", "just words", ["end its name with .txt"]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_fault_is_named_with_its_file_and_line(model, tmp_path, name, content, named):
    message = refusal(model, saved(tmp_path, name, content))
    assert all(words in message for words in [name, *named]), message


def test_rows_that_share_a_line_are_counted_also_from_the_cache(model, tmp_path, said):
    path = saved(tmp_path, "rows.json", json.dumps([*ROWS, {"question": "q", "answer": ""}]))
    for _ in range(2):
        said.clear()
        prepare(model, path)
        assert "rows.json, row 4)" in said.text


def test_a_column_of_text_after_an_unnamed_index(model, tmp_path):
    path = saved(tmp_path, "rows.csv", ",text\n0,One\n1,Two\n2,Three\n")
    assert answers(prepare(model, path)) == [f"{rest}<|im_end|>" for rest in ("ne", "wo", "hree")]


@pytest.mark.parametrize(
    ("name", "content", "overrides"),
    [
        ("a.md", "# Sums\n\n| Input | Output |\n| --- | --- |\n| 1 2 | 3 |", []),
        ("a.txt", "Images, text, and sound\nare kinds of data.\nSo is film.", []),
        ("a.txt", "question,answer\nq,a", ["dataset.text_unit=paragraph"]),
    ],
)
def test_prose_is_not_taken_for_a_table(model, tmp_path, name, content, overrides):
    [(text, _)] = decoded(prepare(model, saved(tmp_path, name, content), *overrides))
    assert text == f"{content}<|im_end|>"


def test_parquet_in_gzip(model, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    path = saved(tmp_path, "rows.parquet.gz", gzip.compress((tmp_path / "rows.parquet").read_bytes()))
    assert decoded(prepare(model, path)) == EXPECTED


def test_skipping_counts_broken_rows_up_to_a_share(model, tmp_path, said):
    path = saved(tmp_path, "rows.csv", table(rows=PAIRS[2:]) + '"open,a\n' + "q,a\n" * 8)
    data = prepare(model, path, "dataset.on_error=skip")
    assert len(data.splits["train"]) == 9 and data.inputs["train"][0]["rows_skipped"] == 1
    assert "1 row: broken, and skipped" in said.text and "line 3: A cell opens with a quote" in said.text
    message = refusal(model, path, "dataset.on_error=skip", "dataset.max_skipped=0.05")
    assert "dataset.max_skipped is 0.05" in message and "10% of the 10 rows" in message


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("form", ["{}\n", "[\n{}\n]"])
def test_deep_nesting_is_refused(model, tmp_path, depth, form):
    row = '{"question": "q", "answer": ' + "[" * depth + "]" * depth + "}"
    assert "more than 100 levels" in refusal(model, saved(tmp_path, "rows.json", form.format(row)))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '{{"text": "{}"}}\n'),
        ("a.json", '[\n{{"text": "{}"}}]'),
        ("a.csv", 'text\nok\n"{}"\n'),
        ("a.txt", "{}"),
    ],
)
def test_a_huge_row_is_refused(model, tmp_path, monkeypatch, name, form):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 1000)
    assert "more than 1,000 characters" in refusal(model, saved(tmp_path, name, form.format("word " * 1000)))


def test_parquet_tool_calls_do_not_gain_other_rows_arguments(model, tmp_path):
    calls = [call({"city": "Oslo"}), call({"amount": 3}, "convert")]
    rows = [{"messages": [user("q"), assistant(None, tool_calls=[each])]} for each in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    data = prepare(model, tmp_path / "rows.parquet", "tokenizer.chat_template=chatml")
    assert answers(data) == [f"<tool_call>\n{json.dumps(each['function'])}\n</tool_call><|im_end|>" for each in calls]


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("file", ["One\nTwo\n\n\n  Three"]), ("paragraph", ["One\nTwo", "  Three"]), ("line", ["One", "Two", "  Three"])],
)
def test_plain_text_units(model, tmp_path, unit, documents):
    data = prepare(
        model, saved(tmp_path, "book.txt", "\r\nOne\r\nTwo\r\n\r\n\r\n  Three\r\n"), f"dataset.text_unit={unit}"
    )
    assert [text for text, _ in decoded(data)] == [f"{document}<|im_end|>" for document in documents]


def test_globs_and_folders_are_read_in_name_order(model, tmp_path, said):
    write_rows(tmp_path / "b" / "more.jsonl", ROWS[1:])
    saved(tmp_path, "a.csv", table(rows=PAIRS[:1]))
    for name in ("README.md", "notes.txt", ".hidden.jsonl", "~$a.csv"):
        saved(tmp_path, name, "not data")
    assert decoded(prepare(model, tmp_path)) == EXPECTED
    assert "not reading notes.txt" in said.text
    assert decoded(prepare(model, tmp_path / "**" / "m*.jsonl")) == EXPECTED[1:]


def test_a_folder_with_splits_never_trains_on_its_test_file(model, tmp_path):
    write_rows(tmp_path / "train-00000.jsonl", ROWS[:2])
    write_rows(tmp_path / "test-00000.jsonl", ROWS[2:])
    data = prepare(model, tmp_path, f"dataset_test.path={tmp_path}")
    assert decoded(data) == EXPECTED[:2] and decoded(data, "test") == EXPECTED[2:]
    assert "Set dataset_val.split to test, train" in refusal(model, tmp_path, f"dataset_val.path={tmp_path}")


def test_a_missing_file_names_the_nearest(model, tmp_path):
    write_rows(tmp_path / "chats.jsonl", ROWS)
    message = refusal(model, tmp_path / "chat.jsonl")
    assert message.startswith("dataset.path is") and "Did you mean" in message and "chats.jsonl" in message


@pytest.mark.parametrize("key", ["name=main", "revision=v1", "delimiter=';'", "quoting=false", "text_unit=line"])
def test_a_key_that_these_files_have_no_use_for_is_refused(model, tmp_path, key):
    assert f"dataset.{key.partition('=')[0]} is" in refusal(
        model, write_rows(tmp_path / "a.jsonl", ROWS), f"dataset.{key}"
    )
