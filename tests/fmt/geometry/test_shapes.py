import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.fmt.geometry.shape import AZIMUTHS, DIRECTIONS, Shape
from tomoscope.fmt.geometry.silhouettes import SurfaceFit, extract_outline, fit_surface

SEMI_AXES, CENTRE, TAPER = np.array([13.0, 9.0]), np.array([1.5, -1.0]), 0.008
CAMERA = CameraGeometry(pixel_mm=0.16, axis_column=126.2, base_row=230.4, tilt_deg=1.5, source_height_mm=14)


def evaluate_level_set(points):
    """Return a level set that equals 1 on the wall of a tapering elliptical trunk, 30 mm tall."""
    return np.linalg.norm((points[..., :2] - CENTRE) / SEMI_AXES, axis=-1) / (1 - TAPER * points[..., 2])


def get_wall_points(shape: Shape):
    return np.dstack([shape.contours_mm, np.broadcast_to(shape.heights_mm[:, None], shape.radii_mm.shape)])


def render_silhouette(geometry: CameraGeometry, angle_deg, displacement_mm=0.0):
    """Render the trunk's silhouette in closed form, on a stage that is wider than the image."""
    lateral_mm, height = geometry.convert_to_millimetres(*np.indices((256, 256)))
    azimuth = geometry.compute_azimuth_rad(angle_deg) + np.pi
    lateral_direction = np.array([-np.sin(azimuth), np.cos(azimuth)])
    half_width = np.linalg.norm(SEMI_AXES * lateral_direction) * (1 - TAPER * height)
    coverage = np.clip(
        0.5
        + (half_width - abs(lateral_mm - np.add(CENTRE, (displacement_mm, 0)) @ lateral_direction)) / geometry.pixel_mm,
        0,
        1,
    )
    return (1 - coverage * (height < 30)) * (height > 0)


def fit_silhouettes(images, angles, geometry=CAMERA) -> SurfaceFit:
    return fit_surface([extract_outline(image, geometry, angle) for image, angle in zip(images, angles, strict=True)])


@pytest.fixture(scope="module")
def trunk():
    radii = np.outer(1 - TAPER * np.arange(31), 1 / np.linalg.norm(DIRECTIONS / SEMI_AXES, axis=1))
    return Shape(0.0, 30.0, np.tile(CENTRE, (31, 1)), radii)


@pytest.mark.parametrize("azimuth", [0, 1, 2.5, 4, 5.9])
def test_rays_intersect_near_wall_with_correct_incidence(trunk: Shape, azimuth):
    lateral_mm, height = np.meshgrid(np.linspace(-16, 16, 90), np.linspace(-2, 32, 30))
    points, incidence_cosines = trunk.intersect_rays(azimuth, lateral_mm, height)
    is_hit = incidence_cosines > 0
    assert not is_hit[(height < 0) | (height > 30)].any()
    assert np.isnan(points[~is_hit]).all()
    np.testing.assert_allclose(evaluate_level_set(points[is_hit]), 1, atol=0.002)
    np.testing.assert_allclose(points[is_hit] @ [-np.sin(azimuth), np.cos(azimuth), 0], lateral_mm[is_hit], atol=1e-9)
    normals = np.transpose(
        [evaluate_level_set(points[is_hit] + 1e-5 * step) - evaluate_level_set(points[is_hit]) for step in np.eye(3)]
    )
    cosines = normals @ [np.cos(azimuth), np.sin(azimuth), 0] / np.linalg.norm(normals, axis=1)
    np.testing.assert_allclose(incidence_cosines[is_hit], cosines, atol=0.04)


def test_ray_intersection_respects_occlusion():
    shape = Shape(0.0, 10.0, np.zeros((2, 2)), np.tile(10 + 3 * np.cos(3 * AZIMUTHS), (2, 1)))
    lateral_mm, longitudinal_mm = np.linspace(-11, 11, 200), np.arange(14, -14, -0.02)[:, None]
    for azimuth in (0.3, 0.6, 1.2):
        azimuths = np.arctan2(lateral_mm, longitudinal_mm) + azimuth
        is_inside = np.hypot(lateral_mm, longitudinal_mm) < 10 + 3 * np.cos(3 * azimuths)
        actual = shape.intersect_rays(azimuth, lateral_mm, np.full(200, 5.0))[0] @ [np.cos(azimuth), np.sin(azimuth), 0]
        errors = abs(actual - longitudinal_mm[is_inside.argmax(0), 0])[is_inside.any(0)]
        assert np.mean(errors < 0.1) > 0.93  # the other rays are adjacent to the occluding edge


def test_depth_equals_distance_to_nearest_wall(trunk: Shape):
    points = np.random.default_rng(0).uniform((-14, -12, 1), (16, 10, 29), (300, 3))
    points = points[evaluate_level_set(points) < 0.85]
    wall_distances_mm = np.linalg.norm(points[:, None] - get_wall_points(trunk).reshape(-1, 3), axis=-1).min(1)
    expected = np.min([wall_distances_mm, points[:, 2], 30 - points[:, 2]], 0)
    np.testing.assert_allclose(trunk.compute_depth_mm(points), expected, rtol=0.1, atol=0.1)
    assert (trunk.compute_depth_mm(np.array([[20.0, 0, 10], [0, 0, -1], [0, 0, 31]])) < 0).all()


def test_disc_mapping_round_trips(trunk: Shape):
    disc = np.random.default_rng(0).uniform(-0.7, 0.7, (50, 2))
    np.testing.assert_allclose(trunk.map_to_disc(trunk.map_from_disc(disc, np.linspace(0, 30, 50))), disc, atol=1e-9)


@pytest.mark.parametrize(("view_count", "tolerance_mm"), [(5, 0.5), (8, 0.6), (15, 0.08), (36, 0.08)])
@pytest.mark.parametrize("reversed_stage", [False, True])
def test_surface_is_recovered_from_silhouettes(view_count, tolerance_mm, reversed_stage):
    geometry, angles = CAMERA.copy_with(reversed_stage=reversed_stage), np.arange(view_count) * 360 / view_count
    actual = fit_silhouettes([1000 * render_silhouette(geometry, angle) for angle in angles], angles, geometry)
    assert abs(evaluate_level_set(get_wall_points(actual.shape)) - 1).max() * 10 < tolerance_mm
    assert actual.shape.bottom_mm == pytest.approx(0, abs=0.6)
    assert actual.shape.top_mm == pytest.approx(30, abs=0.6)
    assert abs(actual.axis_offset_mm) < 0.02


def test_surface_fit_is_robust_to_image_artefacts():
    """Blur, an uneven back-light, stray light, noise, bad pixels and a rod beside the body."""
    rng, angles, (rows, columns) = np.random.default_rng(0), np.arange(15) * 24, np.indices((256, 256)) / 255
    illumination = 2000 * (1 - 0.8 * (rows - 0.5) ** 2 - 0.8 * (columns - 0.4) ** 2)
    illumination[:, 6:12] = 0
    images = rng.poisson(
        [gaussian_filter(illumination * render_silhouette(CAMERA, angle), 1.2) + 100 for angle in angles]
    ).astype(float)
    images[:, *rng.integers(0, 256, (2, 60))] = 16000
    images[:, *rng.integers(0, 256, (2, 60))] = 0
    assert (
        abs(evaluate_level_set(get_wall_points(fit_silhouettes(images, angles).shape)) - 1).max() * 10 < CAMERA.pixel_mm
    )


def test_surface_fit_excludes_limbs():
    angles, (lateral_mm, height) = np.arange(15) * 24, CAMERA.convert_to_millimetres(*np.indices((256, 256)))
    legs = [(abs(height - 8) < 2.5) & (abs(lateral_mm - 9 * np.cos(np.radians(angle))) < 9) for angle in angles]
    actual = fit_silhouettes(
        [render_silhouette(CAMERA, angle) * ~leg for angle, leg in zip(angles, legs, strict=True)], angles
    )
    assert abs(evaluate_level_set(get_wall_points(actual.shape)) - 1).max() * 10 < 1.3


def test_surface_fit_reports_axis_offset_and_motion():
    angles = np.arange(15) * 24
    miscalibrated = fit_silhouettes(
        [render_silhouette(CAMERA.copy_with(axis_column=CAMERA.axis_column + 0.7 / 0.16), angle) for angle in angles],
        angles,
    )
    assert miscalibrated.axis_offset_mm == pytest.approx(0.7, abs=0.03)
    assert miscalibrated.misfit_mm == pytest.approx(0, abs=0.03)
    assert (
        fit_silhouettes([render_silhouette(CAMERA, angle, 1.5 * (angle > 170)) for angle in angles], angles).misfit_mm
        > 0.12
    )


@pytest.mark.parametrize("view_count", [1, 4, 6])
def test_surface_fit_rejects_too_few_views(view_count):
    angles = np.arange(view_count) * 360 / view_count
    with pytest.raises(InputError, match="too few"):
        fit_silhouettes([render_silhouette(CAMERA, angle) for angle in angles], angles)


@pytest.mark.parametrize("kind", ["dark", "empty", "noise", "cropped"])
def test_outline_extraction_rejects_image_without_complete_body(kind):
    images = {
        "dark": np.zeros((256, 256)),
        "empty": np.full((256, 256), 900.0),
        "noise": np.random.default_rng(0).normal(0, 5, (256, 256)),
        "cropped": render_silhouette(CAMERA, 0)[:, :170],
    }
    with pytest.raises(InputError, match="shows no body"):
        extract_outline(images[kind], CAMERA, 0)
