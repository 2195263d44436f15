"""Every way of keeping images gives the same training, and every wrong one is named with its line."""

import base64
import csv
import http.server
import json
import sys
import threading

import pytest

import tuner
from tests.data.helpers import answers, assistant, config_of, decoded, prepare, refusal, sequences, user, write_rows
from tests.data.image_helpers import ONE_TILE, data_url, digests, make_family, noise, png, prepared, shown, write_images
from tuner.api.rows import SavedRows
from tuner.data import inspection, prepare_data, prepare_pairs
from tuner.data.preparation import read_data
from tuner.errors import UserError

SLOT = {"type": "image"}
TILE = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
BASE64 = base64.b64encode(png(noise(0))).decode()


def text(words):
    return {"type": "text", "text": words}


def chat(*parts, **fields):
    return {"messages": [user([*parts, text("What?")], **fields), assistant("Noise.")]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("model"))


@pytest.fixture
def rows(tmp_path):
    write_images(tmp_path / "data", 3)
    return lambda *rows: write_rows(tmp_path / "data" / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def expected(source, tmp_path_factory):
    row = {"prompt": "What?", "completion": "Noise.", "image": data_url(noise(0))}
    data = prepared(source, write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", [row]), ONE_TILE)
    whole = f"<|im_start|>User:{TILE}What?<end_of_utterance>\nAssistant: Noise.<end_of_utterance>\n"
    assert decoded(data) == [(whole, [" Noise.<end_of_utterance>"])]
    return shown(data)


def test_every_shape_of_row_gives_the_same(source, rows, expected, tmp_path):
    asked = {"question": "What?", "answer": "Noise."}
    llava = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise."}]
    shapes = [
        asked | {"image": " 0.png "},
        asked | {"Images": ["0.png"]},
        asked | {"image": str(tmp_path / "data" / "0.png")},
        asked | {"image": "..\\data\\0.png"},
        asked | {"image": (tmp_path / "data" / "0.png").as_uri()},
        asked | {"image": {"bytes": None, "path": "0.png"}},
        asked | {"image": BASE64},
        asked | {"photo": "0.png", "image_url": "https://example.com/0.png"},
        asked | {"image_path": "0.png"},
        asked | {"file_name": "0.png"},
        {"question": "<image>What?", "answer": "Noise.", "page": "0.png"},
        {"id": 1, "conversations": llava, "image": "0.png"},
        chat(SLOT | {"text": None, "index": 0}) | {"images": ["0.png"]},
        chat() | {"image": "0.png"},
        chat(SLOT | {"image": "0.png"}),
        chat(SLOT | {"path": "0.png"}) | {"images": ["0.png"]},
        chat({"type": "image_url", "image_url": {"url": data_url(noise(0)), "detail": "low"}}),
        chat({"type": "input_image", "image_url": data_url(noise(0))}),
        chat(SLOT | {"source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
        chat({"image": {"format": "png", "source": {"bytes": BASE64}}}),
        chat({"inlineData": {"mimeType": "image/png", "data": BASE64}}),
        chat(images=[BASE64]),
        {"prompt": [user([SLOT, text("What?")])], "completion": [assistant([text("Noise.")])], "images": ["0.png"]},
    ]
    for shape, found in zip(shapes, shown(prepared(source, rows(*shapes), ONE_TILE)), strict=True):
        assert [found] == expected, shape


def test_every_container_gives_the_same(source, rows, expected, tmp_path, monkeypatch):
    import datasets

    def same(path, *overrides):
        assert shown(prepared(source, path, ONE_TILE, *overrides)) == expected

    folder, asked = tmp_path / "data", {"question": "What?", "answer": "Noise."}
    (folder / "photos.csv").write_text("shot,question,answer\n0.png,What?,Noise.\n")
    same(folder / "photos.csv", "dataset.column_map.image=shot")
    write_images(tmp_path / "set" / "train", 2)
    write_rows(tmp_path / "set" / "train" / "metadata.jsonl", [asked | {"file_name": "0.png"}])
    same(tmp_path / "set")
    same(write_rows(tmp_path / "elsewhere.jsonl", [asked | {"image": "0.png"}]), f"dataset.image_dir={folder}")

    table = datasets.Dataset.from_list([asked | {"jpg": noise(0)}])
    table.to_parquet(tmp_path / "rows.parquet")
    same(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    same(tmp_path / "saved")

    monkeypatch.chdir(folder)
    in_memory = [
        [asked | {"image": noise(0)}],
        [asked | {"image": {"bytes": png(noise(0)), "path": None}}],
        [asked | {"images": ["0.png"]}],
        [chat(SLOT | {"image": noise(0)})],
        [chat({"type": "image_url", "image_url": {"url": "0.png"}})],
        table,
        datasets.Dataset.from_list([asked | {"image": "0.png"}]),
        datasets.Dataset.from_list([asked | {"image": "0.png"}]).cast_column("image", datasets.Image()),
    ]
    saved = [SavedRows(tmp_path / "run").save("dataset", each) for each in in_memory]
    monkeypatch.chdir(tmp_path)
    for path in saved:
        same(path)


def test_rows_from_python_follow_image_dir_and_column_map(source, rows, tmp_path, monkeypatch):
    def read(cells, **keys):
        dataset = {"rows": [{"q": "Q", "a": "A"} | each for each in cells], **keys}
        return prepare_data(tuner.load_config(model="m", dataset=dataset, output_dir="run"), source)

    ((first, second),) = digests(prepared(source, rows({"q": "Q", "a": "A", "images": ["0.png", "1.png"]}), ONE_TILE))
    monkeypatch.chdir(tmp_path)
    noise(5).save("0.png")
    from_folder, in_memory = digests(read([{"image": "0.png"}, {"image": png(noise(1))}], image_dir="data"))
    assert (from_folder, in_memory) == ([first], [second])
    assert digests(read([{"shot": "data/0.png; data/1.png"}], column_map={"image": "shot"})) == [[first, second]]
    assert answers(read([{"photo": "0.png"}], column_map={"completion": "photo"})) == [" 0.png<end_of_utterance>"]


def test_rows_that_no_run_used_leave_no_images_behind(tmp_path):
    saved = SavedRows(tmp_path / "run")
    saved.save("dataset", [{"q": "What?", "a": "Noise.", "image": noise(0)}])
    saved.remove_unused()
    assert not (tmp_path / "run").exists()


def test_several_images_fill_their_places_in_order_and_a_row_may_have_none(source, rows, tmp_path):
    path = tmp_path / "data" / "rows.csv"
    cells = ["0.png", "1.png", "1.png; 0.png", '["1.png", "0.png"]', "['1.png', '0.png']", ""]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["images", "q", "a"], *([cell, "Which?", "This."] for cell in cells)])
    (first,), (second,), *both, none = digests(prepared(source, path, ONE_TILE))
    assert both == [[second, first]] * 3 and none == []

    turns = [
        user([SLOT | {"image": "1.png"}, text(" or <image>?")]),
        assistant("<image>"),
        user("<image>"),
        assistant("B"),
    ]
    data = prepared(source, rows({"messages": turns, "images": ["0.png", "1.png"]}), ONE_TILE)
    assert digests(data) == [[second, first, second]]
    assert f"User:{TILE} or {TILE}?<end" in decoded(data)[0][0]


def test_numbered_columns_go_by_their_numbers(source, rows):
    asked = {"q": "Which?", "a": "This."}
    path = rows(
        asked | {"images": ["0.png", "1.png", "2.png"]},
        asked | {"image_1": "0.png", "image_10": "2.png", "image_2": "1.png"},
        asked | {"image_3": "2.png", "image": "0.png", "image_2": "1.png", "image_4": None},
    )
    listed, *numbered = digests(prepared(source, path, ONE_TILE))
    assert numbered == [listed] * 2


def test_a_column_that_has_held_an_image_is_not_passed_over(source, rows):
    good, blank, mistyped = ({"q": "Q", "a": "A", "photo": cell} for cell in ("0.png", "", "1.pgn"))
    assert not prepared(source, rows(good, blank), ONE_TILE).corpora[0].findings()
    with pytest.raises(UserError, match=r"line 2: The image .*1\.pgn does not exist"):
        prepared(source, rows(good, mistyped))


def test_an_answer_is_not_trained_without_a_question_that_the_row_may_have(source, rows, expected):
    path = rows({"image_id": "a7", "image": "0.png", "asked": "What?", "answer": "Noise."})
    with pytest.raises(UserError, match="'asked' is not known as a prompt"):
        prepared(source, path)
    assert shown(prepared(source, path, ONE_TILE, "dataset.column_map={prompt: asked}")) == expected
    assert (
        f"User:{TILE}<end" in decoded(prepared(source, path, ONE_TILE, "dataset.column_map={completion: answer}"))[0][0]
    )


def test_without_images_the_placeholder_is_text(source, rows):
    (sequence,) = sequences(data := prepared(source, rows({"q": "Is <image> a tag?", "a": "No."})))
    assert "User: Is <image> a tag?" in decoded(data)[0][0]
    assert source.architecture.vision.image_token_id not in sequence.tokens and not data.has_images


def test_text_rows_have_the_same_tokens_with_a_tower_and_without(tmp_path, rows, monkeypatch):
    source = make_family(tmp_path / "qwen", "qwen3_vl")
    path = rows(
        {"q": "<|image_pad|> <image> <|im_end|>", "a": "A", "file_name": "a.pdf", "images": []},
        {"text": "An article", "description": "Short", "image_url": "https://example.com/0.png"},
    )
    with monkeypatch.context() as patch:  # nor do they need the extra
        for name in [name for name in sys.modules if name.startswith(("PIL", "transformers"))]:
            patch.setitem(sys.modules, name, None)
        patch.setitem(sys.modules, "transformers", None)
        assert prepared(source, path).fingerprint == prepare(source.folder, path).fingerprint
        with pytest.raises(UserError, match=r'pip install "\.\[vision\]"'):
            prepared(source, rows({"q": "Q", "a": "A", "image": "0.png"}))


def test_an_image_with_a_caption_or_a_label_is_its_own_prompt(source, rows):
    path = rows({"file_name": "0.png", "text": "A cat"}, {"image": "0.png", "label": 0, "id": 7})
    data = prepared(source, path, ONE_TILE)
    assert answers(data) == [" A cat<end_of_utterance>", " 0<end_of_utterance>"]
    assert f"User:{TILE}<end" in decoded(data)[0][0]
    assert not prepared(source, rows({"image": "0.png", "text": "A cat"}), "dataset.format=text").has_images


def test_both_sides_of_a_pair_have_its_images(source, rows, expected):
    good, bad = [assistant([text("Noise.")])], [assistant([text("A cat.")])]
    asked = [user([SLOT, text("What?")])]
    path = rows(
        {"prompt": "What?", "chosen": "Noise.", "rejected": "A cat.", "image": "0.png"},
        {"prompt": asked, "chosen": good, "rejected": bad, "images": ["0.png"]},
        {"chosen": asked + good, "rejected": asked + bad, "images": ["0.png"]},
        {"prompt": [user([SLOT | {"image": "0.png"}, text("What?")])], "chosen": good, "rejected": bad},
    )
    found = shown(prepared(source, path, ONE_TILE, prepare=prepare_pairs))
    assert found[::2] == expected * 4
    assert [images for *_, images in found[1::2]] == [expected[0][2]] * 4


def test_labelled_rows_and_prompts_have_images_too(source, rows, expected):
    path = rows({"prompt": "What?", "completion": "Noise.", "label": False, "image": "0.png"})
    assert shown(prepared(source, path, ONE_TILE, "dpo.loss=kto", prepare=prepare_pairs)) == expected
    cfg = config_of(source.folder, path, ONE_TILE, "grpo.rewards=[exact_match]")
    ((tokens, _, images),), ((whole, mask, expected_images),) = shown(read_data(cfg, source, "prompt")), expected
    assert tokens == whole[: mask.index(True)] and images == expected_images


def test_no_image_is_cut_or_trained(source, rows):
    turns = [user("<image>A"), assistant("B"), user("<image>C"), assistant("D")]
    path = rows({"messages": turns, "images": ["0.png", "1.png"]})
    (whole,) = sequences(prepared(source, path, "dataset.train_on_input=true"))
    first, second = whole.images
    assert whole.loss_mask[first.stop + 1 : second.start - 20].all()
    assert not any(whole.loss_mask[span.start - 1 : span.stop + 1].any() for span in whole.images)
    for limit, kept in ((second.start + 1, 1), (second.stop - 1, 1), (second.stop, 2)):
        (cut,) = sequences(prepared(source, path, f"tokenizer.max_seq_len={limit}"))
        assert cut.images == whole.images[:kept]
        assert len(cut.tokens) == (second.start if kept == 1 else limit)
    with pytest.raises(UserError, match=r"no answer in dataset starts within"):
        prepared(source, path, f"tokenizer.max_seq_len={first.stop - 1}")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"q": "Q", "a": "A", "image": "gone.png"}, "gone.png does not exist"),
        ({"q": "Q", "a": "A", "image": "rows.jsonl"}, "is damaged, or is not a JPEG"),
        ({"q": "Q", "a": "A", "image": "."}, "is not a file"),
        ({"q": "Q", "a": "A", "image": 7}, "not a path, a data: URL"),
        ({"q": "Q", "a": "A", "image": "data:image/png;base64," + BASE64[:200]}, "that the row holds is damaged"),
        ({"q": "<image><image>", "a": "A", "image": "0.png"}, "1 image, but 2 places"),
        ({"q": "<image>", "a": "A", "images": ["0.png", "1.png"]}, "2 images, but 1 place"),
        (chat(SLOT), "0 images, but 1 place"),
        ({"q": "Q", "a": "A", "images": ["0.png"] * 257}, "more than 256 images"),
        ({"q": "Q", "a": "A", "photo": "0.png", "scan": "1.png"}, "Both 'photo' and 'scan' could be the image"),
        ({"messages": [user("Q"), assistant([SLOT | {"image": "0.png"}])]}, "who can only write text"),
        ({"text": "<image> is a cat", "image": "0.png"}, "only in conversations"),
    ],
)
def test_a_wrong_row_is_named_with_its_line_or_skipped(source, rows, row, words):
    good = {"q": "Q", "a": "A", "image": "0.png"}
    path = rows(good, row, *[good] * 4)
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{words}"):
        prepared(source, path)
    assert len(sequences(prepared(source, path, "dataset.on_error=skip"))) == 5


def test_no_row_makes_the_run_fetch_a_url(source, rows, tmp_path):
    import datasets

    asked_for = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            asked_for.append(self.raw_requestline)
            return super().parse_request()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/0.png?key=secret"
        features = datasets.Features(q=datasets.Value("string"), images=datasets.List(datasets.Image()))
        features["a"] = features["q"]
        table = datasets.Dataset.from_list([{"q": "Q", "a": "A", "images": [url]}], features)
        paths = [
            write_rows(tmp_path / "column.jsonl", [{"q": "Q", "a": "A", "image_url": url}]),
            rows(chat({"type": "image_url", "image_url": {"url": url}})),
            SavedRows(tmp_path / "run").save("dataset", table),
        ]
        loaded = ["dataset._component_=datasets.Dataset.from_parquet", f"dataset.path_or_paths={paths[-1]}"]
        for path, overrides in [*((path, []) for path in paths), (None, [*loaded, f"dataset.cache_dir={tmp_path}"])]:
            with pytest.raises(UserError, match="never makes tune fetch") as refused:
                prepared(source, path, *overrides)
            assert "secret" not in str(refused.value)
        server.shutdown()
    assert not asked_for


def test_a_model_without_a_tower_refuses_images_and_their_keys(source, rows):
    for row in ({"q": "Q", "a": "A", "image": "0.png"}, chat(SLOT | {"image": "0.png"}), chat(images=["0.png"])):
        assert "no vision tower" in refusal(source.folder, rows(row))
    path = rows({"q": "Q", "a": "A"})
    for override in (ONE_TILE, "dataset.image_dir=.", "dataset.column_map.image=photo"):
        assert "no vision tower" in refusal(source.folder, path, override)
        with pytest.raises(UserError, match="but no row"):
            prepared(source, path, override)


def test_tune_data_shows_each_images_size_and_tokens(source, rows):
    from rich.console import Console

    data = prepared(source, rows({"q": "Q", "a": "A", "images": ["0.png", data_url(noise(1, (5, 20)))]}), ONE_TILE)
    console = Console(record=True, width=500)
    inspection.print_report(data, 1, console)
    report = console.export_text()
    assert "2 images of 5 x 20 to 12 x 9 pixels, 4 tokens each" in report
    assert "0.png: 12 x 9 pixels, 4 tokens" in report and "<image>*4" in report
    line = json.loads(next(inspection.json_lines(data, 1)))
    assert [(image["width"], image["stop"] - image["start"]) for image in line["images"]] == [(12, 4), (5, 4)]
