"""Estimates compact targets: the network gives their shapes, and a fit to the readings gives their yields."""

from dataclasses import dataclass

import numpy as np
import torch

from tomoscope.analysis.targets import measure_target, segment_targets
from tomoscope.core.arrays import Array
from tomoscope.core.least_squares import solve_nnls
from tomoscope.core.result import ERROR_AVERAGING_EXPONENT, Target
from tomoscope.fmt.forward.fem import MeshedBody
from tomoscope.fmt.geometry.grid import VoxelGrid, upsample_volume
from tomoscope.fmt.inverse.approximation_error import refit_with_approximation_error
from tomoscope.fmt.inverse.blobs import compute_attenuation_factors
from tomoscope.fmt.inverse.network_inputs import build_network_inputs
from tomoscope.fmt.inverse.operator import ForwardOperator
from tomoscope.fmt.inverse.problem import InverseProblem
from tomoscope.fmt.inverse.spots import SpotFit, find_spots
from tomoscope.models.map_pgan import Generator

_MIN_PEAK_SUPPORT = 0.3  # in the network's output, which runs from 0 to 1
_MIN_SIGNIFICANCE = 3.0  # a yield over its standard error
_RIG_ERROR_MM = 0.04  # the standard deviation of a calibrated rig's geometry, which the fit cannot observe
_Z_95 = 1.96
# The relative error of an amount that the fit cannot observe, in a phantom and in an animal: optics and calibration.
_AMOUNT_MODEL_SDS = (0.04, 0.18)
_TYPICAL_ROI_MM3 = 300.0


@dataclass(frozen=True, eq=False)
class TargetEstimate:
    grid: VoxelGrid
    image: Array  # (z, y, x) yield in 1/mm
    targets: tuple[Target, ...]  # in descending order of amount
    spots: SpotFit
    uncertainty: Array  # see `Result.uncertainty`


def estimate_targets(
    problem: InverseProblem,
    generator: Generator,
    yield_per_mm: float | None,
    spots: SpotFit | None = None,
    fitted_body: MeshedBody | None = None,
    is_animal: bool = False,
) -> TargetEstimate:
    """Reconstruct on a grid twice as fine as the operator's. `spots` is `find_spots(problem)`, if already computed.

    `fitted_body` is the operator's body if its absorption was fitted. The positions are then refitted with the map's
    approximation error. That error is proportional to the dye, so it affects neither detection nor amounts.
    """
    spots = find_spots(problem) if spots is None else spots
    refined_spots = spots if fitted_body is None else refit_with_approximation_error(fitted_body, spots)
    operator, grid = problem.operator, problem.operator.grid.refine_twofold()
    image = np.zeros(grid.shape, np.float32)
    regions = []
    if len(spots):
        support = _predict_support(
            generator, build_network_inputs(problem, spots.replace_centres(refined_spots.centres_mm), yield_per_mm)
        )
        regions = segment_targets(support, grid, min(_MIN_PEAK_SUPPORT / max(support.max(), 1e-9), 1))
    residuals = spots.error_model.problem.ratios / spots.error_model.problem.noise
    model_sd = _AMOUNT_MODEL_SDS[is_animal]
    relative_half_widths, targets = np.full(grid.shape, _Z_95 * model_sd, np.float32), []
    if regions:
        yields, yield_sds, residuals = _fit_yields(spots, support, regions)
        for voxels, region_yield, yield_sd in zip(regions, yields, yield_sds, strict=True):
            if region_yield > 0:
                image.flat[voxels] = support.flat[voxels] * region_yield * problem.scale
                relative_half_widths.flat[voxels] = half_width = _Z_95 * np.hypot(yield_sd / region_yield, model_sd)
                target = measure_target(image, grid, voxels)
                interval_mm2 = tuple(target.amount_mm2 * np.exp([-half_width, half_width]))
                target = target.copy_with(amount_interval_mm2=interval_mm2)
                targets.append(_attach_position_interval(target, refined_spots, yield_per_mm is not None))
    if spots.error_model.background_std:
        background = operator.scatter_to_grid(
            spots.error_model.estimate_nonnegative_background(residuals) * problem.scale / operator.grid.step_mm**3
        )
        image += upsample_volume(background, 2)
    targets.sort(key=lambda target: -target.amount_mm2)
    uncertainty = image * relative_half_widths * np.float32(_TYPICAL_ROI_MM3**ERROR_AVERAGING_EXPONENT)
    return TargetEstimate(grid, image, tuple(targets), spots, uncertainty)


def warm_up_generator(operator: ForwardOperator, generator: torch.nn.Module) -> None:
    """Initialise every kernel, by one run on a synthetic point target, if `generator` is for compact targets."""
    if isinstance(generator, Generator):
        deepest_row = operator.row_indices.flat[operator.depth_mm.argmax()]
        born_ratios = operator.matrix[deepest_row] @ (operator.binning > 0)
        problem = InverseProblem.from_readings(operator, operator.excitation, operator.excitation * born_ratios)
        estimate_targets(problem, generator, None)


def _predict_support(generator: Generator, inputs: Array) -> Array:
    """Map (channels, z, y, x) `inputs` to the (2z, 2y, 2x) fraction of each voxel that holds dye."""
    with torch.inference_mode():
        logits, _ = generator(torch.from_numpy(inputs)[None].to(generator.sharpness.device))
        return np.asarray(logits[0, 0].sigmoid().cpu().numpy())


def _fit_yields(spots: SpotFit, support: Array, regions: list[Array]) -> tuple[Array, Array, Array]:
    """Fit a factor on `support` for each region, by non-negative generalised least squares.

    Insignificant regions are removed by backward elimination, and get 0. Return the (regions,) factors, their
    standard errors, and the (readings,) residuals in units of the noise.
    """
    problem = spots.error_model.problem
    operator, grid = problem.operator, problem.operator.grid.refine_twofold()
    region_ratios = []
    for voxels in regions:
        amounts = support.flat[voxels] * grid.step_mm**3
        indices = np.array(np.unravel_index(voxels, grid.shape))
        coarse_voxels = np.ravel_multi_index(tuple(indices // 2), operator.grid.shape)
        coarse_amounts = np.bincount(coarse_voxels, amounts, operator.row_indices.size)
        centre_mm = grid.convert_to_positions(np.average(indices, 1, amounts))
        region_ratios.append(
            operator.predict_ratios(coarse_amounts)
            * compute_attenuation_factors(operator, centre_mm, spots.attenuation_per_mm)
        )
    vectors = np.array([*region_ratios, problem.ratios]) / problem.noise
    gram = spots.error_model.covariance.compute_gram(vectors)
    active = np.flatnonzero(gram.diagonal()[:-1] > 0)
    yields, yield_sds = np.zeros((2, len(regions)))
    while len(active):
        active_gram = gram[np.ix_(active, active)] * (1 + 1e-9 * np.eye(len(active)))
        solution = solve_nnls(active_gram, gram[active, -1])
        standard_errors = np.sqrt(np.linalg.inv(active_gram).diagonal())
        significance = solution / standard_errors
        if significance.min() >= _MIN_SIGNIFICANCE:
            yields[active], yield_sds[active] = solution, standard_errors
            break
        active = np.delete(active, significance.argmin())
    return yields, yield_sds, vectors[-1] - yields @ vectors[:-1]


def _attach_position_interval(target: Target, spots: SpotFit, is_size_known: bool) -> Target:
    """Add 95% intervals from the nearest spot's covariance, widened by its distance from the network's centroid.

    A target that contains exactly one spot takes that spot's centre, which is more accurate than the centroid.
    """
    offsets_mm = spots.centres_mm - target.centre_xyz_mm
    distances_mm = np.linalg.norm(offsets_mm, axis=1)
    nearest = distances_mm.argmin()
    if np.count_nonzero(distances_mm < target.diameter_mm / 2) == 1:
        target = target.copy_with(centre_xyz_mm=tuple(spots.centres_mm[nearest]))
    reduced_chi_squared = max(spots.chi_squared / len(spots.residuals), 1)
    fit_variance = reduced_chi_squared * spots.compute_covariances()[nearest].diagonal()[:3]
    variance = fit_variance + offsets_mm[nearest] ** 2 + _RIG_ERROR_MM**2
    return target.copy_with(uncertainty_xyz_mm=tuple(_Z_95 * np.sqrt(variance)), size_known=is_size_known)
