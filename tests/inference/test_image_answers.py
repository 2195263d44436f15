"""`tune run generate`, `tuner.generate`, `tune eval` and `tune report` on image files, against transformers."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import tuner
from tests.data.image_helpers import data_url, noise, write_images
from tests.evaluation.answering import read_lines, write_lines
from tests.run.harness import edited_recipe
from tests.support.seeing import Transformers, about, make_smolvlm
from tuner.models.vision.image_encoder import ImageEncoder

SMALL = "vision.processor.size.longest_edge=16"
MOST = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_smolvlm(tmp_path_factory.mktemp("smolvlm") / "model")


@pytest.fixture(scope="module")
def theirs(model):
    return Transformers(model, size={"longest_edge": 16})


@pytest.fixture
def generate(command, model):
    write_images(Path("photos"), 3)
    settings = f"model.path={model}", f"max_new_tokens={MOST}", SMALL
    return lambda *words, **options: command("run", "generate", *settings, *words, **options)


def whole(text):
    """A stream holds back half a character."""
    return text.strip().rstrip("\ufffd")


def test_a_file_of_prompts(generate, theirs):
    rows = ["0.png,What?", "1.png,What?", "0.png,Why?", ",What?", "2.png;1.png,Which?"]
    Path("asked.csv").write_text("\n".join(["photo,question", *rows]))
    lines = read_lines(generate("prompt.path=asked.csv", "prompt.image_dir=photos").out)
    asked = [("What?", [0]), ("What?", [1]), ("Why?", [0]), ("What?", []), ("Which?", [2, 1])]
    expected = [theirs.answer([about(text, len(shown))], list(map(noise, shown)), MOST) for text, shown in asked]
    assert [line["answer"] for line in lines] == expected and expected[0] != expected[1]
    assert lines[4]["prompt"][0]["content"] == "<image><image>Which?" and len(lines[4]["prompt"][0]["images"]) == 2


def test_a_file_of_images_alone(generate, theirs):
    write_lines(Path("photos/metadata.jsonl"), [{"file_name": "1.png", "text": "a caption, which is not asked"}])
    (line,) = read_lines(generate("prompt.path=photos/metadata.jsonl").out)
    assert line["answer"] == theirs.answer([{"role": "user", "content": [{"type": "image"}]}], [noise(1)], MOST)


def test_images_alone_keep_their_system_prompt_and_name_what_is_left_out(generate):
    Path("asked.csv").write_text("id,image,system,ask\n1,photos/0.png,Be brief.,What?\n")
    printed = generate("prompt.path=asked.csv")
    assert [turn["content"] for turn in read_lines(printed.out)[0]["prompt"]] == ["Be brief.", "<image>"]
    assert "without 'ask'. If one of those is the question: prompt.column_map='{prompt: ask}'" in printed.err


def test_a_model_without_a_template_needs_one_for_images(generate, model):
    shutil.copytree(model, "base", ignore=shutil.ignore_patterns("chat_template.*"))
    settings = json.loads(Path("base/tokenizer_config.json").read_text())
    Path("base/tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    refused = generate("model.path=base", "prompt=Hi", "prompt.images=photos/0.png", status=2)
    assert "tokenizer.chat_template=plain" in refused.err
    generate("model.path=base", "prompt=Hi", "prompt.images=photos/0.png", "tokenizer.chat_template=plain")


def test_one_prompt_and_a_chat(generate, theirs, monkeypatch):
    first = theirs.answer([about("What?")], [noise(1)], MOST)
    assert whole(generate("prompt=What?", "prompt.images=photos/1.png").out) == whole(first)

    seen, answer = [], tuner.inference.chat.stream_answer
    monkeypatch.setattr("tuner.inference.chat.stream_answer", lambda *given: seen.append(given[1]) or answer(*given))
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\nAnd?\n/new\nWhat?\n"))
    assert generate("prompt.images=[photos/1.png]").out.count(whole(first)) >= 2
    assert [[len(turn.get("images", ())) for turn in each.messages] for each in seen] == [[1], [1, 0, 0], [1]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["prompt=Hi", "prompt.images=photos/9.png"], "The image photos/9.png does not exist.\n"),
        (["prompt.images=broken.png"], "prompt.images: The image broken.png is damaged"),
        (["prompt=<image> or <image>?", "prompt.images=photos/1.png"], "1 image, but 2 places"),
        (["prompt=Hi", "prompt.images=https://example.com/a.png"], "never makes tune fetch"),
        (["prompt.path=asked.csv", "prompt.images=photos/1.png"], "a file's prompts bring their own"),
        (["prompt.path=asked.csv"], "asked.csv, line 3: The image broken.png is damaged"),
    ],
)
def test_a_mistake_is_named_before_a_weight_is_read(generate, words, message, monkeypatch):
    Path("broken.png").write_bytes(Path("photos/0.png").read_bytes()[:90])
    Path("asked.csv").write_text("image,prompt\nphotos/0.png,Hi\nbroken.png,Hi\n")
    monkeypatch.setattr("tuner.inference.generator_loader.load_weights", None)
    assert message in generate(*words, status=2).err


def test_text_needs_no_tower_and_a_model_without_one_takes_no_image(generate, tiny_model, monkeypatch):
    monkeypatch.setattr(ImageEncoder, "__init__", None)
    assert "no prompt has an image" in generate("prompt=Hi").err
    refused = generate("prompt=Hi", "prompt.images=photos/0.png", f"model.path={tiny_model}", status=2)
    assert "no vision tower" in refused.err


@pytest.mark.slow
def test_from_python(model, theirs, tmp_path):
    write_images(tmp_path, 1)
    parts = [{"type": "image", "image": str(tmp_path / "0.png")}, {"type": "text", "text": "What?"}]
    prompts = [
        tuner.Prompt([{"role": "user", "content": "What?"}], images=[noise(1)]),
        [{"role": "user", "content": parts}],
    ]
    answers = tuner.generate(None, f"model.path={model}", SMALL, prompts=prompts, max_new_tokens=MOST)
    assert [each.text.strip() for each in answers] == [
        theirs.answer([about("What?")], [noise(n)], MOST) for n in (1, 0)
    ]


@pytest.fixture
def rows():
    """With embedded images, each in two rows."""
    return [{"image": data_url(noise(n)), "prompt": asked, "completion": "x"} for n in range(6) for asked in "AB"]


def test_eval_and_its_report(command, model, theirs, rows, monkeypatch):
    write_lines(Path("rows.jsonl"), rows)
    settings = f"model.path={model}", "dataset.path=rows.jsonl", "dataset_test.fraction=0.4", "output_dir=run", SMALL
    command("run", *settings, "global_batch_size=4", "optimizer.lr=1e-2", "save_at_end=false")
    encoded, encode = [], ImageEncoder._encode
    monkeypatch.setattr(ImageEncoder, "_encode", lambda *given: encoded.append(1) or encode(*given))
    monkeypatch.setenv("TUNE_CACHE_DIR", "empty")
    printed = command("eval", "run", f"max_new_tokens={MOST}")
    assert "<image>" in printed.out and "trained" not in printed.err

    for label, oracle in {"base": theirs, "final": Transformers("run/final")}.items():
        stored = Path(f"run/eval/{label}.jsonl").read_text()
        numbers = [int(line["row"].split()[-1]) - 1 for line in read_lines(stored)]
        expected = [oracle.answer([about(rows[n]["prompt"])], [noise(n // 2)], MOST) for n in numbers]
        assert [line["answer"] for line in read_lines(stored)] == expected
        assert len(stored) < 400 * len(numbers) and "base64" not in stored
    assert 0 < len(encoded) == len({n // 2 for n in numbers}) == len(numbers) / 2  # the two have the same tower

    Path("rows.jsonl").unlink()
    command("report", "run")
    thumbnails = re.findall(r'src="data:image/jpeg;base64,([^"]*)"', Path("report.html").read_text())
    assert [Image.open(io.BytesIO(base64.b64decode(each))).size for each in thumbnails] == [(12, 9)] * len(numbers)
    assert thumbnails[0] not in command("report", "run", "--json").out

    file = Path("run/eval/thumbnails.json")
    file.write_text(file.read_text().replace(thumbnails[0], '/9j/\\"><script>'))
    command("report", "run")
    assert "script" not in Path("report.html").read_text()


def test_thumbnails_are_small_and_few_and_spare_a_users_file(tmp_path):
    from tests.data.image_helpers import png
    from tuner.data.images.image_file import ImageFile
    from tuner.evaluation.thumbnails import read_thumbnails, write_thumbnails

    images = [noise(0, (400, 400)), *map(noise, range(1, 300))]
    files = {file.digest: file for file in (ImageFile.of_bytes(png(image), "") for image in images)}
    predictions = [{"prompt": [{"images": [digest]}], "correct": n % 2 == 1} for n, digest in enumerate(files)]
    write_thumbnails(tmp_path, predictions, files)
    first, *others = read_thumbnails(tmp_path).values()
    assert len(others) == 127 and Image.open(io.BytesIO(base64.b64decode(first))).size == (192, 192)
    (tmp_path / "thumbnails.json").write_text("[1]")
    write_thumbnails(tmp_path, predictions, files)
    assert (tmp_path / "thumbnails.json").read_text() == "[1]"


def test_the_live_model_answers_as_its_exports_do(command, model, rows):
    """With an adapter on the tower, which a text prompt must also be able to load."""
    write_lines(Path("rows.jsonl"), rows)
    write_images(Path("photos"), 1)
    ask = "tuner.Prompt([{'role': 'user', 'content': 'A'}], images=['photos/0.png'])"
    edit = "run.export()", f"run.export(); print(repr(run.generate([{ask}], max_new_tokens={MOST})[0].text.strip()))"
    settings = f"model.path={model}", "dataset.path=rows.jsonl", "output_dir=run", SMALL, "lora.targets=[q_proj,tower]"
    printed = command("run", edited_recipe(Path("own.py"), edit), *settings, "optimizer.lr=0.1", "global_batch_size=4")
    expected = Transformers("run/final").answer([about("A")], [noise(0)], MOST)
    assert repr(expected) in printed.out
    adapter = "run", "generate", "model.path=run/final/adapter", f"max_new_tokens={MOST}", "prompt=A"
    assert whole(command(*adapter, "prompt.images=photos/0.png").out) == whole(expected)
    assert whole(command(*adapter).out) == whole(Transformers("run/final").answer([about("A", 0)], [], MOST))
