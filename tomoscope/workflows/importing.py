"""Imports another program's recording as a new scan."""

from pathlib import Path
from typing import Any

from tomoscope.core.errors import InputError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan, ScanHeader
from tomoscope.storage.files import find_unused_path, format_error
from tomoscope.storage.importers.registry import detect_importer
from tomoscope.storage.opening import open_scan, require_importer
from tomoscope.storage.store.copying import ProgressCallback, copy_scan
from tomoscope.storage.store.reader import is_stored_scan


def import_scan(
    source: str | Path,
    output: str | Path | None = None,
    *,
    layout: str | Path | None = None,
    profile: str | Path | None = None,
    sample: str | Path | Sample | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Path:
    """Copy a recording into a new scan, at `output` or under an unused name in the working directory.

    Bare sinograms and TIFF stacks need a `layout` file, an instrument `profile` or both. `settings` override the
    layout's fields. The other formats contain their own metadata.
    """
    source = expand_user_path(source)
    try:
        scan = _open_source(source, None if layout is None else expand_user_path(layout), profile, settings)
    except OSError as error:
        raise InputError(f"{source} cannot be read: {format_error(error)}.") from None
    header = scan.header if sample is None else scan.header.copy_with(sample=_merge_sample(scan.header, sample))
    output = find_unused_path(Path(), get_scan_stem(source), ".zarr") if output is None else expand_user_path(output)
    copy_scan(scan, output, header, progress)
    return output


def load_sample(sample: str | Path | Sample | None) -> Sample | None:
    """Load `sample` if it is a path, and otherwise return it unchanged."""
    return Sample.load(expand_user_path(sample)) if isinstance(sample, str | Path) else sample


def get_scan_stem(source: Path) -> str:
    """Return the file name stem for a scan or an export made from `source`."""
    return source.absolute().stem.removesuffix(".ome").lstrip(".") or "scan"


def _merge_sample(header: ScanHeader, sample: str | Path | Sample) -> Sample:
    """Merge `sample` over `header.sample`. FMT optics are required, so defaults are not stored as measurements."""
    if header.modality == "fmt":
        from tomoscope.reconstruction.fmt.body import resolve_sample

        return resolve_sample(header.sample, sample if isinstance(sample, Sample) else expand_user_path(sample))
    return (load_sample(sample) or Sample()).merge_over(header.sample or Sample())


def _open_source(source: Path, layout_path: Path | None, profile: str | Path | None, settings: dict[str, Any]) -> Scan:
    from tomoscope.storage.importers.layout import load_layout

    has_description = any(value is not None for value in (layout_path, profile, *settings.values()))
    importer = None if is_stored_scan(source) else require_importer(source)
    if not has_description and not (importer and importer.needs_layout):
        return open_scan(source)
    # With a description, a self-describing HDF5 file is read as a bare array.
    if importer is None or (importer := detect_importer(source, with_layout=True)) is None:
        raise InputError(f"{source} is not a bare sinogram or a TIFF stack, so it takes no layout or profile.")
    is_fmt = importer.modality == "fmt"  # a profile does not hold a stack's angles and exposures
    if layout_path is None and (is_fmt or profile is None):
        layout_hint = "the angles and exposures with --layout" if is_fmt else "its array with --profile or --layout"
        raise InputError(f"{source} does not say how it was recorded: describe {layout_hint}.", code="layout_required")
    scan = importer.read(source, load_layout(importer.modality, layout_path, profile, **settings))
    if format_importer := detect_importer(source, with_layout=False):
        note = (
            f"The layout replaces this {format_importer.title}'s own metadata, such as sound speed and pulse energies."
        )
        scan.header = scan.header.copy_with(notes=(*scan.header.notes, note))
    return scan
