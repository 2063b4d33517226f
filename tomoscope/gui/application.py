"""Process-level setup: Qt initialisation, signal handling, uncaught exceptions and garbage collection."""

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from PySide6.QtCore import QMessageLogContext, QObject, QTimer, QtMsgType, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from tomoscope.core.errors import InputError
from tomoscope.gui.main_window import MainWindow
from tomoscope.gui.text import format_error
from tomoscope.gui.theme import apply_theme
from tomoscope.gui.viewer.volume_view import is_opengl_available
from tomoscope.workflows.acquire.planning import resolve_profile
from tomoscope.workflows.acquire.signals import handle_stop_signals

_GC_INTERVAL_MS = 200
_FULL_GC_PERIOD = 50  # timer ticks between full collections
_THREAD_SWITCH_INTERVAL_S = 0.001


def create_application() -> QApplication:
    """Create the QApplication. If the display cannot be opened, exit with a message instead of Qt's abort."""
    qt_messages: list[str] = []

    def handle_qt_message(message_type: QtMsgType, context: QMessageLogContext, message: str) -> None:
        qt_messages.append(message.splitlines()[0].rstrip(". ") if message else "")
        if message_type == QtMsgType.QtFatalMsg:
            error_message = f"Error: Qt failed to initialise: no display is available ({qt_messages[0]})."
            print(error_message, file=sys.stderr, flush=True)
            os._exit(InputError.exit_status)

    previous_handler = qInstallMessageHandler(handle_qt_message)
    application = QApplication.instance() or QApplication(["tomoscope"])
    qInstallMessageHandler(previous_handler)
    assert isinstance(application, QApplication)
    apply_theme(application)
    return application


class GarbageCollector(QObject):
    """Runs garbage collection on the event loop only, because Qt objects must not be destroyed on other threads.

    All live objects are frozen when a rig connects: a full collection that traversed the libraries would take 0.2 s.
    """

    def __init__(self, window: MainWindow) -> None:
        super().__init__(window)
        self._tick_count = 0
        gc.disable()
        self._rig = window.rig
        self._rig.connection_changed.connect(self._refreeze_objects)
        timer = QTimer(self, interval=_GC_INTERVAL_MS)
        timer.timeout.connect(self._collect_garbage)
        timer.start()

    def _refreeze_objects(self) -> None:
        """Free the previous session's frozen objects. No light is on yet, so the pause is safe."""
        if self._rig.session:
            gc.unfreeze()
            gc.collect()
            gc.freeze()

    def _collect_garbage(self) -> None:
        self._tick_count += 1
        generation = 1 if self._tick_count % _FULL_GC_PERIOD else 2
        gc.collect(generation)


def open_window(profile: str | Path | None, scan_directory: Path | None, realtime: bool = True) -> MainWindow:
    """Show the main window, and configure the interpreter for a responsive event loop."""
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_S)  # each Qt call may have to reacquire the GIL from a busy thread
    window = MainWindow(profile, scan_directory, realtime)
    GarbageCollector(window)

    def handle_exception(error_type: type[BaseException], error: BaseException, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):  # a second signal; the first one switched the light off
            QApplication.exit(1)
        else:
            window.services.show_message(format_error(error))

    sys.excepthook = handle_exception
    window.show()
    QTimer.singleShot(0, is_opengl_available)  # loads the OpenGL driver before the first image
    return window


def run_application(paths: Sequence[Path], profile: str | None, scan_directory: Path | None, realtime: bool) -> None:
    if profile is not None:
        resolve_profile(profile)  # an invalid explicit profile is a command-line error
    application = create_application()
    window = open_window(profile, scan_directory, realtime)
    window.open_paths(paths)

    def request_shutdown() -> None:
        window.rig.stop_session()
        window.rig.worker.post_callback(window.close)

    with handle_stop_signals(request_shutdown):
        application.exec()
