"""Guided calibration, for the command line, the window and scripts."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tomoscope.calibration.config import load_limits
from tomoscope.calibration.fit_report import FitError
from tomoscope.calibration.plots import Plot
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Fit
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.record import Record
from tomoscope.storage.calibrations import get_instrument_directory, list_calibration_statuses, save_fit
from tomoscope.workflows.calibrate.plots import write_plots
from tomoscope.workflows.calibrate.routines import Routine, select_routines
from tomoscope.workflows.calibrate.station import Operator, create_station
from tomoscope.workflows.live import Session

__all__ = [
    "Operator",
    "Routine",
    "RoutineOutcome",
    "Unattended",
    "run_routine",
    "save",
    "select_routines",
    "write_outcome_plot",
]


class Unattended:
    """The operator of a simulated rig, which loads its phantoms automatically."""

    def ask(self, sentence: str) -> None:
        """Return immediately."""

    def progress(self, fraction: float, text: str, /) -> None:
        """Discard the update."""


@dataclass(frozen=True, eq=False)
class RoutineOutcome:
    """A routine's fit, and whether it was accepted."""

    routine: Routine
    limit: float  # of the residual
    fit: Fit | None = None  # None when the frames could not be fitted
    lines: tuple[str, ...] = ()
    plots: tuple[Plot, ...] = ()
    problem: str | None = None

    @property
    def accepted(self) -> bool:
        return self.problem is None

    @property
    def verdict(self) -> str:
        residual = f"Residual {self.fit.residual:.3g} {self.routine.unit}, limit {self.limit:g}. " if self.fit else ""
        return residual + ("Accepted." if self.accepted else f"Refused. {self.problem}")


def run_routine(
    session: Session, name: str, inputs: Record | Mapping[str, Any] | None, operator: Operator
) -> RoutineOutcome:
    """Guide the operator through one routine, and check its fit against the limit. `save` stores the fit."""
    (routine,) = select_routines(session.profile, [name])
    arguments = [routine.inputs.parse(dict(inputs or {}))] if routine.inputs else []
    unusable_names = {
        status.name
        for status in list_calibration_statuses(session.profile, session.rig.identities)
        if not status.is_usable
    }
    if missing_names := [prerequisite for prerequisite in routine.prerequisites if prerequisite in unusable_names]:
        raise InputError(
            f"'{name}' depends on other routines",
            code="calibration_required",
            cli_hint=f"run 'tomoscope calibrate {' '.join(missing_names)}' first.",
        )
    limit = load_limits().residuals[routine.name]
    try:
        with session.reserve_rig("Calibrating"):
            report = routine.run(create_station(session, operator), *arguments)
    except FitError as error:
        return RoutineOutcome(routine, limit, problem=str(error))
    problem = report.problem or (routine.advice if report.fit.residual > limit else None)
    return RoutineOutcome(routine, limit, report.fit, report.lines, report.plots, problem)


def save(session: Session, outcome: RoutineOutcome) -> Path:
    """Add an accepted fit to the instrument's calibration, and return the new calibration file's path."""
    if outcome.fit is None or not outcome.accepted:
        raise InputError("A refused fit cannot be saved.")
    return save_fit(session.profile, outcome.fit, session.rig.identities)


def write_outcome_plot(profile: Profile, outcome: RoutineOutcome) -> Path | None:
    """Write the outcome's plots, if it has any, to a PNG in the instrument's directory."""
    if not outcome.plots:
        return None
    path = (
        get_instrument_directory(profile) / "plots" / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S}Z-{outcome.routine.name}.png"
    )
    return write_plots(path, outcome.plots, f"{outcome.routine.title}. {outcome.verdict}")
