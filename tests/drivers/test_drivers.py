"""Behaviour specific to each serial, Micro-Manager and plug-in driver."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import (
    CameraSettings,
    MicroManagerSettings,
    MicroManagerStageSettings,
    PluginSettings,
    SerialLinearStageSettings,
)
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.instrument.simulation import REPLY_FAULTS, Fault
from tomoscope.drivers.clock import VirtualClock
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import Light, Stage, Wheel
from tomoscope.simulator.devices.ports import SimulatedPort
from tomoscope.simulator.fmt.rig import FmtSimulator

SERIAL_DRIVERS = [("laser", "obis"), ("laser", "cobolt"), ("stage", "smc100"), ("stage", "zaber"), ("wheel", "fw102c")]


def query_light(light: Light):
    return light.read_state()


def query_stage(stage: Stage):
    return stage.read_position()


def query_wheel(wheel: Wheel):
    return wheel.read_slot()


QUERIES = {"laser": query_light, "stage": query_stage, "wheel": query_wheel}


@pytest.mark.parametrize(("name", "kind"), SERIAL_DRIVERS)
@pytest.mark.parametrize("fault", REPLY_FAULTS)
def test_one_corrupt_reply_is_retried_and_repeated_ones_raise(open_device, name, kind, fault):
    device, query_device = open_device(name, kind), QUERIES[name]
    simulator: FmtSimulator = device.simulator
    expected = query_device(device.driver)
    simulator.inject_faults([Fault(device=name, kind=fault, times=1)])
    assert [query_device(device.driver) for _ in range(3)] == [expected] * 3
    assert list(simulator.warnings) == [f"{name}: replied only after a retry. Check its cable."]
    simulator.inject_faults([Fault(device=name, kind=fault)])
    with pytest.raises(DeviceError, match=f"^{name}: "):
        [query_device(device.driver) for _ in range(3)]


@pytest.mark.parametrize(("name", "kind"), SERIAL_DRIVERS)
def test_reconnected_port_is_reopened(open_device, name, kind):
    device, query_device = open_device(name, kind), QUERIES[name]
    simulator: FmtSimulator = device.simulator
    expected = query_device(device.driver)
    simulator.inject_faults([Fault(device=name, kind="vanished-port")])
    for expected_message in ("was disconnected", "cannot be opened"):
        with pytest.raises(DeviceError, match=f"{name}: port any {expected_message}"):
            query_device(device.driver)
    simulator.clock.sleep(3)
    assert query_device(device.driver) == expected


@pytest.mark.parametrize(("name", "kind"), SERIAL_DRIVERS)
def test_driver_opens_after_malformed_bytes_from_earlier_client(open_device, name, kind):
    def send_malformed_bytes(simulator: FmtSimulator):
        simulator.devices[name].receive_bytes(bytes(range(256)) * 8)  # ends with an unterminated line

    device, query_device = open_device(name, kind, send_malformed_bytes), QUERIES[name]
    assert query_device(device.driver) == query_device(open_device(name, kind).driver)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(SERIAL_DRIVERS),
    st.lists(st.text("01 \r\n>OKERTSP@-.e\x00", max_size=12), min_size=1, max_size=4),
)
def test_malformed_replies_raise_only_device_error(serial_driver, replies):
    name, kind = serial_driver
    profile = load_profile("sim-fmt").copy_with(**{name: {"driver": kind, "port": "any"}})
    simulator = FmtSimulator(profile, VirtualClock())
    simulator.devices[name].handle_command = lambda line: replies[len(line) % len(replies)]
    openers = {
        "laser": lambda: simulator.open_light("laser", profile.laser),
        "stage": lambda: simulator.open_stage(profile.stage),
        "wheel": lambda: simulator.open_wheel(profile.wheel),
    }
    with pytest.raises(DeviceError, match=f"^{name}: "):
        QUERIES[name](openers[name]())


@pytest.mark.parametrize("kind", ["smc100", "zaber"])
def test_stage_reports_rejected_moves_and_recovers_from_stall(open_device, kind):
    device = open_device("stage", kind)
    stage: Stage = device.driver
    simulator: FmtSimulator = device.simulator
    with pytest.raises(DeviceError, match="stage: refused"):
        stage.start_move(10)  # not yet homed
    stage.start_homing()
    device.wait_until(lambda: not stage.is_moving())
    with pytest.raises(DeviceError, match="stage: refused"):
        stage.start_move(400)
    simulator.inject_faults([Fault(device="stage", kind="stall", times=1)])
    stage.start_move(90)
    with pytest.raises(DeviceError, match=r"stage: stopped with a fault \((following error|stalled)\)"):
        device.wait_until(lambda: not stage.is_moving())
    stage.start_move(90)
    device.wait_until(lambda: not stage.is_moving())
    assert stage.read_position() == pytest.approx(90)


@pytest.mark.parametrize(("kind", "wiring"), [("obis", {}), ("cobolt", {}), ("serial-line", {"interlock_line": "dsr"})])
def test_light_reports_open_interlock(open_device, kind, wiring):
    device = open_device("laser", kind, **wiring)
    light: Light = device.driver
    simulator: FmtSimulator = device.simulator
    assert light.read_state().interlock_closed is True
    simulator.inject_faults([Fault(device="laser", kind="open-interlock")])
    assert light.read_state().interlock_closed is False


def test_cobolt_autostart_stays_enabled(open_device):
    device = open_device("laser", "cobolt")
    simulator: FmtSimulator = device.simulator
    device.driver.switch_on(1)
    assert simulator.is_light_on()
    assert simulator.devices["laser"].has_autostart


@pytest.mark.parametrize("driver", ["smc100", "zaber"])
def test_daisy_chained_stages_open_their_port_once(driver):
    linear_stage = SerialLinearStageSettings(driver=driver, port="COM3", address=2, limits_mm=(0, 25), microstep_um=0.1)
    profile = load_profile("sim-fmt").copy_with(stage={"driver": driver, "port": "COM3"}, linear_stage=linear_stage)
    simulator, opened_ports = FmtSimulator(profile, VirtualClock()), []
    first_device, second_device = simulator.devices["stage"], simulator.devices["linear_stage"]
    handle_command = first_device.handle_command
    first_device.handle_command = lambda line: handle_command(line) + second_device.handle_command(line)

    class ChainConnections(Connections):
        def _open_port(self, name, settings, baud, xonxoff):
            opened_ports.append(settings.port)
            return SimulatedPort(first_device)

    connections = ChainConnections(simulator.clock)
    stages = [connections.open_stage(settings) for settings in (profile.stage, linear_stage)]
    for stage, position in zip(stages, (90, 12.5), strict=True):
        stage.start_homing()
        simulator.clock.sleep(60)
        stage.start_move(position)
    simulator.clock.sleep(60)
    assert (simulator.stage.position, simulator.height_mm) == pytest.approx((90, 12.5))
    assert opened_ports == ["COM3"]


def test_zaber_replies_are_detected_among_alerts_and_checksums(open_device):
    device = open_device("stage", "zaber")
    zaber = device.simulator.devices["stage"]
    expected, handle_command = device.driver.read_position(), zaber.handle_command
    zaber.handle_command = lambda line: f"!02 1 IDLE --\r\n{handle_command(line).strip()}:8E\r\n#01 0 text\r\n"
    assert [device.driver.read_position() for _ in range(150)] == [expected] * 150  # the message ID wraps at 100
    assert not device.simulator.warnings


def test_wheel_sensor_leds_are_disabled(open_device):
    assert open_device("wheel", "fw102c").simulator.devices["wheel"].flags["sensors"] == "0"


def test_ixon_properties_are_set_in_dependency_order_and_close_resets_gain(open_device):
    properties = {"Pre-Amp-Gain": "Gain 1", "ReadoutMode": "1.000 MHz", "Output_Amplifier": "Electron Multiplying"}
    device = open_device("camera", "ixon", properties=properties)
    core = device.simulator.camera
    assert {key: core.properties[key].value for key in properties} == properties
    device.driver.set_em_gain(200)
    assert core.em_gain == 200
    device.driver.close()
    assert core.em_gain == 1


def test_ignored_property_write_is_detected(open_device):
    with pytest.raises(DeviceError, match="CCDTemperature was set to '5' but reads back '0'"):
        open_device("camera", "ixon", properties={"CCDTemperature": "5"})


def test_devices_of_one_configuration_file_use_one_core(tmp_path, adapter_directory):
    config = tmp_path / "rig.cfg"
    config.write_text("Device,Cam,DemoCamera,DCam\nDevice,Filters,DemoCamera,DWheel\nProperty,Core,Initialize,1\n")
    source = {"config": config, "adapter_folder": adapter_directory}
    connections = Connections()
    camera = connections.open_camera(CameraSettings(device="Cam", **source))
    wheel = connections.open_wheel(MicroManagerSettings(device="Filters", **source))
    wheel.select_slot(4)
    assert camera.shape == (512, 512)
    assert wheel.read_slot() == 4
    with pytest.raises(DeviceError, match="has no device labelled 'Turntable'"):
        connections.open_stage(MicroManagerStageSettings(device="Turntable", **source))
    connections.close()


def test_missing_adapter_error_includes_interface_version(tmp_path):
    with pytest.raises(DeviceError, match=r"camera: cannot be loaded.*Device API version \d+"):
        Connections().open_camera(CameraSettings(adapter="Nothing", device="Cam", adapter_folder=tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="the adapter terminates the process only on Linux")
def test_andor_adapter_is_not_loaded_without_its_library(tmp_path, monkeypatch):
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(DeviceError, match="libandor"):
        Connections().open_camera(CameraSettings(adapter="Andor", device="Andor", adapter_folder=tmp_path))


def test_missing_plugin_error_includes_its_name():
    with pytest.raises(DeviceError, match="ring: there is no plug-in 'acme'"):
        Connections().open_ring(PluginSettings(driver="plugin", plugin="acme"))
