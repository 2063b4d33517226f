"""Autofocus: the sound speed and the signal type, estimated from the data.

Opposite elements image the same edges. At the right speed their images coincide, and the phase between the images
distinguishes an even signal from an odd one.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import Signal
from tomoscope.pat.backends.threads import get_thread_count
from tomoscope.pat.detector_array import select_element_indices
from tomoscope.pat.projector import PathAxis, PixelGrid, Projector, SoundSpeedEllipse
from tomoscope.pat.view import ArrayView

SPEED_RANGE_M_S = (1380.0, 1640.0)
SPEED_STEP_M_S = 2.5  # moves an edge by less than 0.1 mm
COARSE_ELEMENT_COUNT = 128
FINE_ELEMENT_COUNT = 256
_MIN_OPPOSED_COVERAGE_DEG = 200  # a longer arc has elements that face each other
_BANDS = ((0.04, 0.125), (0.125, 0.25), (0.25, 0.5), (0.5, 1.0))  # fractions of the view's upper band edge
CHANNEL_COUNT = 2 * len(_BANDS)  # back-projected together: each band's real and imaginary parts
# Below these scores there is no focus.
_MIN_AGREEMENT = 0.01
_MIN_SHARPNESS_RATIO = 1.15
_SCREENING_ELEMENT_COUNT = 64
_CONFIRMATION_RADIUS_M_S = 11.0
# The factor by which a peak must exceed the nominal speed's score. Spurious peaks are higher with few elements.
_DENSE_SCORE_MARGIN = 1.15
_SPARSE_SCORE_MARGIN = 2.0
MIN_DENSE_ELEMENT_COUNT = 30


class HalfArrayImager:
    """Low-resolution analytic back-projections from the array's first 180 degrees and from the remainder."""

    def __init__(
        self,
        view: ArrayView,
        grid: PixelGrid,
        bands: Sequence[tuple[float, float]],
        element_count: int,
        pixel_count: int = 104,
    ) -> None:
        view = view.select_signals(
            select_element_indices(len(view.used_elements), min(element_count, len(view.used_elements)))
        )
        self.grid = PixelGrid(pixel_count, grid.field_mm / pixel_count, grid.centre_mm)
        near_mm, far_mm = view.compute_path_range_mm(grid)
        min_speed_m_s = min(SPEED_RANGE_M_S[0], view.speed_m_s) / 1.1
        max_speed_m_s = max(SPEED_RANGE_M_S[1], view.speed_m_s) * 1.1
        # At 1000 m/s, a path in millimetres equals a time in microseconds.
        sampling = view.signals.plan_sampling(1000, (1e3 * near_mm / max_speed_m_s, 1e3 * far_mm / min_speed_m_s))
        self._time_axis = sampling.axis

        azimuths_deg = view.array.coordinates[view.used_elements]
        is_in_second_half = (azimuths_deg - azimuths_deg.min() >= 180) & _has_opposed_elements(view)
        max_frequency_mhz = view.signals.max_frequency_mhz
        self._halves = []
        for is_included in (~is_in_second_half, is_in_second_half):
            half_view = view.select_signals(np.flatnonzero(is_included))
            filtered = (
                half_view.signals.apply_band_pass((lower * max_frequency_mhz, upper * max_frequency_mhz))
                for lower, upper in bands
            )
            channels = [
                signals.apply_gain(phase).compute_traces(sampling) for signals in filtered for phase in (1, -1j)
            ]
            self._halves.append((half_view.positions_mm, np.stack(channels, axis=2)))

    def __call__(self, speed_m_s: float, body: SoundSpeedEllipse | None = None) -> Array:
        """Return complex images, (bands, 2, y, x)."""
        time_axis, speed_mm_us = self._time_axis, speed_m_s / 1e3
        axis = PathAxis(time_axis.start_mm * speed_mm_us, time_axis.step_mm * speed_mm_us, time_axis.sample_count)
        images = [
            Projector(positions_mm, self.grid, axis, body).adjoint(traces) for positions_mm, traces in self._halves
        ]
        return np.stack(images).view(np.complex64).transpose(3, 0, 1, 2).astype(complex, order="C")


def _has_opposed_elements(view: ArrayView) -> bool:
    return view.array.coverage_deg > _MIN_OPPOSED_COVERAGE_DEG


def _correlate_halves(half_images: Array) -> complex:
    """Return the normalised complex correlation of `half_images`, (2, y, x)."""
    # Plain sums: BLAS would start its threads for each small product, and they would compete with the projector's.
    powers = (half_images.real**2 + half_images.imag**2).sum(axis=(1, 2))
    return complex((half_images[0] * half_images[1]).sum() / (np.sqrt(powers.prod()) or 1))


class FocusMetric:
    """Scores a trial speed by the correlation of opposite halves or, for a one-sided array, by image sharpness.

    High frequencies locate the speed precisely but also correlate by chance, as when a disc's rim collapses to a
    point. Low frequencies are imprecise but unambiguous. The score is therefore the magnitude of the upper octaves'
    weighted sum, multiplied by the lowest band's. It does not depend on a phase common to all bands.
    """

    def __init__(self, view: ArrayView, grid: PixelGrid, element_count: int) -> None:
        self.has_opposed_elements = _has_opposed_elements(view)
        bands, pixel_count = (_BANDS, 104) if self.has_opposed_elements else (((0.2, 1.0),), 256)
        self._imager = HalfArrayImager(view, grid, bands, element_count, pixel_count)

    def __call__(self, speed_m_s: float, body: SoundSpeedEllipse | None = None) -> float:
        images = self._imager(speed_m_s, body)
        if not self.has_opposed_elements:
            power = np.abs(images[0, 0]) ** 2
            return float(np.sum(power**2) / (np.sum(power) ** 2 or 1))
        lowest_band, *octaves = map(_correlate_halves, images)
        octave_weights = np.sqrt([upper for _, upper in _BANDS[1:]])
        return float(abs(lowest_band) * abs(np.dot(octaves, octave_weights)))

    def score_speeds(self, speeds_m_s: Array) -> Array:
        """Score each speed, in parallel."""
        with ThreadPoolExecutor(get_thread_count()) as pool:
            return np.array(list(pool.map(self, speeds_m_s)))


def interpolate_peak(trials: Array, scores: Sequence[float] | Array) -> float:
    """Locate the maximum of `scores` over evenly spaced `trials` by parabolic interpolation."""
    best_index = int(np.argmax(scores))
    if not 0 < best_index < len(trials) - 1:
        return float(trials[best_index])
    previous_score, peak_score, next_score = scores[best_index - 1 : best_index + 2]
    offset = (previous_score - next_score) / (2 * (previous_score - 2 * peak_score + next_score))
    return float(trials[best_index] + (trials[1] - trials[0]) * offset)


def find_speed(view: ArrayView, grid: PixelGrid) -> float | None:
    """Return the speed in m/s that focuses `view` best, by grid search, or None if the scores have no clear peak."""
    metric = FocusMetric(view, grid, COARSE_ELEMENT_COUNT)
    trials_m_s = np.arange(*SPEED_RANGE_M_S, SPEED_STEP_M_S)
    scores = metric.score_speeds(trials_m_s)
    threshold = _MIN_AGREEMENT if metric.has_opposed_elements else _MIN_SHARPNESS_RATIO * np.median(scores)
    if not _has_interior_peak(scores, threshold):
        return None
    return _refine_speed(view, grid, interpolate_peak(trials_m_s, scores))


def _has_interior_peak(scores: Array, threshold: float) -> bool:
    """A maximum within three steps of either end may be a slope towards a peak outside the range."""
    return bool(scores.max() > max(threshold, *scores[:3], *scores[-3:]))


def _refine_speed(view: ArrayView, grid: PixelGrid, speed_m_s: float) -> float:
    """Search around `speed_m_s` with more elements and half the step."""
    trials_m_s = speed_m_s + SPEED_STEP_M_S / 2 * np.arange(-3, 4)
    scores = FocusMetric(view, grid, FINE_ELEMENT_COUNT).score_speeds(trials_m_s)
    return round(interpolate_peak(trials_m_s, scores), 1)


def verify_speed(view: ArrayView, grid: PixelGrid) -> float | None:
    """Return the focused speed in m/s if the data determine it well enough to replace `view.speed_m_s`, else None.

    A short search usually confirms the view's speed, and only a peak elsewhere starts the full search. Sharpness is
    too unreliable, so a one-sided array gives None.
    """
    if not _has_opposed_elements(view):
        return None
    trials_m_s = np.arange(*SPEED_RANGE_M_S, 2 * SPEED_STEP_M_S)
    scores = FocusMetric(view, grid, _SCREENING_ELEMENT_COUNT).score_speeds(trials_m_s)
    peak_m_s = interpolate_peak(trials_m_s, scores)
    offset_m_s = abs(peak_m_s - view.speed_m_s)
    if offset_m_s > _CONFIRMATION_RADIUS_M_S:
        return _find_contradicting_speed(view, grid)
    if not _has_interior_peak(scores, _MIN_AGREEMENT):
        return None
    if offset_m_s > SPEED_STEP_M_S:
        trials_m_s = view.speed_m_s + SPEED_STEP_M_S * np.arange(-5, 6)
        peak_m_s = interpolate_peak(trials_m_s, build_antialiased_metric(view, grid).score_speeds(trials_m_s))
    return round(peak_m_s, 1)


def _find_contradicting_speed(view: ArrayView, grid: PixelGrid) -> float | None:
    """Search the whole range for a peak that clearly exceeds the scores within 7.5 m/s of `view.speed_m_s`."""
    metric = FocusMetric(view, grid, COARSE_ELEMENT_COUNT)
    trials_m_s = np.arange(*SPEED_RANGE_M_S, SPEED_STEP_M_S)
    nearby_offsets_m_s = SPEED_STEP_M_S * np.arange(-3, 4)
    scores = metric.score_speeds(trials_m_s)
    nominal_score = metric.score_speeds(view.speed_m_s + nearby_offsets_m_s).max()
    margin = _DENSE_SCORE_MARGIN if len(view.used_elements) >= MIN_DENSE_ELEMENT_COUNT else _SPARSE_SCORE_MARGIN
    if not _has_interior_peak(scores, max(_MIN_AGREEMENT, margin * nominal_score)):
        return None
    peak_m_s = interpolate_peak(trials_m_s, scores)
    if len(view.used_elements) < COARSE_ELEMENT_COUNT:
        metric = build_antialiased_metric(view, grid)
        peak_score = metric.score_speeds(peak_m_s + nearby_offsets_m_s).max()
        if peak_score <= metric.score_speeds(view.speed_m_s + nearby_offsets_m_s).max():
            return None
    # On measured data the peak is flat over about 1 m/s, so the corrected speed is rounded to 1 m/s.
    return float(round(_refine_speed(view, grid, peak_m_s)))


def build_antialiased_metric(view: ArrayView, grid: PixelGrid) -> FocusMetric:
    """Interpolate the missing elements first. Angular aliasing gives a centred object false peaks in a sparse view."""
    return FocusMetric(view.fill_missing_elements(), grid, COARSE_ELEMENT_COUNT)


def find_signal(view: ArrayView, grid: PixelGrid) -> Signal:
    """Return whether the traces ("direct") or their Hilbert transforms image the sample. `view` holds raw pressure.

    The criterion is the sign of the opposite halves' correlation or, for a one-sided array, the larger third moment.
    """
    filled_view = view.fill_missing_elements()
    first_half_image, second_half_image = HalfArrayImager(filled_view, grid, [(0.02, 1.0)], COARSE_ELEMENT_COUNT)(
        view.speed_m_s
    )[0]
    if _has_opposed_elements(view):
        return "direct" if np.sum(first_half_image * second_half_image).real > 0 else "hilbert"
    return "direct" if np.sum(first_half_image.real**3) > np.sum(first_half_image.imag**3) else "hilbert"
