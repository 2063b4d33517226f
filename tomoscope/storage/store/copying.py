"""Copies any open scan into a new scan directory."""

from collections.abc import Callable
from pathlib import Path

from tomoscope.core.errors import ScanError
from tomoscope.core.scan import DATA_CHANNELS, Scan, ScanHeader
from tomoscope.storage.files import create_atomically, write_synced
from tomoscope.storage.store import layout
from tomoscope.storage.store.edits import copy_edits
from tomoscope.storage.store.reader import StoredScan
from tomoscope.storage.store.writer import ScanWriter

ProgressCallback = Callable[[int, int], None]  # completed count, total count


def compute_source_fingerprint(path: Path) -> str:
    """Return a fingerprint of a file's state that needs no read: its resolved path, size and modification time."""
    status = path.stat()
    return f"{path.resolve()}|{status.st_size}|{status.st_mtime_ns}"


def copy_scan(
    scan: Scan, output: Path, header: ScanHeader | None = None, progress: ProgressCallback | None = None
) -> None:
    """Copy the frames, events, edits and ROIs, but no results. The new scan appears atomically."""
    with create_atomically(output) as temporary_path:
        try:
            with ScanWriter.create_scan(temporary_path, header or scan.header) as writer:
                _copy_contents(scan, writer, progress)
        except ScanError as error:
            if isinstance(error.__cause__, OSError):  # a write error: `create_atomically` adds the path
                raise error.__cause__ from None
            raise


def _copy_contents(scan: Scan, writer: ScanWriter, progress: ProgressCallback | None) -> None:
    if isinstance(scan, StoredScan):
        for event in scan.read_events():
            writer.log_event(event.pop("kind"), **event)
        if (rois_path := scan.path / layout.ROIS).is_file():
            write_synced(writer.path / layout.ROIS, rois_path.read_bytes())
        copy_edits(scan.edit_log, writer.path, writer.header.sample)
    writer.log_event("imported", source=compute_source_fingerprint(scan.path))
    records_by_channel = {name: scan.records(name) for name in getattr(scan, "channels", DATA_CHANNELS)}
    copied_count, total_count = 0, sum(map(len, records_by_channel.values()))
    for channel, records in records_by_channel.items():
        for index, record in enumerate(records):
            writer.append_frame(channel, scan.read(channel, index), record)
            copied_count += 1
            if progress:
                progress(copied_count, total_count)
    writer.close("complete" if scan.complete else "stopped")
