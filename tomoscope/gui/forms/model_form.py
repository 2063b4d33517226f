"""A form generated from a pydantic model's fields. Input is passed on unchanged, and the model validates it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAliasType, cast, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QCheckBox, QGridLayout, QLineEdit, QWidget

from tomoscope.gui.widgets.controls import ComboBox, create_button
from tomoscope.gui.widgets.file_dialogs import open_file_dialog
from tomoscope.gui.widgets.labels import create_label, set_tooltip

type Editor = QLineEdit | QCheckBox | ComboBox

_UNIT_LABELS = {
    "per_mm": "1/mm", "m_s": "m/s", "mm": "mm", "ms": "ms", "s": "s", "mw": "mW", "nm": "nm", "mhz": "MHz",
    "deg": "°", "c": "°C", "us": "µs", "pmol": "pmol", "g": "g",
}  # fmt: skip


def _walk_annotation(annotation: Any) -> Iterator[Any]:
    """Yield a type annotation and, recursively, its type arguments. Aliases are expanded."""
    if isinstance(annotation, TypeAliasType):
        annotation = annotation.__value__
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _walk_annotation(argument)


def _get_field_info(model: type[BaseModel], path: str) -> FieldInfo:
    name, _, nested_path = path.partition(".")
    field = model.model_fields[name]
    return _get_field_info(cast(type[BaseModel], field.annotation), nested_path) if nested_path else field


def format_field_value(value: Any) -> str:
    match value:
        case None:
            return ""
        case list() | tuple():
            return ", ".join(map(format_field_value, value))
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M:%S}".removesuffix(":00")
        case float():
            return f"{value:.10g}"
        case _:
            return str(value)


class ModelForm(QWidget):
    """One row for each field. A dotted name selects a nested model's field. An empty row means the default."""

    changed = Signal()
    editing_finished = Signal()  # a row lost the focus, or Enter was pressed

    def __init__(
        self,
        model: type[BaseModel],
        fields: Sequence[str] | Mapping[str, str],
        placeholders: Mapping[str, str] | None = None,
        choices: Mapping[str, Mapping[Any, str]] | None = None,
        label_width: int = 86,
    ) -> None:
        """`fields` lists field names, or maps them to titles. `placeholders` describe each field's default."""
        super().__init__()
        self.editors: dict[str, Editor] = {}
        self._list_fields: set[str] = set()
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setHorizontalSpacing(6)
        self._grid.setVerticalSpacing(4)
        self._grid.setColumnMinimumWidth(0, label_width)
        self._grid.setColumnStretch(1, 1)
        placeholders = placeholders or {}
        choices = choices or {}
        for name in fields:
            title = fields[name] if isinstance(fields, Mapping) else ""
            self._add_row(name, _get_field_info(model, name), title, placeholders.get(name), choices.get(name))

    def _add_row(
        self, name: str, field: FieldInfo, title: str, placeholder: str | None, choices: Mapping[Any, str] | None
    ) -> None:
        unit_suffix = next((suffix for suffix in _UNIT_LABELS if name.endswith(f"_{suffix}")), "")
        title = title or name.removesuffix(f"_{unit_suffix}").replace("_", " ").capitalize()
        types = list(_walk_annotation(field.annotation))
        if any(get_origin(field_type) is tuple for field_type in types):
            self._list_fields.add(name)
        row = len(self.editors)
        self.editors[name] = editor = self._create_editor(field, title, placeholder, choices)
        editor.setAccessibleName(title)
        set_tooltip(editor, field.description or "")
        if isinstance(editor, QCheckBox):
            self._grid.addWidget(editor, row, 0, 1, 3)
            return

        trailing_widget: QWidget | None = None
        if Path in types:
            trailing_widget = create_button("…", lambda: self._select_file(name, title), "link", "Choose a file")
        elif unit_suffix:
            trailing_widget = create_label(_UNIT_LABELS[unit_suffix], "small")
        column_span = 2 if trailing_widget is None and isinstance(editor, ComboBox) else 1
        self._grid.addWidget(create_label(title, "muted"), row, 0)
        self._grid.addWidget(editor, row, 1, 1, column_span)
        if trailing_widget:
            self._grid.addWidget(trailing_widget, row, 2)

    def _create_editor(
        self, field: FieldInfo, title: str, placeholder: str | None, choices: Mapping[Any, str] | None
    ) -> Editor:
        types = list(_walk_annotation(field.annotation))
        default = None if field.is_required() else field.get_default(call_default_factory=True, validated_data={})
        literals = [
            value for field_type in types if get_origin(field_type) is Literal for value in get_args(field_type)
        ]
        if choices is not None or (literals and float not in types):
            none_choice = {None: placeholder or "Automatic"} if type(None) in types else {}
            literal_choices = {value: str(value).capitalize() for value in literals}
            combo_box = ComboBox()
            combo_box.set_choices(choices or none_choice | literal_choices, default)
            combo_box.currentIndexChanged.connect(self.changed)
            return combo_box
        if field.annotation is bool:
            check_box = QCheckBox(title)
            check_box.setChecked(bool(default))
            check_box.toggled.connect(self.changed)
            check_box.toggled.connect(self.editing_finished)
            return check_box
        line_edit = QLineEdit(placeholderText=format_field_value(default) if placeholder is None else placeholder)
        line_edit.textEdited.connect(self.changed)
        line_edit.editingFinished.connect(partial(line_edit.setModified, False))
        line_edit.editingFinished.connect(self.editing_finished)
        return line_edit

    def _select_file(self, name: str, title: str) -> None:
        def set_path(path: Path) -> None:
            self.set_value(name, path)
            self.changed.emit()

        open_file_dialog(self, title, set_path)

    @property
    def is_editing(self) -> bool:
        """Whether the focused row contains uncommitted text."""
        return any(
            isinstance(editor, QLineEdit) and editor.hasFocus() and editor.isModified()
            for editor in self.editors.values()
        )

    def set_row_visible(self, name: str, is_visible: bool) -> None:
        row = list(self.editors).index(name)
        for column in range(3):
            if (item := self._grid.itemAtPosition(row, column)) and (widget := item.widget()):
                widget.setVisible(is_visible)

    def set_placeholders(self, placeholders: Mapping[str, str]) -> None:
        for name, text in placeholders.items():
            if isinstance(editor := self.editors.get(name), QLineEdit):
                editor.setPlaceholderText(text)

    def get_value(self, name: str) -> Any:
        """Return a row's unvalidated value, or None if the row is empty."""
        match editor := self.editors[name]:
            case QCheckBox():
                return editor.isChecked()
            case ComboBox():
                return editor.currentData()
            case _ if name in self._list_fields:
                return re.findall(r"[^,;\s]+", editor.text()) or None
            case _:
                return editor.text().strip() or None

    def set_value(self, name: str, value: Any) -> None:
        editor = self.editors[name]
        with QSignalBlocker(editor):
            match editor:
                case QCheckBox():
                    editor.setChecked(bool(value))
                case ComboBox():
                    editor.setCurrentIndex(max(editor.findData(value), 0))
                case _:
                    editor.setText(format_field_value(value))
                    editor.setCursorPosition(0)

    def get_values(self, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the non-empty rows, merged with the fields of `base` that have no row."""
        values = {name: dict(value) if isinstance(value, dict) else value for name, value in (base or {}).items()}
        for path in self.editors:
            parent_name, _, name = path.rpartition(".")
            container = values.setdefault(parent_name, {}) if parent_name else values
            container.pop(name, None)
            if (value := self.get_value(path)) is not None:
                container[name] = value
        return values

    def set_values(self, values: Mapping[str, Any]) -> None:
        for path in self.editors:
            parent_name, _, name = path.rpartition(".")
            container = values.get(parent_name, {}) if parent_name else values
            self.set_value(path, container.get(name))
