"""The interface of a scattering body: its geometry and its Green's functions in the diffusion approximation.

The fluence G of a unit source obeys -D lap G + mua G = delta, with D = 1 / (3 (mua + musp)) and the Robin boundary
condition G + 2 A D dG/dn = 0. An optode (a source or a detector) is a point on the surface, modelled one transport
length inside it. By reciprocity, a detector's adjoint field is the field of a source at the same position.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.fmt.geometry.grid import VoxelGrid

MIN_FLUENCE = 1e-25  # lower bound before a division or a logarithm
_FRESNEL_SAMPLE_COUNT = 4000


@dataclass(frozen=True)
class Optics:
    """Absorption coefficient, reduced scattering coefficient and refractive index of a homogeneous medium."""

    mua_per_mm: float
    musp_per_mm: float
    refractive_index: float

    @property
    def transport_mm(self) -> float:
        """The transport mean free path."""
        return 1 / (self.mua_per_mm + self.musp_per_mm)

    @property
    def diffusion_mm(self) -> float:
        """The diffusion coefficient D."""
        return self.transport_mm / 3

    @cached_property
    def extrapolation_mm(self) -> float:
        """The extrapolation length 2 A D, with A from the angular moments of the Fresnel reflectance into air."""
        refractive_index = self.refractive_index
        cos_incident = (np.arange(_FRESNEL_SAMPLE_COUNT) + 0.5) / _FRESNEL_SAMPLE_COUNT
        cos_refracted = np.sqrt(np.maximum(1 - refractive_index**2 * (1 - cos_incident**2), 0))
        s_amplitude = (refractive_index * cos_incident - cos_refracted) / (
            refractive_index * cos_incident + cos_refracted
        )
        p_amplitude = (refractive_index * cos_refracted - cos_incident) / (
            refractive_index * cos_refracted + cos_incident
        )
        reflectance = (s_amplitude**2 + p_amplitude**2) / 2
        fluence_moment = np.mean(2 * cos_incident * reflectance)
        flux_moment = np.mean(3 * cos_incident**2 * reflectance)
        boundary_coefficient = (1 + flux_moment) / (1 - fluence_moment)
        return float(2 * boundary_coefficient * self.diffusion_mm)


class Body(ABC):
    """Points are (..., 3) arrays of x, y and z in mm. Bodies are hashable by value, so they can be cache keys."""

    optics: Optics  # of the bulk tissue

    @property
    def is_animal(self) -> bool:
        """Whether the error model must allow for heterogeneous, autofluorescent organs."""
        return False

    @property
    @abstractmethod
    def bounds_mm(self) -> tuple[Array, Array]:
        """The minimum and maximum corners of the bounding box."""

    @abstractmethod
    def compute_depth_mm(self, points: Array) -> Array:
        """Return each point's signed distance to the surface: positive inside."""

    @abstractmethod
    def intersect_rays(self, azimuth_rad: float, across_mm: Array, height_mm: Array) -> tuple[Array, Array]:
        """Intersect horizontal rays that arrive from `azimuth_rad` with the surface.

        `across_mm` is each ray's lateral offset from the z axis, positive towards increasing azimuth.
        Returns the first intersections, (..., 3), and the cosines of incidence. Both are NaN where a ray misses.
        """

    @abstractmethod
    def compute_fields(self, optodes: Array, grid: VoxelGrid) -> Array:
        """Return each optode's G at the voxel centres, (optodes, z, y, x) float32. Arbitrary but finite outside."""

    @abstractmethod
    def compute_excitation(self, sources: Array, detectors: Array) -> Array:
        """Return G(source, detector), (pairs,), for `sources` and `detectors` of shape (pairs, 3)."""

    @abstractmethod
    def compute_edges_mm(self, azimuth_rad: float, heights_mm: Array) -> tuple[Array, Array]:
        """Return the minimum and maximum `across_mm` of the rays that hit the body, at each height."""

    def crop_bounds_mm(self, optodes: Array, margin_mm: float) -> tuple[Array, Array]:
        """Return `bounds_mm`, cropped along z to `margin_mm` below and above the optodes."""
        lower_mm, upper_mm = (corner.copy() for corner in self.bounds_mm)
        lower_mm[2] = max(lower_mm[2], optodes[:, 2].min() - margin_mm)
        upper_mm[2] = min(upper_mm[2], optodes[:, 2].max() + margin_mm)
        return lower_mm, upper_mm

    def compute_surface_distance_mm(self, optodes: Array) -> Array:
        """Return each optode's distance from the part of the surface where optodes are valid."""
        return np.abs(self.compute_depth_mm(optodes))

    def compute_optics_jacobian(self, sources: Array, detectors: Array) -> Array:
        """Return the Jacobian of log excitation with respect to the bulk (log musp, log mua), (pairs, 2).

        It is zero by default: only in a homogeneous body of known geometry can the excitation correct the optics.
        """
        return np.zeros((len(sources), 2))

    def compute_fluorescence(self, sources: Array, detectors: Array, grid: VoxelGrid, yield_per_mm: Array) -> Array:
        """Return the integral of G(source, r) yield(r) G(r, detector), (pairs,), for a (z, y, x) yield volume."""
        unique_sources, source_indices = np.unique(sources, axis=0, return_inverse=True)
        unique_detectors, detector_indices = np.unique(detectors, axis=0, return_inverse=True)
        amounts = (yield_per_mm * grid.step_mm**3).astype(np.float32)
        emission = (self.compute_fields(unique_sources, grid) * amounts).reshape(len(unique_sources), -1)
        adjoint_fields = self.compute_fields(unique_detectors, grid).reshape(len(unique_detectors), -1)
        fluorescence: Array = emission @ adjoint_fields.T
        return fluorescence[source_indices, detector_indices].astype(float)
