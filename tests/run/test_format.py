"""Checkpoints that users already have must always open."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from tests.fixtures.make_checkpoint import FAMILIES, KINDS, METHODS
from tests.run.harness import Job, transformers_loss
from tuner.checkpoint import checkpoint_format
from tuner.cli.main import main
from tuner.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("version", range(1, checkpoint_format.FORMAT + 1))
def test_every_format_exports_and_resumes(version, kind, tmp_path):
    fixture, export = FIXTURES / f"format_{version}" / kind, tmp_path / "model"
    unbroken, data = json.loads((fixture / "unbroken.json").read_text()), fixture.parent / "chats.jsonl"
    base = fixture / "base" if kind == "lora" else None
    assert main(["export", str(fixture / "step_2"), str(export), *(["--model", str(base)] if base else [])]) == 0
    assert transformers_loss(export, data) == pytest.approx(unbroken["losses"][2], rel=1e-5)
    assert json.loads((export / "tune.json").read_text()) == {"format": 1, "system_prompt": None}

    quantised = "bit" in kind
    assert ('"coarse"' in (fixture / "step_2" / checkpoint_format.MANIFEST).read_text()) == quantised
    job = Job(base or export, data, tmp_path / "out", tuple(unbroken["settings"]))
    job.train("device=cpu", f"resume_from_checkpoint={fixture / 'step_2'}")
    # The last two need the optimizer's state. Another processor's rounding may move a quantised value by one code.
    assert job.column("loss") == pytest.approx(unbroken["losses"], rel=2e-4 if quantised else 1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_runs_that_began_through_transformers_export_and_resume(family, method, tmp_path):
    root, export = FIXTURES / "format_1", tmp_path / "model"
    fixture, base, data = root / family / method, root / family / "base", root / "chats.jsonl"
    unbroken = json.loads((fixture / "unbroken.json").read_text())
    frozen = ["--model", str(base)] if method == "lora" or family == "gemma4_text" else []  # for its layer_scalar
    assert main(["export", str(fixture / "step_2"), str(export), *frozen]) == 0
    assert transformers_loss(export, data) == pytest.approx(unbroken["losses"][2], rel=1e-5)

    job = Job(base, data, tmp_path / "out", tuple(unbroken["settings"]))
    job.train("device=cpu", f"resume_from_checkpoint={fixture / 'step_2'}")
    assert job.column("loss") == pytest.approx(unbroken["losses"], rel=1e-5)


def test_a_newer_format_is_refused_and_not_taken_for_damage(stopped):
    manifest = stopped.checkpoint(3) / checkpoint_format.MANIFEST
    manifest.write_text(json.dumps({"format": checkpoint_format.FORMAT + 1}))
    stopped.attempt().ended(UserError, f"format {checkpoint_format.FORMAT + 1}", "Upgrade")
    assert stopped.saved_steps() == [2, 3]


def test_torchs_own_tools_read_a_checkpoint(unbroken, tmp_path):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    from tests.run.harness import weights

    dcp_to_torch_save(unbroken.checkpoint(6), tmp_path / "all.pt")
    saved = torch.load(tmp_path / "all.pt")
    for name, tensor in weights(unbroken.out / "final").items():
        assert torch.equal(saved[f"model/{name}"], tensor)
        assert saved[f"optimizer/{name}/exp_avg"].shape == tensor.shape


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_a_checkpoint_cannot_run_code(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "format_1" / "full" / "step_2", tmp_path / "step_2")
    (folder / ".metadata").write_bytes(pickle.dumps(_MakesAFolder(tmp_path / "made")))
    manifest = checkpoint_format.read_manifest(folder).manifest
    manifest["files"][".metadata"] = checkpoint_format.describe_file(folder / ".metadata")
    checkpoint_format.write_manifest(folder, manifest)
    assert main(["export", str(folder), str(tmp_path / "model")]) == 2
    assert "which tune never writes" in capsys.readouterr().err and not (tmp_path / "made").exists()
