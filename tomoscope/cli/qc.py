"""`tomoscope qc`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tomoscope.cli.acquire import ProfileOption
from tomoscope.cli.calibrate import TerminalOperator
from tomoscope.cli.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    from tomoscope.calibration.qc import QcRun
    from tomoscope.core.instrument.profile import Profile


def qc(
    profile: ProfileOption = None,
    limits: Annotated[Path | None, typer.Option(help="A YAML file of limits that override the defaults.")] = None,
    show_history: Annotated[
        bool, typer.Option("--history", help="Only list the earlier runs and plot the trend.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not wait for Enter: the phantom is loaded.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Scan the QC phantom, report pass or fail, and plot the trend. A fail exits with status 1."""
    from tomoscope.workflows.acquire.planning import resolve_profile
    from tomoscope.workflows.acquire.signals import handle_stop_signals
    from tomoscope.workflows.live import Session
    from tomoscope.workflows.qc import run_qc

    rig_profile = resolve_profile(profile)
    if show_history:
        _print_history(rig_profile, as_json)
        return
    with Session(rig_profile, realtime=False) as session, handle_stop_signals(session.stop):
        run = run_qc(session, TerminalOperator(rig_profile, wait_for_enter=not yes), limits)
    rows: list[tuple[str, ...]] = [("Check", "Value", "Limits", "")]
    for check in run.checks:
        value, allowed_range = f"{check.value:.3g} {check.unit}", f"{check.low:g} to {check.high:g}"
        rows.append((check.title, value, allowed_range, "pass" if check.passed else "FAIL"))
    _print_with_trend(rig_profile, _serialise_run(run), rows, run.verdict, as_json)
    if not run.passed:
        raise typer.Exit(1)


def _print_history(profile: Profile, as_json: bool) -> None:
    from tomoscope.rendering.formatting import format_count
    from tomoscope.workflows.qc import load_qc_history

    runs = load_qc_history(profile)
    fields = {"instrument": profile.name, "runs": [_serialise_run(run) for run in runs]}
    rows: list[tuple[str, ...]] = [("Date", "Verdict")]
    rows += [(f"{run.created.astimezone():%Y-%m-%d %H:%M}", run.verdict) for run in runs]
    _print_with_trend(profile, fields, rows, f"{format_count(len(runs), 'QC run')} of '{profile.name}'.", as_json)


def _print_with_trend(
    profile: Profile, fields: dict[str, Any], rows: list[tuple[str, ...]], summary: str, as_json: bool
) -> None:
    """Update the trend plot. Print `fields` as JSON, or else the table `rows` and the `summary`."""
    from tomoscope.workflows.qc import write_trend

    trend_path = write_trend(profile)
    if as_json:
        print_json(fields | {"simulated": profile.simulated, "trend": trend_path})
        return
    if len(rows) > 1:
        print_table(rows)
    print(summary)
    if trend_path:
        print(f"Trend: {trend_path}")


def _serialise_run(run: QcRun) -> dict[str, Any]:
    checks = [dict(check) | {"passed": check.passed} for check in run.checks]
    return run.model_dump(mode="json") | {"passed": run.passed, "checks": checks}
