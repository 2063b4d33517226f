"""A smooth upright surface, represented as a stack of star-shaped horizontal contours."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array

AZIMUTHS = np.arange(120) * (2 * np.pi / 120)
DIRECTIONS = np.c_[np.cos(AZIMUTHS), np.sin(AZIMUTHS)]  # (azimuths, 2) unit vectors
MIN_THICKNESS_MM = 5.0  # a body is truncated where it is thinner
MAX_LIMB_THICKNESS_MM = 9.0  # thinner protrusions are removed
_PRISM_TOLERANCE_MM = 0.1  # above the noise of silhouettes, and far below the taper of an animal
_TANGENT_STRIDE = 5
_DEPTH_MAP_COLUMN_COUNT = 97


def interpolate_table(table: Array, rows: Array, columns: Array | None = None) -> Array:
    """Interpolate `table` linearly at fractional `rows`, or bilinearly at (`rows`, `columns`). Other axes remain."""
    lower_rows = np.minimum(rows.astype(int), len(table) - 2)
    trailing_axis_count = table.ndim - (1 if columns is None else 2)
    fractions = np.expand_dims(rows - lower_rows, tuple(range(rows.ndim, rows.ndim + trailing_axis_count)))
    if columns is None:
        lower_values, upper_values = table[lower_rows], table[lower_rows + 1]
    else:
        width = table.shape[1]
        flat_table = table.reshape(-1, *table.shape[2:])
        columns = np.minimum(columns, width - 1.000001)
        lower_values = interpolate_table(flat_table, lower_rows * width + columns)
        upper_values = interpolate_table(flat_table, (lower_rows + 1) * width + columns)
    values: Array = lower_values + fractions * (upper_values - lower_values)
    return values


def find_run(mask: Array, index: int) -> slice:
    """Return the run of consecutive true values of `mask` that contains `index`; empty if `mask[index]` is false."""
    if not mask[index]:
        return slice(0, 0)
    boundaries = np.r_[-1, np.flatnonzero(~mask), len(mask)]
    end_index = int(np.searchsorted(boundaries, index))
    return slice(int(boundaries[end_index - 1]) + 1, int(boundaries[end_index]))


@dataclass(frozen=True, eq=False)
class Shape:
    """Contours are evenly spaced from the flat bottom to the flat top. Shapes compare and hash by value."""

    bottom_mm: float
    top_mm: float
    centres_mm: Array  # (contours, 2)
    radii_mm: Array  # (contours, azimuths)

    @classmethod
    def from_support_function(cls, bottom_mm: float, top_mm: float, support_mm: Array) -> Self:
        """Build convex contours, centred on their Steiner points, from `support_mm`, (contours, azimuths)."""
        centres_mm = support_mm @ DIRECTIONS * (2 / len(AZIMUTHS))
        centred_support_mm = support_mm - centres_mm @ DIRECTIONS.T
        cosines = DIRECTIONS @ DIRECTIONS.T
        radii_mm = (centred_support_mm[:, None] / np.maximum(cosines, 1e-6)).min(-1)
        return cls(bottom_mm, top_mm, centres_mm, radii_mm)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _key(self) -> tuple[float, float, bytes, bytes]:
        return self.bottom_mm, self.top_mm, self.centres_mm.tobytes(), self.radii_mm.tobytes()

    @property
    def heights_mm(self) -> Array:
        return np.linspace(self.bottom_mm, self.top_mm, len(self.radii_mm))

    @cached_property
    def contours_mm(self) -> Array:
        """The (x, y) points of the contours, (contours, azimuths, 2)."""
        contours_mm: Array = self.centres_mm[:, None] + self.radii_mm[..., None] * DIRECTIONS
        return contours_mm

    @cached_property
    def support_mm(self) -> Array:
        """The support function of each contour about the z axis, (contours, azimuths)."""
        support_mm: Array = (self.contours_mm @ DIRECTIONS.T).max(1)
        return support_mm

    @property
    def bounds_mm(self) -> tuple[Array, Array]:
        return np.r_[self.contours_mm.min((0, 1)), self.bottom_mm], np.r_[self.contours_mm.max((0, 1)), self.top_mm]

    @cached_property
    def is_prismatic(self) -> bool:
        """Whether the cross-section is the same at every height, as in a machined or cast phantom."""
        return bool(self.support_mm.std(0).mean() < _PRISM_TOLERANCE_MM)

    def map_from_disc(self, disc_points: Array, height_mm: Array) -> Array:
        """Map points of the unit disc, (..., 2), radially onto the cross-section at `height_mm`, (..., 3)."""
        rows = self._compute_contour_indices(height_mm)
        radii_mm = interpolate_table(self._wall_table[..., 0], rows, _compute_azimuth_indices(disc_points))
        xy_mm = interpolate_table(self.centres_mm, rows) + disc_points * radii_mm[..., None]
        return np.concatenate([xy_mm, np.broadcast_to(height_mm, radii_mm.shape)[..., None]], -1)

    def map_to_disc(self, points: Array) -> Array:
        """Invert `map_from_disc`: map `points`, (..., 3), to the unit disc, (..., 2)."""
        rows = self._compute_contour_indices(points[..., 2])
        offsets_mm = points[..., :2] - interpolate_table(self.centres_mm, rows)
        radii_mm = interpolate_table(self._wall_table[..., 0], rows, _compute_azimuth_indices(offsets_mm))
        disc_points: Array = offsets_mm / radii_mm[..., None]
        return disc_points

    def project_to_wall(self, points: Array) -> tuple[Array, Array]:
        """Return each point's first-order depth inside the side wall, in mm, and the outward normal, (..., 3)."""
        rows = self._compute_contour_indices(points[..., 2])
        offsets_mm = points[..., :2] - interpolate_table(self.centres_mm, rows)
        wall = interpolate_table(self._wall_table, rows, _compute_azimuth_indices(offsets_mm))
        radii_mm, cosines, normals = wall[..., 0], wall[..., 1], wall[..., 2:]
        return (radii_mm - np.linalg.norm(offsets_mm, axis=-1)) * cosines, normals

    def compute_depth_mm(self, points: Array) -> Array:
        """Return each point's signed distance to the surface: positive inside.

        Far from the wall the radial estimate is too large, so the distance to the supporting lines bounds it.
        """
        height_mm = points[..., 2]
        support_mm = interpolate_table(self.support_mm[:, ::_TANGENT_STRIDE], self._compute_contour_indices(height_mm))
        hull_depth_mm = (support_mm - points[..., :2] @ DIRECTIONS[::_TANGENT_STRIDE].T).min(-1)
        wall_depth_mm, _ = self.project_to_wall(points)
        end_depth_mm = np.minimum(height_mm - self.bottom_mm, self.top_mm - height_mm)
        depth_mm: Array = np.minimum(np.minimum(wall_depth_mm, hull_depth_mm), end_depth_mm)
        return depth_mm

    def compute_edges_mm(self, azimuth_rad: float, height_mm: Array) -> tuple[Array, Array]:
        """Return the minimum and maximum lateral offset of the silhouette from `azimuth_rad`, at each height."""
        across_mm = self.contours_mm @ _build_view_basis(azimuth_rad)[1]
        rows = self._compute_contour_indices(height_mm)
        return interpolate_table(across_mm.min(1), rows), interpolate_table(across_mm.max(1), rows)

    def intersect_rays(self, azimuth_rad: float, across_mm: Array, height_mm: Array) -> tuple[Array, Array]:
        """Return the first intersections of horizontal rays, (..., 3), and the cosines of incidence, as `Body` does."""
        across_mm, height_mm = np.broadcast_arrays(across_mm, height_mm)
        left_mm, right_mm = self.compute_edges_mm(azimuth_rad, height_mm)
        is_within_height = (height_mm >= self.bottom_mm) & (height_mm <= self.top_mm)
        is_hit = (across_mm > left_mm) & (across_mm < right_mm) & is_within_height
        across_mm, height_mm = across_mm[is_hit], height_mm[is_hit]
        fractions = (across_mm - left_mm[is_hit]) / (right_mm - left_mm)[is_hit]
        columns = np.arccos((1 - 2 * fractions).clip(-1, 1)) / np.pi * (_DEPTH_MAP_COLUMN_COUNT - 1)
        rows = self._compute_contour_indices(height_mm)
        along_mm, hit_cosines = interpolate_table(self._render_depth_map(azimuth_rad), rows, columns).T
        points = np.full((*is_hit.shape, 3), np.nan)
        points[is_hit] = np.c_[np.c_[along_mm, across_mm] @ _build_view_basis(azimuth_rad), height_mm]
        cosines = np.full(is_hit.shape, np.nan)
        cosines[is_hit] = np.maximum(hit_cosines, 1e-6)
        return points, cosines

    def _render_depth_map(self, azimuth_rad: float) -> Array:
        """Return the visible wall's coordinate towards the viewer and its cosine of incidence, (contours, columns, 2).

        The columns are Chebyshev nodes between the silhouette's edges.
        """
        basis = _build_view_basis(azimuth_rad)
        along_mm, across_mm = np.moveaxis(self.contours_mm @ basis.T, -1, 0)
        cosines = self._wall_table[:, :-1, 2:4] @ basis[0]
        fractions = (1 - np.cos(np.linspace(0, np.pi, _DEPTH_MAP_COLUMN_COUNT))) / 2
        depth_map = np.empty((len(along_mm), _DEPTH_MAP_COLUMN_COUNT, 2))
        for row, offsets_mm in enumerate(across_mm):
            start = offsets_mm.argmin()
            front_count = (offsets_mm.argmax() - start) % len(AZIMUTHS) + 1
            front_indices = (start + np.arange(front_count)) % len(AZIMUTHS)
            visible_indices = front_indices[
                _compute_visibility(offsets_mm[front_indices], along_mm[row, front_indices])
            ]
            columns_mm = offsets_mm.min() + np.ptp(offsets_mm) * fractions
            depth_map[row, :, 0] = np.interp(columns_mm, offsets_mm[visible_indices], along_mm[row, visible_indices])
            depth_map[row, :, 1] = np.interp(columns_mm, offsets_mm[visible_indices], cosines[row, visible_indices])
        return depth_map

    def _compute_contour_indices(self, height_mm: Array) -> Array:
        fractions = np.clip((height_mm - self.bottom_mm) / (self.top_mm - self.bottom_mm), 0, 1)
        return np.asarray(fractions * (len(self.radii_mm) - 1))

    @cached_property
    def _wall_table(self) -> Array:
        """The radius, the normal's radial component and the normal, (contours, azimuths + 1, 5), wrapped in azimuth."""
        heights_mm = np.broadcast_to(self.heights_mm[:, None], self.radii_mm.shape)
        points = np.dstack([self.contours_mm, heights_mm])
        normals = np.cross(np.roll(points, -1, 1) - np.roll(points, 1, 1), np.gradient(points, axis=0))
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        table = np.dstack([self.radii_mm, (normals[..., :2] * DIRECTIONS).sum(-1), normals])
        return np.concatenate([table, table[:, :1]], 1)


def _compute_azimuth_indices(vectors: Array) -> Array:
    """Return the fractional index into `AZIMUTHS` of each of `vectors`, (..., 2)."""
    return np.asarray(np.arctan2(vectors[..., 1], vectors[..., 0]) / (2 * np.pi) % 1 * len(AZIMUTHS))


def _build_view_basis(azimuth_rad: float) -> Array:
    """Return a (2, 2) matrix whose rows are the unit vectors towards the viewer and across the view."""
    cos, sin = np.cos(azimuth_rad), np.sin(azimuth_rad)
    return np.array([[cos, sin], [-sin, cos]])


def _compute_visibility(across_mm: Array, along_mm: Array) -> Array:
    """Return a mask of the unoccluded points on a contour's front, by a horizon scan from the nearest point."""
    nearest_index = along_mm.argmax()
    left_offsets_mm, right_offsets_mm = across_mm[nearest_index::-1], across_mm[nearest_index:]
    is_left_visible = left_offsets_mm <= np.minimum.accumulate(left_offsets_mm)
    is_right_visible = right_offsets_mm >= np.maximum.accumulate(right_offsets_mm)
    return np.concatenate([is_left_visible[:0:-1], is_right_visible])
