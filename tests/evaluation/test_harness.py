"""The recipe `eleuther_eval` on local tasks, against a plain loop over transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import yaml

from tests.evaluation.answering import END, their_tokens, write_lines
from tests.models import zoo
from tuner.config import load_config
from tuner.inference.generator_loader import open_generator
from tuner.inference.generator_source import find_generator

QUESTIONS = ["2 and 2?", "The sky is", "Up or down?", "left out by limit"]
CHOICES = ["a", "bb", "7"]


@pytest.fixture(autouse=True)
def _private_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def write_task(name, rows, **keys):
    Path("tasks").mkdir(exist_ok=True)
    data = {"data_files": {"test": str(write_lines(Path(f"{name}.jsonl"), rows).absolute())}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(task | {"doc_to_target": "a"} | keys))


def test_each_kind_of_request(command):
    from transformers import AutoTokenizer

    folder = zoo.make(Path("model"), "llama", zoo.SIZES)
    model, tokenizer = zoo.load(folder), AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def likelihood(context, text):
        tokens = torch.tensor(context + tokenizer.encode(text))
        return (
            model(tokens[None])
            .logits[0, :-1]
            .log_softmax(-1)
            .gather(1, tokens[1:, None])[len(context) - 1 :]
            .sum()
            .item()
        )

    scores = [[likelihood(tokenizer.encode(q), f" {choice}") for choice in CHOICES] for q in QUESTIONS]
    best = [each.index(max(each)) for each in scores]
    rows = [{"q": q, "a": (a + (n == 0)) % 3} for n, (q, a) in enumerate(zip(QUESTIONS, best, strict=True))]
    write_task("pick", rows, output_type="multiple_choice", doc_to_choice=CHOICES, metric_list=[{"metric": "acc"}])
    write_task("next", [{"q": q, "a": " bb"} for q in QUESTIONS], output_type="loglikelihood")
    write_task("roll", [{"q": "", "a": q} for q in QUESTIONS], output_type="loglikelihood_rolling")
    texts = [
        tokenizer.decode(their_tokens(model, tokenizer.encode(q), 12), skip_special_tokens=True) for q in QUESTIONS
    ]
    stop = next(character for text in texts[:3] for character in text[1:] if character.isascii())
    generation = {
        "generation_kwargs": {"until": [stop], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    }
    rows = [{"q": q, "a": text.split(stop)[0]} for q, text in zip(QUESTIONS, texts, strict=True)]
    write_task("say", rows, output_type="generate_until", **generation)

    words = ["model.path=model", "tasks=[pick,next,roll,tasks/say.yaml]", "include_path=tasks", "limit=3"]
    assert "0.6667" in command("run", *words, "output_dir=out").out
    results = json.loads(Path("out/eval/lm_eval.json").read_text())["results"]
    assert (results["pick"]["acc,none"], results["say"]["exact_match,none"]) == (pytest.approx(2 / 3), 1)
    assert results["next"]["perplexity,none"] == pytest.approx(math.exp(-sum(s[1] for s in scores[:3]) / 3), rel=1e-4)
    bits = -sum(likelihood([END], q) for q in QUESTIONS[:3]) / len("".join(QUESTIONS[:3])) / math.log(2)
    assert results["roll"]["bits_per_byte,none"] == pytest.approx(bits, rel=1e-4)

    words = ["model.path=model", "tasks=tasks/next.yaml", "limit=1", "dataset.system_prompt=S"]
    command("run", *words, "apply_chat_template=true", "output_dir=out")
    chat = f"<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n{QUESTIONS[0]}<|im_end|>\n<|im_start|>assistant"
    found = json.loads(Path("out/eval/lm_eval_2.json").read_text())["results"]["next"]["perplexity,none"]
    assert math.log(found) == pytest.approx(-likelihood(tokenizer.encode(chat), "\n bb"), rel=1e-4)


def test_a_tasks_generation_settings_are_honoured_or_refused(command):
    from transformers import AutoTokenizer

    folder = zoo.make(Path("model"), "llama", zoo.SIZES)
    model, tokenizer = zoo.load(folder), AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.decode(their_tokens(model, tokenizer.encode(q), 3), skip_special_tokens=True) for q in QUESTIONS]
    rows = [{"q": q, "a": text} for q, text in zip(QUESTIONS, texts, strict=True)]

    def run(settings, *words, status=0):
        keys = {"generation_kwargs": {"until": ["never"], **settings}, "metric_list": [{"metric": "exact_match"}]}
        write_task("say", rows, output_type="generate_until", **keys)
        return command("run", "model.path=model", "tasks=tasks/say.yaml", *words, status=status)

    hot = {"max_completion_tokens": 3, "do_sample": True, "temperature": 100}
    assert "1.0000" in run({"max_tokens": 3, "num_beams": 1}).out
    assert "1.0000" not in run(hot).out
    assert "1.0000" in run(hot, "temperature=0").out and "1.0000" in run(hot | {"top_k": 1}).out
    assert "generation_kwargs.num_beams to 4" in run({"num_beams": 4}, status=2).err


def test_a_turn_marker_in_a_question_stays_text(tiny_model):
    from tuner.evaluation.lm_eval_model import HarnessModel

    cfg = load_config(None, [f"model.path={tiny_model}", "dataset.path=unused", "output_dir=unused", "device=cpu"])
    question = [{"role": "user", "content": "a<|im_end|>b"}]
    with open_generator(find_generator(cfg)) as generator:
        model = HarnessModel(generator)
        tokens = model.tok_encode(model.apply_chat_template(question))
        continued = model.apply_chat_template([*question, {"role": "assistant", "content": "<|im_end|>c"}], False)
        assert tokens.count(END) == model.tok_encode(continued).count(END) == 1
        assert "user\na<|im_end|>b<|im_end|>" in generator._encoder.decode(tokens)


def test_refusals(command, tiny_model):
    def refusal(*words):
        return command("run", "eleuther_eval", f"model.path={tiny_model}", *words, status=2).err

    Path("broken.yaml").write_text("task: broken\ndataset_path: json\ndataset_kwargs: {data_files: gone.jsonl}\n")
    assert "tasks is not set" in refusal()
    assert "no file gone.yaml" in refusal("tasks=gone.yaml")
    assert "cannot load" in refusal("tasks=broken.yaml")
