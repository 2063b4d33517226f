"""Complete routines, through the real drivers, on simulated rigs with large hidden errors."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest

from tomoscope import open_scan, reconstruct
from tomoscope.cli.calibrate import TerminalOperator
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.protocol import FmtProtocol, PatProtocol
from tomoscope.core.sample import Sample
from tomoscope.pat.classical.nonuniform import back_project_nonuniform
from tomoscope.pat.detector_array import DetectorArray, build_paper_ring
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.signals import Signals
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.fmt.attenuation import apply_measured_attenuation
from tomoscope.storage.calibrations import list_calibration_warnings, load_current_calibration
from tomoscope.workflows.calibrate import Unattended, run_routine, save, select_routines
from tomoscope.workflows.live import Session, Stopped
from tomoscope.workflows.qc import load_qc_history, run_qc

TUBE = {"centre_xyz_mm": (-5, 2, 7.5), "height_mm": 3}


def load_binned_profile(name="sim-fmt-uncalibrated"):
    profile = load_profile(name)
    geometry = profile.geometry.copy_with(pixel_mm=0.16, axis_column=127.5, base_row=174.4)
    return profile.copy_with(camera=profile.camera.copy_with(binning=2), geometry=geometry)


def create_calibrated_home(profile, directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOMOSCOPE_HOME", str(directory))
        with Session(profile, realtime=False) as session:
            for routine in select_routines(profile):
                inputs = {"pmol": (2, 20, 200)} if routine.name == "dye" else None
                outcome = run_routine(session, routine.name, inputs, Unattended())
                assert outcome.accepted, outcome.verdict
                assert outcome.plots
                save(session, outcome)
    return directory


@pytest.fixture(scope="module")
def fmt_home(tmp_path_factory):
    return create_calibrated_home(load_binned_profile(), tmp_path_factory.mktemp("fmt"))


@pytest.fixture(scope="module")
def pat_home(tmp_path_factory):
    return create_calibrated_home(load_profile("sim-pat-uncalibrated"), tmp_path_factory.mktemp("pat"))


@pytest.fixture
def fmt_session(fmt_home, home):
    shutil.copytree(fmt_home, home, dirs_exist_ok=True)
    with Session(load_binned_profile(), realtime=False) as session:
        yield session


@pytest.fixture
def pat_session(pat_home, home):
    shutil.copytree(pat_home, home, dirs_exist_ok=True)
    with Session("sim-pat-uncalibrated", realtime=False) as session:
        yield session


def acquire_scan(session, directory, protocol, sample=None):
    session.run(protocol, directory / "scan.zarr", sample)
    return open_scan(directory / "scan.zarr")


def find_failed_checks(session, **simulation_changes):
    with session.load_sample_temporarily(Sample(), **simulation_changes):
        return {check.name for check in run_qc(session, Unattended()).checks if not check.passed}


def test_fmt_calibration_recovers_the_hidden_errors(fmt_session):
    calibration, truth = load_current_calibration(fmt_session.profile), fmt_session.simulator.get_ground_truth()
    geometry, devices = truth["geometry"], truth["devices"]
    assert abs(geometry["axis_column"] - 127.5) > 5
    assert calibration.axis.axis_column == pytest.approx(geometry["axis_column"], abs=0.05 / 0.16)
    assert calibration.axis.tilt_deg == pytest.approx(geometry["tilt_deg"], abs=0.05)
    assert calibration.axis.pixel_mm == pytest.approx(geometry["pixel_mm"], rel=0.003)
    assert calibration.spot.source_height_mm == pytest.approx(geometry["source_height_mm"], abs=0.012)
    assert calibration.spot.source_offset_mm == pytest.approx(geometry["source_offset_mm"], abs=0.006)
    assert calibration.gain.interpolate_gain(100) == pytest.approx(100 * devices["em_gain_factor"], rel=0.01)
    assert calibration.gain.electrons_per_count == pytest.approx(devices["electrons_per_count"], rel=0.03)
    assert sorted(map(list, calibration.dark.hot_pixels)) == devices["hot_pixels"]
    assert calibration.bleed.ratio == pytest.approx(devices["bleed_through"] / 0.9, rel=0.02)
    assert calibration.find_dye("ICG").mm2_per_pmol == pytest.approx(0.001, rel=0.03)
    assert list_calibration_warnings(fmt_session.profile, fmt_session.rig.identities, "ICG") == []


@pytest.mark.parametrize(("pmol", "exposure_ms", "em_gain", "power_mw"), [(2, 500, 200, 2), (200, 100, 1, 10)])
def test_picomoles_are_independent_of_acquisition_settings(fmt_session, tmp_path, pmol, exposure_ms, em_gain, power_mw):
    fmt_session.load_sample(Sample(), targets=[TUBE | {"yield_per_mm": 0.001 * pmol / (np.pi * 1.5**2 * 3)}])
    protocol = FmtProtocol(power_mw=power_mw, fluorescence={"exposure_ms": exposure_ms, "em_gain": em_gain})
    scan = acquire_scan(fmt_session, tmp_path, protocol, Sample(probe="ICG"))
    assert scan.header.calibration == load_current_calibration(fmt_session.profile)
    (target,) = reconstruct(scan).targets
    assert target.pmol == pytest.approx(pmol, rel=0.1)
    assert target.centre_xyz_mm == pytest.approx(TUBE["centre_xyz_mm"], abs=0.3)


@pytest.mark.parametrize(
    ("routine_name", "overrides", "expected_message"),
    [
        ("flat", {}, "shades"),
        ("axis", {"sample": None}, "outline is not in the image"),
        ("spot", {"sample": None}, "rod"),
        ("bleed", {"targets": [TUBE]}, "fluoresces"),
        ("dye", {"targets": [{"centre_xyz_mm": (0, 0, 7.5), "height_mm": 3}]}, "wrongly filled"),
        ("reference", {"targets": [TUBE]}, "from its expected position"),
    ],
)
def test_routine_refuses_the_wrong_phantom(fmt_session, monkeypatch, routine_name, overrides, expected_message):
    stage_sample = fmt_session.load_sample_temporarily

    def stage_wrong_sample(_sample, **requested_settings):
        return stage_sample(**{"sample": Sample()} | requested_settings | overrides)

    monkeypatch.setattr(fmt_session, "load_sample_temporarily", stage_wrong_sample)
    inputs = {"pmol": (2, 6, 20)} if routine_name == "dye" else None
    outcome = run_routine(fmt_session, routine_name, inputs, Unattended())
    assert expected_message in outcome.verdict
    with pytest.raises(InputError, match="refused"):
        save(fmt_session, outcome)


def test_stop_at_a_prompt_ends_the_routine_with_the_light_off(fmt_session):
    class StoppingOperator(Unattended):
        def ask(self, sentence):
            assert not fmt_session.simulator.is_light_on()
            if "6 pmol" in sentence:
                fmt_session.stop()

    initial_truth = fmt_session.simulator.get_ground_truth()
    with pytest.raises(Stopped):
        run_routine(fmt_session, "dye", None, StoppingOperator())
    assert not fmt_session.simulator.is_light_on()
    assert fmt_session.simulator.get_ground_truth() == initial_truth


def test_fmt_qc_identifies_the_changed_metric(fmt_session):
    geometry_errors = fmt_session.profile.simulation.geometry_errors
    assert find_failed_checks(fmt_session) == set()
    assert find_failed_checks(fmt_session, power_loss=0.15) == {"laser_output"}
    assert "axis_shift" in find_failed_checks(fmt_session, geometry_errors=geometry_errors.copy_with(axis_moved_mm=0.5))
    assert [run.passed for run in load_qc_history(fmt_session.profile)] == [True, False, False]


# The mouse's organs increase the bulk absorption.
@pytest.mark.parametrize(("profile_name", "tolerance"), [("sim-fmt", 0.05), ("sim-mouse", 0.45)])
def test_bulk_absorption_is_recovered_from_a_wrong_initial_value(tmp_path, profile_name, tolerance):
    profile = load_binned_profile(profile_name)
    with Session(profile, realtime=False) as session:
        session.load_sample(profile.sample, optics_error=0)
        scan = acquire_scan(session, tmp_path, FmtProtocol(), Sample(mua_per_mm=0.02))
    fitted_sample, _ = apply_measured_attenuation(scan, scan.header.sample.copy_with(mua_per_mm=0.005))
    assert fitted_sample.mua_per_mm == pytest.approx(0.02, rel=tolerance)


def test_ring_calibration_is_recovered_and_applies_to_a_sparse_scan(pat_session, tmp_path):
    truth, ring = pat_session.simulator.get_ground_truth(), load_current_calibration(pat_session.profile).ring
    assert np.sign(ring.gains).tolist() == np.sign(truth["gains"]).tolist()
    assert ring.time_zero_us == pytest.approx(1, abs=0.02)
    assert ring.sound_speed_m_s == pytest.approx(truth["sound_speed_m_s"], abs=0.3)
    pat_session.load_sample(Sample(), phantom="points", points_mm=[(5.05, -7.05)])
    scan = acquire_scan(pat_session, tmp_path, PatProtocol(projections=128))
    assert scan.header.calibration.ring.gains == ring.gains[::4]
    result = reconstruct(scan, "ubp", pixels=256)
    row, column = np.unravel_index(result.image.argmax(), result.image.shape)
    y_mm, x_mm = result.axes_mm()
    assert x_mm[column] == pytest.approx(5.05, abs=0.01)
    assert y_mm[row] == pytest.approx(-7.05, abs=0.01)


def test_streak_correction_approximates_a_uniform_ring():
    rng, grid = np.random.default_rng(0), PixelGrid(256, 0.1)
    sources_mm = np.c_[rng.uniform(-11, 11, (12, 2)), np.zeros(12)]

    def simulate_view(positions_mm):
        times_us = np.linalg.norm(positions_mm[:, None] - sources_mm, axis=-1) / 1.5
        frequencies_mhz = np.linspace(0, 20, 1025)[:400]
        spectra = np.exp(-2j * np.pi * times_us[..., None] * frequencies_mhz).sum(1) * frequencies_mhz
        signals = Signals(np.pad(spectra, [(0, 0), (0, 625)]).astype(np.complex64), 40, 0, 2048, 20).apply_band_pass(
            (0.1, 5)
        )
        return ArrayView(signals, DetectorArray(positions_mm), np.arange(512), 1500)

    uniform = simulate_view(build_paper_ring())
    perturbed = simulate_view(build_paper_ring() + rng.normal(0, [0.2, 0.2, 0], (512, 3)))
    expected = uniform.back_project(grid)
    assert np.array_equal(back_project_nonuniform(uniform, grid), expected)
    uncorrected_error = np.linalg.norm(perturbed.back_project(grid) - expected)
    corrected_error = np.linalg.norm(back_project_nonuniform(perturbed, grid) - expected)
    assert corrected_error < 0.6 * uncorrected_error


def test_pat_qc_identifies_the_changed_metric(pat_session):
    assert find_failed_checks(pat_session) == set()
    assert find_failed_checks(pat_session, power_loss=0.15) == {"laser_output"}
    assert "new_dead_elements" in find_failed_checks(pat_session, dead_elements=27)
    assert find_failed_checks(pat_session, time_zero_error_us=1.05) == {"timing"}


@pytest.mark.parametrize("profile_name", ["sim-fmt", "sim-pat"])
def test_default_rigs_pass_qc(cli, profile_name):
    report = cli("qc", "--profile", profile_name, "--json").json()
    assert report["passed"]
    assert max(abs(check["value"]) for check in report["checks"] if check["unit"] == "%") < 2
    assert Path(report["trend"]).is_file()


def test_qc_applies_a_limits_file(cli, tmp_path):
    limits_path = tmp_path / "limits.yaml"
    limits_path.write_text("pat: {timing: [0, 1]}")
    process = cli("qc", "--profile", "sim-pat", "--limits", limits_path)
    assert process.status == 1
    assert "FAIL: timing" in process.out
    assert "1 QC run of" in cli("qc", "--profile", "sim-pat", "--history").out
    limits_path.write_text("pat: {timings: [0, 1]}")
    assert "has no 'timings'" in cli("qc", "--profile", "sim-pat", "--limits", limits_path).err


def test_calibrate_command_saves_only_accepted_fits(cli, home):
    profile_option = "--profile", "sim-fmt-uncalibrated"
    (summary,) = cli("calibrate", "dark", *profile_option, "--json").json()["routines"]
    assert Path(summary["plot"]).is_file()
    (home / "calibration").mkdir()
    (home / "calibration" / "limits.yaml").write_text("residuals: {flat: 0.001}")
    process = cli("calibrate", "flat", "gain", *profile_option)
    assert process.status == 1
    assert "Refused" in process.out
    assert "(gain)" not in process.out
    rows = cli("calibrate", "--status", *profile_option, "--json").json()["routines"]
    assert [row["state"] for row in rows[:2]] == ["current", "missing"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("calibrate ring", "not a routine for FMT"),
        ("calibrate dye --pmol 1 --pmol 2 --pmol 3", "ten to a million times"),
        ("calibrate dark --probe ICG", "takes probe"),
        ("calibrate spot --profile sim-fmt-uncalibrated", "run 'tomoscope calibrate dark flat gain axis' first"),
        ("qc --profile sim-pat-uncalibrated", "no QC reference"),
    ],
)
def test_invalid_arguments_exit_with_status_2(cli, arguments, expected_message):
    process = cli(*arguments.split())
    assert process.status == 2
    assert expected_message in process.err


def test_terminal_operator_waits_for_enter_on_a_real_rig(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n"))
    operator = TerminalOperator(load_profile("sim-fmt").copy_with(simulation=None))
    operator.ask("Stand the block.")
    operator.ask("Stand the block.")
    assert capsys.readouterr().err == "> Stand the block. Then press Enter.\n"
    with pytest.raises(InputError, match="terminal"):
        operator.ask("Stand the rod.")
