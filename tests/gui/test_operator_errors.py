"""Repeated clicks, interrupted typing and concurrent edits must not lose or corrupt data."""

from functools import partial

import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QPushButton

from tomoscope.gui.pages.results import ResultsPage
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.reconstruct import unmix_and_store
from tomoscope.workflows.rois import load_rois


def click_through_window(widget):
    """Send a click through the window handle, and return a function that repeats it at the same position."""
    QApplication.processEvents()
    window = widget.window()
    position = widget.mapTo(window, QPoint(widget.width() - 5, 10))
    click_position = partial(QTest.mouseClick, window.windowHandle(), Qt.MouseButton.LeftButton, pos=position, delay=1)
    click_position()
    return click_position


def list_injection_events(scan: StoredScan):
    return [event for event in scan.read_events() if event["kind"] == "injected"]


@pytest.fixture
def driver(open_window):
    """A window whose PAT series has one time point, and waits for the injection before the second."""
    driver = open_window("sim-pat")
    form = driver.window.setup_page.protocol_form
    driver.click_widget(form.add_phase_button)
    driver.type_text(form.phase_rows[1].frames_edit, 1)
    form.phase_rows[1].injection_box.click()
    driver.start_scan(projections=32, wavelengths_nm="750, 850")
    driver.wait_until(lambda: driver.window.scan_page.viewer.result)
    return driver


def test_injection_time_persists_after_a_second_click_and_a_reconnection(open_window):
    driver = open_window("sim-pat")
    page = driver.window.setup_page
    driver.click_widget(page.injection_button)
    driver.click_widget(page.injection_button)
    driver.click_message_action("marked already")
    assert driver.session.injected_ago_s is None

    driver.click_widget(page.injection_button)
    driver.simulator.clock.sleep(600)
    driver.click_widget(page.injection_button)
    driver.window.top_bar.reconnect_button.click()
    driver.wait_until(lambda: driver.session and page.injection_button.text().startswith("Injected 10 min"))
    page.sample_form.identity_form.set_values({"study": "研" * 60, "animal": "鼠" * 60})  # too long for a file name
    driver.start_scan(projections=32)
    driver.wait_for_scan_end()
    assert list_injection_events(driver.stored_scan)[0]["time_s"] == pytest.approx(-600, abs=60)
    driver.wait_until(lambda: page.injection_button.text() == "Injected now")


def test_double_click_on_resume_marks_no_injection(driver):
    page = driver.window.scan_page
    driver.click_widget(driver.window.top_bar.stop_button)
    driver.wait_for_scan_end()
    driver.wait_until(page.resume_button.isEnabled)
    repeat_click = click_through_window(page.resume_button)
    driver.wait_until(lambda: page.activity_label.text() == "Waiting for the injection")
    repeat_click()
    assert not list_injection_events(driver.stored_scan)


def test_unsubmitted_note_is_shown_at_scan_end_and_no_button_gets_focus(driver):
    page = driver.window.scan_page
    page.note_edit.setFocus()
    driver.type_text(page.note_edit, "breathing <b>fast")
    driver.session.mark_injected()
    driver.wait_for_scan_end()
    assert "breathing <b>fast" in driver.message_text
    assert not page.note_edit.text()
    assert not isinstance(QApplication.focusWidget(), QPushButton)


def test_scan_open_on_two_pages_loses_no_roi_or_time_point(driver):
    scan_page = driver.window.scan_page
    results_page: ResultsPage = driver.window.results_page
    tabs = results_page.measurement_tabs
    scan_path = driver.stored_scan.path
    driver.window.open_path(scan_path)
    driver.wait_until(lambda: results_page.viewer.result)
    driver.show_page(scan_page)
    driver.click_widget(scan_page.add_roi_buttons["Box"])
    driver.show_page(results_page)
    driver.click_widget(tabs.add_roi_buttons["Ellipse"])
    name_edit = tabs.roi_table.form.editors["name"]
    driver.wait_until(name_edit.isVisible)
    name_edit.setFocus()
    driver.type_text(name_edit, "tumour")
    click_through_window(tabs.add_roi_buttons["Threshold"])
    driver.wait_until(lambda: not driver.window.services.interactive_worker.is_busy)
    assert [roi.name for roi in load_rois(scan_path)] == ["ROI 1", "tumour", "ROI 2"]
    assert scan_page.roi_layer.rois == load_rois(scan_path)

    driver.session.mark_injected()
    driver.wait_for_scan_end()
    assert len(results_page.overview.times_s) == 2
    assert results_page.overview.warnings == []

    unmix_and_store(scan_path, method="ubp", pixels=64, deconvolve=False)
    results_page.open_scan(scan_path)
    driver.wait_until_idle()
    results_page.time_slider.setValue(1)
    driver.wait_until(lambda: results_page.viewer.result.frame == 1)
    assert results_page.viewer.main_view.title_label.text().startswith("Oxygen saturation")
    assert results_page.method_form.get_options()["deconvolve"] is False
