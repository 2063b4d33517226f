"""The diffusion of light in a section of a body under uniform illumination."""

import numpy as np
from scipy import fft, linalg

from tomoscope.core.arrays import Array

# Light that leaves the illuminated band along z is a loss of D k^2, with this wavenumber.
AXIAL_WAVENUMBER_PER_MM = 0.19
_NEAR_FIELD_WEIGHT = 0.9  # transport theory gives 0.8 for wide absorbers and 1 for narrow ones


class PlanarDiffusionSolver:
    """Finite volumes for -div(D grad fluence) + absorption fluence = source, on the pixels of `mask`, (y, x).

    The surface receives diffuse light and is index-matched: fluence + 2 D d(fluence)/dn = 1. Vectors are in the order
    of `image[mask]`.
    """

    def __init__(self, mask: Array, spacing_mm: float) -> None:
        self._spacing_mm = spacing_mm
        indices = np.cumsum(mask).reshape(mask.shape) - 1
        has_x_neighbour, has_y_neighbour = mask[:, :-1] & mask[:, 1:], mask[:-1] & mask[1:]
        start_nodes = np.concatenate([indices[:, :-1][has_x_neighbour], indices[:-1][has_y_neighbour]])
        end_nodes = np.concatenate([indices[:, 1:][has_x_neighbour], indices[1:][has_y_neighbour]])
        neighbour_counts = np.bincount(np.concatenate([start_nodes, end_nodes]), minlength=mask.sum())
        self._surface_lengths = (4 - neighbour_counts) * np.pi / 4  # a staircase is 4 / pi longer than a smooth curve
        self._laplacian = np.zeros(
            ((end_nodes - start_nodes).max() + 1, len(neighbour_counts)), order="F"
        )  # the lower bands
        self._laplacian[0] = neighbour_counts
        self._laplacian[end_nodes - start_nodes, start_nodes] = -1

    def solve(self, scattering_per_mm: float, absorption_per_mm: Array, sources: Array) -> Array:
        """Return (1 + sources, pixels): the fluence from the surface, and from each of `sources` without it."""
        diffusion_mm, spacing_mm = 1 / (3 * scattering_per_mm), self._spacing_mm
        surface_coupling = self._surface_lengths / (spacing_mm * (2 + spacing_mm / (2 * diffusion_mm)))
        bands = self._laplacian * (diffusion_mm / spacing_mm**2)
        bands[0] += absorption_per_mm + surface_coupling + diffusion_mm * AXIAL_WAVENUMBER_PER_MM**2
        right_hand_sides = np.vstack([surface_coupling, sources]).T
        return np.asarray(
            linalg.solveh_banded(bands, right_hand_sides, overwrite_ab=True, lower=True, check_finite=False).T
        )


def compute_near_field(absorbed: Array, scattering_per_mm: Array, spacing_mm: float) -> Array:
    """Return the fluence that `absorbed`, (wavelengths, y, x), removes within a mean free path.

    Diffusion omits this term, which is the self-shielding of a vessel. Its transform is arctan(k / scattering) / k.
    """
    pixel_count = absorbed.shape[-1]
    wavenumbers = (
        2 * np.pi * np.hypot(fft.fftfreq(pixel_count, spacing_mm)[:, None], fft.rfftfreq(pixel_count, spacing_mm))
    )
    wavenumbers[0, 0] = 1e-9
    kernels = _NEAR_FIELD_WEIGHT * np.arctan(wavenumbers / scattering_per_mm[:, None, None]) / wavenumbers
    return np.asarray(fft.irfft2(fft.rfft2(absorbed) * kernels, absorbed.shape[1:]))
