"""The training loop: learning-rate schedule, mixed precision, data parallelism, validation and checkpoints."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tomoscope.core.errors import TomoscopeError
from tomoscope.models.weights import save_weights
from tomoscope.training.checkpoint import RunState, read_checkpoint, write_checkpoint
from tomoscope.training.distributed import ProcessGroup
from tomoscope.training.recipe import Recipe, Task

_WARM_UP_STEPS = 50
_HISTORY_ROWS_PER_RUN = 200
_VALIDATIONS_PER_RUN = 10
_CHECKPOINT_INTERVAL_S = 60.0


def _has_crossed_interval(previous_progress: float, progress: float, interval_count: int) -> bool:
    return int(progress * interval_count) > int(previous_progress * interval_count)


@dataclass
class Trainer:
    """Trains `task`, and keeps a checkpoint and the latest weights in `output_directory`."""

    recipe: Recipe
    task: Task
    output_directory: Path
    process_group: ProcessGroup
    on_progress: Callable[[RunState], None] = lambda state: None
    should_stop: Callable[[], bool] = lambda: False
    state: RunState = field(default_factory=RunState)

    def __post_init__(self) -> None:
        self._optimisers = {module_name: self.task.create_optimiser(module_name) for module_name in self.task.parts}
        self._losses: dict[str, list[float]] = defaultdict(list)  # since the last history row

    @property
    def weights_path(self) -> Path:
        return self.output_directory / f"{self.recipe.network}.safetensors"

    def restore_checkpoint(self) -> None:
        self.state = read_checkpoint(self.output_directory, self.task.parts, self._optimisers)

    def run_training(self) -> RunState:
        """Train until the schedule ends or `should_stop` returns True."""
        state, is_stopping = self.state, False
        start_time = time.monotonic() - state.seconds
        last_checkpoint_s = state.seconds
        while state.progress < 1 and not is_stopping:
            self._run_step()
            state.steps += 1
            state.seconds = time.monotonic() - start_time
            previous_progress = state.progress
            state.progress, is_stopping = self.process_group.synchronise_progress(
                self._compute_progress(), self.should_stop()
            )
            if not self.process_group.is_main_process:
                continue
            should_validate = is_stopping or _has_crossed_interval(
                previous_progress, state.progress, _VALIDATIONS_PER_RUN
            )
            if should_validate or _has_crossed_interval(previous_progress, state.progress, _HISTORY_ROWS_PER_RUN):
                self._append_history_row(should_validate)
            if should_validate or state.seconds - last_checkpoint_s > _CHECKPOINT_INTERVAL_S:
                self._save_checkpoint()
                last_checkpoint_s = state.seconds
            self.on_progress(state)
        return state

    def _compute_progress(self) -> float:
        """Return the completed fraction of the time budget, or of the steps if the recipe has none."""
        recipe, state = self.recipe, self.state
        return min(state.seconds / (60 * recipe.minutes) if recipe.minutes else state.steps / recipe.steps, 1.0)

    def _compute_learning_rate(self) -> float:
        """A trapezoidal schedule: one linear warm-up, then in each stage a constant rate and a linear decay to 0."""
        recipe, state = self.recipe, self.state
        warm_up_factor = (state.steps + 1) / min(_WARM_UP_STEPS, recipe.steps)
        stage_progress = state.progress * recipe.stages % 1
        decay_factor = (1 - stage_progress) / (1 - recipe.hold)
        return recipe.learning_rate * min(warm_up_factor, decay_factor, 1)

    def _run_step(self) -> None:
        learning_rate = self._compute_learning_rate()
        for optimiser in self._optimisers.values():
            for group in optimiser.param_groups:
                group["lr"] = learning_rate
        # Seeded by the step, so that a resumed run does not repeat its earlier batches.
        rng = np.random.default_rng([self.recipe.seed, self.state.steps, self.process_group.rank])
        torch.manual_seed(int(rng.integers(2**62)))
        device_type = self.process_group.device.type
        with torch.autocast(device_type, torch.bfloat16, self._is_mixed_precision(), cache_enabled=False):
            losses = self.task.train_step(rng, self.state.progress, self._update_module)
        for name, value in losses.items():
            self._losses[name].append(value)

    def _is_mixed_precision(self) -> bool:
        if self.recipe.precision != "auto":
            return self.recipe.precision == "bfloat16"
        if self.process_group.device.type == "cuda":
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def _update_module(self, module_name: str, loss: torch.Tensor) -> None:
        """Take one optimiser step on `module_name`, with its gradient norm clipped to 1."""
        parameters = [parameter for parameter in self.task.parts[module_name].parameters() if parameter.requires_grad]
        with torch.autocast(self.process_group.device.type, enabled=False):
            self._optimisers[module_name].zero_grad()
            loss.backward(inputs=parameters)
            self.process_group.average_gradients(parameters)
            if not torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
                raise TomoscopeError(f"Training diverged at step {self.state.steps}: lower the recipe's learning_rate.")
            self._optimisers[module_name].step()

    def _append_history_row(self, should_validate: bool) -> None:
        row = {"step": self.state.steps, "seconds": round(self.state.seconds, 1)}
        row |= {name: float(np.mean(values)) for name, values in self._losses.items()}
        self._losses.clear()
        if should_validate:
            self.task.network.eval()
            with torch.no_grad():
                self.state.validation = self.task.compute_validation_metrics()
            self.task.network.train()
            row |= {f"validation {name}": value for name, value in self.state.validation.items()}
        self.state.history.append(row)

    def _save_checkpoint(self) -> None:
        """The weights are written first, so that a checkpoint of a finished run implies that they are final."""
        save_weights(self.weights_path, self.recipe.network, self.task.config, self.task.network.state_dict())
        write_checkpoint(self.output_directory, self.state, self.task.parts, self._optimisers)
