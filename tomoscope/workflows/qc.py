"""Daily quality control (QC): measure the phantom, check the limits, and store the history."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from tomoscope.calibration.config import load_limits
from tomoscope.calibration.fit_report import FitError
from tomoscope.calibration.qc import QcRun, build_checks, build_trend_plots
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import Profile
from tomoscope.storage.calibrations import get_instrument_directory, list_dated_files, save_dated_record
from tomoscope.workflows.calibrate import fmt, pat
from tomoscope.workflows.calibrate.plots import write_plots
from tomoscope.workflows.calibrate.station import FmtStation, Operator, create_station
from tomoscope.workflows.live import Session

__all__ = ["QcRun", "build_trend_plots", "load_qc_history", "run_qc", "write_trend"]

_MAX_HISTORY_LENGTH = 1000


def run_qc(session: Session, operator: Operator, limits: Path | None = None) -> QcRun:
    """Measure the QC phantom, and add the run to the instrument's history.

    `limits` is a YAML file that overrides the default limits. A phantom that cannot be measured fails the run.
    """
    profile, station = session.profile, create_station(session, operator)
    metric_limits = getattr(load_limits(limits), profile.modality)
    reference = station.calibration.reference if station.calibration else None
    if reference is None:
        raise InputError(
            f"'{profile.name}' has no QC reference for its current configuration",
            code="calibration_required",
            cli_hint="run 'tomoscope calibrate'.",
        )
    metrics: dict[str, float] = {}
    problem = None
    try:
        with session.reserve_rig("Daily QC"):
            if isinstance(station, FmtStation):
                fmt.measure_qc_metrics(station, reference, metrics)
            else:
                pat.measure_qc_metrics(station, reference, metrics)
    except FitError as error:
        problem = str(error)
    checks = build_checks(metrics, metric_limits)
    run = QcRun(instrument=profile.name, created=datetime.now(UTC), checks=checks, problem=problem)
    save_dated_record(get_instrument_directory(profile) / "qc", run, run.created)
    return run


def load_qc_history(profile: Profile) -> list[QcRun]:
    """Load the instrument's latest QC runs, oldest first. Corrupt files are skipped."""
    runs = []
    for path in list_dated_files(get_instrument_directory(profile) / "qc")[-_MAX_HISTORY_LENGTH:]:
        with suppress(OSError, ValidationError):
            runs.append(QcRun.model_validate_json(path.read_bytes()))
    return runs


def write_trend(profile: Profile) -> Path | None:
    """Plot the history, if there is any, to a PNG in the instrument's directory."""
    if not (plots := build_trend_plots(load_qc_history(profile))):
        return None
    title = f"Daily QC of {profile.name}" + (" (simulated)" if profile.simulated else "")
    return write_plots(get_instrument_directory(profile) / "qc-trend.png", plots, title)
