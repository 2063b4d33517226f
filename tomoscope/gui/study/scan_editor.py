"""Corrections to one scan's study design, its exclusion, and the log of both."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QWidget

from tomoscope.gui.forms.design_form import DesignForm
from tomoscope.gui.services import Services
from tomoscope.gui.study.grid import StudyCell
from tomoscope.gui.widgets.controls import ComboBox, create_button, create_line_edit
from tomoscope.gui.widgets.labels import create_heading, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import STRETCH, create_column, create_row, create_scroll_area
from tomoscope.gui.widgets.status import StatusEntry, StatusList
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.study.corrections import edit_scan, exclude_scan
from tomoscope.workflows.study.design import ScanDesign
from tomoscope.workflows.summary import build_edit_rows

_ANIMAL_FIELDS = ("study", "animal", "group")


def _load_log(scan_path: Path) -> list[StatusEntry]:
    """Return the scan's corrections, newest first."""
    return [("idle", f"{label}: {text}") for label, text in reversed(build_edit_rows(StoredScan(scan_path)))]


class ScanEditor(QWidget):
    open_requested = Signal(Path)
    setup_requested = Signal(object)  # the StudyCell
    scan_edited = Signal()

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._cell: StudyCell | None = None
        self.design: ScanDesign | None = None
        self._initial_values: dict[str, Any] = {}

        self.scan_selector = ComboBox()
        self.scan_selector.setAccessibleName("Scan")
        self.state_label = create_label(role="strong", wrap=True)
        self.form = DesignForm()
        self.all_scans_box = QCheckBox("Also for this animal's other scans")
        set_tooltip(self.all_scans_box, "Applies a new study, animal or group to every scan in this row")
        self.reason_edit = create_line_edit("Reason", placeholder="Reason (required to exclude)")
        self.save_button = create_button("Save corrections", self._save_corrections)
        self.exclude_button = create_button("Exclude", self._toggle_exclusion)
        self.log_list = StatusList()
        self.repeat_button = create_button("Scan again", lambda: self.setup_requested.emit(self._cell))
        self.open_button = create_button("Open", self._request_open, "primary")
        details = create_scroll_area(
            create_column(
                self.state_label,
                self.form,
                self.all_scans_box,
                self.reason_edit,
                create_row(self.save_button, self.exclude_button, spacing=6),
                create_heading("Log"),
                self.log_list,
                STRETCH,
                spacing=6,
            )
        )
        buttons = create_row(self.repeat_button, self.open_button, expand=self.open_button)
        self.setLayout(create_column(self.scan_selector, details, buttons, expand=details, spacing=8))
        self.scan_selector.currentIndexChanged.connect(self._show_selected_scan)
        self.form.changed.connect(self._update_controls)

    def set_cell(self, cell: StudyCell | None) -> None:
        """Keep the current scan selected if `cell` contains it, and otherwise select the cell's newest scan."""
        self._cell = cell
        scans = cell.scans if cell else ()
        paths = [scan.path for scan in scans]
        index = paths.index(self.design.path) if self.design and self.design.path in paths else len(paths) - 1
        self.scan_selector.set_choices({index: path.stem for index, path in enumerate(paths)}, index)
        self._show_selected_scan()

    def _show_selected_scan(self) -> None:
        design = self._cell.scans[self.scan_selector.currentIndex()] if self._cell and self._cell.scans else None
        previous_design, self.design = self.design, design
        if design is None:
            return
        if design != previous_design:  # a reload must not discard text that is being typed
            self.form.set_values(dict(design.sample))
            self._initial_values = self._read_values()
            self.reason_edit.clear()
            self.all_scans_box.setChecked(False)
            self.log_list.set_entries(())
        state = "" if design.outcome == "complete" else f"Not complete: {design.outcome}"
        self.state_label.setText(f"Excluded: {design.exclusion_reason}" if design.exclusion_reason else state)
        self.state_label.setVisible(bool(self.state_label.text()))
        self.exclude_button.setText("Include again" if design.exclusion_reason else "Exclude")
        self._update_controls()
        self._services.interactive_worker.submit_job(
            partial(_load_log, design.path),
            lambda entries: self.log_list.set_entries(entries or [("idle", "No corrections.")]),
            key="edit log",
        )

    def _request_open(self) -> None:
        if self.design:
            self.open_requested.emit(self.design.path)

    def _read_values(self) -> dict[str, Any]:
        return {name: self.form.get_value(name) for name in self.form.editors}

    def _get_changes(self) -> dict[str, Any]:
        return {name: value for name, value in self._read_values().items() if value != self._initial_values[name]}

    def _list_other_scans(self) -> list[Path]:
        assert self._cell is not None
        return [scan.path for scans in self._cell.animal.cells.values() for scan in scans if scan != self.design]

    def _update_controls(self) -> None:
        changes = self._get_changes()
        self.save_button.setEnabled(bool(changes))
        self.all_scans_box.setEnabled(bool(changes.keys() & _ANIMAL_FIELDS and self._list_other_scans()))

    def _save_corrections(self) -> None:
        assert self.design is not None
        changes = self._get_changes()
        changes_by_path = {self.design.path: changes}
        if self.all_scans_box.isChecked():
            animal_changes = {name: value for name, value in changes.items() if name in _ANIMAL_FIELDS}
            changes_by_path |= dict.fromkeys(self._list_other_scans(), animal_changes)
        reason = self.reason_edit.text().strip()
        self._submit_edit(
            lambda: [edit_scan(path, reason=reason, **fields) for path, fields in changes_by_path.items()]
        )

    def _toggle_exclusion(self) -> None:
        assert self.design is not None
        reason = self.reason_edit.text().strip()
        if self.design.exclusion_reason:
            self._submit_edit(partial(edit_scan, self.design.path, reason=reason, excluded=""))
        else:
            self._submit_edit(partial(exclude_scan, self.design.path, reason))

    def _submit_edit(self, apply_edit: Callable[[], object]) -> None:
        def show_error(message: str) -> None:
            self._services.show_message(message)
            self.scan_edited.emit()  # some of an animal's scans may have been edited

        self._services.interactive_worker.submit_job(apply_edit, lambda _: self.scan_edited.emit(), show_error)
