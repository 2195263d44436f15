"""What a run stores and publishes of its environment, its `custom` section and its rows."""

import json
import random
import string

import pytest

from tests.run.harness import edited_recipe
from tests.support.tiers import slow
from tuner.cli.main import main
from tuner.config import load_config
from tuner.errors import Finished, UserError
from tuner.run.publish.card_settings import without_private_settings
from tuner.run.publish.markdown import sealed


def holders(mark, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if mark.encode() in path.read_bytes()]


@pytest.mark.parametrize("seed", [0, *slow(1, 2)])
def test_marked_values_reach_no_file_and_no_card(tiny_model, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    names = ["LOGIN", "ROWS", "PLACE", "NOTE", "PROMPT", "custom", "text", "key"]
    marks = {name: "".join(rng.choices(string.ascii_letters, k=rng.randint(8, 12))) for name in names}
    for name in names[:5]:
        monkeypatch.setenv(name, marks[name])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNE_CACHE_DIR", str(tmp_path / "cache"))

    def somehow(name):
        """A variable alone, inside longer text, or through another key."""
        return rng.choice(["${oc.env:%s}", "sql://me:${oc.env:%s}@host", "a${custom.via.%s}"]) % name

    answer = json.dumps({rng.choice([marks["key"], f"{marks['key']}@example.org"]): 1})
    rows = [{"prompt": f"{marks['text']} {n}", "completion": answer} for n in range(8)]
    for name, part in {"train": rows[:6], "test": rows[6:]}.items():
        (tmp_path / f"{name}_{marks['ROWS']}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    config = {
        "model": {"path": str(tiny_model)},
        "dataset": [{"path": "train_${oc.env:ROWS}.jsonl", "system_prompt": "${oc.env:PROMPT}"}],
        "dataset_test": {"path": "${custom.via.test}", "system_prompt": "${oc.env:PROMPT}"},
        "output_dir": "runs/${oc.env:PLACE}",
        "lora": {"rank": 2} if seed % 2 else None,
        "metric_logger": {"name": "tensorboard"} if seed == 2 else None,
        "custom": {
            "via": {"LOGIN": "${oc.env:LOGIN}", "NOTE": "${oc.env:NOTE}", "test": "test_${oc.env:ROWS}.jsonl"},
            rng.choice(["db_pass", "x"]): somehow("LOGIN"),
            "files": [somehow("NOTE"), f"/home/{marks['custom']}"],
            marks["custom"]: 3,
        },
        **{"device": "cpu", "global_batch_size": 3, "export_every_epoch": True},
    }
    (tmp_path / "my.yaml").write_text(json.dumps(config))
    out, extra = tmp_path / "runs" / marks["PLACE"], tmp_path / "extra"
    failing = edited_recipe(
        tmp_path / "failing.py", ("run.export()", "raise tuner.errors.RunError(f'no {cfg.custom.via.LOGIN}')")
    )
    assert main(["run", str(failing), "--config", "my.yaml", "output_dir=extra/failed", "max_steps=1"]) == 1
    assert json.loads((extra / "failed" / "summary.json").read_text())["message"] == "no ${oc.env:LOGIN}"
    assert main(["run", "--config", "my.yaml"]) == 0
    start = "resume_from_checkpoint=runs/${oc.env:PLACE}/checkpoints/step_2"
    assert main(["run", "--config", "my.yaml", "output_dir=extra/more", start, "epochs=2"]) == 0
    assert main(["eval", "--config", str(out / "config.yaml"), "max_new_tokens=2"]) == 0
    assert main(["export", str(out / "checkpoints" / "step_2"), "extra/export"]) == 0
    monkeypatch.chdir(out)
    assert main(["report", ".", "--output", str(extra / "report.html")]) == 0
    monkeypatch.chdir(tmp_path)

    for name in ("LOGIN", "ROWS", "NOTE"):
        assert not holders(marks[name], out, extra, tmp_path / "cache"), name
    # The report is titled with the name of the folder that it was given.
    assert {path.name for path in holders(marks["PLACE"], out, extra)} <= {"report.html"}
    assert out / "final" / "tune.json" in holders(marks["PROMPT"], out)
    cards = [path.read_text() for folder in (out, extra) for path in folder.rglob("README.md")]
    assert "`json_match`" in (out / "final" / "README.md").read_text()
    for private in (marks["custom"], marks["text"], marks["key"], "custom", str(tmp_path), str(tiny_model.parent)):
        assert not [card for card in cards if private in card], private
    assert load_config(out / "config.yaml") == load_config("my.yaml")


def test_a_resume_compares_values_from_the_environment_except_under_custom(job, monkeypatch):
    monkeypatch.setenv("RATE", "0.00317")
    monkeypatch.setenv("LOGIN", "first-password")
    job = job.plus("optimizer.lr=${oc.env:RATE}", "custom.url=sql://me:${oc.env:LOGIN}@host", "max_steps=2")
    job.stop_after(1)
    assert not holders("0.00317", job.out / "checkpoints" / "step_1" / "model")
    assert "0.00317" not in (job.out / "run.json").read_text()

    monkeypatch.setenv("RATE", "0.001")
    refusal = job.attempt().ended(UserError, "optimizer.lr is", "${oc.env:RATE}", "another value").ending
    assert "0.001" not in str(refusal)
    monkeypatch.setenv("LOGIN", "second-password")
    assert "Resuming" in job.train("optimizer.lr=0.00317").log
    monkeypatch.setenv("RATE", "3.17e-3")
    job.attempt().ended(Finished)


def test_a_run_of_the_first_release_resumes_though_it_blanked_or_spelt_out_its_settings(stopped, monkeypatch):
    monkeypatch.setenv("LOGIN", "a-password")
    record = json.loads((stopped.out / "run.json").read_text())
    del record["identity"]["from_environment"]
    # It left custom.api_key out.
    record["identity"]["settings"] |= {"custom.db_pass": "a-password", "custom.url": "sql://REDACTED@host"}
    (stopped.out / "run.json").write_text(json.dumps(record))
    custom = ["custom.db_pass=${oc.env:LOGIN}", "custom.url=sql://me:pw@host", "custom.api_key=typed"]
    stopped.attempt(*custom, "custom.gamma=2").ended(UserError, "custom.gamma is 2")
    assert "Resuming" in stopped.train(*custom).log
    assert not holders("a-password", stopped.out)


def test_the_card_of_an_earlier_checkpoint_loses_its_private_settings():
    public = "| `step` | `2` |\n| `optimizer.lr` | `0.003` |\n| `optimizer.betas` | `[0.9, 0.95]` |\n"
    private = "| `custom.db_pass` | ``a`b`` |\n| `custom.pin` | `1234` |\n| `dataset.0.group_by` | `patient` |\n"

    def card(rows):
        return sealed(f"# A\n\n## Settings\n\n| setting | value |\n| --- | --- |\n{rows}\nTrained with tune.\n")

    files = without_private_settings({"adapter/README.md": card(private + public)}, "README.md")
    assert files == {"adapter/README.md": card(public)}
