import numpy as np
import pytest
from scipy.special import ive, kve

from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.phantoms import build_paper_optodes
from tomoscope.fmt.geometry.grid import VoxelGrid


def build_wall_points(azimuths_deg, z, radius=15.0):
    azimuths_deg, z = np.broadcast_arrays(np.radians(azimuths_deg), z)
    return np.c_[radius * np.cos(azimuths_deg), radius * np.sin(azimuths_deg), z]


def evaluate_bessel_series(body, radius, angle, z, source_z):
    """Sum the textbook double series with scipy's Bessel functions. A sign-change scan locates the axial roots."""
    optics, wall_radius, height = body.optics, body.radius_mm, body.height_mm
    extrapolation_mm, source_radius_mm, m = optics.extrapolation_mm, wall_radius - optics.transport_mm, np.arange(70)
    wavenumbers = np.linspace(1e-6, 3, 300_001)
    root_condition = (1 - (wavenumbers * extrapolation_mm) ** 2) * np.sin(
        wavenumbers * height
    ) + 2 * wavenumbers * extrapolation_mm * np.cos(wavenumbers * height)
    fluence = 0
    for k in wavenumbers[:-1][np.diff(np.sign(root_condition)) != 0]:
        heights = np.r_[z, source_z, (np.arange(4000) + 0.5) * height / 4000]
        mode = np.sin(k * heights) + k * extrapolation_mm * np.cos(k * heights)
        kappa = np.sqrt(k**2 + optics.mua_per_mm / optics.diffusion_mm)
        x = kappa * wall_radius
        k_term = kve(m, x) - extrapolation_mm * kappa * (kve(m - 1, x) + kve(m + 1, x)) / 2
        i_term = ive(m, x) + extrapolation_mm * kappa * (ive(m - 1, x) + ive(m + 1, x)) / 2
        radial = ive(m, kappa * radius) * kve(m, kappa * source_radius_mm) * np.exp(kappa * (radius - source_radius_mm))
        radial -= (
            ive(m, kappa * radius)
            * k_term
            * (ive(m, kappa * source_radius_mm) / i_term)
            * np.exp(kappa * (radius + source_radius_mm) - 2 * x)
        )
        fluence += (
            mode[0] * mode[1] / (np.mean(mode[2:] ** 2) * height) * (np.where(m, 2, 1) * np.cos(m * angle)) @ radial
        )
    return fluence / (2 * np.pi * optics.diffusion_mm)


def test_boundary_coefficient_matches_published_value():
    optics = Optics(0.002, 1, 1.37)
    assert optics.extrapolation_mm / (2 * optics.diffusion_mm) == pytest.approx(2.76, abs=0.005)
    assert Optics(0.002, 1, 1).extrapolation_mm == pytest.approx(2 * optics.diffusion_mm)


@pytest.mark.parametrize("mua", [0.002, 0.03])
def test_fields_match_the_bessel_series(mua):
    body = Cylinder(30, 15, Optics(mua, 1, 1.37))
    grid = VoxelGrid((2.5, -7.5, -7.5), 5.0, (3, 4, 4))
    expected = [
        evaluate_bessel_series(body, np.hypot(x, y), np.arctan2(y, x), z, 6)
        for x, y, z in grid.compute_points()[:, 1::2, ::3].reshape(-1, 3)
    ]
    np.testing.assert_allclose(
        body.compute_fields(build_wall_points(0, [6.0]), grid)[0, :, 1::2, ::3].ravel(), expected, rtol=0.01
    )


def test_wide_cylinder_matches_half_space_near_source():
    """The closed form for a Robin plane: the source, its mirror image, and an exponential line of sinks."""
    optics = Optics(0.03, 1, 1.37)
    grid = VoxelGrid((41.0, -2.0, 32.0), 2.0, (3, 3, 3))
    points, extrapolation_mm, source_x = (
        grid.compute_points().reshape(-1, 1, 3),
        optics.extrapolation_mm,
        40 - optics.transport_mm,
    )

    def compute_free_space_fluence(x):
        distance = np.linalg.norm(points - np.stack(np.broadcast_arrays(x, 0, 40), -1), axis=-1)
        return np.exp(-np.sqrt(optics.mua_per_mm / optics.diffusion_mm) * distance) / (
            4 * np.pi * optics.diffusion_mm * distance
        )

    sink_depths = (np.arange(4000) + 0.5) * 0.005
    sinks = (
        2
        / extrapolation_mm
        * compute_free_space_fluence(80 - source_x + sink_depths)
        @ np.exp(-sink_depths / extrapolation_mm)
        * 0.005
    )
    expected = (compute_free_space_fluence(source_x) + compute_free_space_fluence(80 - source_x))[:, 0] - sinks
    actual = Cylinder(80, 80, optics).compute_fields(build_wall_points(0, [40.0], 40), grid).ravel()
    np.testing.assert_allclose(actual, expected, rtol=0.03)


def test_series_has_no_ringing_at_optode_radius():
    """The excitation is smooth in azimuth, and matches the series extrapolated from radii where it converges."""
    body, azimuths_deg = Cylinder(30, 15, Optics(0.03, 1, 1.37)), np.arange(60, 301, 2.0)
    excitation = body.compute_excitation(build_wall_points(0 * azimuths_deg, 7.5), build_wall_points(azimuths_deg, 7.5))
    assert np.abs(np.diff(np.log(excitation), 3)).max() < 0.004
    radii = np.array([9.5, 10, 10.5, 11, 11.5])
    for angle, actual in ((120, excitation[30]), (180, excitation[60])):
        log_fluences = np.log([evaluate_bessel_series(body, r, np.radians(angle), 7.5, 7.5) for r in radii])
        assert actual == pytest.approx(np.exp(np.polyval(np.polyfit(radii, log_fluences, 3), 15 - 1 / 1.03)), rel=0.06)


@pytest.mark.parametrize(("name", "mua"), [("paper/case1-p3", 0.002), ("tissue/00-p6", 0.03)])
def test_excitation_matches_photon_monte_carlo(shared, name, mua):
    table = np.loadtxt(shared / f"data/fmt/{name}.csv", delimiter=",", skiprows=1)
    ratio = table[:, 6] / Cylinder(30, 15, Optics(mua, 1, 1.37)).compute_excitation(table[:, :3], table[:, 3:6])
    np.testing.assert_allclose(ratio, np.median(ratio), rtol=0.035)


def test_excitation_is_reciprocal():
    body, (sources, detectors) = Cylinder(30, 15, Optics(0.01, 0.8, 1.4)), build_paper_optodes(3)
    np.testing.assert_allclose(
        body.compute_excitation(sources, detectors), body.compute_excitation(detectors, sources), rtol=1e-5
    )
