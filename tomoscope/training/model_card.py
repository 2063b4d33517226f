"""Writes a run's model card and loss curves."""

import csv
import hashlib
import math
from pathlib import Path

import torch
import yaml
from matplotlib.figure import Figure

from tomoscope import __version__
from tomoscope.training.checkpoint import RunState
from tomoscope.training.comparison import WeightsComparison
from tomoscope.training.distributed import ProcessGroup
from tomoscope.training.recipe import Recipe, Task


def write_model_card(
    weights: Path,
    recipe: Recipe,
    task: Task,
    state: RunState,
    process_group: ProcessGroup,
    comparison: WeightsComparison,
) -> Path:
    process_count = process_group.world_size
    summary = {
        "Weights": f"`{weights.name}`, SHA-256 `{hashlib.sha256(weights.read_bytes()).hexdigest()}`",
        "Parameters": f"{sum(weight.numel() for weight in task.network.parameters()):,}",
        "Steps": f"{state.steps:,} of batch {recipe.batch * process_count} ({state.progress:.0%} of the schedule)",
        "Time": f"{state.seconds / 60:.1f} minutes in {process_count} process(es) on {process_group.device.type}",
        "Data": f"{len(recipe.data)} path(s), named in the recipe" if recipe.data else "simulated",
        "Software": f"tomoscope {__version__}, torch {torch.__version__}",
    }
    for name, value in state.validation.items():
        shipped_text = f" (shipped: {comparison.shipped_metrics[name]:.3g})" if comparison.shipped_metrics else ""
        summary[f"Validation {name}"] = f"{value:.3g}{shipped_text}"
    table = "\n".join(f"| {name} | {value} |" for name, value in summary.items())
    card_path = weights.with_suffix(".md")
    card_path.write_text(
        f"# {recipe.network}\n\n| | |\n|---|---|\n{table}\n\n{comparison.summary}\n\n"
        f"## Network and range\n\n```yaml\n{yaml.safe_dump(task.config, default_flow_style=None)}```\n\n"
        f"## Recipe\n\n```yaml\n{recipe.to_yaml()}```\n",
        encoding="utf-8",
    )
    return card_path


def extract_loss_curves(history: list[dict[str, float]]) -> dict[str, tuple[list[float], list[float]]]:
    """Return the steps and values of each loss and validation metric, by name."""
    names = dict.fromkeys(name for row in history for name in row if name not in ("step", "seconds"))
    rows = {name: [row for row in history if name in row] for name in names}
    return {name: ([row["step"] for row in rows[name]], [row[name] for row in rows[name]]) for name in names}


def write_loss_curves(directory: Path, history: list[dict[str, float]]) -> None:
    loss_curves = extract_loss_curves(history)
    with (directory / "losses.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["step", "seconds", *loss_curves])
        writer.writeheader()
        writer.writerows(history)
    row_count = math.ceil(len(loss_curves) / 3)
    figure = Figure(figsize=(11, 2.6 * row_count), layout="constrained")
    for index, (name, (steps, values)) in enumerate(loss_curves.items(), 1):
        axes = figure.add_subplot(row_count, 3, index, title=name, xlabel="step")
        axes.plot(steps, values, ".-" if len(steps) < 30 else "-")
    figure.savefig(directory / "losses.png", dpi=90)
