from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import ndimage

from tomoscope.pat.detector_array import DetectorArray, build_circle_positions
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.signals import Signals
from tomoscope.pat.sparse_view import kriging
from tomoscope.pat.sparse_view.covariance import (
    CORRELATIONS,
    DISC_COUNT,
    PHASES,
    CovarianceModel,
    compute_wave_correlations,
)
from tomoscope.pat.view import ArrayView


@pytest.mark.parametrize("solve_systems", [kriging.solve_by_elimination, kriging.solve_by_cholesky])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (6, 2), (33, 7), (130, 40)])
def test_batched_solvers_match_numpy(solve_systems, row_count, column_count):
    rng = np.random.default_rng(row_count)
    factors, right_hand_sides = (
        rng.standard_normal((3, row_count, row_count)),
        rng.standard_normal((3, row_count, column_count)),
    )
    systems = factors @ factors.mT / row_count + 0.1 * np.eye(row_count)
    actual = solve_systems(*(torch.tensor(array, dtype=torch.float32) for array in (systems, right_hand_sides)))
    assert actual.numpy() == pytest.approx(np.linalg.solve(systems, right_hand_sides), abs=1e-3)


@pytest.mark.parametrize("element_count", [9, 200, 300])
def test_estimate_equals_gaussian_conditional_mean(element_count):
    """Non-uniform spacing, two coincident elements and low noise are the worst case for rounding errors."""
    rng = np.random.default_rng(element_count)
    azimuth, measured_indices = rng.uniform(0, 2 * np.pi, 300), rng.permutation(300)[:element_count]
    azimuth[measured_indices[1]] = azimuth[measured_indices[0]]
    signals = Signals.from_traces(rng.standard_normal((element_count, 2000)), 40).apply_band_pass((0.1, 6))
    view = ArrayView(signals, DetectorArray(build_circle_positions(azimuth, 40.0)), measured_indices, 1500)
    covariance = CovarianceModel(view)
    mixture_weights = np.pad(
        rng.dirichlet(np.full(DISC_COUNT + 3, 0.2), len(covariance.group_phases)), ((0, 0), (0, 1))
    ).astype(np.float32)
    arguments = torch.tensor(signals.spectra), torch.ones(element_count), torch.tensor(mixture_weights)
    actual = kriging.Kriging(view, torch.device("cpu"))(*arguments).numpy()

    expected, chords = np.zeros_like(actual), 2 * np.abs(np.sin((azimuth[:, None] - azimuth[measured_indices]) / 2))
    for bounds, phase, mixture in zip(
        pairwise(covariance.group_edges), covariance.group_phases, mixture_weights, strict=True
    ):
        correlations = np.interp(phase * chords, PHASES, mixture[:DISC_COUNT] @ CORRELATIONS)
        waves = compute_wave_correlations(np.array([phase]), 2 * np.arcsin(chords.ravel() / 2))[0]
        correlations += (mixture[DISC_COUNT:-1] @ waves).reshape(chords.shape)
        weights = np.linalg.solve(
            correlations[measured_indices] + 0.004 * np.eye(element_count), signals.spectra[:, slice(*bounds)]
        )
        expected[:, slice(*bounds)] = correlations @ weights
    expected[measured_indices] = signals.spectra
    assert np.array_equal(actual[measured_indices], signals.spectra)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("element_count", [64, 128])
def test_waves_from_the_array_do_not_degrade_the_image(element_count):
    """A broad disc is recorded with equally strong low-frequency waves from 40 sources on the ring."""
    rng, azimuths, grid = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 512, endpoint=False), PixelGrid(64, 0.4)
    positions_mm = build_circle_positions(azimuths, 40.0)
    paths_mm = np.arange(1000) * 0.075

    def compute_offsets_mm(source_mm):
        return paths_mm - np.linalg.norm(positions_mm - source_mm, axis=1)[:, None]

    disc = ndimage.gaussian_filter1d(1.0 * (np.abs(compute_offsets_mm([1.5, -1, 0])) < 8), 3)
    sources_mm = build_circle_positions(rng.uniform(0, 2 * np.pi, 40), 40.0)
    waves = sum(rng.normal(0, 0.4) * np.exp(-np.minimum(compute_offsets_mm(x) ** 2 / 0.5, 50)) for x in sources_mm)
    signals = Signals.from_traces(disc + waves, 20).apply_band_pass((0.1, 5))
    full_view = ArrayView(signals, DetectorArray(positions_mm), np.arange(512), 1500)
    sparse_view = full_view.select_signals(np.arange(0, 512, 512 // element_count))

    estimator = kriging.Kriging(sparse_view, torch.device("cpu"))
    spectra = estimator(*map(torch.from_numpy, estimator.fit_covariance(sparse_view.signals))).numpy()
    image = full_view.replace_with_full_signals(replace(signals, spectra=spectra)).back_project(grid)
    expected = full_view.back_project(grid)
    assert np.std(image - expected) < 0.75 * np.std(sparse_view.back_project_interpolated(grid) - expected)
    assert np.vdot(image, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.07)
