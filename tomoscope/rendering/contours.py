"""Outlines of boolean masks, in millimetres."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d
from skimage.measure import find_contours

from tomoscope.core.arrays import Array

_FINE_SIGMA_MM = 1.2
_MAX_FINE_SIGMA_SAMPLES = 5
_MAX_SAMPLE_SPACING_MM = 0.25
_COARSE_SIGMA_MM = 4.0
_DEVIATION_SCALE_MM = 0.2


def _smooth_contour(points_mm: Array, spacing_mm: float) -> Array:
    """Adaptive Gaussian smoothing of a closed contour, (n, 2), whose last point repeats its first.

    Blends a coarse and a fine smoothing. The fine one dominates where the two deviate, as at a corner. The contour is
    first resampled every `spacing_mm`, because the pixels of a stack's side view are strongly anisotropic.
    """
    distances_mm = np.r_[0, np.hypot(*np.diff(points_mm, axis=0).T).cumsum()]
    samples_mm = np.linspace(0, distances_mm[-1], max(4, round(distances_mm[-1] / spacing_mm)), endpoint=False)
    points_mm = np.stack([np.interp(samples_mm, distances_mm, axis) for axis in points_mm.T], axis=1)

    def apply_gaussian(values: Array, sigma_mm: float) -> Array:
        sigma = min(sigma_mm / spacing_mm, len(points_mm) / 20)
        return np.asarray(gaussian_filter1d(values, sigma, axis=0, mode="wrap"))

    fine_points_mm = apply_gaussian(points_mm, min(_FINE_SIGMA_MM, _MAX_FINE_SIGMA_SAMPLES * spacing_mm))
    coarse_points_mm = apply_gaussian(points_mm, _COARSE_SIGMA_MM)
    coarse_points_mm += apply_gaussian(
        points_mm - coarse_points_mm, _COARSE_SIGMA_MM
    )  # Tukey's twicing compensates for the shrinkage
    squared_distance = ((coarse_points_mm - fine_points_mm) ** 2).sum(axis=1, keepdims=True)
    deviation = apply_gaussian(squared_distance, _COARSE_SIGMA_MM) / _DEVIATION_SCALE_MM**2
    coarse_weight = np.exp(-(deviation**2))
    return np.asarray(fine_points_mm + coarse_weight * (coarse_points_mm - fine_points_mm))


def trace_outline(mask: Array, extent_mm: Sequence[float], *, is_smoothed: bool = True) -> Array:
    """Marching-squares contours of `mask` (rows, columns), which covers `extent_mm` (left, right, bottom, top).

    Returns (n, 2) points as (x, y) in mm, with a row of NaN after each closed contour.
    """
    left, right, bottom, top = extent_mm
    spacing_mm = np.array([right - left, top - bottom]) / mask.shape[::-1]
    segments = [np.empty((0, 2))]
    for contour in find_contours(np.pad(mask, 1).astype(np.float32), 0.5):
        points_mm = (contour[:, ::-1] - 0.5) * spacing_mm + (left, bottom)
        if is_smoothed:
            points_mm = _smooth_contour(points_mm, min(spacing_mm.min(), _MAX_SAMPLE_SPACING_MM))
        segments += [points_mm, points_mm[:1], np.full((1, 2), np.nan)]
    return np.concatenate(segments)
