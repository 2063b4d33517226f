"""Opens TIFF files of FMT projections, given their layout.

Either one stack holds both channels, or each channel has its own stack, numbered files or subdirectory, named after
it: excitation, fluorescence, and optionally silhouette and the darks (excitation_dark and so on).
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from tomoscope.core.channels import EXCITATION, FLUORESCENCE, SILHOUETTE, get_dark_channel
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Calibration, Crosstalk
from tomoscope.core.notes import Note
from tomoscope.core.protocol import FmtProtocol
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan
from tomoscope.storage.importers.layout import StackLayout
from tomoscope.storage.importers.tiff.axes import resolve_channel_order, resolve_plane_indices
from tomoscope.storage.importers.tiff.planes import CHANNEL_AXIS, Plane, PlaneStack, open_planes

SUFFIXES = (".tif", ".tiff")
_DATA_CHANNELS = (EXCITATION, FLUORESCENCE)
_CHANNEL_PATTERN = re.compile("|".join((*_DATA_CHANNELS, SILHOUETTE)))
_DARK_PATTERN = re.compile(r"(?<![a-z])darks?(?![a-z])")
_EXPOSURE_TOLERANCE = 0.01


def is_tiff_source(path: Path) -> bool:
    """Whether `path` is a TIFF file, or a directory with TIFF files in it or in its channel subdirectories."""
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    return bool(_list_tiff_files(path) or _group_files_by_channel(path))


def open_stacks(path: Path, layout: StackLayout) -> ForeignScan:
    """Open a TIFF file or directory. The files' own axes, channel names and exposures override the layout's."""
    files = _group_files_by_channel(path) if path.is_dir() else {}
    stacks = {channel: _open_channel(paths) for channel, paths in files.items()}
    if stacks.keys() & set(_DATA_CHANNELS):
        data_stacks, notes = _sort_separate_stacks(path, stacks, layout)
    else:
        data_stacks, notes = _split_combined_stack(open_planes(_list_combined_files(path, files)), layout)
    stacks |= data_stacks
    if len({stack.plane_shape for stack in stacks.values()}) > 1:
        raise InputError(f"The images in {path} are not all of one size.")

    channels = {}
    for channel, stack in stacks.items():
        build_frames = _build_data_frames if channel in _DATA_CHANNELS else _build_auxiliary_frames
        channels[channel] = build_frames(channel, stack, layout)
    for channel in _DATA_CHANNELS:
        notes += _report_exposure_conflict(channel, stacks[channel], layout)
        if layout.dark_counts is not None:
            channels.setdefault(get_dark_channel(channel), _build_constant_darks(channel, stacks[channel], layout))
    point_count = len(stacks[EXCITATION].planes) // math.prod(layout.position_sizes.values())
    protocol = {"projections": len(layout.angles_deg), "heights_mm": layout.heights_mm, "dyes": tuple(layout.dyes)}
    header = ScanHeader(
        modality="fmt",
        created=layout.created,
        undated="created" not in layout.model_fields_set,
        instrument=layout.instrument or path.name,
        protocol=FmtProtocol.parse(protocol | {"frames": point_count, "interval_s": layout.interval_s}),
        geometry=layout.geometry,
        unit=layout.unit,
        calibration=_build_calibration(layout),
        notes=notes,
    )
    return ForeignScan(path, header, channels)


def _build_calibration(layout: StackLayout) -> Calibration | None:
    """Return the layout's cross-talk as a calibration. A dye that it omits appears in no other channel."""
    if not layout.crosstalk:
        return None
    crosstalk = Crosstalk.parse({"fractions": {dye: {} for dye in layout.dyes} | layout.crosstalk}, "The layout")
    return Calibration(instrument=layout.instrument, created=layout.created.astimezone(), crosstalk=crosstalk)


def _list_tiff_files(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir())
    return [path for path in paths if path.suffix.lower() in SUFFIXES and path.is_file() and path.name[0] != "."]


def _identify_channel(path: Path) -> str | None:
    """Return the channel in the name of a file or subdirectory, or None unless it names exactly one."""
    name = path.name.lower()
    channels = set(_CHANNEL_PATTERN.findall(name))
    if len(channels) != 1:
        return None
    return get_dark_channel(channels.pop()) if _DARK_PATTERN.search(name) else channels.pop()


def _group_files_by_channel(directory: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in _list_tiff_files(directory):
        if channel := _identify_channel(path):
            files.setdefault(channel, []).append(path)
    for channel, paths in files.items():
        # Beside excitation.tif, a file such as excitation_preview.tif is not part of the recording.
        if any(path.name.lower().partition(".")[0] == channel for path in paths):
            paths[:] = [path for path in paths if re.match(rf"{channel}[\W_\d]*\.", path.name.lower())]
    for path in sorted(directory.iterdir()):
        if path.is_dir() and (channel := _identify_channel(path)) and (paths := _list_tiff_files(path)):
            if channel in files:
                raise InputError(f"{directory} has {path.name}/ and other {channel} files: keep one of them.")
            files[channel] = paths
    return files


def _list_combined_files(path: Path, files_by_channel: Mapping[str, Sequence[Path]]) -> list[Path]:
    """Return the files that hold both data channels."""
    if not path.is_dir():
        return [path]
    auxiliary_paths = {file for files in files_by_channel.values() for file in files}
    if paths := [file for file in _list_tiff_files(path) if file not in auxiliary_paths]:
        return paths
    raise InputError(f"{path} has no excitation.tif; the Born ratio needs excitation and fluorescence.")


def _open_channel(paths: Sequence[Path]) -> PlaneStack:
    """Open one channel's files. If they belong to a multi-file dataset of several channels, select their planes."""
    stack = open_planes(paths)
    resolved_paths = {path.resolve() for path in paths}
    planes = [plane for plane in stack.planes if plane.path in resolved_paths]
    if len(planes) == len(stack.planes):
        return stack
    dimensions = tuple(dimension for dimension in stack.dimensions if dimension.code != CHANNEL_AXIS)
    if math.prod(dimension.size for dimension in dimensions) != len(planes):
        return stack  # the dataset continues in files with other names
    return replace(stack, planes=planes, dimensions=dimensions, channel_names=())


def _sort_separate_stacks(
    directory: Path, stacks: Mapping[str, PlaneStack], layout: StackLayout
) -> tuple[dict[str, PlaneStack], tuple[Note, ...]]:
    """Return each data channel's stack, with its planes in order of time point and then position."""
    sorted_stacks: dict[str, PlaneStack] = {}
    notes: tuple[Note, ...] = ()
    for channel in _DATA_CHANNELS:
        if channel not in stacks:
            raise InputError(f"{directory} has no {channel}.tif; the Born ratio needs excitation and fluorescence.")
        stack = stacks[channel]
        indices, axis_notes = resolve_plane_indices(stack, layout.position_sizes | {"channels": 1}, layout.axes)
        sorted_stacks[channel] = replace(stack, planes=[stack.planes[index] for index in indices.flat])
        notes += axis_notes
    if len(sorted_stacks[EXCITATION].planes) != len(sorted_stacks[FLUORESCENCE].planes):
        raise InputError(f"The excitation and fluorescence stacks in {directory} differ in length.")
    return sorted_stacks, notes


def _split_combined_stack(stack: PlaneStack, layout: StackLayout) -> tuple[dict[str, PlaneStack], tuple[Note, ...]]:
    """Return each data channel's planes, in order of time point and then position."""
    channel_order, channel_notes = resolve_channel_order(stack, layout.channels)
    indices, axis_notes = resolve_plane_indices(stack, layout.position_sizes | {"channels": 2}, layout.axes)
    stacks = {
        channel: replace(stack, planes=[stack.planes[index] for index in indices[..., channel_index].flat])
        for channel_index, channel in enumerate(channel_order)
    }
    return stacks, channel_notes + axis_notes


def _report_exposure_conflict(channel: str, stack: PlaneStack, layout: StackLayout) -> tuple[Note, ...]:
    for plane, dye in zip(stack.planes, cycle(layout.dyes or [None])):
        layout_ms = layout.get_channel(channel, dye).exposure_ms
        if plane.exposure_ms and not math.isclose(plane.exposure_ms, layout_ms, rel_tol=_EXPOSURE_TOLERANCE):
            message = (
                f"{stack.path.name} records a {channel} exposure of {plane.exposure_ms:g} ms. Its exposures were used "
                f"instead of the layout's exposure_ms of {layout_ms:g}."
            )
            return (Note(message, "setting_corrected"),)
    return ()


def _get_camera_settings(channel: str, plane: Plane, layout: StackLayout, dye: str | None) -> dict[str, Any]:
    """Return the FrameRecord fields that describe the camera, laser and filter."""
    settings: dict[str, Any] = {"full_scale": layout.full_scale}
    if (data_channel := channel.removesuffix("_dark")) in _DATA_CHANNELS:
        settings |= dict(layout.get_channel(data_channel, dye))
    return settings | ({"exposure_ms": plane.exposure_ms} if plane.exposure_ms else {})


def _build_data_frames(channel: str, stack: PlaneStack, layout: StackLayout) -> ForeignChannel:
    positions = layout.list_stage_positions()
    dtype_maximum = np.iinfo(stack.dtype.name).max if stack.dtype.kind in "iu" else None
    start_s = stack.planes[0].time_s

    def build_record(index: int) -> FrameRecord:
        point, position_index = divmod(index, len(positions))
        plane = stack.planes[index]
        time_s = point * layout.interval_s
        if "interval_s" not in layout.model_fields_set and plane.time_s is not None and start_s is not None:
            time_s = plane.time_s - start_s
        settings = _get_camera_settings(channel, plane, layout, positions[position_index]["dye"])
        settings["full_scale"] = layout.full_scale or dtype_maximum
        return FrameRecord(point=point, time_s=time_s, **positions[position_index], **settings)

    return ForeignChannel(len(stack.planes), build_record, lambda index: stack.planes[index].read())


def _build_auxiliary_frames(channel: str, stack: PlaneStack, layout: StackLayout) -> ForeignChannel:
    """Return darks, or silhouettes that are evenly spaced over a full turn. Darks cycle through the dyes."""
    frame_count, dyes = len(stack.planes), tuple(layout.dyes) or (None,)

    def build_record(index: int) -> FrameRecord:
        position = {"projection": index, "angle_deg": 360 * index / frame_count} if channel == SILHOUETTE else {}
        return FrameRecord(
            **position, **_get_camera_settings(channel, stack.planes[index], layout, dyes[index % len(dyes)])
        )

    return ForeignChannel(frame_count, build_record, lambda index: stack.planes[index].read())


def _build_constant_darks(channel: str, stack: PlaneStack, layout: StackLayout) -> ForeignChannel:
    """Return one frame of `layout.dark_counts` for each dye and exposure in `stack`."""
    planes = {(dye, plane.exposure_ms): plane for plane, dye in zip(stack.planes, cycle(layout.dyes or [None]))}
    records = [FrameRecord(**_get_camera_settings(channel, plane, layout, dye)) for (dye, _), plane in planes.items()]
    dark = np.full(stack.plane_shape, layout.dark_counts, np.float32)
    return ForeignChannel(len(records), records.__getitem__, lambda _: dark)
