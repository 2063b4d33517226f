"""Physical models of the simulated light sources, stage and wheel, independent of their control protocols."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tomoscope.core.instrument.devices import Motion
from tomoscope.drivers.clock import Clock
from tomoscope.simulator.faults import FaultScheduler

_FAULTY_LAG_S = 0.6
_FAULTY_LEAK_FRACTION = 0.05


@dataclass
class _EmissionInterval:
    start_time: float
    end_time: float
    power_mw: float


class LightModel:
    """A laser or the backlight. Opening the interlock or the key switches it off until it is switched on again."""

    def __init__(self, name: str, power_mw: float, clock: Clock, faults: FaultScheduler) -> None:
        self.name = name
        self.power_mw = power_mw
        self.delay_s = 0.0  # from switching on to emission; the device reports it
        self.lag_s = 0.0  # of a shutter's opening and closing; the device does not report it
        self.on = False
        self.observer: Callable[[str, bool], None] = lambda name, on: None
        self._emission_time = 0.0
        self._intervals: deque[_EmissionInterval] = deque(maxlen=16)
        self._clock = clock
        self._faults = faults
        for kind in ("open-interlock", "key-off"):
            faults.set_onset_callback(name, kind, lambda: self.set_emission(False))

    @property
    def is_interlock_closed(self) -> bool:
        return not self._faults.is_active(self.name, "open-interlock")

    @property
    def is_key_on(self) -> bool:
        return not self._faults.is_active(self.name, "key-off")

    @property
    def is_emitting(self) -> bool:
        """Whether the device reports emission."""
        return self.on and self._clock.now() >= self._emission_time

    @property
    def is_illuminating(self) -> bool:
        """Whether light reaches the sample."""
        now = self._clock.now()
        return any(interval.start_time <= now < interval.end_time for interval in list(self._intervals))

    def set_emission(self, on: bool) -> None:
        if on == self.on or (on and not (self.is_interlock_closed and self.is_key_on)):
            return
        lag_s = _FAULTY_LAG_S if self._faults.is_active(self.name, "lags") else self.lag_s
        if on:
            self._emission_time = self._clock.now() + self.delay_s
            self._intervals.append(_EmissionInterval(self._emission_time + lag_s, math.inf, self.power_mw))
        else:
            self._intervals[-1].end_time = self._clock.now() + lag_s
        self.on = on
        self.observer(self.name, on)
        self._faults.count_step()

    def compute_energy_mj(self, start_time: float, end_time: float) -> float:
        """Return the energy emitted between two clock times."""
        energy_mj = sum(
            interval.power_mw * max(min(end_time, interval.end_time) - max(start_time, interval.start_time), 0)
            for interval in list(self._intervals)
        )
        if self._faults.is_active(self.name, "leaks"):
            return max(energy_mj, _FAULTY_LEAK_FRACTION * self.power_mw * (end_time - start_time))
        return energy_mj


class StageModel:
    """A stage with constant speed, in its controller's coordinates. It starts unreferenced, away from home."""

    _HOMING_SPEED_FRACTION = 0.5

    def __init__(self, name: str, motion: Motion, clock: Clock, faults: FaultScheduler) -> None:
        self.name = name
        self.is_rotary = motion.unit == "°"
        self.speed = motion.speed
        self.homing_speed = self._HOMING_SPEED_FRACTION * motion.speed
        end_positions = [0.0, *map(motion.convert_to_position, motion.limits)]
        self.limits = (-360.0, 360.0) if self.is_rotary else (min(end_positions), max(end_positions))
        self.is_homed = self.is_homing = self.is_stalled = False
        self._start_position = self._target_position = 17.0 if self.is_rotary else sum(self.limits) / 4
        self._start_time = 0.0
        self._clock = clock
        self._faults = faults

    @property
    def position(self) -> float:
        travel = (self.homing_speed if self.is_homing else self.speed) * (self._clock.now() - self._start_time)
        displacement = self._target_position - self._start_position
        if travel >= abs(displacement):
            return self._target_position
        return self._start_position + math.copysign(travel, displacement)

    @property
    def is_moving(self) -> bool:
        return self.position != self._target_position

    def is_within_limits(self, position: float) -> bool:
        return self.limits[0] - 1e-4 <= position <= self.limits[1] + 1e-4

    def start_homing(self) -> None:
        self.start_move(0.0)
        self.is_homing = True
        self.is_homed = not self.is_stalled

    def start_move(self, position: float) -> None:
        """Start moving to `position`. A stall fault stops the stage at the midpoint."""
        self._faults.count_step()
        self._start_position = self.position
        self._start_time = self._clock.now()
        self.is_homing = False
        self.is_stalled = position != self._start_position and self._faults.consume_fault(self.name, "stall")
        self._target_position = (self._start_position + position) / 2 if self.is_stalled else position

    def stop_motion(self) -> None:
        if self.is_moving and self.is_homing:
            self.is_homed = False
        self._start_position = self._target_position = self.position


class WheelModel:
    """A filter wheel that takes 1 s for each slot, in the shorter direction."""

    SLOT_COUNT = 6
    _ECHOING_SLOT_S = 3.0

    def __init__(self, clock: Clock, faults: FaultScheduler) -> None:
        self.slot = 1  # as the device reports it
        self._origin_slot = self._target_slot = 1
        self._arrival_time = 0.0
        self._clock = clock
        self._faults = faults
        faults.set_onset_callback("wheel", "moved-by-hand", self._advance_slot)

    def get_slot_in_path(self, time: float) -> int:
        """Return the slot in the light path at a clock time. The previous one stays there until the move ends."""
        return self._target_slot if time >= self._arrival_time else self._origin_slot

    def select_slot(self, slot: int) -> float:
        """Return the time after which the device reports the move's end, in seconds."""
        distance = abs(slot - self._target_slot)
        slot_count = min(distance, self.SLOT_COUNT - distance)
        is_echoing = self._faults.is_active("wheel", "echoes")
        self.slot = slot
        if slot_count and not self._faults.is_active("wheel", "stuck"):
            self._origin_slot, self._target_slot = self.get_slot_in_path(self._clock.now()), slot
            self._arrival_time = self._clock.now() + slot_count * (self._ECHOING_SLOT_S if is_echoing else 1.0)
        self._faults.count_step()
        return 0.0 if is_echoing else float(slot_count)

    def _advance_slot(self) -> None:
        self.slot = self._target_slot = self.slot % self.SLOT_COUNT + 1
