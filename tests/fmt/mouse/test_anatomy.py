import numpy as np
import pytest

from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.mouse.anatomy import ORGAN_LABELS, sample_anatomy
from tomoscope.fmt.mouse.biodistribution import COMPARTMENTS, sample_uptake
from tomoscope.fmt.mouse.lesions import sample_ellipsoid

# Mean volumes in Rosenhain et al., Scientific Data 5:180294 (2018).
PUBLISHED_VOLUMES_MM3 = {"heart": 205, "liver": 1236, "intestine": 2230, "left kidney": 157, "bladder": 63}


def test_mean_organ_volumes_match_published_values():
    volumes_mm3 = []
    for seed in range(12):
        anatomy = sample_anatomy(np.random.default_rng(seed), kidney_height_mm=30)
        points_mm = VoxelGrid.from_bounds(*anatomy.shape.bounds_mm, 1.0).compute_points().reshape(-1, 3)
        volumes_mm3.append(np.bincount(anatomy.compute_labels(points_mm), minlength=len(ORGAN_LABELS) + 1))
    for name, expected_mm3 in PUBLISHED_VOLUMES_MM3.items():
        assert np.mean(volumes_mm3, 0)[ORGAN_LABELS[name]] == pytest.approx(expected_mm3, rel=0.3), name


@pytest.mark.parametrize("seed", range(4))
def test_skin_covers_a_subcutaneous_tumour(seed):
    anatomy = sample_anatomy(np.random.default_rng(seed), 30, tumour_heights_mm=(28.0,))
    (tumour,) = anatomy.subcutaneous_tumours
    points_mm = VoxelGrid.from_bounds(tumour.centre_mm - 7, tumour.centre_mm + 7, 0.5).compute_points().reshape(-1, 3)
    in_tumour_mm = points_mm[tumour.compute_fraction(points_mm, 0.5) == 1]
    assert np.mean(anatomy.shape.compute_depth_mm(in_tumour_mm) > 0) > 0.95
    assert (anatomy.trunk.compute_depth_mm(in_tumour_mm) < 0).any()


def test_lesion_fraction_integrates_to_its_volume():
    lesion = sample_ellipsoid(np.random.default_rng(0), np.zeros(3), 5.0)
    points_mm = VoxelGrid.from_bounds(np.full(3, -5), np.full(3, 5), 0.5).compute_points().reshape(-1, 3)
    assert lesion.compute_fraction(points_mm, 0.5).sum() * 0.5**3 == pytest.approx(np.pi / 6 * 5**3, rel=0.03)


@pytest.mark.parametrize(
    ("clearance", "organ", "other_organ"), [("renal", "left kidney", "liver"), ("hepatic", "liver", "left kidney")]
)
def test_clearance_route_sets_the_brightest_organ(clearance, organ, other_organ):
    uptake = dict(zip(COMPARTMENTS, np.median(sample_uptake(np.random.default_rng(0), clearance, 200), 0), strict=True))
    assert uptake[organ] > 3 * uptake[other_organ]
