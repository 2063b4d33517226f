import json

import numpy as np
import pytest
import tifffile

from tomoscope import InputError, ScanError, acquire, import_scan, open_scan, reconstruct
from tomoscope.acquisition.status import Listener
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.sample import Sample
from tomoscope.reconstruction.fmt.measurements import load_measurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.storage.calibrations import list_calibration_statuses, load_current_calibration
from tomoscope.storage.results import list_results
from tomoscope.workflows.calibrate import Unattended, run_routine, save
from tomoscope.workflows.live import Session

DYES = ("ICG", "Cy5.5")
HEIGHTS_MM = (8.0, 22.0)
TALL_CYLINDER = Sample(diameter_mm=24, height_mm=30, mua_per_mm=0.01)


def load_binned_profile(name, **changes):
    """Return a bundled profile at 128 x 128 pixels."""
    profile = load_profile(name)
    factor, geometry = 4 // profile.camera.binning, profile.geometry
    geometry = geometry.copy_with(
        pixel_mm=geometry.pixel_mm * factor, axis_column=63.5, base_row=(geometry.base_row + 0.5) / factor - 0.5
    )
    return profile.copy_with(camera=profile.camera.copy_with(binning=4), geometry=geometry, **changes)


def acquire_tall_cylinder(path, **arguments):
    targets = [{"centre_xyz_mm": (4, 2, 8)}, {"centre_xyz_mm": (-3, -4, 22)}]
    simulation = {"dose": None, "uptake_s": None, "half_life_s": None, "targets": targets}
    arguments |= {"heights_mm": HEIGHTS_MM, "projections": 3, "method": "none", "simulation": simulation}
    return acquire(load_binned_profile("sim-torso"), path, sample=TALL_CYLINDER, **arguments).scan


def export_stacks(scan, directory, **layout):
    """Write the scan's frames as dark-subtracted TIFF stacks with the settings of an exposure of 1 ms, and a layout."""
    for channel in ("excitation", "fluorescence"):
        dark_means = {
            (record.exposure_ms, record.em_gain): scan.read(f"{channel}_dark", index).mean()
            for index, record in enumerate(scan.records(f"{channel}_dark"))
        }
        frames = [
            (scan.read(channel, index) - dark_means[record.exposure_ms, record.em_gain])
            / record.exposure_ms
            / record.em_gain
            for index, record in enumerate(scan.records(channel))
        ]
        tifffile.imwrite(directory / f"{channel}.tif", np.array(frames, np.float32), photometric="minisblack")
        layout[channel] = {"exposure_ms": 1, "transmission": scan.records(channel)[0].transmission}
    layout |= {"geometry": dict(scan.header.geometry), "angles_deg": [0, 120, 240], "dark_counts": 0}
    (directory / "layout.yaml").write_text(json.dumps(layout))
    return open_scan(
        import_scan(directory, directory / "imported.zarr", layout=directory / "layout.yaml", sample=scan.header.sample)
    )


def assert_targets_at_both_heights(scan):
    result = reconstruct(scan)
    assert result.options["projections"] == 3
    targets = sorted(result.targets, key=lambda target: target.centre_xyz_mm[2])
    np.testing.assert_allclose([target.centre_xyz_mm for target in targets], [(4, 2, 8), (-3, -4, 22)], atol=0.7)
    assert [target.amount_mm2 for target in targets] == pytest.approx([0.0141] * 2, rel=0.12)


def test_interrupted_scan_of_two_heights_resumes_imports_and_finds_both_targets(tmp_path):
    path, sessions = tmp_path / "scan.zarr", []
    listener = Listener(progress=lambda progress: progress.done == 7 and sessions[0].stop())
    with pytest.raises(ScanError, match="7 of 12 frames"):
        acquire_tall_cylinder(path, listener=listener, on_connect=sessions.append)
    assert "Only 3 of the 6 planned" in " ".join(load_measurements(open_scan(path), FmtOptions()).notes)
    scan = acquire(output=path, resume=True, method="none").scan
    for channel in ("excitation", "fluorescence"):
        coordinates = [(record.height_mm, record.projection) for record in scan.records(channel)]
        assert coordinates == [(height_mm, index) for height_mm in HEIGHTS_MM for index in range(3)]
    assert scan.records("excitation")[-1].time_s < scan.records("fluorescence")[-1].time_s
    assert_targets_at_both_heights(scan)
    assert_targets_at_both_heights(
        export_stacks(scan, tmp_path, heights_mm=HEIGHTS_MM, axes=["heights", "projections"])
    )


def test_projections_count_the_angles_at_each_height_of_a_tilted_mouse(tmp_path):
    profile = load_binned_profile("sim-torso")
    scan = acquire(profile, tmp_path / "scan.zarr", method="none", simulation={"pose_seed": 4}).scan
    assert load_measurements(scan, FmtOptions()).projection_count == 6
    measurements = load_measurements(scan, FmtOptions(projections=3))
    sources_mm = np.unique(measurements.readings.sources_mm, axis=0)
    assert measurements.projection_count == 3
    assert sorted(sources_mm[:, 2]) == [12] * 3 + [20] * 3 + [28] * 3


def test_rig_without_linear_stage_accepts_only_its_fixed_height(cli, tmp_path):
    command_result = cli("acquire", tmp_path / "refused.zarr", "--height-mm", "7.5", "--height-mm", "10")
    assert command_result.status == 2
    assert "no linear_stage" in command_result.err
    profile = load_binned_profile("sim-fmt")
    assert acquire(profile, tmp_path / "scan.zarr", heights_mm=[7.5], projections=1, method="none").scan.complete


def test_height_above_a_cylinder_is_rejected_before_the_scan(tmp_path):
    with pytest.raises(InputError, match="would miss the sample"):
        acquire("sim-torso", tmp_path / "scan.zarr", sample=TALL_CYLINDER, heights_mm=["10:40:10"])
    assert not (tmp_path / "scan.zarr").exists()


def compute_amount_mm2(scan, dye):
    result = reconstruct(scan, dye=dye)
    return result.image.sum() * np.prod(result.spacing_mm)


def test_two_dyes_with_20_percent_crosstalk_match_single_dye_scans_within_5_percent(tmp_path):
    profile = load_binned_profile("sim-dyes")
    acquisition = acquire(profile, tmp_path / "both.zarr")
    results = [stored.load() for stored in acquisition.stored_results]
    imported_scan = export_stacks(
        acquisition.scan,
        tmp_path,
        dyes=DYES,
        axes=["projections", "dyes"],
        crosstalk={"ICG": {"Cy5.5": 0.2}, "Cy5.5": {"ICG": 0.2}},
    )
    for dye, result in zip(DYES, results, strict=True):
        simulation = {"dyes": {dye: profile.simulation.dyes[dye]}}
        single_dye_acquisition = acquire(profile, tmp_path / f"{dye}.zarr", dyes=[dye.lower()], simulation=simulation)
        (target,), (expected,) = result.targets, single_dye_acquisition.result.targets
        assert target.pmol == pytest.approx(expected.pmol, rel=0.05)
        assert target.centre_xyz_mm == pytest.approx(expected.centre_xyz_mm, abs=0.3)
        assert compute_amount_mm2(imported_scan, dye) == pytest.approx(
            compute_amount_mm2(single_dye_acquisition.scan, dye), rel=0.05
        )

    assert tuple(result.component for result in results) == DYES
    imported_scan.header = imported_scan.header.copy_with(calibration=None)
    assert compute_amount_mm2(imported_scan, "ICG") > 1.3 * results[0].targets[0].amount_mm2
    assert "calibration_due" in [note.code for note in load_measurements(imported_scan, FmtOptions()).notes]
    with pytest.raises(InputError, match=r"no dye 'Cy7': choose from ICG, Cy5\.5"):
        reconstruct(imported_scan, dye="Cy7")


def test_crosstalk_routine_measures_each_direction_and_expires_with_a_dye_filter():
    profile = load_binned_profile("sim-dyes")
    simulation = profile.simulation.copy_with(
        crosstalk={"ICG": 0.05, "Cy5.5": 0.3}, camera_errors={"bleed_through": 3e-5}
    )
    with Session(profile.copy_with(simulation=simulation), realtime=False) as session:
        save(session, run_routine(session, "crosstalk", None, Unattended()))
    crosstalk = load_current_calibration(profile).crosstalk
    np.testing.assert_allclose(crosstalk.build_mixing_matrix(DYES), [[1, 0.3], [0.05, 1]], atol=0.005)
    assert crosstalk.bleeds["Cy5.5"].ratio == pytest.approx(3e-5 / 0.9, rel=0.1)

    filters = {"excitation": {"slot": 3}, "fluorescence": {"slot": 5}}
    modified_profile = profile.copy_with(
        dyes=profile.dyes | {"Cy5.5": profile.dyes["Cy5.5"].copy_with(filters=filters)}
    )
    assert load_current_calibration(modified_profile).crosstalk is None
    assert {status.name: status.state for status in list_calibration_statuses(modified_profile)}[
        "crosstalk"
    ] == "mismatched"


def test_picomoles_need_a_named_probe(tmp_path):
    scan = acquire(load_binned_profile("sim-fmt"), tmp_path / "scan.zarr", method="none").scan
    assert sum(target.pmol for target in reconstruct(scan).targets) == pytest.approx(42.4, rel=0.1)
    assert {target.pmol for target in reconstruct(scan, "l0", sample=Sample(probe="")).targets} == {None}


def test_underestimated_diameter_is_detected_from_the_illuminated_width(tmp_path):
    profile, sample = load_binned_profile("sim-fmt"), Sample(diameter_mm=26)
    scan = acquire(profile, tmp_path / "scan.zarr", sample=sample, method="none").scan
    assert load_measurements(scan, FmtOptions()).notes == ()
    (note,) = load_measurements(scan, FmtOptions(sample=Sample(diameter_mm=22))).notes
    assert note.code == "poor_fit"
    assert "26 mm wide" in note


def test_estimated_duration_of_heights_and_dyes_matches_the_simulated_clock(tmp_path):
    profile = load_binned_profile("sim-dyes", linear_stage=load_profile("sim-torso").linear_stage)
    exposures = {"excitation": {"exposure_ms": 20}, "fluorescence": {"exposure_ms": 30, "em_gain": 5}}
    protocol = profile.protocol.copy_with(heights_mm=(5, 10), **exposures)
    with Session(profile, realtime=False) as session:
        estimated_s, started_at = session.readiness(protocol).duration_s, session.rig.clock.now()
        session.run(protocol, tmp_path / "scan.zarr")
        assert estimated_s == pytest.approx(session.rig.clock.now() - started_at, rel=0.15)


def test_reconstruct_command_stores_every_dye_or_the_requested_one(cli, tmp_path):
    path = tmp_path / "study" / "dyes.zarr"
    acquire(load_binned_profile("sim-dyes"), path, frames=2, method="none")

    def list_stored_images():
        return [(stored.info.component, stored.info.frame) for stored in list_results(path)]

    summary = cli("reconstruct", path, "--method", "l2", "--json").json()
    assert (summary["component"], tuple(summary["dyes"])) == ("ICG", DYES)
    assert cli("reconstruct", path.parent, "--method", "l2", "--json").json()["skipped"] == 1
    assert cli("reconstruct", path, "--method", "l2", "--dye", "cy5.5", "--json").json()["component"] == "Cy5.5"
    assert cli("reconstruct", path, "--dye", "Cy7").status == 2
    assert list_stored_images() == [("Cy5.5", 0), ("ICG", 0), ("Cy5.5", 0)]
    for status in ("done", "skipped"):
        assert cli("reconstruct", path.parent, "--method", "l2", "--all-frames", "--json").json()[status] == 1
    assert list_stored_images()[3:] == [("Cy5.5", 0), ("Cy5.5", 1), ("ICG", 0), ("ICG", 1)]
