"""How a scan's metadata and its data determine the sound speed, the signal and the notes."""

from pathlib import Path

import numpy as np
import pytest

from tomoscope import InputError, Scan, reconstruct
from tomoscope.core.instrument.calibration import compute_water_speed_m_s
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.pat.classical import autofocus
from tomoscope.pat.detector_array import build_circle_positions
from tomoscope.reconstruction.pat.preprocessing import count_clipped_samples
from tomoscope.storage.results import describe_result
from tomoscope.workflows.reconstruct import is_reusable, repeat_reconstruction

POSITIONS_MM = build_circle_positions(np.linspace(0, 2 * np.pi, 64, endpoint=False), 40.0)
SOURCES_MM = ((3, -2, 0), (-5, 1, 0), (1, 6, 0))
OPTIONS = {"method": "ubp", "pixels": 64}


def simulate_traces(speed_m_s, sources_mm=SOURCES_MM):
    """Return (elements, samples) at 40 MHz from Gaussian absorbers."""
    paths_mm = np.arange(1600) / 40 * speed_m_s / 1e3
    offsets = [(np.linalg.norm(POSITIONS_MM - source, axis=1)[:, None] - paths_mm) / 0.15 for source in sources_mm]
    return sum(offset * np.exp(-(offset**2) / 2) for offset in offsets).astype(np.float32)


class MemoryScan(Scan):
    complete = True

    def __init__(self, frames, declared_m_s=1500, temperatures_c=None, signal="hilbert", profile=None):
        geometry = ArrayGeometry(
            positions_mm=POSITIONS_MM.tolist(), sampling_rate_mhz=40, sound_speed_m_s=declared_m_s, signal=signal
        )
        self.path = Path("memory")
        self.header = ScanHeader(modality="pat", geometry=geometry, profile=profile)
        self.frames = frames
        temperatures_c = temperatures_c or [None] * len(frames)
        self.frame_records = [FrameRecord(point=i, temperature_c=value) for i, value in enumerate(temperatures_c)]

    def records(self, channel):
        return self.frame_records if channel == "sinogram" else []

    def read(self, channel, index):
        return self.frames[index][None]


def list_note_codes(result):
    return [note.code for note in result.notes]


@pytest.mark.parametrize("profile", [None, {"name": "rig"}])
@pytest.mark.parametrize("declared_m_s", [1000, 1480, 1520, 1620])
def test_contradicted_speed_is_replaced(declared_m_s, profile):
    result = reconstruct(MemoryScan([simulate_traces(1500)], declared_m_s, profile=profile), **OPTIONS)
    assert result.options["sound_speed_m_s"] == pytest.approx(1500, abs=1.5)
    assert list_note_codes(result) == ["setting_corrected"]
    assert "sound_speed_m_s" not in result.request


def test_small_speed_error_is_retained():
    result = reconstruct(MemoryScan([simulate_traces(1508)]), **OPTIONS)
    assert result.options["sound_speed_m_s"] == 1500
    assert result.notes == ()


def test_missing_speed_is_estimated_by_autofocus():
    result = reconstruct(MemoryScan([simulate_traces(1490)], None), **OPTIONS)
    assert result.options["sound_speed_m_s"] == pytest.approx(1490, abs=1.5)


@pytest.mark.parametrize("projections", [8, 16, 64])
def test_noise_does_not_change_speed(projections):
    noise = np.random.default_rng(projections).normal(size=(64, 1600))
    assert reconstruct(MemoryScan([noise]), projections=projections, **OPTIONS).options["sound_speed_m_s"] == 1500


@pytest.mark.parametrize("declared_m_s", [1500, None])
@pytest.mark.parametrize("projections", [8, 16, 32, 64])
def test_angular_aliasing_of_centred_source_does_not_change_speed(projections, declared_m_s):
    scan = MemoryScan([simulate_traces(1500, [(0, 0, 0)])], declared_m_s)
    assert reconstruct(scan, projections=projections, **OPTIONS).options["sound_speed_m_s"] == 1500


def test_requested_speed_is_used_and_does_not_change_the_signal():
    scan = MemoryScan([simulate_traces(1500)], signal=None)
    for speed_m_s in (1470, 1492, 1500, 1508):
        result = reconstruct(scan, sound_speed_m_s=speed_m_s, **OPTIONS)
        assert result.options["sound_speed_m_s"] == speed_m_s
        assert result.options["signal"] == "hilbert"


def test_speed_is_checked_once_for_a_series(monkeypatch):
    calls = []
    verify_speed = autofocus.verify_speed
    monkeypatch.setattr(autofocus, "verify_speed", lambda *arguments: calls.append(1) or verify_speed(*arguments))
    scan = MemoryScan([simulate_traces(1500)] * 3, 1540, signal=None)
    speeds_m_s = {reconstruct(scan, frame=frame, **OPTIONS).options["sound_speed_m_s"] for frame in (2, 0, 1)}
    assert len(speeds_m_s) == 1
    assert len(calls) == 1


def test_file_speed_precedes_temperature_and_profile_speed_does_not():
    frames = [simulate_traces(1504)]
    imported_result = reconstruct(MemoryScan(frames, 1500, [30]), **OPTIONS)
    acquired_result = reconstruct(MemoryScan(frames, 1500, [30], profile={"name": "rig"}), **OPTIONS)
    assert imported_result.options["sound_speed_m_s"] == 1500
    assert acquired_result.options["sound_speed_m_s"] == pytest.approx(compute_water_speed_m_s(30))


@pytest.mark.parametrize("declared_m_s", [None, 1509.2, 1560])
@pytest.mark.parametrize("requested_speed", [None, "auto"])
def test_series_follows_bath_temperature(declared_m_s, requested_speed):
    temperatures_c = [30, 35]
    scan = MemoryScan(
        [simulate_traces(compute_water_speed_m_s(value)) for value in temperatures_c], declared_m_s, temperatures_c
    )
    first_result = reconstruct(scan, sound_speed_m_s=requested_speed, **OPTIONS)
    for second_result in (
        repeat_reconstruction(scan, first_result, 1),
        reconstruct(scan, frame=1, sound_speed_m_s=requested_speed, **OPTIONS),
    ):
        assert second_result.options["sound_speed_m_s"] == pytest.approx(compute_water_speed_m_s(35), abs=1.5)
        assert second_result.request == first_result.request | {"frame": 1}


def test_stored_frame_is_reusable_only_at_its_recorded_speed():
    scan = MemoryScan([simulate_traces(1509), simulate_traces(1520)], None, [30, 35])
    first_result = reconstruct(scan, **OPTIONS)
    fixed_speed_result = reconstruct(scan, frame=1, sound_speed_m_s=first_result.options["sound_speed_m_s"], **OPTIONS)
    assert is_reusable(scan, describe_result(reconstruct(scan, frame=1, **OPTIONS)), first_result)
    assert not is_reusable(scan, describe_result(fixed_speed_result), first_result)


def test_nan_element_is_excluded_and_reported():
    traces = simulate_traces(1500)
    traces[41] = np.nan
    result = reconstruct(MemoryScan([traces]), **OPTIONS)
    assert np.isfinite(result.image).all()
    assert list_note_codes(result) == ["data_excluded"]
    assert "(41)" in result.notes[0]
    with pytest.raises(InputError, match="NaN"):
        reconstruct(MemoryScan([traces * np.nan]), **OPTIONS)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_clipped_traces_are_reported(dtype):
    traces = 3000 * simulate_traces(1500)
    assert reconstruct(MemoryScan([traces.astype(dtype)]), **OPTIONS).notes == ()
    clipped = reconstruct(MemoryScan([traces.clip(-1024, 1023).astype(dtype)]), **OPTIONS)
    assert list_note_codes(clipped) == ["saturated"]


@pytest.mark.parametrize("amplitude", [0, 3, 20, 1000])
def test_quantised_peak_on_zero_baseline_is_not_clipping(amplitude):
    pulse = np.rint(amplitude * np.exp(-(np.linspace(-6, 6, 400) ** 2))).astype(np.uint16)
    assert count_clipped_samples(np.tile(pulse, (16, 1))) == 0
