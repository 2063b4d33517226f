"""Validation and unit conversion that the PAT importers share."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import FrameRecord
from tomoscope.storage.store.zarr3 import check_frame

MAX_ELEMENTS, MAX_SAMPLES, MAX_FRAMES = 16_384, 131_072, 10_000_000
MIN_APERTURE_MM, MAX_APERTURE_MM = 1.0, 1000.0
TICKS_PER_S = 1e7  # .NET ticks, which iThera and PATATO count from the year 1
_UNIX_EPOCH_S = 62_135_596_800  # since the year 1
_MIN_DATE_S, _MAX_DATE_S = 1e9, 4e9  # Unix times from 2001 to 2096
_NOMINAL_SPEED_MM_US = 1.5
_FLATNESS_TOLERANCE = 0.02  # relative to the array's extent
_ZERO_CELSIUS_K = 273.15


def check_sinogram_shape(frame_count: int, frame_shape: Sequence[int], dtype: np.dtype, path: Path) -> None:
    """Reject an empty or oversize recording before it is read. `frame_shape` is (wavelengths, elements, samples)."""
    check_frame(frame_shape, dtype, path)
    _, element_count, sample_count = frame_shape
    if element_count > MAX_ELEMENTS or sample_count > MAX_SAMPLES or not 0 < frame_count <= MAX_FRAMES:
        raise InputError(
            f"{path} claims {frame_count} frames of {element_count} elements and {sample_count} samples; the limits "
            f"are 1 to {MAX_FRAMES} frames, {MAX_ELEMENTS} elements and {MAX_SAMPLES} samples."
        )


def check_aperture(positions_mm: Array, path: Path) -> None:
    """Reject (elements, 3) positions whose extent shows that they were not in metres, as the format requires."""
    if not np.isfinite(positions_mm).all():
        raise InputError(f"{path} has element positions that are not numbers.")
    aperture_mm = np.ptp(positions_mm, axis=0).max()
    if len(positions_mm) > 1 and not MIN_APERTURE_MM <= aperture_mm <= MAX_APERTURE_MM:
        raise InputError(
            f"The element positions of {path} span {aperture_mm:.4g} mm, outside {MIN_APERTURE_MM:g} to "
            f"{MAX_APERTURE_MM:g} mm: check their unit, which must be in metres."
        )


def check_position_scale(geometry: ArrayGeometry, traces: Array, path: Path) -> None:
    """Reject positions that are too small for the (elements, samples) `traces`, as with centimetres or inches.

    A ring surrounds its sources, so their signals arrive within the time that sound takes to cross it. In a linear
    array, elements are further apart than sound travels in one sample.
    """
    positions_mm = np.array(geometry.positions_mm)
    if len(positions_mm) < 16:
        return
    aperture_mm = float(np.ptp(positions_mm, axis=0).max())
    sample_mm = _NOMINAL_SPEED_MM_US / geometry.sampling_rate_mhz
    singular_values = np.linalg.svd(positions_mm - positions_mm.mean(axis=0), compute_uv=False)
    hint = "check that positions_mm is in mm, and check sampling_rate_mhz and delay_us"
    if singular_values[1] < 0.5 * singular_values[0]:
        pitch_mm = aperture_mm / (len(positions_mm) - 1)
        if aperture_mm < 10 and pitch_mm < sample_mm:
            raise InputError(f"The elements of {path} are only {pitch_mm:.3g} mm apart: {hint}.")
        return
    finite_traces = traces[np.isfinite(traces).all(axis=1)].astype(np.float32)
    power = np.square(finite_traces - np.median(finite_traces, axis=1, keepdims=True)).mean(axis=0)
    excess_power = power - np.median(power)
    path_mm = _NOMINAL_SPEED_MM_US * geometry.delay_us + sample_mm * np.arange(len(power))
    # The first samples are excluded because the laser's trigger often disturbs them.
    is_inside = (path_mm > 0.25 * aperture_mm) & (path_mm <= 1.1 * aperture_mm)
    is_outside = path_mm > 1.1 * aperture_mm
    outside_peak = excess_power[is_outside].max(initial=0)
    if outside_peak > 3 * np.median(power) and excess_power[is_inside].max(initial=0) < 0.05 * outside_peak:
        peak_mm = path_mm[is_outside][excess_power[is_outside].argmax()]
        raise InputError(
            f"The signals in {path} come from {peak_mm:.3g} mm away, but the array spans only {aperture_mm:.3g} mm: "
            f"{hint}."
        )


def find_normal_axis(positions_mm: Array) -> int:
    """Return the index of the axis that is normal to the image plane of the (elements, 3) positions."""
    extents_mm = np.ptp(positions_mm, axis=0)
    is_flat_in_x, is_flat_in_y, _ = extents_mm <= _FLATNESS_TOLERANCE * extents_mm.max()
    return 2 if is_flat_in_x == is_flat_in_y else int(is_flat_in_y)


def convert_sampling_rate_mhz(rate_hz: Array, path: Path, field_name: str) -> float:
    if rate_hz.size != 1:
        raise InputError(f"{path} gives no sampling rate ({field_name}).")
    if not 1e5 <= rate_hz.item() <= 1e11:
        raise InputError(f"{path} gives a sampling rate of {rate_hz.item():g}, but {field_name} must be in hertz.")
    return float(rate_hz.item()) / 1e6


def convert_sound_speed_m_s(speeds: Array, path: Path, notes: list[str]) -> float | None:
    """Return the mean of the recorded `speeds`, which are in m/s or mm/us. Zero and NaN mean "not recorded"."""
    speeds = speeds[np.isfinite(speeds) & (speeds != 0)]
    if not speeds.size:
        return None
    speed_m_s = float(speeds.mean())
    if 0.3 <= speed_m_s <= 7:
        notes.append(f"The file's sound speed, {speed_m_s:g}, is read as mm/µs.")
        speed_m_s *= 1e3
    if not 300 <= speed_m_s <= 7000:
        raise InputError(f"{path} gives a sound speed of {speed_m_s:g}, outside 300 to 7000 m/s: check its unit.")
    if np.ptp(speeds):
        notes.append(f"The file holds {speeds.size} sound speeds; their mean, {speed_m_s:.0f} m/s, is used.")
    return speed_m_s


def convert_wavelengths_nm(wavelengths: Array, path: Path) -> tuple[float, ...]:
    """Convert from metres, micrometres or nanometres, whose plausible ranges are disjoint. Zeros mean "unknown"."""
    wavelengths = wavelengths.ravel()
    if not wavelengths.any():
        return ()
    for scale in (1e9, 1e3, 1.0):
        wavelengths_nm = scale * wavelengths
        if ((wavelengths_nm >= 100) & (wavelengths_nm <= 20_000)).all():
            return tuple(wavelengths_nm.round(3).tolist())
    raise InputError(f"The wavelengths of {path}, such as {wavelengths[0]:g}, are not in metres or nanometres.")


def convert_timestamps(timestamps: Array) -> tuple[Array, datetime | None]:
    """Return seconds since the first timestamp, and its date if the values count from a known epoch."""
    first_timestamp = float(timestamps.flat[0])
    for units_per_s, epoch_s in ((1.0, 0), (1e3, 0), (1e6, 0), (1.0, _UNIX_EPOCH_S), (TICKS_PER_S, _UNIX_EPOCH_S)):
        unix_time_s = first_timestamp / units_per_s - epoch_s
        if _MIN_DATE_S < unix_time_s < _MAX_DATE_S:
            elapsed_s = (timestamps - first_timestamp) / units_per_s
            # float64 resolves a time since the year 1 to about 10 microseconds.
            return elapsed_s.round(4 if epoch_s else 6), datetime.fromtimestamp(unix_time_s, UTC)
    return timestamps - first_timestamp, None


class PulseConditions:
    """Builds frame records from optional (frames, wavelengths) arrays.

    `temperatures` are in kelvin or degrees Celsius. A missing energy is recorded as 0, which reconstruction reports.
    """

    def __init__(
        self, path: Path, times_s: Array | None, energies_mj: Array | None, temperatures: Array | None
    ) -> None:
        if times_s is not None and not np.isfinite(times_s).all():
            raise InputError(f"{path} has timestamps that are not numbers.")
        if energies_mj is not None:
            energies_mj = np.where(np.isfinite(energies_mj), energies_mj, 0)
            if (energies_mj < 0).any():
                raise InputError(f"{path} has a negative pulse energy, {energies_mj.min():g} mJ.")
        self._times_s = times_s
        self._energies_mj = energies_mj if energies_mj is not None and energies_mj.any() else None
        self._temperatures = temperatures

    def build_record(self, index: int) -> FrameRecord:
        return FrameRecord(
            point=index,
            time_s=0.0 if self._times_s is None else self._times_s[index, 0],
            pulse_energy_mj=None if self._energies_mj is None else tuple(self._energies_mj[index]),
            temperature_c=self._get_temperature_c(index),
        )

    def _get_temperature_c(self, index: int) -> float | None:
        readings = () if self._temperatures is None else self._temperatures[index]
        temperature = next((float(reading) for reading in readings if 0 < reading < np.inf), None)
        return temperature - _ZERO_CELSIUS_K if temperature and temperature > 200 else temperature
