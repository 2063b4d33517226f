import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from llvmlite.binding import get_host_cpu_features
from scipy import fft, optimize, signal

from tomoscope.core.least_squares import solve_nnls_batch
from tomoscope.pat import projector as projector_module
from tomoscope.pat.backends import tensors, threads
from tomoscope.pat.classical.model_based import SignalModel
from tomoscope.pat.detector_array import DetectorArray, build_circle_positions
from tomoscope.pat.projector import PathAxis, PixelGrid, Projector, SoundSpeedEllipse
from tomoscope.pat.signals import Signals
from tomoscope.pat.sparse_view.network_inputs import SQUARE_SYMMETRIES
from tomoscope.pat.view import ArrayView

RING = build_circle_positions(np.linspace(0, 2 * np.pi, 24, endpoint=False), 40.0)
BODY = SoundSpeedEllipse((1.0, -0.5), (6.0, 4.0), 30.0, excess_slowness=-0.04)
AXIS = PathAxis(28.0, 0.02, 1100)  # ends within the grid, so that some pixels are out of range
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_avx512 = pytest.mark.skipif(not get_host_cpu_features().get("avx512f"), reason="needs a CPU with AVX-512")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_back_projection_is_delay_and_sum(rng):
    grid, positions = PixelGrid(40, 0.3, (1.0, -2.0)), RING + np.array([0, 0, 3.0])
    axis = PathAxis(20.0, 0.005, 8000)
    traces = np.sin(rng.uniform(1, 5, (24, 1)) * axis.compute_paths_mm())
    x, y = grid.compute_axes_mm()
    expected = sum(
        np.interp(
            np.sqrt((x - position[0]) ** 2 + (y[:, None] - position[1]) ** 2 + position[2] ** 2),
            axis.compute_paths_mm(),
            trace,
        )
        for position, trace in zip(positions, traces, strict=True)
    )
    assert Projector(positions, grid, axis).adjoint(traces) == pytest.approx(expected, abs=0.08)


def test_body_shortens_path_in_proportion_to_chord():
    body, axis = SoundSpeedEllipse((0.0, 0.0), (6.0, 4.0), 90.0, excess_slowness=-0.05), PathAxis(0.0, 0.01, 6000)
    for pixel_x_mm, chord_mm in ((-10.0, 8.0), (0.0, 4.0), (10.0, 0.0)):
        trace = Projector(RING[:1], PixelGrid(1, 0.1, (pixel_x_mm, 0.0)), axis, body).forward(np.ones((1, 1)))[0]
        assert axis.compute_paths_mm()[trace.argmax()] == pytest.approx(40 - pixel_x_mm - 0.05 * chord_mm, abs=0.006)


@pytest.mark.parametrize("body", [None, BODY])
@pytest.mark.parametrize("channel_shape", [(), (4,)])
def test_forward_is_the_adjoint_of_back_projection(rng, body, channel_shape):
    projector = Projector(RING, PixelGrid(50, 0.4), AXIS, body)
    image, traces = rng.random((50, 50, *channel_shape)), rng.random((24, AXIS.sample_count, *channel_shape))
    assert np.vdot(projector.forward(image), traces) == pytest.approx(
        np.vdot(image, projector.adjoint(traces)), rel=1e-5
    )


@pytest.mark.parametrize("parallel_for", [threads.run_in_thread_pool, threads.run_in_openmp_team])
def test_parallel_projection_equals_serial(rng, monkeypatch, parallel_for):
    projector, image = Projector(RING, PixelGrid(50, 0.4), AXIS), rng.random((50, 50))
    serial_image = projector.adjoint(projector.forward(image))
    monkeypatch.setattr(threads, "get_thread_count", lambda: 7)
    monkeypatch.setattr(projector_module, "_MIN_PARALLEL_WORK", 0)
    assert np.array_equal(projector.adjoint(projector.forward(image, parallel_for), parallel_for), serial_image)


@pytest.mark.parametrize("parallel_for", [threads.run_in_thread_pool, threads.run_in_openmp_team])
def test_parallel_loops_support_concurrent_callers_and_propagate_errors(parallel_for):
    def process_items(_):
        processed_items = []
        parallel_for(lambda item: (time.sleep(0.001), processed_items.append(item)), range(20))
        return sorted(processed_items)

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(process_items, range(6))) == [list(range(20))] * 6
    with pytest.raises(ZeroDivisionError):
        parallel_for(lambda item: 1 / (item - 13), range(20))


@pytest.mark.parametrize("body", [None, BODY])
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        (tensors.project_with_numba, "cpu"),
        (tensors.project_with_torch, "cpu"),
        pytest.param(tensors.project_with_torch, "cuda", marks=needs_gpu),
        pytest.param(tensors.project_with_triton, "cuda", marks=[needs_gpu, needs_triton]),
    ],
)
def test_torch_backends_match_projector(rng, body, backend, device):
    projectors = (
        Projector(RING[:19], PixelGrid(50, 0.4), AXIS, body),
        Projector(RING[19:], PixelGrid(50, 0.3, (1.0, 2.0)), AXIS),
    )
    projector, images = (
        tensors.TensorProjector(projectors, torch.device(device)),
        rng.random((2, 3, 50, 50), np.float32),
    )
    traces = np.sin(rng.uniform(1, 3, (3, 24, 1)) * AXIS.compute_paths_mm()).astype(np.float32)
    back_projections = backend(projector, torch.tensor(traces, device=device), True).cpu().numpy()
    projections = backend(projector, torch.tensor(images, device=device), False).cpu().numpy()
    for view, elements in enumerate((slice(19), slice(19, 24))):
        for channel in range(3):
            # A pixel midway between two samples may round to either.
            assert back_projections[view, channel] == pytest.approx(
                projectors[view].adjoint(traces[channel, elements]), abs=0.15
            )
            assert (
                np.mean(np.abs(projections[channel, elements] - projectors[view].forward(images[view, channel])) > 1e-4)
                < 0.005
            )


def build_exact_projector(pixel_count, spacing_mm):
    """Return a projector with coordinates that are exact in float32, and its (elements, y, x) sample indices."""
    positions_mm = np.round(RING[:23] * 4) / 4  # not a whole number of trace groups
    projector = Projector(positions_mm, PixelGrid(pixel_count, spacing_mm), PathAxis(37.0, 1 / 16, 96))
    x, y = projector.grid.compute_axes_mm()
    distances_mm = np.hypot(x - positions_mm[:, 0, None, None], y[:, None] - positions_mm[:, 1, None, None])
    return projector, np.rint((distances_mm - 37) * 16).astype(int).clip(0, 95)


@pytest.mark.parametrize(
    ("channel_count", "spacing_mm"),
    [(1, 0.5), (4, 0.25), pytest.param(1, 0.25, marks=needs_avx512, id="avx512")],
)
def test_vector_gather_matches_numpy_indexing(rng, channel_count, spacing_mm):
    """One channel with pixels of at most five samples selects the AVX-512 kernel."""
    projector, indices = build_exact_projector(37, spacing_mm)
    traces = rng.random((23, 96, channel_count), np.float32)
    traces[:, [0, -1]] = 0
    expected = traces[np.arange(23)[:, None, None], indices].sum(0)
    np.testing.assert_allclose(projector.adjoint(traces), expected, rtol=1e-5)


@pytest.mark.parametrize("channel_count", [1, 4])
def test_vector_scatter_matches_numpy_indexing(rng, channel_count):
    projector, indices = build_exact_projector(37, 0.25)
    image = rng.random((37, 37, channel_count), np.float32)
    expected = np.zeros((23, 96, channel_count))
    np.add.at(expected, (np.arange(23)[:, None, None], indices), image)
    expected[:, [0, -1]] = 0
    np.testing.assert_allclose(projector.forward(image), expected, rtol=1e-5)


def test_thread_count_limits_fft_workers(rng, monkeypatch):
    worker_counts = []
    original_irfft = fft.irfft

    def record_irfft(*args, workers, **kwargs):
        worker_counts.append(workers)
        return original_irfft(*args, **kwargs)

    monkeypatch.setattr(fft, "irfft", record_irfft)
    signals = Signals.from_traces(rng.random((2, 500)), 40)
    original_count = threads.get_thread_count()
    try:
        for thread_count in (1, 3):
            threads.set_thread_count(thread_count)
            signals.sample_traces(1500, (5, 10))
    finally:
        threads.set_thread_count(original_count)
    assert worker_counts == [1, 3]


def test_gradients_pass_through_the_projector():
    projector = tensors.TensorProjector((Projector(RING, PixelGrid(20, 0.4), AXIS),), torch.device("cpu"))
    image, weights = torch.rand(1, 4, 20, 20, requires_grad=True), torch.rand(4, 24, AXIS.sample_count)
    (projector.forward(image) * weights).sum().backward()
    assert torch.allclose(image.grad, projector.adjoint(weights))


@pytest.mark.parametrize("symmetry", SQUARE_SYMMETRIES)
def test_transformed_projector_gives_transformed_image(rng, symmetry):
    projector = Projector(RING[:9], PixelGrid(30, 0.4, (1.0, -2.0)), AXIS, BODY)
    traces = np.sin(rng.uniform(1, 3, (9, 1)) * AXIS.compute_paths_mm())
    expected = symmetry(torch.from_numpy(projector.adjoint(traces))).numpy()
    assert symmetry.transform_projector(projector).adjoint(traces) == pytest.approx(expected, abs=0.15)


def test_nonnegative_solutions_match_scipy(rng):
    matrices, observations = rng.standard_normal((50, 30, 21)) + 1, rng.standard_normal((50, 30)) + 3
    actual = solve_nnls_batch(matrices.mT @ matrices, np.einsum("nij,ni->nj", matrices, observations))
    assert actual == pytest.approx(
        np.array([optimize.nnls(*pair)[0] for pair in zip(matrices, observations, strict=True)])
    )


def test_signal_model_passes_adjoint_test(rng):
    arc = DetectorArray(RING[:17])
    view = ArrayView(Signals.from_traces(rng.random((17, 2000)), 40), arc, np.arange(17), 1500, BODY)
    model, image = SignalModel(view, PixelGrid(48, 0.2)), rng.standard_normal((48, 48), np.float32)
    spectra = model.forward(rng.standard_normal((48, 48), np.float32) + image)
    assert np.vdot(model.forward(image), spectra).real == pytest.approx(
        np.vdot(image, model.adjoint(spectra)), rel=1e-3
    )


def test_filters_match_scipy(rng):
    traces = rng.standard_normal((3, 2000)) * signal.windows.tukey(2000, 0.5) + 500
    signals = Signals.from_traces(traces, 40).apply_band_pass((0.5, 6))
    expected = signal.sosfiltfilt(signal.butter(3, (0.5, 6), "band", fs=40, output="sos"), traces - 500)
    for name, expected_traces in (("direct", expected), ("hilbert", signal.hilbert(expected).imag)):
        actual, axis = signals.convert_signal(name).sample_traces(1000, (10, 40), rate_mhz=40)
        start_index = round(axis.start_mm * 40)
        assert actual[:, 1:-1] == pytest.approx(
            expected_traces[:, start_index + 1 : start_index + axis.sample_count - 1], abs=2e-3
        )


def test_universal_back_projection_term_matches_analytic_tone():
    time_us = 2 + np.arange(2000) / 40
    tone = np.sin(2 * np.pi * time_us)[None]
    actual, axis = (
        Signals.from_traces(tone, 40, 2)
        .apply_band_pass((0.1, 8))
        .convert_signal("derivative")
        .sample_traces(1000, (15, 35))
    )
    sample_times_us = axis.compute_paths_mm()[1:-1]
    assert actual[0, 1:-1] == pytest.approx(
        2 * np.sin(2 * np.pi * sample_times_us) - 4 * np.pi * sample_times_us * np.cos(2 * np.pi * sample_times_us),
        abs=3,
    )


def test_resampling_preserves_smooth_image():
    def sample_wave(grid: PixelGrid):
        x, y = grid.compute_axes_mm()
        return np.sin(3 * x + 5 * y[:, None])

    coarse_grid, fine_grid = PixelGrid(64, 0.2), PixelGrid(50, 0.07, (1.0, -2.0))
    assert coarse_grid.resample_image(sample_wave(coarse_grid), fine_grid) == pytest.approx(
        sample_wave(fine_grid), abs=0.01
    )
