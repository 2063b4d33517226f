"""Regions of interest (ROIs) in millimetres, and their statistics. Nothing here depends on display settings."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from tomoscope.core.arrays import Array
from tomoscope.core.record import Record
from tomoscope.core.result import Result

type Bounds = dict[str, tuple[float, float]]  # the minimum and maximum in mm, for each bounded axis
type Plane = Literal["xy", "xz", "yz"]

MAX_VERTEX_COUNT = 2000
_TISSUE_DENSITY_G_PER_MM3 = 1e-3
MIN_MEASURED_FRACTION = 0.5  # an ROI with a smaller `measured_fraction` has no values
_CURVED_AXIS_COUNTS = {"ellipsoid": 3, "cylinder": 2, "box": 1}


class Roi(Record):
    """The voxels whose centres lie in a shape (and in the body, when the result has one), above any threshold.

    A polygon extends along its plane's normal, and a shape with only x and y through every z. An image without z
    ignores a shape's z.
    """

    name: str = Field(min_length=1, max_length=80)
    shape: Literal["ellipsoid", "box", "cylinder", "polygon", "label", "everything"] = "ellipsoid"
    centre_mm: tuple[float, ...] = Field((), max_length=3, description="x, y and optionally z")
    size_mm: tuple[PositiveFloat, ...] = Field((), max_length=3, description="Full widths along the same axes")
    vertices_mm: tuple[tuple[float, float], ...] = Field((), max_length=MAX_VERTEX_COUNT, description="In `plane`")
    plane: Plane = Field("xy", description="The axes of a polygon's vertices")
    range_mm: tuple[float, float] | None = Field(None, description="A polygon's extent along its plane's normal")
    rotation_deg: float = Field(0, ge=-360, le=360, description="About z, through centre_mm or else x = y = 0")
    label: int | None = Field(None, description="In the sample's CT volume")
    threshold: float | None = Field(None, gt=0, le=1, description="Minimum value, as a fraction of the shape's peak")
    level: float | None = Field(None, description="Minimum value, in the image's unit")
    background: bool = Field(False, description="Its mean is subtracted from the other ROIs' to give `net_mean`")

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if self.shape == "polygon" and len(self.vertices_mm) < 3:
            raise ValueError("a polygon needs three or more vertices_mm")
        if self.range_mm and not self.range_mm[0] < self.range_mm[1]:
            raise ValueError("range_mm needs its minimum first, and a larger maximum")
        if (self.shape == "label") != (self.label is not None):
            raise ValueError("'shape: label' and a label's number are needed together")
        if self.shape in _CURVED_AXIS_COUNTS and not len(self.centre_mm) == len(self.size_mm) >= 2:
            raise ValueError("centre_mm and size_mm need two numbers each (x, y) or three each (x, y, z)")
        return self


class RoiSet(Record):
    """The ROIs of a scan or a study, and the contents of an ROI file."""

    rois: tuple[Roi, ...] = Field((), max_length=1000)
    adjusted: tuple[str, ...] = Field((), description="Names of ROIs that replace the animal's in this scan alone")
    omitted: tuple[str, ...] = Field((), description="Names of the animal's ROIs that this scan does not use")

    @model_validator(mode="after")
    def _reject_duplicate_names(self) -> Self:
        for name, count in Counter(roi.name for roi in self.rois).items():
            if count > 1:
                raise ValueError(f"two ROIs are named {name!r}")
        return self


class RoiStatistics(Record):
    """An ROI's statistics.

    An ROI that was not measured has no values at all. One in which no voxel reaches the threshold has a `total` and
    a `volume` of zero, and no mean, maximum or centroid.
    """

    roi: str
    unit: str  # of mean, net_mean and maximum
    volume_unit: str
    total_unit: str
    measured_fraction: float = 1.0  # of the shape's part inside the body, that has a value
    voxels: int = 0
    volume: float | None = None  # an area for a 2D image
    total: float | None = None  # the image's integral over the region
    mean: float | None = None
    maximum: float | None = None
    net_mean: float | None = None
    centroid_mm: tuple[float, ...] | None = None  # x, y and optionally z, weighted by the positive values
    pmol: float | None = None  # when the result is calibrated
    total_interval: tuple[float, float] | None = None  # 95%, like `pmol_interval`; when the method gives one
    pmol_interval: tuple[float, float] | None = None
    percent_id: float | None = None  # of the injected dose
    percent_id_per_g: float | None = None
    target_to_background: float | None = None  # the mean over that of the background ROIs

    @property
    def is_measured(self) -> bool:
        return self.total is not None


@dataclass(frozen=True)
class _Region:
    """An ROI's voxels, stored within its bounding box."""

    box: tuple[slice, ...]
    selected: Array  # boolean, with the shape of `image[box]`
    measured_fraction: float
    is_measured: bool = True

    def expand_mask(self, shape: tuple[int, ...]) -> Array:
        full_mask = np.zeros(shape, bool)
        full_mask[self.box] = self.selected
        return full_mask


def get_plane_axes(plane: Plane) -> list[int]:
    """Return the indices in (x, y, z) of the plane's two axes, and then of its normal."""
    return ["xyz".index(name) for name in (*plane, *(set("xyz") - set(plane)))]


def rotate_about_z(x: Any, y: Any, angle_deg: float) -> tuple[Any, Any]:
    """Rotate scalar or array coordinates counterclockwise about x = y = 0."""
    if not angle_deg:
        return x, y
    cosine, sine = math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))
    return cosine * x - sine * y, sine * x + cosine * y


def compute_roi_mask(result: Result, roi: Roi) -> Array:
    """Return the boolean mask of the ROI's voxels, with the shape of `result.image`."""
    return _select_region(result, roi).expand_mask(result.image.shape)


def compute_roi_statistics(
    result: Result, rois: Sequence[Roi], pmol_per_mm2: float | None = None, dose_pmol: float | None = None
) -> list[RoiStatistics]:
    """Return each ROI's statistics. One mask exists at a time, so memory does not grow with the ROI count.

    `pmol_per_mm2` is the dye calibration, and defaults to the one that the result's targets imply.
    """
    if pmol_per_mm2 is None:
        calibrated_targets = (target for target in result.targets if target.pmol and target.amount_mm2)
        pmol_per_mm2 = next(((target.pmol or 0) / target.amount_mm2 for target in calibrated_targets), None)
    background_mean = _compute_background_mean(result, rois)
    statistics = (_compute_statistics(result, roi, None if roi.background else background_mean) for roi in rois)
    return [_add_dye_amounts(roi_statistics, pmol_per_mm2, dose_pmol) for roi_statistics in statistics]


def _add_dye_amounts(
    roi_statistics: RoiStatistics, pmol_per_mm2: float | None, dose_pmol: float | None
) -> RoiStatistics:
    if pmol_per_mm2 is None or roi_statistics.total is None:
        return roi_statistics
    pmol = roi_statistics.total * pmol_per_mm2
    amounts: dict[str, Any] = {"pmol": pmol}
    if roi_statistics.total_interval:
        amounts["pmol_interval"] = tuple(bound * pmol_per_mm2 for bound in roi_statistics.total_interval)
    if dose_pmol:
        amounts["percent_id"] = 100 * pmol / dose_pmol
        if roi_statistics.volume:
            amounts["percent_id_per_g"] = amounts["percent_id"] / (roi_statistics.volume * _TISSUE_DENSITY_G_PER_MM3)
    return roi_statistics.model_copy(update=amounts)


def _compute_total_interval(result: Result, region: _Region, total: float) -> tuple[float, float] | None:
    if result.uncertainty is None or not (
        interval := result.compute_total_interval(region.expand_mask(result.image.shape))
    ):
        return None
    is_difference = any(note.code == "baseline_subtracted" for note in result.notes)
    return (2 * total - interval[1], interval[1]) if is_difference else interval  # a difference can be negative


def _compute_background_mean(result: Result, rois: Sequence[Roi]) -> float | None:
    """Return the mean of `result.image` over the union of the background ROIs, or None if it is empty."""
    union = np.zeros(result.image.shape, bool)
    for roi in rois:
        if roi.background:
            region = _select_region(result, roi)
            union[region.box] |= region.selected
    return float(result.image[union].mean(dtype=float)) if union.any() else None


def _compute_statistics(result: Result, roi: Roi, background_mean: float | None) -> RoiStatistics:
    region = _select_region(result, roi)
    volume_unit = f"mm^{len(result.axes)}"
    total_unit = f"mm^{len(result.axes) - 1}" if result.unit == "1/mm" else f"{result.unit} {volume_unit}"
    empty_statistics = RoiStatistics(
        roi=roi.name,
        unit=result.unit,
        volume_unit=volume_unit,
        total_unit=total_unit,
        measured_fraction=region.measured_fraction,
    )
    if not region.is_measured:
        return empty_statistics

    indices = np.nonzero(region.selected)
    values = result.image[region.box][indices].astype(float)
    voxel_volume = float(np.prod(result.spacing_mm))
    total = float(values.sum() * voxel_volume)
    mean = float(values.mean()) if values.size else None
    weights, centroid_mm = values.clip(min=0), None
    if weights.any():
        coordinates = [
            axis[span][index] for axis, span, index in zip(result.axes_mm(), region.box, indices, strict=True)
        ]
        centroid_mm = tuple(float(np.average(axis, weights=weights)) for axis in reversed(coordinates))
    statistics = {
        "voxels": values.size,
        "volume": values.size * voxel_volume,
        "total": total,
        "mean": mean,
        "maximum": float(values.max()) if values.size else None,
        "net_mean": None if mean is None or background_mean is None else mean - background_mean,
        "centroid_mm": centroid_mm,
        "total_interval": _compute_total_interval(result, region, total),
    }
    if mean is not None and background_mean is not None and background_mean > 0:
        statistics["target_to_background"] = mean / background_mean
    return empty_statistics.model_copy(update=statistics)


def _select_region(result: Result, roi: Roi) -> _Region:
    bounds = _get_bounds(roi)
    box, coordinates = [], []
    for name, centres_mm in zip(result.axes, result.axes_mm(), strict=True):
        low, high = bounds.get(name, (-np.inf, np.inf))
        start, stop = np.searchsorted(centres_mm, (low, high))
        box.append(slice(max(start - 1, 0), stop + 1))  # the margin keeps centres that lie on the boundary
        coordinates.append(centres_mm[box[-1]])
    crop = tuple(box)
    image = result.image[crop]

    if roi.shape == "label":
        shape_mask = np.zeros(image.shape, bool) if result.labels is None else result.labels == roi.label
    else:
        shape_mask = np.broadcast_to(_rasterise_shape(roi, coordinates), image.shape)
    if result.body is not None:
        shape_mask = shape_mask & result.body[crop].astype(bool)
    measured_mask = shape_mask if result.measured is None else shape_mask & result.measured[crop]
    selected_mask = measured_mask & np.isfinite(image)
    if not selected_mask.any():
        return _Region(crop, selected_mask, 0.0, is_measured=False)

    if "z" in result.axes and "z" not in bounds and roi.shape != "label":
        shape_mask = shape_mask[
            measured_mask.any(axis=(1, 2))
        ]  # the shape extends through every slice that was measured
    fraction_per_voxel = _compute_field_overlap(result, bounds) / np.count_nonzero(shape_mask)
    measured_fraction = round(float(fraction_per_voxel * np.count_nonzero(selected_mask)), 9)
    # sO2 is undefined where there is no blood, as in the water around a tube. That is not missing data.
    coverage_mask = selected_mask
    if result.quantity == "oxygen_saturation":
        coverage_mask = shape_mask if result.body is None else measured_mask
    if (
        roi.shape != "everything"
        and fraction_per_voxel * np.count_nonzero(coverage_mask) < MIN_MEASURED_FRACTION - 1e-9
    ):
        return _Region(crop, np.zeros_like(selected_mask), measured_fraction, is_measured=False)

    if roi.threshold is not None:
        peak = image.max(where=selected_mask, initial=0)
        selected_mask &= (image >= roi.threshold * peak) & (peak > 0)
    if roi.level is not None:
        selected_mask &= image >= roi.level
    return _Region(crop, selected_mask, measured_fraction)


def _get_bounds(roi: Roi) -> Bounds:
    """Return the axis-aligned bounding box of `roi`."""
    if roi.shape in ("everything", "label"):
        return {}
    pivot_mm = (0.0, 0.0) if roi.shape == "polygon" else roi.centre_mm[:2]
    if roi.shape == "polygon":
        coordinates = zip(roi.plane, zip(*roi.vertices_mm, strict=True), strict=True)
        bounds = {name: (min(values), max(values)) for name, values in coordinates}
        if roi.range_mm:
            bounds["xyz"[get_plane_axes(roi.plane)[2]]] = roi.range_mm
    else:
        dimensions = zip("xyz", roi.centre_mm, roi.size_mm, strict=False)
        bounds = {name: (centre - size / 2, centre + size / 2) for name, centre, size in dimensions}
    if not roi.rotation_deg:
        return bounds
    x_range, y_range = bounds.pop("x", None), bounds.pop("y", None)
    if x_range and y_range:
        offsets_mm = np.meshgrid(np.subtract(x_range, pivot_mm[0]), np.subtract(y_range, pivot_mm[1]))
        for name, pivot, corners in zip("xy", pivot_mm, rotate_about_z(*offsets_mm, roi.rotation_deg), strict=True):
            bounds[name] = float(pivot + corners.min()), float(pivot + corners.max())
    return bounds


def _compute_field_overlap(result: Result, bounds: Bounds) -> float:
    """Return the overlap coefficient of `bounds` and the image's field, along the axis where it is smallest.

    It is 1 for a shape that lies inside the field or that encloses it.
    """
    overlap = 1.0
    grid = zip(result.axes, result.origin_mm, result.spacing_mm, result.image.shape, strict=True)
    for name, origin, spacing, size in grid:
        if name in bounds:
            low, high = bounds[name]
            field_low, field_high = origin - spacing / 2, origin + (size - 0.5) * spacing
            intersection_mm = min(high, field_high) - max(low, field_low)
            min_extent_mm = min(high - low, field_high - field_low)
            if intersection_mm < min_extent_mm:
                overlap = min(overlap, round(intersection_mm / min_extent_mm, 6))
    return overlap


def _rasterise_shape(roi: Roi, axes_mm: Sequence[Array]) -> Array:
    """Whether each point of the grid `axes_mm` (in image order) lies in the shape; broadcastable to that grid."""
    x, y, *z = np.meshgrid(*axes_mm, indexing="ij", sparse=True)[::-1]
    if roi.shape == "everything":
        return np.array(True)
    if roi.shape == "polygon":
        return _rasterise_prism([*rotate_about_z(x, y, -roi.rotation_deg), *z], roi)
    offsets = [coordinate - centre for coordinate, centre in zip((x, y, *z), roi.centre_mm, strict=False)]
    offsets[:2] = rotate_about_z(offsets[0], offsets[1], -roi.rotation_deg)
    squared_offsets = [(2 * offset / size) ** 2 for offset, size in zip(offsets, roi.size_mm, strict=False)]
    curved_axis_count = _CURVED_AXIS_COUNTS[roi.shape]
    is_inside: Array = np.array(True)
    for squared_radius in (sum(squared_offsets[:curved_axis_count]), *squared_offsets[curved_axis_count:]):
        is_inside = is_inside & (squared_radius <= 1 + 1e-9)
    return is_inside


def _rasterise_prism(coordinates: Sequence[Array], roi: Roi) -> Array:
    """`coordinates` are x, y and optionally z. Without z, only a polygon in the xy plane contains any point."""
    first_axis, second_axis, normal_axis = get_plane_axes(roi.plane)
    if second_axis >= len(coordinates):
        return np.array(False)
    is_inside = _rasterise_polygon(coordinates[first_axis], coordinates[second_axis], roi.vertices_mm)
    if roi.range_mm and normal_axis < len(coordinates):
        low, high = roi.range_mm
        is_inside = is_inside & (coordinates[normal_axis] >= low) & (coordinates[normal_axis] <= high)
    return is_inside


def _rasterise_polygon(x: Array, y: Array, vertices: Sequence[tuple[float, float]]) -> Array:
    """Even-odd rule: a point is inside when an odd number of edges cross the ray from it along +x."""
    is_inside = np.zeros(np.broadcast_shapes(x.shape, y.shape), bool)
    for (x0, y0), (x1, y1) in zip(vertices, (*vertices[1:], vertices[0]), strict=True):
        if y0 != y1:
            is_inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
    return is_inside
