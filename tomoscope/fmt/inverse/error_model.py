"""Gaussian models of the systematic errors in the Born ratios: gain errors, background and filter bleed-through."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.least_squares import solve_nnls
from tomoscope.fmt.inverse.noise import LowRankCovariance
from tomoscope.fmt.inverse.problem import InverseProblem

_EXTRA_GAIN_STD = 0.035
_BLEED_THROUGH_STD = 0.6  # relative to the median ratio
_PHANTOM_HETEROGENEITY = 0.6
_ANIMAL_HETEROGENEITY = 4.0
_MODEL_PENALTY = 4.0  # -2 log prior odds of a background, and of gain errors that the excitation does not show


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """Smooth gain errors and an optional diffuse background, both marginalised into the noise covariance."""

    problem: InverseProblem
    gain_patterns: Array  # (readings, patterns), whitened and scaled by their prior standard deviation
    penalty: float  # -2 log prior probability of this model, up to a constant
    background_std: float  # prior standard deviation of the constant background; 0 for no background
    heterogeneity: float = _PHANTOM_HETEROGENEITY  # that of the other basis functions, relative to the constant

    @cached_property
    def _basis_stds(self) -> Array:
        stds = np.full(len(self.problem.operator.background_basis), self.background_std * self.heterogeneity)
        stds[0] = self.background_std
        return stds

    @cached_property
    def covariance(self) -> LowRankCovariance:
        """The covariance of the whitened ratios."""
        if not self.background_std:
            return LowRankCovariance(self.gain_patterns)
        problem = self.problem
        bleed_through = np.full(len(problem.ratios), _BLEED_THROUGH_STD * np.median(problem.ratios))
        background_patterns = np.c_[problem.operator.background_ratios * self._basis_stds, bleed_through]
        return LowRankCovariance(np.c_[background_patterns / problem.noise[:, None], self.gain_patterns])

    def estimate_background(self, residuals: Array) -> Array | None:
        """Return the posterior mean of the background amounts, (voxels,), for the targets' whitened `residuals`."""
        if not self.background_std:
            return None
        weights = self.covariance.estimate_pattern_weights(residuals)[: len(self._basis_stds)]
        amounts: Array = (weights * self._basis_stds).astype(np.float32) @ self.problem.operator.background_basis
        return amounts

    def estimate_nonnegative_background(self, residuals: Array) -> Array:
        """Return the non-negative MAP estimate of the background amounts, (voxels,). Clipping would bias the fit."""
        operator = self.problem.operator
        design = operator.background_ratios * self._basis_stds / self.problem.noise[:, None]
        weights = solve_nnls(design.T @ design + np.eye(design.shape[1]), residuals @ design)
        amounts: Array = (weights * self._basis_stds).astype(np.float32) @ operator.background_basis
        return amounts


class AttenuationPrior(NamedTuple):
    """The Gaussian prior on the error of the model's effective attenuation coefficient."""

    mean_per_mm: float
    std_per_mm: float


def build_error_models(problem: InverseProblem) -> tuple[list[ErrorModel], AttenuationPrior]:
    """Return the candidate error models, simplest first, and the attenuation prior.

    The excitation is independent of the dye, so its misfit measures the model error. Its linear trend with
    source-detector distance gives the attenuation error. The remainder scales the gain errors and is itself a pattern.
    """
    operator = problem.operator
    distances_mm = np.linalg.norm(operator.sources_mm - operator.detectors_mm, axis=1)
    distances_mm -= distances_mm.mean()
    slope_per_mm = float(problem.excitation_misfit @ distances_mm / (distances_mm @ distances_mm + 1e-6))
    detrended_misfit = problem.excitation_misfit - slope_per_mm * distances_mm
    misfit_std = float(operator.smoother(detrended_misfit).std())
    signal_to_noise = (operator.smoother.estimate_magnitude(problem.ratios) / problem.noise)[:, None]

    def scale_gain_patterns(gain_std: float) -> Array:
        patterns = np.c_[gain_std * operator.gain_patterns, 0.7 * detrended_misfit, 0.5 * slope_per_mm * distances_mm]
        return np.asarray(signal_to_noise * patterns)

    uniform_ratios = operator.background_ratios[:, 0] / problem.noise
    max_background = float(np.linalg.norm(problem.ratios / problem.noise) / np.linalg.norm(uniform_ratios))
    gain_std = min(0.003 + 0.2 * misfit_std, 0.04)
    if operator.is_animal:  # model selection would explain autofluorescent organs as a smooth background plus spots
        models = [ErrorModel(problem, scale_gain_patterns(gain_std), 0.0, max_background / 5, _ANIMAL_HETEROGENEITY)]
    else:
        gain_models = [
            (scale_gain_patterns(gain_std), 0.0),
            (scale_gain_patterns(gain_std + _EXTRA_GAIN_STD), _MODEL_PENALTY),
        ]
        models = [
            ErrorModel(problem, patterns, gain_penalty + _MODEL_PENALTY * bool(background_std), background_std)
            for background_std in (0.0, max_background / 5, max_background)
            for patterns, gain_penalty in gain_models
        ]
    mean_per_mm = float(np.clip(-0.6 * slope_per_mm, -0.08, 0.08))
    std_per_mm = 0.002 + 0.6 * abs(mean_per_mm) + 0.1 * min(misfit_std, 0.2)
    return models, AttenuationPrior(mean_per_mm, std_per_mm)
