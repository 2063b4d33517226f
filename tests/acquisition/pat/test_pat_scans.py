"""PAT scans: element selection, deadlines, dropped pulses, replay and the frame stream."""

import inspect
import re
import runpy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tomoscope.core.errors import DeviceError, ScanError
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.protocol import PatProtocol
from tomoscope.drivers.stream import StreamRing
from tomoscope.simulator.pat.rig import PatSimulator
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Listener, Session


def find_log_entries(scan: StoredScan, kind):
    return [entry for entry in scan.read_events() if entry["kind"] == kind]


def read_frame_times_s(scan: StoredScan):
    return np.array([record.time_s for record in scan.records("sinogram")])


def test_sparse_scan_stores_selected_elements_and_positions(open_session, tmp_path):
    protocol = PatProtocol(wavelengths_nm=(850, 750))
    mapped_ring = {"driver": "stream", "channels": [*range(18, 2, -1)]}
    open_session("pat").run(protocol.copy_with(projections=16), tmp_path / "full.zarr")
    open_session("pat", ring=mapped_ring).run(protocol.copy_with(projections=4), tmp_path / "sparse.zarr")
    full_scan, sparse_scan = StoredScan(tmp_path / "full.zarr"), StoredScan(tmp_path / "sparse.zarr")
    assert sparse_scan.header.geometry.positions_mm == full_scan.header.geometry.positions_mm[::4]
    assert sparse_scan.header.wavelengths_nm == (850, 750)
    assert np.abs(sparse_scan.read("sinogram", 0).astype(int) - full_scan.read("sinogram", 0)[:, ::4]).std() < 30
    assert len(sparse_scan.records("sinogram")[0].pulse_energy_mj) == 2


def test_deadlines_are_absolute_and_light_is_off_between_points(open_session, scan_path):
    session: Session = open_session("pat")
    simulator: PatSimulator = session.simulator
    clock, switch_times_s = session.rig.clock, []
    simulator.lights["laser"].observer = lambda name, on: switch_times_s.append(clock.now())
    protocol = PatProtocol(schedule=[{"frames": 3, "interval_s": 2}, {"frames": 3, "interval_s": 60}])
    session.run(protocol, scan_path, listener=Listener(point=lambda point: point == 0 and clock.sleep(3.5)))
    scan = StoredScan(scan_path)
    times_s = read_frame_times_s(scan) - find_log_entries(scan, "series")[0]["time_s"]
    assert times_s[[0, 2, 3, 4, 5]] == pytest.approx(np.array([0, 4, 6, 66, 126]) + 0.3, abs=0.02)
    assert [entry["point"] for entry in find_log_entries(scan, "late")] == [1]
    emission_durations_s = np.diff(switch_times_s)[::2]
    assert emission_durations_s[-4:].max() < 0.4


def test_dropped_pulses_are_logged_with_their_time_point(open_session, scan_path):
    session: Session = open_session("pat")
    overflow = Fault(device="ring", kind="overflow", times=1)
    listener = Listener(point=lambda point: point == 1 and session.simulator.inject_faults([overflow]))
    outcome = session.run(PatProtocol(frames=4), scan_path, listener=listener)
    assert outcome.complete
    assert outcome.dropped == 3
    scan = StoredScan(scan_path)
    (entry,) = find_log_entries(scan, "dropped")
    assert entry["point"] == 2
    assert entry["pulses"] == 3
    assert np.diff(read_frame_times_s(scan)) == pytest.approx([0.1, 0.4, 0.1], abs=1e-3)


def test_resume_completes_scan_that_lacks_no_frame(open_session, scan_path):
    session: Session = open_session("pat")

    def interrupt_after_last_point(point):
        if point == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.run(PatProtocol(frames=2), scan_path, listener=Listener(point=interrupt_after_last_point))
    assert session.resume(scan_path).frames == 2
    assert StoredScan(scan_path).complete


def test_replay_reproduces_recording(open_session, tmp_path):
    open_session("pat").run(PatProtocol(frames=2, wavelengths_nm=(750, 850)), tmp_path / "a.zarr")
    profile_path = tmp_path / "replay.yaml"
    profile_path.write_text("modality: pat\nring: {driver: replay, recording: a.zarr, rate_hz: 1000}")
    with Session(profile_path) as session:
        session.run(session.profile.protocol.copy_with(frames=3), tmp_path / "b.zarr")
        with pytest.raises(DeviceError, match="ring: sends 750, 850 nm, but never 800 nm"):
            session.take(PatProtocol())
    original_scan, replayed_scan = StoredScan(tmp_path / "a.zarr"), StoredScan(tmp_path / "b.zarr")
    assert replayed_scan.header.geometry == original_scan.header.geometry
    assert replayed_scan.header.simulated
    assert "replay of a.zarr" in replayed_scan.header.notes[0]
    for index in range(3):
        assert np.array_equal(replayed_scan.read("sinogram", index), original_scan.read("sinogram", index % 2))


def test_insufficient_disk_space_prevents_scan_start(open_session, scan_path, monkeypatch):
    monkeypatch.setattr("tomoscope.acquisition.readiness.get_free_bytes", lambda path: 10**6)
    with pytest.raises(ScanError, match="takes up to 65 MB, and its disk has 1 MB free"):
        open_session("pat").run(PatProtocol(frames=1000), scan_path)
    assert not scan_path.exists()


def test_scan_from_documented_sender_detects_dropped_and_duplicate_pulses(open_session, scan_path, tmp_path):
    manual_text = (Path(__file__).parents[3] / "docs/rigs.md").read_text("utf-8")
    script_path = tmp_path / "sender.py"
    script_path.write_text(re.search(r"```python\n(.*?)```", manual_text, re.S)[1], "utf-8")
    (send_pulses,) = filter(inspect.isfunction, runpy.run_path(str(script_path)).values())
    ring_settings = {"driver": "stream", "port": 0, "timeout_s": 60}
    session: Session = open_session("pat", ring=ring_settings, laser=None, simulation=None, samples=32)
    ring: StreamRing = session.rig.ring
    original_start = ring.start
    pulses = [(counter, np.full((16, 32), counter), 800) for counter in (5, 6, 6, 9)]

    def start_ring_and_send_pulses(wavelengths_nm):
        original_start(wavelengths_nm)
        send_pulses(pulses, ring.address[1])

    with patch.object(ring, original_start.__name__, start_ring_and_send_pulses):
        outcome = session.run(PatProtocol(frames=3), scan_path)
        scan = StoredScan(scan_path)
        assert [scan.read("sinogram", index).mean() for index in range(3)] == [5, 6, 9]
        assert outcome.dropped == 2
        assert not scan.header.simulated
        pulses = [(1, np.zeros((16, 33)), 800)]
        with pytest.raises(DeviceError, match="ring: sends 16 x 33 samples, but the profile describes 16 x 32"):
            session.take(PatProtocol())
