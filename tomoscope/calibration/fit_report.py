"""The output of a calibration fit."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from tomoscope.calibration.plots import Plot
from tomoscope.core.errors import ScanError
from tomoscope.core.instrument.calibration import Fit

# Explicit, because a dataclass's generated `__replace__` makes the inferred variance invariant.
FitT_co = TypeVar("FitT_co", bound=Fit, covariant=True)


class FitError(ScanError):
    """The frames do not contain the signal that a routine fits."""


@dataclass(frozen=True, eq=False)
class FitReport(Generic[FitT_co]):  # noqa: UP046
    """A fit with the diagnostics that the operator reviews."""

    fit: FitT_co
    lines: tuple[str, ...]  # a summary of the fitted values
    plots: tuple[Plot, ...]
    problem: str | None = None  # a reason to reject the fit regardless of its residual
