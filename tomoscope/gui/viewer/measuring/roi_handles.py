"""The graphics items with which an ROI is moved and resized in one plane."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRectF, QSignalBlocker, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPolygonF

from tomoscope.analysis.rois import Roi
from tomoscope.core.arrays import Array
from tomoscope.gui.viewer.result_view import ViewPlane
from tomoscope.rendering.roi_outlines import compute_shape_vertices, is_elliptical, is_shape_exact, rotate_points

MAX_EDITABLE_VERTEX_COUNT = 24  # a polygon with more, such as a freehand outline, only moves as a whole


class _PolygonHandle(pg.ROI):  # type: ignore[misc]
    def __init__(self, vertices_mm: Array, **style: Any) -> None:
        self._vertices_mm = vertices_mm
        super().__init__((0, 0), (1, 1), resizable=False, **style)
        if len(vertices_mm) <= MAX_EDITABLE_VERTEX_COUNT:
            for vertex_mm in vertices_mm:
                self.addFreeHandle(tuple(vertex_mm))

    def get_local_vertices(self) -> Array:
        if len(self.handles) < len(self._vertices_mm):
            return self._vertices_mm
        return np.array([vertex["item"].pos().toTuple() for vertex in self.handles])

    def shape(self) -> QPainterPath:
        path = QPainterPath()
        path.addPolygon(QPolygonF([QPointF(*vertex) for vertex in self.get_local_vertices()]))
        path.closeSubpath()
        return path

    def boundingRect(self) -> QRectF:
        return self.shape().boundingRect()

    def paint(self, painter: QPainter, *arguments: object) -> None:
        painter.setPen(self.currentPen)
        painter.drawPath(self.shape())


def create_handle(roi: Roi, plane: ViewPlane, color: str) -> pg.ROI:
    """Create the graphics item of `roi`. It is dashed if the mask is a subset of the shape, as with a threshold."""
    line_style = Qt.PenStyle.SolidLine if is_shape_exact(roi, plane.name) else Qt.PenStyle.DashLine
    style = {
        "pen": pg.mkPen(color, width=1.5, style=line_style),
        "hoverPen": pg.mkPen("w", width=1.5),
        "handlePen": color,
        "rotatable": False,
    }
    if roi.shape == "polygon":
        return _PolygonHandle(compute_shape_vertices(roi, plane.name), **style)
    handle = (pg.EllipseROI if is_elliptical(roi, plane.name) else pg.RectROI)((0, 0), (1, 1), **style)
    while handle.handles:
        handle.removeHandle(0)
    handle.addScaleHandle((1, 0), (0.5, 0.5))
    return handle


def update_handle(handle: pg.ROI, roi: Roi, plane: ViewPlane) -> None:
    """Move an ellipse's or a box's handle to `roi`, unless it is being dragged."""
    if roi.shape == "polygon" or handle.isMoving or any(vertex["item"].isMoving for vertex in handle.handles):
        return
    axes = [plane.horizontal, plane.vertical]
    angle_deg = roi.rotation_deg if plane.name == "xy" else 0
    size_mm = np.array(roi.size_mm)[axes]
    with QSignalBlocker(handle):
        handle.setAngle(angle_deg)
        handle.setPos(np.array(roi.centre_mm)[axes] - rotate_points(size_mm / 2, angle_deg))
        handle.setSize(size_mm)


def read_handle(handle: pg.ROI, roi: Roi, plane: ViewPlane, min_size_mm: Array) -> Roi:
    """Return `roi` with the handle's geometry. `min_size_mm` is in (x, y, z) order."""
    position_mm = np.array(tuple(handle.pos()))
    if roi.shape == "polygon":
        vertices_mm = (handle.get_local_vertices() + position_mm).round(3).tolist()
        return roi.copy_with(vertices_mm=vertices_mm, rotation_deg=0 if plane.name == "xy" else roi.rotation_deg)
    axes = [plane.horizontal, plane.vertical]
    handle_size_mm = np.array(tuple(handle.size()))
    centre_mm, size_mm = np.array(roi.centre_mm), np.array(roi.size_mm)
    centre_mm[axes] = position_mm + rotate_points(handle_size_mm / 2, handle.angle())
    size_mm[axes] = np.maximum(handle_size_mm, min_size_mm[axes])
    return roi.copy_with(centre_mm=tuple(centre_mm.round(3)), size_mm=tuple(size_mm.round(3)))
