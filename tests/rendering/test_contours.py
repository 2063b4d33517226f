import numpy as np
import pytest

from tomoscope.rendering.contours import trace_outline


def test_smooth_outline_of_a_coarse_disc_is_circular():
    coordinates = np.arange(32) - 15.5
    disc = np.kron(np.hypot(coordinates, coordinates[:, None]) < 15, np.ones((2, 2)))
    outline_mm = trace_outline(disc, (-16, 16, -16, 16))[:-1]
    assert np.hypot(*outline_mm.T) == pytest.approx(15, abs=0.15)


@pytest.mark.parametrize("shape", [(30, 60), (8, 300)], ids=["square pixels", "thick slices"])
def test_smooth_outline_preserves_corners(shape):
    outline_mm = trace_outline(np.ones(shape), (0, 30, 0, 15))[:-1]
    assert np.hypot(*outline_mm.T).min() < 0.9
    assert outline_mm.min(axis=0) == pytest.approx([0, 0], abs=0.1)
