"""Results inside a scan: numbered OME-Zarr images that are written atomically and never replaced."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator

from tomoscope import __version__
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError, ScanError, TomoscopeError
from tomoscope.core.notes import Note, NoteCode
from tomoscope.core.record import Record
from tomoscope.core.result import PRIMARY_QUANTITIES, AxisName, OrganAmount, Quantity, Result, Target, format_label
from tomoscope.core.scan import Modality
from tomoscope.storage.files import (
    format_error,
    reserve_temporary_path,
    retry_while_in_use,
    sync_directory,
    write_synced,
)
from tomoscope.storage.store import layout, zarr3
from tomoscope.storage.store.reader import convert_storage_errors, is_stored_scan

# Optional maps on the image's grid, each stored as a subgroup of that name. uint8 holds a boolean mask.
_MAP_DTYPES = {"body": "uint8", "measured": "uint8", "uncertainty": "float32", "labels": "int32"}
_CLASSICAL_GROUP = "classical"
_METADATA_FIELDS = (
    *("method", "unit", "origin_mm", "spacing_mm", "options", "weights_sha256", "targets", "notes"),
    *("modality", "quantity", "axes", "frame", "component", "request", "input_frame_count", "organs"),
)

# What version 0.1.0 wrote. These describe stored files, so they do not follow later changes to methods or messages.
_V1_FMT_METHODS = ("map-pgan", "l2", "l1", "l0")
_V1_NOTE_PATTERNS: dict[NoteCode, str] = {
    "saturated": r"readings were saturated",
    "poor_fit": r"explain these readings poorly",
    "data_excluded": r"^Left out as dead|had no excitation light|planned projections were acquired",
    "method_substituted": r"in place of PA-GAN|^MAP-PGAN was not trained for .* was used",
    "relative_scale": r"amounts are only relative|not corrected for it",
}
_V1_PARTIAL_SCAN_PATTERN = r"Only (\d+) of the \d+ planned projections"


def _validate_note(value: Any) -> Note:
    if not isinstance(value, str):
        raise ValueError("a note must be text")
    return value if isinstance(value, Note) else Note(value)


class ResultInfo(Record):
    """A result's stored metadata: everything except its pixels. See `Result` for the fields that they share."""

    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    software: str = __version__
    modality: Modality
    quantity: Quantity
    component: str | None = None
    frame: int = 0
    method: str
    unit: str
    axes: tuple[AxisName, ...]
    shape: tuple[int, ...]
    origin_mm: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    options: dict[str, Any]
    request: dict[str, Any] = Field(default_factory=dict)
    request_digest: str | None = Field(None, description="SHA-256 of the request and of the files that it names")
    input_frame_count: int | None = None
    weights_sha256: str | None = None
    targets: tuple[Target, ...] = ()
    organs: tuple[OrganAmount, ...] = ()
    notes: tuple[Annotated[Note, PlainValidator(_validate_note), PlainSerializer(str)], ...] = ()
    residual: float | None = None

    @property
    def label(self) -> str:
        return format_label(self.method, self.component)


def _migrate_v1_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that version 0.1.0 did not store, from its method, options and note texts."""
    options, notes = attributes["options"], attributes.get("notes", [])
    modality: Modality = "fmt" if attributes["method"] in _V1_FMT_METHODS else "pat"
    component = options.get("unmixed")
    quantity: Quantity = PRIMARY_QUANTITIES[modality]
    if component:
        quantity = "oxygen_saturation" if component == "sO2" else "concentration"
    partial_scan = re.search(_V1_PARTIAL_SCAN_PATTERN, " ".join(notes))

    request = attributes.get("request")
    if request is None or request.keys() & {"unfinished", "unmixed"}:
        # The request was not recorded. The resolved options stand in, except those that vary within a scan.
        excluded = {"unmixed", "unmixed_from_nm", "sound_speed_m_s"} | ({"projections"} if partial_scan else set())
        request = {name: value for name, value in options.items() if value is not None and name not in excluded}
        request["method"] = attributes["method"]
    else:
        # Files were recorded as digests, and the options hold their paths or contents.
        file_options = {name: options.get(name) for name in ("weights", "sample") if name in request}
        request = {name: value for name, value in request.items() if name != "all_frames"} | file_options

    return attributes | {
        "modality": modality,
        "quantity": quantity,
        "axes": ("z", "y", "x") if modality == "fmt" else ("y", "x"),
        "frame": options.get("frame") or 0,
        "component": component,
        "request": request,
        "input_frame_count": 2 * int(partial_scan[1]) if partial_scan else None,  # two channels per projection
        "note_codes": [_classify_v1_note(text) for text in notes],
    }


def _classify_v1_note(text: str) -> NoteCode:
    return next((code for code, pattern in _V1_NOTE_PATTERNS.items() if re.search(pattern, text)), "general")


def _parse_attributes(attributes: dict[str, Any], source: str) -> ResultInfo:
    """Parse a result group's attributes, in which `note_codes` runs parallel to `notes`."""
    try:
        fields = dict(attributes) if "modality" in attributes else _migrate_v1_attributes(attributes)
        fields["notes"] = [Note(*pair) for pair in zip(fields.get("notes", []), fields.pop("note_codes"), strict=True)]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"invalid attributes: {error}") from None
    return ResultInfo.parse(fields, source)


@dataclass(frozen=True)
class StoredResult:
    """A result's directory and metadata. `load` reads its pixels."""

    path: Path
    info: ResultInfo

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with convert_storage_errors(f"The result {path}"):
            return cls(path, _parse_attributes(zarr3.read_attributes(path), str(path)))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def preview(self) -> Path | None:
        preview_path = self.path / layout.PREVIEW
        return preview_path if preview_path.is_file() else None

    def load(self) -> Result:
        """Read the result. Its residual and classical image are None unless they were stored with it."""
        classical_path = self.path / _CLASSICAL_GROUP
        fields = {name: getattr(self.info, name) for name in _METADATA_FIELDS}
        for name, dtype in _MAP_DTYPES.items():
            if (self.path / name).is_dir():
                pixels = self._read_pixels(self.path / name, np.dtype(dtype))
                fields[name] = pixels.astype(bool) if dtype == "uint8" else pixels
        return Result(
            image=self._read_pixels(self.path, np.dtype("float32")),
            compute_residual=lambda: self.info.residual,
            compute_classical=lambda: self.from_path(classical_path).load() if classical_path.is_dir() else None,
            **fields,
        )

    def _read_pixels(self, group: Path, dtype: np.dtype[Any]) -> Array:
        shape = self.info.shape
        zarr3.check_frame(shape, dtype, self.path)
        with convert_storage_errors(f"The result {self.path}"):
            return zarr3.read_chunk(group / "0" / zarr3.format_chunk_name(0, len(shape)), shape, dtype)


def describe_result(result: Result, request_digest: str | None = None) -> ResultInfo:
    """Return the metadata of `result`. The residual is included only if it has already been computed."""
    residual = vars(result).get("residual")
    return ResultInfo(
        shape=result.image.shape,
        request_digest=request_digest,
        residual=residual if residual is not None and np.isfinite(residual) else None,
        **{name: getattr(result, name) for name in _METADATA_FIELDS},
    )


def add_result(
    scan_path: Path, result: Result, preview_png: bytes | None = None, request_digest: str | None = None
) -> StoredResult:
    """Store `result` under the next number, with its residual and classical image if they have been computed."""
    if not is_stored_scan(scan_path):
        raise InputError(f"{scan_path} is not a tomoscope scan, so it cannot hold results.")
    results_directory = scan_path / layout.RESULTS
    try:
        with reserve_temporary_path(results_directory / "new") as temporary_path:
            info = _write_result(temporary_path, result, request_digest)
            if preview_png is not None:
                write_synced(temporary_path / layout.PREVIEW, preview_png)
            path = retry_while_in_use(lambda: _rename_to_next_number(temporary_path))
        sync_directory(results_directory)
    except OSError as error:
        raise ScanError(
            f"The result could not be stored in {scan_path} ({format_error(error)}); the scan is whole."
        ) from None
    return StoredResult(path, info)


def list_result_names(scan_path: Path) -> list[str]:
    """List the names of a scan's results, oldest first. A file in another format has none."""
    results_directory = scan_path / layout.RESULTS
    if not results_directory.is_dir():
        return []
    names = os.listdir(results_directory)  # noqa: PTH208 - there may be thousands, and only the names are needed
    return sorted((name for name in names if name.isdecimal()), key=int)


def list_results(scan_path: Path) -> list[StoredResult]:
    """List a scan's readable results, oldest first."""
    return list(iterate_newest_results(scan_path))[::-1]


def iterate_newest_results(scan_path: Path) -> Iterator[StoredResult]:
    """Iterate over a scan's results, newest first. A corrupt result is skipped; `info --verify` reports it."""
    for name in reversed(list_result_names(scan_path)):
        with suppress(TomoscopeError):
            yield StoredResult.from_path(scan_path / layout.RESULTS / name)


def find_result(scan_path: Path, name: str | int | None = None) -> StoredResult:
    """Open the result numbered `name`, or the newest if `name` is None."""
    results_directory = scan_path / layout.RESULTS
    if str(name).isdecimal() and (path := results_directory / str(name).zfill(4)).is_dir():
        return StoredResult.from_path(path)
    names = list_result_names(scan_path)
    if not names:
        raise InputError(f"{scan_path} has no result yet: run `tomoscope reconstruct` on it.")
    if name is not None:
        raise InputError(f"{scan_path} has no result {name}: they run from {int(names[0])} to {int(names[-1])}.")
    return StoredResult.from_path(results_directory / names[-1])


def _rename_to_next_number(temporary_path: Path) -> Path:
    """Renaming onto a non-empty directory fails, so concurrent processes never get the same number."""
    while True:
        names = list_result_names(temporary_path.parent.parent)
        number = int(names[-1]) + 1 if names else 1
        path = temporary_path.with_name(f"{number:04d}")
        try:
            return temporary_path.rename(path)
        except OSError:
            if not path.exists():
                raise


def _write_result(group: Path, result: Result, request_digest: str | None = None) -> ResultInfo:
    info = describe_result(result, request_digest)
    attributes = info.model_dump(mode="json") | {"note_codes": [note.code for note in info.notes]}
    _write_image(group, result.label, result.image.astype(np.float32, copy=False), info, attributes)
    for name, dtype in _MAP_DTYPES.items():
        if (pixels := getattr(result, name)) is not None:
            _write_image(group / name, name, pixels.astype(dtype), info, {})
    if (classical := vars(result).get("classical")) is not None:
        _write_result(group / _CLASSICAL_GROUP, classical)
    return info


def _write_image(group: Path, name: str, pixels: Array, info: ResultInfo, attributes: dict[str, Any]) -> None:
    """Write `pixels` as a single-chunk OME-Zarr image on the grid of `info`."""
    axes = "".join(info.axes)
    array_path = group / "0"
    array_path.mkdir(parents=True)
    write_synced(array_path / zarr3.format_chunk_name(0, pixels.ndim), zarr3.encode_chunk(pixels))
    write_synced(
        array_path / zarr3.METADATA, zarr3.encode_array_metadata(pixels.shape, pixels.shape, pixels.dtype, axes)
    )
    sync_directory(array_path)
    ome = zarr3.build_ome_image(name, zarr3.build_space_axes(axes), info.spacing_mm, info.origin_mm)
    zarr3.write_group(group, {"ome": ome, "tomoscope": attributes})
