"""Views of a study's figures and tables."""

from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, QRect, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QAbstractItemView, QTableView, QWidget

from tomoscope.gui import theme
from tomoscope.gui.study.outputs import CsvTable
from tomoscope.rendering.formatting import format_number

type _Index = QModelIndex | QPersistentModelIndex

_EMPTY_TABLE = CsvTable([], [])
_TEXT_COLUMNS = {"scan", "study", "animal", "group", "control", "roi", "timepoint", "probe", "dose", "name"}
_SIZING_ROW_COUNT = 20
_MAX_COLUMN_WIDTH = 220


def _format_cell(table: CsvTable, row_index: int, column_index: int) -> str:
    """Round a number for display. The exported file keeps every digit."""
    text = table.rows[row_index][column_index]
    if table.is_formatted or table.columns[column_index] in _TEXT_COLUMNS or text.isdigit():
        return text
    try:
        return format_number(float(text))
    except ValueError:
        return text


class _CsvModel(QAbstractTableModel):
    table = _EMPTY_TABLE

    def rowCount(self, parent: _Index | None = None) -> int:
        return len(self.table.rows)

    def columnCount(self, parent: _Index | None = None) -> int:
        return len(self.table.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal:
            return self.table.columns[section].replace("_", " ")
        return None

    def data(self, index: _Index, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole:
            return _format_cell(self.table, index.row(), index.column())
        return None


class CsvView(QTableView):
    """Only the visible cells are formatted, so a table of any length is displayed without delay."""

    def __init__(self, placeholder: str) -> None:
        super().__init__()
        self._placeholder = placeholder
        self._model = _CsvModel(self)
        self._is_empty_result = False
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(24)
        self.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().setStretchLastSection(True)

    @property
    def table(self) -> CsvTable:
        return self._model.table

    def set_table(self, table: CsvTable | None) -> None:
        """The placeholder is shown for a table without rows, but not for None."""
        self._is_empty_result = table is not None and not table.rows
        self._model.beginResetModel()
        self._model.table = table if table and table.rows else _EMPTY_TABLE
        self._model.endResetModel()
        metrics = self.fontMetrics()
        sizing_rows = range(min(len(self.table.rows), _SIZING_ROW_COUNT))
        for index, column in enumerate(self.table.columns):
            texts = {column, *(_format_cell(self.table, row, index) for row in sizing_rows)}
            self.setColumnWidth(index, min(max(map(metrics.horizontalAdvance, texts)) + 24, _MAX_COLUMN_WIDTH))

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self._is_empty_result:
            with QPainter(self.viewport()) as painter:
                painter.setPen(QColor(theme.MUTED))
                painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, self._placeholder)


class FigureView(QWidget):
    """An image scaled to fit, or else `placeholder`."""

    def __init__(self) -> None:
        super().__init__()
        self.image: QImage | None = None
        self.placeholder = ""
        self.setMinimumSize(200, 120)

    def set_image(self, image: QImage | None, placeholder: str = "") -> None:
        self.image = image
        self.placeholder = placeholder
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            if self.image is None:
                painter.setPen(QColor(theme.MUTED))
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap, self.placeholder)
                return
            pixel_ratio = self.devicePixelRatioF()
            scaled_image = self.image.scaled(
                self.size() * pixel_ratio,
                Qt.AspectRatioMode.KeepAspectRatio,
                Qt.TransformationMode.SmoothTransformation,
            )
            target_rect = QRect(self.rect().topLeft(), scaled_image.size() / pixel_ratio)
            target_rect.moveCenter(self.rect().center())
            painter.drawImage(target_rect, scaled_image)
