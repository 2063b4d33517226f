"""A structured mesh of trilinear hexahedra that conforms to a `Shape`, and FEM assembly on it.

A square lattice is mapped to the unit disc (elliptical grid mapping), scaled to each contour and stacked in horizontal
layers. The wall is therefore smooth, no mesh generator is needed, and point location has a closed form.

Quadrature uses the points +-sqrt(2/3), the blend of the Gauss and Lobatto rules. Their leading errors in the decay
rate are equal and opposite, so the blend is fourth-order accurate and the mesh can be coarse.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Self

import numpy as np
from scipy.sparse import csr_array, dia_array

from tomoscope.core.arrays import Array
from tomoscope.fmt.geometry.shape import Shape

QUADRATURE_POINTS = (1 + np.sqrt(2 / 3) * np.array([-1, 1])) / 2  # on [0, 1]
# The one-dimensional linear shape functions and their derivatives, (quadrature points, nodes).
_LINEAR_VALUES = np.c_[1 - QUADRATURE_POINTS, QUADRATURE_POINTS]
_LINEAR_DERIVATIVES = np.array([[-1.0, 1.0]] * 2)
_SIDE_NODE_COUNT_RANGE = (12, 36)
_LAYER_COUNT_RANGE = (8, 100)


@dataclass(frozen=True, eq=False)
class Mesh:
    """Nodes are indexed (layer, v, u), where u and v are the coordinates of the square."""

    shape: Shape
    layer_count: int
    side_node_count: int

    @classmethod
    def from_shape(cls, shape: Shape, step_mm: float) -> Self:
        layer_count = np.clip(round((shape.top_mm - shape.bottom_mm) / step_mm) + 1, *_LAYER_COUNT_RANGE)
        side_node_count = np.clip(round(2 * shape.radii_mm.mean(1).max() / step_mm) + 1, *_SIDE_NODE_COUNT_RANGE)
        return cls(shape, int(layer_count), int(side_node_count))

    @cached_property
    def nodes_mm(self) -> Array:
        """The node positions, (layers, v, u, 3)."""
        side_coordinates = np.linspace(-1, 1, self.side_node_count)
        layer_heights_mm = np.linspace(self.shape.bottom_mm, self.shape.top_mm, self.layer_count)
        height_mm, v, u = np.meshgrid(layer_heights_mm, side_coordinates, side_coordinates, indexing="ij")
        disc_points = np.stack([u * np.sqrt(1 - v**2 / 2), v * np.sqrt(1 - u**2 / 2)], -1)
        return self.shape.map_from_disc(disc_points, height_mm)

    def compute_quadrature_points_mm(self) -> Array:
        """Return the points, (8, *elements, 3), at which assembly needs the optical coefficients."""
        values, _ = _evaluate_shape_functions(3)
        return np.tensordot(values, _gather_corners(self.nodes_mm), 1)

    def assemble_matrix(
        self, diffusion_mm: Array | float, mua_per_mm: Array | float, robin_coefficient: float
    ) -> csr_array:
        """Assemble -div(D grad G) + mua G, with D dG/dn = -`robin_coefficient` G on the boundary, as (nodes, nodes).

        `diffusion_mm` and `mua_per_mm` are scalars or values at the quadrature points, (8, *elements).
        """
        stencil = np.zeros((3, 3, 3, *self.nodes_mm.shape[:3]))
        _add_element_matrices(stencil, self._integrate_volume_terms(diffusion_mm, mua_per_mm))

        values, derivatives = _evaluate_shape_functions(2)
        for axis, end in product(range(3), (0, -1)):
            tangents = np.tensordot(derivatives, _gather_corners(self.nodes_mm.take(end, axis)), 1)
            areas = np.linalg.norm(np.cross(*tangents), axis=-1)
            face_matrices = np.tensordot(_compute_outer_products(values, values) * robin_coefficient / 4, areas, (0, 0))
            face_stencil = np.moveaxis(stencil, (axis, 3 + axis), (0, 1))[1, end]
            _add_element_matrices(face_stencil, face_matrices)

        strides = [self.side_node_count**2, self.side_node_count, 1]
        offsets = np.array(list(product((-1, 0, 1), repeat=3))) @ strides
        node_count = stencil[0, 0, 0].size
        return dia_array((stencil.reshape(27, -1), -offsets), shape=(node_count, node_count)).tocsr()

    def _integrate_volume_terms(self, diffusion_mm: Array | float, mua_per_mm: Array | float) -> Array:
        """Return the sum of the element stiffness and mass matrices, (8, 8, *elements)."""
        values, derivatives = _evaluate_shape_functions(3)
        tangents = np.tensordot(derivatives, _gather_corners(self.nodes_mm), 1).astype(np.float32)
        cofactors = [np.cross(tangents[axis - 2], tangents[axis - 1]) for axis in range(3)]
        determinants = np.abs(_compute_dot_products(cofactors[0], tangents[0]))
        coefficients, basis_products = [], []
        for i, j in product(range(3), repeat=2):
            coefficients.append(_compute_dot_products(cofactors[i], cofactors[j]) * (diffusion_mm / determinants))
            basis_products.append(_compute_outer_products(derivatives[i], derivatives[j]))
        coefficients.append(mua_per_mm * determinants)
        basis_products.append(_compute_outer_products(values, values))
        return np.tensordot(np.concatenate(basis_products) / 8, np.concatenate(coefficients), (0, 0))

    def compute_in_plane_weights(self, points: Array) -> tuple[Array, Array]:
        """Return the nodes within a layer and their bicubic weights, each (points, 16). Outside points are clamped."""
        disc_points = self.shape.map_to_disc(points)
        x, y = (disc_points / np.maximum(np.linalg.norm(disc_points, axis=-1, keepdims=True), 1)).T
        side_node_count = self.side_node_count
        rows, row_weights = _compute_cubic_weights(
            (_map_disc_to_square(y, x) + 1) / 2 * (side_node_count - 1), side_node_count
        )
        columns, column_weights = _compute_cubic_weights(
            (_map_disc_to_square(x, y) + 1) / 2 * (side_node_count - 1), side_node_count
        )
        nodes = rows[:, :, None] * side_node_count + columns[:, None]
        return nodes.reshape(-1, 16), _compute_outer_products(row_weights, column_weights).reshape(-1, 16)

    def compute_layer_weights(self, heights_mm: Array) -> tuple[Array, Array]:
        """Return the layers and their cubic interpolation weights, each (heights, 4)."""
        fractions = (heights_mm - self.shape.bottom_mm) / (self.shape.top_mm - self.shape.bottom_mm)
        return _compute_cubic_weights(fractions.clip(0, 1) * (self.layer_count - 1), self.layer_count)

    def build_interpolation_matrix(self, points: Array) -> csr_array:
        """Return the tricubic interpolation matrix, (points, nodes). Each row is also a unit point source's load."""
        layers, layer_weights = self.compute_layer_weights(points[:, 2])
        in_plane_nodes, in_plane_weights = self.compute_in_plane_weights(points)
        layer_size = self.side_node_count**2
        nodes = layers[:, :, None] * layer_size + in_plane_nodes[:, None]
        weights = _compute_outer_products(layer_weights, in_plane_weights)
        return build_sparse_rows(nodes.reshape(-1, 64), weights, self.layer_count * layer_size)


def build_sparse_rows(columns: Array, weights: Array, column_count: int) -> csr_array:
    """Return a float32 matrix, (rows, `column_count`), from `columns` and `weights` of shape (rows, entries)."""
    row_starts = np.arange(len(columns) + 1) * columns.shape[1]
    entries = weights.astype(np.float32).ravel()
    return csr_array((entries, columns.ravel(), row_starts), shape=(len(columns), column_count))


def _map_disc_to_square(x: Array, y: Array) -> Array:
    """Invert the elliptical grid mapping: return the square's coordinate along `x`. Swap the arguments for `y`."""
    even_term = 2 + x**2 - y**2
    odd_term = np.sqrt(8) * x
    u: Array = (np.sqrt(np.maximum(even_term + odd_term, 0)) - np.sqrt(np.maximum(even_term - odd_term, 0))) / 2
    return u


def _compute_cubic_weights(indices: Array, node_count: int) -> tuple[Array, Array]:
    """Return the four nodes nearest to each fractional index and their Lagrange weights, each (indices, 4)."""
    nodes = np.clip(indices.astype(int) - 1, 0, node_count - 4)[:, None] + np.arange(4)
    d0, d1, d2, d3 = indices - nodes.T
    return nodes, np.stack([-d1 * d2 * d3 / 6, d0 * d2 * d3 / 2, -d0 * d1 * d3 / 2, d0 * d1 * d2 / 6], -1)


def _evaluate_shape_functions(dimension_count: int) -> tuple[Array, Array]:
    """Return the multilinear shape functions, (points, corners), and their derivatives, (axes, points, corners)."""
    axes = range(dimension_count)
    derivatives = [
        reduce(np.kron, [_LINEAR_DERIVATIVES if axis == derivative_axis else _LINEAR_VALUES for axis in axes])
        for derivative_axis in axes
    ]
    return reduce(np.kron, [_LINEAR_VALUES] * dimension_count), np.array(derivatives)


def _get_corner_slices(corner: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the slices of a node lattice that select the same `corner` (0 or 1 along each axis) of every element."""
    return tuple(slice(1, None) if offset else slice(-1) for offset in corner)


def _gather_corners(nodes: Array) -> Array:
    """Return the element corners, (corners, *elements, 3), of a lattice of `nodes`."""
    return np.stack([nodes[_get_corner_slices(corner)] for corner in product((0, 1), repeat=nodes.ndim - 1)])


def _add_element_matrices(stencil: Array, element_matrices: Array) -> None:
    """Add `element_matrices`, (corners, corners, *elements), to `stencil`, (*neighbour offsets, *nodes)."""
    corners = list(enumerate(product((0, 1), repeat=stencil.ndim // 2)))
    for (row, row_corner), (column, column_corner) in product(corners, repeat=2):
        neighbour = 1 + np.subtract(column_corner, row_corner)
        stencil[(*neighbour, *_get_corner_slices(row_corner))] += element_matrices[row, column]


def _compute_outer_products(left_vectors: Array, right_vectors: Array) -> Array:
    products: Array = left_vectors[:, :, None] * right_vectors[:, None]
    return products


def _compute_dot_products(left_vectors: Array, right_vectors: Array) -> Array:
    products: Array = np.einsum("...i,...i", left_vectors, right_vectors)
    return products
