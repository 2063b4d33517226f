"""A training recipe, and the interface of the task that trains each network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import yaml
from pydantic import Field

from tomoscope.core.errors import InputError
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.core.record import Record
from tomoscope.models.weights import Weights, read_weights

type UpdateFunction = Callable[[str, torch.Tensor], None]  # takes a key of `Task.parts`, and its loss


class Recipe(Record):
    network: Literal["map-pgan", "map-pgan-animal", "pa-gan", "unet", "fd-unet"]
    seed: int = Field(0, ge=0)
    steps: int = Field(ge=1)
    minutes: float | None = Field(None, gt=0, description="Fit the schedule to this time instead of to `steps`")
    batch: int = Field(ge=1)
    learning_rate: float = Field(gt=0)
    hold: float = Field(0.5, ge=0, lt=1, description="Fraction of each stage at the full rate, before linear decay")
    stages: int = Field(1, ge=1, description="Equal parts of the run, each with that schedule")
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    start_from: str | None = Field(None, description="'shipped', or a weights file to adapt")
    profile: str | None = Field(None, description="The rig to train for")
    data: tuple[Path, ...] = Field((), description="Scans or image directories to train on")
    settings: dict[str, Any] = Field({}, description="Network-specific settings, validated by the task")

    def read_initial_weights(self) -> Weights | None:
        """Read the weights that `start_from` names, or return None if it is unset."""
        if self.start_from is None:
            return None
        weights = read_weights(self.network, None if self.start_from == "shipped" else Path(self.start_from))
        if weights.network != self.network:
            raise InputError(f"{weights.path} holds weights for {weights.network}, not for {self.network}.")
        return weights

    def apply_overrides(self, overrides: Mapping[str, object]) -> Self:
        """Return a copy with the `overrides` that are not None. `steps` without `minutes` removes the time budget."""
        fields: dict[str, object] = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in overrides.items()
            if value is not None
        }
        if "steps" in fields:
            fields.setdefault("minutes", None)
        return self.copy_with(**fields)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json", exclude_none=True), sort_keys=False, allow_unicode=True)


class Task(ABC):
    """One network's data and losses. The loop owns the schedule and the checkpoints."""

    parts: dict[str, torch.nn.Module]  # on the device; each has its own optimiser
    network: torch.nn.Module  # the module whose weights are saved: a part, or a submodule of one
    config: dict[str, Any]  # stored beside the weights, to rebuild the network

    def create_optimiser(self, module_name: str) -> torch.optim.Optimizer:
        """Create the optimiser of `module_name`. The loop sets its learning rate. Its state must be tensors only."""
        return torch.optim.AdamW(self.parts[module_name].parameters(), betas=(0.9, 0.99), weight_decay=0.01, fused=True)

    @abstractmethod
    def train_step(self, rng: np.random.Generator, progress: float, update: UpdateFunction) -> dict[str, float]:
        """Train on one batch and return its losses. `update(name, loss)` takes an optimiser step for that module.

        `progress` runs from 0 to 1, and is equal in all processes. Their sequences of updates must be equal too.
        """

    @abstractmethod
    def compute_validation_metrics(self) -> dict[str, float]:
        """Return the metrics of `network` on fixed held-out data. The first ranks weights, and higher is better."""


def load_recipe(name: str | Path) -> Recipe:
    """Load a recipe file, or a shipped recipe by name."""
    bundled_paths = {path.stem: path for path in sorted(get_bundled_directory("models").glob("*.yaml"))}
    if str(name) not in bundled_paths and not Path(name).is_file():
        raise InputError(f"{name} is neither a recipe file nor one of {', '.join(bundled_paths)}.")
    return Recipe.load(bundled_paths.get(str(name), name))
