"""The directory of a user's settings, calibrations and QC history."""

import os
from pathlib import Path

from platformdirs import user_data_path


def get_home_directory() -> Path:
    """Return `TOMOSCOPE_HOME`, or the platform's user data directory. It may not exist yet."""
    return Path(os.environ.get("TOMOSCOPE_HOME") or user_data_path("tomoscope", appauthor=False))


def expand_user_path(path: str | Path) -> Path:
    """Return `path` with a leading `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user
