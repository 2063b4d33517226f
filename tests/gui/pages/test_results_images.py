"""The results page measures, plots and exports the image that it shows."""

import csv
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from PIL import Image
from PySide6.QtCore import QPointF, Qt

import tomoscope
from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.core.sample import Sample
from tomoscope.rendering.colormaps import get_rgb_table
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Session
from tomoscope.workflows.reconstruct import reconstruct_and_store, store_result
from tomoscope.workflows.rois import load_rois

OPTIONS = {"method": "ubp", "pixels": 96, "sound_speed_m_s": 1500}
LEFT_BUTTON = Qt.MouseButton.LeftButton


def acquire_mouse(path, **protocol_fields):
    with Session("sim-pat-mouse", realtime=False) as session:
        protocol = session.profile.protocol.copy_with(repeats=1, projections=128, **protocol_fields)
        session.run(protocol, path)
    reconstruct_and_store(path, **OPTIONS)
    return path


@pytest.fixture
def driver(open_window):
    driver = open_window("sim-fmt")
    driver.window.resize(1366, 768)
    return driver


def open_scan_page(driver, path):
    driver.drop_file(path)
    driver.wait_until(lambda: driver.window.results_page.viewer.result)
    driver.wait_until_idle()
    return driver.window.results_page


def select_image(driver, name):
    combo_box = driver.window.results_page.image_selector.combo_box
    assert combo_box.isVisible()
    combo_box.setCurrentIndex(combo_box.findData(name))
    driver.wait_until_idle()


def export_file(driver, menu_text, path):
    driver.window.services.message_bar.clear_messages()
    actions = driver.window.results_page.export_button.menu().actions()
    next(action for action in actions if menu_text in action.text()).trigger()
    driver.select_file(path)
    driver.wait_until_idle()
    assert driver.message_text == f"Saved {path}"
    return path


def read_values(csv_path, quantity):
    with csv_path.open(encoding="utf-8") as file:
        return [float(row["value"]) for row in csv.DictReader(file) if row["quantity"] == quantity]


def read_table(table):
    """Return the cells by column title."""
    return {
        table.horizontalHeaderItem(column).text(): [table.item(row, column).text() for row in range(table.rowCount())]
        for column in range(table.columnCount())
    }


def map_to_viewport(pane, point_mm):
    return pane.mapFromScene(pane.view_box.mapViewToScene(QPointF(*point_mm)))


def test_oxygen_saturation_is_measured_and_exported_by_clicking(driver, tmp_path):
    scan_path = acquire_mouse(tmp_path / "mouse.zarr", frames=2, interval_s=5, wavelengths_nm=(700, 760, 850))
    page = open_scan_page(driver, scan_path)
    tabs, pane = page.measurement_tabs, page.viewer.main_view.panes[0]
    assert pane.width() * pane.height() > 0.45 * 1366 * 768
    select_image(driver, "sO2")
    driver.click_widget(tabs.add_roi_buttons["Polygon"])
    for corner_mm in ((-3, -2), (4, -2), (4, 3), (-3, 3), (-3, -2)):
        driver.qtbot.mouseClick(pane.viewport(), LEFT_BUTTON, pos=map_to_viewport(pane, corner_mm))
    driver.wait_until_idle()

    (roi,) = load_rois(scan_path)
    (left, bottom), (right, top) = np.min(roi.vertices_mm, axis=0), np.max(roi.vertices_mm, axis=0)
    assert (left, bottom, right, top) == pytest.approx((-3, -2, 4, 3), abs=0.06)
    images = [tomoscope.unmix(StoredScan(scan_path), **OPTIONS)["sO2"]]
    water_path_mm = images[0].options["water_path_mm"]  # a series reuses the first image's value
    images.append(tomoscope.unmix(StoredScan(scan_path), frame=1, water_path_mm=water_path_mm, **OPTIONS)["sO2"])
    y_mm, x_mm = images[0].axes_mm()
    roi_indices = np.ix_((y_mm > bottom) & (y_mm < top), (x_mm > left) & (x_mm < right))
    expected_means = [np.nanmean(image.image[roi_indices]) for image in images]
    assert 0.3 < expected_means[0] < 0.95
    assert read_table(tabs.roi_table.table)["Mean (fraction)"] == [f"{expected_means[0]:.3f}"]
    assert read_table(tabs.roi_table.table)["Measured"] == [f"{np.isfinite(images[0].image[roi_indices]).mean():.0%}"]

    tabs.setCurrentWidget(tabs.time_course_plot)
    driver.wait_until_idle()
    plotted_means = tabs.time_course_plot.lines[0].yData
    assert plotted_means == pytest.approx(expected_means, abs=1e-3)
    assert read_table(tabs.kinetics_table)["Peak"] == [f"{max(plotted_means):.3f}"]
    assert read_values(export_file(driver, "CSV", tmp_path / "so2.csv"), "mean") == pytest.approx(plotted_means)
    volume = nibabel.load(export_file(driver, "NIfTI", tmp_path / "so2.nii")).get_fdata()
    np.testing.assert_allclose(volume.squeeze().T, images[0].image, atol=1e-4)

    controls = page.viewer.scale_controls
    controls.colormap_selector.setCurrentIndex(controls.colormap_selector.findData("viridis"))
    for edit, text in zip(controls.limit_edits, ("0.25", "0.875"), strict=True):
        driver.type_text(edit, text)
        driver.qtbot.keyClick(edit, Qt.Key.Key_Return)
    driver.click_widget(controls.anatomy_box)
    svg_text = export_file(driver, "SVG", tmp_path / "so2.svg").read_text("utf-8")
    for label in ("sO2 (fraction)", "700, 760, 850 nm", "ROI 1", "<!-- 0.3 -->"):
        assert label in svg_text
    assert "<!-- 0.1 -->" not in svg_text
    with Image.open(export_file(driver, "PNG", tmp_path / "so2.png")) as figure:
        median_color = get_rgb_table("viridis")[int(255 * (np.nanmedian(images[0].image) - 0.25) / 0.625)]
        assert (abs(np.asarray(figure.convert("RGB"), int) - median_color).max(axis=-1) < 12).mean() > 0.01

    driver.click_widget(page.time_controls.play_button)
    driver.wait_until(lambda: page.viewer.result.frame == 1)
    assert page.viewer.result.component == "sO2"
    assert page.viewer.main_view.color_bar.levels == (0.25, 0.875)
    with Image.open(export_file(driver, "GIF", tmp_path / "so2.gif")) as movie:
        assert movie.n_frames == 2
    assert not page.time_controls.is_playing


def test_stack_shows_a_wavelength_and_a_custom_spectrum_with_a_3d_roi(driver, tmp_path):
    scan_path = acquire_mouse(tmp_path / "stack.zarr", heights_mm=(20, 22, 24), wavelengths_nm=(700, 760, 850))
    page = open_scan_page(driver, scan_path)
    assert all(pane.isVisible() for pane in page.viewer.main_view.panes)
    select_image(driver, "850 nm")
    expected = tomoscope.reconstruct(StoredScan(scan_path), wavelength_nm=850, **OPTIONS)
    np.testing.assert_allclose(page.viewer.result.image, expected.image, atol=1e-3)

    actions = {action.text(): action for action in page.image_selector.spectra_menu.actions()}
    (tmp_path / "probe.csv").write_text("nm,extinction\n690,100\n760,9000\n860,100\n")
    actions["From a CSV file…"].trigger()
    driver.select_file(tmp_path / "probe.csv")
    driver.wait_until_idle()
    assert page.viewer.result.component == "probe"
    assert page.viewer.main_view.anatomy is not None

    next(action for action in page.image_selector.spectra_menu.actions() if action.text() == "ICG").trigger()
    assert "needs 4 or more different wavelengths" in driver.message_text
    checked_names = [action.text() for action in page.image_selector.spectra_menu.actions() if action.isChecked()]
    assert checked_names == ["HbO2", "Hb", "probe"]

    form = page.measurement_tabs.roi_table.form
    driver.click_widget(page.measurement_tabs.add_roi_buttons["Box"])
    driver.wait_until_idle()
    driver.fill_form(form, {"centre_mm": "1, 0, 21", "size_mm": "4, 6, 3"})
    driver.qtbot.keyClick(form.editors["size_mm"], Qt.Key.Key_Return)
    driver.wait_until_idle()
    _, y_mm, x_mm = page.viewer.result.axes_mm()
    expected_mean = page.viewer.result.image[np.ix_([0, 1], abs(y_mm) < 3, abs(x_mm - 1) < 2)].mean()
    assert read_values(export_file(driver, "CSV", tmp_path / "a.csv"), "mean") == pytest.approx(
        [expected_mean], rel=1e-4
    )


def test_targets_and_organs_show_intervals_and_become_rois(driver, tmp_path):
    sample = Sample(probe="ICG", dose="1 nmol")
    scan_path = tomoscope.acquire("sim-fmt", tmp_path / "a.zarr", projections=1, method="none", sample=sample).scan.path
    labels = np.ones((12, 20, 20), np.int32)
    labels[2:6, 2:8, 2:8], labels[9:, 12:, 12:] = 2, 3
    measured = np.ones(labels.shape, bool)
    measured[8:] = False
    image = np.where(labels == 2, np.float32(1e-3), np.float32(0))
    target = Target(centre_xyz_mm=(4.5, 4.5, 3.5), diameter_mm=6, amount_mm2=0.1, amount_interval_mm2=(0.08, 0.12))
    organs = (
        OrganAmount(label=2, name="liver", volume_mm3=144, measured_fraction=1, amount_mm2=0.144),
        OrganAmount(label=3, name="heart", volume_mm3=192, measured_fraction=0),
    )
    result = Result(image, (0, 0, 0), (1, 1, 1), "l2", "1/mm", body=labels > 0, targets=(target,))
    store_result(scan_path, replace(result, labels=labels, measured=measured, organs=organs, uncertainty=image / 5))
    page = open_scan_page(driver, scan_path)
    tabs, amount_tables = page.measurement_tabs, page.measurement_tabs.amount_tables
    assert read_table(amount_tables.target_table)["95% interval"] == ["80.0 to 120"]
    assert read_table(amount_tables.organ_table)["pmol"] == ["144", "not measured"]

    for organ_index in (0, 1):
        tabs.setCurrentWidget(amount_tables)
        amount_tables.organ_table.selectRow(organ_index)
        driver.click_widget(amount_tables.organ_roi_button)
    tabs.setCurrentWidget(amount_tables)
    driver.click_widget(amount_tables.target_roi_button)
    driver.click_widget(tabs.add_roi_buttons["Freehand"])
    side_pane = page.viewer.main_view.panes[1]
    stroke = [map_to_viewport(side_pane, point_mm) for point_mm in ((0.5, 0.5), (9.5, 0.5), (9.5, 7.5), (0.5, 7.5))]
    driver.qtbot.mousePress(side_pane.viewport(), LEFT_BUTTON, pos=stroke[0])
    for position in stroke[1:]:
        driver.qtbot.mouseMove(side_pane.viewport(), position)
    driver.qtbot.mouseRelease(side_pane.viewport(), LEFT_BUTTON, pos=stroke[-1])
    driver.wait_until_idle()

    columns = read_table(tabs.roi_table.table)
    assert columns["ROI"] == ["liver", "heart", "target 1", "ROI 1"]
    assert columns["pmol"] == ["144", "not measured", "144", "144"]
    assert columns["%ID"][0] == "14.4"
    assert columns["95% interval"][0] == "130 to 158"
    assert columns["Measured"][:2] == ["100%", "0%"]
    assert load_rois(scan_path)[-1].plane == "xz"
    assert tabs.roi_table.table.selected_row == 3


def test_each_dye_is_an_image(driver, tmp_path):
    scan_path = tomoscope.acquire("sim-dyes", tmp_path / "dyes.zarr", projections=3, method="l2").scan.path
    page = open_scan_page(driver, scan_path)
    select_image(driver, "ICG")
    first_image = page.viewer.result.image
    select_image(driver, "Cy5.5")
    assert page.viewer.main_view.color_bar.title == "Cy5.5 yield (1/mm)"
    assert not np.allclose(page.viewer.result.image, first_image, atol=1e-6)
    svg_text = export_file(driver, "SVG", tmp_path / "dye.svg").read_text("utf-8")
    assert "excitation 675 nm, emission 720 nm" in svg_text
