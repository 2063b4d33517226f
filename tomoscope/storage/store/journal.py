"""An append-only file of numbered, checksummed JSON lines. An entry exists once its line is on disk.

    {"index":0,"point":0,"time_s":0.01,"crc32c":"8f1c03aa"}

The checksum covers the line up to the comma before "crc32c". A last line without its newline was never acknowledged,
and is ignored. Any other line that fails its checksum is reported as damaged.
"""

import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from tomoscope.storage.files import sync_file

_CHECKSUM_SUFFIX = b',"crc32c":"%08x"}'
_CHECKSUM_SUFFIX_BYTES = len(_CHECKSUM_SUFFIX % 0)
_INITIAL_TAIL_BYTES = 4096
_SEARCH_RADIUS_LINES = 64  # corruption that adds or removes newlines shifts the later lines


class JournalTail(NamedTuple):
    entry_count: int
    last_entry: dict[str, Any] | None  # None if it is damaged or the journal is empty
    end_offset: int  # in bytes


def _format_prefix(index: int) -> bytes:
    return b'{"index":%d,' % index


def _parse_line(line: bytes) -> dict[str, Any] | None:
    """Return the line's fields, or None if its checksum does not match."""
    body = line[:-_CHECKSUM_SUFFIX_BYTES]
    if not body or line[-_CHECKSUM_SUFFIX_BYTES:] != _CHECKSUM_SUFFIX % google_crc32c.value(body):
        return None
    entry: dict[str, Any] = json.loads(body + b"}")
    return entry


def _count_damaged_entries(lines: list[bytes]) -> int:
    """Count by field names, because corruption may have added or removed a newline."""
    text = b"\n".join(lines)
    return max(text.count(b'{"index":'), text.count(b'"crc32c":'), bool(lines))


class Journal:
    """Reads a journal, which another thread or process may be appending to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: list[bytes] = []
        self._loaded_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Journal, (self.path,)

    def __len__(self) -> int:
        return self.read_tail().entry_count

    def read_tail(self) -> JournalTail:
        """Search backwards from the end of the file for the last valid entry."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file_bytes, window_bytes = file.seek(0, os.SEEK_END), _INITIAL_TAIL_BYTES
            while True:
                start_offset = file.seek(max(0, file_bytes - window_bytes))
                *lines, unterminated_line = file.read(file_bytes - start_offset).split(b"\n")
                end_offset = file_bytes - len(unterminated_line)
                if entry := _parse_line(unterminated_line[:-1]):  # only the newline is damaged
                    return JournalTail(entry["index"] + 1, entry, file_bytes)
                for line_index in reversed(range(len(lines))):
                    if entry := _parse_line(lines[line_index]):
                        damaged_lines = lines[line_index + 1 :]
                        entry_count = entry["index"] + 1 + _count_damaged_entries(damaged_lines)
                        return JournalTail(entry_count, None if damaged_lines else entry, end_offset)
                if start_offset == 0:
                    return JournalTail(_count_damaged_entries(lines), None, end_offset)
                window_bytes *= 16
        return JournalTail(0, None, 0)

    def read_entry(self, index: int) -> dict[str, Any] | None:
        """Return the entry's fields without `index`, or None if its line is damaged."""
        entry = None
        if index >= len(self._lines):  # the newest entry is read without loading the whole file
            tail = self.read_tail()
            entry = tail.last_entry if index == tail.entry_count - 1 else None
        if entry is None:
            entry = _parse_line(self._find_line(index))
        return None if entry is None else {name: value for name, value in entry.items() if name != "index"}

    def _find_line(self, index: int) -> bytes:
        lines, prefix = self._load_lines(index), _format_prefix(index)
        if index < len(lines) and lines[index].startswith(prefix):
            return lines[index]
        adjacent_lines = lines[max(0, index - _SEARCH_RADIUS_LINES) : index + _SEARCH_RADIUS_LINES]
        return next((line for line in adjacent_lines if line.startswith(prefix)), b"")

    def _load_lines(self, required_index: int) -> list[bytes]:
        with self._lock:
            if required_index >= len(self._lines):
                with self.path.open("rb") as file:
                    file.seek(self._loaded_bytes)
                    text = file.read()
                self._lines += text.split(b"\n")[:-1]
                self._loaded_bytes += text.rfind(b"\n") + 1
            return self._lines


class JournalWriter:
    """The single writer of a journal. Opening it discards an unterminated last line."""

    def __init__(self, path: Path) -> None:
        self.entry_count, _, self._end_offset = Journal(path).read_tail()
        self._file = path.open("a+b", buffering=0)
        self._file.truncate(self._end_offset)
        if self._end_offset:
            self._file.seek(self._end_offset - 1)
            if self._file.read(1) != b"\n":
                self._end_offset -= 1
                self._file.truncate(self._end_offset)
                self._write_synced(b"\n")

    def append_entry(self, fields: Mapping[str, Any]) -> None:
        """On return the entry is on disk. After an error the file is unchanged."""
        body = _format_prefix(self.entry_count) + json.dumps(fields, separators=(",", ":"), default=str).encode()[1:-1]
        self._write_synced(body + _CHECKSUM_SUFFIX % google_crc32c.value(body) + b"\n")
        self.entry_count += 1

    def _write_synced(self, data: bytes) -> None:
        try:
            written_bytes = 0
            while written_bytes < len(data):
                written_bytes += self._file.write(data[written_bytes:])
            sync_file(self._file.fileno())
        except BaseException:
            self._file.truncate(self._end_offset)
            raise
        self._end_offset += len(data)

    def close(self) -> None:
        self._file.close()
