"""The default choice between one sound speed and two."""

import numpy as np
import pytest

from tomoscope import reconstruct
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.classical import outline
from tomoscope.pat.detector_array import build_circle_positions
from tomoscope.pat.projector import Projector
from tomoscope.reconstruction import prepare_reconstruction
from tomoscope.simulator.pat_scan import SimulatedScan

RING = build_circle_positions(np.linspace(0, 2 * np.pi, 256, endpoint=False), 40.0)


def simulate_mouse(body_m_s, bath_m_s=1500, **arguments):
    simulation = PatSimulation(phantom="mouse", seed=4, sound_speed_m_s=bath_m_s, body_sound_speed_m_s=body_m_s)
    return SimulatedScan(simulation, RING, **arguments)


def compute_correlation(actual, expected):
    return np.corrcoef(actual.image.ravel(), expected.image.ravel())[0, 1]


@pytest.fixture(scope="module")
def mouse():
    return simulate_mouse(1565)


@pytest.fixture(scope="module")
def uniform_result():
    return reconstruct(simulate_mouse(None), pixels=256)


def test_uniform_sample_keeps_one_speed(uniform_result):
    assert uniform_result.options["sound_speed_m_s"] == 1500
    assert uniform_result.options["body_sound_speed_m_s"] is None


@pytest.mark.parametrize("projections", [None, 64])
def test_default_matches_the_unaberrated_image(mouse, uniform_result, projections):
    default_result = reconstruct(mouse, projections=projections, pixels=256)
    single_speed_result = reconstruct(mouse, projections=projections, pixels=256, sound_speed_m_s="auto")
    assert default_result.options["sound_speed_m_s"] == 1500
    assert default_result.options["body_sound_speed_m_s"] == pytest.approx(1565, abs=8)
    assert any("Two sound speeds" in note for note in default_result.notes)
    assert compute_correlation(default_result, uniform_result) > max(
        0.8, compute_correlation(single_speed_result, uniform_result) + 0.1
    )


def test_explicit_speed_disables_two_speed_model(mouse):
    assert reconstruct(mouse, pixels=32, sound_speed_m_s=1500).options["body_sound_speed_m_s"] is None


def test_two_speed_model_corrects_bath_speed():
    result = reconstruct(simulate_mouse(1535, bath_m_s=1470), pixels=32)
    assert result.options["sound_speed_m_s"] == pytest.approx(1470, abs=5)
    assert result.options["body_sound_speed_m_s"] == pytest.approx(1535, abs=20)
    assert "setting_corrected" in [note.code for note in result.notes]


def test_resolved_speeds_reproduce_a_magnified_image(mouse):
    default_result = reconstruct(mouse, pixels=64, field_mm=6)
    speeds = {name: default_result.options[name] for name in ("sound_speed_m_s", "body_sound_speed_m_s")}
    assert compute_correlation(reconstruct(mouse, pixels=64, field_mm=6, **speeds), default_result) > 0.999


def test_two_speed_detection_runs_once_for_a_scan(monkeypatch):
    scan = simulate_mouse(1565, wavelengths_nm=(750.0, 850.0))
    first_result = reconstruct(scan, pixels=32)
    monkeypatch.delattr(outline, "find_outline")
    second_result = reconstruct(scan, pixels=32, wavelength_nm=850)
    assert second_result.options["body_sound_speed_m_s"] == first_result.options["body_sound_speed_m_s"] > 1550


@pytest.mark.parametrize("element_count", [32, 256])
def test_spheres_in_water_keep_one_speed(element_count):
    scan = SimulatedScan(PatSimulation(phantom="spheres"), RING[:: len(RING) // element_count])
    options = reconstruct(scan, "ubp", pixels=32).options
    assert (options["sound_speed_m_s"], options["body_sound_speed_m_s"]) == (1500, None)


def test_preparation_loads_every_kernel_of_default_method(monkeypatch):
    channel_shapes = set()
    adjoint = Projector.adjoint

    def record_channel_shape(projector, traces, *arguments):
        channel_shapes.add(traces.shape[2:])
        return adjoint(projector, traces, *arguments)

    scan = simulate_mouse(1565)
    monkeypatch.setattr(Projector, "adjoint", record_channel_shape)
    prepare_reconstruction(scan)
    prepared_shapes = channel_shapes.copy()
    assert reconstruct(scan, pixels=32).options["body_sound_speed_m_s"]
    assert channel_shapes == prepared_shapes
