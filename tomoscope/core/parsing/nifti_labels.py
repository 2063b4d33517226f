"""Reads a mask or label volume from a NIfTI file, and resamples it to cubic voxels."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tomoscope.core.arrays import Array

MAX_FILE_VOXELS, MAX_VOXELS = 2**30, 2**26
MAX_LABELS = 255
_MIN_STEP_MM, _MAX_STEP_MM = 0.3, 0.6
_MIN_EXTENT_MM, _MAX_THICKNESS_MM, _MAX_LENGTH_MM = 5, 100, 300
_MARGIN_VOXELS = 2
_MM_PER_UNIT = {"meter": 1000, "micron": 0.001}
_ROUNDING_TOLERANCE = 1e-3

# Cohesion is the fraction of adjacent voxel pairs with equal values. Noise lowers it everywhere, whereas blurred
# edges add many values that each have a low cohesion.
_MIN_OVERALL_COHESION, _MIN_MEDIAN_COHESION, _MIN_LABELS_FOR_MEDIAN = 0.6, 0.4, 16


class LabelGrid(NamedTuple):
    origin_xyz_mm: Array  # centre of the first voxel
    step_mm: float
    labels: Array  # the distinct labels in ascending order, from 0
    label_indices: Array  # (z, y, x) uint8 indices into `labels`


def read_label_grid(path: Path) -> LabelGrid:
    """Crop the volume to its non-zero voxels and resample it by nearest neighbour, or raise ValueError."""
    values, affine = _read_labels_and_affine(path)
    corners_mm = _find_bounding_corners_mm(path, values, affine)
    extent_mm = np.ptp(corners_mm, axis=0)
    file_step_mm = float(np.linalg.norm(affine[:3, :3], axis=0).min())
    # An integer multiple or fraction of the file's step avoids aliasing.
    upsampling = math.ceil(file_step_mm / _MAX_STEP_MM)
    step_mm = file_step_mm * math.ceil(_MIN_STEP_MM / file_step_mm) / upsampling
    counts_xyz = np.rint(extent_mm / step_mm) + 2 * _MARGIN_VOXELS
    is_plausible = _MIN_EXTENT_MM <= extent_mm.min() <= _MAX_THICKNESS_MM and extent_mm.max() <= _MAX_LENGTH_MM
    if not is_plausible or counts_xyz.prod() > MAX_VOXELS:
        raise ValueError(
            f"the body in {path} measures {' by '.join(f'{side:.3g}' for side in extent_mm)} mm, "
            "which is outside the range of a small animal: check the file's voxel size and unit"
        )
    origin_xyz_mm = corners_mm.mean(0) - step_mm * (counts_xyz - 1) / 2
    resampled_values = _resample_nearest(values, affine, origin_xyz_mm, step_mm, counts_xyz.astype(int))
    labels, label_indices = np.unique(resampled_values, return_inverse=True)
    if len(labels) > MAX_LABELS + 1 or not _is_piecewise_constant(label_indices, len(labels), upsampling):
        raise _build_intensity_image_error(path)
    return LabelGrid(origin_xyz_mm, step_mm, labels, label_indices.astype(np.uint8))


def _read_labels_and_affine(path: Path) -> tuple[Array, Array]:
    """Return the integer-valued (i, j, k) voxels, and the 4 x 4 matrix from their indices to world millimetres."""
    import nibabel  # slow to import, and only a sample with a volume needs it

    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        image: Any = nibabel.load(path)
        shape, unit = image.shape, image.header.get_xyzt_units()[0]
        is_volume = len(shape) >= 3 and math.prod(shape[3:]) == 1 and math.prod(shape) <= MAX_FILE_VOXELS
        values = np.asarray(image.dataobj).reshape(shape[:3]) if is_volume else None
    except Exception:  # nibabel propagates the exceptions of its decompressors and parsers
        raise ValueError(f"{path} is not a valid NIfTI file") from None
    if values is None or values.dtype.kind not in "uif":
        raise ValueError(f"{path} must hold one 3D volume of numbers, with at most {MAX_FILE_VOXELS:,} voxels")
    affine = np.diag([*[_MM_PER_UNIT.get(unit, 1)] * 3, 1]) @ image.affine
    if not np.isfinite(affine).all() or not np.linalg.det(affine):
        raise ValueError(f"{path} does not specify its voxel size")
    if values.dtype.kind == "f":
        is_quantised = image.get_data_dtype().kind in "ui"
        values = _round_labels(path, values, abs(image.dataobj.slope) if is_quantised else 0.0)
    if values.min() != 0:  # negative values, or air that is not 0
        raise _build_intensity_image_error(path)
    return values, affine


def _round_labels(path: Path, values: Array, quantisation_step: float) -> Array:
    """Round float labels to integers. Scaling by scl_slope moves each by up to half of `quantisation_step`."""
    values = np.nan_to_num(values, copy=False)
    rounded_values: Array = np.rint(values)
    if np.abs(values - rounded_values).max() <= quantisation_step / 2 + _ROUNDING_TOLERANCE and rounded_values.any():
        return rounded_values
    is_body = values > 0
    if values.min() == 0 and (values[is_body] == values.max()).all():  # a binary mask at an arbitrary scale
        return is_body.astype(np.uint8)
    raise _build_intensity_image_error(path)


def _find_bounding_corners_mm(path: Path, values: Array, affine: Array) -> Array:
    """Return the (8, 3) world coordinates of the corners of the non-zero voxels' bounding box."""
    occupied_indices = [np.flatnonzero(values.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    if not len(occupied_indices[0]):
        raise ValueError(f"{path} holds only zeros, and so no body")
    bounds = (np.array([indices[0] - 0.5, indices[-1] + 0.5]) for indices in occupied_indices)
    corner_indices = np.reshape(np.meshgrid(*bounds), (3, -1)).T
    return np.asarray(corner_indices @ affine[:3, :3].T + affine[:3, 3])


def _resample_nearest(values: Array, affine: Array, origin_xyz_mm: Array, step_mm: float, counts_xyz: Array) -> Array:
    """Return `values` on a (z, y, x) grid of cubic voxels, with 0 outside the file's extent."""
    from scipy.ndimage import affine_transform

    grid_to_world = np.eye(4)
    grid_to_world[:3] = np.c_[step_mm * np.eye(3)[::-1], origin_xyz_mm]
    grid_to_file = np.linalg.solve(affine, grid_to_world)
    return np.asarray(affine_transform(values, grid_to_file, 0, tuple(counts_xyz[::-1]), order=0, mode="grid-constant"))


def _is_piecewise_constant(label_indices: Array, label_count: int, offset: int) -> bool:
    """Distinguish labels from intensities by the cohesion of non-zero voxels `offset` apart along each axis."""
    pair_counts, equal_counts = np.zeros((2, label_count))
    for axis in range(3):
        planes = np.moveaxis(label_indices, axis, 0)
        leading_labels, trailing_labels = planes[:-offset], planes[offset:]
        pair_counts += np.bincount(leading_labels[trailing_labels > 0], minlength=label_count)
        equal_counts += np.bincount(leading_labels[leading_labels == trailing_labels], minlength=label_count)
    pair_counts, equal_counts = pair_counts[1:], equal_counts[1:]
    if equal_counts.sum() < _MIN_OVERALL_COHESION * pair_counts.sum():
        return False
    cohesions = equal_counts / np.maximum(pair_counts, 1)
    return label_count < _MIN_LABELS_FOR_MEDIAN or bool(np.median(cohesions) >= _MIN_MEDIAN_COHESION)


def _build_intensity_image_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} looks like an image of intensities, such as a raw CT, where a mask or label volume is expected: "
        f"0 outside the body, and up to {MAX_LABELS} positive integer labels in contiguous regions inside"
    )
