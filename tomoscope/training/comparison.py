"""Compares a run's weights with the shipped ones, on the run's held-out data."""

from dataclasses import dataclass

import torch

from tomoscope.core.errors import InputError
from tomoscope.models.weights import read_weights
from tomoscope.training.recipe import Recipe, Task
from tomoscope.training.tasks import build_task


@dataclass(frozen=True)
class WeightsComparison:
    is_better: bool | None  # None if the shipped weights could not be evaluated
    summary: str
    shipped_metrics: dict[str, float]


def compare_with_shipped_weights(
    recipe: Recipe, task: Task, metrics: dict[str, float], device: torch.device
) -> WeightsComparison:
    """Compare the run's validation `metrics` by the first of them. This may overwrite the weights of `task.network`."""
    try:
        shipped_weights = read_weights(recipe.network)
        if recipe.start_from != "shipped":  # the architecture may differ
            task = build_task(recipe.copy_with(start_from="shipped"), device)
        shipped_weights.load_into(task.network)
    except InputError:
        return WeightsComparison(
            None, f"No shipped {recipe.network} weights match this recipe, so none were compared.", {}
        )
    task.network.eval()
    with torch.no_grad():
        shipped_metrics = task.compute_validation_metrics()
    name, value = next(iter(metrics.items()))
    is_better = value > shipped_metrics[name]
    verdict = "beat" if is_better else "do not beat"
    summary = (
        f"The new weights {verdict} the shipped ones on the held-out data: "
        f"{name} is {value:.4g} against {shipped_metrics[name]:.4g}."
    )
    return WeightsComparison(is_better, summary, shipped_metrics)
