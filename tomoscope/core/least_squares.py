"""Non-negative least squares (NNLS) on normal equations."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from tomoscope.core.arrays import Array

_MAX_ITERATIONS_PER_UNKNOWN = 100


def solve_nnls(gram: Array, right_hand_side: Array) -> Array:
    """Return the x >= 0, (n,), that minimises x' `gram` x / 2 - `right_hand_side`' x.

    `gram`, (n, n), must be positive definite. Its Cholesky factor is passed to the Lawson-Hanson active-set method.
    """
    cholesky_factor = np.linalg.cholesky(gram)
    target = solve_triangular(cholesky_factor, right_hand_side, lower=True)
    solution: Array = nnls(cholesky_factor.T, target, maxiter=_MAX_ITERATIONS_PER_UNKNOWN * len(gram))[0]
    return solution


def solve_nnls_batch(grams: Array, right_hand_sides: Array) -> Array:
    """Apply `solve_nnls` to each of (batch, n, n) `grams` and (batch, n) `right_hand_sides`."""
    return np.array([solve_nnls(*problem) for problem in zip(grams, right_hand_sides, strict=True)])
