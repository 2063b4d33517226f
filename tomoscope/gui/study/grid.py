"""The study table: one row for each animal, and one column for each time point."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, QSize, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPen
from PySide6.QtWidgets import QAbstractItemView, QHeaderView, QStyle, QStyledItemDelegate, QTableView

from tomoscope.gui import theme
from tomoscope.workflows.study.design import ScanDesign
from tomoscope.workflows.study.table import NO_TIMEPOINT, AnimalRow, StudyTable

type _Index = QModelIndex | QPersistentModelIndex

_IDENTITY_HEADERS = ("Group", "Animal")
_ROW_HEIGHT = 36
_COLUMN_WIDTH = 128
_COLOR_ROLE = Qt.ItemDataRole.UserRole


class StudyCell(NamedTuple):
    animal: AnimalRow
    timepoint: str

    @property
    def scans(self) -> tuple[ScanDesign, ...]:
        return self.animal.cells[self.timepoint]


def _describe_scans(scans: Sequence[ScanDesign]) -> tuple[str, str]:
    """Return a cell's text and color."""
    if not scans:
        return "+ Set up", theme.MUTED
    included_scans = [scan for scan in scans if not scan.exclusion_reason]
    complete_scans = [scan for scan in included_scans if scan.outcome == "complete"]
    if not complete_scans:
        return (included_scans[-1].outcome.capitalize() if included_scans else "Excluded"), theme.WARNING
    if len(complete_scans) > 1:
        return f"✓ {len(complete_scans)} scans", theme.SUCCESS
    created_at = complete_scans[0].created
    return (f"✓ {created_at.day} {created_at:%b %H:%M}" if created_at else "✓ Undated"), theme.SUCCESS


class _StudyModel(QAbstractTableModel):
    """Cells are formatted when they are painted, so the cost of a reset does not depend on the study's size."""

    rows: tuple[AnimalRow, ...] = ()
    timepoints: tuple[str, ...] = ()

    def rowCount(self, parent: _Index | None = None) -> int:
        return len(self.rows)

    def columnCount(self, parent: _Index | None = None) -> int:
        return len(_IDENTITY_HEADERS) + len(self.timepoints)

    def get_cell(self, index: _Index) -> StudyCell | None:
        column = index.column() - len(_IDENTITY_HEADERS)
        return StudyCell(self.rows[index.row()], self.timepoints[column]) if column >= 0 else None

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal:
            return (*_IDENTITY_HEADERS, *self.timepoints)[section]
        return None

    def data(self, index: _Index, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role not in (Qt.ItemDataRole.DisplayRole, _COLOR_ROLE):
            return None
        if (cell := self.get_cell(index)) is None:
            sample = self.rows[index.row()].sample
            return None if role == _COLOR_ROLE else (sample.group, sample.animal or "not named")[index.column()]
        if cell.timepoint == NO_TIMEPOINT and not cell.scans:
            return None
        text, color = _describe_scans(cell.scans)
        return color if role == _COLOR_ROLE else text


class _CellDelegate(QStyledItemDelegate):
    """Paints a cell with scans as a filled box, and a missing one as a dashed outline."""

    def paint(self, painter: QPainter, option: Any, index: _Index) -> None:
        if (color_name := index.data(_COLOR_ROLE)) is None:
            super().paint(painter, option, index)
            return
        is_missing = color_name == theme.MUTED
        fill_color = QColor(color_name)
        fill_color.setAlpha(0 if is_missing else 36)
        outline_pen = QPen(QColor(theme.DISABLED), 1, Qt.PenStyle.DashLine if is_missing else Qt.PenStyle.NoPen)
        if option.state & QStyle.StateFlag.State_Selected:
            outline_pen = QPen(QColor(theme.ACCENT), 1.5)
        cell_rect = option.rect.adjusted(3, 3, -3, -3)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(outline_pen)
        painter.setBrush(fill_color)
        painter.drawRoundedRect(cell_rect, 5, 5)
        painter.setPen(QColor(color_name))
        painter.drawText(cell_rect, Qt.AlignmentFlag.AlignCenter, index.data())
        painter.restore()

    def sizeHint(self, option: Any, index: _Index) -> QSize:
        return QSize(_COLUMN_WIDTH, _ROW_HEIGHT)


class StudyGrid(QTableView):
    selection_changed = Signal()
    setup_requested = Signal(object)  # an empty StudyCell
    open_requested = Signal()  # the selected cell's scan

    def __init__(self) -> None:
        super().__init__()
        self._model = _StudyModel(self)
        self.setModel(self._model)
        self.setAccessibleName("Animals by time points")
        self.setItemDelegate(_CellDelegate(self))
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setDefaultSectionSize(_COLUMN_WIDTH)
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        header.setSectionResizeMode(QHeaderView.ResizeMode.Interactive)
        header.setHighlightSections(False)
        self.selectionModel().selectionChanged.connect(self.selection_changed)
        self.clicked.connect(self._request_setup)
        self.activated.connect(self._activate_cell)

    @property
    def selected_cell(self) -> StudyCell | None:
        return next((self._model.get_cell(index) for index in self.selectedIndexes()), None)

    def set_table(self, table: StudyTable, selected_path: Path | None) -> None:
        """Show `table`, and select the cell that contains the scan at `selected_path`."""
        self._model.beginResetModel()
        self._model.rows, self._model.timepoints = table.rows, table.timepoints
        self._model.endResetModel()
        for row, animal in enumerate(table.rows):
            for column, scans in enumerate(animal.cells.values(), len(_IDENTITY_HEADERS)):
                if any(scan.path == selected_path for scan in scans):
                    self.setCurrentIndex(self._model.index(row, column))

    def _request_setup(self, index: QModelIndex) -> None:
        cell = self._model.get_cell(index)
        if cell and not cell.scans and cell.timepoint != NO_TIMEPOINT:
            self.setup_requested.emit(cell)

    def _activate_cell(self, index: QModelIndex) -> None:
        if (cell := self._model.get_cell(index)) and cell.scans:
            self.open_requested.emit()
        else:
            self._request_setup(index)
