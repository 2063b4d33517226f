"""Compact inclusions in a mouse: tumours and implanted tubes."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from tomoscope.core.arrays import Array
from tomoscope.fmt.geometry.shape import Shape


@dataclass(frozen=True, eq=False)
class Lesion:
    """An ellipsoid, or a cylinder along the third row of `matrix`."""

    centre_mm: Array
    matrix: Array  # (3, 3): maps an offset from the centre into the unit ball or cylinder
    is_tube: bool = False

    @property
    def diameter_mm(self) -> float:
        """The diameter of the sphere of equal volume."""
        return float(2 * ((1.5 if self.is_tube else 1) / abs(np.linalg.det(self.matrix))) ** (1 / 3))

    def compute_fraction(self, points_mm: Array, voxel_mm: float) -> Array:
        """Return the fraction of the voxel about each of (points, 3) that the lesion fills."""
        fraction = np.zeros(len(points_mm), np.float32)
        nearby = np.arange(len(points_mm))
        for axis in (2, 1, 0):
            nearby = nearby[np.abs(points_mm[nearby, axis] - self.centre_mm[axis]) < self.diameter_mm + voxel_mm]
        offsets = (points_mm[nearby] - self.centre_mm) @ self.matrix.T
        if self.is_tube:
            norm = np.maximum(np.hypot(offsets[:, 0], offsets[:, 1]), np.abs(offsets[:, 2]))
        else:
            norm = np.linalg.norm(offsets, axis=1)
        fraction[nearby] = np.clip(0.5 + (1 - norm) * self.diameter_mm / 2 / voxel_mm, 0, 1)
        return fraction


def sample_ellipsoid(rng: np.random.Generator, centre_mm: Array, diameter_mm: float) -> Lesion:
    log_stretch = rng.normal(0, 0.1, 3)
    semi_axes_mm = diameter_mm / 2 * np.exp(log_stretch - log_stretch.mean())
    return Lesion(centre_mm, Rotation.random(random_state=rng).as_matrix() / semi_axes_mm[:, None])


def sample_internal_point(
    rng: np.random.Generator, trunk: Shape, height_range_mm: tuple[float, float], min_depth_mm: float
) -> Array:
    """Return a point at least `min_depth_mm` below the skin, or the deepest candidate in a thinner trunk."""
    candidate_count = 40
    angles_rad, radii = rng.uniform(0, 2 * np.pi, candidate_count), np.sqrt(rng.random(candidate_count))
    disc = radii[:, None] * np.c_[np.cos(angles_rad), np.sin(angles_rad)]
    points_mm = trunk.map_from_disc(disc, rng.uniform(*height_range_mm, candidate_count))
    return np.asarray(points_mm[np.minimum(trunk.compute_depth_mm(points_mm), min_depth_mm).argmax()])


def sample_deep_tumour(
    rng: np.random.Generator, trunk: Shape, height_range_mm: tuple[float, float], size_scale: float = 1.0
) -> Lesion:
    diameter_mm = size_scale * rng.uniform(3, 7.5)
    return sample_ellipsoid(rng, sample_internal_point(rng, trunk, height_range_mm, diameter_mm / 2), diameter_mm)


def sample_tube(
    rng: np.random.Generator, trunk: Shape, height_range_mm: tuple[float, float], size_scale: float = 1.0
) -> Lesion:
    radius_mm, half_length_mm = size_scale * rng.uniform([1, 1.5], [2.3, 3.5])
    centre_mm = sample_internal_point(rng, trunk, height_range_mm, radius_mm + 1)
    return Lesion(centre_mm, np.diag(1 / np.array([radius_mm, radius_mm, half_length_mm])), is_tube=True)
