"""The recipe `generate`, as it is typed."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.evaluation.answering import asked, read_lines, their_answers, write_lines
from tests.models import zoo
from tests.support.tiny import write_tokenizer

TEXTS = ["Où est 4411?", 'He said "no", twice']


@pytest.fixture
def generate(command, tiny_model):
    return lambda *words, **options: command(
        "run", "generate", f"model.path={tiny_model}", "max_new_tokens=8", *words, **options
    )


def same_text(streamed, whole):
    """A random model may end in half a character, which a stream holds back."""
    return streamed.strip().rstrip("\ufffd") == whole.rstrip("\ufffd")


def test_a_prompt_needs_no_rows_and_no_folder(command, tiny_model):
    text = '{"a": 1}'
    out = command("run", f"prompt={text}", f"model.path={tiny_model}", "prompt.system=Be brief", "max_new_tokens=8").out
    assert same_text(out, their_answers(tiny_model, [asked(text, "Be brief")], 8)[0])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.txt", 'Où est 4411?\r\n\r\nHe said "no", twice\r\n'.encode("utf-16"), []),
        ("a.csv", 'Question\r\nOù est 4411?\r\n"He said ""no"", twice"\r\n'.encode("utf-8-sig"), []),
        (
            "a.csv",
            'ID;Ticket\n1;Où est 4411?\n2;"He said ""no"", twice"'.encode("cp1252"),
            ["prompt.column_map.prompt=Ticket", "prompt.encoding=cp1252"],  # one accent fits several encodings
        ),
        ("a.csv", 'question,answer\nOù est 4411?,\n"He said ""no"", twice",x'.encode(), []),
        ("a.json", json.dumps(TEXTS).encode(), []),
        (
            "a.json",
            json.dumps([{"messages": [*asked(t), {"role": "assistant", "content": "x"}]} for t in TEXTS]).encode(),
            [],
        ),
    ],
)
def test_files_of_prompts(generate, tiny_model, name, content, settings):
    Path(name).write_bytes(content)
    lines = read_lines(generate(f"prompt.path={name}", *settings).out)
    assert [line["prompt"] for line in lines] == [asked(text) for text in TEXTS]
    assert [line["answer"] for line in lines] == their_answers(tiny_model, map(asked, TEXTS), 8)
    assert lines[0]["row"].startswith(f"{name}, ")


def test_what_is_not_used_as_meant_is_named(generate):
    Path("a.csv").write_text("Where is it?\nAnd this?\n")
    assert "the column 'Where is it?'" in generate("prompt.path=a.csv").err
    messages = generate("prompt=a.csv", "eval.turns=all").err
    assert "prompt.path=a.csv" in messages and "eval.turns is all" in messages


def test_the_exports_system_prompt_and_end_tokens(command, tiny_model):
    model = Path(shutil.copytree(tiny_model, "export"))
    (model / "tune.json").write_text(json.dumps({"format": 1, "system_prompt": "Route it"}))
    write_lines(Path("a.jsonl"), [{"prompt": "Hi"}, {"prompt": "Hi", "system": "Its own"}])

    def answers(*settings):
        return read_lines(command("run", "model.path=export", "prompt.path=a.jsonl", "max_new_tokens=6", *settings).out)

    conversations = [asked("Hi", "Route it"), asked("Hi", "Its own")]
    assert [(a["answer"], a["cut_off"]) for a in answers()] == [
        (t, True) for t in their_answers(model, conversations, 6)
    ]
    assert [a["prompt"] for a in answers("dataset.system_prompt=New")] == [asked("Hi", "New")] * 2
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(263))}))
    assert [(a["answer"], a["cut_off"]) for a in answers("limit=1")] == [("", False)]


def test_a_model_with_several_system_prompts_is_told_which_applies(command, tiny_model):
    record = Path(shutil.copytree(tiny_model, "export"), "tune.json")
    record.write_text(json.dumps({"format": 1, "system_prompt": None, "system_prompts": ["Route it", "Sum it up"]}))
    ask = ["run", "generate", "model.path=export", "max_new_tokens=2"]
    for prompt in (["prompt.user=Hi"], []):
        refusal = command(*ask, *prompt, status=2).err
        assert "prompt.system" in refusal and "Route it" in refusal and "Sum it up" in refusal
    command(*ask, "prompt.user=Hi", "prompt.system=Route it")
    command(*ask, f"prompt.path={write_lines(Path('a.jsonl'), [{'prompt': 'Hi', 'system': 'Its own'}])}")
    record.write_text(json.dumps({"format": 1, "system_prompt": None, "system_prompts": ["Route it", None]}))
    command(*ask, "prompt.user=Hi")


def test_a_chat_remembers_until_it_is_new(generate, tiny_model, monkeypatch):
    from tuner.generation.generator import Generator

    seen, stream = [], Generator.stream
    monkeypatch.setattr(Generator, "stream", lambda self, p, write: seen.append(p.messages) or stream(self, p, write))
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n/new\nThree\n"))
    out = generate("prompt.system=S").out
    first, last = their_answers(tiny_model, [asked("One", "S"), asked("Three", "S")], 8)
    second = [*asked("One", "S"), {"role": "assistant", "content": first}, *asked("Two")]
    assert seen == [asked("One", "S"), second, asked("Three", "S")]
    assert first.rstrip("\ufffd") in out and last.rstrip("\ufffd") in out


def test_a_model_without_a_template_continues_the_text(command, tiny_model):
    model = Path(shutil.copytree(tiny_model, "base"))
    write_tokenizer(model, chat_template=None)
    out = command("run", "model.path=base", "prompt=Once upon", "max_new_tokens=8").out
    assert same_text(out, their_answers(model, [asked("Once upon")], 8, template="{{ messages[0].content }}")[0])
    assert "no chat template" in command("run", "generate", "model.path=base", status=2).err


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_peft_adapter(command, tiny_model, family):
    from peft import LoraConfig, get_peft_model

    base = tiny_model if family == "llama" else zoo.make(Path("base"), *zoo.FALLBACK[family])
    torch.manual_seed(0)
    options = {"use_dora": family == "llama", "fan_in_fan_out": family == "gpt2", "lora_alpha": 16}
    model = get_peft_model(zoo.load(base), LoraConfig(r=2, target_modules="all-linear", **options)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.3)
    model.save_pretrained("adapter", save_embedding_layers=False)
    write_lines(Path("a.jsonl"), [{"prompt": text} for text in TEXTS])
    lines = read_lines(command("run", "model.path=adapter", "prompt.path=a.jsonl", "max_new_tokens=8").out)
    expected = their_answers(base, map(asked, TEXTS), 8, model)
    assert [line["answer"] for line in lines] == expected != their_answers(base, map(asked, TEXTS), 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["prompt=" + "x" * 600], "takes from 1 to 512"),
        (["prompt=Hi", "prompt.path=a.jsonl"], "prompt.user is set too"),
        (["prompt=Hi", "limit=3"], "no file of prompts"),
        (["prompt.path=missing.csv"], "prompt.path is missing.csv"),
        (["prompt.path=a.jsonl"], "a.jsonl, line 2"),
        (["prompt.path=a.csv"], "'ID', 'Ticket' is known to hold prompts"),
        (["prompt.path=lines"], "end its name with .txt"),
        (["prompt.path=a.jsonl", "prompt.encoding=klingon"], "not a text encoding"),
        (["prompt=Hi", "tensor_parallel_dim=2"], "does not divide the 1 process"),
        (["prompt=Hi", "--smoke"], "trains nothing"),
    ],
)
def test_refusals(generate, settings, message):
    write_lines(Path("a.jsonl"), [{"prompt": "Hi"}, {"prompt": ""}])
    Path("a.csv").write_text("ID,Ticket\n1,Hi\n")
    Path("lines").write_text("One\nTwo\n")
    assert message in generate(*settings, status=2).err
