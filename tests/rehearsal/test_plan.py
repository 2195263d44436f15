"""`tune plan`, against the allocator's own record, files on disk, and arithmetic on published shapes."""

import re
import shlex
from functools import partial

import pytest

from benchmarks import plan_accuracy
from tests.support.command import ROOT
from tests.support.tiers import slow
from tuner.cli.main import main
from tuner.config import bundled, load_config
from tuner.core.hardware import Hardware
from tuner.launch.worker import run_recipe
from tuner.rehearsal.plan import fit_check, layout_search

GIB = 2**30
LLAMA_70B = 70_553_706_496  # parameters
STATED = {
    name: shlex.split(match[1])
    for name, path in bundled.configs().items()
    if (match := re.search(r"^#   tune plan (.*)$", path.read_text(), re.MULTILINE))
}


def small(model, *more):
    return [f"model.path={model}", "dataset.path=unread.jsonl", "tokenizer.max_seq_len=512", *more]


def test_the_large_configs_state_their_hardware():
    assert {"llama70b_tp2", "llama70b_fsdp", "llama8b_128k", "llama405b"} <= STATED.keys()
    for name, arguments in STATED.items():
        size = " ".join(arguments[: arguments.index("--gpu-memory")])
        assert f"tune run {size} " in bundled.configs()[name].read_text() and arguments[-1] == name


@pytest.mark.parametrize("name", slow(*sorted(STATED.keys() - {"llama70b_tp2"})))
def test_a_config_fits_the_hardware_that_it_states(plan, name):
    assert plan(*STATED[name], "--no-search")["fits"]


def test_the_70b_config_fits_in_72_gib_with_accumulation_and_no_offload(plan):
    result, cfg = plan(*STATED["llama70b_tp2"], "--no-search"), load_config("llama70b_tp2")
    assert result["fits"] and result["peak_gib"] <= 72
    assert (result["row_tokens"], result["micro_batches"]) == (4096, 8)
    assert not (cfg.fsdp_cpu_offload or cfg.enable_activation_offloading)
    parts, share = result["parts"], LLAMA_70B / 8 / GIB
    assert sum(parts.values()) == pytest.approx(result["peak_gib"])
    assert parts["weights"] == pytest.approx(2 * share, rel=1e-3)
    assert 2 * share < parts["gradients"] < 2.3 * share and 2 * share < parts["optimizer"] < 2.2 * share
    assert 4.5 < parts["activations"] < 7  # 80 inputs of 4,096 x 8,192 in bf16 are 5 GiB; one score matrix is 1
    assert result["download_gib"] == pytest.approx(2 * LLAMA_70B / GIB, rel=1e-3)


@pytest.mark.parametrize(
    ("processes", "rows", "settings"),
    [
        (1, 2, "enable_activation_checkpointing=selective"),
        *slow((2, 2, "context_parallel_dim=2 fsdp_reshard_after_forward=false"), (2, 5, "pipeline_parallel_dim=2")),
    ],
)
def test_the_plan_is_near_the_measured_peak(deep_model, tmp_path, processes, rows, settings):
    overrides = plan_accuracy.overrides_for(deep_model, "cpu", 96, rows, settings, tmp_path)
    measured = plan_accuracy.measured(processes, overrides, tmp_path)
    assert plan_accuracy.planned(processes, overrides) == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_a_few_layers_give_what_all_of_them_give(plan, deep_model):
    job = ["--nproc_per_node=4", "--no-search", *small(deep_model, "tensor_parallel_dim=2", "global_batch_size=6")]
    job += ["batch_size=1", "enable_activation_checkpointing=true"]
    assert plan(*job)["parts"] == pytest.approx(plan(*job, "--every-layer")["parts"], rel=0.02)  # untraced rows' ids


def test_a_gpu_plan_grows_in_line_with_the_row_and_offloading_moves_memory_to_the_host(plan, deep_model):
    def planned(tokens, *more):
        return plan("--no-search", *small(deep_model, "global_batch_size=1", f"tokenizer.max_seq_len={tokens}"), *more)

    short, long = planned(2048), planned(8192)
    assert (long["device"], long["dtype"]) == ("cuda", "mixed")
    assert long["parts"]["activations"] == pytest.approx(4 * short["parts"]["activations"], rel=0.02)
    offloaded = planned(8192, "enable_activation_offloading=true", "fsdp_cpu_offload=true")
    assert offloaded["parts"]["weights"] == offloaded["parts"]["optimizer"] == 0
    assert offloaded["peak_gib"] < long["peak_gib"] / 2 < offloaded["host_gib"] - long["host_gib"]


def test_the_alternatives_and_the_longest_row_fit_when_pasted(plan, deep_model):
    job = ["--nproc_per_node=2", "--gpu-memory=64MiB", *small(deep_model, "tokenizer.max_seq_len=4096", "batch_size=1")]
    result = plan(*job)
    assert not result["fits"] and len(result["alternatives"]) > 1
    first = result["alternatives"][0]
    pasted = plan("--no-search", *job, *first["overrides"])
    assert first["same_training"] and pasted["fits"] and pasted["peak_gib"] == first["peak_gib"]
    longest = result["longest_row_tokens"]
    assert plan("--no-search", *job, f"tokenizer.max_seq_len={longest}")["fits"]
    assert not plan("--no-search", *job, f"tokenizer.max_seq_len={longest + 512}")["fits"]


def test_the_users_own_recipe_is_what_is_traced(plan, deep_model, tmp_path):
    recipe = (ROOT / "recipes" / "full_finetune_distributed.py").read_text()
    frozen = recipe.replace("# Change the model here", "model.model.layers.requires_grad_(False)  #")
    (tmp_path / "frozen.py").write_text(frozen)
    parts = plan("--no-search", tmp_path / "frozen.py", *small(deep_model, "device=cpu"))["parts"]
    assert parts["optimizer"] == pytest.approx(8 * (1024 * 64 + 64) / GIB, abs=2e-6)  # the embedding and the norm


def test_a_recipes_own_run_and_sampler_are_traced(plan, tiny_model, subclassing_recipe, tmp_path):
    job = ["--no-search", *small(tiny_model, "tokenizer.max_seq_len=64", "global_batch_size=2", "device=cpu")]
    own = plan(subclassing_recipe, *job, f"output_dir={tmp_path}/run")
    assert own["parts"] == plan(*job)["parts"] and not (tmp_path / "run").exists()


def test_a_copied_dpo_recipe_is_searched_as_pairs_without_a_dpo_key(plan, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text((ROOT / "recipes" / "dpo.py").read_text())
    searched = []
    monkeypatch.setattr(layout_search, "longest_row", lambda job, *_: searched.append(job.cfg.dpo))
    monkeypatch.setattr(layout_search, "alternatives", lambda *_: [])
    plan(tmp_path / "mine.py", *small(tiny_model, "tokenizer.max_seq_len=64", "global_batch_size=2", "device=cpu"))
    assert searched == [load_config(None, ["model.path=m", "dpo.beta=0.1"]).dpo]


def test_muon_is_counted_with_one_momentum_for_each_matrix(plan, deep_model):
    job = ["--no-search", "--nproc_per_node=2", *small(deep_model, "tokenizer.max_seq_len=16", "device=cpu")]
    muon = plan(*job, "optimizer._component_=torch.optim.Muon")
    parts = muon["parts"]
    assert parts["weights"] < parts["optimizer"] < 1.9 * parts["weights"]
    assert muon["checkpoint_gib"] == pytest.approx(2 * muon["export_gib"], rel=0.01)


def test_disk_is_that_of_a_real_run(plan, deep_model, chats, tmp_path):
    job = [f"model.path={deep_model}", f"dataset.path={chats}", f"output_dir={tmp_path / 'run'}", "device=cpu"]
    job += ["global_batch_size=1", "max_steps=2", "save_every_n_steps=1", "save_every_n_minutes=null"]
    result = plan("--no-search", *job, "tokenizer.max_seq_len=128")
    assert not (tmp_path / "run").exists() and result["download_gib"] == 0
    assert main(["run", *job]) == 0
    written = sum(file.stat().st_size for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert result["disk_gib"] == pytest.approx(written / GIB, rel=0.1)  # headers count at this size


def test_the_text_says_whether_it_fits_and_bad_flags_are_refused(deep_model, capsys):
    assert (
        main(["plan", "--no-search", "--gpu-memory=1MiB", "--recipe=full_finetune_distributed", *small(deep_model)])
        == 0
    )
    assert "It does NOT fit" in capsys.readouterr().out
    for flag, words in [("--gpu-memory=lots", "Write it like 80GiB"), ("--nproc_per_node=gpu", "as numbers")]:
        assert main(["plan", flag, *small(deep_model)]) == 2
        assert words in capsys.readouterr().err


def test_a_run_is_warned_only_if_it_cannot_fit(deep_model, monkeypatch, caplog):
    cfg = load_config(None, small(deep_model, "device=cpu", "output_dir=unused"))
    caplog.set_level("INFO", "tuner")
    fit_check.warn_if_too_large(partial(run_recipe, None), cfg)
    assert not caplog.messages  # not even that it is tracing
    monkeypatch.setattr(Hardware, "memory", lambda *_: 2**24)
    fit_check.warn_if_too_large(partial(run_recipe, None), cfg)
    assert "will not fit if its rows reach 512 tokens" in caplog.messages[-1]


def test_no_code_asks_a_tensor_whether_it_is_on_cuda():
    """A plan's tensors say no, so it would trace the CPU's branch in place of the GPU's."""
    asking = [file.name for file in (ROOT / "tuner").rglob("*.py") if re.search(r"\.is_cuda\b(?!\()", file.read_text())]
    assert asking == ["hardware.py"]


@pytest.mark.slow
def test_replicating_the_70b_config_across_two_nodes_takes_no_more_memory(plan):
    result = plan(*STATED["llama70b_tp2"], "--nnodes=2", "--no-search", "data_parallel_replicate_dim=2")
    assert result["layout"] == "DDP 2 x FSDP 4 x TP 2" and result["peak_gib"] <= 72
    assert result["parts"]["gradients"] < 2.3 * LLAMA_70B / 8 / GIB


def test_mixed_on_one_gpu_is_planned_with_its_bf16_copy_and_no_communication(plan, deep_model):
    job = ["--no-search", *small(deep_model, "global_batch_size=2", "batch_size=1")]
    mixed, fp32 = (plan(*job, f"dtype={dtype}")["parts"] for dtype in ("mixed", "fp32"))
    assert mixed["weights"] == pytest.approx(1.5 * fp32["weights"], rel=0.01) and mixed["communication"] == 0
