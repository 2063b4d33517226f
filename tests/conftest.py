import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tomoscope.cli import main

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")


@pytest.fixture(scope="session")
def shared():
    """The directory of external benchmark data and scorers beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("the benchmark data directory ../shared/data does not exist")
    return directory


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Isolate each test from the user's settings, calibrations and rig locks."""
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TOMOSCOPE_HOME", str(directory))
    return directory


@pytest.fixture
def cli(capsys):
    """A function that runs the CLI in process, and returns its `status`, `out`, `err` and `json()`."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err, json=lambda: json.loads(out))

    return run_command
