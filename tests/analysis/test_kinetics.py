import numpy as np
import pytest

from tomoscope.analysis.effects import estimate_effect
from tomoscope.analysis.kinetics import compute_kinetics


def test_kinetics_of_a_noisy_uptake_and_clearance_curve():
    times = np.linspace(-10, 200, 211)
    values = np.where(times < 0, 0, -np.expm1(-times / 5) * np.exp2(-times / 40))
    kinetics = compute_kinetics(times, values + np.random.default_rng(0).normal(0, 0.003, len(times)))
    assert kinetics.half_life == pytest.approx(40, rel=0.05)
    assert kinetics.time_to_peak == pytest.approx(5 * np.log(1 + 8 / np.log(2)), abs=2)
    assert kinetics.peak == pytest.approx(values.max(), rel=0.02)
    assert kinetics.area == pytest.approx(40 / np.log(2) * 31 / 32 - 1 / (0.2 + np.log(2) / 40), rel=0.01)
    assert kinetics.time_range == (0, 200)


@pytest.mark.parametrize("values", [(1, 2, 3, 4), (4, 4, 4, 4), (1, 2, 4, 3), (4, -1, 0.1, 0), (-1, -2, -3, -4)])
def test_curve_without_a_terminal_phase_has_no_half_life(values):
    assert compute_kinetics((0, 1, 2, 3), values).half_life is None


def test_points_without_a_value_are_skipped():
    assert compute_kinetics((0, 1, 2, 4), (8, None, 2, 0.5)).half_life == pytest.approx(1)
    assert compute_kinetics((0, 1), (8, None)) is None


def test_effect_matches_the_closed_form():
    effect = estimate_effect([2, 4, 8], [1, 2, 4])
    assert effect.difference == pytest.approx(7 / 3)
    assert effect.ratio == pytest.approx(2)
    margin = 2.776445 * np.sqrt(2 / 3)  # t with 4 degrees of freedom, and a variance of 1 in log2
    assert np.log2(effect.ratio_interval) == pytest.approx((1 - margin, 1 + margin))


def test_effect_without_replicates_or_positive_values_has_no_interval_or_ratio():
    assert estimate_effect([2], [1, 3]).p_value is None
    effect = estimate_effect([1, 1, 1], [-1, 0, 1])
    assert effect.ratio is None
    assert effect.difference_interval[0] < 1 < effect.difference_interval[1]
