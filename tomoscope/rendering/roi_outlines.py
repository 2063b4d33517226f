"""The outlines of ROIs in a result's planes, for the window and for figures."""

import numpy as np

from tomoscope.analysis.rois import Roi, compute_roi_mask
from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.rendering.contours import trace_outline
from tomoscope.rendering.projections import (
    SlicePoint,
    compute_extent_mm,
    extract_plane,
    get_normal_axis,
    list_plane_axes,
)

_ELLIPSE_VERTEX_COUNT = 96
_UNIT_SQUARE = ((-1, -1), (1, -1), (1, 1), (-1, 1))


def has_shape_in_plane(roi: Roi, plane_axes: str) -> bool:
    """Whether the ROI's fields define an ellipse, a rectangle or a polygon in the plane."""
    if roi.shape == "polygon":
        return roi.plane == plane_axes
    return roi.shape in ("ellipsoid", "box", "cylinder") and (plane_axes == "xy" or len(roi.size_mm) == 3)


def is_shape_exact(roi: Roi, plane_axes: str) -> bool:
    """Whether the ROI's analytic shape equals its outline. Otherwise the outline is traced from its voxels."""
    has_threshold = roi.threshold is not None or roi.level is not None
    return has_shape_in_plane(roi, plane_axes) and not has_threshold and (plane_axes == "xy" or not roi.rotation_deg)


def is_elliptical(roi: Roi, plane_axes: str) -> bool:
    return roi.shape == "ellipsoid" or (roi.shape == "cylinder" and plane_axes == "xy")


def intersects_slice(roi: Roi, plane_axes: str, slices_mm: SlicePoint) -> bool:
    """Whether the plane's slice lies within the shape's range along the normal. A projection always does."""
    normal_axis = "xyz".index(get_normal_axis(plane_axes))
    if slices_mm is None:
        return True
    if roi.shape == "polygon":
        return roi.range_mm is None or roi.range_mm[0] <= slices_mm[normal_axis] <= roi.range_mm[1]
    return (
        normal_axis >= len(roi.size_mm)
        or abs(slices_mm[normal_axis] - roi.centre_mm[normal_axis]) <= roi.size_mm[normal_axis] / 2
    )


def rotate_points(points_mm: Array, angle_deg: float) -> Array:
    """Rotate (..., 2) points anticlockwise about the origin."""
    cosine, sine = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    return np.asarray(points_mm @ np.array([[cosine, sine], [-sine, cosine]]))


def compute_shape_vertices(roi: Roi, plane_axes: str) -> Array:
    """Return the (n, 2) vertices of a shape for which `has_shape_in_plane` is true."""
    angle_deg = roi.rotation_deg if plane_axes == "xy" else 0
    if roi.shape == "polygon":
        return rotate_points(np.array(roi.vertices_mm), angle_deg)
    axes = ["xyz".index(name) for name in plane_axes]
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    unit_shape = np.c_[np.cos(angles), np.sin(angles)] if is_elliptical(roi, plane_axes) else np.array(_UNIT_SQUARE)
    offsets_mm = rotate_points(unit_shape * np.array(roi.size_mm)[axes] / 2, angle_deg)
    return np.asarray(np.array(roi.centre_mm)[axes] + offsets_mm)


def trace_roi_outlines(result: Result, roi: Roi, slices_mm: SlicePoint) -> list[Array]:
    """Return (n, 2) points in mm for each of the result's planes, with a row of NaN between closed contours."""
    outlines, mask = [], None
    for plane_axes in list_plane_axes(result):
        if not is_shape_exact(roi, plane_axes):
            mask = compute_roi_mask(result, roi) if mask is None else mask
            plane_mask = extract_plane(result, mask, plane_axes, slices_mm)
            outlines.append(trace_outline(plane_mask, compute_extent_mm(result, plane_axes), is_smoothed=False))
        elif intersects_slice(roi, plane_axes, slices_mm):
            vertices_mm = compute_shape_vertices(roi, plane_axes)
            outlines.append(np.r_[vertices_mm, vertices_mm[:1]])
        else:
            outlines.append(np.empty((0, 2)))
    return outlines
