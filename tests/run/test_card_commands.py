"""The commands on a card, and the files that other tools read from an export."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers

from tests.run.harness import Job, transformers_loss
from tests.support.cards import PARSER, card, requests_in
from tuner.checkpoint.model_files import for_other_tools
from tuner.cli.main import main
from tuner.core.atomic_files import json_bytes, write_files
from tuner.run.publish.serving import tool_parser

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
QUICK = ("max_steps=1", "save_at_end=false")


def server_command(folder):
    return next(token.content for token in PARSER.parse(card(folder)) if token.type == "fence")


@pytest.mark.parametrize("setting", ["lora.use_dora=true", f"tokenizer.add_tokens={[f'<{n}>' for n in range(9)]}"])
def test_an_adapter_that_vllm_rejects_is_merged_first(tiny_model, chats, tmp_path, monkeypatch, setting):
    job = Job(tiny_model, chats, tmp_path / "out")
    job.train("lora.rank=2", "optimizer.lr=3e-2", "lr_scheduler.name=constant", setting, *QUICK)
    adapter = job.out / "final" / "adapter"
    command = server_command(adapter)
    assert "--enable-lora" not in command and command.endswith("vllm serve to_serve --served-model-name finetuned\n")

    monkeypatch.chdir(adapter)
    monkeypatch.setattr(sys, "argv", ["-", str(tiny_model)])
    exec(command.partition("<<'PYTHON'\n")[2].partition("\nPYTHON\n")[0], {})
    trained = transformers_loss(job.out / "final", chats)
    assert transformers_loss(adapter / "to_serve", chats) == pytest.approx(trained, rel=1e-5)
    assert abs(transformers_loss(tiny_model, chats) - trained) > 1e-3


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3", "hermes"),
        ("qwen3_6", "qwen3_coder"),
        ("llama3_1", "llama3_json"),
        ("glm4moe", "glm45"),
        ("gptoss", "openai"),
        ("llama3", None),
        ("deepseekv3", None),
    ],
)
def test_the_tool_parser_follows_the_templates_notation(template, parser):
    assert tool_parser((TEMPLATES / f"{template}.jinja").read_text()) == parser


def test_a_model_that_calls_tools_is_served_with_its_parser(tiny_model, tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    row = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    job = Job(tiny_model, tmp_path / "rows.jsonl", tmp_path / "out")
    template = f"tokenizer.chat_template={TEMPLATES / 'qwen2_5.jinja'}"
    job.train(template, "tokenizer.max_seq_len=1024", "lora.rank=12", "lora.tokens=[]", *QUICK)
    flags = "--enable-auto-tool-choice --tool-call-parser hermes\n"
    assert server_command(job.out / "final") == f"vllm serve . --served-model-name finetuned {flags}"
    assert server_command(job.out / "final/adapter").endswith(f"--max-lora-rank 16 --lora-modules finetuned=. {flags}")
    assert str(TEMPLATES) not in card(job.out / "final")


def test_a_fixed_format_is_spelt_out_as_it_was_trained(tiny_model, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("prompt,completion\nYOUR PROMPT,Yes\n")
    job = Job(tiny_model, tmp_path / "rows.csv", tmp_path / "out")
    job = job.plus("tokenizer.format=phi4", "dataset.system_prompt=Be brief.", *QUICK)
    job.train()
    [request] = requests_in(card(job.out / "final"))
    capsys.readouterr()
    assert main(["data", "--json", *job.overrides()]) == 0
    served = Tokenizer.from_file(str(job.out / "final" / "tokenizer.json")).encode(request["prompt"] + "Yes<|im_end|>")
    assert json.loads(capsys.readouterr().out)["input_ids"] == served.ids


def test_an_export_has_no_file_that_outranks_its_template_and_no_local_path(tiny_model, chats, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    write_files(model, dict.fromkeys(["tekken.json", "tokenizer.model.v3"], b"{}"))
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")]:
        (model / name).write_bytes(json_bytes(json.loads((model / name).read_text()) | {key: str(tmp_path / "x")}))
    Job(model, chats, tmp_path / "out").train("lora.rank=2", *QUICK)
    files = [path for path in (tmp_path / "out" / "final").rglob("*") if path.is_file()]
    assert not {"tekken.json", "tokenizer.model.v3"} & {path.name for path in files}
    # peft finds a local base model by that path.
    assert [path.name for path in files if os.fsencode(tmp_path) in path.read_bytes()] == ["adapter_config.json"]


def test_phi_4_names_the_class_that_llama_cpp_looks_for_and_tokenises_as_trained(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    stored = json.loads((tiny_model / "tokenizer.json").read_text())
    stored["model"] |= {"vocab": stored["model"]["vocab"] | {"aa": 259}, "merges": [["a", "a"]]}
    tokenizer = Tokenizer.from_str(json.dumps(stored | {"added_tokens": []}))
    # Like Phi-4's, it splits text by a rule of its own, which the class GPT2Tokenizer would lose.
    own_rule = pre_tokenizers.Split("a", "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([own_rule, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    files = {"tokenizer.json": tokenizer.to_str().encode()}
    files["tokenizer_config.json"] = json_bytes({"tokenizer_class": "PreTrainedTokenizerFast"})
    files |= {f"adapter/{name}": content for name, content in files.items()}
    write_files(tmp_path, for_other_tools(files | {"config.json": json_bytes({"model_type": "phi3"})}))
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["tokenizer_class"] == "GPT2Tokenizer"
    for folder in (tmp_path, tmp_path / "adapter"):
        assert AutoTokenizer.from_pretrained(folder).encode("aaaa b") == tokenizer.encode("aaaa b").ids


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("export step_1 model.gguf", "convert_hf_to_gguf.py model --outfile model.gguf"),
        ("export step_1 model.safetensors", "Name a folder: tune export step_1 model"),
        ("export step_1 s3://bucket/model", "is a URL"),
        ("export gs://bucket/step_1 model", "is a URL"),
        ("report run --output s3://bucket/page.html", "is a URL"),
        ("download org/model --output-dir s3://bucket/model", "is a URL"),
        ("cp dpo s3://bucket/mine.py", "is a URL"),
    ],
)
def test_a_destination_that_is_no_local_folder_is_refused(tmp_path, monkeypatch, capsys, command, phrase):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert phrase in capsys.readouterr().err and not list(tmp_path.iterdir())
