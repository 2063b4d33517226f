"""The Bayesian approximation error of the Born ratios after an absorption map has been fitted.

The excitation resolves organs coarsely and cannot separate absorption from scattering. Conditioning a Gaussian prior
on both maps on the excitation misfit gives a posterior mean and covariance of the remaining optical error. Both are
propagated to the ratios to first order: the mean is subtracted and the covariance is marginalised.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.fem import MeshedBody
from tomoscope.fmt.forward.linearisation import JACOBIAN_MESH_STEP_MM, Linearisation, apply_gaussian_covariance
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.inverse.noise import build_smooth_patterns
from tomoscope.fmt.inverse.operator import ForwardOperator
from tomoscope.fmt.inverse.spots import SpotFit, refit_spots

# Errors are represented in a smooth basis over each source's detectors.
_BASIS_SIZE = 500
_MAX_BASIS_SIZE_PER_SOURCE = 60
_BASIS_CORRELATION_LENGTH_MM = 10.0
_ERROR_PATTERN_COUNT = 64
# The prior on log mua and log musp.
_ORGAN_STDS = np.array([[0.5], [0.3]], np.float32)
_CORRELATION_LENGTHS_MM = (1.5, 4.0)  # of organ boundaries and of whole organs
_BULK_STD = 0.2
# Standard deviations of log excitation.
_SOURCE_POWER_STD = 0.01
_GLOBAL_SCALE_STD = 1.0
_CANDIDATE_NOISE_STDS = 0.017 * 2.0 ** np.arange(6)  # selected by marginal likelihood, as fur and skin add noise
_ERROR_INFLATION = 2.0  # sharp, high-contrast organs are neither Gaussian nor first-order perturbations
_REFIT_HETEROGENEITY = 1.0  # lower than in the search, which must not classify autofluorescent organs as spots
_SPOT_SIGMA_MM = 1.0


def refit_with_approximation_error(body: MeshedBody, spots: SpotFit) -> SpotFit:
    """Refit `spots` with the approximation error. `body` has the fitted map that their operator was built from."""
    if not len(spots):
        return spots
    error_model = spots.error_model
    problem = error_model.problem
    mean_error, patterns = estimate_ratio_errors(
        body, problem.operator, problem.excitation_misfit, _rasterise_dye(spots)
    )
    error_model = replace(
        error_model,
        problem=replace(problem, ratios=problem.ratios - mean_error),
        gain_patterns=np.c_[error_model.gain_patterns, _ERROR_INFLATION * patterns / problem.noise[:, None]],
    )
    return refit_spots(spots, [error_model, replace(error_model, heterogeneity=_REFIT_HETEROGENEITY)])


def estimate_ratio_errors(
    body: MeshedBody, operator: ForwardOperator, misfit: Array, amounts: Array
) -> tuple[Array, Array]:
    """Return the posterior of (true - modelled) ratios: its mean and a covariance factor, (readings, patterns).

    `misfit`, (readings,), is log(measured / modelled excitation) up to a constant. `amounts` is (voxels,).
    """
    prior = _build_excitation_prior(body, operator)
    jacobian, ratios = prior.linearisation.compute_fluorescence_jacobian(_get_voxel_centres(operator), amounts)
    jacobian -= prior.jacobian  # now the Jacobian of the log ratios

    observed_coefficients = misfit @ prior.basis @ prior.eigenvectors
    candidate_variances = prior.eigenvalues + _CANDIDATE_NOISE_STDS[:, None] ** 2
    negative_log_likelihoods = (observed_coefficients**2 / candidate_variances + np.log(candidate_variances)).sum(1)
    observed_stds = np.sqrt(candidate_variances[negative_log_likelihoods.argmin()])

    gain = _contract_maps(jacobian, prior.cross_covariance) @ prior.eigenvectors / observed_stds
    prior_covariance = _contract_maps(jacobian, _apply_prior_covariance(jacobian, prior.linearisation.grid))
    eigenvalues, eigenvectors = _decompose_covariance(prior_covariance - gain @ gain.T)
    ratio_basis = prior.basis * ratios[:, None]
    mean_error = ratio_basis @ (gain @ (observed_coefficients / observed_stds))
    return mean_error, ratio_basis @ (eigenvectors * np.sqrt(eigenvalues))[:, -_ERROR_PATTERN_COUNT:]


class _ExcitationPrior(NamedTuple):
    """The prior on the excitation's basis coefficients. It is independent of the dye, so a time series reuses it."""

    basis: Array  # (readings, coefficients), orthonormal
    linearisation: Linearisation
    jacobian: Array  # (coefficients, 2, voxels)
    cross_covariance: Array  # (coefficients, 2, voxels): between the coefficients and the maps
    eigenvalues: Array  # of the coefficients' covariance
    eigenvectors: Array


@lru_cache(maxsize=1)
def _build_excitation_prior(body: MeshedBody, operator: ForwardOperator) -> _ExcitationPrior:
    def count_patterns_per_source(source_count: int) -> int:
        return int(np.clip(_BASIS_SIZE // source_count, 1, _MAX_BASIS_SIZE_PER_SOURCE))

    sources, detectors = operator.sources_mm, operator.detectors_mm
    basis = build_smooth_patterns(sources, detectors, _BASIS_CORRELATION_LENGTH_MM, count_patterns_per_source)
    basis = basis[:, basis.any(0)]
    basis /= np.linalg.norm(basis, axis=0)
    coarse_body = replace(body, step_mm=JACOBIAN_MESH_STEP_MM)
    linearisation = Linearisation(coarse_body, sources, detectors, csr_array(basis.T))
    jacobian = linearisation.compute_excitation_jacobian()
    cross_covariance = _apply_prior_covariance(jacobian, linearisation.grid)
    constant_coefficients = basis.sum(0)
    is_same_source = linearisation.output_sources == linearisation.output_sources[:, None]
    scale_variances = _GLOBAL_SCALE_STD**2 + _SOURCE_POWER_STD**2 * is_same_source
    scale_covariance = np.outer(constant_coefficients, constant_coefficients) * scale_variances
    covariance = _contract_maps(jacobian, cross_covariance) + scale_covariance
    return _ExcitationPrior(basis, linearisation, jacobian, cross_covariance, *_decompose_covariance(covariance))


def _apply_prior_covariance(jacobian: Array, grid: VoxelGrid) -> Array:
    """Multiply `jacobian`, (outputs, 2, voxels), by the prior covariance of the two maps."""
    correlated_term = sum(apply_gaussian_covariance(jacobian, grid, length_mm) for length_mm in _CORRELATION_LENGTHS_MM)
    product: Array = correlated_term * (_ORGAN_STDS**2 / len(_CORRELATION_LENGTHS_MM))
    product[:, 0] += _BULK_STD**2 * jacobian[:, 0].sum(1, keepdims=True)
    return product


def _decompose_covariance(covariance: Array) -> tuple[Array, Array]:
    """Return the eigenvalues, with negative rounding errors clipped, and the eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvalues.clip(0), eigenvectors


def _contract_maps(left_maps: Array, right_maps: Array) -> Array:
    """Return the inner products, (m, n) float64, of arrays of shape (m, maps, voxels) and (n, maps, voxels)."""
    return np.asarray(left_maps.reshape(len(left_maps), -1) @ right_maps.reshape(len(right_maps), -1).T, float)


def _get_voxel_centres(operator: ForwardOperator) -> Array:
    centres_mm: Array = operator.grid.compute_points().reshape(-1, 3)[operator.voxels]
    return centres_mm


def _rasterise_dye(spots: SpotFit) -> Array:
    """Return the amounts, (voxels,), of the spots and the non-negative part of the background."""
    offsets = _get_voxel_centres(spots.error_model.problem.operator) - spots.centres_mm[:, None]
    blobs = np.exp(-np.square(offsets / _SPOT_SIGMA_MM).sum(-1) / 2)
    amounts: Array = spots.amounts / blobs.sum(1) @ blobs
    background = spots.estimate_background()
    return amounts if background is None else amounts + background.clip(0)
