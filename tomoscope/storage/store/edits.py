"""The append-only log of corrections to a scan's sample, and of its exclusion. The header itself never changes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from tomoscope.core.record import Record
from tomoscope.core.sample import Sample
from tomoscope.storage.files import sync_directory
from tomoscope.storage.store import layout
from tomoscope.storage.store.journal import Journal, JournalWriter

EXCLUDED = "excluded"  # the key in `Edit.changes` of the reason for exclusion; "" includes the scan again
_LOCK_TIMEOUT_S = 10


class Edit(Record):
    """One correction. `changes` and `previous` map a sample field's name, or `EXCLUDED`, to a JSON value."""

    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    changes: dict[str, Any]
    previous: dict[str, Any]
    reason: str = ""


@dataclass(frozen=True)
class EditLog:
    edits: tuple[Edit, ...] = ()  # oldest first
    damaged_indices: tuple[int, ...] = ()

    @classmethod
    def from_scan(cls, scan_path: Path) -> Self:
        journal = Journal(scan_path / layout.EDITS)
        entries = [journal.read_entry(index) for index in range(len(journal))]
        return cls(
            tuple(Edit.parse(entry, str(journal.path)) for entry in entries if entry),
            tuple(index for index, entry in enumerate(entries) if entry is None),
        )

    @property
    def exclusion_reason(self) -> str:
        """Empty unless the scan is excluded from its study."""
        return next((str(edit.changes[EXCLUDED]) for edit in reversed(self.edits) if EXCLUDED in edit.changes), "")

    @property
    def sample_changes(self) -> dict[str, Any]:
        """The newest value of each corrected field."""
        return {name: value for edit in self.edits for name, value in edit.changes.items() if name != EXCLUDED}

    def correct_sample(self, sample: Sample | None) -> Sample | None:
        if not (changes := self.sample_changes):
            return sample
        validated_sample = Sample.parse(changes, layout.EDITS)
        return (sample or Sample()).model_copy(update={name: getattr(validated_sample, name) for name in changes})


@contextmanager
def lock_edits(scan_path: Path) -> Iterator[None]:
    """Exclude other editors. Acquisition holds a separate lock, so a scan can be corrected while it is written."""
    from filelock import FileLock

    with FileLock(scan_path / layout.EDITS_LOCK, timeout=_LOCK_TIMEOUT_S):
        yield


def append_edit(scan_path: Path, edit: Edit) -> None:
    """Store `edit` durably. The caller holds `lock_edits`, or is creating the scan."""
    with closing(JournalWriter(scan_path / layout.EDITS)) as writer:
        writer.append_entry(edit.model_dump(mode="json"))
    sync_directory(scan_path)


def copy_edits(log: EditLog, scan_path: Path, sample: Sample | None) -> None:
    """Copy `log` into a new scan whose header holds `sample`. A final entry logs the values that `sample` replaces."""
    for edit in log.edits:
        append_edit(scan_path, edit)
    corrected_fields = log.sample_changes
    sample_fields = sample.model_dump(mode="json", include=set(corrected_fields)) if sample else {}
    if changes := {name: value for name, value in sample_fields.items() if value != corrected_fields[name]}:
        previous_fields = {name: corrected_fields[name] for name in changes}
        append_edit(
            scan_path, Edit(changes=changes, previous=previous_fields, reason="Stated when the scan was copied")
        )
