"""The replay and plug-in drivers for ring digitisers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import PluginSettings, ReplaySettings
from tomoscope.core.scan import Scan
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.devices import Pulse, RingDigitiser

PLUGIN_GROUP = "tomoscope.rings"


class ReplayRing(RingDigitiser):
    """Replays a recording's pulses in a loop, at `settings.rate_hz`."""

    def __init__(self, settings: ReplaySettings, recording: Scan, clock: Clock) -> None:
        self._records = recording.records("sinogram")
        if not self._records:
            raise DeviceError("ring", f"{settings.recording} holds no photoacoustic frames to replay.")
        self.identity = f"replay of {settings.recording.name}"
        self._recording = recording
        self._clock = clock
        self._period_s = 1 / settings.rate_hz
        self._wavelengths_nm = recording.header.wavelengths_nm
        self._counter = 0
        self._next_pulse_time = 0.0

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        self._next_pulse_time = self._clock.now()

    def read(self, timeout_s: float) -> Pulse | None:
        wait_s = self._next_pulse_time - self._clock.now()
        self._clock.sleep(min(wait_s, timeout_s))
        if wait_s > timeout_s:
            return None
        frame_index, wavelength_index = divmod(self._counter, len(self._wavelengths_nm) or 1)
        frame_index %= len(self._records)
        record = self._records[frame_index]
        self._counter += 1
        self._next_pulse_time += self._period_s
        return Pulse(
            self._counter,
            self._recording.read("sinogram", frame_index)[wavelength_index],
            self._wavelengths_nm[wavelength_index] if self._wavelengths_nm else None,
            record.pulse_energy_mj[wavelength_index] if record.pulse_energy_mj else None,
            record.temperature_c,
        )

    def stop(self) -> None:
        self._next_pulse_time = math.inf

    def close(self) -> None:
        self.stop()


class PluginRing(RingDigitiser):
    """Wraps a Ring from another package, and converts its exceptions to DeviceError."""

    def __init__(self, settings: PluginSettings) -> None:
        self._name = settings.plugin
        plugins = entry_points(group=PLUGIN_GROUP)
        if self._name not in plugins.names:
            names = ", ".join(sorted(plugins.names)) or "none"
            raise DeviceError("ring", f"there is no plug-in '{self._name}' (installed: {names}). Install its package.")
        with self._convert_errors():
            self._ring: RingDigitiser = plugins[self._name].load()(**settings.options)
        self.identity = str(getattr(self._ring, "identity", self._name))
        self._is_closed = False

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:
            raise DeviceError("ring", f"the plug-in '{self._name}' failed: {error!r}.") from error

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        with self._convert_errors():
            self._ring.start(wavelengths_nm)

    def read(self, timeout_s: float) -> Pulse | None:
        with self._convert_errors():
            return self._ring.read(timeout_s)

    def stop(self) -> None:
        with self._convert_errors():
            self._ring.stop()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with self._convert_errors():
                self._ring.close()
