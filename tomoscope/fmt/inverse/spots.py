"""Parametric reconstruction: the smallest set of Gaussian spots that explains the readings.

Spots are added greedily and refined jointly by Levenberg-Marquardt. Bayesian model selection decides both the number
of spots and the error model.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.fmt.inverse.blobs import ATTENUATION_ROW, RATIO_ROW, compute_blob_responses
from tomoscope.fmt.inverse.error_model import ErrorModel, build_error_models
from tomoscope.fmt.inverse.problem import InverseProblem

# Penalties are in units of chi-squared.
_SPOT_PENALTY = 14.0  # noise alone rarely gives a spot this reduction at any position
_DETECTION_PENALTY = 5.0  # added for the first spot
_BACKGROUND_DETECTION_PENALTY = 16.0  # replaces it when the error model has a background
_ANIMAL_DETECTION_PENALTY = 10.0  # added in an animal, where a small autofluorescent organ resembles a faint spot
_MODEL_SEARCH_MARGIN = 6.0  # an error model is searched if its predicted cost is within this of the best

_LOG_AMOUNT_PRIOR_STD = 0.75  # between the spots of one sample
_EXCESS_VARIANCE_PRIOR_STDS_MM2 = np.array([0.3, 1.0])
_EXCESS_VARIANCE_BOUNDS_MM2 = (-0.55, 4.0)
_MIN_PRECISION = 0.01  # limits the uncertainty of a position to about the body's size

_PARAMETERS_PER_SPOT = 6  # x, y, z, log amount, isotropic and axial excess variance
_LOG_AMOUNTS = slice(3, -1, _PARAMETERS_PER_SPOT)
_MAX_SPOT_COUNT = 6
_MIN_DEPTH_MM = 1.0
_MAX_STEP_MM = 2.5
_MAX_ITERATIONS = 40
_SEARCH_TOLERANCE = 0.3
_FINAL_TOLERANCE = 0.01
_MIN_CANDIDATE_SEPARATION_MM = 4

_get_cost = attrgetter("cost")


def _get_spot_parameters(parameters: Array) -> Array:
    """Return a view, (spots, 6), of a parameter vector without its last entry, the attenuation error."""
    return parameters[:-1].reshape(-1, _PARAMETERS_PER_SPOT)


@dataclass(frozen=True, eq=False)
class SpotFit:
    """A parameter vector with the linearisation of the least-squares problem around it."""

    error_model: ErrorModel
    parameters: Array  # (6 spots + 1,): each spot's parameters, then the attenuation error
    augmented_jacobian: Array  # (parameters + 1, readings), whitened: the Jacobian's columns, then the residuals
    prior_gram: Array  # (parameters + 1, parameters + 1): the priors' contribution to the Gram matrix

    def __len__(self) -> int:
        return len(self.parameters) // _PARAMETERS_PER_SPOT

    @property
    def centres_mm(self) -> Array:
        return _get_spot_parameters(self.parameters)[:, :3]

    @property
    def amounts(self) -> Array:
        """Each spot's amount, in units of `InverseProblem.scale`."""
        return np.exp(self.parameters[_LOG_AMOUNTS])

    @property
    def excess_variances_mm2(self) -> Array:
        return _get_spot_parameters(self.parameters)[:, 4:]

    @property
    def attenuation_per_mm(self) -> float:
        return float(self.parameters[-1])

    @property
    def ratios(self) -> Array:
        """The Born ratios of the spots without the background, (readings,)."""
        ratios: Array = self.error_model.problem.ratios - self.residuals * self.error_model.problem.noise
        return ratios

    @property
    def residuals(self) -> Array:
        """The whitened residuals, (readings,)."""
        residuals: Array = self.augmented_jacobian[-1]
        return residuals

    @cached_property
    def gram(self) -> Array:
        """The augmented normal equations [[J'J, J'r], [r'J, r'r]] under the error model, including the priors."""
        return self.error_model.covariance.compute_gram(self.augmented_jacobian) + self.prior_gram

    @property
    def hessian(self) -> Array:
        """The Gauss-Newton approximation to half the Hessian of the cost."""
        return self.gram[:-1, :-1]

    @property
    def negative_gradient(self) -> Array:
        """Half the negative gradient of the cost."""
        return self.gram[:-1, -1]

    @property
    def chi_squared(self) -> float:
        return float(self.gram[-1, -1])

    @property
    def detection_penalty(self) -> float:
        """The penalty for having at least one spot."""
        if not len(self):
            return 0.0
        penalty = _BACKGROUND_DETECTION_PENALTY if self.error_model.background_std else _DETECTION_PENALTY
        return penalty + _ANIMAL_DETECTION_PENALTY * self.error_model.problem.operator.is_animal

    @property
    def cost(self) -> float:
        """An approximation to -2 log posterior probability of this fit, up to a constant."""
        spot_penalty = _SPOT_PENALTY * len(self) + self.detection_penalty
        return self.chi_squared + self.error_model.covariance.log_determinant + self.error_model.penalty + spot_penalty

    def replace_centres(self, centres_mm: Array) -> Self:
        """Return a copy with other centres, (spots, 3). The Jacobian and the residuals are not updated."""
        updated_fit = replace(self, parameters=self.parameters.copy())
        updated_fit.centres_mm[:] = centres_mm
        return updated_fit

    def compute_step(self, damping: float) -> tuple[Array, float]:
        """Return the Levenberg-Marquardt step and its predicted cost reduction."""
        step = np.linalg.solve(self.hessian + damping * np.eye(len(self.parameters)), self.negative_gradient)
        return step, float(step @ (2 * self.negative_gradient - self.hessian @ step))

    def predict_cost(self) -> float:
        """Return the cost that the linearisation predicts after one damped step."""
        _, reduction = self.compute_step(1.0)
        return self.cost - reduction

    def compute_covariances(self) -> Array:
        """Return each spot's marginal posterior covariance, (spots, 6, 6), in the Laplace approximation."""
        spot_count = len(self)
        blocks = np.linalg.inv(self.hessian)[:-1, :-1].reshape(
            spot_count, _PARAMETERS_PER_SPOT, spot_count, _PARAMETERS_PER_SPOT
        )
        return blocks[range(spot_count), :, range(spot_count)]

    def estimate_background(self) -> Array | None:
        """Return the background amounts, (voxels,), or None if the error model has no background."""
        return self.error_model.estimate_background(self.residuals)


def find_spots(problem: InverseProblem) -> SpotFit:
    """Fit spots to `problem`. The search is repeated with less noise if the reduced chi-squared is far below 1."""
    fit = _SpotSearch(problem).find_best_fit()
    reduced_chi_squared = fit.chi_squared / max(len(problem.ratios) - len(fit.parameters), 1)
    noise_floor = problem.operator.smoother.compute_noise_floor(problem.ratios)
    rescaled_noise = np.maximum(problem.noise * np.sqrt(reduced_chi_squared), noise_floor)
    # With widely spaced detectors, the local regression counts signal curvature as noise.
    if len(fit) and reduced_chi_squared < 0.4 and (rescaled_noise < problem.noise).any():
        fit = _SpotSearch(replace(problem, noise=rescaled_noise)).find_best_fit()
    return fit


def refit_spots(spots: SpotFit, error_models: list[ErrorModel]) -> SpotFit:
    """Refine `spots` under each of `error_models`, which must have the same problem, and return the best fit."""
    return _SpotSearch(error_models[0].problem).refit_parameters(spots.parameters, error_models)


def _has_positive_background(fit: SpotFit) -> bool:
    """Return whether the background is absent or has a positive mean. A negative mean indicates amount bias."""
    background = fit.estimate_background()
    return background is None or bool(background.mean() > 0)


def _compute_relative_step_length(step: Array) -> float:
    """Return the scaled maximum norm of `step`, relative to the trust-region radius."""
    return float(np.abs(_get_spot_parameters(step) * [1, 1, 1, 2, 1, 1]).max(initial=0)) / _MAX_STEP_MM


class _SpotSearch:
    def __init__(self, problem: InverseProblem) -> None:
        self._problem = problem
        self._operator = problem.operator
        self._error_models, self._attenuation_prior = build_error_models(problem)
        self._whitening = (1 / problem.noise).astype(np.float32)
        atoms = self._operator.candidate_matrix
        self._squared_norms = np.einsum("cr,cr,r->c", atoms, atoms, self._whitening**2)

    def find_best_fit(self) -> SpotFit:
        """Search under the simplest error model, then under each other model that is predicted to be competitive."""
        simplest_model, *other_models = self._error_models
        fits = self._add_spots_greedily(simplest_model)
        best_fit = min(fits, key=_get_cost)
        for error_model in other_models:
            warm_start = min((replace(fit, error_model=error_model) for fit in fits), key=SpotFit.predict_cost)
            if warm_start.predict_cost() < best_fit.cost + _MODEL_SEARCH_MARGIN:
                new_fits = self._add_spots_greedily(error_model)
                fits += new_fits
                candidates = filter(_has_positive_background, [*new_fits, self._refine_fit(warm_start)])
                best_fit = min([best_fit, *candidates], key=_get_cost)
        return self._refine_fit(self._prune_spots(best_fit), _FINAL_TOLERANCE)

    def refit_parameters(self, parameters: Array, error_models: list[ErrorModel]) -> SpotFit:
        fits = (self._refine_fit(self._linearise_fit(model, parameters), _FINAL_TOLERANCE) for model in error_models)
        return min(fits, key=_get_cost)

    def _add_spots_greedily(self, error_model: ErrorModel) -> list[SpotFit]:
        """Return the best fits with 0, 1, 2, ... spots, until an additional spot increases the cost.

        The stopping rule omits the detection penalty: two faint spots may exceed it only together.
        """
        fits = [self._linearise_fit(error_model, np.array([self._attenuation_prior.mean_per_mm]))]
        correlated_norms_squared = (self._correlate_candidates(error_model.covariance.woodbury_factor) ** 2).sum(1)
        squared_norms = np.maximum(self._squared_norms - correlated_norms_squared, 1e-5 * self._squared_norms)
        while len(fits) <= _MAX_SPOT_COUNT:
            previous_fit = fits[-1]
            proposals = self._propose_spots(previous_fit, squared_norms)
            if not proposals:
                break
            fit = min(map(self._refine_fit, proposals), key=_get_cost)
            fits.append(fit)
            if fit.cost - fit.detection_penalty > previous_fit.cost - previous_fit.detection_penalty:
                break
        return fits

    def _correlate_candidates(self, vectors: Array) -> Array:
        """Return the inner products, (candidates, n), of the whitened candidate atoms with `vectors`, (n, readings)."""
        products: Array = self._operator.candidate_matrix @ (vectors * self._whitening).astype(np.float32).T
        return products

    def _propose_spots(self, fit: SpotFit, squared_norms: Array) -> list[SpotFit]:
        """Return up to two initial fits with one more spot, by orthogonal least squares on the linearised model.

        `squared_norms`, (candidates,), are those of the atoms under the error model. The second proposal is the
        matched-filter maximum, if it is distinct and competitive.
        """
        products = self._correlate_candidates(fit.error_model.covariance.apply_inverse(fit.augmented_jacobian)).astype(
            float
        )
        jacobian_products, residual_products = products[:, :-1], products[:, -1]
        damped_hessian = fit.hessian + 0.3 * np.eye(len(fit.parameters))
        solutions = np.linalg.solve(damped_hessian, np.c_[jacobian_products.T, fit.negative_gradient])
        compensations, base_step = solutions[:, :-1], solutions[:, -1]
        correlations = np.maximum(residual_products - jacobian_products @ base_step, 0)
        schur_complements = squared_norms - np.einsum("cp,pc->c", jacobian_products, compensations)
        schur_complements = np.maximum(schur_complements, 1e-5 * self._squared_norms)
        reductions = correlations**2 / (schur_complements + 1e-30)
        best_index = reductions.argmax()
        if reductions[best_index] < 0.6 * _SPOT_PENALTY:
            return []

        indices = [best_index]
        matched_index = np.argmax(np.maximum(residual_products, 0) ** 2 / (squared_norms + 1e-30))
        is_competitive = reductions[matched_index] > max(0.2 * reductions[best_index], _SPOT_PENALTY)
        separation_mm = np.ptp(self._operator.candidates_mm[[best_index, matched_index]], 0).max()
        if is_competitive and separation_mm > _MIN_CANDIDATE_SEPARATION_MM:
            indices.append(matched_index)
        proposals = []
        for index in indices:
            amount = correlations[index] / schur_complements[index]
            step = base_step - amount * compensations[:, index]
            proposals.append(self._insert_spot(fit, self._operator.candidates_mm[index], amount, step))
        return proposals

    def _insert_spot(self, fit: SpotFit, centre_mm: Array, amount: float, step: Array) -> SpotFit:
        """Add a spot and apply `step` to the others, both scaled to stay in the trust region and halve no amount."""
        max_amount_decrease = -step[_LOG_AMOUNTS].min(initial=0)
        step_size = 1 / max(1, _compute_relative_step_length(step), max_amount_decrease / 0.5)
        step[_LOG_AMOUNTS] = np.log1p(step_size * step[_LOG_AMOUNTS]) / step_size
        parameters = fit.parameters + step_size * step
        new_spot = np.r_[centre_mm, np.log(step_size * amount), 0, 0]
        return self._linearise_fit(fit.error_model, np.r_[parameters[:-1], new_spot, parameters[-1]])

    def _prune_spots(self, fit: SpotFit) -> SpotFit:
        """Backward elimination: remove the spot with the most uncertain log amount while that lowers the cost."""
        while len(fit) > 1:
            log_amount_variances = fit.compute_covariances()[:, 3, 3]
            if not log_amount_variances.max() > 1 / _SPOT_PENALTY:
                break
            removed_indices = _PARAMETERS_PER_SPOT * log_amount_variances.argmax() + np.arange(_PARAMETERS_PER_SPOT)
            pruned_fit = self._refine_fit(
                self._linearise_fit(fit.error_model, np.delete(fit.parameters, removed_indices))
            )
            if pruned_fit.cost > fit.cost:
                break
            fit = pruned_fit
        return fit

    def _refine_fit(self, fit: SpotFit, tolerance: float = _SEARCH_TOLERANCE) -> SpotFit:
        """Run Levenberg-Marquardt until the predicted reduction is below `tolerance`, scaled up for poor fits."""
        damping = 0.3
        for _ in range(_MAX_ITERATIONS):
            step, predicted_reduction = fit.compute_step(damping)
            if predicted_reduction < tolerance * max(1, fit.chi_squared / len(fit.residuals) / 2):
                break
            step /= max(1, _compute_relative_step_length(step))
            trial_fit = self._linearise_fit(fit.error_model, self._apply_constrained_step(fit.parameters, step))
            if trial_fit.cost < fit.cost:
                fit = trial_fit
                damping /= 4
            else:
                damping = 6 * damping + 2e-3 * fit.chi_squared
        return fit

    def _apply_constrained_step(self, parameters: Array, step: Array) -> Array:
        """Return `parameters` + `step`, with bounded variances. A spot that would leave the body keeps its position."""
        grid = self._operator.grid
        updated_parameters = parameters + step
        spots = _get_spot_parameters(updated_parameters)
        indices = np.rint(grid.convert_to_indices(spots[:, :3])).astype(int)
        clipped_indices = indices.clip(0, np.subtract(grid.shape, 1))
        is_shallow = self._operator.depth_mm[tuple(clipped_indices.T)] < _MIN_DEPTH_MM
        is_outside = is_shallow | (indices != clipped_indices).any(1)
        spots[is_outside, :3] = _get_spot_parameters(parameters)[is_outside, :3]
        spots[:, 4:] = spots[:, 4:].clip(*_EXCESS_VARIANCE_BOUNDS_MM2)
        return updated_parameters

    def _linearise_fit(self, error_model: ErrorModel, parameters: Array) -> SpotFit:
        """Evaluate the whitened Jacobian and residuals at `parameters`."""
        spots = _get_spot_parameters(parameters)
        reading_count = len(self._whitening)
        unit_responses = compute_blob_responses(self._operator, spots[:, :3], spots[:, 4:], parameters[-1])
        responses = unit_responses * np.exp(spots[:, 3, None, None])
        augmented_jacobian = np.empty((len(parameters) + 1, reading_count))
        augmented_jacobian[:-2] = responses[:, :_PARAMETERS_PER_SPOT].reshape(spots.size, reading_count)
        augmented_jacobian[-2] = responses[:, ATTENUATION_ROW].sum(0)
        augmented_jacobian[-1] = self._problem.ratios - responses[:, RATIO_ROW].sum(0)
        augmented_jacobian *= self._whitening
        return SpotFit(error_model, parameters, augmented_jacobian, self._compute_prior_gram(parameters))

    def _compute_prior_gram(self, parameters: Array) -> Array:
        """Return the Gram matrix of the Gaussian priors, treated as whitened pseudo-observations."""
        spot_count = len(parameters) // _PARAMETERS_PER_SPOT
        spot_weights = [0, 0, 0, 0, *(1 / _EXCESS_VARIANCE_PRIOR_STDS_MM2)]
        augmented_jacobian = np.zeros((len(parameters) + 1, len(parameters)))
        jacobian = augmented_jacobian[:-1]
        np.fill_diagonal(jacobian, [*spot_weights * spot_count, 1 / self._attenuation_prior.std_per_mm])
        centring_matrix = np.eye(spot_count) - 1 / max(spot_count, 1)
        jacobian[_LOG_AMOUNTS, _LOG_AMOUNTS] = centring_matrix / _LOG_AMOUNT_PRIOR_STD
        augmented_jacobian[-1] = self._attenuation_prior.mean_per_mm * jacobian[-1] - parameters @ jacobian
        regulariser = np.diag(np.r_[np.full(len(parameters), _MIN_PRECISION), 0])
        gram: Array = augmented_jacobian @ augmented_jacobian.T + regulariser
        return gram
