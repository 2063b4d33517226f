"""Buttons, text fields, combo boxes, sliders and progress bars."""

from collections.abc import Callable, Mapping
from typing import Any

from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QWheelEvent
from PySide6.QtWidgets import (
    QButtonGroup,
    QComboBox,
    QLineEdit,
    QProgressBar,
    QPushButton,
    QSlider,
    QStyle,
    QStyledItemDelegate,
    QWidget,
)

from tomoscope.gui.theme import set_style_role
from tomoscope.gui.widgets.labels import set_tooltip
from tomoscope.gui.widgets.layouts import create_row

_SLIDER_HANDLE_WIDTH = 14
_PROGRESS_STEPS = 1000


class _SingleClickButton(QPushButton):
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Ignore the second click: the first may have moved a different button under the pointer."""


def create_button(
    text: str, on_click: Callable[[], object] | None = None, role: str = "", tooltip: str = ""
) -> QPushButton:
    button = set_style_role(_SingleClickButton(text), role)
    button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    set_tooltip(button, tooltip)
    if on_click:
        button.clicked.connect(lambda: on_click())
    return button


def create_line_edit(name: str, text: str = "", placeholder: str = "", width: int | None = None) -> QLineEdit:
    line_edit = QLineEdit(text, placeholderText=placeholder)
    line_edit.setAccessibleName(name)
    if width:
        line_edit.setFixedWidth(width)
    return line_edit


class ComboBox(QComboBox):
    """A combo box that ignores the wheel, so that scrolling a form never changes a value."""

    def __init__(self) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setItemDelegate(QStyledItemDelegate(self))  # the default delegate ignores the style sheet
        self.setMaxVisibleItems(16)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        with QPainter(self) as painter:
            painter.drawText(self.rect().adjusted(self.width() - 20, 0, 0, 0), Qt.AlignmentFlag.AlignCenter, "▾")

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()

    def set_choices(self, choices: Mapping[Any, str], selected: Any = None) -> None:
        """Replace the items without emitting signals. `choices` maps each value to its text."""
        with QSignalBlocker(self):
            self.clear()
            for value, text in choices.items():
                self.addItem(text, value)
            self.setCurrentIndex(list(choices).index(selected) if selected in choices else 0)


class ProgressBar(QProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self.setTextVisible(False)
        self.setRange(0, _PROGRESS_STEPS)
        self.set_fraction(0)

    def set_fraction(self, fraction: float) -> None:
        self.setValue(round(_PROGRESS_STEPS * fraction))


class Slider(QSlider):
    """A horizontal slider whose handle jumps to the clicked position."""

    def __init__(self, name: str) -> None:
        super().__init__(Qt.Orientation.Horizontal)
        self.setAccessibleName(name)
        self.setMinimumSize(70, 22)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        track_length = self.width() - _SLIDER_HANDLE_WIDTH
        click_position = round(event.position().x()) - _SLIDER_HANDLE_WIDTH // 2
        handle_position = QStyle.sliderPositionFromValue(self.minimum(), self.maximum(), self.value(), track_length)
        if abs(click_position - handle_position) > _SLIDER_HANDLE_WIDTH // 2:
            self.setValue(QStyle.sliderValueFromPosition(self.minimum(), self.maximum(), click_position, track_length))
        super().mousePressEvent(event)


class ToggleGroup(QWidget):
    """A row of mutually exclusive toggle buttons."""

    selection_changed = Signal(str)

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.buttons = {name: create_button(name) for name in names}
        self._group = QButtonGroup(self)
        for button in self.buttons.values():
            button.setCheckable(True)
            self._group.addButton(button)
        self.buttons[names[0]].setChecked(True)
        self._group.buttonClicked.connect(lambda button: self.selection_changed.emit(button.text()))
        self.setLayout(create_row(*self.buttons.values(), spacing=3))

    @property
    def selected_name(self) -> str:
        return next(name for name, button in self.buttons.items() if button.isChecked())
