"""The comparison of a run's weights with the shipped ones."""

import pytest
import torch

from tomoscope.models import weights
from tomoscope.training import comparison
from tomoscope.training.recipe import Recipe, Task
from tomoscope.workflows import train as workflow

RECIPE = Recipe(network="unet", steps=60, batch=1, learning_rate=0.1, precision="float32")


class SlopeTask(Task):
    """Trains one weight towards 1, and validates it against 1.2."""

    def __init__(self, recipe, device):
        self.network = torch.nn.Linear(1, 1, bias=False)
        self.parts, self.config = {"model": self.network}, {}
        torch.nn.init.zeros_(self.network.weight)

    def train_step(self, rng, progress, update):
        update("model", loss := (self.network.weight - 1).square().sum())
        return {"mse": loss.item()}

    def compute_validation_metrics(self):
        error = abs(self.network.weight.item() - 1.2)
        return {"score": 10 - error, "error": error}


@pytest.fixture
def shipped_path(monkeypatch, tmp_path):
    path = tmp_path / "shipped.safetensors"
    monkeypatch.setattr(weights, "get_bundled_weights_path", lambda network: path)
    for module in (workflow, comparison):
        monkeypatch.setattr(module, "build_task", SlopeTask)
    return path


@pytest.mark.parametrize("start_from", [None, "shipped"])
@pytest.mark.parametrize(("shipped_weight", "is_better"), [(0.0, True), (1.25, False)])
def test_run_is_compared_with_shipped_weights(shipped_path, tmp_path, start_from, shipped_weight, is_better):
    weights.save_weights(shipped_path, "unet", {}, {"weight": torch.tensor([[shipped_weight]])})
    result = workflow.train(RECIPE, tmp_path / "run", start_from=start_from)
    assert result.comparison.is_better is is_better
    assert result.comparison.shipped_metrics["error"] == pytest.approx(abs(shipped_weight - 1.2))
    assert ("do not beat" in result.comparison.summary) is not is_better
    assert result.comparison.summary in result.card.read_text()
    assert weights.read_weights("unet", result.weights).tensors["weight"].item() == pytest.approx(1, abs=0.1)


@pytest.mark.usefixtures("shipped_path")
def test_command_reports_that_no_weights_ship(cli, tmp_path):
    (recipe_path := tmp_path / "recipe.yaml").write_text(RECIPE.to_yaml())
    completed = cli("train", recipe_path, "--output", tmp_path / "run")
    assert completed.status == 0
    assert completed.out.splitlines()[-1].startswith("No shipped unet weights")
