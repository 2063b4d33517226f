import numpy as np
import pytest
import torch

import tomoscope
from tomoscope.reconstruction.fmt.networks import load_network
from tomoscope.training.animal.examples import MouseBatch
from tomoscope.training.animal.scenes import RigDesign, sample_scene
from tomoscope.training.recipe import load_recipe


def test_simulated_readings_agree_with_the_reconstruction_operator():
    """The two differ in grid, surface and optics, so the tolerance is wide. A unit error would still exceed it."""
    torch.manual_seed(0)
    batch = MouseBatch([sample_scene(2, RigDesign(3, 1, 8, 20))], torch.device("cpu"))
    examples, operator = batch.sample_examples(np.random.default_rng(0), 4), batch.operator
    simulated = operator.average_readings(operator.compute_apparent_yield(examples.born_ratios))
    predicted = operator.average_readings(operator.apply_forward(examples.truth))
    assert (simulated / predicted).flatten().tolist() == pytest.approx([1.1] * 4, abs=0.25)


def test_recipe_trains_weights_that_load(tmp_path):
    settings = {"widths": [4, 8, 8], "pass_count": 2, "doses_per_mouse": 1, "pool_batches": 1, "critic_from": 0}
    recipe = load_recipe("map-pgan-animal").copy_with(batch=1, minutes=None, steps=2, settings=settings)
    training_result = tomoscope.train(recipe, tmp_path, device="cpu")
    assert np.isfinite(training_result.state.history[0]["wasserstein"])
    assert 0 < training_result.state.validation["correlation, 6 x 3"] < 1
    assert len(load_network(training_result.weights, "cpu").generator.passes) == 2
