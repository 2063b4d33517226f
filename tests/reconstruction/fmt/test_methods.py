import json
import subprocess
import sys

import numpy as np
import pytest

import tomoscope
from tomoscope.analysis.fmt_metrics import score_image
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.body_factory import build_body
from tomoscope.fmt.forward.phantoms import (
    build_paper_optodes,
    build_paper_targets,
    rasterise_targets,
    simulate_fluorescence,
)
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.workflows.evaluate.fmt import build_table_scan

AMOUNT_MM2 = np.pi * 1.5**2 * 3 * 0.001  # of one of the paper's targets


def simulate_table(targets, projections=3, sample=None, pairs=None, seed=0):
    body, pairs = build_body(sample or Sample()), pairs or build_paper_optodes(projections)
    fluorescence = simulate_fluorescence(body, *pairs, targets)
    noise = 1 + 0.05 * np.random.default_rng(seed).standard_normal(len(fluorescence))
    return np.c_[*pairs, body.compute_excitation(*pairs), fluorescence * noise]


def reconstruct_table(rows, *arguments, sample=None, **options):
    return tomoscope.reconstruct(build_table_scan(rows, sample or Sample()), *arguments, **options)


def compute_position_errors_mm(result, targets):
    actual_mm = np.array([target.centre_xyz_mm for target in result.targets])
    expected_mm = np.array([target.centre_xyz_mm for target in targets])
    assert len(actual_mm) == len(expected_mm)
    return np.linalg.norm(expected_mm[:, None] - actual_mm, axis=2).min(1)


@pytest.mark.parametrize("case", ["case1", "case2", "case3"])
def test_map_pgan_finds_the_papers_targets(case):
    result = reconstruct_table(simulate_table(build_paper_targets(case)))
    assert result.method == "map-pgan"
    assert result.unit == "1/mm"
    assert result.image.dtype == np.float32
    assert compute_position_errors_mm(result, build_paper_targets(case)).max() < 0.8
    assert result.image.sum() * np.prod(result.spacing_mm) == pytest.approx(2 * AMOUNT_MM2, rel=0.05)
    assert result.residual == pytest.approx(0.05, abs=0.015)
    assert not any(target.size_known for target in result.targets)


def test_known_yield_determines_the_size():
    targets = [SimulatedTarget(centre_xyz_mm=(3, -2, 7), diameter_mm=5, yield_per_mm=2e-4)]
    (target,) = reconstruct_table(simulate_table(targets), yield_per_mm=2e-4).targets
    assert target.size_known
    assert target.diameter_mm == pytest.approx(5, abs=0.35)


@pytest.mark.parametrize("method", ["map-pgan", "l2", "l1", "l0"])
def test_image_is_linear_in_the_dye_for_any_unit_and_row_order(method):
    rows = simulate_table(build_paper_targets("case3"))
    original_result = reconstruct_table(rows, method)
    doubled_result = reconstruct_table(
        np.random.default_rng(0).permutation(rows * [1, 1, 1, 1, 1, 1, 2**20, 2**21]), method
    )
    np.testing.assert_allclose(doubled_result.image, 2 * original_result.image, atol=0.01 * original_result.image.max())


@pytest.mark.parametrize(
    ("method", "max_error_mm", "amount_error"), [("l2", 1.5, 0.3), ("l1", 0.8, 0.15), ("l0", 0.8, 0.15)]
)
def test_baselines_find_one_target(method, max_error_mm, amount_error):
    targets = [SimulatedTarget(centre_xyz_mm=(-2, 3, 8), height_mm=3)]
    result = reconstruct_table(simulate_table(targets, 6), method)
    assert compute_position_errors_mm(result, targets).max() < max_error_mm
    assert result.image.sum() * np.prod(result.spacing_mm) == pytest.approx(AMOUNT_MM2, rel=amount_error)
    assert result.classical is None


def test_learned_result_provides_a_classical_result():
    assert reconstruct_table(simulate_table(build_paper_targets("case3"))).classical.method == "l1"


@pytest.mark.parametrize("method", ["map-pgan", "l2", "l1", "l0"])
def test_zero_fluorescence_gives_an_empty_image(method):
    result = reconstruct_table(simulate_table([]), method)
    assert result.targets == ()
    assert not result.image.any()


def test_noise_alone_gives_no_target():
    rows, rng = simulate_table([]), np.random.default_rng(0)
    for _ in range(10):
        rows[:, 7] = 1e-10 * rng.standard_normal(len(rows))
        assert reconstruct_table(rows).targets == ()


def test_uniform_background_is_recovered_and_gives_no_spots():
    rows, body = simulate_table([]), build_body(Sample())
    grid = VoxelGrid.from_bounds(*body.bounds_mm, 0.75)
    fluorescence = body.compute_fluorescence(
        *build_paper_optodes(3), grid, 1e-5 * (body.compute_depth_mm(grid.compute_points()) > 0)
    )
    rows[:, 7] = fluorescence * (1 + 0.05 * np.random.default_rng(0).standard_normal(len(rows)))
    result = reconstruct_table(rows)
    assert result.targets == ()
    assert np.median(result.image[result.body]) == pytest.approx(1e-5, rel=0.35)


def test_targets_are_located_in_a_tall_absorbing_body_at_uneven_angles():
    sample = Sample(diameter_mm=20, height_mm=80, mua_per_mm=0.035)
    sources, detectors = (points * [2 / 3, 2 / 3, 1] + [0, 0, 40] for points in build_paper_optodes(9))
    is_selected = np.isin(np.degrees(np.arctan2(sources[:, 1], sources[:, 0])).round(), [0, 80, 120, -120])
    targets = [
        SimulatedTarget(centre_xyz_mm=(4, 1, 45)),
        SimulatedTarget(centre_xyz_mm=(-3, -3, 50), yield_per_mm=4e-4),
    ]
    result = reconstruct_table(
        simulate_table(targets, sample=sample, pairs=(sources[is_selected], detectors[is_selected])), sample=sample
    )
    assert result.method == "map-pgan"
    assert result.options["projections"] == 4
    assert compute_position_errors_mm(result, targets).max() < 0.5
    assert result.targets[0].amount_mm2 / result.targets[1].amount_mm2 == pytest.approx(2.5, rel=0.15)


def test_projections_option_selects_evenly_spaced_angles():
    rows = simulate_table(build_paper_targets("case1"), 6)
    is_selected = np.degrees(np.arctan2(rows[:, 1], rows[:, 0])).round() % 120 == 0
    np.testing.assert_array_equal(
        reconstruct_table(rows, projections=3).image, reconstruct_table(rows[is_selected]).image
    )
    with pytest.raises(tomoscope.InputError, match="7 projections"):
        reconstruct_table(rows, projections=7)


def test_default_falls_back_to_l0_with_a_note_outside_the_trained_range():
    rows = simulate_table(build_paper_targets("case3"), 2)
    default_result, explicit_result = reconstruct_table(rows), reconstruct_table(rows, "map-pgan")
    assert default_result.method == "l0"
    assert default_result.notes[0].code == "method_substituted"
    assert explicit_result.method == "map-pgan"
    assert all("fewer than 3 projections" in result.notes[0] for result in (default_result, explicit_result))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": Sample(diameter_mm=24)}, "from the sample's side"),
        ({"method": "ubp"}, "not a method for FMT"),
        ({"pixels": 64}, "no option named pixels"),
        ({"yield_per_mm": -1}, "yield_per_mm"),
        ({"weights": __file__}, "not a readable safetensors"),
        ({"device": "abacus"}, "not available"),
        ({"frame": 1}, "no frame 1"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(tomoscope.InputError, match=message):
        tomoscope.reconstruct(build_table_scan(simulate_table(build_paper_targets("case1")), Sample()), **options)


def test_metrics_match_the_closed_form_for_a_shifted_sphere():
    grid, sphere = (
        VoxelGrid.from_bounds([-15, -15, 0], [15, 15, 15], 0.25),
        SimulatedTarget(centre_xyz_mm=(2, 0, 7), diameter_mm=4),
    )
    image = rasterise_targets(
        [sphere.copy_with(centre_xyz_mm=(2, 1, 7)), sphere.copy_with(centre_xyz_mm=(-8, 0, 7))], grid
    )
    image_score = score_image(image, grid, [sphere])
    overlap_mm3 = np.pi * (4 * 2 + 1) * (2 * 2 - 1) ** 2 / 12
    assert image_score.iou == pytest.approx(overlap_mm3 / (3 * np.pi * 4**3 / 6 - overlap_mm3), abs=0.01)
    assert image_score.errors_mm[0] == pytest.approx(1, abs=0.01)
    assert image_score.false_targets == 1


def test_evaluate_prints_the_table_and_draws_the_slices(cli, tmp_path):
    rows = cli("evaluate", "fmt", "--count", 1, "--output", tmp_path, "--json").json()["fmt"]
    errors = {
        name: [row["error 1 (mm)"] for row in rows if row["method"] == name]
        for name in ("map-pgan", "published MAP-PGAN")
    }
    assert np.mean(errors["map-pgan"]) < np.mean(errors["published MAP-PGAN"]) == pytest.approx(0.83, abs=0.01)
    assert (tmp_path / "fmt-slices.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("dataset", "match", "max_error_mm"), [("paper", "p3", 0.35), ("skewed", "", 0.75), ("tissue", "", 0.35)]
)
def test_monte_carlo_readings_meet_the_external_scorers_limits(shared, dataset, match, max_error_mm):
    command = [sys.executable, shared / "score/fmt.py", shared / "data/fmt" / dataset, "--match", match]
    draws = ["--draws", "1" if dataset == "tissue" else "4"]
    summary = json.loads(subprocess.run(command + draws, check=True, capture_output=True).stdout.splitlines()[-1])
    assert summary["methods"] == ["map-pgan"]
    assert summary["mean_error_mm"] <= max_error_mm
    assert summary["amount_error"] <= 0.15


def test_animal_merged_over_a_phantom_does_not_inherit_its_absorption():
    stored_sample = Sample.parse(Sample(animal="m1").model_dump())
    animal = Sample(shape="silhouettes").merge_over(stored_sample)
    assert animal.animal == "m1"
    assert animal.mua_per_mm == 0.03


def test_high_scattering_is_outside_the_trained_range():
    sample = Sample(musp_per_mm=2.5)
    result = reconstruct_table(
        simulate_table(build_paper_targets("case3"), sample=sample), sample=sample, yield_per_mm=0.001
    )
    assert result.method == "l0"
    assert "scattering of 2.5/mm" in result.notes[0]
    assert result.notes[1] == "yield_per_mm is not used by l0."
