"""Corrections, exclusion, and the table of animals by time points."""

from pathlib import Path

import pytest

from tomoscope import InputError, Sample, edit_scan, exclude_scan, import_scan, load_study_table, open_scan
from tomoscope.storage.listing import find_imported_scan
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.study.table import PlannedAnimal, StudyPlan, save_study_plan
from tomoscope.workflows.summary import list_warnings


def test_edit_preserves_the_original_files_and_logs_the_change(mouse_scan, cli, read_files):
    path = mouse_scan("scan", baseline=True)
    original_files = read_files(path)
    output = cli(
        "edit", str(path), "--group", "treated", "--timepoint", "4 h", "--reason", "wrong cage", "--json"
    ).json()
    assert original_files.items() <= read_files(path).items()
    assert output["edits"][0]["previous"] == {"group": "control", "baseline": True, "timepoint": ""}
    scan = open_scan(path)
    assert (scan.header.sample.group, scan.header.sample.timepoint, scan.header.sample.baseline) == (
        "treated",
        "4 h",
        False,
    )
    assert scan.recorded_sample.group == "control"
    assert len(edit_scan(path, group="treated").edit_log.edits) == 1
    assert cli("info", "study", "--json").json()["scans"][0]["group"] == "treated"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"dose": "2"}, "needs a number and a unit"),
        ({"weight_g": -1}, "weight_g"),
        ({"injected_at": "930"}, "a date and a time"),
        ({"baseline": True, "timepoint": "1 h"}, "not both"),
        ({"mua_per_mm": 0.1}, "cannot be edited"),
    ],
)
def test_invalid_edit_is_refused(mouse_scan, fields, expected_message):
    path = mouse_scan("scan")
    with pytest.raises(InputError, match=expected_message):
        edit_scan(path, **fields)
    assert open_scan(path).edit_log.edits == ()


def test_copy_preserves_the_edit_log_and_source_fingerprint(mouse_scan):
    path = edit_scan(mouse_scan("scan"), animal="m7", group="treated", excluded="moved").path
    copied_scan = StoredScan(import_scan(path, "copies/copy.zarr", sample=Sample(group="sham")))
    assert (copied_scan.header.sample.animal, copied_scan.header.sample.group) == ("m7", "sham")
    assert copied_scan.edit_log.edits[0].previous["animal"] == "m1"
    assert copied_scan.edit_log.exclusion_reason == "moved"
    assert find_imported_scan(path, Path("copies")) == copied_scan.path
    assert find_imported_scan(mouse_scan("other"), Path("copies")) is None


def test_damaged_edit_is_reported_and_the_scan_opens(mouse_scan):
    path = edit_scan(mouse_scan("scan"), animal="m7").path
    (path / "edits.jsonl").write_bytes((path / "edits.jsonl").read_bytes().replace(b"m7", b"m8"))
    scan = StoredScan(path)
    assert scan.header.sample.animal == "m1"
    assert "Edit 0" in scan.verify_checksums()[0]
    assert "edit log is damaged" in list_warnings(scan)[0]


def test_table_lists_missing_timepoints_without_reading_frames(mouse_scan, monkeypatch):
    mouse_scan("a", baseline=True, group="", weight_g=21)
    mouse_scan("b", timepoint="1 day", hours=24, dose="2 nmol")
    excluded_path = exclude_scan(mouse_scan("c", timepoint="4h", hours=4), "moved").path
    planned_animals = PlannedAnimal(animal="m1", group="control"), PlannedAnimal(animal="007", group="treated")
    save_study_plan("study", StudyPlan(timepoints=("24 h", "terminal"), animals=planned_animals, dose="1 nmol"))
    monkeypatch.delattr(StoredScan, "read")
    table = load_study_table("study")
    assert table.timepoints == ("baseline", "4h", "24 h", "terminal")
    assert {row.sample.animal: row.missing_timepoints for row in table.rows} == {
        "m1": ("4h", "terminal"),
        "007": table.timepoints,
    }
    expected = Sample(animal="m1", group="control", weight_g=21, probe="ICG", dose="2 nmol", timepoint="terminal")
    assert table.rows[0].build_sample("terminal") == expected
    assert table.rows[1].build_sample("baseline") == Sample(animal="007", group="treated", baseline=True)
    edit_scan(excluded_path, excluded="")
    assert load_study_table("study").rows[0].missing_timepoints == ("terminal",)
