"""From a PAT scan's raw traces to calibrated, band-limited signals on an image grid."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Ring
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.notes import Note
from tomoscope.core.scan import Scan
from tomoscope.pat.detector_array import (
    FULL_VIEW_PITCH_DEG,
    DetectorArray,
    select_element_indices,
    transform_to_image_plane,
)
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.signals import Signals
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.pat.options import PatOptions

_DEFAULT_FIELD_MM = 25.6
_MIN_SAMPLE_COUNT = 32
_MAX_LISTED_ELEMENTS = 12
_PICKUP_US = 3.0  # the laser's electrical spike may clip without affecting the image
_MIN_CLIPPED_PAIRS = 4


@lru_cache(4)
def _build_layout(positions_mm: tuple[tuple[float, float, float], ...]) -> tuple[DetectorArray, str]:
    plane_positions_mm, plane_axes = transform_to_image_plane(np.array(positions_mm))
    return DetectorArray(plane_positions_mm), plane_axes


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """The elements, filters and grid that apply to every frame of a scan under given options."""

    geometry: ArrayGeometry
    calibration: Ring | None
    layout: DetectorArray  # all recorded elements, in the image plane's coordinates
    plane_axes: str  # the recording's axes that the image's x and y show
    selected_elements: Array
    is_sparse: bool  # elements were omitted, by `projections` or by the protocol, or the array has too few
    band_mhz: tuple[float, float]
    impulse_response: tuple[float, ...]  # to deconvolve; empty for none

    @classmethod
    def from_scan(cls, scan: Scan, options: PatOptions) -> Self:
        header = scan.header
        if not isinstance(header.geometry, ArrayGeometry):
            raise InputError(f"{scan.path} has no element positions.")
        layout, plane_axes = _build_layout(header.geometry.positions_mm)
        selected_count = options.projections or len(layout)
        if selected_count > len(layout):
            raise InputError(f"The scan has {len(layout)} elements, so projections={selected_count} cannot be used.")
        is_subsampled_by_protocol = getattr(header.protocol, "projections", None) is not None
        max_pitch_deg = FULL_VIEW_PITCH_DEG / (1.4 if is_subsampled_by_protocol else 1)
        calibration = header.calibration.ring if header.calibration else None
        return cls(
            geometry=header.geometry,
            calibration=calibration,
            layout=layout,
            plane_axes=plane_axes,
            selected_elements=select_element_indices(len(layout), selected_count),
            is_sparse=selected_count < len(layout) or layout.pitch_deg > max_pitch_deg,
            band_mhz=_resolve_band(options.band_mhz, header.geometry.sampling_rate_mhz),
            impulse_response=_resolve_impulse_response(options.deconvolve, header.geometry, calibration),
        )

    def resolve_field(self, field_mm: float | None) -> tuple[float, tuple[float, float]]:
        """Return the image's width, by default derived from the array, and its centre (x, y), in mm."""
        points_mm = self.layout.positions_mm[:, :2]
        lower_mm, upper_mm = points_mm.min(axis=0), points_mm.max(axis=0)
        centre_mm, extent_mm = (lower_mm + upper_mm) / 2, upper_mm - lower_mm
        if self.layout.circle is not None:
            centre_mm, radius_mm = self.layout.circle
            if np.hypot(*centre_mm) <= 0.1 * radius_mm:
                centre_mm = np.zeros(2)
            field_mm = field_mm or (_DEFAULT_FIELD_MM if 30 <= radius_mm <= 60 else round(0.64 * radius_mm, 1))
        elif self.layout.is_linear:
            field_mm = field_mm or round(float(np.hypot(*extent_mm)), 1)
            centre_mm[np.argmin(extent_mm)] += field_mm / 2
        field_mm = field_mm or round(0.32 * float(extent_mm.max()), 1) or _DEFAULT_FIELD_MM
        return field_mm, (float(centre_mm[0]), float(centre_mm[1]))

    def describe_orientation(self) -> list[Note]:
        """Return notes on how the image's axes relate to the recording's, for a linear or rotated array."""
        notes = []
        if self.layout.circle is None and self.layout.is_linear:
            depth_axis = self.plane_axes[np.argmin(np.ptp(self.layout.positions_mm[:, :2], axis=0))]
            notes.append(Note(f"The array is straight, so the image begins at it and runs along +{depth_axis}."))
        if self.plane_axes != "xy":
            notes.append(Note(f"The image's x and y are the recording's {' and '.join(self.plane_axes)}."))
        return notes

    def build_view(
        self, sinogram: Array, grid: PixelGrid, speed_m_s: float, single_pulse: Array | None = None
    ) -> tuple[ArrayView, list[Note]]:
        """Calibrate and filter `sinogram`, (all elements, samples), and exclude dead and non-finite elements.

        If `sinogram` is an average, `single_pulse` is one of its pulses, which is checked for saturation.
        """
        is_subset = len(self.selected_elements) < len(self.layout)
        traces = sinogram[self.selected_elements] if is_subset else sinogram
        if traces.shape[1] < _MIN_SAMPLE_COUNT:
            raise InputError(f"Traces of {traces.shape[1]} samples are too short: {_MIN_SAMPLE_COUNT} are needed.")
        if traces.dtype.kind == "f" and not (is_finite := np.isfinite(traces).all(axis=1)).all():
            if not is_finite.any():
                raise InputError("Every element's trace contains NaN or infinite values.")
            traces = np.where(is_finite[:, None], traces, 0)

        first_arrival_us, last_arrival_us = (
            1e3 * distance_mm / speed_m_s for distance_mm in grid.compute_distance_range_mm(self.layout.positions_mm)
        )
        signals = self._filter_traces(traces, first_arrival_us)
        is_subset_of_dense_array = is_subset and self.layout.pitch_deg <= FULL_VIEW_PITCH_DEG
        full_layout = (
            self.layout.add_virtual_elements() if self.is_sparse and not is_subset_of_dense_array else self.layout
        )
        view = ArrayView(signals, full_layout, self.selected_elements, speed_m_s)

        if single_pulse is not None and single_pulse is not sinogram:
            traces = np.nan_to_num(single_pulse[self.selected_elements], posinf=0, neginf=0)
        notes = []
        is_live = signals.find_live_elements()
        if not is_live.all():
            view = view.select_signals(np.flatnonzero(is_live))
            traces = traces[is_live]
            dead_elements = self.selected_elements[~is_live]
            text = f"Left out as dead: {len(dead_elements)} of the {len(is_live)} elements"
            notes.append(Note(f"{text} ({_format_elements(dead_elements)}).", "data_excluded"))
        window_us = np.array([max(first_arrival_us, _PICKUP_US), last_arrival_us]) - self.geometry.delay_us
        start, stop = np.maximum(window_us * self.geometry.sampling_rate_mhz, 0).astype(int)
        if clipped_count := count_clipped_samples(traces[:, start:stop]):
            text = f"{clipped_count} samples were saturated, so the strongest absorbers are underestimated."
            notes.append(Note(text, "saturated"))
        return view, notes

    def _filter_traces(self, traces: Array, first_arrival_us: float) -> Signals:
        """Remove the baseline, apply the calibration, deconvolve and band-pass filter (selected elements, samples)."""
        signals = Signals.from_traces(traces, self.geometry.sampling_rate_mhz, self.geometry.delay_us, first_arrival_us)
        if self.calibration is not None:
            gains = np.array(self.calibration.gains)[self.selected_elements, None]
            signals = signals.advance_signals(np.array(self.calibration.delays_us)[self.selected_elements])
            signals = signals.apply_gain(np.divide(1, gains, out=np.zeros_like(gains), where=gains != 0))
        if any(self.impulse_response):
            signals = signals.deconvolve_response(np.array(self.impulse_response))
        return signals.apply_band_pass(self.band_mhz)


def count_clipped_samples(traces: Array) -> int:
    """Count the samples of `traces`, (elements, samples), that lie at a digitiser's upper or lower limit.

    An extreme value is a limit if it repeats in consecutive samples, is far from the baseline, and is more frequent
    than all the values just inside it together. The last test rejects the quantised top of a smooth peak.
    """
    if not traces.size:
        return 0
    row_minima, row_maxima = traces.min(axis=1), traces.max(axis=1)
    minimum, maximum = row_minima.min(), row_maxima.max()
    value_range = float(maximum) - float(minimum)
    clipped_count = 0
    for limit, row_extremes in ((minimum, row_minima), (maximum, row_maxima)):
        is_at_limit = traces[row_extremes == limit] == limit
        if np.count_nonzero(is_at_limit[:, 1:] & is_at_limit[:, :-1]) < _MIN_CLIPPED_PAIRS:
            continue
        distances = np.abs(traces.astype(float) - float(limit))
        if np.median(distances) <= 0.1 * value_range:
            continue
        limit_count = np.count_nonzero(is_at_limit)
        margin = max(0.02 * value_range, 3 * distances[distances > 0].min())  # at least three quantisation steps
        if limit_count > np.count_nonzero(distances <= margin) - limit_count:
            clipped_count += int(limit_count)
    return clipped_count


def _format_elements(indices: Array) -> str:
    index_list = ", ".join(map(str, indices[:_MAX_LISTED_ELEMENTS]))
    return f"{index_list}, ..." if len(indices) > _MAX_LISTED_ELEMENTS else index_list


def _resolve_band(band_mhz: tuple[float, float] | None, sampling_rate_mhz: float) -> tuple[float, float]:
    """The default is 0.1 to 7 MHz, scaled up for rates above 125 MHz and limited to 0.4 of the rate."""
    if band_mhz is None:
        upper_mhz = min(7 * max(1, sampling_rate_mhz / 125), 0.4 * sampling_rate_mhz)
        return round(upper_mhz / 70, 6), upper_mhz
    if band_mhz[1] > sampling_rate_mhz / 2:
        raise InputError(
            f"band_mhz ends at {band_mhz[1]:g}, above half the sampling rate of {sampling_rate_mhz:g} MHz."
        )
    return band_mhz


def _resolve_impulse_response(
    deconvolve: bool | None, geometry: ArrayGeometry, calibration: Ring | None
) -> tuple[float, ...]:
    """A calibration's response is used only on request, so that calibrating a rig does not change its images' band."""
    if deconvolve is None:
        return geometry.impulse_response or ()
    if not deconvolve:
        return ()
    if response := calibration.impulse_response if calibration else geometry.impulse_response:
        return response
    raise InputError("The scan has no impulse response to deconvolve: calibrate the ring, or give one in the profile.")
