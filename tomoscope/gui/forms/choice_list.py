"""A grid of check boxes that selects any subset of `names`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QCheckBox, QGridLayout, QWidget

from tomoscope.gui.widgets.labels import set_tooltip

_COLUMN_COUNT = 3


class ChoiceList(QWidget):
    changed = Signal()

    def __init__(self, names: Iterable[str], initial_names: Sequence[str] = ()) -> None:
        """`initial_names` are checked along with the first name that the operator selects."""
        super().__init__()
        self._initial_names = initial_names
        self.boxes: dict[str, QCheckBox] = {}
        self._selected: list[str] = []  # in the order of selection
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(0)
        for name in names:
            self._add_box(name)

    def get_selected(self) -> list[str]:
        return list(self._selected)

    def set_selected(self, names: Sequence[str]) -> None:
        """Check exactly `names`. A check box is added for each unlisted name, such as a file path."""
        self._selected = list(dict.fromkeys(names))
        for name in self._selected:
            if name not in self.boxes:
                self._add_box(name)
        for name, box in self.boxes.items():
            with QSignalBlocker(box):
                box.setChecked(name in names)
        self.changed.emit()

    def add_name(self, name: str) -> None:
        self.set_selected([*(self._selected or self._initial_names), name])

    def _add_box(self, name: str) -> None:
        box = QCheckBox(Path(name).name.replace("&", "&&"))
        box.setMinimumWidth(40)  # a long name must not widen the form
        set_tooltip(box, name)
        box.toggled.connect(lambda is_checked: self._toggle_name(name, is_checked))
        self._grid.addWidget(box, *divmod(len(self.boxes), _COLUMN_COUNT))
        self.boxes[name] = box

    def _toggle_name(self, name: str, is_checked: bool) -> None:
        if is_checked:
            self.add_name(name)
        else:
            self.set_selected([selected_name for selected_name in self._selected if selected_name != name])
