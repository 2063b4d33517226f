"""`tomoscope doctor --exercise`."""

import io
import re

import pytest
import yaml

from tomoscope.core.instrument.profile import Profile, load_profile
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.drivers.connections import Connections
from tomoscope.simulator.remote.server import SimulatorServer
from tomoscope.workflows.acquire.doctor import diagnose_rig
from tomoscope.workflows.acquire.planning import create_rig

ADAPTER = {"driver": "micro-manager", "adapter": "Any", "device": "Any"}


def add_fault(profile: Profile, text: str) -> Profile:
    return profile.copy_with(simulation=profile.simulation.copy_with(faults=[Fault.from_text(text)]))


def write_profile(profile: Profile, path):
    path.write_text(yaml.safe_dump(profile.model_dump(mode="json", exclude_none=True)))
    return path


@pytest.mark.parametrize(
    ("rig_name", "changes", "expected_devices"),
    [
        ("obis+smc100", {}, {"stage", "laser", "camera", "wheel", "backlight"}),
        ("obis+smc100", {"wheel": ADAPTER, "laser": ADAPTER}, {"stage", "laser", "camera", "wheel", "backlight"}),
        ("cobolt+zaber", {}, {"stage", "laser", "camera", "wheel", "backlight"}),
        ("heights+dyes", {}, {"stage", "linear_stage", "laser", "Cy5 laser", "camera", "wheel", "backlight"}),
        ("slices+repeats", {}, {"linear_stage", "ring", "laser"}),
    ],
)
def test_fault_free_rig_passes(small_profiles, tmp_path, rig_name, changes, expected_devices):
    diagnosis = diagnose_rig(small_profiles[rig_name].copy_with(**changes), tmp_path / "report.txt")
    assert diagnosis.faults == ()
    assert {check.device for check in diagnosis.checks} == expected_devices


@pytest.mark.parametrize(
    "path", sorted(get_bundled_directory("drivers").glob("sim-*.yaml")), ids=lambda path: path.stem
)
def test_bundled_simulated_rig_passes(tmp_path, path):
    profile = load_profile(path)
    if profile.modality == "fmt":  # fewer pixels, for speed
        geometry = profile.geometry
        geometry = geometry.copy_with(pixel_mm=8 * geometry.pixel_mm, axis_column=31.5, base_row=geometry.base_row / 8)
        profile = profile.copy_with(camera=profile.camera.copy_with(binning=8), geometry=geometry, power_mw=0.2)
    diagnosis = diagnose_rig(profile, tmp_path / "report.txt")
    assert diagnosis.checks
    assert diagnosis.faults == ()


@pytest.mark.parametrize(
    ("rig_name", "fault", "expected_finding"),
    [
        ("obis+smc100", "wheel:echoes", r"settles within 3\S* s .* Raise its settle_s"),
        ("obis+smc100", "wheel:stuck", "slot 2 passes 100% of the light of slot 1"),
        ("obis+smc100", "laser:lags", r"settles within 0\.7\d* s of 'off'"),
        ("obis+smc100", "laser:leaks", "still gives 5% of its light when off"),
        ("obis+smc100", "camera:false-gain", r"EM gain 10 multiplies the signal by 3\.[12]"),
        ("obis+smc100", "camera:slow-gain", r"settles within 5\.\d+ s .* Raise its gain_settle_s"),
        ("obis+smc100", "camera:false-exposure", "of the signal of .* not 0.25"),
        ("obis+smc100", "stage:stall", "stopped with a fault"),
        ("heights+dyes", "Cy5 laser:lags", "Raise its settle_s"),
        ("ring", "laser:lags", r"lasts 0\.[56]\d* s after 'off'"),
    ],
)
def test_only_the_faulty_device_is_reported(small_profiles, tmp_path, rig_name, fault, expected_finding):
    diagnosis = diagnose_rig(add_fault(small_profiles[rig_name], fault), tmp_path / "report.txt")
    assert {text.partition(":")[0] for text in diagnosis.faults} == {fault.partition(":")[0]}
    assert re.search(expected_finding, diagnosis.faults[0])


@pytest.mark.parametrize(("name", "fault", "settle_s"), [("wheel", "wheel:echoes", 3.1), ("laser", "laser:lags", 0.7)])
def test_raised_settling_time_passes(small_profiles, tmp_path, name, fault, settle_s):
    profile = add_fault(small_profiles["obis+smc100"], fault)
    assert diagnose_rig(profile.copy_with(**{name: ADAPTER}), tmp_path / "default.txt").faults
    assert not diagnose_rig(profile.copy_with(**{name: ADAPTER | {"settle_s": settle_s}}), tmp_path / "new.txt").faults


def test_command_writes_a_report_with_the_exchanges(cli, small_profiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile_path = write_profile(add_fault(small_profiles["obis+smc100"], "wheel:echoes"), tmp_path / "rig.yaml")
    result = cli("doctor", profile_path, "--exercise")
    assert result.status == 1
    assert "Fault: wheel: " in result.out
    assert "Passed: camera: EM gain 10 multiplies the signal by 10" in result.out
    (report_path,) = tmp_path.glob("exercise-*.txt")
    report = report_path.read_text(encoding="utf-8")
    for expected in ("FAILED  wheel", "(simulated-stage)", r"'1PA90.0000\r\n'", r"'SOUR:AM:STAT ON\r\n' -> 'OK\r\n'"):
        assert expected in report
    assert cli("doctor", profile_path, "--exercise", "--report", report_path).status == 2
    assert report_path.read_text(encoding="utf-8") == report


@pytest.mark.parametrize("answer", ["", "no\n"])
def test_real_rig_is_not_opened_without_confirmation(cli, small_profiles, tmp_path, monkeypatch, answer):
    profile_path = write_profile(small_profiles["obis+smc100"].copy_with(simulation=None), tmp_path / "rig.yaml")
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    monkeypatch.setattr(Connections, "__init__", lambda *_: pytest.fail("a connection was created"))
    result = cli("doctor", profile_path, "--exercise", "--report", tmp_path / "report.txt")
    assert result.status == 2
    assert "not confirmed" in result.err


def test_watchdog_forwards_the_exchanges_of_the_lights(small_profiles):
    with SimulatorServer(small_profiles["ring"].copy_with(laser={"driver": "obis", "port": "any"})) as server:
        rig = create_rig(server.profile, realtime=True)
        rig.connections.transcript.is_enabled = True
        rig.connect_devices()
        rig.close()
    assert any("OBIS" in exchange.reply for exchange in rig.connections.transcript.exchanges)
