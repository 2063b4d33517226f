import h5py
import numpy as np
import pytest

from tomoscope import InputError, open_scan

DATA = np.random.default_rng(0).integers(0, 4000, (2, 2, 8, 30), np.uint16)  # frames, wavelengths, elements, samples
POSITIONS_M = 0.04 * np.c_[np.cos(np.arange(8)), np.sin(np.arange(8)), np.zeros(8)]
FACTORS = np.array([[10.0, 20], [11, 24]])


def write_file(directory, **datasets):
    with h5py.File(directory / "scan.hdf5", "w") as file:
        file.update({"raw_data": DATA, "GEOMETRY": POSITIONS_M, "wavelengths": [700.0, 850.0]} | datasets)
        file["raw_data"].attrs.update(fs=40e6, speedofsound=1480.0)
    return directory / "scan.hdf5"


def test_samples_and_metadata_are_read(tmp_path):
    ticks = 637 * 10**15 + 10**6 * np.arange(4).reshape(2, 2)
    path = write_file(tmp_path, timestamp=ticks, TEMPERATURE=[[33, 33], [34, 34]], OverallCorrectionFactor=FACTORS)
    scan = open_scan(path)
    assert np.array_equal(scan.read("sinogram", 1), DATA[1])
    assert scan.header.wavelengths_nm == (700, 850)
    assert scan.header.created.year == 2019
    assert scan.header.geometry.sound_speed_m_s == 1480
    assert np.allclose(scan.header.geometry.positions_mm, 1e3 * POSITIONS_M)
    record = scan.records("sinogram")[1]
    assert record.time_s == 0.2
    assert record.temperature_c == 34
    assert record.pulse_energy_mj == (11, 24)


def test_power_replaces_nan_correction_factors(tmp_path):
    scan = open_scan(write_file(tmp_path, OverallCorrectionFactor=np.nan * FACTORS, POWER=FACTORS))
    assert scan.records("sinogram")[0].pulse_energy_mj == (10, 20)
    assert scan.header.undated


def test_z_positions_are_slices(tmp_path):
    records = open_scan(write_file(tmp_path, **{"Z-POS": [[50, 50], [51, 51]]})).records("sinogram")
    assert [(record.point, record.height_mm) for record in records] == [(0, 50), (0, 51)]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"Z-POS": [[50, 51], [52, 53]]}, "between the wavelengths"),
        ({"GEOMETRY": 1e3 * POSITIONS_M}, "in metres"),
        ({"GEOMETRY": POSITIONS_M[1:]}, "for 8 elements"),
        ({"wavelengths": [700]}, "names 1 wavelengths"),
        ({"raw_data": DATA[0]}, "4 axes"),
    ],
)
def test_invalid_file_is_refused(tmp_path, datasets, message):
    with pytest.raises(InputError, match=message):
        open_scan(write_file(tmp_path, **datasets))
