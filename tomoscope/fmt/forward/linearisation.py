"""Jacobians of log readings with respect to voxel maps of log mua and log musp, by the adjoint method.

For a forward field u and an adjoint field v, the Frechet kernels are -mua u v and D grad u . grad v. One adjoint field
is sufficient for any linear combination of one source's readings, so the cost scales with the number of combinations.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import product

import numpy as np
from scipy.sparse import csr_array

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import MIN_FLUENCE
from tomoscope.fmt.forward.fem import MeshedBody, sample_fields
from tomoscope.fmt.forward.mesh import build_sparse_rows
from tomoscope.fmt.geometry.grid import VoxelGrid

JACOBIAN_MESH_STEP_MM = 1.8
_MAP_VOXEL_MM = 2.0
_MAP_MARGIN_MM = 15.0
_BATCH_SIZE = 128

type _FieldPairs = list[tuple[Array, Array]]  # forward fields (nodes, sources) and adjoint fields (nodes, outputs)


def build_map_grid(body: MeshedBody, sources: Array, detectors: Array) -> VoxelGrid:
    """Return the grid of the optical maps, which covers the illuminated part of the body."""
    return VoxelGrid.from_bounds(*body.crop_bounds_mm(np.r_[sources, detectors], _MAP_MARGIN_MM), _MAP_VOXEL_MM)


class Linearisation:
    """The forward model, linearised at `body`, for the outputs `weights` @ log(readings).

    `weights` is (outputs, readings), and each of its rows must involve only one source.
    """

    def __init__(self, body: MeshedBody, sources: Array, detectors: Array, weights: csr_array) -> None:
        unique_sources, self._source_indices = np.unique(sources.round(3), axis=0, return_inverse=True)
        self.grid = build_map_grid(body, sources, detectors)
        self.output_sources: Array = self._source_indices[weights.indices[weights.indptr[:-1]]]
        self._body = body
        self._weights = weights
        self._detector_matrix = body.build_optode_matrix(detectors)
        self._nodes_to_voxels = _build_trilinear_matrix(self.grid, body.mesh.nodes_mm.reshape(-1, 3)).T.tocsr()
        self._forward_fields = body.solve_fields(body.build_optode_matrix(unique_sources))
        self.excitation = self._sample_detectors(self._forward_fields)

    def compute_excitation_jacobian(self, include_scattering: bool = True) -> Array:
        """Return the excitation's Jacobian, (outputs, maps, voxels). The maps are log mua and optionally log musp."""

        def pair_fields(adjoint_fields: Array) -> _FieldPairs:
            return [(self._forward_fields, adjoint_fields)]

        return self._compute_jacobian(self.excitation, pair_fields, include_scattering)

    def compute_fluorescence_jacobian(self, points: Array, amounts: Array) -> tuple[Array, Array]:
        """Return the fluorescence's Jacobian, (outputs, 2, voxels), and the Born ratios, for `amounts` at `points`."""
        solver = self._body.solver
        nodal_amounts = (self._body.mesh.build_interpolation_matrix(points).T @ amounts).astype(np.float32)[:, None]
        emission_fields = solver.solve_loads(nodal_amounts * self._forward_fields)
        fluorescence = self._sample_detectors(emission_fields)

        def pair_fields(adjoint_fields: Array) -> _FieldPairs:
            excitation_adjoints = solver.solve_loads(nodal_amounts * adjoint_fields)
            return [(self._forward_fields, excitation_adjoints), (emission_fields, adjoint_fields)]

        return self._compute_jacobian(fluorescence, pair_fields), fluorescence / self.excitation

    @cached_property
    def _absorption_matrix(self) -> csr_array:
        """The map, (voxels, nodes), from nodal products u v to the absorption Jacobian."""
        _, mua_per_mm = self._body.coefficients
        lumped_mass = self._body.mesh.assemble_matrix(0.0, mua_per_mm, 0.0).sum(1)
        return (self._nodes_to_voxels * -lumped_mass).astype(np.float32).tocsr()

    @cached_property
    def _half_stiffness_matrix(self) -> csr_array:
        diffusion_mm, _ = self._body.coefficients
        return self._body.mesh.assemble_matrix(diffusion_mm / 2, 0.0, 0.0).astype(np.float32)

    def _sample_detectors(self, fields: Array) -> Array:
        samples = sample_fields(self._detector_matrix, fields, self._source_indices)
        readings: Array = np.maximum(samples, MIN_FLUENCE, dtype=float)
        return readings

    def _compute_jacobian(
        self, readings: Array, pair_fields: Callable[[Array], _FieldPairs], include_scattering: bool = True
    ) -> Array:
        """Sum the Frechet kernels over the (u, v) pairs that `pair_fields` returns for each batch of adjoint fields."""
        adjoint_loads = (self._weights / readings).tocsr() @ self._detector_matrix
        map_count = 2 if include_scattering else 1
        jacobian = np.empty((adjoint_loads.shape[0], map_count, self._nodes_to_voxels.shape[0]), np.float32)
        for start in range(0, len(jacobian), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            batch_sources, columns = np.unique(self.output_sources[rows], return_inverse=True)
            adjoint_fields = self._body.solve_fields(adjoint_loads[rows])
            pairs = [(u.take(batch_sources, 1), v) for u, v in pair_fields(adjoint_fields)]
            products = sum(u.take(columns, 1) * v for u, v in pairs)
            jacobian[rows, 0] = (self._absorption_matrix @ products).T
            if include_scattering:  # 2 grad u . grad v = lap(u v) - u lap v - v lap u
                stiffness = self._half_stiffness_matrix
                cross_terms = sum(
                    u.take(columns, 1) * (stiffness @ v) + v * (stiffness @ u).take(columns, 1) for u, v in pairs
                )
                jacobian[rows, 1] = (self._nodes_to_voxels @ (cross_terms - stiffness @ products)).T
        return jacobian


def apply_gaussian_covariance(maps: Array, grid: VoxelGrid, correlation_length_mm: float) -> Array:
    """Multiply `maps`, (..., voxels), by a separable squared-exponential covariance of unit variance."""
    exponents = (((axis - axis[:, None]) / correlation_length_mm) ** 2 / 2 for axis in grid.compute_axes())
    z_kernel, y_kernel, x_kernel = (np.exp(-np.minimum(exponent, 15)).astype(np.float32) for exponent in exponents)
    depth, height, width = grid.shape
    planes = y_kernel @ (maps.reshape(-1, width) @ x_kernel).reshape(-1, height, width)
    volumes: Array = z_kernel @ planes.reshape(-1, depth, height * width)
    return volumes.reshape(maps.shape)


def _build_trilinear_matrix(grid: VoxelGrid, points: Array) -> csr_array:
    """Return the trilinear interpolation matrix, (points, voxels). Points outside the grid are clamped."""
    indices = grid.convert_to_indices(points).clip(0, np.subtract(grid.shape, 1.001))[:, None]
    corners = np.array(list(product((0, 1), repeat=3)))
    fractions = indices % 1
    voxels = np.ravel_multi_index(tuple(np.moveaxis(indices.astype(int) + corners, -1, 0)), grid.shape)
    weights = np.where(corners, fractions, 1 - fractions).prod(-1)
    return build_sparse_rows(voxels, weights, int(np.prod(grid.shape)))
