"""Measured recordings, which no network was trained on."""

import numpy as np
import pytest

from tomoscope import open_scan, reconstruct
from tomoscope.analysis.pat_metrics import compute_psnr


@pytest.mark.parametrize(
    ("name", "signal", "gain_db"),
    [("two-discs", "direct", 3.4), ("mouse-arc", "hilbert", 1.4), ("mouse-kidney", "hilbert", 2.0)],
)
def test_pa_gan_exceeds_interpolation_psnr(shared, name, signal, gain_db):
    scan = open_scan(shared / "data" / "pat" / f"{name}.hdf5")
    options = {"pixels": 256, "band_mhz": (0.1, 6), "sound_speed_m_s": scan.header.geometry.sound_speed_m_s}
    full_result, sparse_result = (reconstruct(scan, projections=count, **options) for count in (None, 32))
    assert full_result.options["signal"] == signal
    assert sparse_result.options["signal"] == signal
    assert (
        compute_psnr(sparse_result.image, full_result.image)
        > compute_psnr(sparse_result.classical.image, full_result.image) + gain_db
    )


@pytest.mark.parametrize("projections", [None, 64])
def test_liver_gets_two_speeds_and_a_sharper_image(shared, projections):
    scan = open_scan(shared / "data" / "pat" / "mouse-liver.hdf5")
    default_result = reconstruct(scan, projections=projections, pixels=256)
    single_speed_result = reconstruct(scan, projections=projections, pixels=256, sound_speed_m_s=1515)
    assert 1540 < default_result.options["body_sound_speed_m_s"] < 1590
    assert single_speed_result.options["body_sound_speed_m_s"] is None
    assert np.percentile(default_result.image, 99.95) > 1.05 * np.percentile(single_speed_result.image, 99.95)


def test_autofocus_finds_speed_of_two_discs(shared):
    scan = open_scan(shared / "data" / "pat" / "two-discs.hdf5")
    scan.header = scan.header.copy_with(geometry=scan.header.geometry.copy_with(sound_speed_m_s=1580))
    result = reconstruct(scan, sound_speed_m_s="auto", signal="direct", pixels=32)
    assert result.options["sound_speed_m_s"] == pytest.approx(1500, abs=5)


def test_linear_array_resolves_point_grid(shared):
    result = reconstruct(open_scan(shared / "data" / "pat" / "linear-simulated.hdf5"), pixels=256)
    depth_mm, lateral_mm = result.axes_mm()
    nearest_row = result.image[abs(depth_mm - 5).argmin()]
    assert nearest_row[[abs(lateral_mm - x).argmin() for x in (-7.5, -2.5, 2.5, 7.5)]].min() > 0.7 * result.image.max()


@pytest.mark.parametrize("projections", [None, 8, 16, 32])
@pytest.mark.parametrize("name", ["two-discs", "mouse-arc", "mouse-liver", "mouse-kidney"])
def test_correct_speed_is_retained_and_signal_is_detected(shared, name, projections):
    scan = open_scan(shared / "data" / "pat" / f"{name}.hdf5")
    result = reconstruct(scan, "ubp", projections, pixels=32)
    assert result.options["sound_speed_m_s"] == scan.header.geometry.sound_speed_m_s
    assert result.options["signal"] == ("direct" if name == "two-discs" else "hilbert")
    assert "saturated" not in [note.code for note in result.notes]


@pytest.mark.parametrize(("projections", "error_m_s"), [(None, -20), (None, 45), (64, -45)])
@pytest.mark.parametrize("name", ["two-discs", "mouse-arc", "mouse-liver", "mouse-kidney"])
def test_incorrect_speed_is_corrected(shared, name, projections, error_m_s):
    scan = open_scan(shared / "data" / "pat" / f"{name}.hdf5")
    recorded_m_s = scan.header.geometry.sound_speed_m_s
    scan.header = scan.header.copy_with(
        geometry=scan.header.geometry.copy_with(sound_speed_m_s=recorded_m_s + error_m_s)
    )
    result = reconstruct(scan, "ubp", projections, pixels=32)
    assert result.options["sound_speed_m_s"] == pytest.approx(recorded_m_s, abs=10)


def test_ithera_scan_matches_its_ipasc_export(shared):
    directory = shared / "data" / "pat"
    actual, expected = (reconstruct(open_scan(directory / name)).image for name in ("ithera-scan", "mouse-arc.hdf5"))
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] >= 0.99
