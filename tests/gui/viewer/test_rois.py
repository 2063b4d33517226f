"""ROI statistics and time courses, including missing values."""

import numpy as np

from tomoscope.analysis.rois import Roi, compute_roi_statistics
from tomoscope.core.result import Result
from tomoscope.gui.viewer.measuring.roi_table import RoiTable
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.viewer.roi_layer import RoiLayer
from tomoscope.gui.viewer.time_course_plot import TimeCoursePlot
from tomoscope.workflows.acquire.monitor import CurvePoint, DecimatedCurve


def test_roi_outside_the_image_shows_no_value(qtbot):
    result = Result(np.ones((10, 10), np.float32), (0, 0), (1, 1), "ubp", "Pa")
    rois = [
        Roi(name="inside", centre_mm=(5, 5), size_mm=(4, 4)),
        Roi(name="outside", centre_mm=(50, 5), size_mm=(4, 4)),
    ]
    viewer = ResultViewer()
    roi_table = RoiTable(RoiLayer(viewer), viewer)
    qtbot.addWidget(viewer)
    qtbot.addWidget(roi_table)
    roi_table.set_statistics(compute_roi_statistics(result, rois))

    table = roi_table.table
    assert table.item(0, 1).text() == "1.00"
    outside_cells = [table.item(1, column).text() for column in range(table.columnCount())]
    assert outside_cells == ["outside", "not measured", "–", "0%"]


def test_missing_values_are_gaps_in_a_time_course(qtbot):
    plot = TimeCoursePlot()
    qtbot.addWidget(plot)
    plot.reset_plot("fmt")
    partial_points = [CurvePoint(0, 1, 2, 3), CurvePoint(1, None, None, None), CurvePoint(2, 1, 4, 3)]
    plot.set_curves({"partial": partial_points, "outside": [CurvePoint(0, None, None, None)]}, None)
    plot.grab()

    np.testing.assert_array_equal(plot.lines[0].yData, [2, np.nan, 4])
    assert plot.lines[1].yData is None


def test_live_curve_is_bounded_and_spans_the_series():
    curve = DecimatedCurve()
    for time_s in range(20_000):
        curve.append_point(CurvePoint(time_s, 0, 0, 0))
    times_s = [point.time_s for point in curve.points]
    assert len(times_s) <= 601
    assert times_s[0] == 0
    assert times_s[-1] == 19_999
    assert max(np.diff(times_s)) <= 128


def test_rotated_box_and_polygon_follow_their_handles(qtbot):
    viewer = ResultViewer()
    qtbot.addWidget(viewer)
    viewer.set_result(Result(np.ones((20, 20), np.float32), (0, 0), (1, 1), "ubp", "Pa"))
    layer = RoiLayer(viewer)
    box = Roi(name="box", shape="box", centre_mm=(8, 8), size_mm=(6, 2), rotation_deg=30)
    layer.set_rois([box, Roi(name="triangle", shape="polygon", vertices_mm=((1, 1), (5, 1), (1, 5)))])
    (box_handle,), (polygon_handle,) = (handles.values() for handles in layer.handles)
    box_handle.translate((2, -1))
    polygon_handle.translate((1, 0))
    polygon_handle.movePoint(polygon_handle.getHandles()[2], (3, 9))

    assert layer.rois[0] == box.copy_with(centre_mm=(10, 7))
    assert layer.rois[1].vertices_mm == ((2, 1), (6, 1), (3, 9))
