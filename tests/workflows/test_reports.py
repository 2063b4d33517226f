"""The HTML reports on a scan and on a study, through the command line."""

import csv
from html.parser import HTMLParser
from pathlib import Path

import h5py
import numpy as np
import pytest

from tomoscope.analysis.rois import Roi
from tomoscope.core.result import Result, Target
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.reconstruct import store_result
from tomoscope.workflows.rois import save_rois

SPOT_ROI = Roi(name="=spot $x^$", centre_mm=(3, -2), size_mm=(2, 2))
SCRIPT_MARKUP = "<script>alert(1)</script>"


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_user_text(cli, pat_scan, small_image_options, read_files):
    scan_path = pat_scan(strengths=(1, 2), planned=3, animal=SCRIPT_MARKUP)
    cli("reconstruct", scan_path, *small_image_options)
    save_rois(
        scan_path, [SPOT_ROI, SPOT_ROI.copy_with(name=SCRIPT_MARKUP), SPOT_ROI.copy_with(name="far", centre_mm=(90, 0))]
    )
    initial_contents = read_files(scan_path)
    page = ParsedPage(cli("report", scan_path, "--json").json()["output"])
    assert "script" not in page.tags
    assert [url[:22] for url in page.urls] == ["data:image/png;base64,"] * 2
    for expected in (
        SCRIPT_MARKUP,
        "SIMULATED",
        "1 of 3 frames are missing",
        "universal back-projection",
        "Mean (counts)",
        "no calibration",
        "far (not measured)",
    ):
        assert expected in page.text
    assert read_files(scan_path) == initial_contents


def test_series_without_timestamps_is_not_plotted_against_time(cli, pat_scan, small_image_options):
    ipasc_path = export_scan(pat_scan(strengths=(1, 2)), "a.hdf5")
    with h5py.File(ipasc_path, "r+") as file:
        del file["meta_data/measurement_timestamps"]
    cli("reconstruct", ipasc_path, *small_image_options, "-o", "study/a.zarr")
    page = ParsedPage(cli("report", "study/a.zarr", "--json").json()["output"])
    assert "The series has 2 time points." in page.text
    cli("study", "study")
    assert {row["time_s"] for row in read_csv_rows("study/report/groups.csv")} == {""}


def test_report_lists_the_targets_of_a_volume(cli, pat_scan):
    target = Target(centre_xyz_mm=(1, 2, 3), uncertainty_xyz_mm=(0.1, 0.2, 0.3), diameter_mm=2, amount_mm2=0.1, pmol=7)
    volume = Result(
        np.ones((3, 4, 5), "f4"), (0, 0, 0), (1, 1, 1), "l2", "1/mm", targets=(target,), compute_residual=lambda: 0.1
    )
    scan_path = pat_scan()
    store_result(scan_path, volume)
    cli("report", scan_path, "-o", "volume.html")
    for expected in ("z 3.00 ± 0.30 mm", "poorly determined", "10.0%"):
        assert expected in ParsedPage("volume.html").text
    assert "7 pmol" not in ParsedPage("volume.html").text  # the scan names no probe


def test_report_on_an_empty_scan_has_a_warning(cli, pat_scan):
    cli("report", pat_scan("empty.zarr", (), planned=2))
    assert "no complete time point" in ParsedPage("empty.html").text


def test_study_splits_a_series_at_its_injection(cli, pat_scan, small_image_options):
    pat_scan("study/a.zarr", (1, 1, 5, 7), injected_s=15, animal="m1")
    cli("reconstruct", "study", *small_image_options)
    save_rois("study/a.zarr", [SPOT_ROI])
    cli("study", "study")
    rows = read_csv_rows("study/report/groups.csv")
    daily_means = {row["condition"]: float(row["mean"]) for row in rows if not row["time_s"]}
    assert daily_means["after injection 1"] == pytest.approx(6 * daily_means["no injection"], rel=1e-3)
    assert [float(row["time_s"]) for row in rows if row["time_s"]] == [-15, -5, 5, 15]


def test_study_averages_over_animals_and_flags_the_outlier(cli, pat_scan, small_image_options):
    for animal, group, day, amplitude, wavelength_nm in (
        ("m1", "treated", 0, 1, 800),
        ("m1", "treated", 7, 2, 800),
        ("m1", "treated", 7.005, 4, 800),
        ("m2", "treated", 1, 3, 800),
        ("m2", "treated", 8, 7, 800),
        (SCRIPT_MARKUP, "control", 0, 1, 750),
    ):
        name = f"study/{group}/{day}.zarr"
        pat_scan(name, (amplitude, amplitude), day, animal=animal, group=group, wavelength_nm=wavelength_nm)
    cli("reconstruct", "study", *small_image_options)
    save_rois("study/treated/0.zarr", [SPOT_ROI])
    Path("study/broken.zarr").mkdir()

    summary = cli("study", "study", "--json").json()
    assert {name for name, message in summary["flags"] if "another animal" not in message} == {"control/0.zarr"}
    assert any("protocol: wavelengths_nm is 750, against 800" in message for _, message in summary["flags"])
    assert list(summary["left_out"]) == ["broken.zarr"]
    daily_rows = {
        (row["group"], row["day"]): row for row in read_csv_rows("study/report/groups.csv") if not row["time_s"]
    }
    unit_mean = float(daily_rows["control", "0"]["mean"])
    assert float(daily_rows["treated", "0"]["mean"]) == pytest.approx(2 * unit_mean, rel=1e-3)
    assert float(daily_rows["treated", "7"]["mean"]) == pytest.approx(5 * unit_mean, rel=1e-3)
    assert float(daily_rows["treated", "7"]["sem"]) == pytest.approx(2 * unit_mean, rel=1e-3)
    assert daily_rows["treated", "7"]["animals"] == "2"
    assert len({row["scan"] for row in read_csv_rows("study/report/numbers.csv")}) == 6
    page = ParsedPage(summary["output"])
    assert "script" not in page.tags
    assert SCRIPT_MARKUP in page.text
    assert len(page.urls) == 2 + 6
