"""Builds ROIs from a freehand outline, a target or a label, and moves an ROI to another pose of its animal."""

from collections.abc import Sequence

import numpy as np

from tomoscope.analysis.registration import BodyTransform
from tomoscope.analysis.rois import MAX_VERTEX_COUNT, Plane, Roi, get_plane_axes, rotate_about_z
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.result import Result

_MIN_VERTEX_SPACING_MM = 0.05
_TARGET_MARGIN_MM = 1.5  # on each side, because a target's diameter is that of its core
_DECIMALS = 3


def create_freehand_roi(
    name: str,
    points_mm: Sequence[Sequence[float]] | Array,
    plane: Plane = "xy",
    range_mm: tuple[float, float] | None = None,
) -> Roi:
    """Return the polygon that a stroke encloses. A stroke with many points is resampled at equal distances."""
    points = np.asarray(points_mm, float).reshape(-1, 2)
    distances_mm = np.r_[0, np.hypot(*np.diff(points, axis=0).T).cumsum()]
    vertex_count = min(MAX_VERTEX_COUNT // 4, int(distances_mm[-1] / _MIN_VERTEX_SPACING_MM) + 1)
    if len(points) > vertex_count:
        samples_mm = np.linspace(0, distances_mm[-1], vertex_count)
        points = np.stack([np.interp(samples_mm, distances_mm, axis) for axis in points.T], -1)
    vertices_mm = points.round(_DECIMALS).tolist()
    return Roi(name=name, shape="polygon", vertices_mm=vertices_mm, plane=plane, range_mm=range_mm)


def create_target_roi(result: Result, target_index: int, name: str | None = None) -> Roi:
    """Return a sphere around `result.targets[target_index]`, with a margin."""
    if not 0 <= target_index < len(result.targets):
        raise InputError(f"target_index {target_index} is out of range: the result has {len(result.targets)} targets.")
    target = result.targets[target_index]
    return Roi(
        name=name or f"target {target_index + 1}",
        centre_mm=tuple(round(coordinate, _DECIMALS) for coordinate in target.centre_xyz_mm),
        size_mm=(round(target.diameter_mm + 2 * _TARGET_MARGIN_MM, _DECIMALS),) * 3,
    )


def create_label_roi(label: int, name: str | None = None) -> Roi:
    """Return the region that has `label` in the sample's CT volume."""
    return Roi(name=name or f"label {label}", shape="label", label=label)


def transform_roi(roi: Roi, transform: BodyTransform, default_height_mm: float) -> Roi:
    """Transform `roi` rigidly, mapping its centre with `transform`. Its size does not change.

    A shape that extends through every z is mapped with the body's section at `default_height_mm`.
    """
    if roi.shape in ("everything", "label"):
        return roi
    rotation_deg = round((roi.rotation_deg + transform.rotation_deg + 180) % 360 - 180, 1)
    if roi.shape != "polygon":
        centre_mm = transform.map_points(np.array([*roi.centre_mm, default_height_mm][:3]))
        transformed_mm = centre_mm[: len(roi.centre_mm)].round(_DECIMALS).tolist()
        is_circular = roi.shape != "box" and roi.size_mm[0] == roi.size_mm[1]
        return roi.copy_with(centre_mm=transformed_mm, rotation_deg=0 if is_circular else rotation_deg)

    *plane_axes, normal_axis = get_plane_axes(roi.plane)
    vertices_mm = np.array(roi.vertices_mm)
    centre_mm = np.array([0, 0, default_height_mm], float)  # in the polygon's rotated frame
    centre_mm[plane_axes] = vertices_mm.mean(0)
    if roi.range_mm:
        centre_mm[normal_axis] = np.mean(roi.range_mm)
    elif roi.plane != "xy":
        body_centre_mm = transform.source.interpolate_centres(centre_mm[2])
        centre_mm[normal_axis] = rotate_about_z(body_centre_mm[0], body_centre_mm[1], -roi.rotation_deg)[normal_axis]
    x, y, z = centre_mm
    x, y, z = transform.map_points(np.array([*rotate_about_z(x, y, roi.rotation_deg), z]))
    shift_mm = np.array([*rotate_about_z(x, y, -rotation_deg), z]) - centre_mm
    vertices_mm = vertices_mm + shift_mm[plane_axes]
    if roi.plane == "xy":  # the rotation is applied to the vertices, so that they remain stage coordinates
        vertices_mm, rotation_deg = np.stack(rotate_about_z(vertices_mm[:, 0], vertices_mm[:, 1], rotation_deg), -1), 0
    return roi.copy_with(
        vertices_mm=vertices_mm.round(_DECIMALS).tolist(),
        range_mm=roi.range_mm and (np.array(roi.range_mm) + shift_mm[normal_axis]).round(_DECIMALS).tolist(),
        rotation_deg=rotation_deg,
    )
