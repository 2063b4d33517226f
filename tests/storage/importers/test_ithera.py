import numpy as np
import pytest

from tomoscope import InputError, open_scan
from tomoscope.storage.listing import expand_directories, is_study, list_scans
from tomoscope.workflows.importing import import_scan

PULSES = np.random.default_rng(0).integers(0, 200, (6, 8, 30), np.uint16)  # pulses, elements, samples


def write_scan(directory, wavelengths_nm=(700, 730) * 3, header_xml="", **pulse_fields):
    """Write one pulse for each of `wavelengths_nm`. Each of `pulse_fields` is a tag with a value for each pulse."""
    elements = "".join(
        "<PROJECTION>"
        + "".join(f'<VALUE axis-ref="{axis}">{index / 100}</VALUE>' for axis in (1, 2, 3))
        + "</PROJECTION>"
        for index in range(8)
    )
    frames = "".join(
        f'<DataModelScanFrame><Frame timestamp="{637 * 10**15 + index * 10**6}">'
        f'<WAVELENGTH unit-modifier="n">{wavelength_nm}</WAVELENGTH>'
        + "".join(f"<{tag}>{values[index]}</{tag}>" for tag, values in pulse_fields.items())
        + f"</Frame><IDOffset>{index}</IDOffset></DataModelScanFrame>"
        for index, wavelength_nm in enumerate(wavelengths_nm)
    )
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "Scan.msot").write_text(
        '<P><H xmlns="Header_Schema"><SAMPLING-FREQUENCY unit-modifier="M">40</SAMPLING-FREQUENCY>'
        f"<FRAME-DESC>{elements}</FRAME-DESC><RECORDED-LENGTH>30</RECORDED-LENGTH>{header_xml}</H>"
        f"<ScanNode><ScanFrames>{frames}</ScanFrames></ScanNode></P>"
    )
    PULSES.astype("<u2").tofile(directory / "Scan.bin")
    return directory


def test_incomplete_last_frame_is_dropped_with_note(tmp_path):
    scan = open_scan(write_scan(tmp_path, (700, 730, 700, 730, 700)))
    assert scan.frame_count == 2
    assert scan.header.wavelengths_nm == (700, 730)
    assert scan.records("sinogram")[1].time_s == 0.2
    assert np.array_equal(scan.read("sinogram", 1), PULSES[2:4])
    assert "left out" in scan.header.notes[0]


def test_truncated_binary_is_refused(tmp_path):
    with pytest.raises(InputError, match="not 8 frames"):
        open_scan(write_scan(tmp_path, (700, 730) * 4))


def test_wavelength_list_may_repeat_a_value(tmp_path):
    entries = "".join(f"<WAVELENGTH>{wavelength_nm}</WAVELENGTH>" for wavelength_nm in (700, 850, 700))
    scan = open_scan(write_scan(tmp_path, (700, 850, 700) * 2, f"<WAVELENGTHS>{entries}</WAVELENGTHS>"))
    assert scan.header.wavelengths_nm == (700, 850, 700)
    assert np.array_equal(scan.read("sinogram", 1), PULSES[3:])


@pytest.mark.parametrize("tag", ["POWER", "OverallCorrectionFactor"])
def test_scale_factor_takes_precedence_over_laser_energy(tmp_path, tag):
    records = open_scan(write_scan(tmp_path, **{tag: range(1, 7), "LASER-ENERGY": [0.07] * 6})).records("sinogram")
    energies = np.ravel([record.pulse_energy_mj for record in records])
    np.testing.assert_allclose(energies / energies[0], range(1, 7))


@pytest.mark.parametrize(
    ("version", "expected_m_s"),
    [("1.1.0.24", 1460), ("1.1.0.25", 1473), ("1.2", 1460), ("1.2.0.2", 1460), ("1.2.0.10", 1473)],
)
def test_sound_speed_depends_on_software_version(tmp_path, version, expected_m_s):
    header_xml = (
        f"<SW_Version>{version}</SW_Version><ProdigySV>1460</ProdigySV>"
        "<SPEED-OF-SOUND-BASE>-90</SPEED-OF-SOUND-BASE><TrimSpeedOfSound>43</TrimSpeedOfSound>"
    )
    scan = open_scan(write_scan(tmp_path, header_xml=header_xml, TEMPERATURE=[35] * 6))
    assert scan.header.geometry.sound_speed_m_s == pytest.approx(expected_m_s, abs=0.1)


def read_positions(path):
    return [(record.point, record.height_mm, record.repeat) for record in open_scan(path).records("sinogram")]


def test_z_positions_are_slices_but_jitter_is_not(tmp_path):
    assert read_positions(write_scan(tmp_path, **{"Z-POS": [50, 50.01] * 3})) == [(i, None, None) for i in range(3)]
    stack = write_scan(tmp_path, **{"Z-POS": [50, 50, 50.5, 50.5, 51, 51]})
    assert read_positions(stack) == [(0, 50, None), (0, 50.5, None), (0, 51, None)]
    with pytest.raises(InputError, match="between the wavelengths"):
        open_scan(write_scan(tmp_path, **{"Z-POS": [50, 51] * 3}))


def test_unaveraged_shots_are_repeats_and_repetitions_are_time_points(tmp_path):
    header_xml, wavelengths_nm = "<NUMBER-OF-FRAMES>3</NUMBER-OF-FRAMES>", (700, 700, 700, 730, 730, 730)
    shots = write_scan(tmp_path, wavelengths_nm, header_xml, RUN=[1] * 6, REPETITION=[1] * 6)
    assert read_positions(shots) == [(0, None, repeat) for repeat in range(3)]
    assert np.array_equal(open_scan(shots).read("sinogram", 1), PULSES[[1, 4]])
    series = write_scan(tmp_path, header_xml=header_xml, RUN=[1] * 6, REPETITION=[1, 1, 2, 2, 3, 3])
    assert read_positions(series) == [(point, None, None) for point in range(3)]


def test_study_directory_expands_to_scans_that_are_not_yet_imported(tmp_path):
    first_path, second_path = (write_scan(tmp_path / name) for name in ("Scan_1", "Scan_2"))
    assert is_study(tmp_path)
    assert not is_study(first_path)
    assert expand_directories([tmp_path]) == [first_path, second_path]
    assert [summary.frame_count for summary in list_scans(tmp_path, include_recordings=True)] == [3, 3]
    with pytest.raises(InputError, match="directory of recordings"):
        open_scan(tmp_path)
    imported_path = import_scan(first_path, tmp_path / "Scan_1.zarr")
    assert expand_directories([tmp_path]) == [imported_path, second_path]


def test_vendor_scan_matches_its_ipasc_version(shared, tmp_path):
    actual = open_scan(import_scan(shared / "data/pat/ithera-scan", tmp_path / "scan.zarr"))
    expected = open_scan(shared / "data/pat/mouse-arc.hdf5")
    assert np.array_equal(actual.read("sinogram", 0), expected.read("sinogram", 0)[:1])
    assert np.allclose(actual.header.geometry.positions_mm, expected.header.geometry.positions_mm)
    assert actual.header.geometry.sound_speed_m_s == pytest.approx(expected.header.geometry.sound_speed_m_s, abs=3)
