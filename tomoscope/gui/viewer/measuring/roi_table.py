"""The table of ROI statistics, with a detail table and an editor for the selected ROI."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from tomoscope.analysis.rois import Roi, RoiStatistics
from tomoscope.core.errors import InputError
from tomoscope.gui.forms.model_form import ModelForm
from tomoscope.gui.text import format_error
from tomoscope.gui.viewer.measuring.roi_handles import MAX_EDITABLE_VERTEX_COUNT
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.viewer.roi_layer import RoiLayer
from tomoscope.gui.widgets.controls import create_button
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import STRETCH, create_column, create_row, create_scroll_area
from tomoscope.gui.widgets.table import TextTable
from tomoscope.rendering.colormaps import get_series_color
from tomoscope.rendering.formatting import format_interval, format_number, format_unit
from tomoscope.rendering.result_text import format_roi_values

_FIELD_TITLES = {
    "name": "Name",
    "centre_mm": "Centre",
    "size_mm": "Size",
    "vertices_mm": "Corners",
    "range_mm": "Depth",
    "threshold": "Threshold",
    "background": "Background",
}
_PLACEHOLDERS = {"threshold": "none, or 0 to 1", "range_mm": "all, or from, to"}
_MAX_VISIBLE_ROW_COUNT = 4


def _format_columns(statistics: Sequence[RoiStatistics], *, is_amount: bool) -> dict[str, list[str]]:
    """Return each column's header and cells: an amount with its interval, or else a mean and a maximum."""
    if not statistics:
        return {}
    first_row = statistics[0]
    if not is_amount:
        headers = {"mean": f"Mean ({first_row.unit})", "maximum": "Maximum"}
    elif any(row.pmol is not None for row in statistics):
        headers = {"pmol": "pmol", "pmol_interval": "95% interval", "percent_id": "%ID"}
    else:
        headers = {"total": f"Total ({format_unit(first_row.total_unit)})", "total_interval": "95% interval"}
    columns = {"ROI": [row.roi for row in statistics]}
    for index, (field, header) in enumerate(headers.items()):
        values = [getattr(row, field) for row in statistics]
        if index == 0:
            cells = zip(values, statistics, strict=True)
            columns[header] = [format_number(value) if row.is_measured else "not measured" for value, row in cells]
        elif any(value is not None for value in values):
            columns[header] = [
                format_interval(value) if isinstance(value, tuple) else format_number(value) for value in values
            ]
    columns["Measured"] = [f"{row.measured_fraction:.0%}" for row in statistics]
    return columns


class RoiTable(QWidget):
    validation_failed = Signal(str)

    def __init__(self, layer: RoiLayer, viewer: ResultViewer) -> None:
        super().__init__()
        self._layer = layer
        self._viewer = viewer
        self._statistics: Sequence[RoiStatistics] = ()
        self._column_titles: list[str] = []
        self._pending_selection = -1  # the row to select when its statistics arrive
        self._edited_roi: Roi | None = None
        self._initial_values: dict[str, Any] = {}  # of the form, for `_edited_roi`
        self.table = TextTable("Add an ROI with the tools above. ROIs are stored with the scan.")
        self.detail_table = TextTable()
        self.form = ModelForm(Roi, _FIELD_TITLES, _PLACEHOLDERS, label_width=60)
        self.remove_button = create_button("Remove", self._remove_selected_roi, "link")
        self._selection_hint = create_label("Select a row for all its numbers, or to type its position.", "small")
        self._editor = create_scroll_area(
            create_column(self.detail_table, self.form, create_row(self.remove_button, STRETCH), STRETCH, spacing=4)
        )
        layout = create_column(self.table, self._selection_hint, self._editor, expand=self._editor, spacing=6)
        layout.addStretch(0)
        self.setLayout(layout)
        self._show_editor(-1)
        self.table.row_selected.connect(self._show_editor)
        self.table.cellClicked.connect(self._move_cursor_to_roi)
        self.form.editing_finished.connect(self.commit_edits)
        layer.roi_selected.connect(self._defer_selection)

    def set_statistics(self, statistics: Sequence[RoiStatistics]) -> None:
        self._statistics = statistics
        result = self._viewer.result
        columns = _format_columns(statistics, is_amount=result is not None and result.modality == "fmt")
        self._column_titles = list(columns)
        colors = [get_series_color(index) for index in range(len(statistics))]
        self.table.set_rows(list(columns), list(zip(*columns.values(), strict=True)), colors)
        self.table.fit_height(_MAX_VISIBLE_ROW_COUNT)
        if 0 <= self._pending_selection < len(statistics):
            self.table.selectRow(self._pending_selection)
            self._pending_selection = -1
        self._show_editor(self.table.selected_row)

    def _defer_selection(self, index: int) -> None:
        self._pending_selection = index

    def _show_editor(self, index: int) -> None:
        is_valid_index = 0 <= index < min(len(self._layer.rois), len(self._statistics))
        self._editor.setVisible(is_valid_index)
        self._selection_hint.setVisible(bool(self._statistics) and not is_valid_index)
        if not is_valid_index:
            return
        values = format_roi_values(self._statistics[index])
        self.detail_table.set_pairs([pair for pair in values.items() if pair[0] not in self._column_titles])
        self.detail_table.fit_height()
        if (roi := self._layer.rois[index]) != self._edited_roi:
            self._load_form(roi)

    def _load_form(self, roi: Roi) -> None:
        self._edited_roi = roi
        self.form.set_values(dict(roi))
        self._initial_values = {name: self.form.get_value(name) for name in _FIELD_TITLES}
        result = self._viewer.result
        visibilities = {
            "centre_mm": bool(roi.size_mm),
            "size_mm": bool(roi.size_mm),
            "vertices_mm": 0 < len(roi.vertices_mm) <= MAX_EDITABLE_VERTEX_COUNT,
            "range_mm": roi.shape == "polygon" and result is not None and "z" in result.axes,
        }
        for name, is_visible in visibilities.items():
            self.form.set_row_visible(name, is_visible)

    def _move_cursor_to_roi(self, index: int) -> None:
        if index < min(len(self._layer.rois), len(self._statistics)):
            point_mm = self._layer.rois[index].centre_mm or self._statistics[index].centroid_mm or ()
            if len(point_mm) == 3:
                self._viewer.move_cursor(np.array(point_mm))

    def commit_edits(self) -> None:
        """Apply the form's changed rows to the selected ROI. Invalid values are reported and reverted."""
        rois = list(self._layer.rois)
        index = self.table.selected_row
        if not 0 <= index < len(rois) or rois[index] != self._edited_roi:
            return
        original_roi = rois[index]
        values = {name: self.form.get_value(name) for name in _FIELD_TITLES}
        changes = {name: value for name, value in values.items() if value != self._initial_values[name]}
        if changes.get("vertices_mm"):
            changes["vertices_mm"] = list(batched(changes["vertices_mm"], 2, strict=False))
        fields = {name: value for name, value in (dict(original_roi) | changes).items() if value is not None}
        try:
            rois[index] = Roi.parse(fields, "ROI")
            if rois[index] != original_roi:
                self._layer.edit_rois(rois)
        except InputError as error:
            self.validation_failed.emit(format_error(error))
            self._load_form(original_roi)

    def _remove_selected_roi(self) -> None:
        removed_index = self.table.selected_row
        self.table.clearSelection()
        self._layer.edit_rois([roi for index, roi in enumerate(self._layer.rois) if index != removed_index])
