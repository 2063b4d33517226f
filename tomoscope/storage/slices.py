"""Groups a PAT scan's sinogram frames by time point and height. The frames of one group are repeats."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tomoscope.core.channels import SINOGRAM
from tomoscope.core.errors import InputError
from tomoscope.core.scan import Scan

HEIGHT_TOLERANCE_MM = 0.05  # above an encoder's jitter, and far below a slice's thickness


class SliceFrames(NamedTuple):
    """The frames of one time point at one height. `height_mm` is None if the scan records no heights."""

    height_mm: float | None
    frame_indices: tuple[int, ...]


_SLICE_CACHE: WeakKeyDictionary[Scan, dict[range, list[SliceFrames]]] = WeakKeyDictionary()
_MAX_CACHED_POINTS = 8


def count_points(scan: Scan) -> int:
    """Count the time points that have at least one frame."""
    records = scan.records(SINOGRAM)
    return records[-1].point + 1 if records else 0


def find_point_frames(scan: Scan, point: int, channel: str = SINOGRAM) -> range:
    """Return the indices of the frames of time point `point`. Records are in the order of their time points."""
    records, get_point = scan.records(channel), attrgetter("point")
    return range(bisect_left(records, point, key=get_point), bisect_right(records, point, key=get_point))


def list_slices(scan: Scan, point: int) -> list[SliceFrames]:
    """Return the slices of time point `point`, by ascending height. Raise `InputError` if it has no frame."""
    frame_indices = find_point_frames(scan, point)
    if not frame_indices:
        raise InputError(f"There is no frame {point}: the scan holds {count_points(scan)}, counted from 0.")
    cache = _SLICE_CACHE.setdefault(scan, {})
    if (slices := cache.get(frame_indices)) is None:
        records = scan.records(SINOGRAM)
        indices_by_height: dict[float | None, list[int]] = {}
        for index in frame_indices:
            indices_by_height.setdefault(records[index].height_mm, []).append(index)
        slices = [SliceFrames(height_mm, tuple(indices)) for height_mm, indices in indices_by_height.items()]
        slices.sort(key=lambda frames: frames.height_mm or 0)
        if len(cache) >= _MAX_CACHED_POINTS:
            cache.clear()
        cache[frame_indices] = slices
    return list(slices)


def find_slice(scan: Scan, point: int, height_mm: float) -> SliceFrames:
    """Return the slice of time point `point` at `height_mm`. Raise `InputError` if there is none."""
    slices = {frames.height_mm: frames for frames in list_slices(scan, point) if frames.height_mm is not None}
    if not slices:
        raise InputError(f"The scan records no heights, so height_mm={height_mm:g} cannot be used.")
    nearest_mm = min(slices, key=lambda slice_mm: abs(slice_mm - height_mm))
    if abs(nearest_mm - height_mm) > HEIGHT_TOLERANCE_MM:
        raise InputError(f"There is no slice at height_mm={height_mm:g}: the nearest is at {nearest_mm:g} mm.")
    return slices[nearest_mm]


def list_heights_mm(scan: Scan, point: int = 0) -> list[float]:
    """Return a PAT scan's heights in ascending order: the protocol's, or else those of time points 0 and `point`."""
    if scan.header.modality != "pat":
        return []
    if scan.header.protocol is not None:
        return sorted(scan.header.protocol.heights_mm)
    slices = [frames for index in {0, point} if index < count_points(scan) for frames in list_slices(scan, index)]
    return sorted({frames.height_mm for frames in slices if frames.height_mm is not None})


def is_stack(scan: Scan) -> bool:
    """Return whether `scan` is a PAT scan with several heights."""
    return len(list_heights_mm(scan)) > 1
