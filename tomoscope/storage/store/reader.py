"""Read-only access to a scan directory, which may be complete, interrupted or still being written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.scan import FrameRecord, Scan, ScanHeader
from tomoscope.storage.files import format_error
from tomoscope.storage.records import LazyRecords, resolve_frame_index
from tomoscope.storage.store import layout, zarr3
from tomoscope.storage.store.edits import EditLog
from tomoscope.storage.store.journal import Journal
from tomoscope.storage.store.layout import ChannelMetadata

# An `imported` event this soon after `header.created` shows that `created` was the time of import.
_MAX_IMPORT_DELAY_S = 5.0


@contextmanager
def convert_storage_errors(subject: str) -> Iterator[None]:
    """Convert corruption and I/O errors to a ScanError whose message starts with `subject`."""
    try:
        yield
    except zarr3.CorruptDataError as error:
        raise ScanError(f"{subject} is damaged: {error}.") from None
    except OSError as error:
        raise ScanError(f"{subject} cannot be read: {format_error(error)}.") from None


@contextmanager
def _collect_errors(messages: list[str]) -> Iterator[None]:
    try:
        yield
    except ScanError as error:
        messages.append(str(error))


def is_stored_scan(path: Path) -> bool:
    return (path / zarr3.METADATA).is_file() and (path / layout.FRAMES).is_dir()


class StoredScan(Scan):
    """A live view: each call reads the currently acknowledged frames.

    `header.sample` includes the corrections in `edit_log`, and `recorded_sample` is the sample as it was stored.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with convert_storage_errors(str(path)):
            attributes = zarr3.read_attributes(path) if is_stored_scan(path) else {}
        if not isinstance(attributes.get("format"), int) or not isinstance(attributes.get("header"), dict):
            raise InputError(f"{path} is not a tomoscope scan.")
        self.format_version: int = attributes["format"]
        self.software = str(attributes.get("software", ""))
        if self.format_version > layout.FORMAT_VERSION:
            raise InputError(
                f"{path} has scan format {self.format_version}, from tomoscope {self.software}, and this release "
                f"reads formats up to {layout.FORMAT_VERSION}: upgrade tomoscope."
            )
        self.header = ScanHeader.parse(attributes["header"], str(path))
        self._event_journal = Journal(path / layout.EVENTS)
        self._frame_journals: dict[str, Journal] = {}
        self._channels: dict[str, ChannelMetadata] = {}
        if "undated" not in attributes["header"] and self._is_dated_by_import():
            self.header = self.header.copy_with(undated=True)
        self.recorded_sample = self.header.sample
        with convert_storage_errors(str(path / layout.EDITS)):
            self.edit_log = EditLog.from_scan(path)
        self.header = self.header.model_copy(update={"sample": self.edit_log.correct_sample(self.header.sample)})

    @property
    def channels(self) -> list[str]:
        paths = (self.path / layout.FRAMES).iterdir()
        return sorted(path.name for path in paths if path.is_dir() and not path.name.startswith("."))

    def load_channel(self, name: str) -> ChannelMetadata:
        if name not in self._channels:
            with convert_storage_errors(f"The {name} channel of {self.path}"):
                self._channels[name] = ChannelMetadata.from_directory(self.path / layout.FRAMES / name)
        return self._channels[name]

    def records(self, channel: str) -> Sequence[FrameRecord]:
        if channel not in self._frame_journals:
            self._frame_journals[channel] = Journal(self.path / layout.FRAMES / channel / "0" / layout.JOURNAL)
        journal = self._frame_journals[channel]

        def read_record(index: int) -> FrameRecord:
            if (fields := journal.read_entry(index)) is None:
                raise ScanError(f"Frame {index} of {channel} in {self.path} is damaged: its record fails its checksum.")
            return FrameRecord.parse(fields, str(journal.path))

        with convert_storage_errors(str(journal.path)):
            return LazyRecords(len(journal), read_record)

    def read(self, channel: str, index: int) -> Array:
        index = resolve_frame_index(self, channel, index)
        channel_metadata = self.load_channel(channel)
        with convert_storage_errors(f"Frame {index} of {channel} in {self.path}"):
            return zarr3.read_chunk(
                channel_metadata.get_chunk_path(index), channel_metadata.shape, channel_metadata.dtype
            )

    def read_events(self) -> list[dict[str, Any]]:
        """Return the logged events in order. Each has `kind` and `time_s`; a corrupt one has the kind "damaged"."""
        entries = (self._event_journal.read_entry(index) for index in range(len(self._event_journal)))
        return [entry or {"kind": "damaged", "time_s": None} for entry in entries]

    @property
    def outcome(self) -> str:
        """One of "complete", "stopped", "failed", "interrupted" (never closed), "writing" and "truncated"."""
        if not (closing_event := self._read_closing_event()):
            return "writing" if self._is_locked() else "interrupted"
        return "truncated" if self._find_truncated_channels(closing_event) else str(closing_event["outcome"])

    @property
    def complete(self) -> bool:
        closing_event = self._read_closing_event()
        return closing_event.get("outcome") == "complete" and not self._find_truncated_channels(closing_event)

    def verify_checksums(self) -> list[str]:
        """Read every event, metadata file, frame and record, and return a message for each damaged one."""
        messages = [
            f"Event {index} in {self.path} is damaged."
            for index, event in enumerate(self.read_events())
            if event["kind"] == "damaged"
        ]
        messages += [f"Edit {index} in {self.path} is damaged." for index in self.edit_log.damaged_indices]
        truncated_channels = self._find_truncated_channels(self._read_closing_event())
        messages += [f"{self.path} has lost {name} frames since it was closed." for name in truncated_channels]
        for metadata_path in self.path.rglob(zarr3.METADATA):
            if not any(part.startswith(".") for part in metadata_path.relative_to(self.path).parts):
                with _collect_errors(messages), convert_storage_errors(str(self.path)):
                    zarr3.check_metadata(metadata_path.parent)
        for channel in self.channels:
            records = self.records(channel)
            for index in range(len(records)):
                with _collect_errors(messages):
                    self.read(channel, index)
                    records[index]  # indexing verifies the record's checksum
        return list(dict.fromkeys(messages))

    def _is_dated_by_import(self) -> bool:
        """Infer `undated` for a header that was written without that field."""
        with convert_storage_errors(str(self._event_journal.path)):
            event = self._event_journal.read_entry(0) if len(self._event_journal) else None
        return event is not None and event["kind"] == "imported" and abs(event["time_s"]) < _MAX_IMPORT_DELAY_S

    def _read_closing_event(self) -> dict[str, Any]:
        """Return the last event if it closed the scan, and otherwise {}."""
        last_event = self._event_journal.read_tail().last_entry or {}
        return last_event if last_event.get("kind") == "closed" else {}

    def _find_truncated_channels(self, closing_event: dict[str, Any]) -> list[str]:
        """Return the channels with fewer frames than `closing_event` counted, as after an interrupted copy."""
        return [name for name, count in closing_event.get("stored", {}).items() if len(self.records(name)) < count]

    def _is_locked(self) -> bool:
        from filelock import FileLock, Timeout

        if not (self.path / layout.LOCK).exists():
            return False
        try:
            with FileLock(self.path / layout.LOCK, timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)
