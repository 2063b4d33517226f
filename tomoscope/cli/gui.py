"""`tomoscope gui`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def gui(
    paths: Annotated[list[Path] | None, Argument(help="Scans or recordings to open.", show_default=False)] = None,
    profile: Annotated[str | None, Option(help="A profile's name or file. Default: the last one used.")] = None,
    scan_directory: Annotated[
        Path | None, Option("--folder", help="The directory for scans. Default: the last one used.")
    ] = None,
    realtime: Annotated[bool, Option(help="Whether a simulated rig takes as long as a real one.")] = True,
) -> None:
    """Open the operator's window."""
    from tomoscope.gui import run_gui

    run_gui(paths or (), profile, scan_directory, realtime)
