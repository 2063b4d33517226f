"""With default settings, clipped pixels, unmatched darks and wrong settings are always reported."""

from pathlib import Path

import numpy as np
import pytest

import tomoscope
from tomoscope import InputError, Sample
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.reconstruction.fmt.frames import DarkModel, find_clipping_level
from tomoscope.reconstruction.fmt.measurements import load_measurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan
from tomoscope.workflows.acquire.api import acquire


def acquire_scan(directory, **simulation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOMOSCOPE_HOME", str(directory))
        acquire("sim-fmt", directory / "scan.zarr", method="none", simulation=simulation)
    return tomoscope.open_scan(directory / "scan.zarr")


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return acquire_scan(tmp_path_factory.mktemp("phantom"))


def copy_scan(scan, transform=np.asarray, renames=None):
    """Return an in-memory copy, with `transform` applied to each frame and the channels renamed."""
    channels = {}
    for channel in scan.channels:
        records = scan.records(channel)
        frames = [transform(scan.read(channel, index)) for index in range(len(records))]
        channels[(renames or {}).get(channel, channel)] = ForeignChannel(
            len(records), records.__getitem__, frames.__getitem__
        )
    return ForeignScan(scan.path, scan.header, channels)


def find_notes(result, code):
    return [note for note in result.notes if note.code == code]


def test_correct_scan_has_no_notes(scan):
    assert tomoscope.reconstruct(scan).notes == ()


def test_clipping_below_full_scale_is_excluded(scan):
    expected = tomoscope.reconstruct(scan)
    actual = tomoscope.reconstruct(copy_scan(scan, lambda frame: np.minimum(frame, 20_000)))
    assert find_notes(actual, "saturated")
    assert actual.image.sum() == pytest.approx(expected.image.sum(), rel=0.03)


@pytest.mark.parametrize("noise", [0, 5])
@pytest.mark.parametrize("peak", [200, 4000])
def test_unclipped_peak_has_no_clipping_level(noise, peak):
    x, y = np.ogrid[-1:1:200j, -1:1:200j]
    counts = np.random.default_rng(0).normal(peak * np.exp(-(x**2) - y**2), noise).round()
    assert find_clipping_level(counts.ravel()) == np.inf


def test_clipping_is_detected_after_a_noisy_dark_was_subtracted():
    counts = np.minimum(np.linspace(0, 5000, 20_000), 4095) - np.random.default_rng(0).normal(100, 5, 20_000)
    assert 3900 < find_clipping_level(counts) < 3980


@pytest.mark.parametrize("method", ["map-pgan", "l2", "l0"])
def test_wrong_diameter_is_reported_by_every_method(scan, method):
    (note,) = find_notes(tomoscope.reconstruct(scan, method, sample=Sample(diameter_mm=33)), "poor_fit")
    assert "diameter_mm (33)" in note


def test_swapped_channels_are_reported(scan):
    renames = {"excitation": "fluorescence", "fluorescence": "excitation"}
    renames |= {f"{old_name}_dark": f"{new_name}_dark" for old_name, new_name in renames.items()}
    (note,) = find_notes(tomoscope.reconstruct(copy_scan(scan, renames=renames), "l2"), "poor_fit")
    assert "swapped" in note


def test_scan_without_dye_is_not_a_poor_fit(tmp_path):
    result = tomoscope.reconstruct(acquire_scan(tmp_path, targets="none"))
    assert result.residual > 0.9
    assert not find_notes(result, "poor_fit")


def test_loading_measurements_does_not_build_the_operator(scan, monkeypatch):
    monkeypatch.setattr("tomoscope.fmt.inverse.problem.InverseProblem.__init__", None)
    assert load_measurements(scan, FmtOptions()).projection_count == 3


def build_dark_model(*settings):
    """Each of `settings` is a dark frame's (exposure_ms, em_gain)."""
    records = [FrameRecord(exposure_ms=exposure_ms, em_gain=gain) for exposure_ms, gain in settings]
    frames = [np.full((4, 4), 100 + 0.01 * exposure_ms * gain) for exposure_ms, gain in settings]
    darks = ForeignChannel(len(records), records.__getitem__, frames.__getitem__)
    return DarkModel(ForeignScan(Path(), ScanHeader(modality="fmt"), {"fluorescence_dark": darks}))


@pytest.mark.parametrize("exposure_ms", [100, 250, 1200])
def test_dark_is_linear_in_the_exposure_at_one_gain(exposure_ms):
    model = build_dark_model((100, 50), (1000, 50), (250, 1))
    dark = model.estimate_dark("fluorescence", FrameRecord(exposure_ms=exposure_ms, em_gain=50))
    np.testing.assert_allclose(dark, 100 + 0.5 * exposure_ms, rtol=1e-5)


@pytest.mark.parametrize("settings", [[(100, 50), (100, 50)], [(500, 1), (1000, 1)], [(10, 50), (20, 50)]])
def test_darks_that_do_not_determine_the_level_are_rejected(settings):
    with pytest.raises(InputError, match="exposure_ms 500 at em_gain 50"):
        build_dark_model(*settings).estimate_dark("fluorescence", FrameRecord(exposure_ms=500, em_gain=50))
