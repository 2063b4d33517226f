"""The input channels of MAP-PGAN for animals. They are dimensionless, so that the image scales with the data."""

import torch
from torch import Tensor

from tomoscope.fmt.tissue.layout import TISSUE_CLASSES
from tomoscope.fmt.tissue.log_normal import compute_relative_residuals
from tomoscope.fmt.tissue.operator import PRIOR_SCALES, TissueOperator

BODY_CHANNELS = 12 + len(PRIOR_SCALES) + len(TISSUE_CLASSES)
RESIDUAL_CHANNELS = 5 + 2 * len(PRIOR_SCALES)


def compute_body_features(operator: TissueOperator) -> Tensor:
    """Return the (batch, BODY_CHANNELS, z, y, x) channels that do not depend on the fluorescence."""
    misfit, sensitivity = operator.excitation_misfit, operator.sensitivity[:, 0]
    scalars = [
        operator.voxel_mm.log(),
        operator.has_labels.float(),
        operator.average_readings(misfit**2).flatten().add(1e-4).log() / 4 + 1,
    ]
    volumes = [
        operator.body_fraction[:, 0],
        operator.depth.clamp(-3, 10) / 4,
        operator.absorption.log() + 3.2,
        2 * (operator.absorption / operator.nominal_absorption).log(),
        2 * operator.scattering.log(),
        (sensitivity / 100 + 1e-4).log() / 3,
        torch.asinh(20 * operator.backproject_readings(misfit)[:, 0]),
        operator.segments.sum(1),
        operator.source_distance[:, :, None, None] / 5 - 1,
        *(scalar[:, None, None, None] for scalar in scalars),
    ]
    return torch.cat(
        [
            torch.stack(torch.broadcast_tensors(*volumes), 1),
            torch.asinh(2 * operator.posterior.compute_means(misfit)[:, 0]),
            torch.einsum("bsc,bszyx->bczyx", operator.segment_classes, operator.segments),
        ],
        1,
    )


def compute_residual_features(operator: TissueOperator, readings: Tensor, images: Tensor) -> Tensor:
    """Return (batch, columns, RESIDUAL_CHANNELS, z, y, x): the images, and how they must change to fit the readings.

    `readings` are apparent yields with a mean near one, and `images` are in the same unit.
    """
    predicted = operator.apply_forward(images)
    residuals = readings - predicted
    relative_residuals = compute_relative_residuals(readings, predicted)
    updates, relative_updates = operator.posterior.compute_means(torch.cat([residuals, relative_residuals], 1)).chunk(
        2, 1
    )
    misfit = operator.average_readings(relative_residuals**2).add(1e-5).log() / 4 + 1
    volumes = [
        (images + 0.02).log() / 2,
        torch.asinh(20 * operator.backproject_readings(relative_residuals)),
        torch.asinh(_average_over_segments(operator.segments, images)),
        torch.asinh(2 * _average_over_segments(operator.segments, updates[:, :, 0])),
        misfit[..., None, None].expand_as(images),
    ]
    return torch.cat([torch.stack(volumes, 2), torch.asinh(2 * updates), torch.asinh(2 * relative_updates)], 2)


def _average_over_segments(segments: Tensor, volumes: Tensor) -> Tensor:
    fractions = segments.flatten(2)
    means = volumes.flatten(2) @ (fractions / fractions.sum(2, keepdim=True).clamp(min=1e-3)).mT
    return (means @ fractions).view_as(volumes)
