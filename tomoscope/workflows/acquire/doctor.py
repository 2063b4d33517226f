"""Checks a profile and its devices. Only an exercise switches a light on or moves anything."""

from dataclasses import dataclass
from pathlib import Path

from tomoscope.acquisition.exercise.checks import DeviceCheck
from tomoscope.acquisition.exercise.fmt import exercise_fmt_rig
from tomoscope.acquisition.exercise.pat import exercise_pat_rig
from tomoscope.acquisition.fmt.rig import FmtRig
from tomoscope.acquisition.modalities import get_planner
from tomoscope.acquisition.pat.rig import PatRig
from tomoscope.acquisition.readiness import find_device_faults
from tomoscope.acquisition.status import DeviceStatus
from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.sample import Sample
from tomoscope.storage.calibrations import list_calibration_warnings
from tomoscope.storage.files import check_path_unused
from tomoscope.workflows.acquire.exercise_report import write_exercise_report
from tomoscope.workflows.acquire.planning import create_rig, resolve_profile, resolve_scan_plan


@dataclass(frozen=True)
class Diagnosis:
    profile: Profile
    devices: dict[str, DeviceStatus]  # those without a fault
    faults: tuple[str, ...]  # each includes a corrective action
    warnings: tuple[str, ...]
    checks: tuple[DeviceCheck, ...] = ()  # of an exercise; each failed one is also a fault


def diagnose_rig(profile_name: Profile | str | Path | None, exercise_report: Path | None = None) -> Diagnosis:
    """Open every device, and collect all faults. An invalid profile raises InputError.

    With `exercise_report`, a rig without faults is also operated, lights included, and the report is written there.
    """
    profile = resolve_profile(profile_name)
    if exercise_report:
        check_path_unused(exercise_report)
    checks: list[DeviceCheck] = []
    faults = []
    try:
        resolve_scan_plan(profile, profile.protocol, None)
    except InputError as error:
        faults.append(f"protocol: {error}")
    rig = create_rig(profile, realtime=False)
    rig.connections.transcript.is_enabled = exercise_report is not None
    try:
        rig.connect_devices()
        faults += find_device_faults(rig, profile.protocol)
        if exercise_report and not faults:
            _exercise_rig(rig, checks)
    except ScanError as error:
        faults.append(str(error))
    finally:
        rig.close()
    working_devices = {name: device for name, device in rig.status.devices.items() if device.ok}
    warnings = [*dict.fromkeys(rig.warnings), *get_planner(profile).list_rig_warnings(rig)]
    if "laser" in working_devices and rig.status.interlock_closed is None:
        warnings.append("laser: cannot report its interlock, so a scan will not detect an open enclosure.")
    warnings += list_calibration_warnings(profile, rig.identities)
    faults += [str(check) for check in checks if not check.passed]
    diagnosis = Diagnosis(profile, working_devices, tuple(faults), tuple(warnings), tuple(checks))
    if exercise_report:
        write_exercise_report(exercise_report, diagnosis, rig.connections.transcript.exchanges)
    return diagnosis


def _exercise_rig(rig: FmtRig | PatRig, checks: list[DeviceCheck]) -> None:
    """Append to `checks`, so that those before a device fault are reported too."""
    with rig.ensure_cleanup(rig.enter_idle_state):
        if rig.simulator and isinstance(rig, FmtRig):
            phantom = Sample(height_mm=2 * rig.profile.geometry.source_height_mm)  # as an operator would load
            rig.simulator.load_sample(phantom, {"targets": "none"})
        for check in exercise_fmt_rig(rig) if isinstance(rig, FmtRig) else exercise_pat_rig(rig):
            checks.append(check)
