"""Measures every scan of a study, on one scale and on each animal's timeline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

from tomoscope.analysis.rois import Roi
from tomoscope.core.errors import InputError, TomoscopeError
from tomoscope.core.result import Result
from tomoscope.rendering.levels import compute_display_levels
from tomoscope.storage.listing import find_scans
from tomoscope.storage.results import describe_result
from tomoscope.storage.store.copying import ProgressCallback
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.rois import (
    DEFAULT_ROIS,
    RoiSource,
    load_or_reconstruct_result,
    measure_series,
    resolve_rois,
    scale_result,
)
from tomoscope.workflows.study.design import ROI_FILE_NAME, AnimalHistory, ScanDesign, group_by_animal, load_designs
from tomoscope.workflows.study.groups.conditions import get_array_name, get_pulse_energy_mj
from tomoscope.workflows.study.groups.flags import collect_flags
from tomoscope.workflows.study.groups.timeline import assign_timeline
from tomoscope.workflows.study.model import Flag, Study, StudyScan
from tomoscope.workflows.study.quantification import load_quantification
from tomoscope.workflows.study.stored_rois import RegisteredRois, RoiOrigins, find_roi_origins, register_rois


@dataclass(frozen=True)
class StudyOptions:
    """See `run_study`."""

    rois: RoiSource = None
    component: str | None = None
    study_name: str | None = None
    subtract_baseline: bool = True
    register: bool = True


@dataclass(frozen=True)
class _RoiSelection:
    """The ROIs of a study: those specified for all animals, or else those that each animal's scans store."""

    rois: tuple[Roi, ...]  # one of each name
    shared_rois: tuple[Roi, ...]  # for an animal that has none of that name
    is_stored: bool
    source_path: Path | None = None  # the scan that `shared_rois` were drawn on

    def register_to_scan(
        self, history: AnimalHistory, scan_path: Path, result: Result, register: bool
    ) -> RegisteredRois:
        origins: RoiOrigins = find_roi_origins(history, scan_path) if self.is_stored else {}
        names = {roi.name for rois in origins.values() for roi in rois}
        if shared_rois := [roi for roi in self.shared_rois if roi.name not in names]:
            reference = min(
                history.scans,
                key=lambda scan: (
                    scan.path.resolve() != self.source_path,
                    not scan.has_result,
                    scan.sample.is_baseline,
                ),
            )
            origins[reference.path] = [*origins.get(reference.path, ()), *shared_rois]
        is_from_other_scan = self.is_stored or (self.source_path and self.source_path.is_dir())
        warnings = []
        if (
            is_from_other_scan
            and shared_rois
            and all(scan.path.resolve() != self.source_path for scan in history.scans)
        ):
            roi_names_text = ", ".join(repr(roi.name) for roi in shared_rois)
            warnings.append(
                f"These ROIs were drawn on another animal, so check their position in this one: {roi_names_text}."
            )
        if not register:
            origins = {scan_path: [roi for rois in origins.values() for roi in rois]}
        registered_rois = register_rois(origins, scan_path, result, is_exclusive=not self.is_stored)
        ordered_names = [roi.name for roi in self.rois]
        rois = sorted(registered_rois.rois, key=lambda roi: [*ordered_names, roi.name].index(roi.name))
        return RegisteredRois(tuple(rois), (*warnings, *registered_rois.warnings))


def measure_study(directory: str | Path, options: StudyOptions, progress: ProgressCallback | None = None) -> Study:
    """Measure each scan's newest result at every time point. No scan is changed."""
    directory = Path(directory)
    if not directory.is_dir() or not (paths := find_scans(directory)):
        raise InputError(f"{directory} is not a directory of scans.")
    names = {path: path.relative_to(directory).as_posix() for path in paths}
    designs, errors = load_designs(paths)
    skipped_scans = [Flag(names[path], message) for path, message in errors.items()]
    histories = []
    for scans in group_by_animal(designs):
        if options.study_name in (None, scans[0].sample.study.strip()):
            skipped_scans += [
                Flag(names[scan.path], f"Excluded: {scan.exclusion_reason}") for scan in scans if scan.exclusion_reason
            ]
            histories.append(AnimalHistory(tuple(scan for scan in scans if not scan.exclusion_reason)))
    selection = _select_rois(directory, histories, options.rois)
    included_designs = [design for history in histories for design in history.scans]
    scales = _compute_energy_scales(included_designs)

    animals: list[list[StudyScan]] = []
    completed_count = 0
    for history in histories:
        animals.append([])
        for design in history.scans:
            with _record_failure(names[design.path], skipped_scans):
                scale = scales.get(design.path, 1.0)
                animals[-1].append(_measure_scan(names[design.path], design, history, selection, options, scale))
            completed_count += 1
            if progress:
                progress(completed_count, len(included_designs))
    if not (members := assign_timeline(animals)):
        cause = skipped_scans[0].message if skipped_scans else f"none belongs to the study {options.study_name!r}."
        raise InputError(f"No scan in {directory} could be measured: {cause}")
    return Study(selection.rois, members, collect_flags(members, selection.rois), sorted(skipped_scans))


@contextmanager
def _record_failure(scan_name: str, failures: list[Flag]) -> Iterator[None]:
    try:
        yield
    except TomoscopeError as error:
        failures.append(Flag(scan_name, str(error)))


def _select_rois(directory: Path, histories: Sequence[AnimalHistory], source: RoiSource) -> _RoiSelection:
    """Without `source`, use the directory's rois.yaml, then the ROIs that its scans store, then `DEFAULT_ROIS`."""
    if source is None and (directory / ROI_FILE_NAME).is_file():
        source = directory / ROI_FILE_NAME
    if source is not None:
        rois = tuple(resolve_rois(directory, source))
        return _RoiSelection(rois, rois, False, Path(source).resolve() if isinstance(source, str | Path) else None)
    definitions: dict[str, dict[Roi, None]] = defaultdict(dict)
    for history in histories:
        for origin_rois in find_roi_origins(history).values():
            for roi in origin_rois:
                definitions[roi.name][roi] = None
    if not definitions:
        return _RoiSelection(DEFAULT_ROIS, DEFAULT_ROIS, False)
    rois = tuple(next(iter(variants)) for variants in definitions.values())
    return _RoiSelection(rois, tuple(roi for roi in rois if len(definitions[roi.name]) == 1), True)


def _compute_energy_scales(designs: Sequence[ScanDesign]) -> Mapping[Path, float]:
    """Return the factor that converts each scan's image to the median pulse energy of its instrument's scans."""
    energies_by_array: dict[str, dict[Path, float]] = defaultdict(dict)
    for design in designs:
        with _record_failure("", []):  # measuring the scan reports the error
            if design.modality == "pat" and (energy_mj := get_pulse_energy_mj(scan := StoredScan(design.path))):
                energies_by_array[get_array_name(scan)][design.path] = energy_mj
    return {
        path: median_high(energies_mj.values()) / energy_mj
        for energies_mj in energies_by_array.values()
        for path, energy_mj in energies_mj.items()
    }


def _measure_scan(
    name: str, design: ScanDesign, history: AnimalHistory, selection: _RoiSelection, options: StudyOptions, scale: float
) -> StudyScan:
    scan = StoredScan(design.path)
    result = load_or_reconstruct_result(scan, options.component)
    if result.quantity == "oxygen_saturation":  # a ratio does not depend on the pulse energy
        scale = 1.0
    quantification = load_quantification(scan, result, subtract_baseline=options.subtract_baseline, history=history)
    result = quantification.prepare_result(result)
    registered_rois = selection.register_to_scan(history, scan.path, result, options.register)
    if not (points := list(measure_series(quantification, result, registered_rois.rois, scale=scale))):
        raise InputError(f"{scan.path} has no complete time point.")
    levels = compute_display_levels(scale_result(result, scale))
    sample = history.resolve_sample(scan.path)
    return StudyScan(
        name, design, sample, quantification, describe_result(result), levels, points, registered_rois.warnings, scale
    )
