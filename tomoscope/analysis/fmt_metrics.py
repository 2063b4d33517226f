"""The MAP-PGAN paper's figures of merit, against known targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from tomoscope.core.arrays import Array
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.fmt.forward.phantoms import compute_half_extent_mm, compute_occupancy
from tomoscope.fmt.geometry.grid import VoxelGrid

MISS_PENALTY_MM = 3.0  # the position error assigned to an undetected target
_STEP_MM = 0.25


@dataclass(frozen=True)
class ImageScore:
    iou: float
    cnr: float
    errors_mm: Array  # for each target; MISS_PENALTY_MM if it is undetected
    false_targets: int


def score_image(
    image: Array, grid: VoxelGrid, targets: Sequence[SimulatedTarget], body: Array | None = None
) -> ImageScore:
    """Score a (z, y, x) `image`, thresholded at half of its maximum after linear interpolation to 0.25 mm.

    The connected components are assigned to `targets` by the Hungarian method. `body` masks the CNR's background.
    """
    centres_mm = np.array([target.centre_xyz_mm for target in targets])
    half_extents_mm = np.array([compute_half_extent_mm(target) for target in targets])
    foreground_points_mm = grid.convert_to_positions(np.argwhere(image > image.max() / 2))
    points_mm = np.r_[centres_mm - half_extents_mm, centres_mm + half_extents_mm, foreground_points_mm]
    fine_grid = VoxelGrid.from_bounds(points_mm.min(0) - grid.step_mm, points_mm.max(0) + grid.step_mm, _STEP_MM)
    offset = grid.convert_to_indices(fine_grid.convert_to_positions(np.zeros(3)))
    values = ndimage.affine_transform(image, np.full(3, _STEP_MM / grid.step_mm), offset, fine_grid.shape, order=1)
    detected_mask = (values >= values.max() / 2) & (values > 0)
    true_mask = _build_target_mask(targets, fine_grid)

    centroids_mm = fine_grid.convert_to_positions(_compute_component_centroids(values, detected_mask))
    distances_mm = np.linalg.norm(centres_mm[:, None] - centroids_mm, axis=2).clip(max=MISS_PENALTY_MM)
    errors_mm = np.full(len(targets), MISS_PENALTY_MM)
    target_indices, component_indices = linear_sum_assignment(distances_mm)
    errors_mm[target_indices] = distances_mm[target_indices, component_indices]
    return ImageScore(
        iou=np.count_nonzero(detected_mask & true_mask) / np.count_nonzero(detected_mask | true_mask),
        cnr=_compute_cnr(image, _build_target_mask(targets, grid), body),
        errors_mm=errors_mm,
        false_targets=int(len(centroids_mm) - (errors_mm < MISS_PENALTY_MM).sum()),
    )


def _compute_component_centroids(values: Array, mask: Array) -> Array:
    """Return the (components, 3) value-weighted centroids of the 26-connected components of `mask`, as indices."""
    labels, component_count = ndimage.label(mask, np.ones((3, 3, 3)))
    weights = values[mask]
    moments = [np.bincount(labels[mask], weights * indices, component_count + 1)[1:] for indices in np.nonzero(mask)]
    return np.asarray((np.array(moments) / np.bincount(labels[mask], weights, component_count + 1)[1:]).T)


def _build_target_mask(targets: Sequence[SimulatedTarget], grid: VoxelGrid) -> Array:
    mask = np.zeros(grid.shape, bool)
    for target in targets:
        slices, subgrid = grid.crop_around(np.array(target.centre_xyz_mm), compute_half_extent_mm(target))
        mask[slices] |= compute_occupancy(target, subgrid) >= 0.5
    return mask


def _compute_cnr(image: Array, target_mask: Array, body: Array | None) -> float:
    """Return the contrast-to-noise ratio of the paper's equation 11, with variances weighted by volume fraction."""
    target_values = image[target_mask]
    background_values = image[~target_mask if body is None else body & ~target_mask]
    if not target_values.size:
        return 0.0
    target_fraction = target_values.size / (target_values.size + background_values.size)
    variance = target_fraction * target_values.var() + (1 - target_fraction) * background_values.var()
    return float((target_values.mean() - background_values.mean()) / np.sqrt(variance + 1e-30))
