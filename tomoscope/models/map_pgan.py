"""MAP-PGAN: a U-shaped generator with a multi-branch attention prior, and its residual critic.

Equation numbers are those of the MAP-PGAN paper; models/map-pgan.md gives its title.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool3d, interpolate, max_pool3d, relu

_SUBVOXELS = 8  # output voxels per input voxel; the first 8 input channels are an initial support on the finer grid


class _Convolution(nn.Conv3d):
    """A 3 x 3 x 3 convolution that works around two bugs in torch's CPU backend."""

    def forward(self, volume: Tensor) -> Tensor:
        if volume.is_cpu and torch.backends.mkldnn.is_available():
            if not self.training:  # a batch of one would take a path that is several times slower
                return torch.mkldnn_convolution(volume, self.weight, self.bias, (1, 1, 1), self.stride, (1, 1, 1), 1)
            if min(volume.shape[2:]) <= 4:  # in bfloat16, volumes this small give wrong gradients
                with torch.autocast("cpu", enabled=False):
                    return super().forward(volume.float())
        return super().forward(volume)


def _build_layer(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = _Convolution(in_channels, out_channels, 3, stride, 1)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.LeakyReLU(0.1, inplace=True))


def _upsample_to(volume: Tensor, reference: Tensor, mode: str = "nearest") -> Tensor:
    upsampled: Tensor = interpolate(volume, reference.shape[2:], mode=mode)
    return upsampled


class AttentionPrior(nn.Module):
    """Equations 4 to 7: from the deepest level up to the second, compress, upsample, concatenate and fuse."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        width_pairs = list(pairwise(widths[:0:-1]))
        self.compress = nn.ModuleList(nn.Conv3d(deep, shallow, 1) for deep, shallow in width_pairs)
        self.fuse = nn.ModuleList(nn.Conv3d(2 * shallow, shallow, 1) for _, shallow in width_pairs)
        self.out = nn.Conv3d(widths[1], 1, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        fused = levels[-1]
        for compress, fuse, level in zip(self.compress, self.fuse, levels[-2:0:-1], strict=True):
            fused = relu(fuse(torch.cat([_upsample_to(compress(fused), level, "trilinear"), level], 1)))
        logits: Tensor = self.out(fused)
        return logits


class AttentionUNet(nn.Module):
    """The paper's U-shaped network, with its attention prior and learnable skip weights, for volumes of any size."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList([_build_layer(channels, widths[0])])
        self.down.extend(
            nn.Sequential(_build_layer(input_width, width, 2), _build_layer(width, width))
            for input_width, width in pairwise(widths)
        )
        self.prior = AttentionPrior(widths)
        self.skip_weights = nn.Parameter(torch.full((len(widths),), 0.5))
        self.narrow = nn.ModuleList(nn.Conv3d(width, input_width, 1) for input_width, width in pairwise(widths))
        self.up = nn.ModuleList(_build_layer(width, width) for width in widths[:-1])

    def extract_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return `widths[0]` features of each voxel, and the attention prior's logits at half of that resolution."""
        levels, features = [], inputs.contiguous(memory_format=torch.channels_last_3d)
        for down in self.down:
            levels.append(features := down(features))
        prior = self.prior(levels)
        attention = prior.float().sigmoid()
        attention_maps = [_upsample_to(attention, levels[0], "trilinear"), attention]
        attention_maps += [adaptive_avg_pool3d(attention, level.shape[2:]) for level in levels[2:]]
        skips = [  # equation 8
            level * (weight + attention_map).to(level.dtype)
            for level, weight, attention_map in zip(levels, self.skip_weights, attention_maps, strict=True)
        ]
        features = skips.pop()
        for narrow, up, skip in zip(self.narrow[::-1], self.up[::-1], skips[::-1], strict=True):
            features = up(skip + _upsample_to(narrow(features), skip))
        return features, prior


class Generator(AttentionUNet):
    """Maps (batch, channels, z, y, x) inputs of any size to (batch, 1, 2z, 2y, 2x) logits of the dye's support."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__(channels, widths)
        self.head = nn.Conv3d(widths[0], _SUBVOXELS, 1)
        self.sharpness = nn.Parameter(torch.ones(1))
        nn.init.zeros_(self.head.weight)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image's logits, and the attention prior's at half of the input's resolution."""
        features, prior = self.extract_features(inputs)
        logits = 4 * self.head(features).float() + 10 * self.sharpness * (inputs[:, :_SUBVOXELS] - 1)
        batch, _, z, y, x = logits.shape
        subvoxels = logits.reshape(batch, 2, 2, 2, z, y, x).permute(0, 4, 1, 5, 2, 6, 3)
        return subvoxels.reshape(batch, 1, 2 * z, 2 * y, 2 * x), prior


class Critic(nn.Module):
    """Four residual blocks with layer normalisation, each followed by max pooling; then a mean, and one score."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        width_pairs = list(pairwise([1, *widths]))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv3d(in_channels, out_channels, 3, padding=1), nn.GroupNorm(1, out_channels), nn.ReLU())
            for in_channels, out_channels in width_pairs
        )
        self.shortcuts = nn.ModuleList(
            nn.Conv3d(in_channels, out_channels, 1) for in_channels, out_channels in width_pairs
        )
        self.score = nn.Linear(widths[-1], 1)

    def forward(self, volume: Tensor) -> Tensor:
        for block, shortcut in zip(self.blocks, self.shortcuts, strict=True):
            volume = max_pool3d(block(volume) + shortcut(volume), 2, ceil_mode=True)
        score: Tensor = self.score(volume.mean((2, 3, 4)))
        return score

    def compute_losses(self, real: Tensor, fake: Tensor, penalty_weight: float) -> tuple[Tensor, Tensor]:
        """Return the estimated Wasserstein distance, and the critic's loss with its gradient penalty (WGAN-GP)."""
        mixture = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, 1, device=real.device)).requires_grad_()
        (gradient,) = torch.autograd.grad(self(mixture).sum(), mixture, create_graph=True)
        gradient_penalty = ((gradient.flatten(1).norm(dim=1) - 1) ** 2).mean()
        distance = self(real).mean() - self(fake).mean()
        return distance, penalty_weight * gradient_penalty - distance
