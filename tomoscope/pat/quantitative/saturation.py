"""Oxygen saturation and its standard deviation, from images of oxy- and deoxyhaemoglobin."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft

from tomoscope.core.arrays import Array
from tomoscope.pat.spectra import compute_absorption_per_mm, interpolate_haemoglobin_spectra

MAX_DEVIATION = 0.2  # a saturation with a larger standard deviation is not reported
_SMOOTHING_WIDTHS_MM = (0.8, 0.3, 0.1)  # standard deviations, from coarse to fine
_DETAIL_DEVIATION = 0.05  # the prior on the difference between consecutive widths
_MODEL_DEVIATION = 0.03  # of the fluence model at the skin
_MODEL_DEVIATION_PER_ATTENUATION = 0.015  # added for each neper of attenuation
_TYPICAL_SATURATION = 0.6
_PEAK_TO_MEDIAN_NOISE, _PEAK_TO_MAX_NOISE = 9.0, 1.5  # nine median magnitudes are six standard deviations
_ARTEFACT_FRACTION = 0.02  # with no body: the streaks' level, relative to the maximum of total haemoglobin


class Saturation(NamedTuple):
    image: Array  # from 0 to 1; NaN where it is not measured
    deviation: Array  # finite, and at most 1
    measured: Array


def estimate_saturation_in_water(haemoglobin: Array) -> Saturation:
    """For absorbers in water: the ratio at each pixel of `haemoglobin`, (HbO2 and Hb, y, x).

    The noise is estimated from the pixels with low total haemoglobin.
    """
    total_haemoglobin = haemoglobin.sum(axis=0)
    artefact_level = _ARTEFACT_FRACTION * max(float(total_haemoglobin.max()), 0)
    noise = haemoglobin[
        :, np.abs(total_haemoglobin) <= np.median(np.abs(total_haemoglobin)) + artefact_level / MAX_DEVIATION
    ]
    saturation, variance = _compute_saturation_ratio(haemoglobin, noise, total_haemoglobin)
    variance += np.square(artefact_level / _clip_to_positive(total_haemoglobin))
    return _build_saturation(saturation, variance, (total_haemoglobin > 0) & _has_absorber(total_haemoglobin))


def _has_absorber(total: Array) -> bool:
    """Return False if the peak of `total` is no higher than its negative values, which are noise, would predict."""
    negative_magnitudes = -total[total < 0]
    if not negative_magnitudes.size:
        return True
    return bool(
        total.max()
        > min(_PEAK_TO_MEDIAN_NOISE * np.median(negative_magnitudes), _PEAK_TO_MAX_NOISE * negative_magnitudes.max())
    )


def estimate_saturation_in_body(
    haemoglobin: Array,
    fluence: Array,
    body: Array,
    spacing_mm: float,
    noise: Array,
    water: Array,
    noise_spacing_mm: float,
    illumination_deviation: float,
) -> Saturation:
    """For tissue: the ratio in `haemoglobin`, (HbO2 and Hb, y, x), smoothed as far as its noise requires.

    `haemoglobin` has been divided by `fluence`, (y, x). `noise` is the same pair before that division, on a grid of its
    own, and holds only noise and artefacts within the mask `water`. `illumination_deviation` is the error that is
    common to all pixels.
    """
    coefficients, noise_coefficients = (fft.dctn(images, axes=(1, 2)) for images in (haemoglobin, noise * water))
    estimate: tuple[Array, Array, Array] | None = None
    for width_mm in _SMOOTHING_WIDTHS_MM:
        smoothed_haemoglobin = _invert_smoothed_dct(coefficients, width_mm / spacing_mm)[:, body]
        noise_samples = _invert_smoothed_dct(noise_coefficients, width_mm / noise_spacing_mm)[:, water]
        signal = smoothed_haemoglobin.sum(axis=0) * fluence[body]
        saturation, variance = _compute_saturation_ratio(smoothed_haemoglobin, noise_samples, signal)
        if estimate is not None:
            # Detail is added in proportion to its signal-to-noise ratio. The coarser width's noise is common to both.
            coarse_saturation, coarse_variance, coarse_signal = estimate
            _, common_variance = _compute_saturation_ratio(smoothed_haemoglobin, coarse_signal, signal)
            weights = _DETAIL_DEVIATION**2 / (_DETAIL_DEVIATION**2 + np.maximum(variance - common_variance, 0))
            weights[signal <= 0] = 0
            saturation = coarse_saturation + weights * (saturation - coarse_saturation)
            variance = (1 - weights) * coarse_variance + weights * variance
        estimate = (saturation, variance, noise_samples)

    attenuation = -np.log(np.minimum(fluence[body], 1))
    model_variance = (
        _MODEL_DEVIATION + _MODEL_DEVIATION_PER_ATTENUATION * attenuation
    ) ** 2 + illumination_deviation**2
    images = np.ones((2, *body.shape), np.float32)
    images[:, body] = saturation, variance + model_variance
    return _build_saturation(images[0], images[1], body)


def compute_water_path_sensitivity(haemoglobin_rows: Array, wavelengths_nm: Sequence[float]) -> float:
    """Return the error in a typical saturation for each mm of error in the water path.

    `haemoglobin_rows`, (2, wavelengths), are the rows of the unmixing matrix for HbO2 and Hb.
    """
    saturation = _TYPICAL_SATURATION
    blood = interpolate_haemoglobin_spectra(wavelengths_nm) @ (saturation, 1 - saturation)
    oxy_error, deoxy_error = haemoglobin_rows @ (blood * compute_absorption_per_mm("water", wavelengths_nm))
    return float(abs((1 - saturation) * oxy_error - saturation * deoxy_error))


def _invert_smoothed_dct(coefficients: Array, width_pixels: float) -> Array:
    """Return the images of the cosine transforms `coefficients`, after a Gaussian blur."""
    pixel_count = coefficients.shape[-1]
    gains = np.exp(-0.5 * (np.pi * np.arange(pixel_count) / pixel_count * width_pixels) ** 2)
    gains = np.where(gains > 1e-9, gains, 0).astype(np.float32)  # subnormal numbers are slow
    return np.asarray(fft.idctn(coefficients * gains * gains[:, None], axes=(1, 2)))


def _clip_to_positive(values: Array) -> Array:
    """Clip `values` below at 1e-6 of their maximum, so that division by them is finite."""
    return np.asarray(np.maximum(values, 1e-6 * float(values.max(initial=0)) or 1))


def _compute_saturation_ratio(haemoglobin: Array, noise: Array, signal: Array) -> tuple[Array, Array]:
    """Return HbO2 / (HbO2 + Hb), limited to -0.5 to 1.5, and its variance.

    `noise`, (2, samples), holds errors of the pair, in the unit of `signal`, which is their total.
    """
    saturation = np.clip(haemoglobin[0] / _clip_to_positive(haemoglobin.sum(axis=0)), -0.5, 1.5)
    scale = float(_clip_to_positive(signal).max(initial=0)) or 1
    noise = noise.astype(float) / scale
    (oxy_variance, covariance), (_, deoxy_variance) = (noise @ noise.T / noise.shape[1]).tolist()
    oxy, deoxy = saturation, 1 - saturation
    variance = deoxy**2 * oxy_variance - 2 * oxy * deoxy * covariance + oxy**2 * deoxy_variance
    return saturation, np.where(signal > 0, np.maximum(variance, 0) / (_clip_to_positive(signal) / scale) ** 2, 1)


def _build_saturation(saturation: Array, variance: Array, has_signal: Array) -> Saturation:
    deviation = np.where(has_signal, np.sqrt(np.minimum(variance, 1)), 1).astype(np.float32)
    is_measured = deviation <= MAX_DEVIATION
    return Saturation(np.where(is_measured, saturation.clip(0, 1), np.nan).astype(np.float32), deviation, is_measured)
