"""Plain-text labels and tooltips."""

from html import escape

from PySide6.QtCore import Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QLabel, QSizePolicy, QWidget

from tomoscope.gui.theme import set_style_role


def set_tooltip(widget: QWidget, text: str) -> None:
    widget.setToolTip(f"<qt>{escape(text)}</qt>" if text else "")


def create_label(text: str = "", role: str = "", *, wrap: bool = False) -> QLabel:
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(wrap)
    if wrap:  # a long path must not widen the window
        label.setMinimumWidth(40)
    return set_style_role(label, role)


def create_heading(text: str) -> QLabel:
    return create_label(text.upper(), "heading")


class ElidedLabel(QLabel):
    """A single-line label that elides its text to fit its width."""

    def __init__(self, role: str = "", elide_mode: Qt.TextElideMode = Qt.TextElideMode.ElideRight) -> None:
        super().__init__()
        self._elide_mode = elide_mode
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        set_style_role(self, role)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            text = self.fontMetrics().elidedText(self.text(), self._elide_mode, self.width())
            painter.drawText(self.rect(), self.alignment(), text)
