"""Training examples for MAP-PGAN in animals, simulated on the training device.

The readings are linear in the dye, so each mouse's light is solved once for every compartment and candidate lesion.
Any number of dye distributions then cost one matrix product each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool3d

from tomoscope.core.arrays import Array
from tomoscope.fmt.mouse.anatomy import ORGANS
from tomoscope.fmt.mouse.biodistribution import COMPARTMENTS, TUMOUR_UPTAKE_RANGE, Clearance, sample_uptake
from tomoscope.fmt.tissue.diffusion import DiffusionSolver, VoxelMesh, stack_padded
from tomoscope.fmt.tissue.features import compute_body_features
from tomoscope.fmt.tissue.operator import TissueOperator
from tomoscope.training.animal.scenes import DEEP_TUMOURS, SUBCUTANEOUS_SLOTS, TUBES, Scene, build_coarsening_matrices

_SOURCES_PER_SOLVE = 6
_CLEARANCES: tuple[Clearance, ...] = ("renal", "hepatic", "targeted", "arbitrary")
_IMPLANT_PROBABILITY = 0.1


class Examples(NamedTuple):
    born_ratios: Tensor  # (batch, columns, readings), with noise
    truth: Tensor  # (batch, columns, z, y, x): yield in 1/mm
    uptake: Tensor  # (batch, columns, components): the yield of each compartment and lesion


class MouseBatch:
    """Mice of one rig design, with their operators and the Born ratios of each component's unit yield."""

    def __init__(self, scenes: Sequence[Scene], device: torch.device) -> None:
        def stack_arrays(arrays: Sequence[Array]) -> Tensor:
            tensors = [torch.as_tensor(array, device=device) for array in arrays]
            return stack_padded(tensors) if tensors[0].ndim else torch.stack(tensors)

        truth = {
            name: stack_arrays([getattr(scene, name) for scene in scenes])
            for name in vars(scenes[0])
            if name != "layout"
        }
        source_indices = stack_arrays([scene.layout.source_indices for scene in scenes])
        is_reading = stack_arrays([np.ones(len(scene.detectors), bool) for scene in scenes])
        components = truth["components"] / 255
        excitation, fluorescence = _simulate_light(truth, components, source_indices)
        self._source_indices, self._excitation = source_indices, excitation * is_reading
        source_errors = 0.02 * torch.randn(len(scenes), truth["sources"].shape[1], device=device)
        noisy_excitation = _add_camera_noise(self._excitation[:, None], 3e4, 1e6)[:, 0] * (self._excitation > 0)
        self._noisy_excitation = noisy_excitation.clamp(min=0) * source_errors.gather(1, source_indices).exp()
        self.operator = TissueOperator([scene.layout for scene in scenes], self._noisy_excitation)
        self.body_features = compute_body_features(self.operator)
        self._fluorescence = fluorescence * is_reading[:, None] * (self.operator.voxel_mm * 2 / 3)[:, None, None]

        z_matrix, y_matrix, x_matrix = map(
            stack_arrays, ([matrix] for matrix in build_coarsening_matrices(components.shape[2:]))
        )
        self.components = torch.einsum("az,bczyx->bcayx", z_matrix[0], y_matrix[0] @ components @ x_matrix[0].T)
        self.organ_fractions = self.components[:, : len(ORGANS) + 1]
        self.regions = max_pool3d((self.components > 0.45).float(), 3, 1, 1).flatten(2) > 0  # with a margin, as an ROI
        self.lesion_centres, self.lesion_diameters = truth["lesion_centres"], truth["lesion_diameters"]
        self.lesion_volumes = self.components[:, len(COMPARTMENTS) :].sum((2, 3, 4))

    def sample_examples(self, rng: np.random.Generator, column_count: int) -> Examples:
        batch_size, device = len(self.components), self.components.device
        uptake = torch.as_tensor(_sample_component_uptake(rng, batch_size * column_count), device=device)
        uptake = uptake.view(batch_size, column_count, -1)
        uptake[..., len(COMPARTMENTS) :] *= (self.lesion_volumes > 0)[:, None]
        truth = (uptake @ self.components.flatten(2)).unflatten(2, self.components.shape[2:])
        fluorescence = uptake @ self._fluorescence

        # Filter bleed-through adds a multiple of the excitation, and the laser's power drifts between frames.
        mean_ratio = fluorescence.sum(2, keepdim=True) / self._excitation.sum(1)[:, None, None]
        fluorescence += 0.05 * torch.rand_like(mean_ratio) ** 4 * mean_ratio * self._excitation[:, None]
        drift = torch.randn(batch_size, column_count, 64, device=device) * 0.02 * torch.rand_like(mean_ratio) ** 2
        fluorescence *= 1 + drift.gather(2, self._source_indices[:, None].expand_as(fluorescence))
        fluorescence = _add_camera_noise(fluorescence, 3e3, 1e6)
        is_used = self._noisy_excitation[:, None] > 0
        return Examples(torch.where(is_used, fluorescence / self._noisy_excitation[:, None], 0), truth, uptake)


def _simulate_light(truth: dict[str, Tensor], components: Tensor, source_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (batch, readings) excitation and the (batch, components, readings) fluorescence, in voxel units."""
    mesh, extrapolation = VoxelMesh(truth["depth"]), truth["extrapolation"]
    excitation_solver, emission_solver = (
        DiffusionSolver(mesh, coefficients[:, 0], coefficients[:, 1], extrapolation)
        for coefficients in truth["coefficients"].unbind(1)
    )
    source_fields = excitation_solver.solve_probes(*mesh.build_probes(truth["sources"], extrapolation))
    nodes, weights = mesh.build_probes(truth["detectors"].flatten(1, 2), extrapolation)
    nodes, weights = (table.reshape(*source_indices.shape, -1) for table in (nodes, weights))
    bodies = torch.arange(len(nodes), device=nodes.device)[:, None, None]
    excitation = (source_fields[bodies, nodes, source_indices[..., None]] * weights).sum(2)

    nodal_components = mesh.gather_nodes(components.transpose(0, 1)).flatten(2).permute(1, 2, 0)
    fluorescence = excitation.new_zeros(*excitation.shape, components.shape[1])
    for first in range(0, source_fields.shape[2], _SOURCES_PER_SOLVE):
        loads = source_fields[:, :, first : first + _SOURCES_PER_SOLVE, None] * nodal_components[:, :, None]
        fields = emission_solver.solve_loads(loads.flatten(2)).view(loads.shape)
        columns = (source_indices - first)[..., None]
        is_in_chunk = (columns >= 0) & (columns < loads.shape[2])
        corners = fields[bodies, nodes, columns * is_in_chunk]
        fluorescence += (corners * (weights * is_in_chunk)[..., None]).sum(2)
    return excitation, fluorescence.mT


def _add_camera_noise(light: Tensor, min_peak_photons: float, max_peak_photons: float) -> Tensor:
    """Add shot noise, read noise, a dark offset and a relative error to (batch, columns, readings)."""
    peak = light.amax(2, keepdim=True)
    peak_photons = min_peak_photons * (max_peak_photons / min_peak_photons) ** torch.rand_like(peak)
    photon = peak / peak_photons
    relative_sd = 0.003 + 0.04 * torch.rand_like(peak) ** 3
    variance = photon * light.clamp(min=0) + (10 * photon) ** 2 + (relative_sd * light) ** 2
    return light + variance.sqrt() * torch.randn_like(light) + 2 * photon * torch.randn_like(peak)


def _sample_component_uptake(rng: np.random.Generator, example_count: int) -> Array:
    """Return (examples, compartments + lesions). An implant is a few bright lesions over faint autofluorescence."""
    candidates = np.stack([sample_uptake(rng, clearance, example_count) for clearance in _CLEARANCES])
    compartments = candidates[rng.integers(len(_CLEARANCES), size=example_count), np.arange(example_count)]
    is_implant = rng.random(example_count) < _IMPLANT_PROBABILITY
    has_lesions = is_implant | (rng.random(example_count) < 0.78)
    probabilities = np.r_[[0.8] * SUBCUTANEOUS_SLOTS, 0.25, [0.65 / DEEP_TUMOURS] * (DEEP_TUMOURS - 1), np.zeros(TUBES)]
    probabilities[SUBCUTANEOUS_SLOTS] = 0.12  # the one deep tumour that a segmentation may show
    implant_probabilities = np.r_[
        np.zeros(SUBCUTANEOUS_SLOTS), [0.4 / DEEP_TUMOURS] * DEEP_TUMOURS, [1.6 / TUBES] * TUBES
    ]
    is_present = rng.random((example_count, len(probabilities))) < np.where(
        is_implant[:, None], implant_probabilities, probabilities
    )
    log_low, log_high = np.log(TUMOUR_UPTAKE_RANGE)
    common_level = rng.uniform(log_low, log_high, (example_count, 1))
    lesions = np.exp(common_level + rng.normal(0, 0.25, is_present.shape)) * is_present * has_lesions[:, None]
    compartments[is_implant] = compartments[is_implant] ** 0.4 * np.exp(rng.uniform(-5, 0, (is_implant.sum(), 1)))
    return np.hstack([compartments, lesions], dtype=np.float32)
