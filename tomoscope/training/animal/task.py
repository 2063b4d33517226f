"""Trains MAP-PGAN for living animals on a rolling pool of simulated mice."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cached_property
from multiprocessing import get_context

import numpy as np
import torch
from pydantic import Field
from threadpoolctl import threadpool_limits
from torch import Tensor

from tomoscope.core.errors import InputError
from tomoscope.core.record import Record
from tomoscope.fmt.mouse.biodistribution import COMPARTMENTS
from tomoscope.fmt.tissue.detection import detect_targets
from tomoscope.models.map_pgan import Critic
from tomoscope.models.map_pgan_animal import AnimalGenerator, Prediction
from tomoscope.training.animal.examples import Examples, MouseBatch
from tomoscope.training.animal.losses import compute_correlation, compute_layer_weights, compute_losses
from tomoscope.training.animal.scenes import RigDesign, Scene, sample_design, sample_scene
from tomoscope.training.muon import Muon
from tomoscope.training.recipe import Recipe, Task, UpdateFunction

_LOSS_WEIGHTS = {
    "image": 1.0, "early images": 0.3, "correlation": 0.5, "regions": 2.0, "error scale": 0.1,
    "organs": 0.5, "attention": 0.3, "centres": 0.15, "marks": 0.3, "lesions": 0.3,
}  # fmt: skip
_VALIDATION_SEED = 2**40
_VALIDATION_DESIGNS = (RigDesign(3, 1, 8, 20), RigDesign(6, 3, 8, 32))
_PREFETCHED_BATCHES = 3
_CRITIC_EXAMPLES = 8


class Settings(Record):
    widths: tuple[int, ...] = (16, 32, 48, 64)
    pass_count: int = Field(3, ge=1)
    has_detector: bool = Field(True, description="Weights to start from gain a detector if they have none")
    doses_per_mouse: int = Field(4, ge=1, description="Examples of each mouse in a step; `batch` counts the mice")
    steps_per_new_batch: int = Field(25, ge=1, description="Steps between simulating one batch of mice and the next")
    pool_batches: int = Field(30, ge=1, description="Batches of mice kept on the device")
    workers: int = Field(1, ge=1, description="Processes that draw the mice's geometry")
    critic_widths: tuple[int, int, int, int] = (8, 16, 16, 32)
    critic_from: float = Field(0.5, ge=0, le=1, description="Fraction of the run before the critic joins")
    critic_every: int = Field(4, ge=1)
    adversarial_weight: float = 0.002
    penalty_weight: float = 10.0


def _limit_worker_threads() -> None:
    threadpool_limits(1)


class AnimalTask(Task):
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        if recipe.data or recipe.profile:
            raise InputError("map-pgan-animal trains on simulated mice and rigs: it takes neither data nor a profile.")
        self._settings = settings = Settings.parse(recipe.settings, "The recipe's settings")
        self._mouse_count, self._device, self._step_count = recipe.batch, device, 0
        torch.backends.cudnn.benchmark = True
        start = recipe.read_initial_weights()
        self.config = start.config if start else {"widths": list(settings.widths), "pass_count": settings.pass_count}
        self.network = self._generator = AnimalGenerator(**self.config)
        if start:
            start.load_into(self._generator)
        if settings.has_detector and self._generator.detector is None:
            self._generator.add_detector()
            self.config = self.config | {"has_detector": True}
        self._generator.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self._critic = Critic(settings.critic_widths).to(device)
        self.parts = {"generator": self._generator, "critic": self._critic}
        self._executor = ProcessPoolExecutor(settings.workers, get_context("spawn"), _limit_worker_threads)
        self._pool: deque[MouseBatch] = deque(maxlen=settings.pool_batches)
        self._scene_batches: Iterator[list[Scene]] | None = None

    def create_optimiser(self, module_name: str) -> torch.optim.Optimizer:
        return Muon(self.parts[module_name].parameters())

    def train_step(self, rng: np.random.Generator, progress: float, update: UpdateFunction) -> dict[str, float]:
        settings = self._settings
        full_precision = torch.autocast(self._device.type, enabled=False)
        with full_precision, torch.no_grad():
            self._refresh_pool(rng)
            batch = self._pool[rng.integers(len(self._pool))]
            examples = batch.sample_examples(rng, settings.doses_per_mouse)
        mirrored_axes = [axis for axis in (-2, -1) if rng.random() < 0.5]
        prediction = self._generator(
            batch.operator, examples.born_ratios, batch.body_features, lambda volume: volume.flip(mirrored_axes)
        )
        with full_precision:
            losses = compute_losses(batch, examples, prediction)
            total = torch.stack([_LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum()
            if progress >= settings.critic_from and self._step_count % settings.critic_every == 0:
                real, fake = _select_critic_volumes(batch, examples, prediction)
                losses["wasserstein"], critic_loss = self._critic.compute_losses(
                    real, fake.detach(), settings.penalty_weight
                )
                update("critic", critic_loss)
                total = total - settings.adversarial_weight * self._critic(fake).mean()
        update("generator", total)
        self._step_count += 1
        return dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))

    def compute_validation_metrics(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for design, (batch, examples) in zip(_VALIDATION_DESIGNS, self._validation_sets, strict=True):
            prediction = self._generator(batch.operator, examples.born_ratios, batch.body_features)
            suffix = f"{design.projection_count} x {design.height_count}"
            figures |= {
                f"{name}, {suffix}": value for name, value in _compute_metrics(batch, examples, prediction).items()
            }
        return figures

    def _refresh_pool(self, rng: np.random.Generator) -> None:
        self._scene_batches = self._scene_batches or self._generate_scene_batches(rng.spawn(1)[0])
        is_filling = len(self._pool) < self._settings.pool_batches / 4
        if is_filling or self._step_count % self._settings.steps_per_new_batch == 0:
            self._pool.append(MouseBatch(next(self._scene_batches), self._device))

    def _generate_scene_batches(self, rng: np.random.Generator) -> Iterator[list[Scene]]:
        pending: deque[list[Future[Scene]]] = deque()
        while True:
            while len(pending) < _PREFETCHED_BATCHES:
                pending.append(self._submit_scenes(rng, sample_design(rng)))
            yield [future.result() for future in pending.popleft()]

    def _submit_scenes(self, rng: np.random.Generator, design: RigDesign) -> list[Future[Scene]]:
        seeds = rng.integers(2**62, size=self._mouse_count)
        return [self._executor.submit(sample_scene, int(seed), design) for seed in seeds]

    @cached_property
    def _validation_sets(self) -> list[tuple[MouseBatch, Examples]]:
        rng, sets = np.random.default_rng(_VALIDATION_SEED), []
        torch.manual_seed(_VALIDATION_SEED)
        for design in _VALIDATION_DESIGNS:
            batch = MouseBatch([future.result() for future in self._submit_scenes(rng, design)], self._device)
            sets.append((batch, batch.sample_examples(rng, self._settings.doses_per_mouse)))
        return sets


def _select_critic_volumes(batch: MouseBatch, examples: Examples, prediction: Prediction) -> tuple[Tensor, Tensor]:
    """Return true and generated volumes, compressed in range and faded where little light arrives."""
    truth = examples.truth / prediction.scale[..., None, None, None]
    weights = compute_layer_weights(batch)[:_CRITIC_EXAMPLES]
    real, fake = (torch.asinh(volumes[:_CRITIC_EXAMPLES, :1]) * weights for volumes in (truth, prediction.images[-1]))
    return real, fake


def _compute_metrics(batch: MouseBatch, examples: Examples, prediction: Prediction) -> dict[str, float]:
    weights = (compute_layer_weights(batch) > 0.85) * batch.organ_fractions.sum(1, keepdim=True)
    image = prediction.images[-1]
    is_present = (examples.uptake[..., len(COMPARTMENTS) :] > 0).cpu().numpy()
    centres, voxel_mm = batch.lesion_centres.cpu().numpy(), batch.operator.voxel_mm.cpu().numpy()
    detected_count = false_count = 0
    for index in np.ndindex(*image.shape[:2]):
        maps = prediction.log_target_intensity[index], prediction.target_marks[index]
        for detection in detect_targets(image[index], *maps, 0.5):
            distances = np.linalg.norm(centres[index[0], is_present[index]] - detection.centre, axis=1)
            distance_mm = voxel_mm[index[0]] * distances.min(initial=np.inf)
            detected_count, false_count = detected_count + (distance_mm <= 2), false_count + (distance_mm > 3)
    return {
        "correlation": compute_correlation(image, examples.truth, weights).mean().item(),
        "found": float(detected_count / max(is_present.sum(), 1)),
        "false per scan": float(false_count / image.shape[:2].numel()),
    }
