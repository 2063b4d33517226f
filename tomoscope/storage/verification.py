"""Detects corruption by reading everything that a scan or a study directory holds."""

from pathlib import Path

from tomoscope.core.errors import TomoscopeError
from tomoscope.core.scan import DATA_CHANNELS
from tomoscope.storage.listing import expand_directories, is_study
from tomoscope.storage.opening import open_scan
from tomoscope.storage.results import find_result, list_result_names
from tomoscope.storage.store.reader import StoredScan


def find_damage(path: Path) -> list[str]:
    """Return a message for each damaged frame, record or result of a scan, or of every scan in a directory."""
    messages = []
    for scan_path in expand_directories([path]):
        try:
            messages += _verify_scan(scan_path)
        except TomoscopeError as error:
            if not is_study(path):
                raise
            messages.append(str(error))
    return messages


def _verify_scan(path: Path) -> list[str]:
    scan = open_scan(path)
    if not isinstance(scan, StoredScan):  # other programs' files have no checksums, but must be readable
        for channel in DATA_CHANNELS:
            for index in range(len(scan.records(channel))):
                scan.read(channel, index)
        return []
    messages = scan.verify_checksums()
    for name in list_result_names(path):
        try:
            _ = find_result(path, name).load().classical
        except TomoscopeError as error:
            messages.append(str(error))
    return messages
