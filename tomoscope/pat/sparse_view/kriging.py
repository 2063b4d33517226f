"""Kriging: the best linear estimate of the missing elements of a ring or arc, at each frequency."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tomoscope.core.arrays import Array
from tomoscope.pat.backends.elimination import VECTOR_WIDTH, solve_augmented_system
from tomoscope.pat.backends.tensors import convert_to_tensor, view_as_complex_pairs, view_as_real_pairs
from tomoscope.pat.backends.threads import run_in_openmp_team
from tomoscope.pat.signals import Signals
from tomoscope.pat.sparse_view.covariance import (
    CORRELATIONS,
    DISC_COUNT,
    PHASES,
    CovarianceModel,
    compute_wave_correlations,
)
from tomoscope.pat.view import ArrayView

_NUGGET = 0.004  # minimum noise, as a fraction of the variance
_LOG_ANGLE_RESOLUTION = 16384  # steps per factor of e; the rounding error must be far below the nugget
_MAX_CPU_BATCH_VALUES = 1 << 20  # covariance entries in one batch, to fit the cache


def _quantise_angles(view: ArrayView, element_indices: Array) -> tuple[Array, Array]:
    """Return the distinct angles between elements, up to pi, and indices into them, (elements, measured elements)."""
    azimuths_deg = view.array.coordinates
    differences_deg = np.abs(azimuths_deg[element_indices, None] - azimuths_deg[view.used_elements])
    half_turns = np.minimum(differences_deg, 360 - differences_deg) / 180
    bins = (0.5 - _LOG_ANGLE_RESOLUTION * np.log(half_turns.clip(6e-6, 1))).astype(int)
    is_occupied = np.bincount(bins.ravel()) > 0
    angles_rad = np.pi * np.exp(-np.flatnonzero(is_occupied) / _LOG_ANGLE_RESOLUTION)
    return angles_rad, (is_occupied.cumsum() - 1)[bins]


def solve_by_elimination(matrices: Tensor, right_hand_sides: Tensor) -> Tensor:
    """Solve positive definite `matrices`, (batch, n, n), for `right_hand_sides`, (batch, n, m), on the CPU."""
    batch_size, size, column_count = right_hand_sides.shape
    padding = right_hand_sides.new_zeros(batch_size, size, -(size + column_count) % VECTOR_WIDTH)
    augmented = torch.cat([matrices, right_hand_sides, padding], dim=2)
    run_in_openmp_team(solve_augmented_system, list(augmented.numpy()))
    return augmented[..., size : size + column_count]


def solve_by_cholesky(matrices: Tensor, right_hand_sides: Tensor) -> Tensor:
    """Solve the same systems on any device, without the error check that would synchronise a GPU."""
    factors = torch.linalg.cholesky_ex(matrices).L
    intermediate = torch.linalg.solve_triangular(factors, right_hand_sides, upper=False)
    solutions: Tensor = torch.linalg.solve_triangular(factors.mT, intermediate, upper=True)
    return solutions


class _GroupBatch(NamedTuple):
    """Consecutive frequency groups that are solved together, padded to the size of the largest."""

    groups: slice
    frequencies: slice
    padded_frequencies: Tensor  # (groups, largest group size): frequency indices
    valid_indices: Tensor  # (2, frequencies): the entries of `padded_frequencies` that are not padding


def _split_group_batches(group_edges: Array, batch_size: int, device: torch.device) -> list[_GroupBatch]:
    batches = []
    for start in range(0, len(group_edges) - 1, batch_size):
        edges = group_edges[start : start + batch_size + 1]
        group_sizes = np.diff(edges)
        offsets = np.arange(group_sizes.max())
        padded_frequencies = convert_to_tensor(np.minimum(edges[:-1, None] + offsets, edges[-1] - 1), device)
        valid_indices = convert_to_tensor(np.stack(np.nonzero(offsets < group_sizes[:, None])), device)
        groups, frequencies = slice(start, start + batch_size), slice(edges[0], edges[-1])
        batches.append(_GroupBatch(groups, frequencies, padded_frequencies, valid_indices))
    return batches


class Kriging:
    """Precomputed for one view's elements and sampling. The covariance is fitted on the CPU and applied on `device`.

    Each frequency group is one linear system. A GPU solves all of them in one batch, and a CPU in cache-sized batches.
    """

    def __init__(self, view: ArrayView, device: torch.device) -> None:
        self._covariance = covariance = CovarianceModel(view)
        self._measured_indices = convert_to_tensor(view.used_elements, device)
        self._missing_indices = convert_to_tensor(view.missing_elements, device)
        self._measured_phase_factors = convert_to_tensor(covariance.phase_factors[view.used_elements], device)
        self._inverse_phase_factors = convert_to_tensor(covariance.phase_factors[view.missing_elements].conj(), device)

        angles_rad, angle_indices = _quantise_angles(view, np.r_[view.used_elements, view.missing_elements])
        log_phases = np.log(covariance.group_phases / PHASES[0])[:, None] + np.log(2 * np.sin(angles_rad / 2))
        table_coordinates = convert_to_tensor(2 * log_phases / np.log(PHASES[-1] / PHASES[0]) - 1, device)
        self._sample_grid = functional.pad(table_coordinates[:, None, :, None], (0, 1))
        self._correlations = convert_to_tensor(CORRELATIONS, device)
        self._wave_tables = convert_to_tensor(compute_wave_correlations(covariance.group_phases, angles_rad), device)
        self._angle_indices = convert_to_tensor(angle_indices.ravel(), device)

        cpu_batch_size = max(_MAX_CPU_BATCH_VALUES // angle_indices.size, 2)
        batch_size = cpu_batch_size if device.type == "cpu" else len(covariance.group_edges)
        self._batches = _split_group_batches(covariance.group_edges, batch_size, device)

    def fit_covariance(self, signals: Signals) -> tuple[Array, Array, Array]:
        """Return the arguments of `__call__`: the spectra, the element gains and the covariance's mixture weights."""
        gains = self._covariance.estimate_gains(signals)
        return signals.spectra, gains, self._covariance.fit_mixture_weights(signals, gains)

    def __call__(self, spectra: Tensor, gains: Tensor, mixture_weights: Tensor) -> Tensor:
        """Return the spectra, (all elements, frequencies): measured ones unchanged, missing ones estimated."""
        measured_count = len(gains)
        tables = (mixture_weights[:, :DISC_COUNT] @ self._correlations)[:, None, None]
        tables = functional.grid_sample(tables, self._sample_grid, padding_mode="border", align_corners=True)[:, 0, 0]
        tables += (mixture_weights[:, DISC_COUNT:-1, None] * self._wave_tables).sum(1)
        noise_variances = (mixture_weights[:, -1:] + _NUGGET) / gains**2
        frequency_count = self._measured_phase_factors.shape[1]
        observations = spectra[:, :frequency_count] * self._measured_phase_factors / gains[:, None]
        solve_systems = solve_by_elimination if spectra.is_cpu else solve_by_cholesky
        output = spectra.new_zeros(measured_count + len(self._missing_indices), spectra.shape[1])
        output.index_copy_(0, self._measured_indices, spectra)
        for groups, frequencies, padded_frequencies, valid_indices in self._batches:
            angle_indices = self._angle_indices.expand(len(padded_frequencies), -1)
            covariances = tables[groups].gather(1, angle_indices).unflatten(1, (-1, measured_count))
            measured_covariances, cross_covariances = covariances[:, :measured_count], covariances[:, measured_count:]
            measured_covariances.diagonal(dim1=1, dim2=2).add_(noise_variances[groups])
            right_hand_sides = view_as_real_pairs(observations[:, padded_frequencies]).transpose(0, 1)
            weights = solve_systems(measured_covariances, right_hand_sides)
            padded_estimates = view_as_complex_pairs(cross_covariances @ weights).transpose(0, 1)
            estimates = padded_estimates[:, valid_indices[0], valid_indices[1]]
            output[self._missing_indices, frequencies] = estimates * self._inverse_phase_factors[:, frequencies]
        return output
