from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from tomoscope.pat.detector_array import select_element_indices
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.sparse_view.amplitudes import build_smoothing_matrix, refit_amplitudes, shrink_weak_corrections
from tomoscope.training.pat.dataset import build_example
from tomoscope.training.pat.synthetic import IdealSinogram


@pytest.mark.parametrize("amplitude_factor", [0.8, 1.0, 1.2])
def test_refit_restores_amplitude_of_weak_disc(amplitude_factor):
    grid, fine_grid = PixelGrid(128, 0.1), PixelGrid(256, 0.05)

    def build_disc_masks(mask_grid: PixelGrid):
        x, y = mask_grid.compute_axes_mm()
        return np.hypot(x + 2, y[:, None] + 1) < 2, np.hypot(x - 3, y[:, None] - 3) < 0.6

    strong_mask, weak_mask = build_disc_masks(fine_grid)
    full_view = IdealSinogram.from_image(
        ndimage.gaussian_filter(strong_mask + 0.4 * weak_mask, 1), fine_grid, 40.0
    ).create_ideal_view()
    full_view = replace(full_view, signals=full_view.signals.apply_band_pass((0.3, 7.5)))
    inputs = build_example(full_view.select_signals(select_element_indices(512, 32)), grid, full_view)
    expected = inputs.reference[0, 0]
    strong_mask, weak_mask = map(torch.from_numpy, build_disc_masks(grid))
    smoothing = build_smoothing_matrix(grid.pixels, torch.device("cpu"))
    image = refit_amplitudes(
        torch.where(weak_mask, amplitude_factor * expected, expected)[None, None], inputs, smoothing
    )[0, 0]
    assert image[weak_mask].norm() / expected[weak_mask].norm() == pytest.approx(1, abs=0.05)
    assert image[strong_mask].norm() / expected[strong_mask].norm() == pytest.approx(1, abs=0.02)


def test_only_weak_corrections_are_shrunk():
    kriged, correction = torch.ones(1, 1, 128, 128), torch.full((1, 1, 128, 128), 0.05)
    correction[..., 20:40, 20:40] = 6
    smoothing = build_smoothing_matrix(128, torch.device("cpu"))
    image = shrink_weak_corrections(kriged + correction, SimpleNamespace(kriged=kriged), smoothing)
    gains = ((image - kriged) / correction)[0, 0]
    assert gains[30, 30] == pytest.approx(1, abs=0.01)
    assert gains[100, 100] == pytest.approx(0.8, abs=0.01)
