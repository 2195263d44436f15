import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.run.harness import at_step, edited_recipe
from tuner.errors import UserError
from tuner.run.metrics import loggers

TOKEN = "hf_" + "a1B2" * 9


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb_home") for kind in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def test_each_step_has_its_line_at_once(job):
    job.train("log_every_n_steps=4", faults=[at_step(4, lambda: _has_steps(job, [1, 2, 3]))])
    for line in job.lines():
        assert line["tokens_per_second_per_gpu"] == pytest.approx(line["tokens"] / line["step_time_s"])
        assert 0.05 < line["peak_memory_gib"] < 50 and line["grad_norm"] > 0
    answers = [m["content"] for row in job.data.open() for m in json.loads(row)["messages"] if m["role"] == "assistant"]
    assert sum(job.column("tokens")) == job.summary()["tokens"] == sum(len(answer) + 1 for answer in answers)


def _has_steps(job, steps):
    assert job.column("step") == steps


def test_plain_lines_and_a_summary_with_a_curve(job, held_out):
    log = job.train("log_every_n_steps=4", f"dataset_val.path={held_out}").log
    progress = [line for line in log.splitlines() if line.startswith("step ")]
    assert [line.split()[1] for line in progress] == ["4/6", "6/6"]
    assert f"loss {job.column('loss')[3]:.4f}" in progress[0] and "tokens/s" in progress[0] and "left" in progress[0]
    assert "\r" not in log and "\x1b" not in log
    curve = [line for line in log.splitlines() if any("\u2800" < character <= "\u28ff" for character in line)]
    assert len(curve) > 3
    assert f"{job.column('loss')[0]:.4f} -> {job.column('loss')[-1]:.4f}" in log and str(job.out / "final") in log


def test_a_recipes_own_metrics_and_unread_settings(job, tmp_path):
    recipe = edited_recipe(tmp_path / "mine.py", ("loss=loss,", "loss=loss, doubled=cfg.custom.factor * loss,"))
    log = job.train("custom.factor=2", "custom.fator=3", "max_steps=2", recipe=recipe).log
    assert job.column("doubled") == [2 * loss for loss in job.column("loss")]
    assert log.count("has not read it") == 1 and "custom.fator" in log


def test_a_custom_key_may_be_read_late_and_a_misspelt_one_is_named_at_once(job, tmp_path):
    recipe = edited_recipe(
        tmp_path / "mine.py",
        ("loss=loss,", "loss=loss, smoothing=cfg.custom.get('smoothing', 0),"),
        ("            run.export()", "            run.export()\n    cfg.custom.upload_to"),
    )
    log = job.train("custom.upload_to=there", "custom.smothing=1", "max_steps=2", recipe=recipe).log
    assert "upload_to" not in log
    assert log.index("asked for custom.smoothing, which is not set. Is custom.smothing") < log.index("step 2/2")


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (("run.finish_step(", "dict("), "did not call run.finish_step()"),
        (("loss=loss,", "loss=loss, lr=1,"), "a metric named lr"),
    ],
)
def test_a_recipe_that_misuses_the_run_is_told(job, tmp_path, edit, phrase):
    job.attempt(recipe=edited_recipe(tmp_path / "mine.py", edit)).ended(UserError, phrase)


def test_a_recipe_that_exports_nothing_still_keeps_its_training(job, tmp_path):
    job.train("max_steps=1", recipe=edited_recipe(tmp_path / "mine.py", ("run.export()", "pass")))
    assert job.summary()["status"] == "unexported" and job.saved_steps() == [1]


def _fail():
    raise ZeroDivisionError


def _interrupted_run(job, *settings, **how):
    """Step 3 is logged by both launches."""
    job = job.plus("save_every_n_steps=2", *settings)
    with pytest.raises(ZeroDivisionError):
        job.attempt(faults=[at_step(4, _fail)], **how)
    job.train(**how)
    return dict(enumerate(job.column("loss"), start=1))


def test_tensorboard_shows_one_point_a_step(job, held_out):
    from tensorboard.backend.event_processing import event_accumulator as reading

    losses = _interrupted_run(job, "metric_logger.name=tensorboard", f"dataset_val.path={held_out}")
    events = reading.EventAccumulator(str(job.out / "logs" / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("loss")} == pytest.approx(losses)
    assert [event.step for event in events.Scalars("val_loss")] == [0, 6]


def test_mlflow_continues_one_run(job, offline):
    import mlflow

    losses = _interrupted_run(job, "metric_logger.name=mlflow", "metric_logger.project=trial")
    client = mlflow.MlflowClient((job.out / "logs" / "mlflow").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["optimizer.lr"]) == ("FINISHED", "out", "0.003")
    assert {point.step: point.value for point in client.get_metric_history(run.info.run_id, "loss")} == losses


@pytest.mark.slow
def test_mlflow_continues_a_run_that_was_restored_from_its_mirror(job, offline, tmp_path):
    import mlflow

    job = job.plus("metric_logger.name=mlflow", f"sync_to={tmp_path}/mirror")
    job.stop_after(3)
    (job := job.at(tmp_path / "elsewhere")).train()
    client = mlflow.MlflowClient((job.out / "logs" / "mlflow").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("tune").experiment_id])
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss")) == [1, 2, 3, 4, 5, 6]


class _FailingMlflow(BaseHTTPRequestHandler):
    """Enough of a tracking server to start a run. It answers 503 to the requests that `server.failing` picks."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        run = {"info": {"run_id": "1" * 32, "experiment_id": "1", "lifecycle_stage": "active"}}
        answer = json.dumps({"experiment": {"experiment_id": "1", "name": "tune"}, "run": run}).encode()
        self.send_response(503 if self.server.failing(request) else 200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def test_a_server_that_answers_503_holds_up_neither_the_steps_nor_the_exit(job, offline, monkeypatch, tmp_path):
    monkeypatch.setattr(loggers, "_CLOSE_TIMEOUT_S", 0.2)
    server, before = ThreadingHTTPServer(("127.0.0.1", 0), _FailingMlflow), set(threading.enumerate())
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    job = job.plus("metric_logger.name=mlflow", f"metric_logger.tracking_uri=http://127.0.0.1:{server.server_port}")
    try:
        server.failing, began = lambda request: "metrics" in request, time.monotonic()
        assert "mlflow has not answered" in job.train("max_steps=3").log
        assert job.summary()["status"] == "finished" and time.monotonic() - began < 60  # MLflow retries for minutes
        assert all(thread.daemon for thread in set(threading.enumerate()) - before if "mlflow" in thread.name.lower())

        server.failing = lambda request: True
        monkeypatch.setitem(loggers._START_TIMEOUT_S, "mlflow", 0.2)
        job.at(tmp_path / "other").attempt().ended(UserError, "mlflow did not start: it gave no answer")
    finally:
        server.failing = lambda request: False
        for thread in set(threading.enumerate()) - before:
            if thread.name == "mlflow":
                thread.join(30)
        server.shutdown()
        server.server_close()


def test_wandb_continues_one_run(job, offline):
    losses = _interrupted_run(job, "metric_logger.name=wandb", "metric_logger.run_name=mine")
    files = sorted((job.out / "logs" / "wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    records = [record for file in files for record in _wandb_records(file)]
    assert {record.run.display_name for record in records if record.HasField("run")} == {"mine"}
    items = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]
    assert {row["step"]: row["loss"] for row in rows} == losses


def _wandb_records(file):
    """W&B's file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at < len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pieces)
            pieces = b""


def test_tokens_reach_no_file_or_message(job, offline, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    settings = ["custom.hf_token=${oc.env:HF_TOKEN}", "custom.api_key=spelt-out-secret"]
    monkeypatch.setattr(sys, "argv", ["tune", "run", *settings])
    log = job.train("metric_logger.name=[tensorboard,wandb,mlflow]", "max_steps=1", *settings).log
    written = {path: path.read_bytes() for path in job.out.rglob("*") if path.is_file()} | {"log": log.encode()}
    assert not [path for path, text in written.items() if TOKEN.encode() in text]
    # What was typed is in the run's own record of its settings, and reaches no logger or export.
    holders = {path.name for path, text in written.items() if b"spelt-out-secret" in text}
    assert holders == {"config.yaml", "run.json", "checkpoint.json"}


def test_a_missing_logger_is_refused_and_a_failing_one_dropped(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        job.attempt("metric_logger.name=wandb").ended(UserError, "pip install wandb")
    from torch.utils import tensorboard as writing

    monkeypatch.setattr(writing.SummaryWriter, "add_scalar", lambda *_: _fail())
    assert job.train("metric_logger.name=tensorboard", "max_steps=2").log.count("tensorboard failed") == 1


def test_the_profiler_records_the_steps_asked_for_on_each_rank(job):
    job.attempt("profiler.wait_steps=6").ended(UserError, "nothing would be recorded")
    job = job.plus("profiler.wait_steps=1", "profiler.active_steps=2", "max_steps=5")
    job.stop_after(4, ranks=2)
    job.train()  # too little is left to record, and that must not block the resume
    for rank in (0, 1):
        events = json.loads((job.out / "logs" / "profile" / f"steps_2-3_rank_{rank}.json").read_text())["traceEvents"]
        assert sum(event["name"].startswith("Optimizer.step#") for event in events) == 2
