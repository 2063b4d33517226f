"""`map-pgan` on injected mice, from camera frames. The simulator's finite elements share no solver with the method."""

import json
import subprocess
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest

import tomoscope
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.reconstruction.fmt.map_pgan import reconstruct_map_pgan
from tomoscope.reconstruction.fmt.measurements import load_measurements
from tomoscope.reconstruction.fmt.options import FmtOptions

TUMOUR = {"site": "subcutaneous", "height_mm": 26, "diameter_mm": 7, "pmol": 200}


def acquire_mouse(path, heights_mm=None, **simulation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOMOSCOPE_HOME", str(path.parent))
        return tomoscope.acquire("sim-torso", path, method="none", heights_mm=heights_mm, simulation=simulation).scan


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return acquire_mouse(tmp_path_factory.mktemp("torso") / "mouse.zarr", tumours=[TUMOUR])


@pytest.fixture(scope="module")
def result(scan):
    return tomoscope.reconstruct(scan)


def select_tumour_voxels(scan, result):
    (tumour,) = scan.header.truth["tumours"]
    points_mm = VoxelGrid(result.origin_mm, result.spacing_mm[0], result.image.shape).compute_points()
    return np.linalg.norm(points_mm - tumour["centre_xyz_mm"], axis=-1) < tumour["diameter_mm"] / 2 + 0.5


def test_tumour_14_mm_above_the_first_height_is_detected_with_three_heights(scan, result):
    (tumour,), (target,) = scan.header.truth["tumours"], result.targets
    assert np.linalg.norm(np.subtract(target.centre_xyz_mm, tumour["centre_xyz_mm"])) < 2
    assert target.pmol == pytest.approx(tumour["pmol"], rel=0.3)
    assert target.pmol_interval[0] < tumour["pmol"] < target.pmol_interval[1]
    low_mm2, high_mm2 = result.compute_total_interval(select_tumour_voxels(scan, result))
    assert low_mm2 < tumour["amount_mm2"] < high_mm2


def test_tumour_14_mm_above_a_single_height_is_not_measured(tmp_path):
    scan = acquire_mouse(tmp_path / "mouse.zarr", [12], tumours=[TUMOUR])
    result = tomoscope.reconstruct(scan)
    assert result.targets == ()
    assert not result.measured[select_tumour_voxels(scan, result)].any()
    assert result.measured[np.abs(result.axes_mm()[0] - 12) < 7].all()


@pytest.mark.parametrize("heights_mm", [[20], [12, 20, 28]])
def test_glowing_kidneys_are_not_reported_as_tumours(tmp_path, heights_mm):
    result = tomoscope.reconstruct(acquire_mouse(tmp_path / "mouse.zarr", heights_mm, dose="renal", tumours="none"))
    assert result.targets == ()
    assert result.image.max() > 3 * np.median(result.image[result.body])


def test_image_is_proportional_to_the_dye(scan, result):
    measurements = load_measurements(scan, FmtOptions())
    readings = replace(measurements.readings, fluorescence=1e-3 * measurements.readings.fluorescence)
    scaled = reconstruct_map_pgan(replace(measurements, readings=readings), FmtOptions())
    np.testing.assert_allclose(1e3 * scaled.image, result.image, atol=1e-3 * result.image.max())


def test_classical_image_is_the_bayesian_one_with_a_similar_total(result):
    assert result.classical.method == "bayes"
    totals = [image[result.measured].sum() for image in (result.classical.image, result.image)]
    assert totals[0] == pytest.approx(totals[1], rel=0.3)


def test_labels_give_amounts_by_organ_that_survive_storage(scan, tmp_path):
    body = load_measurements(scan, FmtOptions()).body
    grid = VoxelGrid.from_bounds(*body.bounds_mm, 0.5)
    points_mm = grid.compute_points()
    labels = (body.compute_depth_mm(points_mm) > 0).astype(np.uint8)
    labels[(body.compute_depth_mm(points_mm) > 4) & (np.abs(points_mm[..., 2] - 20) < 3)] = 2
    labels[(body.compute_depth_mm(points_mm) > 3) & (points_mm[..., 2] > 40)] = 7
    affine = nibabel.affines.from_matvec(0.5 * np.eye(3), grid.origin_mm[::-1])
    nibabel.save(nibabel.Nifti1Image(labels.T, affine), tmp_path / "labels.nii")
    sample = tomoscope.Sample(volume={"file": tmp_path / "labels.nii", "turn_deg": 0})
    tomoscope.reconstruct_and_store(scan.path, tmp_path / "copy.zarr", sample=sample)
    stored = tomoscope.load_result(tmp_path / "copy.zarr")
    _, measured_organ, unmeasured_organ = stored.organs
    assert measured_organ.volume_mm3 == pytest.approx(np.sum(labels == 2) * 0.5**3, rel=0.05)
    expected_mm2 = stored.image[stored.labels == 2].sum() * np.prod(stored.spacing_mm)
    assert measured_organ.amount_mm2 == pytest.approx(expected_mm2, rel=1e-4)
    assert measured_organ.pmol_interval[0] < measured_organ.pmol < measured_organ.pmol_interval[1]
    assert unmeasured_organ.label == 7
    assert unmeasured_organ.amount_mm2 is None


@pytest.mark.parametrize(
    ("options", "minima"),
    [("--dose renal --heights 3", {"correlation": 0.92}), ("--dose tubes --projections 3", {"found": 1})],
)
def test_atlas_mice_meet_the_external_scorers_limits(shared, options, minima):
    command = [sys.executable, shared / "score/atlas.py", shared / "data/fmt/atlas", *options.split()]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    assert summary["methods"] == ["map-pgan"]
    for name, minimum in minima.items():
        assert summary[name] >= minimum
