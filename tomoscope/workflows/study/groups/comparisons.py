"""Compares each group with the control group, at each visit and in its kinetics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median_high, median_low
from typing import Any, NamedTuple

from tomoscope.analysis.effects import adjust_p_values, estimate_effect
from tomoscope.core.errors import InputError
from tomoscope.workflows.study.groups.statistics import AnimalKinetics, Arm, Cohort
from tomoscope.workflows.study.model import NO_GROUP, Visit
from tomoscope.workflows.tables import get_kinetics_quantities

COMPARISON_COLUMNS = (
    *("modality", "component", "roi", "timepoint", "day", "quantity", "unit", "group", "condition", "animals", "mean"),
    *("control", "control_condition", "control_animals", "control_mean"),
    *("difference", "difference_low", "difference_high", "ratio", "ratio_low", "ratio_high", "p_value", "p_adjusted"),
)
_CONTROL_NAMES = ("control", "controls", "ctrl", "vehicle", "untreated", "sham", "saline", "pbs", "placebo")
_COMPARED_KINETICS = ("peak", "auc", "half_life")
_MAX_RANGE_DIFFERENCE = 0.1  # of the median duration, at either end


class _Endpoint(NamedTuple):
    roi: str
    visit: Visit
    quantity: str
    unit: str


def select_control_group(groups: Sequence[str], requested: str | None) -> str:
    """Return `requested`, or a group with a name such as "control" or "vehicle", or else the first."""
    if requested is not None:
        if requested not in groups:
            raise InputError(f"The study has no control group {requested!r}; its groups are {', '.join(groups)}.")
        return requested
    return min(groups, key=lambda group: (group.casefold() not in _CONTROL_NAMES, group == NO_GROUP))


def compare_groups(cohorts: Sequence[Cohort], control: str) -> list[dict[str, Any]]:
    """Return rows with the keys of `COMPARISON_COLUMNS`. `p_adjusted` accounts for all of them."""
    rows = [row for cohort in cohorts for row in _compare_cohort(cohort, control)]
    tested_rows = [row for row in rows if row["p_value"] is not None]
    for row, p_adjusted in zip(tested_rows, adjust_p_values([row["p_value"] for row in tested_rows]), strict=True):
        row["p_adjusted"] = p_adjusted
    return rows


def _compare_cohort(cohort: Cohort, control: str) -> Iterator[dict[str, Any]]:
    values: dict[_Endpoint, dict[Arm, list[float]]] = defaultdict(lambda: defaultdict(list))
    days = {}
    for summary in cohort.by_visit:
        values[_Endpoint(summary.roi, summary.visit, cohort.quantity, cohort.unit)][summary.arm] += (
            summary.values.values()
        )
        days[summary.visit] = summary.day
    for animal_kinetics in cohort.kinetics:
        endpoint_kinetics = [
            other_kinetics
            for other_kinetics in cohort.kinetics
            if (other_kinetics.roi, other_kinetics.visit) == (animal_kinetics.roi, animal_kinetics.visit)
        ]
        compared_names = _COMPARED_KINETICS if _has_median_range(animal_kinetics, endpoint_kinetics) else ("half_life",)
        for name, (value, unit) in get_kinetics_quantities(animal_kinetics.kinetics, cohort.unit, "h").items():
            if name in compared_names and value is not None:
                values[_Endpoint(animal_kinetics.roi, animal_kinetics.visit, f"{cohort.quantity}_{name}", unit)][
                    animal_kinetics.arm
                ].append(value)

    for endpoint, values_by_arm in values.items():
        for arm, treated_values in values_by_arm.items():
            if arm.group not in (control, NO_GROUP) and (
                control_arm := _find_control_arm(arm, control, list(values_by_arm))
            ):
                effect = estimate_effect(treated_values, values_by_arm[control_arm])
                difference_low, difference_high = effect.difference_interval or (None, None)
                ratio_low, ratio_high = effect.ratio_interval or (None, None)
                row = (
                    *(
                        cohort.modality,
                        cohort.component,
                        endpoint.roi,
                        endpoint.visit.timepoint,
                        days.get(endpoint.visit),
                    ),
                    *(endpoint.quantity, endpoint.unit, *_describe_arm(cohort, arm, treated_values)),
                    *_describe_arm(cohort, control_arm, values_by_arm[control_arm]),
                    *(effect.difference, difference_low, difference_high, effect.ratio, ratio_low, ratio_high),
                    *(effect.p_value, None),
                )
                yield dict(zip(COMPARISON_COLUMNS, row, strict=True))


def _has_median_range(animal_kinetics: AnimalKinetics, endpoint_kinetics: Sequence[AnimalKinetics]) -> bool:
    """Return whether `animal_kinetics` spans the median time range, as comparing peaks and areas requires."""
    start, end = (
        median_low(other_kinetics.kinetics.time_range[0] for other_kinetics in endpoint_kinetics),
        median_high(other_kinetics.kinetics.time_range[1] for other_kinetics in endpoint_kinetics),
    )
    pairs = zip(animal_kinetics.kinetics.time_range, (start, end), strict=True)
    return all(abs(actual - expected) <= _MAX_RANGE_DIFFERENCE * (end - start) for actual, expected in pairs)


def _describe_arm(cohort: Cohort, arm: Arm, values: Sequence[float]) -> tuple[str, str, int, float]:
    return arm.group, cohort.format_condition(arm), len(values), fmean(values)


def _find_control_arm(arm: Arm, control: str, arms: Sequence[Arm]) -> Arm | None:
    """Return the control arm with the same condition, or the only one on the same scale, whose dosing may differ."""
    if (matching_arm := Arm(control, arm.condition)) in arms:
        return arms[arms.index(matching_arm)]
    comparable_arms = [
        other_arm
        for other_arm in arms
        if other_arm.group == control and other_arm.condition.scale_key == arm.condition.scale_key
    ]
    return comparable_arms[0] if len(comparable_arms) == 1 else None
