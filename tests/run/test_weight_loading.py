"""What is read from a model's files: ahead of its use, and on a resume only what the checkpoint lacks."""

import pytest
from safetensors.torch import load_file

from tests.run.harness import assert_same_weights, edited_recipe
from tuner.checkpoint import read_ahead
from tuner.checkpoint.weight_reader import SourceFiles


def tensors_read_by(job, **how):
    names, read = set(), SourceFiles.read

    def noting(patch):
        patch.setattr(SourceFiles, "read", lambda files, name: names.add(name) or read(files, name))

    job.train(faults=[noting], **how)
    return names


@pytest.mark.parametrize(
    ("settings", "copied", "reads_model"),
    [(["dtype=mixed"], False, False), (["lora.rank=2"], False, True), ([], True, True)],
)
def test_a_resume_reads_only_what_it_needs(job, tmp_path, settings, copied, reads_model):
    """LoRA's checkpoint has no frozen weight, and a copied recipe may look at the starting weights."""
    job, recipe = job.plus("max_steps=2", *settings), edited_recipe(tmp_path / "mine.py") if copied else None
    unbroken = job.at(tmp_path / "unbroken")
    unbroken.train(recipe=recipe)
    job.stop_after(1, recipe=recipe)
    stored = set(load_file(job.model / "model.safetensors"))
    assert tensors_read_by(job, recipe=recipe) == (stored if reads_model else set())
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_reading_ahead_covers_each_tensors_bytes_and_stays_within_its_window(tiny_model, monkeypatch):
    path, asked = tiny_model / "model.safetensors", []
    tensors, content = load_file(path), path.read_bytes()
    monkeypatch.setattr(read_ahead, "_PIECE", 1000)
    monkeypatch.setattr(read_ahead, "_MOST_AHEAD", 20_000)
    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", lambda pool, read, piece: asked.append(piece))
    furthest = 0
    reading = read_ahead.read_ahead([[(path, name)] for name in tensors])
    for turn, (tensor, _) in enumerate(zip(tensors.values(), reading, strict=True)):
        own = b"".join(content[piece.start : piece.start + piece.size] for piece in asked if piece.turn == turn)
        assert own == tensor.numpy().tobytes()
        assert sum(piece.size for piece in asked if piece.turn > turn) <= 20_000
        furthest = max(furthest, asked[-1].turn - turn)
    assert furthest > 1
