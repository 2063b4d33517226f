"""State shared by all pages: the rig, worker threads, messages, file dialogs and persistent settings."""

import json
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, QSettings, QStandardPaths, QUrl, Signal
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QWidget

from tomoscope.analysis.rois import Roi
from tomoscope.core.errors import ScanError
from tomoscope.core.paths.home import get_home_directory
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.gui.rig_controller import RigController
from tomoscope.gui.widgets.file_dialogs import open_file_dialog
from tomoscope.gui.widgets.message_bar import MessageBar
from tomoscope.gui.worker import Worker
from tomoscope.storage.store.reader import is_stored_scan
from tomoscope.workflows.rois import save_scan_rois


class Services(QObject):
    scan_directory_changed = Signal()
    rois_changed = Signal(Path, object)  # a scan's path and its ROIs

    def __init__(self, window: QWidget, scan_directory: Path | None, realtime: bool) -> None:
        super().__init__(window)
        self._window = window
        self.settings = QSettings(str(get_home_directory() / "window.ini"), QSettings.Format.IniFormat, self)
        self.rig = RigController(self, realtime)
        self.message_bar = MessageBar()
        self.show_message = self.message_bar.show_message
        self.interactive_worker = Worker("interactive", self)  # short jobs that the operator waits for
        self.reconstruction_worker = Worker("reconstruction", self)
        self.batch_worker = Worker("batch", self)  # exports, reports and time courses
        self.training_worker = Worker("training", self)
        self.workers = (
            self.rig.worker,
            self.interactive_worker,
            self.reconstruction_worker,
            self.batch_worker,
            self.training_worker,
        )
        for worker in self.workers:
            worker.failed.connect(self.show_message)
        self.closing_event = threading.Event()
        documents_directory = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.DocumentsLocation)
        default_directory = str(Path(documents_directory, "tomoscope"))
        self.scan_directory = Path(scan_directory or self.read_setting("folder", default_directory)).absolute()

    @property
    def is_busy(self) -> bool:
        return any(worker.is_busy for worker in self.workers)

    def read_setting(self, key: str, default: Any) -> Any:
        """Return `default` if the setting is missing, malformed or of a different type."""
        try:
            value = json.loads(str(self.settings.value(key, "")))
        except ValueError:
            return default
        return value if isinstance(value, type(default)) else default

    def write_setting(self, key: str, value: Any) -> None:
        self.settings.setValue(key, json.dumps(value))

    def set_scan_directory(self, directory: Path) -> None:
        # A file dialog lists a scan as a directory, so the operator may have selected one.
        self.scan_directory = directory.parent if is_stored_scan(directory) else directory
        self.write_setting("folder", str(self.scan_directory))
        self.scan_directory_changed.emit()

    def select_scan_directory(self) -> None:
        self.select_path("Directory for scans", self.set_scan_directory, select_directory=True)

    def update_rois(self, scan: Scan, result: Result, rois: tuple[Roi, ...]) -> None:
        """Save `rois` and notify every page, so that none overwrites them with a stale set."""
        self.interactive_worker.submit_job(partial(save_scan_rois, scan, result, rois))
        self.rois_changed.emit(scan.path, rois)

    def raise_if_closing(self, *progress: object) -> None:
        """A workflow progress callback that aborts the workflow when the window closes."""
        if self.closing_event.is_set():
            raise ScanError("The window closed before the job finished.")

    def write_output(self, description: str, write_file: Callable[[], Path]) -> None:
        """Run an export or a report in the background, and show the output path."""
        progress_message = f"Writing {description}…"

        def show_output_path(path: Path) -> None:
            self.message_bar.dismiss_message(progress_message)
            open_action = "Open", lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(path))
            self.show_message(f"Saved {path}", "info", open_action)

        def show_error(message: str) -> None:
            self.message_bar.dismiss_message(progress_message)
            self.show_message(message)

        self.show_message(progress_message, "busy")
        self.batch_worker.submit_job(write_file, show_output_path, show_error)

    def select_path(
        self,
        title: str,
        on_selected: Callable[[Path], object],
        name_filter: str = "",
        *,
        select_directory: bool = False,
        save_name: str = "",
    ) -> None:
        """Open a file dialog in the scan directory. Overwriting an existing file requires confirmation."""

        def confirm_overwrite(path: Path) -> None:
            if save_name and path.exists():
                self.show_message(f"{path} exists already.", "warning", ("Replace it", lambda: on_selected(path)))
            else:
                on_selected(path)

        open_file_dialog(
            self._window,
            title,
            confirm_overwrite,
            name_filter,
            select_directory=select_directory,
            save_name=save_name,
            start_directory=self.scan_directory,
        )
