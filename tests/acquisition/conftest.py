import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from tomoscope.core.instrument.profile import Profile
from tomoscope.workflows.live import Session


@cache
def _load_benchmark(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / f"{name}.py")))


@pytest.fixture
def load_benchmark():
    """Loads a script in benchmarks/ by name, so that a test can run a sample of its cases."""
    return _load_benchmark


@pytest.fixture
def small_profiles():
    """The simulated FMT rig at 64 x 64 pixels, with either set of serial drivers, and a PAT rig of 16 elements."""
    return _load_benchmark("faults").build_profiles()


@pytest.fixture
def open_session(small_profiles):
    """Opens a session on the small profile of a modality, with changes to its fields."""
    sessions: list[Session] = []

    def open_small_session(modality, realtime=False, **changes):
        profile: Profile = small_profiles["ring" if modality == "pat" else "obis+smc100"]
        sessions.append(Session(profile.copy_with(**changes), realtime=realtime))
        return sessions[-1]

    yield open_small_session
    for session in sessions:
        session.close()


@pytest.fixture
def scan_path(tmp_path):
    return tmp_path / "scan.zarr"
