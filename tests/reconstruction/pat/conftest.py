import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def mouse_benchmark():
    """The functions of benchmarks/pat_mouse.py."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "pat_mouse.py")))
