"""Selects one numeric array in a .npy, MATLAB or HDF5 file."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.storage.files import format_error
from tomoscope.storage.importers import signatures
from tomoscope.storage.importers.hdf5 import check_allocated, get_stored_dataset, open_hdf5

_MAX_MATLAB_VALUES = 2**27  # a variable from before version 7.3 cannot be read partially
_MAX_STRUCT_DEPTH = 8
_MAX_LISTED_NAMES = 8

type _Index = tuple[int | slice, ...]
type _Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class StoredArray:
    """An array on disk, with its axes in the order of NumPy's `shape` or MATLAB's `size`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_slice: Callable[[_Index], Array]


def open_array(path: Path, dataset_name: str | None) -> StoredArray:
    """Dots or slashes in `dataset_name` separate a struct or group from its field."""
    if signatures.is_hdf5(path):
        return _open_hdf5_array(path, dataset_name)
    if signatures.read_prefix(path).startswith(signatures.NPY) or path.suffix.lower() == ".npy":
        return _open_npy_array(path)
    return _open_matlab_array(path, dataset_name)


def _normalise_name(name: str) -> str:
    return name.strip("/").replace("/", ".")


def _select_array(path: Path, shapes: _Shapes, requested_name: str | None) -> str:
    """Return the name of the requested array, or else of the only one that could be a sinogram."""
    if not shapes:
        raise InputError(f"{path} has no array.")
    candidates = [name for name, shape in shapes.items() if sum(size > 3 for size in shape) >= 2]
    if requested_name:
        matches = [name for name in shapes if _normalise_name(name) == _normalise_name(requested_name)]
        problem = f"has no array named {requested_name!r}"
    else:
        matches, problem = candidates, f"has {len(candidates)} arrays that could be the sinogram"
    if len(matches) == 1:
        return matches[0]
    names = (candidates or list(shapes))[:_MAX_LISTED_NAMES]
    listing = ", ".join(f"{name} ({' x '.join(map(str, shapes[name]))})" for name in names)
    raise InputError(f"{path} {problem}: name one with --dataset, from {listing}.")


def _open_npy_array(path: Path) -> StoredArray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # the header parser raises many exception types
        raise InputError(f"{path} is not a complete .npy file of numbers: {format_error(error)}.") from None
    return StoredArray(array.shape, array.dtype, array.__getitem__)


def _iterate_fields(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Array]]:
    """Yield the numeric arrays inside a `loadmat` struct or cell, named as in MATLAB: `a.b`, `a(2).b` or `a{2}`."""
    if not isinstance(value, np.ndarray) or depth > _MAX_STRUCT_DEPTH:
        return
    if value.dtype.names:
        for number, element in enumerate(value.ravel("F"), 1):
            prefix = name if value.size == 1 else f"{name}({number})"
            for field_name in value.dtype.names:
                yield from _iterate_fields(f"{prefix}.{field_name}", element[field_name], depth + 1)
    elif value.dtype.kind == "O":
        for number, element in enumerate(value.ravel("F"), 1):
            yield from _iterate_fields(f"{name}{{{number}}}", element, depth + 1)
    elif value.dtype.kind in "iufc":
        yield name, value


def _open_matlab_array(path: Path, dataset_name: str | None) -> StoredArray:
    from scipy.io import loadmat, whosmat

    try:
        variables = whosmat(path)
        shapes = {name: shape for name, shape, kind in variables if kind in ("double", "single") or "int" in kind}
        containers = [name for name, _, kind in variables if kind in ("struct", "cell")]
        fields: dict[str, Array] = {}
        if containers and dataset_name not in shapes:  # a container's fields are known only once it is loaded
            loaded_variables = loadmat(path, variable_names=containers)
            fields = dict(field for name in containers for field in _iterate_fields(name, loaded_variables[name]))
        name = _select_array(path, shapes | {name: field.shape for name, field in fields.items()}, dataset_name)
        if name in shapes and math.prod(shapes[name]) > _MAX_MATLAB_VALUES:
            raise InputError(f"{name} in {path} has more than {_MAX_MATLAB_VALUES:,} values: save it with -v7.3.")
        array = fields[name] if name in fields else loadmat(path, variable_names=[name])[name]
    except InputError:
        raise
    except Exception as error:  # SciPy's reader raises many exception types
        raise InputError(f"{path} is not a complete MATLAB file: {format_error(error)}.") from None
    return StoredArray(array.shape, array.dtype, array.__getitem__)


def _get_axis_step(dataset: Any) -> int:
    """Return -1 for a MATLAB 7.3 dataset, whose axes are stored in reverse, and otherwise 1."""
    return -1 if "MATLAB_class" in dataset.attrs else 1


def _open_hdf5_array(path: Path, dataset_name: str | None) -> StoredArray:
    shapes: dict[str, tuple[int, ...]] = {}

    def collect_shape(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape and not name.startswith("#"):
            shapes[name] = node.shape[:: _get_axis_step(node)]

    with open_hdf5(path) as file:
        file.visititems(collect_shape)
        name = _select_array(path, shapes, dataset_name)
        dataset = get_stored_dataset(file, name, path)
        check_allocated(dataset, path)
        dtype, axis_step = dataset.dtype, _get_axis_step(dataset)
        # The CF convention for packed data, which netCDF-4 files follow.
        scale = float(np.asarray(dataset.attrs.get("scale_factor", 1)).item())
        offset = float(np.asarray(dataset.attrs.get("add_offset", 0)).item())

    def read_slice(index: _Index) -> Array:
        with open_hdf5(path) as file:
            block: Array = file[name][index[::axis_step]]
        if (scale, offset) != (1, 0):
            block = block.astype(np.promote_types(dtype, np.float32)) * scale + offset
        return block if axis_step == 1 else block.T

    return StoredArray(shapes[name], dtype, read_slice)
