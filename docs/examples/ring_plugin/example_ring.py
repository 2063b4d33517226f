"""A ring plug-in to copy. It synthesises the traces of a point at the ring's centre, where yours would call an SDK."""

import time

import numpy as np

from tomoscope.drivers.devices import Pulse


class ExampleRing:
    identity = "Example digitiser"

    def __init__(self, channels: int = 512, samples: int = 2032, rate_hz: float = 10.0) -> None:
        """Open the card. The arguments are the profile's `options`."""
        offset = (np.arange(samples) - 1086) / 2  # 40.73 mm of water, at 40 MHz
        self._traces = np.tile(-8000 * offset * np.exp(-(offset**2) / 2), (channels, 1)).astype(np.int16)
        self._period_s = 1 / rate_hz
        self._counter = 0
        self._next_pulse_time = float("inf")

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        """Empty the card's buffer, arm it, and have the laser cycle through the wavelengths."""
        self._wavelengths_nm, self._next_pulse_time = wavelengths_nm, time.monotonic()

    def read(self, timeout_s: float) -> Pulse | None:
        """Return the oldest unread pulse, or None after `timeout_s`. Blocking for longer delays a stop."""
        wait_s = max(self._next_pulse_time - time.monotonic(), 0)
        time.sleep(min(wait_s, timeout_s))
        if wait_s > timeout_s:
            return None
        self._counter += 1  # use the card's own trigger count, so that lost pulses show as gaps
        self._next_pulse_time += self._period_s
        return Pulse(self._counter, self._traces, self._wavelengths_nm[self._counter % len(self._wavelengths_nm)])

    def stop(self) -> None:
        """Disarm the card."""
        self._next_pulse_time = float("inf")

    def close(self) -> None:
        """Release the card."""
        self.stop()
