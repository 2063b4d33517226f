"""Gaussian elimination for small symmetric systems. Unlike Cholesky, it tolerates one that is slightly indefinite."""

from numba import njit

from tomoscope.core.arrays import Array

VECTOR_WIDTH = 16  # float32 values in a register; rows padded to a multiple of it are faster


@njit(inline="always", fastmath=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _add_scaled_row(target: Array, factor: float, source: Array) -> None:
    for column in range(len(target)):
        target[column] += factor * source[column]


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def solve_augmented_system(system: Array) -> None:
    """Solve A X = B in place: `system` is [A | B], (n, n + m), and its last m columns become X.

    Only the upper triangle of A is read. Pivots are eliminated four at a time, to write each later row less often.
    """
    size = len(system)
    for start in range(0, size, 4):
        stop = min(start + 4, size)
        for i in range(start, stop):
            for j in range(i + 1, stop):
                _add_scaled_row(system[j, j:], -system[i, j] / system[i, i], system[i, j:])
        for j in range(stop, size):
            first_column = j - j % VECTOR_WIDTH
            pivot_row_0 = system[start, first_column:]
            pivot_row_1 = system[start + 1, first_column:]
            pivot_row_2 = system[start + 2, first_column:]
            pivot_row_3 = system[start + 3, first_column:]
            factor_0 = system[start, j] / system[start, start]
            factor_1 = system[start + 1, j] / system[start + 1, start + 1]
            factor_2 = system[start + 2, j] / system[start + 2, start + 2]
            factor_3 = system[start + 3, j] / system[start + 3, start + 3]
            row = system[j, first_column:]
            for k in range(len(row)):
                row[k] -= (
                    factor_0 * pivot_row_0[k]
                    + factor_1 * pivot_row_1[k]
                    + factor_2 * pivot_row_2[k]
                    + factor_3 * pivot_row_3[k]
                )
    for i in range(size - 1, -1, -1):  # back substitution
        solution_row = system[i, size:]
        solution_row /= system[i, i]
        for j in range(i):
            _add_scaled_row(system[j, size:], -system[j, i], solution_row)
