"""Selects a scan's ROIs, and measures them in one result or over a series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tomoscope.analysis.rois import Roi, RoiStatistics, compute_roi_statistics
from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.core.scan import Scan
from tomoscope.reconstruction import reconstruct
from tomoscope.storage.opening import open_scan
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import iterate_newest_results, list_result_names, list_results
from tomoscope.workflows.reconstruct import is_reusable, load_result, repeat_reconstruction
from tomoscope.workflows.study.design import get_injection_time_s, load_animal_history
from tomoscope.workflows.study.quantification import (
    Quantification,
    get_time_zero_s,
    load_quantification,
    prepare_result,
)
from tomoscope.workflows.study.stored_rois import load_rois, load_scan_rois, register_rois, save_rois, save_scan_rois
from tomoscope.workflows.unmix import unmix

__all__ = [
    "DEFAULT_ROIS",
    "TARGETS",
    "RoiSource",
    "TimePoint",
    "get_injection_time_s",
    "get_time_zero_s",
    "load_or_reconstruct_result",
    "load_quantification",
    "load_rois",
    "load_scan_rois",
    "measure_calibrated_rois",
    "measure_rois",
    "measure_series",
    "prepare_result",
    "resolve_rois",
    "resolve_scan_rois",
    "save_rois",
    "save_scan_rois",
    "scale_result",
    "sum_targets",
    "time_course",
]

type RoiSource = str | Path | Sequence[Roi] | None  # ROIs, or the path of a YAML file or of a scan that stores some

DEFAULT_ROIS = (
    Roi(name="whole image", shape="everything"),
    Roi(name="above half maximum", shape="everything", threshold=0.5),
)
TARGETS = "targets"  # the name of the sum over a result's targets


@dataclass(frozen=True)
class TimePoint:
    """The statistics of one image of a series."""

    frame: int
    time_s: float  # since the injection if its time is known, and otherwise since the scan's start
    numbers: list[RoiStatistics]
    targets: tuple[Target, ...] = ()
    notes: tuple[Note, ...] = ()
    organs: tuple[OrganAmount, ...] = ()
    dose_pmol: float | None = None


def resolve_rois(scan_path: Path, source: RoiSource) -> Sequence[Roi]:
    """Return the untransformed ROIs of `source`. If it is None, return the stored ROIs, or else `DEFAULT_ROIS`."""
    if source is None:
        return (load_rois(scan_path) if scan_path.is_dir() else ()) or DEFAULT_ROIS
    rois = load_rois(source) if isinstance(source, str | Path) else source
    if not rois:
        raise InputError(f"{source} contains no ROIs.")
    return rois


def resolve_scan_rois(scan: Scan, result: Result, source: RoiSource = None) -> Sequence[Roi]:
    """Return the ROIs to measure `result` with: those of `source`, or `load_scan_rois`, or else `DEFAULT_ROIS`.

    If `source` is another scan of the same animal, its ROIs are registered to `result`.
    """
    if source is None:
        return load_scan_rois(scan, result) or DEFAULT_ROIS
    rois = resolve_rois(scan.path, source)
    if isinstance(source, str | Path) and Path(source).is_dir():
        for design in load_animal_history(scan).scans:
            if design.path.resolve() == Path(source).resolve():
                return register_rois({design.path: rois}, scan.path, result, is_exclusive=True).rois
    return rois


def measure_rois(
    source: Result | Scan | str | Path,
    rois: RoiSource = None,
    result: Result | str | int | None = None,
    *,
    subtract_baseline: bool = True,
) -> list[RoiStatistics]:
    """Return the statistics of each ROI in one image. Nothing is written.

    `source` is a result, a scan or a scan's path. For a scan, `result` is one of its results, a stored result's number
    or a component such as "sO2", by default the newest result. The scan supplies the baseline, the dye calibration,
    the dose and the default ROIs.
    """
    if isinstance(source, Result):
        if result is not None:
            raise InputError("`result` selects a result of a scan, but `source` is already a result.")
        return compute_roi_statistics(source, DEFAULT_ROIS if rois is None else resolve_rois(Path(), rois))
    scan = source if isinstance(source, Scan) else open_scan(source)
    image = result if isinstance(result, Result) else load_or_reconstruct_result(scan, result)
    return measure_calibrated_rois(
        scan, image, resolve_scan_rois(scan, image, rois), subtract_baseline=subtract_baseline
    )


def measure_calibrated_rois(
    scan: Scan, result: Result, rois: Sequence[Roi], *, subtract_baseline: bool = True
) -> list[RoiStatistics]:
    """Measure `prepare_result(scan, result)` with the scan's dye calibration and its animal's dose."""
    quantification = load_quantification(scan, result, subtract_baseline=subtract_baseline)
    return quantification.measure_prepared(quantification.prepare_result(result), rois)


def sum_targets(point: TimePoint) -> RoiStatistics:
    """Return the total of an FMT image's targets, which autofluorescence affects less than that of a region."""
    amounts_pmol = [target.pmol for target in point.targets if target.pmol is not None]
    is_calibrated = bool(amounts_pmol) or any(roi_statistics.pmol is not None for roi_statistics in point.numbers)
    pmol = sum(amounts_pmol, 0.0) if is_calibrated else None
    intervals = {
        name: tuple(np.sum(bounds, 0).tolist()) if bounds and all(bounds) else None  # type: ignore[arg-type]
        for name, bounds in (
            ("total_interval", [target.amount_interval_mm2 for target in point.targets]),
            ("pmol_interval", [target.pmol_interval for target in point.targets]),
        )
    }
    return RoiStatistics(
        roi=TARGETS,
        unit="1/mm",
        volume_unit="mm^3",
        total_unit="mm^2",
        total=sum(target.amount_mm2 for target in point.targets),
        pmol=pmol,
        percent_id=100 * pmol / point.dose_pmol if pmol is not None and point.dose_pmol else None,
        **intervals,
    )


def time_course(
    scan: Scan,
    rois: Sequence[Roi],
    template: Result | str | int | None = None,
    max_points: int | None = None,
    *,
    subtract_baseline: bool = True,
) -> Iterator[TimePoint]:
    """Yield the ROI statistics at each time point, or at `max_points` evenly spaced ones. Nothing is written.

    Every image uses the same request as `template`: a result, a stored result's number or a component (by default
    the newest result). Stored images are read and the others are reconstructed. A scan that ended within its first
    time point yields that one.
    """
    template_result = template if isinstance(template, Result) else load_or_reconstruct_result(scan, template)
    subtract_baseline |= any(note.code == "baseline_subtracted" for note in template_result.notes)
    quantification = load_quantification(scan, template_result, subtract_baseline=subtract_baseline)
    yield from measure_series(quantification, template_result, rois, max_points)


def measure_series(
    quantification: Quantification,
    template: Result,
    rois: Sequence[Roi],
    max_points: int | None = None,
    scale: float = 1.0,
) -> Iterator[TimePoint]:
    """Yield the points of `time_course`, with each image multiplied by `scale`."""
    scan = quantification.scan
    times_s = compute_point_times(scan) or compute_point_times(scan, complete_only=False)
    frames = list(times_s)
    if max_points is not None and len(frames) > max_points:
        frames = [frames[round(index * (len(frames) - 1) / max(max_points - 1, 1))] for index in range(max_points)]
    for frame, result in zip(frames, _iter_results(scan, frames, template), strict=True):
        prepared_result = quantification.prepare_result(result)
        roi_statistics = quantification.measure_prepared(scale_result(prepared_result, scale), rois)
        time_s = times_s[frame] - (quantification.time_zero_s or 0.0)
        yield TimePoint(
            frame,
            time_s,
            roi_statistics,
            prepared_result.targets,
            prepared_result.notes,
            prepared_result.organs,
            quantification.dose_pmol,
        )


def scale_result(result: Result, factor: float) -> Result:
    """Return `result` with its image and its uncertainty multiplied by `factor`."""
    if factor == 1:
        return result
    uncertainty = None if result.uncertainty is None else result.uncertainty * factor
    return replace(result, image=result.image * factor, uncertainty=uncertainty)


def load_or_reconstruct_result(scan: Scan, name: str | int | None = None) -> Result:
    """Load the stored result with the number or the component `name`, or the newest.

    If there is none, it is reconstructed with the default options, and not stored.
    """
    if isinstance(name, str) and name[:1].isalpha():
        return _load_component(scan, name)
    if name is None and not list_result_names(scan.path):
        return reconstruct(scan)
    return load_result(scan.path, name)


def _load_component(scan: Scan, component: str) -> Result:
    for stored_result in iterate_newest_results(scan.path):
        if (stored_result.info.component or "").casefold() == component.casefold():
            return load_result(scan.path, stored_result.name)
    if scan.header.modality == "fmt":
        return reconstruct(scan, dye=component)
    images = unmix(scan)
    if not (matches := [image for name, image in images.items() if name.casefold() == component.casefold()]):
        raise InputError(f"{scan.path} has no component {component!r}; unmixing it gives {', '.join(images)}.")
    return matches[0]


def _iter_results(scan: Scan, frames: Sequence[int], template: Result) -> Iterator[Result]:
    """Yield a result for each of `frames`, all for the same request as `template`."""
    reusable_results = {
        stored_result.info.frame: stored_result
        for stored_result in list_results(scan.path)
        if is_reusable(scan, stored_result.info, template)
    }
    for frame in frames:
        if frame == template.frame:
            result = template
        elif frame in reusable_results:
            result = reusable_results[frame].load()
        else:
            result = repeat_reconstruction(scan, template, frame)
        if result.weights_sha256 != template.weights_sha256:
            raise InputError(f"The weights have changed since {scan.path} was reconstructed: reconstruct it again.")
        yield result
