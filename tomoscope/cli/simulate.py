"""`tomoscope simulate`."""

import sys
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli.acquire import FaultOption, ProfileOption
from tomoscope.cli.output import show_progress_bar
from tomoscope.core.errors import InputError


def simulate(
    profile: ProfileOption = None,
    output: Annotated[Path, typer.Option(help="Where to write the profile that clients use.")] = Path("served.yaml"),
    log: Annotated[Path | None, typer.Option(help="A file to append a JSON line to at each light switch.")] = None,
    fault: FaultOption = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Exit after this many seconds.")] = None,
    sockets: Annotated[bool, typer.Option("--sockets", help="Use loopback sockets, as on Windows.")] = False,
    study: Annotated[
        Path | None, typer.Option(help="Write a demonstration study into this new directory, and serve nothing.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Draws the study's animals.")] = 0,
    group_size: Annotated[int, typer.Option(help="The animals in each of the study's two groups.")] = 4,
) -> None:
    """Serve a simulated rig on ports that other programs can open, or write a demonstration study."""
    if study is not None:
        if profile or log or fault or sockets or seconds is not None:
            raise InputError("--study takes only --seed and --group-size; the other options are for serving a rig.")
        _write_study(study, seed, group_size)
        return
    from tomoscope.core.instrument.simulation import Fault
    from tomoscope.workflows.acquire.planning import resolve_profile
    from tomoscope.workflows.acquire.signals import handle_stop_signals
    from tomoscope.workflows.simulate import serve_simulator

    faults = [Fault.from_text(text) for text in fault or ()]
    rig_profile = resolve_profile(profile)
    stop_requested = threading.Event()
    with (
        handle_stop_signals(stop_requested.set),
        serve_simulator(
            rig_profile, faults, output, log, _print_switch, sockets or sys.platform == "win32"
        ) as client_profile,
    ):
        for name, settings in client_profile.devices.items():
            if isinstance(port := getattr(settings, "port", None), str):
                print(f"{name}: {settings.driver} on {port}")
        print(
            f"Serving the simulated rig '{client_profile.name}'. Use it with --profile {output}; Ctrl-C ends it.",
            flush=True,
        )
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not stop_requested.is_set() and time.monotonic() < deadline:
            time.sleep(0.1)


def _write_study(directory: Path, seed: int, group_size: int) -> None:
    from tomoscope.workflows.study.demonstration import HALF_LIFE_H, MEDIAN_TUMOUR_PMOL, TIMEPOINTS, simulate_study

    with show_progress_bar("Simulating") as progress:
        animals = simulate_study(directory, seed, group_size, progress)
    medians_text = " and ".join(f"{pmol:g} pmol ({group})" for group, pmol in MEDIAN_TUMOUR_PMOL.items())
    print(f"Wrote {len(animals)} simulated animals at {', '.join(TIMEPOINTS)} to {directory}.")
    print(f"Tumours take up a median of {medians_text}, and clear with a half-life of {HALF_LIFE_H:g} h.")
    print(f"Compare the groups with: tomoscope study {directory} --quantity pmol")


def _print_switch(light: str, on: bool) -> None:
    with suppress(OSError):  # a closed pipe must not stop the device
        print(f"{datetime.now():%H:%M:%S.%f}"[:-3], light, "on" if on else "off", flush=True)
