"""Simulated Micro-Manager cores, with one device each. Method names follow pymmcore.CMMCore."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tomoscope.core.arrays import Array
from tomoscope.drivers.clock import Clock
from tomoscope.simulator.devices.emccd import SENSOR_SHAPE
from tomoscope.simulator.devices.models import LightModel, StageModel, WheelModel
from tomoscope.simulator.faults import FaultScheduler


@dataclass
class CoreProperty:
    value: str
    allowed: tuple[str, ...] = ()
    limits: tuple[float, float] | None = None
    read_only: bool = False


class SimulatedCore:
    def __init__(self, label: str) -> None:
        self._label, self._is_loaded = label, False
        self.properties: dict[str, CoreProperty] = {}

    def getAPIVersionInfo(self) -> str:
        return "simulated"

    def getLoadedDevices(self) -> list[str]:
        return [self._label] * self._is_loaded + ["Core"]

    def loadDevice(self, label: str, adapter: str, device: str) -> None:
        self._is_loaded = True

    def loadSystemConfiguration(self, path: str) -> None:
        self._is_loaded = True

    def unloadDevice(self, label: str) -> None:
        self._is_loaded = False

    def unloadAllDevices(self) -> None:
        self._is_loaded = False

    def _ignore_call(self, *arguments: object) -> None:
        """Accept a call that has no effect on the simulation."""

    initializeDevice = setAutoShutter = setTimeoutMs = setCameraDevice = setCircularBufferMemoryFootprint = _ignore_call

    def waitForDevice(self, label: str) -> None:
        return

    def hasProperty(self, label: str, key: str) -> bool:
        return key in self.properties

    def getProperty(self, label: str, key: str) -> str:
        return self.properties[key].value

    def getAllowedPropertyValues(self, label: str, key: str) -> tuple[str, ...]:
        return self.properties[key].allowed

    def hasPropertyLimits(self, label: str, key: str) -> bool:
        return self.properties[key].limits is not None

    def getPropertyLowerLimit(self, label: str, key: str) -> float:
        return (self.properties[key].limits or (0, 0))[0]

    def getPropertyUpperLimit(self, label: str, key: str) -> float:
        return (self.properties[key].limits or (0, 0))[1]

    def setProperty(self, label: str, key: str, value: str) -> None:
        entry = self.properties[key]
        is_out_of_range = entry.limits and not entry.limits[0] <= float(value) <= entry.limits[1]
        if is_out_of_range or (entry.allowed and value not in entry.allowed):
            raise RuntimeError(f'Cannot set property "{key}" to "{value}"')
        if not entry.read_only:  # the compiled core ignores such writes too
            entry.value = value


class ShutterCore(SimulatedCore):
    def __init__(self, label: str, light: LightModel) -> None:
        super().__init__(label)
        self._light = light

    def setShutterOpen(self, label: str, is_open: bool) -> None:
        self._light.set_emission(is_open)

    def getShutterOpen(self, label: str) -> bool:
        return self._light.on


class WheelCore(SimulatedCore):
    """Like Thorlabs' adapter, it is never busy, and reports the last request, or state 0 before any."""

    def __init__(self, label: str, wheel: WheelModel) -> None:
        super().__init__(label)
        self._wheel = wheel
        self._state = 0

    def getNumberOfStates(self, label: str) -> int:
        return self._wheel.SLOT_COUNT

    def setState(self, label: str, state: int) -> None:
        self._state = state
        self._wheel.select_slot(state + 1)

    def getState(self, label: str) -> int:
        return self._state


class StageCore(SimulatedCore):
    def __init__(self, label: str, stage: StageModel, position_scale: float) -> None:
        super().__init__(label)
        self._stage, self._position_scale = stage, position_scale

    def home(self, label: str) -> None:
        self._stage.start_homing()

    def setPosition(self, label: str, position: float) -> None:
        self._stage.start_move(position / self._position_scale)

    def getPosition(self, label: str) -> float:
        return self._stage.position * self._position_scale

    def deviceBusy(self, label: str) -> bool:
        return self._stage.is_moving

    def stop(self, label: str) -> None:
        self._stage.stop_motion()


_ROOM_TEMPERATURE_C = 20.0
_COOLING_TIME_CONSTANT_S = 40.0
_READOUT_S = 0.03
_GAIN_SLEW_S, _FAULTY_GAIN_SLEW_S = 2.0, 5.0
_FAULTY_EXPOSURE_EXCESS_S = 0.02
# Setting a key resets its dependent property to the default.
_DEPENDENT_PROPERTIES = {
    "AD_Converter": "ReadoutMode",
    "Output_Amplifier": "ReadoutMode",
    "ReadoutMode": "Pre-Amp-Gain",
}

type FrameCapture = Callable[[float, float, float, float], Array]  # start time, end time, EM gain, °C


class IxonCore(SimulatedCore):
    """An Andor iXon 897, with its adapter's property names and side effects."""

    def __init__(
        self, label: str, capture_frame: FrameCapture, starts_warm: bool, clock: Clock, faults: FaultScheduler
    ) -> None:
        super().__init__(label)
        self._capture_frame, self._clock, self._faults = capture_frame, clock, faults
        self._cooling_start_time = clock.now() if starts_warm else -math.inf
        self._exposure_ms, self._roi = 10.0, (0, 0, SENSOR_SHAPE[1], SENSOR_SHAPE[0])
        self._requested_exposure_ms = self._exposure_ms
        self._exposure_start_time: float | None = None  # None once the sequence's frame has been taken or dropped
        self._timeout_s = 0.0
        self._slew_start_time, self._slew_start_gain = -math.inf, 1.0
        self._has_overflowed = self._is_stalled = False
        self.properties = {
            "CCDTemperatureSetPoint": CoreProperty("-70", limits=(-100, 20)),
            "CCDTemperature": CoreProperty("20", read_only=True),
            "Gain": CoreProperty("2", limits=(2, 1000)),
            "VerticalSpeed (microseconds)": CoreProperty("1.70", ("0.30", "0.50", "0.90", "1.70", "3.30")),
            "TimeOut": CoreProperty("10000"),
        }
        for key, allowed_values in {
            "CoolerMode": ("Fan off at shutdown", "Fan on at shutdown"),
            "FanMode": ("Full", "Low", "Off"),
            "EMSwitch": ("On", "Off"),
            "Output_Amplifier": ("Electron Multiplying", "Conventional"),
            "AD_Converter": ("1. 16bit",),
            "ReadoutMode": ("17.000 MHz", "10.000 MHz", "5.000 MHz", "1.000 MHz"),
            "Pre-Amp-Gain": ("Gain 3", "Gain 2", "Gain 1"),
            "Shutter (Internal)": ("Open", "Closed", "Auto"),
            "Trigger": ("Software", "Internal", "External"),
            "FrameTransfer": ("Off", "On"),
            "Binning": ("1", "2", "4", "8"),
            "PixelType": ("16bit",),
            "BaselineClamp": ("Enabled", "Disabled"),
        }.items():
            self.properties[key] = CoreProperty(allowed_values[0], allowed_values)

    def getDeviceLibrary(self, label: str) -> str:
        return "Andor"

    @property
    def temperature_c(self) -> float:
        set_point_c = float(self.properties["CCDTemperatureSetPoint"].value)
        if self._faults.is_active("camera", "never-cools"):
            return set_point_c + 15 + 5 * math.sin(self._clock.now() / 20)
        elapsed_s = self._clock.now() - self._cooling_start_time
        return set_point_c + (_ROOM_TEMPERATURE_C - set_point_c) * math.exp(-elapsed_s / _COOLING_TIME_CONSTANT_S)

    @property
    def em_gain(self) -> int:
        """The gain that the register is set to."""
        if self.properties["EMSwitch"].value == "Off" or self.properties["Output_Amplifier"].value == "Conventional":
            return 1
        return int(self.properties["Gain"].value)

    def get_applied_gain(self, time: float) -> float:
        """Return the register's gain at a clock time. Its logarithm slews linearly, in both directions."""
        slew_s = _FAULTY_GAIN_SLEW_S if self._faults.is_active("camera", "slow-gain") else _GAIN_SLEW_S
        target_gain = self.em_gain ** (0.5 if self._faults.is_active("camera", "false-gain") else 1)
        fraction = min(max(time - self._slew_start_time, 0) / slew_s, 1)
        return float(self._slew_start_gain ** (1 - fraction) * target_gain**fraction)

    def getProperty(self, label: str, key: str) -> str:
        self._wait_for_driver_lock()
        if key != "CCDTemperature":
            return super().getProperty(label, key)
        # An armed trigger counts as acquiring. The SDK then returns an error, which the adapter ignores.
        return str(round(self.temperature_c)) if self.properties["Trigger"].value == "Internal" else "0"

    def setProperty(self, label: str, key: str, value: str) -> None:
        self._wait_for_driver_lock()
        now, previous_gain = self._clock.now(), self.em_gain
        applied_gain = self.get_applied_gain(now)
        super().setProperty(label, key, value)
        if self.em_gain != previous_gain:
            self._slew_start_time, self._slew_start_gain = now, applied_gain
        if key == "Binning":
            self.clearROI()
        elif key in _DEPENDENT_PROPERTIES:
            dependent_property = self.properties[_DEPENDENT_PROPERTIES[key]]
            dependent_property.value = dependent_property.allowed[0]

    def _get_binned_size(self) -> tuple[int, int]:
        binning = int(self.properties["Binning"].value)
        return SENSOR_SHAPE[1] // binning, SENSOR_SHAPE[0] // binning

    def clearROI(self) -> None:
        self._roi = (0, 0, *self._get_binned_size())

    def setROI(self, x: int, y: int, width: int, height: int) -> None:
        columns, rows = self._get_binned_size()
        if not (0 <= x < x + width <= columns and 0 <= y < y + height <= rows):
            raise RuntimeError(f"The ROI does not fit the sensor's {columns} x {rows} pixels")
        self._roi = (x, y, width, height)

    def getROI(self) -> tuple[int, int, int, int]:
        return self._roi

    def getImageWidth(self) -> int:
        return self._roi[2]

    def getImageHeight(self) -> int:
        return self._roi[3]

    def getBytesPerPixel(self) -> int:
        return 2

    def getImageBitDepth(self) -> int:
        return 16

    def setExposure(self, exposure_ms: float) -> None:
        self._wait_for_driver_lock()
        self._exposure_ms = self._requested_exposure_ms = max(round(exposure_ms, 2), 0.02)

    def getExposure(self) -> float:
        return self._exposure_ms

    def clearCircularBuffer(self) -> None:
        self._has_overflowed = False
        if not self.isSequenceRunning():
            self._exposure_start_time = None

    def startSequenceAcquisition(self, frames: int, interval_ms: float, stop_on_overflow: bool) -> None:
        """The adapter reads the actual exposure only here. With frame transfer, it is at least the readout time."""
        if self.isSequenceRunning():
            raise RuntimeError("The camera is busy acquiring")
        self._faults.count_step()
        has_frame_transfer = self.properties["FrameTransfer"].value == "On"
        self._exposure_ms = max(self._requested_exposure_ms, 1000 * _READOUT_S * has_frame_transfer)
        self._exposure_start_time = self._clock.now()
        self._timeout_s = float(self.properties["TimeOut"].value) / 1000
        is_too_long = self._exposure_ms / 1000 + _READOUT_S > self._timeout_s  # the adapter drops it silently
        self._is_stalled = self._faults.consume_fault("camera", "stops") or is_too_long
        self._has_overflowed = self._faults.consume_fault("camera", "overflow")

    def _get_remaining_sequence_s(self) -> float:
        if self._exposure_start_time is None:
            return 0.0
        duration_s = self._timeout_s if self._is_stalled else self._exposure_ms / 1000 + _READOUT_S
        return max(self._exposure_start_time + duration_s - self._clock.now(), 0.0)

    def _wait_for_driver_lock(self) -> None:
        """The adapter's sequence thread holds the lock until its frame arrives or its TimeOut elapses."""
        while remaining_s := self._get_remaining_sequence_s():
            self._clock.sleep(remaining_s)

    def stopSequenceAcquisition(self) -> None:
        self._wait_for_driver_lock()

    def isSequenceRunning(self) -> bool:
        return self._get_remaining_sequence_s() > 0

    def isBufferOverflowed(self) -> bool:
        return self._has_overflowed

    def getRemainingImageCount(self) -> int:
        is_lost = self._exposure_start_time is None or self._is_stalled or self._has_overflowed
        return int(not (is_lost or self.isSequenceRunning()))

    def popNextImage(self) -> Array:
        if self._exposure_start_time is None or not self.getRemainingImageCount():
            raise IndexError("Circular buffer is empty")
        start_time, self._exposure_start_time = self._exposure_start_time, None
        end_time = start_time + self._exposure_ms / 1000
        if self._faults.is_active("camera", "false-exposure"):
            end_time += _FAULTY_EXPOSURE_EXCESS_S
        frame = self._capture_frame(start_time, end_time, self.get_applied_gain(start_time), self.temperature_c)
        self._faults.count_step()
        return frame
