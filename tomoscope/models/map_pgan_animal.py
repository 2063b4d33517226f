"""MAP-PGAN for living animals: the paper's generator, unrolled, with a data-consistency step between its passes."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from tomoscope.fmt.mouse.anatomy import ORGANS
from tomoscope.fmt.tissue.features import (
    BODY_CHANNELS,
    RESIDUAL_CHANNELS,
    compute_body_features,
    compute_residual_features,
)
from tomoscope.fmt.tissue.operator import TissueOperator
from tomoscope.models.map_pgan import AttentionUNet

_MAP_CHANNELS = 5  # the error scale, the targets' intensity and their three marks
_STATE_CHANNELS = _MAP_CHANNELS + len(ORGANS) + 1
_STATE_SCALE = 3.0  # of the logits that the detector receives
MAX_OUTSIDE_VOXELS = 2.5  # a tumour can bulge this far beyond the smoothed surface
_LOG_INTENSITY_OFFSET, _LESION_LOGIT_OFFSET = -9.0, -6.0


class Prediction(NamedTuple):
    """Volumes are (batch, columns, z, y, x). Yields are in units of `scale`, and amounts in that times a voxel."""

    scale: Tensor  # (batch, columns): the mean apparent yield, in 1/mm
    images: list[Tensor]  # after each pass
    error_scale: Tensor  # of the last image
    log_target_intensity: Tensor  # the expected number of targets' centres in each voxel
    target_marks: Tensor  # (batch, columns, 3, z, y, x): log amount, log of its error scale, and log diameter
    organ_logits: Tensor  # (batch, columns, labels, z, y, x)
    lesion_logits: Tensor | None  # whether a voxel is in a target; only with a detector
    attention_logits: list[Tensor]  # (batch * columns, 1, z / 2, y / 2, x / 2), of each pass


class _GeneratorPass(AttentionUNet):
    """Maps the features and the previous pass's state to one volume and a new state."""

    def __init__(self, widths: Sequence[int]) -> None:
        stem_width = 3 * widths[0] // 2
        super().__init__(stem_width, widths)
        self.stem = nn.Conv3d(BODY_CHANNELS + RESIDUAL_CHANNELS + _STATE_CHANNELS, stem_width, 1)
        self.head = nn.Conv3d(widths[0], 1 + _STATE_CHANNELS, 1)
        nn.init.orthogonal_(self.stem.weight)
        with torch.no_grad():
            self.head.weight.mul_(0.05)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features, attention_logits = self.extract_features(
            self.stem(inputs.contiguous(memory_format=torch.channels_last_3d))
        )
        return self.head(features), attention_logits


class AnimalGenerator(nn.Module):
    """Each pass multiplies the image by a positive factor, given the posterior mean of its data residual.

    The last pass's state holds the error scale, the targets and the organs. A detector, if there is one, is a further
    pass that sees the finished image and predicts only the targets.
    """

    def __init__(self, widths: Sequence[int], pass_count: int, has_detector: bool = False) -> None:
        super().__init__()
        self.passes = nn.ModuleList(_GeneratorPass(widths) for _ in range(pass_count))
        self.detector = _GeneratorPass(widths) if has_detector else None

    def add_detector(self) -> None:
        """Start a detector as a copy of the last pass. It ignores its state at first, whose meaning is new to it."""
        self.detector = cast(_GeneratorPass, deepcopy(self.passes[-1]))
        with torch.no_grad():
            self.detector.stem.weight[:, -_STATE_CHANNELS:] = 0

    def forward(
        self,
        operator: TissueOperator,
        born_ratios: Tensor,
        body_features: Tensor | None = None,
        reflect: Callable[[Tensor], Tensor] = lambda volume: volume,
    ) -> Prediction:
        """`born_ratios` is (batch, columns, readings). For augmentation, each pass works on `reflect`ed volumes."""
        batch_shape, full_precision = born_ratios.shape[:2], torch.autocast(born_ratios.device.type, enabled=False)
        with full_precision:
            readings = operator.compute_apparent_yield(born_ratios)
            scale = operator.average_readings(readings.abs()).clamp(min=1e-30)
            readings = readings / scale
            body_features = compute_body_features(operator) if body_features is None else body_features
        repeated_features, attention = body_features.repeat_interleave(batch_shape[1], 0), []

        def run_pass(network: nn.Module, image: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            with full_precision, torch.no_grad():
                residual_features = compute_residual_features(operator, readings, image).flatten(0, 1)
            inputs = torch.cat(
                [channels.to(state.dtype) for channels in (repeated_features, residual_features, state)], 1
            )
            outputs, attention_logits = map(reflect, network(reflect(inputs)))
            attention.append(attention_logits)
            return outputs[:, 0].float().unflatten(0, batch_shape), outputs[:, 1:]

        support = (operator.depth > -MAX_OUTSIDE_VOXELS)[:, None]
        log_image = (operator.body_fraction + 0.01).log().expand(*batch_shape, -1, -1, -1)
        state = repeated_features.new_zeros(len(repeated_features), _STATE_CHANNELS, *repeated_features.shape[2:])
        images = [log_image.exp() * support]
        for generator_pass in self.passes:
            log_factor, state = run_pass(generator_pass, images[-1], state)
            log_image = log_image + log_factor
            images.append(log_image.clamp(-12, 8).exp() * support)
        maps = target_maps = state.float().unflatten(0, batch_shape)
        lesion_logits = None
        if self.detector is not None:
            lesion_output, state = run_pass(self.detector, images[-1], state / _STATE_SCALE)
            lesion_logits, target_maps = (
                2 * lesion_output + _LESION_LOGIT_OFFSET,
                state.float().unflatten(0, batch_shape),
            )
        return Prediction(
            scale[..., 0],
            images[1:],
            (images[-1].detach() + 0.1 * support) * (maps[:, :, 0] - 1).clamp(-6, 4).exp(),
            (2 * target_maps[:, :, 1] + _LOG_INTENSITY_OFFSET).clamp(max=2),
            target_maps[:, :, 2:_MAP_CHANNELS],
            maps[:, :, _MAP_CHANNELS:],
            lesion_logits,
            attention,
        )
