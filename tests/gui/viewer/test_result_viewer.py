"""Linked views of a result, and the display settings derived from its metadata."""

from dataclasses import replace

import numpy as np
import pytest
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QApplication

from tomoscope.core.result import Result
from tomoscope.gui.viewer.result_view import PROJECTION_MODE, SLICE_MODE
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.rendering.colormaps import NOT_MEASURED_RGB


@pytest.fixture
def viewer(qtbot):
    viewer = ResultViewer()
    qtbot.addWidget(viewer)
    viewer.resize(900, 600)
    with qtbot.waitExposed(viewer):
        viewer.show()
    return viewer


def map_to_viewport(pane, *point_mm):
    return pane.mapFromScene(pane.view_box.mapViewToScene(QPointF(*point_mm)))


def get_screen_color(pane, *point_mm):
    QApplication.processEvents()
    return pane.viewport().grab().toImage().pixelColor(map_to_viewport(pane, *point_mm))


def is_bright(pane, *point_mm):
    return get_screen_color(pane, *point_mm).red() > 150


def test_voxel_is_drawn_at_its_coordinates_in_each_linked_view(qtbot, viewer):
    image = np.zeros((10, 20, 30), np.float32)
    image[7, 4, 25] = 1  # at (10, -6, 7) mm
    image[2, 15, 3] = 0.9  # at (-12, 5, 2) mm
    viewer.set_result(Result(image, (0, -10, -15), (1, 1, 1), "l2", "1/mm"))
    axial, coronal, sagittal = viewer.main_view.panes

    assert is_bright(axial, 10, -6)
    assert is_bright(coronal, 10, 7)
    assert is_bright(sagittal, -6, 7)
    assert not is_bright(axial, -12, 5)
    assert map_to_viewport(axial, 0, 5).y() < map_to_viewport(axial, 0, 0).y()

    qtbot.mouseClick(coronal.viewport(), Qt.MouseButton.LeftButton, pos=map_to_viewport(coronal, -12, 2))
    assert axial.caption == "z = 2.00 mm"
    assert sagittal.caption == "x = -12.00 mm"
    assert is_bright(axial, -12, 5)
    assert is_bright(sagittal, 5, 2)
    assert not is_bright(axial, 10, -6)

    qtbot.mouseClick(viewer.mode_selector.buttons[PROJECTION_MODE], Qt.MouseButton.LeftButton)
    assert is_bright(axial, -12, 5)
    assert is_bright(axial, 10, -6)


def test_pat_volume_is_not_labelled_as_fluorescence(viewer):
    image = np.arange(4 * 8 * 8, dtype=np.float32).reshape(4, 8, 8)
    viewer.set_result(Result(image, (0, 0, 0), (1, 1, 1), "ubp", "Pa", modality="pat"))
    assert viewer.main_view.color_bar.title == "Signal (Pa)"
    assert viewer.scale_controls.colormap == "grey"
    assert all(pane.isVisible() for pane in viewer.main_view.panes)


@pytest.mark.parametrize("mode", [SLICE_MODE, PROJECTION_MODE])
def test_unmeasured_voxels_are_marked_and_have_no_readout(viewer, mode):
    image = np.zeros((10, 20, 20), np.float32)
    image[2, 10, 10] = 1
    measured = np.zeros(image.shape, bool)
    measured[:5] = True
    viewer.set_result(Result(image, (0, -10, -10), (1, 1, 1), "l2", "1/mm", measured=measured))
    viewer.mode_selector.buttons[mode].click()
    coronal = viewer.main_view.panes[1]

    assert get_screen_color(coronal, 5, 8) == QColor(*NOT_MEASURED_RGB)
    assert get_screen_color(coronal, 5, 1) != QColor(*NOT_MEASURED_RGB)
    coronal.hovered.emit(5, 8)
    assert viewer.readout_label.text().endswith("not measured")
    coronal.hovered.emit(5, 1)
    assert viewer.readout_label.text().endswith(" 0 1/mm")


def test_manual_limits_are_validated_and_persist_for_one_image_kind(qtbot, viewer):
    result = Result(np.ones((4, 4, 4), np.float32), (0, 0, 0), (1, 1, 1), "l2", "1/mm")
    viewer.set_result(result)
    low_edit, high_edit = viewer.scale_controls.limit_edits
    for edit, text in ((high_edit, "5"), (low_edit, "7"), (low_edit, "nan"), (high_edit, "many")):
        edit.setText(text)
        qtbot.keyClick(edit, Qt.Key.Key_Return)
    assert (low_edit.text(), high_edit.text()) == ("", "5")
    assert "'many'" in viewer.readout_label.text()

    viewer.set_result(replace(result, image=2 * result.image))
    assert viewer.get_display_settings().levels == (0, 5)
    viewer.set_result(replace(result, component="Cy5.5"), keep_view=True)
    assert viewer.get_display_settings().levels == (0, 1)


def test_display_settings_follow_the_zoom(viewer):
    viewer.set_result(Result(np.ones((20, 20), np.float32), (0.5, 0.5), (1, 1), "ubp", "Pa"))
    assert viewer.get_display_settings().zoom_mm == ((0, 20, 0, 20),)
    viewer.main_view.panes[0].view_box.setRange(xRange=(9, 11), yRange=(2, 6), padding=0)
    assert viewer.get_display_settings().zoom_mm[0][2:] == pytest.approx((2, 6))
