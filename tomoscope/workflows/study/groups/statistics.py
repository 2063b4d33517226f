"""Group means by visit and by time, and each animal's kinetics, with the animal as the unit of replication."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from tomoscope.analysis.kinetics import Kinetics, compute_kinetics
from tomoscope.workflows.rois import DEFAULT_ROIS, TARGETS, TimePoint, sum_targets
from tomoscope.workflows.study.groups.conditions import Condition, build_condition, list_varying_factors
from tomoscope.workflows.study.groups.timeline import get_elapsed_s
from tomoscope.workflows.study.model import Flag, StudyScan, Visit
from tomoscope.workflows.tables import get_autofluorescence_state, get_roi_quantities

type Samples = list[tuple[float, float]]  # (time, value)
type AnimalKey = tuple[str, str]  # the animal's name and its study's

_MAX_GRID_POINTS = 200
_MAX_REPEAT_RATIO = 3.0  # between the signal levels of scans that are averaged as repeats


class Arm(NamedTuple):
    """The animals of one group, under one condition."""

    group: str
    condition: Condition


@dataclass(frozen=True)
class GroupMean:
    x: float
    mean: float
    standard_error: float  # NaN for one animal
    animal_count: int


@dataclass(frozen=True)
class VisitSummary:
    """One ROI's value for each animal of one arm, at one visit."""

    roi: str
    arm: Arm
    visit: Visit
    day: int | None  # None unless all its scans share one
    values: dict[AnimalKey, float]

    @property
    def group_mean(self) -> GroupMean:
        return compute_group_means([(0, value)] for value in self.values.values())[0]


@dataclass(frozen=True)
class SeriesSummary:
    """One ROI's values in one arm, against the time in seconds within the series of one visit."""

    roi: str
    arm: Arm
    visit: Visit
    day: int | None
    curves: list[Samples]  # one for each series
    means: list[GroupMean]


@dataclass(frozen=True)
class AnimalKinetics:
    """Times are in hours."""

    roi: str
    arm: Arm
    animal: AnimalKey
    visit: Visit  # of a series whose time of injection is unknown; otherwise the default, for all visits
    kinetics: Kinetics


@dataclass(frozen=True)
class _Segment:
    """The time points of one scan that share a condition."""

    member: StudyScan
    arm: Arm
    points: Sequence[TimePoint]


class Cohort:
    """The scans of a study that share a modality, a component and a unit, summarised for one `quantity`."""

    def __init__(self, members: Sequence[StudyScan], roi_names: Sequence[str], quantity: str) -> None:
        self.quantity = quantity
        self.modality, self.component = members[0].scan.header.modality, members[0].info.component
        states = {get_autofluorescence_state(member.points[0]) for member in members if not member.sample.is_baseline}
        self.is_subtracted = "subtracted" in states
        self.includes_autofluorescence = "included" in (states or {get_autofluorescence_state(members[0].points[0])})
        if self.includes_autofluorescence and list(roi_names) == [roi.name for roi in DEFAULT_ROIS]:
            members, roi_names = [_append_target_sums(member) for member in members], [*roi_names, TARGETS]
        self.members = members
        statistics = (roi_statistics for member in members for roi_statistics in member.points[0].numbers)
        self.unit = next((get_roi_quantities(roi_statistics)[quantity][1] for roi_statistics in statistics), "")
        self._segments = [segment for member in members for segment in self._split_at_injection(member)]
        self._label_factors = list_varying_factors(segment.arm.condition for segment in self._segments)
        self.by_visit = [summary for name in roi_names for summary in self._summarise_by_visit(name)]
        self.by_time = [summary for name in roi_names for summary in self._summarise_by_time(name)]
        self.kinetics = [kinetics for name in roi_names for kinetics in self._compute_kinetics(name)]

    def format_condition(self, arm: Arm) -> str:
        """Describe the factors that distinguish the arm's condition from the cohort's others."""
        return arm.condition.format_label(self._label_factors)

    def has_quantity(self, member: StudyScan) -> bool:
        """Whether any ROI of `member` has a value of the cohort's quantity."""
        statistics = (roi_statistics for point in member.points for roi_statistics in point.numbers)
        return any(get_roi_quantities(roi_statistics)[self.quantity][0] is not None for roi_statistics in statistics)

    def collect_flags(self) -> Iterator[Flag]:
        """Flag scans that are missing from their group's mean, and repeats with inconsistent signal levels."""
        members_by_visit = defaultdict(list)
        for member in self.members:
            if not self.has_quantity(member) and not member.sample.is_baseline:
                yield Flag(member.name, f"No ROI has a value of {self.quantity}, so the scan enters no mean.")
            if member.visit.timepoint and not member.design.timepoint and member.visit.elapsed_s is None:
                yield Flag(
                    member.name, "Averaged apart from the animal's earlier scan of that day: give it a time point."
                )
            if member.day is not None or member.design.timepoint:
                members_by_visit[member.group, member.visit].append(member)
        for members in members_by_visit.values():
            yield from self._flag_split_group(members)
            yield from self._flag_inconsistent_repeats(members)

    def _flag_split_group(self, members: Sequence[StudyScan]) -> Iterator[Flag]:
        """Flag `members`, which have the same group and visit, if their conditions differ."""
        conditions = [self._get_arm(member).condition for member in members]
        if factor_names := list_varying_factors(conditions):
            for member, condition in zip(members, conditions, strict=True):
                if label := condition.format_label(factor_names):
                    yield Flag(member.name, f"Averaged apart from its group's other conditions at that time: {label}.")

    def _flag_inconsistent_repeats(self, members: Sequence[StudyScan]) -> Iterator[Flag]:
        """Flag signal steps, which indicate an unrecorded dose, among `members` of one group and visit."""
        previous_scans: dict[tuple[AnimalKey, Arm], StudyScan] = {}
        for member in members:
            key = _get_animal_key(member), self._get_arm(member)
            if previous_scan := previous_scans.get(key):
                low, high = sorted((_get_signal_level(previous_scan), _get_signal_level(member)))
                if high > _MAX_REPEAT_RATIO * low:
                    yield Flag(
                        member.name,
                        f"Averaged with {previous_scan.name} as a repeat, but their signals differ more than "
                        f"{_MAX_REPEAT_RATIO:g}-fold. If a dose was given between them, set dose in the later sample.",
                    )
            previous_scans[key] = member

    def _get_arm(self, member: StudyScan) -> Arm:
        return Arm(member.group, build_condition(member, member.dosing, self.quantity))

    def _split_at_injection(self, member: StudyScan) -> list[_Segment]:
        if member.dosing_before_injection is None:
            return [_Segment(member, self._get_arm(member), member.points)]
        baseline_arm = Arm(member.group, build_condition(member, member.dosing_before_injection, self.quantity))
        segments = (
            _Segment(member, baseline_arm, [point for point in member.points if point.time_s < 0]),
            _Segment(member, self._get_arm(member), [point for point in member.points if point.time_s >= 0]),
        )
        return [segment for segment in segments if segment.points]

    def _extract_samples(self, points: Iterable[TimePoint], roi_name: str) -> Samples:
        """Return (time in seconds, value) for the points that have a value and fit their data."""
        samples = []
        for point in points:
            roi_statistics = next(
                (roi_statistics for roi_statistics in point.numbers if roi_statistics.roi == roi_name), None
            )
            value = get_roi_quantities(roi_statistics)[self.quantity][0] if roi_statistics else None
            if value is not None and not any(note.code == "poor_fit" for note in point.notes):
                samples.append((point.time_s, value))
        return samples

    def _summarise_by_visit(self, roi_name: str) -> Iterator[VisitSummary]:
        """Yield the summaries of `roi_name`, averaged over each series and then over each animal's repeats."""
        means_by_visit: dict[tuple[Arm, Visit], list[tuple[StudyScan, float]]] = defaultdict(list)
        for segment in self._segments:
            if samples := self._extract_samples(segment.points, roi_name):
                member, mean = segment.member, fmean(value for _, value in samples)
                means_by_visit[segment.arm, member.visit].append((member, mean))
        summaries = []
        for (arm, visit), means in means_by_visit.items():
            repeats = defaultdict(list)
            for member, mean in means:
                repeats[_get_animal_key(member)].append(mean)
            values = {animal: fmean(values) for animal, values in repeats.items()}
            summaries.append(VisitSummary(roi_name, arm, visit, _get_common_day(member for member, _ in means), values))
        arms = list(dict.fromkeys(summary.arm for summary in summaries))
        yield from sorted(
            summaries,
            key=lambda visit_summary: (
                arms.index(visit_summary.arm),
                visit_summary.visit.elapsed_s or 0,
                visit_summary.day or 0,
            ),
        )

    def _summarise_by_time(self, roi_name: str) -> Iterator[SeriesSummary]:
        """Series are interpolated linearly at the times of the longest one that has the same time zero."""
        series_by_arm: dict[tuple[Arm, Visit, bool], list[tuple[StudyScan, Samples]]] = defaultdict(list)
        for member in self.members:
            samples = self._extract_samples(member.points, roi_name)
            if samples and samples[0][0] != samples[-1][0]:
                key = self._get_arm(member), member.visit, get_elapsed_s(member) is not None
                series_by_arm[key].append((member, samples))
        for (arm, visit, _), series in series_by_arm.items():
            curves = [samples for _, samples in series]
            grid_s = [time_s for time_s, _ in max(curves, key=len)]
            grid_s = grid_s[:: math.ceil(len(grid_s) / _MAX_GRID_POINTS)]
            samples_by_animal: dict[AnimalKey, Samples] = defaultdict(list)
            for member, samples in series:
                samples_by_animal[_get_animal_key(member)] += _resample_series(samples, grid_s)
            day = _get_common_day(member for member, _ in series)
            yield SeriesSummary(roi_name, arm, visit, day, curves, compute_group_means(samples_by_animal.values()))

    def _compute_kinetics(self, roi_name: str) -> Iterator[AnimalKinetics]:
        """Yield the kinetics of `roi_name` for each animal and injection. Single-point scans use their start time."""
        samples_by_curve: dict[tuple[Arm, AnimalKey, Visit], Samples] = defaultdict(list)
        for member in self.members:
            samples, elapsed_s = self._extract_samples(member.points, roi_name), get_elapsed_s(member)
            if len(member.points) == 1:
                samples = [(elapsed_s, value) for _, value in samples] if elapsed_s is not None else []
            if samples and not member.sample.is_baseline:
                visit = member.visit if elapsed_s is None else Visit()
                samples_by_curve[self._get_arm(member), _get_animal_key(member), visit] += samples
        for key, samples in samples_by_curve.items():
            if kinetics := compute_kinetics([time_s / 3600 for time_s, _ in samples], [value for _, value in samples]):
                yield AnimalKinetics(roi_name, *key, kinetics)


def _get_animal_key(member: StudyScan) -> AnimalKey:
    return member.animal, member.sample.study.strip()


def _get_common_day(members: Iterable[StudyScan]) -> int | None:
    days = {member.day for member in members}
    return days.pop() if len(days) == 1 else None


def _append_target_sums(member: StudyScan) -> StudyScan:
    points = [replace(point, numbers=[*point.numbers, sum_targets(point)]) for point in member.points]
    return replace(member, points=points)


def compute_group_means(samples_by_animal: Iterable[Samples]) -> list[GroupMean]:
    """Return the mean over animals at each x. An animal's values at one x are averaged first, and NaN is skipped."""
    animal_means_by_x = defaultdict(list)
    for samples in samples_by_animal:
        values_by_x = defaultdict(list)
        for x, value in samples:
            if math.isfinite(value):
                values_by_x[x].append(value)
        for x, values in values_by_x.items():
            animal_means_by_x[x].append(fmean(values))
    group_means = []
    for x, means in sorted(animal_means_by_x.items()):
        standard_error = stdev(means) / math.sqrt(len(means)) if len(means) > 1 else math.nan
        group_means.append(GroupMean(x, fmean(means), standard_error, len(means)))
    return group_means


def _get_signal_level(member: StudyScan) -> float:
    """Return the maximum absolute ROI integral at the last time point."""
    return max((abs(roi_statistics.total or 0.0) for roi_statistics in member.points[-1].numbers), default=0.0)


def _resample_series(samples: Samples, grid_s: Sequence[float]) -> Samples:
    """Interpolate linearly. Times more than half a step beyond the series' ends give NaN."""
    times_s, values = np.transpose(samples)
    start_s = times_s[0] - (times_s[1] - times_s[0]) / 2
    stop_s = times_s[-1] + (times_s[-1] - times_s[-2]) / 2
    interpolated = np.interp(grid_s, times_s, values).tolist()
    return [
        (time_s, value if start_s <= time_s <= stop_s else math.nan)
        for time_s, value in zip(grid_s, interpolated, strict=True)
    ]
