"""A body's mask or labelled CT volume. The file is read once, and its voxels are stored with the sample."""

import base64
import math
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from tomoscope.core.arrays import Array
from tomoscope.core.parsing.nifti_labels import MAX_LABELS, MAX_VOXELS, read_label_grid
from tomoscope.core.record import Record

Absorption = Annotated[float, Field(ge=0, le=0.3)]
Scattering = Annotated[float, Field(ge=0.2, le=5)]

_MAX_LISTED_LABELS = 20


class Tissue(Record):
    name: str = ""
    mua_per_mm: Absorption
    musp_per_mm: Scattering


class Voxels(Record):
    """Cubic voxels along the file's world axes, in the body's bounding box."""

    origin_xyz_mm: tuple[float, float, float] = Field(description="Centre of the first voxel")
    step_mm: float = Field(ge=0.05, le=5)
    counts_xyz: tuple[PositiveInt, PositiveInt, PositiveInt]
    labels: tuple[int, ...] = Field(max_length=MAX_LABELS + 1, description="The label of each byte value")
    data: str = Field(repr=False, description="One byte per voxel, x fastest, zlib-compressed and Base64-encoded")

    @classmethod
    def from_nifti(cls, path: Path) -> Self:
        grid = read_label_grid(path)
        return cls(
            origin_xyz_mm=tuple(grid.origin_xyz_mm),
            step_mm=grid.step_mm,
            counts_xyz=grid.label_indices.shape[::-1],
            labels=tuple(int(label) for label in grid.labels),
            data=base64.b64encode(zlib.compress(grid.label_indices.tobytes())).decode(),
        )

    @model_validator(mode="after")
    def _validate_data(self) -> Self:
        try:
            is_valid = math.prod(self.counts_xyz) <= MAX_VOXELS and self.decode_indices().max() < len(self.labels)
        except zlib.error, ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("data is damaged: it does not match counts_xyz and labels")
        return self

    def decode_indices(self) -> Array:
        """Return the (z, y, x) indices into `labels`. Index 0 is air."""
        compressed_data = base64.b64decode(self.data)
        data = zlib.decompressobj().decompress(compressed_data, math.prod(self.counts_xyz))
        return np.frombuffer(data, np.uint8).reshape(self.counts_xyz[::-1])


class Volume(Record):
    """Stage coordinates are the file's world coordinates with `up` rotated to +z, then `turn_deg`, then `shift_mm`."""

    file: str = Field(description="A NIfTI file: 0 outside the body, and an integer label for each tissue")
    tissues: dict[int, Tissue] = Field({}, description="By label; the other labels have the sample's optics")
    up: Literal["+x", "-x", "+y", "-y", "+z", "-z"] = "+z"
    turn_deg: float | None = Field(None, ge=-360, le=360, description="Without shift_mm too, fitted to silhouettes")
    shift_mm: tuple[float, float, float] | None = None
    voxels: Voxels | None = Field(None, repr=False, validate_default=True, description="Read from the file")

    @field_validator("file", mode="before")
    @classmethod
    def _convert_path_to_string(cls, file: Any) -> Any:
        return str(file) if isinstance(file, Path) else file

    @field_validator("up", mode="before")
    @classmethod
    def _normalise_axis(cls, up: Any) -> Any:
        return up.lower().rjust(2, "+") if isinstance(up, str) else up

    @field_validator("voxels")
    @classmethod
    def _read_voxels(cls, voxels: Voxels | None, info: ValidationInfo) -> Voxels | None:
        if voxels is None and "file" in info.data:
            return Voxels.from_nifti(Path(info.data["file"]))
        return voxels

    @model_validator(mode="after")
    def _validate_tissue_labels(self) -> Self:
        assert self.voxels is not None
        body_labels = self.voxels.labels[1:]
        if missing_labels := sorted(self.tissues.keys() - set(body_labels)):
            labels_text = ", ".join(map(str, body_labels[:_MAX_LISTED_LABELS]))
            ellipsis = ", ..." if len(body_labels) > _MAX_LISTED_LABELS else ""
            raise ValueError(
                f"the body in {self.file} has no label {missing_labels[0]}, but only {labels_text}{ellipsis}"
            )
        return self

    @property
    def has_placement(self) -> bool:
        """Whether the position on the stage is specified."""
        return self.turn_deg is not None or self.shift_mm is not None
