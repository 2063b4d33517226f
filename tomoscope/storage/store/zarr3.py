"""The subset of Zarr v3 and OME-Zarr 0.5 that scans use, implemented directly.

zarr-python neither syncs what it writes nor reports a missing chunk, and takes 0.3 s to import.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.storage.files import sync_directory, write_synced

MAX_FRAME_BYTES = 256 * 2**20
METADATA = "zarr.json"
_CHECKSUM_ATTRIBUTE = "tomoscope_crc32c"


class CorruptDataError(Exception):
    """The stored bytes are corrupt. The message completes the sentence "it is damaged: ..."."""


def check_frame(shape: Sequence[int], dtype: np.dtype[Any], source: object) -> None:
    """Reject a non-real, empty or oversize frame before allocating it. `source` names it in the error."""
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(f"{source} holds values of type {dtype}, where real numbers are needed.")
    shape_text = " x ".join(map(str, shape))
    if min(shape, default=0) < 1:
        raise InputError(f"{source} holds no samples: its frames are {shape_text}.")
    if math.prod(shape) * dtype.itemsize > MAX_FRAME_BYTES:
        raise InputError(
            f"{source} claims frames of {shape_text} values, past the limit of {MAX_FRAME_BYTES >> 20} MB each."
        )


def encode_chunk(chunk: Array) -> bytes:
    """Return the little-endian chunk, compressed by Blosc and followed by its CRC-32C."""
    little_endian = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
    compressed: bytes = blosc.compress(little_endian, b"lz4", 1, blosc.BITSHUFFLE)
    return compressed + int(google_crc32c.value(compressed)).to_bytes(4, "little")


def read_chunk(path: Path, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise CorruptDataError("its file is missing") from None
    compressed = data[:-4]
    if google_crc32c.value(compressed) != int.from_bytes(data[-4:], "little"):
        raise CorruptDataError("its checksum does not match")
    if int.from_bytes(compressed[4:8], "little") != math.prod(shape) * dtype.itemsize:  # Blosc's uncompressed size
        raise CorruptDataError("its size is wrong")
    chunk = np.empty(shape, dtype.newbyteorder("<"))
    try:
        blosc.decompress(compressed, chunk)
    except RuntimeError:
        raise CorruptDataError("it does not decompress") from None
    return chunk


def format_chunk_name(index: int, axis_count: int) -> str:
    """Return the file name of the chunk at `index` on the first axis, which spans all other axes."""
    return f"c.{index}" + ".0" * (axis_count - 1)


def encode_array_metadata(
    shape: Sequence[int], chunks: Sequence[int], dtype: np.dtype[Any], axes: Sequence[str]
) -> bytes:
    compression = {"cname": "lz4", "clevel": 1, "shuffle": "bitshuffle", "typesize": dtype.itemsize, "blocksize": 0}
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "NaN" if dtype.kind == "f" else 0,
        "codecs": [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "blosc", "configuration": compression},
            {"name": "crc32c"},
        ],
        "dimension_names": list(axes),
    }
    return json.dumps(metadata).encode()


def write_group(directory: Path, attributes: Mapping[str, Any] | None = None) -> None:
    directory.mkdir(exist_ok=True)
    attributes = dict(attributes or {})
    if "tomoscope" in attributes:
        attributes[_CHECKSUM_ATTRIBUTE] = _compute_checksum(attributes["tomoscope"])
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    write_synced(directory / METADATA, json.dumps(metadata, indent=1).encode())
    sync_directory(directory)


def read_metadata(directory: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((directory / METADATA).read_bytes())
    except FileNotFoundError:
        raise CorruptDataError(f"{directory / METADATA} is missing") from None
    except ValueError, RecursionError:
        metadata = None
    if not isinstance(metadata, dict):
        raise CorruptDataError(f"{directory / METADATA} is not valid JSON")
    return metadata


def read_attributes(directory: Path) -> dict[str, Any]:
    """Return a group's `tomoscope` attribute, or {} for another program's group."""
    attributes = read_metadata(directory).get("attributes")
    fields = attributes.get("tomoscope") if isinstance(attributes, dict) else None
    return fields if isinstance(fields, dict) else {}


def check_metadata(directory: Path) -> None:
    """Verify the `tomoscope` attribute's checksum. Opening skips this, so that a hand-corrected header opens."""
    attributes = read_metadata(directory).get("attributes")
    fields = read_attributes(directory)
    if fields and isinstance(attributes, dict) and attributes.get(_CHECKSUM_ATTRIBUTE) != _compute_checksum(fields):
        raise CorruptDataError(f"{directory / METADATA} has changed since it was written")


def _compute_checksum(fields: Any) -> str:
    return f"{google_crc32c.value(json.dumps(fields, sort_keys=True).encode()):08x}"


def build_ome_image(
    name: str, axes: Sequence[Mapping[str, str]], scale: Sequence[float], origin: Sequence[float]
) -> Any:
    """Return the `ome` attribute of a group whose one resolution level is the array "0"."""
    transforms = [{"type": "scale", "scale": list(scale)}, {"type": "translation", "translation": list(origin)}]
    level = {"path": "0", "coordinateTransformations": transforms}
    return {"version": "0.5", "multiscales": [{"name": name, "axes": list(axes), "datasets": [level]}]}


def build_space_axes(names: str) -> list[dict[str, str]]:
    return [{"name": name, "type": "space", "unit": "millimeter"} for name in names]
