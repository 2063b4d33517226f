"""Converts termination signals to a stop request."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextmanager
def handle_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on Ctrl-C, SIGTERM or a closed terminal. A second signal also raises KeyboardInterrupt."""
    signal_count = 0

    def handle_signal(signal_number: int, frame: object) -> None:
        nonlocal signal_count
        signal_count += 1
        threading.Thread(target=stop).start()  # the interrupted code may hold a lock that `stop` needs
        if signal_count > 1:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number
        for signal_number in _STOP_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
