"""Every layout against a plain transformers loop: three steps of losses, norms and gradients, then the weights."""

from functools import cache

import pytest

from tests.support.depth import ALL, more
from tests.support.parity import assert_same_training, make_steps, our_trainings, plain_training
from tests.support.ranks import run_ranks
from tests.support.tiny import EVEN, UNEVEN, make_model

WORDS = {
    "ddp2": "data_parallel_replicate_dim=2",
    "fsdp2": "data_parallel_shard_dim=2",
    "fsdp3": "data_parallel_shard_dim=3",
    "zero2": "fsdp_reshard_after_forward=false",
    "tp2": "tensor_parallel_dim=2",
    "tp3": "tensor_parallel_dim=3",
    "tp4": "tensor_parallel_dim=4",
    "sp": "sequence_parallel=true",
    "cp2": "context_parallel_dim=2",
    "cp3": "context_parallel_dim=3",
    "pp2": "pipeline_parallel_dim=2",
    "pp3": "pipeline_parallel_dim=3",
    "pp4": "pipeline_parallel_dim=4",
    "gpipe": "pipeline_schedule=gpipe",
    "interleaved": "pipeline_schedule=interleaved_1f1b",
    "ac": "enable_activation_checkpointing=true",
    "offload": "fsdp_cpu_offload=true",
}
MODELS = {
    "tied-uneven": {**UNEVEN, "tie_word_embeddings": True},
    "untied-uneven": {**UNEVEN, "tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    "tied-even": {**EVEN, "tie_word_embeddings": True},
    "untied-even": {**EVEN, "tie_word_embeddings": False},
}
UNEVEN_MODELS = ["tied-uneven", "untied-uneven"]
OPPOSITES = ["tied-uneven", "untied-even"]
ON_EVERY_MODEL = {1: ["one"], 2: ["fsdp2", "tp2"], 3: ["tp3"], 4: ["tp2 fsdp2", *more("tp4")]}
ON_UNEVEN_MODELS = {
    1: ["ac", "offload"],
    2: ["ddp2", "fsdp2 zero2 ac", "tp2 sp", "cp2", "pp2", "pp2 gpipe", "pp2 interleaved"],
    3: ["cp3", "pp3 interleaved", *more("fsdp3 offload", "tp3 sp ac")],
    4: [
        *("ddp2 fsdp2", "ddp2 tp2", "ddp2 cp2", "ddp2 pp2", "fsdp2 cp2", "fsdp2 pp2", "tp2 cp2", "tp2 pp2", "cp2 pp2"),
        *("tp2 sp fsdp2 ac", "tp2 sp pp2 interleaved ac", "pp2 fsdp2 zero2 gpipe"),
        *more("tp2 sp ddp2", "tp2 sp cp2", "pp2 fsdp2 interleaved ac", "pp4"),
    ],
    8: ["pp2 fsdp2 tp2", "fsdp2 cp2 tp2 sp", *more("pp2 ddp2 fsdp2 zero2")],
}
CASES = [
    (ranks, layout, model)
    for table, models in [(ON_EVERY_MODEL, MODELS), (ON_UNEVEN_MODELS, UNEVEN_MODELS)]
    for ranks, layouts in table.items()
    for index, layout in enumerate(layouts)
    for model in (models if ALL else models[index % 2 :: 2] if models is UNEVEN_MODELS else OPPOSITES)
]
STEPS = make_steps()


def settings_of(layout):
    return " ".join(WORDS[word] for word in layout.split() if word != "one")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_model(tmp_path_factory.mktemp(name), **config) for name, config in MODELS.items()}


@pytest.fixture(scope="module")
def oracle(folders):
    return cache(lambda model: plain_training(folders[model], STEPS))


@pytest.fixture(scope="module")
def trained(folders, request):
    """All the selected cases with one number of ranks share their processes."""
    selected = [item.callspec.params for item in request.session.items if item.function is test_layout]

    @cache
    def on(ranks):
        cases = [(case["layout"], case["model"]) for case in selected if case["ranks"] == ranks]
        jobs = [(folders[model], settings_of(layout), STEPS) for layout, model in cases]
        try:
            return dict(zip(cases, run_ranks(ranks, our_trainings, jobs)[0], strict=True))
        except Exception as error:
            return error

    return on


@pytest.mark.parametrize(("ranks", "layout", "model"), CASES)
def test_layout(ranks, layout, model, trained, oracle):
    if isinstance(results := trained(ranks), Exception):
        raise results
    assert_same_training(results[layout, model], oracle(model))
