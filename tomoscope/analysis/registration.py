"""Registers two poses of one animal by the shape of its body.

The transform maps each horizontal section onto one of the other body: a rotation and a small strain about the
section's centroid, and an affine map of the height. The centroids follow the bending of the spine.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter, gaussian_filter1d, map_coordinates
from scipy.optimize import least_squares

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result

MAX_RESIDUAL_MM = 1.0  # a larger RMS distance between the registered surfaces means that they are different bodies

_AZIMUTHS_RAD = np.linspace(0, 2 * np.pi, 72, endpoint=False)
_DIRECTIONS = np.c_[np.cos(_AZIMUTHS_RAD), np.sin(_AZIMUTHS_RAD)]
_SECTION_STEP_MM = 1.0
_RAY_STEP_MM = 0.25
_SURFACE_SIGMA_MM = 0.7  # removes voxelisation artefacts
_AXIS_SIGMA_MM = 1.5
_MIN_SECTION_AREA_FRACTION = 0.15  # of the largest section
_MIN_OVERLAP_FRACTION = 0.6
_START_COUNT = 4
_OUTLIER_SCALE_MM = 0.3  # larger residuals, as over a tumour that has grown, have less than quadratic cost
# A Gaussian prior regularises underdetermined parameters. Its standard deviations, in parameter order: rotation
# (rad), z shift (mm), z strain, isotropic strain, and two shears.
_PRIOR_DEVIATIONS = np.array([2.0, 8.0, 0.04, 0.1, 0.1, 0.1])
_PRIOR_WEIGHT_MM = 0.02  # the RMS residual whose cost equals that of one standard deviation
_PARAMETER_LIMITS = np.array([np.inf, np.inf, 0.15, 0.25, 0.17, 0.17])
# If the mean squared residual varies less than this with the rotation, or with the z shift, the body is symmetric in
# it, as a cylinder is. That parameter is then fixed at zero, because voxel noise alone would determine it.
_MIN_CONTRAST_MM2 = 0.02
_FIXED_DEVIATION_FACTOR = 1e-4


@dataclass(frozen=True, eq=False)
class BodyOutline:
    """A body's surface as radii about the centroid of each horizontal section."""

    heights_mm: Array  # (sections,), evenly spaced
    centres_mm: Array  # (sections, 2): x and y
    radii_mm: Array  # (sections, azimuths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BodyOutline) and self._encode_arrays() == other._encode_arrays()

    def __hash__(self) -> int:
        return hash(self._encode_arrays())

    def _encode_arrays(self) -> bytes:
        return self.heights_mm.tobytes() + self.centres_mm.tobytes() + self.radii_mm.tobytes()

    @classmethod
    def from_result(cls, result: Result) -> Self | None:
        """Return None unless the result is a volume with a body mask that spans several sections."""
        if result.body is None or "z" not in result.axes:
            return None
        z_mm, y_mm, x_mm = result.axes_mm()
        areas = np.count_nonzero(result.body, axis=(1, 2))
        (planes,) = np.nonzero(areas > _MIN_SECTION_AREA_FRACTION * areas.max())
        planes = planes[:: max(round(_SECTION_STEP_MM / result.spacing_mm[0]), 1)]
        if len(planes) < 3:
            return None
        sections = result.body[planes].astype(np.float32)
        centres_mm = np.c_[sections.sum(1) @ x_mm, sections.sum(2) @ y_mm] / areas[planes, None]
        centres_mm = _smooth_axis(centres_mm, _AXIS_SIGMA_MM / (z_mm[planes[1]] - z_mm[planes[0]]))

        origin_mm, spacing_mm = np.array(result.origin_mm[1:]), np.array(result.spacing_mm[1:])
        sections = gaussian_filter(sections, (0, *(_SURFACE_SIGMA_MM / spacing_mm)), mode="constant")
        distances_mm = np.arange(_RAY_STEP_MM / 2, np.hypot(np.ptp(x_mm), np.ptp(y_mm)) / 2, _RAY_STEP_MM)
        offsets_mm = _DIRECTIONS[:, None, ::-1] * distances_mm[:, None]
        radii_mm = []
        for section, centre_mm in zip(sections, centres_mm, strict=True):
            indices = np.moveaxis((centre_mm[::-1] + offsets_mm - origin_mm) / spacing_mm, -1, 0)
            radii_mm.append(_RAY_STEP_MM * map_coordinates(section, indices, order=1, mode="grid-constant").sum(1))
        return cls(z_mm[planes], centres_mm, np.array(radii_mm, float))

    def interpolate_centres(self, heights_mm: Array) -> Array:
        return np.stack([np.interp(heights_mm, self.heights_mm, axis) for axis in self.centres_mm.T], -1)

    def interpolate_radii(self, heights_mm: Array, azimuths_rad: Array) -> Array:
        rows = np.interp(heights_mm, self.heights_mm, np.arange(len(self.heights_mm)))
        columns = azimuths_rad / (2 * np.pi) % 1 * len(_AZIMUTHS_RAD)
        wrapped_radii_mm = np.c_[self.radii_mm, self.radii_mm[:, :1]]
        return np.asarray(
            map_coordinates(wrapped_radii_mm, np.broadcast_arrays(rows, columns), order=1, mode="nearest")
        )

    def compute_overlap_weights(self, heights_mm: Array) -> Array:
        """Return 1 between the end sections, falling to 0 at the ends, whose shape the field of view may have cut."""
        margins_mm = np.minimum(heights_mm - self.heights_mm[0], self.heights_mm[-1] - heights_mm)
        return np.asarray((margins_mm / 2).clip(0, 1))


@dataclass(frozen=True, eq=False)
class BodyTransform:
    """Maps points of the `source` body to the same anatomical points of the `target` body."""

    source: BodyOutline
    target: BodyOutline
    matrix: Array  # (2, 2), applied to the offset from the section's centroid
    z_scale: float
    z_shift_mm: float
    rotation_deg: float
    residual_mm: float = 0.0  # the RMS radial distance between the registered surfaces

    def map_points(self, points_mm: Array) -> Array:
        """Map (..., 3) points, given as x, y and z."""
        heights_mm = self.z_scale * points_mm[..., 2] + self.z_shift_mm
        offsets_mm = points_mm[..., :2] - self.source.interpolate_centres(points_mm[..., 2])
        sections_mm = offsets_mm @ self.matrix.T + self.target.interpolate_centres(heights_mm)
        return np.concatenate([sections_mm, heights_mm[..., None]], -1)


@lru_cache(maxsize=512)  # the images of a series, and the ROIs of each, share one pair of bodies
def register_bodies(source: BodyOutline, target: BodyOutline) -> BodyTransform:
    """Fit the transform from `source` to `target`: an exhaustive search of rotation and z shift, then least squares."""
    mean_height_mm = float(source.heights_mm.mean())
    initial_guesses, is_symmetric = _search_poses(source, target)
    deviations = _PRIOR_DEVIATIONS * np.r_[np.where(is_symmetric, _FIXED_DEVIATION_FACTOR, 1), np.ones(4)]

    def build_transform(parameters: Array, residual_mm: float = 0.0) -> BodyTransform:
        angle_rad, shift_mm, z_strain, strain, shear_a, shear_b = map(float, parameters)
        rotation = np.array([[np.cos(angle_rad), -np.sin(angle_rad)], [np.sin(angle_rad), np.cos(angle_rad)]])
        matrix = np.exp(strain) * rotation @ np.array([[1 + shear_a, shear_b], [shear_b, 1 - shear_a]])
        z_shift_mm = shift_mm - z_strain * mean_height_mm
        return BodyTransform(
            source, target, matrix, 1 + z_strain, z_shift_mm, float(np.degrees(angle_rad)), residual_mm
        )

    def compute_distances(parameters: Array) -> tuple[Array, Array]:
        """Return the (sections, azimuths) radial distances between the surfaces, and weights that sum to 1."""
        transform = build_transform(parameters)
        heights_mm = transform.z_scale * source.heights_mm + transform.z_shift_mm
        x, y = transform.matrix @ _DIRECTIONS.T
        distances_mm = source.radii_mm * np.hypot(x, y) - target.interpolate_radii(
            heights_mm[:, None], np.arctan2(y, x)
        )
        weights = source.compute_overlap_weights(source.heights_mm) * target.compute_overlap_weights(heights_mm) + 1e-9
        return distances_mm, weights[:, None] / weights.sum() / len(_AZIMUTHS_RAD)

    def compute_residuals(parameters: Array) -> Array:
        distances_mm, weights = compute_distances(parameters)
        robust_mm = distances_mm / (1 + (distances_mm / _OUTLIER_SCALE_MM) ** 2) ** 0.25
        return np.concatenate([(robust_mm * np.sqrt(weights)).ravel(), _PRIOR_WEIGHT_MM * parameters / deviations])

    bounds = -_PARAMETER_LIMITS, _PARAMETER_LIMITS
    fits = [
        least_squares(compute_residuals, initial_guess, bounds=bounds, x_scale=deviations, ftol=1e-4)
        for initial_guess in initial_guesses
    ]
    parameters = min(fits, key=lambda fit: fit.cost).x
    distances_mm, weights = compute_distances(parameters)
    return build_transform(parameters, float(np.sqrt(np.sum(weights * distances_mm**2))))


def resample_volume(source: Result, volume: Array, points_mm: Array) -> Array:
    """Interpolate `volume`, on the grid of `source`, at (points, 3). Surface values are extrapolated outwards."""
    if source.body is not None:
        nearest_indices = distance_transform_edt(
            ~source.body, source.spacing_mm, return_distances=False, return_indices=True
        )
        volume = volume[tuple(nearest_indices)]
    indices = (points_mm[:, ::-1] - source.origin_mm) / source.spacing_mm
    return np.asarray(map_coordinates(volume.astype(np.float32), indices.T, order=1, mode="nearest"))


def _smooth_axis(centres_mm: Array, sigma: float) -> Array:
    """Smooth the deviation from a straight line, so that a tilt is preserved at the ends."""
    positions = np.arange(len(centres_mm))
    line_mm = np.polynomial.polynomial.polyval(positions, np.polynomial.polynomial.polyfit(positions, centres_mm, 1)).T
    return np.asarray(line_mm + gaussian_filter1d(centres_mm - line_mm, sigma, axis=0, mode="nearest"))


def _search_poses(source: BodyOutline, target: BodyOutline) -> tuple[list[Array], Array]:
    """Return initial guesses (the identity and the best local minima), and rotation and z shift symmetry flags."""
    min_overlap_mm = _MIN_OVERLAP_FRACTION * min(np.ptp(source.heights_mm), np.ptp(target.heights_mm))
    min_shift_mm = target.heights_mm[0] - source.heights_mm[-1] + min_overlap_mm
    max_shift_mm = target.heights_mm[-1] - source.heights_mm[0] - min_overlap_mm
    shifts_mm = np.arange(min_shift_mm, max_shift_mm + 0.5, 1.0)
    angles_rad = (_AZIMUTHS_RAD + np.pi) % (2 * np.pi) - np.pi
    rows = []
    for shift_mm in shifts_mm:
        heights_mm = source.heights_mm + shift_mm
        weights = target.compute_overlap_weights(heights_mm)[:, None] + 1e-9
        radii_mm = (source.radii_mm, target.interpolate_radii(heights_mm[:, None], _AZIMUTHS_RAD))
        source_signal, target_signal = (
            (radii - np.mean(weights * radii) / weights.mean()) * np.sqrt(weights) for radii in radii_mm
        )
        correlation = np.fft.irfft(np.sum(np.fft.rfft(source_signal).conj() * np.fft.rfft(target_signal), 0))
        rows.append(
            (np.sum(source_signal**2 + target_signal**2) - 2 * correlation) / weights.sum() / len(_AZIMUTHS_RAD)
        )
    mean_squares = np.array(rows)  # (shifts, angles)
    is_symmetric = np.array([np.ptp(mean_squares.min(axis)) for axis in (0, 1)]) < _MIN_CONTRAST_MM2
    prior = (angles_rad / _PRIOR_DEVIATIONS[0]) ** 2 + (shifts_mm[:, None] / _PRIOR_DEVIATIONS[1]) ** 2
    costs = mean_squares + _PRIOR_WEIGHT_MM**2 * prior
    best_costs, best_shifts_mm = np.min(costs, 0), shifts_mm[np.argmin(costs, 0)]
    (minima,) = np.nonzero((best_costs <= np.roll(best_costs, 1)) & (best_costs <= np.roll(best_costs, -1)))
    minima = minima[np.argsort(best_costs[minima])][: _START_COUNT - 1]
    poses = [(0, 0), *((angles_rad[index], best_shifts_mm[index]) for index in minima)]
    return [np.r_[np.where(is_symmetric, 0, pose), np.zeros(4)] for pose in poses], is_symmetric
