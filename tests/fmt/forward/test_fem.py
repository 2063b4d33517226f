import gc
import weakref
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import skfem
from scipy.sparse import csr_array
from scipy.sparse.linalg import spsolve
from skfem.helpers import dot, grad

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.anatomy import Mouse, generate_mouse, generate_tube_targets
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.body_factory import build_body
from tomoscope.fmt.forward.camera import get_camera_view
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.fem import BlockTridiagonalSolver, MeshedBody, Tissues
from tomoscope.fmt.forward.linearisation import Linearisation
from tomoscope.fmt.forward.mesh import QUADRATURE_POINTS, Mesh
from tomoscope.fmt.forward.phantoms import (
    build_paper_optodes,
    build_paper_targets,
    rasterise_targets,
    simulate_fluorescence,
)
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import AZIMUTHS, Shape
from tomoscope.fmt.inverse.absorption import fit_absorption_map, has_unknown_organs
from tomoscope.fmt.inverse.approximation_error import estimate_ratio_errors
from tomoscope.fmt.inverse.operator import build_operator
from tomoscope.fmt.inverse.problem import InverseProblem
from tomoscope.fmt.inverse.spots import find_spots

TISSUE = Optics(0.03, 1.0, 1.37)
CAMERA = CameraGeometry(pixel_mm=0.25, axis_column=79.5, base_row=159.5, source_height_mm=14)


def build_optode_pairs(body, angles=(10, 130, 250)):
    return np.hsplit(np.concatenate([get_camera_view(body, CAMERA, angle, (160, 160)).pairs for angle in angles]), 2)


def build_cylinder_shape(radius, height, centre=(0.0, 0.0)):
    return Shape(0.0, height, np.array([centre] * 2), np.full((2, len(AZIMUTHS)), float(radius)))


def build_gaussian_blob(grid, centre):
    return np.exp(-np.square(grid.compute_points() - centre).sum(-1) / 4)


@pytest.fixture(scope="module")
def mouse():
    return generate_mouse(np.random.default_rng(3), TISSUE)


@pytest.mark.parametrize("optics", [Optics(0.002, 1.0, 1.37), TISSUE, Optics(0.01, 1.5, 1.4)])
def test_meshed_cylinder_matches_analytic_solution(optics):
    analytic_body, meshed_body = Cylinder(24, 28, optics), MeshedBody(build_cylinder_shape(12, 28), optics)
    sources, detectors = build_optode_pairs(analytic_body)
    grid = VoxelGrid.from_bounds(*analytic_body.bounds_mm, 1.0)
    excitation = [body.compute_excitation(sources, detectors) for body in (meshed_body, analytic_body)]
    fluorescence = [
        body.compute_fluorescence(sources, detectors, grid, build_gaussian_blob(grid, (3, 2, 15)))
        for body in (meshed_body, analytic_body)
    ]
    np.testing.assert_allclose(*excitation, rtol=0.03)
    np.testing.assert_allclose(fluorescence[0] / excitation[0], fluorescence[1] / excitation[1], rtol=0.03)
    is_deep = analytic_body.compute_depth_mm(grid.compute_points()) > 5
    errors = (
        meshed_body.compute_fields(detectors[::20], grid)[:, is_deep]
        / analytic_body.compute_fields(detectors[::20], grid)[:, is_deep]
        - 1
    )
    assert np.quantile(abs(errors), 0.95) < 0.03


def test_excitation_is_translation_invariant():
    centred_body, shift = MeshedBody(build_cylinder_shape(10, 28), TISSUE), np.array([3.0, -2.0, 0.0])
    sources, detectors = build_optode_pairs(centred_body)
    translated_excitation = MeshedBody(build_cylinder_shape(10, 28, shift[:2]), TISSUE).compute_excitation(
        sources + shift, detectors + shift
    )
    np.testing.assert_allclose(translated_excitation, centred_body.compute_excitation(sources, detectors), rtol=1e-3)


def test_system_matrix_matches_scikit_fem(mouse: Mouse):
    mesh = Mesh(mouse.body.shape, layer_count=5, side_node_count=7)
    node_indices = np.arange(5 * 7 * 7).reshape(5, 7, 7)
    corners = skfem.ElementHex1.doflocs.astype(int)
    elements = np.array([node_indices[k : k + 4, j : j + 6, i : i + 6].ravel() for i, j, k in corners])
    reference_mesh = skfem.MeshHex(np.ascontiguousarray(mesh.nodes_mm.reshape(-1, 3).T), elements)

    def build_quadrature_rule(dimension_count):
        points = np.reshape(np.meshgrid(*[QUADRATURE_POINTS] * dimension_count), (dimension_count, -1))
        return points, np.full(2**dimension_count, 0.5**dimension_count)

    def compute_diffusion(x, y, z):
        return 0.3 + 0.004 * x + 0.002 * z

    def compute_absorption(x, y, z):
        return 0.03 + 0.001 * y

    volume_form = skfem.BilinearForm(
        lambda u, v, w: compute_diffusion(*w.x) * dot(grad(u), grad(v)) + compute_absorption(*w.x) * u * v
    )
    expected = volume_form.assemble(
        skfem.Basis(reference_mesh, skfem.ElementHex1(), quadrature=build_quadrature_rule(3))
    )
    boundary_basis = skfem.FacetBasis(reference_mesh, skfem.ElementHex1(), quadrature=build_quadrature_rule(2))
    expected += skfem.BilinearForm(lambda u, v, w: 0.18 * u * v).assemble(boundary_basis)
    points = np.moveaxis(mesh.compute_quadrature_points_mm(), -1, 0)
    actual = mesh.assemble_matrix(compute_diffusion(*points), compute_absorption(*points), 0.18)
    np.testing.assert_allclose(actual.toarray(), expected.toarray(), atol=1e-5 * abs(expected).max())


def test_block_tridiagonal_solver_matches_spsolve(mouse: Mouse):
    mesh = Mesh(mouse.body.shape, layer_count=12, side_node_count=9)
    matrix, loads = (
        mesh.assemble_matrix(0.3, 0.01, 0.18),
        mesh.build_interpolation_matrix(np.array([[1.0, 2, 9], [-4, 0, 22]])).T.toarray("C"),
    )
    expected = spsolve(matrix, loads.astype(float))
    np.testing.assert_allclose(BlockTridiagonalSolver(matrix, 12).solve_loads(loads), expected, rtol=1e-3, atol=1e-8)


def test_mouse_readings_are_reciprocal_and_match_field_products(mouse: Mouse):
    body = mouse.body
    sources, detectors = (points[::25] for points in build_optode_pairs(body))
    np.testing.assert_allclose(
        body.compute_excitation(sources, detectors), body.compute_excitation(detectors, sources), rtol=1e-3
    )
    grid = VoxelGrid.from_bounds(*body.bounds_mm, 1.0)
    dye = build_gaussian_blob(grid, (1, -2, 13))
    products = (body.compute_fields(sources, grid) * body.compute_fields(detectors, grid) * dye).sum((1, 2, 3))
    np.testing.assert_allclose(body.compute_fluorescence(sources, detectors, grid, dye), products, rtol=1e-3)


def test_tissue_map_overrides_bulk_optics():
    analytic_body, grid = Cylinder(20, 28, Optics(0.02, 1.0, 1.37)), VoxelGrid((0.0, 0.0, 0.0), 1.0, (1, 1, 1))
    body = MeshedBody(
        build_cylinder_shape(10, 28),
        replace(analytic_body.optics, mua_per_mm=0.004),
        Tissues.from_coefficients(grid, 0.02, 1.0),
    )
    np.testing.assert_allclose(
        body.compute_excitation(*build_optode_pairs(analytic_body)),
        analytic_body.compute_excitation(*build_optode_pairs(analytic_body)),
        rtol=0.03,
    )


def test_bodies_hash_by_value():
    original_body, equal_body, different_body = (generate_mouse(np.random.default_rng(seed)).body for seed in (1, 1, 2))
    assert len({original_body, equal_body, different_body}) == 2
    assert original_body != replace(original_body, tissues=None)


@pytest.mark.parametrize("seed", range(8))
def test_random_mouse_fits_stage_and_contains_tubes(seed):
    rng = np.random.default_rng(seed)
    mouse = generate_mouse(rng)
    grid = VoxelGrid.from_bounds(*mouse.body.bounds_mm, 1.0)
    depth, autofluorescence = mouse.body.compute_depth_mm(grid.compute_points()), mouse.compute_autofluorescence(grid)
    assert mouse.body.shape.support_mm.max() < 16
    assert mouse.assumed_body.tissues is None
    assert mouse.assumed_body.is_animal
    assert 0.6 < autofluorescence[depth > 0].mean() < 1.6
    assert not autofluorescence[depth < -0.5].any()
    centres = np.array([tube.centre_xyz_mm for tube in generate_tube_targets(rng, mouse.body, 14)])
    assert np.linalg.norm(centres[0] - centres[1]) == pytest.approx(10, abs=0.02)
    assert (mouse.body.compute_depth_mm(centres) > 3).all()


def test_fitted_absorption_predicts_held_out_readings(mouse: Mouse):
    fitted_pairs, held_out_pairs = (
        build_optode_pairs(mouse.assumed_body, range(0, 360, 60)),
        build_optode_pairs(mouse.assumed_body, (30, 150, 270)),
    )
    noise = 1 + 0.01 * np.random.default_rng(0).standard_normal(len(fitted_pairs[0]))
    fitted_body = fit_absorption_map(
        mouse.assumed_body, *fitted_pairs, 7e9 * mouse.body.compute_excitation(*fitted_pairs) * noise
    )
    tubes = generate_tube_targets(np.random.default_rng(0), mouse.body, 14)

    def compute_log_readings(body: MeshedBody):
        excitation = body.compute_excitation(*held_out_pairs)
        return np.log(
            [excitation, *(simulate_fluorescence(body, *held_out_pairs, [tube]) / excitation for tube in tubes)]
        )

    initial_errors, fitted_errors = (
        (compute_log_readings(body) - compute_log_readings(mouse.body)).std(1)
        for body in (mouse.assumed_body, fitted_body)
    )
    np.testing.assert_array_less(fitted_errors / initial_errors, [0.2, 0.8, 0.8])


def test_absorption_fit_recovers_homogeneous_mua(mouse: Mouse):
    sources, detectors = build_optode_pairs(mouse.assumed_body)
    true_body = replace(mouse.assumed_body, optics=replace(TISSUE, mua_per_mm=0.02))
    fitted_body = fit_absorption_map(
        mouse.assumed_body, sources, detectors, true_body.compute_excitation(sources, detectors)
    )
    central_points = VoxelGrid.from_bounds((-5, -5, 10), (5, 5, 18), 1.0).compute_points()
    np.testing.assert_allclose(fitted_body.tissues.sample_coefficients(central_points)[0], 0.02, rtol=0.15)


def test_absorption_fit_rejects_optodes_off_surface(mouse: Mouse):
    sources, detectors = build_optode_pairs(mouse.assumed_body)
    with pytest.raises(InputError, match="from the sample's side"):
        fit_absorption_map(mouse.assumed_body, sources + np.array([0, 0, 500]), detectors, np.ones(len(sources)))


@pytest.mark.parametrize("map_index", [0, 1], ids=["absorption", "scattering"])
def test_jacobians_match_finite_differences(mouse: Mouse, map_index):
    body, grid = mouse.assumed_body, VoxelGrid.from_bounds(*mouse.assumed_body.bounds_mm, 0.5)
    sources, detectors = (points[::7] for points in build_optode_pairs(body))
    dye = build_gaussian_blob(grid, (3, -2, 13))

    def build_perturbation(grid):
        return np.exp(-np.square(grid.compute_points() - (0, 1, 15)).sum(-1) / 50)

    def compute_log_readings(amplitude):
        factors = np.exp(np.multiply.outer(amplitude * np.eye(2)[map_index], build_perturbation(grid)))
        perturbed = replace(body, tissues=Tissues.from_coefficients(grid, 0.03 * factors[0], factors[1]))
        return np.log(
            [
                perturbed.compute_excitation(sources, detectors),
                perturbed.compute_fluorescence(sources, detectors, grid, dye),
            ]
        )

    linearisation = Linearisation(body, sources, detectors, csr_array(np.eye(len(sources))))
    fluorescence_jacobian = linearisation.compute_fluorescence_jacobian(
        grid.compute_points()[dye > 1e-4], dye[dye > 1e-4]
    )[0]
    derivatives = (
        np.array([linearisation.compute_excitation_jacobian(), fluorescence_jacobian])[:, :, map_index]
        @ build_perturbation(linearisation.grid).ravel()
    )
    np.testing.assert_allclose(
        derivatives, (compute_log_readings(0.05) - compute_log_readings(-0.05)) / 0.1, rtol=0.06, atol=0.02
    )


def test_approximation_error_predicts_ratio_errors(mouse: Mouse):
    fitted_pairs = build_optode_pairs(mouse.assumed_body, range(0, 360, 60))
    excitation = mouse.body.compute_excitation(*fitted_pairs)
    fitted_body = fit_absorption_map(mouse.assumed_body, *fitted_pairs, excitation)
    operator = build_operator(fitted_body, *fitted_pairs)
    dye = rasterise_targets(generate_tube_targets(np.random.default_rng(0), mouse.body, 14), operator.grid)
    true_ratios = mouse.body.compute_fluorescence(*fitted_pairs, operator.grid, dye) / excitation
    mean, patterns = estimate_ratio_errors(
        fitted_body, operator, np.log(excitation / operator.excitation), dye.flat[operator.voxels]
    )
    error, patterns = (true_ratios - operator.predict_ratios(dye)) / true_ratios, patterns / true_ratios[:, None]
    residuals = error - mean / true_ratios
    weights = np.linalg.solve(patterns.T @ patterns + 0.01**2 * np.eye(patterns.shape[1]), patterns.T @ residuals)
    assert residuals.std() < 0.9 * error.std()
    assert (residuals - patterns @ weights).std() < 0.2 * error.std()
    assert 0.3 < weights.std() < 2


@pytest.mark.parametrize("voxel_mm", [0.25, 0.6])
def test_cylinder_mask_is_a_phantom_and_resolves_close_targets(tmp_path, voxel_mm):
    cylinder = Cylinder(30, 15, Optics(0.002, 1.0, 1.37))
    grid = VoxelGrid.from_bounds((-17, -17, -2), (17, 17, 17), voxel_mm)
    mask = (cylinder.compute_depth_mm(grid.compute_points()) > 0).astype(np.uint8).T
    affine = nibabel.affines.from_matvec(voxel_mm * np.eye(3), grid.origin_mm[::-1])
    nibabel.save(nibabel.Nifti1Image(mask, affine), tmp_path / "mask.nii")
    body = build_body(Sample(volume=tmp_path / "mask.nii", mua_per_mm=0.002, musp_per_mm=1.0))
    assert not body.is_animal
    assert not has_unknown_organs(body)

    optodes = build_paper_optodes(3)
    fluorescence = simulate_fluorescence(cylinder, *optodes, build_paper_targets("case1"))
    fluorescence *= 1 + 0.01 * np.random.default_rng(0).standard_normal(len(fluorescence))
    spots = find_spots(
        InverseProblem.from_readings(
            build_operator(body, *optodes), cylinder.compute_excitation(*optodes), fluorescence
        )
    )
    np.testing.assert_allclose(sorted(spots.centres_mm.tolist()), [(-3, 0, 7.5), (3, 0, 7.5)], atol=0.5)


def test_view_cache_releases_evicted_bodies():
    bodies = [MeshedBody(build_cylinder_shape(9 + n / 7, 28), TISSUE) for n in range(6)]
    first_body_reference = weakref.ref(bodies[0])
    while bodies:
        build_optode_pairs(bodies.pop(0), [0])
    gc.collect()
    assert first_body_reference() is None
