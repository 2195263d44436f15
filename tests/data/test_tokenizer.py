"""The tokenizer as it is loaded, extended and exported, and plain text through it."""

import json

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from tests.data.helpers import (
    answers,
    assistant,
    chatml,
    decoded,
    make_tokenizer,
    prepare,
    refusal,
    sequences,
    tokenizer_for,
    trl_template,
    user,
    write_chats,
    write_rows,
)
from tests.support.tiny import CHATML

TURNS = [user("Q"), assistant("A")]


@pytest.fixture
def chat(tmp_path):
    return write_chats(tmp_path / "rows.jsonl", TURNS)


def edit_tokenizer(folder, edit):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    edit(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def with_bos(folder, template):
    def edit(tokenizer):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 259)])

    return edit_tokenizer(make_tokenizer(folder, template, ["<s>"], bos_token="<s>", eos_token="<|endoftext|>"), edit)


def exported(data, folder):
    folder.mkdir()
    for name, content in data.tokenizer_files.files.items():
        (folder / name).write_bytes(content)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return AutoTokenizer.from_pretrained(folder)


def test_stored_truncation_and_padding_cut_nothing_and_are_not_exported(tmp_path, chat):
    model = edit_tokenizer(make_tokenizer(tmp_path), lambda t: (t.enable_truncation(5), t.enable_padding(length=64)))
    data = prepare(model, chat)
    assert decoded(data) == [chatml(("Q", "A"))]
    stored = json.loads(data.tokenizer_files.files["tokenizer.json"])
    assert stored["truncation"] is None and stored["padding"] is None


def test_a_base_model_gets_a_choice_but_needs_none_for_plain_text(tmp_path, chat):
    model = make_tokenizer(tmp_path, None)
    message = refusal(model, chat)
    assert "no chat template" in message and "tokenizer.chat_template=chatml" in message
    assert "Did you mean chatml?" in refusal(model, chat, "tokenizer.chat_template=chatlm")
    assert answers(prepare(model, write_rows(tmp_path / "text.jsonl", [{"text": "Hi"}]))) == ["i<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "end", "added"),
    [
        ("chatml", "<|im_end|>", 0),
        ("llama3", "<|eot_id|>", 3),
        ("plain", "<|endoftext|>", 0),
        ("raw", "<|endoftext|>", 0),
    ],
)
def test_a_bundled_template_is_exported_as_trained(tmp_path, chat, name, end, added):
    data = prepare(with_bos(tmp_path, None), chat, f"tokenizer.chat_template={name}")
    [(text, trained)] = decoded(data)
    assert trained == [f"A{end}"] and text.startswith("<s>") and text.count("<s>") == 1
    loaded = exported(data, tmp_path / "final")
    assert data.vocab_size == len(loaded) == 260 + added
    assert loaded.eos_token == end and data.tokenizer_files.end_token_ids == (loaded.eos_token_id,)
    assert loaded.apply_chat_template(TURNS, return_dict=False) == sequences(data)[0].tokens.tolist()
    assert loaded("x").input_ids[0] == 259


def test_a_template_file_gains_its_terminator_and_the_users_tokens(model, tmp_path, chat, said):
    (tmp_path / "own.jinja").write_text(trl_template("gemma"))
    keys = (f"tokenizer.chat_template={tmp_path / 'own.jinja'}", "tokenizer.add_tokens=[<start_of_turn>]")
    data = prepare(model, chat, *keys)
    assert data.vocab_size == 261 and data.tokenizer_files.end_token_ids == (260,)
    assert sequences(data)[0].tokens[0] == 259 and "<end_of_turn> (id 260)" in said.text


def test_a_new_end_token_does_not_change_what_the_template_prints(tmp_path, chat):
    data = prepare(tokenizer_for(tmp_path, "phi3"), chat)
    loaded = exported(data, tmp_path / "final")
    assert loaded.eos_token == "<|end|>"
    assert loaded.apply_chat_template(TURNS, tokenize=False) == decoded(data)[0][0]


def test_the_export_of_smollm2_has_every_file_and_splits_digits_as_trained(smollm2, tmp_path):
    turns = [user("Add   12 and 30."), assistant("It is   42.")]
    data = prepare(smollm2, write_chats(tmp_path / "rows.jsonl", turns))
    present = {path.name for path in smollm2.iterdir()}
    assert present & {"vocab.json", "merges.txt", "special_tokens_map.json"} <= set(data.tokenizer_files.files)
    loaded = exported(data, tmp_path / "final")
    assert loaded.apply_chat_template(turns, return_dict=False) == sequences(data)[0].tokens.tolist()


def test_files_from_transformers_5_are_exported_in_a_form_that_4_reads(tmp_path, chat):
    model = make_tokenizer(tmp_path, None, tokenizer_class="TokenizersBackend", extra_special_tokens=["<|im_start|>"])
    (model / "chat_template.jinja").write_text(CHATML)
    settings = json.loads(prepare(model, chat).tokenizer_files.files["tokenizer_config.json"])
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and settings["chat_template"] == CHATML
    assert "extra_special_tokens" not in settings and settings["additional_special_tokens"] == ["<|im_start|>"]


def test_rows_with_tools_take_the_template_named_for_them(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": trl_template("qwen2_5")}]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": TURNS}, {"messages": TURNS, "tools": [{"name": "f"}]}])
    plain, with_tools = decoded(prepare(make_tokenizer(tmp_path, named), path))
    assert plain == chatml(("Q", "A")) and "<tools>" in with_tools[0]


def test_another_tokenizer_and_a_missing_one(model, tmp_path, chat):
    other = tokenizer_for(tmp_path / "other", "gemma")
    assert answers(prepare(model, chat, f"tokenizer.path={other}")) == ["A<end_of_turn>"]
    assert "no tokenizer.json" in refusal(model, chat, f"tokenizer.path={tmp_path}")


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("length", [6, 7, 8, 23])
def test_long_text_is_split_and_every_token_is_trained_once(tmp_path, bos, length):
    model = with_bos(tmp_path, None) if bos else make_tokenizer(tmp_path, None, eos_token="<|endoftext|>")
    words = "abcdefghijklmnopqrstuvwxyz"[:length]
    data = prepare(model, write_rows(tmp_path / "rows.jsonl", [{"text": words}]), "tokenizer.max_seq_len=8")
    assert "".join(answers(data)) == (words if bos else words[1:]) + "<|endoftext|>"
    assert max(len(sequence.tokens) for sequence in sequences(data)) <= 8
    assert all(text.startswith("<s>") == bos for text, _ in decoded(data))
    assert data.inputs["train"][0]["rows_truncated"] == 0


def test_text_that_has_its_own_markers_does_not_get_them_twice(tmp_path):
    data = prepare(with_bos(tmp_path, None), write_rows(tmp_path / "rows.jsonl", [{"text": "<s>Hi<|endoftext|>"}]))
    assert decoded(data) == [("<s>Hi<|endoftext|>", ["Hi<|endoftext|>"])]


def test_a_turn_that_ends_with_no_token_is_refused_with_the_key_that_adds_it(chats, tmp_path):
    model = make_tokenizer(tmp_path, CHATML.replace("<|im_end|>", "<|done|>"))
    fix = 'tokenizer.add_tokens=["<|done|>"]'
    assert fix in refusal(model, chats)
    assert prepare(model, chats, fix).tokenizer_files.end_token_ids == (259,)
    assert prepare(model, chats, "resume_from_checkpoint=earlier/step_2").tokenizer_files.end_token_ids == ()
