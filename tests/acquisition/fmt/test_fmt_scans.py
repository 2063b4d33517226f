"""FMT scans: exposure, dark frames, silhouettes, cooling and resuming."""

import numpy as np
import pytest

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import FmtProfile
from tomoscope.core.protocol import FmtProtocol
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord
from tomoscope.simulator.fmt.rig import FmtSimulator
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Listener, Session

CHANNELS = ("excitation", "fluorescence")
PHOTONS_PER_COUNT = 4.97 / 0.6  # the simulated sensor's conversion gain over its quantum efficiency


def read_frames(scan: StoredScan, channel) -> list[tuple[FrameRecord, np.ndarray]]:
    return [(record, scan.read(channel, index).astype(float)) for index, record in enumerate(scan.records(channel))]


def compute_photon_rates(scan: StoredScan, channel):
    """Return each frame's photons per second and milliwatt before the filter, from its record and dark frames."""
    rates = []
    for record, frame in read_frames(scan, channel):
        dark_frames = [
            dark_frame
            for dark_record, dark_frame in read_frames(scan, f"{channel}_dark")
            if (dark_record.exposure_ms, dark_record.em_gain) == (record.exposure_ms, record.em_gain)
        ]
        assert len(dark_frames) == scan.header.protocol.darks
        counts = (frame - np.mean(dark_frames)).sum()
        sensitivity = record.exposure_ms / 1000 * record.em_gain * record.power_mw * record.transmission
        rates.append(counts * PHOTONS_PER_COUNT / sensitivity)
    return np.array(rates)


def find_log_entries(scan: StoredScan, kind):
    return [entry for entry in scan.read_events() if entry["kind"] == kind]


def record_gains_at_switch_on(simulator: FmtSimulator, gains):
    """Append the camera's EM gain to `gains` each time the laser is switched on."""
    simulator.lights["laser"].observer = lambda name, on: on and gains.append(simulator.camera.em_gain)


@pytest.mark.parametrize(
    "protocol_fields",
    [{}, {"power_mw": 0.1, "excitation": {"exposure_ms": 20}, "fluorescence": {"exposure_ms": 100, "em_gain": 12}}],
    ids=["automatic", "fixed"],
)
def test_records_recover_scene_photon_rate_at_each_angle(open_session, scan_path, protocol_fields):
    session: Session = open_session("fmt", simulation={"targets": [{"centre_xyz_mm": (5, 3, 7)}]})
    simulator: FmtSimulator = session.simulator
    assert session.run(FmtProtocol(**protocol_fields), scan_path).complete
    scan = StoredScan(scan_path)
    assert scan.complete
    assert scan.frame_count == 6
    assert scan.header.simulated
    for index, channel in enumerate(CHANNELS):
        assert [record.projection for record in scan.records(channel)] == [0, 1, 2]
        assert [record.angle_deg for record in scan.records(channel)] == [0, 120, 240]
        expected = [simulator.scene.render_light(angle_deg)[index].sum() for angle_deg in (0, 120, 240)]
        assert compute_photon_rates(scan, channel) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("sample_fields", "yield_per_mm"), [({"diameter_mm": 12}, 0.05), ({}, 1e-3), ({"mua_per_mm": 0.02}, 1e-3)]
)
def test_auto_exposure_stays_within_sensor_range(open_session, scan_path, sample_fields, yield_per_mm):
    target = {"centre_xyz_mm": (2, 1, 7), "yield_per_mm": yield_per_mm}
    session: Session = open_session("fmt", simulation={"targets": [target]})
    outcome = session.run(FmtProtocol(darks=1), scan_path, Sample(**sample_fields))
    assert outcome.warnings == ()
    for channel in CHANNELS:
        for record, frame in read_frames(StoredScan(scan_path), channel):
            assert 0.04 < frame.max() / record.full_scale < 1


def test_auto_exposure_follows_dye_uptake_after_baseline(open_session, scan_path):
    session: Session = open_session("fmt", simulation={"uptake_s": 200})
    simulator: FmtSimulator = session.simulator
    schedule = [{"frames": 1}, {"frames": 4, "interval_s": 30, "after_injection": True}]
    listener = Listener(progress=lambda _: session.rig.status.awaiting_injection and session.mark_injected())
    assert session.run(FmtProtocol(projections=1, darks=1, schedule=schedule), scan_path, listener=listener).complete
    scan = StoredScan(scan_path)
    assert all(frame.max() < record.full_scale for record, frame in read_frames(scan, "fluorescence"))
    assert scan.records("fluorescence")[0].em_gain == 300
    assert find_log_entries(scan, "retaken")
    injected_s = find_log_entries(scan, "injected")[0]["time_s"]
    since_injection_s = np.array([record.time_s for record in scan.records("fluorescence")]) - injected_s
    plateau_rate = simulator.scene.render_light(0, 1e9)[1].sum()
    expected_uptake = -np.expm1(-since_injection_s.clip(0) / 200)
    assert compute_photon_rates(scan, "fluorescence") / plateau_rate == pytest.approx(expected_uptake, abs=0.01)


@pytest.mark.parametrize("fluorescence", [{}, {"exposure_ms": 1500, "em_gain": 300}], ids=["automatic", "fixed"])
def test_baseline_em_gain_is_not_applied_after_injection(open_session, scan_path, fluorescence):
    session: Session = open_session("fmt", simulation={"uptake_s": 200})
    simulator: FmtSimulator = session.simulator
    applied_gains = []

    def inject_dye(_):
        if session.rig.status.awaiting_injection:
            record_gains_at_switch_on(simulator, applied_gains)
            session.mark_injected()
            session.rig.clock.sleep(600)

    schedule = [{"frames": 1}, {"frames": 1, "after_injection": True}]
    protocol = FmtProtocol(projections=1, darks=1, schedule=schedule, fluorescence=fluorescence)
    outcome = session.run(protocol, scan_path, listener=Listener(progress=inject_dye))
    scan = StoredScan(scan_path)
    assert scan.records("fluorescence")[0].em_gain == 300
    assert max(applied_gains) == 1
    assert len(outcome.warnings) == (1 if fluorescence else 0)
    assert all("too bright" in warning for warning in outcome.warnings)
    expected_rate = 0.95 * simulator.scene.render_light(0, 1e9)[1].sum()
    assert compute_photon_rates(scan, "fluorescence")[1] == pytest.approx(expected_rate, rel=0.02)


def test_bright_light_lowers_fixed_em_gain_before_exposure(open_session, scan_path):
    session: Session = open_session("fmt")
    applied_gains = []
    record_gains_at_switch_on(session.simulator, applied_gains)
    protocol = FmtProtocol(
        projections=1, excitation={"exposure_ms": 50, "em_gain": 300}, fluorescence={"exposure_ms": 9}
    )
    assert "too bright for EM gain 300" in session.run(protocol, scan_path).warnings[0]
    assert max(applied_gains) == StoredScan(scan_path).records("excitation")[0].em_gain < 10


def test_saturating_fixed_exposure_is_applied_with_warning(open_session, scan_path):
    session: Session = open_session("fmt")
    outcome = session.run(FmtProtocol(projections=1, excitation={"exposure_ms": 1000}), scan_path)
    assert outcome.warnings == ("camera: some excitation frames are saturated. Lower the exposure, gain or power.",)


def test_silhouettes_are_validated_and_acquired(open_session, scan_path):
    session: Session = open_session("fmt")
    with pytest.raises(InputError, match="too few"):
        session.run(FmtProtocol(silhouettes=4), scan_path, Sample(shape="silhouettes"))
    with pytest.raises(InputError, match="need a backlight"):
        open_session("fmt", backlight=None).run(FmtProtocol(), scan_path, Sample(shape="silhouettes"))
    session.run(FmtProtocol(projections=1, silhouettes=2), scan_path)
    (_, front_frame), (back_record, _) = read_frames(StoredScan(scan_path), "silhouette")
    assert back_record.angle_deg == 180
    assert back_record.em_gain == 1
    assert front_frame[30, 32] < 300 < 0.2 * back_record.full_scale < front_frame[2, 2] < back_record.full_scale


@pytest.mark.parametrize("should_wait", [True, False])
def test_scan_applies_wait_for_cooling_option(open_session, small_profiles, scan_path, should_wait):
    profile: FmtProfile = small_profiles["obis+smc100"]
    camera = profile.camera.copy_with(cooling_timeout_s=600)
    session: Session = open_session("fmt", camera=camera, simulation={"starts_warm": True})
    outcome = session.run(FmtProtocol(projections=1, wait_for_cooling=should_wait), scan_path)
    assert (StoredScan(scan_path).records("excitation_dark")[0].temperature_c <= -68) == should_wait
    assert any("temperature" in warning for warning in outcome.warnings) != should_wait


def test_duration_estimate_matches_elapsed_time(open_session, scan_path):
    session: Session = open_session("fmt", power_mw=0.1)
    exposures = {"excitation": {"exposure_ms": 50}, "fluorescence": {"exposure_ms": 200, "em_gain": 5}}
    protocol = FmtProtocol(projections=6, frames=2, **exposures)
    started_at = session.rig.clock.now()
    readiness = session.readiness(protocol, scan_path)
    session.run(protocol, scan_path)
    assert readiness.ready
    assert readiness.duration_s == pytest.approx(session.rig.clock.now() - started_at, rel=0.3)


def test_frame_is_stored_before_listener_runs_and_listener_errors_are_caught(open_session, scan_path):
    session: Session = open_session("fmt")
    was_stored = []

    def check_frame_and_raise(frame):
        scan = StoredScan(scan_path)
        newest_index = len(scan.records(frame.channel)) - 1
        was_stored.append(np.array_equal(scan.read(frame.channel, newest_index), frame.data))
        raise RuntimeError("the display failed")

    listener = Listener(frame=check_frame_and_raise)
    assert session.run(FmtProtocol(projections=1, darks=1), scan_path, listener=listener).complete
    assert was_stored == [True] * 4


def test_resume_acquires_only_missing_frames(open_session, scan_path):
    first_session: Session = open_session("fmt", simulation={"seed": 5, "targets": "random"})
    listener = Listener(progress=lambda progress: progress.done == 7 and first_session.stop())
    assert not first_session.run(FmtProtocol(frames=2, darks=1), scan_path, listener=listener).complete
    stopped_scan = StoredScan(scan_path)
    original_frame = stopped_scan.read("excitation", 2)
    assert stopped_scan.frame_count == 7
    assert stopped_scan.outcome == "stopped"

    profile: FmtProfile = first_session.profile
    for changes, expected_message in (
        ({"name": "other"}, "cannot resume"),
        ({"geometry": profile.geometry.copy_with(pixel_mm=0.5)}, "geometry has changed"),
        ({"camera": profile.camera.copy_with(properties={})}, "camera.properties has changed"),
    ):
        with pytest.raises(InputError, match=expected_message):
            open_session("fmt", **changes).resume(scan_path)

    second_session: Session = open_session("fmt")
    assert second_session.resume(scan_path).frames == 12
    scan = StoredScan(scan_path)
    assert scan.complete
    assert np.array_equal(scan.read("excitation", 2), original_frame)
    for channel in CHANNELS:
        records = scan.records(channel)
        assert [record.point for record in records] == [0, 0, 0, 1, 1, 1]
        assert [record.projection for record in records] == [0, 1, 2, 0, 1, 2]
        assert np.all(np.diff([record.time_s for record in records]) > 0)
        rates = compute_photon_rates(scan, channel)
        assert rates[3:] == pytest.approx(rates[:3], rel=0.02)
    with pytest.raises(InputError, match="nothing to resume"):
        second_session.resume(scan_path)


@pytest.mark.parametrize("driver", ["smc100", "zaber"])
def test_scan_starts_while_stage_is_moving(open_session, scan_path, driver):
    session: Session = open_session("fmt", stage={"driver": driver, "port": "any"})
    simulator: FmtSimulator = session.simulator
    simulator.stage.start_homing()
    assert session.run(FmtProtocol(projections=1, darks=1), scan_path).complete
