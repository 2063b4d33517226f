"""Born ratios of small Gaussian blobs at continuous positions, with their derivatives."""

import numpy as np
from numba import njit

from tomoscope.core.arrays import Array
from tomoscope.fmt.inverse.operator import VOXEL_MM, ForwardOperator

NOMINAL_VARIANCE_MM2 = 0.6  # second moment along one axis of a sphere of diameter 3.5 mm
_SIGMA_VOXELS = NOMINAL_VARIANCE_MM2**0.5 / VOXEL_MM
_TAP_COUNT = 6

# Rows of a blob's response. Rows 0 to 2 are the derivatives with respect to x, y and z.
RATIO_ROW = 3  # the ratios of a unit amount, which are also their derivative with respect to the log amount
_ISOTROPIC_ROW = 4  # derivative with respect to the variance along all axes
_AXIAL_ROW = 5  # derivative with respect to the variance along z
ATTENUATION_ROW = 6  # derivative with respect to the attenuation error
_ROW_COUNT = 7


def compute_blob_responses(
    operator: ForwardOperator, centres_mm: Array, excess_variances_mm2: Array, attenuation_per_mm: float
) -> Array:
    """Return the ratios of unit blobs and their derivatives, (blobs, 7, readings) float32.

    `centres_mm` is (blobs, 3). `excess_variances_mm2`, (blobs, 2), holds an isotropic and an axial addition to the
    nominal variance, applied to first order. `attenuation_per_mm` is the error of the model's effective attenuation.
    """
    responses = np.zeros((len(centres_mm), _ROW_COUNT, operator.matrix.shape[1]), np.float32)
    centre_indices = np.ascontiguousarray(operator.grid.convert_to_indices(centres_mm))
    _convolve_rows(operator.matrix, operator.row_indices, centre_indices, responses)
    size_change = excess_variances_mm2[:, None].astype(np.float32) @ responses[:, _ISOTROPIC_ROW:ATTENUATION_ROW]
    responses[:, : RATIO_ROW + 1] *= 1 + size_change / (responses[:, RATIO_ROW, None] + 1e-20)
    centres_mm = np.ascontiguousarray(centres_mm)
    _apply_attenuation(operator.sources_mm, operator.detectors_mm, centres_mm, attenuation_per_mm, responses)
    return responses


def compute_attenuation_factors(operator: ForwardOperator, centre_mm: Array, attenuation_per_mm: float) -> Array:
    """Return the factors, (readings,), by which an attenuation error scales the ratios of a target at `centre_mm`."""
    responses = np.ones((1, _ROW_COUNT, operator.matrix.shape[1]), np.float32)
    _apply_attenuation(operator.sources_mm, operator.detectors_mm, np.array([centre_mm]), attenuation_per_mm, responses)
    factors: Array = responses[0, RATIO_ROW]
    return factors


@njit(cache=True, fastmath=True, nogil=True)  # type: ignore[untyped-decorator]
def _convolve_rows(matrix: Array, row_indices: Array, centre_indices: Array, responses: Array) -> None:
    """Add to `responses` the rows of `matrix`, weighted by a separable Gaussian, its gradient and half its Laplacian.

    `row_indices`, (z, y, x), maps voxels to rows. `centre_indices`, (blobs, 3), are fractional (z, y, x) indices.
    """
    taps = np.empty((3, 3, _TAP_COUNT), np.float32)  # (axis, derivative order, tap)
    start = np.empty(3, np.int64)
    x_sums = np.empty((3, matrix.shape[1]), np.float32)  # (derivative order along x, readings)
    for blob in range(len(centre_indices)):
        for axis in range(3):
            start[axis] = int(np.floor(centre_indices[blob, axis])) - _TAP_COUNT // 2 + 1
            first_offset = (start[axis] - centre_indices[blob, axis]) / _SIGMA_VOXELS
            weight_sum = second_moment = 0.0
            for tap in range(_TAP_COUNT):  # scalar loops compile faster than array expressions
                offset = first_offset + tap / _SIGMA_VOXELS
                taps[axis, 0, tap] = np.exp(-offset * offset / 2)
                weight_sum += taps[axis, 0, tap]
                second_moment += taps[axis, 0, tap] * offset * offset
            for tap in range(_TAP_COUNT):
                offset = first_offset + tap / _SIGMA_VOXELS
                centred_square = offset * offset - second_moment / weight_sum
                taps[axis, 0, tap] /= weight_sum
                taps[axis, 1, tap] = taps[axis, 0, tap] * offset / (_SIGMA_VOXELS * VOXEL_MM)
                taps[axis, 2, tap] = taps[axis, 0, tap] * centred_square / (2 * NOMINAL_VARIANCE_MM2)
        for z in range(max(-start[0], 0), min(row_indices.shape[0] - start[0], _TAP_COUNT)):
            for y in range(max(-start[1], 0), min(row_indices.shape[1] - start[1], _TAP_COUNT)):
                x_sums.fill(0)
                for x in range(max(-start[2], 0), min(row_indices.shape[2] - start[2], _TAP_COUNT)):
                    row = row_indices[start[0] + z, start[1] + y, start[2] + x]
                    if row >= 0:
                        for order in range(3):
                            _add_scaled_row(x_sums[order], taps[2, order, x], matrix[row])
                weight = taps[0, 0, z] * taps[1, 0, y]
                _add_scaled_row(responses[blob, 0], weight, x_sums[1])
                _add_scaled_row(responses[blob, 1], taps[0, 0, z] * taps[1, 1, y], x_sums[0])
                _add_scaled_row(responses[blob, 2], taps[0, 1, z] * taps[1, 0, y], x_sums[0])
                _add_scaled_row(responses[blob, RATIO_ROW], weight, x_sums[0])
                _add_scaled_row(responses[blob, _ISOTROPIC_ROW], weight, x_sums[2])
                _add_scaled_row(responses[blob, _ISOTROPIC_ROW], taps[0, 0, z] * taps[1, 2, y], x_sums[0])
                _add_scaled_row(responses[blob, _AXIAL_ROW], taps[0, 2, z] * taps[1, 0, y], x_sums[0])
        _add_scaled_row(responses[blob, _ISOTROPIC_ROW], np.float32(1), responses[blob, _AXIAL_ROW])


@njit(cache=True, fastmath=True, nogil=True)  # type: ignore[untyped-decorator]
def _add_scaled_row(target: Array, weight: np.float32, row: Array) -> None:
    for index in range(len(target)):
        target[index] += weight * row[index]


@njit(cache=True, fastmath=True, nogil=True)  # type: ignore[untyped-decorator]
def _apply_attenuation(
    sources: Array, detectors: Array, centres: Array, attenuation_per_mm: float, responses: Array
) -> None:
    """Scale `responses` by exp(-attenuation x excess path), and update the derivatives by the product rule.

    The excess path is the length of source-blob-detector minus the source-detector distance, in mm.
    """
    for blob in range(len(centres)):
        for reading in range(len(sources)):
            source_squared = detector_squared = direct_squared = 1e-6
            for axis in range(3):
                source_squared += (centres[blob, axis] - sources[reading, axis]) ** 2
                detector_squared += (centres[blob, axis] - detectors[reading, axis]) ** 2
                direct_squared += (sources[reading, axis] - detectors[reading, axis]) ** 2
            source_distance, detector_distance = np.sqrt(source_squared), np.sqrt(detector_squared)
            excess_path = source_distance + detector_distance - np.sqrt(direct_squared)
            factor = np.exp(-attenuation_per_mm * excess_path)
            ratio = responses[blob, RATIO_ROW, reading] * factor
            for axis in range(3):
                source_cosine = (centres[blob, axis] - sources[reading, axis]) / source_distance
                detector_cosine = (centres[blob, axis] - detectors[reading, axis]) / detector_distance
                path_term = attenuation_per_mm * (source_cosine + detector_cosine) * ratio
                responses[blob, axis, reading] = responses[blob, axis, reading] * factor - path_term
            responses[blob, RATIO_ROW, reading] = ratio
            responses[blob, ATTENUATION_ROW, reading] = -ratio * excess_path
            responses[blob, _ISOTROPIC_ROW, reading] *= factor
            responses[blob, _AXIAL_ROW, reading] *= factor
