"""`tomoscope doctor`."""

import sys
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tomoscope.cli.acquire import ProfileOption
from tomoscope.cli.output import JsonFlag, print_json, print_table
from tomoscope.cli.prompting import print_prompt
from tomoscope.core.errors import InputError

if TYPE_CHECKING:
    from tomoscope.workflows.acquire.doctor import Diagnosis

_PHANTOMS = {"fmt": "a scattering phantom without dye", "pat": "an absorbing phantom"}


def doctor(
    name: Annotated[str | None, typer.Argument(help="The same as --profile.", show_default=False)] = None,
    profile: ProfileOption = None,
    exercise: Annotated[
        bool, typer.Option("--exercise", help="Also move each device, switch the lights, and check them from frames.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(help="The exercise's report; a dated file here by default.", show_default=False)
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Start the exercise without asking.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a profile and its devices, and list every fault. Without --exercise, no light goes on and nothing moves."""
    from tomoscope.storage.files import find_unused_path
    from tomoscope.workflows.acquire.doctor import diagnose_rig
    from tomoscope.workflows.acquire.planning import resolve_profile

    if name and profile and name != profile:
        raise InputError(f"Name one profile, not both {name} and {profile}.")
    if report and not exercise:
        raise InputError("--report needs --exercise.")
    rig_profile = resolve_profile(name or profile)
    if exercise:
        report = report or find_unused_path(Path(), f"exercise-{datetime.now():%Y%m%d-%H%M%S}", ".txt")
        if not (yes or rig_profile.simulated):
            _require_confirmation(_PHANTOMS[rig_profile.modality])
    diagnosis = diagnose_rig(rig_profile, report)
    if as_json:
        _print_diagnosis_json(diagnosis, report)
    else:
        _print_diagnosis_text(diagnosis, report)
    if diagnosis.faults:
        raise typer.Exit(1)


def _require_confirmation(phantom: str) -> None:
    print_prompt(
        "The exercise homes and moves the stages, and switches each light on for about a minute.\n"
        f"Take out any animal, load {phantom}, and close the enclosure. Type 'yes' to start."
    )
    if not sys.stdin or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("The exercise was not confirmed, so nothing moved", cli_hint="type 'yes', or pass --yes.")


def _print_diagnosis_json(diagnosis: Diagnosis, report: Path | None) -> None:
    devices = {name: {"identity": device.identity, "state": device.text} for name, device in diagnosis.devices.items()}
    print_json(
        {
            "profile": diagnosis.profile.name,
            "simulated": diagnosis.profile.simulated,
            "ok": not diagnosis.faults,
            "devices": devices,
            "faults": diagnosis.faults,
            "warnings": diagnosis.warnings,
        }
        | ({"checks": [asdict(check) for check in diagnosis.checks], "report": str(report)} if report else {})
    )


def _print_diagnosis_text(diagnosis: Diagnosis, report: Path | None) -> None:
    profile = diagnosis.profile
    rig_kind = "simulated" if profile.simulated else "real"
    print(f"{profile.name}: a {rig_kind} {profile.modality.upper()} rig, from {profile.source}")
    if diagnosis.devices:
        rows = [(name, device.text, device.identity) for name, device in diagnosis.devices.items()]
        print_table([("Device", "State", "Identity"), *rows], indent="  ")
    for check in diagnosis.checks:
        if check.passed:
            print(f"Passed: {check}")
    for fault in diagnosis.faults:
        print(f"Fault: {fault}")
    for warning in diagnosis.warnings:
        print(f"Warning: {warning}")
    if report:
        print(f"The report, with each device's exchanges, is {report}")
    fault_count = len(diagnosis.faults)
    print(f"{fault_count} fault{'s' * (fault_count > 1)} to fix before a scan." if fault_count else "Ready to scan.")
