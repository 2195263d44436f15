import sys
from types import SimpleNamespace

import pytest

from tuner.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`tune` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def command(*arguments, status=0):
        capsys.readouterr()
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, err
        return SimpleNamespace(out=out, err=err)

    return command
