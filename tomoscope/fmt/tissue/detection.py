"""Targets from the network's point-process output: the expected number of centres in each voxel, and their marks."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import convolve
from torch import Tensor

from tomoscope.core.arrays import Array

_SEARCH_RADIUS_VOXELS, _SUPPRESSION_RADIUS_VOXELS = 2.3, 3.3
_AMOUNT_WINDOW_VOXELS = 1.8
_MAX_DETECTIONS = 12


class Detection(NamedTuple):
    """Lengths are in voxels, and positions are (z, y, x) indices."""

    probability: float
    centre: Array
    centre_sd: Array
    amount: float  # in the image's unit, times a voxel
    log_amount_scale: float  # of the Laplace distribution of the logarithm's error
    diameter: float


def blur_volumes(volumes: Tensor, sigma_voxels: float) -> Tensor:
    """Convolve the last three axes with a Gaussian, taking zeros beyond the box."""
    for axis in (-3, -2, -1):
        positions = torch.arange(volumes.shape[axis], device=volumes.device)
        kernel = torch.exp(-0.5 * ((positions[:, None] - positions) / sigma_voxels) ** 2)
        volumes = (volumes.movedim(axis, -1) @ (kernel / kernel[len(kernel) // 2].sum())).movedim(-1, axis)
    return volumes


def compute_log_local_amounts(images: Tensor) -> Tensor:
    """Return the logarithm of the dye in a Gaussian window about each voxel. The amount marks are relative to it."""
    window_volume = (2 * np.pi) ** 1.5 * _AMOUNT_WINDOW_VOXELS**3
    log_amounts: Tensor = (window_volume * blur_volumes(images, _AMOUNT_WINDOW_VOXELS) + 1e-3).log()
    return log_amounts


def detect_targets(image: Tensor, log_intensity: Tensor, marks: Tensor, min_probability: float) -> list[Detection]:
    """Pick balls that hold a centre with at least `min_probability`, by greedy non-maximum suppression."""
    intensity = log_intensity.exp().cpu().numpy().astype(float)
    log_amounts = (compute_log_local_amounts(image) + marks[0]).cpu().numpy()
    log_scales, log_diameters = marks[1:].cpu().numpy()
    indices = np.indices(intensity.shape)
    spherical_kernel = np.linalg.norm(np.indices((5, 5, 5)) - 2, axis=0) <= _SEARCH_RADIUS_VOXELS
    detections: list[Detection] = []
    while len(detections) < _MAX_DETECTIONS:
        masses = convolve(intensity, spherical_kernel.astype(float), mode="constant")
        if masses.max() < min_probability:
            break
        peak = np.reshape(np.unravel_index(masses.argmax(), masses.shape), (3, 1, 1, 1))
        distances = np.linalg.norm(indices - peak, axis=0)
        weights = intensity * (distances <= _SEARCH_RADIUS_VOXELS) / masses.max()
        centre = (indices * weights).sum((1, 2, 3))
        variance = ((indices - centre[:, None, None, None]) ** 2 * weights).sum((1, 2, 3))
        log_amount, log_scale, log_diameter = (
            (mark * weights).sum() for mark in (log_amounts, log_scales, log_diameters)
        )
        amount_spread = (np.abs(log_amounts - log_amount) * weights).sum()
        scale = float(np.hypot(np.exp(log_scale), amount_spread))
        probability = min(float(masses.max()), 1.0)
        detections.append(
            Detection(probability, centre, np.sqrt(variance), np.exp(log_amount), scale, np.exp(log_diameter))
        )
        intensity[distances <= _SUPPRESSION_RADIUS_VOXELS] = 0
    return detections
