"""Fixtures that operate the main window with simulated mouse and keyboard input."""

import gc
import os

import pytest
from PySide6.QtCore import QEvent, QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QApplication, QFileDialog, QLineEdit, QPushButton

from tomoscope.gui.main_window import MainWindow
from tomoscope.gui.theme import apply_theme
from tomoscope.simulator.base import Simulator
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.acquire.monitor import ScanMonitor
from tomoscope.workflows.live import Session

TIMEOUT_MS = int(os.environ.get("GUI_TEST_TIMEOUT_MS", 120_000))


class WindowDriver:
    def __init__(self, qtbot, window: MainWindow):
        self.qtbot = qtbot
        self.window = window

    @property
    def session(self) -> Session:
        return self.window.rig.session

    @property
    def simulator(self) -> Simulator:
        return self.session.simulator

    @property
    def live_scan(self) -> ScanMonitor:
        return self.window.scan_page.live_scan

    @property
    def stored_scan(self) -> StoredScan:
        return StoredScan(self.live_scan.path)

    @property
    def message_text(self) -> str:
        return "\n".join(self.window.services.message_bar.banners)

    @property
    def readiness_text(self) -> str:
        return "\n".join(text for _, text in self.window.setup_page.check_list.entries)

    @property
    def stored_frame_count(self) -> int:
        """The count that the acquisition has reported, which may lag behind the store."""
        return self.live_scan.progress.done if self.live_scan and self.live_scan.progress else 0

    def is_light_on(self) -> bool:
        return self.simulator.is_light_on()

    def is_previewing(self) -> bool:
        return self.session.is_previewing

    def inject_fault(self, fault):
        self.simulator.inject_faults([fault])

    def block_rig_thread(self):
        """Return the lock that every rig operation acquires before it starts."""
        return self.session._busy

    def wait_until(self, condition):
        try:
            self.qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)
        except self.qtbot.TimeoutError as error:
            error.add_note(f"Messages: {self.message_text!r}. Readiness: {self.readiness_text!r}.")
            raise

    def wait_until_idle(self):
        self.wait_until(lambda: not self.window.services.is_busy)

    def wait_for_scan_end(self):
        self.wait_until(lambda: not self.window.scan_page.is_running)
        self.wait_until_idle()

    def click_widget(self, widget):
        self.wait_until(lambda: widget.isVisible() and widget.isEnabled())
        self.qtbot.mouseClick(widget, Qt.MouseButton.LeftButton)

    def show_page(self, page):
        self.click_widget(self.window.page_buttons[page])

    def type_text(self, editor, text):
        editor.selectAll()
        self.qtbot.keyClick(editor, Qt.Key.Key_Delete)
        self.qtbot.keyClicks(editor, str(text))

    def fill_form(self, form, values):
        for name, text in values.items():
            self.type_text(form.editors[name], text)

    def select_choice(self, selector, text):
        self.wait_until(lambda: selector.isVisible() and selector.findText(text) >= 0)
        selector.setCurrentIndex(selector.findText(text))

    def select_file(self, path):
        (dialog,) = [dialog for dialog in self.window.findChildren(QFileDialog) if dialog.isVisible()]
        assert not dialog.isModal()
        dialog.findChild(QLineEdit, "fileNameEdit").setText(str(path))
        dialog.accept()

    def drop_file(self, path):
        mime_data = QMimeData()
        mime_data.setUrls([QUrl.fromLocalFile(path)])
        input_state = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
        self.window.dropEvent(QDropEvent(QPointF(400, 300), Qt.DropAction.CopyAction, mime_data, *input_state))

    def click_message_action(self, substring):
        banners = self.window.services.message_bar.banners
        (banner,) = [banner for text, banner in banners.items() if substring in text]
        self.click_widget(banner.findChild(QPushButton))

    def start_scan(self, frames=None, **protocol_values):
        protocol_form = self.window.setup_page.protocol_form
        self.fill_form(protocol_form.settings_form, protocol_values)
        if frames:
            self.type_text(protocol_form.phase_rows[0].frames_edit, frames)
        self.click_widget(self.window.setup_page.start_button)

    def close_window(self):
        self.window.close()
        self.wait_until(lambda: not self.window.isVisible())


@pytest.fixture
def open_window(qtbot, tmp_path):
    """A function that opens a window and returns its driver after the rig has connected."""
    apply_theme(QApplication.instance())
    drivers = []

    def create_driver(profile=None, realtime=False) -> WindowDriver:
        window = MainWindow(profile, tmp_path / "scans", realtime)
        driver = WindowDriver(qtbot, window)
        drivers.append(driver)
        with qtbot.waitActive(window, timeout=TIMEOUT_MS):
            window.show()
            window.activateWindow()
        driver.wait_until_idle()
        return driver

    gc.disable()  # as in the application: Qt objects must not be collected on a worker thread
    yield create_driver
    message_text = "".join(driver.message_text for driver in drivers)
    while drivers:
        drivers[0].close_window()
        drivers.pop(0).window.deleteLater()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    gc.collect()
    gc.enable()
    assert "unexpected" not in message_text
