"""The import formats. To add one, write its reader and add an `Importer` to `IMPORTERS`.

Detection reads little of a file, and each reader is imported on first use, so this module is cheap to import.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tomoscope.core.errors import InputError
from tomoscope.storage.importers import signatures

if TYPE_CHECKING:  # the command line's help imports this module, and must not load NumPy
    from tomoscope.core.scan import Modality, Scan

MAX_SEARCH_DEPTH = 3  # study, animal, day
_TIFF_SUFFIXES = (".tif", ".tiff")
_MAX_TABLE_HEADER_BYTES = 2**18
_POSITION_COLUMN = re.compile(rb"(?:source|detector)[\W_]+[xyz][\W_]+mm", re.IGNORECASE)


@dataclass(frozen=True)
class Importer:
    """`read` takes the path, followed by the layout if `needs_layout`."""

    name: str
    title: str
    modality: Modality
    detect: Callable[[Path], bool]
    read: Callable[..., Scan]
    needs_layout: bool = False


def _is_ithera(path: Path) -> bool:
    return any(path.glob("*.msot")) if path.is_dir() else path.suffix.lower() == ".msot"


def _read_ithera(path: Path) -> Scan:
    from tomoscope.storage.importers.ithera import open_ithera

    return open_ithera(path)


def _is_ipasc(path: Path) -> bool:
    return signatures.has_hdf5_nodes(path, "binary_time_series_data")


def _read_ipasc(path: Path) -> Scan:
    from tomoscope.storage.importers.ipasc import open_ipasc

    return open_ipasc(path)


def _is_patato(path: Path) -> bool:
    return signatures.has_hdf5_nodes(path, "raw_data", "GEOMETRY")


def _read_patato(path: Path) -> Scan:
    from tomoscope.storage.importers.patato import open_patato

    return open_patato(path)


def _is_array_file(path: Path) -> bool:
    prefix = signatures.read_prefix(path)
    has_suffix = path.is_file() and path.suffix.lower() in (".npy", ".mat")  # MATLAB 4 files have no signature
    return has_suffix or prefix.startswith((signatures.NPY, signatures.MATLAB)) or signatures.is_hdf5(path)


def _read_array_file(path: Path, layout: Any) -> Scan:
    from tomoscope.storage.importers.raw_sinograms import open_sinograms

    return open_sinograms(path, layout)


def _is_tiff_stack(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _TIFF_SUFFIXES or signatures.read_prefix(path).startswith(signatures.TIFF)
    from tomoscope.storage.importers.tiff.stacks import is_tiff_source

    return is_tiff_source(path)


def _read_tiff_stack(path: Path, layout: Any) -> Scan:
    from tomoscope.storage.importers.tiff.stacks import open_stacks

    return open_stacks(path, layout)


def _is_readings_table(path: Path) -> bool:
    """Whether the file is text with a line that names position columns. The reader reports any missing column."""
    prefix = signatures.read_prefix(path, _MAX_TABLE_HEADER_BYTES)
    return signatures.is_text(prefix) and any(len(_POSITION_COLUMN.findall(line)) > 1 for line in prefix.splitlines())


def _read_readings_table(path: Path) -> Scan:
    from tomoscope.storage.importers.readings import open_readings

    return open_readings(path)


# The first match is used, so the self-describing HDF5 formats precede bare arrays.
IMPORTERS = (
    Importer("ithera", "iThera scan", "pat", _is_ithera, _read_ithera),
    Importer("ipasc", "IPASC file", "pat", _is_ipasc, _read_ipasc),
    Importer("patato", "PATATO file", "pat", _is_patato, _read_patato),
    Importer("sinograms", "Bare sinograms", "pat", _is_array_file, _read_array_file, True),
    Importer("tiff", "TIFF stacks", "fmt", _is_tiff_stack, _read_tiff_stack, True),
    Importer("readings", "Readings table", "fmt", _is_readings_table, _read_readings_table),
)


def detect_importer(path: Path, *, with_layout: bool | None = None) -> Importer | None:
    """Return the first importer that recognises `path`, optionally among those with `needs_layout == with_layout`."""
    candidates = (importer for importer in IMPORTERS if with_layout in (None, importer.needs_layout))
    return next((importer for importer in candidates if importer.detect(path)), None)


def needs_layout(path: Path) -> bool:
    """Whether `path` holds bare data. An unreadable path gives False, so that opening it reports the cause."""
    with suppress(InputError, OSError):
        importer = detect_importer(path)
        return importer is not None and importer.needs_layout
    return False


def find_recordings(directory: Path, modality: Modality | None = None, depth: int = MAX_SEARCH_DEPTH) -> list[Path]:
    """Return the self-describing recordings below `directory`, sorted by name. Stored scans are not searched."""
    return list(_iterate_recordings(directory, modality, depth))


def _iterate_recordings(directory: Path, modality: Modality | None, depth: int) -> Iterator[Path]:
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except PermissionError:
        return
    for path in paths:
        if os.path.isfile(path / "zarr.json"):  # noqa: PTH113 - also False for an inaccessible directory
            continue
        try:
            importer = detect_importer(path, with_layout=False)
        except InputError, OSError:
            if path.is_file():
                yield path  # a damaged recording is reported when it is opened, not skipped
            continue
        if importer is not None:
            if modality in (None, importer.modality):
                yield path
        elif depth > 1 and path.is_dir():
            yield from _iterate_recordings(path, modality, depth - 1)
