"""Calibration records: the fitted parameters, which are copied into each scan."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AwareDatetime, Field, model_validator

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import ArrayGeometry, CameraGeometry
from tomoscope.core.record import Record

# Marczak's polynomial for pure water from 0 to 95 C (J. Acoust. Soc. Am. 102, 2776), from the constant term up.
_WATER_SPEED_COEFFICIENTS = (1402.385, 5.038813, -5.799136e-2, 3.287156e-4, -1.398845e-6, 2.787860e-9)
_MAX_CROSSTALK_EIGENVALUE = 0.9  # for two dyes, the geometric mean of their fractions; the matrix is singular at 1


class Fit(Record):
    """The fields common to every part of a calibration."""

    created: AwareDatetime | None = None
    residual: float = Field(0.0, ge=0, description="In the unit that docs/calibration.md gives for the routine")
    setup: dict[str, str] = Field({}, description="A digest of each setting and device that the fit depends on")


class Dark(Fit):
    bias_counts: float
    read_noise_counts: float
    hot_pixels: tuple[tuple[int, int], ...] = Field((), description="(row, column)")


class Flat(Fit):
    coefficients: tuple[tuple[float, ...], ...] = Field(description="Legendre, by degree in row and then in column")
    dead_pixels: tuple[tuple[int, int], ...] = ()

    def compute_response(self, shape: tuple[int, ...]) -> Array:
        """Return each pixel's relative sensitivity in an image of `shape`. It is 1 at the centre."""
        rows, columns = (np.linspace(-1, 1, size) for size in shape)
        surface = np.polynomial.legendre.leggrid2d(rows, columns, np.array(self.coefficients))
        return np.asarray(surface, np.float32).clip(0.05, 20)  # the polynomial diverges where it had no data


class Gain(Fit):
    electrons_per_count: float = Field(gt=0)
    em_gains: tuple[tuple[float, float], ...] = Field((), description="(setting, true gain), in ascending order")

    def interpolate_gain(self, setting: float) -> float:
        """Return the EM gain at `setting`, interpolating gain / setting linearly in log(setting)."""
        if setting <= 1 or not self.em_gains:
            return setting
        settings, gains = np.array(self.em_gains).T
        return setting * float(np.interp(np.log(setting), np.log(settings), gains / settings))


class Axis(Fit):
    """Replaces the fields of these names in the profile's geometry, as `Spot` does."""

    pixel_mm: float = Field(gt=0)
    axis_column: float
    base_row: float
    tilt_deg: float


class Spot(Fit):
    source_height_mm: float = Field(gt=0)
    source_offset_mm: float


class Bleed(Fit):
    ratio: float = Field(description="The Born ratio of a sample with no dye")
    throughput: float | None = Field(None, gt=0, description="Excitation reading for unit fluence at the surface")


class Dye(Fit):
    name: str = Field(min_length=1)
    mm2_per_pmol: float = Field(gt=0)
    range_pmol: tuple[float, float] = Field(description="The minimum and maximum amount in the dilution series")


CrosstalkFractions = dict[str, dict[str, Annotated[float, Field(ge=0, le=100)]]]


class Crosstalk(Fit):
    """The responses of the channels of a rig's dyes. A dye's channel is its light source with its emission filter."""

    fractions: CrosstalkFractions = Field(
        description="By dye and then by channel: the dye's Born ratio in that channel, over the ratio in its own"
    )
    bleeds: dict[str, Bleed] = Field({}, description="By channel; each overrides the calibration's `bleed`")

    def build_mixing_matrix(self, dyes: Sequence[str]) -> Array:
        """Return the (channels, dyes) fractions, with a diagonal of 1. An unlisted fraction is 0."""
        rows = [[self.fractions.get(dye, {}).get(channel, 0.0) for dye in dyes] for channel in dyes]
        return np.where(np.eye(len(dyes), dtype=bool), 1.0, rows)

    @model_validator(mode="after")
    def _require_separable_dyes(self) -> Self:
        matrix = self.build_mixing_matrix(list(self.fractions))
        if len(matrix) and np.abs(np.linalg.eigvals(matrix - np.eye(len(matrix)))).max() > _MAX_CROSSTALK_EIGENVALUE:
            raise ValueError("the cross-talk fractions are too large for the dyes to be separated")
        return self


class Ring(Fit):
    """One entry for each element. Sound from r arrives at |r - position| / speed + time_zero + delay."""

    time_zero_us: float
    positions_mm: tuple[tuple[float, float, float], ...]
    delays_us: tuple[float, ...]
    gains: tuple[float, ...] = Field(description="About 1; negative when wired in reverse, and 0 when dead")
    impulse_response: tuple[float, ...] = Field(description="At the sampling rate, centred, with a peak of 1")
    sound_speed_m_s: float = Field(gt=0)
    temperature_c: float | None = Field(None, description="Of the bath, when sound_speed_m_s was measured")

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not len(self.positions_mm) == len(self.delays_us) == len(self.gains):
            raise ValueError("positions_mm, delays_us and gains need one entry for each element")
        return self

    def select_elements(self, elements: Array | list[int]) -> Self:
        """Return the calibration of the elements with these indices."""
        field_names = ("positions_mm", "delays_us", "gains")
        subsets = {name: tuple(getattr(self, name)[index] for index in elements) for name in field_names}
        return self.model_copy(update=subsets)


class Reference(Fit):
    """The QC phantom's baseline values on a verified rig."""

    values: dict[str, float]

    def compute_percent_change(self, baseline: Self, name: str) -> float:
        """Return the change of the value `name` from `baseline`, in percent."""
        return 100 * (self.values[name] / baseline.values[name] - 1) if baseline.values[name] else 0.0


class Calibration(Record):
    """An instrument's fits. Each is measured, dated and replaced independently."""

    format: Literal[1] = 1
    instrument: str
    created: AwareDatetime
    factory: bool = Field(False, description="Supplied with a simulated rig; never expires")

    dark: Dark | None = None
    flat: Flat | None = None
    gain: Gain | None = None
    axis: Axis | None = None
    spot: Spot | None = None
    bleed: Bleed | None = None
    crosstalk: Crosstalk | None = None
    dyes: tuple[Dye, ...] = ()
    ring: Ring | None = None
    reference: Reference | None = None

    def find_dye(self, probe: str) -> Dye | None:
        """Return the dilution series of `probe`, if it has one."""
        dyes_by_name = {dye.name: dye for dye in self.dyes}
        return dyes_by_name.get(find_dye_name(probe, dyes_by_name) or "")

    def select_dye(self, dye: str | None) -> Self:
        """Return the calibration with the bleed-through of the channel of `dye`, if that was measured."""
        bleed = self.crosstalk.bleeds.get(dye) if self.crosstalk and dye else None
        return self.model_copy(update={"bleed": bleed}) if bleed else self


def find_dye_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that equals `name`, ignoring case, spaces, hyphens and underscores."""
    return next((candidate for candidate in candidates if _normalise_name(candidate) == _normalise_name(name)), None)


def _normalise_name(name: str) -> str:
    return "".join(name.casefold().replace("-", " ").replace("_", " ").split())


def apply_geometry_calibration[Geometry: (CameraGeometry, ArrayGeometry)](
    nominal: Geometry, calibration: Calibration | None
) -> Geometry:
    """Return the `nominal` geometry with its fields replaced by the calibrated values."""
    if calibration is None:
        return nominal
    if isinstance(nominal, CameraGeometry):
        fits = (fit for fit in (calibration.axis, calibration.spot) if fit)
        return nominal.copy_with(**{name: value for fit in fits for name, value in fit if name not in Fit.model_fields})
    if ring := calibration.ring:
        return nominal.copy_with(positions_mm=ring.positions_mm, delay_us=nominal.delay_us - ring.time_zero_us)
    return nominal


def convert_to_picomoles(amount_mm2: float, calibration: Calibration | None, probe: str) -> float | None:
    """Convert an integrated yield in mm² to picomoles. Return None if `probe` has no dilution series."""
    dye = calibration.find_dye(probe) if calibration else None
    return amount_mm2 / dye.mm2_per_pmol if dye else None


def compute_water_speed_m_s(temperature_c: float) -> float:
    """Return the sound speed of pure water, by Marczak's polynomial."""
    return float(np.polynomial.polynomial.polyval(temperature_c, _WATER_SPEED_COEFFICIENTS))


def compute_bath_speed_m_s(calibration: Calibration | None, temperature_c: float | None) -> float | None:
    """Return the bath's calibrated sound speed, corrected for `temperature_c` by the curve of pure water."""
    ring = calibration.ring if calibration else None
    if temperature_c is None or not 0 < temperature_c < 95:  # a disconnected thermometer reads outside this range
        return ring.sound_speed_m_s if ring else None
    if ring is None or ring.temperature_c is None:
        return compute_water_speed_m_s(temperature_c)
    return ring.sound_speed_m_s + compute_water_speed_m_s(temperature_c) - compute_water_speed_m_s(ring.temperature_c)
