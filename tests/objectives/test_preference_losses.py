"""IPO, SimPO, ORPO and KTO through the bundled recipe, against TRL: losses, gradients and metrics, on any layout."""

import json
import warnings
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from tests.data.helpers import write_rows
from tests.objectives.helpers import (
    BETA,
    assert_matches,
    job_of,
    load,
    observed,
    plain_loop,
    read_rows,
    sequences_of,
    trl_ids,
    trl_trainer,
    trl_training,
)
from tests.run.harness import assert_same_weights
from tests.support.command import ROOT
from tests.support.layouts import settings_of
from tests.support.parity import on_layout
from tests.support.tiers import slow
from tuner.config import load_config
from tuner.errors import UserError
from tuner.objectives.dpo import _log_odds

SETTINGS = {
    "ipo": {},
    "simpo": {"simpo_gamma": 0.2, "label_smoothing": 0.1},
    "orpo": {},
    "kto": {"desirable_weight": 1.7, "undesirable_weight": 0.6},
}
LAYOUTS = ["tp2 fsdp2", "pp2 cp2 ac", "ddp2", "pp2 fsdp2 zero2 interleaved"]
FIRST_RELEASE_RECIPE = ROOT / "tests" / "fixtures" / "format_1" / "recipes" / "dpo.py"


@pytest.fixture(scope="module")
def data(files, tmp_path_factory):
    """The files of a loss. The third and last step has one row, and so one kind."""
    folder = tmp_path_factory.mktemp("labelled")
    for name in ("train", "val"):
        pairs = enumerate(read_rows(files / f"pairs_{name}.jsonl"))
        rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": i % 3 != 1} for i, row in pairs]
        write_rows(folder / f"{name}.jsonl", rows)
    return lambda loss, name: folder / f"{name}.jsonl" if loss == "kto" else files / f"pairs_{name}.jsonl"


@pytest.fixture(scope="module")
def job_for(student, data, tmp_path_factory):
    def job(loss, *more):
        settings = (f"dpo.{key}={value}" for key, value in {"loss": loss, "beta": BETA, **SETTINGS[loss]}.items())
        held_out, out = f"dataset_val.path={data(loss, 'val')}", tmp_path_factory.mktemp(loss) / "run"
        return job_of(student, data(loss, "train"), out, *settings, held_out, *more)

    return job


def trl_kto(folder, adapter, rows, val_rows, scratch):
    """A step is one micro-batch, in which TRL gives each prompt the answer of the row before it."""
    trainer = trl_trainer("KTO", folder, adapter, rows, scratch, **SETTINGS["kto"])
    names = {"kl": "kl", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    names["reward_margin"] = "rewards/margins"

    def score(rows):
        examples = [trl_ids(folder, row, ["completion"]) | {"label": row["label"]} for row in rows]
        for index, example in enumerate(examples):
            example["KL_completion_ids"] = examples[index - 1]["completion_ids"]
        (logged := trainer._metrics["train"]).clear()
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(examples))
        return loss, {ours: logged[theirs][-1] for ours, theirs in names.items() if theirs in logged}

    return plain_loop(trainer.model, rows, val_rows, score)


def without_reference(loss, folder, adapter, rows, val_rows):
    """transformers, an answer at a time, into TRL's formulas. ORPO's cross-entropy is the paper's: of the answer."""
    with warnings.catch_warnings(action="ignore"):
        from trl.experimental.cpo import CPOTrainer
        from trl.experimental.orpo import ORPOTrainer

    model = load(folder, adapter)
    trainer = SimpleNamespace(beta=BETA, alpha=0.0, loss_type=loss, accelerator=model, **SETTINGS[loss])

    def mean_log_prob(turns):
        ids, trained = map(torch.tensor, sequences_of(folder, turns))
        trained[: len(sequences_of(folder, turns[:-1])[0])] = False
        return -torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1][trained[1:]], ids[trained])

    def score(rows):
        sides = [torch.stack([mean_log_prob(r["prompt"] + r[side]) for r in rows]) for side in ("chosen", "rejected")]
        if loss == "simpo":
            losses, chosen, rejected = CPOTrainer.cpo_loss(trainer, *sides)
            named = {}
        else:
            odds_terms, chosen, rejected, *_ = ORPOTrainer.odds_ratio_loss(trainer, *sides)
            losses, named = -sides[0] - odds_terms, {"nll_loss": -sides[0]}
        named |= {"chosen_reward": chosen, "rejected_reward": rejected, "reward_accuracy": chosen > rejected}
        return losses.mean(), {name: values.float().mean().item() for name, values in named.items()}

    return plain_loop(model, rows, val_rows, score)


@pytest.fixture(scope="module")
def oracle(student, adapter, data, tmp_path_factory):
    @cache
    def of(loss, lora):
        given = student, adapter if lora else None, read_rows(data(loss, "train")), read_rows(data(loss, "val"))
        if loss in ("simpo", "orpo"):
            return without_reference(loss, *given)
        training = trl_kto if loss == "kto" else partial(trl_training, loss_type=["ipo"])
        return training(*given, tmp_path_factory.mktemp("trl"))

    return of


QUICK = [("one", "ipo", False), ("one", "simpo", True), ("one", "orpo", False), ("pp2 fsdp2", "kto", False)]
EVERY = [(layout, loss, lora) for layout in ["one", *LAYOUTS] for loss in SETTINGS for lora in (False, True)]


@pytest.mark.parametrize(("layout", "loss", "lora"), QUICK + slow(*(case for case in EVERY if case not in QUICK)))
def test_losses_gradients_and_metrics_are_trls(layout, loss, lora, job_for, adapter, oracle, tmp_path):
    """Our steps are cut into micro-batches of two rows at most."""
    job = job_for(loss, "save_at_end=false", *settings_of(layout).split())
    job = job.plus(f"lora.adapter={adapter}", "lora.tokens=[]") if lora else job
    training = on_layout(layout, observed, job)
    assert_matches(training, job.lines(), oracle(loss, lora))
    assert (tmp_path / "cache" / "reference").exists() == (loss in ("ipo", "kto"))
    assert f'"{loss}"' in (job.out / "final" / "README.md").read_text().split("---")[1]  # the card's tags
    if loss == "kto":
        assert job.column("kl")[0] == 0 and max(job.column("kl")) > 0.01  # so the baseline is put to the test
        assert job.column("rejected_reward")[2] is None


@pytest.mark.parametrize("loss", ["kto", *slow("ipo", "simpo", "orpo")])
def test_the_first_releases_recipe_resumes_to_the_same_bits_even_without_its_cache(loss, job_for, monkeypatch):
    job = job_for(loss, "shuffle=true", "epochs=2")
    unbroken = job.at(job.out.with_name("unbroken"))
    unbroken.train()
    job.stop_after(4, recipe=FIRST_RELEASE_RECIPE)
    monkeypatch.setenv("TUNE_CACHE_DIR", f"{job.out}_cache")
    assert "after step 4 of 6" in job.train(recipe=FIRST_RELEASE_RECIPE).log
    assert job.column("loss") == unbroken.column("loss")
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_a_resume_notices_a_changed_label(job_for, tmp_path):
    job = job_for("kto", "dataset_val=null")
    job.train("max_steps=1")
    first, *others = read_rows(job.data)
    changed = write_rows(tmp_path / "changed.jsonl", [first | {"label": not first["label"]}, *others])
    job.attempt(f"dataset.path={changed}").ended(UserError, "dataset gives other")


def test_a_mismatched_row_is_cut_at_the_length_limit(student, tmp_path):
    """A long prompt with the long answer of another row would pass what the run's memory was planned for."""
    import tuner
    from tuner.data.mismatched_rows import MismatchedRows

    rows = [{"prompt": "p" * 30, "completion": "a", "label": True}, {"prompt": "q", "completion": "b" * 30, "label": 0}]
    job = job_of(student, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", "dpo.loss=kto")
    cfg = load_config(None, job.overrides("tokenizer.max_seq_len=56", "share_prefixes=false"))
    sampler = tuner.Sampler(tuner.prepare_pairs(cfg, tuner.find_model(cfg.model)), cfg, dp_rank=0, dp_size=1)
    [batch] = MismatchedRows(sampler.data.splits["train"], [0, 1], sampler.data.max_length).deal(sampler.batcher, [0])
    assert len(batch.tokens) == 55 and batch.target_tokens.tolist() == [int(batch.tokens[-1])] * 7


def test_the_odds_of_a_certain_answer_have_a_finite_gradient():
    log_probs = torch.tensor([0.0, 1e-7, -2.0], dtype=torch.float64, requires_grad=True)
    _log_odds(log_probs).sum().backward()
    assert log_probs.grad.isfinite().all()
    assert _log_odds(log_probs)[2].item() == pytest.approx(log_probs[2].exp().logit().item())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("dpo.loss=ipo dpo.label_smoothing=0.1", "label_smoothing is 0.1 .* dpo.loss is ipo .* does not use it"),
        ("dpo.simpo_gamma=1", "dpo.loss is sigmoid .*\nRemove it, or set dpo.loss to simpo"),
        ("dpo.loss=orpo dpo.undesirable_weight=2", "set dpo.loss to kto"),
        ("dpo.loss=kto dpo.desirable_weight=0 dpo.undesirable_weight=0", "nothing would train"),
        ("dpo.loss=kto dataset.packed=true", "KTO scores each answer as a row of its own"),
        ("dpo.loss=kto dataset.train_on_input=true", "judges the answer"),
        ("dpo.loss=kto dataset.format=text", "KTO needs a prompt and its answer"),
        ("dpo.loss=kto global_batch_size=1", "a step has one row"),
        ("dataset.column_map={label:vote}", "only KTO reads a label"),
    ],
)
def test_a_setting_without_effect_is_refused(settings, message):
    from tuner.config.checks import check_training

    overrides = ["model.path=m", "dataset.path=rows.jsonl", *(each.replace(":", ": ") for each in settings.split())]
    with pytest.raises(UserError, match=message):
        check_training(load_config(None, overrides), 1)


@pytest.mark.slow
@pytest.mark.parametrize("loss", SETTINGS)
def test_every_command_takes_the_run(loss, job_for, capsys):
    from tests.support.ranks import start_fork_server
    from tuner.cli.main import main

    job = job_for(loss, "tokenizer.max_seq_len=128")
    start_fork_server()
    assert main(["plan", "--no-search", *job.overrides()]) == 0
    assert main(["verify", "--nproc_per_node=2", *job.overrides()]) == 0
    assert main(["run", "--smoke", *job.overrides()]) == 0
    assert main(["run", *job.overrides()]) == 0
    capsys.readouterr()
    assert main(["eval", "--json", "--config", str(job.out / "config.yaml"), "max_new_tokens=2"]) == 0
    scored = {model["rows"] for model in json.loads(capsys.readouterr().out)}
    assert scored == {2 if loss == "kto" else 3}  # only the desirable answers
    assert main(["report", str(job.out), "-o", str(job.out / "report.html")]) == 0
    assert "reward_accuracy" in (job.out / "report.html").read_text()


@pytest.mark.slow
def test_kto_with_muon_on_experts_is_one_processs(tmp_path):
    from tests.models import zoo
    from tests.support.ranks import start_fork_server
    from tuner.cli.main import main

    model = zoo.make(tmp_path / "model", *zoo.NATIVE["mixtral"])
    settings = "dpo.loss=kto optimizer._component_=torch.optim.Muon expert_parallel_dim=2 tokenizer.max_seq_len=512"
    start_fork_server()
    assert (
        main(
            [
                "verify",
                "--nproc_per_node=2",
                f"model.path={model}",
                "dataset.path=unread",
                "output_dir=unused",
                *settings.split(),
            ]
        )
        == 0
    )
