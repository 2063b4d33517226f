"""Surface extraction from a mask or label volume, and its rigid registration to the stage."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.ndimage import binary_fill_holes, distance_transform_edt, gaussian_filter, label, map_coordinates
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.volume import Voxels
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import (
    AZIMUTHS,
    DIRECTIONS,
    MAX_LIMB_THICKNESS_MM,
    MIN_THICKNESS_MM,
    Shape,
    find_run,
    interpolate_table,
)

# The rotations about x and then y that bring each axis to +z.
_UPRIGHT_ANGLES_DEG = {"+z": (0, 0), "-z": (180, 0), "+y": (90, 0), "-y": (-90, 0), "+x": (0, -90), "-x": (0, 90)}
_SMOOTHING_SIGMA_MM = 0.5
_LABEL_VOXEL_MM = 0.5
_MAX_DIAMETER_MM = 80
_MIN_OVERLAP_FRACTION = 0.8
_REGISTRATION_START_COUNT = 6
_RAY_STEP_VOXELS = 0.5


@dataclass(frozen=True)
class Placement:
    """The rigid transform from an upright volume to the stage: a rotation about z, then a translation."""

    rotation_deg: float = 0.0
    shift_mm: tuple[float, ...] = (0.0, 0.0, 0.0)

    @property
    def rotation_matrix(self) -> Array:
        return np.asarray(Rotation.from_euler("z", self.rotation_deg, degrees=True).as_matrix())

    def transform_shape(self, shape: Shape) -> Shape:
        source_azimuths = AZIMUTHS - np.radians(self.rotation_deg)
        radii_mm = np.array([np.interp(source_azimuths, AZIMUTHS, radii, period=2 * np.pi) for radii in shape.radii_mm])
        centres_mm = shape.centres_mm @ self.rotation_matrix[:2, :2].T + self.shift_mm[:2]
        return Shape(shape.bottom_mm + self.shift_mm[2], shape.top_mm + self.shift_mm[2], centres_mm, radii_mm)


@lru_cache(maxsize=4)
def extract_trunk_shape(voxels: Voxels, up_axis: str) -> Shape:
    """Return the surface of the largest connected component, without its limbs and thin ends, with `up_axis` as +z."""
    grid, labels = _rotate_upright(voxels, up_axis)
    components = label(np.array([binary_fill_holes(plane) for plane in labels > 0]))[0]
    mask = components == 1 + np.bincount(components.ravel())[1:].argmax()
    diameters_mm = 2 * grid.step_mm * np.sqrt(mask.sum((1, 2)) / np.pi)
    run = find_run(diameters_mm >= MIN_THICKNESS_MM, int(diameters_mm.argmax()))
    height_mm = (run.stop - run.start) * grid.step_mm
    if height_mm < MIN_THICKNESS_MM or diameters_mm.max() > _MAX_DIAMETER_MM:
        raise InputError(
            f"With {up_axis} as its upward axis, the volume's body is {diameters_mm.max():.0f} mm across and "
            f"{height_mm:.0f} mm tall; the limits are {MIN_THICKNESS_MM:g} and {_MAX_DIAMETER_MM} mm."
        )
    trunk, plane_centres = zip(*(_remove_limbs(plane, grid.step_mm) for plane in mask[run]), strict=True)
    bottom_mm, top_mm = (grid.origin_mm[0] + grid.step_mm * (index - 0.5) for index in (run.start, run.stop))
    plane_indices = (np.linspace(0, len(trunk), round(top_mm - bottom_mm) + 1) - 0.5).clip(0, len(trunk) - 1)
    sigma = _SMOOTHING_SIGMA_MM / grid.step_mm
    centres = interpolate_table(gaussian_filter(plane_centres, (4 * sigma, 0), mode="nearest"), plane_indices)
    planes = interpolate_table(gaussian_filter(np.array(trunk, np.float32), sigma, mode="nearest"), plane_indices)
    radii = np.array([_measure_radii(plane, centre) for plane, centre in zip(planes, centres, strict=True)])
    radii_mm = gaussian_filter(np.maximum(radii * grid.step_mm, 1), (0, 1), mode="wrap")
    centres_mm = (centres * grid.step_mm + grid.origin_mm[1:])[:, ::-1]
    return Shape(bottom_mm, top_mm, centres_mm, radii_mm)


def resample_labels(voxels: Voxels, up_axis: str, placement: Placement, shape: Shape) -> tuple[VoxelGrid, Array]:
    """Return a stage grid around the registered `shape`, and its (z, y, x) volume of indices into `voxels.labels`."""
    upright_grid, labels = _rotate_upright(voxels, up_axis)
    grid = VoxelGrid.from_bounds(*shape.bounds_mm, _LABEL_VOXEL_MM)
    indices = upright_grid.convert_to_indices((grid.compute_points() - placement.shift_mm) @ placement.rotation_matrix)
    return grid, map_coordinates(labels, np.moveaxis(indices, -1, 0), order=0, mode="nearest")


def fit_placement(moving_shape: Shape, fixed_shape: Shape) -> tuple[Placement, float]:
    """Register `moving_shape` to `fixed_shape` by support function. Return the transform and RMS residual in mm.

    Rotation and z shift are fitted by multi-start least squares. The horizontal shift has a closed form.
    """
    moving_height_mm = moving_shape.top_mm - moving_shape.bottom_mm
    wrapped_support_mm = np.c_[moving_shape.support_mm, moving_shape.support_mm[:, :1]]

    def fit_horizontal_shift(parameters: Array) -> tuple[Array, Array]:
        """Return the optimal (x, y) shift, and the weighted residuals over the overlapping heights."""
        rotation_deg, z_shift_mm = parameters
        fractions = (fixed_shape.heights_mm - z_shift_mm - moving_shape.bottom_mm) / moving_height_mm
        weights = ((np.minimum(fractions, 1 - fractions) * moving_height_mm).clip(0, 1) + 1e-9)[:, None]
        rows = fractions.clip(0, 1) * (len(wrapped_support_mm) - 1)
        columns = (np.degrees(AZIMUTHS) - rotation_deg) / 360 % 1 * len(AZIMUTHS)
        differences_mm = (
            fixed_shape.support_mm - interpolate_table(interpolate_table(wrapped_support_mm, rows).T, columns).T
        )
        shift_mm = (weights * differences_mm).sum(0) @ DIRECTIONS * (2 / len(AZIMUTHS) / weights.sum())
        residuals = (differences_mm - DIRECTIONS @ shift_mm) * np.sqrt(weights / weights.sum() / len(AZIMUTHS))
        return shift_mm, residuals.ravel()

    def compute_residuals(parameters: Array) -> Array:
        return fit_horizontal_shift(parameters)[1]

    min_overlap_mm = _MIN_OVERLAP_FRACTION * min(moving_height_mm, fixed_shape.top_mm - fixed_shape.bottom_mm)
    min_shift_mm = fixed_shape.bottom_mm - moving_shape.top_mm + min_overlap_mm
    max_shift_mm = fixed_shape.top_mm - moving_shape.bottom_mm - min_overlap_mm
    z_shifts_mm = np.linspace(min_shift_mm, max_shift_mm, round((max_shift_mm - min_shift_mm) / 2) + 2)
    initial_guesses = [
        np.array([angle_deg, z_shift_mm]) for angle_deg in range(0, 360, 12) for z_shift_mm in z_shifts_mm
    ]
    initial_guesses.sort(key=lambda initial_guess: float(np.linalg.norm(compute_residuals(initial_guess))))
    bounds = (-np.inf, min_shift_mm - 1), (np.inf, max_shift_mm + 1)
    fits = [
        least_squares(compute_residuals, initial_guess, bounds=bounds, x_scale=(5, 1))
        for initial_guess in initial_guesses[:_REGISTRATION_START_COUNT]
    ]
    best_parameters = min(fits, key=lambda fit: fit.cost).x
    xy_shift_mm, residuals = fit_horizontal_shift(best_parameters)
    rotation_deg = round(float(best_parameters[0] + 180) % 360 - 180, 1)
    shift_mm = tuple(np.r_[xy_shift_mm, best_parameters[1]].round(2).tolist())
    return Placement(rotation_deg, shift_mm), float(np.linalg.norm(residuals))


def _rotate_upright(voxels: Voxels, up_axis: str) -> tuple[VoxelGrid, Array]:
    """Return the grid and the (z, y, x) labels after the rotation by 90 or 180 degrees that maps `up_axis` to +z."""
    rotation = np.rint(Rotation.from_euler("xy", _UPRIGHT_ANGLES_DEG[up_axis], degrees=True).as_matrix())
    origin_mm = np.array(voxels.origin_xyz_mm)
    corners_mm = np.array([origin_mm, origin_mm + voxels.step_mm * (np.array(voxels.counts_xyz) - 1)]) @ rotation.T
    labels = voxels.decode_indices().T.transpose(np.abs(rotation).argmax(1))
    labels = np.flip(labels, tuple(np.flatnonzero(rotation.sum(1) < 0))).T
    return VoxelGrid(tuple(corners_mm.min(0)[::-1].tolist()), voxels.step_mm, labels.shape), labels


def _remove_limbs(plane: Array, step_mm: float) -> tuple[Array, Array]:
    """Return the morphological opening of a (y, x) mask, and the (row, column) centroid of its deepest part."""
    depth = distance_transform_edt(plane)
    radius = min(MAX_LIMB_THICKNESS_MM / 2 / step_mm, 0.7 * depth.max())
    trunk = plane & (distance_transform_edt(depth <= radius) <= radius + 1.5)
    return trunk, np.argwhere(depth > 0.7 * depth.max()).mean(0)


def _measure_radii(plane: Array, centre: Array) -> Array:
    """Return the distance in voxels from `centre` to the first 0.5 crossing of a smoothed mask, for each azimuth."""
    distances = np.arange(0, np.hypot(*plane.shape), _RAY_STEP_VOXELS)
    profiles = map_coordinates(plane, centre[:, None, None] + DIRECTIONS.T[::-1, :, None] * distances, order=1)
    crossing_indices = np.maximum((profiles < 0.5).argmax(1), 1)
    ray_indices = np.arange(len(profiles))
    inner_values, outer_values = profiles[ray_indices, crossing_indices - 1], profiles[ray_indices, crossing_indices]
    overshoot = ((0.5 - outer_values) / np.maximum(inner_values - outer_values, 1e-6)).clip(0, 1)
    radii: Array = distances[crossing_indices] - _RAY_STEP_VOXELS * overshoot
    return radii
