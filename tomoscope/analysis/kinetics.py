"""Non-compartmental analysis of a time course."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tomoscope.core.arrays import Array

_MIN_FIT_POINTS = 3
_MIN_PEAK_FRACTION = 0.05  # the terminal phase ends below this, where noise would dominate the logarithm
_MAX_WINDOW_COUNT = 50
_R_SQUARED_TOLERANCE = 1e-4  # within this of the best adjusted R^2, the longest window is selected
_MIN_DECAY_FRACTION = 0.1  # a smaller decline over the window gives no half-life


@dataclass(frozen=True)
class Kinetics:
    """Times are in the unit of the curve's times."""

    peak: float
    time_to_peak: float
    area: float  # by the trapezoidal rule, over `time_range`
    time_range: tuple[float, float]  # of the points at or after time 0
    half_life: float | None = None  # of the terminal phase; None if the curve does not fall over three points
    half_life_interval: tuple[float, float] | None = None  # 95%; None if the slope's interval includes zero


def compute_kinetics(times: Sequence[float], values: Sequence[float | None]) -> Kinetics | None:
    """Analyse the points at or after time 0 that have a value, averaging equal times. None if fewer than two remain."""
    samples = np.array([times, values], float)
    all_times, all_values = samples[:, np.isfinite(samples[1]) & (samples[0] >= 0)]
    unique_times, groups = np.unique(all_times, return_inverse=True)
    if len(unique_times) < 2:
        return None
    means = np.bincount(groups, all_values) / np.bincount(groups)
    peak_index = int(means.argmax())
    return Kinetics(
        float(means[peak_index]),
        float(unique_times[peak_index]),
        float(np.trapezoid(means, unique_times)),
        (float(unique_times[0]), float(unique_times[-1])),
        *_fit_half_life(unique_times[peak_index:], means[peak_index:]),
    )


def _fit_half_life(times: Array, values: Array) -> tuple[float | None, tuple[float, float] | None]:
    """Fit a line to the logarithm of the terminal window with the best adjusted R^2. `values` start at the peak."""
    from scipy import stats

    above_threshold_count = int(np.logical_and.accumulate(values > _MIN_PEAK_FRACTION * values[0]).sum())
    positive_count = int(np.logical_and.accumulate(values > 0).sum())
    point_count = min(max(above_threshold_count, _MIN_FIT_POINTS), positive_count)
    if point_count < _MIN_FIT_POINTS:
        return None, None
    times, logarithms = times[:point_count], np.log(values[:point_count])
    last_start = point_count - max(_MIN_FIT_POINTS, point_count // 3)
    candidates = []
    for start in np.unique(np.linspace(min(1, last_start), last_start, _MAX_WINDOW_COUNT).astype(int)):
        fit, window_size = stats.linregress(times[start:], logarithms[start:]), point_count - start
        if fit.slope * (times[-1] - times[start]) < math.log(1 - _MIN_DECAY_FRACTION):
            candidates.append((1 - (1 - fit.rvalue**2) * (window_size - 1) / (window_size - 2), window_size, fit))
    if not candidates:
        return None, None
    best_score = max(score for score, _, _ in candidates)
    _, window_size, fit = next(
        candidate for candidate in candidates if candidate[0] >= best_score - _R_SQUARED_TOLERANCE
    )
    rate, margin = -float(fit.slope), float(stats.t.ppf(0.975, window_size - 2) * fit.stderr)
    interval = (math.log(2) / (rate + margin), math.log(2) / (rate - margin)) if rate > margin else None
    return math.log(2) / rate, interval
