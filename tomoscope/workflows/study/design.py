"""Each scan's position in its study (animal, time point, dose), read without frames or images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path

from tomoscope.core.errors import TomoscopeError
from tomoscope.core.parsing.quantities import normalise_label, parse_dose_pmol, parse_timepoint_s
from tomoscope.core.result import Result
from tomoscope.core.sample import BASELINE, DESIGN_FIELDS, Sample
from tomoscope.core.scan import Modality, Scan
from tomoscope.storage.importers.registry import MAX_SEARCH_DEPTH
from tomoscope.storage.listing import find_scans
from tomoscope.storage.results import ResultInfo, iterate_newest_results
from tomoscope.storage.store import layout, zarr3
from tomoscope.storage.store.reader import StoredScan

PLAN_FILE_NAME, ROI_FILE_NAME = "study.yaml", "rois.yaml"
_DESIGN_FILE_NAMES = (zarr3.METADATA, layout.EDITS, layout.EVENTS, layout.RESULTS)


@dataclass(frozen=True)
class ScanDesign:
    """The study metadata of one scan."""

    path: Path
    sample: Sample  # only `DESIGN_FIELDS` are set
    modality: Modality
    created: datetime | None  # None if the recording has no date
    outcome: str
    has_result: bool
    exclusion_reason: str  # empty unless the scan is excluded
    logged_injection_s: float | None  # since the scan's start

    @property
    def timepoint(self) -> str:
        """`BASELINE`, the sample's label, or "" if it has neither."""
        return BASELINE if self.sample.is_baseline else self.sample.timepoint.strip()

    @property
    def animal_key(self) -> tuple[str, str, str]:
        """Group, animal and study. A scan that names no animal counts as a separate animal."""
        return self.sample.group.strip(), self.sample.animal.strip() or str(self.path), self.sample.study.strip()


@dataclass(frozen=True)
class AnimalHistory:
    """One animal's scans that are not excluded: baselines first, and then by date."""

    scans: tuple[ScanDesign, ...]

    def find_design(self, path: Path) -> ScanDesign:
        return next(design for design in self.scans if design.path == path)

    def find_baseline(self, path: Path) -> ScanDesign | None:
        """Return the last complete baseline recorded before the scan at `path`, or else the first."""
        design = self.find_design(path)
        baselines = [
            other_design
            for other_design in self.scans
            if other_design.sample.is_baseline
            and other_design.modality == design.modality
            and other_design.outcome == "complete"
        ]
        if design.sample.is_baseline or not baselines:
            return None
        preceding_baselines = [
            other_design
            for other_design in baselines
            if other_design.created and design.created and other_design.created <= design.created
        ]
        return preceding_baselines[-1] if preceding_baselines else baselines[0]

    def resolve_sample(self, path: Path) -> Sample:
        """Return the scan's design, with an unset probe, dose or weight inherited from earlier scans.

        A baseline's dose is always cleared.
        """
        design = self.find_design(path)
        fields: dict[str, object] = {}
        for other_design in self._list_scans_until(design):
            names = ("probe", "weight_g") if other_design.sample.is_baseline else ("probe", "weight_g", "dose")
            fields |= {name: value for name in names if (value := getattr(other_design.sample, name))}
        return design.sample.model_copy(update=fields | ({"dose": ""} if design.sample.is_baseline else {}))

    def compute_dose_pmol(self, path: Path) -> float | None:
        """Return the injected amount. A dose per body weight uses the weight when that dose was first recorded."""
        sample = self.resolve_sample(path)
        if not (sample.dose and sample.weight_g):
            return parse_dose_pmol(sample.dose, None, sample.probe)
        preceding_samples = (
            self.resolve_sample(other_design.path) for other_design in self._list_scans_until(self.find_design(path))
        )
        weight_g = next(
            (
                other_design.weight_g
                for other_design in preceding_samples
                if other_design.dose == sample.dose and other_design.weight_g
            ),
            None,
        )
        return parse_dose_pmol(sample.dose, weight_g, sample.probe)

    def compute_injection_s(self, path: Path) -> float | None:
        """Return the time of injection in seconds from the scan's start, which is negative for an earlier injection.

        In order of precedence: the scan's logged injection, its `injected_at`, its label, an earlier scan's injection.
        """
        design = self.find_design(path)
        if design.logged_injection_s is not None or design.sample.is_baseline:
            return design.logged_injection_s
        label_s = parse_timepoint_s(design.timepoint)
        sources = self._list_scans_until(design) if label_s is None else [design]
        injected_at = next(filter(None, map(_get_injection_datetime, reversed(sources))), None)
        if injected_at and design.created:
            return (injected_at - design.created).total_seconds()
        return None if label_s is None else -label_s

    def _list_scans_until(self, design: ScanDesign) -> list[ScanDesign]:
        """Return the dated scans that precede `design`, and then `design`. An undated scan has no predecessors."""
        preceding_designs = self.scans[: self.scans.index(design)] if design.created else ()
        return [*(other_design for other_design in preceding_designs if other_design.created), design]


def _get_injection_datetime(design: ScanDesign) -> datetime | None:
    if design.logged_injection_s is not None and design.created:
        return design.created + timedelta(seconds=design.logged_injection_s)
    return design.sample.injected_at


def get_timepoint_key(label: str) -> float | str:
    """Return a key under which "24 h", "24h" and "1 day" are equal."""
    elapsed_s = parse_timepoint_s(label)
    return normalise_label(label) if elapsed_s is None else elapsed_s


def resolve_design_sample(scan: Scan, result: Result | ResultInfo | None = None) -> Sample:
    """Return the scan's `DESIGN_FIELDS`. The sample of `result` overrides those that were never edited."""
    fields = scan.header.sample.model_dump(mode="json", include=set(DESIGN_FIELDS)) if scan.header.sample else {}
    overrides = (result.options.get("sample") if result else None) or {}
    edited_names = set(scan.edit_log.sample_changes) if isinstance(scan, StoredScan) else set()
    if edited_names & {"baseline", "timepoint"}:
        edited_names |= {"baseline", "timepoint"}
    elif overrides.get("baseline") or overrides.get("timepoint"):
        fields |= {"baseline": False, "timepoint": ""}
    fields |= {name: overrides[name] for name in DESIGN_FIELDS if overrides.get(name) and name not in edited_names}
    return Sample.parse(fields, str(scan.path))


def get_injection_time_s(scan: Scan) -> float | None:
    """Return the time of the first logged injection, since the scan's start."""
    events = scan.read_events() if isinstance(scan, StoredScan) else []
    return next((float(event["time_s"]) for event in events if event["kind"] == "injected"), None)


def load_scan_design(path: Path) -> ScanDesign:
    """Read a stored scan's design. It is cached until one of the files that determine it changes."""
    file_states = []
    for name in _DESIGN_FILE_NAMES:
        with suppress(OSError):
            status = (path / name).stat()
            file_states.append((name, status.st_ino, status.st_size, status.st_mtime_ns))
    design = _load_cached_design(path, tuple(file_states))
    return _describe_scan(StoredScan(path)) if design.outcome == "writing" else design  # a kill changes no file


@lru_cache(maxsize=4096)
def _load_cached_design(path: Path, file_states: object) -> ScanDesign:
    return _describe_scan(StoredScan(path))


def _describe_scan(scan: Scan) -> ScanDesign:
    newest_result = next(iterate_newest_results(scan.path), None)
    return ScanDesign(
        scan.path,
        resolve_design_sample(scan, newest_result.info if newest_result else None),
        scan.header.modality,
        None if scan.header.undated else scan.header.created.astimezone(),
        scan.outcome if isinstance(scan, StoredScan) else "complete",
        newest_result is not None,
        scan.edit_log.exclusion_reason if isinstance(scan, StoredScan) else "",
        get_injection_time_s(scan),
    )


def load_designs(paths: Iterable[Path]) -> tuple[list[ScanDesign], dict[Path, str]]:
    """Return the designs of the scans that open, and the error message of each that does not."""
    designs, errors = [], {}
    for path in paths:
        try:
            designs.append(load_scan_design(path))
        except TomoscopeError as error:
            errors[path] = str(error)
    return designs, errors


def group_by_animal(designs: Sequence[ScanDesign]) -> list[list[ScanDesign]]:
    """Return each animal's scans, baselines first and then by date, with the animals sorted by group and name.

    A scan with no group or study, such as a baseline before randomisation, inherits its animal's, if it is unique.
    """
    designs_by_name = defaultdict(list)
    for design in designs:
        designs_by_name[design.animal_key[1]].append(design)
    designs_by_animal = defaultdict(list)
    for same_name_designs in designs_by_name.values():
        values_by_field = {
            name: {getattr(other_design.sample, name).strip() for other_design in same_name_designs} - {""}
            for name in ("group", "study")
        }
        unique_fields = {name: min(values) for name, values in values_by_field.items() if len(values) == 1}
        for design in same_name_designs:
            completed_design = replace(design, sample=design.sample.model_copy(update=unique_fields))
            designs_by_animal[completed_design.animal_key].append(completed_design)
    return [sorted(designs_by_animal[key], key=_get_sort_key) for key in sorted(designs_by_animal)]


def _get_sort_key(design: ScanDesign) -> tuple[bool, bool, float]:
    return not design.sample.is_baseline, design.created is None, design.created.timestamp() if design.created else 0


def load_animal_history(scan: Scan) -> AnimalHistory:
    """Return `scan` with its animal's other scans.

    The search root is the nearest ancestor directory with a study.yaml or a rois.yaml, or else the parent directory.
    """
    design = _describe_scan(scan)
    if not isinstance(scan, StoredScan) or not design.sample.animal.strip():
        return AnimalHistory((design,))
    resolved_path = scan.path.resolve()
    other_designs, _ = load_designs(path for path in _find_study_scans(resolved_path) if path != resolved_path)
    designs = [design, *(other_design for other_design in other_designs if not other_design.exclusion_reason)]
    animals = group_by_animal(
        [other_design for other_design in designs if other_design.animal_key[1] == design.animal_key[1]]
    )
    return next(
        AnimalHistory(tuple(scans))
        for scans in animals
        if any(other_design.path == scan.path for other_design in scans)
    )


def _find_study_scans(scan_path: Path) -> list[Path]:
    for directory in scan_path.parents[:MAX_SEARCH_DEPTH]:
        if (directory / PLAN_FILE_NAME).is_file() or (directory / ROI_FILE_NAME).is_file():
            return find_scans(directory)
    return find_scans(scan_path.parent, depth=1)
