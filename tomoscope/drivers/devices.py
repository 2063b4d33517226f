"""The interface of each kind of device.

Drivers raise DeviceError, read back every value that they set, and reject values out of range. Slow actions are started
and then polled, so that the caller can monitor the interlock and handle a stop request in the meantime.
"""

from dataclasses import dataclass
from typing import Protocol

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.devices import CameraSettings


class Device(Protocol):
    """The members common to all drivers."""

    identity: str  # model or serial number, stored in the scan

    def close(self) -> None:
        """Release the connection. Idempotent."""


@dataclass(frozen=True)
class LightState:
    on: bool  # emitting, or within the delay before emission
    ready: bool = True  # any warm-up or safety delay has elapsed
    interlock_closed: bool | None = None  # None if the device does not report its interlock
    fault: str | None = None
    is_starting_up: bool = False  # in a start-up sequence, which can take minutes and may wait for the key


class Light(Device, Protocol):
    """A light source. Opening its driver switches it off."""

    power_range_mw: tuple[float, float] | None  # None if the power is not adjustable

    def switch_on(self, power_mw: float | None) -> None:
        """Start emission. A `power_mw` of None keeps the current set point."""

    def switch_off(self) -> None:
        """Stop emission."""

    def read_state(self) -> LightState:
        """Query the device."""


class Stage(Device, Protocol):
    """A rotation or linear stage. Positions are in degrees or mm from the controller's zero."""

    limits: tuple[float, float] | None  # those that the controller enforces; None if it does not report them

    def is_homed(self) -> bool:
        """Whether the stage has a reference position."""

    def start_homing(self) -> None:
        """Start the search for the reference position, without blocking."""

    def start_move(self, position: float) -> None:
        """Start a move to an absolute position, without blocking."""

    def is_moving(self) -> bool:
        """Whether a move is in progress. Raises DeviceError if the move ended in a fault."""

    def read_position(self) -> float:
        """Query the current position."""

    def stop_motion(self) -> None:
        """Stop any move in progress."""


class Wheel(Device, Protocol):
    """A filter wheel. Slots are numbered from 1."""

    slot_count: int

    def select_slot(self, slot: int) -> None:
        """Move to `slot`, and block until it is reached."""

    def read_slot(self) -> int:
        """Query the current slot."""


class Camera(Device, Protocol):
    """A monochrome camera that takes one exposure at a time."""

    settings: CameraSettings
    shape: tuple[int, int]  # (rows, columns), after binning and cropping
    has_em_register: bool
    em_gain_problem: str | None  # why the camera, as configured, cannot apply a known EM gain
    em_gain: int | None  # None after a failed attempt to set it

    def set_em_gain(self, gain: int) -> None:
        """Set the EM gain; 1 disables multiplication. A new gain takes `settings.gain_settle_s` to settle."""

    def read_min_em_gain(self) -> int:
        """Query the minimum supported EM gain above 1."""

    def set_exposure(self, exposure_ms: float) -> float:
        """Set the exposure time. Return the value that the camera last used for this request, or else reads back."""

    def read_temperature_c(self) -> float | None:
        """Query the sensor temperature, or return None if it is not reported. Call only between exposures."""

    def start_exposure(self) -> float:
        """Start one exposure, without blocking. Return the exposure time that the camera uses, in ms."""

    def poll_frame(self) -> Array | None:
        """Return the uint16 frame (rows, columns), or None if it is not yet available."""

    def abort_exposure(self) -> None:
        """Discard any exposure in progress, without blocking. The camera may stay busy until the exposure's end."""

    def is_busy(self) -> bool:
        """Whether an exposure is in progress. Until it ends, the methods that set or query a value may block."""


@dataclass(frozen=True, eq=False)
class Pulse:
    """The traces of one laser pulse."""

    counter: int  # the digitiser's pulse count; a gap indicates dropped pulses
    traces: Array  # (channels, samples)
    wavelength_nm: float | None = None
    energy_mj: float | None = None
    temperature_c: float | None = None  # of the water bath
    age_s: float = 0.0  # time spent in the driver's buffer


class RingDigitiser(Device, Protocol):
    """A ring array's digitiser. Plug-ins implement this interface."""

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        """Discard earlier pulses and start buffering. A driver that tunes the laser cycles through `wavelengths_nm`."""

    def read(self, timeout_s: float) -> Pulse | None:
        """Return the oldest unread pulse, or None if none arrives within `timeout_s`."""

    def stop(self) -> None:
        """Stop buffering pulses."""
