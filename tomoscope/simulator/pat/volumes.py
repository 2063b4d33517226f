"""Phantoms whose cross-section varies with the height."""

from typing import Any, Protocol

import numpy as np
from scipy.special import ndtr

from tomoscope.core.arrays import Array
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.spectra import interpolate_haemoglobin_spectra

_SLICE_SIGMA_MM = 0.34  # of the Gaussian slice profile: 0.8 mm at half maximum
_SPHERE_SATURATION = 0.8


class VolumePhantom(Protocol):
    """A weighted sum of components. Only the weights depend on time, so each component is projected once."""

    grid: PixelGrid
    reference_height_mm: float  # sets the signal scale, and is imaged by a rig with no linear stage

    def compute_component_weights(self, time_s: float) -> dict[int, float]:
        """Return the weights of the components that contribute at `time_s` after the injection."""

    def compute_pressure(self, component: int, height_mm: float, wavelength_nm: float) -> Array:
        """Return one component's initial pressure, (y, x) on `grid`."""

    def get_ground_truth(self) -> dict[str, Any]: ...


class Spheres:
    """Uniform spheres of blood in water, which do not attenuate the light."""

    grid = PixelGrid(320, 0.08)

    def __init__(self, simulation: PatSimulation) -> None:
        self._spheres = simulation.spheres_mm
        self.reference_height_mm = self._spheres[0][2]

    def compute_component_weights(self, time_s: float) -> dict[int, float]:
        return {0: 1.0}

    def compute_pressure(self, component: int, height_mm: float, wavelength_nm: float) -> Array:
        x_mm, y_mm = self.grid.compute_axes_mm()
        fraction = np.zeros((len(y_mm), len(x_mm)))
        for centre_x_mm, centre_y_mm, centre_z_mm, diameter_mm in self._spheres:
            radii_squared = (x_mm - centre_x_mm) ** 2 + (y_mm[:, None] - centre_y_mm) ** 2
            half_chord_mm = np.sqrt(np.maximum(diameter_mm**2 / 4 - radii_squared, 0))
            distance_mm = abs(height_mm - centre_z_mm)
            fraction += ndtr((half_chord_mm - distance_mm) / _SLICE_SIGMA_MM)
            fraction -= ndtr((-half_chord_mm - distance_mm) / _SLICE_SIGMA_MM)
        oxy, deoxy = interpolate_haemoglobin_spectra([wavelength_nm])[0]
        return np.asarray(fraction.round(6) * (_SPHERE_SATURATION * oxy + (1 - _SPHERE_SATURATION) * deoxy))

    def get_ground_truth(self) -> dict[str, Any]:
        return {"spheres_mm": [list(sphere) for sphere in self._spheres], "oxygen_saturation": _SPHERE_SATURATION}


def create_volume_phantom(simulation: PatSimulation) -> VolumePhantom | None:
    """Return None for a phantom that is the same at every height."""
    if simulation.phantom == "torso":
        from tomoscope.simulator.pat.torso import Torso  # slow to import

        return Torso(simulation)
    return Spheres(simulation) if simulation.phantom == "spheres" else None
