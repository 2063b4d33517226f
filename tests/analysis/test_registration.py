"""Registration of voxelised synthetic mice, whose change of pose is known."""

from dataclasses import replace

import numpy as np
import pytest

from tomoscope.analysis.registration import MAX_RESIDUAL_MM, BodyOutline, register_bodies
from tomoscope.analysis.roi_builders import transform_roi
from tomoscope.analysis.rois import Roi, compute_roi_mask
from tomoscope.core.result import Result
from tomoscope.fmt.geometry.registration import Placement
from tomoscope.fmt.mouse.anatomy import sample_anatomy
from tomoscope.fmt.mouse.pose import PoseChange

Z_MM, Y_MM, X_MM = np.meshgrid(*(np.arange(*limits, 0.8) for limits in ((22, 66), (-22, 22), (-22, 22))), indexing="ij")
POINTS_MM = np.stack([X_MM, Y_MM, Z_MM], -1)


def voxelise_shape(shape):
    body = shape.compute_depth_mm(POINTS_MM.reshape(-1, 3)).reshape(Z_MM.shape) > 0
    return Result(body.astype("f4"), (22, -22, -22), (0.8,) * 3, "l2", "1/mm", body=body)


def register_poses(seed, rotation_deg):
    rng = np.random.default_rng(seed)
    anatomy = sample_anatomy(rng, 45, (42,))
    pose = PoseChange.from_rng(rng, 45)
    pose = replace(pose, placement=Placement(rotation_deg, pose.placement.shift_mm))
    source_result, target_result = voxelise_shape(anatomy.shape), voxelise_shape(pose.transform_shape(anatomy.shape))
    transform = register_bodies(BodyOutline.from_result(source_result), BodyOutline.from_result(target_result))
    return anatomy, pose, source_result, target_result, transform


@pytest.mark.parametrize(("seed", "rotation_deg"), [(0, 25), (1, -100), (2, 175)])
def test_tumour_is_registered_at_any_rotation(seed, rotation_deg):
    anatomy, pose, _, _, transform = register_poses(seed, rotation_deg)
    centre_mm = anatomy.subcutaneous_tumours[0].centre_mm
    assert np.linalg.norm(transform.map_points(centre_mm) - pose.transform_points(centre_mm)) < 1
    assert transform.residual_mm < MAX_RESIDUAL_MM / 3


def test_every_roi_shape_covers_the_same_tissue_after_a_rotation():
    _, pose, source_result, target_result, transform = register_poses(3, 60)
    triangle_mm = np.array([(-4, -5), (7, -2), (0, 6)])
    rois = [
        Roi(name="box", shape="box", centre_mm=(3, 1, 44), size_mm=(10, 4, 8)),
        Roi(name="xy", shape="polygon", vertices_mm=triangle_mm.tolist(), range_mm=(40, 48)),
        Roi(name="xz", shape="polygon", plane="xz", vertices_mm=np.add(triangle_mm, (0, 44)).tolist()),
        Roi(name="yz", shape="polygon", plane="yz", vertices_mm=np.add(triangle_mm, (0, 44)).tolist(), range_mm=(0, 5)),
    ]
    for roi in rois:
        expected_mm = pose.transform_points(POINTS_MM[compute_roi_mask(source_result, roi)])
        actual_mm = POINTS_MM[compute_roi_mask(target_result, transform_roi(roi, transform, 44))]
        assert actual_mm.mean(0) == pytest.approx(expected_mm.mean(0), abs=0.6), roi.name
        assert np.cov(actual_mm.T) == pytest.approx(np.cov(expected_mm.T), rel=0.2, abs=1.2), roi.name


def test_cylinder_is_not_rotated():
    bodies = [np.hypot(X_MM - offset_mm, Y_MM) < 15 for offset_mm in (0, 0.3)]
    outlines = (
        BodyOutline.from_result(Result(body, (22, -22, -22), (0.8,) * 3, "l2", "1/mm", body=body)) for body in bodies
    )
    transformed_mm = register_bodies(*outlines).map_points(np.array([10.0, 0, 40]))
    assert transformed_mm == pytest.approx([10.3, 0, 40], abs=0.3)
