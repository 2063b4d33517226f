"""Random mouse torsos with organs and subcutaneous tumours.

Organ positions and sizes are the means over 17 mice in Rosenhain et al., Scientific Data 5:180294 (2018). They are
stated in the anatomical frame: millimetres towards the left, the back and the head, from the midpoint of the kidneys.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

from tomoscope.core.arrays import Array
from tomoscope.fmt.geometry.shape import AZIMUTHS, DIRECTIONS, Shape
from tomoscope.fmt.mouse.lesions import Lesion, sample_ellipsoid


class Organ(NamedTuple):
    """An ellipsoid in the anatomical frame, and the ranges of its optical coefficients relative to muscle's."""

    name: str
    centre_mm: tuple[float, float, float]
    semi_axes_mm: tuple[float, float, float]
    absorption_range: tuple[float, float]
    scattering_range: tuple[float, float]
    position_sd_mm: float = 0.7
    log_size_sd: float = 0.1


# An organ's label is its index plus one; label 0 is muscle. Later organs displace earlier ones.
ORGANS = (
    Organ("intestine", (-0.7, -5.1, -4.3), (13.0, 4.9, 9.6), (0.4, 1.5), (0.9, 1.5)),
    Organ("lungs", (-0.7, -1.6, 16.8), (7.4, 4.6, 5.6), (1.8, 5.0), (1.3, 2.2)),
    Organ("liver", (-1.1, -4.3, 9.0), (10.6, 6.2, 6.8), (2.0, 5.0), (0.65, 1.1)),
    Organ("heart", (0.8, -5.0, 18.8), (4.1, 2.8, 4.4), (1.1, 2.2), (0.85, 1.5)),
    Organ("stomach", (6.6, -1.6, 6.7), (4.1, 2.8, 3.3), (0.4, 1.5), (1.0, 1.5), 1.2, 0.18),
    Organ("spleen", (5.6, 1.5, 4.2), (3.4, 1.4, 3.2), (2.0, 5.0), (0.65, 1.1), 1.4, 0.25),
    Organ("left kidney", (4.9, 0.1, -0.9), (3.2, 2.6, 5.0), (1.5, 3.5), (0.7, 1.8)),
    Organ("right kidney", (-4.9, -0.1, 0.9), (3.3, 2.4, 5.0), (1.5, 3.5), (0.7, 1.8)),
    Organ("bladder", (-0.1, -6.3, -14.5), (2.6, 2.2, 2.9), (0.2, 1.5), (0.4, 1.5), 2.0, 0.22),
    Organ("bone", (0.0, 2.4, 0.0), (1.3, 1.3, 60.0), (0.5, 1.1), (1.1, 2.0), 0.3),
)
ORGAN_LABELS = {organ.name: label for label, organ in enumerate(ORGANS, 1)}

# The outline that encloses those organs in a mouse that lies flat.
_PROFILE_HEAD_MM = np.array([-34.0, -25, -16, -6, 7, 17, 27, 36])
_PROFILE_HALF_WIDTH_MM = np.array([9.0, 12, 13.3, 14, 12.7, 10.5, 8.2, 7.5])
_PROFILE_HALF_DEPTH_MM = np.array([5.5, 6.8, 7.6, 8.2, 8.2, 7.6, 6.8, 6.5])
_AXIS_BACK_MM = -3.4
_ORGAN_COVER_MM = 0.6  # minimum thickness of the tissue over an organ


@dataclass(frozen=True, eq=False)
class RandomField:
    """A smooth Gaussian random field of unit variance, as a sum of plane waves."""

    wave_vectors: Array  # (3, waves), in radians a millimetre
    phases: Array
    amplitudes: Array  # (waves, channels)

    @classmethod
    def from_rng(cls, rng: np.random.Generator, correlation_mm: float, channel_count: int) -> Self:
        wave_count = 24
        wave_vectors = rng.normal(0, 1 / correlation_mm, (3, wave_count))
        amplitudes = rng.normal(0, np.sqrt(2 / wave_count), (wave_count, channel_count))
        phases = rng.uniform(0, 2 * np.pi, wave_count)
        return cls(wave_vectors.astype(np.float32), phases.astype(np.float32), amplitudes.astype(np.float32))

    def evaluate_at(self, points_mm: Array) -> Array:
        """Return the (points, channels) values at (points, 3)."""
        waves = np.cos(points_mm.astype(np.float32) @ self.wave_vectors + self.phases)
        return np.asarray(waves @ self.amplitudes)


@dataclass(frozen=True, eq=False)
class Pose:
    """The map from the anatomical frame to the stage: a linear map of each section, about a curved axis."""

    section_matrix: Array  # (2, 2): from (left, back) to (x, y)
    kidney_height_mm: float
    length_scale: float  # negative for a mouse that hangs head down
    axis_coefficients_mm: Array  # (3, 2): a quadratic in the head coordinate over 25 mm

    def compute_head_mm(self, height_mm: Array) -> Array:
        return (height_mm - self.kidney_height_mm) / self.length_scale

    def compute_axis_mm(self, head_mm: Array) -> Array:
        """Return the (..., 2) x and y of the torso's axis."""
        return np.asarray((head_mm[..., None] / 25) ** np.arange(3) @ self.axis_coefficients_mm)

    def convert_to_anatomical(self, points_mm: Array) -> Array:
        head_mm = self.compute_head_mm(points_mm[:, 2])
        section_mm = (points_mm[:, :2] - self.compute_axis_mm(head_mm)) @ np.linalg.inv(self.section_matrix).T
        return np.asarray(np.c_[section_mm + np.array([0, _AXIS_BACK_MM]), head_mm])


@dataclass(frozen=True, eq=False)
class Anatomy:
    """One mouse on the stage."""

    shape: Shape  # the skin, over the subcutaneous tumours too
    trunk: Shape  # the skin as it would be without them
    pose: Pose
    subcutaneous_tumours: tuple[Lesion, ...]
    organ_centres_mm: Array  # (organs, 3), in the anatomical frame
    organ_matrices: Array  # (organs, 3, 3): each maps an offset from the centre into the unit ball
    warp: RandomField  # displaces the organs' boundaries
    texture: RandomField  # for variations within a tissue

    def compute_labels(self, points_mm: Array) -> Array:
        """Return the uint8 label at each of (points, 3); see `ORGANS`."""
        labels = np.zeros(len(points_mm), np.uint8)
        internal = np.flatnonzero(self.trunk.project_to_wall(points_mm)[0] > _ORGAN_COVER_MM)
        anatomical_mm = self.pose.convert_to_anatomical(points_mm[internal])
        anatomical_mm = (anatomical_mm + 0.7 * self.warp.evaluate_at(anatomical_mm)).astype(np.float32)
        for label, (centre_mm, matrix) in enumerate(zip(self.organ_centres_mm, self.organ_matrices, strict=True), 1):
            unit_offsets = (anatomical_mm - centre_mm) @ matrix.T
            labels[internal[np.einsum("ij,ij->i", unit_offsets, unit_offsets) < 1]] = label
        for tumour in self.subcutaneous_tumours:
            labels[tumour.compute_fraction(points_mm, 0.5) > 0.5] = 0
        return labels


def sample_anatomy(
    rng: np.random.Generator,
    kidney_height_mm: float,
    tumour_heights_mm: tuple[float, ...] = (),
    size_scale: float = 1.0,
    *,
    is_head_down: bool = False,
) -> Anatomy:
    """Draw a torso above z = 0, facing any way, with a subcutaneous tumour at each of `tumour_heights_mm`."""
    pose = _sample_pose(rng, kidney_height_mm, size_scale, is_head_down)
    trunk = _sample_trunk(rng, pose)
    tumours = tuple(_sample_subcutaneous_tumour(rng, trunk, height_mm, size_scale) for height_mm in tumour_heights_mm)
    centres_mm = np.array([rng.normal(organ.centre_mm, organ.position_sd_mm) for organ in ORGANS])
    matrices = np.array([_sample_organ_matrix(rng, organ) for organ in ORGANS])
    return Anatomy(
        stretch_skin(trunk, tumours),
        trunk,
        pose,
        tumours,
        centres_mm.astype(np.float32),
        matrices.astype(np.float32),
        RandomField.from_rng(rng, 4.5, 3),
        RandomField.from_rng(rng, rng.uniform(1.5, 4), 4),
    )


def sample_organ_contrasts(rng: np.random.Generator) -> Array:
    """Return the (labels, 2) absorption and reduced scattering of each label, relative to muscle's."""
    log_ranges = np.log([(organ.absorption_range, organ.scattering_range) for organ in ORGANS])
    contrasts = np.r_[np.ones((1, 2)), np.exp(rng.uniform(log_ranges[..., 0], log_ranges[..., 1]))]
    contrasts[ORGAN_LABELS["right kidney"]] = contrasts[ORGAN_LABELS["left kidney"]]
    return np.asarray(contrasts)


def _sample_pose(rng: np.random.Generator, kidney_height_mm: float, size_scale: float, is_head_down: bool) -> Pose:
    roundness = rng.uniform(1.0, 1.26)  # 1 is a mouse on a bed; one that hangs upright is rounder
    girth = size_scale * np.exp(rng.normal(-0.02, 0.08))
    handedness = rng.choice([-1, 1])  # a stage may turn either way
    rotation = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).as_matrix()[:2, :2]
    section_matrix = girth * rotation @ np.array([[handedness / roundness, rng.normal(0, 0.08)], [0, roundness]])
    length_scale = size_scale * np.exp(rng.normal(0, 0.09)) * (-1 if is_head_down else 1)
    axis_coefficients_mm = size_scale * rng.normal(0, [[0.7], [1.2], [1.2]], (3, 2))
    return Pose(section_matrix, kidney_height_mm, length_scale, axis_coefficients_mm)


def _sample_trunk(rng: np.random.Generator, pose: Pose) -> Shape:
    """Return superelliptic sections with random low-order harmonics, cut off at the stage."""
    ends_mm = np.sort(pose.kidney_height_mm + pose.length_scale * _PROFILE_HEAD_MM[[0, -1]])
    bottom_mm, top_mm = max(float(ends_mm[0]), 0.0), float(ends_mm[1])
    head_mm = pose.compute_head_mm(np.linspace(bottom_mm, top_mm, round(top_mm - bottom_mm) + 1))
    profiles_mm = np.c_[_PROFILE_HALF_WIDTH_MM, _PROFILE_HALF_DEPTH_MM]
    profiles_mm *= np.exp(rng.normal(0, 0.045, profiles_mm.shape))
    profiles_mm[:3] *= np.exp(rng.normal(0, 0.08) * np.array([[2], [1.5], [0.7]]))  # the thighs
    half_width_mm, half_depth_mm = PchipInterpolator(_PROFILE_HEAD_MM, profiles_mm)(head_mm).T[..., None]

    left, back = np.linalg.solve(pose.section_matrix, DIRECTIONS.T)  # of a 1 mm step towards each azimuth
    exponent = rng.uniform(1.8, 2.7)
    norm = np.abs(left / half_width_mm) ** exponent + np.abs(back / half_depth_mm) ** exponent
    radii_mm = norm ** (-1 / exponent)
    angle_rad, roughness = np.arctan2(back, left), rng.uniform(0.3, 1.5)
    for order in range(1, 9):
        phase = order * angle_rad + rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.09) * head_mm[:, None]
        radii_mm *= 1 + rng.normal(0, roughness * 0.07 / max(order, 2.5)) * np.cos(phase)
    return Shape(bottom_mm, top_mm, pose.compute_axis_mm(head_mm), radii_mm)


def _sample_organ_matrix(rng: np.random.Generator, organ: Organ) -> Array:
    log_factors = rng.normal(0, 0.7 * organ.log_size_sd) + rng.normal(0, 0.7 * organ.log_size_sd, 3)
    tilt_sd_rad = min(1.3 / max(organ.semi_axes_mm), 0.3)
    rotation = Rotation.from_rotvec(rng.normal(0, tilt_sd_rad, 3)).as_matrix()
    return np.asarray(rotation / (np.array(organ.semi_axes_mm) * np.exp(log_factors))[:, None])


def _sample_subcutaneous_tumour(rng: np.random.Generator, trunk: Shape, height_mm: float, size_scale: float) -> Lesion:
    diameter_mm = size_scale * rng.uniform(4, 9.5)
    # Tumours are usually implanted on a flank, where the torso is widest.
    radii_mm = trunk.radii_mm[np.abs(trunk.heights_mm - height_mm).argmin()]
    direction = DIRECTIONS[rng.choice(len(AZIMUTHS), p=radii_mm**3 / np.sum(radii_mm**3))]
    skin_mm = trunk.map_from_disc(direction[None], np.array([height_mm]))
    normal = trunk.project_to_wall(skin_mm)[1][0]
    return sample_ellipsoid(rng, skin_mm[0] - normal * diameter_mm / 2 * rng.uniform(-0.3, 0.9), diameter_mm)


def stretch_skin(trunk: Shape, tumours: tuple[Lesion, ...]) -> Shape:
    """Return the trunk with each radius extended to where its ray leaves a tumour."""
    radii_mm = trunk.radii_mm
    for tumour in tumours:
        origins = (np.c_[trunk.centres_mm, trunk.heights_mm] - tumour.centre_mm) @ tumour.matrix.T
        directions = DIRECTIONS @ tumour.matrix[:, :2].T
        quadratic, linear = np.sum(directions**2, 1), origins @ directions.T
        discriminant = linear**2 - quadratic * (np.sum(origins**2, 1, keepdims=True) - 1.1)
        exit_mm = (np.sqrt(np.maximum(discriminant, 0)) - linear) / quadratic
        radii_mm = np.maximum(radii_mm, np.where(discriminant > 0, exit_mm, 0))
    return Shape(trunk.bottom_mm, trunk.top_mm, trunk.centres_mm, radii_mm)
