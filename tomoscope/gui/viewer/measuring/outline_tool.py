"""Draws a polygon or a freehand outline on a view's panes with the mouse."""

from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QEvent, QObject, Qt, Signal
from PySide6.QtGui import QMouseEvent

from tomoscope.gui.viewer.image_pane import ImagePane

POLYGON_TOOL = "Polygon"
FREEHAND_TOOL = "Freehand"
TOOL_HINTS = {
    POLYGON_TOOL: "Click each corner, and double-click the last. A right click cancels.",
    FREEHAND_TOOL: "Hold the button and draw around the region. A right click cancels.",
}
_CLOSING_DISTANCE_PX = 8
_EventType = QEvent.Type


class OutlineTool(QObject):
    """While a tool is selected, it consumes the panes' mouse events, so that drawing neither pans nor moves an ROI."""

    outline_drawn = Signal(str, int, object)  # the tool, the pane's index, and (n, 2) points in mm
    tool_changed = Signal(str)  # "" when drawing has ended

    def __init__(self, panes: Sequence[ImagePane], parent: QObject) -> None:
        super().__init__(parent)
        self.tool = ""
        self._panes = panes
        self._pane_index: int | None = None  # of the outline in progress
        self._points_mm: list[tuple[float, float]] = []
        self._lines = [pg.PlotCurveItem(pen=pg.mkPen("w", width=1.5)) for _ in panes]
        for pane, line in zip(panes, self._lines, strict=True):
            pane.view_box.addItem(line, ignoreBounds=True)

    def select_tool(self, tool: str) -> None:
        """Start drawing with `tool`, or stop if it is "". An outline in progress is discarded."""
        self.tool = tool
        self._pane_index = None
        self._points_mm = []
        for pane, line in zip(self._panes, self._lines, strict=True):
            line.setData([], [])
            pane.hint = TOOL_HINTS.get(tool, "")
            viewport = pane.viewport()
            viewport.setCursor(Qt.CursorShape.CrossCursor if tool else Qt.CursorShape.ArrowCursor)
            (viewport.installEventFilter if tool else viewport.removeEventFilter)(self)
            viewport.update()
        self.tool_changed.emit(tool)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if not isinstance(event, QMouseEvent):
            return False
        pane_index = [pane.viewport() for pane in self._panes].index(watched)
        if event.button() == Qt.MouseButton.RightButton:
            if event.type() == _EventType.MouseButtonRelease:
                self.select_tool("")
        elif self._pane_index in (None, pane_index) and self._panes[pane_index].image_item.image is not None:
            self._handle_mouse_event(pane_index, event)
        return True

    def _handle_mouse_event(self, pane_index: int, event: QMouseEvent) -> None:
        pane = self._panes[pane_index]
        point_mm = pane.view_box.mapSceneToView(pane.mapToScene(event.position().toPoint())).toTuple()
        is_freehand = self.tool == FREEHAND_TOOL
        match event.type():
            case _EventType.MouseButtonPress if self._is_at_first_vertex(pane, point_mm):
                self._finish_outline()
            case _EventType.MouseButtonPress:
                self._pane_index = pane_index
                self._points_mm.append(point_mm)
            case _EventType.MouseMove if is_freehand and self._points_mm:
                self._points_mm.append(point_mm)
            case _EventType.MouseButtonRelease if is_freehand:
                self._finish_outline()
            case _EventType.MouseButtonDblClick:
                self._finish_outline()
        if self._points_mm:
            self._lines[pane_index].setData(*np.array([*self._points_mm, point_mm]).T)

    def _is_at_first_vertex(self, pane: ImagePane, point_mm: tuple[float, float]) -> bool:
        if len(self._points_mm) < 3:
            return False
        distance_px = np.hypot(*np.subtract(point_mm, self._points_mm[0]) / pane.view_box.viewPixelSize())
        return bool(distance_px < _CLOSING_DISTANCE_PX)

    def _finish_outline(self) -> None:
        """Emit the outline. One that encloses no area is discarded, and the tool stays selected."""
        tool, pane_index, points_mm = self.tool, self._pane_index, np.array(self._points_mm)
        has_area = len(points_mm) >= 3 and np.linalg.matrix_rank(points_mm - points_mm[0], tol=1e-6) == 2
        self.select_tool("" if has_area else tool)
        if has_area:
            self.outline_drawn.emit(tool, pane_index, points_mm)
