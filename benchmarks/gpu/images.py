"""Training on pictures and answering about them, through `tune`, with a small random Qwen3-VL."""

import json
import random
from pathlib import Path

from benchmarks.gpu.results import Finding
from benchmarks.gpu.workspace import END_TOKEN, Workspace, require, write_rows

_COLOURS = ("red", "green", "blue", "white")
_PICTURES, _EPOCHS, _LEAST_RIGHT = 40, 10, 0.8
_MARKERS = {"vision_start_token_id": "<|vision_start|>", "image_token_id": "<|image_pad|>"}
_MARKERS |= {"vision_end_token_id": "<|vision_end|>"}
_TEXT = {"vocab_size": 301, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": END_TOKEN}
_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2]}
_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.1}


def learns_from_pictures(workspace: Workspace) -> Finding:
    """All rows have the same text, so the held-out answers can come only from the pixels.

    The family has multi-axis positions, which decoding must keep without giving up its CUDA graph.
    """
    folder = workspace.new_folder()
    workspace.call(_write_model_and_rows, folder)
    run = [f"model.path={folder / 'model'}", f"dataset.path={folder / 'rows.jsonl'}", f"output_dir={folder / 'run'}"]
    run += ["dataset_test.fraction=0.25", "global_batch_size=6", f"epochs={_EPOCHS}", "optimizer.lr=3e-3"]
    workspace.tune("run", *run, f"device={workspace.device}", "save_at_end=false")
    scores = json.loads(workspace.tune("eval", folder / "run", "max_new_tokens=8", "--json"))
    base, final = (each["exact_match"] for each in scores)
    require(final >= _LEAST_RIGHT, f"it names the colour of {final:.0%} of the held-out pictures")
    require("without a CUDA graph" not in workspace.log.read_text(), "decoding gave up its CUDA graph")
    summary = f"names the colour of {final:.0%} of {scores[1]['rows']} held-out pictures, from {base:.0%}"
    return Finding(summary, {"base": base, "final": final})


def _write_model_and_rows(folder: Path) -> None:
    import torch
    from PIL import Image
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    from benchmarks.random_model import write_byte_tokenizer

    torch.manual_seed(0)
    ids = {key: END_TOKEN + number for number, key in enumerate(_MARKERS, 1)}
    text, tower = {**_TEXT, "rope_parameters": _ROPE}, {**_TOWER, "deepstack_visual_indexes": [0]}
    model = Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=tower, **ids))
    model.save_pretrained(folder / "model")
    write_byte_tokenizer(folder / "model", list(_MARKERS.values()))
    processor = {"size": {"shortest_edge": 64, "longest_edge": 1024}, "patch_size": 4, "merge_size": 2}
    (folder / "model" / "preprocessor_config.json").write_text(json.dumps(processor))

    rng, rows = random.Random(0), []
    for number in range(_PICTURES):
        colour = _COLOURS[number % len(_COLOURS)]
        Image.new("RGB", (10 + number // 2, rng.randint(12, 32)), colour).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "prompt": "Colour?", "completion": colour})
    write_rows(folder / "rows.jsonl", rows)
