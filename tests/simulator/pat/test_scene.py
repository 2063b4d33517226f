import json

import numpy as np
import pytest

from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.simulator.pat.scene import PatScene

GEOMETRY = ArrayGeometry(positions_mm=build_paper_ring()[::16].tolist(), sampling_rate_mhz=40, delay_us=1.0)


def create_scene(**fields) -> PatScene:
    return PatScene(PatSimulation(**{"noise_counts": 0, "pickup_counts": 0} | fields), GEOMETRY, 2032)


def simulate_without_baseline(scene: PatScene, time_s=0, energy=1):
    traces = scene.simulate_traces(800, time_s, energy)
    return traces - np.median(traces)


def test_point_source_traces_match_ground_truth():
    errors = {"ovality_mm": 0.3, "delay_error_us": 0.1, "time_zero_error_us": 0.5, "sound_speed_m_s": 1480}
    scene = create_scene(phantom="points", points_mm=[(3, -4)], dead_elements=2, reversed_elements=3, **errors)
    truth = json.loads(json.dumps(scene.get_ground_truth()))
    traces = simulate_without_baseline(scene)
    gains = np.array(truth["gains"])
    is_live = gains != 0
    assert np.sum(~is_live) == 2
    assert np.sum(gains < 0) == 3
    assert not traces[~is_live].any()

    impulses = traces.cumsum(axis=1)
    peak_indices = np.abs(impulses).argmax(axis=1)
    expected_us = np.linalg.norm(np.subtract(truth["positions_mm"], [3, -4, 0]), axis=1) / 1.48 + truth["delays_us"]
    assert 1 + (peak_indices[is_live] + 0.5) / 40 == pytest.approx(expected_us[is_live], abs=0.02)
    assert np.array_equal(np.sign(impulses[np.arange(32), peak_indices]), np.sign(gains))


def test_signal_scales_with_pulse_energy_and_dye_uptake():
    scene = create_scene(uptake=1.0, uptake_peak_s=5)
    assert simulate_without_baseline(scene, energy=0.5) == pytest.approx(simulate_without_baseline(scene) / 2, abs=1)
    baseline_norm, peak_norm, washout_norm = (
        np.linalg.norm(simulate_without_baseline(scene, time_s)) for time_s in (0, 5, 100)
    )
    assert peak_norm > 1.2 * baseline_norm
    assert washout_norm == pytest.approx(baseline_norm, rel=1e-3)


@pytest.mark.parametrize("phantom", ["discs", "vessels", "mouse"])
def test_seed_determines_phantom_and_noise_differs_between_pulses(phantom):
    scene, same_seed_scene, other_seed_scene = (
        create_scene(phantom=phantom, seed=seed, noise_counts=10) for seed in (1, 1, 2)
    )
    traces = scene.simulate_traces(800, 0)
    assert traces.dtype == np.int16
    assert traces.shape == (32, 2032)
    assert np.array_equal(traces, same_seed_scene.simulate_traces(800, 0))
    assert np.std(traces - other_seed_scene.simulate_traces(800, 0)) > 50
    assert np.std(traces - scene.simulate_traces(800, 0)) == pytest.approx(10 * np.sqrt(2), rel=0.05)
