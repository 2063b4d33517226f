"""Scans on simulated devices that behave as their manufacturers' code describes."""

import numpy as np
import pytest

from tomoscope.core.errors import DeviceError, ScanError
from tomoscope.core.instrument.profile import FmtProfile
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.protocol import FmtProtocol
from tomoscope.simulator.devices.lasers import SimulatedCobolt
from tomoscope.simulator.devices.mmcore import IxonCore
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows import live
from tomoscope.workflows.live import Session, Shot, Stopped

ADAPTER = {"driver": "micro-manager", "adapter": "Any", "device": "Any"}
COBOLT = {"driver": "cobolt", "port": "any"}
PROTOCOL = FmtProtocol(
    projections=3, darks=1, excitation={"exposure_ms": 20}, fluorescence={"exposure_ms": 20, "em_gain": 20}
)


@pytest.fixture
def open_rig(small_profiles, open_session, monkeypatch):
    """Opens an FMT session. `prepare_simulator` changes the simulator before any driver connects to it."""

    def open_fmt_rig(prepare_simulator=lambda simulator: None, camera=None, **changes) -> Session:
        profile: FmtProfile = small_profiles["obis+smc100"]
        create_rig = live.create_rig

        def create_prepared_rig(*arguments):
            rig = create_rig(*arguments)
            prepare_simulator(rig.simulator)
            return rig

        with monkeypatch.context() as patches:
            patches.setattr(live, "create_rig", create_prepared_rig)
            return open_session("fmt", camera=profile.camera.copy_with(**camera or {}), **changes)

    return open_fmt_rig


def measure_rate(session: Session, shot: Shot) -> float:
    """Return the frame's mean counts above the bias, divided by its recorded exposure and gain."""
    (frame,) = session.take([shot])
    return (frame.data.mean() - 200) / frame.record.exposure_ms / frame.record.em_gain


@pytest.mark.parametrize("pause_commands", [("l0r", "l1r"), ("las:paus 1", "las:paus 0"), ()], ids=str)
def test_cobolt_with_autostart_scans_with_one_start_up(open_rig, scan_path, pause_commands):
    def shut_down_laser(simulator):
        simulator.devices["laser"].pause_commands = pause_commands
        simulator.devices["laser"].handle_command("l0")
        simulator.clock.sleep(1)

    session = open_rig(shut_down_laser, laser=COBOLT)
    laser: SimulatedCobolt = session.simulator.devices["laser"]
    assert session.run(PROTOCOL, scan_path).complete
    assert laser.start_up_count == 1
    assert laser.has_autostart
    assert laser.min_command_interval_s >= 0.0999
    assert not session.simulator.is_light_on()
    assert measure_rate(session, Shot()) == pytest.approx(measure_rate(open_rig(), Shot(angle_deg=240)), rel=0.02)


def test_cobolt_start_up_waits_for_the_key(open_rig, caplog):
    session = open_rig(laser=COBOLT)
    laser: SimulatedCobolt = session.simulator.devices["laser"]
    laser.needs_key_cycle = True
    laser.handle_command("l0")
    with pytest.raises(DeviceError, match=r"laser: did not finish its start-up .* key"):
        session.take([Shot()])
    assert "key" in caplog.text
    laser.cycle_key()
    assert not session.simulator.is_light_on()  # the aborted start-up cannot emit later

    handle_command, due_time = laser.handle_command, session.rig.clock.now() + 60

    def cycle_key_when_due(line):
        if session.rig.clock.now() > due_time:
            laser.cycle_key()
        return handle_command(line)

    laser.handle_command = cycle_key_when_due
    assert measure_rate(session, Shot()) > 1
    assert laser.start_up_count == 1


def test_cobolt_is_shut_down_if_pausing_leaves_it_emitting(open_rig):
    session = open_rig(laser=COBOLT)
    laser: SimulatedCobolt = session.simulator.devices["laser"]
    handle_command = laser.handle_command
    laser.handle_command = lambda line: "OK\r\n" if line == "l0r" else handle_command(line)
    session.take([Shot(power_mw=5)])
    assert not session.simulator.is_light_on()


def test_light_stays_off_for_3_s_after_a_gain_change(open_rig, scan_path):
    session = open_rig()
    core: IxonCore = session.simulator.camera
    clock, set_property = session.rig.clock, core.setProperty
    change_times, delays_s = [], {True: [], False: []}

    def record_gain_change(label, key, value):
        previous_gain = core.em_gain
        set_property(label, key, value)
        if core.em_gain != previous_gain:
            change_times.append(clock.now())

    def record_switch(name, on):
        if on and change_times:
            delays_s[core.em_gain == 1].append(clock.now() - change_times[-1])

    core.setProperty, session.simulator.lights["laser"].observer = record_gain_change, record_switch
    session.run(PROTOCOL.copy_with(frames=2, interval_s=30), scan_path)
    session.take([Shot("fluorescence", em_gain=20)])
    session.take([Shot()])
    assert min(delays_s[True]) >= 3
    assert min(delays_s[False]) >= 3


def test_gain_slew_and_wheel_overlap_both_stage_moves(open_rig):
    linear_stage = {"driver": "smc100", "port": "any", "address": 2, "limits_mm": (0, 20), "speed_mm_s": 2}
    session = open_rig(linear_stage=linear_stage)
    first_shot = Shot("fluorescence", em_gain=20, angle_deg=0, height_mm=5)
    first_frame, second_frame = session.take([first_shot, Shot(angle_deg=200, height_mm=10)])
    assert second_frame.record.time_s - first_frame.record.time_s == pytest.approx(3, abs=0.2)  # not 3 + 1 + 2.5 + 2.5


def test_30_s_exposure_delivers_its_frame(open_rig):
    (frame,) = open_rig().take([Shot(exposure_ms=30_000, dark=True)])
    assert frame.record.exposure_ms == 30_000
    assert np.median(frame.data) == pytest.approx(200, abs=2)


def test_stop_returns_immediately_from_a_30_s_exposure(open_rig):
    session = open_rig()
    simulator, clock = session.simulator, session.rig.clock
    expected_rate = measure_rate(session, Shot())
    core: IxonCore = simulator.camera
    count_images, stop_times = core.getRemainingImageCount, []

    def stop_on_first_poll():
        if not stop_times:
            stop_times.append(clock.now())
            session.stop()
        return count_images()

    core.getRemainingImageCount = stop_on_first_poll
    with pytest.raises(Stopped):
        session.take([Shot(exposure_ms=30_000)])
    session.rig.refresh_devices()
    assert not simulator.is_light_on()
    assert clock.now() - stop_times[0] < 0.5
    assert measure_rate(session, Shot()) == pytest.approx(expected_rate, rel=0.02)  # not the aborted frame


def test_gain_is_lowered_after_an_aborted_exposure_ends(open_rig):
    session = open_rig()
    core: IxonCore = session.simulator.camera
    core.getRemainingImageCount = lambda: session.stop()
    with pytest.raises(Stopped):
        session.take([Shot(exposure_ms=30_000, em_gain=100, dark=True)])
    session.rig.clock.sleep(31)
    session.rig.refresh_devices()
    assert core.em_gain == 1


@pytest.mark.parametrize("name", ["wheel", "laser"])
def test_frames_wait_for_an_adapter_without_state_feedback(open_rig, name):
    def preset_wheel_slot(simulator):
        simulator.wheel.select_slot(4)
        simulator.clock.sleep(5)

    camera = {"gain_settle_s": 0}
    session, reference_session = open_rig(preset_wheel_slot, camera, **{name: ADAPTER}), open_rig()
    session.rig.clock.sleep(3)
    for shot in (Shot(), Shot("fluorescence"), Shot()):
        assert measure_rate(session, shot) == pytest.approx(measure_rate(reference_session, shot), rel=0.03)
    _, dark_frame = session.take([Shot(), Shot(dark=True)])
    assert dark_frame.data.mean() == pytest.approx(200, abs=1)


def test_frame_waits_for_a_wheel_move_whose_exchange_failed(open_rig):
    session = open_rig(filters={"excitation": {"slot": 1, "transmission": 0.01}, "fluorescence": {"slot": 4}})
    expected_rate = measure_rate(session, Shot())
    session.take([Shot("fluorescence")])
    session.simulator.inject_faults([Fault(device="wheel", kind="vanished-port", step=1, lasts_s=0.1)])
    with pytest.raises(DeviceError, match=r"wheel: .* disconnected"):
        session.take([Shot()])
    session.simulator.clear_faults()
    assert measure_rate(session, Shot()) == pytest.approx(expected_rate, rel=0.02)


def test_record_has_the_exposure_that_frame_transfer_imposes(open_rig):
    session = open_rig(camera={"properties": {"FrameTransfer": "On"}}, power_mw=0.1)
    (frame,) = session.take([Shot(exposure_ms=2)])
    assert frame.record.exposure_ms == 30
    assert "exposes for 30 ms" in session.rig.warnings[0]
    expected_rate = measure_rate(open_rig(power_mw=0.1), Shot(exposure_ms=30))
    assert measure_rate(session, Shot(exposure_ms=2)) == pytest.approx(expected_rate, rel=0.02)


def test_cooling_wait_reads_the_true_temperature(open_rig):
    session = open_rig(camera={"cooling_timeout_s": 600}, simulation={"starts_warm": True})
    session.rig.wait_until_cool(lambda activity: None)
    assert session.rig.status.temperature_c == pytest.approx(-70, abs=2)


@pytest.mark.parametrize("cause", ["Conventional", "non-linear"])
def test_unavailable_or_nonlinear_em_gain_is_rejected(open_rig, scan_path, cause):
    def use_old_gain_scale(simulator):
        simulator.camera.properties["Gain"].limits = (0, 255)

    if cause == "Conventional":
        session = open_rig(camera={"properties": {"Output_Amplifier": "Conventional"}})
    else:
        session = open_rig(use_old_gain_scale)
    with pytest.raises(DeviceError, match=f"camera: .*{cause}"):
        session.take([Shot(em_gain=100, dark=True)])
    with pytest.raises(ScanError, match=f"camera: .*{cause}"):
        session.run(PROTOCOL, scan_path)
    assert not scan_path.exists()
    assert session.meter_exposure(Shot("fluorescence"), max_exposure_ms=1).em_gain == 1


@pytest.mark.parametrize("driver", ["obis", "cobolt"])
def test_key_off_error_is_reported_and_dark_frames_are_allowed(open_rig, driver):
    session = open_rig(laser={"driver": driver, "port": "any"})
    session.simulator.inject_faults([Fault(device="laser", kind="key-off")])
    with pytest.raises(DeviceError, match="laser: its key is off"):
        session.take([Shot()])
    assert session.rig.status.interlock_closed is not False
    assert len(session.take([Shot(dark=True)])) == 1


@pytest.mark.parametrize("driver", ["smc100", "zaber"])
def test_controller_limits_are_checked_before_the_scan(open_rig, scan_path, driver):
    def narrow_limits(simulator):
        simulator.stage.limits = (-170.0, 170.0)

    session = open_rig(narrow_limits, stage={"driver": driver, "port": "any"})
    with pytest.raises(ScanError, match=r"stage: cannot reach 240°.* -170 to 170°"):
        session.run(PROTOCOL, scan_path)
    assert not scan_path.exists()
    stage = {"driver": driver, "port": "any", "limits_deg": (-170, 170)}
    assert open_rig(narrow_limits, stage=stage).run(PROTOCOL, scan_path).complete
    assert [record.angle_deg for record in StoredScan(scan_path).records("excitation")] == [0, 120, 240]


def test_zaber_with_an_arbitrary_zero_is_homed(open_rig):
    def set_arbitrary_zero(simulator):
        assert " WH " in simulator.devices["stage"].handle_command("/1 1 set pos 0")

    session = open_rig(set_arbitrary_zero, stage={"driver": "zaber", "port": "any"})
    session.move_to(90)
    assert session.simulator.stage.position == pytest.approx(90)


@pytest.mark.parametrize("driver", ["smc100", "zaber"])
def test_slow_homing_does_not_time_out(open_rig, driver):
    session = open_rig(stage={"driver": driver, "port": "any", "speed_deg_s": 400})
    session.simulator.stage.homing_speed = 1.5
    session.move_to(90)
    assert session.simulator.stage.position == pytest.approx(90)


def test_every_light_that_stays_on_is_reported(open_rig):
    session = open_rig(backlight={"driver": "obis", "port": "other"})
    for name in ("laser", "backlight"):
        session.rig.lights.switch_on(name, None)
        session.simulator.devices[name].handle_command = lambda line: ""
    with pytest.raises(DeviceError, match=r"^laser: MAY STILL BE ON.*\nbacklight: MAY STILL BE ON"):
        session.rig.switch_lights_off()
    for name in ("laser", "backlight"):
        del session.simulator.devices[name].handle_command
