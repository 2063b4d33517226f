import numpy as np
import pytest

from tomoscope.pat.projector import PixelGrid
from tomoscope.simulator.pat.fluence import SpectralSection


def test_section_keeps_its_pressure_at_800_nm_and_venous_blood_attenuates_700_nm_with_depth():
    grid = PixelGrid(160, 0.16)
    x_mm, y_mm = grid.compute_axes_mm()
    depth_mm = 10 - np.hypot(x_mm, y_mm[:, None])
    pressure = np.exp(-depth_mm / 5) * (depth_mm > 0)
    section = SpectralSection(grid, pressure, np.array(0.2))
    assert section.compute_pressure(800)[0] == pytest.approx(pressure, rel=1e-4)
    red_pressure, relative_fluence = section.compute_pressure(700)
    core, surface = (80, 80), (80, 140)
    assert relative_fluence[core] < 0.5 * relative_fluence[surface]
    assert red_pressure[surface] > pressure[surface]
    assert red_pressure[core] < pressure[core]
