"""Opens a stored scan or a self-describing recording, detected by its content."""

from pathlib import Path

from tomoscope.core.errors import InputError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.scan import READINGS_COLUMNS, Scan
from tomoscope.storage.files import format_error
from tomoscope.storage.importers import registry, signatures


def open_scan(path: str | Path) -> Scan:
    """Open a stored scan, or a recording in one of the formats of `registry.IMPORTERS`. The input is never changed."""
    path = expand_user_path(path)
    try:
        if (path / "zarr.json").is_file():
            from tomoscope.storage.store.reader import StoredScan

            return StoredScan(path)
        importer = require_importer(path)
        if importer.needs_layout:
            raise InputError(
                f"{path} does not say how it was recorded ({importer.title}): convert it with `tomoscope import`.",
                code="layout_required",
            )
        return importer.read(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {format_error(error)}.") from None


def require_importer(path: Path) -> registry.Importer:
    """Return the importer for `path`, or raise an InputError that identifies the type of `path`."""
    if not path.is_file() and not path.is_dir():
        raise InputError(f"{path} is not a file or directory." if path.exists() else f"{path} does not exist.")
    if importer := registry.detect_importer(path):
        return importer
    if path.is_dir():
        if recordings := registry.find_recordings(path):
            raise InputError(
                f"{path} is not a tomoscope scan, but a directory of recordings such as {recordings[0]}: name one, or "
                "give the directory to `tomoscope reconstruct`."
            )
        raise InputError(f"{path} is not a tomoscope scan.")
    if message := signatures.describe_unsupported(path):
        raise InputError(message)
    titles = ", ".join(importer.title for importer in registry.IMPORTERS)
    message = f"{path} is not a scan, and its format is unknown. The supported formats are: {titles}."
    if signatures.is_text(signatures.read_prefix(path)):
        message += f" A readings table is UTF-8 text with the columns {', '.join(READINGS_COLUMNS)}."
    raise InputError(message)
