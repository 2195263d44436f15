"""Values from the environment are written as their references, and the result loads to the same config."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.config import load_config, to_dict, to_yaml
from tuner.config.interpolation import escape, resolve_stored
from tuner.config.writer import for_loggers
from tuner.errors import UserError
from tuner.launch.exit_status import ExitStatus, Kind
from tuner.launch.job_folder import JobFolder, Worker

LEAST = ["model.path=m", "dataset.path=d.jsonl", "output_dir=out"]
MARK = "Zq7marked"
PUNCTUATION = st.text(st.sampled_from("a1 ${}\\'\":,/@"), max_size=5)
# Each reaches the variable V in another way.
EXPRESSIONS = [
    "${oc.env:V}",
    "${oc.env:V,fallback}",
    "${oc.env:V,'a, b'}",
    "${oc.env:V,null}",
    "${oc.env:NOT_SET,${oc.env:V}}",
    "${oc.env:V,${oc.env:V}}",
    "${custom.first}",
    "${oc.select:custom.first}",
    "${custom.${oc.env:WHICH}}",
]


def load(*overrides):
    return load_config(None, [*LEAST, *overrides])


def loaded_again(cfg, folder):
    (folder / "config.yaml").write_text(to_yaml(cfg))
    return load_config(folder / "config.yaml")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(PUNCTUATION, PUNCTUATION, st.sampled_from(["", "x ", "sql://me:", "\\${a}"]), st.sampled_from(EXPRESSIONS))
def test_no_way_of_reaching_a_variable_writes_its_value(tmp_path_factory, inside, after, before, expression):
    custom = {"first": "${oc.env:V}", "deep": [{"text": before + expression + escape(after)}], "copy": "${custom.deep}"}
    folder = tmp_path_factory.mktemp("config")
    (folder / "my.yaml").write_text(json.dumps({"custom": custom}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("V", MARK + inside)
        patch.setenv("WHICH", "first")
        cfg = load_config(folder / "my.yaml", LEAST)
        assert MARK + inside in cfg.custom.copy[0]["text"]
        assert MARK not in to_yaml(cfg)
        assert loaded_again(cfg, folder) == cfg


def test_numbers_lists_and_sections_keep_their_references(monkeypatch, tmp_path):
    for name, value in {"RATE": "3e-4", "TARGET": "q_proj", "ROWS": "~/rows.jsonl", "TABLE": "{a: 7531}"}.items():
        monkeypatch.setenv(name, value)
    cfg = load(
        *("optimizer.lr=${oc.env:RATE}", "lora.targets=${oc.env:TARGET}", "dataset.0.path=${oc.env:ROWS}"),
        *("output_dir=lr_${optimizer.lr}_${seed}", "custom.table=${oc.decode:${oc.env:TABLE}}"),
        "custom.unset=${oc.env:NOT_SET,plain}",
    )
    values = to_dict(cfg)
    assert (values["optimizer"]["lr"], values["lora"]["targets"]) == ("${oc.env:RATE}", "${oc.env:TARGET}")
    assert (values["dataset"]["path"], values["output_dir"]) == ("${oc.env:ROWS}", "lr_${oc.env:RATE}_0")
    assert values["custom"] == {"table": "${oc.decode:${oc.env:TABLE}}", "unset": "plain"}
    assert loaded_again(cfg, tmp_path) == cfg
    assert resolve_stored(values)["optimizer"]["lr"] == 3e-4
    assert to_dict(replace(cfg, output_dir="elsewhere"))["output_dir"] == "elsewhere"


def test_the_system_prompt_and_the_base_model_are_kept_whole(monkeypatch):
    monkeypatch.setenv("BASE", "org/model")
    monkeypatch.setenv("HOST", "db.internal")
    values = to_dict(load("model.path=${oc.env:BASE}", "dataset.system_prompt=Use postgres://me:pw@${oc.env:HOST}"))
    assert values["model"]["path"] == "org/model"
    assert values["dataset"]["system_prompt"] == "Use postgres://me:pw@db.internal"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("https://me:p@ss/word@host/path", "https://host/path"),
        ("https://${oc.env:V}:spelt-out@host", "https://host"),
        ("https://me:${oc.env:V}@host", "https://me:${oc.env:V}@host"),
        ("sqlite:///runs@home/mlflow.db", "sqlite:///runs@home/mlflow.db"),
        ("databricks", "databricks"),
    ],
)
def test_a_password_that_is_spelt_out_in_the_tracking_uri_is_left_out(monkeypatch, given, stored):
    monkeypatch.setenv("V", MARK)
    cfg = load("metric_logger.name=mlflow", f"metric_logger.tracking_uri={given}")
    assert to_dict(cfg)["metric_logger"]["tracking_uri"] == stored


@pytest.mark.parametrize("section", ["dataset.0", "dataset.1", "dataset_val"])
def test_a_data_sets_credentials_are_stored_only_as_references(monkeypatch, section):
    monkeypatch.setenv("V", MARK)
    settings = ["dataset.1.path=more.jsonl"] if section == "dataset.1" else []
    settings += [f"{section}._component_=datasets.load_dataset", f"{section}.data_files=token"]
    options = f"{section}.storage_options={{anon: false, client_kwargs: {{secret: {MARK}}}}}"
    stored = to_yaml(load(*settings, f"{section}.token={MARK}", options))
    assert MARK not in stored and "anon: false" in stored and "data_files: token" in stored
    assert "token: ${oc.env:V}" in to_yaml(load(*settings, f"{section}.token=${{oc.env:V}}"))


def test_loggers_get_no_text_of_keys_that_the_schema_does_not_declare():
    cfg = load(f"custom={{login: {MARK}, gamma: 2, on: [{MARK}]}}", "dataset._component_=my.rows", f"dataset.t={MARK}")
    values = for_loggers(cfg)
    assert MARK not in json.dumps(values)
    assert values["custom"]["gamma"] == 2 and values["dataset"]["_component_"] == "my.rows"


def test_a_workers_message_reaches_the_launcher_without_the_value_reaching_the_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("V", MARK)
    ending = ExitStatus(Kind.CRASHED, 1, f"no login with {MARK}, which is ${{oc.env:V}}")
    folder = JobFolder(tmp_path)
    folder.report(Worker(1, 0, 1, 0, 1, ("localhost", 1), 0, ending), load("custom.login=${oc.env:V}").environment)
    assert MARK.encode() not in (tmp_path / "1.worker").read_bytes()
    assert folder.workers()[0].ending == ending


@pytest.mark.parametrize("key", ["output_dir", "resume_from_checkpoint"])
def test_a_url_is_no_folder(key):
    with pytest.raises(UserError, match=rf"{key} is s3://bucket/run \(command-line override\), which is a URL"):
        load(f"{key}=s3://bucket/run")
