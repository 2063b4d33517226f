"""The preview, input validation and readiness checks."""

import numpy as np
import pytest
from PySide6.QtCore import Qt

from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.result import MEASURED_HALF_HEIGHT_MM
from tomoscope.simulator.base import Simulator


def test_preview_jog_and_auto_exposure(open_window):
    driver = open_window("sim-fmt")
    window = driver.window
    preview = window.setup_page.preview_panel
    form = window.setup_page.protocol_form.settings_form
    driver.fill_form(form, {"excitation.exposure_ms": 5000})
    window.setup_page.check_readiness()
    driver.click_widget(preview.preview_button)
    driver.wait_until(lambda: "saturated" in preview.histogram.summary)
    assert preview.camera_pane.overlay_item.isVisible()

    driver.click_widget(preview.jog_buttons[30])
    driver.wait_until(lambda: window.top_bar.indicators["stage"].state_label.text() == "30.0°")
    driver.click_widget(preview.auto_exposure_button)
    driver.wait_until(lambda: form.get_value("fluorescence.exposure_ms"))
    driver.wait_until(lambda: "Peak at" in preview.histogram.summary)
    assert not preview.camera_pane.overlay_item.isVisible()

    driver.show_page(window.library_page)
    assert not driver.is_previewing()
    driver.wait_until(lambda: window.top_bar.light_label.text() == "Light off")
    assert not driver.is_light_on()


def test_open_interlock_stops_the_preview_and_disables_start(open_window):
    driver = open_window("sim-pat")
    page = driver.window.setup_page
    driver.click_widget(page.preview_panel.preview_button)
    driver.wait_until(lambda: page.preview_panel.result_view.result)
    driver.inject_fault(Fault(device="laser", kind="open-interlock"))
    driver.wait_until(lambda: "interlock" in driver.message_text)
    driver.wait_until(lambda: "interlock" in driver.readiness_text and not page.start_button.isEnabled())
    assert driver.window.top_bar.indicators["interlock"].state_label.text() == "OPEN"
    assert not page.preview_panel.preview_button.isChecked()
    assert not driver.is_light_on()
    simulator: Simulator = driver.simulator
    simulator.clear_faults()
    driver.wait_until(page.start_button.isEnabled)


def test_escape_stops_the_preview_while_a_popup_is_open(open_window):
    driver = open_window("sim-fmt")
    page = driver.window.setup_page
    driver.click_widget(page.preview_panel.preview_button)
    driver.wait_until(lambda: page.preview_panel.histogram.summary)
    shape_selector = page.sample_form.body_form.editors["shape"]
    shape_selector.showPopup()
    driver.qtbot.waitSignal(driver.window.rig.status_polled).wait()
    driver.qtbot.keyClick(shape_selector.view(), Qt.Key.Key_Escape)
    assert not driver.is_previewing()
    driver.wait_until(lambda: not driver.is_light_on())


def test_invalid_input_is_rejected_and_never_clipped(open_window, tmp_path):
    driver = open_window("sim-fmt")
    page = driver.window.setup_page
    form = page.protocol_form.settings_form
    for name, text, expected in (("power_mw", "500", "up to 50 mW"), ("projections", "three", "projections")):
        driver.click_widget(page.reset_button)
        driver.wait_until(page.start_button.isEnabled)
        driver.fill_form(form, {name: text})
        driver.wait_until(
            lambda expected=expected: expected in driver.readiness_text and not page.start_button.isEnabled()
        )
        assert form.get_value(name) == text
    assert not (tmp_path / "scans").exists()


def test_wavelengths_that_cannot_separate_the_spectra_disable_start(open_window):
    driver = open_window("sim-pat")
    page = driver.window.setup_page
    driver.fill_form(page.protocol_form.settings_form, {"wavelengths_nm": "750, 850"})
    page.protocol_form.choice_list.boxes["ICG"].click()
    assert page.protocol_form.parse_protocol().spectra == ("HbO2", "Hb", "ICG")
    driver.wait_until(lambda: "3 or more" in driver.readiness_text and not page.start_button.isEnabled())
    driver.fill_form(page.protocol_form.settings_form, {"wavelengths_nm": "700, 760, 800, 850"})
    driver.wait_until(page.start_button.isEnabled)


def test_design_is_stored_and_the_next_scan_does_not_inherit_the_animal(open_window):
    driver = open_window("sim-pat")
    form = driver.window.setup_page.sample_form
    values = {"study": "Uptake", "animal": "M1", "timepoint": "1 h", "weight_g": "21.5", "dose": "2"}
    driver.fill_form(form.identity_form, values)
    driver.wait_until(lambda: "needs a number and a unit" in driver.readiness_text)
    driver.fill_form(form.identity_form, {"dose": "2 nmol"})
    form.identity_form.editors["baseline"].click()
    driver.start_scan(projections=8)
    driver.wait_for_scan_end()
    stored_sample = driver.stored_scan.header.sample
    assert (stored_sample.animal, stored_sample.baseline, stored_sample.timepoint, stored_sample.weight_g) == (
        "M1",
        True,
        "",
        21.5,
    )

    driver.show_page(driver.window.setup_page)
    driver.wait_until(lambda: "No animal is named" in driver.readiness_text)
    driver.click_widget(form.same_animal_button)
    sample = form.parse_sample()
    assert (sample.animal, sample.baseline, sample.weight_g, sample.dose) == ("M1", False, 21.5, "2 nmol")


def test_preview_marks_the_band_that_the_heights_measure(open_window):
    driver = open_window("sim-torso")
    page = driver.window.setup_page
    preview = page.preview_panel
    geometry = driver.window.rig.profile.geometry
    driver.fill_form(page.protocol_form.settings_form, {"heights_mm": "14:20:3", "excitation.exposure_ms": 50})
    page.protocol_form.settings_form.editors["heights_mm"].editingFinished.emit()
    page.check_readiness()
    driver.click_widget(preview.preview_button)
    driver.wait_until(lambda: preview.histogram.summary)
    band_rect = preview.camera_pane.band_item.path().boundingRect()
    rows = np.array([band_rect.bottom(), band_rect.top()]) / geometry.pixel_mm - 0.5
    _, heights_mm = geometry.convert_to_millimetres(rows, np.full(2, geometry.axis_column))
    assert heights_mm == pytest.approx([14 - MEASURED_HALF_HEIGHT_MM, 20 + MEASURED_HALF_HEIGHT_MM], abs=0.05)

    driver.type_text(preview.height_edit, 20)
    driver.qtbot.keyClick(preview.height_edit, Qt.Key.Key_Return)
    driver.wait_until(lambda: driver.window.rig.status.height_mm == pytest.approx(20, abs=0.05))
    driver.wait_until(driver.is_previewing)


def test_pat_preview_shows_the_middle_slice_at_the_selected_wavelength(open_window):
    driver = open_window("sim-pat-mouse")
    page = driver.window.setup_page
    preview = page.preview_panel
    values = {"projections": 32, "wavelengths_nm": "750, 850", "heights_mm": "10:30:5"}
    driver.fill_form(page.protocol_form.settings_form, values)
    page.check_readiness()
    driver.select_choice(preview.image_selector, "850 nm")
    driver.click_widget(preview.preview_button)
    driver.wait_until(lambda: preview.result_view.result)
    assert preview.result_view.result.options["wavelength_nm"] == 850
    assert driver.session.status().height_mm == pytest.approx(20, abs=0.05)
