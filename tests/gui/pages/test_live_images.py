"""The scan page with several wavelengths, slices, repeats, heights and dyes."""

import numpy as np
import pytest

from tomoscope.storage.results import list_results
from tomoscope.workflows.unmix import unmix


def test_series_shows_and_plots_the_selected_wavelength_or_unmixed_image(open_window):
    driver = open_window("sim-pat-mouse")
    page = driver.window.scan_page
    form = driver.window.setup_page.protocol_form
    form.choice_list.set_selected(["HbO2", "Hb", "ICG"])
    driver.click_widget(form.add_phase_button)
    driver.type_text(form.phase_rows[1].frames_edit, 2)
    driver.type_text(form.phase_rows[1].interval_edit, 60)
    form.phase_rows[1].injection_box.click()
    driver.start_scan(projections=128, repeats=1, wavelengths_nm="700, 760, 800, 850")
    driver.wait_until(lambda: page.viewer.result)

    driver.select_choice(page.image_selector, "850 nm")
    driver.wait_until(lambda: page.viewer.result.options["wavelength_nm"] == 850)
    driver.select_choice(page.image_selector, "sO2")
    driver.wait_until(lambda: page.viewer.result.component == "sO2")
    assert driver.live_scan.image.anatomy.options["wavelength_nm"] == 850
    assert page.viewer.main_view.anatomy is not None
    expected = unmix(driver.stored_scan, frame=0, method="interpolate")["sO2"]
    np.testing.assert_allclose(page.viewer.result.image, expected.image, atol=1e-3)
    plot_lines = page.time_course_plot.lines
    driver.wait_until(lambda: plot_lines and plot_lines[0].yData is not None and plot_lines[0].yData[0] < 1)
    assert plot_lines[0].yData[0] == pytest.approx(np.nanmean(expected.image), abs=1e-3)
    default_image = unmix(driver.stored_scan, frame=0)["sO2"].image
    assert plot_lines[0].yData[0] == pytest.approx(np.nanmean(default_image), abs=0.03)

    driver.select_choice(page.image_selector, "ICG")
    driver.click_widget(page.injection_button)
    driver.wait_for_scan_end()
    assert (page.viewer.result.component, page.viewer.result.frame) == ("ICG", 2)
    (agent_line,) = page.time_course_plot.lines
    assert agent_line.xData[0] < 0 < agent_line.xData[-1]
    assert agent_line.yData[-1] > 1.5 * abs(agent_line.yData[0])

    image_panes = page.viewer.main_view
    assert image_panes.width() * image_panes.height() > 0.5 * driver.window.width() * driver.window.height()


def test_stack_shows_its_slices_and_then_its_volume(open_window):
    driver = open_window("sim-pat-mouse")
    page = driver.window.scan_page
    simulator = driver.simulator
    original_sleep = simulator.clock.sleep_interruptibly

    def pause_after_first_slice(seconds, stop_event):
        if driver.stored_frame_count == 2 and page.viewer.result is None:
            driver.session.pause()
        original_sleep(seconds, stop_event)

    simulator.clock.sleep_interruptibly = pause_after_first_slice
    driver.start_scan(projections=64, heights_mm="18:22:2", repeats=2, wavelengths_nm=800)
    driver.wait_until(lambda: page.viewer.result)
    assert page.viewer.result.axes == ("y", "x")
    assert page.viewer.result.options["height_mm"] == 18
    driver.session.pause(False)
    driver.wait_for_scan_end()
    assert driver.stored_scan.frame_count == 6
    assert page.viewer.result.axes_mm()[0] == pytest.approx([18, 20, 22])
    assert [stored_result.info.axes for stored_result in list_results(driver.stored_scan.path)] == [("z", "y", "x")]
    assert not driver.message_text


def test_two_dyes_have_separate_thumbnails_and_each_is_selectable(open_window):
    driver = open_window("sim-dyes")
    page = driver.window.scan_page
    form = driver.window.setup_page.protocol_form
    dyes = list(driver.window.rig.profile.dyes)
    form.choice_list.set_selected(dyes)
    driver.click_widget(form.add_phase_button)
    form.phase_rows[1].injection_box.click()
    driver.start_scan(projections=3)
    driver.wait_until(lambda: page.viewer.result and len(page.projection_grid.thumbnails) == 12)
    assert page.viewer.result.component == dyes[0]
    driver.select_choice(page.image_selector, dyes[1])
    driver.wait_until(lambda: page.viewer.result.component == dyes[1])
