"""Locates the data directories that ship with tomoscope."""

from importlib.resources import files
from pathlib import Path
from typing import Literal


def get_bundled_directory(name: Literal["drivers", "models", "calibration"]) -> Path:
    """Return the directory `name` inside an installed wheel, or beside the package in a checkout."""
    package_directory = Path(str(files("tomoscope"))).resolve()
    installed_directory = package_directory / "_bundled" / name
    return installed_directory if installed_directory.is_dir() else package_directory.parent / name
