"""Text in any usual encoding is read as written, and text that is garbled is refused."""

import json
import subprocess
import sys

import pytest

from tests.data.helpers import answers, assistant, prepare, refusal, user, write_chats, write_rows
from tuner.errors import UserError

# ruff: noqa: RUF001
WRITTEN = {
    "cp1250": "Děkujeme za vaši zprávu. Účet byl úspěšně obnoven a peníze přijdou zítra.",
    "cp1251": "Спасибо за письмо. Деньги вернутся завтра.",
    "cp1252": "Merci, à bientôt – votre reçu de 5 € est prêt.",
    "cp1253": "Ευχαριστούμε για το μήνυμά σας.",
    "cp874": "ขอบคุณสำหรับข้อความของคุณ",
    "cp932": "ご連絡ありがとうございます。",
    "cp949": "문의해 주셔서 감사합니다.",
    "gbk": "感谢您的来信，退款明天到账。",
    "mac-roman": "Schöne Grüße aus München für Sie.",
    "utf-16": "上の図を見てください。",
}


def table(tmp_path, *parts):
    path = tmp_path / "rows.csv"
    path.write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize("encoding", WRITTEN)
def test_a_table_is_read_in_its_encoding(model, tmp_path, encoding):
    content = "question;answer\n" + f"Reply?;{WRITTEN[encoding]}\n"
    assert answers(prepare(model, table(tmp_path, content.encode(encoding)))) == [f"{WRITTEN[encoding]}<|im_end|>"]


def among_plain_rows(answer):
    return "question;answer\n" + "Where is it?;It left today.\n" * 60 + f"Reply?;{answer}\n"


@pytest.mark.parametrize("answer", ["Où ?", "Perché è così", "£5", "It’s so", "Søren", "¿Dónde está?"])
def test_a_western_file_with_few_accents_is_read_as_windows_1252(model, tmp_path, answer):
    path = table(tmp_path, among_plain_rows(answer).encode("cp1252"))
    assert answers(prepare(model, path))[-1] == f"{answer}<|im_end|>"


@pytest.mark.parametrize("encoding", ["cp1251", "cp1253", "cp874", "cp932", "cp949", "gbk"])
def test_one_row_in_another_script_is_read_rightly_or_refused(model, tmp_path, encoding):
    path, written = table(tmp_path, among_plain_rows(WRITTEN[encoding]).encode(encoding)), WRITTEN[encoding]
    try:
        data = prepare(model, path)
    except UserError as refused:
        assert "line 62" in str(refused) and "dataset.encoding" in str(refused)
        data = prepare(model, path, f"dataset.encoding={encoding}")
    assert answers(data)[-1] == f"{written}<|im_end|>"


def test_one_utf8_row_in_a_windows_file_is_refused(model, tmp_path):
    path = table(tmp_path, ("q,a\n" + "x,Schöne Grüße\n" * 250).encode("cp1252"), "x,Köln\n".encode())
    assert "line 252" in refusal(model, path)


@pytest.mark.parametrize("answer", ["óþýðanlegur", "pääääääsy", "········", "«¡¿Él?!»", "½×¾÷2"])
def test_runs_of_accents_and_signs_are_not_taken_for_garbled(model, tmp_path, answer):
    assert answers(prepare(model, table(tmp_path, f"q,a\nx,{answer}\n".encode()))) == [f"{answer}<|im_end|>"]


@pytest.mark.parametrize("answer", ["a+AOk-b +ZeVnLA-", "~{<:Ky2;~}", "\x1b[1mbold\x1b[0m", "<meta charset=gbk> é"])
def test_text_about_other_encodings_is_only_text(model, tmp_path, answer):
    assert answers(prepare(model, table(tmp_path, f"q,a\nx,{answer}\n".encode()))) == [f"{answer}<|im_end|>"]


def test_a_file_cut_inside_a_character_loses_only_its_last_row(model, tmp_path):
    line = json.dumps({"q": "Wer?", "a": "Jürgen"}, ensure_ascii=False).encode() + b"\n"
    path = tmp_path / "rows.jsonl"
    path.write_bytes(line * 9 + line[: line.index(b"\xc3") + 1])
    assert "line 10" in refusal(model, path)
    assert answers(prepare(model, path, "dataset.on_error=skip")) == ["Jürgen<|im_end|>"] * 9


@pytest.mark.parametrize("answer", ["Schöne Grüße", "déjà réglé", "Спасибо", "ありがとう", "It’s so"])
def test_one_foreign_row_does_not_garble_the_others(model, tmp_path, answer):
    path = table(tmp_path, ("q,a\n" + f"x,{answer}\n" * 50).encode(), "x,Né\n".encode("cp1252"))
    message = refusal(model, path)
    assert "line 52" in message or ("line 2: " in message and "dataset.encoding=utf-8" in message)
    assert "line 52" in refusal(model, path, "dataset.encoding=utf-8")


@pytest.mark.parametrize("garbled", ["Köln".encode().decode("cp1252"), "K\ufffdln", "Ìîñêâà"])
def test_garbled_rows_are_refused_unless_they_are_meant(model, tmp_path, garbled):
    plain, broken = ([user("Where?"), assistant(town)] for town in ("Bonn", garbled))
    path = write_chats(tmp_path / "rows.jsonl", plain, plain, plain, broken)
    assert answers(prepare(model, path, "dataset.allow_garbled_text=true"))[-1] == f"{garbled}<|im_end|>"
    message = refusal(model, path)
    assert "rows.jsonl, line 4" in message and garbled in message and "dataset.allow_garbled_text" in message


def test_garbled_rows_are_found_late_in_a_file_and_a_few_are_reported(model, tmp_path, said):
    good, bad = {"text": "Köln"}, {"text": "Köln".encode().decode("cp1252")}
    assert "is garbled" in refusal(model, write_rows(tmp_path / "most.jsonl", [good] * 250 + [bad] * 500))
    prepare(model, write_rows(tmp_path / "few.jsonl", [good, good, bad]))
    assert "look garbled" in said.text and "line 3" in said.text


def test_importing_the_readers_imports_neither_library():
    code = "import sys, tuner.data.readers.sources; print(sys.modules.keys() & {'chardet', 'ftfy'})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
