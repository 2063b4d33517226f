"""Status icons, and lists of status messages."""

from collections.abc import Iterable

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from tomoscope.gui import theme
from tomoscope.gui.text import format_message
from tomoscope.gui.theme import Severity
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import STRETCH, clear_layout, create_column, create_frame, create_row

_STATUS_SYMBOLS = {"warning": "▲", "error": "✖"}


class StatusIcon(QWidget):
    """A severity indicator. Warnings and errors differ in shape as well as in color."""

    def __init__(self, severity: Severity = "idle") -> None:
        super().__init__()
        self.severity = severity
        self.setFixedSize(12, 15)

    def set_severity(self, severity: Severity) -> None:
        if severity != self.severity:
            self.severity = severity
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setPen(QColor(theme.SEVERITY_COLORS[self.severity]))
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, _STATUS_SYMBOLS.get(self.severity, "●"))


type StatusEntry = tuple[Severity, str]


class StatusList(QWidget):
    """A list of messages, each with a severity icon."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[StatusEntry] = []
        self._rows = create_column(spacing=7)
        self.setLayout(self._rows)

    def set_entries(self, entries: Iterable[StatusEntry]) -> None:
        entries = list(entries)
        if entries == self.entries:
            return
        self.entries = entries
        clear_layout(self._rows)
        for severity, text in entries:
            label = create_label(format_message(text), "" if severity in ("warning", "error") else "muted", wrap=True)
            icon = create_column(StatusIcon(severity), STRETCH, spacing=0)
            self._rows.addWidget(create_frame(create_row(icon, label, expand=label, spacing=6)))
