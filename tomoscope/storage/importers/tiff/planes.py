"""The image planes of one or more TIFF files, with the axes and metadata that tifffile's series readers report."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.storage.files import format_error
from tomoscope.storage.store.zarr3 import check_frame

CHANNEL_AXIS, TIME_AXIS, UNLABELLED_AXIS = "C", "T", "Q"  # tifffile's axis codes
_SECONDS_PER_UNIT = {"second": 1, "millisecond": 1e-3, "microsecond": 1e-6, "minute": 60, "hour": 3600, "day": 86400}
_MILLISECONDS_PER_OME_UNIT = {"s": 1e3, "ms": 1, "µs": 1e-3, "ns": 1e-6, "min": 6e4}
_FILE_NAME_AXES = {
    **dict.fromkeys(("c", "ch", "channel"), CHANNEL_AXIS),
    **dict.fromkeys(("t", "time", "tp"), TIME_AXIS),
}
_TOP_LEFT_ORIENTATION = 1
_IMAGEJ_LINEAR_CALIBRATION = 0


class Dimension(NamedTuple):
    code: str
    size: int


@dataclass(frozen=True)
class Plane:
    """One 2D image. The optional fields are None when the file does not record them."""

    path: Path  # the resolved path of the file that holds the pixels
    read: Callable[[], Array]
    time_s: float | None = None
    exposure_ms: float | None = None


@dataclass(frozen=True)
class PlaneStack:
    """`planes` are in C order over `dimensions`, which exclude the image axes and every axis of length 1."""

    path: Path
    planes: Sequence[Plane]
    dimensions: tuple[Dimension, ...]
    channel_names: tuple[str, ...]
    plane_shape: tuple[int, ...]
    dtype: np.dtype[Any]


def open_planes(paths: Sequence[Path]) -> PlaneStack:
    """Concatenate TIFF files in the numerical order of their names. A multi-file dataset is read once."""
    stacks: list[PlaneStack] = []
    opened_paths: set[Path] = set()
    for path in sorted(paths, key=lambda path: (_parse_numbers(path), path)):
        if path.resolve() not in opened_paths:
            stacks.append(_open_file(path))
            opened_paths.update(plane.path for plane in stacks[-1].planes)
    if len(stacks) == 1:
        return stacks[0]
    first_path, *other_paths = (stack.path for stack in stacks)
    for path in other_paths:
        if _strip_numbers(path) != _strip_numbers(first_path):
            raise InputError(
                f"{path.parent} has both {first_path.name} and {path.name}: keep one stack for "
                f"{first_path.name.partition('.')[0]}, or files whose names differ only in their numbers."
            )
    return _concatenate_stacks(stacks, _infer_file_dimensions([first_path, *other_paths]), first_path.parent)


def _parse_numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.name)]


def _strip_numbers(path: Path) -> list[str]:
    return re.split(r"\d+", path.name.lower())


def _infer_file_dimensions(paths: Sequence[Path]) -> tuple[Dimension, ...]:
    """Return one dimension for each counter in names such as img_c0_t12.tif, if the counters form a complete grid."""
    prefixes = re.findall(r"([a-z]*)_?\d+", paths[0].name.lower())
    counters = zip(*map(_parse_numbers, paths), strict=True)
    dimensions = tuple(
        Dimension(_FILE_NAME_AXES.get(prefix, UNLABELLED_AXIS), size)
        for prefix, values in zip(prefixes, counters, strict=True)
        if (size := len(set(values))) > 1
    )
    is_grid = math.prod(dimension.size for dimension in dimensions) == len(paths)
    return dimensions if is_grid else (Dimension(UNLABELLED_AXIS, len(paths)),)


def _concatenate_stacks(
    stacks: Sequence[PlaneStack], outer_dimensions: tuple[Dimension, ...], path: Path
) -> PlaneStack:
    first_stack = stacks[0]
    if any((stack.plane_shape, stack.dtype) != (first_stack.plane_shape, first_stack.dtype) for stack in stacks):
        raise InputError(f"The images in {path} differ in size or data type.")
    # Times restart in each stack, so they are not comparable.
    planes = [replace(plane, time_s=None) for stack in stacks for plane in stack.planes]
    if all(
        (stack.dimensions, stack.channel_names) == (first_stack.dimensions, first_stack.channel_names)
        for stack in stacks
    ):
        return replace(first_stack, path=path, planes=planes, dimensions=outer_dimensions + first_stack.dimensions)
    if any(len(stack.dimensions) > 1 or stack.channel_names for stack in stacks):
        raise InputError(f"The stacks in {path} differ in their axes or channel names.")
    return replace(first_stack, path=path, planes=planes, dimensions=(Dimension(UNLABELLED_AXIS, len(planes)),))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # tifffile and its codecs raise many exception types
        raise InputError(f"{path} cannot be read as TIFF: {format_error(error)}.") from None


def _open_file(path: Path) -> PlaneStack:
    with _translate_errors(path), tifffile.TiffFile(path) as tiff:
        all_series = [series for series in tiff.series if not series.keyframe.is_reduced]
        # tifffile falls back to a plain list of pages when the metadata are unusable.
        if all_series[0].kind in ("generic", "uniform") and (tiff.is_ome or tiff.is_imagej or tiff.is_shaped):
            raise InputError(f"The metadata of {path} describe images that it does not hold: it may be truncated.")
        stacks = [_open_series(path, tiff, series) for series in all_series]
        declared_count = (tiff.imagej_metadata or {}).get("images", 0) if all_series[0].kind == "imagej" else 0
    stack = (
        stacks[0] if len(stacks) == 1 else _concatenate_stacks(stacks, (Dimension(UNLABELLED_AXIS, len(stacks)),), path)
    )
    if declared_count > len(stack.planes):
        raise InputError(f"{path} declares {declared_count} images, but only {len(stack.planes)} can be found.")
    return stack


def _open_series(path: Path, tiff: tifffile.TiffFile, series: Any) -> PlaneStack:
    keyframe = series.keyframe
    if len(keyframe.shape) != 2:
        raise InputError(f"{path} holds colour or multi-sample pages, where greyscale camera counts are expected.")
    check_frame(keyframe.shape, series.dtype, path)
    if (orientation := keyframe.tags.valueof("Orientation", _TOP_LEFT_ORIENTATION)) != _TOP_LEFT_ORIENTATION:
        raise InputError(f"{path} has Orientation {orientation:d}: save it with row 0 at the top and column 0 left.")
    image_axis = series.axes.rindex("Y")
    axis_sizes = zip(series.axes[:image_axis], series.shape, strict=False)
    dimensions = tuple(Dimension(code, size) for code, size in axis_sizes if size > 1)
    plane_count = math.prod(dimension.size for dimension in dimensions)

    if series.is_truncated:  # one IFD describes all the planes, which are contiguous
        if series.dataoffset + series.nbytes > tiff.filehandle.size:
            raise InputError(f"{path} declares {plane_count} images, but it is truncated.")
        readers = [(path.resolve(), partial(_read_contiguous, series, index)) for index in range(plane_count)]
    else:
        pages = [page for page in series if page is not None]
        if len(pages) != plane_count:
            raise InputError(
                f"{path} declares {plane_count} images, but only {len(pages)} can be found: "
                "a file of its dataset is missing or truncated."
            )
        readers = [(Path(page.parent.filehandle.path).resolve(), partial(_read_page, page)) for page in pages]

    scale = _get_value_scale(path, series)
    times_s, exposures_ms = _get_times_s(series), _parse_exposures_ms(tiff, series)
    planes = []
    for (file_path, read), indices in zip(readers, np.ndindex(*(size for _, size in dimensions)), strict=True):
        position = {code: index for (code, _), index in zip(dimensions, indices, strict=True)}
        time_s = times_s[position[TIME_AXIS]] if times_s and TIME_AXIS in position else None
        exposure_ms = exposures_ms.get(tuple(position.get(code, 0) for code in "TZC"))
        planes.append(Plane(file_path, partial(_read_scaled, file_path, read, scale), time_s, exposure_ms))
    channel_names = tuple(map(str, series.coords.get(CHANNEL_AXIS, ())))
    dtype = np.dtype(np.float32) if scale else series.dtype
    return PlaneStack(path, planes, dimensions, channel_names, keyframe.shape, dtype)


def _get_value_scale(path: Path, series: Any) -> tuple[float, float] | None:
    """Return the (offset, slope) of ImageJ's value calibration, which its signed 16-bit images rely on."""
    if "cf" not in series.attrs:
        return None
    if series.attrs["cf"] != _IMAGEJ_LINEAR_CALIBRATION:
        raise InputError(f"{path} has a non-linear ImageJ calibration: save it without one, or as 32-bit.")
    return float(series.attrs["c0"]), float(series.attrs["c1"])


def _get_times_s(series: Any) -> list[float]:
    """Return the time of each index along the T axis, or an empty list."""
    seconds_per_unit = _SECONDS_PER_UNIT.get(series.coord_units.get(TIME_AXIS))
    return [float(time) * seconds_per_unit for time in series.coords.get(TIME_AXIS, ())] if seconds_per_unit else []


def _parse_exposures_ms(tiff: tifffile.TiffFile, series: Any) -> dict[tuple[int, ...], float]:
    """Return the exposures in the OME-XML, by (t, z, c) index."""
    if not tiff.ome_metadata:
        return {}
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image")
    if len(images) != len(tiff.series):
        return {}
    exposures_ms = {}
    for plane in images[tiff.series.index(series)].iterfind("{*}Pixels/{*}Plane[@ExposureTime]"):
        indices = tuple(int(plane.get(f"The{code}", 0)) for code in "TZC")
        unit_ms = _MILLISECONDS_PER_OME_UNIT[plane.get("ExposureTimeUnit", "s")]
        if 0 < (exposure_ms := float(plane.attrib["ExposureTime"]) * unit_ms) < math.inf:
            exposures_ms[indices] = exposure_ms
    return exposures_ms


def _read_scaled(path: Path, read: Callable[[], Array], scale: tuple[float, float] | None) -> Array:
    with _translate_errors(path):
        image = read()
    return image if scale is None else scale[0] + scale[1] * image.astype(np.float32)


def _read_page(page: Any) -> Array:
    """Decode one page. Its file is open only during the call, because a dataset may have thousands of files."""
    file_handle = page.parent.filehandle
    if not page.databytecounts or not all(page.databytecounts):
        raise InputError(f"A page of {file_handle.path} lacks some of its pixels.")
    file_handle.open()
    with file_handle:
        return np.asarray(page.asarray())


def _read_contiguous(series: Any, index: int) -> Array:
    keyframe = series.keyframe
    dtype = series.dtype.newbyteorder(series.parent.byteorder)
    offset = series.dataoffset + index * keyframe.nbytes
    return np.fromfile(series.parent.filehandle.path, dtype, keyframe.size, offset=offset).reshape(keyframe.shape)
