"""A section of a body in water, found in wide-band images: its outline, and the images without their background."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from tomoscope.core.arrays import Array
from tomoscope.pat.quantitative.background import find_water, fit_background
from tomoscope.pat.quantitative.body_outline import trace_outline

_MIN_EDGE_FRACTION = 0.7
_MIN_DEPTH_MM = 3.5  # at the deepest point
_MIN_WATER_FRACTION = 0.1  # of the field
# The shell under the outline must be tissue at nearly all azimuths, not water between separate absorbers.
_SHELL_DEPTH_MM, _SHELL_SMOOTHING_MM = 1.5, 0.3
_MIN_SHELL_CONTRAST = 0.1  # its first quartile over its 90th percentile
_MIN_SHELL_SNR = 1.5  # its median over the water's standard deviation


@dataclass(frozen=True)
class Section:
    images: Array  # (wavelengths, y, x), zero on average in the water
    body: Array  # mask, (y, x)
    water: Array  # mask, (y, x)


def find_section(images: Array, spacing_mm: float) -> Section | None:
    """Return the body in `images`, (wavelengths, y, x), or None for water that holds only separate absorbers."""
    body, edge_fraction = trace_outline(images.mean(axis=0))
    if edge_fraction < _MIN_EDGE_FRACTION:
        return None
    depth_mm = ndimage.distance_transform_edt(body) * spacing_mm
    water = find_water(body, spacing_mm)
    if depth_mm.max() < _MIN_DEPTH_MM or water.mean() < _MIN_WATER_FRACTION:
        return None
    images = images - fit_background(images, body, water, spacing_mm)
    smoothed_image = ndimage.gaussian_filter(images.mean(axis=0), _SHELL_SMOOTHING_MM / spacing_mm)
    lower_quartile, median, upper_decile = np.percentile(
        smoothed_image[body & (depth_mm < _SHELL_DEPTH_MM)], (25, 50, 90)
    )
    is_tissue = (
        lower_quartile > _MIN_SHELL_CONTRAST * upper_decile and median > _MIN_SHELL_SNR * smoothed_image[water].std()
    )
    return Section(images, body, water) if is_tissue else None
