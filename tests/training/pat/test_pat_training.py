import csv

import h5py
import numpy as np
import pytest
import tifffile
import torch
from skimage.metrics import structural_similarity

from tomoscope import reconstruct
from tomoscope.core.errors import InputError
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.scan import FrameRecord
from tomoscope.models.pat_networks import build_network
from tomoscope.models.weights import read_weights
from tomoscope.pat import signals
from tomoscope.pat.backends import threads
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.pat.sparse_view.network_inputs import SQUARE_SYMMETRIES
from tomoscope.simulator.pat_scan import SimulatedScan
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.training.muon import Muon
from tomoscope.training.pat import dataset as pat_dataset
from tomoscope.training.pat import recorded_dataset as recorded_dataset_module
from tomoscope.training.pat import replay_buffer as replay_buffer_module
from tomoscope.training.pat import task as pat_task
from tomoscope.training.pat.losses import compute_cycle_loss, compute_local_rms_loss
from tomoscope.training.pat.replay_buffer import ExampleKind, ReplayBuffer
from tomoscope.training.recipe import load_recipe
from tomoscope.workflows.train import train

TINY_SETTINGS = {
    "widths": (8, 16),
    "pixels": (64,),
    "discriminator_width": 2,
    "adversarial_from": 0,
    "adversarial_every": 2,
}
TINY_SETTINGS |= {"workers": 0}


@pytest.fixture(autouse=True)
def reduce_validation_set(monkeypatch):
    monkeypatch.setattr(pat_dataset, "_VALIDATION_ELEMENT_COUNTS", (16,))
    monkeypatch.setattr(recorded_dataset_module, "_VALIDATION_CASE_COUNT", 1)


def simulate_point_scan(x_mm, element_stride):
    return SimulatedScan(PatSimulation(phantom="points", points_mm=[(x_mm, 2)]), build_paper_ring()[::element_stride])


def write_scan(scan, path):
    with ScanWriter.create_scan(path, scan.header) as writer:
        writer.append_frame("sinogram", scan.sinogram, FrameRecord())


def test_cycle_loss_matches_published_definition():
    rng = np.random.default_rng(0)
    reference = rng.random((40, 40)).cumsum(axis=0)
    image, data_range = reference + rng.normal(0, 2, (40, 40)), np.ptp(reference)
    similarity = structural_similarity(image, reference, data_range=data_range)
    loss = compute_cycle_loss(*(torch.tensor(array)[None, None] for array in (image, reference)))
    assert loss.item() == pytest.approx(0.3 * np.abs(image - reference).mean() / data_range + 0.7 * (1 - similarity))


def test_local_rms_loss_weights_weak_features_and_ignores_sign():
    def compute_error(strong_gain, weak_gain, pattern=1):
        reference, image = torch.zeros(2, 1, 1, 64, 64)
        reference[..., 8:24, 8:24], reference[..., 40:56, 40:56] = 1, 0.3
        image[..., 8:24, 8:24], image[..., 40:56, 40:56] = strong_gain, 0.3 * weak_gain
        return compute_local_rms_loss(7 * image * pattern, 7 * reference).exp().item() - 1e-3

    assert compute_error(0.8, 0.8) == pytest.approx(0.2**2, rel=0.01)
    assert compute_error(1, 0.8) == pytest.approx(compute_error(0.8, 1), rel=0.15)
    assert compute_error(1, 1, (-1.0) ** torch.arange(64)) == pytest.approx(0, abs=1e-6)


def test_worker_example_is_determined_by_its_seed():
    buffer = ReplayBuffer(pat_dataset.SyntheticDataset((64,)).create_example, 1, 1, torch.device("cpu"))
    batch = buffer.sample_batch(np.random.default_rng(0), ExampleKind(True, 0), (8, 16), 1)
    rng = np.random.default_rng(np.random.default_rng(0).integers(2**62))
    expected = pat_dataset.SyntheticDataset((64,)).create_example(rng, ExampleKind(True, 0), (8, 16))
    assert any(torch.allclose(batch.images, symmetry(expected.images), atol=1e-3) for symmetry in SQUARE_SYMMETRIES)


def test_worker_initialiser_limits_fft_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(replay_buffer_module, "threadpool_limits", lambda count: None)
    original_count = threads.get_thread_count()
    try:
        threads.set_thread_count(2)
        replay_buffer_module._initialise_worker(pat_dataset.SyntheticDataset((64,)).create_example)
        assert signals.get_thread_count() == 1
    finally:
        threads.set_thread_count(original_count)


def test_recordings_are_detected_by_content_and_their_previews_are_skipped(tmp_path):
    with h5py.File(tmp_path / "no-suffix", "w") as file:
        file["binary_time_series_data"] = np.zeros((2, 2))
    with h5py.File(tmp_path / "unrelated.h5", "w") as file:
        file["table"] = np.zeros(2)
    (tmp_path / "Scan_1").mkdir()
    for name in ("Scan_1/Scan_1.msot", "Scan_1/preview.png", "image.png"):
        (tmp_path / name).touch()
    files = recorded_dataset_module._find_data_files([tmp_path])
    assert sorted(path.name for path in files.scans) == ["Scan_1", "no-suffix"]
    assert files.full_images == [tmp_path / "image.png"]
    assert recorded_dataset_module._find_data_files([tmp_path / "Scan_1"]).scans == [tmp_path / "Scan_1"]


def test_muon_solves_least_squares():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(6, 4), torch.randn(50, 6)
    targets, optimiser = inputs @ torch.randn(6, 4) + 1, Muon(layer.parameters())
    for step in range(300):
        optimiser.param_groups[0]["lr"] = 0.2 * (1 - step / 300)
        optimiser.zero_grad()
        (loss := (layer(inputs) - targets).square().mean()).backward()
        optimiser.step()
    assert loss.item() < 1e-3


def test_paper_recipe_has_published_architecture():
    settings = pat_task.PatTrainingSettings.parse(load_recipe("pa-gan-paper").settings)
    with torch.device("meta"):
        generator = build_network("pa-gan", settings).network
        assert generator(torch.zeros(1, 1, 256, 256)).shape == (1, 1, 256, 256)
    assert len(generator.down) == 8
    assert len(generator.up) == 8
    assert generator.head.kernel_size == (5, 5)


@pytest.mark.parametrize("name", ["pa-gan", "pa-gan-paper", "unet", "fd-unet"])
def test_each_recipe_trains_weights_that_reconstruct(name, tmp_path):
    recipe = load_recipe(name)
    training_result = train(recipe, tmp_path, steps=3, batch=2, settings=recipe.settings | TINY_SETTINGS)
    with (tmp_path / "losses.csv").open() as file:
        assert ("sparse cycle" in csv.DictReader(file).fieldnames) == (recipe.network == "pa-gan")
    result = reconstruct(simulate_point_scan(1, 32), recipe.network, weights=training_result.weights, pixels=64)
    assert result.method == recipe.network
    assert result.weights_sha256 == read_weights(recipe.network, training_result.weights).sha256
    assert 0 < result.image.max() < np.inf


def test_adaptation_uses_scans_and_image_directories(tmp_path):
    for x_mm, element_stride in enumerate((2, 2, 16)):
        write_scan(simulate_point_scan(x_mm, element_stride), tmp_path / f"{x_mm}.zarr")
    for name, count in (("full", None), ("sparse", 16)):
        (tmp_path / name).mkdir()
        tifffile.imwrite(
            tmp_path / name / "a.tif", reconstruct(simulate_point_scan(5, 2), "ubp", count, pixels=96).image
        )
    recipe = load_recipe("pa-gan-adapt")
    settings = recipe.settings | {"adversarial_from": 0, "adversarial_every": 1}
    training_result = train(recipe, tmp_path / "run", steps=1, batch=1, data=[tmp_path], settings=settings)
    shipped_weight, adapted_weight = (
        read_weights("pa-gan", path).tensors["generator.tail.weight"] for path in (None, training_result.weights)
    )
    assert 0 < (adapted_weight - shipped_weight).norm() < 0.2 * shipped_weight.norm()


def test_invalid_training_data_is_rejected(tmp_path):
    write_scan(simulate_point_scan(0, 16), tmp_path / "sparse.zarr")
    with pytest.raises(InputError, match="two full-view scans or images, and the data holds 0"):
        train("pa-gan-adapt", tmp_path / "run", data=[tmp_path])
    (tmp_path / "broken.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"broken\.png is not a readable image"):
        train("pa-gan-adapt", tmp_path / "run", data=[tmp_path])
