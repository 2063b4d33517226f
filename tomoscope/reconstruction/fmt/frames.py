"""Corrections of raw camera frames: dark level and clipping. Also the width of the illuminated body in a frame."""

import math

import numpy as np
from scipy.ndimage import map_coordinates

from tomoscope.core.arrays import Array
from tomoscope.core.channels import get_dark_channel
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.scan import FrameRecord, Scan

_EXPOSURE_TOLERANCE = 0.01  # relative; a camera rounds an exposure to its clock

# Clipping is a spike at the top of the histogram: at one value for a digitiser, or in a narrow band for a full well.
_MIN_CLIPPED_PIXELS, _MIN_SPIKE_RATIO = 5, 4
_COMPARED_VALUES = 8
_MIN_BAND_PIXELS, _BAND_FRACTION = 20, 0.02

# The body's edge is where the light falls to a fraction of its level a short distance further in.
_EDGE_FRACTION, _EDGE_DISTANCE_MM = 0.3, 1.0
_PROFILE_STEP_MM, _PROFILE_HALF_WIDTH_MM, _PROFILE_HALF_HEIGHT_MM = 0.1, 45.0, 1.5


class DarkModel:
    """Estimates the dark level of a scan's frames from the dark frames of their channel."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._cache: dict[tuple[str, float | None, float | None], Array] = {}

    def estimate_dark(self, channel: str, record: FrameRecord) -> Array | None:
        """Return the (rows, columns) dark level in counts at the settings of `record`, or None without dark frames."""
        dark_channel = get_dark_channel(channel)
        if not self._scan.records(dark_channel):
            return None
        key = dark_channel, record.exposure_ms, record.em_gain
        if key not in self._cache:
            self._cache[key] = self._fit_dark(dark_channel, record.exposure_ms or 0.0, record.em_gain or 1)
        return self._cache[key]

    def _fit_dark(self, dark_channel: str, exposure_ms: float, em_gain: float) -> Array:
        """Average the darks with these settings, or else fit bias + rate * exposure to those with this `em_gain`."""
        records = self._scan.records(dark_channel)
        exposures_ms = {
            index: record.exposure_ms or 0.0 for index, record in enumerate(records) if (record.em_gain or 1) == em_gain
        }
        matching_indices = [index for index, value in exposures_ms.items() if value == exposure_ms] or [
            index
            for index, value in exposures_ms.items()
            if math.isclose(value, exposure_ms, rel_tol=_EXPOSURE_TOLERANCE)
        ]
        if matching_indices:
            return self._sum_frames(dark_channel, dict.fromkeys(matching_indices, 1.0)) / np.float32(
                len(matching_indices)
            )
        values_ms = np.array(list(exposures_ms.values()))
        # Extrapolation further than the darks' own range would amplify their noise.
        if len(values_ms) < 2 or np.abs(values_ms - exposure_ms).min() > np.ptp(values_ms):
            available_settings = dict.fromkeys(
                f"{dark.exposure_ms or 0:g} ms at em_gain {dark.em_gain or 1:g}" for dark in records
            )
            raise InputError(
                f"No {dark_channel} frame matches exposure_ms {exposure_ms:g} at em_gain {em_gain:g}: the scan has "
                f"{', '.join(available_settings)}. Darks are needed at these settings, "
                "or at exposures on both sides of them."
            )
        weights = np.array([1, exposure_ms]) @ np.linalg.pinv(np.c_[np.ones(len(values_ms)), values_ms])
        return self._sum_frames(dark_channel, dict(zip(exposures_ms, weights, strict=True)))

    def _sum_frames(self, channel: str, weights_by_index: dict[int, float]) -> Array:
        frames = (np.float32(weight) * self._scan.read(channel, index) for index, weight in weights_by_index.items())
        return np.asarray(sum(frames), np.float32)


def measure_lit_width_mm(image: Array, geometry: CameraGeometry) -> float | None:
    """Return the body's width at the laser's height in a dark-subtracted excitation `image`.

    Return None unless both edges are in view. Noise can only make the result too small.
    """
    distances_mm = np.arange(0, _PROFILE_HALF_WIDTH_MM, _PROFILE_STEP_MM)
    heights_mm = geometry.source_height_mm + np.linspace(-1, 1, 15)[:, None] * _PROFILE_HALF_HEIGHT_MM
    lag, width_mm = round(_EDGE_DISTANCE_MM / _PROFILE_STEP_MM), 0.0
    for direction in (-1, 1):
        pixels = geometry.convert_to_pixels(direction * distances_mm, heights_mm)
        profile = map_coordinates(image, pixels, float, order=1, cval=np.nan).mean(0)
        edge_indices = np.flatnonzero(profile[lag:] < _EDGE_FRACTION * profile[:-lag])
        if not len(edge_indices):
            return None
        width_mm += float(distances_mm[lag + edge_indices[0]])
    return width_mm - geometry.pixel_mm  # interpolation spreads each edge by about half a pixel


def find_clipping_level(counts: Array) -> float:
    """Return the value at and above which the 1D pixel values `counts` are clipped, or infinity if none are."""
    if not counts.size:
        return math.inf
    maximum = float(counts.max())
    band_width = _BAND_FRACTION * (maximum - float(counts.min()))
    highest_counts = counts[counts > maximum - 2 * band_width]
    if len(highest_counts) < _MIN_CLIPPED_PIXELS:
        return math.inf
    if (maximum_count := np.count_nonzero(highest_counts == maximum)) >= _MIN_CLIPPED_PIXELS:
        lower_counts = np.unique_counts(counts).counts[-1 - _COMPARED_VALUES : -1]
        if len(lower_counts) == _COMPARED_VALUES and maximum_count > _MIN_SPIKE_RATIO * lower_counts.max():
            return maximum
    top_band_count = np.count_nonzero(highest_counts > maximum - band_width)
    next_band_count = len(highest_counts) - top_band_count
    if top_band_count >= _MIN_BAND_PIXELS and top_band_count > _MIN_SPIKE_RATIO * next_band_count > 0:
        return maximum - band_width
    return math.inf
