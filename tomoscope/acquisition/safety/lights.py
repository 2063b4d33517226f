"""A rig's light sources, and the only code path that switches them off."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import AnyLight
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import Light, LightState

OFF_TIMEOUT_S = 5.0  # long enough for a USB adapter to re-enumerate
_RETRY_INTERVAL_S = 0.05
_COBOLT_SWITCHING_S = 1.1  # its commands are 0.1 s apart


@dataclass(frozen=True)
class LightInfo:
    identity: str
    power_range_mw: tuple[float, float] | None


def estimate_switching_s(light: AnyLight) -> float:
    """Estimate the time that switching `light` on and off adds to its exposure."""
    return 2 * light.settle_s + (_COBOLT_SWITCHING_S if light.driver == "cobolt" else 0)


def raise_if_unconfirmed(failures: Mapping[str, str], cause: str) -> None:
    """Raise one error that has a line for each light in `failures`. `cause` precedes each light's error message."""
    if failures:
        first_name = next(iter(failures))
        lines = [f"{name}: MAY STILL BE ON: switch it off by hand. {cause} {text}" for name, text in failures.items()]
        raise DeviceError(first_name, "\n".join(lines).removeprefix(f"{first_name}: "), code="light_unconfirmed")


class LightController:
    """Thread-safe. A light is in `possibly_on` from its on command until it confirms an off command."""

    def __init__(self, settings: Mapping[str, AnyLight], connections: Connections) -> None:
        self._settings = settings
        self._connections = connections
        self._drivers: dict[str, Light] = {}
        self._timed_out: set[str] = set()
        self._lock = threading.RLock()
        self.possibly_on: set[str] = set()

    def open_light(self, name: str) -> LightInfo:
        light = self._connections.open_light(name, self._settings[name])
        self._drivers[name] = light
        return LightInfo(light.identity, light.power_range_mw)

    def switch_on(self, name: str, power_mw: float | None) -> None:
        with self._lock:
            self.possibly_on.add(name)  # first, because a command can take effect although its reply is lost
            self._drivers[name].switch_on(power_mw)

    def read_state(self, name: str) -> LightState:
        with self._lock:
            state = self._drivers[name].read_state()
            if state.on:
                self.possibly_on.add(name)
            return state

    def switch_all_off(self) -> None:
        """Switch off each light in `possibly_on`, retrying for OFF_TIMEOUT_S. Raise if one does not confirm."""
        clock = self._connections.clock
        with self._lock:
            should_retry = bool(self.possibly_on - self._timed_out)  # each light gets the full timeout only once
            deadline = clock.now() + (OFF_TIMEOUT_S if should_retry else 0)
            failures = first_failures = self._attempt_switch_off(self._send_off_command)
            while failures and clock.now() < deadline:
                clock.sleep(_RETRY_INTERVAL_S)
                failures = self._attempt_switch_off(self._send_off_command)
            for name in first_failures.keys() - failures:
                self._connections.warnings.append(f"{name}: went off late: {first_failures[name]}")
            self._timed_out = set(failures)
            raise_if_unconfirmed(failures, "The off command failed:")

    def _send_off_command(self, name: str) -> None:
        self._drivers[name].switch_off()

    def _attempt_switch_off(self, switch_off: Callable[[str], None]) -> dict[str, str]:
        """Call `switch_off` on each light in `possibly_on`, the lasers first. Return each failure's cause by name."""
        failures = {}
        for name in sorted(self.possibly_on, key=lambda name: (name == "backlight", name)):
            try:
                switch_off(name)
                self.possibly_on.discard(name)
            except Exception as error:
                failures[name] = error.problem if isinstance(error, DeviceError) else repr(error)
        return failures

    def close(self) -> None:
        with self._lock:
            try:
                self.switch_all_off()
            finally:
                self.possibly_on.clear()
                while self._drivers:
                    _, driver = self._drivers.popitem()
                    with suppress(Exception):
                        driver.close()
