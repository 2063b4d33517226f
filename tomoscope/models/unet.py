"""The supervised networks that the PA-GAN paper compares with: U-Net, and the fully dense FD U-Net."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def _build_conv_layer(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def build_plain_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        _build_conv_layer(in_channels, out_channels, 3), _build_conv_layer(out_channels, out_channels, 3)
    )


class DenseBlock(nn.Module):
    """Four densely connected bottleneck layers, which grow the features from half of `out_channels` to all."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        entry_width, growth_rate = out_channels // 2, out_channels // 8
        self.entry = _build_conv_layer(in_channels, entry_width, 3 if in_channels == 1 else 1)
        self.layers = nn.ModuleList(
            nn.Sequential(
                _build_conv_layer(entry_width + index * growth_rate, entry_width, 1),
                _build_conv_layer(entry_width, growth_rate, 3),
            )
            for index in range(4)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.entry(inputs)
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        return features


class UNet(nn.Module):
    """A single-channel U-Net. `block` builds each level from its input and output widths."""

    def __init__(self, widths: Sequence[int], block: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            block(input_width, output_width) for input_width, output_width in pairwise([1, *widths])
        )
        self.rise = nn.ModuleList(
            nn.ConvTranspose2d(coarse_width, fine_width, 2, 2) for fine_width, coarse_width in pairwise(widths)
        )
        self.up = nn.ModuleList(block(2 * fine_width, fine_width) for fine_width in widths[:-1])
        self.tail = nn.Conv2d(widths[0], 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else images))
        features = skips.pop()
        for upsampling, block in zip(reversed(self.rise), reversed(self.up), strict=True):
            features = block(torch.cat([upsampling(features), skips.pop()], dim=1))
        outputs: Tensor = self.tail(features)
        return outputs
