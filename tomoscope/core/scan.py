"""The read interface of a scan, whether stored by tomoscope or opened from another program's file.

A scan is a header and named channels, each a sequence of equally shaped frames:

    excitation, fluorescence   (rows, columns) camera counts, one for each time point, height, projection and dye
    excitation_dark, fluorescence_dark   with the light off, for each exposure and EM gain that the channel uses
    silhouette                 (rows, columns) camera counts of the back-lit body, and silhouette_dark
    readings                   (rows, 8) a readings table, in the order of READINGS_COLUMNS
    sinogram                   (wavelengths, elements, samples), one for each time point, height and repeat
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tomoscope.core.arrays import Array
from tomoscope.core.channels import EXCITATION, FLUORESCENCE, READINGS, SINOGRAM
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Calibration, find_dye_name
from tomoscope.core.instrument.geometry import ArrayGeometry, CameraGeometry
from tomoscope.core.protocol import FmtProtocol, Protocol
from tomoscope.core.record import Record
from tomoscope.core.sample import Sample

Modality = Literal["fmt", "pat"]
DATA_CHANNELS = (EXCITATION, FLUORESCENCE, READINGS, SINOGRAM)
READINGS_COLUMNS = (
    *(f"{optode}_{axis}_mm" for optode in ("source", "detector") for axis in "xyz"),
    "excitation",
    "fluorescence",
)


class ScanHeader(Record):
    """The metadata that is available before the first frame."""

    modality: Modality
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    undated: bool = Field(False, description="The source has no recording date, so `created` is the time of import")
    simulated: bool = False
    instrument: str = Field("", description="The profile's name, or the imported file's")
    profile: dict[str, Any] | None = Field(None, description="A copy of the profile at acquisition")
    protocol: Annotated[Protocol, Field(discriminator="modality")] | None = None
    sample: Sample | None = None
    geometry: Annotated[CameraGeometry | ArrayGeometry, Field(discriminator="kind")] | None = None
    wavelengths_nm: tuple[float, ...] = Field((), description="Along a sinogram's first axis; empty when not known")
    unit: str = "counts"
    calibration: Calibration | None = None
    truth: dict[str, Any] | None = Field(None, description="The simulator's ground truth, for scoring only")
    notes: tuple[str, ...] = Field((), description="An importer's assumptions, and readiness warnings")

    @property
    def planned_frame_count(self) -> int | None:
        """The number of data frames in the protocol, or None without a protocol."""
        return None if self.protocol is None else self.protocol.event_count

    @property
    def dyes(self) -> tuple[str, ...]:
        """The dyes of an FMT scan that have separate frames; empty if the protocol lists none."""
        return self.protocol.dyes if isinstance(self.protocol, FmtProtocol) else ()

    def resolve_dye(self, name: str | None) -> str | None:
        """Return the scan's spelling of the dye `name`. None selects the first dye, if the scan has any."""
        if name is None:
            return next(iter(self.dyes), None)
        if (dye := find_dye_name(name, self.dyes)) is None:
            hint = f"choose from {', '.join(self.dyes)}" if self.dyes else "it was not acquired with named dyes"
            raise InputError(f"The scan has no dye '{name}': {hint}.")
        return dye


class FrameRecord(Record):
    """The acquisition settings and conditions of one frame."""

    point: int = Field(0, ge=0, description="Time point in the series")
    time_s: float = Field(0.0, description="Since the header's `created`")
    projection: int | None = None
    angle_deg: float | None = None
    height_mm: float | None = Field(None, description="FMT: of the laser above the sample's base. PAT: the slice's z")
    repeat: int | None = Field(None, ge=0, description="Index among the repeated frames of one position")
    dye: str | None = Field(None, description="The dye whose light source and filter were used")
    exposure_ms: float | None = None
    em_gain: float | None = None
    power_mw: float | None = None
    transmission: float | None = Field(None, description="Fraction of this channel's light that its filter passes")
    full_scale: int | None = Field(None, description="Counts at which the sensor saturates")
    pulse_energy_mj: tuple[float, ...] | None = Field(None, description="For each wavelength")
    temperature_c: float | None = Field(None, description="Of the sensor (FMT) or the bath (PAT)")


class Scan(ABC):
    path: Path
    header: ScanHeader

    @abstractmethod
    def records(self, channel: str) -> Sequence[FrameRecord]:
        """Return one record for each committed frame of `channel`; none if the scan has no such channel."""

    @abstractmethod
    def read(self, channel: str, index: int) -> Array:
        """Return the frame of `records(channel)[index]`."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether the protocol finished."""

    @property
    def frame_count(self) -> int:
        """The number of committed data frames, excluding darks and silhouettes."""
        return sum(len(self.records(channel)) for channel in DATA_CHANNELS)
