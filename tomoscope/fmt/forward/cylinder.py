"""The diffusion Green's function of an upright cylinder, by separation of variables.

G(r, phi, z; z0) = sum_k Z_k(z) Z_k(z0) H_k(r, phi), where Z_k are the axial Robin eigenfunctions. H_k is the
free-space two-dimensional Green's function, K0(kappa_k rho) / (2 pi D), minus the wall's reflection as a Fourier-Bessel
series. The reflection is smooth inside the body, so truncating it causes no ringing at the optodes' radius. All
optodes have the same radius, so they use one lookup table of H.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import i0e, k0, k0e, k1e

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import MIN_FLUENCE, Body, Optics
from tomoscope.fmt.geometry.grid import VoxelGrid

_TABLE_STEP_MM = 0.25
_AXIAL_CUTOFF_PER_MM = 3.5  # apodisation of the axial modes, equivalent to an optode about 1 mm tall
_MAX_ORDER_COUNT = 600
_MODES_PER_BLOCK = 40
_FINITE_DIFFERENCE_FACTOR = 1.1


@dataclass(frozen=True)
class Cylinder(Body):
    """A homogeneous cylinder centred on the z axis, with its base at z = 0."""

    diameter_mm: float
    height_mm: float
    optics: Optics

    @property
    def radius_mm(self) -> float:
        return self.diameter_mm / 2

    @property
    def bounds_mm(self) -> tuple[Array, Array]:
        radius = self.radius_mm
        return np.array([-radius, -radius, 0]), np.array([radius, radius, self.height_mm])

    def compute_depth_mm(self, points: Array) -> Array:
        x, y, z = np.moveaxis(points, -1, 0)
        depth_mm: Array = np.minimum(self.radius_mm - np.hypot(x, y), np.minimum(z, self.height_mm - z))
        return depth_mm

    def compute_surface_distance_mm(self, optodes: Array) -> Array:
        """Return each optode's distance from the side wall."""
        x, y, z = optodes.T
        distance_mm: Array = np.maximum(np.abs(self.radius_mm - np.hypot(x, y)), np.maximum(-z, z - self.height_mm))
        return distance_mm

    def intersect_rays(self, azimuth_rad: float, across_mm: Array, height_mm: Array) -> tuple[Array, Array]:
        is_hit = (np.abs(across_mm) < self.radius_mm) & (height_mm >= 0) & (height_mm <= self.height_mm)
        incidence_rad = np.arcsin(np.where(is_hit, across_mm / self.radius_mm, np.nan))
        x = self.radius_mm * np.cos(azimuth_rad + incidence_rad)
        y = self.radius_mm * np.sin(azimuth_rad + incidence_rad)
        return np.stack([x, y, np.where(is_hit, height_mm, np.nan)], -1), np.cos(incidence_rad)

    def compute_edges_mm(self, azimuth_rad: float, heights_mm: Array) -> tuple[Array, Array]:
        return np.full(heights_mm.shape, -self.radius_mm), np.full(heights_mm.shape, self.radius_mm)

    def compute_fields(self, optodes: Array, grid: VoxelGrid) -> Array:
        z, y, x = grid.compute_axes()
        radii = np.hypot(x, y[:, None]).ravel()
        azimuths = np.arctan2(y[:, None], x).ravel()
        voxel_modes = self._evaluate_axial_modes(z).astype(np.float32)
        optode_modes = self._evaluate_axial_modes(optodes[:, 2]).astype(np.float32)
        optode_azimuths = np.arctan2(optodes[:, 1], optodes[:, 0]).round(6)
        fields = np.empty((len(optodes), len(z), len(radii)), np.float32)
        for azimuth in np.unique(optode_azimuths):
            is_at_azimuth = optode_azimuths == azimuth
            transverse_fields = self._interpolate_transverse_fields(radii, azimuths - azimuth)
            fields[is_at_azimuth] = (optode_modes[is_at_azimuth, None] * voxel_modes) @ transverse_fields.T
        return np.maximum(fields, 0, out=fields).reshape(len(optodes), *grid.shape)

    def compute_excitation(self, sources: Array, detectors: Array) -> Array:
        angles = np.arctan2(detectors[:, 1], detectors[:, 0]) - np.arctan2(sources[:, 1], sources[:, 0])
        transverse_fields = self._interpolate_transverse_fields(np.full(len(angles), self._optode_radius_mm), angles)
        axial_terms = self._evaluate_axial_modes(sources[:, 2]) * self._evaluate_axial_modes(detectors[:, 2])
        excitation: Array = (axial_terms * transverse_fields).sum(1)
        return excitation

    def compute_optics_jacobian(self, sources: Array, detectors: Array) -> Array:
        """Return the Jacobian of log excitation with respect to (log musp, log mua), by forward differences."""
        factor = _FINITE_DIFFERENCE_FACTOR
        scattering_body = replace(self, optics=replace(self.optics, musp_per_mm=self.optics.musp_per_mm * factor))
        absorbing_body = replace(self, optics=replace(self.optics, mua_per_mm=self.optics.mua_per_mm * factor))
        baseline_excitation, *perturbed_excitations = (
            np.maximum(body.compute_excitation(sources, detectors), MIN_FLUENCE)
            for body in (self, scattering_body, absorbing_body)
        )
        jacobian: Array = np.log(np.column_stack(perturbed_excitations) / baseline_excitation[:, None]) / np.log(factor)
        return jacobian

    @property
    def _optode_radius_mm(self) -> float:
        return max(self.radius_mm - self.optics.transport_mm, self.radius_mm / 2)

    @cached_property
    def _wavenumbers(self) -> Array:
        """The roots k of k H + 2 atan(k zb) = n pi, in rad/mm, by Newton's method. zb is the extrapolation length."""
        height, extrapolation_mm = self.height_mm, self.optics.extrapolation_mm
        phases = np.pi * np.arange(1, 1.8 * _AXIAL_CUTOFF_PER_MM * height / np.pi + 2)
        wavenumbers = phases / (height + 2 * extrapolation_mm)
        for _ in range(12):
            residuals = wavenumbers * height + 2 * np.arctan(wavenumbers * extrapolation_mm) - phases
            derivatives = height + 2 * extrapolation_mm / (1 + (wavenumbers * extrapolation_mm) ** 2)
            wavenumbers -= residuals / derivatives
        return wavenumbers

    def _evaluate_axial_modes(self, z_mm: Array) -> Array:
        """Return the orthonormal eigenfunctions Z_k(z), (heights, modes)."""
        wavenumbers, extrapolation_mm = self._wavenumbers, self.optics.extrapolation_mm
        norms = np.sqrt(self.height_mm / 2 + extrapolation_mm / (1 + (wavenumbers * extrapolation_mm) ** 2))
        return np.asarray(np.sin(z_mm[:, None] * wavenumbers + np.arctan(wavenumbers * extrapolation_mm)) / norms)

    def _interpolate_transverse_fields(self, radii_mm: Array, angles_rad: Array) -> Array:
        """Return H_k, (points, modes), by bilinear interpolation. Angles are measured from the optode."""
        table = self._transverse_table
        row_position = np.minimum(radii_mm / self.radius_mm, 1 - 1e-9) * (table.shape[0] - 1)
        column_position = np.minimum(np.abs((angles_rad / np.pi + 1) % 2 - 1), 1 - 1e-9) * (table.shape[1] - 1)
        row, column = row_position.astype(int), column_position.astype(int)
        row_fraction = (row_position - row).astype(np.float32)[:, None]
        column_fraction = (column_position - column).astype(np.float32)[:, None]
        inner_fields = table[row, column] * (1 - column_fraction) + table[row, column + 1] * column_fraction
        outer_fields = table[row + 1, column] * (1 - column_fraction) + table[row + 1, column + 1] * column_fraction
        fields: Array = inner_fields + row_fraction * (outer_fields - inner_fields)
        return fields

    @cached_property
    def _transverse_table(self) -> Array:
        """H_k on a polar grid, (radii, angles from 0 to pi, modes) float32."""
        radius, optode_radius, optics = self.radius_mm, self._optode_radius_mm, self.optics
        radii = np.linspace(0, radius, round(radius / _TABLE_STEP_MM) + 1)
        angles = np.linspace(0, np.pi, round(np.pi * radius / _TABLE_STEP_MM) + 1)
        squared_distances = radii[:, None] ** 2 + optode_radius**2 - 2 * optode_radius * radii[:, None] * np.cos(angles)
        distances = np.sqrt(np.maximum(squared_distances, 0.09))
        order_count = min(round(11 * radius / (radius - optode_radius)), _MAX_ORDER_COUNT)
        orders = np.arange(order_count)[:, None]
        harmonics = np.cos(orders * angles) * np.where(orders, 2, 1)
        harmonics *= np.exp(-18 * (orders / order_count) ** 12)  # exponential filter against truncation ringing
        blocks = []
        for wavenumbers in np.array_split(self._wavenumbers, len(self._wavenumbers) // _MODES_PER_BLOCK + 1):
            kappa = np.sqrt(wavenumbers**2 + optics.mua_per_mm / optics.diffusion_mm)
            terms = _compute_reflection_terms(kappa, radii, optode_radius, optics.extrapolation_mm, order_count)
            weights = np.exp(-((wavenumbers / _AXIAL_CUTOFF_PER_MM) ** 4)) / (2 * np.pi * optics.diffusion_mm)
            blocks.append((k0(kappa[:, None, None] * distances) - terms @ harmonics) * weights[:, None, None])
        table = np.concatenate(blocks).transpose(1, 2, 0)
        table = np.where(np.abs(table) > MIN_FLUENCE, table, 0)  # subnormal arithmetic is slow
        return np.ascontiguousarray(table, np.float32)


def _compute_reflection_terms(
    kappa: Array, radii_mm: Array, optode_radius_mm: float, extrapolation_mm: float, order_count: int
) -> Array:
    """Return I_m(kappa r) I_m(kappa r0) (K_m + zb K_m') / (I_m + zb I_m'), (kappa, radii, orders).

    The quotient is evaluated at the wall, `radii_mm[-1]`. The modified Bessel functions overflow at high orders, so
    only ratios of consecutive orders are formed, each by its stable recurrence.
    """
    arguments = np.maximum(kappa[:, None] * np.r_[optode_radius_mm, radii_mm], 1e-9)
    wall_argument = arguments[:, -1:]
    i_ratios = np.empty((*arguments.shape, order_count))  # I_(m+1) / I_m, by backward recurrence
    ratio = arguments / (order_count + 1 + np.hypot(order_count + 1, arguments))
    for order in reversed(range(order_count)):
        i_ratios[..., order] = ratio = arguments / (2 * (order + 1) + arguments * ratio)
    k_ratios = np.empty((len(arguments), order_count))  # K_(m+1) / K_m, by forward recurrence
    ratio = k1e(wall_argument) / k0e(wall_argument)
    for order in range(order_count):
        k_ratios[:, order : order + 1] = ratio
        ratio = 1 / ratio + 2 * (order + 1) / wall_argument

    zeroth_order = i0e(arguments) / i0e(wall_argument) * np.exp(arguments - wall_argument)
    order_factors = np.concatenate([zeroth_order[..., None], i_ratios[..., :-1] / i_ratios[:, -1:, :-1]], -1)
    i_relative_to_wall = np.cumprod(order_factors, -1)
    i_log_derivative = np.arange(order_count) / wall_argument + i_ratios[:, -1]
    k_log_derivative = np.arange(order_count) / wall_argument - k_ratios
    ik_product = 1 / (wall_argument * (i_log_derivative - k_log_derivative))  # I_m K_m, by the Wronskian
    robin_length = extrapolation_mm * kappa[:, None]
    robin_factor = (1 + robin_length * k_log_derivative) / (1 + robin_length * i_log_derivative)
    terms: Array = i_relative_to_wall[:, 1:] * i_relative_to_wall[:, :1] * (ik_product * robin_factor)[:, None]
    return terms
