"""Finds the scans in a directory, and summarises each without reading its frames."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tomoscope.core.errors import InputError, TomoscopeError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.sample import BASELINE
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.importers.registry import MAX_SEARCH_DEPTH, detect_importer, find_recordings
from tomoscope.storage.opening import open_scan
from tomoscope.storage.results import list_result_names
from tomoscope.storage.store.copying import compute_source_fingerprint
from tomoscope.storage.store.reader import StoredScan, is_stored_scan


@dataclass(frozen=True)
class ScanSummary:
    """The summary of one scan. A scan that does not open has a `problem` and no `header`."""

    path: Path
    header: ScanHeader | None = None
    outcome: str = "unreadable"
    frame_count: int = 0
    result_count: int = 0
    problem: str | None = None
    exclusion_reason: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, for a table or JSON."""
        fields: dict[str, Any] = {"scan": str(self.path)}
        if header := self.header:
            fields |= {name: getattr(header.sample, name, "") for name in ("study", "animal", "group")}
            if header.sample:
                fields["timepoint"] = BASELINE if header.sample.is_baseline else header.sample.timepoint
            created = header.created.astimezone().isoformat(" ", "minutes")
            fields |= {"created": created, "modality": header.modality, "simulated": header.simulated}
        return fields | {
            "outcome": self.outcome,
            "frames": self.frame_count,
            "results": self.result_count,
            "problem": self.problem,
            "excluded": self.exclusion_reason,
        }


def find_scans(directory: Path, depth: int = MAX_SEARCH_DEPTH) -> list[Path]:
    """Return the stored scans up to `depth` levels below `directory`, by name. Hidden directories are skipped."""
    scan_paths = []
    with suppress(PermissionError):
        with os.scandir(directory) as entries:
            names = sorted(entry.name for entry in entries if not entry.name.startswith(".") and entry.is_dir())
        for path in (directory / name for name in names):
            if path.suffix == ".zarr" or is_stored_scan(path):
                scan_paths.append(path)
            elif depth > 1:
                scan_paths += find_scans(path, depth - 1)
    return scan_paths


def list_scans(directory: str | Path, *, include_recordings: bool = False) -> list[ScanSummary]:
    """Summarise the scans, newest first, followed by those that do not open.

    `include_recordings` adds other programs' recordings that have not been imported.
    """
    directory = expand_user_path(directory)
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    summaries = map(
        _summarise_scan, _find_scans_and_recordings(directory) if include_recordings else find_scans(directory)
    )
    return sorted(summaries, key=lambda summary: -summary.header.created.timestamp() if summary.header else 0)


def is_study(path: Path) -> bool:
    """Whether `path` is a directory of scans or recordings, and not itself one."""
    if not path.is_dir() or is_stored_scan(path):
        return False
    return bool(find_scans(path)) or (detect_importer(path, with_layout=False) is None and bool(find_recordings(path)))


def expand_directories(paths: Iterable[Path]) -> list[Path]:
    """Replace each study directory by its scans and recordings, and remove duplicates."""
    members = (
        member
        for path in map(expand_user_path, paths)
        for member in (_find_scans_and_recordings(path) if is_study(path) else [path])
    )
    return list({os.path.realpath(member): member for member in members}.values())


def find_imported_scan(source: Path, directory: Path) -> Path | None:
    """Return a scan under `directory` that was made from the recording `source` in its current state."""
    scan_paths = find_scans(directory) if directory.is_dir() else []
    return next((path for path in scan_paths if is_copy_of(path, source)), None)


def is_copy_of(scan_path: Path, source: Path) -> bool:
    """Return whether the scan at `scan_path` was copied from `source` in its current state."""
    with suppress(TomoscopeError, OSError):
        copied_scan = StoredScan(scan_path)
        # Resuming a scan adds frames without changing its directory's modification time.
        if is_stored_scan(source) and StoredScan(source).frame_count != copied_scan.frame_count:
            return False
        return compute_source_fingerprint(source) in [event.get("source") for event in copied_scan.read_events()]
    return False


def _find_scans_and_recordings(directory: Path) -> list[Path]:
    """Return the stored scans, and the recordings that none of them was imported from.

    If `directory` has stored scans, single files are assumed to be exports, and only directory recordings are listed.
    """
    scan_paths = find_scans(directory)
    recordings = [path for path in find_recordings(directory) if not scan_paths or path.is_dir()]
    sources = {source for path in scan_paths for source in _read_import_sources(path)} if recordings else set()
    return scan_paths + [path for path in recordings if str(path.resolve()) not in sources]


def _read_import_sources(scan_path: Path) -> list[str]:
    with suppress(TomoscopeError, OSError):
        events = StoredScan(scan_path).read_events()
        return [event["source"].rsplit("|", 2)[0] for event in events if event["kind"] == "imported"]
    return []


def _summarise_scan(path: Path) -> ScanSummary:
    try:
        scan = open_scan(path)
        if isinstance(scan, StoredScan):
            result_count, reason = len(list_result_names(path)), scan.edit_log.exclusion_reason
            return ScanSummary(path, scan.header, scan.outcome, scan.frame_count, result_count, None, reason)
        return ScanSummary(path, scan.header, "not imported", scan.frame_count)
    except TomoscopeError as error:
        return ScanSummary(path, problem=str(error))
