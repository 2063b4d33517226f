"""The compact sparse-to-full generator: PA-GAN's generator, unrolled with data-consistency steps."""

from collections.abc import Sequence
from functools import cache
from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional

from tomoscope.models.pa_gan import MultiScaleAttentionUNet
from tomoscope.pat.sparse_view.network_inputs import CONDITION_COUNT, IMAGE_CHANNELS, NetworkInputs

_GATE_COUNT = 7  # images that the network adds with spatially varying weights


def compute_rms(images: Tensor) -> Tensor:
    """Return the RMS over the last two axes (keepdim), without a gradient."""
    norms: Tensor = torch.linalg.vector_norm(images.detach(), dim=(-2, -1), keepdim=True)
    return norms / sqrt(images.shape[-2] * images.shape[-1]) + 1e-6


@cache
def _build_radial_encoding(pixel_count: int, device: torch.device) -> Tensor:
    """Return (r / 96)^2 - 1, (y, x), where r is the distance from the centre in pixels."""
    squares = torch.linspace(-1, 1, pixel_count, device=device).mul(pixel_count / 192).square()
    return squares + squares[:, None] - 1


def _convert_to_channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


class PhysicsGenerator(nn.Module):
    """An unrolled network. Each pass updates the image and predicts source variances for a data-consistency step.

    All passes use one generator at half resolution. It outputs an additive correction, and local gains for images
    that contain the finest detail. At initialisation the network returns the kriged image.
    """

    def __init__(self, widths: Sequence[int], passes: int) -> None:
        super().__init__()
        self.passes = passes
        self.size_multiple = 2 ** len(widths)  # image sizes must be divisible by it
        self.generator = MultiScaleAttentionUNet(6, 3 * 4 + _GATE_COUNT + 2, widths, normalise=False, stride=2)
        self.evidence = nn.Conv2d(len(IMAGE_CHANNELS) + 1, widths[0], 4, 2, 1)
        self.conditions = nn.Sequential(nn.Linear(CONDITION_COUNT + 5, 64), nn.SiLU(), nn.Linear(64, widths[0]))
        self.memory = nn.Conv2d(widths[0], widths[0], 1, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, batch: NetworkInputs, sparse: Tensor | None = None) -> list[Tensor]:
        """Return the image after each pass, (views, 1, y, x). `sparse` replaces the sparse back-projections."""
        signed_channels, unsigned_channels = batch.images[:, :4], batch.images[:, 4:]
        signed_channels = signed_channels if sparse is None else torch.cat([signed_channels[:, :3], sparse], dim=1)
        kriged, fine_detail, _, sparse = signed_channels.split(1, dim=1)
        signed_rms = compute_rms(signed_channels)
        kriged_rms = signed_rms[:, :1]
        radial_encoding = _build_radial_encoding(kriged.shape[-1], kriged.device).expand_as(kriged)
        missing_contribution = kriged.addcmul(sparse, batch.measured_fraction[:, None, None, None], value=-1)
        predicted = missing_contribution * kriged_rms.clamp(min=1).rsqrt()
        context = self.evidence(
            _convert_to_channels_last(
                torch.cat([signed_channels / signed_rms, unsigned_channels, radial_encoding], dim=1)
            )
        )

        images, memory = [kriged], context
        with torch.autocast(kriged.device.type, enabled=False):
            residual_images = batch.back_project_residuals()
        for pass_index in range(self.passes):
            image = images[-1]
            total_change = image - kriged
            residual_rms = compute_rms(residual_images)
            is_later_pass = torch.full_like(kriged_rms[:, 0, 0], min(pass_index, 1))
            state = torch.cat([batch.conditions, residual_rms.flatten(1).log() / 2, is_later_pass], dim=1)
            inputs = _convert_to_channels_last(
                torch.cat([image / kriged_rms, total_change, residual_images / residual_rms], dim=1)
            )
            features = self.generator.extract_features(inputs, memory + self.conditions(state)[..., None, None])
            subpixel_outputs, gates, log_variances = (
                self.generator.tail(features).float().split([12, _GATE_COUNT, 2], dim=1)
            )
            additive_update, source_offset, quadrature = functional.pixel_shuffle(subpixel_outputs, 2).split(1, dim=1)
            bases = torch.cat([predicted, fine_detail, total_change, residual_images], dim=1)
            gated_update = (functional.interpolate(gates, scale_factor=2) * bases).sum(1, keepdim=True)
            images.append(image + additive_update + gated_update)
            if pass_index + 1 < self.passes:
                memory = context + self.memory(features)
                with torch.autocast(kriged.device.type, enabled=False):
                    sources = torch.cat([images[-1] + source_offset, quadrature], dim=1)
                    variances = functional.interpolate((4 * log_variances.tanh()).exp(), scale_factor=2)
                    residual_images = batch.back_project_residuals(sources, variances)
        return images[1:]
