"""The acquire, doctor and simulate commands."""

import io
import os
import select
import sys
from pathlib import Path

import mm_test_adapters
import numpy as np
import pytest
import yaml

from tomoscope import open_scan
from tomoscope.cli.prompting import print_prompt
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.core.protocol import PatProtocol
from tomoscope.simulator.devices.models import LightModel
from tomoscope.workflows.acquire.job import ScanJob
from tomoscope.workflows.acquire.planning import load_protocol
from tomoscope.workflows.live import Session, Shot
from tomoscope.workflows.simulate import serve_simulator

SPARSE_PAT_OPTIONS = ("--profile", "sim-pat", "--projections", 8, "--phantom", "points")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TOMOSCOPE_PROFILE", raising=False)


def write_hardware_profile(directory, **changes):
    """Write sim-fmt's profile without its simulation and backlight."""
    fields = yaml.safe_load((get_bundled_directory("drivers") / "sim-fmt.yaml").read_text()) | changes
    del fields["simulation"], fields["backlight"]
    path = directory / "rig.yaml"
    path.write_text(yaml.safe_dump(fields))
    return path


def test_default_acquire_locates_both_targets(cli):
    command_result = cli("acquire", "--projections", 3, "--animal", "../m[1]", "--json")
    assert command_result.status == 0
    assert "simulated" in command_result.err
    summary = command_result.json()
    scan = open_scan(summary["scan"])
    assert summary["method"] == "map-pgan"
    assert summary["scan"].startswith("m-1_fmt_")
    assert scan.frame_count == 6
    assert scan.header.sample.animal == "../m[1]"
    assert scan.read("fluorescence", 0).shape == (512, 512)
    actual_mm = sorted(target["centre_xyz_mm"] for target in summary["targets"])
    expected_mm = sorted(target["centre_xyz_mm"] for target in scan.header.truth["targets"])
    assert np.linalg.norm(np.subtract(actual_mm, expected_mm), axis=1).max() < 1
    assert Path(summary["preview"]).stat().st_size > 1000


def test_failed_series_reports_progress_and_resumes(cli):
    options = ("--frames", 6, "--fault", "ring:stops@5", "--method", "ubp", "--output", "s.zarr")
    failed_result = cli("acquire", *SPARSE_PAT_OPTIONS, *options)
    assert failed_result.status == 1
    assert "Error: ring: sent no new frame" in failed_result.err
    assert "s.zarr holds 3 of 6 frames" in failed_result.err
    assert cli("acquire", *SPARSE_PAT_OPTIONS, "--output", "s.zarr").status == 2
    summary = cli("acquire", "--resume", "s.zarr", "--method", "ubp", "--json").json()
    assert summary["frames"] == 6
    assert summary["complete"]
    assert summary["options"]["frame"] == 5


def test_failed_reconstruction_leaves_scan_complete(cli, monkeypatch):
    monkeypatch.setattr(f"{ScanJob.__module__}.reconstruct", lambda *_, **__: 1 / 0)
    failed_result = cli("acquire", *SPARSE_PAT_OPTIONS, "--method", "ubp", "--output", "s.zarr")
    assert failed_result.status == 1
    assert open_scan("s.zarr").complete
    assert "The scan is complete" in failed_result.err


def test_injection_is_marked_immediately_without_stdin(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    (tmp_path / "p.yaml").write_text("schedule: [{frames: 1}, {frames: 2, interval_s: 30, after_injection: true}]")
    command_result = cli(
        "acquire", *SPARSE_PAT_OPTIONS, "--protocol", "p.yaml", "--method", "none", "--output", "a.zarr"
    )
    assert command_result.status == 0
    assert "Press Enter" in command_result.err
    assert load_protocol(load_profile("sim-pat"), "a.zarr") == open_scan("a.zarr").header.protocol
    assert load_protocol(load_profile("sim-pat"), "a.zarr", frames=7) == PatProtocol(projections=8, frames=7)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_prompt_discards_earlier_input(monkeypatch):
    controller_fd, terminal_fd = os.openpty()
    with os.fdopen(controller_fd, "wb", buffering=0) as keyboard, os.fdopen(terminal_fd) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        keyboard.write(b"early\n")
        assert select.select([stdin], [], [], 60)[0]
        print_prompt("Press Enter.")
        keyboard.write(b"now\n")
        assert stdin.readline() == "now\n"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--projections 0", "projections"),
        ("--frames -1", "frames"),
        ("--method ubp", "not a method"),
        ("--weights none.safetensors", "none.safetensors"),
        ("--profile nowhere.yaml", "no profile 'nowhere.yaml'"),
        ("--profile ~nobody-here/rig.yaml", "no profile"),
        ("--profile sim-pat --projections 513", "512 elements"),
        ("--profile sim-pat --wavelength-nm 400", "680 to 1064 nm"),
        ("--profile sim-pat --targets case2", "takes no targets"),
        ("--profile sim-pat --fault stage:stall", "no stage"),
        ("--profile fmt-paper --seed 1", "Only a simulated rig"),
        ("--wavelength-nm 800", "takes no wavelengths_nm"),
        ("--targets many", "targets"),
        ("--fault laser", "DEVICE:KIND"),
        ("--sample none.yaml", "none.yaml"),
        ("--resume", "Name the scan"),
        ("--resume none.zarr", "none.zarr"),
        ("--resume none.zarr --frames 3", "keeps its own protocol"),
    ],
)
def test_invalid_option_is_rejected_before_light_is_on(cli, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.setattr(
        LightModel, LightModel.set_emission.__name__, lambda self, on: on and pytest.fail("the light was switched on")
    )
    command_result = cli("acquire", *options.split())
    assert command_result.status == 2
    assert command_result.out == ""
    assert list(tmp_path.iterdir()) == []
    assert expected_message in command_result.err
    assert command_result.err.count("\n") == 1


def test_unavailable_devices_are_all_reported_and_never_simulated(cli, tmp_path):
    devices = {
        name: {"driver": driver, "port": str(tmp_path / name)}
        for name, driver in (("stage", "zaber"), ("wheel", "fw102c"), ("laser", "obis"))
    }
    devices["camera"] = {"adapter": "Missing", "device": "Cam", "adapter_folder": str(tmp_path)}
    diagnosis = cli("doctor", write_hardware_profile(tmp_path, **devices, protocol={"power_mw": 80}), "--json")
    assert diagnosis.status == 1
    fault_sources = [fault.split(":")[0] for fault in diagnosis.json()["faults"]]
    assert fault_sources == ["protocol", "laser", "camera", "stage", "wheel"]
    failed_result = cli("acquire", "--profile", write_hardware_profile(tmp_path, **devices), "--method", "none")
    assert failed_result.status == 1
    assert failed_result.err.count("cannot be") == 4
    assert list(tmp_path.glob("*.zarr")) == []


def test_doctor_passes_simulated_rig(cli):
    diagnosis = cli("doctor")
    assert diagnosis.status == 0
    assert diagnosis.out.splitlines()[-1] == "Ready to scan."


def test_scan_runs_on_compiled_micro_manager_devices(cli, tmp_path):
    adapter_directory = str(mm_test_adapters.device_adapter_path())
    demo_adapter = {"driver": "micro-manager", "adapter": "DemoCamera", "adapter_folder": adapter_directory}
    demo_names = {"camera": "DCam", "stage": "DStage", "wheel": "DWheel", "laser": "DShutter"}
    devices = {name: demo_adapter | {"device": demo_name} for name, demo_name in demo_names.items()}
    devices["wheel"]["settle_s"] = devices["camera"]["gain_settle_s"] = 0  # it runs in real time
    path = write_hardware_profile(tmp_path, **devices, protocol={"max_exposure_ms": 20, "darks": 1})
    summary = cli("acquire", "--profile", path, "--method", "none", "--json").json()
    assert summary["frames"] == 6
    assert summary["simulated"] is False


def test_simulate_serves_hardware_profile_and_preserves_other_files(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("user data")
    assert cli("simulate", "--output", "mine.yaml", "--seconds", 0).status == 2
    switch_calls, log_path = [], tmp_path / "emission.jsonl"
    server = serve_simulator(
        load_profile("fmt-paper"), [], tmp_path / "served.yaml", log_path, lambda *call: switch_calls.append(call), True
    )
    with server, Session("served.yaml") as session:
        assert session.take([Shot("silhouette", 5)])[0].data.max() > 500
    assert switch_calls == [("backlight", True), ("backlight", False)]
    assert len(log_path.read_text().splitlines()) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["emission.jsonl", "mine.yaml"]
