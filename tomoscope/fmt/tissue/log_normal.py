"""A positive reconstruction of distributed dye, without a trained network."""

import numpy as np
import torch
from torch import Tensor

from tomoscope.fmt.tissue.detection import blur_volumes
from tomoscope.fmt.tissue.operator import TissueOperator

_ITERATION_COUNT = 60
_KERNEL_SIGMA_VOXELS = 1.2
_LOG_SD, _LOG_SD_WITHIN_SEGMENTS, _SEGMENT_LOG_SD, _LEVEL_LOG_SD = 1.0, 0.6, 1.5, 1.0
_NOISE_INFLATION = 3.0  # neighbouring readings share their model errors


def solve_log_normal(operator: TissueOperator, born_ratios: Tensor) -> Tensor:
    """Return the (1, 1, z, y, x) maximum a posteriori yield in 1/mm, by L-BFGS on whitened unknowns.

    The yield's logarithm is a smooth Gaussian random field, plus a level for the body and one for each segment.
    """
    readings = operator.compute_apparent_yield(born_ratios)
    mean_yield = operator.average_readings(readings).clamp(min=0)
    readings = readings / mean_yield.clamp(min=1e-30)
    field_sd = _LOG_SD_WITHIN_SEGMENTS if operator.has_labels.item() else _LOG_SD
    field_gain = field_sd * (2 * np.sqrt(np.pi) * _KERNEL_SIGMA_VOXELS) ** 1.5  # blurred white noise gets that SD
    regions = torch.cat([_SEGMENT_LOG_SD * operator.segments[0], _LEVEL_LOG_SD * torch.ones_like(operator.depth)])
    field = torch.zeros_like(operator.body_fraction, requires_grad=True)
    levels = regions.new_zeros(len(regions), requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [field, levels], max_iter=_ITERATION_COUNT, history_size=15, line_search_fn="strong_wolfe"
    )

    def compute_image() -> Tensor:
        log_image = field_gain * blur_volumes(field, _KERNEL_SIGMA_VOXELS) + torch.tensordot(levels, regions, 1)
        image: Tensor = operator.body_fraction * log_image.clamp(max=9).exp()
        return image

    def compute_objective() -> Tensor:
        optimiser.zero_grad()
        residuals = compute_relative_residuals(readings, operator.apply_forward(compute_image()))
        objective = (
            (operator.weights * residuals**2).sum() / _NOISE_INFLATION**2 + field.square().sum() + levels.square().sum()
        )
        objective.backward()
        return objective

    optimiser.step(compute_objective)
    return compute_image().detach() * mean_yield.item()


def compute_relative_residuals(readings: Tensor, predicted: Tensor) -> Tensor:
    """Return a bounded approximation of log(readings / predicted), for apparent yields with a mean near one."""
    return ((readings - predicted) / (0.5 * (predicted + readings.abs()) + 0.05)).clamp(-3, 3)
