"""A study's animals by its time points, with the scans that are still missing. No frame or image is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import Field

from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.record import Record
from tomoscope.core.sample import BASELINE, Sample
from tomoscope.storage.files import format_error, replace_synced
from tomoscope.storage.listing import find_scans
from tomoscope.workflows.study.design import (
    PLAN_FILE_NAME,
    ScanDesign,
    get_timepoint_key,
    group_by_animal,
    load_designs,
)

NO_TIMEPOINT = "no time point"  # the column of the scans that have no label


class PlannedAnimal(Record):
    animal: str = Field(min_length=1, max_length=80)
    group: str = ""
    weight_g: float | None = Field(None, gt=0, le=5000)


class StudyPlan(Record):
    """The contents of study.yaml: the animals and time points that are expected, whether or not they have scans."""

    study: str = ""
    probe: str = ""
    dose: str = ""
    timepoints: tuple[Annotated[str, Field(min_length=1, max_length=80)], ...] = Field((), max_length=200)
    animals: tuple[PlannedAnimal, ...] = Field((), max_length=2000)


@dataclass(frozen=True)
class AnimalRow:
    sample: Sample  # the animal's study, name and group, and its newest weight, probe, dose and injection time
    cells: dict[str, tuple[ScanDesign, ...]]  # by column, including the excluded and incomplete scans

    @property
    def missing_timepoints(self) -> tuple[str, ...]:
        """The columns in which the animal has no complete scan that is included."""
        return tuple(
            timepoint
            for timepoint, scans in self.cells.items()
            if timepoint != NO_TIMEPOINT
            and not any(scan.outcome == "complete" and not scan.exclusion_reason for scan in scans)
        )

    def build_sample(self, timepoint: str) -> Sample:
        """Return the design of this animal's scan at `timepoint`, to merge over a profile's sample."""
        if timepoint == BASELINE:
            return self.sample.model_copy(update={"baseline": True, "timepoint": "", "dose": "", "injected_at": None})
        label = "" if timepoint == NO_TIMEPOINT else timepoint
        return self.sample.model_copy(update={"baseline": False, "timepoint": label})


@dataclass(frozen=True)
class StudyTable:
    directory: Path
    plan: StudyPlan
    timepoints: tuple[str, ...]  # the columns: `BASELINE` first, then by time since injection, and `NO_TIMEPOINT` last
    rows: tuple[AnimalRow, ...]  # by group and animal
    errors: dict[Path, str]  # of the scans that do not open


def load_study_plan(directory: str | Path) -> StudyPlan:
    """Return the directory's plan, which is empty if it has no study.yaml."""
    path = expand_user_path(directory) / PLAN_FILE_NAME
    return StudyPlan.load(path) if path.is_file() else StudyPlan()


def save_study_plan(directory: str | Path, plan: StudyPlan) -> None:
    """Replace the directory's study.yaml, and create the directory if necessary."""
    path = expand_user_path(directory) / PLAN_FILE_NAME
    text = yaml.safe_dump(plan.model_dump(mode="json", exclude_none=True), sort_keys=False, allow_unicode=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_synced(path, text.encode())
    except OSError as error:
        raise ScanError(f"{path} cannot be written: {format_error(error)}.") from None


def load_study_table(directory: str | Path, study_name: str | None = None) -> StudyTable:
    """Tabulate the directory's scans and its plan. `study_name` selects the scans whose sample names that study."""
    directory = expand_user_path(directory)
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    plan = load_study_plan(directory)
    designs, errors = load_designs(find_scans(directory))
    animals = [scans for scans in group_by_animal(designs) if study_name in (None, scans[0].sample.study.strip())]
    labels = [*plan.timepoints, *(scan.timepoint or NO_TIMEPOINT for scans in animals for scan in scans)]
    columns = _sort_columns(labels)

    rows = [_build_row(scans, plan, columns) for scans in animals]
    scanned_names = {row.sample.animal for row in rows}
    scanned_keys = {(row.sample.group, row.sample.animal) for row in rows}
    planned_names = [planned_animal.animal for planned_animal in plan.animals]
    for planned_animal in plan.animals:
        is_unique = planned_names.count(planned_animal.animal) == 1  # its scans may since have been given another group
        if (planned_animal.group, planned_animal.animal) not in scanned_keys and not (
            is_unique and planned_animal.animal in scanned_names
        ):
            sample = _build_sample(plan, [planned_animal])
            rows.append(AnimalRow(sample, dict.fromkeys(columns.values(), ())))
    rows.sort(key=lambda row: (row.sample.group, row.sample.animal))
    return StudyTable(directory, plan, tuple(columns.values()), tuple(rows), errors)


def _sort_columns(labels: Iterable[str]) -> dict[float | str, str]:
    """Map each time point's key to its first spelling. The sort is stable for labels without a time."""
    columns: dict[float | str, str] = {}
    for label in labels:
        key = get_timepoint_key(label)
        columns.setdefault(key, BASELINE if key == BASELINE else label)

    def get_rank(key: float | str) -> tuple[bool, bool, float]:
        return key != BASELINE, columns[key] == NO_TIMEPOINT, float("inf") if isinstance(key, str) else key

    return {key: columns[key] for key in sorted(columns, key=get_rank)}


def _build_row(scans: Sequence[ScanDesign], plan: StudyPlan, columns: dict[float | str, str]) -> AnimalRow:
    cells: dict[str, tuple[ScanDesign, ...]] = dict.fromkeys(columns.values(), ())
    for scan in scans:
        cells[columns[get_timepoint_key(scan.timepoint or NO_TIMEPOINT)]] += (scan,)
    return AnimalRow(_build_sample(plan, [scan.sample for scan in scans]), cells)


def _build_sample(plan: StudyPlan, records: Sequence[Sample | PlannedAnimal]) -> Sample:
    """Take each field from the last of `records` that sets it, or else from `plan`."""
    names = ("study", "animal", "group", "weight_g", "probe", "dose", "injected_at")
    return Sample.parse(
        {name: value for record in (plan, *records) for name, value in record if name in names and value}
    )
