"""Shape from silhouettes: the visual hull of a back-lit body.

Each silhouette edge samples the support function of the body's contour at that height. The support function is smooth
and periodic in azimuth, so a regularised Fourier series interpolates a few views. Concavities are not recovered.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d, grey_opening, median_filter, uniform_filter

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.fmt.geometry.shape import AZIMUTHS, MAX_LIMB_THICKNESS_MM, MIN_THICKNESS_MM, Shape, find_run

_MAX_ANGULAR_GAP_DEG = 46
_EDGE_HALF_WIDTH = 4  # pixels on each side of a blurred edge
_END_MARGIN_MM = 0.5  # rows this close to a flat end may intersect it obliquely
_MAX_STAGE_GAP_MM = 1.5  # a body that ends this close to the stage is extended to it
_MAX_BULGE_MM = 0.5  # of the trunk, over the thickness of a limb
_MAX_FOURIER_ORDER = 14
_CUTOFF_ORDER = 11  # the regularisation halves this order


@dataclass(frozen=True, eq=False)
class SilhouetteOutline:
    """The two edges of one silhouette. Each is (rows, 2): lateral offset and height, by increasing height."""

    azimuth_rad: float  # of the camera
    left_mm: Array
    right_mm: Array


@dataclass(frozen=True)
class SurfaceFit:
    shape: Shape
    axis_offset_mm: float  # the fitted rotation axis minus the calibrated one, positive towards higher columns
    misfit_mm: float  # RMS residual of the edges, which increases with motion


def extract_outline(image: Array, geometry: CameraGeometry, angle_deg: float) -> SilhouetteOutline:
    """Extract the edges of the widest shadow in each row of a dark-subtracted `image`, (rows, columns).

    Only the contiguous rows around the laser's height are used.
    """
    shadow_level, bright_level = np.quantile(image[::4, ::4], [0.02, 0.95])
    rows, columns = np.arange(len(image)), np.arange(image.shape[1])
    threshold = shadow_level + 0.3 * (bright_level - shadow_level)
    is_bright = uniform_filter(np.minimum(image, bright_level), 3) > threshold
    run_lengths = columns - np.maximum.accumulate(np.where(is_bright, columns, -1), 1)
    last_columns = run_lengths.argmax(1)
    first_columns = last_columns + 1 - run_lengths[rows, last_columns]

    margin = 2 * _EDGE_HALF_WIDTH
    is_in_view = (first_columns >= margin) & (last_columns < len(columns) - margin)
    is_wide = (last_columns - first_columns) * geometry.pixel_mm >= MIN_THICKNESS_MM
    heights_mm = geometry.convert_to_millimetres(rows, (first_columns + last_columns) / 2)[1]
    laser_row = int(np.abs(heights_mm - geometry.source_height_mm).argmin())
    run = find_run(is_in_view & is_wide & (heights_mm >= 0), laser_row)
    if shadow_level > bright_level / 2 or (run.stop - run.start) * geometry.pixel_mm < MIN_THICKNESS_MM:
        raise InputError(
            f"The silhouette at {angle_deg:g} degrees shows no body at the laser's height, with light on both sides: "
            "check the back-light, and that the whole width of the sample is in view."
        )

    # The integral of the opacity across an edge gives its subpixel position.
    rows = rows[run][::-1]
    outward_offsets = np.arange(-_EDGE_HALF_WIDTH, 2 * _EDGE_HALF_WIDTH)
    edges = []
    for edge_columns, direction in ((first_columns[rows], -1), (last_columns[rows], 1)):
        profiles = image[rows[:, None], edge_columns[:, None] + direction * outward_offsets] - shadow_level
        transition, background = np.split(profiles, [2 * _EDGE_HALF_WIDTH], 1)
        background_level = median_filter(background.mean(1), 15, mode="nearest").clip(0.1 * bright_level)
        opaque_width = (1 - (transition / background_level[:, None]).clip(-0.3, 1.3)).sum(1)
        subpixel_columns = edge_columns + direction * (opaque_width - _EDGE_HALF_WIDTH - 0.5)
        subpixel_columns = median_filter(subpixel_columns, 7, mode="nearest")
        subpixel_columns = gaussian_filter1d(subpixel_columns, 0.3 / geometry.pixel_mm, mode="nearest")
        edges.append(np.transpose(geometry.convert_to_millimetres(rows, subpixel_columns)))
    return SilhouetteOutline(geometry.compute_azimuth_rad(angle_deg) + np.pi, *edges)


def fit_surface(outlines: Sequence[SilhouetteOutline]) -> SurfaceFit:
    """Fit the support function at each height by ridge regression on a Fourier basis."""
    normals_rad = np.array([outline.azimuth_rad + sign * np.pi / 2 for outline in outlines for sign in (-1, 1)])
    sorted_normals_deg = np.sort(np.degrees(normals_rad) % 360)
    if np.diff(sorted_normals_deg, append=sorted_normals_deg[0] + 360).max() > _MAX_ANGULAR_GAP_DEG:
        raise InputError(
            f"The scan's {len(outlines)} silhouettes are too few to give the body's surface: "
            "take an odd number from 5, or an even one from 8, over a full turn."
        )
    edges = [edge for outline in outlines for edge in (outline.left_mm, outline.right_mm)]
    bottom_mm = max(edge[0, 1] for edge in edges)
    top_mm = min(edge[-1, 1] for edge in edges)
    if bottom_mm < _MAX_STAGE_GAP_MM:
        bottom_mm = 0.0
    heights_mm = np.linspace(bottom_mm, top_mm, round(top_mm - bottom_mm) + 2)
    heights_mm = heights_mm.clip(bottom_mm + _END_MARGIN_MM, top_mm - _END_MARGIN_MM)
    across_mm = np.array([np.interp(heights_mm, edge[:, 1], edge[:, 0]) for edge in edges])
    axis_offset_mm = float(across_mm.mean())
    support_mm = (across_mm - axis_offset_mm) * np.tile([-1, 1], len(outlines))[:, None]
    trunk_support_mm = grey_opening(support_mm, (1, round(MAX_LIMB_THICKNESS_MM)), mode="nearest")
    support_mm = np.minimum(support_mm, trunk_support_mm + _MAX_BULGE_MM)

    design = _build_fourier_basis(normals_rad)
    orders = np.r_[0 : _MAX_FOURIER_ORDER + 1, 1 : _MAX_FOURIER_ORDER + 1]
    regulariser = np.diag(len(normals_rad) / 2 * (np.maximum(orders - 1, 0) / _CUTOFF_ORDER) ** 6)
    coefficients = np.linalg.solve(design.T @ design + regulariser, design.T @ support_mm)
    fitted_support_mm = (_build_fourier_basis(AZIMUTHS) @ coefficients).T
    shape = Shape.from_support_function(float(bottom_mm), float(top_mm), fitted_support_mm)
    if shape.radii_mm.min() <= 0:
        raise InputError("The silhouettes do not fit one body: check the axis in the profile, and that it lay still.")
    rms_residual_mm = float(np.sqrt(np.mean((design @ coefficients - support_mm) ** 2)))
    return SurfaceFit(shape, axis_offset_mm, rms_residual_mm)


def _build_fourier_basis(angles_rad: Array) -> Array:
    """Return the cosines of orders 0 to N followed by the sines of orders 1 to N, (angles, 2 N + 1)."""
    phases = angles_rad[:, None] * np.arange(_MAX_FOURIER_ORDER + 1)
    return np.hstack([np.cos(phases), np.sin(phases[:, 1:])])
