"""The values that describe a measured study."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tomoscope.analysis.rois import Roi
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.rendering.levels import Levels
from tomoscope.storage.results import ResultInfo
from tomoscope.workflows.rois import TimePoint
from tomoscope.workflows.study.design import ScanDesign
from tomoscope.workflows.study.quantification import Quantification

NO_GROUP = "no group"


class Flag(NamedTuple):
    """A warning about one scan."""

    scan_name: str
    message: str


@dataclass(frozen=True)
class Dosing:
    """An animal's cumulative dosing state."""

    probe: str = ""
    dose: str = ""
    injection_count: int = 0  # of its scans that log an injection


@dataclass(frozen=True)
class Visit:
    """A position in the study's schedule. Scans are averaged only if their visits are equal."""

    key: Hashable = None
    timepoint: str = field(default="", compare=False)  # the scans' label, or one derived from their times
    elapsed_s: float | None = field(default=None, compare=False)  # since injection


@dataclass(frozen=True)
class StudyScan:
    """One measured scan of a study."""

    name: str  # its path inside the study's directory
    design: ScanDesign
    sample: Sample  # the design's, with the probe, dose and weight inherited from the animal's earlier scans
    quantification: Quantification
    info: ResultInfo
    levels: Levels  # `levels` and `points` include `scale`
    points: list[TimePoint]
    roi_warnings: tuple[str, ...] = ()
    scale: float = 1.0  # the factor that converts its image to the study's pulse energy
    day: int | None = 0  # whole days since the animal's first scan; None if that is unknown
    visit: Visit = Visit()
    dosing: Dosing = Dosing()
    dosing_before_injection: Dosing | None = None  # None unless this scan logs an injection

    @property
    def scan(self) -> Scan:
        return self.quantification.scan

    @property
    def animal(self) -> str:
        """A scan that names no animal counts as a separate animal."""
        return self.sample.animal.strip() or self.name

    @property
    def group(self) -> str:
        return self.sample.group.strip() or NO_GROUP


@dataclass(frozen=True)
class Study:
    rois: Sequence[Roi]  # unique by name, before registration
    members: list[StudyScan]
    flags: list[Flag]
    left_out: list[Flag]  # the scans that are excluded or could not be measured, with the cause
