"""Summary statistics of residuals."""

import numpy as np

from tomoscope.core.arrays import Array

MAD_TO_STANDARD_DEVIATION = 1.4826  # for a normal distribution


def compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def estimate_robust_deviation(values: Array) -> float:
    """Estimate the standard deviation from the median absolute deviation."""
    return float(MAD_TO_STANDARD_DEVIATION * np.median(np.abs(values - np.median(values))))
