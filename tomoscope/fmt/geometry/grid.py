"""A regular grid of cubic voxels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array

_ROUNDING_TOLERANCE = 1e-6  # in voxels


@dataclass(frozen=True)
class VoxelGrid:
    """Volumes, `origin_mm` and `shape` are ordered (z, y, x). Points are ordered (x, y, z)."""

    origin_mm: tuple[float, ...]  # centre of the first voxel
    step_mm: float
    shape: tuple[int, ...]

    @classmethod
    def from_bounds(cls, low_xyz_mm: Array, high_xyz_mm: Array, step_mm: float) -> Self:
        """Return the smallest grid that contains a box, with voxel faces on multiples of `step_mm`."""
        start = np.floor(np.asarray(low_xyz_mm)[::-1] / step_mm + _ROUNDING_TOLERANCE)
        stop = np.ceil(np.asarray(high_xyz_mm)[::-1] / step_mm - _ROUNDING_TOLERANCE)
        origin_mm = (start + 0.5) * step_mm
        shape = (stop - start).astype(int)
        return cls(tuple(origin_mm.tolist()), step_mm, tuple(shape.tolist()))

    def refine_twofold(self) -> Self:
        """Return the grid with the same bounds and half the voxel size."""
        origin_mm = tuple(coordinate - self.step_mm / 4 for coordinate in self.origin_mm)
        return type(self)(origin_mm, self.step_mm / 2, tuple(2 * size for size in self.shape))

    def compute_axes(self) -> list[Array]:
        """Return the voxel centres along z, y and x, in mm."""
        return [start + self.step_mm * np.arange(size) for start, size in zip(self.origin_mm, self.shape, strict=True)]

    def compute_points(self) -> Array:
        """Return the voxel centres, (z, y, x, 3), in mm."""
        return np.stack(np.meshgrid(*self.compute_axes(), indexing="ij")[::-1], -1)

    def convert_to_indices(self, points_mm: Array) -> Array:
        """Convert (x, y, z) points, (..., 3), to fractional (z, y, x) indices."""
        indices: Array = (np.asarray(points_mm)[..., ::-1] - np.array(self.origin_mm)) / self.step_mm
        return indices

    def convert_to_positions(self, indices: Array) -> Array:
        """Convert fractional (z, y, x) indices, (..., 3), to (x, y, z) points in mm."""
        points_mm: Array = (np.asarray(indices) * self.step_mm + np.array(self.origin_mm))[..., ::-1]
        return points_mm

    def crop_around(self, centre_mm: Array, half_extent_mm: Array | float) -> tuple[tuple[slice, ...], Self]:
        """Return the slices and the subgrid that cover `centre_mm` +- `half_extent_mm`, clipped to this grid."""
        low_index = np.floor(self.convert_to_indices(np.subtract(centre_mm, half_extent_mm)))
        high_index = np.ceil(self.convert_to_indices(np.add(centre_mm, half_extent_mm)))
        start = np.clip(low_index, 0, self.shape).astype(int)
        stop = np.clip(high_index + 1, start, self.shape).astype(int)
        origin_mm = tuple(self.convert_to_positions(start)[::-1].tolist())
        subgrid = type(self)(origin_mm, self.step_mm, tuple((stop - start).tolist()))
        return tuple(slice(*bounds) for bounds in zip(start, stop, strict=True)), subgrid


def upsample_volume(volume: Array, factor: int) -> Array:
    """Upsample a (z, y, x) volume by `factor` along each axis, with nearest-neighbour interpolation."""
    return volume.repeat(factor, 2).repeat(factor, 1).repeat(factor, 0)


def sum_pool_volume(volume: Array, factor: int) -> Array:
    """Downsample a (z, y, x) volume by summing over cubes of `factor` voxels a side."""
    depth, height, width = np.array(volume.shape) // factor
    sums: Array = volume.reshape(depth, factor, height, factor, width, factor).sum(1).sum(2).sum(3)
    return sums
