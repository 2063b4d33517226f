"""Frame records built on demand, so that the time to open a scan does not depend on its length."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import overload

from tomoscope.core.errors import InputError
from tomoscope.core.scan import DATA_CHANNELS, FrameRecord, Scan


class LazyRecords(Sequence[FrameRecord]):
    def __init__(self, count: int, build_record: Callable[[int], FrameRecord]) -> None:
        self._indices, self._build_record = range(count), build_record

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> FrameRecord: ...

    @overload
    def __getitem__(self, index: slice) -> list[FrameRecord]: ...

    def __getitem__(self, index: int | slice) -> FrameRecord | list[FrameRecord]:
        if isinstance(index, slice):
            return [self._build_record(frame_index) for frame_index in self._indices[index]]
        return self._build_record(self._indices[index])


def resolve_frame_index(scan: Scan, channel: str, index: int) -> int:
    """Return the non-negative form of `index`. Raises InputError if it is out of range."""
    frame_count = len(scan.records(channel))
    if not -frame_count <= index < frame_count:
        raise InputError(f"{scan.path} has no {channel} frame {index}: it holds {frame_count}, counted from 0.")
    return int(index) % frame_count


def compute_point_times(scan: Scan, complete_only: bool = True) -> dict[int, float]:
    """Map each time point to its mean time in seconds since the start. `complete_only` omits incomplete points."""
    times_by_point: dict[int, list[float]] = {}
    for channel in DATA_CHANNELS:
        for record in scan.records(channel):
            times_by_point.setdefault(record.point, []).append(record.time_s)
    protocol = scan.header.protocol
    required_count = protocol.frames_per_point if protocol and complete_only else 1
    return {point: fmean(times) for point, times in sorted(times_by_point.items()) if len(times) >= required_count}
