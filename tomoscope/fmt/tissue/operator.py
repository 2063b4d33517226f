"""The Born operator of a batch of animals, with the absorption that each one's excitation shows."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor

from tomoscope.fmt.tissue.diffusion import DiffusionSolver, VoxelMesh, stack_padded
from tomoscope.fmt.tissue.layout import VoxelLayout
from tomoscope.fmt.tissue.posterior import CoarseBasis, LinearPosterior

# A reading's relative variance has a constant term, and shot and read noise that grow as its excitation falls.
_MODEL_SD, _SHOT_VARIANCE, _READ_SD = 0.04, 1e-5, 3e-5
_MAX_INDEPENDENT_READINGS_PER_LAYER = 70  # model errors are correlated, so denser readings add no weight
_MAX_LOG_ABSORPTION_CHANGE = 1.5
PRIOR_SCALES = (1.0, 5.0)  # of the yield's standard deviation, in units of the mean apparent yield


class TissueOperator:
    """Linear maps between yield volumes and apparent yields: Born ratios over those of a uniform unit yield.

    Volumes are (batch, columns, z, y, x), and readings (batch, columns, readings). Lengths are in voxels.
    """

    def __init__(self, layouts: Sequence[VoxelLayout], excitation: Tensor) -> None:
        """`excitation` is (batch, readings), in any unit and on the device to be used. Zero marks an unused row."""
        arrays = {
            field.name: [torch.as_tensor(getattr(layout, field.name), device=excitation.device) for layout in layouts]
            for field in fields(VoxelLayout)
        }
        stacked = {
            name: stack_padded(tensors) if tensors[0].ndim else torch.stack(tensors) for name, tensors in arrays.items()
        }
        self.voxel_mm, self.depth, self.scattering = stacked["voxel_mm"], stacked["depth"], stacked["scattering"]
        self.segments, self.segment_classes = stacked["segments"], stacked["segment_classes"]
        self.source_distance, self.nominal_absorption = stacked["source_distance"], stacked["absorption"]
        self.has_labels = self.segments.flatten(1).any(1)
        self.body_fraction = (self.depth + 0.5).clamp(0, 1)[:, None]
        self._source_indices, self._detector_indices = stacked["source_indices"], stacked["detector_indices"]
        self._source_count, self._detector_count = stacked["sources"].shape[1], stacked["detectors"].shape[1]
        self._pair_indices = self._source_indices * self._detector_count + self._detector_indices
        self._mesh, self._extrapolation = VoxelMesh(self.depth), stacked["extrapolation"]
        self._nearest_nodes = self._mesh.node_indices.flatten(1).gather(1, stacked["nearest_inside"].flatten(1))
        self._probes = self._mesh.build_probes(
            torch.cat([stacked["sources"], stacked["detectors"]], 1), self._extrapolation
        )
        basis = CoarseBasis(self._mesh)

        self._solve_fields(self.nominal_absorption)
        self.weights = self._compute_weights(excitation)
        self.absorption = self._fit_absorption(basis, excitation)
        self._solve_fields(self.absorption)
        self.excitation_misfit = self._compute_misfit(excitation)
        self.sensitivity = self._apply_adjoint(self.weights[:, None])
        jacobian = torch.cat([self._compute_cell_jacobian(basis), self.apply_forward(self.segments).mT], 2)
        cell_sd = torch.where(self.has_labels, 0.6, 1.0)
        segment_sd = torch.full(self.segments.shape[:2], 2.0, device=excitation.device)
        self.posterior = LinearPosterior(
            basis, jacobian, self.weights, cell_sd, self.segments, segment_sd, PRIOR_SCALES
        )

    def compute_apparent_yield(self, born_ratios: Tensor) -> Tensor:
        """Return the uniform yield, in 1/mm, that would give each of the Born ratios."""
        unit_ratios = self.voxel_mm[:, None] * self._uniform_fluorescence / self._model_excitation
        apparent_yields: Tensor = born_ratios / unit_ratios[:, None] * (self.weights > 0)[:, None]
        return apparent_yields

    def apply_forward(self, volumes: Tensor) -> Tensor:
        """Return the apparent yields of yield volumes. Dye just outside the surface acts at the nearest node."""
        return self._compute_fluorescence(volumes) / self._uniform_fluorescence[:, None]

    def backproject_readings(self, readings: Tensor) -> Tensor:
        """Return each voxel's mean of the readings, weighted by their sensitivity to it."""
        return self._apply_adjoint(readings * self.weights[:, None]) / self.sensitivity.clamp(min=1e-12)

    def average_readings(self, readings: Tensor) -> Tensor:
        """Return the (batch, columns, 1) weighted mean."""
        return readings @ (self.weights / self.weights.sum(1, keepdim=True))[..., None]

    def _solve_fields(self, absorption: Tensor) -> None:
        solver = DiffusionSolver(self._mesh, absorption, self.scattering, self._extrapolation)
        fluence = solver.solve_probes(*self._probes)
        self._source_fields = fluence[..., : self._source_count].mT.contiguous()  # (batch, sources, nodes)
        self._detector_fields = fluence[..., self._source_count :]  # (batch, nodes, detectors)
        nodes, weights = (table[:, None, self._source_count :] for table in self._probes)
        corners = self._source_fields.gather(2, nodes.flatten(2).expand(-1, self._source_count, -1))
        excitation = (corners.unflatten(2, (-1, 8)) * weights).sum(-1)
        self._model_excitation = excitation.flatten(1).gather(1, self._pair_indices).clamp(min=1e-25)
        self._uniform_fluorescence = self._compute_fluorescence(self.body_fraction)[:, 0].clamp(min=1e-25)

    def _compute_fluorescence(self, volumes: Tensor) -> Tensor:
        flat = volumes.flatten(2)
        nodal = flat.new_zeros(*flat.shape[:2], self._detector_fields.shape[1])
        nodal.scatter_add_(2, self._nearest_nodes[:, None].expand_as(flat), flat)
        pairs = (nodal[:, :, None] * self._source_fields[:, None]).flatten(1, 2) @ self._detector_fields
        pairs = pairs.view(*flat.shape[:2], -1)
        return pairs.gather(2, self._pair_indices[:, None].expand(-1, flat.shape[1], -1))

    def _apply_adjoint(self, readings: Tensor) -> Tensor:
        pairs = readings.new_zeros(*readings.shape[:2], self._source_count * self._detector_count)
        scaled = readings / self._uniform_fluorescence[:, None]
        pairs.scatter_add_(2, self._pair_indices[:, None].expand_as(scaled), scaled)
        fluence = pairs.view(len(pairs), -1, self._detector_count) @ self._detector_fields.mT
        nodal = (fluence.unflatten(1, (-1, self._source_count)) * self._source_fields[:, None]).sum(2)
        flat = nodal.gather(2, self._nearest_nodes[:, None].expand(-1, nodal.shape[1], -1))
        volumes: Tensor = flat.unflatten(2, self.depth.shape[1:])
        return volumes

    def _compute_cell_jacobian(self, basis: CoarseBasis) -> Tensor:
        """Return (batch, readings, cells), from each cell's mean fields. Rows sum to one, like the exact ones."""
        source_sums = basis.sum_cells(self._source_fields.mT).mT
        detector_means = (basis.sum_cells(self._detector_fields) / basis.node_counts.clamp(min=1)).mT
        bodies = torch.arange(len(source_sums), device=source_sums.device)[:, None]
        jacobian = source_sums[bodies, self._source_indices] * detector_means[bodies, self._detector_indices]
        return jacobian / jacobian.sum(2, keepdim=True).clamp(min=1e-30)

    def _compute_weights(self, excitation: Tensor) -> Tensor:
        dimming = excitation.amax(1, keepdim=True) / excitation.clamp(min=1e-30)
        variance = _MODEL_SD**2 + _SHOT_VARIANCE * dimming + (_READ_SD * dimming.clamp(max=1e12)) ** 2
        is_used = (excitation > 0) & (self._model_excitation > 1e-20)
        reading_limit = _MAX_INDEPENDENT_READINGS_PER_LAYER * self.depth.shape[1]
        weights: Tensor = is_used / variance * (reading_limit / is_used.sum(1, keepdim=True)).clamp(max=1)
        return weights

    def _compute_misfit(self, excitation: Tensor) -> Tensor:
        """Return the (batch, 1, readings) logarithm of the measured over the modelled excitation, less its mean."""
        misfit = ((excitation.clamp(min=1e-30).log() - self._model_excitation.log()) * (self.weights > 0))[:, None]
        centred_misfit: Tensor = (misfit - self.average_readings(misfit)).clamp(-4, 4)
        return centred_misfit

    def _fit_absorption(self, basis: CoarseBasis, excitation: Tensor) -> Tensor:
        """Take one Gauss-Newton step on the absorption's logarithm. The excitation's unit is a nuisance parameter."""
        nominal = self.nominal_absorption[:, None]
        regions = torch.cat([self.segments, torch.ones_like(nominal)], 1)
        nodal_absorption = self._mesh.gather_nodes(self.nominal_absorption).flatten(1)[..., None]
        cell_absorption = basis.sum_cells(nodal_absorption) / basis.node_counts.clamp(min=1)
        cell_jacobian = self._compute_cell_jacobian(basis) * cell_absorption.mT
        region_jacobian = self.apply_forward(regions * nominal * self.body_fraction).mT
        path_lengths = (self._uniform_fluorescence / self._model_excitation * (self.weights > 0))[..., None]
        jacobian = -path_lengths * torch.cat([cell_jacobian, region_jacobian], 2)
        jacobian = jacobian - self.average_readings(jacobian.mT).mT
        region_sd = torch.full(regions.shape[:2], 0.3, device=nominal.device)
        cell_sd = torch.where(self.has_labels, 0.2, 0.55)
        posterior = LinearPosterior(basis, jacobian, self.weights / 4, cell_sd, regions, region_sd)
        log_change = posterior.compute_means(self._compute_misfit(excitation))[:, 0, 0]
        return self.nominal_absorption * log_change.clamp(-_MAX_LOG_ABSORPTION_CHANGE, _MAX_LOG_ABSORPTION_CHANGE).exp()
