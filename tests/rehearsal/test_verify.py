"""`tune verify`, with real processes. Run in this one, so that all its rehearsals share a fork server."""

import json
import re
from itertools import product

import pytest

from tests.models import zoo
from tests.support.command import ROOT, tune
from tests.support.ranks import start_fork_server
from tests.support.tiers import slow
from tuner.cli.main import main
from tuner.config.layout import Layout
from tuner.models.families import architecture_of
from tuner.rehearsal.job import source_of
from tuner.rehearsal.verify import tiny_model

RECIPE = (ROOT / "recipes" / "full_finetune_distributed.py").read_text()
SHAPES = json.loads((ROOT / "tuner" / "models" / "published_shapes.json").read_text())
SAMPLER = "dp_rank=mesh.dp_rank, dp_size=mesh.dp_size"
UPDATE = "grad_norm = engine.update_weights()"


@pytest.fixture
def verify(capsys, tmp_path, monkeypatch):
    start_fork_server()
    monkeypatch.chdir(tmp_path)

    def run(processes, *overrides, change=None, config="smollm2_135m"):
        recipe = "full_finetune_distributed"
        if change:
            assert change[0] in RECIPE
            recipe = tmp_path / "mine.py"
            recipe.write_text(RECIPE.replace(*change))
        status = main(["verify", f"--nproc_per_node={processes}", str(recipe), "--config", config, *overrides])
        return status, *capsys.readouterr()

    return run


def test_the_70b_config_passes_offline_and_leaves_nothing_behind(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("v")  # short enough for a socket's path
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    env = {"HF_HUB_OFFLINE": 1, "HF_TOKEN": None, "HF_HOME": tmp_path / "hf", "TUNE_CACHE_DIR": tmp_path / "cache"}
    command = "verify --nproc_per_node 8 full_finetune_distributed --config llama70b_tp2"
    out = tune(*command.split(), env=env | {"TMPDIR": tmp_path / "tmp"}, cwd=tmp_path / "work").stdout
    assert "Passed: full_finetune_distributed as FSDP 4 x TP 2" in out
    assert re.search(r"dtype +bf16 +fp32", out)
    assert len(re.findall(r"21 gradients .* same", out)) == 3  # 9 in each of 2 layers, the embedding, norm and head
    assert not [*(tmp_path / "work").iterdir(), *tmp_path.glob("cache"), *tmp_path.glob("tmp/tune-*")]


def test_a_temporary_folder_that_is_too_long_for_a_socket_is_named(tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    done = tune("verify", "--nproc_per_node", 2, "--config", "llama70b_tp2", env={"TMPDIR": folder}, status=2)
    assert "Set TMPDIR" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_pipeline_passes_with_uneven_tied_shapes_packs_and_validation(verify):
    status, out, err = verify(
        4,
        *["pipeline_parallel_dim=2", "tensor_parallel_dim=2", "dataset.packed=true", "dataset_val.fraction=0.1"],
        *["~global_batch_size", "batch_size=2", "gradient_accumulation_steps=2"],
    )
    assert status == 0, err
    assert len(re.findall(r"gradient norm .* same", out)) == 3
    assert len(re.findall(r"held-out loss .* same", out)) == 2
    assert re.search(r"gradient_accumulation_steps +2 +null", out)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *slow(("gemma4-vision", "pipeline_parallel_dim=2")),
        *slow(
            *product(["gemma4-moe", "gpt-oss", "glm4-moe", "glm4-moe-lite", "deepseek-v3"], ["tensor_parallel_dim=2"])
        ),
    ],
)
def test_a_family_with_sizes_of_its_own_passes(family, layout, verify, tmp_path):
    model = zoo.make(tmp_path / "model", *zoo.NATIVE[family])
    zoo.edit_config(model, quantization_config={"quant_method": "fp8"})  # which the small model is not
    status, out, err = verify(2, f"model.path={model}", "tokenizer.max_seq_len=512", layout)
    assert status == 0 and "Passed" in out, err


@pytest.mark.parametrize(
    "method",
    slow("dpo.beta=0.2 lora.use_dora=true lora.quantize_base=true", "teacher.path=meta-llama/Llama-3.2-1B-Instruct"),
)
def test_other_methods_pass_with_the_recipe_that_they_imply(method, capsys):
    start_fork_server()
    assert main(["verify", "--nproc_per_node=2", "--config", "smollm2_135m", *method.split()]) == 0
    assert f"Passed: {'dpo' if 'dpo' in method else 'distill'} as FSDP 2" in capsys.readouterr().out


def test_ranks_that_read_the_same_rows_fail_at_the_first_parameter(verify):
    status, out, err = verify(2, change=(SAMPLER, "dp_rank=0, dp_size=mesh.dp_size"))
    assert status == 1
    assert "In step 1, the first parameter whose gradient differs is model.embed_tokens.weight" in err
    assert "DIFFERS" in out and "Passed" not in out


@pytest.mark.slow
def test_ranks_that_all_read_every_row_fail_though_the_mean_is_right(verify):
    status, out, err = verify(2, change=(SAMPLER, "dp_rank=0, dp_size=1"))
    found, expected = map(int, re.search(r"trained tokens: (\d+), where one process has (\d+)", err).groups())
    assert (status, found) == (1, 2 * expected)
    assert re.search(r"1 +loss .* same", out)


def test_a_fault_in_one_gradient_of_the_short_step_is_named(verify):
    fault = (
        "if not micro_batches:\n"
        "                    stages[0].model.layers[1].mlp.up_proj.weight.grad.mul_(1.01)\n"
        f"                {UPDATE}"
    )
    status, _, err = verify(2, change=(UPDATE, fault))
    assert status == 1
    assert "In step 3, the first parameter whose gradient differs is model.layers.1.mlp.up_proj.weight" in err


def test_an_objective_that_a_shared_prefix_misleads_fails_though_the_layout_shares_alike(verify):
    objective = "type('Loss', (tuner.NextTokenLoss,), {'count': lambda self, batch: len(batch.tokens)})()"
    status, _, err = verify(2, "tensor_parallel_dim=2", change=("tuner.NextTokenLoss()", objective))
    assert status == 1 and "In step 1, loss" in err


def test_a_crash_on_one_rank_is_shown_once_with_its_cause(verify):
    status, _, err = verify(2, change=(UPDATE, f"1 / (1 - mesh.dp_rank); {UPDATE}"))
    assert status == 1
    assert "rank 1 of the run as FSDP 2 failed" in err
    assert err.count("Traceback") == 1 and "ZeroDivisionError" in err


def test_refusals_keep_their_status(verify):
    status, _, err = verify(2, "tensor_parallel_dim=2", change=("tuner.apply_tensor_parallel(", "print("))
    assert status == 2 and "never calls tuner.apply_tensor_parallel" in err
    status, _, err = verify(1)
    assert status == 2 and "--nproc_per_node" in err


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "layout", [Layout(tp=2, dp_shard=4), Layout(tp=5, cp=3), Layout(pp=4, tp=7, pipeline_schedule="interleaved_1f1b")]
)
def test_the_small_model_divides_as_the_real_one_does(name, layout):
    source = source_of(SHAPES[name], name)
    real, small = (
        source.architecture,
        architecture_of(tiny_model.shrunk(source, layout, tiny_model.layers_needed(source, "")), name),
    )
    for size in real.sizes.keys() - {"layers", "tied", "experts a token"}:
        for degree in (layout.tp, layout.dp_shard * layout.cp):
            assert small.sizes[size] % degree == real.sizes[size] % degree
    assert small.tied_embeddings == real.tied_embeddings
    ours, theirs = ({str(each.rope.parameters) for each in a.attentions.values()} for a in (small, real))
    assert ours == theirs
    assert small.num_layers >= layout.stage_count and (real.num_layers - small.num_layers) % layout.stage_count == 0
    assert small.parameter_count < real.parameter_count / 20


def test_layers_that_a_plan_names_are_kept():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 10
    source = source_of(SHAPES["HuggingFaceTB/SmolLM2-135M-Instruct"] | {"layer_types": kinds}, "model")
    assert tiny_model.layers_needed(source, "model.layers.*.mlp.up_proj") == 3
    assert tiny_model.layers_needed(source, "model.layers.7.mlp model.layers.1?.mlp") == 11
