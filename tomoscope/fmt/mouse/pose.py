"""Changes to one mouse between scans: added tumours, and a new pose on the stage."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.fmt.geometry.registration import Placement
from tomoscope.fmt.geometry.shape import Shape, interpolate_table
from tomoscope.fmt.mouse.anatomy import Anatomy, stretch_skin
from tomoscope.fmt.mouse.lesions import Lesion

_MAX_ROTATION_DEG = 40.0
_SHIFT_SD_MM = (0.8, 0.8, 1.2)
_BEND_SD_MM = 0.8  # of the lean and of the curvature, as displacements at _BEND_LENGTH_MM from the pivot
_BEND_LENGTH_MM = 20.0


def add_tumours(anatomy: Anatomy, tumours: tuple[Lesion, ...]) -> Anatomy:
    """Return `anatomy` with `tumours` in place of its own. They displace organs, and stretch the skin over them."""
    return replace(anatomy, shape=stretch_skin(anatomy.trunk, tumours), subcutaneous_tumours=tumours)


@dataclass(frozen=True)
class PoseChange:
    """A rigid transform, followed by a horizontal displacement that is quadratic in z. It preserves volumes."""

    placement: Placement = Placement()  # noqa: RUF009 - it is immutable
    pivot_height_mm: float = 0.0
    bend_mm: tuple[tuple[float, ...], ...] = ((0.0, 0.0), (0.0, 0.0))  # (lean and curvature, x and y)

    @classmethod
    def from_rng(cls, rng: np.random.Generator, pivot_height_mm: float) -> Self:
        rotation_deg = rng.uniform(-_MAX_ROTATION_DEG, _MAX_ROTATION_DEG)
        placement = Placement(rotation_deg, tuple(rng.normal(0, _SHIFT_SD_MM).tolist()))
        return cls(placement, pivot_height_mm, tuple(map(tuple, rng.normal(0, _BEND_SD_MM, (2, 2)).tolist())))

    def transform_points(self, points_mm: Array) -> Array:
        """Map (..., 3) points from the original pose to the new one."""
        moved_mm = points_mm @ self.placement.rotation_matrix.T + self.placement.shift_mm
        return np.asarray(moved_mm + self._compute_bend_mm(moved_mm[..., 2]))

    def invert_points(self, points_mm: Array) -> Array:
        """Map (..., 3) points from the new pose to the original one."""
        straight_mm = points_mm - self._compute_bend_mm(points_mm[..., 2])
        return np.asarray((straight_mm - self.placement.shift_mm) @ self.placement.rotation_matrix)

    def transform_shape(self, shape: Shape) -> Shape:
        moved = self.placement.transform_shape(shape)
        return replace(moved, centres_mm=moved.centres_mm + self._compute_bend_mm(moved.heights_mm)[:, :2])

    def _compute_bend_mm(self, heights_mm: Array) -> Array:
        powers = ((heights_mm[..., None] - self.pivot_height_mm) / _BEND_LENGTH_MM) ** np.array([1, 2])
        return np.asarray(powers @ np.c_[self.bend_mm, np.zeros(2)])


def crop_shape(shape: Shape, bottom_mm: float, top_mm: float) -> Shape:
    """Return the part of `shape` between two heights."""
    bottom_mm, top_mm = max(bottom_mm, shape.bottom_mm), min(top_mm, shape.top_mm)
    heights_mm = np.linspace(bottom_mm, top_mm, round(top_mm - bottom_mm) + 1)
    rows = np.interp(heights_mm, shape.heights_mm, np.arange(len(shape.radii_mm)))
    return Shape(bottom_mm, top_mm, interpolate_table(shape.centres_mm, rows), interpolate_table(shape.radii_mm, rows))
