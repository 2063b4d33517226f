"""Detector arrays: their geometry, inferred from element positions, and interpolation between elements."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tomoscope.core.arrays import Array

FULL_VIEW_PITCH_DEG = 1.5  # a ring or arc with a larger pitch is sparse
_DENSE_PITCH_DEG = 360 / 512
_FLATNESS_TOLERANCE = 0.02  # relative to the array's extent
_CIRCLE_TOLERANCE = 0.05  # relative to the radius
_LINE_TOLERANCE = 0.01


def build_paper_ring() -> Array:
    """Return the PA-GAN paper's ring, (512, 3) in mm: two arcs of radius 40.73 mm, by increasing azimuth."""
    upper_arc_deg = np.linspace(3.838, 176.162, 256)
    return build_circle_positions(np.radians(np.r_[upper_arc_deg, upper_arc_deg + 180]), 40.73)


def build_circle_positions(azimuth_rad: Array, radius_mm: float | Array) -> Array:
    """Return positions, (elements, 3) in mm, around the origin in the plane z = 0."""
    return np.stack([radius_mm * np.cos(azimuth_rad), radius_mm * np.sin(azimuth_rad), 0 * azimuth_rad], axis=1)


def select_element_indices(available_count: int, requested_count: int) -> Array:
    """Return the indices of `requested_count` evenly spaced elements out of `available_count`, starting at 0."""
    return np.arange(requested_count) * available_count // requested_count


def transform_to_image_plane(positions_mm: Array) -> tuple[Array, str]:
    """Return the positions as (image x, image y, distance from the image plane), and the names of the image's axes.

    A planar array is imaged in its own plane, a linear one along z, and any other in the plane z = 0.
    """
    extents_mm = np.ptp(positions_mm, axis=0)
    is_flat = extents_mm <= _FLATNESS_TOLERANCE * extents_mm.max()
    is_flat_in_x, is_flat_in_y, _ = is_flat
    axes = "xyz"
    if is_flat_in_x != is_flat_in_y:
        axes = "xzy" if is_flat_in_y else "yzx"
    permuted_mm = positions_mm[:, ["xyz".index(axis) for axis in axes]]
    if is_flat.any():
        permuted_mm[:, 2] -= permuted_mm[:, 2].mean()
    return permuted_mm, axes[:2]


@dataclass(frozen=True, eq=False)
class DetectorArray:
    """Elements on a ring, an arc or a line, in any order."""

    positions_mm: Array  # (elements, 3), in image-plane coordinates

    def __len__(self) -> int:
        return len(self.positions_mm)

    @cached_property
    def circle(self) -> tuple[Array, float] | None:
        """The centre and radius in mm from an algebraic (Kasa) fit, or None if the elements are not on a circle."""
        centroid = self.positions_mm[:, :2].mean(axis=0)
        offsets = self.positions_mm[:, :2] - centroid
        design = np.c_[2 * offsets, np.ones(len(offsets))]
        coefficients, _, rank, _ = np.linalg.lstsq(design, (offsets**2).sum(axis=1), rcond=1e-3)
        radii = np.hypot(*(offsets - coefficients[:2]).T)
        if rank < 3 or np.hypot(radii.std(), self.positions_mm[:, 2].std()) > _CIRCLE_TOLERANCE * radii.mean():
            return None
        return centroid + coefficients[:2], float(radii.mean())

    @cached_property
    def is_linear(self) -> bool:
        singular_values = np.linalg.svd(self.positions_mm - self.positions_mm.mean(axis=0), compute_uv=False)
        return len(self) > 2 and bool(singular_values[1] < _LINE_TOLERANCE * singular_values[0])

    @cached_property
    def _parametrisation(self) -> tuple[Array, bool]:
        """Each element's coordinate along the array, and whether the array is closed."""
        if self.circle is None:
            if not self.is_linear:
                return np.arange(len(self), dtype=float), False
            offsets = self.positions_mm - self.positions_mm.mean(axis=0)
            return offsets @ np.linalg.svd(offsets, full_matrices=False).Vh[0], False
        x, y = (self.positions_mm[:, :2] - self.circle[0]).T
        azimuths_deg = np.degrees(np.arctan2(y, x))
        sorted_deg = np.sort(azimuths_deg)
        gaps_deg = np.diff(sorted_deg, prepend=sorted_deg[-1] - 360)
        second_gap_deg, largest_gap_deg = np.sort(gaps_deg)[-2:]
        start_deg = sorted_deg[gaps_deg.argmax()]
        is_closed = bool(largest_gap_deg < max(1.8 * second_gap_deg, 20))
        return start_deg + (azimuths_deg - start_deg) % 360, is_closed

    @property
    def coordinates(self) -> Array:
        """Each element's coordinate: the unwrapped azimuth in degrees on a circle, mm on a line, else its index."""
        return self._parametrisation[0]

    @property
    def is_closed(self) -> bool:
        """Whether the elements form a full ring, with no gap much larger than the others."""
        return self._parametrisation[1]

    @property
    def coverage_deg(self) -> float:
        if self.circle is None:
            return 0.0
        return 360.0 if self.is_closed else float(np.ptp(self.coordinates))

    @property
    def pitch_deg(self) -> float:
        gap_count = len(self) if self.is_closed else len(self) - 1
        return self.coverage_deg / max(gap_count, 1)

    def compute_visibility_weights(self) -> Array:
        """Return the back-projected amplitude of the edges that face each element, (elements,), relative to a ring.

        An arc observes some edge orientations from both sides and the others from one side.
        """
        if self.is_closed or self.circle is None:
            return np.ones(len(self))
        centre_deg = (self.coordinates.min() + self.coordinates.max()) / 2
        overlap_deg = np.abs(self.coordinates - centre_deg) - (180 - self.coverage_deg / 2)
        return np.asarray((1.5 + 0.5 * np.tanh(overlap_deg / 15)) * 180 / self.coverage_deg)

    def add_virtual_elements(self) -> DetectorArray:
        """Return these elements, followed by the virtual elements that a dense array would have between them."""
        if self.circle is None:
            return self
        centre_mm, _ = self.circle
        knots_deg = np.sort(self.coordinates)
        if self.is_closed:
            knots_deg = np.r_[knots_deg, knots_deg[0] + 360]
        division_counts = np.maximum(np.rint(np.diff(knots_deg) / _DENSE_PITCH_DEG), 1).astype(int)
        virtual_deg = np.concatenate(
            [
                np.linspace(knots_deg[gap], knots_deg[gap + 1], count + 1)[1:-1]
                for gap, count in enumerate(division_counts)
            ]
        )
        radii_mm = np.hypot(*(self.positions_mm[:, :2] - centre_mm).T)
        virtual_radii_mm = np.interp(virtual_deg, self.coordinates, radii_mm, period=360)
        virtual_mm = build_circle_positions(np.radians(virtual_deg), virtual_radii_mm) + np.r_[centre_mm, 0]
        return DetectorArray(np.r_[self.positions_mm, virtual_mm])

    def build_interpolation_matrix(self, measured_indices: Array) -> Array:
        """Return the matrix, (elements, measured elements), for linear interpolation along the array."""
        columns = np.argsort(self.coordinates[measured_indices])
        knots = self.coordinates[measured_indices][columns]
        if self.is_closed:
            knots = np.r_[knots[-1] - 360, knots, knots[0] + 360]
            columns = np.r_[columns[-1], columns, columns[0]]
        positions = np.interp(self.coordinates, knots, np.arange(len(knots)))
        lower_knots = positions.astype(int)
        upper_knots = np.minimum(lower_knots + 1, len(knots) - 1)
        fractions = positions - lower_knots
        rows = np.arange(len(self))
        matrix = np.zeros((len(self), len(measured_indices)), np.float32)
        matrix[rows, columns[lower_knots]] = 1 - fractions
        matrix[rows, columns[upper_knots]] += fractions
        matrix[measured_indices] = np.eye(len(measured_indices))
        return matrix
