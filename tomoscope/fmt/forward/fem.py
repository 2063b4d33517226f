"""The diffusion equation in a body of any smooth shape, by the finite element method (FEM)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import spotrf, spotri
from scipy.sparse import csr_array

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import Body, Optics
from tomoscope.fmt.forward.mesh import Mesh, build_sparse_rows
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import Shape

_MAX_BATCH_SIZE = 256  # right-hand sides in one solve
_SUBNORMAL_GUARD = np.float32(1e-18)  # products of smaller values are subnormal, which is slow


def find_nearest_voxels(grid: VoxelGrid, points: Array) -> Array:
    """Return the flat index of the voxel nearest to each of `points`, (..., 3)."""
    indices = np.moveaxis(np.rint(grid.convert_to_indices(points)).astype(int), -1, 0)
    return np.asarray(np.ravel_multi_index(tuple(indices), grid.shape, mode="clip"))


def sample_fields(interpolation: csr_array, fields: Array, field_indices: Array) -> Array:
    """Apply row i of `interpolation`, (points, nodes), to column `field_indices[i]` of `fields`, (nodes, fields)."""
    nodal_values = fields[interpolation.indices.reshape(len(field_indices), -1), field_indices[:, None]]
    samples: Array = (nodal_values * interpolation.data.reshape(nodal_values.shape)).sum(1)
    return samples


@dataclass(frozen=True)
class Tissues:
    """Voxel maps of mua and musp, with nearest-neighbour interpolation and extrapolation."""

    grid: VoxelGrid
    coefficients: bytes = field(repr=False)  # (2, z, y, x) float32, as bytes to be hashable by value

    @classmethod
    def from_coefficients(cls, grid: VoxelGrid, mua_per_mm: Array, musp_per_mm: Array | float) -> Self:
        return cls(grid, np.array(np.broadcast_arrays(mua_per_mm, musp_per_mm), np.float32).tobytes())

    @classmethod
    def from_labels(cls, grid: VoxelGrid, labels: Array, label_optics: Sequence[Optics]) -> Self:
        """Build from a (z, y, x) volume of indices into `label_optics`."""
        table = np.array([(optics.mua_per_mm, optics.musp_per_mm) for optics in label_optics])
        return cls.from_coefficients(grid, *table.T[:, labels])

    def sample_coefficients(self, points: Array) -> Array:
        """Return mua and musp in 1/mm, (2, ...), at `points`, (..., 3)."""
        coefficients = np.frombuffer(self.coefficients, np.float32).reshape(2, -1)
        return coefficients.take(find_nearest_voxels(self.grid, points), 1)


@dataclass(frozen=True)
class MeshedBody(Body):
    """`optics` sets the optode depth and the boundary condition, and the interior too when `tissues` is None."""

    shape: Shape
    optics: Optics
    tissues: Tissues | None = None
    step_mm: float = 1.3

    @property
    def is_animal(self) -> bool:
        """A constant cross-section identifies a phantom, in which the prior for organs would merge close targets."""
        return not self.shape.is_prismatic

    @property
    def bounds_mm(self) -> tuple[Array, Array]:
        return self.shape.bounds_mm

    def compute_depth_mm(self, points: Array) -> Array:
        return self.shape.compute_depth_mm(points)

    def compute_surface_distance_mm(self, optodes: Array) -> Array:
        """Return each optode's distance from the side wall."""
        wall_depth_mm, _ = self.shape.project_to_wall(optodes)
        axial_distance_mm = np.maximum(self.shape.bottom_mm - optodes[:, 2], optodes[:, 2] - self.shape.top_mm)
        distance_mm: Array = np.maximum(np.abs(wall_depth_mm), axial_distance_mm)
        return distance_mm

    def intersect_rays(self, azimuth_rad: float, across_mm: Array, height_mm: Array) -> tuple[Array, Array]:
        return self.shape.intersect_rays(azimuth_rad, across_mm, height_mm)

    def compute_edges_mm(self, azimuth_rad: float, heights_mm: Array) -> tuple[Array, Array]:
        return self.shape.compute_edges_mm(azimuth_rad, heights_mm)

    def compute_fields(self, optodes: Array, grid: VoxelGrid) -> Array:
        sampler = _get_voxel_sampler(self.mesh, grid)
        fields = np.zeros((len(optodes), *grid.shape), np.float32)
        for batch in _split_batches(np.argsort(optodes[:, 2])):
            nodal_fields = self.solve_fields(self.build_optode_matrix(optodes[batch]))
            sampler.write_fields(nodal_fields, fields, batch)
        return fields

    def compute_excitation(self, sources: Array, detectors: Array) -> Array:
        return self._simulate_readings(sources, detectors)

    def compute_fluorescence(self, sources: Array, detectors: Array, grid: VoxelGrid, yield_per_mm: Array) -> Array:
        amounts = (yield_per_mm * grid.step_mm**3).astype(np.float32)
        return self._simulate_readings(sources, detectors, (grid, amounts))

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh.from_shape(self.shape, self.step_mm)

    def _simulate_readings(self, sources: Array, detectors: Array, dye: tuple[VoxelGrid, Array] | None = None) -> Array:
        """Return the excitation, (pairs,), or the fluorescence if `dye` provides a grid and its amounts."""
        unique_sources, source_indices = np.unique(sources, axis=0, return_inverse=True)
        readings = np.empty(len(sources))
        for batch in _split_batches(np.arange(len(unique_sources))):
            nodal_fields = self.solve_fields(self.build_optode_matrix(unique_sources[batch]))
            if dye:
                grid, amounts = dye
                loads = _get_voxel_sampler(self.mesh, grid).compute_emission_loads(nodal_fields, amounts)
                nodal_fields = self.solver.solve_loads(loads)
            rows = np.flatnonzero((source_indices >= batch[0]) & (source_indices <= batch[-1]))
            detector_matrix = self.build_optode_matrix(detectors[rows])
            readings[rows] = sample_fields(detector_matrix, nodal_fields, source_indices[rows] - batch[0])
        return np.maximum(readings, 0)

    def build_optode_matrix(self, optodes: Array) -> csr_array:
        """Return the interpolation matrix, (optodes, nodes), with each optode one transport length inside the wall."""
        depth_mm, normals = self.shape.project_to_wall(optodes)
        inset_mm = min(self.optics.transport_mm, self.shape.radii_mm.mean() / 2)
        return self.mesh.build_interpolation_matrix(optodes + (depth_mm - inset_mm)[:, None] * normals)

    def solve_fields(self, loads: csr_array) -> Array:
        """Return the nodal fields, (nodes, sources), for sparse `loads`, (sources, nodes)."""
        return self.solver.solve_loads(loads.T.astype(np.float32).toarray("C"))

    @cached_property
    def coefficients(self) -> tuple[Array | float, Array | float]:
        """The diffusion coefficient (mm) and mua (1/mm) at the mesh's quadrature points."""
        bulk_coefficients = self.optics.mua_per_mm, self.optics.musp_per_mm
        mua, musp = (
            self.tissues.sample_coefficients(self.mesh.compute_quadrature_points_mm())
            if self.tissues
            else bulk_coefficients
        )
        return 1 / (3 * (mua + musp)), mua

    @cached_property
    def solver(self) -> BlockTridiagonalSolver:
        robin_coefficient = self.optics.diffusion_mm / self.optics.extrapolation_mm
        return BlockTridiagonalSolver(
            self.mesh.assemble_matrix(*self.coefficients, robin_coefficient), self.mesh.layer_count
        )


class BlockTridiagonalSolver:
    """The block Thomas algorithm for a symmetric positive definite matrix, with one block for each layer of nodes.

    Each Schur complement is inverted explicitly, so many right-hand sides are solved by dense matrix products.
    """

    def __init__(self, matrix: csr_array, layer_count: int) -> None:
        block_size = matrix.shape[0] // layer_count
        matrix = matrix.astype(np.float32)
        self._schur_inverses = np.empty((layer_count, block_size, block_size), np.float32)
        self._lower_blocks: list[csr_array] = []
        for layer in range(layer_count):
            start = layer * block_size
            rows = matrix[start : start + block_size]
            schur_complement = rows[:, start : start + block_size].toarray()
            if layer:
                lower_block = rows[:, start - block_size : start]
                self._lower_blocks.append(lower_block)
                schur_complement -= lower_block @ (lower_block @ self._schur_inverses[layer - 1]).T
            cholesky_factor = spotrf(schur_complement.T, overwrite_a=True)[0]
            triangle = spotri(cholesky_factor, overwrite_c=True)[0]
            self._schur_inverses[layer] = triangle + triangle.T + _SUBNORMAL_GUARD
            np.fill_diagonal(self._schur_inverses[layer], triangle.diagonal())
        self._upper_blocks = [block.T.tocsr() for block in self._lower_blocks]

    def solve_loads(self, loads: Array) -> Array:
        """Solve for `loads`, (nodes, right-hand sides) float32, in place."""
        fields = loads.reshape(*self._schur_inverses.shape[:2], -1)
        first_nonzero_layer = int(fields.any((1, 2)).argmax())
        for layer in range(first_nonzero_layer, len(fields)):
            if layer > first_nonzero_layer:
                fields[layer] -= self._lower_blocks[layer - 1] @ fields[layer - 1]
            np.add(self._schur_inverses[layer] @ fields[layer], _SUBNORMAL_GUARD, out=fields[layer])
        for layer in reversed(range(len(fields) - 1)):
            coupling = self._upper_blocks[layer] @ fields[layer + 1]
            fields[layer] -= self._schur_inverses[layer] @ coupling - _SUBNORMAL_GUARD
        return fields.reshape(loads.shape)


class _PlaneInterpolation(NamedTuple):
    layers: slice  # the four nearest layers of nodes
    layer_weights: Array  # (4,)
    in_plane_matrix: csr_array  # (voxels in a plane, nodes in a layer)


class _VoxelSampler:
    """Tricubic interpolation from the mesh nodes to the voxels in or next to the body, one z plane at a time."""

    def __init__(self, mesh: Mesh, grid: VoxelGrid) -> None:
        self._layer_size = mesh.side_node_count**2
        points = grid.compute_points().reshape(grid.shape[0], -1, 3)
        is_near_body = mesh.shape.project_to_wall(points)[0] > -grid.step_mm
        layers, layer_weights = mesh.compute_layer_weights(grid.compute_axes()[0])
        self._planes = []
        for z, mask in enumerate(is_near_body):
            nodes, weights = mesh.compute_in_plane_weights(points[z][mask])
            rows = build_sparse_rows(nodes, weights, self._layer_size)
            row_starts = np.r_[0, nodes.shape[1] * np.cumsum(mask)]
            matrix = csr_array((rows.data, rows.indices, row_starts), shape=(len(mask), self._layer_size))
            layer_slice = slice(layers[z, 0], layers[z, -1] + 1)
            self._planes.append(_PlaneInterpolation(layer_slice, layer_weights[z].astype(np.float32), matrix))

    def write_fields(self, nodal_fields: Array, output: Array, rows: Array) -> None:
        """Interpolate `nodal_fields`, (nodes, len(rows)), into `output[rows]`, (len(rows), z, y, x)."""
        for z, plane in enumerate(self._planes):
            output[rows, z] = self._interpolate_plane(nodal_fields, plane).T.reshape(len(rows), *output.shape[2:])

    def compute_emission_loads(self, nodal_fields: Array, amounts: Array) -> Array:
        """Return the load vectors, (nodes, sources), of a (z, y, x) volume of `amounts` under the excitation fields."""
        loads = np.zeros_like(nodal_fields).reshape(-1, self._layer_size, nodal_fields.shape[1])
        for z, plane in enumerate(self._planes):
            emission = self._interpolate_plane(nodal_fields, plane) * amounts[z].reshape(-1, 1)
            loads[plane.layers] += plane.layer_weights[:, None, None] * (plane.in_plane_matrix.T @ emission)
        return loads.reshape(nodal_fields.shape)

    def _interpolate_plane(self, nodal_fields: Array, plane: _PlaneInterpolation) -> Array:
        layer_fields = nodal_fields.reshape(-1, self._layer_size * nodal_fields.shape[1])[plane.layers]
        values: Array = plane.in_plane_matrix @ (plane.layer_weights @ layer_fields).reshape(self._layer_size, -1)
        return np.maximum(values, 0, out=values)


_get_voxel_sampler = lru_cache(maxsize=6)(_VoxelSampler)


def _split_batches(indices: Array) -> list[Array]:
    return np.array_split(indices, ceil(len(indices) / _MAX_BATCH_SIZE))
