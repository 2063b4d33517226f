import copy
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from scipy.signal import hilbert

from tomoscope import reconstruct
from tomoscope.analysis.pat_metrics import compute_psnr
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Calibration, Ring
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.scan import FrameRecord
from tomoscope.models.pa_gan import merge_branches
from tomoscope.pat.backends import tensors
from tomoscope.pat.detector_array import build_circle_positions, build_paper_ring
from tomoscope.pat.sparse_view import kriging
from tomoscope.reconstruction.pat.learned import TrainedNetwork
from tomoscope.reconstruction.pat.measurements import load_measurements
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.simulator.pat_scan import SimulatedScan

RING = build_circle_positions(np.linspace(0, 2 * np.pi, 256, endpoint=False), 40.0)
SMALL_GRID = {"pixels": 128}


def simulate_point(positions=RING, position_mm=(3.0, -5.0), **fields):
    return SimulatedScan(PatSimulation(phantom="points", points_mm=[position_mm], **fields), positions)


def copy_scan_with(scan, sinogram=None, **geometry):
    scan_copy = copy.copy(scan)
    scan_copy.sinogram = scan.sinogram if sinogram is None else sinogram
    scan_copy.header = scan.header.copy_with(geometry=scan.header.geometry.copy_with(**geometry))
    return scan_copy


def find_peak_xy_mm(result):
    row, column = np.unravel_index(result.image.argmax(), result.image.shape)
    y, x = result.axes_mm()
    return x[column], y[row]


@pytest.fixture(scope="module")
def discs():
    return SimulatedScan(PatSimulation(phantom="discs", seed=3), RING)


@pytest.fixture(scope="module")
def full_result(discs):
    return reconstruct(discs, **SMALL_GRID)


@pytest.mark.parametrize("method", ["ubp", "interpolate", "model-based", "pa-gan"])
def test_point_source_is_located(method):
    result = reconstruct(simulate_point(), method, 64, field_mm=14, pixels=200)
    assert result.method == method
    assert result.image.dtype == np.float32
    assert find_peak_xy_mm(result) == pytest.approx((3, -5), abs=0.08)


def test_full_view_correlates_with_initial_pressure(discs, full_result):
    pressure = discs.scene.phantom.pressure
    phantom_indices = np.rint((full_result.axes_mm()[0] / 0.045) + 279.5).astype(int).clip(0, 559)
    assert full_result.method == "ubp"
    assert full_result.classical is None
    assert full_result.notes == ()
    assert (
        np.corrcoef(full_result.image.ravel(), pressure[np.ix_(phantom_indices, phantom_indices)].ravel())[0, 1] > 0.85
    )  # the band is limited


def test_sparse_methods_have_equal_scale_and_rank_by_psnr(discs, full_result):
    methods = ("ubp", "interpolate", "model-based", "pa-gan")
    ubp_result, interpolated_result, model_based_result, learned_result = (
        reconstruct(discs, method, 32, **SMALL_GRID) for method in methods
    )
    scores = [
        compute_psnr(result.image, full_result.image)
        for result in (ubp_result, interpolated_result, model_based_result, learned_result)
    ]
    assert scores[0] + 3 < scores[1] < scores[2] - 1
    assert scores[3] > scores[1] + 5
    assert learned_result.image.max() == pytest.approx(full_result.image.max(), rel=0.15)
    assert learned_result.residual < interpolated_result.residual
    assert np.array_equal(learned_result.classical.image, interpolated_result.image)


@pytest.mark.parametrize("method", ["ubp", "interpolate", "model-based", "pa-gan"])
def test_images_are_linear_and_ignore_unused_elements(discs, method):
    sinogram = discs.sinogram * 1e-6
    sinogram[:, np.arange(256) % 16 > 0] = np.nan
    original_image, scaled_image = (
        reconstruct(scan, method, 16, **SMALL_GRID).image for scan in (discs, copy_scan_with(discs, sinogram))
    )
    assert compute_psnr(scaled_image * 1e6, original_image) > 70


@pytest.mark.parametrize("arc", [False, True])
def test_sparse_scan_needs_only_recorded_positions(discs, arc):
    recorded_indices = np.arange(193 if arc else 256)
    selected_indices = np.random.default_rng(0).permutation(recorded_indices[::8])
    dense_scan, sparse_scan = (
        copy_scan_with(discs, discs.sinogram[:, indices], positions_mm=RING[indices].tolist())
        for indices in (recorded_indices, selected_indices)
    )
    result, reference = reconstruct(sparse_scan, **SMALL_GRID), reconstruct(dense_scan, **SMALL_GRID).image
    assert result.method == "pa-gan"
    assert compute_psnr(result.image, reference) > compute_psnr(result.classical.image, reference) + 4


def test_resolved_options_reproduce_the_image(discs):
    original_result = reconstruct(
        copy_scan_with(discs, signal=None), projections=32, sound_speed_m_s="auto", **SMALL_GRID
    )
    assert np.array_equal(
        reconstruct(discs, original_result.method, **original_result.options).image, original_result.image
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cached_pipelines_do_not_change_later_frames(discs, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    frames = [
        discs,
        simulate_point(),
        copy_scan_with(discs, -discs.sinogram),
        copy_scan_with(discs, sound_speed_m_s=1480),
    ]
    series = [reconstruct(frame, "pa-gan", 32, device=device, **SMALL_GRID).image for frame in frames]
    for frame, image in zip(frames[1:], series[1:], strict=True):
        reconstruct(frame, "pa-gan", 8, device="cpu", **SMALL_GRID)
        assert (
            compute_psnr(image + 1e-6 * image.max(), reconstruct(frame, "pa-gan", 32, device="cpu", **SMALL_GRID).image)
            > 55
        )


def test_gpu_code_path_matches_cpu_image(discs, monkeypatch):
    measurements = load_measurements(discs, PatOptions(projections=32, **SMALL_GRID))
    expected = reconstruct(discs, "pa-gan", 32, device="cpu", **SMALL_GRID)
    trained_network = TrainedNetwork("pa-gan", None, "cpu")
    merge_branches(trained_network.network)
    monkeypatch.setattr(kriging, "solve_by_elimination", kriging.solve_by_cholesky)
    monkeypatch.setattr(kriging, "_MAX_CPU_BATCH_VALUES", 1 << 30)
    monkeypatch.setattr(tensors, "_select_backend", lambda device: tensors.project_with_torch)
    assert compute_psnr(trained_network.reconstruct_image(measurements.view, measurements.grid), expected.image) > 65


def test_temperature_jitter_does_not_change_sound_speed(discs):
    def resolve_speed(temperature_c):
        series = copy.copy(discs)
        series.records = lambda channel: [FrameRecord(temperature_c=temperature_c)]
        return reconstruct(series, "ubp", 8, **SMALL_GRID).options["sound_speed_m_s"]

    assert resolve_speed(24.98) == resolve_speed(25.03) == pytest.approx(1496.7, abs=0.1)
    assert resolve_speed(25.1) - resolve_speed(25.0) == pytest.approx(0.27, abs=0.02)


def test_baseline_pickup_and_dead_elements_are_removed(discs, full_result):
    corrupted_sinogram = discs.sinogram + np.random.default_rng(0).uniform(2e4, 3e4, (256, 1))
    corrupted_sinogram[..., :100] += 3e4
    corrupted_sinogram[:, 7], corrupted_sinogram[:, 100, 900] = 2e4, np.inf
    result = reconstruct(copy_scan_with(discs, corrupted_sinogram), **SMALL_GRID)
    assert result.notes == ("Left out as dead: 2 of the 256 elements (7, 100).",)
    assert compute_psnr(result.image, full_result.image) > 45


def test_images_are_normalised_by_pulse_energy(discs, full_result):
    series = copy.copy(discs)
    series.records = lambda channel: [FrameRecord(pulse_energy_mj=(10,)), FrameRecord(point=1, pulse_energy_mj=(8,))]
    series.read = lambda channel, index: discs.sinogram * (1, 0.8)[index]
    assert compute_psnr(reconstruct(series, frame=1, **SMALL_GRID).image, full_result.image) > 70


def test_known_impulse_response_is_deconvolved(discs, full_result):
    response = np.zeros(41)
    response[[24, 33]] = 0.7, 0.3
    convolved = np.apply_along_axis(np.convolve, 2, discs.sinogram - 40.0, response, "same")
    unprocessed, deconvolved = (
        reconstruct(copy_scan_with(discs, convolved, impulse_response=taps), **SMALL_GRID)
        for taps in (None, response.tolist())
    )
    assert compute_psnr(deconvolved.image, full_result.image) > max(
        45, compute_psnr(unprocessed.image, full_result.image) + 10
    )


def test_calibration_corrects_delays_gains_and_polarity():
    scan_with_errors = simulate_point(delay_error_us=0.2, gain_error=0.3, reversed_elements=40, sound_speed_m_s=1480)
    truth, grid = scan_with_errors.scene.get_ground_truth(), {"field_mm": 12, "pixels": 120}
    ring_fields = {name: truth[name] for name in ("positions_mm", "delays_us", "gains", "sound_speed_m_s")}
    ring = Ring(time_zero_us=0, impulse_response=(1,), **ring_fields)
    uncorrected_image = reconstruct(scan_with_errors, **grid).image
    scan_with_errors.header = scan_with_errors.header.copy_with(
        calibration=Calibration(instrument="a", created=datetime.now(UTC), ring=ring)
    )
    corrected_image, expected = (reconstruct(scan, **grid).image for scan in (scan_with_errors, simulate_point()))
    assert np.corrcoef(corrected_image.ravel(), expected.ravel())[0, 1] > 0.97
    assert np.corrcoef(uncorrected_image.ravel(), expected.ravel())[0, 1] < 0.5


@pytest.mark.parametrize("projections", [None, 16])
def test_signal_is_selected_from_the_data(discs, projections):
    for sinogram, signal in ((discs.sinogram, "hilbert"), (hilbert(discs.sinogram - 40.0).imag, "direct")):
        result = reconstruct(copy_scan_with(discs, sinogram, signal=None), "ubp", projections, **SMALL_GRID)
        assert result.options["signal"] == signal
        assert f"'{signal}'" in result.notes[0]


def test_autofocus_finds_bath_and_body_speeds():
    positions = RING[::2]
    mouse = SimulatedScan(PatSimulation(phantom="mouse", sound_speed_m_s=1490, body_sound_speed_m_s=1560), positions)
    result = reconstruct(mouse, "ubp", sound_speed_m_s=1490, body_sound_speed_m_s="auto", **SMALL_GRID)
    assert result.options["body_sound_speed_m_s"] == pytest.approx(1560, abs=10)
    assert result.residual < reconstruct(mouse, "ubp", sound_speed_m_s=1490, **SMALL_GRID).residual
    autofocus_result = reconstruct(
        simulate_point(RING[::4], sound_speed_m_s=1445), "ubp", sound_speed_m_s="auto", **SMALL_GRID
    )
    assert autofocus_result.options["sound_speed_m_s"] == pytest.approx(1445, abs=2)


def test_autofocus_on_noise_keeps_recorded_speed():
    empty_scan = SimulatedScan(PatSimulation(phantom="none"), RING[::8])
    result = reconstruct(empty_scan, "ubp", sound_speed_m_s="auto", **SMALL_GRID)
    assert result.notes == ("No sound speed gave a clear focus, so 1500 m/s is kept.",)


@pytest.mark.parametrize("method", ["ubp", "model-based", "pa-gan"])
def test_flat_traces_give_an_empty_image(discs, method):
    result = reconstruct(
        copy_scan_with(discs, np.full_like(discs.sinogram, 7)), method, 8, sound_speed_m_s="auto", **SMALL_GRID
    )
    assert not result.image.any()
    assert "The traces are flat, so the image is empty." in result.notes


def test_linear_array_images_along_z():
    line = np.outer(np.linspace(-15, 15, 96), [1, 0, 0])
    scan = copy_scan_with(simulate_point(line, (4.0, 12.0), sound_speed_m_s=1540), sound_speed_m_s=None)
    result = reconstruct(scan, projections=48, pixels=300)
    assert find_peak_xy_mm(result) == pytest.approx((4, 12), abs=0.15)
    assert result.method == "interpolate"
    assert result.residual is None
    for expected_text in ("+z", "1540 m/s is assumed", "in place of PA-GAN"):
        assert expected_text in " ".join(result.notes)


def test_off_centre_ring_keeps_its_coordinates():
    result = reconstruct(
        copy_scan_with(simulate_point(), positions_mm=(RING + np.array([50, 20, 9])).tolist()), projections=32
    )
    assert find_peak_xy_mm(result) == pytest.approx((53, 15), abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"projections": 600}, "has 32 elements"),
        ({"frame": 1}, "no frame 1"),
        ({"wavelength_nm": 700}, "it has 800 nm"),
        ({"band_mhz": (1, 30)}, "half the sampling rate"),
        ({"band_mhz": (5, 1)}, "lower edge"),
        ({"sound_speed_m_s": 1.5}, "300 to 6000 m/s, or 'auto'"),
        ({"pixels": 10**6}, "4096"),
        ({"deconvolve": True}, "no impulse response"),
        ({"method": "pa-gan", "projections": 3}, "needs 6 working elements"),
        ({"method": "unet"}, "No unet weights ship"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        reconstruct(simulate_point(build_paper_ring()[::16]), **options)
