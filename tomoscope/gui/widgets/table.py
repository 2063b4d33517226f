"""A read-only text table."""

from collections.abc import Sequence
from html import escape

from PySide6.QtCore import QSignalBlocker, QSize, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QAbstractItemView, QTableWidget, QTableWidgetItem

from tomoscope.gui import theme

_MAX_COLUMN_WIDTH = 260
_MAX_NAME_COLUMN_WIDTH = 160
_MIN_TOOLTIP_LENGTH = 20
_ROW_HEIGHT = 23
_TITLE_PADDING = 14
_PLACEHOLDER_ROW_COUNT = 2


class TextTable(QTableWidget):
    """Rows of text with single-row selection. `placeholder` is shown while there are no rows."""

    row_selected = Signal(int)

    def __init__(self, placeholder: str = "") -> None:
        super().__init__()
        self.placeholder = placeholder
        self.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.setIconSize(QSize(8, 8))
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        header.setHighlightSections(False)
        header.setMinimumSectionSize(40)
        header.setStretchLastSection(True)
        header.setResizeContentsPrecision(50)
        self.itemSelectionChanged.connect(lambda: self.row_selected.emit(self.selected_row))

    @property
    def selected_row(self) -> int:
        """The index of the selected row, or -1."""
        return next((index.row() for index in self.selectedIndexes()), -1)

    def set_rows(self, headers: Sequence[str], rows: Sequence[Sequence[str]], colors: Sequence[str] = ()) -> None:
        """Replace the contents and preserve the selection. `colors` decorate the first cell of each row."""
        with QSignalBlocker(self):
            self.setColumnCount(len(headers))
            self.setHorizontalHeaderLabels(list(headers))
            self.setRowCount(len(rows))
            for row, cells in enumerate(rows):
                for column, text in enumerate(cells):
                    item = QTableWidgetItem(text)
                    if len(text) > _MIN_TOOLTIP_LENGTH:  # it may be elided
                        item.setToolTip(f"<qt>{escape(text)}</qt>")
                    if column == 0 and colors:
                        item.setData(Qt.ItemDataRole.DecorationRole, QColor(colors[row]))
                    self.setItem(row, column, item)
        self.horizontalHeader().setVisible(bool(rows))
        header = self.horizontalHeader()
        header.setStretchLastSection(False)  # so that its width below becomes its minimum
        for column, title in enumerate(headers):
            title_width = header.fontMetrics().horizontalAdvance(title) + _TITLE_PADDING
            self.setColumnWidth(column, min(max(self.sizeHintForColumn(column) + 2, title_width), _MAX_COLUMN_WIDTH))
        header.setStretchLastSection(True)
        self.viewport().update()

    def set_pairs(self, rows: Sequence[Sequence[str]]) -> None:
        """Show (name, value) rows without a header."""
        self.set_rows(("Name", "Value"), rows)
        self.horizontalHeader().hide()
        self.setColumnWidth(0, min(self.columnWidth(0), _MAX_NAME_COLUMN_WIDTH))
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)  # long values have tooltips

    def fit_height(self, max_row_count: int | None = None) -> None:
        """Set a fixed height that shows at most `max_row_count` rows without scrolling."""
        row_count = min(self.rowCount(), max_row_count or self.rowCount()) or _PLACEHOLDER_ROW_COUNT
        header = self.horizontalHeader()
        header_height = 0 if header.isHidden() else header.sizeHint().height()
        scroll_bar_height = self.horizontalScrollBar().sizeHint().height()
        self.setFixedHeight(header_height + row_count * _ROW_HEIGHT + scroll_bar_height)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self.rowCount():
            with QPainter(self.viewport()) as painter:
                painter.setPen(QColor(theme.MUTED))
                flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
                painter.drawText(self.viewport().rect(), flags, self.placeholder)
