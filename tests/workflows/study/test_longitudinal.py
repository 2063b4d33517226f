"""Baselines, registration and group comparisons, on synthetic results with known amounts."""

import csv
from pathlib import Path

import numpy as np
import pytest

import tomoscope
from tomoscope import InputError, Roi, edit_scan, exclude_scan, load_result, measure_rois, open_scan, run_study
from tomoscope.workflows.rois import DEFAULT_ROIS, load_scan_rois, prepare_result, save_rois, save_scan_rois
from tomoscope.workflows.study.groups import plots

TUMOUR_ROI = Roi(name="tumour", centre_mm=(6, 1, 14), size_mm=(8, 8, 8))


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_displayed_rois(path):
    return load_scan_rois(open_scan(path), load_result(path))


def get_note_codes(path):
    return [note.code for note in prepare_result(open_scan(path), load_result(path)).notes]


def test_registered_baseline_is_subtracted_by_default(mouse_scan):
    mouse_scan("baseline", baseline=True, group="", rotation_deg=-40)
    path = mouse_scan("no-dye", hours=1, rotation_deg=70, shift_mm=2)
    whole_image, _ = measure_rois(path)
    assert abs(whole_image.pmol) < 5
    assert whole_image.pmol_interval[0] < 0 < whole_image.pmol_interval[1]
    assert measure_rois(path, subtract_baseline=False)[0].pmol > 250
    prepared_result = prepare_result(open_scan(path), load_result(path))
    assert np.abs(prepared_result.image).max() < 0.2 * load_result(path).image.max()
    assert measure_rois(path, result=prepared_result)[0] == whole_image


@pytest.mark.parametrize("fields", [{"animal": "m2"}, {"group": "treated"}, {"flattening": 4}, {"method": "l1"}, {}])
def test_unusable_baseline_is_not_subtracted(mouse_scan, fields):
    baseline_path = mouse_scan("baseline", baseline=True, **fields)
    if not fields:
        exclude_scan(baseline_path, "moved")
    path = mouse_scan("dosed", 100, hours=1)
    assert get_note_codes(path) == ["includes_autofluorescence"]
    assert measure_rois(path)[0].pmol > 350


def test_amounts_are_normalised_by_dose_and_background(mouse_scan):
    mouse_scan("first", 100, dose="100 nmol/kg", weight_g=20, timepoint="1 h")
    path = mouse_scan("second", 100, hours=23, weight_g=25, timepoint="24 h")
    muscle_roi = Roi(name="muscle", centre_mm=(0, 0, 5), size_mm=(4, 4, 4), background=True)
    tumour, muscle = measure_rois(path, [TUMOUR_ROI, muscle_roi])
    assert tumour.percent_id == pytest.approx(100 * tumour.pmol / 2000)
    assert tumour.percent_id_per_g == pytest.approx(tumour.percent_id / (tumour.volume / 1000))
    assert tumour.target_to_background == pytest.approx(tumour.mean / 3.5e-5)
    assert muscle.target_to_background is None
    assert next(tomoscope.time_course(open_scan(path), [TUMOUR_ROI])).time_s == 24 * 3600


def test_picomoles_use_the_corrected_probe(mouse_scan):
    path = mouse_scan("scan", 100, probe="")
    assert measure_rois(path)[0].pmol is None
    assert prepare_result(edit_scan(path, probe="ICG"), load_result(path)).targets[0].pmol == pytest.approx(100)


def test_roi_is_registered_across_scans_and_adjusted_in_one_scan(mouse_scan):
    first_path, second_path, third_path = (
        mouse_scan(f"scan{index}", 100, hours=index, rotation_deg=90 * index) for index in range(3)
    )
    save_rois(second_path, [TUMOUR_ROI.copy_with(centre_mm=(-1, 6, 14))])
    (registered_roi,) = load_displayed_rois(first_path)
    assert registered_roi.centre_mm == pytest.approx(TUMOUR_ROI.centre_mm, abs=0.3)
    assert load_displayed_rois(mouse_scan("other", animal="m2")) == ()

    save_scan_rois(open_scan(first_path), load_result(first_path), [registered_roi])
    assert tomoscope.load_rois(first_path) == ()
    adjusted_roi = registered_roi.copy_with(size_mm=(5, 5, 5))
    save_scan_rois(open_scan(first_path), load_result(first_path), [adjusted_roi])
    assert load_displayed_rois(first_path) == (adjusted_roi,)
    assert load_displayed_rois(third_path)[0].size_mm == TUMOUR_ROI.size_mm
    assert load_displayed_rois(third_path)[0].centre_mm == pytest.approx((-6, -1, 14), abs=0.3)
    save_scan_rois(open_scan(third_path), load_result(third_path), [])
    assert load_displayed_rois(third_path) == ()

    study = run_study("study").study
    volumes = {
        member.name: [roi_statistics.volume for roi_statistics in member.points[0].numbers] for member in study.members
    }
    assert volumes["scan0.zarr"][0] < volumes["scan1.zarr"][0] / 3
    assert volumes["scan2.zarr"] == []
    assert any(name == "other.zarr" and "another animal" in message for name, message in study.flags)


def test_study_recovers_the_effect_and_the_half_life(mouse_scan, cli):
    for index, (group, pmol) in enumerate([("vehicle", 200), ("vehicle", 220), ("drug", 100), ("drug", 110)]):
        identity = {"animal": f"m{index}", "group": group}
        mouse_scan(f"m{index}-0", baseline=True, rotation_deg=15, **identity)
        for hours, rotation_deg in ((1, 0), (12, 40), (24, -70)):
            amount_pmol = pmol * 2 ** (-hours / 10)
            mouse_scan(
                f"m{index}-{hours}",
                amount_pmol,
                hours=hours,
                rotation_deg=rotation_deg,
                timepoint=f"{hours} h",
                **identity,
            )
    exclude_scan(mouse_scan("outlier", 900, animal="m0", group="vehicle", timepoint="1h"), "tail vein missed")
    Path("study/rois.yaml").write_text("rois: [{name: tumour, centre_mm: [6, 1, 14], size_mm: [8, 8, 8]}]")
    summary = cli("study", "study", "--quantity", "pmol", "--json").json()
    assert summary["left_out"] == {"outlier.zarr": "Excluded: tail vein missed"}

    means = {(row["group"], row["timepoint"]): float(row["mean"]) for row in read_rows(Path("study/report/groups.csv"))}
    assert means["vehicle", "1 h"] == pytest.approx(210 * 2**-0.1, rel=0.02)
    assert means["drug", "24 h"] == pytest.approx(105 * 2**-2.4, rel=0.03)
    effects = {row["timepoint"] or row["quantity"]: row for row in read_rows(Path("study/report/comparisons.csv"))}
    for name in ("1 h", "12 h", "24 h", "pmol_auc"):
        assert (effects[name]["group"], effects[name]["animals"]) == ("drug", "2")
        assert float(effects[name]["ratio"]) == pytest.approx(0.5, rel=0.03)
        assert float(effects[name]["ratio_low"]) < 0.5 < float(effects[name]["ratio_high"]) < 1
    kinetics = read_rows(Path("study/report/kinetics.csv"))
    half_lives_h = [float(row["value"]) for row in kinetics if row["quantity"] == "pmol_half_life"]
    assert half_lives_h == pytest.approx([10] * 4, rel=0.03)


def test_targets_are_plotted_first_without_a_baseline(mouse_scan, monkeypatch):
    calls, plot_curves = [], plots.plot_curves
    monkeypatch.setattr(plots, "plot_curves", lambda *arguments: calls.append(arguments) or plot_curves(*arguments))
    mouse_scan("scan", 100)
    rows = read_rows(run_study("study", quantity="pmol").tables["groups"])
    ((panels, _, y_label, *_),) = calls
    assert list(panels) == ["targets", *(roi.name for roi in DEFAULT_ROIS)]
    assert "includes autofluorescence" in y_label
    assert {row["roi"] for row in rows} == set(panels)
    assert float(rows[-1]["mean"]) == pytest.approx(100)


@pytest.mark.parametrize(
    "fields",
    [{"method": "l1"}, {"mm2_per_pmol": 2e-3}, {"timepoint": "4 h"}, {"dose": "2 nmol"}],
    ids=lambda fields: next(iter(fields)),
)
def test_same_day_scans_with_different_conditions_are_not_pooled(mouse_scan, fields):
    mouse_scan("first", 100, timepoint="1 h", dose="1 nmol")
    mouse_scan("repeat", 100, animal="m2", timepoint="60min", dose="1nmol")
    mouse_scan("unlike", 100, animal="m3", **{"timepoint": "1 h", "dose": "1 nmol"} | fields)
    rows = read_rows(run_study("study", rois=[TUMOUR_ROI]).tables["groups"])
    assert [row["animals"] for row in rows] == ["2", "1"]


def test_unlabelled_scans_are_pooled_by_their_time_since_injection(mouse_scan):
    for animal, start_hours in (("m1", 0), ("m2", 2)):
        injected_at = f"2024-05-01T0{start_hours}:00Z"
        mouse_scan(f"{animal}-early", 100, animal=animal, hours=start_hours + 1, injected_at=injected_at)
        mouse_scan(f"{animal}-late", 50, animal=animal, hours=start_hours + 4)
    rows = read_rows(run_study("study", rois=[TUMOUR_ROI]).tables["groups"])
    assert [(row["timepoint"], row["animals"]) for row in rows] == [("1 h", "2"), ("4 h", "2")]
    with pytest.raises(InputError, match="no control group 'sham'"):
        run_study("study", control="sham")
