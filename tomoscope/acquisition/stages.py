"""A stage's axis in a rig: limits, homing, verified moves and their durations."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from tomoscope.acquisition.safety.lights import estimate_switching_s
from tomoscope.core.errors import DeviceError, InputError
from tomoscope.core.instrument.devices import Motion
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.protocol import Protocol
from tomoscope.drivers.devices import Stage

if TYPE_CHECKING:
    from tomoscope.acquisition.rig import DeviceHandle, Rig

_POLL_INTERVAL_S = 0.03
_TYPICAL_HOMING_SLOWDOWN = 2  # controllers search for home at a separate, lower speed
_MAX_HOMING_SLOWDOWN = 10


def validate_height(profile: Profile, height_mm: float) -> None:
    """Raise InputError for a height that the profile's linear stage cannot reach."""
    if profile.linear_stage is None:
        raise InputError(f"The rig '{profile.name}' has no linear_stage, so it cannot move to {height_mm:g} mm.")
    min_mm, max_mm = profile.linear_stage.limits_mm
    if not min_mm <= height_mm <= max_mm:
        raise InputError(
            f"The linear stage cannot reach a height of {height_mm:g} mm: its limits are {min_mm:g} to {max_mm:g} mm."
        )


def estimate_height_moves_s(profile: Profile, protocol: Protocol) -> float:
    """Estimate one time point's calls of `Rig.move_to_height`: each height, and in a series the first again."""
    if profile.linear_stage is None:
        return 0.0
    heights_mm, motion = protocol.heights_mm, profile.linear_stage.motion
    switching_s = estimate_switching_s(profile.laser) if profile.laser else 0.0
    route_mm = (*heights_mm, *heights_mm[:1]) if protocol.frames > 1 else heights_mm
    return sum(motion.estimate_move_s(end - start) + switching_s for start, end in pairwise(route_mm) if end != start)


class StageAxis:
    """One stage, in its coordinate. A move is started and then finished, so that other waits can overlap it."""

    def __init__(
        self, rig: Rig[Any], handle: DeviceHandle[Stage], motion: Motion, on_arrival: Callable[[float], None]
    ) -> None:
        self.name = handle.name
        self.motion = motion
        self.coordinate: float | None = None  # None until it is read, and from the start of a move to its end
        self._rig = rig
        self._handle = handle
        self._on_arrival = on_arrival
        self._target: float | None = None
        self._timeout_s = 0.0
        self._activity = ""  # empty unless this process has started a motion
        self._is_known_stationary = False

    @property
    def driver(self) -> Stage:
        return self._handle.get_driver()

    @property
    def _max_travel(self) -> float:
        """The maximum distance to the home position."""
        min_coordinate, max_coordinate = self.motion.limits
        origin = self.motion.origin
        return 360.0 if self.motion.unit == "°" else max(max_coordinate, origin) - min(min_coordinate, origin)

    def read_coordinate(self) -> float:
        return self.motion.convert_to_coordinate(self.driver.read_position())

    def refresh_status(self) -> None:
        if self.driver.is_homed():
            self._report_coordinate(self.read_coordinate())
        else:
            self.coordinate = None
            self._rig.set_device_status(self.name, "not yet homed")

    def find_limit_faults(self, coordinates: list[float]) -> list[str]:
        """Return a message if any of `coordinates` is outside the limits that the connected controller enforces."""
        if self._handle.driver is None or self.driver.limits is None:
            return []
        min_coordinate, max_coordinate = sorted(map(self.motion.convert_to_coordinate, self.driver.limits))
        unit = self.motion.unit
        return [
            f"{self.name}: cannot reach {coordinate:g}{unit}, because its controller's limits are {min_coordinate:g} "
            f"to {max_coordinate:g}{unit}. Widen those, or put them in the profile's limits."
            for coordinate in coordinates
            if not min_coordinate <= coordinate <= max_coordinate
        ][:1]

    def estimate_approach_s(self, target: float) -> float:
        """Estimate the first move, to `target`. An unhomed stage is assumed to be `_max_travel / 4` from home."""
        if self.coordinate is not None:
            return self.motion.estimate_move_s(target - self.coordinate)
        homing_s = self.motion.estimate_move_s(_TYPICAL_HOMING_SLOWDOWN * self._max_travel / 4)
        return homing_s + self.motion.estimate_move_s(target - self.motion.origin)

    def ensure_homed(self) -> None:
        """Home the stage, unless it is already homed."""
        if not self._is_known_stationary:  # after a kill or a halt it can still be moving, and then rejects commands
            with suppress(DeviceError):  # the next move clears a stale fault, and raises a current one again
                self._begin_motion("coming to rest", _MAX_HOMING_SLOWDOWN * self._max_travel)
                self._wait_until_stationary()
        if not self.driver.is_homed():
            self._begin_motion("homing", _MAX_HOMING_SLOWDOWN * self._max_travel)
            self.driver.start_homing()
            self._wait_until_stationary()
            if not self.driver.is_homed():
                raise DeviceError(self.name, "stopped without finding its home position. Check its sensor.")
            self._report_coordinate(self.read_coordinate())

    def start_move(self, target: float) -> bool:
        """Start a move to `target`, after any homing. Return whether the stage has to move."""
        self.ensure_homed()
        distance = target - self.read_coordinate()
        self._target = target
        if abs(distance) <= self.motion.tolerance / 2:
            return False
        self._begin_motion(f"moving to {target:g}{self.motion.unit}", 2 * distance)
        self.driver.start_move(self.motion.convert_to_position(target))
        return True

    def finish_move(self) -> None:
        """Wait for the started move, if there is one, and verify the position."""
        target, self._target = self._target, None
        if target is None:
            return
        if self._activity:
            self._wait_until_stationary()
            self._rig.sleep_until(self._rig.clock.now() + self.motion.settle_s)
        actual_coordinate, unit = self.read_coordinate(), self.motion.unit
        if abs(actual_coordinate - target) > self.motion.tolerance:
            raise DeviceError(
                self.name,
                f"was sent to {target:g}{unit} but is at {actual_coordinate:g}{unit}. Check that nothing blocks it.",
            )
        self._report_coordinate(target)

    def move_to(self, target: float) -> None:
        self.start_move(target)
        self.finish_move()

    def halt_motion(self) -> None:
        self._target = None
        if self._activity:
            self._activity = ""
            self.driver.stop_motion()

    def _begin_motion(self, activity: str, timeout_distance: float) -> None:
        """The timeout is 5 s more than `timeout_distance` takes at the profile's speed."""
        self._rig.raise_if_stopped()
        self._rig.set_device_status(self.name, activity)
        self._activity, self._is_known_stationary, self.coordinate = activity, False, None
        self._timeout_s = abs(timeout_distance) / self.motion.speed + 5

    def _wait_until_stationary(self) -> None:
        timeout_error = DeviceError(
            self.name,
            f"was still {self._activity} after {self._timeout_s:.0f} s. Check that nothing blocks it.",
        )
        self._rig.wait_until(lambda: not self.driver.is_moving(), self._timeout_s, timeout_error, _POLL_INTERVAL_S)
        self._activity, self._is_known_stationary = "", True

    def _report_coordinate(self, coordinate: float) -> None:
        self.coordinate = coordinate
        self._on_arrival(coordinate)
        self._rig.set_device_status(self.name, f"{coordinate:.1f}{self.motion.unit}")
