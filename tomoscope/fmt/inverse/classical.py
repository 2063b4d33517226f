"""The MAP-PGAN paper's baselines: L2 with the L-curve, and L1 and L0 with generalised cross-validation (GCV).

Each whitens the readings, compensates for depth, and returns non-negative amounts (yield x volume, in mm^2) as a
(z, y, x) volume on the operator's grid. The sparse methods use a dictionary of Gaussian blobs, because no target is a
single voxel.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from tomoscope.core.arrays import Array
from tomoscope.core.least_squares import solve_nnls
from tomoscope.fmt.inverse.problem import InverseProblem

_BLOB_SIGMA_VOXELS = 1.0
_DEGREES_OF_FREEDOM_PER_BLOB = 4  # in GCV: the amount and three coordinates
_MAX_BLOB_COUNT = 8
_MAX_NEWTON_ITERATIONS = 50
_MAX_SUPPORT_UPDATES = 30
_ATOMS_PER_UPDATE = 12
_MAX_MOVE_VOXELS = 2


def solve_l2(problem: InverseProblem) -> Array:
    """Non-negative Tikhonov regularisation in the truncated SVD basis, with the penalty at the L-curve's corner."""
    operator = problem.operator
    left_vectors, singular_values, right_vectors = np.linalg.svd(problem.whitened_modes, full_matrices=False)
    whitened_ratios = problem.ratios / problem.noise
    coefficients = left_vectors.T @ whitened_ratios
    penalty = _find_l_curve_corner(
        singular_values, coefficients, max(whitened_ratios @ whitened_ratios - coefficients @ coefficients, 0)
    )

    # Clipping negative lobes would add dye. Semismooth Newton on the dual problem constrains them to zero instead.
    atoms = (singular_values[:, None] * right_vectors @ operator.mode_volumes / operator.depth_weights).T
    regulariser = penalty * np.eye(len(coefficients))
    weights = np.ones(len(atoms))
    for _ in range(_MAX_NEWTON_ITERATIONS):
        is_active = weights > 0
        weights = atoms @ np.linalg.solve(atoms[is_active].T @ atoms[is_active] + regulariser, coefficients)
        if np.array_equal(is_active, weights > 0):
            break
    return operator.scatter_to_grid(np.maximum(weights, 0) * operator.depth_weights * problem.scale)


def _find_l_curve_corner(singular_values: Array, coefficients: Array, truncation_misfit: float) -> float:
    """Return the Tikhonov penalty at which the L-curve has its maximum curvature.

    `coefficients` are the data in the left singular basis, and `truncation_misfit` their squared norm outside it.
    """
    penalties = (singular_values[0] * np.geomspace(1e-5, 1, 120)[:, None]) ** 2
    solutions = singular_values * coefficients / (singular_values**2 + penalties)
    misfits = ((coefficients - singular_values * solutions) ** 2).sum(1) + truncation_misfit
    misfit_slope = np.gradient(np.log(misfits + 1e-30))
    norm_slope = np.gradient(np.log((solutions**2).sum(1) + 1e-30))
    cross_product = misfit_slope * np.gradient(norm_slope) - norm_slope * np.gradient(misfit_slope)
    curvature = cross_product / (misfit_slope**2 + norm_slope**2 + 1e-6) ** 1.5
    return float(penalties[curvature.argmax(), 0])


class _SparseCode(NamedTuple):
    support: Array  # atom indices
    weights: Array


_EMPTY_CODE = _SparseCode(np.zeros(0, int), np.zeros(0))


class _BlobDictionary:
    """One unit-norm atom for a blob at each interior voxel. `atoms`, (atoms, modes), and `data` are whitened."""

    def __init__(self, problem: InverseProblem) -> None:
        self._problem = problem
        operator = problem.operator
        basis = np.linalg.qr(problem.whitened_modes).Q
        voxel_atoms = (operator.matrix @ (basis / problem.noise[:, None]).astype(np.float32)).T
        blob_atoms = gaussian_filter(
            operator.scatter_to_grid(voxel_atoms), _BLOB_SIGMA_VOXELS, mode="constant", axes=(1, 2, 3)
        )
        is_interior = operator.depth_mm > _BLOB_SIGMA_VOXELS
        self._flat_indices = np.flatnonzero(is_interior)
        self._voxel_indices = np.argwhere(is_interior)
        self.atoms = blob_atoms.reshape(len(blob_atoms), -1)[:, is_interior.ravel()].T.astype(float)
        self._norms = np.linalg.norm(self.atoms, axis=1) + 1e-30
        self.atoms /= self._norms[:, None]
        data = problem.ratios / problem.noise
        self.data = basis.T @ data
        self._truncation_misfit = max(data @ data - self.data @ self.data, 0)

    def compute_residuals(self, code: _SparseCode) -> Array:
        residuals: Array = self.data - code.weights @ self.atoms[code.support]
        return residuals

    def compute_gcv(self, code: _SparseCode) -> float:
        residuals = self.compute_residuals(code)
        degrees_of_freedom = len(self._problem.ratios) - _DEGREES_OF_FREEDOM_PER_BLOB * len(code.support)
        return float(residuals @ residuals + self._truncation_misfit) / max(degrees_of_freedom, 1) ** 2

    def synthesise_volume(self, code: _SparseCode) -> Array:
        operator = self._problem.operator
        amounts = np.zeros(operator.grid.shape, np.float32)
        amounts.flat[self._flat_indices[code.support]] = code.weights / self._norms[code.support] * self._problem.scale
        volume: Array = gaussian_filter(amounts, _BLOB_SIGMA_VOXELS, mode="constant") * (operator.row_indices >= 0)
        return volume

    def solve_lasso(self, support: Array, penalty: float = 0.0) -> _SparseCode:
        """Solve the non-negative lasso restricted to `support`, and drop the atoms whose weight is zero."""
        if not len(support):
            return _EMPTY_CODE
        atoms = self.atoms[support]
        weights = solve_nnls(atoms @ atoms.T + 1e-9 * np.eye(len(atoms)), atoms @ self.data - penalty)
        return _SparseCode(support[weights > 0], weights[weights > 0])

    def add_best_atom(self, support: Array) -> Array:
        """Return `support` plus the atom that reduces the misfit most (orthogonal least squares)."""
        basis = np.linalg.qr(self.atoms[support].T).Q
        correlations = np.maximum(self.atoms @ (self.data - basis @ (basis.T @ self.data)), 0)
        orthogonal_norms_squared = np.maximum(1 - ((self.atoms @ basis) ** 2).sum(1), 1e-6)
        return np.union1d(support, [np.argmax(correlations**2 / orthogonal_norms_squared)])

    def move_atom_pair(self, support: Array, pair: tuple[int, int]) -> Array:
        """Return `support` with `pair` moved jointly to its best neighbours. Single moves stall in local minima."""
        fixed_atoms = np.setdiff1d(support, pair)
        basis = np.linalg.qr(self.atoms[fixed_atoms].T).Q
        first_indices, first_atoms = self._orthogonalise_neighbours(pair[0], basis)
        second_indices, second_atoms = self._orthogonalise_neighbours(pair[1], basis)
        first_correlations = (first_atoms @ self.data)[:, None]
        second_correlations = second_atoms @ self.data
        coherence = first_atoms @ second_atoms.T
        first_weights = first_correlations - coherence * second_correlations
        second_weights = second_correlations - coherence * first_correlations
        reductions = first_weights * first_correlations + second_weights * second_correlations
        reductions /= np.maximum(1 - coherence**2, 1e-9)
        is_feasible = (first_weights > 0) & (second_weights > 0)
        first_position, second_position = np.unravel_index(np.argmax(reductions * is_feasible), reductions.shape)
        return np.union1d(fixed_atoms, [first_indices[first_position], second_indices[second_position]])

    def _orthogonalise_neighbours(self, atom_index: int, basis: Array) -> tuple[Array, Array]:
        """Return the indices of the atoms near `atom_index`, and their unit components orthogonal to `basis`."""
        distances = np.abs(self._voxel_indices - self._voxel_indices[atom_index]).max(1)
        indices = np.flatnonzero(distances <= _MAX_MOVE_VOXELS)
        atoms = self.atoms[indices] - self.atoms[indices] @ basis @ basis.T
        return indices, atoms / (np.linalg.norm(atoms, axis=1, keepdims=True) + 1e-30)


def solve_l1(problem: InverseProblem) -> Array:
    """Non-negative lasso along a decreasing penalty path, by a working-set method. GCV selects the solution."""
    dictionary = _BlobDictionary(problem)
    max_penalty = max((dictionary.atoms @ dictionary.data).max(), 1e-30)
    path = [_EMPTY_CODE]
    for penalty in max_penalty * np.geomspace(0.5, 1e-5, 24):
        code = path[-1]
        for _ in range(_MAX_SUPPORT_UPDATES):
            correlations = dictionary.atoms @ dictionary.compute_residuals(code)
            if correlations.max() < 1.001 * penalty:  # the KKT conditions hold
                break
            candidates = np.argsort(correlations)[-_ATOMS_PER_UPDATE:]
            code = dictionary.solve_lasso(np.union1d(code.support, candidates), penalty)
        path.append(code)
    return dictionary.synthesise_volume(min(path, key=dictionary.compute_gcv))


def solve_l0(problem: InverseProblem) -> Array:
    """Greedy forward selection with pairwise local search. It stops when the GCV score no longer decreases."""
    dictionary = _BlobDictionary(problem)
    best_code = _EMPTY_CODE
    for _ in range(_MAX_BLOB_COUNT):
        code = dictionary.solve_lasso(dictionary.add_best_atom(best_code.support))
        for _ in range(_MAX_SUPPORT_UPDATES):
            supports = [dictionary.move_atom_pair(code.support, pair) for pair in combinations(code.support, 2)]
            moved_code = min(map(dictionary.solve_lasso, supports), key=dictionary.compute_gcv, default=code)
            if dictionary.compute_gcv(moved_code) >= dictionary.compute_gcv(code) * (1 - 1e-9):
                break
            code = moved_code
        if dictionary.compute_gcv(code) >= dictionary.compute_gcv(best_code):
            break
        best_code = code
    return dictionary.synthesise_volume(best_code)


SOLVERS = {"l2": solve_l2, "l1": solve_l1, "l0": solve_l0}
