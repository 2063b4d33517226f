import numpy as np
import pytest
from scipy import ndimage, special

from tomoscope.pat.quantitative import diffusion
from tomoscope.pat.quantitative.section import find_section

SPACING_MM = 0.2
Y_MM, X_MM = (np.indices((160, 160)) - 79.5) * SPACING_MM
RADIUS_MM = np.hypot(X_MM, Y_MM)


def test_diffusion_matches_the_analytic_disc():
    disc, absorption_per_mm, scattering_per_mm = RADIUS_MM < 10, 0.03, 0.9
    solver = diffusion.PlanarDiffusionSolver(disc, SPACING_MM)
    (fluence,) = solver.solve(scattering_per_mm, np.full(disc.sum(), absorption_per_mm), np.empty((0, disc.sum())))
    diffusion_mm = 1 / (3 * scattering_per_mm)
    decay_per_mm = np.sqrt(absorption_per_mm / diffusion_mm + diffusion.AXIAL_WAVENUMBER_PER_MM**2)
    surface = special.i0(10 * decay_per_mm) + 2 * diffusion_mm * decay_per_mm * special.i1(10 * decay_per_mm)
    np.testing.assert_allclose(fluence, special.i0(RADIUS_MM[disc] * decay_per_mm) / surface, rtol=0.05)


def test_section_includes_a_protrusion_and_excludes_the_background():
    body = (np.hypot(X_MM / 9, Y_MM / 7) < 1) | (np.hypot(X_MM - 9, Y_MM) < 3)
    expected = np.float32(body + 6 * (np.hypot(X_MM + 3, Y_MM - 1) < 3))  # a bright organ under faint tissue
    high_passed = expected - 0.4 * ndimage.gaussian_filter(expected, 4 / SPACING_MM, mode="constant")
    noise = np.random.default_rng(0).normal(0, 0.05, body.shape)
    section = find_section(np.float32(high_passed + 2 + 0.05 * X_MM + noise)[None], SPACING_MM)
    assert (section.body != body).sum() < 0.04 * body.sum()
    residual = ndimage.gaussian_filter(section.images[0] - expected, 5)
    assert abs(residual).max() < 0.25 * abs(high_passed - expected).max()


@pytest.mark.parametrize("centres_mm", [[(0, 0)], [(-6, -6), (-6, 6), (6, -6), (6, 6)]])
def test_separate_absorbers_are_not_detected_as_a_body(centres_mm):
    image = sum(np.hypot(X_MM - x_mm, Y_MM - y_mm) < 3 for x_mm, y_mm in centres_mm)
    noise = np.random.default_rng(0).normal(0, 0.02, image.shape)
    assert find_section(np.float32(image + noise)[None], SPACING_MM) is None
