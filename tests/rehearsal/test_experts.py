"""`tune plan` and `tune verify` for a mixture of experts."""

import json

import pytest
import torch

from benchmarks import plan_accuracy
from tests.models import zoo
from tests.support.ranks import start_fork_server
from tests.support.tiers import slow
from tuner.cli.main import main
from tuner.rehearsal.verify.routes import RouteRecorder, RouteReplayer

GIB = 2**30
WIDE = {"model_type": "qwen3_moe", "vocab_size": 1024, "hidden_size": 512, "intermediate_size": 512, "head_dim": 64}
WIDE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 1024}


@pytest.fixture
def wide(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(WIDE))
    return [f"model.path={tmp_path}", "dataset.path=unread.jsonl", "tokenizer.max_seq_len=2048", "batch_size=1"]


def test_a_plan_has_the_balanced_and_the_worst_routing(plan, wide):
    job = ["--nproc_per_node=4", "--no-search", *wide, "global_batch_size=4", "moe.aux_loss_coef=0.01"]
    sharded, parallel = plan(*job), plan(*job, "expert_parallel_dim=4")
    assert sharded["worst_routing_peak_gib"] == sharded["peak_gib"]
    assert parallel["parts"]["weights"] == pytest.approx(sharded["parts"]["weights"], rel=0.01)
    # A rank gets four times as many rows. Each layer keeps a row's input and its gate and up projection, in bf16.
    more_kept = 2 * 3 * (2048 * 4) * (512 + 2 * 1024) * 2 / GIB
    assert more_kept < parallel["worst_routing_peak_gib"] - parallel["peak_gib"] < 4 * more_kept


@pytest.mark.parametrize("settings", slow("lora.quantize_base=true tensor_parallel_dim=2", "device=cpu lora.rank=3"))
def test_adapters_on_experts_are_planned(settings, plan, wide):
    result = plan("--nproc_per_node=4", *wide, "expert_parallel_dim=4", *settings.split())
    assert result["peak_gib"] < result["worst_routing_peak_gib"]


@pytest.mark.slow
def test_the_plan_is_near_the_measured_peak(tmp_path):
    model = zoo.make(tmp_path / "model", *zoo.NATIVE["mixtral"], intermediate_size=256, num_hidden_layers=4)
    overrides = plan_accuracy.overrides_for(model, "cpu", 256, 2, "", tmp_path)
    measured = plan_accuracy.measured(1, overrides, tmp_path)
    assert plan_accuracy.planned(1, overrides) == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_verify_passes_under_expert_parallelism(wide, capsys):
    start_fork_server()
    assert main(["verify", "--nproc_per_node=2", *wide, "expert_parallel_dim=2", "moe.aux_loss_coef=0.1"]) == 0
    assert "as FSDP 2, with EP 2" in capsys.readouterr().out


def test_only_a_near_tie_takes_the_recorded_route():
    recorder = RouteRecorder()
    recorder.choice(0, torch.tensor([[0.1, 0.2, 0.7], [0.4000001, 0.4, 0.2]]), torch.tensor([[2], [0]]))
    scores = torch.tensor([[0.4, 0.4000001, 0.2], [0.399, 0.401, 0.2]])
    replayer, chosen = RouteReplayer(recorder.routes), torch.tensor([[1], [1]])
    assert replayer.choice(0, scores, chosen).tolist() == [[0], [1]]
    assert replayer.choice(1, scores, chosen).tolist() == [[1], [1]]


def test_a_teacher_that_chooses_more_of_as_many_experts_has_its_own_routes():
    recorder, scores = RouteRecorder(), torch.tensor([[0.4, 0.4, 0.2]])
    recorder.choice(0, scores, torch.tensor([[1]]))
    recorder.choice(0, scores, torch.tensor([[1, 0]]))
    replayer = RouteReplayer(recorder.routes)
    assert replayer.choice(0, scores, torch.tensor([[0]])).tolist() == [[1]]
    assert replayer.choice(0, scores, torch.tensor([[0, 1]])).tolist() == [[1, 0]]
