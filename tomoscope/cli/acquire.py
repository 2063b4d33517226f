"""`tomoscope acquire`."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from tomoscope.cli.output import JsonFlag, print_dye_results, print_json
from tomoscope.cli.prompting import print_prompt
from tomoscope.core.errors import InputError

if TYPE_CHECKING:
    from rich.progress import Progress

    from tomoscope.acquisition.status import Listener, ScanProgress
    from tomoscope.core.scan import ScanHeader
    from tomoscope.workflows.acquire.api import Acquisition
    from tomoscope.workflows.live import Session

ProfileOption = Annotated[
    str | None,
    typer.Option(help="A name such as sim-pat, or a YAML file. Default: TOMOSCOPE_PROFILE, or else sim-fmt."),
]
FaultOption = Annotated[
    list[str] | None, typer.Option(help="Simulated: a fault, as DEVICE:KIND[@STEP]. May be repeated.")
]


def _define_option(help_text: str) -> Any:
    return typer.Option(help=help_text, show_default=False)


def acquire(
    scan: Annotated[Path | None, typer.Argument(help="The same as --output.", show_default=False)] = None,
    profile: ProfileOption = None,
    projections: Annotated[int | None, _define_option("FMT: stage angles (3). PAT: ring elements (all).")] = None,
    frames: Annotated[int | None, _define_option("Time points in a series.")] = None,
    interval_s: Annotated[float | None, _define_option("Seconds between the starts of time points.")] = None,
    wavelength_nm: Annotated[list[float] | None, _define_option("PAT: a wavelength. May be repeated.")] = None,
    silhouettes: Annotated[int | None, _define_option("FMT: back-lit views to take first.")] = None,
    height_mm: Annotated[
        list[str] | None,
        _define_option("A laser height (FMT) or a slice (PAT), or a range START:STOP:STEP. May be repeated."),
    ] = None,
    repeats: Annotated[int | None, _define_option("PAT: pulses for each slice and wavelength.")] = None,
    dye: Annotated[list[str] | None, _define_option("FMT: one of the profile's dyes. May be repeated.")] = None,
    spectra: Annotated[
        list[str] | None, _define_option("PAT: a spectrum that the wavelengths must separate. May be repeated.")
    ] = None,
    protocol: Annotated[
        Path | None, _define_option("A protocol's YAML file, or a past scan whose protocol to reuse.")
    ] = None,
    sample: Annotated[Path | None, _define_option("A sample's YAML file: its identity, shape and optics.")] = None,
    study: Annotated[str | None, _define_option("The study's name.")] = None,
    animal: Annotated[str | None, _define_option("The animal's name.")] = None,
    group: Annotated[str | None, _define_option("The animal's group.")] = None,
    probe: Annotated[str | None, _define_option("The injected probe.")] = None,
    dose: Annotated[str | None, _define_option("Its dose, such as '2 nmol'.")] = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="The animal has not been injected yet.")] = False,
    timepoint: Annotated[str | None, _define_option("The scan's time point in the study, such as '24 h'.")] = None,
    weight_g: Annotated[float | None, _define_option("The animal's weight.")] = None,
    injected_at: Annotated[str | None, _define_option("When it was injected, such as '2027-03-01 09:30'.")] = None,
    operator: Annotated[str | None, _define_option("Who runs the scan.")] = None,
    notes: Annotated[str | None, _define_option("Free text to store with the scan.")] = None,
    method: Annotated[str | None, _define_option("How to reconstruct; 'none' only acquires.")] = None,
    weights: Annotated[Path | None, _define_option("Trained weights that replace the bundled ones.")] = None,
    output: Annotated[Path | None, _define_option("The scan to create. Default: a new name in this directory.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the interrupted scan that is named.")] = False,
    realtime: Annotated[bool, typer.Option("--realtime", help="Simulated: take as long as a real rig.")] = False,
    targets: Annotated[str | None, _define_option("Simulated FMT: case1, case2, case3, tubes, random or none.")] = None,
    phantom: Annotated[
        str | None, _define_option("Simulated PAT: discs, vessels, mouse, torso, points, spheres or none.")
    ] = None,
    seed: Annotated[int | None, _define_option("Simulated: seeds the sample and the noise.")] = None,
    clearance: Annotated[
        str | None, _define_option("Simulated FMT: an injected mouse's dose: renal, hepatic, targeted or none.")
    ] = None,
    pose_seed: Annotated[int | None, _define_option("Simulated FMT: seeds an injected mouse's new pose.")] = None,
    fault: FaultOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Acquire a scan, store it, and reconstruct it."""
    from tomoscope.core.instrument.simulation import Fault
    from tomoscope.core.sample import Sample
    from tomoscope.workflows.acquire.api import acquire as acquire_scan
    from tomoscope.workflows.acquire.planning import drop_none_values

    if scan and output:
        raise InputError("Name the scan once: as the argument or with --output.")
    identity = drop_none_values(
        study=study, animal=animal, group=group, probe=probe, dose=dose, operator=operator, notes=notes
    )
    merged_sample = None
    if identity or sample:
        merged_sample = Sample.parse(identity).merge_over(Sample.load(sample) if sample else Sample())
    faults = [Fault.from_text(text) for text in fault] if fault else None
    with _ProgressDisplay().show_bar() as display:
        acquisition = acquire_scan(
            profile,
            output=scan or output,
            protocol=protocol,
            sample=merged_sample,
            projections=projections,
            frames=frames,
            interval_s=interval_s,
            wavelengths_nm=wavelength_nm,
            silhouettes=silhouettes,
            heights_mm=height_mm,
            repeats=repeats,
            dyes=dye,
            spectra=spectra,
            baseline=baseline or None,
            timepoint=timepoint,
            weight_g=weight_g,
            injected_at=injected_at,
            method=method,
            weights=weights,
            simulation=drop_none_values(
                targets=targets, phantom=phantom, seed=seed, dose=clearance, pose_seed=pose_seed, faults=faults
            ),
            resume=resume,
            realtime=realtime,
            listener=display.create_listener(),
            on_connect=display.attach_session,
        )
    _print_acquisition(acquisition, as_json)


def _print_acquisition(acquisition: Acquisition, as_json: bool) -> None:
    outcome, simulated = acquisition.outcome, acquisition.scan.header.simulated
    summary: dict[str, Any] = {
        "frames": outcome.frames,
        "time_points": outcome.points,
        "complete": outcome.complete,
        "dropped": outcome.dropped,
        "warnings": outcome.warnings,
        "acquisition_seconds": round(acquisition.acquisition_s, 3),
    }
    if not as_json:
        dropped = f", with {outcome.dropped} pulses dropped" if outcome.dropped else ""
        frames = f"{outcome.frames} {'simulated ' if simulated else ''}frame{'s' * (outcome.frames != 1)}"
        print(f"Acquired {frames} in {acquisition.acquisition_s:.2f} s{dropped}.")
    if acquisition.stored_result and outcome.points > 1 and not as_json:
        print(f"This is the last of {outcome.points} time points; `tomoscope reconstruct --all-frames` gives them all.")
    if stored_results := acquisition.stored_results:
        print_dye_results(
            outcome.path,
            stored_results,
            seconds=acquisition.reconstruction_s,
            simulated=simulated,
            as_json=as_json,
            extra=summary,
        )
    elif as_json:
        print_json({"scan": str(outcome.path), "method": None, "simulated": simulated} | summary)
    else:
        print(f"Scan: {outcome.path}")


class _ProgressDisplay:
    """Progress on standard error: a bar on a terminal, and otherwise a line for each tenth of the scan."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._session: Session | None = None
        self._reported_tenths = 0
        self._has_prompted = False

    @contextmanager
    def show_bar(self) -> Iterator[Self]:
        if not sys.stderr.isatty():
            yield self
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            self._bar = bar
            self._task_id = bar.add_task("Connecting", total=None)
            yield self

    def attach_session(self, session: Session) -> None:
        self._session = session
        if session.profile.simulated:
            print(f"The rig '{session.profile.name}' is simulated.", file=sys.stderr)

    def create_listener(self) -> Listener:
        from tomoscope.acquisition.status import Listener

        return Listener(started=self._print_header_notes, progress=self._show_progress, event=self._print_warning)

    def _print_header_notes(self, path: Path, header: ScanHeader) -> None:
        for note in header.notes:
            print(f"Warning: {note}", file=sys.stderr)

    def _print_warning(self, entry: dict[str, Any]) -> None:
        if entry["kind"] == "warning":
            print(f"Warning: {entry['warning']}", file=sys.stderr)

    def _show_progress(self, progress: ScanProgress) -> None:
        if self._session and self._session.rig.status.awaiting_injection and not self._has_prompted:
            self._has_prompted = True
            print_prompt("Press Enter at the moment of injection.")
            threading.Thread(target=_mark_injection_on_enter, args=(self._session,), daemon=True).start()
        if self._bar:
            is_complete = progress.done == progress.total
            activity = f"{progress.activity} (about {progress.remaining_s:.0f} s left)"
            description = "Reconstructing" if is_complete else activity
            self._bar.update(self._task_id, completed=progress.done, total=progress.total, description=description)
        elif (tenths := 10 * progress.done // progress.total) > self._reported_tenths:
            self._reported_tenths = tenths
            print(f"Stored {progress.done} of {progress.total} frames.", file=sys.stderr)


def _mark_injection_on_enter(session: Session) -> None:
    with suppress(OSError, ValueError):  # with no input to read, the injection is marked immediately
        os.read(sys.stdin.fileno(), 4096)  # not through sys.stdin, whose lock would block the exit after a Stop
    session.mark_injected()
