"""Segments and measures separate targets in a volume."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from tomoscope.core.arrays import Array
from tomoscope.core.result import Target
from tomoscope.fmt.geometry.grid import VoxelGrid

_NEIGHBOURHOOD_MM = 2.0


def segment_targets(image: Array, grid: VoxelGrid, min_peak_fraction: float) -> list[Array]:
    """Return the flat indices of each target's voxels in the (z, y, x) `image`.

    A target's core is a connected region above half of its local maximum, and that maximum is at least
    `min_peak_fraction` of the global one. Lower-intensity voxels within 2 mm are assigned to the nearest core.
    """
    if not image.max() > 0:
        return []
    min_peak = min_peak_fraction * image.max()
    is_foreground = image > min_peak / 8
    bounding_box = ndimage.find_objects(is_foreground.view(np.uint8))[0]
    cropped_image = image[bounding_box]
    radius_voxels = _NEIGHBOURHOOD_MM / grid.step_mm
    local_maxima = ndimage.maximum_filter(cropped_image, 2 * round(radius_voxels) + 1)
    labels, label_count = ndimage.label(cropped_image >= np.maximum(local_maxima, min_peak) / 2, np.ones((3, 3, 3)))
    peak_labels = labels[(cropped_image == local_maxima) & (local_maxima >= min_peak)]
    core_voxels = np.argwhere(np.isin(np.arange(label_count + 1), peak_labels)[labels])

    foreground_voxels = np.argwhere(is_foreground[bounding_box])
    distances, nearest_cores = KDTree(core_voxels).query(foreground_voxels, distance_upper_bound=radius_voxels)
    is_assigned = np.isfinite(distances)
    assigned_labels = labels[tuple(core_voxels[nearest_cores[is_assigned]].T)]
    assigned_voxels = foreground_voxels[is_assigned] + [axis_slice.start for axis_slice in bounding_box]
    flat_indices = np.ravel_multi_index(tuple(assigned_voxels.T), image.shape)
    return [flat_indices[assigned_labels == label] for label in np.unique(assigned_labels)]


def measure_target(image: Array, grid: VoxelGrid, voxels: Array) -> Target:
    """Return the centroid, half-maximum diameter and integrated yield of the flat indices `voxels` of `image`."""
    values = image.flat[voxels].astype(float)
    weights = np.maximum(values - values.max() / 5, 0)
    centre_mm = grid.convert_to_positions(np.average(np.unravel_index(voxels, image.shape), 1, weights))
    volume_mm3 = np.count_nonzero(values >= values.max() / 2) * grid.step_mm**3
    return Target(
        centre_xyz_mm=tuple(centre_mm),
        diameter_mm=np.cbrt(6 / np.pi * volume_mm3),
        amount_mm2=values.sum() * grid.step_mm**3,
    )
