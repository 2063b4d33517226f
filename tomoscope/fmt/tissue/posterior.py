"""The linear Gaussian posterior mean of a volume, under a Markov random field prior on a grid twice as coarse."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool3d

from tomoscope.fmt.tissue.diffusion import VoxelMesh, invert_positive_definite

_PRIOR_RIDGE, _PRIOR_SCALE = 0.5, 0.2  # precision = scale * (graph Laplacian + ridge), whose inverse has variance 1
_RELATIVE_JITTER = 2e-5  # keeps a float32 Cholesky factorisation positive definite


class CoarseBasis:
    """The cubes of 2 x 2 x 2 voxels that hold part of a body."""

    def __init__(self, mesh: VoxelMesh) -> None:
        is_occupied = max_pool3d(mesh.is_inside[:, None].float(), 2)[:, 0] > 0
        self._box_shape = is_occupied.shape[1:]
        is_occupied = is_occupied.flatten(1)
        self.cell_count = int(is_occupied.sum(1).max())
        self._positions = (~is_occupied).to(torch.uint8).argsort(dim=1, stable=True)[:, : self.cell_count]
        self._is_cell = is_occupied.gather(1, self._positions)
        cell_indices = (is_occupied.cumsum(1) - 1).clamp(min=0).view(-1, 1, *self._box_shape)
        fine_indices = interpolate(cell_indices.float(), scale_factor=2)[:, 0].long()
        self._node_cells = mesh.gather_nodes(fine_indices).flatten(1)
        self._is_node = mesh.is_node.flatten(1)
        self.node_counts = self.sum_cells(self._is_node[..., None].float())  # (batch, cells, 1)

    def sum_cells(self, nodal: Tensor) -> Tensor:
        """Return the (batch, cells, columns) sums of (batch, nodes, columns), which is zero in unused slots."""
        sums = nodal.new_zeros(len(nodal), self.cell_count, nodal.shape[2])
        for body_sums, cells, values in zip(sums, self._node_cells, nodal, strict=True):
            body_sums.index_add_(0, cells, values)
        return sums

    def compute_prior_precision(self) -> Tensor:
        coordinates = torch.stack(torch.unravel_index(self._positions, self._box_shape), -1).float()
        is_adjacent = (torch.cdist(coordinates, coordinates) - 1).abs() < 0.2
        adjacency = (is_adjacent & self._is_cell[:, None] & self._is_cell[..., None]).float()
        return _PRIOR_SCALE * (torch.diag_embed(adjacency.sum(2) + _PRIOR_RIDGE) - adjacency)

    def interpolate_cells(self, values: Tensor) -> Tensor:
        """Return (batch, columns, z, y, x) from (batch, columns, cells), by normalised trilinear interpolation."""
        weighted = torch.cat([values, torch.ones_like(values[:, :1])], 1) * self._is_cell[:, None]
        boxes = weighted.new_zeros(*weighted.shape[:2], self._box_shape.numel())
        boxes.scatter_(2, self._positions[:, None].expand_as(weighted), weighted)
        volumes = interpolate(boxes.unflatten(2, self._box_shape), scale_factor=2, mode="trilinear")
        return volumes[:, :-1] / volumes[:, -1:].clamp(min=1e-3)


class LinearPosterior:
    """Maps readings to posterior means. The unknowns are the coarse cells and the amplitudes of some whole regions."""

    def __init__(
        self,
        basis: CoarseBasis,
        jacobian: Tensor,
        weights: Tensor,
        cell_sd: Tensor,
        regions: Tensor,
        region_sd: Tensor,
        prior_scales: Sequence[float] = (1.0,),
    ) -> None:
        """Factorise once for each of `prior_scales`, which multiply the prior's standard deviations.

        `jacobian` is (batch, readings, cells + regions), and `weights` the (batch, readings) inverse noise variances.
        `regions` is (batch, regions, z, y, x). `cell_sd` is (batch,), and `region_sd` (batch, regions).
        """
        self._basis, self._regions = basis, regions.flatten(2)
        self._weighted_jacobian = jacobian * weights[..., None]
        hessian = jacobian.mT @ self._weighted_jacobian
        hessian.diagonal(dim1=1, dim2=2).mul_(1 + _RELATIVE_JITTER)
        cell_count, precision = basis.cell_count, torch.zeros_like(hessian)
        precision[:, :cell_count, :cell_count] = basis.compute_prior_precision() / cell_sd[:, None, None] ** 2
        precision.diagonal(dim1=1, dim2=2)[:, cell_count:] = region_sd**-2
        self._covariances = [invert_positive_definite(hessian + precision / scale**2) for scale in prior_scales]

    def compute_means(self, readings: Tensor) -> Tensor:
        """Return (batch, columns, prior scales, z, y, x) for (batch, columns, readings)."""
        gradients = readings @ self._weighted_jacobian
        means = torch.stack([gradients @ covariance for covariance in self._covariances], 2).flatten(1, 2)
        volumes = self._basis.interpolate_cells(means[..., : self._basis.cell_count])
        volumes = volumes + (means[..., self._basis.cell_count :] @ self._regions).view_as(volumes)
        columns: Tensor = volumes.unflatten(1, (readings.shape[1], -1))
        return columns
