"""Training tasks for the PAT networks: PA-GAN's CycleGAN on unpaired views, and the supervised U-Nets."""

import os
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import Signal
from tomoscope.models.pa_gan import MultiScaleAttentionUNet, PatchDiscriminator
from tomoscope.models.pa_gan_physics import compute_rms
from tomoscope.models.pat_networks import Architecture, ImageGenerator, Network, build_network
from tomoscope.pat.sparse_view.network_inputs import NetworkInputs
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.training.muon import Muon
from tomoscope.training.pat.dataset import PatDataset, SyntheticDataset, ValidationCase
from tomoscope.training.pat.losses import (
    compute_cycle_loss,
    compute_local_rms_loss,
    compute_log_mse,
    compute_lsgan_loss,
)
from tomoscope.training.pat.recorded_dataset import RecordedDataset
from tomoscope.training.pat.replay_buffer import ExampleKind, ReplayBuffer
from tomoscope.training.recipe import Recipe, Task, UpdateFunction

Fraction = Annotated[float, Field(ge=0, le=1)]
_ELEMENT_COUNT_RANGE = (6, 180)
_LOW_ELEMENT_COUNT_RANGE = (6, 40)
_INTERMEDIATE_PASS_WEIGHT = 0.1
_SPARSE_DOMAIN, _FULL_DOMAIN = _DOMAINS = (0, 1)


class PatTrainingSettings(Architecture):
    """A recipe's `settings`."""

    optimiser: Literal["adamw", "muon"] = "adamw"
    pixels: tuple[Annotated[int, Field(ge=64, le=512)], ...] = Field((128, 192, 256), min_length=1)
    reuse: float = Field(4, ge=1, description="Mean number of times that each example is sampled")
    workers: int = Field(0, ge=0, description="Processes that generate examples, up to one for each spare core")

    error_weight: float = Field(1, ge=0, description="Weight of the logarithm of the squared error")
    cycle_weight: float = Field(2, ge=0, description="Weight of 0.3 L1 + 0.7 (1 - SSIM)")
    strength_weight: float = Field(0, ge=0, description="Weight of the logarithm of the error in local RMS")
    adversarial_weight: float = Field(0.01, ge=0)
    adversarial_from: Fraction = Field(0.5, description="Progress at which adversarial training starts")
    adversarial_every: int = Field(16, ge=1, description="Interval in steps; the others run the full-view cycle only")
    discriminator_width: int = Field(16, ge=1, le=128)
    second_stage_from: Fraction = Field(0.8, description="Progress at which the stage with few elements starts")
    second_stage_share: Fraction = Field(0.3, description="Fraction of that stage's examples that have few elements")

    # Reconstruction options, for the scans in `data`.
    field_mm: float | None = None
    band_mhz: tuple[float, float] | None = None
    signal: Signal | None = None
    sound_speed_m_s: float | None = None


class SupervisedTask(Task):
    """Regresses the full-view image from a sparse view of the same recording."""

    network: Network

    def __init__(
        self, recipe: Recipe, settings: PatTrainingSettings, network: Network, dataset: PatDataset, device: torch.device
    ) -> None:
        self.network = network
        self.parts = {"generators": network}
        self.config = settings.model_dump(mode="json", include=set(Architecture.model_fields))
        self._settings = settings
        self._dataset = dataset
        self._batch_size = recipe.batch
        self._count_range = _ELEMENT_COUNT_RANGE
        worker_count = min(settings.workers, (os.cpu_count() or 1) - 1)
        self._buffer = ReplayBuffer(dataset.create_example, settings.reuse, worker_count, device)

    def create_optimiser(self, module_name: str) -> torch.optim.Optimizer:
        return (
            Muon(self.parts[module_name].parameters())
            if self._settings.optimiser == "muon"
            else super().create_optimiser(module_name)
        )

    def train_step(self, rng: np.random.Generator, progress: float, update: UpdateFunction) -> dict[str, float]:
        is_second_stage = progress >= self._settings.second_stage_from
        has_few_elements = is_second_stage and rng.random() < self._settings.second_stage_share
        self._count_range = _LOW_ELEMENT_COUNT_RANGE if has_few_elements else _ELEMENT_COUNT_RANGE
        return self._train_batch(rng, self._dataset.sample_size_index(rng, progress), progress, update)

    def _sample_batch(self, rng: np.random.Generator, size_index: int, *, has_reference: bool) -> NetworkInputs:
        kind = ExampleKind(has_reference, size_index)
        return self._buffer.sample_batch(rng, kind, self._count_range, self._batch_size)

    def _train_batch(
        self, rng: np.random.Generator, size_index: int, progress: float, update: UpdateFunction
    ) -> dict[str, float]:
        loss, metrics = self._compute_restoration_loss(self._sample_batch(rng, size_index, has_reference=True))
        update("generators", loss)
        return metrics

    def _compute_restoration_loss(
        self, batch: NetworkInputs, sparse_images: Tensor | None = None
    ) -> tuple[Tensor, dict[str, float]]:
        """Return the loss between the network's output and the full-view references, and its terms."""
        settings, references = self._settings, batch.reference
        *intermediate_outputs, output = self.network(batch, sparse_images)
        log_mse = compute_log_mse(output, references)
        cycle_loss = compute_cycle_loss(output, references)
        rms_loss = compute_local_rms_loss(output, references)
        intermediate_log_mse = sum(compute_log_mse(images, references) for images in intermediate_outputs)
        loss = (
            settings.error_weight * (log_mse + _INTERMEDIATE_PASS_WEIGHT * intermediate_log_mse)
            + settings.cycle_weight * cycle_loss
            + settings.strength_weight * rms_loss
        )
        return loss, {"log error": log_mse.item(), "full cycle": cycle_loss.item(), "strength": rms_loss.item()}

    @cached_property
    def _validation_cases(self) -> list[ValidationCase]:
        return self._dataset.create_validation_cases()

    def compute_validation_metrics(self) -> dict[str, float]:
        psnr_db, gains_db = [], []
        for case in self._validation_cases:
            inputs = self._buffer.move_to_device(case.example)
            reference = inputs.reference
            mse = float((self.network(inputs)[-1] - reference).square().mean())
            psnr_db.append(10 * np.log10(float(reference.max() - reference.min()) ** 2 / mse))
            gains_db.append(10 * np.log10(case.interpolation_mse / mse))
        return {"psnr_db": float(np.mean(psnr_db)), "gain_over_interpolate_db": float(np.mean(gains_db))}


class CycleGanTask(SupervisedTask):
    """A least-squares CycleGAN between unpaired sparse-view and full-view images.

    With physics passes, the full-to-sparse generator is the sparse view's forward operator plus a small learned
    correction. The full-sparse-full cycle is then equivalent to supervised training, and most steps run only that.
    """

    def __init__(
        self, recipe: Recipe, settings: PatTrainingSettings, network: Network, dataset: PatDataset, device: torch.device
    ) -> None:
        super().__init__(recipe, settings, network, dataset, device)
        self._has_physics = settings.passes > 0
        self._step_count = 0
        widths = (8, 16, 16) if self._has_physics else settings.widths
        self._to_sparse = ImageGenerator(
            MultiScaleAttentionUNet(1, 1, widths, normalise=not self._has_physics), len(widths), True
        )
        self._discriminators = nn.ModuleList(PatchDiscriminator(settings.discriminator_width) for _ in _DOMAINS)
        self.parts = {"generators": nn.ModuleList([network, self._to_sparse]), "discriminators": self._discriminators}

    def _train_batch(
        self, rng: np.random.Generator, size_index: int, progress: float, update: UpdateFunction
    ) -> dict[str, float]:
        self._step_count += 1
        settings = self._settings
        is_adversarial = progress >= settings.adversarial_from and self._step_count % settings.adversarial_every == 0
        if self._has_physics and not is_adversarial:
            return super()._train_batch(rng, size_index, progress, update)
        full_batch = self._sample_batch(rng, size_index, has_reference=True)
        sparse_batch = self._sample_batch(rng, size_index, has_reference=False)
        images = self._dataset.sample_sparse_images(rng, self._batch_size)
        real_sparse = sparse_batch.sparse if images is None else sparse_batch.sparse.new_tensor(images)
        real_full = full_batch.reference
        sparse_input = sparse_batch.sparse if self._has_physics else real_sparse

        fake_sparse = self._to_sparse.translate_images(full_batch.sparse if self._has_physics else real_full)
        fake_full = self.network(sparse_batch, sparse_input)[-1]
        full_cycle_loss, metrics = self._compute_restoration_loss(full_batch, fake_sparse)
        cycled_sparse = self._to_sparse.translate_images(self._apply_sparse_operator(sparse_batch, fake_full))
        sparse_cycle_loss = compute_cycle_loss(cycled_sparse, sparse_input)
        adversarial_loss = self._compute_adversarial_loss(_SPARSE_DOMAIN, fake_sparse, label=1)
        adversarial_loss = adversarial_loss + self._compute_adversarial_loss(_FULL_DOMAIN, fake_full, label=1)
        cycle_losses = full_cycle_loss + settings.cycle_weight * sparse_cycle_loss
        update("generators", cycle_losses + settings.adversarial_weight * adversarial_loss)

        discriminator_loss = torch.stack(
            [
                self._compute_adversarial_loss(_SPARSE_DOMAIN, real_sparse.detach(), label=1),
                self._compute_adversarial_loss(_SPARSE_DOMAIN, fake_sparse.detach(), label=0),
                self._compute_adversarial_loss(_FULL_DOMAIN, real_full.detach(), label=1),
                self._compute_adversarial_loss(_FULL_DOMAIN, fake_full.detach(), label=0),
            ]
        ).mean()
        update("discriminators", discriminator_loss)
        return metrics | {"sparse cycle": sparse_cycle_loss.item(), "discriminators": discriminator_loss.item()}

    def _apply_sparse_operator(self, batch: NetworkInputs, images: Tensor) -> Tensor:
        """Return `images` as the batch's sparse views would reconstruct them; unchanged without physics passes."""
        if not self._has_physics:
            return images
        with torch.autocast(images.device.type, enabled=False):
            return batch.simulate_sparse_images(images)

    def _compute_adversarial_loss(self, domain: int, images: Tensor, label: float) -> Tensor:
        """Return the least-squares loss of `domain`'s discriminator on `images`, normalised to unit RMS."""
        return compute_lsgan_loss(self._discriminators[domain](images / compute_rms(images)), label)


def build_pat_task(recipe: Recipe, device: torch.device) -> Task:
    initial_weights = recipe.read_initial_weights()
    fields: dict[str, Any] = recipe.settings | (initial_weights.config if initial_weights else {})
    settings = PatTrainingSettings.parse(fields, "The recipe's settings")
    network = build_network(recipe.network, settings)
    if initial_weights:
        initial_weights.load_into(network)
    if recipe.profile:
        raise InputError(f"{recipe.network} adapts to a rig from its scans: name them as `data`, with no profile.")
    if any(pixel_count % network.size_multiple for pixel_count in settings.pixels):
        raise InputError(f"With {len(settings.widths)} levels, `pixels` must be multiples of {network.size_multiple}.")
    dataset: PatDataset = SyntheticDataset(settings.pixels)
    if recipe.data:
        options = PatOptions.parse(settings.model_dump(include={"field_mm", "band_mhz", "signal", "sound_speed_m_s"}))
        dataset = RecordedDataset(recipe.data, options, network.size_multiple)
    task_class = CycleGanTask if recipe.network == "pa-gan" else SupervisedTask
    task = task_class(recipe, settings, network, dataset, device)
    for module in task.parts.values():
        module.to(device)
    return task
