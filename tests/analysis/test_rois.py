import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from tomoscope.analysis.roi_builders import create_freehand_roi, create_label_roi, create_target_roi
from tomoscope.analysis.rois import Roi, RoiSet, compute_roi_mask, compute_roi_statistics
from tomoscope.core.errors import InputError
from tomoscope.core.result import Result, Target

CENTRE_MM, SIGMA_MM = (3.0, -2.0, 6.0), 1.0
WHOLE_IMAGE = Roi(name="whole", shape="everything")


def make_gaussian_volume(**fields):
    """A (60, 80, 80) volume that spans 0 to 12 mm in z, and -8 to 8 mm in y and x."""
    z, y, x = np.ogrid[0.1:12:0.2, -7.9:8:0.2, -7.9:8:0.2]
    squared_radius = (x - CENTRE_MM[0]) ** 2 + (y - CENTRE_MM[1]) ** 2 + (z - CENTRE_MM[2]) ** 2
    image = np.exp(-squared_radius / (2 * SIGMA_MM**2))
    return Result(image.astype("f4"), (0.1, -7.9, -7.9), (0.2,) * 3, "l2", "1/mm", **fields)


def make_lower_half_mask():
    lower_half = np.zeros((60, 80, 80), bool)
    lower_half[:30] = True
    return lower_half


def test_gaussian_statistics_match_the_closed_form():
    whole_image, half_maximum = compute_roi_statistics(
        make_gaussian_volume(), [WHOLE_IMAGE, Roi(name="half", shape="everything", level=0.5)]
    )
    assert whole_image.total == pytest.approx((2 * np.pi) ** 1.5 * SIGMA_MM**3, rel=1e-3)
    assert whole_image.centroid_mm == pytest.approx(CENTRE_MM, abs=1e-3)
    assert whole_image.total_unit == "mm^2"
    assert whole_image.volume_unit == "mm^3"
    assert half_maximum.volume == pytest.approx(4 / 3 * np.pi * (2 * np.log(2)) ** 1.5, rel=0.06)


@pytest.mark.parametrize(
    ("fields", "expected_mm3"),
    [
        ({"shape": "ellipsoid", "size_mm": (6, 4, 8)}, np.pi / 6 * 192),
        ({"shape": "box", "size_mm": (6, 4, 8)}, 192),
        ({"shape": "cylinder", "size_mm": (6, 4, 8)}, np.pi / 4 * 192),
        ({"shape": "ellipsoid", "size_mm": (6, 4), "centre_mm": CENTRE_MM[:2]}, np.pi / 4 * 24 * 12),
        ({"shape": "polygon", "vertices_mm": ((0, 0), (6, 0), (0, 4))}, 12 * 12),
        ({"shape": "box", "size_mm": (1000, 1000, 1000)}, 16 * 16 * 12),
    ],
)
def test_shape_volumes_match_the_closed_form(fields, expected_mm3):
    (roi_statistics,) = compute_roi_statistics(
        make_gaussian_volume(), [Roi(name="a", **{"centre_mm": CENTRE_MM} | fields)]
    )
    assert roi_statistics.volume == pytest.approx(expected_mm3, rel=0.02)
    assert roi_statistics.measured_fraction == 1


def test_background_mean_is_subtracted_in_a_2d_image():
    image = np.full((20, 30), 2, "f4")
    image[5, 25] = 12
    spot, background = compute_roi_statistics(
        Result(image, (-9.5, -14.5), (1, 1), "ubp", "counts"),
        [
            Roi(name="spot", shape="box", centre_mm=(10.5, -4.5, 99), size_mm=(4, 4, 1), level=5),
            Roi(name="background", centre_mm=(-8, 3), size_mm=(5, 5), background=True),
        ],
    )
    assert spot.voxels == 1
    assert spot.maximum == 12
    assert spot.net_mean == 10
    assert spot.centroid_mm == (10.5, -4.5)
    assert background.mean == 2
    assert background.net_mean is None
    assert background.total_unit == "counts mm^2"


def test_roi_with_no_voxel_above_its_level_has_a_total_of_zero():
    (roi_statistics,) = compute_roi_statistics(make_gaussian_volume(), [WHOLE_IMAGE.copy_with(level=5)], pmol_per_mm2=2)
    assert roi_statistics.total == 0
    assert roi_statistics.pmol == 0
    assert roi_statistics.mean is None


@pytest.mark.parametrize(
    ("centre_mm", "mask_field"),
    [((80, 0, 6), None), ((0, 0, 13), None), ((0, 0, 9), "measured"), ((0, 0, 7), "measured"), ((0, 0, 9), "body")],
)
def test_roi_outside_the_measured_region_has_no_values(centre_mm, mask_field):
    result = make_gaussian_volume(**({mask_field: make_lower_half_mask()} if mask_field else {}))
    roi = Roi(name="outside", centre_mm=centre_mm, size_mm=(4, 4, 4), background=True)
    outside_statistics, whole_image = compute_roi_statistics(result, [roi, WHOLE_IMAGE], pmol_per_mm2=2)
    assert not outside_statistics.is_measured
    for name in ("total", "pmol", "volume", "mean", "maximum", "centroid_mm"):
        assert getattr(outside_statistics, name) is None, name
    assert whole_image.net_mean is None
    assert not compute_roi_mask(result, roi).any()


def test_partly_measured_roi_reports_its_fraction():
    result = make_gaussian_volume(measured=make_lower_half_mask())
    rois = [
        Roi(name="box", shape="box", centre_mm=(0, 0, 5), size_mm=(4, 4, 4)),
        Roi(name="all slices", shape="box", centre_mm=(0, 0), size_mm=(4, 4)),
    ]
    box, all_slices = compute_roi_statistics(result, rois)
    assert box.measured_fraction == pytest.approx(0.75)
    assert box.volume == pytest.approx(48)
    assert all_slices.measured_fraction == 1
    assert all_slices.volume == pytest.approx(96)


def test_body_limits_the_roi_and_targets_calibrate_picomoles():
    body = make_lower_half_mask()
    target = Target(centre_xyz_mm=CENTRE_MM, diameter_mm=2, amount_mm2=2, pmol=10)
    result = make_gaussian_volume(body=body, targets=(target,))
    (roi_statistics,) = compute_roi_statistics(result, [WHOLE_IMAGE])
    assert np.array_equal(compute_roi_mask(result, WHOLE_IMAGE), body)
    assert roi_statistics.pmol == pytest.approx(5 * (2 * np.pi) ** 1.5 / 2, rel=1e-3)


def test_memory_does_not_grow_with_the_roi_count():
    result = make_gaussian_volume()
    rois = [Roi(name=str(index), centre_mm=CENTRE_MM, size_mm=(3, 3, 3), background=index % 2) for index in range(300)]
    tracemalloc.start()
    try:
        compute_roi_statistics(result, rois)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * result.image.size


@pytest.mark.parametrize(
    ("rois", "expected_message"),
    [([{"name": "a", "centre_mm": [0, 0]}], "size_mm"), ([{"name": "a", "shape": "everything"}] * 2, "two ROIs")],
)
def test_invalid_rois_are_rejected(rois, expected_message):
    with pytest.raises(InputError, match=expected_message):
        RoiSet.parse({"rois": rois})


@pytest.mark.parametrize(("plane", "expected_centroid_mm"), [("xy", (2, 2, 3)), ("xz", (2, 3, 2)), ("yz", (3, 2, 2))])
def test_freehand_outline_is_extruded_along_its_normal(plane, expected_centroid_mm):
    angles_rad = np.linspace(0, 2 * np.pi, 5000)
    roi = create_freehand_roi("circle", 2 + 1.5 * np.c_[np.cos(angles_rad), np.sin(angles_rad)], plane, (2, 4))
    volume = make_gaussian_volume()
    (roi_statistics,) = compute_roi_statistics(replace(volume, image=np.ones_like(volume.image)), [roi])
    assert roi_statistics.volume == pytest.approx(2 * np.pi * 1.5**2, rel=0.03)
    assert roi_statistics.centroid_mm == pytest.approx(expected_centroid_mm, abs=0.02)


def test_rois_are_created_from_a_target_and_a_label():
    target = Target(centre_xyz_mm=CENTRE_MM, diameter_mm=4, amount_mm2=1)
    result = make_gaussian_volume(targets=(target,), labels=7 * make_lower_half_mask())
    rois = [create_target_roi(result, 0), create_label_roi(7), create_label_roi(8)]
    sphere, label, absent_statistics = compute_roi_statistics(result, rois)
    assert sphere.total == pytest.approx((2 * np.pi) ** 1.5, rel=0.01)
    assert label.total == pytest.approx((2 * np.pi) ** 1.5 / 2, rel=0.01)
    assert not absent_statistics.is_measured
    with pytest.raises(InputError, match="has 1 targets"):
        create_target_roi(result, 1)


def test_saturation_roi_reports_the_fraction_that_has_a_value():
    image = np.full((10, 10), np.nan, "f4")
    image[:2] = 0.8
    result = Result(image, (0, 0), (1, 1), "ubp", "fraction", quantity="oxygen_saturation", component="sO2")
    result = replace(result, measured=np.isfinite(image))
    rois = [
        Roi(name="box", shape="box", centre_mm=(4.5, 4.5), size_mm=(10, 10)),
        Roi(name="gap", centre_mm=(5, 7), size_mm=(3, 3)),
    ]
    box, gap = compute_roi_statistics(result, rois)
    assert (box.mean, box.measured_fraction) == pytest.approx((0.8, 0.2))
    assert (gap.mean, gap.measured_fraction) == (None, 0)
    body_statistics, _ = compute_roi_statistics(replace(result, body=np.ones((10, 10), bool)), rois)
    assert (body_statistics.mean, body_statistics.measured_fraction) == (None, 0.2)


def test_roi_in_a_pat_volume_skips_the_slices_that_were_not_measured():
    image = np.arange(4, dtype="f4")[:, None, None] * np.ones((8, 8), "f4")
    result = Result(image, (10, 0, 0), (2, 0.5, 0.5), "ubp", "counts", measured=image != 1)
    (roi_statistics,) = compute_roi_statistics(
        result, [Roi(name="a", shape="box", centre_mm=(1.75, 1.75, 14), size_mm=(2, 2, 6))]
    )
    assert (roi_statistics.mean, roi_statistics.volume, roi_statistics.measured_fraction) == pytest.approx(
        (2.5, 16, 2 / 3)
    )
