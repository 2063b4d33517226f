"""The results page and the library: ROIs, dropped files and exports."""

import csv
import hashlib
from dataclasses import replace

import numpy as np
import pytest
from PySide6.QtCore import Qt

from tomoscope.reconstruction import reconstruct
from tomoscope.storage.exporters.registry import list_exporters
from tomoscope.storage.results import list_results
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.live import Session
from tomoscope.workflows.reconstruct import load_result, store_result
from tomoscope.workflows.rois import load_rois


@pytest.fixture
def series_path(tmp_path):
    with Session("sim-pat", realtime=False) as session:
        protocol = session.profile.protocol.copy_with(frames=3, interval_s=2, wavelengths_nm=(750, 850))
        return session.run(protocol, tmp_path / "scans" / "series.zarr").path


def test_roi_statistics_match_the_image_and_the_export_at_any_contrast(open_window, series_path, tmp_path):
    driver = open_window("sim-pat")
    page = driver.window.results_page
    tabs = page.measurement_tabs
    roi_table = tabs.roi_table
    driver.drop_file(series_path)
    driver.wait_until(lambda: page.viewer.result)
    driver.click_widget(tabs.add_roi_buttons["Box"])
    (handle,) = tabs.roi_layer.handles[0].values()
    handle.setSize((4, 2), finish=False)
    handle.setPos((-1, 3))
    driver.wait_until_idle()
    driver.fill_form(roi_table.form, {"name": "=vein"})
    driver.qtbot.keyClick(roi_table.form.editors["name"], Qt.Key.Key_Return)
    driver.wait_until_idle()

    (roi,) = load_rois(series_path)
    assert roi.name == "=vein"
    assert roi.centre_mm == (1, 4)
    assert roi.size_mm == (4, 2)
    result = load_result(series_path)
    y_mm, x_mm = result.axes_mm()
    expected_mean = result.image[np.ix_(abs(y_mm - 4) < 1, abs(x_mm - 1) < 2)].mean()
    mean_text = roi_table.table.item(0, 1).text()
    assert float(mean_text) == pytest.approx(expected_mean, rel=0.006)
    initial_levels = page.viewer.main_view.color_bar.levels
    page.viewer.contrast_slider.setValue(80)
    driver.wait_until_idle()
    assert page.viewer.main_view.color_bar.levels != initial_levels
    assert roi_table.table.item(0, 1).text() == mean_text

    tabs.setCurrentWidget(tabs.time_course_plot)
    driver.wait_until_idle()
    times_s, plotted_means = tabs.time_course_plot.lines[0].getData()
    assert np.diff(times_s) == pytest.approx([2, 2], abs=0.3)
    assert plotted_means[0] == pytest.approx(expected_mean)

    page.time_slider.setValue(2)
    driver.wait_until(lambda: page.viewer.result.frame == 2)
    assert len(list_results(series_path)) == 1
    next(action for action in page.export_button.menu().actions() if "CSV" in action.text()).trigger()
    driver.select_file(tmp_path / "numbers.csv")
    driver.wait_until(lambda: "Saved" in driver.message_text)
    with (tmp_path / "numbers.csv").open(encoding="utf-8-sig") as file:
        exported_means = [float(row["value"]) for row in csv.DictReader(file) if row["quantity"] == "mean"]
    assert exported_means == pytest.approx(plotted_means, rel=1e-4)


def test_dropped_recording_is_imported_and_an_invalid_file_is_reported(open_window, series_path, tmp_path):
    recording_path = export_scan(series_path, tmp_path / "lab.hdf5")
    original_digest = hashlib.sha256(recording_path.read_bytes()).digest()
    (tmp_path / "invalid.hdf5").write_bytes(b"not a recording")
    driver = open_window("sim-pat")
    page = driver.window.results_page
    driver.drop_file(recording_path)
    driver.wait_until(lambda: page.viewer.result)
    assert page.is_showing(tmp_path / "scans" / "lab.zarr")
    assert hashlib.sha256(recording_path.read_bytes()).digest() == original_digest

    driver.drop_file(tmp_path / "invalid.hdf5")
    driver.wait_until(lambda: "invalid.hdf5" in driver.message_text)
    assert page.viewer.result is not None

    library = driver.window.library_page
    driver.show_page(library)
    driver.wait_until(lambda: len(library.visible_entries) == 2)
    driver.type_text(library.search_edit, "SERIES")
    assert [entry.path for entry in library.visible_entries] == [series_path]
    driver.click_widget(library.reuse_button)
    assert driver.window.setup_page.protocol_form.parse_protocol().wavelengths_nm == (750, 850)


def test_dropped_directory_lists_recordings_that_are_not_imported(open_window, series_path, tmp_path):
    (tmp_path / "vendor").mkdir()
    export_scan(series_path, tmp_path / "vendor" / "lab.hdf5")
    driver = open_window("sim-pat")
    library = driver.window.library_page
    driver.drop_file(tmp_path / "vendor")
    driver.wait_until(lambda: library.visible_entries)
    driver.click_widget(library.open_button)
    driver.wait_until(lambda: driver.window.results_page.viewer.result)
    assert driver.window.results_page.is_showing(tmp_path / "vendor" / "lab.zarr")


def test_outdated_result_is_reconstructed_again(open_window, series_path):
    result = reconstruct(StoredScan(series_path), "ubp", pixels=32)
    store_result(series_path, replace(result, image=np.zeros_like(result.image), input_frame_count=0))
    driver = open_window("sim-pat")
    page = driver.window.results_page
    driver.drop_file(series_path)
    driver.wait_until(lambda: page.viewer.result)
    np.testing.assert_allclose(page.viewer.result.image, result.image, atol=1e-3)
    assert page.result_selector.currentText() == "Not stored yet"
    menu_texts = [action.text() for action in page.export_button.menu().actions()]
    assert menu_texts == [exporter.description for exporter in list_exporters("pat")]


def test_dropped_array_prompts_for_a_layout(open_window, tmp_path):
    np.save(tmp_path / "signals.npy", np.zeros((8, 64)))
    driver = open_window("sim-pat")
    driver.drop_file(tmp_path / "signals.npy")
    driver.wait_until_idle()
    assert driver.message_text == "signals.npy does not say how it was recorded."
    assert not (tmp_path / "scans").exists()


def test_readings_table_prompts_for_a_sample(open_window, shared):
    driver = open_window("sim-fmt")
    page = driver.window.results_page
    data_directory = shared / "data" / "fmt" / "paper"
    driver.drop_file(data_directory / "case1-p3.csv")
    driver.wait_until(lambda: "sample file" in driver.message_text)
    driver.click_message_action("sample file")
    driver.select_file(data_directory / "sample.yaml")
    driver.wait_until(lambda: page.viewer.result)
    assert page.measurement_tabs.target_table.rowCount() == 2
