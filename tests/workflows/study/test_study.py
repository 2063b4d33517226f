"""Grouping of a study's scans. Each scan stores a uniform image, so that the expected means are exact."""

import csv
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from tomoscope.analysis.rois import Roi
from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.reconstruct import store_result
from tomoscope.workflows.rois import measure_rois
from tomoscope.workflows.study.corrections import edit_scan
from tomoscope.workflows.study.report import run_study

CENTRE_ROI = Roi(name="centre", shape="box", centre_mm=(3.5, 3.5), size_mm=(4, 4))


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_scan(name, value, *, hours=0, undated=False, energy_mj=None, result_fields=None, **sample):
    header = ScanHeader(
        modality="pat",
        created=datetime(2024, 5, 1, tzinfo=UTC) + timedelta(hours=hours),
        undated=undated,
        sample=Sample(**{"animal": "m1", "group": "treated"} | sample),
    )
    with ScanWriter.create_scan(Path("study", f"{name}.zarr"), header) as writer:
        record = FrameRecord(pulse_energy_mj=energy_mj and (energy_mj,))
        writer.append_frame("sinogram", np.zeros((1, 4, 8), "f4"), record)
        writer.close("complete")
    fields = {"origin_mm": (0, 0), "spacing_mm": (1, 1), "method": "ubp", "unit": "counts"} | (result_fields or {})
    store_result(writer.path, Result(np.full((8, 8), value, "f4"), **fields), evidence=False)
    return writer.path


def run_and_read_study(**options):
    """Return the rows of groups.csv, and each scan's flags as one string."""
    output = run_study("study", rois=[CENTRE_ROI], **options)
    with (output.directory / "groups.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    flags = {}
    for scan_name, message in output.study.flags:
        flags[Path(scan_name).stem] = f"{flags.get(Path(scan_name).stem, '')} {message}"
    return rows, flags


def get_means(rows):
    return sorted(float(row["mean"]) for row in rows)


def test_baseline_is_not_averaged_with_later_scans_after_a_dose():
    create_scan("baseline", 0)
    create_scan("dosed", 40, hours=1, dose="42 pmol")
    create_scan("repeat", 44, hours=1.1)
    create_scan("other", 50, animal="m2", dose="42pmol")
    rows, flags = run_and_read_study()
    assert {row["condition"]: float(row["mean"]) for row in rows} == {"no dose": 0, "dose 42 pmol": 46}
    assert "no dose" in flags["baseline"]


def test_scans_hours_apart_are_not_averaged():
    create_scan("first", 1)
    create_scan("second", 2, hours=3)
    rows, flags = run_and_read_study()
    assert {row["timepoint"]: float(row["mean"]) for row in rows} == {"": 1, "session 2": 2}
    assert "give it a time point" in flags["second"]


def test_component_selects_a_stored_image():
    saturation = {"unit": "fraction", "quantity": "oxygen_saturation", "component": "sO2"}
    path = create_scan("scan", 0.75, result_fields=saturation)
    store_result(path, Result(np.full((8, 8), 9, "f4"), (0, 0), (1, 1), "ubp", "counts"), evidence=False)
    assert get_means(run_and_read_study(component="so2")[0]) == [0.75]
    assert measure_rois(path, [CENTRE_ROI], "sO2")[0].mean == 0.75


def test_unrecorded_dose_is_flagged():
    create_scan("first", 1)
    create_scan("second", 40, hours=0.1)
    _, flags = run_and_read_study()
    assert "first.zarr as a repeat" in flags["second"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"dose": "1 nmol"}, {"dose": "2 nmol"}),
        ({"probe": "ICG"}, {"probe": "Cy5.5"}),
        ({"energy_mj": 10}, {}),
        (
            {"result_fields": {"options": {"wavelength_nm": 700}}},
            {"result_fields": {"options": {"wavelength_nm": 850}}},
        ),
        ({"result_fields": {"options": {"signal": "direct"}}}, {"result_fields": {"options": {"signal": "hilbert"}}}),
        ({"result_fields": {"component": "Hb"}}, {"result_fields": {"component": "HbO2"}}),
        ({"result_fields": {"notes": (Note("No scale.", "relative_scale"),)}}, {}),
    ],
    ids=["dose", "probe", "energy", "wavelength", "signal", "component", "relative"],
)
def test_different_conditions_or_scales_are_not_averaged(first, second):
    create_scan("first", 1, **first)
    create_scan("second", 3, animal="m2", **second)
    rows, _ = run_and_read_study()
    assert get_means(rows) == [1, 3]


def test_undated_scans_of_one_animal_are_not_averaged():
    create_scan("first", 1, undated=True)
    create_scan("second", 2, undated=True)
    create_scan("dated", 4)
    rows, flags = run_and_read_study()
    assert {float(row["mean"]): row["day"] for row in rows} == {1: "", 2: "", 4: "0"}
    assert "no recording date" in flags["first"]


def test_images_are_converted_to_one_pulse_energy():
    create_scan("strong", 8, energy_mj=20, group="a")
    create_scan("weak", 4, energy_mj=10, group="b")
    rows, flags = run_and_read_study()
    assert get_means(rows) == [8, 8]
    assert "multiplied by 2" in flags["weak"]


def test_oxygen_saturation_is_not_scaled_by_pulse_energy():
    saturation = {"unit": "fraction", "quantity": "oxygen_saturation", "component": "sO2"}
    create_scan("strong", 0.5, energy_mj=20, result_fields=saturation)
    create_scan("weak", 0.75, energy_mj=10, animal="m2", result_fields=saturation)
    rows, _ = run_and_read_study()
    assert get_means(rows) == [0.625]


@pytest.mark.parametrize(
    ("result_fields", "expected_flag"),
    [
        ({"origin_mm": (50, 50)}, "outside the measured region"),
        ({"measured": np.indices((8, 8))[0] == 0}, "outside the measured region"),
        ({"notes": (Note("The fit is poor.", "poor_fit"),)}, "excluded from the group means"),
    ],
)
def test_unmeasured_or_poorly_fitted_values_are_excluded_from_means(result_fields, expected_flag):
    create_scan("valid", 2)
    create_scan("invalid", 100, animal="m2", result_fields=result_fields)
    (row,), flags = run_and_read_study(quantity="total")
    assert float(row["mean"]) == 32
    assert row["animals"] == "1"
    assert expected_flag in flags["invalid"]


def test_study_with_no_measured_roi_is_refused():
    create_scan("scan", 1, result_fields={"origin_mm": (50, 50)})
    with pytest.raises(InputError, match="outside the measured region"):
        run_and_read_study()


def test_sample_of_the_newest_result_corrects_the_identity():
    create_scan("scan", 1, result_fields={"options": {"sample": {"animal": "m2", "group": "control"}}})
    (row,), _ = run_and_read_study()
    assert row["group"] == "control"
    assert ",m2,control," in Path("study/report/numbers.csv").read_text("utf-8")
    edit_scan("study/scan.zarr", group="treated")
    assert run_and_read_study()[0][0]["group"] == "treated"


def test_measure_rois_accepts_a_path_or_a_result():
    (from_path,) = measure_rois(create_scan("scan", 2), [CENTRE_ROI])
    (from_result,) = measure_rois(Result(np.full((8, 8), 2, "f4"), (0, 0), (1, 1), "ubp", "counts"), [CENTRE_ROI])
    assert from_path.total == 32
    assert from_result == from_path
