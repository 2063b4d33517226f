"""A scan's report: one self-contained HTML file without scripts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tomoscope.analysis.kinetics import compute_kinetics
from tomoscope.analysis.rois import RoiStatistics
from tomoscope.analysis.unmixing import load_spectra
from tomoscope.core.errors import InputError
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.rendering import result_text
from tomoscope.rendering.display import DisplaySettings
from tomoscope.rendering.figures import Curve, encode_figure, plot_curves
from tomoscope.rendering.levels import compute_display_levels
from tomoscope.rendering.projections import is_volume
from tomoscope.storage.files import find_unused_path
from tomoscope.storage.listing import is_study
from tomoscope.storage.opening import open_scan
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import ResultInfo, describe_result, iterate_newest_results, list_result_names
from tomoscope.workflows.export import create_scan_output
from tomoscope.workflows.importing import get_scan_stem
from tomoscope.workflows.report.methods import compose_methods_paragraph
from tomoscope.workflows.report.pages import MAX_PANEL_COUNT, TABLE_DIGITS, encode_data_url, render_page
from tomoscope.workflows.rois import (
    DEFAULT_ROIS,
    RoiSource,
    get_time_zero_s,
    measure_calibrated_rois,
    prepare_result,
    resolve_scan_rois,
    sum_targets,
    time_course,
)
from tomoscope.workflows.summary import (
    build_calibration_rows,
    build_overview_rows,
    build_protocol_rows,
    build_sample_rows,
    flatten_settings,
    list_events,
    list_warnings,
)
from tomoscope.workflows.tables import DEFAULT_QUANTITIES, get_roi_quantities
from tomoscope.workflows.viewing.figures import ScanFigures
from tomoscope.workflows.viewing.images import Spectra, load_image

_MAX_PLOTTED_POINTS = 50
_REPORTED_EVENT_KINDS = ("note", "injected", "paused", "continued", "resumed")


def write_report(
    scan_path: str | Path,
    output: str | Path | None = None,
    result: Result | str | int | None = None,
    *,
    image: str | float | None = None,
    spectra: Spectra = None,
    rois: RoiSource = None,
    subtract_baseline: bool = True,
    display: DisplaySettings | None = None,
    overwrite: bool = False,
) -> Path:
    """Write an HTML report on a result, by default the newest stored one, and return its path. The scan is not changed.

    `output` defaults to an unused name in the working directory. `image` and `spectra` are as in `export_scan`.
    """
    if is_study(Path(scan_path)):
        raise InputError(f"{scan_path} is a directory of scans", cli_hint="report on it with `tomoscope study`.")
    scan = open_scan(scan_path)
    output = find_unused_path(Path(), get_scan_stem(scan.path), ".html") if output is None else Path(output)
    with create_scan_output(scan, output, overwrite) as temporary_path:
        context = _build_scan_context(scan)
        if compute_point_times(scan) or list_result_names(scan.path) or isinstance(result, Result):
            source = load_image(scan, result, image, spectra)
            regions = resolve_scan_rois(scan, source, rois)
            context |= _build_result_context(
                ScanFigures(scan, display or DisplaySettings(), regions, subtract_baseline), source
            )
        else:
            context |= {
                "warnings": [*list_warnings(scan), "There is no complete time point to reconstruct."],
                "images": [],
            }
        temporary_path.write_text(render_page("scan.html", **context), "utf-8", "replace")
    return output


def _build_scan_context(scan: Scan) -> dict[str, Any]:
    events = [event for event in list_events(scan) if event["kind"] in _REPORTED_EVENT_KINDS]
    return {
        "title": get_scan_stem(scan.path),
        "simulated": scan.header.simulated,
        "overview": build_overview_rows(scan),
        "sample": build_sample_rows(scan),
        "protocol": build_protocol_rows(scan),
        "calibration": build_calibration_rows(scan.header.calibration),
        "log": [(f"{event['time_s']:.1f} s", str(event.get("text") or event["kind"])) for event in events],
    }


def _build_result_context(figures: ScanFigures, source: Result) -> dict[str, Any]:
    scan, subtract_baseline = figures.scan, figures.subtract_baseline
    result = prepare_result(scan, source, subtract_baseline=subtract_baseline)
    info = _describe_source(scan, source)
    targets = [
        (
            str(number),
            result_text.format_target_position(target),
            result_text.format_target_size(target),
            result_text.format_target_amount(target),
        )
        for number, target in enumerate(result.targets, 1)
    ]
    settings: dict[str, Any] = {
        "method": info.method,
        "grid": result_text.format_grid(info),
        "weights_sha256": info.weights_sha256,
    }
    settings |= {option: value for option, value in info.options.items() if option not in ("sample", "method")}
    if settings.get("spectra"):
        settings["spectra"] = [spectrum.name for spectrum in load_spectra(info.options["spectra"])]
    statistics = measure_calibrated_rois(scan, result, figures.rois, subtract_baseline=subtract_baseline)
    return {
        "sample": build_sample_rows(scan, result.options.get("sample")),
        "warnings": list(dict.fromkeys([*list_warnings(scan), *result.notes])),
        "images": _render_images(figures, source),
        "coverage": result_text.format_coverage(result),
        "is_volume": is_volume(result),
        "fit": None if info.residual is None else result_text.format_residual(info.residual),
        "targets": targets if result.modality == "fmt" else None,
        "organs": result_text.build_organ_table(result.organs) if result.organs else None,
        "rois": _build_roi_table(statistics),
        "course": _render_time_course(figures, source, result) if len(compute_point_times(scan)) > 1 else None,
        "reconstruction": flatten_settings(settings | {"software": f"tomoscope {info.software}"}),
        "methods": compose_methods_paragraph(scan, info.model_copy(update={"notes": result.notes})),
    }


def _describe_source(scan: Scan, source: Result) -> ResultInfo:
    """Return the metadata of `source`, with the version that made it if it is a stored result."""
    info = describe_result(source).model_copy(update={"residual": source.residual})
    identifying_fields = {"method", "component", "frame", "options", "request", "input_frame_count", "weights_sha256"}
    identity = info.model_dump(mode="json", include=identifying_fields)
    for stored_result in iterate_newest_results(scan.path):
        if stored_result.info.model_dump(mode="json", include=identifying_fields) == identity:
            return info.model_copy(update={"software": stored_result.info.software})
    return info


def _render_images(figures: ScanFigures, source: Result) -> list[str]:
    """Return the data URLs of the result's figure and of its classical counterpart, if it has one."""
    images = [figures.encode_image(source)]
    if (classical := source.classical) is not None:
        # A classical FMT volume distributes the same amount over more voxels, so it needs separate levels.
        levels = (figures.settings.levels or compute_display_levels(source)) if source.modality == "pat" else None
        images.append(replace(figures, settings=replace(figures.settings, levels=levels)).encode_image(classical))
    return [encode_data_url(image) for image in images]


def _build_roi_table(statistics: Sequence[RoiStatistics]) -> list[list[str]]:
    """Return a header row and a row for each of `statistics`. Columns without any value are omitted."""
    values_by_roi = [result_text.format_roi_values(roi_statistics, TABLE_DIGITS) for roi_statistics in statistics]
    titles = list(dict.fromkeys(title for values in sorted(values_by_roi, key=len, reverse=True) for title in values))
    table = [["ROI", *titles]]
    for roi_statistics, values in zip(statistics, values_by_roi, strict=True):
        label = roi_statistics.roi if roi_statistics.is_measured else f"{roi_statistics.roi} (not measured)"
        table.append([label, *(values.get(title, "–") for title in titles)])
    return table


def _render_time_course(figures: ScanFigures, source: Result, prepared_result: Result) -> dict[str, Any]:
    scan = figures.scan
    rois = figures.rois[:MAX_PANEL_COUNT]
    points = list(time_course(scan, rois, source, _MAX_PLOTTED_POINTS, subtract_baseline=figures.subtract_baseline))
    has_times = points[0].time_s != points[-1].time_s  # an imported file may have no timestamps
    x_values = [point.time_s if has_times else point.frame for point in points]
    has_autofluorescence = any(note.code == "includes_autofluorescence" for note in prepared_result.notes)
    should_plot_targets = has_autofluorescence and tuple(rois) == DEFAULT_ROIS
    rows = [[sum_targets(point), *point.numbers] if should_plot_targets else point.numbers for point in points]
    has_pmol = any(roi_statistics.pmol is not None for roi_statistics in rows[0])
    quantity = "pmol" if has_pmol else DEFAULT_QUANTITIES[scan.header.modality]
    panels, kinetics = {}, {}
    for series in zip(*rows, strict=True):
        values = [get_roi_quantities(roi_statistics)[quantity][0] for roi_statistics in series]
        panels[series[0].roi] = [Curve("", x_values, [math.nan if value is None else value for value in values])]
        kinetics[series[0].roi] = compute_kinetics(x_values, values) if has_times else None
    unit = get_roi_quantities(points[0].numbers[0])[quantity][1]
    time_zero = "the start" if get_time_zero_s(scan) is None else "injection"
    x_label = f"Time since {time_zero} (s)" if has_times else "Time point"
    y_label = " ".join(filter(None, ("Amount" if has_pmol else quantity.title(), source.component, f"({unit})")))
    figure = plot_curves(panels, x_label, y_label, scan.header.simulated)
    point_count = len(compute_point_times(scan))
    caption = f"{len(points)} of the {point_count} time points are shown; the CSV export has them all."
    return {
        "image": encode_data_url(encode_figure(figure)),
        "caption": caption if len(points) < point_count else "",
        "kinetics": result_text.build_kinetics_table(kinetics),
    }
