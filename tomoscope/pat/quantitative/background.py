"""The smooth background of a back-projection, fitted where the true image is zero: in the water around the body."""

import numpy as np
from scipy import ndimage, optimize

from tomoscope.core.arrays import Array

_POLYNOMIAL_DEGREE = 2
_HALO_WIDTHS_MM = (3.0, 6.0)  # standard deviations
_HALO_WEIGHT_RANGE = (-0.45, 0.25)  # the weights' sum stays above -1, so that the iteration converges
_ITERATION_COUNT = 5
_BODY_MARGIN_MM, _WATER_MARGIN_MM = 0.4, 0.8  # distances outside the outline
_SAMPLING_STRIDE = 2


def find_water(body: Array, spacing_mm: float) -> Array:
    """Return the mask of the water: outside `body`, (y, x), by a margin, and without the corners of the field."""
    y, x = _compute_unit_coordinates(len(body))
    return np.asarray((ndimage.distance_transform_edt(~body) * spacing_mm > _WATER_MARGIN_MM) & (np.hypot(x, y) < 1.1))


def fit_background(images: Array, body: Array, water: Array, spacing_mm: float) -> Array:
    """Return the background of `images`, (wavelengths, y, x), under the body too.

    It is a quadratic for each wavelength, plus halos: blurred copies of the body's true image. A receiver's high-pass
    filter subtracts such a halo, and light outside the plane adds one. The weights depend only on the instrument, so
    they are equal at all wavelengths.
    """
    pixel_count = len(body)
    y, x = _compute_unit_coordinates(pixel_count)
    degrees = range(_POLYNOMIAL_DEGREE + 1)
    monomials = np.stack([x**i * y**j for i in degrees for j in degrees if i + j <= _POLYNOMIAL_DEGREE])
    is_sampled = np.zeros_like(water)
    is_sampled[::_SAMPLING_STRIDE, ::_SAMPLING_STRIDE] = water[::_SAMPLING_STRIDE, ::_SAMPLING_STRIDE]
    design = monomials[:, is_sampled]
    pseudoinverse = np.linalg.pinv(design)

    def remove_polynomial(values: Array) -> Array:
        return np.asarray(values - values @ pseudoinverse @ design)

    identity = np.eye(pixel_count, dtype=np.float32)
    blur_matrices = [
        ndimage.gaussian_filter1d(identity, width_mm / spacing_mm, mode="constant") for width_mm in _HALO_WIDTHS_MM
    ]
    support = ndimage.distance_transform_edt(~body) * spacing_mm <= _BODY_MARGIN_MM
    scale = np.abs(images).max()
    observations = remove_polynomial(images[:, is_sampled]).ravel() / scale
    background = np.tensordot(images[:, is_sampled] @ pseudoinverse, monomials, 1)
    for _ in range(_ITERATION_COUNT):
        sources = (images - background) * support
        halos = np.stack([blur_matrix @ sources @ blur_matrix for blur_matrix in blur_matrices])
        columns = remove_polynomial(halos[..., is_sampled]).reshape(len(blur_matrices), -1).T / scale
        weights = optimize.lsq_linear(columns, observations, _HALO_WEIGHT_RANGE, "bvls").x.astype(np.float32)
        halo = np.tensordot(weights, halos, 1)
        background = halo + np.tensordot((images - halo)[:, is_sampled] @ pseudoinverse, monomials, 1)
    return background


def _compute_unit_coordinates(pixel_count: int) -> Array:
    """Return (2, y, x): the y and x of each pixel, from -1 to 1."""
    axis = np.linspace(-1, 1, pixel_count, dtype=np.float32)
    return np.array(np.meshgrid(axis, axis, indexing="ij"))
