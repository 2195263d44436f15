"""Each family from image files to a loss and an answer, against transformers' own processor and model together."""

import pytest
import torch

from tests.data.helpers import assistant, sequences, write_rows
from tests.data.image_helpers import FAMILIES, make_family, noise, prepared, their_inputs, their_processor
from tests.evaluation.answering import read_lines, their_tokens
from tests.models import vision_zoo, zoo
from tests.run.harness import Job
from tests.support.seeing import about, end_tokens_of

pytestmark = pytest.mark.slow
IMAGES = [noise(0, (30, 17)), noise(1, (9, 20)), noise(2, (30, 17))]
ROWS = [("What?", [0], "One."), ("What?", [2], "One."), ("Why?", [0], "Two."), ("Which?", [1, 0], "Both.")]
# What each tower of the zoo needs changed to take the pixels of `FAMILIES`' processors.
TOWERS = {
    "smolvlm": {"image_size": 16, "patch_size": 4},
    "qwen3-vl": {"patch_size": 4},
    "qwen3.5": {"patch_size": 4},
    "gemma3": {"image_size": 8},
    "gemma4": {"position_embedding_size": 64},
}


def make_model(folder, name):
    model_type, settings = vision_zoo.MODELS[name]
    source = make_family(folder, model_type)
    text = settings["text_config"] | {"vocab_size": 280, "max_position_embeddings": 2048}
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = 280
    ids = {key: source.architecture.vision.config[key] for key in FAMILIES[model_type]["tokens"]}
    if model_type == "gemma3":
        ids |= {"image_token_index": ids.pop("image_token_id"), "mm_tokens_per_image": 4}
    changes = ids | {"text_config": text, "vision_config": settings["vision_config"] | TOWERS[name]}
    weights = vision_zoo.make(folder.with_name("weights"), name, **changes)
    for file in ("config.json", "model.safetensors"):
        (folder / file).write_bytes((weights / file).read_bytes())
    return source


@pytest.mark.parametrize("name", TOWERS)
def test_the_loss_and_the_answers_are_transformers(name, command, tmp_path, monkeypatch):
    source = make_model(tmp_path / "model", name)
    for number, image in enumerate(IMAGES):
        image.save(f"{number}.png")
    rows = [{"q": asked, "images": [f"{n}.png" for n in shown], "a": answer} for asked, shown, answer in ROWS]
    job = Job(source.folder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run")
    job.train()
    export = job.out / "final"
    printed = command("run", "generate", f"model.path={export}", "prompt.path=rows.jsonl", "max_new_tokens=3")

    processor, before, after = their_processor(source, monkeypatch, export), zoo.load(job.model), zoo.load(export)
    losses, answers = [], []
    for (asked, shown, answer), sequence in zip(ROWS, sequences(prepared(source, job.data)), strict=True):
        turn, images = about(asked, len(shown)), [IMAGES[n] for n in shown]
        inputs = their_inputs(processor, [turn, assistant([{"type": "text", "text": answer}])], images)
        trained = torch.tensor(sequence.loss_mask[1:])
        logits, targets = before(**inputs).logits[0, :-1][trained], inputs["input_ids"][0, 1:][trained]
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))

        inputs = dict(their_inputs(processor, [turn], images, add_generation_prompt=True))
        del inputs["attention_mask"]
        answers.append(their_tokens(after, inputs.pop("input_ids")[0].tolist(), 3, end_tokens_of(after), **inputs))
    assert job.column("loss") == pytest.approx([torch.cat(losses).mean().item()], rel=1e-5)
    expected = [processor.tokenizer.decode(each).strip() for each in answers]
    assert [line["answer"] for line in read_lines(printed.out)] == expected
