"""The light is switched off on every exit path, and EM gain never overloads the register."""

import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import patch

import numpy as np
import pytest
import yaml

from tomoscope.acquisition.fmt.exposure import MAX_OVERLOAD_FACTOR, find_robust_peak
from tomoscope.core.errors import DeviceError, InputError, ScanError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.instrument.simulation import FAULTS, Fault
from tomoscope.core.protocol import FmtProtocol, PatProtocol
from tomoscope.drivers.devices import Camera
from tomoscope.simulator.devices.ports import SerialDevice
from tomoscope.simulator.fmt.rig import FmtSimulator
from tomoscope.simulator.pat.rig import PatSimulator
from tomoscope.simulator.remote.server import SimulatorServer
from tomoscope.storage.store.reader import StoredScan
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.live import ConnectionFailed, Session, Shot, Stopped

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
LONG_SHOT = Shot(exposure_ms=200_000)
REALTIME_SHOT = Shot(exposure_ms=2000)  # closing the camera waits for the end of its exposure
TIMEOUT_S = 60  # long, because a loaded machine must not fail a test; the benchmarks measure the latency


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def replace_method(method, replacement):
    """Return a context manager that replaces a bound method on its instance."""
    return patch.object(method.__self__, method.__name__, replacement)


@pytest.fixture
def server(small_profiles):
    profile: Profile = small_profiles["obis+smc100"]
    camera = profile.camera.copy_with(gain_settle_s=0)  # these tests run in real time, and use no EM gain
    with SimulatorServer(profile.copy_with(watchdog_s=0.5, camera=camera)) as server:
        yield server


@pytest.mark.parametrize(("device", "kind"), [(device, kind) for device, kinds in FAULTS.items() for kind in kinds])
def test_sampled_fault_cases_have_no_violations(load_benchmark, device, kind):
    benchmark = load_benchmark("faults")
    cases = [(name, fault) for name, fault in benchmark.list_cases() if (fault.device, fault.kind) == (device, kind)]
    for rig_name, fault in random.Random(kind).sample(cases, 2):
        trial, reference = benchmark.run_trial(rig_name, fault), benchmark.run_reference_trial(rig_name)
        assert benchmark.find_violations(trial, reference, fault) == [], (rig_name, fault)


@pytest.mark.parametrize("modality", ["fmt", "pat"])
def test_killed_process_loses_no_frame_and_leaves_laser_off(load_benchmark, modality, tmp_path):
    benchmark = load_benchmark("kills")
    for result in benchmark.run_kill_series(modality, 2, random.Random(1), tmp_path, 0.3, min_frame_count=2):
        assert result.acknowledged_count >= 2
        assert result.lost_count == 0
        assert result.off_delay_s < float("inf")
        assert modality == "fmt" or result.was_laser_on


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, ScanError("The disk is full.")])
def test_exception_switches_light_off_before_scan_closes(open_session, scan_path, monkeypatch, error):
    session: Session = open_session("pat")
    light_states_at_close, original_close = [], ScanWriter.close

    def raise_error(*_):
        assert session.simulator.is_light_on()
        raise error

    def record_state_and_close(*arguments, **fields):
        light_states_at_close.append(session.simulator.is_light_on())
        original_close(*arguments, **fields)

    monkeypatch.setattr(ScanWriter, ScanWriter.append_frame.__name__, raise_error)
    monkeypatch.setattr(ScanWriter, ScanWriter.close.__name__, record_state_and_close)
    with pytest.raises((KeyboardInterrupt, MemoryError, ScanError)):
        session.run(PatProtocol(frames=3), scan_path)
    assert set(light_states_at_close) == {False}
    assert StoredScan(scan_path).outcome == ("stopped" if error is KeyboardInterrupt else "failed")


def test_stop_switches_light_off_while_acquisition_thread_is_blocked(open_session):
    session: Session = open_session("fmt")
    camera: Camera = session.rig.camera

    def stop_session_and_block():
        session.stop()
        wait_until(lambda: not session.simulator.is_light_on())

    with replace_method(camera.poll_frame, stop_session_and_block), pytest.raises(Stopped):
        session.take([LONG_SHOT])
    assert not session.status().light_on


def test_close_during_exposure_switches_light_off(open_session, scan_path):
    stage = {"driver": "smc100", "port": "any", "speed_deg_s": 3600}
    session: Session = open_session("fmt", realtime=True, stage=stage)
    outcomes = []
    protocol = FmtProtocol(darks=1, excitation={"exposure_ms": 1}, fluorescence={"exposure_ms": 300}, frames=1000)
    worker = threading.Thread(target=lambda: outcomes.append(session.run(protocol, scan_path)))
    worker.start()
    wait_until(session.simulator.is_light_on)
    session.close()
    assert not session.simulator.is_light_on()
    worker.join()
    assert not outcomes[0].complete
    assert StoredScan(scan_path).outcome == "stopped"


def test_unreachable_laser_is_reported_as_possibly_on(open_session):
    session: Session = open_session("fmt")
    session.simulator.inject_faults([Fault(device="laser", kind="vanished-port", step=2, lasts_s=1000)])
    expected = r"laser: port .* was disconnected.*\nlaser: MAY STILL BE ON: switch it off by hand"
    with pytest.raises(ScanError, match=expected) as exception_info:
        session.take([LONG_SHOT])
    assert exception_info.value.code == "light_unconfirmed"
    assert str(exception_info.value).count("MAY STILL BE ON") == 1
    assert session.rig.status.light_on
    assert session.simulator.is_light_on()
    session.simulator.clear_faults()
    wait_until(lambda: not session.status().light_on)  # the idle session retries
    assert not session.simulator.is_light_on()


@pytest.mark.parametrize(
    "error",
    [
        InputError("The rig is not calibrated", code="calibration_required", cli_hint="run 'tomoscope calibrate'."),
        DeviceError("laser", "its interlock is open.", code="interlock_open"),
        Stopped(),
        ConnectionFailed([DeviceError("stage", "timed out.")]),
    ],
)
def test_errors_round_trip_through_pickle(error):
    unpickled_error = pickle.loads(pickle.dumps(error))
    assert type(unpickled_error) is type(error)
    assert unpickled_error.code == error.code
    assert str(unpickled_error) == str(error)


def test_open_interlock_prevents_scan_start(open_session, scan_path):
    session: Session = open_session("fmt", simulation={"faults": [{"device": "laser", "kind": "open-interlock"}]})
    assert session.status().interlock_closed is False
    with pytest.raises(ScanError, match="laser: its interlock is open"):
        session.run(FmtProtocol(), scan_path)
    assert not scan_path.exists()


def test_open_interlock_discards_dark_frame(open_session):
    session: Session = open_session("fmt")
    simulator: FmtSimulator = session.simulator
    simulator.inject_faults([Fault(device="laser", kind="open-interlock", step=1)])
    with pytest.raises(DeviceError, match="laser: its interlock is open") as exception_info:
        session.take([Shot(exposure_ms=1000, em_gain=300, dark=True)])
    assert exception_info.value.code == "interlock_open"
    simulator.clock.sleep(1)  # the adapter accepts no setting until the exposure ends
    session.rig.refresh_devices()
    assert simulator.camera.em_gain == 1


def test_exposure_starts_after_laser_safety_delay(open_session):
    session: Session = open_session("fmt")
    simulator: FmtSimulator = session.simulator
    (expected,) = session.take([Shot()])
    laser: SerialDevice = simulator.devices["laser"]
    laser.handle_command("SYST:CDRH ON")
    (delayed_frame,) = session.take([Shot()])
    assert delayed_frame.data.sum() == pytest.approx(expected.data.sum(), rel=0.01)


def test_heartbeat_timeout_switches_light_off_and_frame_is_retaken(server: SimulatorServer):
    with Session(server.profile) as session:
        with pytest.raises(ScanError, match="in use by another") as exception_info:
            Session(server.profile)
        assert exception_info.value.code == "rig_in_use"
        session.rig.measure_bias()
        camera: Camera = session.rig.camera
        original_start, light_states_at_hang = camera.start_exposure, []

        def block_first_exposure():
            if not light_states_at_hang:
                light_states_at_hang.append(server.simulator.is_light_on())
                wait_until(lambda: not server.simulator.is_light_on())
            return original_start()

        with replace_method(original_start, block_first_exposure):
            assert session.take([Shot(exposure_ms=20)])[0].data.max() > 3000
        assert light_states_at_hang == [True]
        assert "watchdog: switched the light off" in session.rig.warnings[0]
    assert session.rig.lights.process.returncode == 0


def test_killed_watchdog_switches_light_off(server: SimulatorServer):
    with Session(server.profile) as session:
        camera: Camera = session.rig.camera
        with (
            replace_method(camera.poll_frame, session.rig.lights.process.kill),
            pytest.raises(DeviceError, match="watchdog: has stopped"),
        ):
            session.take([REALTIME_SHOT])
        assert not server.simulator.is_light_on()


def test_disconnected_laser_socket_leaves_light_off(small_profiles):
    with SimulatorServer(small_profiles["cobolt+zaber"], sockets=True) as server, Session(server.profile) as session:
        session.simulator.inject_faults([Fault(device="laser", kind="vanished-port", step=2, lasts_s=0.3)])
        with pytest.raises(DeviceError, match=r"laser: port socket://.* was disconnected"):
            session.take([REALTIME_SHOT])
        assert not server.simulator.is_light_on()


@requires_posix
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGSTOP"])
def test_signal_to_command_switches_light_off(small_profiles, tmp_path, scan_path, signal_name):
    profile: Profile = small_profiles["ring"]
    with SimulatorServer(profile.copy_with(laser={"driver": "obis", "port": "any"}, watchdog_s=0.5)) as server:
        profile_path = tmp_path / "served.yaml"
        profile_path.write_text(yaml.safe_dump(server.profile.model_dump(mode="json")))
        command = ["acquire", "--profile", profile_path, "--frames", "5000", "--method", "none", "--output", scan_path]
        process = subprocess.Popen(
            [sys.executable, "-m", "tomoscope", *command],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
        )
        try:
            wait_until(lambda: scan_path.exists() and StoredScan(scan_path).frame_count > 1)
            os.kill(process.pid, getattr(signal, signal_name))
            wait_until(lambda: not server.simulator.is_light_on())
            if signal_name == "SIGSTOP":
                process.send_signal(signal.SIGCONT)
                wait_until(server.simulator.is_light_on)  # the series continues
                process.terminate()
            _, stderr = process.communicate()
        finally:
            process.kill()
        assert not server.simulator.is_light_on()
    assert process.returncode == 1
    assert StoredScan(scan_path).outcome == "stopped"
    assert "acquire --resume" in stderr
    assert "Traceback" not in stderr


def test_light_is_switched_off_before_camera_timeout(open_session):
    session: Session = open_session("fmt")
    simulator: FmtSimulator = session.simulator
    switch_times_s = []
    simulator.lights["laser"].observer = lambda name, on: switch_times_s.append(session.rig.clock.now())
    simulator.inject_faults([Fault(device="camera", kind="stops")])
    with pytest.raises(DeviceError, match="camera: sent no frame within 10 s"):
        session.take([Shot(exposure_ms=500)])
    assert switch_times_s[1] - switch_times_s[0] == pytest.approx(1.5, abs=0.1)


def test_late_exposure_start_is_retaken_fully_illuminated(open_session):
    session: Session = open_session("fmt")
    simulator: FmtSimulator = session.simulator
    camera_core = simulator.camera
    (expected,) = session.take([Shot()])
    original_start = camera_core.startSequenceAcquisition

    def start_delayed_exposure(*arguments):
        original_start(*arguments)
        camera_core._exposure_start_time += 3

    with replace_method(original_start, start_delayed_exposure):
        means = [frame.data.mean() for frame in session.take([Shot()] * 2)]
    assert means == pytest.approx([expected.data.mean()] * 2, rel=0.01)
    (warning,) = session.rig.warnings
    assert "taken again" in warning


def test_fast_ring_stores_no_frame_after_interlock_opens(open_session, scan_path):
    session: Session = open_session("pat", ring={"driver": "stream", "rate_hz": 100})
    simulator: PatSimulator = session.simulator
    counters = itertools.count()

    def read_pulse(timeout_s):
        """Simulate a digitiser that is triggered with or without light."""
        simulator.clock.sleep(0.01)
        if (counter := next(counters)) == 4:
            simulator.inject_faults([Fault(device="laser", kind="open-interlock")])
        return simulator.simulate_pulse(counter, 800, simulator.clock.now())

    with replace_method(simulator.ring.read, read_pulse), pytest.raises(DeviceError, match="interlock is open"):
        session.run(PatProtocol(frames=6), scan_path)
    assert StoredScan(scan_path).frame_count == 3  # the first pulse is always discarded


def test_rising_signal_does_not_overload_em_register(open_session, scan_path):
    session: Session = open_session("fmt", simulation={"uptake_s": 200})
    simulator: FmtSimulator = session.simulator
    original_capture, register_loads = simulator.camera._capture_frame, []

    def capture_and_measure_load(start_time, end_time, em_gain, temperature_c):
        unamplified_frame = original_capture(start_time, end_time, 1, temperature_c)
        register_loads.append(
            (find_robust_peak(unamplified_frame) - np.median(unamplified_frame[:4])) * em_gain / 65535
        )
        return original_capture(start_time, end_time, em_gain, temperature_c)

    simulator.camera._capture_frame = capture_and_measure_load
    session.mark_injected()
    protocol = FmtProtocol(projections=2, darks=1, frames=3, fluorescence={"exposure_ms": 1000, "em_gain": 300})
    session.run(protocol, scan_path)
    scan = StoredScan(scan_path)
    gains = {record.em_gain for record in scan.records("fluorescence")}
    assert 1 < max(register_loads) < 1.1 * MAX_OVERLOAD_FACTOR
    assert gains <= {record.em_gain for record in scan.records("fluorescence_dark")}
