"""PA-GAN's losses, on batches of images (batch, 1, y, x)."""

import torch
from torch import Tensor, nn

_SSIM_WINDOW = 7
_PATCH_PIXELS = 8  # the typical width of a feature
_RMS_FLOOR = 0.07  # relative to the peak; weaker patches are down-weighted


def _compute_ssim_term(moments: Tensor, stabiliser: float) -> Tensor:
    """Return (2ab + c) / (a² + b² + c), from (a + b)² in channel 0 of `moments` and (a - b)² in channel 1."""
    return (moments[:, 0] - moments[:, 1] + 2 * stabiliser) / (moments[:, 0] + moments[:, 1] + 2 * stabiliser)


def compute_ssim(images: Tensor, references: Tensor) -> Tensor:
    """Return the mean structural similarity for a data range of 1, with scikit-image's uniform window."""
    sums, differences = images + references, images - references
    moments = torch.cat([sums, differences, sums**2, differences**2], dim=1)
    for window in ((_SSIM_WINDOW, 1), (1, _SSIM_WINDOW)):
        moments = nn.functional.avg_pool2d(moments, window, 1)
    squared_means, mean_squares = moments[:, :2] ** 2, moments[:, 2:]
    variances = (mean_squares - squared_means) * _SSIM_WINDOW**2 / (_SSIM_WINDOW**2 - 1)
    return (_compute_ssim_term(squared_means, 0.01**2) * _compute_ssim_term(variances, 0.03**2)).mean()


def compute_cycle_loss(images: Tensor, references: Tensor) -> Tensor:
    """Return 0.3 L1 + 0.7 (1 - SSIM), after dividing by each reference's data range."""
    data_range = (references.amax((2, 3), keepdim=True) - references.amin((2, 3), keepdim=True)).clamp(min=1e-6)
    images, references = images / data_range, references / data_range
    return 0.3 * (images - references).abs().mean() + 0.7 * (1 - compute_ssim(images, references))


def compute_log_mse(images: Tensor, references: Tensor) -> Tensor:
    """Return the mean over images of log(MSE). Like PSNR, it weights easy and hard examples equally."""
    return ((images - references).square().mean((1, 2, 3)) + 1e-6).log().mean()


def compute_local_rms_loss(images: Tensor, references: Tensor) -> Tensor:
    """Return the mean logarithm of the squared relative error in patch RMS, which weights weak features like strong.

    It counters the shrinkage of uncertain detail under MSE. The logarithm concentrates it on nearly correct images.
    """
    peaks = references.abs().amax((2, 3), keepdim=True).clamp(min=1e-6)
    normalised_images = torch.cat([images, references], dim=1) / peaks
    mean_squares = nn.functional.avg_pool2d(normalised_images**2, _PATCH_PIXELS, _PATCH_PIXELS // 2)
    image_rms, reference_rms = (mean_squares + 1e-6).sqrt().unbind(1)
    weights = 1 / (reference_rms**2 + _RMS_FLOOR**2)
    errors = (weights * (image_rms - reference_rms) ** 2).sum((1, 2)) / (weights * reference_rms**2).sum((1, 2))
    return (errors + 1e-3).log().mean()


def compute_lsgan_loss(scores: Tensor, label: float) -> Tensor:
    """Return the least-squares GAN loss of a discriminator's `scores`; `label` is 1 for real and 0 for generated."""
    return (scores.float() - label).square().mean()
