"""The linear forward operator from dye amounts to normalised Born ratios, and its precomputed quantities."""

import threading
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.fmt.forward.body import MIN_FLUENCE, Body
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.inverse.noise import Smoother, build_gain_patterns

VOXEL_MM = 1.0
_AXIAL_MARGIN_MM = 8.0  # extent of the grid above and below the optodes
_MAX_READING_COUNT = 1600  # after binning
_MAX_MATRIX_SIZE = 80_000_000
_MAX_SOURCE_COUNT = 720
_MAX_FIELD_BLOCK_SIZE = 20_000_000  # readings x voxels
_MAX_SURFACE_DISTANCE_MM = 1.0
_MODE_COUNT = 112
_SURFACE_TAPER_MM = 4.0
_PHANTOM_BASIS_SPACING_MM = 8.0
_ANIMAL_BASIS_SPACING_MM = 5.0
_SKIN_BASIS_AMPLITUDE = 5.0

_BUILD_LOCK = threading.Lock()


def compute_sensitivity_matrix(
    body: Body, sources: Array, detectors: Array, grid: VoxelGrid, voxels: Array, binning: csr_array
) -> Array:
    """Return G(source, r) G(r, detector) / G(source, detector), (voxels, bins) float32, in 1/mm^2.

    `voxels` are flat indices into `grid`. Each row of `binning`, (bins, readings), involves one source, so the
    detectors' fields are averaged before the product with the source's field.
    """
    weights = (
        (binning / np.maximum(body.compute_excitation(sources, detectors), MIN_FLUENCE)).astype(np.float32).tocsc()
    )
    matrix = np.zeros((binning.shape[0], len(voxels)), np.float32)
    block_size = max(_MAX_FIELD_BLOCK_SIZE // int(np.prod(grid.shape)), 1)
    for start in range(0, len(sources), block_size):
        block = slice(start, start + block_size)
        optodes, optode_indices = np.unique(np.r_[sources[block], detectors[block]], axis=0, return_inverse=True)
        source_indices, detector_indices = np.split(optode_indices, 2)
        fields = body.compute_fields(optodes, grid).reshape(len(optodes), -1).take(voxels, 1)
        bins = np.unique(weights[:, block].indices)
        block_weights = weights[bins, block].tocsr()
        optode_weights = csr_array(
            (block_weights.data, detector_indices[block_weights.indices], block_weights.indptr),
            shape=(len(bins), len(optodes)),
        )
        bin_sources = source_indices[block_weights.indices[block_weights.indptr[:-1]]]
        for bin_index, adjoint_field, source_index in zip(bins, optode_weights @ fields, bin_sources, strict=True):
            matrix[bin_index] += adjoint_field * fields[source_index]
    matrix[matrix < 1e-18] = 0  # their squares would be subnormal, which is slow
    return np.ascontiguousarray(matrix.T)


@dataclass(frozen=True, eq=False)
class ForwardOperator:
    """The sensitivity matrix for one body and set of optodes, with everything else that is independent of the data.

    An amount is yield x volume, in mm^2. "Voxels" are those inside the body, and "readings" are counted after binning.
    """

    is_animal: bool
    grid: VoxelGrid
    depth_mm: Array  # (z, y, x)
    voxels: Array  # (voxels,): flat grid index of each matrix row
    row_indices: Array  # (z, y, x): matrix row of each voxel, or -1
    matrix: Array  # (voxels, readings): Born ratios of a unit amount
    binning: csr_array  # (readings, unbinned readings): averages neighbouring detectors
    sources_mm: Array  # (readings, 3)
    detectors_mm: Array  # (readings, 3)
    excitation: Array  # (unbinned readings,): the model's prediction
    optics_jacobian: Array  # (readings, 2): of log excitation with respect to the bulk (log musp, log mua)
    smoother: Smoother
    gain_patterns: Array  # (readings, patterns): basis of smooth gain errors
    candidates_mm: Array  # (candidates, 3): a 2 mm lattice of initial positions for the spot search
    candidate_matrix: Array  # (candidates, readings): their matrix rows
    depth_weights: Array  # (voxels,): prior standard deviation of the amounts
    modes: Array  # (readings, modes): Born ratios of `mode_volumes`
    mode_volumes: Array  # (modes, voxels): leading singular vectors of the depth-weighted matrix, as amounts
    background_basis: (
        Array  # (basis functions, voxels): background basis of a constant, a skin layer and broad Gaussians
    )
    background_ratios: Array  # (readings, basis functions): Born ratios of the background basis

    def scatter_to_grid(self, amounts: Array) -> Array:
        """Scatter `amounts`, (..., voxels), onto the grid, (..., z, y, x), with zeros outside the body."""
        volume = np.zeros((*amounts.shape[:-1], self.row_indices.size), np.float32)
        volume[..., self.voxels] = amounts
        return volume.reshape(*amounts.shape[:-1], *self.grid.shape)

    def predict_ratios(self, amounts: Array) -> Array:
        """Return the Born ratios, (readings,), of a (z, y, x) volume of `amounts`."""
        values = amounts.ravel()[self.voxels].astype(np.float32)
        support = np.flatnonzero(values)
        is_sparse = len(support) < len(values) / 4
        ratios: Array = values[support] @ self.matrix[support] if is_sparse else values @ self.matrix
        return ratios


def check_optodes(body: Body, optodes: Array) -> None:
    """Raise `InputError` if any of `optodes`, (n, 3), is more than 1 mm from the body's side wall."""
    distances_mm = body.compute_surface_distance_mm(optodes)
    if distances_mm.max() > _MAX_SURFACE_DISTANCE_MM:
        position = ", ".join(f"{coordinate:g}" for coordinate in optodes[distances_mm.argmax()].round(2))
        raise InputError(
            f"The source or detector at ({position}) mm is {distances_mm.max():.1f} mm from the sample's side: "
            "check the sample's size, and that positions are in millimetres from the centre of its base."
        )


def build_operator(body: Body, sources: Array, detectors: Array) -> ForwardOperator:
    """Build the operator for `sources` and `detectors`, each (readings, 3), in mm."""
    optodes = np.r_[sources, detectors]
    check_optodes(body, optodes)
    grid = VoxelGrid.from_bounds(*body.crop_bounds_mm(optodes, _AXIAL_MARGIN_MM), VOXEL_MM)
    grid_points = grid.compute_points()
    depth_mm = body.compute_depth_mm(grid_points)
    voxels = np.flatnonzero(depth_mm > -VOXEL_MM / 4)
    voxel_points = grid_points.reshape(-1, 3)[voxels]
    row_indices = np.full(grid.shape, -1, np.int32)
    row_indices.flat[voxels] = np.arange(len(voxels))

    binning = build_binning_matrix(sources, detectors, min(_MAX_READING_COUNT, _MAX_MATRIX_SIZE // len(voxels)))
    matrix = compute_sensitivity_matrix(body, sources, detectors, grid, voxels, binning)
    binned_sources, binned_detectors = binning @ sources, binning @ detectors
    is_on_lattice = (np.indices(grid.shape) % 2 == 1).all(0)
    candidate_rows = row_indices[is_on_lattice & (depth_mm > VOXEL_MM)]
    depth_weights, modes, mode_volumes = _compute_truncated_svd(matrix, candidate_rows, depth_mm.flat[voxels])
    spacing_mm = _ANIMAL_BASIS_SPACING_MM if body.is_animal else _PHANTOM_BASIS_SPACING_MM
    background_basis = _build_background_basis(voxel_points, depth_mm.flat[voxels], spacing_mm)
    return ForwardOperator(
        is_animal=body.is_animal,
        grid=grid,
        depth_mm=depth_mm,
        voxels=voxels,
        row_indices=row_indices,
        matrix=matrix,
        binning=binning,
        sources_mm=binned_sources,
        detectors_mm=binned_detectors,
        excitation=body.compute_excitation(sources, detectors),
        optics_jacobian=binning @ body.compute_optics_jacobian(sources, detectors),
        smoother=Smoother(binned_sources, binned_detectors, body.is_animal),
        gain_patterns=build_gain_patterns(binned_sources, binned_detectors),
        candidates_mm=voxel_points[candidate_rows],
        candidate_matrix=matrix[candidate_rows],
        depth_weights=depth_weights,
        modes=modes,
        mode_volumes=mode_volumes,
        background_basis=background_basis,
        background_ratios=(background_basis @ matrix).T.astype(float),
    )


def get_operator(body: Body, sources: Array, detectors: Array) -> ForwardOperator:
    """Return the operator, cached by geometry. The call blocks while another thread builds one."""
    with _BUILD_LOCK:
        return _build_cached_operator(body, np.c_[sources, detectors].astype(float).tobytes())


@lru_cache(maxsize=2)
def _build_cached_operator(body: Body, pair_bytes: bytes) -> ForwardOperator:
    sources, detectors = np.hsplit(np.frombuffer(pair_bytes).reshape(-1, 6), 2)
    return build_operator(body, sources, detectors)


def build_binning_matrix(sources: Array, detectors: Array, max_bin_count: int) -> csr_array:
    """Return the matrix, (bins, readings), that averages each source's neighbouring detectors.

    The cells on the unrolled surface grow until at most `max_bin_count` bins, or one for each source, remain.
    """
    unique_sources, source_indices = np.unique(sources, axis=0, return_inverse=True)
    if len(unique_sources) > _MAX_SOURCE_COUNT:
        raise InputError(
            f"The readings have {len(unique_sources)} source positions, and the limit is {_MAX_SOURCE_COUNT}."
        )
    angles = (np.arctan2(detectors[:, 1], detectors[:, 0]) - np.arctan2(sources[:, 1], sources[:, 0])) % (2 * np.pi)
    unrolled_mm = np.c_[angles * np.hypot(*detectors[:, :2].T).mean(), detectors[:, 2]]
    bins = reading_indices = np.arange(len(sources))
    cell_mm = 2.0
    while bins.max() >= max(max_bin_count, len(unique_sources)):
        cell_mm *= 1.15
        cells = ((unrolled_mm - unrolled_mm.min(0)) // cell_mm).astype(int)
        bins = np.unique((source_indices * 1000 + cells[:, 0]) * 1000 + cells[:, 1], return_inverse=True)[1]
    return csr_array((1 / np.bincount(bins)[bins], (bins, reading_indices)))


def _compute_truncated_svd(matrix: Array, candidate_rows: Array, depth_mm: Array) -> tuple[Array, Array, Array]:
    """Randomised truncated SVD of `matrix`, (voxels, readings), with columns and rows normalised.

    Columns are divided by their mean and rows are multiplied by a depth weight. The range is sketched from
    `candidate_rows`. Returns the operator's `depth_weights`, `modes` and `mode_volumes`.
    """
    candidate_matrix = matrix[candidate_rows]
    column_means = np.maximum(candidate_matrix.mean(0), 1e-12)
    row_norms = np.sqrt(np.einsum("vr,vr,r->v", matrix, matrix, column_means**-2.0))
    # Sensitivity is low near the surface, so without the taper those voxels would have the largest weights.
    taper = np.clip(depth_mm / _SURFACE_TAPER_MM, 0.05, 1)
    depth_weights = taper / (row_norms + 0.3 * np.median(row_norms))
    normalised_matrix = (candidate_matrix / column_means * depth_weights[candidate_rows, None]).astype(float)
    test_matrix = np.random.default_rng(0).standard_normal(
        (len(candidate_rows), min(_MODE_COUNT, *normalised_matrix.shape))
    )
    basis = np.linalg.qr(normalised_matrix.T @ test_matrix).Q
    projected_matrix = (matrix @ (basis / column_means[:, None]).astype(np.float32)) * depth_weights[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(projected_matrix.T.astype(float) @ projected_matrix)
    singular_values = np.sqrt(np.maximum(eigenvalues, 1e-13 * eigenvalues[-1]))
    singular_vectors = projected_matrix @ (eigenvectors / singular_values)
    mode_volumes = np.ascontiguousarray(singular_vectors.T * depth_weights, np.float32)
    return depth_weights, (mode_volumes @ matrix).T.astype(float), mode_volumes


def _build_background_basis(points: Array, depth_mm: Array, spacing_mm: float) -> Array:
    """Return a constant, a skin layer and Gaussian radial basis functions `spacing_mm` apart, (functions, voxels)."""
    cells = np.unique(np.round((points - points.mean(0)) / spacing_mm), axis=0)
    centres = (points.mean(0) + spacing_mm * cells).astype(np.float32)
    squared_distances = sum((centres[:, axis, None] - points[:, axis].astype(np.float32)) ** 2 for axis in range(3))
    gaussians = np.exp(-np.minimum(squared_distances / (2 * (0.65 * spacing_mm) ** 2), 20))
    skin = _SKIN_BASIS_AMPLITUDE * np.exp(-depth_mm.clip(0))
    basis = np.vstack([np.ones(len(points)), skin, gaussians / np.linalg.norm(gaussians, axis=0)])
    occupancy = np.clip(0.5 + depth_mm / VOXEL_MM, 0, 1)
    return np.asarray(basis * occupancy, np.float32)
