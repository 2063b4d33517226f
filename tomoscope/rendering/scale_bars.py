"""Scale bars."""

import math

_MAX_WIDTH_FRACTION = 0.25
_ROUNDING_TOLERANCE = 1.001


def choose_scale_bar_mm(view_width_mm: float) -> float:
    """Return the largest length of the 1-2-5 series that spans at most a quarter of `view_width_mm`."""
    max_length_mm = view_width_mm * _MAX_WIDTH_FRACTION
    decade = 10.0 ** math.floor(math.log10(max_length_mm))
    return max(step * decade for step in (1, 2, 5) if step * decade <= max_length_mm * _ROUNDING_TOLERANCE)
