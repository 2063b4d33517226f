"""Draggable ROIs over a viewer's main result, and the tools that add them."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QPushButton

from tomoscope.analysis.roi_builders import create_freehand_roi
from tomoscope.analysis.rois import Roi, RoiSet
from tomoscope.core.arrays import Array
from tomoscope.gui.viewer.measuring.outline_tool import FREEHAND_TOOL, TOOL_HINTS, OutlineTool
from tomoscope.gui.viewer.measuring.roi_handles import create_handle, read_handle, update_handle
from tomoscope.gui.viewer.result_view import VIEW_PLANES, ViewPlane
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.widgets.controls import create_button
from tomoscope.rendering.colormaps import get_series_color
from tomoscope.rendering.roi_outlines import has_shape_in_plane, intersects_slice, is_shape_exact, trace_roi_outlines

_SHAPE_TOOLTIP = "Added where you last clicked. Drag it and its handle, or type its centre and size."
_ROI_PRESETS: dict[str, tuple[dict[str, Any], str]] = {  # the ROI's fields, and the button's tooltip
    "Ellipse": ({"shape": "ellipsoid"}, _SHAPE_TOOLTIP),
    "Box": ({"shape": "box"}, _SHAPE_TOOLTIP),
    "Threshold": ({"shape": "ellipsoid", "threshold": 0.5}, "Selects the values above half the peak inside an ellipse"),
}


class RoiLayer(QObject):
    """Synchronises a list of ROIs with their graphics items."""

    rois_edited = Signal()
    roi_selected = Signal(int)

    def __init__(self, viewer: ResultViewer) -> None:
        super().__init__(viewer)
        self.rois: tuple[Roi, ...] = ()
        self.handles: list[dict[ViewPlane, pg.ROI]] = []  # for each ROI
        self._contours: list[dict[ViewPlane, pg.PlotCurveItem]] = []
        self._viewer = viewer
        self._view = viewer.main_view
        self.outline_tool = OutlineTool(self._view.panes, self)
        self.outline_tool.outline_drawn.connect(self._add_outline)
        viewer.redrawn.connect(self._update_items)

    def create_add_buttons(self) -> dict[str, QPushButton]:
        buttons = {
            preset: create_button(preset, partial(self.add_preset_roi, preset), "link", tooltip)
            for preset, (_, tooltip) in _ROI_PRESETS.items()
        }
        for tool, hint in TOOL_HINTS.items():
            button = buttons[tool] = create_button(tool, partial(self._toggle_tool, tool), "link", hint)
            button.setCheckable(True)
            self.outline_tool.tool_changed.connect(
                lambda selected_tool, tool=tool: buttons[tool].setChecked(selected_tool == tool)
            )
        return buttons

    def _toggle_tool(self, tool: str) -> None:
        self.outline_tool.select_tool("" if self.outline_tool.tool == tool else tool)

    def find_unused_name(self, prefix: str = "ROI") -> str:
        used_names = {roi.name for roi in self.rois}
        return next(name for number in count(1) if (name := f"{prefix} {number}") not in used_names)

    def add_roi(self, roi: Roi) -> None:
        """Add and select `roi`. A duplicate name gets a numeric suffix."""
        if roi.name in {existing_roi.name for existing_roi in self.rois}:
            roi = roi.copy_with(name=self.find_unused_name(f"{roi.name[:60]}, copy"))
        self.edit_rois([*self.rois, roi])
        self.roi_selected.emit(len(self.rois) - 1)

    def add_preset_roi(self, preset: str) -> None:
        """Add an ROI at the cursor, with a fifth of the image's width."""
        if (result := self._viewer.result) is None:
            return
        axis_count = len(result.axes)
        width_mm = round(float(self._view.shape[0] * self._view.spacing_mm[0]) / 5, 1) or 0.1
        centre_mm = tuple(self._viewer.cursor_mm[:axis_count].round(2))
        fields, _ = _ROI_PRESETS[preset]
        self.add_roi(Roi(name=self.find_unused_name(), centre_mm=centre_mm, size_mm=(width_mm,) * axis_count, **fields))

    def _add_outline(self, tool: str, pane_index: int, points_mm: Array) -> None:
        """Add a polygon ROI. Its depth is its mean extent on a slice, and unbounded on a projection."""
        plane = VIEW_PLANES[pane_index]
        range_mm = None
        if (slices_mm := self._viewer.slices_mm) is not None:
            half_depth_mm = max(np.ptp(points_mm, axis=0).mean(), self._view.spacing_mm[plane.normal]) / 2
            slice_mm = slices_mm[plane.normal]
            range_mm = round(float(slice_mm - half_depth_mm), 2), round(float(slice_mm + half_depth_mm), 2)
        name = self.find_unused_name()
        if tool == FREEHAND_TOOL:
            self.add_roi(create_freehand_roi(name, points_mm, plane.name, range_mm))
        else:
            fields = {"vertices_mm": points_mm.round(2).tolist(), "plane": plane.name, "range_mm": range_mm}
            self.add_roi(Roi.parse({"name": name, "shape": "polygon", **fields}))

    def edit_rois(self, rois: Sequence[Roi]) -> None:
        """Validate and set `rois`, and emit `rois_edited`."""
        self.set_rois(RoiSet.parse({"rois": rois}).rois)
        self.rois_edited.emit()

    def sync_rois(self, rois: tuple[Roi, ...]) -> None:
        """Set `rois` only if they differ, so that a drag in progress is not interrupted."""
        if rois != self.rois:
            self.set_rois(rois)

    def set_rois(self, rois: Sequence[Roi]) -> None:
        panes = dict(zip(VIEW_PLANES, self._view.panes, strict=True))
        for items in (*self.handles, *self._contours):
            for plane, item in items.items():
                panes[plane].view_box.removeItem(item)
        self.rois = tuple(rois)
        self.handles = [{} for _ in rois]
        self._contours = [{} for _ in rois]
        for index, roi in enumerate(rois):
            color = get_series_color(index)
            for plane, pane in panes.items():
                if has_shape_in_plane(roi, plane.name):
                    handle = self.handles[index][plane] = create_handle(roi, plane, color)
                    handle.sigRegionChangeFinished.connect(partial(self._apply_drag, index, plane))
                    pane.view_box.addItem(handle, ignoreBounds=True)
                if not is_shape_exact(roi, plane.name):
                    contour = self._contours[index][plane] = pg.PlotCurveItem(pen=color, connect="finite")
                    pane.view_box.addItem(contour, ignoreBounds=True)
        self._update_items()

    def _apply_drag(self, index: int, plane: ViewPlane, handle: pg.ROI) -> None:
        moved_roi = read_handle(handle, self.rois[index], plane, self._view.spacing_mm)
        self.rois = (*self.rois[:index], moved_roi, *self.rois[index + 1 :])
        self._update_items()
        self.rois_edited.emit()
        self.roi_selected.emit(index)

    def _update_items(self) -> None:
        if (result := self._viewer.result) is None:
            return
        slices_mm = self._viewer.slices_mm
        for roi, handles, contours in zip(self.rois, self.handles, self._contours, strict=True):
            for plane, handle in handles.items():
                update_handle(handle, roi, plane)
                handle.setVisible(intersects_slice(roi, plane.name, slices_mm))
            if contours:  # masks are not cached, so that memory does not grow with the number of ROIs
                for plane, outline_mm in zip(VIEW_PLANES, trace_roi_outlines(result, roi, slices_mm), strict=False):
                    if plane in contours:
                        contours[plane].setData(*outline_mm.T)
