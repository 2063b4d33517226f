"""The effect of a treatment, from one value for each animal."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tomoscope.core.arrays import Array

type Interval = tuple[float, float]


@dataclass(frozen=True)
class Effect:
    """Intervals are 95%. They and the p-value are None if a group has one animal, or if no value varies."""

    difference: float  # of the means: treated minus control
    difference_interval: Interval | None
    p_value: float | None  # two-sided, for the difference
    ratio: float | None  # of the geometric means; None unless every value is positive
    ratio_interval: Interval | None


def estimate_effect(treated: Sequence[float], control: Sequence[float]) -> Effect:
    """Apply Welch's t-test to the values for the difference, and to their logarithms for the ratio."""
    treated_values, control_values = np.array(treated, float), np.array(control, float)
    ratio = ratio_interval = None
    if min(treated_values.min(), control_values.min()) > 0:
        log_ratio, log_interval, _ = _run_welch_test(np.log(treated_values), np.log(control_values))
        ratio = float(np.exp(log_ratio))
        if log_interval:
            ratio_interval = float(np.exp(log_interval[0])), float(np.exp(log_interval[1]))
    return Effect(*_run_welch_test(treated_values, control_values), ratio, ratio_interval)


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return the Benjamini-Hochberg adjusted p-values, which control the false discovery rate."""
    from scipy import stats

    return [float(p_value) for p_value in stats.false_discovery_control(p_values)] if p_values else []


def _run_welch_test(treated_values: Array, control_values: Array) -> tuple[float, Interval | None, float | None]:
    """Return the difference of the means, its interval and its p-value."""
    from scipy import stats

    difference = float(treated_values.mean() - control_values.mean())
    if min(len(treated_values), len(control_values)) < 2 or max(np.ptp(treated_values), np.ptp(control_values)) == 0:
        return difference, None, None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)  # raised for one constant group
        test = stats.ttest_ind(treated_values, control_values, equal_var=False)
    low, high = test.confidence_interval(0.95)
    return difference, (float(low), float(high)), float(test.pvalue)
