"""Exports a scan's images, numbers and raw data in open formats."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from tomoscope.core.errors import InputError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.rendering.colormaps import ColormapName
from tomoscope.rendering.display import DisplaySettings
from tomoscope.rendering.levels import Levels
from tomoscope.rendering.projections import Extent, SlicePoint
from tomoscope.rendering.result_text import format_baseline_state, format_wavelengths
from tomoscope.storage.exporters.registry import EXPORTERS, Exporter, list_exporters
from tomoscope.storage.exporters.tables import write_csv
from tomoscope.storage.files import create_atomically, find_unused_path
from tomoscope.storage.opening import open_scan
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.store.copying import ProgressCallback
from tomoscope.workflows.importing import get_scan_stem
from tomoscope.workflows.rois import RoiSource, TimePoint, prepare_result, resolve_scan_rois, time_course
from tomoscope.workflows.tables import TABLE_COLUMNS, iter_table_rows
from tomoscope.workflows.viewing.images import Spectra, load_image

_FIGURE_DOTS_PER_INCH = 300


def export_scan(
    scan_path: str | Path,
    output: str | Path | None = None,
    format: str | None = None,
    result: Result | str | int | None = None,
    *,
    image: str | float | None = None,
    spectra: Spectra = None,
    frame: int | None = None,
    rois: RoiSource = None,
    subtract_baseline: bool = True,
    levels: Levels | None = None,
    colormap: ColormapName | None = None,
    slices_mm: SlicePoint = None,
    zoom_mm: tuple[Extent, ...] = (),
    anatomy: bool = True,
    draw_rois: bool = True,
    frames_per_second: float = 5.0,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write one file in `format`, which defaults to the one that `output`'s suffix names. The scan is not changed.

    `result` is a result or a stored result's number, by default the newest. `image` selects another image made with
    its options: a wavelength, a dye, or a component unmixed with `spectra`, such as "sO2". `frame` selects another
    time point; a CSV file and a movie cover all of them. `levels` to `anatomy` are a figure's `DisplaySettings`.
    """
    scan = open_scan(scan_path)
    exporter, output = _resolve_output(scan, format, None if output is None else expand_user_path(output))
    settings = DisplaySettings(colormap, levels, anatomy, slices_mm, zoom_mm)
    with create_scan_output(scan, output, overwrite) as temporary_path:
        if exporter.content == "scan":
            exporter.load_writer()(scan, temporary_path, progress)
            return output
        source = load_image(scan, result, image, spectra, frame)
        if exporter.content == "image":
            prepared_result = prepare_result(scan, source, subtract_baseline=subtract_baseline)
            exporter.load_writer()(prepared_result, temporary_path, _describe_image(scan, prepared_result))
            return output
        rois = resolve_scan_rois(scan, source, rois)
        if exporter.content == "table":
            points = time_course(scan, rois, source, subtract_baseline=subtract_baseline)
            write_csv(
                temporary_path, TABLE_COLUMNS, iter_table_rows(scan, source, _report_progress(points, scan, progress))
            )
            return output

        from tomoscope.workflows.viewing.figures import ScanFigures

        figures = ScanFigures(scan, settings, rois if draw_rois else (), subtract_baseline)
        if exporter.content == "movie":
            figures.write_movie(source, temporary_path, exporter.name, frames_per_second, progress)
        else:
            temporary_path.write_bytes(figures.encode_image(source, exporter.name, _FIGURE_DOTS_PER_INCH))
    return output


def create_scan_output(scan: Scan, output: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Create `output` atomically. `overwrite` never applies to the scan's own files."""
    return create_atomically(output, overwrite and not output.resolve().is_relative_to(scan.path.resolve()))


def _describe_image(scan: Scan, result: Result) -> str:
    """Return the description of `result` for an image file's header."""
    prefix = "SIMULATED" if scan.header.simulated else ""
    parts = prefix, result.label, f"unit: {result.unit}", format_wavelengths(result), format_baseline_state(result)
    return "; ".join(filter(None, parts))


def _report_progress(points: Iterable[TimePoint], scan: Scan, progress: ProgressCallback | None) -> Iterator[TimePoint]:
    total_count = max(len(compute_point_times(scan)), 1) if progress else 0
    for completed_count, point in enumerate(points, 1):
        if progress:
            progress(completed_count, total_count)
        yield point


def _resolve_output(scan: Scan, format_name: str | None, output: Path | None) -> tuple[Exporter, Path]:
    """Return the exporter, and the output path with that exporter's suffix."""
    available_exporters = list_exporters(scan.header.modality)
    file_name = output.name.lower() if output else ""
    suffix_exporter = next((exporter for exporter in EXPORTERS if file_name.endswith(exporter.suffixes)), None)
    selected_exporter = suffix_exporter
    if format_name is not None:
        selected_exporter = next((exporter for exporter in EXPORTERS if exporter.name == format_name.lower()), None)
    if selected_exporter is None or selected_exporter not in available_exporters:
        choices = ", ".join(f"{exporter.name} ({exporter.suffix})" for exporter in available_exporters)
        raise InputError(f"Name a format with --format, or by the output's suffix; this scan offers {choices}.")
    if output is None or output.is_dir():
        return selected_exporter, find_unused_path(output or Path(), get_scan_stem(scan.path), selected_exporter.suffix)
    if suffix_exporter not in (None, selected_exporter):
        raise InputError(
            f"{output} does not end as {selected_exporter.name} files do: {' or '.join(selected_exporter.suffixes)}."
        )
    return selected_exporter, output if suffix_exporter else output.with_name(output.name + selected_exporter.suffix)
