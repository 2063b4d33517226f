"""Executes a protocol's events on a rig: deadlines, pauses, the event log and durable storage of each frame."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from tomoscope.acquisition.rig import Rig, Stopped
from tomoscope.acquisition.status import Frame, Listener, ScanOutcome, ScanProgress
from tomoscope.core.protocol import FrameEvent, Series
from tomoscope.storage.store.reader import StoredScan
from tomoscope.storage.store.writer import ScanWriter

logger = logging.getLogger(__name__)

_LATE_THRESHOLD_S = 1.0
_OPERATOR_POLL_INTERVAL_S = 0.05
_COUNTDOWN_INTERVAL_S = 0.5


class ScanRunner[RigT: Rig[Any], ProtocolT: Series](ABC):
    """Executes the events that the scan lacks, so that starting and resuming are one code path.

    `set_paused`, `mark_injected` and `log_event` are thread-safe.
    """

    def __init__(
        self, rig: RigT, protocol: ProtocolT, writer: ScanWriter, listener: Listener, point_duration_s: float
    ) -> None:
        self.rig = rig
        self.protocol = protocol
        self.scan = StoredScan(writer.path)
        self.stored_count = self.scan.frame_count
        self.dropped_count = 0
        self._writer = writer
        self._listener = listener
        self._point_duration_s = point_duration_s
        self._frames_per_point = protocol.frames_per_point
        self._event_count = protocol.event_count
        self._warnings: list[str] = []
        self._pause_requested = threading.Event()
        rig.warnings.clear()  # discards the warnings of earlier operations
        self._marks_s = {
            entry["kind"]: float(entry["time_s"])
            for entry in self.scan.read_events()
            if entry["kind"] in ("series", "injected")
        }
        # Simulated time can run ahead of wall-clock time, and stored times must be monotonic.
        elapsed_s = (datetime.now(UTC) - writer.header.created).total_seconds()
        last_times_s = [records[-1].time_s for channel in self.scan.channels if (records := self.scan.records(channel))]
        self._clock_origin = rig.clock.now() - max(elapsed_s, *last_times_s, *self._marks_s.values(), 0.0)

    @abstractmethod
    def prepare_series(self, first_event: FrameEvent) -> None:
        """Run the setup steps that precede the first pending event, before the series' clock starts."""

    @abstractmethod
    def execute_event(self, event: FrameEvent) -> None:
        """Acquire the event's frame, and pass it to `store_event_frame`."""

    def order_events(self, events: list[FrameEvent]) -> list[FrameEvent]:
        """Return the pending events of one position in the order in which to execute them."""
        return events

    def get_elapsed_s(self) -> float:
        """Return the seconds since the scan was created."""
        return self.rig.clock.now() - self._clock_origin

    def execute_scan(self) -> ScanOutcome:
        """Run until the scan is complete or stopped. Every exit switches the light off, and then closes the scan."""
        rig, is_complete = self.rig, False
        try:
            with rig.ensure_cleanup(rig.enter_idle_state):
                self._notify_listener(self._listener.started, self._writer.path, self._writer.header)
                self._update_scene_time()
                self._execute_pending_events()
            self._collect_rig_warnings()
            is_complete = True
            self._close_scan("complete")
        except Stopped:
            self._close_scan("stopped")
        except KeyboardInterrupt:
            self._close_scan("stopped")
            raise
        except BaseException as error:
            self._close_scan("failed", error=str(error) or type(error).__name__)
            raise
        finally:
            rig.update_status(paused=False, awaiting_injection=False)
        return ScanOutcome(
            path=self._writer.path,
            complete=is_complete,
            points=self.stored_count // self._frames_per_point,
            frames=self.stored_count,
            dropped=self.dropped_count,
            warnings=tuple(self._warnings),
        )

    def _execute_pending_events(self) -> None:
        stored_counts = {channel: len(self.scan.records(channel)) for channel in self.protocol.channels}
        # No event is pending if the scan was interrupted after its last frame.
        first_event = next(self.protocol.iter_pending_events(stored_counts), self.protocol.list_point_events(0)[0])
        self.prepare_series(first_event)
        if "series" not in self._marks_s:
            self._set_mark("series", self.get_elapsed_s())
        for point, events in groupby(self.protocol.iter_pending_events(stored_counts), lambda event: event.point):
            self._wait_for_point(point)
            self._execute_point(events)
            self._notify_listener(self._listener.point, point)

    def _execute_point(self, events: Iterable[FrameEvent]) -> None:
        for _, position_events in groupby(events, lambda event: event.position):
            for event in self.order_events(list(position_events)):
                self.execute_event(event)

    def _close_scan(self, outcome: str, **fields: Any) -> None:
        self._writer.close(outcome, time_s=round(self.get_elapsed_s(), 4), **fields)

    def set_paused(self, paused: bool) -> None:
        if paused:
            self._pause_requested.set()
        else:
            self._pause_requested.clear()

    def mark_injected(self, clock_time: float) -> None:
        """`clock_time` is on the rig's clock. Only the first call counts, because the deadlines depend on it."""
        if "injected" not in self._marks_s:
            self._set_mark("injected", clock_time - self._clock_origin)

    def log_event(self, kind: str, **fields: Any) -> None:
        entry = {"time_s": round(self.get_elapsed_s(), 4)} | fields
        self._writer.log_event(kind, **entry)
        self._notify_listener(self._listener.event, {"kind": kind} | entry)

    def add_warning(self, warning: str, *, write_to_log: bool = True) -> None:
        """Report `warning` once. `write_to_log` is false when the log has more specific entries for it."""
        if warning in self._warnings:
            return
        self._warnings.append(warning)
        if write_to_log:
            self.log_event("warning", warning=warning)
        else:
            entry = {"kind": "warning", "time_s": self.get_elapsed_s(), "warning": warning}
            self._notify_listener(self._listener.event, entry)

    def store_event_frame(self, frame: Frame, event: FrameEvent) -> None:
        coordinates = {name: value for name, value in asdict(event.position).items() if value is not None}
        stored_frame = self._append_frame(frame, point=event.point, **coordinates)
        self.stored_count += 1
        self._publish_frame(stored_frame)

    def store_auxiliary_frame(self, frame: Frame, **record_fields: Any) -> None:
        """Store a dark frame or a silhouette, which does not count towards the progress."""
        self._publish_frame(self._append_frame(frame, **record_fields))

    def _append_frame(self, frame: Frame, **record_fields: Any) -> Frame:
        """Sync the frame to disk, and return it with its stored record."""
        time_s = round(frame.record.time_s - self._clock_origin, 6)
        record = frame.record.model_copy(update={"time_s": time_s, **record_fields})
        self._writer.append_frame(frame.channel, frame.data, record)
        return Frame(frame.channel, frame.data, record)

    def _publish_frame(self, stored_frame: Frame) -> None:
        self._notify_listener(self._listener.frame, stored_frame)
        self._collect_rig_warnings()
        self.report_progress(self.rig.status.activity)

    def begin_step(self, activity: str) -> None:
        """Handle a pending Stop or Pause, then report `activity`."""
        self.rig.raise_if_stopped()
        if self._pause_requested.is_set():
            self.rig.enter_idle_state()
            self.log_event("paused")
            self.rig.update_status(paused=True)
            self._wait_for_operator("Paused", self._pause_requested.is_set)
            self.rig.update_status(paused=False)
            self.log_event("continued")
        self.report_progress(activity)

    def report_progress(self, activity: str, next_point_in_s: float | None = None) -> None:
        self.rig.update_status(activity=activity)
        remaining_s = self._estimate_remaining_s()
        progress = ScanProgress(self.stored_count, self._event_count, activity, remaining_s, next_point_in_s)
        self._notify_listener(self._listener.progress, progress)

    def _estimate_remaining_s(self) -> float:
        """Return the longer of the pending events' duration and the time until the last point ends on schedule."""
        elapsed_s = self.get_elapsed_s()
        pending_s = (self._event_count - self.stored_count) / self._frames_per_point * self._point_duration_s
        last_deadline = self.protocol.get_deadline(self.protocol.frames - 1)
        reference_s = self._marks_s.get("injected" if last_deadline.after_injection else "series", elapsed_s)
        scheduled_s = reference_s + last_deadline.offset_s - elapsed_s + min(self._point_duration_s, pending_s)
        return max(pending_s, scheduled_s)

    def _wait_for_point(self, point: int) -> None:
        """Wait, with the light off, until time point `point` is due."""
        rig, deadline = self.rig, self.protocol.get_deadline(point)
        if deadline.after_injection and "injected" not in self._marks_s:
            rig.enter_idle_state()
            rig.update_status(awaiting_injection=True)
            self._wait_for_operator("Waiting for the injection", lambda: "injected" not in self._marks_s)
            rig.update_status(awaiting_injection=False)
        due_s = self._marks_s["injected" if deadline.after_injection else "series"] + deadline.offset_s
        if due_s > self.get_elapsed_s():
            rig.enter_idle_state()
        reported_s = float("inf")
        while (remaining_s := due_s - self.get_elapsed_s()) > 0:
            if self._pause_requested.is_set():
                self.begin_step("Waiting")
            elif reported_s - remaining_s >= _COUNTDOWN_INTERVAL_S:
                reported_s = remaining_s
                self.report_progress(f"Waiting for time point {point + 1}", remaining_s)
            rig.raise_if_stopped()
            rig.clock.sleep_interruptibly(remaining_s, rig.stop_requested)
        self.begin_step(f"Time point {point + 1} of {self.protocol.frames}")
        if deadline.is_timed and (late_s := self.get_elapsed_s() - due_s) > _LATE_THRESHOLD_S:
            self.log_event("late", point=point, late_s=round(late_s, 3))
            self.add_warning("Some time points began late; each frame has its true time.", write_to_log=False)

    def _wait_for_operator(self, activity: str, is_waiting: Callable[[], bool]) -> None:
        """Wait in wall-clock time, even when the simulated clock skips waits."""
        self.report_progress(activity)
        while is_waiting():
            self.rig.stop_requested.wait(_OPERATOR_POLL_INTERVAL_S)
            self.rig.raise_if_stopped()

    def _set_mark(self, kind: str, time_s: float) -> None:
        self.log_event(kind, time_s=round(time_s, 4))
        self._marks_s[kind] = time_s
        self._update_scene_time()

    def is_injected_at_start(self) -> bool:
        """Return whether the simulated dye is injected when the series starts, unless an injection is marked."""
        return not self.protocol.has_injection_phase

    def _update_scene_time(self) -> None:
        if not self.rig.simulator:
            return
        elapsed_s, since_injection_s = self.get_elapsed_s(), None
        if "injected" in self._marks_s:
            since_injection_s = elapsed_s - self._marks_s["injected"]
        elif self.is_injected_at_start():
            injection_offset_s = (self._writer.header.truth or {}).get("simulation", {}).get("since_injection_s", 0.0)
            since_injection_s = (
                injection_offset_s + elapsed_s - self._marks_s["series"]
                if "series" in self._marks_s
                else injection_offset_s or None
            )
        self.rig.simulator.set_time_since_injection(since_injection_s)

    def _collect_rig_warnings(self) -> None:
        while self.rig.warnings:
            self.add_warning(self.rig.warnings.popleft())

    @staticmethod
    def _notify_listener(callback: Callable[..., None], *arguments: Any) -> None:
        try:
            callback(*arguments)
        except Exception:
            logger.exception("A listener raised an exception; the scan continues.")
