"""Access to devices through Micro-Manager's core, and the drivers for its shutters, wheels and stages."""

import ctypes.util
import math
import os
import re
import sys
from contextlib import suppress
from typing import Any

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import (
    MicroManagerLinearStageSettings,
    MicroManagerSettings,
    MicroManagerStageSettings,
)
from tomoscope.drivers.devices import Light, LightState, Stage, Wheel
from tomoscope.drivers.transcript import Transcript


def create_compiled_core(name: str, settings: MicroManagerSettings) -> Any:
    """Return an empty pymmcore.CMMCore whose search path includes the device's adapter."""
    import pymmcore

    adapters = [settings.adapter]
    if settings.config:
        try:
            adapters = re.findall(r"(?m)^Device,[^,]*,([^,]*),", settings.config.read_text("latin-1"))
        except OSError as error:
            raise DeviceError(name, f"{settings.config} cannot be read: {error.strerror}.") from None
    if "Andor" in adapters and sys.platform == "linux" and not ctypes.util.find_library("andor"):
        # Without its library, this adapter terminates the process.
        raise DeviceError(name, "Andor's library, libandor.so, was not found. Install Andor's SDK 2.")
    adapter_directory = settings.adapter_folder or os.environ.get("MICROMANAGER_PATH")
    if not adapter_directory:
        raise DeviceError(name, "Micro-Manager was not found. Set adapter_folder in the profile to its directory.")
    if sys.platform == "win32":
        _prepend_to_path(os.path.abspath(adapter_directory))  # noqa: PTH100 - PATH holds strings
    core = pymmcore.CMMCore()
    core.enableStderrLog(False)
    core.setDeviceAdapterSearchPaths([str(adapter_directory)])
    return core


def _prepend_to_path(directory: str) -> None:
    """The core loads an adapter with plain LoadLibrary, which finds its vendor's DLLs only through PATH."""
    directories = os.environ.get("PATH", "").split(os.pathsep)
    if directory not in directories:
        os.environ["PATH"] = os.pathsep.join([directory, *directories])


class CoreDevice:
    """One device loaded in a Micro-Manager core. The core's exceptions are converted to DeviceError."""

    def __init__(self, name: str, settings: MicroManagerSettings, core: Any, transcript: Transcript) -> None:
        self.name = name
        self.label = get_device_label(name, settings)
        self.identity = f"{settings.device} ({settings.config.name if settings.config else settings.adapter})"
        self._core = core
        self._transcript = transcript
        try:
            if self.label not in core.getLoadedDevices():
                self._load_device(settings)
        except (RuntimeError, OSError, ValueError) as error:
            raise DeviceError(
                name,
                f"cannot be loaded: {_format_error(error)}. Check that it is on, that no other program holds it, "
                f"and that Micro-Manager's adapters have the same interface as this core ({core.getAPIVersionInfo()}).",
            ) from None
        self.call_core("setAutoShutter", False)  # only tomoscope may open a shutter
        self.call_core("setTimeoutMs", round(1000 * settings.timeout_s))

    def _load_device(self, settings: MicroManagerSettings) -> None:
        if settings.config is None:
            self._core.loadDevice(self.label, settings.adapter, settings.device)
            self._core.initializeDevice(self.label)
        elif len(self._core.getLoadedDevices()) == 1:  # an empty core lists only itself
            self._core.loadSystemConfiguration(str(settings.config))
        if self.label not in self._core.getLoadedDevices():
            raise DeviceError(self.name, f"{settings.config} has no device labelled '{self.label}'.")

    def call_core(self, method: str, *arguments: Any) -> Any:
        request = f"{method}({', '.join(map(repr, arguments))})" if self._transcript.is_enabled else ""
        try:
            value = getattr(self._core, method)(*arguments)
        except (RuntimeError, OSError, ValueError, LookupError) as error:
            self._transcript.record_exchange(self.name, request, error)
            raise DeviceError(self.name, f"{_format_error(error)}.") from None
        self._transcript.record_exchange(self.name, request, "" if value is None else getattr(value, "shape", value))
        return value

    def call_device(self, method: str, *arguments: Any) -> Any:
        """Call a core method whose first parameter is the device label."""
        return self.call_core(method, self.label, *arguments)

    def has_property(self, key: str) -> bool:
        return bool(self.call_device("hasProperty", key))

    def get_property(self, key: str) -> str:
        return str(self.call_device("getProperty", key))

    def set_property(self, key: str, value: object) -> None:
        """Validate `value` against the adapter's constraints, set it, and read it back."""
        if not self.has_property(key):
            raise DeviceError(self.name, f"has no property '{key}'.")
        allowed_values = list(self.call_device("getAllowedPropertyValues", key))
        if allowed_values and str(value) not in allowed_values:
            raise DeviceError(self.name, f"{key} cannot be '{value}'; it takes {', '.join(allowed_values)}.")
        if self.call_device("hasPropertyLimits", key):
            minimum = self.call_device("getPropertyLowerLimit", key)
            maximum = self.call_device("getPropertyUpperLimit", key)
            if not minimum <= _parse_number(value) <= maximum:
                raise DeviceError(self.name, f"{key} cannot be {value}; its range is {minimum:g} to {maximum:g}.")
        self.call_device("setProperty", key, str(value))
        self._verify_property(key, value)

    def _verify_property(self, key: str, expected: object) -> None:
        actual_value = self.get_property(key)
        if actual_value != str(expected) and not math.isclose(
            _parse_number(actual_value), _parse_number(expected), rel_tol=1e-3
        ):
            raise DeviceError(self.name, f"{key} was set to '{expected}' but reads back '{actual_value}'.")

    def set_properties(self, properties: dict[str, str]) -> None:
        """Set the properties in order, then verify all of them, since setting one can reset another."""
        for key, value in properties.items():
            self.set_property(key, value)
        for key, value in properties.items():
            self._verify_property(key, value)

    def close(self) -> None:
        with suppress(DeviceError):  # already unloaded
            self.call_device("unloadDevice")


def get_device_label(name: str, settings: MicroManagerSettings) -> str:
    """Return the label in the core of the profile's device `name`."""
    return settings.device if settings.config else name


def _format_error(error: Exception) -> str:
    """Return the message on one line, without a final full stop."""
    return " ".join(str(error).split()).rstrip(".")


def _parse_number(value: object) -> float:
    """Return NaN if `value` is not numeric."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


class _CoreDriver:
    def __init__(self, device: CoreDevice, settings: MicroManagerSettings) -> None:
        self._device = device
        self.identity = device.identity
        device.set_properties(settings.properties)

    def close(self) -> None:
        self._device.close()


class MicroManagerShutter(_CoreDriver, Light):
    def __init__(self, device: CoreDevice, settings: MicroManagerSettings) -> None:
        device.call_device("setShutterOpen", False)
        super().__init__(device, settings)
        self.power_range_mw = None
        self.switch_off()

    def _set_shutter(self, is_open: bool) -> None:
        self._device.call_device("setShutterOpen", is_open)
        self._device.call_device("waitForDevice")
        if self.read_state().on != is_open:
            raise DeviceError(self._device.name, f"did not {'open' if is_open else 'close'} its shutter.")

    def switch_on(self, power_mw: float | None) -> None:
        self._set_shutter(True)

    def switch_off(self) -> None:
        self._set_shutter(False)

    def read_state(self) -> LightState:
        return LightState(bool(self._device.call_device("getShutterOpen")))


class MicroManagerWheel(_CoreDriver, Wheel):
    """A state device. Slot 1 is state 0."""

    def __init__(self, device: CoreDevice, settings: MicroManagerSettings) -> None:
        super().__init__(device, settings)
        self.slot_count = int(device.call_device("getNumberOfStates"))

    def select_slot(self, slot: int) -> None:
        if not 1 <= slot <= self.slot_count:
            raise DeviceError(self._device.name, f"has {self.slot_count} slots, so there is no slot {slot}.")
        self._device.call_device("setState", slot - 1)
        self._device.call_device("waitForDevice")
        if (actual_slot := self.read_slot()) != slot:
            raise DeviceError(self._device.name, f"was sent to slot {slot} but is at slot {actual_slot}.")

    def read_slot(self) -> int:
        return int(self._device.call_device("getState")) + 1


class MicroManagerStage(_CoreDriver, Stage):
    """A one-axis stage. Micro-Manager reports neither its limits nor whether it is homed."""

    def __init__(
        self, device: CoreDevice, settings: MicroManagerStageSettings | MicroManagerLinearStageSettings
    ) -> None:
        super().__init__(device, settings)
        self.limits = None
        self._position_scale = settings.position_scale
        self._needs_homing = settings.homing
        self._is_homing = False

    def is_homed(self) -> bool:
        return not self._needs_homing

    def start_homing(self) -> None:
        self._device.call_device("home")
        self._is_homing = True

    def start_move(self, position: float) -> None:
        self._device.call_device("setPosition", float(position * self._position_scale))

    def is_moving(self) -> bool:
        is_busy = bool(self._device.call_device("deviceBusy"))
        if self._is_homing and not is_busy:
            self._is_homing = self._needs_homing = False
        return is_busy

    def read_position(self) -> float:
        return float(self._device.call_device("getPosition")) / self._position_scale

    def stop_motion(self) -> None:
        self._is_homing = False
        if self.is_moving():  # many adapters do not implement stop
            self._device.call_device("stop")
