"""The finite-volume operator against the cylinder's analytic solution, which shares no code with it."""

import numpy as np
import pytest
import torch

from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import AZIMUTHS, Shape
from tomoscope.fmt.readings import Readings
from tomoscope.fmt.tissue.detection import detect_targets
from tomoscope.fmt.tissue.layout import build_grid, build_layout, resample_readings
from tomoscope.fmt.tissue.log_normal import solve_log_normal
from tomoscope.fmt.tissue.operator import TissueOperator

RADIUS_MM, HEIGHT_MM, SOURCE_HEIGHT_MM = 11.0, 40.0, 20.0
OPTICS = Optics(0.02, 0.9, 1.37)
SHAPE = Shape(0.0, HEIGHT_MM, np.zeros((41, 2)), np.full((41, len(AZIMUTHS)), RADIUS_MM))
BLOB_CENTRE_MM = np.array([4.0, -2.0, 21.0])


def compute_blob_yield(points_mm):
    return 1e-3 * np.exp(-np.sum((points_mm - BLOB_CENTRE_MM) ** 2, -1) / (2 * 2.2**2))


def locate_on_wall(azimuths_rad, heights_mm):
    return np.c_[RADIUS_MM * np.cos(azimuths_rad), RADIUS_MM * np.sin(azimuths_rad), heights_mm]


@pytest.fixture(scope="module")
def readings():
    source_azimuths, offsets, heights_mm = (
        axis.ravel() for axis in np.meshgrid(np.arange(6) * np.pi / 3, np.linspace(-1.3, 1.3, 15), np.arange(12, 29, 2))
    )
    sources_mm = locate_on_wall(source_azimuths, np.full(len(offsets), SOURCE_HEIGHT_MM))
    detectors_mm = locate_on_wall(source_azimuths + np.pi + offsets, heights_mm)
    cylinder = Cylinder(2 * RADIUS_MM, HEIGHT_MM, OPTICS)
    grid = VoxelGrid.from_bounds(BLOB_CENTRE_MM - 6, BLOB_CENTRE_MM + 6, 1.0)
    dye = compute_blob_yield(grid.compute_points()) * (cylinder.compute_depth_mm(grid.compute_points()) > 0)
    excitation = cylinder.compute_excitation(sources_mm, detectors_mm)
    return Readings(
        sources_mm, detectors_mm, excitation, cylinder.compute_fluorescence(sources_mm, detectors_mm, grid, dye)
    )


def build_problem(readings, optics=OPTICS):
    grid = build_grid(SHAPE, readings.sources_mm[:, 2])
    rows = resample_readings(readings, SHAPE, grid.step_mm)
    excitation, born_ratios = (torch.tensor(values).float()[None] for values in (rows.excitation, rows.born_ratios))
    return grid, TissueOperator([build_layout(SHAPE, grid, optics, rows)], excitation), born_ratios[None]


def test_forward_model_matches_the_analytic_cylinder(readings):
    grid, operator, born_ratios = build_problem(readings)
    dye = torch.tensor(compute_blob_yield(grid.compute_points())).float() * operator.body_fraction
    expected = operator.compute_apparent_yield(born_ratios)
    assert (operator.apply_forward(dye) - expected).norm() < 0.05 * expected.norm()
    assert operator.excitation_misfit.std() < 0.03


def test_absorption_is_recovered_from_an_incorrect_nominal_value(readings):
    grid, operator, _ = build_problem(readings, Optics(0.03, 0.9, 1.37))
    fitted_per_mm = operator.absorption[operator.depth > 2].mean().item() / grid.step_mm
    assert fitted_per_mm == pytest.approx(OPTICS.mua_per_mm, rel=0.2)


def test_backprojection_is_the_weighted_adjoint(readings):
    _, operator, born_ratios = build_problem(readings)
    generator = torch.Generator().manual_seed(0)
    volume, values = (torch.rand(tensor.shape, generator=generator) for tensor in (operator.body_fraction, born_ratios))
    adjoint = operator.backproject_readings(values) * operator.sensitivity
    expected = (operator.apply_forward(volume) * operator.weights * values).sum()
    assert (adjoint * volume).sum().item() == pytest.approx(expected.item(), rel=1e-3)


def test_log_normal_solution_locates_and_measures_a_blob(readings):
    grid, operator, born_ratios = build_problem(readings)
    image = solve_log_normal(operator, born_ratios)[0, 0].numpy()
    points_mm = grid.compute_points()
    is_bright = image > image.max() / 2
    assert np.average(points_mm[is_bright], 0, image[is_bright]) == pytest.approx(BLOB_CENTRE_MM, abs=1.0)
    is_near = np.linalg.norm(points_mm - BLOB_CENTRE_MM, axis=-1) < 8
    assert image[is_near].sum() == pytest.approx(compute_blob_yield(points_mm).sum(), rel=0.2)


def test_detection_reports_the_centroid_and_mass_of_each_mode():
    intensity = torch.full((12, 12, 12), 1e-9)
    intensity[3, 3, 3], intensity[3, 3, 4], intensity[9, 8, 8] = 0.6, 0.2, 0.3
    (detection,) = detect_targets(torch.ones(12, 12, 12), intensity.log(), torch.zeros(3, 12, 12, 12), 0.5)
    assert detection.probability == pytest.approx(0.8)
    assert detection.centre == pytest.approx([3, 3, 3.25])
