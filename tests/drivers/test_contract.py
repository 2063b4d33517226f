"""The contract of each kind of device, tested on every driver of that kind."""

import itertools
import socket
import threading
from contextlib import contextmanager
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import numpy as np
import pytest

from tomoscope import open_scan
from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import PluginSettings, ReplaySettings, StreamSettings
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.drivers import rings
from tomoscope.drivers.clock import VirtualClock
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import Camera, Light, Pulse, RingDigitiser, Stage, Wheel
from tomoscope.drivers.stream import encode_frame
from tomoscope.simulator.fmt.rig import FmtSimulator
from tomoscope.simulator.pat.rig import PatSimulator
from tomoscope.storage.store.writer import ScanWriter

LIGHTS = ["obis", "cobolt", "serial-line", "micro-manager", "DShutter"]
STAGES = ["smc100", "zaber", "micro-manager", "DStage"]
WHEELS = ["fw102c", "micro-manager", "DWheel"]
CAMERAS = ["ixon", "DCam"]
DRIVERS = {"laser": LIGHTS, "stage": STAGES, "wheel": WHEELS, "camera": CAMERAS}
EXAMPLE_PLUGIN = Path(__file__).parents[2] / "docs" / "examples" / "ring_plugin"
TRACES = np.arange(64, dtype=np.int16).reshape(4, 16)


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, kinds in DRIVERS.items() for kind in kinds])
def test_driver_has_identity_and_close_is_idempotent(open_device, name, kind):
    driver = open_device(name, kind).driver
    assert driver.identity.strip()
    driver.close()
    driver.close()


def assert_light_state(light: Light, simulator: FmtSimulator | None, expected_on: bool):
    state = light.read_state()
    assert state.on == expected_on
    assert state.fault is None
    assert state.interlock_closed is not False
    assert simulator is None or simulator.is_light_on() == expected_on


@pytest.mark.parametrize("kind", LIGHTS)
def test_light_opens_switched_off_and_reports_its_state(open_device, kind):
    def switch_laser_on(simulator: FmtSimulator):
        simulator.lights["laser"].set_emission(True)

    device = open_device("laser", kind, switch_laser_on)
    light: Light = device.driver
    simulator: FmtSimulator = device.simulator
    assert_light_state(light, simulator, False)
    light.switch_on(3.5)
    assert_light_state(light, simulator, True)
    for _ in range(2):
        light.switch_off()
        assert_light_state(light, simulator, False)
    if light.power_range_mw:
        assert simulator.lights["laser"].power_mw == pytest.approx(3.5)
        with pytest.raises(DeviceError, match="laser: cannot emit 101 mW"):
            light.switch_on(101)
        assert not simulator.is_light_on()


@pytest.mark.parametrize("kind", STAGES)
def test_stage_reaches_target_angle_and_stops(open_device, kind):
    device = open_device("stage", kind)
    stage: Stage = device.driver
    simulator: FmtSimulator = device.simulator
    if not stage.is_homed():
        stage.start_homing()
        device.wait_until(lambda: not stage.is_moving())
    assert stage.is_homed()
    for angle_deg in (120, 120, 7.25):
        stage.start_move(angle_deg)
        device.wait_until(lambda: not stage.is_moving())
        assert stage.read_position() == pytest.approx(angle_deg, abs=0.03)
        assert simulator is None or simulator.stage.position == pytest.approx(angle_deg, abs=1e-3)
    stage.start_move(200)
    stage.stop_motion()
    assert not stage.is_moving()
    assert simulator is None or stage.read_position() < 20


@pytest.mark.parametrize("kind", WHEELS)
def test_wheel_numbers_slots_from_one_and_rejects_others(open_device, kind):
    device = open_device("wheel", kind)
    wheel: Wheel = device.driver
    for slot in (wheel.slot_count, 3, 3, 1):
        wheel.select_slot(slot)
        assert wheel.read_slot() == slot
        assert device.simulator is None or device.simulator.wheel.slot == slot
    for slot in (0, wheel.slot_count + 1):
        with pytest.raises(DeviceError, match=f"wheel: .*no slot {slot}"):
            wheel.select_slot(slot)


@pytest.mark.parametrize("kind", CAMERAS)
def test_camera_returns_one_frame_per_exposure(open_device, kind):
    device = open_device("camera", kind, binning=2, roi=(8, 4, 64, 32), temperature_c=-20, max_em_gain=8)
    camera: Camera = device.driver
    assert camera.shape == (32, 64)
    assert camera.read_temperature_c() == -20
    assert camera.em_gain == 1
    assert camera.set_exposure(12.5) == 12.5
    camera.set_em_gain(5)
    camera.start_exposure()
    camera.abort_exposure()
    camera.start_exposure()
    frame = device.wait_until(camera.poll_frame)
    assert frame.shape == (32, 64)
    assert frame.dtype == np.uint16
    assert frame.std() > 0
    assert camera.poll_frame() is None
    with pytest.raises(DeviceError, match="camera: EM gain 9 is outside 1 to max_em_gain=8"):
        camera.set_em_gain(9)


@pytest.mark.parametrize("kind", CAMERAS)
@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"properties": {"Colour": "red"}}, "has no property 'Colour'"),
        ({"binning": 3}, "Binning cannot be '3'; it takes 1, 2, 4, 8"),
        ({"temperature_c": -110}, "cannot be -110; its range is -100"),
    ],
)
def test_camera_rejects_unsupported_settings(open_device, kind, settings, expected_message):
    with pytest.raises(DeviceError, match=f"camera: .*{expected_message}"):
        open_device("camera", kind, **settings)


@contextmanager
def run_sender(address):
    """Send a frame every 20 ms from a thread."""
    stop_requested = threading.Event()

    def send_frames():
        with socket.create_connection(address) as connection:
            for counter in itertools.count():
                connection.sendall(encode_frame(Pulse(counter, TRACES, 800.0)))
                if stop_requested.wait(0.02):
                    return

    thread = threading.Thread(target=send_frames)
    thread.start()
    yield
    stop_requested.set()
    thread.join()


@pytest.fixture
def stream_ring():
    ring = Connections().open_ring(StreamSettings(driver="stream", port=0))
    with run_sender(ring.address):
        yield ring
    ring.close()


@pytest.fixture
def replay_ring(tmp_path):
    geometry = ArrayGeometry(positions_mm=[(x_mm, 0, 0) for x_mm in range(4)], sampling_rate_mhz=40)
    header = ScanHeader(modality="pat", geometry=geometry, wavelengths_nm=(800,))
    with ScanWriter.create_scan(tmp_path / "scan.zarr", header) as writer:
        writer.append_frame("sinogram", TRACES[None], FrameRecord())
    settings = ReplaySettings(driver="replay", recording=writer.path)
    return Connections(VirtualClock()).open_ring(settings, open_scan(writer.path))


@pytest.fixture
def plugin_ring(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_PLUGIN)
    entry_point = EntryPoint("example", "example_ring:ExampleRing", rings.PLUGIN_GROUP)
    monkeypatch.setattr(rings, "entry_points", lambda group: EntryPoints([entry_point]))
    options = {"channels": 4, "samples": 16, "rate_hz": 100}
    return Connections().open_ring(PluginSettings(driver="plugin", plugin="example", options=options))


@pytest.fixture
def simulated_ring():
    profile = load_profile("sim-pat")
    geometry = profile.geometry.copy_with(positions_mm=profile.geometry.positions_mm[::128])
    simulator = PatSimulator(profile.copy_with(geometry=geometry, simulation={"phantom": "none"}), VirtualClock())
    simulator.lights["laser"].set_emission(True)
    simulator.clock.sleep(1)  # the shutter opens
    return simulator.open_ring(profile.ring)


@pytest.mark.parametrize("kind", ["stream", "replay", "plugin", "simulated"])
def test_ring_returns_consecutive_pulses_only_while_started(request, kind):
    ring: RingDigitiser = request.getfixturevalue(f"{kind}_ring")
    assert ring.identity
    for _ in range(2):
        ring.start((800.0,))
        pulses = [ring.read(30) for _ in range(3)]
        assert np.diff([pulse.counter for pulse in pulses]).tolist() == [1, 1]
        for pulse in pulses:
            assert len(pulse.traces) == 4
            assert pulse.traces.dtype == np.int16
            assert pulse.wavelength_nm == 800
        ring.stop()
        assert ring.read(0.05) is None
    if kind != "stream":  # its sender is still running; test_stream.py closes it twice
        ring.close()
        ring.close()
