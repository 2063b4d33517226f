import csv
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import zarr

from tomoscope import open_scan
from tomoscope.analysis.rois import Roi
from tomoscope.core.instrument.calibration import Calibration, Dye
from tomoscope.core.protocol import FmtProtocol
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.importing import import_scan
from tomoscope.workflows.reconstruct import store_result
from tomoscope.workflows.rois import load_rois, save_rois, time_course

SPOT_ROI = Roi(name="=spot $x^$", centre_mm=(3, -2), size_mm=(2, 2))


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def find_peak_index(array):
    return np.array(np.unravel_index(np.argmax(array), array.shape))


@pytest.mark.parametrize("axis_count", [3, 2])
def test_target_position_agrees_across_readers(pat_scan, axis_count):
    image = np.zeros((4, 6, 9), "f4")
    image[1, 4, 7] = 5
    grid = (0.25, -3.0, -4.0)[-axis_count:], (0.5, 0.25, 0.75)[-axis_count:]
    store_result(scan := pat_scan(), Result(image if axis_count == 3 else image[1], *grid, "l2", "1/mm"))
    expected = (1.25, -2.0, 0.75 if axis_count == 3 else 0)

    nifti = nibabel.load(export_scan(scan, "a.nii.gz"))
    for affine in (nifti.get_sform(), nifti.get_qform()):
        assert nibabel.affines.apply_affine(affine, find_peak_index(nifti.get_fdata())) == pytest.approx(expected)
    assert nifti.header.get_xyzt_units()[0] == "mm"
    assert nifti.get_fdata().max() == 5

    with tifffile.TiffFile(export_scan(scan, "a.ome.tif")) as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        z, y, x = find_peak_index(tiff.asarray().reshape(-1, 6, 9))
    plane = pixels["Plane"][z] if axis_count == 3 else pixels["Plane"]
    assert {plane["PositionXUnit"], pixels["PhysicalSizeXUnit"]} == {"mm"}
    xy_mm = (plane[f"Position{axis}"] + index * pixels[f"PhysicalSize{axis}"] for axis, index in (("X", x), ("Y", y)))
    assert (*xy_mm, plane["PositionZ"]) == pytest.approx(expected)

    group = zarr.open(scan, mode="r")["results/0001"]
    scale, translation_transform = group.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (translation_transform["translation"] + find_peak_index(group["0"][:]) * scale["scale"])[
        ::-1
    ] == pytest.approx(expected[:axis_count])


def test_csv_times_count_from_injection(cli, pat_scan, small_image_options):
    scan = pat_scan(strengths=(1, 4, 2), injected_s=5, animal="@m1")
    cli("reconstruct", scan, *small_image_options, "--frame", 1)
    save_rois(scan, [SPOT_ROI])
    assert load_rois(scan) == (SPOT_ROI,)
    rows = read_csv_rows(cli("export", scan, "--format", "csv", "--json").json()["output"])
    means = {float(row["time_s"]): float(row["value"]) for row in rows if row["quantity"] == "mean"}
    assert {time_s: mean / means[-5] for time_s, mean in means.items()} == pytest.approx({-5: 1, 5: 4, 15: 2}, rel=1e-3)
    assert {(row["animal"], row["name"]) for row in rows} == {("'@m1", "'=spot $x^$")}  # formulas are escaped
    assert all(row["unit"] for row in rows)
    assert [point.frame for point in time_course(open_scan(scan), [SPOT_ROI], max_points=2)] == [0, 2]


def test_stopped_scan_without_targets_exports_pmol():
    dye = Dye(name="Cy5.5", mm2_per_pmol=4, range_pmol=(1, 10))
    header = ScanHeader(
        modality="fmt",
        protocol=FmtProtocol(projections=3),
        sample=Sample(probe="Cy5.5"),
        calibration=Calibration(instrument="rig", created="2024-05-01T00:00Z", dyes=[dye]),
    )
    with ScanWriter.create_scan("stopped.zarr", header) as writer:
        for channel in ("excitation", "fluorescence"):
            writer.append_frame(channel, np.ones((2, 2), "u2"), FrameRecord(projection=0))
        writer.close("stopped")
    store_result(writer.path, Result(np.ones((2, 3, 4), "f4"), (0, 0, 0), (1, 1, 1), "l2", "1/mm"))
    values = {row["quantity"]: float(row["value"]) for row in read_csv_rows(export_scan(writer.path, "a.csv"))}
    assert values["total"] == 24
    assert values["pmol"] == 6


def test_foreign_file_exports_without_import(pat_scan):
    rows = read_csv_rows(export_scan(export_scan(pat_scan(), "a.hdf5"), "a.csv"))
    centroid = [
        float(row["value"]) for row in rows if row["name"] == "above half maximum" and "centroid" in row["quantity"]
    ]
    assert centroid == pytest.approx([3, -2], abs=0.05)


def test_figure_formats_and_invalid_arguments(cli, pat_scan, small_image_options):
    cli("reconstruct", scan := pat_scan(), *small_image_options)
    assert export_scan(scan, "a.pdf").read_bytes().startswith(b"%PDF")
    svg_text = export_scan(scan, "a.svg").read_text("utf-8")
    assert all(label in svg_text for label in ("SIMULATED", "x (mm)", "Signal (counts)"))
    for arguments, message in (
        (("-o", "a.pdf"), "already exists"),
        (("-o", "a.xyz"), "Name a format"),
        (("-o", "b.pdf", "--format", "nifti"), "does not end as"),
        (("-o", "b.png", "--result", 7), "no result 7"),
        (("-o", scan / "zarr.json/b.png"), "cannot be written"),
    ):
        process = cli("export", scan, *arguments)
        assert process.status == 2
        assert message in process.err
    assert cli("export", scan, "-o", "a.pdf", "--overwrite").status == 0
    assert "already exists" in cli("report", scan, "-o", scan / "zarr.json", "--overwrite").err


def test_paths_expand_home_directory(pat_scan, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    pat_scan()
    assert export_scan("~/scan.zarr", "~/a.hdf5") == tmp_path / "a.hdf5"
    Path("sample.yaml").write_text("animal: m1")
    assert import_scan("~/a.hdf5", "~/b.zarr", sample="~/sample.yaml") == tmp_path / "b.zarr"
    assert open_scan("~/b.zarr").header.sample.animal == "m1"
    assert not Path("~").exists()


@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5)])
def test_unmeasured_voxels_are_exported_as_nan(pat_scan, shape):
    measured = np.random.default_rng(0).random(shape) < 0.5
    grid = (0.0,) * len(shape), (1.0,) * len(shape)
    store_result(scan := pat_scan(), Result(np.full(shape, 2, "f4"), *grid, "ubp", "counts", measured=measured))
    nifti, tiff = nibabel.load(export_scan(scan, "a.nii")), tifffile.imread(export_scan(scan, "a.ome.tif"))
    for volume in (np.asarray(nifti.dataobj).T, tiff):
        assert volume.dtype == np.float32
        np.testing.assert_array_equal(volume.reshape(shape), np.where(measured, 2, np.nan))
