"""GRPO on prompts with pictures: transformers, given the logged completions, must get the same gradients."""

import numpy as np
import pytest
import torch

from tests.data.helpers import write_rows
from tests.data.image_helpers import noise, write_images
from tests.models import vision_zoo, zoo
from tests.objectives.helpers import observed
from tests.rl.replay import GROUP_SIZE, REWARDS, advantages, grpo_job, make_prompts, rollouts_of
from tests.support.layouts import settings_of
from tests.support.parity import assert_same_tensors, on_layout
from tests.support.seeing import Transformers, about, make_smolvlm
from tests.support.tiers import slow
from tuner.core.batch import TokenSequence
from tuner.core.images import ImageSpan
from tuner.generation.sampling import Sampling

ASKED = [("What?", [0]), ("What?", [1]), ("Which?", [1, 0]), ("Why?", [])]
ONE_STEP = "global_batch_size=4", "max_steps=1", "save_at_end=false", "vision.train=all"


def sees(prompts, completion_ids, image, images, number, **_):
    """A reward, which also checks that it gets each row's own pictures."""
    for prompt, first, every, row in zip(prompts, image, images, number, strict=True):
        text, shown = ASKED[row]
        assert [each.tobytes() for each in every] == [noise(each).tobytes() for each in shown]
        assert first is next(iter(every), None)
        parts = [*({"type": "image", "image": each} for each in every), {"type": "text", "text": text}]
        assert prompt == [{"role": "user", "content": parts}]
    return [sum(tokens) % 11 / 4 for tokens in completion_ids]


def assert_replays(step, job, model, inputs_of):
    """Each completion is also the one that transformers' logits would draw."""
    lines, total = rollouts_of(job), 0
    rewards = torch.tensor([line["reward"] for line in lines]).view(-1, GROUP_SIZE)
    for line, advantage in zip(lines, advantages(rewards, "group"), strict=True):
        start, drawn = len(line["prompt_ids"]), line["completion_ids"]
        ids = torch.tensor([line["prompt_ids"] + drawn[:-1]])
        logits = model(input_ids=ids, **inputs_of(line, ids[0].numpy())).logits[0, start - 1 :]
        keys = [(line["row"], line["sample"], start + n) for n in range(len(drawn))]
        assert Sampling(1.0, step=1).choose(logits.detach(), keys)[0].tolist() == drawn
        total -= advantage * logits.log_softmax(-1)[range(len(drawn)), drawn].sum()
    (total / sum(len(line["completion_ids"]) for line in lines)).backward()
    expected = vision_zoo.in_our_names({name: each.grad for name, each in model.named_parameters()})
    ours = {name: torch.from_numpy(values) for name, values in step.gradients.items()}
    assert any(each.any() for name, each in ours.items() if "patch_emb" in name)
    for name in list(filter(vision_zoo.is_key_bias, ours)):
        del ours[name], expected[name]
    assert_same_tensors(ours, expected, 3e-4, "gradient")


def ending_at_a_placeholder(folder):
    """transformers would take one within a completion for a picture's."""
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{vision_zoo.IMAGE}, 100, 101, 102]}}')
    return folder


@pytest.mark.parametrize("layout", ["one", *slow("tp2 pp2", "cp2 fsdp2")])
def test_image_files_and_a_reward_that_sees_them(layout, tmp_path):
    model = ending_at_a_placeholder(make_smolvlm(tmp_path / "model"))
    write_images(tmp_path, 2)
    rows = [
        {"prompt": [{"role": "user", "content": text}], "images": [f"{each}.png" for each in shown], "number": number}
        for number, (text, shown) in enumerate(ASKED)
    ]
    settings = *ONE_STEP, f"grpo.rewards=[{__name__}.sees]", "vision.processor.size.longest_edge=16"
    job = grpo_job(model, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", *settings)
    job = job.plus(*settings_of(layout).split())
    theirs = Transformers(model, size={"longest_edge": 16})

    def inputs_of(line, _):
        text, shown = ASKED[line["row"]]
        tokens, pixels = theirs.inputs([about(text, len(shown))], list(map(noise, shown)))
        assert tokens == line["prompt_ids"] and line["prompt"][0]["content"] == "<image>" * len(shown) + text
        return pixels

    assert_replays(on_layout(layout, observed, job).steps[0], job, theirs.model, inputs_of)


@pytest.mark.parametrize("family", slow("qwen3-vl", "qwen3.5", "gemma3", "gemma4"))
def test_each_family(family, tmp_path, monkeypatch):
    """A picture lies over the first tokens of each prompt."""
    from tuner.data.preparation import ROW_READER
    from tuner.rehearsal.pictures import with_pictures

    model = ending_at_a_placeholder(vision_zoo.make(tmp_path / "model", family))

    def spans_of(row):
        picture, tokens = vision_zoo.store_of(model).picture(row % 2 * 2)
        return [ImageSpan(picture, 1, 1 + len(tokens))]

    def inputs_of(line, ids):
        return vision_zoo.image_inputs(TokenSequence(0, ids, np.zeros(len(ids), bool), spans_of(line["row"])))

    read = ROW_READER.current
    monkeypatch.setattr(ROW_READER, "current", lambda *a: with_pictures(read(*a), lambda row, _: spans_of(row.id)))
    job = grpo_job(model, make_prompts(tmp_path / "rows.jsonl"), tmp_path / "run", REWARDS, *ONE_STEP)
    assert_replays(observed(job).steps[0], job, zoo.load(model), inputs_of)
