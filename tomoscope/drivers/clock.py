"""The time source of drivers and simulated devices."""

import threading
import time

_MAX_BLOCKING_WAIT_S = 0.1  # Event.wait blocks signal handlers on Windows


class Clock:
    def now(self) -> float:
        """Monotonic time in seconds, from an arbitrary origin."""
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))

    def sleep_interruptibly(self, seconds: float, interrupt: threading.Event) -> None:
        """Sleep for at most `seconds`, or until `interrupt` is set. It may return early, so call it in a loop."""
        interrupt.wait(min(max(seconds, 0), _MAX_BLOCKING_WAIT_S))


class VirtualClock(Clock):
    """Virtual time: sleeping advances the clock and returns immediately."""

    def __init__(self) -> None:
        self._time_s = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._time_s

    def sleep(self, seconds: float) -> None:
        with self._lock:
            self._time_s += max(seconds, 1e-6)

    def sleep_interruptibly(self, seconds: float, interrupt: threading.Event) -> None:
        if not interrupt.is_set():
            self.sleep(seconds)
