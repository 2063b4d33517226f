"""Random mouse-like torsos for simulation and training: head up, with organs and autofluorescence.

Sizes and contrasts are plausible in the near infrared. They are not taken from any one animal or atlas.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.fmt.forward.body import Body, Optics
from tomoscope.fmt.forward.fem import MeshedBody, Tissues, find_nearest_voxels
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import AZIMUTHS, Shape


class TorsoOrgan(NamedTuple):
    """An ellipsoid in (left, dorsal, cranial) coordinates, in which the torso spans -1 to 1 along each axis."""

    name: str
    centre: tuple[float, float, float]
    semi_axes: tuple[float, float, float]
    relative_absorption: float
    relative_scattering: float
    relative_autofluorescence: float


ORGANS = (  # where two overlap, the later one takes precedence
    TorsoOrgan("gut", (0, -0.2, -0.65), (0.7, 0.55, 0.45), 0.5, 1.15, 4.0),
    TorsoOrgan("liver", (-0.1, -0.1, 0.15), (0.75, 0.68, 0.28), 2.8, 0.7, 1.5),
    TorsoOrgan("stomach", (0.42, 0.05, -0.08), (0.33, 0.35, 0.2), 0.4, 1.4, 3.0),
    TorsoOrgan("left kidney", (0.42, 0.42, -0.45), (0.23, 0.26, 0.25), 1.6, 1.8, 1.2),
    TorsoOrgan("right kidney", (-0.42, 0.42, -0.3), (0.23, 0.26, 0.25), 1.6, 1.8, 1.2),
    TorsoOrgan("left lung", (0.38, 0.2, 0.7), (0.34, 0.48, 0.32), 1.8, 2.0, 0.6),
    TorsoOrgan("right lung", (-0.38, 0.2, 0.7), (0.36, 0.48, 0.32), 1.8, 2.0, 0.6),
    TorsoOrgan("heart", (0.08, -0.35, 0.68), (0.3, 0.36, 0.22), 1.8, 0.85, 0.8),
    TorsoOrgan("spine", (0, 0.7, 0), (0.13, 0.15, 9), 0.6, 2.0, 0.7),
)
_SKIN_THICKNESS_MM = 0.8
_SKIN_AUTOFLUORESCENCE = 2.5
_MEAN_AUTOFLUORESCENCE = 1.6
_LABEL_VOXEL_MM = 1.0
_MAX_AXIS_DISTANCE_MM = 15.8
_MIN_TUBE_DEPTH_MM = 3.5  # of the tube's centre
_MAX_TUBE_ATTEMPTS = 200


@dataclass(frozen=True, eq=False)
class Mouse:
    body: MeshedBody  # ground truth, with organs
    assumed_body: MeshedBody  # the reconstruction's model: the visual hull and the bulk optics
    organ_autofluorescence: Array  # (z, y, x) on `organ_grid`, without the skin
    organ_grid: VoxelGrid

    def compute_autofluorescence(self, grid: VoxelGrid) -> Array:
        """Return the relative yield on `grid`, (z, y, x): about 1 on average inside the body, and 0 outside."""
        points = grid.compute_points()
        depth_mm = self.body.compute_depth_mm(points)
        body_fraction = np.clip(0.5 + depth_mm / grid.step_mm, 0, 1)
        interior_fraction = np.clip(0.5 + (depth_mm - _SKIN_THICKNESS_MM) / grid.step_mm, 0, 1)
        interior = interior_fraction * self.organ_autofluorescence.take(find_nearest_voxels(self.organ_grid, points))
        skin = (body_fraction - interior_fraction) * _SKIN_AUTOFLUORESCENCE
        return np.asarray((interior + skin) / _MEAN_AUTOFLUORESCENCE, np.float32)


def generate_mouse(rng: np.random.Generator, bulk_optics: Optics | None = None, width_mm: float | None = None) -> Mouse:
    """Generate a torso on z = 0, 30 to 40 mm tall, within 16 mm of the z axis and with a random heading.

    `bulk_optics` is the optics between the organs, and `width_mm` the mean diameter of the abdomen.
    """
    if bulk_optics is None:
        mua_per_mm = float(np.exp(rng.uniform(np.log(0.008), np.log(0.035))))
        bulk_optics = Optics(mua_per_mm, rng.uniform(0.7, 1.3), 1.37)
    heading_rad = rng.uniform(0, 2 * np.pi)
    shape = _generate_torso_shape(rng, width_mm or rng.uniform(20, 27), heading_rad)
    grid = VoxelGrid.from_bounds(*shape.bounds_mm, _LABEL_VOXEL_MM)
    points = grid.compute_points()
    x, y = np.moveaxis(shape.map_to_disc(points), -1, 0)
    cos, sin = np.cos(heading_rad), np.sin(heading_rad)
    coordinates = np.stack([x * cos + y * sin, y * cos - x * sin, 2 * points[..., 2] / shape.top_mm - 1], -1)

    labels = np.zeros(grid.shape, np.uint8)
    label_optics, label_yields = [bulk_optics], [1.0]
    axial_shift = np.array([0, 0, rng.uniform(-0.2, 0.2)])
    for label, organ in enumerate(ORGANS, start=1):
        centre = organ.centre + axial_shift + rng.normal(0, 0.03, 3)
        semi_axes = organ.semi_axes * np.exp(rng.normal(0, 0.08, 3))
        labels[np.square((coordinates - centre) / semi_axes) @ np.ones(3) < 1] = label
        contrasts = organ.relative_absorption, organ.relative_scattering, organ.relative_autofluorescence
        absorption, scattering, autofluorescence = contrasts * np.exp(rng.normal(0, (0.15, 0.08, 0.3)))
        label_optics.append(
            Optics(
                bulk_optics.mua_per_mm * absorption, bulk_optics.musp_per_mm * scattering, bulk_optics.refractive_index
            )
        )
        label_yields.append(autofluorescence)
    texture = gaussian_filter(rng.standard_normal(grid.shape), 2.0 / _LABEL_VOXEL_MM, mode="wrap")
    organ_autofluorescence = np.take(label_yields, labels) * np.exp(0.3 * texture / texture.std())
    body = MeshedBody(shape, bulk_optics, Tissues.from_labels(grid, labels, label_optics))
    hull = Shape.from_support_function(shape.bottom_mm, shape.top_mm, shape.support_mm)
    return Mouse(body, MeshedBody(hull, bulk_optics), organ_autofluorescence, grid)


def generate_tube_targets(rng: np.random.Generator, body: Body, height_mm: float) -> tuple[SimulatedTarget, ...]:
    """Position the MAP-PGAN paper's two tubes (4 mm wide, 6 mm tall, 10 mm apart) by rejection sampling."""
    body_centre = np.r_[np.mean(body.bounds_mm, 0)[:2], height_mm]
    angles_rad = rng.uniform(0, np.pi, _MAX_TUBE_ATTEMPTS)
    offsets_mm = rng.uniform(-1, 1, (_MAX_TUBE_ATTEMPTS, 3)) * (2.5, 2.5, 1.5)
    for angle_rad, offset_mm in zip(angles_rad, offsets_mm, strict=True):
        centres = body_centre + offset_mm + np.outer([-5, 5], [np.cos(angle_rad), np.sin(angle_rad), 0])
        if body.compute_depth_mm(centres).min() > _MIN_TUBE_DEPTH_MM:
            return tuple(
                SimulatedTarget(centre_xyz_mm=tuple(centre.round(2)), diameter_mm=4, height_mm=6) for centre in centres
            )
    raise InputError(f"The two simulated tubes do not fit into the sample, {height_mm:g} mm above its base.")


def _generate_torso_shape(rng: np.random.Generator, width_mm: float, heading_rad: float) -> Shape:
    """Generate a tapered elliptical trunk with a spinal ridge, random harmonics and a curved centreline."""
    height_mm = rng.uniform(30, 40)
    z = np.linspace(-1, 1, round(height_mm) + 1)[:, None]
    azimuths = AZIMUTHS - heading_rad
    taper = rng.uniform(0.12, 0.24)
    abdomen_z = rng.uniform(-0.6, -0.2)
    girth = 1 - taper * (1 - np.exp(-(((z - abdomen_z) / 0.9) ** 2)))
    elongation = rng.uniform(1.04, 1.14) + rng.uniform(-0.03, 0.03) * z
    radii_mm = width_mm / 2 * girth / np.hypot(np.cos(azimuths) / elongation, np.sin(azimuths) * elongation)
    spinal_ridge = rng.uniform(0.01, 0.05) * np.exp(12 * (np.sin(azimuths) - 1))
    radii_mm *= 1 + spinal_ridge
    for order in range(3, 7):
        phase = order * azimuths + rng.uniform(0, 2 * np.pi) + rng.normal(0, 1.2) * z
        radii_mm *= 1 + rng.normal(0, 0.17 / order**2) * np.cos(phase)
    centres_mm = np.c_[np.ones_like(z), z, z**2 - 0.5] @ rng.normal(0, [[0.7], [0.6], [0.6]], (3, 2))
    scale = min(_MAX_AXIS_DISTANCE_MM / Shape(0.0, height_mm, centres_mm, radii_mm).support_mm.max(), 1)
    return Shape(0.0, height_mm, centres_mm * scale, radii_mm * scale)
