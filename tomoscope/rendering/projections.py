"""The 2D views of a result: the image itself, or a volume's three orthogonal slices or projections."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result

type Extent = tuple[float, float, float, float]  # the outer edges in mm: left, right, bottom, top
type SlicePoint = Sequence[float] | None  # the (x, y, z) in mm that the slices contain; None selects projections

PLANE_AXES = ("xy", "xz", "yz")  # horizontal, then vertical
_BODY_MARGIN_MM = 1.5
_PROJECTED_ANATOMY_LEVEL = 0.42  # the grey level of the thickest part of a silhouette or a CT


@dataclass(frozen=True)
class AnatomyLayer:
    """Values on a result's grid, and the levels that map to black and to white."""

    values: Array
    levels: tuple[float, float] = (0.0, 1.0)


@dataclass(frozen=True)
class ImagePlane:
    """A 2D image whose row 0 is at the bottom. `pixels` is NaN where nothing was measured."""

    pixels: Array
    body: Array | None
    anatomy: Array | None  # grey levels from 0 to 1, over the same extent
    axes: str  # horizontal, then vertical
    extent_mm: Extent
    caption: str
    has_silhouette: bool  # the anatomy ends at the body's outline
    is_saturation: bool  # low sO2 values are displayed, whereas low amounts are transparent

    @property
    def width_mm(self) -> float:
        return self.extent_mm[1] - self.extent_mm[0]

    @property
    def height_mm(self) -> float:
        return self.extent_mm[3] - self.extent_mm[2]

    @cached_property
    def outline_mm(self) -> Array | None:
        """The body's smooth outline, as `trace_outline` returns it."""
        if self.body is None:
            return None
        from tomoscope.rendering.contours import trace_outline  # slow to import, and most PAT images have no body

        return trace_outline(self.body, self.extent_mm)

    def compute_contours_px(self, size: tuple[int, int]) -> list[Array]:
        """Return the outline's closed contours, each (n, 2), in an image of `size` whose row 0 is at the bottom."""
        if self.outline_mm is None:
            return []
        points_px = (self.outline_mm - self.extent_mm[::2]) * size / (self.width_mm, self.height_mm) - 0.5
        return [contour[:-1] for contour in np.split(points_px, np.flatnonzero(np.isnan(points_px[:, 0])) + 1)[:-1]]

    @property
    def unmeasured(self) -> Array:
        """The mask of the NaN pixels inside the sample, which are marked as not measured."""
        is_missing: Array = np.isnan(self.pixels)
        if self.body is not None:
            return np.asarray(is_missing & self.body)
        return is_missing if self.anatomy is None else np.zeros_like(is_missing)  # the anatomy is drawn instead


def is_volume(result: Result) -> bool:
    return "z" in result.axes


def list_plane_axes(result: Result) -> tuple[str, ...]:
    return PLANE_AXES if is_volume(result) else PLANE_AXES[:1]


def get_normal_axis(plane_axes: str) -> str:
    return next(name for name in "xyz" if name not in plane_axes)


def compute_extent_mm(result: Result, plane_axes: str) -> Extent:
    grid = zip(result.axes, result.origin_mm, result.spacing_mm, result.image.shape, strict=True)
    edges_mm: dict[str, tuple[float, float]] = {
        name: (origin - step_mm / 2, origin + (size - 0.5) * step_mm) for name, origin, step_mm, size in grid
    }
    return *edges_mm[plane_axes[0]], *edges_mm[plane_axes[1]]


def compute_default_views(result: Result) -> list[Extent]:
    """Return each plane's initial extent: an FMT body's bounding box with a margin, or else the full field."""
    if result.modality != "fmt" or result.body is None or not result.body.any():
        return [compute_extent_mm(result, plane_axes) for plane_axes in list_plane_axes(result)]
    bounds_mm: dict[str, tuple[float, float]] = {}
    for axis, (name, centres_mm, step_mm) in enumerate(
        zip(result.axes, result.axes_mm(), result.spacing_mm, strict=True)
    ):
        occupied_mm = centres_mm[result.body.any(tuple(set(range(len(result.axes))) - {axis}))]
        low = max(occupied_mm[0] - _BODY_MARGIN_MM, centres_mm[0])
        high = min(occupied_mm[-1] + _BODY_MARGIN_MM, centres_mm[-1])
        bounds_mm[name] = float(low - step_mm / 2), float(high + step_mm / 2)
    return [(*bounds_mm[plane_axes[0]], *bounds_mm[plane_axes[1]]) for plane_axes in list_plane_axes(result)]


def find_slice(result: Result, plane_axes: str, point_mm: Sequence[float]) -> tuple[int, int]:
    """Return the array axis that is normal to the plane, and the index of the slice nearest to `point_mm`."""
    normal_axis = get_normal_axis(plane_axes)
    axis = result.axes.index(normal_axis)
    index = round((point_mm["xyz".index(normal_axis)] - result.origin_mm[axis]) / result.spacing_mm[axis])
    return axis, min(max(index, 0), result.image.shape[axis] - 1)


def extract_plane(result: Result, values: Array, plane_axes: str, slices_mm: SlicePoint) -> Array:
    """Return the slice or the maximum projection of `values`, which are on the result's grid."""
    if not is_volume(result):
        return values
    if slices_mm is None:
        return np.asarray(values.max(result.axes.index(get_normal_axis(plane_axes))))
    axis, index = find_slice(result, plane_axes, slices_mm)
    return np.asarray(values.take(index, axis))


def mask_unmeasured(result: Result) -> Array:
    """Return `result.image` with NaN where the sample lies outside `result.measured`."""
    return _mask_values(result.image, result.measured, result.body)


def extract_planes(
    result: Result, slices_mm: SlicePoint = None, anatomy: AnatomyLayer | None = None
) -> list[ImagePlane]:
    """Return a 2D result's single plane, or a volume's planes normal to z, y and x."""
    is_projection = is_volume(result) and slices_mm is None
    is_saturation = result.quantity == "oxygen_saturation"
    projections = _project_image(result, use_mean=is_saturation) if is_projection else []
    planes = []
    for plane_axes in list_plane_axes(result):
        body, measured = (
            None if mask is None else extract_plane(result, mask, plane_axes, slices_mm).astype(bool)
            for mask in (result.body, result.measured)
        )
        normal_axis = get_normal_axis(plane_axes)
        caption = ""
        if is_projection:
            pixels = projections[result.axes.index(normal_axis)]
            caption = f"{'Mean' if is_saturation else 'Maximum'} along {normal_axis}"
        else:
            pixels = extract_plane(result, result.image, plane_axes, slices_mm)
            if is_volume(result) and slices_mm is not None:
                axis, index = find_slice(result, plane_axes, slices_mm)
                caption = f"{normal_axis} = {result.axes_mm()[axis][index]:z.2f} mm"
        grey_levels = None if anatomy is None else _extract_anatomy(result, anatomy, plane_axes, slices_mm)
        extent_mm = compute_extent_mm(result, plane_axes)
        pixels = _mask_values(pixels, measured, body)
        has_silhouette = result.modality == "fmt" and body is not None
        planes.append(
            ImagePlane(pixels, body, grey_levels, plane_axes, extent_mm, caption, has_silhouette, is_saturation)
        )
    return planes


def _extract_anatomy(result: Result, anatomy: AnatomyLayer, plane_axes: str, slices_mm: SlicePoint) -> Array:
    """Return grey levels from 0 to 1. An FMT body is projected as a line integral, like a radiograph."""
    if result.modality == "fmt" and is_volume(result) and slices_mm is None:
        thickness = anatomy.values.sum(result.axes.index(get_normal_axis(plane_axes)))
        return np.asarray(thickness * (_PROJECTED_ANATOMY_LEVEL / (thickness.max() or 1)))
    black_level, white_level = anatomy.levels
    return np.asarray(
        (
            (extract_plane(result, anatomy.values, plane_axes, slices_mm) - black_level) / (white_level - black_level)
        ).clip(0, 1)
    )


def _mask_values(values: Array, measured: Array | None, body: Array | None) -> Array:
    if measured is None:
        return values
    is_displayed = measured if body is None else measured | ~body.astype(bool)
    return np.where(is_displayed, values, np.float32("nan"))


def _project_image(result: Result, *, use_mean: bool) -> list[Array]:
    """Project the finite, measured voxels along each axis of the volume. A ray without any is NaN."""
    axes = range(len(result.axes))
    if not use_mean:
        image = result.image if result.measured is None else np.where(result.measured, result.image, np.float32("nan"))
        projections = [np.fmax.reduce(image, axis=axis) for axis in axes]
        if result.measured is None or result.body is None:
            return projections
        body = result.body.astype(bool)
        measured_body = result.measured & body  # excludes the air around unmeasured body voxels
        return [
            np.where(measured_body.any(axis), pixels, np.where(body.any(axis), np.float32("nan"), np.float32(0)))
            for axis, pixels in zip(axes, projections, strict=True)
        ]
    has_value = np.isfinite(result.image)
    if result.measured is not None:
        has_value &= result.measured
    values = np.where(has_value, result.image, np.float32(0))
    counts = [has_value.view(np.uint8).sum(axis, np.uint16) for axis in axes]
    return [
        np.where(count > 0, values.sum(axis) / np.maximum(count, 1), np.float32("nan"))
        for axis, count in zip(axes, counts, strict=True)
    ]
