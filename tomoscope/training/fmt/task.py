"""Trains MAP-PGAN with the Wasserstein, gradient-penalty, L1 and prior losses (the paper's equations 9 and 10)."""

from collections import deque
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool3d, binary_cross_entropy_with_logits, max_pool3d

from tomoscope.analysis.fmt_metrics import score_image
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.record import Record
from tomoscope.fmt.forward.phantoms import rasterise_targets
from tomoscope.fmt.inverse.network_inputs import CHANNEL_COUNT, build_network_inputs
from tomoscope.fmt.inverse.spots import SpotFit, find_spots
from tomoscope.models.map_pgan import Critic, Generator
from tomoscope.reconstruction.fmt.compact_targets import estimate_targets
from tomoscope.training.fmt.examples import FmtExample, TrainingRig
from tomoscope.training.fmt.rigs import BodyDistribution, RigSampler
from tomoscope.training.muon import Muon
from tomoscope.training.recipe import Recipe, Task, UpdateFunction

_CRITIC_CROP_VOXELS = 16
_MIN_DYE_VOXELS = 40  # added to each loss's denominator, for examples without dye
_VALIDATION_SEED, _VALIDATION_EXAMPLES_PER_RIG = 2**40, 8


class MapPganSettings(Record):
    widths: tuple[int, int, int, int, int] = (16, 24, 32, 48, 64)
    critic_widths: tuple[int, int, int, int] = (8, 16, 16, 32)
    crop: tuple[int, int] = Field((16, 24), description="Height and width of a training volume, in voxels")
    fresh: float = Field(0.25, gt=0, le=1, description="Fraction of each batch that is new; the rest is replayed")
    replay: int = Field(4000, ge=1, description="Capacity of the replay buffer")
    examples_per_rig: int = Field(60, ge=1)
    bodies: BodyDistribution = BodyDistribution()
    phantoms: float = Field(0.0, ge=0, le=1, description="Fraction of the examples that are tubes of a known yield")
    yield_known: float = Field(0.55, ge=0, le=1, description="Probability that a uniform yield is an input")
    validation_rigs: int = Field(10, ge=1)
    critic_from: float = Field(0.3, ge=0, le=1, description="Fraction of the run before the critic joins")
    critic_every: int = Field(3, ge=1)
    adversarial_weight: float = 0.002
    penalty_weight: float = 10.0
    prior_weight: float = 0.1
    entropy_weight: float = 0.5


class MapPganTask(Task):
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        if recipe.data:
            raise InputError("MAP-PGAN trains on simulations of a rig: give its profile, not recorded data.")
        self._settings = settings = MapPganSettings.parse(recipe.settings, "The recipe's settings")
        self._batch_size, self._device = recipe.batch, device
        self._sampler = RigSampler.from_profile_name(settings.bodies, recipe.profile)
        initial_weights = recipe.read_initial_weights()
        config: dict[str, Any] = {"widths": list(settings.widths), "range": {}}
        if initial_weights:
            config = initial_weights.config
        self.config = config | {"range": self._sampler.extend_range(config["range"])}
        self.network = self._generator = Generator(CHANNEL_COUNT, self.config["widths"])
        if initial_weights:
            initial_weights.load_into(self._generator)
        self._critic = Critic(settings.critic_widths).to(device)
        self._generator.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.parts = {"generator": self._generator, "critic": self._critic}
        self._rig: TrainingRig | None = None
        self._step_count = self._example_count = 0
        self._replay_buffer: deque[tuple[Tensor, Tensor]] = deque(maxlen=settings.replay)

    def create_optimiser(self, module_name: str) -> torch.optim.Optimizer:
        return Muon(self.parts[module_name].parameters())

    def train_step(self, rng: np.random.Generator, progress: float, update: UpdateFunction) -> dict[str, float]:
        settings = self._settings
        inputs, truth = self._sample_batch(rng)
        logits, prior_logits = self._generator(inputs)
        image = logits.sigmoid()
        losses = _compute_losses(image, logits, prior_logits, truth)
        total_loss = (
            losses["l1"] + settings.entropy_weight * losses["entropy"] + settings.prior_weight * losses["prior"]
        )
        self._step_count += 1
        if progress >= settings.critic_from and self._step_count % settings.critic_every == 0:
            with torch.autocast(self._device.type, enabled=False):
                real, fake = _crop_around_dye(truth, image)
                losses["wasserstein"], critic_loss = self._critic.compute_losses(
                    real, fake.detach(), settings.penalty_weight
                )
                update("critic", critic_loss)
                total_loss = total_loss - settings.adversarial_weight * self._critic(fake).mean()
        update("generator", total_loss)
        return {name: loss.item() for name, loss in losses.items()}

    def _sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Add new examples to the replay buffer, and sample an augmented batch of inputs and true supports from it."""
        settings, buffer = self._settings, self._replay_buffer
        is_warming_up = len(buffer) < settings.replay / 10  # the network would overfit a small buffer
        new_count = self._batch_size if is_warming_up else max(round(settings.fresh * self._batch_size), 1)
        buffer.extend(self._sample_pair(rng) for _ in range(new_count))
        pairs = [_augment_pair(rng, *buffer[index]) for index in rng.integers(len(buffer), size=self._batch_size)]
        inputs, truth = (torch.stack(tensors).to(self._device) for tensors in zip(*pairs, strict=True))
        return inputs, truth

    def _sample_pair(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return (CHANNELS, z, y, x) inputs and the (1, 2z, 2y, 2x) true support, around a true or fitted target."""
        settings = self._settings
        if self._rig is None or self._example_count % settings.examples_per_rig == 0:
            self._rig = self._sampler.draw_rig(rng)
        self._example_count += 1
        is_phantom = settings.phantoms > 0 and rng.random() < settings.phantoms
        example = self._rig.draw_example(rng, is_phantom=is_phantom)
        spots, grid = find_spots(example.problem), example.problem.operator.grid
        yields = {target.yield_per_mm for target in example.targets}
        is_yield_known = len(yields) == 1 and (is_phantom or rng.random() < settings.yield_known)
        known_yield_per_mm = yields.pop() * np.exp(rng.normal(0, 0.03)) if is_yield_known else None
        inputs = build_network_inputs(example.problem, spots, known_yield_per_mm)
        support = rasterise_targets(
            [target.copy_with(yield_per_mm=1) for target in example.targets], grid.refine_twofold()
        ).clip(max=1)

        crop_shape = np.array(settings.crop)[[0, 1, 1]]
        centres_mm = [*(target.centre_xyz_mm for target in example.targets), *spots.centres_mm] or [(0, 0, 0)]
        centre_mm = np.array(centres_mm[rng.integers(len(centres_mm))])
        crop_centre = grid.convert_to_indices(centre_mm) + rng.uniform(-0.3, 0.3, 3) * crop_shape
        start = np.clip(crop_centre - crop_shape / 2, 0, np.maximum(grid.shape - crop_shape, 0)).astype(int)
        return _crop_and_pad(inputs, start, crop_shape), _crop_and_pad(support[None], 2 * start, 2 * crop_shape)

    @cached_property
    def _validation_set(self) -> list[tuple[FmtExample, SpotFit]]:
        rng = np.random.default_rng(_VALIDATION_SEED)
        rigs = (self._sampler.draw_rig(rng, projection_count=3) for _ in range(self._settings.validation_rigs))
        examples = [rig.draw_example(rng) for rig in rigs for _ in range(_VALIDATION_EXAMPLES_PER_RIG)]
        return [(example, find_spots(example.problem)) for example in examples if example.targets]

    def compute_validation_metrics(self) -> dict[str, float]:
        scores = []
        for example, spots in self._validation_set:
            estimate = estimate_targets(example.problem, self._generator, None, spots)
            scores.append(score_image(estimate.image, estimate.grid, example.targets))
        errors_mm = np.concatenate([image_score.errors_mm for image_score in scores])
        return {
            "IoU": float(np.mean([image_score.iou for image_score in scores])),
            "median error (mm)": float(np.median(errors_mm)),
            "within 1 mm": float(np.mean(errors_mm <= 1)),
        }


def _compute_losses(image: Tensor, logits: Tensor, prior_logits: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Return the L1, cross-entropy and attention-prior losses of (batch, 1, z, y, x) volumes.

    Each is divided by the dye's volume, because empty voxels would otherwise dominate it.
    """
    voxel_axes = (1, 2, 3, 4)
    dye_volume = truth.sum(voxel_axes) + _MIN_DYE_VOXELS
    prior_truth = max_pool3d(avg_pool3d(truth, 2), 2, ceil_mode=True)
    absolute_error = (image - truth).abs().sum(voxel_axes)
    image_entropy = binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(voxel_axes)
    prior_entropy = binary_cross_entropy_with_logits(prior_logits, prior_truth, reduction="none").sum(voxel_axes)
    return {
        "l1": (absolute_error / (dye_volume + image.sum(voxel_axes))).mean(),
        "entropy": (image_entropy / dye_volume).mean() / 4,
        "prior": (prior_entropy / dye_volume).mean() * 16,
    }


def _build_slices(starts: Array, stops: Array) -> list[slice]:
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]


def _crop_and_pad(volumes: Array, start: Array, shape: Array) -> Tensor:
    """Return the float16 crop of (channels, z, y, x) `volumes` at `start`, zero-padded to `shape`."""
    crop = volumes[:, *_build_slices(start, start + shape)]
    padding = [(0, 0), *((0, width) for width in shape - crop.shape[1:])]
    return torch.from_numpy(np.pad(crop, padding)).half()


def _augment_pair(rng: np.random.Generator, inputs: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Apply random flips and an x-y transposition. The first 8 input channels are subvoxels, so they are permuted."""
    flip_axes = [axis for axis in (-3, -2, -1) if rng.random() < 0.5]
    is_transposed = rng.random() < 0.5

    def transform_volume(volume: Tensor) -> Tensor:
        return (volume.mT if is_transposed else volume).flip(flip_axes)

    subvoxel_order = transform_volume(torch.arange(8).reshape(2, 2, 2)).flatten()
    channel_order = torch.cat([subvoxel_order, torch.arange(8, CHANNEL_COUNT)])
    return transform_volume(inputs[channel_order]).float(), transform_volume(truth).float()


def _crop_around_dye(truth: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same cube of both batches, at each example's densest true dye, as the critic's real and fake."""
    crops = []
    for pair in torch.cat([truth, image], 1):
        shape = np.array(pair.shape[1:])
        peak_block = np.unravel_index(int(avg_pool3d(pair[:1].detach(), 4).argmax()), tuple(shape // 4))
        peak = 4 * np.array(peak_block) + 2
        start = np.clip(peak - _CRITIC_CROP_VOXELS // 2, 0, shape - _CRITIC_CROP_VOXELS)
        crops.append(pair[:, *_build_slices(start, start + _CRITIC_CROP_VOXELS)])
    real, fake = torch.stack(crops).split(1, 1)
    return real, fake
