"""The values that a rig and a running scan report to their clients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tomoscope.core.arrays import Array
from tomoscope.core.scan import FrameRecord, ScanHeader


@dataclass(frozen=True)
class DeviceStatus:
    ok: bool
    text: str  # the state or the fault, for display only
    identity: str = ""
    light_on: bool = False  # the device is a light source that reported emission


@dataclass(frozen=True)
class RigStatus:
    """An immutable snapshot of a rig. None means that the rig does not measure the value."""

    simulated: bool
    devices: Mapping[str, DeviceStatus] = field(default_factory=dict)
    activity: str = ""  # empty when idle
    light_on: bool = False  # true from the on command until off is confirmed
    interlock_closed: bool | None = None
    cooled: bool | None = None
    temperature_c: float | None = None  # of the sensor (FMT) or the bath (PAT)
    angle_deg: float | None = None
    paused: bool = False
    awaiting_injection: bool = False
    height_mm: float | None = None  # of the linear stage


@dataclass(frozen=True, eq=False)
class Frame:
    """Camera counts (rows, columns), or a sinogram (wavelengths, elements, samples)."""

    channel: str
    data: Array
    record: FrameRecord

    @property
    def saturated(self) -> Array:
        """The mask of raw values whose magnitude has reached `record.full_scale`."""
        limit = self.record.full_scale or float("inf")
        return (self.data >= limit) | (self.data <= -limit)


@dataclass(frozen=True)
class ScanProgress:
    done: int  # data frames stored
    total: int
    activity: str
    remaining_s: float  # an estimate that excludes any wait for the injection
    next_point_in_s: float | None = None  # set while waiting between time points


def _ignore_call(*_: Any) -> None:
    return


@dataclass(frozen=True)
class Listener:
    """Callbacks of a scan. They run on the acquisition thread and must not block; their exceptions are only logged."""

    started: Callable[[Path, ScanHeader], None] = _ignore_call  # the scan exists on disk
    frame: Callable[[Frame], None] = _ignore_call  # the frame is synced to disk; includes darks and silhouettes
    point: Callable[[int], None] = _ignore_call  # the time point is complete and can be reconstructed
    progress: Callable[[ScanProgress], None] = _ignore_call
    event: Callable[[dict[str, Any]], None] = _ignore_call  # a log entry: kind, time_s and any `warning` for users


@dataclass(frozen=True)
class ScanOutcome:
    """The summary of a scan that completed or was stopped. A failed scan raises instead."""

    path: Path
    complete: bool  # false when stopped
    points: int  # complete time points stored
    frames: int  # data frames stored
    dropped: int  # pulses lost
    warnings: tuple[str, ...]
