"""Validated reading of HDF5 files that other programs wrote."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.storage.files import format_error
from tomoscope.storage.store.zarr3 import MAX_FRAME_BYTES

MAX_METADATA_VALUES = 2**25
MAX_TEXT_BYTES = 2**20


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """Open `path` read-only, and convert h5py's errors to InputError."""
    try:
        with _open_file(path) as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path} cannot be read as HDF5: {format_error(error)}.") from None


def _open_file(path: Path) -> Any:
    """Open `path` without locking, or with locking if this process already holds the HDF5 lock."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        return h5py.File(path, "r")


def get_stored_dataset(file: Any, name: str, path: Path) -> Any:
    """Return the dataset `name`, provided that its values are inside the file."""
    is_external = isinstance(file.get(name, getlink=True), h5py.ExternalLink)
    dataset: Any = None if is_external else file[name]
    if not is_external and not isinstance(dataset, h5py.Dataset):
        raise InputError(f"{name} in {path} is a group, where an array is required.")
    if is_external or dataset.external or dataset.is_virtual or dataset.file != file:
        raise InputError(f"{name} in {path} points to another file; save it with its samples inside.")
    return dataset


def check_allocated(dataset: Any, path: Path) -> None:
    """Reject a `dataset` with unwritten values, which HDF5 would read as zeros."""
    location = f"{dataset.name.lstrip('/')} in {path}"
    if dataset.chunks is None:
        is_allocated = dataset.id.get_storage_size() >= dataset.nbytes
    elif math.prod(dataset.chunks) * dataset.dtype.itemsize > 2 * MAX_FRAME_BYTES:
        raise InputError(f"{location} is stored in chunks past the limit of {MAX_FRAME_BYTES >> 19} MB each.")
    else:
        chunk_counts = (math.ceil(size / chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        is_allocated = dataset.id.get_num_chunks() >= math.prod(chunk_counts)
    if not is_allocated:
        raise InputError(f"{location} claims {' x '.join(map(str, dataset.shape))} values, but the file holds fewer.")


def read_numbers(file: Any, *names: str) -> Array:
    """Return the first of the numeric fields `names` that has a finite value, as float64, or else an empty array.

    PACFISH stores the text "None" for an absent field, and PATATO stores NaN. Other text is an error.
    """
    for name in names:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset) or not dataset.size:
            continue
        if dataset.size > MAX_METADATA_VALUES:
            raise ValueError(f"{name} claims {dataset.size:,} values, past the limit of {MAX_METADATA_VALUES:,}")
        if dataset.dtype.kind not in "iuf" and dataset.shape == () and read_text(file, name) in ("", "None"):
            continue
        try:
            values = np.asarray(dataset[()]).astype(float)
        except TypeError, ValueError:
            raise ValueError(f"{name} is not numeric") from None
        if np.isfinite(values).any():
            return values
    return np.empty(0)


def read_text(file: Any, name: str) -> str:
    """Return the string field `name`, or "" if it is absent."""
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset) or dataset.size != 1 or dataset.nbytes > MAX_TEXT_BYTES:
        return ""
    return decode_text(dataset[()])


def decode_text(value: Any) -> str:
    """Convert the value of a string dataset or attribute to `str`."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
