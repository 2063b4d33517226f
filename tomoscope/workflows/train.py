"""Train a network from a recipe, or adapt shipped weights to a user's rig."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import torch

from tomoscope.core.errors import InputError
from tomoscope.models.weights import select_device
from tomoscope.training.checkpoint import CHECKPOINT_FILE_NAME, RunState
from tomoscope.training.comparison import WeightsComparison, compare_with_shipped_weights
from tomoscope.training.distributed import join_process_group
from tomoscope.training.loop import Trainer
from tomoscope.training.model_card import write_loss_curves, write_model_card
from tomoscope.training.recipe import Recipe, load_recipe
from tomoscope.training.tasks import build_task

_RECIPE_FILE_NAME = "recipe.yaml"


class RecipeOverrides(TypedDict, total=False):
    """The recipe fields that a caller of `train` can replace. None keeps the recipe's value."""

    seed: int | None
    steps: int | None
    minutes: float | None
    batch: int | None
    learning_rate: float | None
    hold: float | None
    stages: int | None
    precision: Literal["auto", "float32", "bfloat16"] | None
    start_from: str | Path | None
    profile: str | Path | None
    data: Sequence[str | Path] | None
    settings: dict[str, Any] | None


@dataclass(frozen=True)
class TrainingResult:
    """The paths of a run's weights and model card, its final state, and its comparison with the shipped weights."""

    weights: Path
    card: Path
    state: RunState
    comparison: WeightsComparison


def train(
    recipe: Recipe | str | Path,
    output: str | Path | None = None,
    *,
    resume: bool = False,
    device: str | None = None,
    on_progress: Callable[[RunState], None] = lambda state: None,
    should_stop: Callable[[], bool] = lambda: False,
    **overrides: Unpack[RecipeOverrides],
) -> TrainingResult | None:
    """Train a network, and write its weights, model card and loss curves to `output` (runs/NETWORK by default).

    `recipe` is a Recipe, a recipe file or the name of a shipped recipe, and `overrides` replace its fields. With
    `resume`, the run in `output` continues with its original recipe. `on_progress` and `should_stop` are called after
    each step. Under `torchrun`, only the main process writes files; the others return None.
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    output_directory = Path("runs", recipe.network) if output is None else Path(output)
    if resume:
        if not (output_directory / CHECKPOINT_FILE_NAME).is_file():
            raise InputError(f"{output_directory} holds no training run to resume.")
        recipe = Recipe.load(output_directory / _RECIPE_FILE_NAME)
    elif any(output_directory.glob("*.safetensors")):
        raise InputError(f"{output_directory} already holds weights: resume that run, or choose another directory.")
    else:
        recipe = recipe.apply_overrides(overrides)

    with join_process_group(select_device(device)) as process_group:
        torch.manual_seed(recipe.seed)
        task = build_task(recipe, process_group.device)
        trainer = Trainer(recipe, task, output_directory, process_group, on_progress, should_stop)
        if resume:
            trainer.restore_checkpoint()
        process_group.wait_at_barrier()  # every process checks the directory before the main one writes to it
        if process_group.is_main_process:
            _write_recipe(output_directory, recipe)
        state = trainer.run_training()
        if not process_group.is_main_process:
            return None
    write_loss_curves(output_directory, state.history)
    comparison = compare_with_shipped_weights(recipe, task, state.validation, process_group.device)
    card_path = write_model_card(trainer.weights_path, recipe, task, state, process_group, comparison)
    return TrainingResult(trainer.weights_path, card_path, state, comparison)


def _write_recipe(output_directory: Path, recipe: Recipe) -> None:
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / _RECIPE_FILE_NAME).write_text(recipe.to_yaml(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{output_directory} cannot be written: {error.strerror}.") from None
