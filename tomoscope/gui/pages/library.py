"""The library page: search stored scans, and open one, resume it or reuse its protocol."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QImage, QPixmap, QShowEvent
from PySide6.QtWidgets import QPushButton, QWidget

from tomoscope.core.errors import TomoscopeError
from tomoscope.gui import theme
from tomoscope.gui.services import Services
from tomoscope.gui.theme import set_style_role
from tomoscope.gui.widgets.controls import create_button, create_line_edit
from tomoscope.gui.widgets.labels import ElidedLabel, create_label
from tomoscope.gui.widgets.layouts import STRETCH, create_card, create_column, create_row, create_scroll_area
from tomoscope.gui.widgets.status import StatusList
from tomoscope.gui.widgets.table import TextTable
from tomoscope.storage.listing import ScanSummary, list_scans
from tomoscope.storage.results import iterate_newest_results
from tomoscope.storage.store.reader import StoredScan, is_stored_scan
from tomoscope.workflows.rois import load_rois
from tomoscope.workflows.summary import list_warnings

_HEADERS = ("State", "Date", "Study", "Animal", "Group", "Time point", "Kind", "Frames", "Name")
_OUTCOME_COLORS = {"complete": theme.SUCCESS, "writing": theme.ACCENT, "failed": theme.ERROR, "unreadable": theme.ERROR}
_RESUMABLE_OUTCOMES = ("stopped", "failed", "interrupted")
_THUMBNAIL_WIDTH = 266


class _ScanPreview(NamedTuple):
    thumbnail: QImage
    warnings: Sequence[str] = ()


def _format_scan_row(entry: ScanSummary) -> list[str]:
    if (header := entry.header) is None:
        return [entry.outcome, *[""] * (len(_HEADERS) - 2), entry.path.stem]
    frame_count = f"{entry.frame_count:,}"
    if entry.outcome != "complete" and header.planned_frame_count:
        frame_count += f" of {header.planned_frame_count:,}"
    fields = entry.to_dict()
    return [
        "excluded" if entry.exclusion_reason else entry.outcome,
        f"{header.created.astimezone():%Y-%m-%d %H:%M}",
        *(fields.get(name, "") for name in ("study", "animal", "group", "timepoint")),
        header.modality.upper() + (", simulated" if header.simulated else ""),
        frame_count,
        entry.path.stem,
    ]


def _load_scan_preview(entry: ScanSummary) -> _ScanPreview:
    """Load the newest result's thumbnail and the scan's warnings."""
    if entry.problem:
        return _ScanPreview(QImage(), [entry.problem])
    if not is_stored_scan(entry.path):
        return _ScanPreview(QImage(), ["Opening this recording imports it into a new scan."])
    thumbnail = QImage()
    with suppress(TomoscopeError):
        newest_result = next(iterate_newest_results(entry.path), None)
        if newest_result and newest_result.preview:
            thumbnail = QImage(newest_result.preview).scaledToWidth(
                _THUMBNAIL_WIDTH, Qt.TransformationMode.SmoothTransformation
            )
    return _ScanPreview(thumbnail, list_warnings(StoredScan(entry.path)))


class LibraryPage(QWidget):
    open_requested = Signal(Path)
    resume_requested = Signal(object)  # the scan's listing entry
    reuse_requested = Signal(Path)

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._entries: list[ScanSummary] = []
        self.visible_entries: list[ScanSummary] = []  # filtered by the search text

        self.directory_label = ElidedLabel("muted", Qt.TextElideMode.ElideMiddle)
        self.search_edit = create_line_edit("Search", placeholder="Search", width=180)
        self.table = TextTable()
        self.name_label = create_label(role="strong", wrap=True)
        self.thumbnail_label = create_label()
        self.warning_list = StatusList()
        self.open_button = self._create_entry_button(
            "Open", lambda entry: self.open_requested.emit(entry.path), "primary"
        )
        self.resume_button = self._create_entry_button("Resume scan", self.resume_requested.emit, "primary")
        self.reuse_button = self._create_entry_button(
            "Reuse its protocol", lambda entry: self.reuse_requested.emit(entry.path)
        )
        self.study_button = create_button(
            "Study report", self._write_study_report, tooltip="Measures every scan here with the selected scan's ROIs"
        )
        self.open_file_button = create_button(
            "Open a file…", lambda: services.select_path("Open a recording", self.open_requested.emit)
        )
        self._build_layout()

        self.search_edit.textChanged.connect(self._apply_filter)
        self.table.row_selected.connect(self._show_selected_entry)
        self.table.cellActivated.connect(lambda: self.open_button.click())
        services.scan_directory_changed.connect(self.reload_scans)
        self._show_selected_entry()

    def _build_layout(self) -> None:
        titles = create_column(create_label("Scans", "title"), self.directory_label, spacing=1)
        directory_button = create_button("Directory…", self._services.select_scan_directory)
        header = create_row(
            titles, self.search_edit, directory_button, self.open_file_button, self.study_button, expand=titles
        )
        details = create_scroll_area(create_column(self.name_label, self.thumbnail_label, self.warning_list, STRETCH))
        sidebar = create_card(
            details, self.reuse_button, self.open_button, self.resume_button, expand=details, width=300
        )
        table_card = create_card(self.table)
        body = create_row(table_card, sidebar, expand=table_card)
        self.setLayout(create_column(header, body, expand=body, spacing=8))

    @property
    def selected_entry(self) -> ScanSummary | None:
        index = self.table.selected_row
        return self.visible_entries[index] if 0 <= index < len(self.visible_entries) else None

    def _create_entry_button(self, text: str, on_click: Callable[[ScanSummary], object], role: str = "") -> QPushButton:
        """Create a button that passes the selected entry, if there is one, to `on_click`."""
        return create_button(text, lambda: self.selected_entry and on_click(self.selected_entry), role)

    def showEvent(self, event: QShowEvent) -> None:
        self.reload_scans()

    def reload_scans(self) -> None:
        directory = self._services.scan_directory
        self.directory_label.setText(str(directory))
        if self.isVisible():
            self._services.interactive_worker.submit_job(
                lambda: list_scans(directory, include_recordings=True) if directory.is_dir() else [],
                self._set_entries,
                key="scans",
            )

    def _set_entries(self, entries: list[ScanSummary]) -> None:
        self._entries = entries
        self.study_button.setEnabled(bool(entries))
        self._apply_filter()

    def _apply_filter(self) -> None:
        previous_path = self.selected_entry.path if self.selected_entry else None
        search_terms = self.search_edit.text().casefold().split()
        self.visible_entries = []
        rows = []
        for entry in self._entries:
            cells = _format_scan_row(entry)
            row_text = " ".join(cells).casefold()
            if all(term in row_text for term in search_terms):
                self.visible_entries.append(entry)
                rows.append(cells)
        if self._entries:
            self.table.placeholder = "No scan matches."
        else:
            self.table.placeholder = "This directory has no scans yet. Take one, or drop a recording on this window."
        colors = [_OUTCOME_COLORS.get(state, theme.WARNING) for state, *_ in rows]
        self.table.set_rows(_HEADERS, rows, colors)
        paths = [entry.path for entry in self.visible_entries]
        self.table.selectRow(paths.index(previous_path) if previous_path in paths else 0)
        self._show_selected_entry()

    def _show_selected_entry(self) -> None:
        entry = self.selected_entry
        header = entry.header if entry else None
        has_protocol = bool(header and header.protocol)
        is_resumable = has_protocol and entry is not None and entry.outcome in _RESUMABLE_OUTCOMES
        self.name_label.setText(entry.path.stem if entry else "")
        set_style_role(self.open_button, "" if is_resumable else "primary").setEnabled(header is not None)
        self.resume_button.setVisible(is_resumable)
        self.reuse_button.setEnabled(has_protocol)
        self._show_preview(_ScanPreview(QImage()))  # clears the previous scan's thumbnail
        self._services.interactive_worker.cancel_jobs("preview")
        if entry:
            self._services.interactive_worker.submit_job(
                partial(_load_scan_preview, entry), self._show_preview, key="preview"
            )

    def _show_preview(self, preview: _ScanPreview) -> None:
        self.thumbnail_label.setPixmap(QPixmap.fromImage(preview.thumbnail))
        self.warning_list.set_entries(("warning", text) for text in preview.warnings)

    def _write_study_report(self) -> None:
        directory = self._services.scan_directory
        entry = self.selected_entry

        def write_report() -> Path:
            from tomoscope.workflows.study.report import run_study

            rois = load_rois(entry.path) if entry and is_stored_scan(entry.path) else ()
            return run_study(directory, rois=rois or None, progress=self._services.raise_if_closing).report

        self._services.write_output("the study report", write_report)
