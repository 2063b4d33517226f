"""PA-GAN (Lu et al., Biomed. Opt. Express 12, 6284, 2021): its generator and discriminator, at any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _build_normalisation(channels: int, is_enabled: bool) -> nn.Module:
    """Return instance normalisation as `GroupNorm`, which also accepts a single pixel, or the identity."""
    return nn.GroupNorm(channels, channels) if is_enabled else nn.Identity()


class _Branches(nn.ModuleList):
    """Inception-style parallel convolutions: 1x1, 3x3, 5x5, and 1x1 with average pooling."""

    def __init__(self, channels: int) -> None:
        super().__init__(
            nn.Conv2d(channels, channels // 4, kernel_size, padding=kernel_size // 2) for kernel_size in (1, 3, 5)
        )
        self.append(nn.Sequential(nn.Conv2d(channels, channels // 4, 1), nn.AvgPool2d(3, 1, 1)))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self], dim=1)


class _MergedBranches(nn.Module):
    """The parallel convolutions reparameterised as one 5x5 convolution, for inference."""

    def __init__(self, branches: nn.Module) -> None:
        super().__init__()
        *direct_weights, pooled_weight = (
            layer.weight.detach() for layer in branches.modules() if isinstance(layer, nn.Conv2d)
        )
        kernels = [*direct_weights, pooled_weight.expand(-1, -1, 3, 3) / 9]
        merged_kernel = torch.cat([functional.pad(kernel, [2 - kernel.shape[-1] // 2] * 4) for kernel in kernels])
        self._unmerged_branches = branches
        self._kernel = merged_kernel.contiguous(memory_format=torch.channels_last)
        self._biases: dict[
            torch.Size, Tensor
        ] = {}  # one image per input shape: zero padding makes the pooled bias vary

    def forward(self, features: Tensor) -> Tensor:
        if features.shape not in self._biases:
            self._biases.setdefault(features.shape, self._unmerged_branches(torch.zeros_like(features)))
        return functional.conv2d(features, self._kernel, padding=2).add_(self._biases[features.shape])


class MultiScaleAttention(nn.Module):
    """A residual block of convolutions at four scales, weighted by squeeze-and-excitation channel attention."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_width = channels // 4
        self.branches: nn.Module = _Branches(channels)
        self.attention = nn.Sequential(nn.Linear(channels, hidden_width), nn.ReLU(), nn.Linear(hidden_width, channels))

    def forward(self, features: Tensor) -> Tensor:
        branches = self.branches(features)
        weights = self.attention(branches.abs().mean((2, 3))).sigmoid()
        return torch.addcmul(features, branches, weights[..., None, None], value=2)


def merge_branches(network: nn.Module) -> None:
    """Fuse each attention block's branches in place, for GPU inference, where kernel launches dominate the time."""
    for layer in list(network.modules()):
        if isinstance(layer, MultiScaleAttention):
            layer.branches = _MergedBranches(layer.branches)


class MultiScaleAttentionUNet(nn.Module):
    """A U-Net with multi-scale attention after each downsampling. Its output is `stride` times smaller per side."""

    def __init__(
        self, in_channels: int, out_channels: int, widths: Sequence[int], normalise: bool, stride: int = 1
    ) -> None:
        super().__init__()
        kernel_size, padding = (5, 2) if stride == 1 else (2 * stride, stride // 2)
        self.head = nn.Conv2d(in_channels, widths[0], kernel_size, stride, padding)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, (fine_width, coarse_width) in enumerate(pairwise(widths), start=2):
            is_last = level == len(widths)
            downsampling = (
                nn.Conv2d(fine_width, coarse_width, 4, 2, 1),
                nn.ReLU(inplace=True),
                MultiScaleAttention(coarse_width),
            )
            self.down.append(
                nn.Sequential(
                    *downsampling, _build_normalisation(coarse_width, normalise and not is_last), nn.ReLU(inplace=True)
                )
            )
            upsampling = nn.ConvTranspose2d(coarse_width * (1 if is_last else 2), fine_width, 4, 2, 1)
            self.up.append(
                nn.Sequential(upsampling, _build_normalisation(fine_width, normalise), nn.ReLU(inplace=True))
            )
        self.blend = nn.Sequential(nn.Conv2d(2 * widths[0], widths[0], 3, padding=1), nn.ReLU(inplace=True))
        self.tail = nn.Conv2d(widths[0], out_channels, 3, padding=1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.tail.weight)

    def extract_features(self, images: Tensor, context: Tensor | float = 0.0) -> Tensor:
        """Return the input of the last convolution, (batch, widths[0], y, x). `context` is added after the first."""
        skips = [(self.head(images) + context).relu_()]
        for downsampling in self.down:
            skips.append(downsampling(skips[-1]))
        features = skips.pop()
        for upsampling in reversed(self.up):
            features = torch.cat([upsampling(features), skips.pop()], dim=1)
        fused_features: Tensor = self.blend(features)
        return fused_features

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.tail(self.extract_features(images))
        return outputs


class PatchDiscriminator(nn.Sequential):
    """PatchGAN: four strided blocks, then one logit for each patch."""

    def __init__(self, width: int) -> None:
        layers: list[nn.Module] = []
        for input_width, output_width in pairwise([1, width, 2 * width, 4 * width, 8 * width]):
            layers += (
                nn.Conv2d(input_width, output_width, 4, 2, 1),
                _build_normalisation(output_width, input_width > 1),
                nn.LeakyReLU(0.2),
            )
        super().__init__(*layers, nn.Conv2d(8 * width, 1, 4, padding=1))
