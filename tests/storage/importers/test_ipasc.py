import subprocess
import sys

import h5py
import numpy as np
import pacfish
import pytest

from tomoscope import InputError, open_scan
from tomoscope.core.scan import FrameRecord

ANGLES_RAD = np.linspace(0, 5, 12)
POSITIONS_M = 0.04 * np.c_[np.cos(ANGLES_RAD), np.sin(ANGLES_RAD), 0 * ANGLES_RAD]
DATA = np.random.default_rng(0).normal(size=(12, 20, 2, 3)).astype("f4")  # elements, samples, wavelengths, frames
ENERGIES_MJ = np.array([[10.0, 20], [11, 24], [12, 28]])  # frames, wavelengths
TIMES_S = np.add.outer([0, 10, 20.0], [0, 0.1])


def write_file(path, data=DATA, positions_m=POSITIONS_M, **fields):
    """Write with PACFISH, using element names whose lexical and numerical orders differ."""
    defaults = {"ad_sampling_rate": 40e6, "speed_of_sound": 1480.0, "acquisition_wavelengths": np.array([7e-7, 8e-7])}
    detectors = {f"element_{index}": {"detector_position": position} for index, position in enumerate(positions_m)}
    pacfish.write_data(str(path), pacfish.PAData(data, defaults | fields, {"detectors": detectors}))
    return path


def read_energies_mj(path):
    return [record.pulse_energy_mj for record in open_scan(path).records("sinogram")]


def read_positions(path):
    return [(record.point, record.height_mm, record.repeat) for record in open_scan(path).records("sinogram")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recording.hdf5"


def test_pacfish_file_is_read_and_unchanged(path):
    write_file(path, pulse_energy=np.full((2, 3), 0.02), measurement_timestamps=np.array([5, 6, 8.0]))
    original_bytes = path.read_bytes()
    scan = open_scan(path)
    assert scan.frame_count == 3
    assert scan.complete
    assert scan.header.undated
    assert scan.header.wavelengths_nm == (700, 800)
    assert np.allclose(scan.header.geometry.positions_mm, 1e3 * POSITIONS_M)
    assert scan.header.geometry.sampling_rate_mhz == 40
    assert scan.header.geometry.sound_speed_m_s == 1480
    assert np.array_equal(scan.read("sinogram", 2)[1], DATA[:, :, 1, 2])
    assert scan.records("sinogram")[2] == FrameRecord(point=2, time_s=3, pulse_energy_mj=(20, 20))
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("data", "wavelengths", "frame_count", "expected_nm"),
    [
        (DATA[:, :, 0, 0], None, 1, ()),
        (DATA[:, :, :1, :], 7e-7, 3, (700,)),
        (DATA[:, :, :, 0], np.array([700, 800]), 1, (700, 800)),
        (DATA[:, :, :, 0], np.array([0.7, 0.8]), 1, (700, 800)),
        (DATA[:, :, 0, :], 7e-7, 3, (700,)),
        (DATA[:, :, :, 0], None, 1, ()),
    ],
)
def test_missing_axes_and_fields_are_accepted(path, data, wavelengths, frame_count, expected_nm):
    scan = open_scan(write_file(path, data, acquisition_wavelengths=wavelengths, speed_of_sound=None))
    assert scan.frame_count == frame_count
    assert scan.header.wavelengths_nm == expected_nm
    assert scan.header.geometry.sound_speed_m_s is None
    assert np.array_equal(scan.read("sinogram", -1)[0], DATA[:, :, 0, frame_count - 1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": DATA.swapaxes(0, 1)}, "lists 12 elements"),
        ({"data": DATA.swapaxes(2, 3)}, "names 2 wavelengths"),
        ({"data": DATA * 1j}, "real numbers"),
        ({"data": DATA * np.nan}, "not numbers"),
        ({"positions_m": 1e3 * POSITIONS_M}, "in metres"),
        ({"positions_m": POSITIONS_M / 1e3}, "in metres"),
        ({"positions_m": POSITIONS_M[:, :2]}, "no x, y and z"),
        ({"ad_sampling_rate": 40.0}, "in hertz"),
        ({"ad_sampling_rate": None}, "no sampling rate"),
        ({"speed_of_sound": 148000.0}, "sound speed"),
        ({"dimensionality": "space"}, "dimensionality"),
        ({"pulse_energy": np.ones(5)}, "pulse_energy"),
        ({"pulse_energy": -np.ones(3)}, "negative"),
        ({"data": DATA[..., :2] * [1, 3], "pulse_energy": ENERGIES_MJ[:2]}, "ambiguous"),
        ({"data": DATA[..., :2] * [1, 1.4], "pulse_energy": ENERGIES_MJ[0]}, "ambiguous"),
        ({"time_gain_compensation": np.arange(7.0)}, "time_gain_compensation"),
        ({"element_dependent_gain": np.arange(7.0)}, "element_dependent_gain"),
        ({"measurement_spatial_poses": np.outer([0, 1e-3, 2e-3], [1, 0, 0, 0, 0, 0])}, "only along z"),
        ({"measurement_spatial_poses": np.outer([0, 1, 2.0], [0, 0, 0, 0, 0, 1])}, "turns the array"),
        ({"measurement_spatial_poses": np.arange(6.0).reshape(3, 2) + 50}, "measurement_spatial_poses"),
    ],
)
def test_invalid_file_is_refused(path, fields, message):
    with pytest.raises(InputError, match=message):
        open_scan(write_file(path, **fields)).read("sinogram", 0)


@pytest.mark.parametrize(
    "poses", [np.tile([0, 0.01, 0.05, 0, 0, 1], (3, 1)), np.full((3, 2), 50.0), np.arange(3.0)[None]]
)
def test_stationary_pose_is_accepted(path, poses):
    assert read_positions(write_file(path, measurement_spatial_poses=poses)) == [(i, None, None) for i in range(3)]


@pytest.mark.parametrize(
    "poses",
    [
        np.outer([0.05, 0.051, 0.052], [0, 0, 1, 0, 0, 0]),
        np.outer([0.05, 0.051, 0.052], [0, 0, 1]),
        np.outer(np.repeat([0.05, 0.051, 0.052], 2), [0, 0, 1, 0, 0, 0]),
        np.outer([50, 51, 52.0], [1, 1]),
        np.outer([1, 1], [50, 51, 52.0]),
        np.outer([0.05, 0.051, 0.052], [1, 1]),
    ],
)
def test_poses_are_slices(path, poses):
    assert read_positions(write_file(path, measurement_spatial_poses=poses)) == [(0, z, None) for z in (50, 51, 52)]


@pytest.mark.parametrize(
    ("z_mm", "declared_count", "points", "repeats"),
    [
        ([0] * 6, 3, [0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]),
        ([1, 2, 3, 1, 2, 3], None, [0, 0, 0, 1, 1, 1], [None] * 6),
        ([1, 2, 3, 3, 2, 1], None, [0, 0, 0, 1, 1, 1], [None] * 6),
        ([1, 1, 2, 2, 3, 3], None, [0] * 6, [0, 1] * 3),
        ([1, 1, 2, 2, 1, 1], 2, [0, 0, 0, 0, 1, 1], [0, 1] * 3),
        ([1, 1, 1, 2, 2, 2], 1, [0, 1, 2, 0, 1, 2], [None] * 6),
    ],
)
def test_frames_are_assigned_time_points_and_repeats(path, z_mm, declared_count, points, repeats):
    data = np.concatenate([DATA, 2 * DATA], axis=3)
    fields = {"measurements_per_image": declared_count} if declared_count else {}
    write_file(path, data, measurement_spatial_poses=np.outer(z_mm, [0, 0, 1e-3]), **fields)
    order = np.argsort(points, kind="stable")
    assert read_positions(path) == [(points[index], z_mm[index] or None, repeats[index]) for index in order]
    assert np.array_equal(open_scan(path).read("sinogram", 1)[0], data[:, :, 0, order[1]])


@pytest.mark.parametrize(
    ("stored_mj", "expected_mj"),
    [
        (ENERGIES_MJ, ENERGIES_MJ),
        (ENERGIES_MJ.T, ENERGIES_MJ),
        (ENERGIES_MJ.ravel(), ENERGIES_MJ),
        (ENERGIES_MJ[0], ENERGIES_MJ[[0, 0, 0]]),
        (ENERGIES_MJ[:, :1], ENERGIES_MJ[:, [0, 0]]),
        (np.array([15.0]), np.full((3, 2), 15)),
        (np.array([10, np.nan, 12]), [[10, 10], [0, 0], [12, 12]]),
    ],
)
def test_pulse_energies_are_read_in_any_shape(path, stored_mj, expected_mj):
    np.testing.assert_allclose(read_energies_mj(write_file(path, pulse_energy=stored_mj / 1e3)), expected_mj)


@pytest.mark.parametrize("arrange", [np.array, np.transpose, np.ravel, lambda table: table.ravel("F")])
def test_timestamps_determine_order_of_square_tables(path, arrange):
    fields = {"pulse_energy": arrange(ENERGIES_MJ[:2]) / 1e3, "measurement_timestamps": arrange(TIMES_S[:2])}
    np.testing.assert_allclose(read_energies_mj(write_file(path, DATA[..., :2], **fields)), ENERGIES_MJ[:2])
    assert open_scan(path).records("sinogram")[1].time_s == 10


@pytest.mark.parametrize(
    ("stored", "expected_c"),
    [([303.15], [30, 30, 30]), ([303.15, 304.15, 305.15], [30, 31, 32]), ([30.0, 31, 32], [30, 31, 32])],
)
def test_temperature_is_read_for_each_frame(path, stored, expected_c):
    records = open_scan(write_file(path, temperature_control=np.array(stored))).records("sinogram")
    assert [record.temperature_c for record in records] == pytest.approx(expected_c)


@pytest.mark.parametrize(
    ("stored_mj", "expected_mj"),
    [
        (ENERGIES_MJ[:2], ENERGIES_MJ[:2]),
        (ENERGIES_MJ[:2].T, ENERGIES_MJ[:2]),
        (ENERGIES_MJ[0], [[10, 20], [10, 20]]),
        (ENERGIES_MJ[0], [[10, 10], [20, 20]]),
    ],
)
def test_signals_determine_order_without_timestamps(path, stored_mj, expected_mj):
    write_file(path, DATA[..., :1] * np.transpose(expected_mj), pulse_energy=stored_mj / 1e3)
    np.testing.assert_allclose(read_energies_mj(path), expected_mj)


def test_gains_are_divided_out(path):
    element_gains, time_gains = np.linspace(0.5, 2, 12), np.linspace(1, 5, 20)
    amplified_data = 3 * DATA * np.outer(element_gains, time_gains)[..., None, None]
    gains = {"overall_gain": 3.0, "element_dependent_gain": element_gains, "time_gain_compensation": time_gains}
    scan = open_scan(write_file(path, amplified_data, **gains))
    np.testing.assert_allclose(scan.read("sinogram", 1), DATA[..., 1].transpose(2, 0, 1), rtol=1e-5)


def test_time_gain_does_not_turn_digitiser_offset_into_signal(path):
    counts = np.full(DATA.shape, 2048, "u2")
    assert (
        not open_scan(write_file(path, counts, time_gain_compensation=np.linspace(1, 5, 20))).read("sinogram", 0).any()
    )


def test_draft_field_names_are_read(path):
    write_file(path, speed_of_sound=None, assumed_global_speed_of_sound=1.54, pulse_laser_energy=ENERGIES_MJ / 1e3)
    assert open_scan(path).header.geometry.sound_speed_m_s == pytest.approx(1540)
    np.testing.assert_allclose(read_energies_mj(path), ENERGIES_MJ)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_file_already_open_in_h5py_is_readable(path, mode):
    with h5py.File(write_file(path), mode):
        assert np.array_equal(open_scan(path).read("sinogram", 0)[0], DATA[:, :, 0, 0])


def test_truncated_file_is_refused(path):
    path.write_bytes(write_file(path).read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot be read as HDF5"):
        open_scan(path)


def test_external_storage_is_refused(path, tmp_path):
    (tmp_path / "samples.bin").write_bytes(bytes(5000))
    with h5py.File(write_file(path), "r+") as file:
        del file["binary_time_series_data"]
        external = [(str(tmp_path / "samples.bin"), 0, 5000)]
        file.create_dataset("binary_time_series_data", DATA.shape, "u1", external=external)
    with pytest.raises(InputError, match="another file"):
        open_scan(path)


MEMORY_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from tomoscope import InputError, open_scan
for path in sys.argv[1:]:
    try:
        open_scan(path).read("sinogram", 0)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_oversize_shapes_are_refused_under_memory_limit(tmp_path, monkeypatch):
    shapes = [(12, 10**11, 2, 1), (12, 20, 2, 10**12), (12, 100_000, 2, 100_000)]
    for index, shape in enumerate(shapes):
        with h5py.File(write_file(tmp_path / f"{index}.hdf5"), "r+") as file:
            del file["binary_time_series_data"]
            file.create_dataset("binary_time_series_data", shape, "f4", chunks=(12, 20, 1, 1))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *tmp_path.iterdir()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stderr == ""
    assert process.stdout.count("claims") == len(shapes)


def test_linear_array_from_other_software_is_read(shared):
    scan = open_scan(shared / "data/pat/linear-simulated.hdf5")
    assert scan.read("sinogram", 0).shape == (1, 128, 2058)
    assert scan.header.geometry.sound_speed_m_s is None
    assert np.allclose(np.diff(scan.header.geometry.positions_mm, axis=0), (0.3, 0, 0))


@pytest.mark.parametrize("units_per_s", [1, 1000])
def test_unix_timestamps_set_recording_date(path, units_per_s):
    scan = open_scan(write_file(path, measurement_timestamps=units_per_s * (1714521600 + np.array([0, 1, 3.0]))))
    assert scan.header.created.isoformat() == "2024-05-01T00:00:00+00:00"
    assert not scan.header.undated
    assert scan.records("sinogram")[2].time_s == 3
