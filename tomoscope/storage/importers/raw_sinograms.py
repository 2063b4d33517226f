"""Reads bare sinograms, whose geometry and axes come from a layout."""

import math
from pathlib import Path

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.importers import sinograms
from tomoscope.storage.importers.array_files import open_array
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan, ReadAheadBuffer
from tomoscope.storage.importers.layout import SinogramLayout

_SERIES_AXES = ("frames", "heights", "repeats")  # in the order of a scan's frames, slowest first
_FRAME_AXES = ("wavelengths", "elements", "samples")


def open_sinograms(path: Path, layout: SinogramLayout) -> ForeignScan:
    array = open_array(path, layout.dataset)
    axes = _resolve_axes(path, array.shape, layout)
    sizes = dict.fromkeys(("wavelengths", *_SERIES_AXES), 1) | dict(zip(axes, array.shape, strict=True))
    if sizes["heights"] > 1 and not layout.heights_mm:
        raise InputError(f"{path} has {sizes['heights']} heights: give their positions with --height-mm or heights_mm.")
    expected_sizes = {
        "elements": len(layout.geometry.positions_mm),
        "wavelengths": len(layout.wavelengths_nm),
        "heights": len(layout.heights_mm),
    }
    for axis, expected_size in expected_sizes.items():
        if expected_size not in (0, sizes[axis]):
            raise InputError(f"{path} has {sizes[axis]} {axis} by this layout, but {expected_size} are described.")
    frame_shape = tuple(sizes[axis] for axis in _FRAME_AXES)
    series_shape = [sizes[axis] for axis in _SERIES_AXES]
    sinograms.check_sinogram_shape(math.prod(series_shape), frame_shape, array.dtype, path)
    named_axes = [axis for axis in axes if axis]
    permutation = [named_axes.index(axis) for axis in (*_SERIES_AXES, *_FRAME_AXES) if axis in named_axes]
    block_axis = next((axis for axis in reversed(_SERIES_AXES) if sizes[axis] > 1), "frames")

    def read_block(frames: slice) -> Array:
        """The block ends early at the end of the fastest series axis."""
        selectors: dict[str, int | slice] = {"": 0}
        for axis, start in zip(_SERIES_AXES, map(int, np.unravel_index(frames.start, series_shape)), strict=True):
            selectors[axis] = slice(start, start + (frames.stop - frames.start if axis == block_axis else 1))
        block = array.read_slice(tuple(selectors.get(axis, slice(None)) for axis in axes))
        return block.transpose(permutation).reshape(-1, *frame_shape)

    def build_record(index: int) -> FrameRecord:
        point, height_index, repeat = map(int, np.unravel_index(index, series_shape))
        return FrameRecord(
            point=point,
            time_s=point * layout.interval_s,
            height_mm=layout.heights_mm[height_index] if layout.heights_mm else None,
            repeat=repeat if sizes["repeats"] > 1 else None,
        )

    header = ScanHeader(
        modality="pat",
        instrument=layout.instrument or path.name,
        geometry=layout.geometry,
        wavelengths_nm=layout.wavelengths_nm,
        unit=layout.unit,
        created=layout.created,
        undated="created" not in layout.model_fields_set,
    )
    channel = ForeignChannel(math.prod(series_shape), build_record, ReadAheadBuffer(read_block).read_frame)
    scan = ForeignScan(path, header, {"sinogram": channel})
    sinograms.check_position_scale(layout.geometry, scan.read("sinogram", 0)[0], path)
    return scan


def _resolve_axes(path: Path, shape: tuple[int, ...], layout: SinogramLayout) -> list[str]:
    """Return each axis's name, or "" for an unnamed one of length 1. Names are inferred only when unambiguous."""
    shape_text, element_count = " x ".join(map(str, shape)), len(layout.geometry.positions_mm)
    names: list[str] = list(layout.axes)
    squeezed_shape = [size for size in shape if size != 1]
    if not names:
        if element_count not in shape:
            raise InputError(
                f"{path} holds {shape_text} values, but no axis has the {element_count} elements described."
            )
        if len(squeezed_shape) != 2 or squeezed_shape.count(element_count) != 1:
            raise InputError(
                f"{path} holds {shape_text} values, whose axes could be read in several ways: name them in order with "
                "--axes, from elements, samples, wavelengths, frames, heights and repeats."
            )
        names = ["elements" if size == element_count else "samples" for size in squeezed_shape]
    if not {"elements", "samples"} <= set(names):
        raise InputError("The axes must include elements and samples.")
    if len(names) == len(shape):
        return names
    if len(names) != len(squeezed_shape):
        raise InputError(f"{path} holds {shape_text} values, but {len(names)} axes are named.")
    return [names.pop(0) if size != 1 else "" for size in shape]
