import numpy as np
import pytest
from scipy.optimize import nnls

from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.least_squares import solve_nnls
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.phantoms import (
    build_paper_optodes,
    build_paper_targets,
    rasterise_targets,
    simulate_fluorescence,
)
from tomoscope.fmt.inverse.blobs import compute_blob_responses
from tomoscope.fmt.inverse.noise import LowRankCovariance, Smoother
from tomoscope.fmt.inverse.operator import ForwardOperator, build_operator, get_operator
from tomoscope.fmt.inverse.problem import InverseProblem
from tomoscope.fmt.inverse.spots import find_spots

BODY, PAIRS = Cylinder(30, 15, Optics(0.002, 1, 1.37)), build_paper_optodes(3)


@pytest.fixture(scope="module")
def operator():
    return get_operator(BODY, *PAIRS)


def test_operator_is_cached_by_value(operator: ForwardOperator):
    assert get_operator(Cylinder(30, 15, Optics(0.002, 1, 1.37)), *build_paper_optodes(3)) is operator


def test_sensitivity_matrix_matches_fine_integration(operator: ForwardOperator):
    targets = build_paper_targets("case3")
    ratios = operator.predict_ratios(rasterise_targets(targets, operator.grid))
    np.testing.assert_allclose(
        ratios, simulate_fluorescence(BODY, *PAIRS, targets) / BODY.compute_excitation(*PAIRS), rtol=0.06
    )


def test_binned_readings_are_means_of_unbinned_readings():
    pairs, targets = build_paper_optodes(12), build_paper_targets("case1")
    operator = build_operator(BODY, *pairs)
    assert operator.matrix.shape[1] < len(pairs[0])
    ratio = operator.predict_ratios(rasterise_targets(targets, operator.grid)) / (
        operator.binning @ (simulate_fluorescence(BODY, *pairs, targets) / operator.excitation)
    )
    np.testing.assert_allclose(ratio, ratio.mean(), rtol=0.02)


def test_blob_derivatives_match_finite_differences(operator: ForwardOperator):
    def evaluate_responses(parameters):
        return compute_blob_responses(operator, parameters[None, :3], parameters[None, 4:6], parameters[6])[0].astype(
            float
        )

    parameters = np.array([4.3, -6.2, 8.4, 0, 0, 0, 0.01])
    for column in (0, 1, 2, 4, 5, 6):
        step = np.eye(7)[column] * (1e-3 if column == 6 else 0.05)
        derivative = (evaluate_responses(parameters + step)[3] - evaluate_responses(parameters - step)[3]) / (
            2 * step[column]
        )
        np.testing.assert_allclose(
            evaluate_responses(parameters)[column], derivative, atol=0.02 * np.abs(derivative).max()
        )


def test_nnls_on_normal_equations_matches_scipy():
    rng = np.random.default_rng(0)
    design, observations = rng.standard_normal((30, 12)), rng.standard_normal(30)
    expected = nnls(design, observations)[0]
    assert (expected == 0).any()
    np.testing.assert_allclose(solve_nnls(design.T @ design, observations @ design), expected, atol=1e-12)


def test_low_rank_covariance_matches_dense_covariance():
    rng = np.random.default_rng(0)
    patterns, rows = rng.standard_normal((40, 5)), rng.standard_normal((3, 40))
    covariance, low_rank = np.eye(40) + patterns @ patterns.T, LowRankCovariance(patterns)
    np.testing.assert_allclose(low_rank.compute_gram(rows), rows @ np.linalg.solve(covariance, rows.T))
    np.testing.assert_allclose(
        low_rank.estimate_pattern_weights(rows[0]), patterns.T @ np.linalg.solve(covariance, rows[0])
    )
    assert low_rank.log_determinant == pytest.approx(np.linalg.slogdet(covariance)[1])


@pytest.mark.parametrize("kind", ["proportional", "read"])
def test_noise_estimate_matches_true_std(kind):
    excitation, fluorescence = (
        BODY.compute_excitation(*PAIRS),
        simulate_fluorescence(BODY, *PAIRS, build_paper_targets("case3")),
    )
    ratio = fluorescence / excitation / np.mean(fluorescence / excitation)
    true_std = 0.06 * ratio if kind == "proportional" else 0.1 * excitation.mean() / excitation
    noisy_ratios = ratio + true_std * np.random.default_rng(0).standard_normal(len(ratio))
    estimate = Smoother(*PAIRS).estimate_noise(noisy_ratios, excitation / excitation.mean())
    assert np.quantile(estimate / true_std, [0.1, 0.9]) == pytest.approx([1, 1], abs=0.2)


def test_tall_tube_is_fitted_as_one_spot(operator: ForwardOperator):
    tube = SimulatedTarget(centre_xyz_mm=(6, 2, 7.5), diameter_mm=4, height_mm=6)
    spots = find_spots(
        InverseProblem.from_readings(operator, operator.excitation, simulate_fluorescence(BODY, *PAIRS, [tube]))
    )
    np.testing.assert_allclose(spots.centres_mm, [tube.centre_xyz_mm], atol=0.15)


def test_excitation_corrects_scattering_error(operator: ForwardOperator):
    true_body, targets = Cylinder(30, 15, Optics(0.002, 1.15, 1.37)), build_paper_targets("case3")
    problem = InverseProblem.from_readings(
        operator, true_body.compute_excitation(*PAIRS), simulate_fluorescence(true_body, *PAIRS, targets)
    )
    assert find_spots(problem).amounts.sum() * problem.scale == pytest.approx(2 * np.pi * 1.5**2 * 3e-3, rel=0.05)
