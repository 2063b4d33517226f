"""The Micro-Manager camera driver, with support for the Andor iXon's cooling, EM gain and property order."""

import math
from contextlib import suppress

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import CameraSettings
from tomoscope.drivers.devices import Camera
from tomoscope.drivers.micromanager import CoreDevice

# On an iXon, setting any of these properties can reset the later ones.
_PROPERTY_ORDER = (
    "CCDTemperatureSetPoint", "FrameTransfer", "AD_Converter", "Output_Amplifier", "ReadoutMode", "Pre-Amp-Gain",
)  # fmt: skip
_MIN_BUFFER_MB = 64
_ANDOR_DAC_LIMITS = (255, 4095)  # on older iXons, the gain property sets a voltage, in 8 or 12 bits


class MicroManagerCamera(Camera):
    def __init__(self, device: CoreDevice, settings: CameraSettings) -> None:
        self.settings = settings
        self.identity = device.identity
        self.em_gain: int | None = None
        self._device = device
        self.has_em_register = settings.max_em_gain > 1 or device.has_property("EMSwitch")
        self._requested_exposure_ms: float | None = None
        self._actual_exposure_ms = 0.0
        self._used_exposures_ms: dict[float | None, float] = {}  # by request, as reported once a sequence started
        self._is_frame_expected = False
        self._is_andor = device.call_device("getDeviceLibrary") == "Andor"
        device.call_device("setCameraDevice")
        device.set_properties(self._collect_properties())
        self.em_gain_problem = self._find_em_gain_problem()
        self.set_em_gain(1)
        self._apply_roi()
        self.shape = (int(device.call_core("getImageHeight")), int(device.call_core("getImageWidth")))
        self._check_pixel_format()
        device.call_core("setCircularBufferMemoryFootprint", _MIN_BUFFER_MB + 4 * math.prod(self.shape) // 2**20)

    def _collect_properties(self) -> dict[str, str]:
        """Return the profile's properties and those that its other settings imply, in the order to set them."""
        device, settings = self._device, self.settings
        properties = dict(settings.properties)
        if settings.temperature_c is not None:
            key = "CCDTemperatureSetPoint" if device.has_property("CCDTemperatureSetPoint") else "CCDTemperature"
            properties[key] = str(settings.temperature_c)
        if device.has_property("PixelType") and "16bit" in device.call_device("getAllowedPropertyValues", "PixelType"):
            properties.setdefault("PixelType", "16bit")
        if self._is_andor:  # with its default software trigger armed, some models do not report their temperature
            properties.setdefault("Trigger", "Internal")
        if settings.binning > 1 or (device.has_property("Binning") and device.get_property("Binning").isdigit()):
            properties.setdefault("Binning", str(settings.binning))
        return {key: properties[key] for key in _PROPERTY_ORDER if key in properties} | properties

    def _find_em_gain_problem(self) -> str | None:
        """Return why EM gain is unusable, or None. Andor's adapter accepts and reads back the gain even then."""
        device, key = self._device, self.settings.gain_property
        if not (self._is_andor and device.has_property(key)):
            return None
        if device.has_property("Output_Amplifier") and device.get_property("Output_Amplifier") == "Conventional":
            return "its Output_Amplifier is Conventional, which has no EM gain. Use gain 1, or the other amplifier."
        if (limit := device.call_device("getPropertyUpperLimit", key)) in _ANDOR_DAC_LIMITS:
            return f"its {key} is a non-linear setting of 0 to {limit:g}, not a factor. Use gain 1."
        return None

    def _apply_roi(self) -> None:
        device, roi = self._device, self.settings.roi
        device.call_core("clearROI")
        if roi:
            device.call_core("setROI", *roi)
            if tuple(actual_roi := device.call_core("getROI")) != roi:
                raise DeviceError(device.name, f"roi was set to {list(roi)} but reads back {list(actual_roi)}.")

    def _check_pixel_format(self) -> None:
        device = self._device
        if device.call_core("getBytesPerPixel") > 2:
            raise DeviceError(device.name, "outputs colour or 32-bit pixels. Set its PixelType to 16-bit grey.")
        bit_depth = device.call_core("getImageBitDepth")
        max_count = 2**bit_depth - 1
        if self.settings.full_scale > max_count:
            raise DeviceError(device.name, f"outputs {bit_depth}-bit counts. Set full_scale to {max_count} or less.")

    def set_em_gain(self, gain: int) -> None:
        device, settings = self._device, self.settings
        if not 1 <= gain <= settings.max_em_gain:
            raise DeviceError(device.name, f"EM gain {gain} is outside 1 to max_em_gain={settings.max_em_gain}.")
        if gain > 1 and self.em_gain_problem:
            raise DeviceError(device.name, self.em_gain_problem)
        if self.has_em_register and gain != self.em_gain:
            self.em_gain = None
            has_switch = device.has_property("EMSwitch")
            if has_switch:
                device.set_property("EMSwitch", "On" if gain > 1 else "Off")
            if gain > 1 or not has_switch:
                device.set_property(settings.gain_property, gain)
        self.em_gain = gain

    def read_min_em_gain(self) -> int:
        device, key = self._device, self.settings.gain_property
        if self.has_em_register and device.call_device("hasPropertyLimits", key):
            return max(2, math.ceil(device.call_device("getPropertyLowerLimit", key)))
        return 2

    def set_exposure(self, exposure_ms: float) -> float:
        device = self._device
        if exposure_ms != self._requested_exposure_ms:
            self._requested_exposure_ms = None
            device.call_core("setExposure", float(exposure_ms))
            actual_ms = float(device.call_core("getExposure"))
            if not math.isclose(actual_ms, exposure_ms, rel_tol=0.02, abs_tol=0.05):
                raise DeviceError(device.name, f"cannot expose for {exposure_ms:g} ms; it reads back {actual_ms:g} ms.")
            if self._is_andor:  # after its TimeOut, 10 s by default, the adapter drops a sequence silently
                device.set_property("TimeOut", math.ceil(exposure_ms + 1000 * self.settings.timeout_s))
            self._requested_exposure_ms, self._actual_exposure_ms = exposure_ms, actual_ms
        return self._used_exposures_ms.get(exposure_ms, self._actual_exposure_ms)

    def read_temperature_c(self) -> float | None:
        device = self._device
        return float(device.get_property("CCDTemperature")) if device.has_property("CCDTemperature") else None

    def start_exposure(self) -> float:
        # A one-frame sequence, because snapImage can be neither polled nor interrupted.
        device = self._device
        self._stop_sequence()
        device.call_core("clearCircularBuffer")
        device.call_core("startSequenceAcquisition", 1, 0.0, True)
        self._is_frame_expected = True
        # Andor's adapter queries the camera only at sequence start. Frame transfer lengthens a short exposure.
        used_ms = self._used_exposures_ms[self._requested_exposure_ms] = float(device.call_core("getExposure"))
        return used_ms

    def poll_frame(self) -> Array | None:
        device = self._device
        if device.call_core("isBufferOverflowed"):
            raise DeviceError(device.name, "its buffer overflowed, and the frame was lost.")
        if not (self._is_frame_expected and device.call_core("getRemainingImageCount")):
            return None
        frame = np.asarray(device.call_core("popNextImage"), np.uint16)
        self._stop_sequence()
        if frame.shape != self.shape:
            raise DeviceError(device.name, f"sent a frame of {frame.shape} pixels, not {self.shape}.")
        return frame

    def abort_exposure(self) -> None:
        self._is_frame_expected = False
        if not self._is_andor:  # Andor's adapter blocks in `_stop_sequence` until the exposure ends
            self._stop_sequence()

    def is_busy(self) -> bool:
        return bool(self._device.call_core("isSequenceRunning"))

    def _stop_sequence(self) -> None:
        self._is_frame_expected = False
        if self.is_busy():
            self._device.call_core("stopSequenceAcquisition")

    def close(self) -> None:
        with suppress(DeviceError):
            self._stop_sequence()
            self.set_em_gain(1)
        self._device.close()
