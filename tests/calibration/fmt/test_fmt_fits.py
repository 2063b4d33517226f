"""The FMT fits, on analytic frames with faults that the simulator does not model."""

import numpy as np
import pytest
from scipy import ndimage, special

from tomoscope.calibration.fit_report import FitError
from tomoscope.calibration.fmt.alignment import fit_axis
from tomoscope.calibration.fmt.sensor import FramePair, fit_dark, fit_flat, fit_gain
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.body_factory import build_body

NOMINAL_GEOMETRY = CameraGeometry(pixel_mm=0.16, axis_column=127.5, base_row=174, source_height_mm=7.5)
ANGLES_DEG = range(0, 360, 45)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def render_silhouette(angle_deg, rng, radius_mm=15):
    """A blurred, noisy view of a tilted cylinder, 1.5 mm off the axis, on a stage that blocks the light."""
    rows, columns = np.indices((256, 256))
    rotated_mm = ((columns - 132.3) + 1j * (176.4 - rows)) * 0.1640 * np.exp(1j * np.radians(0.8))
    lateral_mm, height_mm = rotated_mm.real, rotated_mm.imag
    tilt = 0.01 * np.sin(np.radians(angle_deg))
    depth_mm = radius_mm - np.abs(lateral_mm - 1.5 * np.cos(np.radians(angle_deg + 20)) - tilt * height_mm)
    opacity = special.ndtr(depth_mm / 0.2) * special.ndtr((15 - height_mm - tilt * lateral_mm) / 0.2)
    intensity = np.where(height_mm < 0, 0.02, 1 - 0.95 * opacity) * (1 + columns / 2000)
    return rng.poisson(3000 * intensity).astype(float)


def fit_default_cylinder(silhouettes):
    return fit_axis(silhouettes, ANGLES_DEG, build_body(Sample()), NOMINAL_GEOMETRY)


def test_axis_fit_separates_the_axis_from_the_phantom_offset(rng):
    report = fit_default_cylinder([render_silhouette(angle, rng) for angle in ANGLES_DEG])
    assert report.fit.axis_column == pytest.approx(132.3, abs=0.1)
    assert report.fit.base_row == pytest.approx(176.4, abs=0.1)
    assert report.fit.pixel_mm == pytest.approx(0.1640, rel=5e-4)
    assert report.fit.tilt_deg == pytest.approx(0.8, abs=0.02)
    assert report.fit.residual < 0.02
    assert report.problem is None


def test_axis_fit_detects_a_displaced_undersized_or_missing_phantom(rng):
    displaced_silhouettes = [np.roll(render_silhouette(angle, rng), 3 * (angle > 200), 1) for angle in ANGLES_DEG]
    assert fit_default_cylinder(displaced_silhouettes).fit.residual > 0.05
    narrow_silhouettes = [render_silhouette(angle, rng, radius_mm=10) for angle in ANGLES_DEG]
    assert "mm wide" in fit_default_cylinder(narrow_silhouettes).problem
    with pytest.raises(FitError, match="outline"):
        fit_default_cylinder([np.full((256, 256), 3000.0)] * 8)


def test_dark_fit_separates_hot_pixels_from_cosmic_rays_and_leaks(rng):
    short_frames, long_frames = rng.normal(100, 5, (2, 3, 128, 128))
    long_frames[:, 5, 9] += 80
    short_frames[:, 70, 3] = long_frames[:, 70, 3] = 65535
    long_frames[1, 40, 40] += 5000
    fit = fit_dark(short_frames, long_frames, 2).fit
    assert fit.hot_pixels == ((5, 9), (70, 3))
    assert fit.bias_counts == pytest.approx(100, rel=0.02)
    assert fit.read_noise_counts == pytest.approx(5, rel=0.02)
    assert fit.residual < 3
    light_leak = np.linspace(0, 60, 128)
    assert fit_dark(short_frames, long_frames + light_leak, 2).fit.residual > 20


def test_flat_fit_ignores_the_stage_and_detects_a_shadow(rng):
    rows, columns = np.meshgrid(*2 * [np.linspace(-1, 1, 128)], indexing="ij")
    true_response = np.cos(0.4 * np.hypot(rows, columns - 0.2)) ** 4
    image = rng.poisson(8000 * true_response).astype(float)
    image[100:], image[20, 30] = 0, 10
    report = fit_flat(image, 96)
    assert np.std((report.fit.compute_response(image.shape) / true_response)[:96]) < 0.003
    assert report.fit.dead_pixels == ((20, 30),)
    assert report.problem is None
    image[50:96, 40:90] = 30
    assert fit_flat(image, 96).fit.residual > 10


def test_gain_fit_tolerates_laser_flicker_and_shutter_delay(rng):
    scene = ndimage.gaussian_filter(rng.uniform(0, 40, (160, 160)), 2)

    def render_frame(exposure_ms, gain):
        electrons = rng.poisson(scene * max(exposure_ms - 0.2, 0) * rng.normal(1, 0.003))
        return (electrons if gain == 1 else rng.gamma(electrons, gain)) / 4.2 + rng.normal(100, 8, scene.shape)

    true_gains = {1: 1, 20: 17, 200: 236}
    ramps = {
        setting: [
            FramePair(exposure_ms, render_frame(exposure_ms, gain), render_frame(exposure_ms, gain))
            for exposure_ms in np.array([200, 800, 1400, 2000]) / setting
        ]
        for setting, gain in true_gains.items()
    }
    report = fit_gain(ramps, {setting: render_frame(0, 1) for setting in true_gains}, np.ones(scene.shape, bool))
    assert report.fit.electrons_per_count == pytest.approx(4.2, rel=0.03)
    assert dict(report.fit.em_gains) == pytest.approx({20: 17, 200: 236}, rel=0.01)
    assert report.problem is None
