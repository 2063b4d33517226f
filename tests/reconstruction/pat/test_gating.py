from pathlib import Path

import numpy as np
import pytest

from tomoscope import reconstruct
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.simulator.pat.scene import PatScene
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan

GEOMETRY = ArrayGeometry(positions_mm=build_paper_ring()[::16].tolist(), sampling_rate_mhz=40, signal="hilbert")
OPTIONS = {"method": "ubp", "pixels": 96, "sound_speed_m_s": 1500}
REST_S, PEAK_S = 0.7, 0.15  # clock times within a breathing cycle of 1 s


@pytest.fixture(scope="module")
def scene():
    return PatScene(PatSimulation(phantom="torso", breathing_mm=0.5, breath_period_s=1), GEOMETRY, 2032)


def build_scan(scene, clock_times_s, wavelengths_nm=(800,), energies=None):
    """`clock_times_s` and `energies` are (repeats, wavelengths)."""
    energies = np.ones_like(clock_times_s) if energies is None else np.array(energies)
    frames = [
        np.array([scene.simulate_traces(nm, 0, energy, clock_s=time_s) for nm, time_s, energy in pulses])
        for pulses in (zip(wavelengths_nm, *rows, strict=True) for rows in zip(clock_times_s, energies, strict=True))
    ]
    records = [FrameRecord(repeat=index, pulse_energy_mj=row.tolist()) for index, row in enumerate(energies)]
    header = ScanHeader(modality="pat", geometry=GEOMETRY, wavelengths_nm=wavelengths_nm)
    channel = ForeignChannel(len(frames), records.__getitem__, frames.__getitem__)
    return ForeignScan(Path("simulated"), header, {"sinogram": channel})


def compute_relative_error(result, expected):
    return np.linalg.norm(result.image - expected.image) / np.linalg.norm(expected.image)


@pytest.mark.parametrize("noise_counts", [12, 150])
def test_gated_image_matches_motionless_mouse_and_exceeds_ungated_average(mouse_benchmark, tmp_path, noise_counts):
    scores = mouse_benchmark.score_gating(tmp_path, 64, 26, 128, noise_counts=noise_counts)
    assert 13 <= scores.retained_count < 26
    assert scores.gated_db > scores.motionless_db - 1
    assert scores.gated_db > scores.average_db + 3


def test_gating_selects_every_pulse_of_motionless_mouse(scene):
    assert reconstruct(build_scan(scene, [[REST_S]] * 30), **OPTIONS).options["averaged_pulses"] == [30]


@pytest.mark.parametrize("resting_count", [1, 2])
def test_wavelength_with_few_resting_pulses_uses_common_phase(scene, resting_count):
    wavelengths_nm = (700, 760, 850)
    clock_times_s = [[REST_S, REST_S if index < resting_count else PEAK_S, REST_S] for index in range(6)]
    gated = reconstruct(build_scan(scene, clock_times_s, wavelengths_nm), wavelength_nm=760, **OPTIONS)
    assert gated.options["averaged_pulses"] == [resting_count]
    assert compute_relative_error(gated, reconstruct(build_scan(scene, [[REST_S]], (760,)), **OPTIONS)) < 0.1


def test_phase_that_one_wavelength_lacks_is_not_used(scene):
    wavelengths_nm = (700, 730, 760, 800, 850)
    scan = build_scan(scene, [[REST_S] * 4 + [PEAK_S]] * 5 + [[PEAK_S] * 5], wavelengths_nm)
    counts = [reconstruct(scan, wavelength_nm=nm, **OPTIONS).options["averaged_pulses"][0] for nm in wavelengths_nm]
    assert counts == [1, 1, 1, 1, 6]


def test_average_is_corrected_for_energy_and_excludes_zero_energy_pulses(scene):
    scan = build_scan(scene, [[REST_S]] * 4, energies=[[1.0], [0.5], [0.0], [0.6]])
    average = reconstruct(scan, gating=False, **OPTIONS)
    assert average.options["averaged_pulses"] == [3]
    assert compute_relative_error(average, reconstruct(build_scan(scene, [[REST_S]]), **OPTIONS)) < 0.1


def test_saturation_is_reported_after_averaging(scene):
    scan = build_scan(scene, [[REST_S]] * 2, energies=[[60.0], [30.0]])
    assert "saturated" in [note.code for note in reconstruct(scan, gating=False, **OPTIONS).notes]
