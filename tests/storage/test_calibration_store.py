import json
from datetime import UTC, datetime, timedelta

import pytest

from tomoscope.core.instrument.calibration import (
    Axis,
    Calibration,
    Dye,
    Gain,
    Ring,
    compute_bath_speed_m_s,
    compute_water_speed_m_s,
    convert_to_picomoles,
)
from tomoscope.core.instrument.profile import load_profile
from tomoscope.storage.calibrations import (
    get_instrument_directory,
    list_calibration_statuses,
    list_calibration_warnings,
    load_current_calibration,
    save_dated_record,
    save_fit,
)

GAIN = Gain(electrons_per_count=5, em_gains=[(10, 11), (100, 130)])
AXIS = Axis(pixel_mm=0.081, axis_column=250, base_row=349, tilt_deg=0.4)
FORMAT_1 = """{"format": 1, "instrument": "rig", "created": "2027-01-02T10:00:00Z", "factory": false,
 "dark": {"created": "2027-01-02T09:00:00Z", "residual": 0.6, "setup": {"camera": "0a1b2c3d"}, "bias_counts": 200.0,
          "read_noise_counts": 10.4, "hot_pixels": [[3, 7]]},
 "flat": {"coefficients": [[1.0, 0.1], [0.0, 0.0]], "dead_pixels": [[1, 2]]},
 "gain": {"electrons_per_count": 5.1, "em_gains": [[300.0, 280.0]]},
 "axis": {"pixel_mm": 0.08, "axis_column": 254.2, "base_row": 349.2, "tilt_deg": -0.1},
 "spot": {"source_height_mm": 8.1, "source_offset_mm": -0.4}, "bleed": {"ratio": 5e-5, "throughput": 1.6e9},
 "dyes": [{"name": "ICG", "mm2_per_pmol": 0.002, "range_pmol": [2.0, 200.0]}],
 "ring": {"time_zero_us": 1.0, "positions_mm": [[40.0, 0.0, 0.0]], "delays_us": [0.0], "gains": [-1.0],
          "impulse_response": [0.0, 1.0, 0.0], "sound_speed_m_s": 1517.6, "temperature_c": 34.0},
 "reference": {"values": {"throughput": 1.6e9}}}"""


@pytest.fixture
def real_profile():
    return load_profile("sim-fmt").copy_with(simulation=None)


def get_states(profile, identities=None):
    return {status.name: status.state for status in list_calibration_statuses(profile, identities)}


def make_dye(name, mm2_per_pmol):
    return Dye(name=name, mm2_per_pmol=mm2_per_pmol, range_pmol=(1, 100))


def test_format_1_record_loads_without_loss():
    stored_calibration = Calibration.model_validate_json(FORMAT_1)
    assert stored_calibration.model_dump(mode="json", exclude_unset=True) == json.loads(FORMAT_1)
    assert stored_calibration.flat.compute_response((2, 3))[0] == pytest.approx([0.9, 1, 1.1])


@pytest.mark.parametrize("name", ["sim-fmt", "sim-pat"])
def test_default_rigs_have_a_factory_calibration(name):
    assert list_calibration_warnings(load_profile(name)) == []
    assert load_current_calibration(load_profile(name)).factory


def test_new_rig_is_flagged_and_ignores_simulated_calibrations(real_profile):
    save_fit(load_profile("sim-fmt"), GAIN)
    assert load_current_calibration(real_profile) is None
    (warning,) = list_calibration_warnings(real_profile)
    assert "run 'tomoscope calibrate dark flat gain axis spot bleed'" in warning
    assert "axis" not in list_calibration_warnings(real_profile.copy_with(backlight=None))[0]


def test_save_preserves_other_fits_and_earlier_versions(real_profile):
    for fit in (GAIN, make_dye("ICG", 1), make_dye("Cy5.5", 2), AXIS):
        save_fit(real_profile, fit)
    latest_path = save_fit(real_profile, make_dye("icg", 4))
    calibration = load_current_calibration(real_profile)
    assert calibration.gain.em_gains == GAIN.em_gains
    assert calibration.axis.axis_column == 250
    assert [convert_to_picomoles(8, calibration, probe) for probe in (" ICG", "cy 5.5", "Cy7", "")] == [
        2,
        4,
        None,
        None,
    ]
    assert "'Cy7' has no dilution series" in list_calibration_warnings(real_profile, probe="Cy7")[-1]
    latest_path.unlink()
    assert convert_to_picomoles(8, load_current_calibration(real_profile), "ICG") == 8


def test_stale_fit_is_flagged_and_still_used(real_profile):
    path = save_fit(real_profile, AXIS)
    stored_calibration = json.loads(path.read_text())
    stored_calibration["axis"]["created"] = (datetime.now(UTC) - timedelta(days=45)).isoformat()
    path.write_text(json.dumps(stored_calibration))
    assert any("axis is stale, at 45 days" in warning for warning in list_calibration_warnings(real_profile))
    assert load_current_calibration(real_profile).axis


def test_new_fit_supersedes_a_future_dated_one(real_profile):
    future_calibration = Calibration(
        instrument=real_profile.name, created=datetime.now(UTC) + timedelta(days=9), gain=GAIN
    )
    save_dated_record(
        get_instrument_directory(real_profile) / "calibrations", future_calibration, future_calibration.created
    )
    save_fit(real_profile, GAIN.copy_with(electrons_per_count=4))
    assert load_current_calibration(real_profile).gain.electrons_per_count == 4


def test_fit_from_another_configuration_is_flagged_and_ignored(real_profile):
    save_fit(real_profile, GAIN, {"camera": "iXon 1"})
    save_fit(real_profile, AXIS, {"camera": "iXon 1"})
    reconnected_profile = real_profile.copy_with(stage=real_profile.stage.copy_with(port="COM9"), power_mw=5)
    assert (
        get_states(reconnected_profile, {"camera": "iXon 1"})["axis"]
        == get_states(reconnected_profile)["gain"]
        == "current"
    )
    assert get_states(real_profile, {"camera": "iXon 2"})["gain"] == "mismatched"
    shifted_profile = real_profile.copy_with(geometry=real_profile.geometry.copy_with(base_row=300))
    assert load_current_calibration(shifted_profile).axis is None
    assert load_current_calibration(shifted_profile).gain
    binned_profile = real_profile.copy_with(camera=real_profile.camera.copy_with(binning=2))
    assert any(
        "gain, axis was made with another camera set-up" in warning
        for warning in list_calibration_warnings(binned_profile)
    )


def test_ring_calibration_remains_valid_after_a_port_change():
    profile = load_profile("sim-pat").copy_with(simulation=None)
    save_fit(profile, Calibration.model_validate_json(FORMAT_1).ring, {"ring": "frame stream on port 5760"})
    assert get_states(profile, {"ring": "frame stream on port 5761"})["ring"] == "current"
    assert (
        get_states(profile.copy_with(ring=profile.ring.copy_with(channels=[*range(511, -1, -1)])))["ring"]
        == "mismatched"
    )


def test_corrupt_file_is_flagged_and_the_previous_one_is_used(real_profile):
    save_fit(real_profile, GAIN)
    save_fit(real_profile, AXIS).write_bytes(b'{"instru\xff')
    assert "cannot be read" in list_calibration_warnings(real_profile)[0]
    assert load_current_calibration(real_profile).gain


def test_each_instrument_name_maps_to_a_distinct_directory(real_profile, home):
    directories = {
        get_instrument_directory(real_profile.copy_with(name=name))
        for name in ("../a", "a", "A", "CON", "顕微鏡", "b/c")
    }
    assert len({directory.name.lower() for directory in directories}) == 6
    assert {directory.parent for directory in directories} == {home / "instruments"}


def test_true_gain_is_interpolated_and_unity_is_preserved():
    assert [GAIN.interpolate_gain(setting) for setting in (1, 5, 100, 300)] == pytest.approx([1, 5.5, 130, 390])
    assert GAIN.interpolate_gain(1000**0.5) == pytest.approx(1.2 * 1000**0.5)


def test_sound_speed_depends_on_the_bath_temperature():
    assert [compute_water_speed_m_s(temperature_c) for temperature_c in (20, 37)] == pytest.approx(
        [1482.34, 1523.6], abs=0.1
    )
    ring = Calibration.model_validate_json(FORMAT_1).ring
    assert isinstance(ring, Ring)
    heavy_water = Calibration.model_validate_json(FORMAT_1).copy_with(
        ring=ring.copy_with(sound_speed_m_s=1420, temperature_c=20)
    )
    assert compute_bath_speed_m_s(heavy_water, 37) == pytest.approx(1461.3, abs=0.2)
    assert compute_bath_speed_m_s(heavy_water, -127) == 1420
    assert compute_bath_speed_m_s(None, None) is None
