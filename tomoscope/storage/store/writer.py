"""Writes a scan, one durable frame at a time.

A frame is acknowledged after its chunk and then its journal line have been synced. The array's shape is updated last,
so that no Zarr reader can read an unwritten frame as the fill value.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout

from tomoscope import __version__
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.files import (
    create_atomically,
    evict_page_cache,
    format_error,
    replace_synced,
    reserve_temporary_path,
    retry_while_in_use,
    sync_directory,
    write_synced,
)
from tomoscope.storage.store import layout, zarr3
from tomoscope.storage.store.journal import JournalWriter
from tomoscope.storage.store.layout import ChannelMetadata
from tomoscope.storage.store.reader import StoredScan

_RESERVE_BYTES = 64 * 1024
_MAX_PRECREATED_CHUNKS = 128
_PAGE_CACHE_FRAMES = 32


class _ChannelWriter:
    def __init__(self, channel: ChannelMetadata) -> None:
        self.channel = channel
        self.journal = JournalWriter(channel.directory / "0" / layout.JOURNAL)
        self._chunk_file_count = self.journal.entry_count  # chunks whose directory entries are durable
        self._metadata_path = channel.directory / "0" / zarr3.METADATA

    @classmethod
    def create_channel(cls, channel: ChannelMetadata, header: ScanHeader) -> Self:
        zarr3.check_frame(channel.shape, channel.dtype, f"The {channel.name} channel")
        if len(channel.axes) != 1 + len(channel.shape):
            raise ValueError(f"{channel.name} frames have the axes {channel.axes[1:]}, not {channel.shape}")
        with reserve_temporary_path(channel.directory) as temporary_path:
            (temporary_path / "0").mkdir(parents=True)
            write_synced(temporary_path / "0" / zarr3.METADATA, channel.encode_array_metadata(0))
            zarr3.write_group(temporary_path, channel.build_attributes(header))
            retry_while_in_use(lambda: temporary_path.rename(channel.directory))
        sync_directory(channel.directory.parent)
        return cls(channel)

    def append_frame(self, frame: Array, record: FrameRecord) -> int:
        index = self.journal.entry_count
        chunk_path = self.channel.get_chunk_path(index)
        if index >= self._chunk_file_count:
            self._precreate_chunks(index + min(1 + index, _MAX_PRECREATED_CHUNKS))
        try:
            write_synced(chunk_path, zarr3.encode_chunk(frame))
            self.journal.append_entry({"point": record.point} | record.model_dump(mode="json", exclude_none=True))
        except OSError:
            chunk_path.write_bytes(b"")
            raise
        # The frame is durable, and tomoscope counts by the journal. The shape is for other readers, and may lag.
        with suppress(OSError), self._metadata_path.open("r+b") as file:
            file.write(self.channel.encode_array_metadata(index + 1))
            if index >= _PAGE_CACHE_FRAMES:  # reusing pages is faster than filling the cache with a long series
                evict_page_cache(self.channel.get_chunk_path(index - _PAGE_CACHE_FRAMES))
        return index

    def _precreate_chunks(self, stop_index: int) -> None:
        """Create empty chunk files up to `stop_index`, so that one directory sync covers many frames."""
        for index in range(self._chunk_file_count, stop_index):
            self.channel.get_chunk_path(index).touch()
        sync_directory(self._metadata_path.parent)
        self._chunk_file_count = stop_index

    def trim_array(self) -> None:
        """Set the array's shape to the journal's count, and delete the chunk files past it."""
        frame_count = self.journal.entry_count
        for index in range(frame_count, frame_count + _MAX_PRECREATED_CHUNKS):
            retry_while_in_use(partial(self.channel.get_chunk_path(index).unlink, missing_ok=True))
        self._chunk_file_count = frame_count
        replace_synced(self._metadata_path, self.channel.encode_array_metadata(frame_count))


class ScanWriter:
    """The single writer of a scan. Its methods are thread-safe."""

    def __init__(self, path: Path, header: ScanHeader) -> None:
        self.path, self.header = path, header
        self._channel_writers: dict[str, _ChannelWriter] = {}
        self._thread_lock = threading.RLock()
        self._is_closed = False
        self._file_lock = FileLock(path / layout.LOCK, timeout=0.5, thread_local=False)
        try:
            self._file_lock.acquire()
            self._event_journal = JournalWriter(path / layout.EVENTS)
            sync_directory(path)
        except Timeout:
            raise InputError(f"{path} is being written by another program.") from None
        except OSError as error:
            self._file_lock.release()
            raise InputError(f"{path} cannot be written: {format_error(error)}.") from None
        with suppress(OSError):
            (path / layout.RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))

    @classmethod
    def create_scan(cls, path: str | Path, header: ScanHeader) -> Self:
        """Start a new scan. Raises InputError, and changes nothing, if `path` exists."""
        attributes = {
            "format": layout.FORMAT_VERSION,
            "software": __version__,
            "header": header.model_dump(mode="json"),
        }
        with create_atomically(Path(path)) as temporary_path:
            temporary_path.mkdir()
            zarr3.write_group(temporary_path / layout.FRAMES)
            zarr3.write_group(temporary_path / layout.RESULTS)
            zarr3.write_group(temporary_path, {"tomoscope": attributes})
        return cls(Path(path), header)

    @classmethod
    def reopen_scan(cls, path: str | Path) -> Self:
        """Resume after the last acknowledged frame of each channel."""
        scan = StoredScan(Path(path))
        writer = cls(scan.path, scan.header)
        try:
            with writer._guard_write("The scan"):
                for name in scan.channels:
                    writer._channel_writers[name] = _ChannelWriter(scan.load_channel(name))
                    writer._channel_writers[name].trim_array()
            writer.log_event("reopened", software=__version__)
        except BaseException:
            writer._release_resources()
            raise
        return writer

    def append_frame(self, channel: str, frame: Array, record: FrameRecord) -> int:
        """Store a frame and return its index in the channel. On return, the frame is durable."""
        with self._guard_write(f"The next {channel} frame"):
            if channel not in self._channel_writers:
                new_channel = ChannelMetadata(self.path / layout.FRAMES / channel, frame.shape, frame.dtype)
                self._channel_writers[channel] = _ChannelWriter.create_channel(new_channel, self.header)
            writer = self._channel_writers[channel]
            if (frame.shape, frame.dtype.name) != (writer.channel.shape, writer.channel.dtype.name):
                raise ScanError(
                    f"A {frame.dtype.name} frame of shape {frame.shape} cannot be appended to the {channel} frames of "
                    f"{self.path}, which are {writer.channel.dtype.name} of shape {writer.channel.shape}."
                )
            return writer.append_frame(frame, record)

    def log_event(self, kind: str, /, **fields: Any) -> None:
        """Record an event durably. `time_s` counts from the header's `created`, and defaults to now."""
        elapsed_s = round((datetime.now(UTC) - self.header.created.astimezone(UTC)).total_seconds(), 4)
        with self._guard_write(f"The {kind!r} event"):
            self._event_journal.append_entry({"kind": kind, "time_s": elapsed_s} | fields)

    def close(self, outcome: str = "complete", **fields: Any) -> None:
        """Record the `outcome`: "complete", "stopped" or "failed" (with `error`). Later calls do nothing."""
        with self._thread_lock:
            if self._is_closed:
                return
            try:
                with self._guard_write("The end of the scan"):
                    with suppress(PermissionError):
                        retry_while_in_use(lambda: (self.path / layout.RESERVE).unlink(missing_ok=True))
                    frame_counts = {name: writer.journal.entry_count for name, writer in self._channel_writers.items()}
                    self.log_event("closed", outcome=outcome, stored=frame_counts, **fields)
                    for writer in self._channel_writers.values():
                        with suppress(PermissionError):  # `append_frame` has already written the shape
                            writer.trim_array()
            except ScanError:
                if outcome == "complete":  # otherwise this error would mask the original one, and the scan still opens
                    raise
            finally:
                self._release_resources()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        elif isinstance(error, KeyboardInterrupt):
            self.close("stopped")
        else:
            self.close("failed", error=str(error))

    def _release_resources(self) -> None:
        self._is_closed = True
        for journal in (self._event_journal, *(writer.journal for writer in self._channel_writers.values())):
            journal.close()
        self._file_lock.release()

    @contextmanager
    def _guard_write(self, subject: str) -> Iterator[None]:
        """Hold the thread lock, and convert OSError to a ScanError whose message starts with `subject`."""
        with self._thread_lock:
            if self._is_closed:
                raise ScanError(f"{subject} cannot be stored, because {self.path} is closed.")
            try:
                yield
            except OSError as error:
                with suppress(OSError):
                    (self.path / layout.RESERVE).unlink(missing_ok=True)
                raise ScanError(
                    f"{subject} could not be stored in {self.path} ({format_error(error)}); "
                    "every earlier frame is safe."
                ) from error
