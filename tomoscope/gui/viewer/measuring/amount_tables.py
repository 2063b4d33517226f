"""An FMT result's targets and its amounts by organ."""

import numpy as np
from PySide6.QtWidgets import QWidget

from tomoscope.analysis.roi_builders import create_label_roi, create_target_roi
from tomoscope.core.result import Target
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.viewer.roi_layer import RoiLayer
from tomoscope.gui.widgets.controls import create_button
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import STRETCH, create_column, create_frame, create_row, create_scroll_area
from tomoscope.gui.widgets.table import TextTable
from tomoscope.rendering.formatting import format_interval, format_number
from tomoscope.rendering.result_text import build_organ_table, format_target_position


def _format_target_row(target_number: int, target: Target) -> dict[str, str]:
    """Return a target's cells, keyed by column header."""
    cells = {"Target": str(target_number)}
    if target.pmol is None:
        cells["Yield (mm²)"], interval = format_number(target.amount_mm2), target.amount_interval_mm2
    else:
        cells["pmol"], interval = format_number(target.pmol), target.pmol_interval
    cells["95% interval"] = format_interval(interval)
    cells["Diameter"] = f"{'' if target.size_known else 'about '}{target.diameter_mm:.1f} mm"
    return cells


class AmountTables(QWidget):
    """Selecting a target moves the slices to it. The selected target or organ can become an ROI."""

    def __init__(self, layer: RoiLayer, viewer: ResultViewer) -> None:
        super().__init__()
        self._layer = layer
        self._viewer = viewer
        self.target_table = TextTable()
        self.organ_table = TextTable()
        self.position_label = create_label(role="muted", wrap=True)
        self.target_roi_button = create_button("Make an ROI of this target", self._add_target_roi, "link")
        self.organ_roi_button = create_button("Make an ROI of this organ", self._add_organ_roi, "link")
        self._organ_section = create_frame(
            create_column(self.organ_table, create_row(self.organ_roi_button, STRETCH), spacing=4)
        )
        target_section = self.target_table, self.position_label, create_row(self.target_roi_button, STRETCH)
        self.setLayout(
            create_column(create_scroll_area(create_column(*target_section, self._organ_section, STRETCH, spacing=4)))
        )
        self.target_table.cellClicked.connect(self._move_cursor_to_target)
        self.target_table.row_selected.connect(self._update_selection)
        self.organ_table.row_selected.connect(self._update_selection)

    def update_tables(self) -> None:
        """Fill the target and organ tables from the viewer's result."""
        result = self._viewer.result
        rows = [
            _format_target_row(target_number, target)
            for target_number, target in enumerate(result.targets if result else (), 1)
        ]
        self.target_table.placeholder = "No target was found." if result else ""
        self.target_table.set_rows(list(rows[0]) if rows else [], [list(cells.values()) for cells in rows])
        if rows and self.target_table.selected_row < 0:
            self.target_table.selectRow(0)
        headers, *organ_rows = build_organ_table(result.organs if result else ())
        self.organ_table.set_rows(headers, organ_rows)
        self._organ_section.setVisible(bool(organ_rows))
        for table in (self.target_table, self.organ_table):
            table.fit_height()
        self._update_selection()

    def _update_selection(self) -> None:
        result, index = self._viewer.result, self.target_table.selected_row
        target = result.targets[index] if result and 0 <= index < len(result.targets) else None
        self.position_label.setText(format_target_position(target) if target else "")
        self.target_roi_button.setVisible(target is not None)
        self.organ_roi_button.setEnabled(self.organ_table.selected_row >= 0)

    def _move_cursor_to_target(self, index: int) -> None:
        if result := self._viewer.result:
            self._viewer.move_cursor(np.array(result.targets[index].centre_xyz_mm))

    def _add_target_roi(self) -> None:
        if result := self._viewer.result:
            self._layer.add_roi(create_target_roi(result, self.target_table.selected_row))

    def _add_organ_roi(self) -> None:
        if result := self._viewer.result:
            organ = result.organs[self.organ_table.selected_row]
            self._layer.add_roi(create_label_roi(organ.label, organ.name))
