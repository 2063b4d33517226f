"""The result of one check, and the check of a stage, which both modalities use."""

from dataclasses import dataclass
from typing import Any

from tomoscope.acquisition.rig import Rig
from tomoscope.acquisition.stages import StageAxis

_TEST_DISTANCES = {"°": 90.0, " mm": 5.0}
_MAX_SLOWDOWN = 1.5
_ACCELERATION_ALLOWANCE_S = 1.0


@dataclass(frozen=True)
class DeviceCheck:
    device: str
    subject: str
    passed: bool
    finding: str  # the measurement; after a failure, also the corrective action

    def __str__(self) -> str:
        return f"{self.device}: {self.finding}"


def check_axis(rig: Rig[Any], axis: StageAxis, preferred_start: float | None = None) -> DeviceCheck:
    """Home the stage, then time a move within the profile's limits and move back.

    The move starts as near to `preferred_start` as the limits allow; by default, at the current position.
    """
    motion = axis.motion
    min_coordinate, max_coordinate = motion.limits
    axis.ensure_homed()
    start = min(
        max(axis.read_coordinate() if preferred_start is None else preferred_start, min_coordinate), max_coordinate
    )
    targets = (
        min(start + _TEST_DISTANCES[motion.unit], max_coordinate),
        max(start - _TEST_DISTANCES[motion.unit], min_coordinate),
    )
    target = max(targets, key=lambda coordinate: round(abs(coordinate - start), 6))
    axis.move_to(start)
    started_at = rig.clock.now()
    axis.move_to(target)
    duration_s, expected_s = rig.clock.now() - started_at, motion.estimate_move_s(target - start)
    axis.move_to(start)
    message = f"moved {abs(target - start):.3g}{motion.unit} in {duration_s:.1f} s"
    if duration_s > _MAX_SLOWDOWN * expected_s + _ACCELERATION_ALLOWANCE_S:
        return DeviceCheck(
            axis.name, "move", False, f"{message}, not {expected_s:.1f} s. Lower its speed in the profile."
        )
    return DeviceCheck(axis.name, "move", True, f"{message}.")
