"""A record of the exchanges with each device, for bug reports."""

from collections import deque
from typing import NamedTuple

from tomoscope.drivers.clock import Clock

_MAX_EXCHANGES = 200_000
_MAX_TEXT_LENGTH = 200


class Exchange(NamedTuple):
    time_s: float
    device: str
    request: str
    reply: str  # empty if none was expected or received


class Transcript:
    """It records nothing until `is_enabled` is set."""

    def __init__(self, clock: Clock) -> None:
        self.is_enabled = False
        self.exchanges: deque[Exchange] = deque(maxlen=_MAX_EXCHANGES)
        self._clock = clock

    def record_exchange(self, device: str, request: str, reply: object = "") -> None:
        if self.is_enabled:
            self.exchanges.append(Exchange(self._clock.now(), device, request, str(reply)[:_MAX_TEXT_LENGTH]))
