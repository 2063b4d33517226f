"""Simulated FMT training problems, with realistic model errors and noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.phantoms import generate_targets, rasterise_targets
from tomoscope.fmt.geometry.grid import VoxelGrid, sum_pool_volume
from tomoscope.fmt.inverse.operator import ForwardOperator, build_operator, compute_sensitivity_matrix
from tomoscope.fmt.inverse.problem import InverseProblem

_TARGET_COUNT_PROBABILITIES = (0.06, 0.14, 0.42, 0.27, 0.11)  # of 0 to 4 targets
_GAIN_WAVE_COUNT = 12


@dataclass(frozen=True)
class OptodeLayout:
    """The assumed and true (readings, 3) optode positions, and each reading's (readings, 2) position in the image."""

    sources_mm: Array
    detectors_mm: Array
    true_sources_mm: Array
    true_detectors_mm: Array
    image_positions_mm: Array


@dataclass(frozen=True, eq=False)
class FmtExample:
    problem: InverseProblem
    targets: tuple[SimulatedTarget, ...]


class TrainingRig:
    """One body and optode layout. Its matrices are built once, so that each example is fast to generate."""

    def __init__(
        self,
        assumed_body: Body,
        true_body: Body,
        layout: OptodeLayout,
        autofluorescence: Callable[[VoxelGrid], Array] | None = None,
    ) -> None:
        self.operator: ForwardOperator = build_operator(assumed_body, layout.sources_mm, layout.detectors_mm)
        grid, voxels = self.operator.grid, self.operator.voxels
        self._autofluorescence = None if autofluorescence is None else autofluorescence(grid).flat[voxels]
        self._true_body, self._layout = true_body, layout
        true_pairs = layout.true_sources_mm, layout.true_detectors_mm
        self._true_excitation = np.maximum(true_body.compute_excitation(*true_pairs), 1e-20)
        self._true_matrix = compute_sensitivity_matrix(true_body, *true_pairs, grid, voxels, self.operator.binning)

    def draw_example(
        self, rng: np.random.Generator, target_count: int | None = None, is_phantom: bool = False
    ) -> FmtExample:
        """Draw random targets near the laser's plane, and simulate their noisy readings."""
        laser_height_mm = self._layout.sources_mm[:, 2].mean()
        half_range_mm = min(np.ptp(self._layout.detectors_mm[:, 2]) / 2 + 1, 7) * rng.choice([0.5, 1])
        if target_count is None:
            target_count = rng.choice(len(_TARGET_COUNT_PROBABILITIES), p=_TARGET_COUNT_PROBABILITIES)
        height_range_mm = laser_height_mm - half_range_mm, laser_height_mm + half_range_mm
        targets = generate_targets(rng, self._true_body, height_range_mm, target_count, is_phantom)
        excitation, fluorescence = self._simulate_readings(rng, self._simulate_born_ratios(rng, targets))
        return FmtExample(InverseProblem.from_readings(self.operator, excitation, fluorescence), targets)

    def _simulate_born_ratios(self, rng: np.random.Generator, targets: tuple[SimulatedTarget, ...]) -> Array:
        """Return the noise-free (readings,) Born ratios of `targets`, and at random of a diffuse background too."""
        operator = self.operator
        fine_grid = operator.grid.refine_twofold()
        amounts = sum_pool_volume(rasterise_targets(targets, fine_grid), 2).flat[operator.voxels] * fine_grid.step_mm**3
        nonzero_rows = np.flatnonzero(amounts)
        ratios = amounts[nonzero_rows] @ self._true_matrix[nonzero_rows]
        background_probability = 0.2 if self._autofluorescence is None else 0.7
        if rng.random() < background_probability or not targets:
            basis = operator.background_basis[2:]
            random_background = np.exp(rng.uniform(0, 0.5) * rng.standard_normal(len(basis))) @ basis
            background = random_background if self._autofluorescence is None else self._autofluorescence
            background_ratios = background.astype(np.float32) @ self._true_matrix
            matched_ratios = background_ratios / background_ratios.mean() * (ratios.mean() or 1e-3)
            ratios = ratios + matched_ratios * 10 ** rng.uniform(-1.3, 0.3)
        return np.asarray((operator.binning > 0).T @ ratios)

    def _simulate_readings(self, rng: np.random.Generator, ratios: Array) -> tuple[Array, Array]:
        """Return the excitation and fluorescence, with gain errors and proportional, shot and read noise."""
        excitation = self._true_excitation * self._sample_gain_error(rng, 0.5, 0.08)
        fluorescence = excitation * ratios * self._sample_gain_error(rng, 0.25, 0.04)
        excitation = excitation * self._sample_gain_error(rng, 0.3, 0.06)
        excitation = excitation * (1 + 0.01 * rng.random() * rng.standard_normal(len(ratios)))
        mean_fluorescence = fluorescence.mean()
        proportional_noise, shot_noise, read_noise = rng.standard_normal((3, len(ratios)))
        fluorescence = fluorescence * (1 + max(rng.uniform(-0.015, 0.08), 0.005) * proportional_noise)
        if rng.random() < 0.4:
            shot_deviation = np.sqrt(np.abs(fluorescence) * mean_fluorescence)
            fluorescence += 0.04 * rng.random() * (shot_deviation * shot_noise + 0.3 * mean_fluorescence * read_noise)
        return excitation, fluorescence

    def _sample_gain_error(self, rng: np.random.Generator, probability: float, max_deviation: float) -> Array:
        """Return a smooth log-normal (readings,) gain, from random Fourier features; 1 except with `probability`.

        Half of the draws are a function of the image position, and so are equal in every projection.
        """
        layout = self._layout
        is_fixed_pattern = rng.random() < 0.5
        positions_mm = layout.image_positions_mm if is_fixed_pattern else np.c_[layout.sources_mm, layout.detectors_mm]
        wave_vectors = rng.standard_normal((positions_mm.shape[1], _GAIN_WAVE_COUNT)) / rng.uniform(3, 15)
        phases = positions_mm @ wave_vectors + rng.uniform(0, 7, _GAIN_WAVE_COUNT)
        unit_field = np.cos(phases).sum(1) / np.sqrt(_GAIN_WAVE_COUNT / 2)
        return np.asarray(np.exp(unit_field * max_deviation * rng.random() * (rng.random() < probability)))
