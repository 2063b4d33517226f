import subprocess
import sys

import numpy as np
import pacfish
import pytest

from tomoscope import open_scan
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.exporters.ipasc import write_ipasc
from tomoscope.storage.exporters.registry import EXPORTERS
from tomoscope.storage.store.writer import ScanWriter

ANGLES_RAD = np.linspace(0, 5, 12)
POSITIONS_M = 0.04 * np.c_[np.cos(ANGLES_RAD), np.sin(ANGLES_RAD), 0 * ANGLES_RAD]
DATA = np.random.default_rng(0).normal(size=(12, 2000, 2, 3)).astype("f4")  # elements, samples, wavelengths, frames


def write_scan(path, frame_count=3, delay_us=0.0, **header_fields):
    geometry = ArrayGeometry(
        positions_mm=(1e3 * POSITIONS_M).tolist(),
        sampling_rate_mhz=40,
        delay_us=delay_us,
        signal="direct",
        sound_speed_m_s=1470,
    )
    header = ScanHeader(modality="pat", geometry=geometry, wavelengths_nm=(700, 800), **header_fields)
    with ScanWriter.create_scan(path, header) as writer:
        for point in range(frame_count):
            record = FrameRecord(point=point, time_s=point / 2, pulse_energy_mj=(10 + point, 20), temperature_c=35)
            writer.append_frame("sinogram", DATA[..., point].transpose(2, 0, 1), record)
    return open_scan(path)


@pytest.mark.parametrize(("delay_us", "shift"), [(0.0, 0), (0.11, 4), (-0.05, -2)])
def test_export_is_read_by_pacfish_and_round_trips(tmp_path, delay_us, shift):
    scan = write_scan(tmp_path / "scan.zarr", delay_us=delay_us, simulated=True, sample=Sample(animal="7"))
    write_ipasc(scan, path := tmp_path / "scan.hdf5")

    pacfish_data, checker = pacfish.load_data(str(path)), pacfish.ConsistencyChecker()
    assert np.array_equal(pacfish_data.binary_time_series_data[:, max(shift, 0) :], DATA[:, max(-shift, 0) :])
    assert np.allclose(pacfish_data.get_detector_position(), POSITIONS_M)
    assert np.allclose(pacfish_data.get_acquisition_wavelengths(), [7e-7, 8e-7], atol=0)
    assert np.allclose(pacfish_data.get_pulse_energy(), [[0.010, 0.02], [0.011, 0.02], [0.012, 0.02]])  # PATATO's order
    assert checker.check_acquisition_meta_data(pacfish_data.meta_data_acquisition)
    assert checker.check_device_meta_data(pacfish_data.meta_data_device)

    reopened_scan = open_scan(path)
    assert reopened_scan.header.simulated
    assert reopened_scan.header.sample == scan.header.sample
    assert reopened_scan.header.geometry.signal == "direct"
    assert reopened_scan.header.geometry.delay_us == pytest.approx(delay_us - shift / 40)
    last_record = reopened_scan.records("sinogram")[2]
    assert last_record.time_s == pytest.approx(1)
    assert last_record.pulse_energy_mj == pytest.approx((12, 20))
    assert last_record.temperature_c == pytest.approx(35)


@pytest.mark.parametrize("undated", [False, True])
def test_square_tables_and_undated_flag_round_trip(tmp_path, undated):
    write_ipasc(write_scan(tmp_path / "scan.zarr", 2, undated=undated), tmp_path / "scan.hdf5")
    reopened_scan = open_scan(tmp_path / "scan.hdf5")
    assert reopened_scan.header.undated == undated
    assert reopened_scan.records("sinogram")[1].pulse_energy_mj == pytest.approx((11, 20))


@pytest.mark.parametrize(("profile", "expected_m_s"), [({"name": "rig"}, 1519.8), (None, 1470)])
def test_export_records_effective_sound_speed(tmp_path, profile, expected_m_s):
    write_ipasc(write_scan(tmp_path / "scan.zarr", profile=profile), tmp_path / "scan.hdf5")
    assert open_scan(tmp_path / "scan.hdf5").header.geometry.sound_speed_m_s == pytest.approx(expected_m_s, abs=0.1)


FILE_SIZE_LIMITED_SCRIPT = """
import resource, sys
from tomoscope import InputError
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.importing import import_scan
sys.dont_write_bytecode = True
for limit in (3000, 10_000, 30_000, 150_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for function, output in ((export_scan, "copy.hdf5"), (import_scan, "copy.zarr")):
        try:
            function("scan.zarr", output)
        except InputError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_write_error_names_output_and_leaves_no_file(tmp_path):
    write_scan(tmp_path / "scan.zarr")
    command = [sys.executable, "-c", FILE_SIZE_LIMITED_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.stderr == ""
    assert process.returncode == 0
    expected = [f"copy.{suffix} cannot be written: file too large." for suffix in ("hdf5", "zarr")]
    assert process.stdout.splitlines() == 4 * expected
    assert [path.name for path in tmp_path.iterdir()] == ["scan.zarr"]


def test_every_entry_point_resolves():
    assert all(callable(exporter.load_writer()) for exporter in EXPORTERS if exporter.content in ("scan", "image"))
