"""The noise model of the simulated EMCCD sensor, with the specifications of an Andor iXon 897."""

from functools import cached_property
from typing import Any

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.simulation import CameraErrors

SENSOR_SHAPE = (512, 512)
QUANTUM_EFFICIENCY = 0.6
BIAS_COUNTS = 200
_ELECTRONS_PER_COUNT = 4.97
_READ_NOISE_E = 54.0
_PIXEL_FULL_WELL_E = 186_000
_REGISTER_FULL_WELL_E = 800_000
_CLOCK_INDUCED_CHARGE_E = 0.002
_DARK_CURRENT_E_PER_S = 0.003  # at -70 °C; it doubles every 7 °C


class Emccd:
    def __init__(self, errors: CameraErrors, shape: tuple[int, int], noise_rng: np.random.Generator) -> None:
        self._errors = errors
        self._shape = shape
        self._noise_rng = noise_rng
        rng = np.random.default_rng([errors.seed, 1])
        pixel_count = shape[0] * shape[1]
        self._em_gain_factor = 1 + errors.em_gain * rng.uniform(-1, 1)
        self._electrons_per_count = _ELECTRONS_PER_COUNT * (1 + errors.conversion_gain * rng.uniform(-1, 1))
        self._hot_pixel_indices = rng.choice(pixel_count, min(errors.hot_pixels, pixel_count), replace=False)
        self._hot_pixel_e_per_s = 10 ** rng.uniform(2.7, 4, len(self._hot_pixel_indices))

    @cached_property
    def flat_field(self) -> Array:
        """Relative sensitivity (rows, columns): quadratic vignetting, with pixel variation a tenth as large."""
        corner_loss = self._errors.flat_field
        y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in self._shape), indexing="ij", sparse=True)
        vignetting = 1 - corner_loss * (y**2 + x**2) / 2
        pixel_response = np.random.default_rng([self._errors.seed, 2]).normal(1, 0.1 * corner_loss, self._shape)
        return np.asarray(vignetting * pixel_response.clip(0), np.float32)

    def simulate_frame(self, photons: Array | float, exposure_s: float, em_gain: float, temperature_c: float) -> Array:
        """Return uint16 counts (rows, columns) for a mean of `photons` on each pixel.

        The model is Poisson shot noise, gamma-distributed electron multiplication and Gaussian read noise.
        """
        rng = self._noise_rng
        mean_e = photons * QUANTUM_EFFICIENCY * self.flat_field
        mean_e += _CLOCK_INDUCED_CHARGE_E + exposure_s * _DARK_CURRENT_E_PER_S * 2 ** ((temperature_c + 70) / 7)
        mean_e.flat[self._hot_pixel_indices] += exposure_s * self._hot_pixel_e_per_s
        electrons = rng.poisson(mean_e.clip(0, 2 * _PIXEL_FULL_WELL_E))
        charge_e = np.minimum(electrons, _PIXEL_FULL_WELL_E).astype(np.float32)
        if em_gain > 1:
            gain = em_gain * self._em_gain_factor
            excess_variance = max(1 - 1 / gain, 1e-3)  # F² - 1, for the excess noise factor F² = 2 - 1/gain
            has_charge = charge_e > 0
            multiplied_e = rng.gamma(charge_e[has_charge] / excess_variance, gain * excess_variance)
            charge_e[has_charge] = np.minimum(multiplied_e, _REGISTER_FULL_WELL_E)
        charge_e += _READ_NOISE_E * rng.standard_normal(self._shape, np.float32)
        return np.asarray(np.rint(charge_e / self._electrons_per_count + BIAS_COUNTS).clip(0, 65535), np.uint16)

    def get_ground_truth(self) -> dict[str, Any]:
        return {
            "em_gain_factor": self._em_gain_factor,
            "electrons_per_count": self._electrons_per_count,
            "quantum_efficiency": QUANTUM_EFFICIENCY,
            "bias_counts": BIAS_COUNTS,
            "read_noise_e": _READ_NOISE_E,
            "hot_pixels": sorted(list(divmod(int(index), self._shape[1])) for index in self._hot_pixel_indices),
            "flat_field": self._errors.flat_field,
            "bleed_through": self._errors.bleed_through,
        }
