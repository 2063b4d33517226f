"""Files written by earlier releases. The archives are never regenerated.

released-artifacts.zip was written by revision d209196, and its preview images were removed. results.json holds what
that revision read back from each result. The weights are untrained networks of minimal width.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tomoscope import load_result, open_scan, reconstruct
from tomoscope.analysis.rois import Roi
from tomoscope.core.instrument.profile import load_profile
from tomoscope.storage.calibrations import load_current_calibration
from tomoscope.storage.results import find_result
from tomoscope.storage.verification import find_damage
from tomoscope.workflows.rois import load_rois


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("released-artifacts.zip"), directory)
    return directory


def test_format_1_scan_opens(tmp_path):
    path = tmp_path / "scan.zarr"
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), path)
    scan, result = open_scan(path), find_result(path).load()
    assert np.array_equal(scan.read("fluorescence", 1), np.arange(48).reshape(6, 8))
    assert scan.complete
    assert scan.header.sample.animal == "007"
    assert scan.records("excitation")[1].angle_deg == 180
    assert np.array_equal(result.image, np.arange(24).reshape(2, 3, 4))
    assert result.targets[0].centre_xyz_mm == (1, 2, 3)
    assert find_damage(path) == []


@pytest.mark.parametrize(
    ("name", "frame_count", "undated"), [("pat.zarr", 2, False), ("acquired-pat.zarr", 1, False), ("fmt.zarr", 1, True)]
)
def test_scan_opens_with_every_header_field(artifacts, name, frame_count, undated):
    scan = open_scan(artifacts / name)
    assert scan.complete
    assert scan.frame_count == frame_count
    assert scan.header.undated == undated
    assert find_damage(artifacts / name) == []
    stored_header = json.loads((artifacts / name / "zarr.json").read_text())["attributes"]["tomoscope"]["header"]
    assert_contains(scan.header.model_dump(mode="json"), stored_header)


def assert_contains(actual, expected):
    """Compare nested dictionaries, allowing `actual` to have additional keys."""
    if not isinstance(expected, dict):
        assert actual == expected
        return
    for key, value in expected.items():
        assert_contains(actual[key], value)


def test_results_match_released_values(artifacts):
    expected_results = json.loads((artifacts / "results.json").read_text())
    assert len(expected_results) == 6
    for key, expected in expected_results.items():
        scan_name, number = key.split("/")
        result = load_result(artifacts / scan_name, int(number))
        assert result.modality == scan_name.removesuffix(".zarr")
        assert result.label == expected["label"]
        assert result.unit == expected["unit"]
        assert list(result.image.shape) == expected["shape"]
        assert np.nansum(result.image, dtype=float) == pytest.approx(expected["sum"], rel=1e-9)
        assert list(result.notes) == expected["notes"]
        assert [list(target.centre_xyz_mm) for target in result.targets] == expected["targets"]


def test_rois_open(artifacts):
    assert load_rois(artifacts / "pat.zarr") == (Roi(name="spot", centre_mm=(3, -2), size_mm=(2, 2)),)


def test_calibration_still_matches_its_profile(artifacts, monkeypatch):
    monkeypatch.setenv("TOMOSCOPE_HOME", str(artifacts / "home"))
    calibration = load_current_calibration(load_profile("sim-fmt-uncalibrated"))
    assert calibration.dark is not None
    assert [dye.mm2_per_pmol for dye in calibration.dyes] == [4]


def test_ipasc_export_matches_its_scan(artifacts):
    """With two frames and two wavelengths, only the absence of `leading_axis` gives the tables' order."""
    exported_scan, scan = open_scan(artifacts / "pat.hdf5"), open_scan(artifacts / "pat.zarr")
    assert exported_scan.header.sample == scan.header.sample
    assert exported_scan.header.created == scan.header.created
    assert not exported_scan.header.undated
    for index, expected in enumerate(scan.records("sinogram")):
        actual = exported_scan.records("sinogram")[index]
        assert np.array_equal(exported_scan.read("sinogram", index), scan.read("sinogram", index))
        assert actual.time_s == expected.time_s
        assert actual.pulse_energy_mj == pytest.approx(expected.pulse_energy_mj)
        assert actual.temperature_c == pytest.approx(expected.temperature_c)
    assert exported_scan.header.geometry.sound_speed_m_s == pytest.approx(1519.8, abs=0.1)  # water at 35 °C


@pytest.mark.parametrize(
    ("method", "scan_name", "options"), [("pa-gan", "pat.zarr", {"pixels": 32}), ("map-pgan", "fmt.zarr", {})]
)
def test_weights_load_and_reconstruct(artifacts, method, scan_name, options):
    weights_path = artifacts / f"{method}.safetensors"
    result = reconstruct(open_scan(artifacts / scan_name), method, weights=weights_path, **options)
    assert result.weights_sha256 == hashlib.sha256(weights_path.read_bytes()).hexdigest()
    assert np.isfinite(result.image).all()
