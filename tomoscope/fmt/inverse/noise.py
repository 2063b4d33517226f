"""Noise models estimated from the readings: white noise for each reading, and low-rank correlated errors."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from tomoscope.core.arrays import Array

_NEIGHBOUR_COUNT = 13
_SOURCE_DISTANCE_WEIGHT = 10  # keeps a neighbourhood within one source
_PHANTOM_MODEL_ERROR = 0.015  # relative; a lower bound on the noise
_ANIMAL_MODEL_ERROR = 0.03
_MAX_SQUARED_Z_SCORE = 9
_GAIN_CORRELATION_LENGTH_MM = 7.0
_GAIN_PATTERN_COUNT = 48


class Smoother:
    """Local quadratic regression over neighbouring detectors. Diffuse light is smooth, so the residuals are noise.

    `sources` and `detectors` are (readings, 3), in mm. All other arrays are (readings,).
    """

    def __init__(self, sources: Array, detectors: Array, is_animal: bool = False) -> None:
        self._model_error = _ANIMAL_MODEL_ERROR if is_animal else _PHANTOM_MODEL_ERROR
        positions = np.c_[_SOURCE_DISTANCE_WEIGHT * sources, detectors]
        neighbour_ranks = np.arange(min(_NEIGHBOUR_COUNT, len(positions))) + 1
        self._neighbours = KDTree(positions).query(positions, neighbour_ranks)[1]
        offsets = positions[self._neighbours] - positions[:, None]
        tangent_planes = np.linalg.eigh(offsets.mT @ offsets).eigenvectors[..., -2:]
        extents = np.abs(offsets).max((1, 2), keepdims=True) + 1e-9
        u, v = np.moveaxis(offsets @ tangent_planes / extents, -1, 0)
        design = np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], -1)
        self._weights = np.linalg.solve(design.mT @ design + 1e-6 * np.eye(6), design.mT)[:, 0]
        # The variance of each residual for white noise of unit variance.
        self._residual_variances = np.maximum(1 - 2 * self._weights[:, 0] + (self._weights**2).sum(1), 0.05)

    def __call__(self, values: Array) -> Array:
        smoothed_values: Array = (self._weights * values[self._neighbours]).sum(1)
        return smoothed_values

    def estimate_magnitude(self, values: Array) -> Array:
        """Return the local signal magnitude, which is nearly independent of each reading's own noise."""
        magnitude: Array = np.maximum(np.abs(self(values)), 0.4 * np.abs(values[self._neighbours].mean(1)))
        return magnitude

    def compute_noise_floor(self, ratios: Array) -> Array:
        """Return the minimum standard deviation of each ratio, due to model error."""
        magnitude = self.estimate_magnitude(ratios)
        noise_floor: Array = self._model_error * magnitude + 1e-4 * magnitude.mean() + 1e-6
        return noise_floor

    def estimate_noise(self, ratios: Array, excitation: Array) -> Array:
        """Return the standard deviation of each ratio. Both inputs should be normalised to a mean of about 1.

        The variance is a sum of proportional, shot and read noise, fitted by maximum likelihood with multiplicative
        updates. Outliers are winsorised.
        """
        magnitude = self.estimate_magnitude(ratios)
        squared_residuals = (ratios - self(ratios)) ** 2 / self._residual_variances
        components = np.stack([magnitude**2, magnitude / excitation, excitation**-2.0])
        components /= components.mean(1, keepdims=True) + 1e-300
        weights = np.full(3, squared_residuals.mean() / 3 + 1e-30)
        for _ in range(25):
            variances = weights @ components + 1e-40
            squared_z_scores = np.minimum(squared_residuals / variances, _MAX_SQUARED_Z_SCORE)
            weights *= (components @ (squared_z_scores / variances)) / (components @ (1 / variances) + 1e-300)
        standard_deviations: Array = np.maximum(np.sqrt(weights @ components), self.compute_noise_floor(ratios))
        return standard_deviations


def build_gain_patterns(sources: Array, detectors: Array) -> Array:
    """Return a basis, (readings, patterns), for smooth gain errors of unit variance across each source's detectors."""

    def count_patterns_per_source(source_count: int) -> int:
        return int(np.clip(_GAIN_PATTERN_COUNT // source_count, 1 if source_count > 40 else 3, 16))

    return build_smooth_patterns(sources, detectors, _GAIN_CORRELATION_LENGTH_MM, count_patterns_per_source)


def build_smooth_patterns(
    sources: Array, detectors: Array, correlation_length_mm: float, count_patterns_per_source: Callable[[int], int]
) -> Array:
    """Return the leading Karhunen-Loeve modes of a Gaussian process on each source's detectors, (readings, patterns).

    `count_patterns_per_source` takes the number of sources. Patterns beyond a source's detector count are zero.
    """
    source_indices = np.unique(sources.round(3), axis=0, return_inverse=True)[1]
    source_count = int(source_indices.max()) + 1
    pattern_count = count_patterns_per_source(source_count)
    patterns = np.zeros((len(sources), source_count, pattern_count))
    for source_index in range(source_count):
        rows = np.flatnonzero(source_indices == source_index)
        squared_distances = ((detectors[rows, None] - detectors[rows]) ** 2).sum(-1)
        eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-squared_distances / (2 * correlation_length_mm**2)))
        patterns[rows, source_index, : len(rows)] = (eigenvectors * np.sqrt(np.abs(eigenvalues)))[:, -pattern_count:]
    return patterns.reshape(len(sources), -1)


class LowRankCovariance:
    """The covariance C = I + P P' of whitened readings, where P, (readings, patterns), has standard normal weights.

    By the Woodbury identity, the inverse of C is I - Q Q', where Q has the shape of P.
    """

    def __init__(self, patterns: Array) -> None:
        cholesky_factor = np.linalg.cholesky(np.eye(patterns.shape[1]) + patterns.T @ patterns)
        self._inverse_cholesky_factor = np.linalg.inv(cholesky_factor)
        self.woodbury_factor = self._inverse_cholesky_factor @ patterns.T  # Q', (patterns, readings)
        self.log_determinant = 2 * float(np.log(np.diag(cholesky_factor)).sum())

    def compute_gram(self, vectors: Array) -> Array:
        """Return V inv(C) V', (n, n), for `vectors` V of shape (n, readings)."""
        projections = vectors @ self.woodbury_factor.T
        gram: Array = vectors @ vectors.T - projections @ projections.T
        return gram

    def apply_inverse(self, vectors: Array) -> Array:
        """Return V inv(C) for `vectors` V of shape (..., readings)."""
        products: Array = vectors - (vectors @ self.woodbury_factor.T) @ self.woodbury_factor
        return products

    def estimate_pattern_weights(self, residuals: Array) -> Array:
        """Return the posterior mean of the pattern weights, (patterns,), for whitened `residuals`."""
        weights: Array = (self.woodbury_factor @ residuals) @ self._inverse_cholesky_factor
        return weights
