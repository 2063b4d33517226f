"""Session operations, previews and live reconstruction, from several threads."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tomoscope.core.errors import DeviceError, InputError
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.protocol import FmtProtocol, PatProtocol
from tomoscope.core.sample import Sample
from tomoscope.simulator.fmt.rig import FmtSimulator
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows import live_reconstruction
from tomoscope.workflows.live import Listener, Session, Shot, Stopped

TIMEOUT_S = 60


def test_preview_yields_to_jog_and_ends_on_fault(open_session):
    session: Session = open_session("fmt")
    received = queue.Queue()
    session.start_preview(Shot(), received.put, received.put)
    assert received.get(timeout=TIMEOUT_S).data.max() > 1000
    session.jog(30)
    while received.get(timeout=TIMEOUT_S).record.angle_deg != 30:
        pass
    session.simulator.inject_faults([Fault(device="laser", kind="open-interlock")])
    while not isinstance(item := received.get(timeout=TIMEOUT_S), DeviceError):
        pass
    assert "interlock" in str(item)
    assert not session.is_previewing
    assert not session.simulator.is_light_on()


def test_scan_ends_preview(open_session, scan_path):
    session: Session = open_session("pat")
    received = queue.Queue()
    session.start_preview(PatProtocol(projections=4), received.put, received.put)
    assert received.get(timeout=TIMEOUT_S).data.shape == (1, 4, 2032)
    assert session.run(PatProtocol(frames=2), scan_path).complete
    assert not session.is_previewing
    assert not session.simulator.is_light_on()


def test_stop_between_steps_ends_only_current_operation(open_session):
    session: Session = open_session("fmt")
    with session.reserve_rig("Calibrating"):
        session.take([Shot()])
        session.stop()
        with pytest.raises(Stopped):
            session.take([Shot()])
    assert len(session.take([Shot()])) == 1


def test_concurrent_operation_is_rejected(open_session):
    session: Session = open_session("fmt")
    with (
        session.reserve_rig("Calibrating"),
        ThreadPoolExecutor() as executor,
        pytest.raises(InputError, match="is busy"),
    ):
        executor.submit(session.jog, 5).result()


def test_pause_switches_light_off(open_session, scan_path):
    session: Session = open_session("pat")
    paused_states, light_states = [], []

    def continue_when_paused(progress):
        if progress.activity == "Paused":
            paused_states.append(session.rig.status.paused)
            light_states.append(session.simulator.is_light_on())
            session.note("moved the <nose> cone")
            session.pause(False)

    listener = Listener(point=lambda point: point == 0 and session.pause(), progress=continue_when_paused)
    assert session.run(PatProtocol(frames=3), scan_path, listener=listener).dropped == 0
    assert paused_states == [True]
    assert light_states == [False]
    kinds = [entry["kind"] for entry in StoredScan(scan_path).read_events()]
    assert kinds == ["series", "paused", "note", "continued", "closed"]


def test_injection_mark_applies_to_next_scan(open_session, scan_path):
    session: Session = open_session("pat")
    session.mark_injected()
    session.rig.clock.sleep(90)
    session.run(PatProtocol(), scan_path)
    assert StoredScan(scan_path).read_events()[0] == {"kind": "injected", "time_s": pytest.approx(-90, abs=30)}


def test_auto_exposure_selects_settings_for_brightest_angle(open_session):
    session: Session = open_session("fmt", simulation={"targets": [{"centre_xyz_mm": (-10, 0, 7)}]})
    protocol = session.auto_exposure(FmtProtocol(projections=4))
    exposure_ms, em_gain = protocol.fluorescence.exposure_ms, protocol.fluorescence.em_gain
    frames = session.take(Shot("fluorescence", exposure_ms, em_gain, angle_deg=angle) for angle in protocol.angles_deg)
    assert 0.2 < max(frame.data.max() / frame.record.full_scale for frame in frames) < 0.6


@pytest.mark.parametrize(
    "shot",
    [Shot(power_mw=51), Shot(em_gain=301), Shot(exposure_ms=0), Shot(exposure_ms=float("nan")), Shot(power_mw=0)],
)
def test_out_of_range_shot_is_rejected_before_light_is_on(open_session, shot):
    session: Session = open_session("fmt")
    simulator: FmtSimulator = session.simulator
    with pytest.raises(InputError, match="this rig's"):
        session.take([Shot(), shot])
    assert simulator.faults.step_count == 0


def test_frames_match_simulated_camera_errors(open_session):
    camera_errors = {
        "seed": 3,
        "em_gain": 0.2,
        "conversion_gain": 0.1,
        "hot_pixels": 5,
        "flat_field": 0.3,
        "bleed_through": 1e-4,
    }
    session: Session = open_session("fmt", simulation={"camera_errors": camera_errors, "targets": "none"})
    truth = session.simulator.get_ground_truth()["devices"]

    def measure_signal(*settings):
        """Return a dark-corrected frame, and its variance in excess of the read noise of 11 counts."""
        first, second, dark = session.take([Shot(*settings), Shot(*settings), Shot(*settings, dark=True)])
        counts = first.data.astype(float)
        return counts - dark.data, (counts - second.data).var() / 2 - 11**2

    with session.load_sample_temporarily(None):
        flat, variance = measure_signal("silhouette", 20)
        amplified, amplified_variance = measure_signal("silhouette", 2, 10)
    assert flat.mean() / variance == pytest.approx(truth["electrons_per_count"], rel=0.08)
    assert amplified.mean() / flat.mean() == pytest.approx(truth["em_gain_factor"], rel=0.01)
    excess_noise = amplified_variance / variance / (10 * truth["em_gain_factor"] ** 2)
    assert excess_noise == pytest.approx(1.9, rel=0.1)
    assert flat[:2, :2].mean() / flat[30:34, 30:34].mean() == pytest.approx(0.71, abs=0.05)
    (dark_frame,) = session.take([Shot(exposure_ms=5000, dark=True)])
    assert np.argwhere(dark_frame.data > 400).tolist() == truth["hot_pixels"]

    def measure_rate(channel, exposure_ms, transmission):
        signal, _ = measure_signal(channel, exposure_ms)
        return signal.sum() / exposure_ms / transmission

    excitation_rate = measure_rate("excitation", 20, 0.01)
    assert measure_rate("fluorescence", 1500, 1) / excitation_rate == pytest.approx(1e-4, rel=0.03)
    with session.load_sample_temporarily(Sample(), power_loss=0.15):
        assert measure_rate("excitation", 20, 0.01) == pytest.approx(0.85 * excitation_rate, rel=0.01)


def test_live_reconstruction_skips_to_newest_point_without_blocking_scan(open_session, scan_path, monkeypatch):
    scan_finished, results = threading.Event(), []

    def return_options_after_scan(scan, **options):
        assert scan_finished.wait(TIMEOUT_S)
        return options

    monkeypatch.setattr(live_reconstruction, "prepare_reconstruction", lambda scan, **options: None)
    monkeypatch.setattr(live_reconstruction, "reconstruct", return_options_after_scan)
    live = live_reconstruction.LiveReconstructor(
        lambda point, result: results.append(result), results.append, pixels=64
    )
    listener = Listener(started=live.started, point=live.point)
    open_session("pat").run(PatProtocol(frames=20), scan_path, listener=listener)
    assert results == []
    live.configure(pixels=32)
    scan_finished.set()
    live.close()
    assert len(results) <= 2
    assert results[-1] == {"pixels": 32, "frame": 19}
