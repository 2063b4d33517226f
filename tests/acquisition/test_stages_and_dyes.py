"""The linear stage of both modalities, and FMT rigs with several dyes."""

import pytest

from tomoscope.core.errors import DeviceError, InputError, ScanError
from tomoscope.core.instrument.profile import FmtProfile
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.protocol import FmtProtocol, PatProtocol
from tomoscope.simulator.remote.server import SimulatorServer
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Session, Shot

CONTROLLERS = {
    "smc100": {"driver": "smc100", "port": "any", "address": 2},
    "zaber": {"driver": "zaber", "port": "any", "microstep_um": 0.047625},
    "micro-manager": {"driver": "micro-manager", "adapter": "Any", "device": "Any", "homing": True},
}
LINEAR_STAGE = CONTROLLERS["smc100"] | {"limits_mm": (2, 20)}


@pytest.mark.parametrize("modality", ["fmt", "pat"])
@pytest.mark.parametrize("driver", CONTROLLERS)
def test_stage_is_homed_and_reaches_the_height(open_session, modality, driver):
    mounting_settings = {"limits_mm": (2, 20), "zero_height_mm": 25, "reversed": True}
    session: Session = open_session(modality, linear_stage=CONTROLLERS[driver] | mounting_settings)
    session.move_to_height(12.5)
    session.move_to_height(7)
    assert session.simulator.linear_stage.is_homed
    assert session.simulator.linear_stage.position == pytest.approx(18, abs=1e-3)
    assert session.simulator.height_mm == session.rig.status.height_mm == 7


@pytest.mark.parametrize(("modality", "protocol_type"), [("fmt", FmtProtocol), ("pat", PatProtocol)])
def test_unreachable_heights_are_rejected_before_the_scan(open_session, scan_path, modality, protocol_type):
    protocol = protocol_type(heights_mm=(5, 1))
    with pytest.raises(InputError, match="has no linear_stage"):
        open_session(modality).run(protocol, scan_path)
    with pytest.raises(InputError, match="height of 1 mm: its limits are 2 to 20 mm"):
        open_session(modality, linear_stage=LINEAR_STAGE).run(protocol, scan_path)
    session: Session = open_session(modality, linear_stage=LINEAR_STAGE)
    session.rig.height_axis.driver.limits = (0, 10)
    with pytest.raises(ScanError, match="linear_stage: cannot reach 12 mm"):
        session.run(protocol_type(heights_mm=(5, 12)), scan_path)
    assert not scan_path.exists()


@pytest.mark.parametrize("rig_name", ["heights+dyes", "slices+repeats"])
def test_light_is_on_only_at_the_recorded_heights(small_profiles, scan_path, rig_name):
    profile = small_profiles[rig_name]
    with Session(profile, realtime=False) as session:
        simulator, heights_mm = session.simulator, set()
        for light in simulator.lights.values():
            light.observer = lambda name, on: heights_mm.add(simulator.height_mm)
        session.run(profile.protocol, scan_path)
    records = StoredScan(scan_path).records(profile.protocol.channels[0])
    assert heights_mm == {record.height_mm for record in records} == set(profile.protocol.heights_mm)


def test_estimate_counts_homing_and_moves(open_session, scan_path):
    session: Session = open_session("pat", linear_stage=LINEAR_STAGE | {"speed_mm_s": 0.5, "settle_s": 1})
    protocol = PatProtocol(heights_mm=(4, 10, 18), frames=2)
    estimate_s, started_at = session.readiness(protocol).duration_s, session.rig.clock.now()
    session.run(protocol, scan_path)
    assert estimate_s == pytest.approx(session.rig.clock.now() - started_at, rel=0.3)


@pytest.mark.parametrize("rig_name", ["obis+smc100", "cobolt+zaber", "heights+dyes"])
def test_fmt_estimate_counts_settling_times(small_profiles, scan_path, rig_name):
    profile: FmtProfile = small_profiles[rig_name]
    protocol = profile.protocol.copy_with(
        projections=4, excitation={"exposure_ms": 20}, fluorescence={"exposure_ms": 100, "em_gain": 5}
    )
    with Session(profile, realtime=False) as session:
        estimate_s, started_at = session.readiness(protocol).duration_s, session.rig.clock.now()
        session.run(protocol, scan_path)
        assert estimate_s == pytest.approx(session.rig.clock.now() - started_at, rel=0.15)


def test_shot_without_a_height_returns_to_the_default(open_session):
    session: Session = open_session("fmt", linear_stage=LINEAR_STAGE)
    session.take([Shot(height_mm=10), Shot()])
    assert session.simulator.height_mm == session.profile.geometry.source_height_mm


def test_each_dye_uses_its_configured_laser_filter_and_power(small_profiles):
    profile: FmtProfile = small_profiles["heights+dyes"]
    profile = profile.copy_with(dyes=profile.dyes | {"Cy5": profile.dyes["Cy5"].copy_with(power_mw=0.5)})
    with Session(profile, realtime=False) as session:
        simulator, light_paths = session.simulator, []
        for light in simulator.lights.values():
            light.observer = lambda name, on: on and light_paths.append((name, simulator.wheel.slot))
        frames = session.take([Shot("fluorescence", dye=dye) for dye in ("ICG", "Cy5")])
        assert light_paths == [("laser", 2), ("Cy5 laser", 6)]
        assert [(frame.record.dye, frame.record.power_mw) for frame in frames] == [("ICG", 0.2), ("Cy5", 0.5)]
        assert simulator.lights["Cy5 laser"].power_mw == pytest.approx(0.5)
        with pytest.raises(InputError, match="no dye 'FITC': choose from ICG, Cy5"):
            session.take([Shot(dye="FITC")])
        simulator.inject_faults([Fault(device="laser", kind="open-interlock", step=2)])
        with pytest.raises(DeviceError, match=r"^laser: its interlock is open"):  # the enclosure is the same
            session.take([Shot(exposure_ms=2000, dye="Cy5")])
        assert not simulator.is_light_on()


def test_watchdog_controls_the_laser_of_each_dye(small_profiles):
    with SimulatorServer(small_profiles["heights+dyes"]) as server, Session(server.profile) as session:
        session.rig.switch_light_on("Cy5 laser", 1.0)
        assert server.simulator.lights["Cy5 laser"].on
        session.rig.lights.process.stdin.close()  # as when the main process is killed
        session.rig.lights.process.wait(60)
        assert not server.simulator.is_light_on()
        session.rig.lights.possibly_on.clear()


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"dyes": {"A": {}, "B": {"power_mw": 1}}}, "A and B need different lasers or different fluorescence filters"),
        ({"dyes": {"A": {"power_mw": 60}}}, "the power_mw of A is above its max_power_mw"),
        ({"dyes": {"../A": {}}}, "the dye name"),
        ({"linear_stage": LINEAR_STAGE | {"limits_mm": (10, 20)}}, "source_height_mm, the default height, is outside"),
        ({"linear_stage": LINEAR_STAGE | {"driver": "zaber"}}, "needs microstep_um"),
        ({"linear_stage": LINEAR_STAGE | {"port": "simulated-stage", "address": 1}}, "need different addresses"),
    ],
)
def test_inconsistent_profiles_are_rejected(small_profiles, changes, expected_message):
    with pytest.raises(InputError, match=expected_message):
        small_profiles["obis+smc100"].copy_with(**changes)
