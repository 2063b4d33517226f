import nibabel
import numpy as np
import pytest

import tomoscope
from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import FmtSimulation
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.sample import Sample
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.reconstruction.fmt.measurements import load_measurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.simulator.fmt.scene import FmtScene
from tomoscope.workflows.acquire.api import acquire

PROFILE = load_profile("sim-mouse")


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mouse")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOMOSCOPE_HOME", str(directory))
        acquire(PROFILE, directory / "mouse.zarr", method="none", frames=2)
    return tomoscope.open_scan(directory / "mouse.zarr")


@pytest.fixture(scope="module")
def true_body():
    return FmtScene(PROFILE.simulation, PROFILE.sample, PROFILE.geometry, (512, 512)).body


def acquire_mouse(directory, projections, **simulation):
    profile = PROFILE.copy_with(simulation=PROFILE.simulation.copy_with(**simulation))
    acquire(profile, directory / "mouse.zarr", method="none", projections=projections)
    return tomoscope.open_scan(directory / "mouse.zarr")


def compute_errors_mm(scan, result):
    centres_mm = np.array([target.centre_xyz_mm for target in result.targets])
    return [np.linalg.norm(centres_mm - tube["centre_xyz_mm"], axis=1).min() for tube in scan.header.truth["targets"]]


def write_mask(path, body, shift_mm=(0, 0, 0)):
    grid = VoxelGrid.from_bounds(*body.bounds_mm, 0.5)
    affine = nibabel.affines.from_matvec(0.5 * np.eye(3), np.add(grid.origin_mm[::-1], shift_mm))
    nibabel.save(
        nibabel.Nifti1Image((body.compute_depth_mm(grid.compute_points()) > 0).T.astype(np.uint8), affine), path
    )


def test_surface_is_recovered_from_the_silhouettes(scan, true_body):
    assert scan.header.sample == Sample(shape="silhouettes", mua_per_mm=0.03, probe="ICG")
    measurements = load_measurements(scan, FmtOptions())
    assert measurements.body.tissues is None
    assert measurements.notes == ()
    assert true_body.compute_surface_distance_mm(measurements.readings.detectors_mm).max() < 0.25


def test_shape_that_contradicts_the_silhouettes_is_reported(scan):
    note = load_measurements(scan, FmtOptions(sample=Sample(diameter_mm=30, height_mm=40))).notes[0]
    assert "from the scan's silhouettes" in note
    assert note.code == "poor_fit"


def test_both_tubes_are_detected_within_a_millimetre(scan):
    result = tomoscope.reconstruct(scan)
    assert result.method == "map-pgan"
    assert len(result.targets) == 2
    assert "poor_fit" not in {note.code for note in result.notes}
    assert max(compute_errors_mm(scan, result)) < 1


@pytest.mark.parametrize(
    ("projections", "simulation", "limit_mm"),
    [(10, {}, 0.6), (3, {"seed": 150, "rig_seed": 150}, 1), (6, {"seed": 103, "autofluorescence_per_mm": 8e-5}, 1)],
    ids=["under the liver", "each too faint alone", "bright autofluorescence"],
)
def test_the_tubes_are_detected_in_hard_mice(tmp_path, projections, simulation, limit_mm):
    scan = acquire_mouse(tmp_path, projections, **simulation)
    result = tomoscope.reconstruct(scan)
    assert len(result.targets) == 2
    assert max(compute_errors_mm(scan, result)) < limit_mm


def test_autofluorescent_organs_give_no_target(tmp_path):
    assert not tomoscope.reconstruct(acquire_mouse(tmp_path, 3, seed=324, rig_seed=324, targets="none")).targets


def test_a_series_shares_one_absorption_map(scan):
    first, second = (load_measurements(scan, FmtOptions(frame=frame)).fitted_body for frame in (0, 1))
    assert first.tissues is not None
    assert first == second


def test_mask_is_registered_to_the_silhouettes(scan, true_body, tmp_path):
    write_mask(tmp_path / "mask.nii", true_body, (40, -25, 60))
    (tmp_path / "ct.yaml").write_text("volume: mask.nii\n")
    result = tomoscope.reconstruct(scan, sample=tmp_path / "ct.yaml")
    assert any("fits the silhouettes" in note for note in result.notes)
    assert max(compute_errors_mm(scan, result)) < 1


def test_scan_reconstructs_after_its_volume_file_is_deleted(cli, true_body, tmp_path):
    write_mask(tmp_path / "mask.nii.gz", true_body)
    (tmp_path / "ct.yaml").write_text("volume: {file: mask.nii.gz, turn_deg: 0}\n")
    path, sample = tmp_path / "ct.zarr", ("--sample", tmp_path / "ct.yaml")
    assert cli("acquire", "--profile", "sim-mouse", *sample, "--method", "none", "--output", path).status == 0
    (tmp_path / "mask.nii.gz").unlink()
    scan = tomoscope.open_scan(path)
    assert not scan.records("silhouette")
    assert max(compute_errors_mm(scan, tomoscope.reconstruct(scan))) < 1
    with pytest.raises(InputError, match="the scan has none"):
        tomoscope.reconstruct(scan, sample=Sample(shape="silhouettes"))


def test_geometry_errors_depend_on_rig_seed_and_not_on_seed():
    def build_geometry(**simulation):
        return FmtScene(FmtSimulation(**simulation), Sample(), PROFILE.geometry, (8, 8)).geometry

    assert build_geometry(seed=1) == build_geometry(seed=2) != build_geometry(seed=1, rig_seed=1)
    moved = build_geometry(geometry_errors={"axis_moved_mm": 0.45})
    assert moved.axis_column - build_geometry().axis_column == pytest.approx(5)
