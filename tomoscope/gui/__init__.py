"""The graphical user interface. Qt is imported only after a display is found."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tomoscope.core.errors import InputError

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


def run_gui(
    paths: Sequence[Path] = (), profile: str | None = None, scan_directory: Path | None = None, realtime: bool = True
) -> None:
    """Show the main window with `paths` opened, and block until it is closed."""
    has_display = sys.platform in ("win32", "darwin") or any(os.environ.get(name) for name in _DISPLAY_VARIABLES)
    if not has_display:
        raise InputError("There is no display for the window. `tomoscope acquire` and `reconstruct` need none.")
    try:
        from tomoscope.gui.application import run_application
    except ImportError as error:
        raise InputError(f"Cannot import the GUI libraries: {error}.") from None
    run_application(paths, profile or os.environ.get("TOMOSCOPE_PROFILE"), scan_directory, realtime)
