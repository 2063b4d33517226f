"""The window's connection to the rig."""

import time
from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject, QTimer, Signal

from tomoscope.acquisition.rig import Stopped
from tomoscope.acquisition.status import RigStatus
from tomoscope.core.instrument.profile import Profile
from tomoscope.gui.worker import Worker
from tomoscope.reconstruction.registry import list_methods
from tomoscope.workflows.live import Session

_POLL_INTERVAL_MS = 50


class RigController(QObject):
    """Runs rig operations on one worker thread. Stopping never waits for that thread or any other."""

    status_polled = Signal()
    connection_changed = Signal()  # the profile or the session
    stopped = Signal()

    def __init__(self, parent: QObject, realtime: bool) -> None:
        super().__init__(parent)
        self._realtime = realtime
        self.worker = Worker("rig", self)
        self.profile: Profile | None = None
        self.session: Session | None = None
        self.status: RigStatus | None = None
        self.connection_error = ""
        self.is_connecting = False
        self._worker_session: Session | None = None  # unlike `session`, also set while connecting or disconnecting
        self._stop_count = 0
        self._injection_time: float | None = None  # monotonic seconds; preserved across sessions
        self._poll_timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._poll_timer.timeout.connect(self._poll_status)
        self._poll_timer.start()

    @property
    def is_idle(self) -> bool:
        """Whether the rig is connected and has no operation in progress."""
        return self.session is not None and not self.worker.is_busy

    def connect_rig(self, profile: Profile, on_connected: Callable[[], object] | None = None) -> None:
        def open_session() -> Session:
            self._close_session()
            # Importing torch holds the GIL for a long time, so it must happen before any light can be on.
            for method in list_methods(profile.modality):
                method.load_function()
            self._worker_session = Session(profile, realtime=self._realtime)
            if self._injection_time is not None:
                self._worker_session.mark_injected(time.monotonic() - self._injection_time)
            return self._worker_session

        def finish_connecting(session: Session | None, error_message: str = "") -> None:
            self.session = session
            self.profile = session.profile if session else profile
            self.connection_error = error_message
            self.is_connecting = False
            self.connection_changed.emit()
            if error_message:
                self.worker.failed.emit(f"{profile.name} did not connect.\n{error_message}")
            elif on_connected:
                self.worker.post_callback(on_connected)

        self.stop_operation()
        self.session = None
        self.profile = profile
        self.connection_error = ""
        self.is_connecting = True
        self.connection_changed.emit()
        self.worker.submit_job(open_session, finish_connecting, partial(finish_connecting, None), key="connection")

    def run_operation[T](
        self,
        activity: str,
        operation: Callable[[Session], T],
        on_success: Callable[[T], object] | None = None,
        on_abort: Callable[[str | None], object] | None = None,
    ) -> None:
        """Queue `operation`. `on_abort` receives the error message, or None after a stop, even one while queued."""
        session = self.session
        stop_count_at_submission = self._stop_count
        assert session is not None, "run_operation requires a connected rig"

        def run_unless_stopped() -> tuple[T] | None:
            try:
                with session.reserve_rig(activity):
                    return (operation(session),) if self._stop_count == stop_count_at_submission else None
            except Stopped:
                return None

        def dispatch_outcome(outcome: tuple[T] | None) -> None:
            if outcome is None:
                if on_abort:
                    on_abort(None)
            elif on_success:
                on_success(outcome[0])

        self.worker.submit_job(run_unless_stopped, dispatch_outcome, on_abort)

    def stop_session(self) -> None:
        """Switch the light off and abort the current operation. Thread-safe, and emits no signal."""
        self._stop_count += 1
        if session := self._worker_session:
            session.stop()

    def stop_operation(self) -> None:
        self.stop_session()
        self.stopped.emit()

    def disconnect_rig(self, on_error: Callable[[str], object]) -> None:
        self.stop_operation()
        self.session = None
        self.is_connecting = False
        self.worker.cancel_jobs("connection")
        self.worker.submit_job(self._close_session, on_error=on_error)

    def _close_session(self) -> None:
        if session := self._worker_session:
            elapsed_s = session.injected_ago_s
            self._injection_time = None if elapsed_s is None else time.monotonic() - elapsed_s
            try:
                session.close()
            finally:
                self._worker_session = None

    def _poll_status(self) -> None:
        session = self._worker_session
        self.status = session.status() if session else None
        self.status_polled.emit()
