"""Diffuse optical tomography: a smooth absorption map from the transmitted excitation.

The Born ratio cancels only part of the effect of organs. The excitation crosses the same organs and is independent of
the dye, so it constrains them coarsely. Continuous-wave data cannot separate scattering from absorption, so the
absorption map represents both. It is the MAP estimate under a Gaussian-process prior on log mua, by Gauss-Newton.
"""

from dataclasses import replace
from typing import TypeGuard

import numpy as np
from scipy.ndimage import zoom

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import MIN_FLUENCE, Body
from tomoscope.fmt.forward.fem import MeshedBody, Tissues
from tomoscope.fmt.forward.linearisation import (
    JACOBIAN_MESH_STEP_MM,
    Linearisation,
    apply_gaussian_covariance,
    build_map_grid,
)
from tomoscope.fmt.inverse.noise import Smoother
from tomoscope.fmt.inverse.operator import build_binning_matrix, check_optodes

_MAX_BIN_COUNT = 500
_ITERATION_COUNT = 3
# The prior on log mua.
_ORGAN_STD = 0.5
_ORGAN_CORRELATION_LENGTH_MM = 3.5
_BULK_STD = 0.4
_MAX_LOG_CONTRAST = 2.0
# Standard deviations of log excitation: for each bin, for each source, and common to all.
_MODEL_ERROR_STD = 0.02
_SOURCE_POWER_STD = 0.03
_GLOBAL_SCALE_STD = 10.0


def has_unknown_organs(body: Body) -> TypeGuard[MeshedBody]:
    """Return whether `body` is an animal without a tissue map. A phantom is homogeneous."""
    return isinstance(body, MeshedBody) and body.is_animal and body.tissues is None


def fit_absorption_map(body: MeshedBody, sources: Array, detectors: Array, excitation: Array) -> MeshedBody:
    """Return `body` with an absorption map fitted to `excitation`, (readings,), which may have any unit."""
    check_optodes(body, np.r_[sources, detectors])
    grid = build_map_grid(body, sources, detectors)
    binning = build_binning_matrix(sources, detectors, _MAX_BIN_COUNT)

    # The body's own mesh gives the initial misfit. A coarser mesh gives the Jacobian and the changes from it.
    misfit = np.log(excitation / np.maximum(body.compute_excitation(sources, detectors), MIN_FLUENCE))
    smoother = Smoother(sources, detectors)
    reading_variances = smoother.estimate_magnitude((misfit - smoother(misfit)) ** 2)
    bin_variances = _MODEL_ERROR_STD**2 + (binning * binning) @ reading_variances

    log_contrast: Array = np.zeros(grid.shape, np.float32)
    coarse_body = replace(body, step_mm=JACOBIAN_MESH_STEP_MM)
    for iteration in range(_ITERATION_COUNT):
        linearisation = Linearisation(coarse_body, sources, detectors, binning)
        if iteration == 0:
            log_target = misfit - np.median(misfit) + np.log(linearisation.excitation)
            is_same_source = linearisation.output_sources == linearisation.output_sources[:, None]
            noise_covariance = np.diag(bin_variances) + _SOURCE_POWER_STD**2 * is_same_source + _GLOBAL_SCALE_STD**2
        jacobian = linearisation.compute_excitation_jacobian(include_scattering=False)[:, 0]
        organ_term = _ORGAN_STD**2 * apply_gaussian_covariance(jacobian, grid, _ORGAN_CORRELATION_LENGTH_MM)
        cross_covariance = organ_term + _BULK_STD**2 * jacobian.sum(1, keepdims=True)
        innovation = binning @ (log_target - np.log(linearisation.excitation)) + jacobian @ log_contrast.ravel()
        weights = np.linalg.solve(jacobian @ cross_covariance.T + noise_covariance, innovation)
        log_contrast = (weights @ cross_covariance).reshape(grid.shape)
        log_contrast = log_contrast.clip(-_MAX_LOG_CONTRAST, _MAX_LOG_CONTRAST).astype(np.float32)
        mua_per_mm = body.optics.mua_per_mm * np.exp(zoom(log_contrast, 2, order=1, mode="nearest", grid_mode=True))
        tissues = Tissues.from_coefficients(grid.refine_twofold(), mua_per_mm, body.optics.musp_per_mm)
        coarse_body = replace(coarse_body, tissues=tissues)
    return replace(coarse_body, step_mm=body.step_mm)
