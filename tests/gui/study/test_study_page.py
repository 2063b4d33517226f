"""A study from its plan to its figure, operated with the mouse and the keyboard."""

import csv
import shutil
import time
from itertools import product

import numpy as np
import pytest
from PIL import Image
from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QImage

from tomoscope.core.fmt_simulation import SIMULATED_MM2_PER_PMOL
from tomoscope.core.sample import Sample
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Session
from tomoscope.workflows.reconstruct import reconstruct_and_store
from tomoscope.workflows.study.corrections import edit_scan
from tomoscope.workflows.study.table import StudyPlan, save_study_plan
from tomoscope.workflows.unmix import unmix

TARGET_CENTRE_MM = (4.0, 2.0, 7.5)
TARGET_VOLUME_MM3 = np.pi / 6 * 3**3
TRUE_PMOL = {"C1": 38, "C2": 42, "T1": 19, "T2": 21}


def find_cell(driver, animal, timepoint, group=None):
    page = driver.window.study_page
    row = next(
        index
        for index, row in enumerate(page.table.rows)
        if row.sample.animal == animal and group in (None, row.sample.group)
    )
    return page.grid.model().index(row, 2 + page.table.timepoints.index(timepoint))


def click_cell(driver, *cell_key):
    driver.wait_until_idle()
    grid = driver.window.study_page.grid
    position = grid.visualRect(find_cell(driver, *cell_key)).center()
    driver.qtbot.mouseClick(grid.viewport(), Qt.MouseButton.LeftButton, pos=position)


def scan_animal(driver, animal, timepoint, pmol, **form_values):
    """Set up a scan from its cell, acquire it, and return to the study page."""
    window = driver.window
    click_cell(driver, animal, timepoint)
    assert window.setup_page.isVisible()
    driver.fill_form(window.setup_page.sample_form.identity_form, form_values)
    target = {"centre_xyz_mm": TARGET_CENTRE_MM, "yield_per_mm": pmol * SIMULATED_MM2_PER_PMOL / TARGET_VOLUME_MM3}
    driver.session.load_sample(window.rig.profile.sample, targets=[target])
    driver.start_scan()
    driver.wait_for_scan_end()
    assert window.setup_page.sample_form.parse_sample().animal == ""
    driver.click_widget(window.scan_page.new_scan_button)
    assert window.study_page.isVisible()
    driver.wait_until_idle()
    return driver.stored_scan.path


def export_file(driver, button, path):
    driver.click_widget(button)
    driver.select_file(path)
    driver.wait_until(lambda: f"Saved {path}" in driver.message_text)
    return path


def export_table(driver, name, directory):
    panel = driver.window.study_page.analysis_panel
    panel.table_tabs.setCurrentWidget(panel.table_views[name])
    with export_file(driver, panel.export_table_button, directory / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_study_from_the_plan_to_the_figure(open_window, tmp_path):
    driver = open_window("sim-fmt")
    window = driver.window
    page = window.study_page
    driver.show_page(page)
    driver.wait_until_idle()
    plan_editor = page.plan_editor
    driver.fill_form(plan_editor.form, {"study": "Uptake", "probe": "ICG", "dose": "2 nmol"})
    driver.type_text(plan_editor.timepoints_edit, "baseline, 24 h")
    for editors, texts in zip(plan_editor.group_rows, (("control", "C1, C2"), ("treated", "T1, T2")), strict=True):
        for editor, text in zip(editors, texts, strict=True):
            driver.type_text(editor, text)
    driver.click_widget(plan_editor.save_button)
    driver.wait_until(lambda: "4 animals  ·  0 scans  ·  8 missing" in page.summary_label.text())

    for animal in TRUE_PMOL:
        scan_animal(driver, animal, "baseline", pmol=0)
    paths = {animal: scan_animal(driver, animal, "24 h", TRUE_PMOL[animal]) for animal in ("C1", "C2", "T2")}
    paths["T1"] = scan_animal(driver, "T1", "24 h", TRUE_PMOL["T1"], group="control")
    assert "T1 is in 2 groups" in page.warning_list.entries[0][1]

    click_cell(driver, "T1", "24 h", "control")
    editor = page.scan_editor
    driver.fill_form(editor.form, {"group": "treated"})
    driver.type_text(editor.reason_edit, "wrong cage card")
    driver.click_widget(editor.save_button)
    driver.wait_until(lambda: "4 animals  ·  8 scans  ·  0 missing" in page.summary_label.text())
    driver.wait_until(lambda: any("wrong cage card" in text for _, text in editor.log_list.entries))
    assert not page.warning_list.entries
    corrected_scan = StoredScan(paths["T1"])
    assert (corrected_scan.recorded_sample.group, corrected_scan.header.sample.group) == ("control", "treated")
    assert [edit.changes for edit in corrected_scan.edit_log.edits] == [{"group": "treated"}]

    driver.click_widget(editor.open_button)
    results_page = window.results_page
    driver.wait_until(lambda: results_page.is_showing(paths["T1"]) and results_page.viewer.result)
    driver.wait_until_idle()
    driver.click_widget(results_page.measurement_tabs.add_roi_buttons["Box"])
    driver.wait_until_idle()

    driver.show_page(page)
    driver.click_widget(page.view_selector.buttons["Analysis"])
    panel = page.analysis_panel
    driver.wait_until(lambda: panel.files)

    rows = export_table(driver, "numbers.csv", tmp_path)
    rows = [row for row in rows if (row["name"], row["quantity"], row["timepoint"]) == ("ROI 1", "pmol", "24 h")]
    pmol = {row["animal"]: float(row["value"]) for row in rows}
    assert pmol == pytest.approx(TRUE_PMOL, rel=0.15)
    assert {row["animal"] for row in rows if row["group"] == "treated"} == {"T1", "T2"}

    expected_means = {"control": (pmol["C1"] + pmol["C2"]) / 2, "treated": (pmol["T1"] + pmol["T2"]) / 2}
    rows = [row for row in export_table(driver, "groups.csv", tmp_path) if row["timepoint"] == "24 h"]
    assert {row["group"]: float(row["mean"]) for row in rows} == pytest.approx(expected_means)
    (comparison,) = [row for row in export_table(driver, "comparisons.csv", tmp_path) if row["timepoint"] == "24 h"]
    assert float(comparison["difference"]) == pytest.approx(expected_means["treated"] - expected_means["control"])
    assert float(comparison["difference_low"]) < -20 < float(comparison["difference_high"])

    figure_path = export_file(driver, panel.export_figure_button, tmp_path / "figure.png")
    assert QImage(str(figure_path)) == panel.figure_view.image
    with Image.open(figure_path) as figure:
        assert np.ptp(np.asarray(figure.convert("RGB")), axis=2).max() > 100  # the groups' colors
    driver.click_widget(panel.export_report_button)
    driver.wait_until_idle()
    assert (tmp_path / "scans" / "report" / "groups.csv").read_bytes() == (tmp_path / "groups.csv").read_bytes()


def test_analysis_measures_the_selected_unmixed_image(open_window, tmp_path):
    with Session("sim-pat", realtime=False) as session:
        protocol = session.profile.protocol.copy_with(wavelengths_nm=(750, 850))
        path = session.run(protocol, tmp_path / "scans" / "m1.zarr", Sample(animal="M1", timepoint="1 h")).path
    reconstruct_and_store(path, method="ubp", pixels=128)
    driver = open_window("sim-pat")
    page = driver.window.study_page
    driver.show_page(page)
    driver.click_widget(page.view_selector.buttons["Analysis"])
    driver.select_choice(page.analysis_panel.component_selector, "sO2")
    driver.wait_until_idle()
    assert page.analysis_panel.files, page.analysis_panel.figure_view.placeholder
    (row,) = [row for row in export_table(driver, "groups.csv", tmp_path) if row["roi"] == "whole image"]
    expected_mean = np.nanmean(unmix(StoredScan(path), method="ubp", pixels=128)["sO2"].image)
    assert (row["component"], float(row["mean"])) == ("sO2", pytest.approx(expected_mean, abs=0.005))


@pytest.fixture
def template_path(tmp_path):
    """A small PAT scan of animal M1 at 1 h, outside the scan directory."""
    sample = Sample(animal="M1", group="a", timepoint="1 h", weight_g=21, notes="restless")
    with Session("sim-pat", realtime=False) as session:
        return session.run(session.profile.protocol.copy_with(projections=8), tmp_path / "template.zarr", sample).path


def test_exclusion_needs_a_reason_and_makes_the_cell_missing(open_window, template_path, tmp_path):
    scan_path = shutil.copytree(template_path, tmp_path / "scans" / "first.zarr")
    driver = open_window("sim-pat")
    page = driver.window.study_page
    editor = page.scan_editor
    driver.show_page(page)
    click_cell(driver, "M1", "1 h")
    driver.click_widget(editor.exclude_button)
    driver.wait_until(lambda: "reason" in driver.message_text)
    assert not StoredScan(scan_path).edit_log.edits

    driver.type_text(editor.reason_edit, "<b>moved")
    driver.click_widget(editor.exclude_button)
    driver.wait_until(lambda: "1 missing" in page.summary_label.text())
    assert find_cell(driver, "M1", "1 h").data() == "Excluded"
    assert editor.state_label.text() == "Excluded: <b>moved"

    driver.click_widget(editor.repeat_button)
    sample = driver.window.setup_page.sample_form.parse_sample()
    assert (sample.animal, sample.group, sample.timepoint, sample.weight_g, sample.notes) == ("M1", "a", "1 h", 21, "")

    driver.show_page(page)
    driver.wait_until_idle()
    driver.click_widget(editor.exclude_button)
    driver.wait_until(lambda: "0 missing" in page.summary_label.text())


def test_correction_is_validated_and_can_rename_every_scan_of_an_animal(open_window, template_path, tmp_path):
    paths = [shutil.copytree(template_path, tmp_path / "scans" / f"{index}.zarr") for index in range(2)]
    edit_scan(paths[1], timepoint="2 h")
    driver = open_window("sim-pat")
    page = driver.window.study_page
    editor = page.scan_editor
    driver.show_page(page)
    click_cell(driver, "M1", "1 h")
    driver.fill_form(editor.form, {"animal": "M7", "dose": "plenty"})
    editor.all_scans_box.click()
    driver.click_widget(editor.save_button)
    driver.wait_until(lambda: "unit" in driver.message_text)
    driver.wait_until_idle()
    assert editor.form.get_value("animal") == "M7"

    driver.fill_form(editor.form, {"dose": "3 nmol"})
    driver.click_widget(editor.save_button)
    driver.wait_until_idle()
    samples = [StoredScan(path).header.sample for path in paths]
    assert [(sample.animal, sample.dose) for sample in samples] == [("M7", "3 nmol"), ("M7", "")]


def test_study_of_200_scans_opens_without_blocking_the_event_loop(open_window, template_path, tmp_path):
    directory = tmp_path / "large"
    save_study_plan(directory, StudyPlan(study="Large"))
    for animal, hours in product(range(40), range(1, 6)):
        path = shutil.copytree(template_path, directory / f"{animal}-{hours}.zarr")
        edit_scan(path, animal=f"M{animal}", group="ab"[animal % 2], timepoint=f"{hours} h")
    driver = open_window("sim-pat")
    page = driver.window.study_page
    cpu_times_s = [time.thread_time()]
    timer = QTimer(interval=1)
    timer.timeout.connect(lambda: cpu_times_s.append(time.thread_time()))
    timer.start()
    driver.drop_file(directory)
    driver.wait_until(lambda: "40 animals  ·  200 scans  ·  0 missing" in page.summary_label.text())
    page.repaint()
    cpu_times_s.append(time.thread_time())
    timer.stop()
    print(f"Longest use of the event loop: {1000 * np.diff(cpu_times_s).max():.0f} ms of CPU time")
    assert np.diff(cpu_times_s).max() < 0.1
