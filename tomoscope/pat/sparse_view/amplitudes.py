"""Adjusting the amplitudes of a network's image features, without changing their shapes."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from tomoscope.pat.backends.tensors import convert_to_tensor
from tomoscope.pat.sparse_view.network_inputs import NetworkInputs

_FEATURE_SIGMA_PIXELS = 6
_RESIDUAL_REGULARISATION = 30.0  # the correction is halved where the feature's power is this times the residual's
_POWER_REGULARISATION = 0.03  # relative to the mean feature power
_OVER_RELAXATION = 1.1  # the high-pass detail is only part of a feature
_MIN_CORRECTION_GAIN = 0.8
_HALF_SHRINKAGE_POWER = 0.5  # relative to the expected power of the kriging error


def build_smoothing_matrix(pixel_count: int, device: torch.device) -> Tensor:
    """Return the Gaussian smoothing matrix, (pixels, pixels). The caller must retain it, as a CUDA graph does not."""
    return convert_to_tensor(ndimage.gaussian_filter1d(np.eye(pixel_count), _FEATURE_SIGMA_PIXELS, axis=0), device)


def shrink_weak_corrections(images: Tensor, inputs: NetworkInputs, smoothing_matrix: Tensor) -> Tensor:
    """Return `images`, (views, 1, y, x), moved towards the kriged image where the correction's local power is low.

    Strong corrections are isolated features, which the data determine. The network overestimates weak, diffuse ones.
    """
    correction = images - inputs.kriged
    local_power = smoothing_matrix @ correction.square() @ smoothing_matrix.T
    return images - correction * ((1 - _MIN_CORRECTION_GAIN) / (1 + local_power / _HALF_SHRINKAGE_POWER))


def refit_amplitudes(images: Tensor, inputs: NetworkInputs, smoothing_matrix: Tensor) -> Tensor:
    """Return `images`, (views, 1, y, x), with their high-pass detail rescaled by local ridge regression.

    The global gain is projected out first, because it would fit noise and model error.
    """

    def smooth_images(values: Tensor) -> Tensor:
        return smoothing_matrix @ values @ smoothing_matrix.T

    def average_pixels(values: Tensor) -> Tensor:
        return values.mean((2, 3), keepdim=True)

    predicted_images, residuals = inputs.back_project_prediction_and_residual(images)
    detail = images - smooth_images(images)
    power = detail * (predicted_images - smooth_images(predicted_images))
    global_gain = average_pixels(detail * residuals) / average_pixels(power).clamp(min=1e-20)
    residuals = residuals - predicted_images * global_gain
    local_power = smooth_images(power).clamp(min=0)
    regularised_power = (
        local_power
        + _POWER_REGULARISATION * average_pixels(local_power)
        + _RESIDUAL_REGULARISATION * average_pixels(residuals**2)
    )
    local_gains = smooth_images(detail * residuals) / (regularised_power + 1e-20)
    return images + _OVER_RELAXATION * local_gains * detail
