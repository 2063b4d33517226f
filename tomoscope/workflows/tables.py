"""ROI, target and organ statistics as a tidy table, with one row for each value."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tomoscope.analysis.kinetics import Kinetics, compute_kinetics
from tomoscope.analysis.rois import RoiStatistics
from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.core.sample import BASELINE
from tomoscope.core.scan import Modality, Scan
from tomoscope.storage.results import ResultInfo
from tomoscope.workflows.rois import TimePoint
from tomoscope.workflows.study.design import resolve_design_sample

type Quantities = dict[str, tuple[float | None, str]]  # each quantity's value and unit

TABLE_COLUMNS = (
    *("scan", "study", "animal", "group", "simulated", "method"),
    *("frame", "time_s", "kind", "name", "quantity", "value", "unit", "timepoint", "autofluorescence"),
)
DEFAULT_QUANTITIES: dict[Modality, str] = {"fmt": "total", "pat": "mean"}
_AUTOFLUORESCENCE_STATES = {"baseline_subtracted": "subtracted", "includes_autofluorescence": "included"}


def iter_table_rows(scan: Scan, result: Result | ResultInfo, points: Iterable[TimePoint]) -> Iterator[dict[str, Any]]:
    """Yield rows with the keys of `TABLE_COLUMNS`. `result` is the template for the images of `points`.

    A series ends with each ROI's kinetics, which have the frame and the time of its peak.
    """
    sample = resolve_design_sample(scan, result)
    scan_fields = {
        "scan": scan.path.name,
        **{name: getattr(sample, name) for name in ("study", "animal", "group")},
        "simulated": scan.header.simulated,
        "method": result.label,
        "timepoint": BASELINE if sample.is_baseline else sample.timepoint,
    }
    curves: dict[tuple[str, str, str], list[tuple[dict[str, Any], float | None]]] = defaultdict(list)
    for point in points:
        point_fields = scan_fields | {"frame": point.frame, "time_s": point.time_s}
        point_fields["autofluorescence"] = get_autofluorescence_state(point)
        for roi_statistics in point.numbers:
            quantities = get_roi_quantities(roi_statistics)
            yield from _iter_region_rows(point_fields, "roi", roi_statistics.roi, quantities)
            for name in (DEFAULT_QUANTITIES[result.modality], "pmol"):
                curves[roi_statistics.roi, name, quantities[name][1]].append((point_fields, quantities[name][0]))
        for number, target in enumerate(point.targets, 1):
            quantities = _get_target_quantities(target, point.dose_pmol)
            yield from _iter_region_rows(point_fields, "target", str(number), quantities)
        for organ in point.organs:
            quantities = _get_organ_quantities(organ, point.dose_pmol)
            yield from _iter_region_rows(point_fields, "organ", organ.name or str(organ.label), quantities)
    for (roi_name, quantity, unit), curve in curves.items():
        if kinetics := compute_kinetics([fields["time_s"] for fields, _ in curve], [value for _, value in curve]):
            peak_fields = next(fields for fields, _ in curve if fields["time_s"] == kinetics.time_to_peak)
            quantities = {f"{quantity}_{name}": pair for name, pair in get_kinetics_quantities(kinetics, unit).items()}
            yield from _iter_region_rows(peak_fields, "kinetics", roi_name, quantities)


def get_autofluorescence_state(point: TimePoint) -> str:
    """Return "subtracted", "included", or "" for an image that is not of an animal's fluorescence."""
    return next(
        (_AUTOFLUORESCENCE_STATES[note.code] for note in point.notes if note.code in _AUTOFLUORESCENCE_STATES), ""
    )


def get_roi_quantities(roi_statistics: RoiStatistics) -> Quantities:
    """`measured_fraction` is included only when it is below 1."""
    quantities: Quantities = {
        **_split_interval("total", roi_statistics.total, roi_statistics.total_interval, roi_statistics.total_unit),
        **_split_interval("pmol", roi_statistics.pmol, roi_statistics.pmol_interval, "pmol"),
        "percent_id": (roi_statistics.percent_id, "%ID"),
        "percent_id_per_g": (roi_statistics.percent_id_per_g, "%ID/g"),
        "mean": (roi_statistics.mean, roi_statistics.unit),
        "net_mean": (roi_statistics.net_mean, roi_statistics.unit),
        "target_to_background": (roi_statistics.target_to_background, "ratio"),
        "maximum": (roi_statistics.maximum, roi_statistics.unit),
        "volume": (roi_statistics.volume, roi_statistics.volume_unit),
        **_split_coordinates("centroid", roi_statistics.centroid_mm),
    }
    if roi_statistics.measured_fraction < 1:
        quantities["measured_fraction"] = roi_statistics.measured_fraction, "fraction"
    return quantities


def get_kinetics_quantities(kinetics: Kinetics, value_unit: str, time_unit: str = "s") -> Quantities:
    return {
        "peak": (kinetics.peak, value_unit),
        "time_to_peak": (kinetics.time_to_peak, time_unit),
        "auc": (kinetics.area, f"{value_unit} {time_unit}"),
        "auc_start": (kinetics.time_range[0], time_unit),
        "auc_end": (kinetics.time_range[1], time_unit),
        **_split_interval("half_life", kinetics.half_life, kinetics.half_life_interval, time_unit),
    }


def _iter_region_rows(fields: dict[str, Any], kind: str, name: str, quantities: Quantities) -> Iterator[dict[str, Any]]:
    for quantity, (value, unit) in quantities.items():
        if value is not None:
            yield fields | {"kind": kind, "name": name, "quantity": quantity, "value": value, "unit": unit}


def _get_amount_quantities(region: Target | OrganAmount, dose_pmol: float | None) -> Quantities:
    return {
        **_split_interval("total", region.amount_mm2, region.amount_interval_mm2, "mm^2"),
        **_split_interval("pmol", region.pmol, region.pmol_interval, "pmol"),
        "percent_id": (100 * region.pmol / dose_pmol if region.pmol is not None and dose_pmol else None, "%ID"),
    }


def _get_target_quantities(target: Target, dose_pmol: float | None) -> Quantities:
    return {
        **_split_coordinates("centre", target.centre_xyz_mm),
        **_split_coordinates("uncertainty", target.uncertainty_xyz_mm),
        "diameter" if target.size_known else "diameter_poorly_determined": (target.diameter_mm, "mm"),
        **_get_amount_quantities(target, dose_pmol),
    }


def _get_organ_quantities(organ: OrganAmount, dose_pmol: float | None) -> Quantities:
    extent_quantities: Quantities = {
        "volume": (organ.volume_mm3, "mm^3"),
        "measured_fraction": (organ.measured_fraction, "fraction"),
    }
    return _get_amount_quantities(organ, dose_pmol) | extent_quantities


def _split_interval(name: str, value: float | None, interval: tuple[float, float] | None, unit: str) -> Quantities:
    low, high = interval or (None, None)
    return {name: (value, unit), f"{name}_low": (low, unit), f"{name}_high": (high, unit)}


def _split_coordinates(prefix: str, values_mm: Sequence[float] | None) -> Quantities:
    return {f"{prefix}_{axis}": (value, "mm") for axis, value in zip("xyz", values_mm or (), strict=False)}
