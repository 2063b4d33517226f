"""A body and its readings on a voxel grid that is scaled to the body, so that every animal fills the same box."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import Shape
from tomoscope.fmt.readings import Readings

BOX_VOXELS = 24  # along x and y
MAX_SEGMENTS = 14
TISSUE_CLASSES = ("liver", "kidney", "bladder", "spleen", "stomach", "intestin", "heart", "lung", "bone")  # name stems
_DIAMETER_VOXELS, _MAX_EXTENT_VOXELS = 16, 22
_MARGIN_VOXELS = 9.5  # above and below the sources
_MIN_INSET_VOXELS = 0.7
_LATTICE_COLUMNS, _LATTICE_ROW_VOXELS = 30, 1.6
_MAX_DISCRETE_DETECTORS = 128
_NEIGHBOUR_COUNT, _MAX_NEIGHBOUR_VOXELS = 6, 1.1


class Segmentation(NamedTuple):
    """Labelled regions of a CT or MR image, on a layout's grid."""

    fractions: Array  # (segments, z, y, x): of each voxel's volume
    names: tuple[str, ...]  # empty where the sample gives none


class DetectorReadings(NamedTuple):
    """Readings as rows that index a table of sources and a table of detectors."""

    sources_mm: Array
    detectors_mm: Array
    source_indices: Array
    detector_indices: Array
    excitation: Array
    born_ratios: Array


@dataclass(frozen=True, eq=False)
class VoxelLayout:
    """All that a method knows before it sees any light. Lengths are in voxels, and points are (z, y, x) indices."""

    voxel_mm: Array  # a scalar, like `extrapolation`
    extrapolation: Array
    depth: Array  # (z, y, x), like the next three
    nearest_inside: Array  # the flat index of the nearest voxel whose centre is in the body
    absorption: Array
    scattering: Array
    segments: Array  # (MAX_SEGMENTS, z, y, x); zero without labels
    segment_classes: Array  # (MAX_SEGMENTS, TISSUE_CLASSES), one-hot or zero
    source_distance: Array  # (z,): from each layer to the nearest source's height
    sources: Array
    detectors: Array
    source_indices: Array  # (readings,)
    detector_indices: Array


def choose_voxel_mm(shape: Shape, source_heights_mm: Array) -> tuple[float, Array]:
    """Return the voxel size for the part of the body near the sources, and the x and y of that part's centre."""
    distances_mm = np.abs(shape.heights_mm[:, None] - np.unique(source_heights_mm)).min(1)
    is_near = distances_mm <= max(shape.radii_mm.mean() * 1.3, distances_mm.min())
    outlines_mm = shape.contours_mm[is_near].reshape(-1, 2)
    diameter_mm = 2 * np.sqrt(np.mean(shape.radii_mm[is_near] ** 2, 1).max())
    voxel_mm = max(diameter_mm / _DIAMETER_VOXELS, np.ptp(outlines_mm, axis=0).max() / _MAX_EXTENT_VOXELS)
    return float(voxel_mm), (outlines_mm.min(0) + outlines_mm.max(0)) / 2


def build_grid(shape: Shape, source_heights_mm: Array, layer_count: int | None = None) -> VoxelGrid:
    """Return the box about the sources. Its number of layers is a multiple of four, unless `layer_count` fixes it."""
    voxel_mm, centre_xy_mm = choose_voxel_mm(shape, source_heights_mm)
    layer_count = layer_count or 4 * round((np.ptp(source_heights_mm) / voxel_mm + 2 * _MARGIN_VOXELS) / 4 + 0.25)
    counts = np.array([layer_count, BOX_VOXELS, BOX_VOXELS])
    centre_mm = np.r_[(source_heights_mm.min() + source_heights_mm.max()) / 2, centre_xy_mm[::-1]]
    return VoxelGrid(tuple((centre_mm - voxel_mm * (counts - 1) / 2).tolist()), voxel_mm, tuple(counts.tolist()))


def build_detector_lattice(shape: Shape, voxel_mm: float, low_mm: float, high_mm: float) -> Array:
    """Return (nodes, 3) points on the side wall, in level rings that are evenly divided by arc length."""
    row_count = round((high_mm - low_mm) / (_LATTICE_ROW_VOXELS * voxel_mm)) + 1
    rings: list[Array] = []
    for height_mm in np.linspace(low_mm, high_mm, row_count):
        outline_mm = shape.contours_mm[np.abs(shape.heights_mm - height_mm).argmin()]
        closed_mm = np.r_[outline_mm, outline_mm[:1]]
        arc_mm = np.r_[0, np.linalg.norm(np.diff(closed_mm, axis=0), axis=1).cumsum()]
        node_arc_mm = arc_mm[-1] * (np.arange(_LATTICE_COLUMNS) + len(rings) % 2 / 2) / _LATTICE_COLUMNS
        x_mm, y_mm = (np.interp(node_arc_mm, arc_mm, coordinate) for coordinate in closed_mm.T)
        rings.append(np.c_[x_mm, y_mm, np.full(_LATTICE_COLUMNS, height_mm)])
    return np.concatenate(rings)


def resample_readings(readings: Readings, shape: Shape, voxel_mm: float) -> DetectorReadings:
    """Index the readings by source and detector.

    A camera's patches differ for each projection, and each would cost a solve. They are interpolated to one lattice,
    by local linear regression of the Born ratio and of the excitation's logarithm. Fibres keep their own positions.
    """
    sources_mm, source_indices = np.unique(readings.sources_mm, axis=0, return_inverse=True)
    detectors_mm, detector_indices = np.unique(readings.detectors_mm, axis=0, return_inverse=True)
    ratios = readings.fluorescence / readings.excitation
    if len(detectors_mm) <= _MAX_DISCRETE_DETECTORS:
        return DetectorReadings(sources_mm, detectors_mm, source_indices, detector_indices, readings.excitation, ratios)

    lattice_mm = build_detector_lattice(shape, voxel_mm, detectors_mm[:, 2].min(), detectors_mm[:, 2].max())
    source_spacing = 1e4  # a fourth coordinate keeps each source's readings apart in one tree
    points = np.c_[readings.detectors_mm / voxel_mm, source_spacing * source_indices]
    node_sources, nodes = np.indices((len(sources_mm), len(lattice_mm))).reshape(2, -1)
    queries = np.c_[lattice_mm[nodes] / voxel_mm, source_spacing * node_sources]
    tree = KDTree(points)
    is_observed = np.isfinite(tree.query(queries, distance_upper_bound=_MAX_NEIGHBOUR_VOXELS)[0])
    distances, neighbours = tree.query(queries[is_observed], min(_NEIGHBOUR_COUNT, len(points)))
    offsets = points[neighbours, :3] - queries[is_observed, None, :3]
    design = np.dstack([np.ones(distances.shape), offsets])
    weighted_design = (design * np.exp(-((distances / 1.1) ** 2))[..., None]).mT
    normal_matrices = weighted_design @ design + np.diag([0, 1, 1, 1]) * 0.01
    coefficients = np.linalg.solve(normal_matrices, weighted_design)[:, 0]
    log_excitation, node_ratios = (
        (coefficients * values[neighbours]).sum(1) for values in (np.log(readings.excitation), ratios)
    )
    return DetectorReadings(
        sources_mm, lattice_mm, node_sources[is_observed], nodes[is_observed], np.exp(log_excitation), node_ratios
    )


def locate_optodes(shape: Shape, grid: VoxelGrid, optodes_mm: Array, inset_mm: float) -> Array:
    """Return the fractional voxel indices of the points `inset_mm` inside the wall at each optode."""
    depth_mm, normals = shape.project_to_wall(optodes_mm)
    return grid.convert_to_indices(optodes_mm + (depth_mm - inset_mm)[:, None] * normals).astype(np.float32)


def build_layout(
    shape: Shape,
    grid: VoxelGrid,
    bulk: Optics,
    readings: DetectorReadings,
    coefficients_per_mm: Array | None = None,
    segmentation: Segmentation | None = None,
) -> VoxelLayout:
    """`coefficients_per_mm` is the (2, z, y, x) absorption and reduced scattering, where they are not the bulk's."""
    voxel_mm = grid.step_mm
    depth = (shape.compute_depth_mm(grid.compute_points()) / voxel_mm).astype(np.float32)
    nearest_indices = distance_transform_edt(depth <= 0, return_distances=False, return_indices=True)
    if coefficients_per_mm is None:
        coefficients_per_mm = np.multiply.outer([bulk.mua_per_mm, bulk.musp_per_mm], np.ones(grid.shape))
    absorption, scattering = (np.maximum(coefficients_per_mm, 1e-3) * voxel_mm).astype(np.float32)
    segments = np.zeros((MAX_SEGMENTS, *grid.shape), np.float32)
    segment_classes = np.zeros((MAX_SEGMENTS, len(TISSUE_CLASSES)), np.float32)
    if segmentation is not None:
        segments[: len(segmentation.names)] = segmentation.fractions
        for classes, name in zip(segment_classes, segmentation.names, strict=False):
            classes[:] = [stem in name.lower() for stem in TISSUE_CLASSES]
    inset_mm = max(bulk.transport_mm, _MIN_INSET_VOXELS * voxel_mm)
    source_distance_mm = np.abs(grid.compute_axes()[0][:, None] - readings.sources_mm[:, 2]).min(1)
    return VoxelLayout(
        np.array(voxel_mm, np.float32),
        np.array(bulk.extrapolation_mm / voxel_mm, np.float32),
        depth,
        np.ravel_multi_index(tuple(nearest_indices), grid.shape),
        absorption,
        scattering,
        segments,
        segment_classes,
        (source_distance_mm / voxel_mm).astype(np.float32),
        locate_optodes(shape, grid, readings.sources_mm, inset_mm),
        locate_optodes(shape, grid, readings.detectors_mm, inset_mm),
        readings.source_indices,
        readings.detector_indices,
    )
