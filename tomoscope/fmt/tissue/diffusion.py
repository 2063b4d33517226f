"""A direct finite-volume solver for the diffusion equation, in a batch of voxelised bodies.

Lengths are in voxels. The unknowns are the voxels whose centre is inside the body, and each layer's are stored in
`node_count` slots. The Robin boundary is imposed by the ghost-fluid method: the fluence is continued linearly to zero
at the extrapolated boundary, which is exact for a plane wall of any orientation.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_NEIGHBOUR_STEPS = ((-1, 1), (-1, -1), (-2, 1), (-2, -1), (-3, 1), (-3, -1))  # (axis, step); the z axis is last
_BELOW, _ABOVE = 5, 4
_CORNERS = [(z, y, x) for z in (0, 1) for y in (0, 1) for x in (0, 1)]


def _get_neighbours(volume: Tensor, axis: int, step: int) -> Tensor:
    """Return each voxel's neighbour along an axis; a voxel on the face of the box is its own neighbour."""
    size = volume.shape[axis]
    return volume.index_select(axis, (torch.arange(size, device=volume.device) + step).clamp(0, size - 1))


class VoxelMesh:
    """The nodes of a batch of bodies, from their signed depth below the surface, (batch, z, y, x)."""

    def __init__(self, depth: Tensor) -> None:
        self.depth, self.is_inside = depth, depth > 0
        layers = self.is_inside.flatten(2)
        self.node_count = int(layers.sum(2).max())
        self._positions = (~layers).to(torch.uint8).argsort(dim=2, stable=True)[..., : self.node_count]
        self.is_node = layers.gather(2, self._positions)  # False in a layer's unused slots
        self.slots = (layers.cumsum(2) - 1).clamp(min=0).view(depth.shape)  # within the layer
        layer_starts = self.node_count * torch.arange(depth.shape[1], device=depth.device)
        self.node_indices = self.slots + layer_starts[:, None, None]

    def gather_nodes(self, volume: Tensor) -> Tensor:
        """Return (..., batch, z, nodes) from (..., batch, z, y, x), with 0 in the unused slots."""
        positions = self._positions.expand(*volume.shape[:-2], -1)
        return volume.flatten(-2).gather(-1, positions) * self.is_node

    def build_probes(self, points: Tensor, extrapolation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the node indices and trilinear weights, each (batch, points, 8), at fractional (z, y, x) indices.

        Corners outside the body are left out, and the rest are rescaled to be exact for the linear boundary profile.
        """
        sizes = torch.tensor(self.depth.shape[1:], device=points.device)
        low = points.floor().clamp(min=0).minimum(sizes - 2)
        offsets = torch.tensor(_CORNERS, device=points.device)
        fractions = (points - low).clamp(1e-3, 1 - 1e-3)[:, :, None]
        weights = torch.where(offsets > 0, fractions, 1 - fractions).prod(-1)
        z, y, x = (low.long()[:, :, None] + offsets).unbind(-1)
        voxels = ((z * sizes[1] + y) * sizes[2] + x).flatten(1)
        depth, nodes = (
            volume.flatten(1).gather(1, voxels).view_as(weights) for volume in (self.depth, self.node_indices)
        )
        profile = weights * (depth + extrapolation[:, None, None])
        inside_profile = (profile * (depth > 0)).sum(-1, keepdim=True)
        rescaling = (profile.sum(-1, keepdim=True) / inside_profile.clamp(min=1e-9)).clamp(min=1)
        return nodes, weights * (depth > 0) * rescaling


class DiffusionSolver:
    """Block LDL factorisation by layers. Each Schur complement is inverted, so a solve is only matrix products."""

    def __init__(self, mesh: VoxelMesh, absorption: Tensor, scattering: Tensor, extrapolation: Tensor) -> None:
        """`absorption` and reduced `scattering` are (batch, z, y, x); the `extrapolation` length is (batch,)."""
        self.mesh = mesh
        diffusion = 1 / (3 * (absorption + scattering))
        diagonal, couplings, slots = absorption, [], []
        wall_distance = mesh.depth.clamp(min=0) + extrapolation[:, None, None, None]
        for axis, step in _NEIGHBOUR_STEPS:
            neighbour_depth = _get_neighbours(mesh.depth, axis, step)
            coupling = 2 / (1 / diffusion + 1 / _get_neighbours(diffusion, axis, step)) * (neighbour_depth > 0)
            coupling.select(axis, -1 if step > 0 else 0).zero_()  # no flux through the faces of the box
            leakage = diffusion * (mesh.depth - neighbour_depth).clamp(0, 1) / wall_distance * (neighbour_depth <= 0)
            diagonal = diagonal + coupling + leakage
            couplings.append(coupling)
            slots.append(_get_neighbours(mesh.slots, axis, step))
        self._couplings, self._slots = (mesh.gather_nodes(torch.stack(volumes)) for volumes in (couplings, slots))
        self._inverses = self._factorise_layers(mesh.gather_nodes(diagonal) + ~mesh.is_node)

    def _factorise_layers(self, diagonal: Tensor) -> list[Tensor]:
        inverses: list[Tensor] = []
        for layer in range(diagonal.shape[1]):
            slots, couplings = (table[:4, :, layer].permute(1, 2, 0) for table in (self._slots, self._couplings))
            block = torch.diag_embed(diagonal[:, layer]).scatter_add_(2, slots, -couplings)
            if layer:
                half_product = self._apply_coupling(inverses[-1], _BELOW, layer)
                block -= self._apply_coupling(half_product.mT, _BELOW, layer)
            inverses.append(invert_positive_definite(block))
        return inverses

    def _apply_coupling(self, values: Tensor, direction: int, layer: int) -> Tensor:
        """Multiply (batch, nodes, columns) of the adjacent layer by minus the off-diagonal block of `layer`."""
        slots = self._slots[direction, :, layer, :, None].expand(-1, -1, values.shape[2])
        return values.gather(1, slots) * self._couplings[direction, :, layer, :, None]

    def solve_loads(self, loads: Tensor) -> Tensor:
        """Return the fluence for (batch, z * nodes, columns) loads."""
        fields: list[Tensor] = []
        for layer, load in enumerate(loads.split(self.mesh.node_count, 1)):
            fields.append(
                self._inverses[layer] @ (load + self._apply_coupling(fields[-1], _BELOW, layer) if layer else load)
            )
        for layer in reversed(range(len(fields) - 1)):
            fields[layer].baddbmm_(self._inverses[layer], self._apply_coupling(fields[layer + 1], _ABOVE, layer))
        return torch.cat(fields, 1)

    def solve_probes(self, nodes: Tensor, weights: Tensor) -> Tensor:
        """Return the (batch, z * nodes, probes) fluence of a unit source at each probe."""
        loads = weights.new_zeros(len(nodes), len(self._inverses) * self.mesh.node_count, nodes.shape[1])
        return self.solve_loads(loads.scatter_add_(1, nodes.mT, weights.mT))


def invert_positive_definite(matrices: Tensor) -> Tensor:
    """Invert a (batch, n, n) stack by Cholesky factorisation."""
    factor = torch.linalg.cholesky_ex(matrices).L
    if not matrices.is_cuda:
        return torch.cholesky_inverse(factor)
    # CUDA's `cholesky_inverse` loops over the batch, whereas its triangular solve is batched.
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse_factor: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse_factor.mT @ inverse_factor


def stack_padded(tensors: list[Tensor]) -> Tensor:
    """Stack tensors whose first axes differ in length, padding them with zeros."""
    length = max(len(tensor) for tensor in tensors)
    return torch.stack([pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, length - len(tensor))) for tensor in tensors])
