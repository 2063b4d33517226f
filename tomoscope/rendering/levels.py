"""Display levels: the values at the two ends of a colour map."""

import math
from collections.abc import Iterable

import numpy as np

from tomoscope.core.errors import InputError
from tomoscope.core.result import Result

type Levels = tuple[float, float]

_PAT_PERCENTILES = (0.05, 99.95)
_MAX_SAMPLE_COUNT = 2**18


def compute_display_levels(result: Result) -> Levels:
    """Return (0, 1) for sO2, (0, maximum) for FMT, and percentiles for PAT. A concentration's lower level is 0."""
    if result.quantity == "oxygen_saturation":
        return 0.0, 1.0
    if result.modality == "fmt":
        is_measured = True if result.measured is None else result.measured
        low, high = 0.0, float(np.nanmax(result.image, where=is_measured, initial=0))
    else:
        stride = max(2, math.ceil(math.sqrt(result.image.size / _MAX_SAMPLE_COUNT)))
        low, high = map(float, np.nanpercentile(result.image[..., ::stride, ::stride], _PAT_PERCENTILES))
        if result.quantity == "concentration":
            low = 0.0
    return (low, high) if high > low else (low, low + 1)


def merge_levels(levels: Iterable[Levels]) -> Levels:
    """Return the narrowest levels that contain all of `levels`."""
    lower_levels, upper_levels = zip(*levels, strict=True)
    return min(lower_levels), max(upper_levels)


def check_levels(levels: Levels) -> None:
    """Raise InputError unless `levels` are finite and increasing."""
    low, high = levels
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"levels must be finite numbers, not {low:g} and {high:g}.")
    if low >= high:
        raise InputError(f"levels must rise: the low end, {low:g}, is not below the high end, {high:g}.")
