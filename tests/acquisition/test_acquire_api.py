"""`acquire` and ScanJob: the stored request, resuming, and the options of a live series."""

import queue
from dataclasses import replace
from unittest.mock import patch

import pytest

from tomoscope import load_result, reconstruct
from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.protocol import FmtProtocol, PatProtocol
from tomoscope.core.sample import Sample
from tomoscope.simulator.pat.rig import PatSimulator
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.acquire.api import acquire
from tomoscope.workflows.acquire.job import ScanJob
from tomoscope.workflows.live import Listener, Session


def test_acquire_stores_result_with_provided_request(small_profiles, scan_path):
    acquisition = acquire(
        small_profiles["ring"],
        output=scan_path,
        projections=8,
        frames=1,
        sample=Sample(animal="m1"),
        method="ubp",
        options={"pixels": 32},
    )
    assert acquisition.path == scan_path
    assert acquisition.scan.header.sample.animal == "m1"
    assert acquisition.result.image.shape == (32, 32)
    assert load_result(scan_path).request == {"method": "ubp", "pixels": 32}


def test_acquire_resumes_failed_scan(small_profiles, scan_path):
    simulation = {"faults": [{"device": "ring", "kind": "stops", "step": 5}]}
    with pytest.raises(ScanError) as exception_info:
        acquire(small_profiles["ring"], scan_path, PatProtocol(frames=6), simulation=simulation, method="none")
    assert exception_info.value.code == "scan_incomplete"
    acquisition = acquire(output=scan_path, resume=True, method="none")
    assert acquisition.scan.complete
    assert acquisition.outcome.frames == 6
    assert acquisition.result is None


def test_acquire_rejects_protocol_of_other_modality(scan_path):
    with pytest.raises(InputError, match="The protocol is for FMT"):
        acquire("sim-pat", scan_path, FmtProtocol())
    assert not scan_path.exists()


def test_live_series_follows_each_frames_bath_temperature(open_session, scan_path):
    session: Session = open_session("pat")
    simulator: PatSimulator = session.simulator
    temperatures_c = [22.0, 24.0, 26.0]
    original_simulate_pulse, results, speeds_m_s = simulator.simulate_pulse, queue.Queue(), []
    options = {"method": "ubp", "pixels": 32}

    def simulate_pulse_at_current_temperature(*arguments):
        return replace(original_simulate_pulse(*arguments), temperature_c=temperatures_c[len(speeds_m_s)])

    def wait_for_result(point):
        speeds_m_s.append(results.get(timeout=60).options["sound_speed_m_s"])

    listener = Listener(point=wait_for_result)
    job = ScanJob(scan_path, options, listener, lambda point, result: results.put(result), results.put)
    with patch.object(simulator, original_simulate_pulse.__name__, simulate_pulse_at_current_temperature):
        job.run_scan(session, PatProtocol(frames=3), None)
    job.store_final_result()
    scan = StoredScan(scan_path)
    expected = [reconstruct(scan, frame=point, **options).options["sound_speed_m_s"] for point in range(3)]
    assert speeds_m_s == pytest.approx(expected)
    assert speeds_m_s[0] < speeds_m_s[1] < speeds_m_s[2]
    assert load_result(scan_path).request == options | {"frame": 2}
