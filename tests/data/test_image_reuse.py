"""An image's identity in caches and splits, and the work that is done once for it."""

import os
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import config_of, sequences, write_rows
from tests.data.image_helpers import ONE_TILE, data_url, digests, make_family, noise, prepared, shown, write_images
from tests.support.ranks import run_ranks
from tuner.core.images import FrozenEncoder
from tuner.core.ranks import rank
from tuner.data import Sampler, held_out
from tuner.data.images import grouping, image_table, store
from tuner.data.images.feature_cache import FeatureCache
from tuner.data.readers import image_values
from tuner.data.readers.sources import Section
from tuner.data.section_reader import SectionReader
from tuner.errors import RunError, UserError


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_DIR", str(tmp_path / "cache"))


def questions(folder, images, each=4, more=()):
    write_images(folder, images)
    rows = [{"image": f"{n}.png", "q": f"Question {q}?", "a": f"{n}"} for q in range(each) for n in range(images)]
    return write_rows(folder / "rows.jsonl", [*rows, *more])


def test_the_fingerprint_follows_the_images_and_not_their_place(source, tmp_path, monkeypatch):
    monkeypatch.setattr(image_values, "_CLOCK_TICK_NS", 0)
    path = questions(tmp_path / "a", 2, each=1)
    first = prepared(source, path)
    pixels = shown(first)
    with monkeypatch.context() as patch:  # an unchanged file is not read again
        patch.setattr(image_table, "hash_image", None)
        assert prepared(source, path).fingerprint == first.fingerprint
    assert prepared(source, path, "vision.processor.image_mean=0.1").fingerprint != first.fingerprint

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    times = (tmp_path / "a" / "1.png").stat()
    noise(7).save(tmp_path / "a" / "1.png")
    os.utime(tmp_path / "a" / "1.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    changed, moved = prepared(source, path), prepared(source, tmp_path / "b" / "rows.jsonl")
    assert changed.fingerprint != first.fingerprint and shown(changed)[1] != pixels[1]
    assert moved.fingerprint == first.fingerprint and shown(moved) == pixels
    with pytest.raises(RunError, match=r"1\.png has changed since the rows were read"):
        shown(first)

    (tmp_path / "a" / "1.png").unlink()
    with pytest.raises(UserError, match=r"line 2: The image .*1\.png does not exist"):
        prepared(source, path)
    skipping = ["dataset.on_error=skip", "dataset.max_skipped=1"]
    assert len(sequences(prepared(source, path, *skipping))) == 1
    noise(1).save(tmp_path / "a" / "1.png")
    assert prepared(source, path, *skipping).fingerprint == first.fingerprint


def test_a_held_out_image_is_never_trained_and_eval_holds_out_the_same_rows(source, tmp_path):
    chains = [{"images": [f"{n}.png", f"{n + 1}.png"], "q": "Same?", "a": "No"} for n in range(24) if n % 4 < 2]
    path, overrides = questions(tmp_path, 30, each=2, more=chains), [ONE_TILE, "dataset_test.fraction=0.4"]
    data = prepared(source, path, *overrides)
    trained, tested = ({each for images in digests(data, name) for each in images} for name in ("train", "test"))
    assert len(trained) + len(tested) == len(trained | tested) == 30 and len(tested) > 5
    assert len(digests(data)) + len(digests(data, "test")) == 72

    cfg = config_of(source.folder, path, *overrides)
    hashes, _ = SectionReader(Section(cfg, "dataset.0", cfg.dataset[0]), None, has_tower=True).hashes()
    (chosen,) = held_out.divide(cfg, [hashes], []).shares["test"]
    assert np.flatnonzero(chosen).tolist() == data.splits["test"].selections[0].examples.tolist()


def test_a_held_out_file_that_shows_trained_images_is_reported(source, tmp_path):
    path = questions(tmp_path, 2, each=1)
    rows = [
        {"image": data_url(noise(0)), "q": "Question 0?", "a": "Another answer"},
        {"image": "1.png", "q": "Another question?", "a": "1"},
        {"image": data_url(noise(5)), "q": "Question 0?", "a": "0"},
    ]
    data = prepared(source, path, f"dataset_val.path={write_rows(tmp_path / 'val.jsonl', rows)}")
    same_prompt, same_image = data.split_notes
    assert "the same prompt is trained, so not scored" in same_prompt and same_prompt.endswith("line 1)")
    assert "trained under another question" in same_image and same_image.endswith("line 2)")
    assert len(data.splits["val"]) == 2


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 3), st.integers(1, 5), st.integers(0, 99))
def test_runs_keep_every_row_and_are_as_few_as_can_be(images, repeats, most, seed):
    images, random = np.array(images), np.random.default_rng(seed)
    order, sizes = random.permutation(np.tile(np.arange(len(images)), repeats)), []

    def permutation(size):
        sizes.append(size)
        return random.permutation(size)

    grouped = grouping.together(order, images, most, permutation)
    assert sorted(grouped) == sorted(order)
    counts = Counter(images.tolist())
    assert sizes == [repeats * sum(-(-count // most) if image else count for image, count in counts.items())]
    assert np.count_nonzero(np.diff(images[grouped])) < sizes[0]

    lengths = random.integers(1, 10, len(images))
    units = grouping.packing_units(images, lengths, most, capacity=15)
    for unit in range(units.max() + 1):
        own = units == unit
        assert own.sum() == 1 or (own.sum() <= most and lengths[own].sum() <= 15 and len({*images[own]} - {0}) == 1)


@pytest.mark.parametrize("batches", [["global_batch_size=8"], ["dataset.packed=true", "tokenizer.max_seq_len=250"]])
def test_an_images_tokens_are_computed_once_for_its_rows_on_any_layout(source, tmp_path, batches):
    path, overrides = questions(tmp_path, 6), [ONE_TILE, "epochs=2", "micro_batch_tokens=2000", *batches]
    cfg, data = config_of(source.folder, path, *overrides), prepared(source, path, *overrides)
    rows = {}
    for dp_size in (1, 2):
        samplers = [Sampler(data, cfg, dp_rank=dp_rank, dp_size=dp_size) for dp_rank in range(dp_size)]
        steps = [[b for each in samplers for b in each.micro_batches(n + 1)] for n in range(samplers[0].total_steps)]
        rows[dp_size] = [sorted(row for batch in step for row in batch.row_ids) for step in steps]
        computed = Counter(span.picture for step in steps for batch in step for span in batch.images)
        assert list(computed.values()) == [2] * 6  # once an epoch
    assert rows[1] == rows[2]


def encoder_of(calls, key="tower"):
    def encode(pixels):
        calls.append(key)
        return pixels["pixel_values"].flatten()[:50].bfloat16()

    return FrozenEncoder(key, encode)


def test_features_are_computed_once_for_each_image_tower_and_processor(source, tmp_path):
    path, calls = questions(tmp_path, 2, each=2), []

    def features(*overrides, key="tower"):
        calls.clear()
        pictures = [sequence.images[0].picture for sequence in sequences(prepared(source, path, *overrides))]
        return torch.stack([picture.store.features(picture, encoder_of(calls, key)) for picture in pictures])

    computed = features("vision.cache_gib=0")
    assert len(calls) == 4 and not (tmp_path / "cache" / "features").exists()
    assert torch.equal(features(), computed) and len(calls) == 2
    assert torch.equal(features(), computed) and not calls
    damaged = next((tmp_path / "cache" / "features").glob("??/*"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x7f")
    assert torch.equal(features(), computed) and len(calls) == 1
    assert torch.equal(features(key="another tower"), computed) and len(calls) == 2
    assert not torch.equal(features("vision.processor.image_mean=0.1"), computed) and len(calls) == 2


def test_the_cache_keeps_to_its_size_and_to_what_this_run_uses(tmp_path, said):
    limit, keys = 50_000, [f"{number:02}" * 4 for number in range(60)]

    def fill(keys):
        cache = FeatureCache(limit / 2**30)
        for key in keys:
            cache.put(key, torch.full([1000], float(key[:2])))

    def kept():
        assert sum(path.stat().st_size for path in (tmp_path / "cache" / "features").glob("??/*")) <= limit
        found = {key: FeatureCache(1).get(key) for key in keys}
        assert all(features is None or features[0] == float(key[:2]) for key, features in found.items())
        return [key for key, features in found.items() if features is not None]

    fill(keys[:20])
    assert kept() == keys[:12] and "is full" in said.text
    time.sleep(0.01)
    fill(keys[20:30])
    assert set(keys[20:30]) <= set(kept())
    with ThreadPoolExecutor(4) as runs:
        list(runs.map(fill, [keys[30:], keys[30:], keys[40:], keys[:10]]))
    assert len(kept()) >= 10


def test_a_few_images_are_decoded_ahead_and_cached_ones_never(source, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_PICTURES_AHEAD", 3)
    path, overrides = questions(tmp_path, 12, each=1), [ONE_TILE, "epochs=2", "global_batch_size=2"]
    data = prepared(source, path, *overrides)
    images, in_main_thread = data.splits["train"].image_store, []
    decode = images.processor.pixels

    def pixels(file):
        in_main_thread.append(threading.current_thread() is threading.main_thread())
        return decode(file)

    monkeypatch.setattr(images.processor, "pixels", pixels)
    sampler, calls = Sampler(data, config_of(source.folder, path, *overrides), dp_rank=0, dp_size=1), []
    sampler.micro_batches(1)
    assert not in_main_thread  # as on a later pipeline stage, which never asks
    for step in range(1, sampler.total_steps + 1):
        for batch in sampler.micro_batches(step):
            for span in batch.images:
                images.features(span.picture, encoder_of(calls))
                assert len(in_main_thread) <= len(calls) + 3
    assert len(calls) == 12 and sorted(in_main_thread) == [False] * 11 + [True]


def on_its_own_machine(source, root):
    """Rank 1 has a cache of its own, and finds no image where rank 0 does."""
    os.environ.update(TUNE_CACHE_DIR=str(root / f"cache{rank()}"), LOCAL_RANK="0")
    if rank() == 1:
        image_table.path_of = lambda folder, name: root / "nowhere" / name
    return shown(prepared(source, root / "rows.jsonl", ONE_TILE, "dataset.packed=true"))


def test_images_reach_a_machine_that_lacks_them(source, tmp_path):
    path = questions(tmp_path, 3, each=2, more=[{"image": data_url(noise(9)), "q": "Q", "a": "A"}])
    expected = shown(prepared(source, path, ONE_TILE, "dataset.packed=true"))
    assert run_ranks(2, on_its_own_machine, source, tmp_path) == [expected, expected]
