"""Random mice on random rigs: the geometry of a training scan, both the true one and the one that a method is given."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import Shape
from tomoscope.fmt.geometry.silhouettes import SilhouetteOutline, fit_surface
from tomoscope.fmt.mouse.anatomy import ORGANS, Anatomy, sample_anatomy, sample_organ_contrasts
from tomoscope.fmt.mouse.biodistribution import compute_compartments
from tomoscope.fmt.mouse.lesions import sample_deep_tumour, sample_tube
from tomoscope.fmt.tissue.layout import (
    DetectorReadings,
    Segmentation,
    VoxelLayout,
    build_detector_lattice,
    build_grid,
    build_layout,
    locate_optodes,
)

SUBCUTANEOUS_SLOTS, DEEP_TUMOURS, TUBES = 2, 20, 8  # the candidate lesions of a scene, in this order
TRUTH_MARGIN_LAYERS = 2  # the true body is simulated this many of the method's layers beyond each end of its box
_CAMERA_RANGE_MM, _MIN_FACING_COSINE = 10.0, 0.22
_PATCH_OFFSETS = np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)]) * 0.75  # across and up, in mm


class RigDesign(NamedTuple):
    """What the scenes of one batch have in common, so that their arrays stack."""

    projection_count: int
    height_count: int
    height_step_mm: float
    layer_count: int
    uses_fibres: bool = False


@dataclass(frozen=True, eq=False)
class Scene:
    """`layout` is the method's knowledge. The rest is the truth, on a grid 1.5 times as fine and in its voxel units."""

    layout: VoxelLayout
    depth: Array  # (z, y, x)
    coefficients: Array  # (excitation and emission, absorption and scattering, z, y, x)
    extrapolation: Array
    components: Array  # (compartments + lesions, z, y, x) uint8: 255 is a full voxel
    sources: Array  # (sources, 3) fractional indices
    detectors: Array  # (readings, points of a patch, 3)
    lesion_centres: Array  # (lesions, 3): fractional indices on the method's grid
    lesion_diameters: Array  # in the method's voxels; 0 for an empty slot


def sample_design(rng: np.random.Generator) -> RigDesign:
    if rng.random() < 0.05:
        return RigDesign(int(rng.choice([8, 12, 16])), 1, 0.0, 20, uses_fibres=True)
    height_count = int(rng.choice([1, 2, 3, 4], p=[0.48, 0.06, 0.42, 0.04]))
    projection_count = int(rng.choice([3, 4, 6, 10], p=[0.36, 0.08, 0.46, 0.1]))
    height_step_mm = float(rng.choice([6, 8, 10], p=[0.15, 0.6, 0.25]))
    layer_count = 4 * round((height_step_mm * (height_count - 1) / 1.4 + 20) / 4)
    return RigDesign(projection_count, height_count, height_step_mm, layer_count)


def sample_scene(seed: int, design: RigDesign) -> Scene:
    rng = np.random.default_rng(seed)
    size_scale = rng.uniform(0.5, 1.05) if design.uses_fibres else 1.0
    heights_mm = size_scale * rng.uniform(10, 24) + design.height_step_mm * np.arange(design.height_count)
    lesion_range_mm = (heights_mm[0] - 6 * size_scale, heights_mm[-1] + 6 * size_scale)
    anatomy = _sample_mouse(rng, heights_mm, lesion_range_mm, size_scale)
    has_volume = design.uses_fibres or rng.random() < 0.36
    shape = _simulate_segmented_surface(rng, anatomy) if has_volume else _simulate_silhouettes(rng, anatomy.shape)
    grid = build_grid(shape, heights_mm, design.layer_count)
    sample_optodes = _sample_fibres if design.uses_fibres else _sample_camera_views
    readings, true_sources_mm, true_detectors_mm = sample_optodes(rng, design, anatomy.shape, shape, grid, heights_mm)

    fine_grid = _refine_grid(grid)
    points_mm = fine_grid.compute_points().reshape(-1, 3)
    depth_mm = anatomy.shape.compute_depth_mm(points_mm)
    labels = anatomy.compute_labels(points_mm)
    lesions = [
        *anatomy.subcutaneous_tumours,
        *[None] * (SUBCUTANEOUS_SLOTS - len(anatomy.subcutaneous_tumours)),
        *(sample_deep_tumour(rng, anatomy.trunk, lesion_range_mm, size_scale) for _ in range(DEEP_TUMOURS)),
        *(sample_tube(rng, anatomy.trunk, lesion_range_mm, size_scale) for _ in range(TUBES)),
    ]
    inside = np.flatnonzero(depth_mm > 0)
    compartments = compute_compartments(anatomy, points_mm[inside], labels[inside], depth_mm[inside])
    fractions = [
        lesion.compute_fraction(points_mm[inside], fine_grid.step_mm) if lesion else np.zeros(len(inside))
        for lesion in lesions
    ]
    components = np.zeros((len(compartments) + len(lesions), len(points_mm)), np.uint8)
    components[:, inside] = np.rint(255 * np.r_[compartments, fractions])

    muscle = Optics(np.exp(rng.uniform(np.log(0.007), np.log(0.04))), np.exp(rng.uniform(-0.6, 0.3)), 1.37)
    label_coefficients = sample_organ_contrasts(rng) * (muscle.mua_per_mm, muscle.musp_per_mm)
    coefficients = _sample_true_coefficients(rng, anatomy, label_coefficients, labels, points_mm)
    nominal_mua = muscle.mua_per_mm * np.exp(rng.normal(0.2, 0.35))
    nominal_coefficients = segmentation = None
    if has_volume and rng.random() < 0.85:
        nominal_mua = muscle.mua_per_mm * np.exp(rng.normal(0, 0.2))
        components_3d = components.reshape(-1, *fine_grid.shape)
        segmentation, contrasts = _simulate_segmentation(rng, components_3d, label_coefficients / label_coefficients[0])
    nominal = Optics(nominal_mua, muscle.musp_per_mm * np.exp(rng.normal(0, 0.07)), 1.37)
    if segmentation is not None:
        relative = 1 + np.einsum("sc,szyx->czyx", contrasts - 1, segmentation.fractions)
        nominal_coefficients = relative * np.reshape([nominal.mua_per_mm, nominal.musp_per_mm], (2, 1, 1, 1))

    voxel_mm = fine_grid.step_mm
    detectors = locate_optodes(anatomy.shape, fine_grid, true_detectors_mm.reshape(-1, 3), 0.5 * voxel_mm)
    return Scene(
        build_layout(shape, grid, nominal, readings, nominal_coefficients, segmentation),
        (depth_mm / voxel_mm).reshape(fine_grid.shape).astype(np.float32),
        (coefficients * voxel_mm).reshape(2, 2, *fine_grid.shape).astype(np.float32),
        np.array(muscle.extrapolation_mm / voxel_mm, np.float32),
        components.reshape(-1, *fine_grid.shape),
        locate_optodes(anatomy.shape, fine_grid, true_sources_mm, muscle.transport_mm),
        detectors.reshape(true_detectors_mm.shape),
        np.array(
            [grid.convert_to_indices(lesion.centre_mm) if lesion else (0, 0, 0) for lesion in lesions], np.float32
        ),
        np.array([lesion.diameter_mm / grid.step_mm if lesion else 0 for lesion in lesions], np.float32),
    )


def build_coarsening_matrices(fine_shape: tuple[int, ...]) -> list[Array]:
    """Return, for each axis, the (coarse, fine) matrix that averages the truth's grid onto the method's."""
    block = np.array([[2, 1, 0], [0, 1, 2]], np.float32) / 3
    matrices = [np.kron(np.eye(size // 3, dtype=np.float32), block) for size in fine_shape]
    return [matrices[0][TRUTH_MARGIN_LAYERS:-TRUTH_MARGIN_LAYERS], *matrices[1:]]


def _refine_grid(grid: VoxelGrid) -> VoxelGrid:
    margins = np.array([TRUTH_MARGIN_LAYERS, 0, 0])
    origin_mm = np.array(grid.origin_mm) + grid.step_mm * (1 / 3 - 1 / 2 - margins)
    counts = (np.array(grid.shape) + 2 * margins) * 3 // 2
    return VoxelGrid(tuple(origin_mm.tolist()), grid.step_mm * 2 / 3, tuple(counts.tolist()))


def _sample_mouse(
    rng: np.random.Generator, heights_mm: Array, lesion_range_mm: tuple[float, float], size_scale: float
) -> Anatomy:
    is_head_down = rng.random() < 0.1
    max_offset_mm = max(19 * size_scale - np.ptp(heights_mm) / 2, 3)
    head_offset_mm = np.clip(rng.normal(2, 7) * size_scale, -max_offset_mm, max_offset_mm)
    kidney_height_mm = heights_mm.mean() + (head_offset_mm if is_head_down else -head_offset_mm)
    tumour_count = rng.choice(SUBCUTANEOUS_SLOTS + 1, p=[0.3, 0.55, 0.15])
    tumour_heights_mm = tuple(rng.uniform(*lesion_range_mm, tumour_count))
    return sample_anatomy(rng, kidney_height_mm, tumour_heights_mm, size_scale, is_head_down=is_head_down)


def _simulate_silhouettes(rng: np.random.Generator, shape: Shape) -> Shape:
    view_count, heights_mm = int(rng.choice([12, 15, 24])), shape.heights_mm
    outlines = []
    for azimuth_rad in rng.uniform(0, 2 * np.pi) + 2 * np.pi * np.arange(view_count) / view_count:
        edges_mm = shape.compute_edges_mm(azimuth_rad, heights_mm) + rng.normal(0, 0.08, (2, 1))
        outlines.append(SilhouetteOutline(azimuth_rad, *(np.c_[edge_mm, heights_mm] for edge_mm in edges_mm)))
    return fit_surface(outlines).shape


def _simulate_segmented_surface(rng: np.random.Generator, anatomy: Anatomy) -> Shape:
    """Return the surface from a CT mask: smoothed, with part of each bulge removed as if it were a limb."""
    shape = anatomy.shape
    radii_mm = np.minimum(shape.radii_mm, anatomy.trunk.radii_mm + rng.uniform(1, 6))
    radii_mm = gaussian_filter(radii_mm, (0.6, 1.5), mode=("nearest", "wrap"))
    return Shape(shape.bottom_mm, shape.top_mm, shape.centres_mm + rng.normal(0, 0.1, 2), radii_mm)


def _sample_camera_views(
    rng: np.random.Generator, design: RigDesign, true_shape: Shape, shape: Shape, grid: VoxelGrid, heights_mm: Array
) -> tuple[DetectorReadings, Array, Array]:
    """Return the readings' layout on `shape`, and where the same rays meet `true_shape`."""
    low_mm = max(heights_mm[0] - _CAMERA_RANGE_MM, shape.bottom_mm + 2)
    high_mm = min(heights_mm[-1] + _CAMERA_RANGE_MM, shape.top_mm - 2)
    lattice_mm = build_detector_lattice(shape, grid.step_mm, low_mm, high_mm)
    normals, dropout = shape.project_to_wall(lattice_mm)[1], rng.uniform(0, 0.1)
    min_facing = rng.uniform(0, _MIN_FACING_COSINE)
    source_heights_mm = heights_mm.clip(shape.bottom_mm + 2, shape.top_mm - 2)
    sources_mm, true_sources_mm, source_indices, detector_indices, true_detectors_mm = (list[Array]() for _ in range(5))
    for azimuth_rad in rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, design.projection_count, endpoint=False):
        across_mm = lattice_mm[:, :2] @ (np.sin(azimuth_rad), -np.cos(azimuth_rad))
        facing = -normals[:, :2] @ (np.cos(azimuth_rad), np.sin(azimuth_rad))
        patch_heights_mm = lattice_mm[:, 2:] + _PATCH_OFFSETS[:, 1]
        left_mm, right_mm = true_shape.compute_edges_mm(azimuth_rad + np.pi, patch_heights_mm)
        patch_across_mm = across_mm[:, None] + _PATCH_OFFSETS[:, 0] * facing[:, None]
        patch_across_mm = patch_across_mm.clip(left_mm + 0.15, right_mm - 0.15)
        patches_mm = true_shape.intersect_rays(azimuth_rad + np.pi, patch_across_mm, patch_heights_mm)[0]
        is_visible = (facing > min_facing) & np.isfinite(patches_mm).all((1, 2))
        beam_errors_mm = rng.normal(0, 0.07, (2, design.height_count))
        true_sources_mm.extend(
            true_shape.intersect_rays(azimuth_rad, beam_errors_mm[0], source_heights_mm + beam_errors_mm[1])[0]
        )
        for source_mm in shape.intersect_rays(azimuth_rad, np.zeros(design.height_count), source_heights_mm)[0]:
            is_in_range = np.abs(lattice_mm[:, 2] - source_mm[2]) < _CAMERA_RANGE_MM + 1.2
            nodes = np.flatnonzero(is_visible & is_in_range & (rng.random(len(lattice_mm)) > dropout))
            source_indices.append(np.full(len(nodes), len(sources_mm)))
            sources_mm.append(source_mm)
            detector_indices.append(nodes)
            true_detectors_mm.append(patches_mm[nodes])
    indices = np.concatenate(source_indices), np.concatenate(detector_indices)
    readings = DetectorReadings(np.array(sources_mm), lattice_mm, *indices, np.empty(0), np.empty(0))
    return readings, np.array(true_sources_mm), np.concatenate(true_detectors_mm)


def _sample_fibres(
    rng: np.random.Generator, design: RigDesign, true_shape: Shape, shape: Shape, grid: VoxelGrid, heights_mm: Array
) -> tuple[DetectorReadings, Array, Array]:
    """Return a ring of contact fibres, each a source for all the others."""
    count = design.projection_count
    azimuths_rad = rng.uniform(0, 2 * np.pi) + 2 * np.pi * (np.arange(count) + rng.normal(0, 0.1, count)) / count
    fibres_mm = shape.map_from_disc(np.c_[np.cos(azimuths_rad), np.sin(azimuths_rad)], np.full(count, heights_mm[0]))
    true_fibres_mm = fibres_mm + rng.normal(0, 0.2 * grid.step_mm, fibres_mm.shape)
    source_indices, detector_indices = np.nonzero(~np.eye(count, dtype=bool))
    readings = DetectorReadings(fibres_mm, fibres_mm, source_indices, detector_indices, np.empty(0), np.empty(0))
    return readings, true_fibres_mm, true_fibres_mm[detector_indices, None]


def _sample_true_coefficients(
    rng: np.random.Generator, anatomy: Anatomy, label_coefficients: Array, labels: Array, points_mm: Array
) -> Array:
    """Return (2, 2, points). At the longer emission wavelength, tissue scatters less and usually absorbs less."""
    emission_factors = np.exp(rng.normal(0, (0.06, 0.015), label_coefficients.shape))
    emission_factors *= np.exp(rng.normal(-0.13, 0.11)), rng.uniform(0.88, 1.0)
    coefficients = np.stack([label_coefficients, label_coefficients * emission_factors]).mT[..., labels]
    coefficients *= np.exp(anatomy.texture.evaluate_at(points_mm + 100).T[:2] * rng.uniform(0, [[0.15], [0.06]]))
    for tumour in anatomy.subcutaneous_tumours:
        coefficients *= np.exp(tumour.compute_fraction(points_mm, 1.0) * rng.normal([[0.3], [0.1]], [[0.35], [0.15]]))
    return np.asarray(coefficients)


def _simulate_segmentation(
    rng: np.random.Generator, components: Array, label_contrasts: Array
) -> tuple[Segmentation, Array]:
    """Return some of the organs, and each one's stated optics relative to the bulk's. Few CT images show tumours."""
    groups = {organ.name: [label] for label, organ in enumerate(ORGANS, 1)}
    if rng.random() < 0.7:
        groups["kidneys"] = groups.pop("left kidney") + groups.pop("right kidney")
    keep_probability = rng.choice([0.97, 0.6], p=[0.8, 0.2])
    groups = {
        name: group
        for name, group in groups.items()
        if rng.random() < (0.35 if name == "intestine" else keep_probability)
    }
    fractions = [components[group].sum(0, dtype=np.float32) / 255 for group in groups.values()]
    contrasts = [label_contrasts[group[0]] * np.exp(rng.normal(0, (0.2, 0.1))) for group in groups.values()]
    names = list(groups)
    if rng.random() < 0.15 or not names:
        first_lesion = len(components) - SUBCUTANEOUS_SLOTS - DEEP_TUMOURS - TUBES
        fractions += list(components[first_lesion : first_lesion + SUBCUTANEOUS_SLOTS + 1] / np.float32(255))
        contrasts += [np.ones(2)] * (SUBCUTANEOUS_SLOTS + 1)
        names += [""] * (SUBCUTANEOUS_SLOTS + 1)
    if rng.random() < 0.12:  # a label volume without names or optics
        names, contrasts = [""] * len(names), [np.ones(2)] * len(names)
    z_matrix, y_matrix, x_matrix = build_coarsening_matrices(components.shape[1:])
    coarse = np.einsum("az,szyx->sayx", z_matrix, y_matrix @ np.array(fractions) @ x_matrix.T, optimize=True)
    return Segmentation(coarse, tuple(names)), np.array(contrasts)
