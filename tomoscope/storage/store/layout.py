"""The file names in a scan directory, and a channel's metadata. docs/scan-format.md specifies them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.store import zarr3

FORMAT_VERSION = 1
FRAMES, RESULTS = "frames", "results"
EVENTS, JOURNAL, ROIS, PREVIEW = "events.jsonl", "journal.jsonl", "rois.json", "preview.png"
EDITS, EDITS_LOCK = "edits.jsonl", ".edits.lock"
LOCK = ".lock"  # held by the single writer
RESERVE = ".reserve"  # deleted when the disk is full, so that the scan can still be closed
_NON_IMAGE_AXES = {"sinogram": ("wavelength", "element", "sample"), "readings": ("row", "column")}


@dataclass(frozen=True)
class ChannelMetadata:
    """A Zarr group with one array, "0", that has one frame of `shape` in each chunk, and a journal of the frames."""

    directory: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        attributes = zarr3.read_attributes(directory)
        try:
            channel = cls(directory, tuple(map(int, attributes["frame_shape"])), np.dtype(attributes["data_type"]))
        except KeyError, TypeError, ValueError:
            raise zarr3.CorruptDataError(f"{directory / zarr3.METADATA} does not describe its frames") from None
        zarr3.check_frame(channel.shape, channel.dtype, directory)
        return channel

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def axes(self) -> tuple[str, ...]:
        return ("frame", *_NON_IMAGE_AXES.get(self.name, ("y", "x")))

    def get_chunk_path(self, index: int) -> Path:
        return self.directory / "0" / zarr3.format_chunk_name(index, 1 + len(self.shape))

    def encode_array_metadata(self, frame_count: int) -> bytes:
        """`frame_count` is padded to a fixed width, so that the file can be overwritten in place as the scan grows."""
        metadata = zarr3.encode_array_metadata((frame_count, *self.shape), (1, *self.shape), self.dtype, self.axes)
        return metadata.replace(b'"shape": [%d' % frame_count, b'"shape": [%10d' % frame_count)

    def build_attributes(self, header: ScanHeader) -> dict[str, Any]:
        attributes: dict[str, Any] = {"tomoscope": {"frame_shape": self.shape, "data_type": self.dtype.name}}
        if self.name not in _NON_IMAGE_AXES:
            pixel_mm = header.geometry.pixel_mm if isinstance(header.geometry, CameraGeometry) else 1.0
            axes = [{"name": "frame", "type": "frame"}, *zarr3.build_space_axes("yx")]
            attributes["ome"] = zarr3.build_ome_image(self.name, axes, (1.0, pixel_mm, pixel_mm), (0.0, 0.0, 0.0))
        return attributes
