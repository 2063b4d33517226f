"""Assigns each frame of a recording to a time point, a height and a repeat."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.protocol import MAX_HEIGHTS
from tomoscope.core.scan import FrameRecord
from tomoscope.storage.importers.foreign_scan import ForeignChannel
from tomoscope.storage.slices import HEIGHT_TOLERANCE_MM

_MAX_HEIGHT_MM = 1000


def resolve_heights_mm(z_mm: Array | None, path: Path, field_name: str, keep_constant: bool = False) -> Array | None:
    """Return each frame's height from the (frames, wavelengths) positions `z_mm`, with the encoder's jitter removed.

    The result is None if there are no positions, or if they are constant and `keep_constant` is false.
    """
    if z_mm is None or not np.isfinite(z_mm).any():
        return None
    table = np.ma.masked_invalid(z_mm)
    if table.max() - table.min() <= HEIGHT_TOLERANCE_MM:
        return np.full(len(z_mm), round(float(table.mean()), 6)) if keep_constant else None
    frame_z_mm = table.mean(axis=1).filled(np.nan)
    if (is_invalid := ~(np.abs(frame_z_mm) <= _MAX_HEIGHT_MM)).any():
        index = is_invalid.argmax()
        raise InputError(
            f"{field_name} of frame {index} in {path} is {frame_z_mm[index]:g} mm, where a position within "
            f"{_MAX_HEIGHT_MM} mm of 0 is required."
        )
    if (spreads_mm := np.ma.ptp(table, axis=1)).max() > HEIGHT_TOLERANCE_MM:
        raise InputError(
            f"{field_name} in {path} changes by {spreads_mm.max():.3g} mm between the wavelengths of frame "
            f"{spreads_mm.argmax()}, so they are not one slice."
        )
    order = np.argsort(frame_z_mm)
    sorted_mm, heights_mm, start = frame_z_mm[order], np.empty(len(order)), 0
    for _ in range(MAX_HEIGHTS):
        stop = int(np.searchsorted(sorted_mm, sorted_mm[start] + 0.999 * HEIGHT_TOLERANCE_MM, side="right"))
        heights_mm[order[start:stop]] = round(float(np.median(sorted_mm[start:stop])), 6)
        if (start := stop) == len(order):
            return heights_mm
    raise InputError(f"{field_name} in {path} has more than {MAX_HEIGHTS} positions, which is the limit for a stack.")


def arrange_frames(
    frame_count: int,
    build_record: Callable[[int], FrameRecord],
    read_frame: Callable[[int], Array],
    heights_mm: Array | None,
    repeat_count: int | None = None,
) -> ForeignChannel:
    """Return the channel whose frames are in the order of their time points, with their heights and repeats.

    Up to `repeat_count` consecutive frames at one height are repeats. If the file declares no count, a stack's is
    inferred from the dwell length at each height. The n-th visit to a height belongs to time point n.
    """
    if heights_mm is None and repeat_count in (None, 1):
        return ForeignChannel(frame_count, build_record, read_frame)
    frame_heights_mm: list[float | None] = [None] * frame_count if heights_mm is None else heights_mm.tolist()
    dwells = [(height_mm, len(list(frames))) for height_mm, frames in groupby(frame_heights_mm)]
    repeat_count = repeat_count or _infer_repeat_count(dwells)
    points, repeats = np.empty((2, frame_count), int)
    visit_counts: Counter[float | None] = Counter()
    start = 0
    for height_mm, length in dwells:
        visits, repeats[start : start + length] = np.divmod(np.arange(length), repeat_count)
        points[start : start + length] = visit_counts[height_mm] + visits
        visit_counts[height_mm] += int(visits[-1]) + 1
        start += length
    source_indices = np.argsort(points, kind="stable").tolist()

    def build_arranged_record(index: int) -> FrameRecord:
        source_index = source_indices[index]
        repeat = int(repeats[source_index]) if repeat_count > 1 else None
        position = {"point": int(points[source_index]), "height_mm": frame_heights_mm[source_index], "repeat": repeat}
        return build_record(source_index).model_copy(update=position)

    return ForeignChannel(frame_count, build_arranged_record, lambda index: read_frame(source_indices[index]))


def _infer_repeat_count(dwells: Sequence[tuple[float | None, int]]) -> int:
    """`dwells` holds the height and the frame count of each stop of the stage. The last may have been interrupted."""
    heights_mm, lengths = zip(*dwells, strict=True)
    if len(dwells) == 1:
        return 1
    if len(set(heights_mm)) == len(dwells):
        return int(max(lengths))
    return math.gcd(*lengths[:-1])  # a stage that reverses stays at each end for two time points
