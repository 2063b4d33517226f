"""Declarative helpers for box layouts and containers."""

from collections.abc import Iterable

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QHBoxLayout,
    QLayout,
    QPushButton,
    QScrollArea,
    QSplitter,
    QVBoxLayout,
    QWidget,
)

from tomoscope.gui.theme import set_style_role
from tomoscope.gui.widgets.labels import create_label

type LayoutItem = QWidget | QLayout | None

DEFAULT_SPACING = 10
STRETCH = None  # a layout item that expands to fill the free space


def _populate_layout[L: QBoxLayout](
    layout: L, items: Iterable[LayoutItem], expand: LayoutItem, spacing: int, margin: int
) -> L:
    layout.setSpacing(spacing)
    layout.setContentsMargins(margin, margin, margin, margin)
    for item in items:
        stretch_factor = int(item is expand)
        if item is STRETCH:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item, stretch_factor)
        else:
            layout.addWidget(item, stretch_factor)
    return layout


def create_row(
    *items: LayoutItem, expand: LayoutItem = None, spacing: int = DEFAULT_SPACING, margin: int = 0
) -> QHBoxLayout:
    """Lay out `items` horizontally. `expand` is the item that takes the free space."""
    return _populate_layout(QHBoxLayout(), items, expand, spacing, margin)


def create_column(
    *items: LayoutItem, expand: LayoutItem = None, spacing: int = DEFAULT_SPACING, margin: int = 0
) -> QVBoxLayout:
    """Lay out `items` vertically. `expand` is the item that takes the free space."""
    return _populate_layout(QVBoxLayout(), items, expand, spacing, margin)


def create_frame(layout: QLayout, role: str = "") -> QFrame:
    frame = set_style_role(QFrame(), role)
    frame.setLayout(layout)
    return frame


def create_card(*items: LayoutItem, expand: LayoutItem = None, width: int | None = None) -> QFrame:
    card = create_frame(create_column(*items, expand=expand, spacing=8, margin=12), "card")
    if width:
        card.setFixedWidth(width)
    return card


def create_scroll_area(layout: QLayout) -> QScrollArea:
    area = QScrollArea()
    layout.setContentsMargins(0, 0, 3, 0)
    area.setWidget(create_frame(layout))
    area.setWidgetResizable(True)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return area


def create_empty_state(title: str, text: str, *buttons: QPushButton) -> QFrame:
    """Create the placeholder for a page that has no content."""
    labels = create_label(title, "title"), create_label(text, "muted", wrap=True)
    for label in labels:
        label.setAlignment(Qt.AlignmentFlag.AlignCenter)
    button_row = create_row(STRETCH, *buttons, STRETCH)
    return create_frame(create_column(STRETCH, *labels, button_row, STRETCH, spacing=14))


def clear_layout(layout: QLayout) -> None:
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()


class RatioSplitter(QSplitter):
    """A two-pane splitter whose position is the first pane's fraction. The settings store it under `name`."""

    fraction_changed = Signal(float)

    def __init__(
        self, name: str, orientation: Qt.Orientation, first_pane: QWidget, second_pane: QWidget, fraction: float
    ) -> None:
        super().__init__(orientation, childrenCollapsible=False, handleWidth=DEFAULT_SPACING)
        self.setObjectName(name)
        self.addWidget(first_pane)
        self.addWidget(second_pane)
        self.set_fraction(fraction)
        self.splitterMoved.connect(lambda: self.fraction_changed.emit(self.sizes()[0] / sum(self.sizes())))

    def set_fraction(self, fraction: float) -> None:
        self.fraction = fraction if 0 < fraction < 1 else 0.5
        self.setSizes([round(10_000 * self.fraction), round(10_000 * (1 - self.fraction))])
