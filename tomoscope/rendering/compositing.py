"""Signal in colour over anatomy in grey. The window, figures, movies and previews all display these pixels."""

import numpy as np
from PIL import Image, ImageDraw

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.rendering.colormaps import NOT_MEASURED_RGB, ColormapName, get_rgb_table
from tomoscope.rendering.levels import Levels, compute_display_levels
from tomoscope.rendering.projections import AnatomyLayer, ImagePlane

_SILHOUETTE_LEVEL = 0.17
_ORGAN_LEVELS = (0.26, 0.55)
_OPAQUE_FRACTION = 0.25  # an amount's opacity rises linearly up to this fraction of the colour scale
_SATURATION_OPACITY = 0.68  # sO2 covers the whole body, so it is translucent throughout


def render_anatomy(result: Result, pat_image: Result | None = None) -> AnatomyLayer | None:
    """Return `pat_image`, the CT labels or the body's silhouette, on the result's grid."""
    if pat_image is not None:
        return AnatomyLayer(_resample_nearest(pat_image, result), compute_display_levels(pat_image))
    if result.modality != "fmt" or result.body is None:
        return None
    body = result.body.astype(bool)
    grey_levels = body * np.float32(_SILHOUETTE_LEVEL)
    if result.labels is not None:
        _, label_indices, counts = np.unique(result.labels[body], return_inverse=True, return_counts=True)
        levels = np.r_[_SILHOUETTE_LEVEL, np.linspace(*_ORGAN_LEVELS, len(counts) - 1)]
        grey_levels[body] = levels[np.argsort(np.argsort(-counts))][
            label_indices
        ]  # the smallest organ is the brightest
    return AnatomyLayer(grey_levels)


def compose_plane(plane: ImagePlane, levels: Levels, colormap: ColormapName, size: tuple[int, int]) -> Array:
    """Return the plane as (rows, columns, 3) uint8 pixels of `size` (width, height). Row 0 is at the bottom."""
    low, high = levels
    has_value = ~np.isnan(plane.pixels)
    coverage = None
    if has_value.all():
        values = _resize_plane(plane.pixels, size)
    else:  # normalised interpolation, so that missing pixels do not bias their neighbours towards zero
        coverage = _resize_plane(has_value, size)
        values = _resize_plane(np.where(has_value, plane.pixels, 0), size) / np.maximum(coverage, 1e-6)
    fractions = ((values - low) / (high - low)).clip(0, 1)
    rgb = get_rgb_table(colormap).take((255 * fractions).astype(np.uint8), axis=0)
    body_weights = _compute_silhouette_weights(plane, size) if plane.has_silhouette else 1
    if plane.anatomy is not None:
        opacity = np.minimum(fractions / _OPAQUE_FRACTION, 1)
        if plane.is_saturation:
            opacity = np.full_like(fractions, _SATURATION_OPACITY)
        if coverage is not None:
            opacity *= coverage >= 0.5
        background = 255 * _resize_plane(plane.anatomy, size) * body_weights * (1 - opacity)
        rgb = (rgb * opacity[..., None] + background[..., None]).astype(np.uint8)
    elif coverage is not None:
        rgb[coverage < 0.5] = 0
    if coverage is not None:
        rgb[_resize_plane(plane.unmeasured, size) * body_weights >= 0.5] = NOT_MEASURED_RGB
    return np.asarray(rgb)


def choose_plane_size(plane: ImagePlane, min_side_px: int) -> tuple[int, int]:
    """Return (width, height), with each axis upsampled by the largest integer factor that fits `min_side_px`."""
    longest_side_mm = max(plane.width_mm, plane.height_mm)
    height, width = (
        count * max(1, int(min_side_px * side_mm / longest_side_mm / count))
        for count, side_mm in zip(plane.pixels.shape, (plane.height_mm, plane.width_mm), strict=True)
    )
    return width, height


def _compute_silhouette_weights(plane: ImagePlane, size: tuple[int, int]) -> Array:
    """Return the weights that clip a resized body layer at the smoothed outline instead of the voxel edges."""
    assert plane.body is not None
    is_inside = np.zeros(size[::-1], bool)
    for contour_px in plane.compute_contours_px(size):
        polygon = Image.new("1", size)
        ImageDraw.Draw(polygon).polygon(contour_px.round().ravel().tolist(), fill=1)
        is_inside ^= np.asarray(polygon)  # the even-odd rule leaves holes empty
    return np.asarray(is_inside / np.maximum(_resize_plane(plane.body, size), 1e-3))


def _resize_plane(values: Array, size: tuple[int, int]) -> Array:
    """Bilinear resampling to `size` (width, height), as float32."""
    values = np.ascontiguousarray(values, np.float32)
    if values.shape[::-1] == size:
        return values
    return np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR))


def _resample_nearest(source: Result, target: Result) -> Array:
    """Return the image of `source` on the grid of `target`, which has the same axes."""
    source_grid, target_grid = ((image.origin_mm, image.spacing_mm, image.image.shape) for image in (source, target))
    if source_grid == target_grid:
        return source.image
    indices = [
        np.rint((centres_mm - origin) / step).clip(0, size - 1).astype(int)
        for centres_mm, origin, step, size in zip(target.axes_mm(), *source_grid, strict=True)
    ]
    return np.asarray(source.image[np.ix_(*indices)])
