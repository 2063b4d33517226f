"""Complete acquisitions. Assertions read the light state from the simulator, and the frames from the store."""

import threading

import numpy as np
import pytest
from PySide6.QtCore import Qt

from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.simulator.base import Simulator
from tomoscope.storage.results import list_results
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.rois import load_rois

STALL_STEP = 14  # within the first projection, so that the move to the second one stalls


def test_fmt_scan_from_setup_to_report(open_window, tmp_path):
    driver = open_window("sim-fmt")
    window = driver.window
    identity = {"study": "Uptake", "animal": "<b>007", "probe": "ICG", "dose": "2 nmol"}
    driver.fill_form(window.setup_page.sample_form.identity_form, identity)
    driver.wait_until(lambda: "MB" in window.setup_page.summary_label.text())
    assert window.top_bar.simulated_badge.isVisible()
    driver.start_scan()
    driver.wait_for_scan_end()

    scan: StoredScan = driver.stored_scan
    assert window.scan_page.activity_label.text() == "Scan complete"
    assert not driver.is_light_on()
    assert scan.complete
    assert scan.frame_count == 6
    assert scan.header.sample.animal == "<b>007"
    assert len(window.scan_page.projection_grid.thumbnails) == 6
    (stored_result,) = list_results(scan.path)
    assert np.array_equal(stored_result.load().image, window.scan_page.viewer.result.image)

    driver.click_widget(window.scan_page.results_button)
    page = window.results_page
    driver.wait_until(page.viewer.compare_box.isVisible)
    page.viewer.compare_box.click()
    driver.wait_until(lambda: page.viewer.comparison_view.result is not None)
    assert "learned" in page.viewer.main_view.title_label.text()
    assert "classical" in page.viewer.comparison_view.title_label.text()
    assert page.viewer.main_view.residual_label.text() == f"Relative residual {stored_result.info.residual:.1%}"
    assert page.measurement_tabs.target_table.rowCount() == 2
    assert sorted(target.centre_xyz_mm[0] for target in page.viewer.result.targets) == pytest.approx([-3, 3], abs=1)

    page.measurement_tabs.setCurrentWidget(page.reconstruct_tab)
    method_selector = page.method_form.editors["method"]
    method_selector.setCurrentIndex(method_selector.findData("l2"))
    driver.fill_form(page.method_form, {"projections": 2})
    driver.click_widget(page.reconstruct_button)
    driver.wait_until(lambda: page.viewer.result.method == "l2")
    stored_results = list_results(scan.path)
    assert [stored_result.info.method for stored_result in stored_results] == ["map-pgan", "l2"]
    assert [stored_result.info.options["projections"] for stored_result in stored_results] == [3, 2]
    assert page.result_selector.count() == 2

    report_path = tmp_path / "report.html"
    report_path.write_text("earlier report")
    driver.click_widget(page.report_button)
    driver.select_file(report_path)
    driver.wait_until_idle()
    assert report_path.read_text() == "earlier report"
    driver.click_message_action("exists already")
    driver.wait_until(lambda: "Saved" in driver.message_text)
    assert "&lt;b&gt;007" in report_path.read_text(encoding="utf-8")


def test_pat_series_with_injection_pause_and_live_curves(open_window):
    driver = open_window("sim-pat")
    page = driver.window.scan_page
    form = driver.window.setup_page.protocol_form
    driver.type_text(form.phase_rows[0].frames_edit, 2)
    driver.click_widget(form.add_phase_button)
    driver.type_text(form.phase_rows[1].frames_edit, 4)
    driver.type_text(form.phase_rows[1].interval_edit, 2)
    form.phase_rows[1].injection_box.click()
    driver.start_scan()

    driver.wait_until(lambda: page.activity_label.text() == "Waiting for the injection" and page.viewer.result)
    assert not driver.is_light_on()
    assert driver.stored_scan.frame_count == 2
    assert len(page.sinogram_pane.image_item.image) == 512
    page.speed_control.slider.setValue(1540)
    driver.wait_until(lambda: page.viewer.result.options["sound_speed_m_s"] == 1540)
    driver.click_widget(page.speed_control.autofocus_button)
    driver.wait_until(lambda: abs(page.viewer.result.options["sound_speed_m_s"] - 1500) < 5)
    driver.click_widget(page.add_roi_buttons["Box"])
    driver.type_text(page.note_edit, "tail vein")
    driver.qtbot.keyClick(page.note_edit, Qt.Key.Key_Return)

    driver.click_widget(page.pause_button)
    driver.click_widget(page.injection_button)
    driver.wait_until(lambda: page.activity_label.text() == "Paused")
    assert not driver.is_light_on()
    assert driver.stored_scan.frame_count == 2
    driver.click_widget(page.pause_button)
    driver.wait_for_scan_end()

    scan: StoredScan = driver.stored_scan
    assert not driver.is_light_on()
    assert scan.complete
    assert scan.frame_count == 6
    events = {event["kind"]: event for event in scan.read_events()}
    assert events["note"]["text"] == "tail vein"
    assert {"injected", "paused", "continued"} <= events.keys()
    assert [roi.shape for roi in load_rois(scan.path)] == ["box"]
    expected_time_s = scan.records("sinogram")[-1].time_s - events["injected"]["time_s"]
    assert page.time_course_plot.lines[0].xData[-1] == pytest.approx(expected_time_s)
    assert [stored_result.info.frame for stored_result in list_results(scan.path)] == [5]


@pytest.mark.parametrize("trigger", ["escape key", "stop button", "window close"])
def test_stop_switches_the_light_off_during_an_exposure(open_window, trigger):
    driver = open_window("sim-fmt")
    window = driver.window
    simulator: Simulator = driver.simulator
    exposure_started = threading.Event()
    original_sleep = simulator.clock.sleep_interruptibly

    def block_second_exposure(seconds, stop_event):
        """Freeze simulated time after the first frame is stored, so that only a stop ends the next exposure."""
        if driver.stored_frame_count == 1 and simulator.is_light_on():
            exposure_started.set()
            stop_event.wait(120)
        original_sleep(seconds, stop_event)

    simulator.clock.sleep_interruptibly = block_second_exposure
    driver.start_scan(**{"excitation.exposure_ms": 20, "fluorescence.exposure_ms": 900})
    driver.wait_until(lambda: exposure_started.is_set() and window.top_bar.light_label.text() == "LIGHT ON")
    match trigger:
        case "escape key":
            driver.qtbot.keyClick(window.scan_page.note_edit, Qt.Key.Key_Escape)
        case "stop button":
            driver.click_widget(window.top_bar.stop_button)
        case "window close":
            driver.close_window()
    driver.wait_for_scan_end()

    scan: StoredScan = driver.stored_scan
    assert not simulator.is_light_on()
    assert scan.outcome == "stopped"
    assert scan.frame_count == 1
    assert scan.verify_checksums() == []
    assert not driver.message_text


def test_poor_fit_is_reported_when_the_scan_ends(open_window, monkeypatch):
    def reconstruct_with_notes(scan, options):
        notes = Note("The diameter is probably wrong.", "poor_fit"), Note("The signal is raw.")
        return Result(np.ones((8, 8), np.float32), (0, 0), (1, 1), "ubp", "counts", notes=notes)

    monkeypatch.setattr("tomoscope.reconstruction.pat.reconstruct", reconstruct_with_notes)
    driver = open_window("sim-pat")
    driver.start_scan(projections=32)
    driver.wait_for_scan_end()
    assert driver.message_text == "The diameter is probably wrong."


def test_stop_works_while_every_worker_is_busy(open_window):
    driver = open_window("sim-pat", realtime=True)
    services = driver.window.services
    driver.start_scan(frames=10_000, projections=256)
    driver.wait_until(lambda: driver.stored_frame_count > 1)
    for worker in services.workers[1:]:
        worker.submit_job(services.closing_event.wait)
    driver.click_widget(driver.window.top_bar.stop_button)
    driver.wait_until(lambda: not driver.window.scan_page.is_running)

    scan: StoredScan = driver.stored_scan
    assert not driver.is_light_on()
    assert scan.outcome == "stopped"
    assert scan.frame_count == driver.stored_frame_count


def test_stop_cancels_a_queued_scan_whose_controls_are_disabled(open_window, tmp_path):
    driver = open_window("sim-pat")
    window = driver.window
    driver.wait_until(window.setup_page.start_button.isEnabled)
    with driver.block_rig_thread():
        driver.click_widget(window.setup_page.start_button)
        assert not window.scan_page.pause_button.isEnabled()
        assert not window.scan_page.speed_control.isEnabled()
        driver.click_widget(window.top_bar.stop_button)
    driver.wait_for_scan_end()
    assert window.scan_page.activity_label.text() == "The scan did not start"
    assert not (tmp_path / "scans").exists()


def test_device_fault_is_reported_and_the_scan_resumes_after_a_restart(open_window):
    driver = open_window("sim-fmt")
    driver.inject_fault(Fault(device="stage", kind="stall", step=STALL_STEP))
    driver.fill_form(driver.window.setup_page.sample_form.identity_form, {"animal": "M7"})
    driver.start_scan(**{"excitation.exposure_ms": 100, "fluorescence.exposure_ms": 500})
    driver.wait_for_scan_end()

    scan: StoredScan = driver.stored_scan
    assert driver.window.scan_page.activity_label.text() == "Scan failed"
    assert driver.message_text.startswith("stage: ")
    assert not driver.is_light_on()
    assert scan.outcome == "failed"
    assert scan.frame_count == 2
    assert scan.verify_checksums() == []
    assert driver.window.scan_page.resume_button.isVisible()
    first_frame = scan.read("excitation", 0)
    driver.close_window()

    driver = open_window("sim-pat")
    driver.show_page(driver.window.library_page)
    driver.click_widget(driver.window.library_page.resume_button)
    driver.click_message_action("M7 has not moved")
    driver.wait_until(lambda: driver.live_scan)
    driver.wait_for_scan_end()
    assert scan.complete
    assert scan.frame_count == 6
    assert np.array_equal(scan.read("excitation", 0), first_frame)
    assert len(driver.window.scan_page.projection_grid.thumbnails) == 6
    assert not driver.is_light_on()


def test_closing_during_a_series_stores_every_frame_and_the_last_image(open_window):
    driver = open_window("sim-pat", realtime=True)
    simulator: Simulator = driver.simulator
    driver.start_scan(frames=10_000)
    driver.wait_until(lambda: driver.window.scan_page.viewer.result and simulator.is_light_on())
    driver.close_window()

    scan: StoredScan = driver.stored_scan
    assert not simulator.is_light_on()
    assert scan.outcome == "stopped"
    assert scan.frame_count == driver.stored_frame_count
    assert [stored_result.info.frame for stored_result in list_results(scan.path)] == [scan.frame_count - 1]
