import csv
import socket
import subprocess
import sys

import pytest
import torch
import yaml

import tomoscope
from tomoscope.core.errors import InputError
from tomoscope.models.map_pgan import Critic, Generator
from tomoscope.models.weights import read_weights
from tomoscope.training.recipe import Recipe, Task
from tomoscope.workflows import train as workflow

TINY_MAP_PGAN = {
    "network": "map-pgan",
    "steps": 2,
    "batch": 2,
    "learning_rate": 0.001,
    "profile": "sim-fmt",
    "start_from": "shipped",
    "settings": {"critic_from": 0, "critic_every": 1, "validation_rigs": 1, "bodies": {"diameter_mm": [12, 14]}},
}


class LinearRegressionTask(Task):
    """Learns y = 3 x from noisy points."""

    def __init__(self, recipe, device):
        self.network = torch.nn.Linear(1, 1, bias=False)
        self.parts, self.config = {"model": self.network}, {}

    def train_step(self, rng, progress, update):
        x = torch.from_numpy(rng.standard_normal((8, 1))).float()
        update("model", loss := (self.network(x) - 3 * x - 0.01 * torch.randn(8, 1)).square().mean())
        return {"mse": loss.item()}

    def compute_validation_metrics(self):
        return {"slope": self.network.weight.item()}


@pytest.fixture
def linear_recipe(monkeypatch):
    monkeypatch.setattr(workflow, "build_task", LinearRegressionTask)
    return Recipe(network="unet", steps=200, batch=8, learning_rate=0.05, precision="float32")


def test_run_converges_and_writes_weights_card_and_curves(linear_recipe, tmp_path):
    result = workflow.train(linear_recipe, tmp_path)
    assert read_weights("unet", result.weights).tensors["weight"].item() == pytest.approx(3, abs=0.03)
    assert read_weights("unet", result.weights).sha256 in result.card.read_text()
    rows = list(csv.DictReader((tmp_path / "losses.csv").read_text().splitlines()))
    assert float(rows[-1]["mse"]) < 0.01 < float(rows[0]["mse"])
    assert (tmp_path / "losses.png").stat().st_size > 1000


def test_interrupted_run_resumes_to_identical_weights(linear_recipe, tmp_path):
    def interrupt_training(state):
        if state.steps == 93:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workflow.train(linear_recipe, tmp_path / "interrupted", on_progress=interrupt_training)
    resumed = workflow.train(linear_recipe, tmp_path / "interrupted", resume=True)
    uninterrupted = workflow.train(linear_recipe, tmp_path / "uninterrupted")
    assert resumed.state.validation == uninterrupted.state.validation
    assert [row["mse"] for row in resumed.state.history] == [row["mse"] for row in uninterrupted.state.history]


def test_time_budget_overrides_step_count(linear_recipe, tmp_path):
    state = workflow.train(linear_recipe.copy_with(steps=10**9), tmp_path, minutes=0.002).state
    assert state.progress == 1
    assert state.seconds >= 0.12


def test_overrides_accept_paths_and_cover_the_recipe_fields(linear_recipe: Recipe, tmp_path):
    assert set(workflow.RecipeOverrides.__annotations__) == set(Recipe.model_fields) - {"network"}
    recipe = linear_recipe.apply_overrides({"start_from": tmp_path, "seed": None})
    assert recipe.start_from == str(tmp_path)
    assert recipe.seed == linear_recipe.seed


def test_weights_are_never_overwritten(linear_recipe, tmp_path):
    original_bytes = workflow.train(linear_recipe, tmp_path, steps=3).weights.read_bytes()
    with pytest.raises(InputError, match="already holds weights"):
        workflow.train(linear_recipe, tmp_path)
    assert (tmp_path / "unet.safetensors").read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["nothing"], "neither a recipe"),
        (["map-pgan", "--resume"], "no training run"),
        (["map-pgan", "--minutes", "0"], "minutes"),
    ],
)
def test_invalid_arguments_exit_with_status_2(cli, tmp_path, arguments, expected_message):
    completed = cli("train", *arguments, "--output", tmp_path / "run")
    assert completed.status == 2
    assert expected_message in completed.err
    assert not (tmp_path / "run").exists()


def test_every_map_pgan_weight_gets_a_gradient_at_odd_sizes():
    generator = Generator(16, (4, 4, 4, 4, 4))
    torch.nn.init.normal_(generator.head.weight)
    logits, prior = generator(torch.rand(2, 16, 13, 18, 21))
    assert logits.shape == (2, 1, 26, 36, 42)
    assert prior.shape == (2, 1, 7, 9, 11)
    Critic((2, 2, 2, 2))(logits.sigmoid()).sum().backward()
    assert all(weight.grad.any() for weight in generator.parameters())


def test_two_processes_adapt_map_pgan_to_a_profile(cli, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(TINY_MAP_PGAN))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun_arguments = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    subprocess.run(
        [sys.executable, *torchrun_arguments, "-m", "tomoscope", "train", recipe, "--output", tmp_path / "run"],
        check=True,
    )

    assert "2 process(es)" in (tmp_path / "run/map-pgan.md").read_text()
    adapted_weights, shipped_weights = (
        read_weights("map-pgan", path := tmp_path / "run/map-pgan.safetensors"),
        read_weights("map-pgan"),
    )
    assert not adapted_weights.tensors["head.weight"].equal(shipped_weights.tensors["head.weight"])
    assert adapted_weights.config["range"]["diameter_mm"] == [12, 32]
    assert cli("acquire", "--output", tmp_path / "scan.zarr").status == 0
    result = tomoscope.reconstruct(tomoscope.open_scan(tmp_path / "scan.zarr"), weights=path)
    assert result.weights_sha256 == adapted_weights.sha256
    assert len(result.targets) == 2
