import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile

from tomoscope import InputError, open_scan, reconstruct
from tomoscope.core.scan import READINGS_COLUMNS
from tomoscope.workflows.importing import import_scan

SERIES = np.random.default_rng(0).integers(-99, 99, (3, 2, 8, 30), np.int16)  # frames, wavelengths, elements, samples
ARRAY = "geometry:\n  positions_mm: [{elements: 8, radius_mm: 40, from_deg: 0, to_deg: 315}]\n  sampling_rate_mhz: 40\n"
CAMERA = "geometry: {pixel_mm: 0.1, axis_column: 3, base_row: 4, source_height_mm: 7}\nangles_deg: [0, 120, 240]\n"
EXPOSURES = "excitation: {exposure_ms: 10}\nfluorescence: {exposure_ms: 500, em_gain: 50}\n"
PAGES = np.arange(12 * 30, dtype="u2").reshape(12, 5, 6)


def write_layout(text):
    Path("layout.yaml").write_text(text)
    return "layout.yaml"


def write_array(name, array):
    if name.endswith(".npy"):
        np.save(name, array)
    elif name == "old.mat":
        scipy.io.savemat(name, {"rf": array, "fs": 40e6})
    else:
        with h5py.File(name, "w", userblock_size=512 * (name == "new.mat")) as file:
            file["fs"] = [[40e6]]
            file["run/rf"] = array.T if name == "new.mat" else array
            if name == "new.mat":
                file["run/rf"].attrs["MATLAB_class"] = "int16"
    return name


@pytest.mark.parametrize("name", ["a.npy", "new.mat"])
def test_bare_sinograms_import_with_heights_and_repeats(cli, name):
    stack = np.array([SERIES, 2 * SERIES])  # frames, heights, repeats, elements, samples
    source = write_array(name, stack.transpose(4, 1, 3, 0, 2))
    arguments = (source, "--layout", write_layout(ARRAY), "--axes", "samples,heights,elements,frames,repeats")
    assert "--height-mm" in cli("import", *arguments).err
    assert "3 heights" in cli("import", *arguments, "--height-mm", 1, "--height-mm", 2).err
    scan = open_scan(cli("import", *arguments, "--height-mm", "4:6:1", "--json").json()["scan"])
    assert np.array_equal([scan.read("sinogram", index)[0] for index in range(12)], stack.reshape(12, 8, 30))
    positions = [(record.point, record.height_mm, record.repeat) for record in scan.records("sinogram")]
    assert positions == [(point, height_mm, repeat) for point in (0, 1) for height_mm in (4, 5, 6) for repeat in (0, 1)]


@pytest.mark.parametrize("name", ["a.npy", "old.mat", "new.mat", "a.h5"])
def test_bare_sinograms_import_in_any_axis_order(cli, name):
    axes = ("--axes", "samples,frames,elements,wavelengths", "--wavelength-nm", 700, "--wavelength-nm", 800)
    source = write_array(name, SERIES.transpose(3, 0, 2, 1))
    scan = open_scan(
        cli("import", source, "--layout", write_layout(ARRAY + "interval_s: 2"), *axes, "--json").json()["scan"]
    )
    assert np.array_equal([scan.read("sinogram", index) for index in range(3)], SERIES)
    assert scan.header.wavelengths_nm == (700, 800)
    assert scan.records("sinogram")[2].time_s == 4
    assert scan.header.undated
    assert scan.header.geometry.positions_mm[2] == pytest.approx((0, 40, 0))


def test_profile_describes_single_sinogram():
    traces = np.random.default_rng(0).normal(size=(100, 512))
    scan = open_scan(import_scan(write_array("old.mat", traces), profile="sim-pat"))
    assert np.array_equal(scan.read("sinogram", 0), traces.T[None])


@pytest.mark.parametrize(
    ("array", "settings", "message"),
    [
        (SERIES[0], {}, "several ways"),
        (SERIES[0, 0, :, :8], {}, "several ways"),
        (SERIES[0, 0, :7], {}, "no axis has the 8 elements"),
        (SERIES[0, 0], {"axes": "samples,elements"}, "30 elements by this layout"),
        (SERIES[0], {"axes": "elements,samples"}, "2 axes are named"),
        (SERIES[0, 0], {"axes": "elements,time"}, "should be 'elements', 'samples'"),
        (SERIES[0, 0], {"wavelengths_nm": [8e-7]}, "greater than or equal to 100"),
        (SERIES[0, 0] * np.nan, {}, "not numbers"),
        (SERIES[0, 0].astype(object), {}, "not a complete .npy file of numbers"),
    ],
)
def test_invalid_sinograms_are_refused_without_output(array, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        import_scan(write_array("a.npy", array), layout=write_layout(ARRAY), **settings)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npy", "layout.yaml"]


def test_oversize_headers_are_refused():
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (8, 10**11)})
    with pytest.raises(InputError, match="not a complete"):
        import_scan("a.npy", layout=write_layout(ARRAY))
    tifffile.imwrite("a.tif", PAGES[0], metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(10**6)
    with pytest.raises(InputError, match="claims"):
        import_scan("a.tif", layout=write_layout(CAMERA + EXPOSURES + "channels: [excitation, fluorescence]"))


def test_single_tiff_stack_requires_axis_order():
    tifffile.imwrite("a.tif", PAGES)
    text = CAMERA + EXPOSURES + "channels: [fluorescence, excitation]\ndark_counts: 100\n"
    with pytest.raises(InputError, match="several orders"):
        import_scan("a.tif", layout=write_layout(text))
    with pytest.raises(InputError, match="excitation is missing"):
        import_scan("a.tif", layout=write_layout(CAMERA))
    scan = open_scan(import_scan("a.tif", layout=write_layout(text + "axes: [frames, channels, projections]")))
    record = scan.records("fluorescence")[4]
    assert record.point == 1
    assert record.angle_deg == 120
    assert record.em_gain == 50
    assert record.full_scale == 65535
    assert np.array_equal([scan.read(name, 4) for name in ("fluorescence", "excitation")], PAGES[[7, 10]])
    assert (scan.read("excitation_dark", 0) == 100).all()


def test_duplicate_channel_stacks_are_refused():
    Path("stacks").mkdir()
    for name in ("excitation.tif", "excitation.old.tif", "fluorescence.tif"):
        tifffile.imwrite(Path("stacks", name), PAGES[:3], photometric="minisblack")
    with pytest.raises(InputError, match="keep one stack for excitation"):
        import_scan("stacks", layout=write_layout(CAMERA + EXPOSURES))


@pytest.mark.parametrize("created", ["2024-05-01", "2024-05-01 14:30"])
def test_layout_sets_recording_date(created):
    scan = open_scan(import_scan(write_array("a.npy", SERIES[0, 0]), layout=write_layout(f"{ARRAY}created: {created}")))
    assert str(scan.header.created.astimezone()).startswith(created)
    assert not scan.header.undated
    with pytest.raises(InputError, match="give a date"):
        import_scan("a.npy", layout=write_layout(ARRAY + "created: 20240501"))


def test_fmt_import_requires_explicit_optics(cli):
    Path("a.csv").write_text(",".join(READINGS_COLUMNS) + "\n15,0,7,-15,0,7,900,1")
    Path("sample.yaml").write_text("animal: 007\ndiameter_mm: 20\nheight_mm: 30\n")
    assert "mua_per_mm" in cli("import", "a.csv", "--sample", "sample.yaml").err
    Path("sample.yaml").write_text(Path("sample.yaml").read_text() + "mua_per_mm: 1e-2\nmusp_per_mm: 1")
    assert cli("import", "a.csv", "--sample", "sample.yaml", "--json").json()["sample"]["animal"] == "007"


def test_tiff_directory_reconstruction_matches_source_scan(cli):
    Path("fixed.yaml").write_text("excitation: {exposure_ms: 20}\nfluorescence: {exposure_ms: 500}")
    cli("acquire", "--protocol", "fixed.yaml", "--method", "none", "--output", "scan.zarr")
    scan, stacks = open_scan("scan.zarr"), Path("stacks")
    stacks.mkdir()
    for name in scan.channels:
        pages = np.stack([scan.read(name, index) for index in range(len(scan.records(name)))])
        tifffile.imwrite(stacks / f"{name}.tif", pages, photometric="minisblack")
    angles = [record.angle_deg for record in scan.records("excitation")]
    layout_path = write_layout(Path("fixed.yaml").read_text() + f"\nangles_deg: {json.dumps(angles)}")
    imported_scan = open_scan(import_scan(stacks, layout=layout_path, profile="sim-fmt"))
    expected, actual = (reconstruct(source, "l2", sample=scan.header.sample).image for source in (scan, imported_scan))
    assert np.corrcoef(expected.ravel(), actual.ravel())[0, 1] > 0.9  # only the rig's calibration is lost
    assert actual.sum() == pytest.approx(expected.sum(), rel=0.2)


@pytest.mark.parametrize(
    ("variables", "dataset"),
    [
        ({"sensor": {"p": SERIES[0, 0], "ux": SERIES[1, 0]}}, "sensor.p"),
        ({"run": {"sensor": {"p": SERIES[0, 0], "fs": 40e6}, "name": "a"}}, None),
        ({"runs": np.array([(SERIES[1, 0],), (SERIES[0, 0],)], [("p", object)])}, "runs(2).p"),
    ],
)
def test_matlab_struct_field_is_imported(variables, dataset):
    scipy.io.savemat("a.mat", variables)
    scan = open_scan(import_scan("a.mat", layout=write_layout(ARRAY), dataset=dataset))
    assert np.array_equal(scan.read("sinogram", 0)[0], SERIES[0, 0])


def test_matlab_7_3_struct_field_is_named_with_dots():
    scan = open_scan(import_scan(write_array("new.mat", SERIES[0, 0]), layout=write_layout(ARRAY), dataset="run.rf"))
    assert np.array_equal(scan.read("sinogram", 0)[0], SERIES[0, 0])


def test_packed_hdf5_dataset_is_scaled():
    with h5py.File(write_array("a.h5", SERIES[0, 0]), "r+") as file:
        file["run/rf"].attrs.update(scale_factor=0.5, add_offset=1)
    scan = open_scan(import_scan("a.h5", layout=write_layout(ARRAY)))
    assert np.array_equal(scan.read("sinogram", 0)[0], SERIES[0, 0] / 2 + 1)


def write_ring_layout(positions_mm):
    geometry = {"positions_mm": positions_mm.tolist(), "sampling_rate_mhz": 20, "sound_speed_m_s": 1500}
    return write_layout(json.dumps({"geometry": geometry}))


def test_nan_element_is_excluded_and_named(ring):
    geometry, traces = ring[0], ring[1].copy()
    traces[37] = np.nan
    path = import_scan(write_array("a.npy", traces), layout=write_ring_layout(np.array(geometry.positions_mm)))
    result = reconstruct(open_scan(path), "ubp", pixels=32, signal="direct", sound_speed_m_s=1500.0)
    assert np.isfinite(result.image).all()
    assert any("37" in note for note in result.notes if note.code == "data_excluded")


@pytest.mark.parametrize("unit_mm", [1000, 25.4, 10, 4, 1e-3])
def test_positions_in_wrong_unit_are_refused(ring, unit_mm):
    layout_path = write_ring_layout(np.array(ring[0].positions_mm) / unit_mm)
    with pytest.raises(InputError, match="positions_mm"):
        import_scan(write_array("a.npy", ring[1]), layout=layout_path)
