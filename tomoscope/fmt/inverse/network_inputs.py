"""MAP-PGAN's input channels: volumes that summarise the readings independently of the rig and projection count."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from tomoscope.core.arrays import Array
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.inverse.blobs import NOMINAL_VARIANCE_MM2
from tomoscope.fmt.inverse.problem import InverseProblem
from tomoscope.fmt.inverse.spots import SpotFit

CHANNEL_COUNT = 16
_SUPERELLIPSOID_VOLUME = 5.065  # of (r^3 + |z|^3)^(1/3) <= 1, which is intermediate between a sphere and a cylinder
_VOLUME_EXPONENT = 0.8  # fraction of the log-amount variation within a sample that is due to size
_MAX_SIGNED_DISTANCE_MM = 2.0
_MAX_BACKGROUND_FRACTION = 0.5  # an animal's mean background ratio, relative to the spots' mean ratio
_EXCESS_VARIANCE_PRIOR_MM4 = 0.15
_TIKHONOV_FACTORS = (30, 0.5)  # strong and weak regularisation


def build_network_inputs(problem: InverseProblem, spots: SpotFit, yield_per_mm: float | None) -> Array:
    """Return the network's inputs, (16, z, y, x) float32, on the operator's grid. They are invariant to dye scale.

    0-7   truncated signed distance to the spots' surfaces, at the eight output voxels within each voxel
    8     a Gaussian at each spot, with its positional covariance
    9     a Gaussian at each spot, scaled by its relative amount
    10-11 depth-weighted Tikhonov solutions, strongly and weakly regularised
    12    the weakly regularised solution for the residuals of the spot fit
    13    depth below the surface
    14    the body mask if `yield_per_mm` is known, otherwise zero
    15    the fitted background, relative to the largest spot
    """
    operator = problem.operator
    channels = np.zeros((CHANNEL_COUNT, *operator.grid.shape), np.float32)
    channels[:8] = _compute_distance_channels(operator.grid, spots, _estimate_volumes_mm3(problem, spots, yield_per_mm))
    relative_amounts = spots.amounts / spots.amounts.max(initial=0)
    for centre, amount, covariance in zip(spots.centres_mm, relative_amounts, spots.compute_covariances(), strict=True):
        slices, subgrid = operator.grid.crop_around(centre, 5.0)
        offsets = subgrid.compute_points() - centre
        precision = np.linalg.inv(4 * covariance[:3, :3] + 0.3 * np.eye(3))
        mahalanobis_squared = ((offsets @ precision) * offsets).sum(-1)
        channels[8][slices] += np.exp(-np.minimum(mahalanobis_squared / 2, 20))
        channels[9][slices] += amount * np.exp(-(offsets**2).sum(-1) / 8)
    ratios, background = _limit_background(problem, spots)
    channels[10:13] = operator.scatter_to_grid(_solve_tikhonov(problem, ratios, spots))
    channels[13] = np.clip(operator.depth_mm / 6, 0, 1)
    channels[14] = (operator.depth_mm > 0) * (yield_per_mm is not None)
    if background is not None and len(spots):
        channels[15] = operator.scatter_to_grid(np.sqrt(np.clip(200 * background / spots.amounts.max(), 0, 9)))
    return channels


def _compute_distance_channels(grid: VoxelGrid, spots: SpotFit, volumes_mm3: Array) -> Array:
    """Return the truncated signed distance to one superellipsoid per spot, (8, z, y, x): 1 on a surface, 0 far away.

    It is evaluated at half the voxel size and folded into channels (space-to-depth).
    """
    fine_grid = grid.refine_twofold()
    signed_distances = np.full(fine_grid.shape, -_MAX_SIGNED_DISTANCE_MM, np.float32)
    aspect_ratios = np.sqrt(1 + np.clip(_shrink_excess_variances(spots)[:, 1] / NOMINAL_VARIANCE_MM2, -0.3, 4))
    radii_mm = np.cbrt(volumes_mm3 / _SUPERELLIPSOID_VOLUME) / np.cbrt(aspect_ratios)
    for centre, radius, aspect_ratio in zip(spots.centres_mm, radii_mm, aspect_ratios, strict=True):
        half_extent_mm = (radius + _MAX_SIGNED_DISTANCE_MM) * np.array([1, 1, aspect_ratio])
        slices, subgrid = fine_grid.crop_around(centre, half_extent_mm)
        z, y, x = (axis - coordinate for axis, coordinate in zip(subgrid.compute_axes(), centre[::-1], strict=True))
        distances = np.cbrt(np.hypot(x, y[:, None]) ** 3 + np.abs(z[:, None, None] / aspect_ratio) ** 3)
        signed_distances[slices] = np.maximum(signed_distances[slices], radius - distances)
    depth, height, width = grid.shape
    blocks = signed_distances.reshape(depth, 2, height, 2, width, 2).transpose(1, 3, 5, 0, 2, 4)
    return blocks.reshape(8, *grid.shape) / _MAX_SIGNED_DISTANCE_MM + 1


def _limit_background(problem: InverseProblem, spots: SpotFit) -> tuple[Array, Array | None]:
    """Return the ratios and the background amounts, with an animal's background scaled down to the limit.

    With a stronger background, the network segments organs as targets or merges targets with them.
    """
    background = spots.estimate_background()
    if background is None or not problem.operator.is_animal:
        return problem.ratios, background
    background_ratios = background @ problem.operator.matrix
    max_background_ratio = _MAX_BACKGROUND_FRACTION * spots.ratios.mean()
    excess_fraction = max(1 - max_background_ratio / max(background_ratios.mean(), 1e-30), 0)
    return problem.ratios - excess_fraction * background_ratios, (1 - excess_fraction) * background


def _shrink_excess_variances(spots: SpotFit) -> Array:
    """Return the excess variances, (spots, 2), shrunk towards zero by their posterior variance.

    The fit uses a wide prior, so that a long tube remains one spot.
    """
    posterior_variances = spots.compute_covariances().diagonal(axis1=1, axis2=2)[:, 4:]
    excess_variances: Array = spots.excess_variances_mm2 / (1 + posterior_variances / _EXCESS_VARIANCE_PRIOR_MM4)
    return excess_variances


def _estimate_volumes_mm3(problem: InverseProblem, spots: SpotFit, yield_per_mm: float | None) -> Array:
    """Return an initial estimate of each spot's volume. The readings constrain its amount well and its size poorly."""
    if yield_per_mm is not None or not len(spots):
        return np.clip(spots.amounts * problem.scale / (yield_per_mm or 1), 0.5, 2000)
    mean_variance_mm2 = max(NOMINAL_VARIANCE_MM2 + float(_shrink_excess_variances(spots).mean(0) @ [1, 1 / 3]), 0.2)
    sphere_volume_mm3 = np.pi / 6 * (20 * mean_variance_mm2) ** 1.5  # a sphere's variance is diameter^2 / 20
    relative_amounts = spots.amounts / np.exp(np.log(spots.amounts).mean())
    volumes_mm3: Array = np.clip(sphere_volume_mm3 * relative_amounts**_VOLUME_EXPONENT, 2, 200)
    return volumes_mm3


def _solve_tikhonov(problem: InverseProblem, ratios: Array, spots: SpotFit) -> Array:
    """Return channels 10 to 12, (3, voxels). The first two have unit peak; the third is scaled with the second."""
    modes = problem.whitened_modes
    whitened_ratios = ratios / problem.noise
    gram = modes.T @ modes
    right_hand_sides = np.stack([whitened_ratios, spots.error_model.covariance.apply_inverse(spots.residuals)]) @ modes
    base_penalty = np.trace(gram) / (
        whitened_ratios @ whitened_ratios + 1e-30
    )  # at which the prior predicts the data's power
    strong_factorisation, weak_factorisation = (
        cho_factor(gram + base_penalty * factor * np.eye(len(gram))) for factor in _TIKHONOV_FACTORS
    )
    coefficients = np.stack(
        [cho_solve(strong_factorisation, right_hand_sides[0]), *cho_solve(weak_factorisation, right_hand_sides.T).T]
    )
    amounts = coefficients.astype(np.float32) @ problem.operator.mode_volumes
    peaks = np.abs(amounts[:2]).max(1) + 1e-30
    normalised_amounts: Array = np.clip(amounts / np.array([*peaks, peaks[1] / 2])[:, None], -2, 2)
    return normalised_amounts
