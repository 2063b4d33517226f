"""Image quality of a PAT reconstruction against the full view. No image is rescaled."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity

from tomoscope.core.arrays import Array

_MIN_DIAMETER_MM = 1.0
_MIN_PEAK_FRACTION = 0.2
_RMS_TOLERANCE = 0.1
_MARGIN_MM = 0.3


def compute_psnr(image: Array, reference: Array) -> float:
    """Compute the peak signal-to-noise ratio in dB, with the range of `reference` as the peak."""
    return float(10 * np.log10(np.ptp(reference) ** 2 / np.mean((image - reference) ** 2, dtype=float)))


def compute_ssim(image: Array, reference: Array) -> float:
    """Compute the structural similarity index, with the range of `reference` as the data range."""
    return float(structural_similarity(image, reference, data_range=np.ptp(reference)))


def count_disc_errors(
    image: Array, reference: Array, axis_mm: Array, discs: Sequence[Sequence[float]]
) -> tuple[int, int]:
    """Count the (false negative, false positive) discs in `image`, (y, x), whose axes are both `axis_mm`.

    `discs` are (x, y, diameter) in mm. A disc is scored if it is at least 1 mm across and reaches a fifth of the
    reference's peak. It is a false negative if its RMS differs from the reference's by more than 10%. A false positive
    is a connected region outside all discs that reaches a fifth of the peak where the reference is below half of that.
    """
    threshold = _MIN_PEAK_FRACTION * np.abs(reference).max()
    false_negative_count = 0
    is_background = np.ones(reference.shape, bool)
    for x_mm, y_mm, diameter_mm in discs:
        depth_mm = diameter_mm / 2 - np.hypot(axis_mm - x_mm, axis_mm[:, None] - y_mm)
        is_background &= depth_mm < -_MARGIN_MM
        is_inside = depth_mm > 0
        if diameter_mm >= _MIN_DIAMETER_MM and np.abs(reference[is_inside]).max() >= threshold:
            rms_ratio = np.linalg.norm(image[is_inside]) / np.linalg.norm(reference[is_inside])
            false_negative_count += int(abs(rms_ratio - 1) > _RMS_TOLERANCE)
    _, false_positive_count = ndimage.label(is_background & (image >= threshold) & (reference < threshold / 2))
    return false_negative_count, false_positive_count
