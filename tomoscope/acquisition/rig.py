"""The base class of an open instrument: connection, status, waiting, and switching the light off on every exit."""

import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from tomoscope.acquisition.safety.lights import LightController, LightInfo
from tomoscope.acquisition.safety.locks import lock_devices
from tomoscope.acquisition.safety.watchdog import WatchdogLightController
from tomoscope.acquisition.stages import StageAxis, validate_height
from tomoscope.acquisition.status import DeviceStatus, RigStatus
from tomoscope.core.errors import DeviceError, ScanError, TomoscopeError
from tomoscope.core.instrument.devices import AnyLinearStage, AnyStage
from tomoscope.core.instrument.profile import FmtProfile, PatProfile
from tomoscope.core.protocol import Protocol
from tomoscope.drivers.connections import Connections, SimulatedConnections
from tomoscope.drivers.devices import Device, LightState

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.01
INTERLOCK_INTERVAL_S = 0.1  # between interlock readings while a light is on
_LIGHT_START_TIMEOUT_S = 8.0  # the safety delay of an OBIS is 5 s
_START_UP_TIMEOUT_S = 300.0


class Stopped(ScanError):
    """The operator pressed Stop."""

    def __init__(self, problem: str = "Stopped.") -> None:
        super().__init__(problem, code="stopped")


class ConnectionFailed(ScanError):
    """One or more devices failed to open. `faults` has the error of each."""

    def __init__(self, faults: list[DeviceError]) -> None:
        super().__init__("\n".join(map(str, faults)), code="connection_failed")
        self.args = (faults,)  # pickle passes these to the constructor
        self.faults = faults


@dataclass
class DeviceHandle[DriverT: Device]:
    """One device other than a light. `driver` is None until it opens, and after the rig closes."""

    name: str
    open_driver: Callable[[], DriverT]
    refresh_status: Callable[[], object]
    driver: DriverT | None = None

    def get_driver(self) -> DriverT:
        if self.driver is None:
            raise DeviceError(self.name, "is not connected.")
        return self.driver


class Rig[ProfileT: (FmtProfile, PatProfile)](ABC):
    """Use it from one thread at a time. Only `request_stop` and `status` are thread-safe."""

    def __init__(self, profile: ProfileT, connections: Connections) -> None:
        self.profile: ProfileT = profile
        self.connections = connections
        self.simulator = connections if isinstance(connections, SimulatedConnections) else None
        self.clock = self.connections.clock
        self.warnings = self.connections.warnings
        self.stop_requested = threading.Event()
        self.light_info: dict[str, LightInfo] = {}
        self.lights = LightController(profile.lights, self.connections)
        self._handles: list[DeviceHandle[Any]] = []
        self._status = RigStatus(profile.simulated)
        self._status_lock = threading.RLock()
        self._switch_lock = threading.RLock()
        self._device_locks = ExitStack()
        self._active_light: str | None = None
        self._light_check_started_at = self._light_check_ended_at = 0.0
        self._lights_settle_at = 0.0  # clock time at which the last switch-off has settled
        self._axes: list[StageAxis] = []
        self.height_axis: StageAxis | None = None
        if profile.linear_stage:
            self.height_axis = self._add_axis("linear_stage", profile.linear_stage, "height_mm")

    @abstractmethod
    def _list_idle_steps(self) -> list[Callable[[], None]]:
        """Return the steps that follow switching the light off, after each operation and before a wait in a scan."""

    def _add_device[DriverT: Device](
        self, name: str, open_driver: Callable[[], DriverT], refresh_status: Callable[[], object]
    ) -> DeviceHandle[DriverT]:
        """Register a device for `connect_devices`, `refresh_devices` and `close`."""
        handle = DeviceHandle(name, open_driver, refresh_status)
        self._handles.append(handle)
        return handle

    def _add_axis(self, name: str, settings: AnyStage | AnyLinearStage, status_field: str) -> StageAxis:
        """Register a stage, whose coordinate is reported as `status_field` of the rig's status."""
        handle = self._add_device(name, lambda: self.connections.open_stage(settings), lambda: axis.refresh_status())
        axis: StageAxis = StageAxis(
            self, handle, settings.motion, lambda value: self.update_status(**{status_field: value})
        )
        self._axes.append(axis)
        return axis

    def list_axis_targets(self, protocol: Protocol) -> dict[StageAxis, list[float]]:
        """Return the coordinates that `protocol` visits on each axis that it moves, starting with the first."""
        return {self.height_axis: [*protocol.heights_mm]} if self.height_axis and protocol.heights_mm else {}

    def find_limit_faults(self, protocol: Protocol) -> list[str]:
        """Return a message for each setting outside the limits that the connected devices reported."""
        targets = self.list_axis_targets(protocol)
        return [fault for axis, coordinates in targets.items() for fault in axis.find_limit_faults(coordinates)]

    def move_to_height(self, height_mm: float) -> None:
        """Move the linear stage with the light off, and verify its position. Do nothing if it is already there."""
        validate_height(self.profile, height_mm)
        assert self.height_axis is not None
        if self.height_axis.coordinate != height_mm:
            self.end_step()
            self.wait_until_dark()
            self.height_axis.move_to(height_mm)

    def connect_devices(self) -> list[DeviceError]:
        """Open every device, lights first, and return the errors of those that failed."""
        profile = self.profile
        if not self.connections.is_in_process:
            self._device_locks = lock_devices(profile)
            if profile.lights:
                self.lights = WatchdogLightController(profile.lights, self.connections, profile.watchdog_s)
            if self.simulator and profile.simulation:  # a served simulator still has its previous client's scene
                self.simulator.load_sample(profile.sample, profile.simulation.dump_scene_fields())
                self.simulator.inject_faults(profile.simulation.faults)
        faults: list[DeviceError] = []
        for name in profile.lights:
            with self._record_fault(name, faults):
                self.light_info[name] = self.lights.open_light(name)
                self.set_device_status(name, "ready", identity=self.light_info[name].identity)
        for handle in self._handles:
            with self._record_fault(handle.name, faults):
                handle.driver = handle.open_driver()
                self.set_device_status(handle.name, "ready", identity=handle.driver.identity)
        self.refresh_devices()
        return faults

    def refresh_devices(self) -> None:
        """Read the status of every open device while the rig is idle. A light that is on is switched off."""
        for name in list(self.light_info):
            with self._record_fault(name):
                if self.read_light_state(name).on or name in self.lights.possibly_on:
                    self.switch_lights_off()
        for handle in self._handles:
            if handle.driver is not None:
                with self._record_fault(handle.name):
                    handle.refresh_status()

    @contextmanager
    def _record_fault(self, name: str, faults: list[DeviceError] | None = None) -> Iterator[None]:
        """Catch a DeviceError, make it the status of device `name`, and append it to `faults`."""
        try:
            yield
        except DeviceError as error:
            self.set_device_status(name, error.problem, ok=False)
            if faults is not None:
                faults.append(error)

    @property
    def status(self) -> RigStatus:
        return replace(self._status, light_on=bool(self.lights.possibly_on))

    @property
    def identities(self) -> dict[str, str]:
        """The identity string that each connected device reports."""
        return {name: device.identity for name, device in self._status.devices.items() if device.identity}

    def update_status(self, **fields: Any) -> None:
        with self._status_lock:
            self._status = replace(self._status, **fields)

    def set_device_status(
        self, name: str, text: str, *, ok: bool = True, identity: str = "", light_on: bool = False
    ) -> None:
        with self._status_lock:
            previous_status = self._status.devices.get(name)
            status = DeviceStatus(ok, text, identity or (previous_status.identity if previous_status else ""), light_on)
            if status != previous_status:
                self.update_status(devices={**self._status.devices, name: status})

    def request_stop(self) -> None:
        """End the current operation. A separate thread switches the light off, even if the operation is blocked."""

        def switch_off() -> None:
            with self._switch_lock, suppress(DeviceError):  # the acquisition thread retries, and reports a failure
                if self.stop_requested.is_set():
                    self.lights.switch_all_off()

        self.stop_requested.set()
        threading.Thread(target=switch_off, name="stop").start()

    def raise_if_stopped(self) -> None:
        """Raise Stopped if a stop was requested."""
        if self.stop_requested.is_set():
            raise Stopped

    def wait_until[ValueT](
        self,
        poll: Callable[[], ValueT | None],
        timeout_s: float,
        timeout_error: DeviceError,
        interval_s: float = POLL_INTERVAL_S,
    ) -> ValueT:
        """Return the first value of `poll` that is neither None nor False. Stop and the active light are checked."""
        deadline = self.clock.now() + timeout_s
        while True:
            self.raise_if_stopped()
            is_overdue = self.clock.now() > deadline  # before polling, so that a stall of this thread is no timeout
            if (value := poll()) is not None and value is not False:
                return value
            self.check_active_light()
            if is_overdue:
                raise timeout_error
            self.clock.sleep_interruptibly(interval_s, self.stop_requested)

    def sleep_until(self, deadline: float) -> None:
        """Sleep until the clock reaches `deadline`, polling for a stop request and the active light's state."""
        while (remaining_s := deadline - self.clock.now()) > 0:
            self.raise_if_stopped()
            self.check_active_light()
            interval_s = min(remaining_s, INTERLOCK_INTERVAL_S) if self._active_light else remaining_s
            self.clock.sleep_interruptibly(interval_s, self.stop_requested)

    def wait_until_dark(self) -> None:
        """Wait for the `settle_s` of the lights that were last switched off."""
        self.sleep_until(self._lights_settle_at)

    def switch_light_on(self, name: str, power_mw: float | None) -> None:
        """Switch on light `name`, and wait until it emits and has settled."""

        def poll_state() -> LightState | None:
            state = self._require_usable_light(name)
            return state if state.is_starting_up or (state.on and state.ready) else None

        self._require_usable_light(name)
        with self._switch_lock:
            self.raise_if_stopped()
            self.lights.switch_on(name, power_mw)
        timeout_error = DeviceError(
            name, f"did not emit within {_LIGHT_START_TIMEOUT_S:g} s. Check its key, and let it warm up."
        )
        if self.wait_until(poll_state, _LIGHT_START_TIMEOUT_S, timeout_error, interval_s=0.05).is_starting_up:
            self._wait_for_start_up(name)
        self._active_light = name
        self._light_check_started_at = self._light_check_ended_at = self.clock.now()
        self.sleep_until(self.clock.now() + self.profile.lights[name].settle_s)

    def _wait_for_start_up(self, name: str) -> None:
        hint = "If it waits for its key, turn the key off and on."
        logger.warning("%s: is starting up. %s", name, hint)
        activity = self.status.activity
        self.update_status(activity=f"The {name} is starting up. {hint}")
        timeout_error = DeviceError(name, f"did not finish its start-up in {_START_UP_TIMEOUT_S:g} s. {hint}")
        self.wait_until(
            lambda: not self._require_usable_light(name).is_starting_up, _START_UP_TIMEOUT_S, timeout_error, 0.2
        )
        self.raise_if_stopped()  # Stop also ends the start-up
        self.update_status(activity=activity)

    def check_active_light(self, max_age_s: float = math.inf) -> None:
        """Raise if the active light is off or faulty.

        It is read if the latest reading began `max_age_s` ago or ended INTERLOCK_INTERVAL_S ago. Each state query is
        also the watchdog's heartbeat: none for `watchdog_s` switches the light off.
        """
        now = self.clock.now()
        is_due = (
            now - self._light_check_started_at >= max_age_s or now - self._light_check_ended_at >= INTERLOCK_INTERVAL_S
        )
        if self._active_light and is_due:
            state = self._require_usable_light(self._active_light)
            self.raise_if_stopped()  # Stop also switches the light off, and is not a fault
            if not state.on:
                raise DeviceError(self._active_light, "switched off unexpectedly. Check its interlock, key and power.")
            self._light_check_started_at, self._light_check_ended_at = now, self.clock.now()

    def switch_lights_off(self) -> None:
        self._active_light = None
        active_light_names = set(self.lights.possibly_on)
        self.lights.switch_all_off()
        for name in active_light_names:
            self._lights_settle_at = max(self._lights_settle_at, self.clock.now() + self.profile.lights[name].settle_s)
            if self._status.devices[name].ok:
                self.set_device_status(name, "off")

    def read_light_state(self, name: str) -> LightState:
        state = self.lights.read_state(name)
        if name == "laser":
            self.update_status(interlock_closed=state.interlock_closed)
        if state.interlock_closed is False:
            self.set_device_status(name, "its interlock is open. Close the enclosure.", ok=False)
        elif state.fault:
            self.set_device_status(name, f"{state.fault}.", ok=False)
        else:
            self.set_device_status(name, "on" if state.on else "off", light_on=state.on)
        return state

    def _require_usable_light(self, name: str) -> LightState:
        state = self.read_light_state(name)
        if not (status := self._status.devices[name]).ok:
            raise DeviceError(
                name, status.text, code="interlock_open" if state.interlock_closed is False else "general"
            )
        return state

    def end_step(self) -> None:
        """Switch the light off between two steps of one operation."""
        self.switch_lights_off()

    def enter_idle_state(self) -> None:
        """Switch the light off first, then run the idle steps. A step that fails does not skip the others."""
        try:
            self.switch_lights_off()
        finally:
            for step in self._list_all_idle_steps():
                with suppress(Exception):
                    step()

    def _list_all_idle_steps(self) -> list[Callable[[], None]]:
        return [*(axis.halt_motion for axis in self._axes), *self._list_idle_steps()]

    @contextmanager
    def ensure_cleanup(self, cleanup: Callable[[], None]) -> Iterator[None]:
        """Call `cleanup` on every exit. If both the body and `cleanup` fail, the error reports both."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, DeviceError) and error.device in self._status.devices:
                self.set_device_status(error.device, error.problem, ok=False)
            try:
                cleanup()
            except DeviceError as cleanup_error:
                if not (isinstance(error, TomoscopeError) and error.code == "light_unconfirmed"):
                    raise _combine_errors(error, cleanup_error) from error
            raise
        cleanup()

    def close(self) -> None:
        """Release every device. It is idempotent, and raises only if a light does not confirm that it is off."""
        try:
            self.lights.close()
        finally:
            self.light_info.clear()
            self._close_devices()
            self._device_locks.close()

    def _close_devices(self) -> None:
        """Close everything but the lights. A step that fails does not skip the others."""
        close_steps: list[Callable[[], None]] = [
            handle.driver.close for handle in self._handles if handle.driver is not None
        ]
        for step in [*self._list_all_idle_steps(), *close_steps, self.connections.close]:
            with suppress(Exception):
                step()
        for handle in self._handles:
            handle.driver = None


def _combine_errors(error: BaseException, cleanup_error: DeviceError) -> ScanError:
    """Combine both messages under `cleanup_error.code`, because an unconfirmed switch-off has the higher priority."""
    if isinstance(error, ScanError) and not isinstance(error, Stopped):
        return ScanError(f"{error}\n{cleanup_error}", code=cleanup_error.code)
    return cleanup_error
