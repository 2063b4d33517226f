"""Loading and validating instrument profiles."""

import numpy as np
import pytest
import yaml

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import find_named_profiles, load_profile
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.pat.detector_array import build_paper_ring


def write_profile(directory, base_name, **changes):
    fields = yaml.safe_load((get_bundled_directory("drivers") / f"{base_name}.yaml").read_text()) | changes
    path = directory / "rig.yaml"
    path.write_text(yaml.safe_dump(fields))
    return path


def write_ring_profile(directory, positions_mm):
    return write_profile(directory, "sim-pat", geometry={"positions_mm": positions_mm, "sampling_rate_mhz": 40})


def test_bundled_profiles_load_with_published_ring_geometry():
    profiles = {name: load_profile(name) for name in find_named_profiles()}
    for name, profile in profiles.items():
        assert profile.simulated == name.startswith("sim-")
    for name in ("sim-pat", "pat-paper"):
        assert np.allclose(profiles[name].geometry.positions_mm, build_paper_ring())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# x, y, z\r\n40, 0, 0\r\n\r\n0, 40, 0\r\n",
        "  4.0e+01   0   0\n  0   4.0e+01   0\n",
        "x_mm\ty_mm\tz_mm\n40\t0\t0\n0\t40\t0\n",
        "X (mm);Y (mm)\n40;0\n0;40\n",
    ],
    ids=["commas", "spaces", "tabs", "semicolons"],
)
def test_positions_file_is_read_relative_to_profile(tmp_path, monkeypatch, text):
    (tmp_path / "elements.csv").write_text(text, "utf-8")
    monkeypatch.setenv("TOMOSCOPE_PROFILE", str(write_ring_profile(tmp_path, "elements.csv")))
    monkeypatch.chdir(tmp_path.parent)
    assert load_profile().geometry.positions_mm == ((40, 0, 0), (0, 40, 0))


@pytest.mark.parametrize("text", ["", "y,x\n40,0\n0,40\n", "1 40 0 0\n2 0 40 0\n", "40,5;0,0\n0,0;40,5\n"])
def test_ambiguous_positions_file_is_rejected(tmp_path, text):
    (tmp_path / "elements.csv").write_text(text)
    with pytest.raises(InputError, match="one 'x, y, z' line for each element"):
        load_profile(write_ring_profile(tmp_path, "elements.csv"))


@pytest.mark.parametrize("radius", [0.04, 40_000])
def test_positions_in_other_unit_are_rejected(tmp_path, radius):
    arc = {"elements": 16, "radius_mm": radius, "from_deg": 0, "to_deg": 270}
    with pytest.raises(InputError, match="mm"):
        load_profile(write_ring_profile(tmp_path, [arc]))


def test_element_limit_applies_to_sum_of_arcs(tmp_path):
    arcs = [{"elements": 4096, "radius_mm": 40 + index, "from_deg": 0, "to_deg": 270} for index in range(5)]
    with pytest.raises(InputError, match="20,480 elements"):
        load_profile(write_ring_profile(tmp_path, arcs))


def test_profile_errors_are_listed_together(tmp_path):
    laser = {"driver": "obis", "port": "a", "prot": 1}
    with pytest.raises(InputError, match=r"stage\.port is missing.*laser\.prot is not a known setting"):
        load_profile(write_profile(tmp_path, "sim-fmt", stage={"driver": "zaber"}, laser=laser))


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("driver: smc100, ", "", "stage: its driver should be smc100, zaber or micro-manager"),
        ("driver: obis", "driver: orbis", "laser: its driver should be obis, cobolt, serial-line or micro-manager"),
        ("max_em_gain: 300", "roi: [0, 0, 64, -4]", "camera.roi.3 should be greater than 0"),
        ("speed_deg_s: 80", "limits_deg: [370, -10]", "limits_deg should read"),
        ("  seed: 0\n  targets: case1\n", "", "'simulation' section is empty"),
    ],
)
def test_profile_error_names_invalid_setting(tmp_path, original, replacement, expected_message):
    path = tmp_path / "rig.yaml"
    path.write_text((get_bundled_directory("drivers") / "sim-fmt.yaml").read_text().replace(original, replacement))
    with pytest.raises(InputError, match=expected_message):
        load_profile(path)


@pytest.mark.parametrize(
    ("spans_deg", "expected_message"),
    [
        ([(0, 360)], "should be 358.5938"),
        ([(90, -270)], "should be -268.5938"),
        ([(0, 180), (180, 359)], "the same position"),
    ],
)
def test_arcs_with_coincident_ends_are_rejected(tmp_path, spans_deg, expected_message):
    arcs = [
        {"elements": 256, "radius_mm": 40, "from_deg": from_deg, "to_deg": to_deg} for from_deg, to_deg in spans_deg
    ]
    with pytest.raises(InputError, match=expected_message):
        load_profile(write_ring_profile(tmp_path, arcs))


def test_driver_name_is_case_insensitive(tmp_path):
    profile = load_profile(write_profile(tmp_path, "sim-fmt", laser={"driver": "OBIS", "port": "a"}))
    assert profile.laser.driver == "obis"
