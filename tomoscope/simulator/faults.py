"""Schedules the start and end of injected faults."""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tomoscope.core.instrument.simulation import Fault
from tomoscope.drivers.clock import Clock

_PORT_OUTAGE_S = 2.0  # the typical time for a USB adapter to re-enumerate

type _FaultKey = tuple[str, str]  # (device, kind)


@dataclass
class _ActiveFault:
    end_time: float
    remaining_count: float


class FaultScheduler:
    def __init__(self, clock: Clock) -> None:
        self.step_count = 0
        self._clock = clock
        self._scheduled: list[Fault] = []
        self._active: dict[_FaultKey, _ActiveFault] = {}
        self._onset_callbacks: dict[_FaultKey, Callable[[], None]] = {}
        self._lock = threading.RLock()

    def set_onset_callback(self, device: str, kind: str, callback: Callable[[], None]) -> None:
        self._onset_callbacks[device, kind] = callback

    def schedule_faults(self, faults: Iterable[Fault]) -> None:
        """Each fault starts `fault.step` steps from now."""
        with self._lock:
            self._scheduled += [fault.copy_with(step=self.step_count + fault.step) for fault in faults]
            self._activate_due_faults()

    def clear_faults(self) -> None:
        with self._lock:
            self._scheduled.clear()
            self._active.clear()

    def count_step(self) -> None:
        """Count one move, light switch, exposure or pulse."""
        with self._lock:
            self.step_count += 1
            self._activate_due_faults()

    def is_active(self, device: str, kind: str) -> bool:
        fault = self._active.get((device, kind))
        return fault is not None and fault.remaining_count > 0 and self._clock.now() < fault.end_time

    def consume_fault(self, device: str, kind: str) -> bool:
        """Return whether the fault affects this reply or frame, and if so decrement its remaining `times`."""
        with self._lock:
            if is_active := self.is_active(device, kind):
                self._active[device, kind].remaining_count -= 1
            return is_active

    def _activate_due_faults(self) -> None:
        due_faults = [fault for fault in self._scheduled if fault.step <= self.step_count]
        self._scheduled = [fault for fault in self._scheduled if fault.step > self.step_count]
        for fault in due_faults:
            key = fault.device, fault.kind
            duration_s = fault.lasts_s or (_PORT_OUTAGE_S if fault.kind == "vanished-port" else math.inf)
            self._active[key] = _ActiveFault(self._clock.now() + duration_s, fault.times or math.inf)
            if key in self._onset_callbacks:
                self._onset_callbacks[key]()
