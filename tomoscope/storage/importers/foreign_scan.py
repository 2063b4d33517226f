"""A scan whose frames stay in another program's files, and are read on demand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.scan import FrameRecord, Scan, ScanHeader
from tomoscope.storage.files import format_error
from tomoscope.storage.records import LazyRecords, resolve_frame_index

_MAX_BLOCK_BYTES = 128 * 2**20
_BLOCK_GROWTH_FACTOR = 8


@dataclass(frozen=True)
class ForeignChannel:
    """One channel: its frame count, and functions from a frame's index to its record and to its data."""

    frame_count: int
    build_record: Callable[[int], FrameRecord]
    read_frame: Callable[[int], Array]


class ReadAheadBuffer:
    """Reads growing blocks during sequential access, because one interleaved frame needs a full file scan.

    `read_block` returns a (frames, ...) array for a slice of frame indices.
    """

    def __init__(self, read_block: Callable[[slice], Array]) -> None:
        self._read_block = read_block
        self._cache: tuple[int, Array] = 0, np.empty(0)  # one attribute, so that threads see a consistent pair

    def read_frame(self, index: int) -> Array:
        start, block = self._cache
        if not start <= index < start + len(block):
            frame_count = 1
            if len(block) and index == start + len(block):
                frame_count = min(_BLOCK_GROWTH_FACTOR * len(block), max(1, _MAX_BLOCK_BYTES // block[0].nbytes))
            start, block = index, np.ascontiguousarray(self._read_block(slice(index, index + frame_count)))
            self._cache = start, block
        frame: Array = block[index - start]
        return frame


class ForeignScan(Scan):
    def __init__(self, path: Path, header: ScanHeader, channels: Mapping[str, ForeignChannel]) -> None:
        self.path, self.header, self._channels = path, header, channels

    @property
    def channels(self) -> list[str]:
        return list(self._channels)

    @property
    def complete(self) -> bool:
        return True

    def records(self, channel: str) -> Sequence[FrameRecord]:
        frames = self._channels.get(channel)
        return LazyRecords(frames.frame_count, frames.build_record) if frames else ()

    def read(self, channel: str, index: int) -> Array:
        index = resolve_frame_index(self, channel, index)
        try:
            frame = self._channels[channel].read_frame(index)
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {format_error(error)}.") from None
        if frame.dtype.kind == "f" and not _has_usable_values(channel, frame):
            raise InputError(f"Frame {index} of {channel} in {self.path} holds values that are not numbers.")
        return np.array(frame, frame.dtype.newbyteorder("="), order="C")


def _has_usable_values(channel: str, frame: Array) -> bool:
    """A sinogram needs one finite trace at each wavelength: reconstruction excludes and reports the other elements."""
    is_finite = np.isfinite(frame)
    return bool(is_finite.all(axis=-1).any(axis=-1).all() if channel == "sinogram" else is_finite.all())
