"""The sparse-view PAT networks, with a common call signature, and their construction."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from tomoscope.core.record import Record
from tomoscope.models.pa_gan import MultiScaleAttentionUNet
from tomoscope.models.pa_gan_physics import PhysicsGenerator, compute_rms
from tomoscope.models.unet import DenseBlock, UNet, build_plain_block
from tomoscope.pat.sparse_view.network_inputs import NetworkInputs

Widths = Annotated[tuple[Annotated[int, Field(ge=8, le=1024, multiple_of=8)], ...], Field(min_length=2, max_length=9)]


class Architecture(Record):
    """The network's hyperparameters, which are stored with its weights."""

    widths: Widths = Field((32, 48, 64, 64, 96), description="Channels at each level, from the finest")
    passes: int = Field(3, ge=0, le=8, description="Unrolled passes of PA-GAN; 0 for the paper's image-only model")


class ImageGenerator(nn.Module):
    """A scale-equivariant residual network that uses only the sparse image."""

    def __init__(self, network: nn.Module, level_count: int, keeps_scale: bool) -> None:
        super().__init__()
        self.network = network
        self.size_multiple = 2 ** (level_count - 1)  # image sizes must be divisible by it
        self.keeps_scale = keeps_scale
        self.to(memory_format=torch.channels_last)

    def translate_images(self, images: Tensor) -> Tensor:
        """Return `images`, (views, 1, y, x), plus the correction predicted from their normalised values."""
        input_rms = compute_rms(images)
        corrections: Tensor = self.network((images / input_rms).contiguous(memory_format=torch.channels_last))
        return images + input_rms * corrections.float()

    def forward(self, batch: NetworkInputs, sparse: Tensor | None = None) -> list[Tensor]:
        images = self.translate_images(batch.sparse if sparse is None else sparse)
        if self.keeps_scale or self.training:
            return [images]
        # Unpaired training leaves the scale undetermined, so it is fitted to the downsampled kriged image.
        coarse_output, coarse_kriged = (nn.functional.avg_pool2d(image, 4) for image in (images, batch.kriged))
        return [images * (coarse_output * coarse_kriged).mean((2, 3), keepdim=True) / compute_rms(coarse_output) ** 2]


Network = PhysicsGenerator | ImageGenerator


def build_network(name: str, architecture: Architecture) -> Network:
    widths = architecture.widths
    if name != "pa-gan":
        return ImageGenerator(UNet(widths, build_plain_block if name == "unet" else DenseBlock), len(widths), True)
    if architecture.passes:
        return PhysicsGenerator(widths, architecture.passes)
    return ImageGenerator(MultiScaleAttentionUNet(1, 1, widths, normalise=True), len(widths), False)
