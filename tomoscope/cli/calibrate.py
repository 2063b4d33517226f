"""`tomoscope calibrate`"""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tomoscope.cli.acquire import ProfileOption
from tomoscope.cli.output import JsonFlag, print_json, print_table
from tomoscope.cli.prompting import print_prompt
from tomoscope.core.errors import InputError, ScanError

if TYPE_CHECKING:
    from tomoscope.core.instrument.profile import Profile
    from tomoscope.workflows.calibrate import RoutineOutcome


def calibrate(
    routines: Annotated[
        list[str] | None,
        typer.Argument(
            help="FMT: dark, flat, gain, axis, spot, bleed, crosstalk, dye, reference. "
            "PAT: ring, reference. Default: all.",
            show_default=False,
        ),
    ] = None,
    profile: ProfileOption = None,
    status: Annotated[bool, typer.Option("--status", help="Only show each calibration's date and state.")] = False,
    probe: Annotated[str | None, typer.Option(help="dye: its name. Default: ICG.")] = None,
    pmol: Annotated[list[float] | None, typer.Option(help="dye: the amount in a tube. Repeat for each.")] = None,
    pulses: Annotated[int | None, typer.Option(help="ring: pulses averaged at each position. Default: 8.")] = None,
    temperature_c: Annotated[float | None, typer.Option(help="ring: the bath's, if there is no thermometer.")] = None,
    attenuation: Annotated[Path | None, typer.Option(help="Only fit the absorption of this FMT scan's sample.")] = None,
    sample: Annotated[Path | None, typer.Option(help="With --attenuation: a sample's YAML file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure how a rig differs from its profile, one routine at a time."""
    from tomoscope.workflows.acquire.planning import resolve_profile

    options = {"probe": probe, "pmol": pmol, "pulses": pulses, "temperature_c": temperature_c}
    inputs = {name: value for name, value in options.items() if value is not None}
    if (status or attenuation) and (routines or inputs or (status and attenuation)):
        raise InputError("--status and --attenuation each run alone: omit the routines and their options.")
    if attenuation:
        _report_attenuation(attenuation, sample, as_json)
    elif sample:
        raise InputError("--sample requires --attenuation; the routines' phantoms are set in phantoms.yaml.")
    elif status:
        _print_status(resolve_profile(profile), as_json)
    else:
        _run_routines(resolve_profile(profile), routines or [], inputs, as_json)


class TerminalOperator:
    """Prompts on standard error. It never waits for Enter on a simulated rig."""

    def __init__(self, profile: Profile, wait_for_enter: bool = True) -> None:
        self._is_interactive = wait_for_enter and not profile.simulated
        self._last_instruction = ""
        if profile.simulated:
            print(f"The rig '{profile.name}' is simulated: its phantoms are loaded automatically.", file=sys.stderr)

    def ask(self, sentence: str) -> None:
        if sentence == self._last_instruction:
            return
        self._last_instruction = sentence
        if not self._is_interactive:
            print(f"> {sentence}", file=sys.stderr, flush=True)
            return
        print_prompt(f"> {sentence} Then press Enter.")
        if not _read_line():
            raise InputError("The operator's confirmation cannot be read: run this in a terminal.")

    def progress(self, fraction: float, text: str, /) -> None:
        if self._is_interactive:
            print(f"  {text}", file=sys.stderr)


def _read_line() -> str:
    """Read standard input. The light is off, so SIGINT and SIGTERM may interrupt without waiting for the rig."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        return sys.stdin.readline()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _run_routines(profile: Profile, names: list[str], inputs: dict[str, Any], as_json: bool) -> None:
    from tomoscope.workflows.acquire.signals import handle_stop_signals
    from tomoscope.workflows.calibrate import run_routine, save, write_outcome_plot
    from tomoscope.workflows.calibrate.routines import plan_routines
    from tomoscope.workflows.live import Session

    plan = plan_routines(profile, names, inputs)
    operator, summaries = TerminalOperator(profile), []
    with (
        Session(profile, realtime=False) as session,
        handle_stop_signals(session.stop),
        session.reserve_rig("Calibrating"),
    ):
        for routine, routine_inputs in plan:
            if not as_json:
                print(f"{routine.title} ({routine.name})", flush=True)
            outcome = run_routine(session, routine.name, routine_inputs, operator)
            calibration_path = save(session, outcome) if outcome.accepted else None
            plot_path = write_outcome_plot(profile, outcome)
            summaries.append(_serialise_outcome(outcome) | {"plot": plot_path, "file": calibration_path})
            if not as_json:
                for line in (*outcome.lines, outcome.verdict, *([f"Plot: {plot_path}"] if plot_path else [])):
                    print(f"  {line}", flush=True)
            if not outcome.accepted:
                break
    if as_json:
        print_json({"instrument": profile.name, "simulated": profile.simulated, "routines": summaries})
    if not outcome.accepted:
        raise ScanError(f"The '{routine.name}' fit was refused and not saved. {outcome.problem}")
    if not as_json:
        print(f"Calibration: {calibration_path}")


def _serialise_outcome(outcome: RoutineOutcome) -> dict[str, Any]:
    return {
        "routine": outcome.routine.name,
        "accepted": outcome.accepted,
        "problem": outcome.problem,
        "fit": outcome.fit and outcome.fit.model_dump(mode="json", exclude={"created", "setup"}),
        "unit": outcome.routine.unit,
        "limit": outcome.limit,
    }


def _print_status(profile: Profile, as_json: bool) -> None:
    from tomoscope.storage.calibrations import (
        get_instrument_directory,
        list_calibration_statuses,
        list_calibration_warnings,
    )

    statuses, warnings, directory = (
        list_calibration_statuses(profile),
        list_calibration_warnings(profile),
        get_instrument_directory(profile),
    )
    if as_json:
        routines = [
            {"routine": status.name, "probe": status.probe, "state": status.state, "created": status.created}
            for status in statuses
        ]
        print_json({"instrument": profile.name, "folder": directory, "routines": routines, "flags": warnings})
        return
    rows = [("Routine", "Date", "State")]
    for status in statuses:
        date_text = f"{status.created.astimezone():%Y-%m-%d %H:%M}" if status.created else ""
        rows.append((f"{status.name} {status.probe}", date_text, status.state))
    print_table(rows)
    print(*warnings, f"Directory: {directory}", sep="\n")


def _report_attenuation(scan_path: Path, sample_path: Path | None, as_json: bool) -> None:
    from tomoscope.workflows.calibrate.attenuation import measure_attenuation

    fit, lines, plot_path = measure_attenuation(scan_path, sample_path, Path())
    if as_json:
        print_json(
            {
                "scan": scan_path,
                "mua_per_mm": fit.mua_per_mm,
                "uncertainty_per_mm": fit.uncertainty_per_mm,
                "effective_per_mm": fit.effective_per_mm,
                "residual": fit.residual,
                "problem": fit.rejection_reason,
                "plot": plot_path,
            }
        )
    else:
        print(*lines, f"Plot: {plot_path}", sep="\n")
    if fit.rejection_reason:
        raise typer.Exit(1)
