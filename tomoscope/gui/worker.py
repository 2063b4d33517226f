"""Background job queues that run slow jobs outside the event loop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from PySide6.QtCore import QObject, Qt, Signal

from tomoscope.gui.text import format_error


@dataclass(eq=False)
class _Job:
    function: Callable[[], Any]
    on_success: Callable[[Any], object] | None
    on_error: Callable[[str], object] | None
    key: str | None
    is_cancelled: bool = False
    has_started: bool = False


class Worker(QObject):
    """One thread that runs jobs in submission order and calls their callbacks on the event loop."""

    failed = Signal(str)
    busy_changed = Signal(bool)
    _callback_posted = Signal(object)

    def __init__(self, name: str, parent: QObject) -> None:
        super().__init__(parent)
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._pending_jobs: list[_Job] = []
        self._callback_posted.connect(self._invoke_callback, Qt.ConnectionType.QueuedConnection)
        self._thread = threading.Thread(target=self._process_jobs, name=f"window-{name}", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_jobs)

    def submit_job[T](
        self,
        function: Callable[[], T],
        on_success: Callable[[T], object] | None = None,
        on_error: Callable[[str], object] | None = None,
        *,
        key: str | None = None,
        cancel_running: bool = True,
    ) -> None:
        """Run `function` and pass its value to `on_success`, or the error message to `on_error` (default: `failed`).

        A job cancels earlier jobs with the same `key`: they are skipped, or their values are discarded. With
        `cancel_running=False`, a job that has started still reports, so that images update during a slider drag.
        """
        if key is not None:
            for earlier_job in self._pending_jobs:
                if earlier_job.key == key and (cancel_running or not earlier_job.has_started):
                    earlier_job.is_cancelled = True
        job = _Job(function, on_success, on_error, key)
        self._pending_jobs.append(job)
        self._queue.put(job)
        if len(self._pending_jobs) == 1:
            self.busy_changed.emit(True)

    def cancel_jobs(self, *keys: str) -> None:
        for job in self._pending_jobs:
            if job.key in keys:
                job.is_cancelled = True

    def post_callback(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Schedule `callback(*arguments)` on the event loop. Thread-safe."""
        self._callback_posted.emit(lambda: callback(*arguments))

    def stop_thread(self) -> None:
        """End the thread after the queued jobs have run."""
        self._queue.put(None)

    def _invoke_callback(self, callback: Callable[[], object]) -> None:
        callback()

    def _process_jobs(self) -> None:
        while job := self._queue.get():
            job.has_started = True
            try:
                # No local variable holds the value: it would stay in memory until the next job.
                self.post_callback(self._finish_job, job, job.on_success, None if job.is_cancelled else job.function())
            except Exception as error:
                self.post_callback(self._finish_job, job, job.on_error or self.failed.emit, format_error(error))

    def _finish_job(self, job: _Job, callback: Callable[[Any], object] | None, value: Any) -> None:
        self._pending_jobs.remove(job)
        try:
            if callback and not job.is_cancelled:
                callback(value)
        finally:
            if not self._pending_jobs:
                self.busy_changed.emit(False)
