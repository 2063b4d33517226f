"""The light's fluence in a slice of a simulated animal."""

import math

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

from tomoscope.core.arrays import Array
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.spectra import compute_absorption_per_mm

WATER_FRACTION = 0.7  # of soft tissue
_SOLVER_PIXEL_COUNT = 80  # must divide the image's pixel count
_WATER_PATH_MM = 30.0  # from the light guides to the skin
_SCATTERING_PER_MM = 0.85  # reduced, at 800 nm; it varies inversely with the wavelength
_BEAM_WAVENUMBER_PER_MM = 0.15  # light leaves the illuminated band along z
_MIN_FLUENCE = 0.12  # at the darkest point of a `SpectralSection`, at 800 nm
_INITIAL_ABSORPTION_PER_MM = 0.05
_ABSORPTION_ITERATION_COUNT = 6


def upsample_image(image: Array, factor: int) -> Array:
    return np.asarray(ndimage.zoom(image, factor, np.float32, order=1, mode="nearest", grid_mode=True))


def solve_fluence(grid: PixelGrid, absorption_per_mm: Array, body: Array, wavelength_nm: float) -> Array:
    """Solve the 2D diffusion equation by finite differences. The fluence, (y, x), is 1 before the water path."""
    size, stride = _SOLVER_PIXEL_COUNT, grid.pixels // _SOLVER_PIXEL_COUNT
    absorption, body_fraction = (
        image.reshape(size, stride, size, stride).mean(axis=(1, 3), dtype=float).ravel()
        for image in (absorption_per_mm, body)
    )
    inside = np.flatnonzero(body_fraction > 0.99)
    deficit = np.zeros(size**2)  # 1 - fluence
    if len(inside):
        attenuation_squared = 3 * absorption[inside] * _SCATTERING_PER_MM * 800 / wavelength_nm
        decay = (attenuation_squared + _BEAM_WAVENUMBER_PER_MM**2) * (grid.spacing_mm * stride) ** 2
        second_difference = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
        laplacian = sparse.kronsum(second_difference, second_difference, "csr")[inside][:, inside]
        deficit[inside] = spsolve(laplacian + sparse.diags_array(decay), decay)
    transmission = math.exp(-_WATER_PATH_MM * compute_absorption_per_mm("water", [wavelength_nm])[0])
    return np.asarray(transmission * upsample_image(1 - deficit.reshape(size, size), stride))


class SpectralSection:
    """A body of blood and water whose absorption times fluence at 800 nm is proportional to `pressure`, (y, x).

    The body is where `pressure` is positive, and `oxygen_saturation` broadcasts to its shape.
    """

    def __init__(self, grid: PixelGrid, pressure: Array, oxygen_saturation: Array) -> None:
        self._grid, self._pressure, self._saturation = grid, pressure, oxygen_saturation
        self._body = pressure > 0
        fluence, mean_per_mm = np.ones_like(pressure), _INITIAL_ABSORPTION_PER_MM
        for _ in range(_ABSORPTION_ITERATION_COUNT):  # fixed-point iteration
            absorption = pressure / fluence
            absorption *= mean_per_mm / absorption[self._body].mean()
            fluence = solve_fluence(grid, absorption, self._body, 800.0)
            mean_per_mm *= math.log(_MIN_FLUENCE) / math.log(fluence.min())
        self._reference_absorption, self._reference_fluence = absorption, fluence
        blood_per_mm, water_per_mm = self._compute_spectra_per_mm(800.0)
        self._water_fraction = np.minimum(WATER_FRACTION, 0.5 * absorption / water_per_mm)
        self._blood_fraction = (absorption - self._water_fraction * water_per_mm) / blood_per_mm

    def compute_pressure(self, wavelength_nm: float) -> tuple[Array, Array]:
        """Return the initial pressure and the fluence relative to that at 800 nm, each (y, x)."""
        blood_per_mm, water_per_mm = self._compute_spectra_per_mm(wavelength_nm)
        absorption = self._blood_fraction * blood_per_mm + self._water_fraction * water_per_mm
        relative_fluence = solve_fluence(self._grid, absorption, self._body, wavelength_nm) / self._reference_fluence
        relative_absorption = absorption / np.where(self._body, self._reference_absorption, 1)
        return self._pressure * relative_absorption * relative_fluence, relative_fluence

    def _compute_spectra_per_mm(self, wavelength_nm: float) -> tuple[Array, float]:
        """Return the absorption of the local blood, and that of water."""
        oxy, deoxy, water = (
            float(compute_absorption_per_mm(name, [wavelength_nm])[0]) for name in ("HbO2", "Hb", "water")
        )
        return deoxy + (oxy - deoxy) * self._saturation, water
