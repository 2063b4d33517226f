"""The main window: the top bar, the pages and the navigation between them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QByteArray, QEvent, QObject, QSize, Qt, QTimer
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QKeyEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import QApplication, QButtonGroup, QStackedWidget, QToolButton, QWidget

from tomoscope.core.errors import TomoscopeError
from tomoscope.core.sample import Sample
from tomoscope.gui import theme
from tomoscope.gui.pages.calibration import CalibrationPage
from tomoscope.gui.pages.library import LibraryPage
from tomoscope.gui.pages.qc import QcPage
from tomoscope.gui.pages.results import ResultsPage
from tomoscope.gui.pages.scan import ScanPage
from tomoscope.gui.pages.setup import SetupPage
from tomoscope.gui.pages.training import TrainingPage
from tomoscope.gui.services import Services
from tomoscope.gui.study.page import SCANS_VIEW, StudyPage
from tomoscope.gui.text import format_error
from tomoscope.gui.theme import set_style_role
from tomoscope.gui.top_bar import TopBar
from tomoscope.gui.widgets.file_dialogs import YAML_FILTER, close_file_dialogs
from tomoscope.gui.widgets.layouts import (
    DEFAULT_SPACING,
    STRETCH,
    RatioSplitter,
    create_column,
    create_frame,
    create_row,
)
from tomoscope.storage.importers.registry import needs_layout
from tomoscope.storage.listing import ScanSummary, find_imported_scan, is_study
from tomoscope.storage.store.reader import is_stored_scan
from tomoscope.workflows.acquire.planning import load_resume_profile
from tomoscope.workflows.browsing import ensure_stored_scan
from tomoscope.workflows.study.design import PLAN_FILE_NAME

_CLOSE_POLL_INTERVAL_MS = 30
_DEFAULT_SIZE = QSize(1366, 768)


class MainWindow(QWidget):
    def __init__(
        self, profile: str | Path | None = None, scan_directory: Path | None = None, realtime: bool = True
    ) -> None:
        """`profile` defaults to the last one used. `realtime` applies to simulated rigs."""
        super().__init__(windowTitle="tomoscope", acceptDrops=True)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)  # a click on the background commits the row being edited
        self.services = services = Services(self, scan_directory, realtime)
        self.rig = services.rig
        self.top_bar = TopBar(services, self.stop_operation)
        self.page_stack = QStackedWidget()
        self.setup_page = SetupPage(services)
        self.scan_page = ScanPage(services)
        self.results_page = ResultsPage(services)
        self.study_page = StudyPage(services)
        self.library_page = LibraryPage(services)
        self.calibration_page = CalibrationPage(services)
        self.qc_page = QcPage(services)
        self.training_page = TrainingPage(services)
        self.page_buttons: dict[QWidget, QToolButton] = {}
        self._page_button_group = QButtonGroup(self)
        self._pending_scan_path: Path | None = None  # a finished scan, opened when the results page is next shown
        self._is_ready_to_close = False
        self._has_disconnect_error = False
        self._build_layout()
        self._connect_signals()
        self._restore_layout()
        self.show_page(self.setup_page)
        self.top_bar.connect_profile(profile or services.read_setting("profile", "") or None)

    def _add_page(self, page: QWidget, icon_name: str, title: str) -> QToolButton:
        """Add `page` to the stack, and return its navigation button."""
        button = self.page_buttons[page] = set_style_role(QToolButton(), "page")
        button.setText(title)
        button.setCheckable(True)
        button.setIconSize(QSize(24, 24))
        button.setIcon(theme.create_icon(icon_name))
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
        button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        button.setFixedWidth(66)
        button.setShortcut(QKeySequence(f"Ctrl+{len(self.page_buttons)}"))
        button.clicked.connect(lambda: self.show_page(page))
        self._page_button_group.addButton(button)
        self.page_stack.addWidget(page)
        return button

    def _build_layout(self) -> None:
        sidebar = create_column(
            self._add_page(self.setup_page, "setup", "Set up"),
            self._add_page(self.scan_page, "scan", "Scan"),
            self._add_page(self.results_page, "results", "Results"),
            self._add_page(self.study_page, "study", "Study"),
            self._add_page(self.library_page, "library", "Browse"),
            STRETCH,
            self._add_page(self.qc_page, "qc", "Daily QC"),
            self._add_page(self.calibration_page, "calibrate", "Calibrate"),
            self._add_page(self.training_page, "train", "Train"),
            spacing=4,
            margin=6,
        )
        content = create_column(
            self.services.message_bar, self.page_stack, expand=self.page_stack, spacing=8, margin=DEFAULT_SPACING
        )
        body = create_row(create_frame(sidebar, "sidebar"), content, expand=content, spacing=0)
        self.setLayout(create_column(self.top_bar, body, expand=body, spacing=0))

    def _connect_signals(self) -> None:
        QShortcut(
            QKeySequence(Qt.Key.Key_Escape), self, self.stop_operation, context=Qt.ShortcutContext.ApplicationShortcut
        )
        QShortcut(QKeySequence(QKeySequence.StandardKey.Open), self, self.library_page.open_file_button.click)
        self.rig.status_polled.connect(self._install_popup_filter)
        self.setup_page.scan_requested.connect(self.scan_page.start_scan)
        self.setup_page.scan_requested.connect(lambda: self.show_page(self.scan_page))
        self.setup_page.library_requested.connect(lambda: self.show_page(self.library_page))
        self.scan_page.setup_requested.connect(lambda: self.show_page(self.setup_page))
        self.scan_page.results_requested.connect(self._show_results)
        self.scan_page.progress_changed.connect(self._show_scan_progress)
        self.scan_page.scan_stored.connect(self._handle_stored_scan)
        self.results_page.library_requested.connect(lambda: self.show_page(self.library_page))
        self.setup_page.study_requested.connect(self._show_study_scans)
        self.scan_page.study_requested.connect(self._show_study_scans)
        self.study_page.setup_requested.connect(self._set_up_scan)
        self.study_page.open_requested.connect(self._show_results)
        self.study_page.scan_edited.connect(self._invalidate_results)
        self.library_page.open_requested.connect(self.open_path)
        self.library_page.resume_requested.connect(self._confirm_resume)
        self.library_page.reuse_requested.connect(self._load_protocol)

    def show_page(self, page: QWidget) -> None:
        self.page_buttons[page].setChecked(True)
        self.page_stack.setCurrentWidget(page)
        if page is self.results_page and self._pending_scan_path:
            self._show_results(self._pending_scan_path)

    def _show_scan_progress(self, percentage: str) -> None:
        self.page_buttons[self.scan_page].setText(f"Scan {percentage}".strip())

    def stop_operation(self) -> None:
        self.rig.stop_operation()
        close_file_dialogs(self)

    def _install_popup_filter(self) -> None:
        """Catch Esc in an open popup, which blocks the shortcut. An application-wide filter would slow every event."""
        if popup := QApplication.activePopupWidget() or QApplication.activeModalWidget():
            (popup.focusWidget() or popup).installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent) and event.key() == Qt.Key.Key_Escape:
            self.rig.stop_operation()
        return False

    def open_paths(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self.open_path(path.absolute())

    def open_path(self, path: Path, layout_path: Path | None = None, *, reuse_import: bool = True) -> None:
        """Open a scan, a recording, a directory of scans or a protocol file.

        With `reuse_import`, a recording that was imported before opens its existing scan.
        """
        services = self.services
        if path.name == PLAN_FILE_NAME:
            path = path.parent
        elif path.suffix.lower() in (".yaml", ".yml"):
            self._load_protocol(path)
            return

        def import_path() -> Callable[[], None]:
            """Run on the worker thread, and return the continuation for the event loop."""
            if (has_plan := (path / PLAN_FILE_NAME).is_file()) or is_study(path):
                return partial(self._show_study, path, has_plan)
            may_reuse = reuse_import and not is_stored_scan(path)
            if may_reuse and (existing_path := find_imported_scan(path, services.scan_directory)):
                return partial(self._show_existing_scan, path, existing_path)
            if layout_path is None and needs_layout(path):
                return partial(self._request_layout, path)
            scan_path = ensure_stored_scan(path, services.scan_directory, layout_path, services.raise_if_closing)
            return partial(self._show_imported_scan, path, scan_path)

        services.reconstruction_worker.submit_job(import_path, lambda continuation: continuation())

    def _show_study(self, directory: Path, has_plan: bool) -> None:
        self.services.set_scan_directory(directory)
        self.show_page(self.study_page if has_plan else self.library_page)

    def _show_study_scans(self) -> None:
        self.study_page.show_view(SCANS_VIEW)
        self.show_page(self.study_page)

    def _set_up_scan(self, sample: Sample) -> None:
        self.setup_page.sample_form.set_design(sample)
        self.show_page(self.setup_page)

    def _invalidate_results(self) -> None:
        """Mark the open scan for reloading, because a correction can change its name, dose or baseline."""
        if self._pending_scan_path is None and (overview := self.results_page.overview):
            self._pending_scan_path = overview.scan.path

    def _request_layout(self, path: Path) -> None:
        import_with_layout = partial(self.open_path, path, reuse_import=False)
        select_layout = partial(
            self.services.select_path, f"The layout of {path.name}", import_with_layout, YAML_FILTER
        )
        self.services.show_message(
            f"{path.name} does not say how it was recorded.", "warning", ("Choose its layout…", select_layout)
        )

    def _show_existing_scan(self, source_path: Path, scan_path: Path) -> None:
        self.services.show_message(
            f"{source_path.name} was imported before, so its scan, {scan_path.name}, is open.",
            "info",
            ("Import it again", partial(self.open_path, source_path, reuse_import=False)),
        )
        self._show_results(scan_path)

    def _show_imported_scan(self, source_path: Path, scan_path: Path) -> None:
        if scan_path != source_path:
            message = f"{source_path.name} is unchanged. Its copy, {scan_path.name}, stores the results and ROIs."
            self.services.show_message(message, "info")
        self._show_results(scan_path)

    def _show_results(self, scan_path: Path) -> None:
        self._pending_scan_path = None
        self.results_page.open_scan(scan_path)
        self.show_page(self.results_page)

    def _handle_stored_scan(self, scan_path: Path) -> None:
        self.library_page.reload_scans()
        self.study_page.reload_study()
        if self.page_stack.currentWidget() is not self.results_page:
            self._pending_scan_path = scan_path
        elif self.results_page.is_showing(scan_path):  # it was opened during the acquisition
            self.results_page.open_scan(scan_path)

    def _load_protocol(self, source: Path) -> None:
        self.setup_page.load_protocol(source)
        self.show_page(self.setup_page)

    def _confirm_resume(self, scan_summary: ScanSummary) -> None:
        assert scan_summary.header is not None
        profile_name = scan_summary.header.instrument
        animal_name = getattr(scan_summary.header.sample, "animal", "") or "the sample"

        def resume_scan() -> None:
            self.scan_page.resume_scan(scan_summary.path)
            self.show_page(self.scan_page)

        def connect_and_resume() -> None:
            is_same_rig = self.rig.profile is not None and self.rig.profile.name == profile_name
            if is_same_rig or self.rig.worker.is_busy:  # on a busy rig, `resume_scan` shows a warning
                resume_scan()
                return
            try:
                self.rig.connect_rig(load_resume_profile(scan_summary.path), resume_scan)
            except TomoscopeError as error:
                self.services.show_message(format_error(error))

        prompt = f"Resume {scan_summary.path.stem} on {profile_name} only if {animal_name} has not moved since."
        self.services.show_message(prompt, "warning", ("It has not moved: resume", connect_and_resume))

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(any(url.isLocalFile() for url in event.mimeData().urls()))

    def dropEvent(self, event: QDropEvent) -> None:
        self.open_paths([Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()])
        event.acceptProposedAction()

    def _restore_layout(self) -> None:
        self.resize(self.screen().availableSize().boundedTo(_DEFAULT_SIZE))
        geometry_hex = self.services.read_setting("layout/window", "")
        self.restoreGeometry(QByteArray.fromHex(geometry_hex.encode()))
        for splitter in self.findChildren(RatioSplitter):
            key = f"layout/{splitter.objectName()}"
            splitter.set_fraction(self.services.read_setting(key, splitter.fraction))
            splitter.fraction_changed.connect(partial(self.services.write_setting, key))

    def _save_layout(self) -> None:
        self.services.write_setting("layout/window", bytes(self.saveGeometry().data()).hex())
        self.services.settings.sync()

    def closeEvent(self, event: QCloseEvent) -> None:
        """Switch the light off immediately, but close only after pending writes finish and the rig is released."""
        event.setAccepted(self._is_ready_to_close)
        if self._is_ready_to_close:
            for worker in self.services.workers:
                worker.stop_thread()
        elif not self.services.closing_event.is_set():
            self.services.closing_event.set()
            self.stop_operation()
            self._save_layout()
            self.page_stack.setEnabled(False)
            self.rig.disconnect_rig(self._handle_disconnect_error)
            self._close_when_idle()

    def _handle_disconnect_error(self, message: str) -> None:
        """Keep the window open until the operator acknowledges `message`, because a light may still be on."""
        self._has_disconnect_error = True
        self.services.show_message(message, "error", ("Close anyway", self.close))

    def _close_when_idle(self) -> None:
        if self.services.is_busy:
            self.setWindowTitle("tomoscope: finishing, and then closing…")
            QTimer.singleShot(_CLOSE_POLL_INTERVAL_MS, self, self._close_when_idle)
            return
        self._is_ready_to_close = True
        if not self._has_disconnect_error:
            self.close()
