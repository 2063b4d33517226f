"""The ROIs that scans store. An ROI is registered to the animal's other scans, unless they override it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomoscope.analysis.registration import MAX_RESIDUAL_MM, BodyOutline, register_bodies
from tomoscope.analysis.roi_builders import transform_roi
from tomoscope.analysis.rois import Roi, RoiSet
from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.storage.files import format_error, replace_synced
from tomoscope.storage.results import iterate_newest_results
from tomoscope.storage.store import layout
from tomoscope.storage.store.reader import is_stored_scan
from tomoscope.workflows.study.design import AnimalHistory, load_animal_history

type RoiOrigins = dict[Path, Sequence[Roi]]  # ROIs, by the scan whose pose defines their coordinates


@dataclass(frozen=True)
class RegisteredRois:
    """ROIs in the pose of one scan."""

    rois: tuple[Roi, ...]
    warnings: tuple[str, ...] = ()


def save_rois(scan_path: str | Path, rois: Sequence[Roi]) -> None:
    """Replace the ROIs that the scan stores."""
    _write_roi_set(Path(scan_path), RoiSet.parse({"rois": rois}))


def load_rois(path: str | Path) -> tuple[Roi, ...]:
    """Return the ROIs that a scan stores, or those in a YAML file."""
    return (load_roi_set(Path(path)) if Path(path).is_dir() else RoiSet.load(path)).rois


def load_roi_set(scan_path: Path) -> RoiSet:
    return RoiSet.load(scan_path / layout.ROIS) if (scan_path / layout.ROIS).exists() else RoiSet()


def load_scan_rois(scan: Scan, result: Result) -> tuple[Roi, ...]:
    """Return the ROIs that `scan` stores, and those of its animal's other scans in the pose of `result`."""
    origins = find_roi_origins(load_animal_history(scan), scan.path)
    return register_rois(origins, scan.path, result).rois


def save_scan_rois(scan: Scan, result: Result, rois: Sequence[Roi]) -> None:
    """Store how `rois` differ from those inherited from the animal's other scans: new, adjusted or omitted."""
    stored_roi_set = load_roi_set(scan.path)
    local_names = {roi.name for roi in stored_roi_set.rois} - set(stored_roi_set.adjusted)
    origins = find_roi_origins(load_animal_history(scan), scan.path)
    origins.pop(scan.path, None)
    inherited_rois = {roi.name: roi for roi in _transform_rois(origins, scan.path, result).rois}
    changed_rois = [roi for roi in rois if roi.name in local_names or roi != inherited_rois.get(roi.name)]
    fields = {
        "rois": changed_rois,
        "adjusted": [roi.name for roi in changed_rois if roi.name in inherited_rois],
        "omitted": sorted(inherited_rois.keys() - {roi.name for roi in rois}),
    }
    RoiSet.parse({"rois": rois})  # rejects duplicate names
    _write_roi_set(scan.path, RoiSet.parse(fields))


def find_roi_origins(history: AnimalHistory, preferred_path: Path | None = None) -> RoiOrigins:
    """Find each of the animal's ROIs in the first scan that it was drawn on. `preferred_path` comes first."""
    origins: RoiOrigins = {}
    names: set[str] = set()
    for design in sorted(history.scans, key=lambda design: design.path != preferred_path):
        stored_roi_set = load_roi_set(design.path)
        if rois := [
            roi for roi in stored_roi_set.rois if roi.name not in names and roi.name not in stored_roi_set.adjusted
        ]:
            origins[design.path] = rois
            names.update(roi.name for roi in rois)
    return origins


def register_rois(
    origins: RoiOrigins, scan_path: Path, result: Result, *, is_exclusive: bool = False
) -> RegisteredRois:
    """Transform `origins` to the pose of the scan's `result`, and apply that scan's adjustments and omissions.

    With `is_exclusive`, an adjusted ROI whose name is not in `origins` is omitted.
    """
    stored_roi_set = load_roi_set(scan_path)
    registered_rois = _transform_rois(origins, scan_path, result)
    rois = {roi.name: roi for roi in registered_rois.rois if roi.name not in stored_roi_set.omitted}
    adjusted_rois = (roi for roi in stored_roi_set.rois if roi.name in stored_roi_set.adjusted)
    rois |= {roi.name: roi for roi in adjusted_rois if roi.name in rois or not is_exclusive}
    return RegisteredRois(tuple(rois.values()), registered_rois.warnings)


def _transform_rois(origins: RoiOrigins, scan_path: Path, result: Result) -> RegisteredRois:
    """Register `origins` to `result`. ROIs are unchanged if a body mask is missing or registration fails."""
    rois: list[Roi] = []
    warnings = []
    outline = BodyOutline.from_result(result) if origins.keys() - {scan_path} else None
    for origin_path, origin_rois in origins.items():
        needs_transform = origin_path != scan_path and any(roi.shape != "everything" for roi in origin_rois)
        stored_result = next(iterate_newest_results(origin_path), None) if outline and needs_transform else None
        origin = stored_result.load() if stored_result else None
        if outline and origin and not _has_same_body(origin, result) and (source := BodyOutline.from_result(origin)):
            transform = register_bodies(source, outline)
            if transform.residual_mm <= MAX_RESIDUAL_MM:
                origin_rois = [transform_roi(roi, transform, _compute_mean_height_mm(origin)) for roi in origin_rois]
            else:
                warnings.append(
                    f"Its body differs from that of {origin_path.name} by {transform.residual_mm:.1f} mm RMS, so the "
                    "ROIs keep their coordinates. Check that both scans are of one animal."
                )
        rois += origin_rois
    return RegisteredRois(tuple(rois), tuple(warnings))


def _has_same_body(first: Result, second: Result) -> bool:
    is_same_grid = (first.origin_mm, first.spacing_mm) == (second.origin_mm, second.spacing_mm)
    return (
        is_same_grid and first.body is not None and second.body is not None and np.array_equal(first.body, second.body)
    )


def _compute_mean_height_mm(result: Result) -> float:
    """Return the mean height of the measured sections of `result`."""
    heights_mm = result.axes_mm()[0]
    is_measured = result.measured.any(axis=(1, 2)) if result.measured is not None else None
    return float(np.mean(heights_mm[is_measured] if is_measured is not None and is_measured.any() else heights_mm))


def _write_roi_set(scan_path: Path, roi_set: RoiSet) -> None:
    if not is_stored_scan(scan_path):
        raise InputError(f"{scan_path} is not a tomoscope scan, so it cannot store ROIs.")
    fields = roi_set.model_dump(mode="json", exclude_defaults=True)
    try:
        replace_synced(scan_path / layout.ROIS, json.dumps(fields, indent=1, ensure_ascii=False).encode())
    except OSError as error:
        raise ScanError(f"The ROIs could not be stored in {scan_path}: {format_error(error)}.") from None
