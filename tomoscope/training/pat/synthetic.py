"""Synthetic full-view recordings, by domain randomisation over phantoms and instrument errors."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy import fft, ndimage

from tomoscope.core.arrays import Array
from tomoscope.pat.detector_array import DetectorArray, build_circle_positions
from tomoscope.pat.projector import PathAxis, PixelGrid, Projector, SoundSpeedEllipse
from tomoscope.pat.signals import Signals, compute_delay_factors, compute_transducer_gain
from tomoscope.pat.view import ArrayView
from tomoscope.simulator.pat.phantoms import (
    PhantomCanvas,
    generate_discs,
    generate_inclusions,
    generate_mouse,
    generate_vessels,
    sample_log_uniform,
)

PIXEL_MM = 0.1
_SPEED_M_S = 1500.0
_ELEMENT_COUNT = 512
_SAMPLE_COUNT = 768
_SAMPLING_RATE_MHZ = 24.0
_OVERSAMPLING = 6
_PHANTOM_PIXEL_MM = 0.066
_STEP_MM = _SPEED_M_S / 1e3 / _SAMPLING_RATE_MHZ
_FREQUENCY_MHZ = fft.rfftfreq(_SAMPLE_COUNT, 1 / _SAMPLING_RATE_MHZ).astype(np.float32)
_AZIMUTH_RAD = 2 * np.pi * np.arange(_ELEMENT_COUNT) / _ELEMENT_COUNT
_PHANTOM_GENERATORS = (  # each with its probability
    (generate_discs, 0.14),
    (generate_vessels, 0.14),
    (generate_inclusions, 0.24),
    (generate_mouse, 0.26),
    (partial(generate_mouse, limb_count=2), 0.22),
)


@dataclass(frozen=True, eq=False)
class IdealSinogram:
    """A phantom's sinogram on an ideal full ring, ramp-filtered so that back-projection recovers the phantom."""

    spectra: Array  # complex (elements, frequencies)
    radius_mm: float
    is_tissue: bool

    @classmethod
    def from_random_phantom(cls, rng: np.random.Generator, field_mm: float) -> Self:
        """Includes an unmodelled sound-speed contrast, only partly compensated, and attenuation with path length."""
        index = rng.choice(len(_PHANTOM_GENERATORS), p=[probability for _, probability in _PHANTOM_GENERATORS])
        generate_phantom, _ = _PHANTOM_GENERATORS[index]
        grid = PixelGrid(round(field_mm / _PHANTOM_PIXEL_MM), _PHANTOM_PIXEL_MM)
        phantom = generate_phantom(PhantomCanvas(grid, rng))
        radius_mm = rng.uniform(30, 60)
        body = phantom.body or SoundSpeedEllipse((0, 0), (0.3 * field_mm, 0.25 * field_mm), rng.uniform(0, 180))
        excess_slowness = rng.normal(0, 0.012) * (rng.random() < 0.6)
        path_offset_mm = excess_slowness * float(np.mean(body.semi_axes_mm)) * rng.uniform(0.4, 1.2)
        body = replace(body, excess_slowness=excess_slowness)
        sinogram = cls.from_image(phantom.pressure, grid, radius_mm, body, path_offset_mm)
        attenuation = np.exp(-rng.uniform(0, 2.5) * _STEP_MM / radius_mm * np.arange(_SAMPLE_COUNT), dtype=np.float32)
        return cls(fft.rfft(fft.irfft(sinogram.spectra) * attenuation), radius_mm, phantom.body is not None)

    @classmethod
    def from_image(
        cls,
        image: Array,
        grid: PixelGrid,
        radius_mm: float,
        body: SoundSpeedEllipse | None = None,
        path_offset_mm: float = 0.0,
    ) -> Self:
        """The circular Radon transform of `image` (y, x), in a time window centred on the ring's radius."""
        start_mm = radius_mm - _SAMPLE_COUNT * _STEP_MM / 2 + path_offset_mm
        axis = PathAxis(start_mm, _STEP_MM / _OVERSAMPLING, _SAMPLE_COUNT * _OVERSAMPLING)
        integrals = Projector(build_circle_positions(_AZIMUTH_RAD, radius_mm), grid, axis, body).forward(image)
        return cls(fft.rfft(integrals)[:, : len(_FREQUENCY_MHZ)] * _FREQUENCY_MHZ, radius_mm, False)

    def create_ideal_view(self) -> ArrayView:
        """Return the noise-free view from all elements, low-pass filtered at 7.5 MHz."""
        view = self.create_view(self.spectra, np.arange(_ELEMENT_COUNT))
        return replace(view, signals=view.signals.apply_band_pass((0.0, 7.5)))

    def create_view(self, spectra: Array, elements: Array, radial_offsets_mm: Array | float = 0.0) -> ArrayView:
        """Return `spectra` (elements, frequencies) as recorded by this ring's `elements`."""
        delay_us = (self.radius_mm - _SAMPLE_COUNT * _STEP_MM / 2) / _SPEED_M_S * 1e3
        spectra = np.ascontiguousarray(spectra, np.complex64)
        signals = Signals(spectra, _SAMPLING_RATE_MHZ, delay_us, _SAMPLE_COUNT, _SAMPLING_RATE_MHZ / 2)
        layout = DetectorArray(build_circle_positions(_AZIMUTH_RAD[elements], self.radius_mm + radial_offsets_mm))
        return ArrayView(signals, layout, np.arange(len(elements)), _SPEED_M_S)


class RandomRig:
    """A random instrument: its arc, frequency response, clutter, element errors and noise."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._severity = rng.uniform(0, 0.3) if rng.random() < 0.25 else 1.0  # scales most of the errors
        span = _ELEMENT_COUNT if rng.random() < 0.6 else int(rng.uniform(170, 310) / 360 * _ELEMENT_COUNT)
        first_element = rng.integers(_ELEMENT_COUNT)
        stride = rng.choice([1, 2], p=[0.6, 0.4])
        self._elements = (first_element + np.arange(0, span, stride)) % _ELEMENT_COUNT
        if len(self._elements) == _ELEMENT_COUNT and rng.random() < 0.3:
            self._elements = self._elements[np.arange(_ELEMENT_COUNT) % 256 >= 10]  # a ring made of two arcs

    def record_view(self, sinogram: IdealSinogram, clutter: IdealSinogram) -> ArrayView:
        """Simulate this instrument's recording of `sinogram`, with `clutter` as the out-of-plane sources."""
        rng, elements = self._rng, self._elements
        response = self._sample_frequency_response()
        neighbour_weight = rng.uniform(0, 0.25) * self._severity  # models the elements' finite width
        spectra = sinogram.spectra[elements] * np.float32(1 - 2 * neighbour_weight)
        for side in (-1, 1):
            spectra += np.float32(neighbour_weight) * sinogram.spectra[(elements + side) % _ELEMENT_COUNT]
        spectra *= response
        self._add_clutter(spectra, clutter, response, sinogram.is_tissue)
        radial_offsets_mm = rng.normal(0, 0.07) * np.cos(2 * _AZIMUTH_RAD[elements] + 7 * rng.random())
        self._apply_element_errors(spectra, radial_offsets_mm)
        low_mhz = sample_log_uniform(rng, 0.04, 0.25) if rng.random() < 0.8 else sample_log_uniform(rng, 0.25, 1)
        high_mhz = rng.uniform(5, 7.5)
        view = sinogram.create_view(spectra + self._sample_noise(spectra), elements, radial_offsets_mm)
        return replace(view, signals=view.signals.apply_band_pass((low_mhz, high_mhz)))

    def _add_clutter(self, spectra: Array, clutter: IdealSinogram, response: Array, is_tissue: bool) -> None:
        """Add delayed signals that do not focus, in place: low-passed out-of-plane sources, and reverberation."""
        rng, elements = self._rng, self._elements
        rotated_spectra = clutter.spectra[(elements + rng.integers(_ELEMENT_COUNT)) % _ELEMENT_COUNT] * response
        low_pass = 1 / (1 + (_FREQUENCY_MHZ / np.float32(sample_log_uniform(rng, 0.2, 4))) ** 2)
        white_noise = rng.standard_normal((2, len(_FREQUENCY_MHZ)))
        real, imaginary = ndimage.gaussian_filter1d(white_noise, sample_log_uniform(rng, 2, 12))
        reverberation = (real + 1j * imaginary) * (_FREQUENCY_MHZ + 0.1) ** rng.uniform(0, 1)
        for artefact in (rotated_spectra * low_pass, spectra * reverberation.astype(np.complex64)):
            mean_delay_us = sample_log_uniform(rng, 0.3, 4)
            delay_us = mean_delay_us + rng.uniform(0, 1) * np.cos(_AZIMUTH_RAD[elements] + 7 * rng.random())
            artefact *= compute_delay_factors(delay_us, _FREQUENCY_MHZ)
            level = sample_log_uniform(rng, 0.04, 0.45) if is_tissue else sample_log_uniform(rng, 0.01, 0.2)
            scale = level * self._severity * _estimate_norm(spectra) / _estimate_norm(artefact)
            spectra += artefact * np.float32(scale)

    def _apply_element_errors(self, spectra: Array, radial_offsets_mm: Array) -> None:
        """Apply each element's gain and delay, in place. Each error has an independent and a correlated term."""
        rng, element_count = self._rng, len(self._elements)
        delay_errors_us = self._sample_element_errors(1) * sample_log_uniform(rng, 0.001, 0.015)
        delay_errors_us += self._sample_element_errors(25) * sample_log_uniform(rng, 0.005, 0.07)
        log_gains = self._sample_element_errors(1) * sample_log_uniform(rng, 0.02, 0.15)
        log_gains += self._sample_element_errors(40) * rng.uniform(0, 0.25)
        gains = np.exp(log_gains)
        if rng.random() < 0.25:
            is_weak = rng.random(element_count) < rng.uniform(0, 0.1)
            gains *= np.where(is_weak, rng.uniform(0.1, 0.7, element_count), 1)
        delay_us = radial_offsets_mm / _SPEED_M_S * 1e3 + delay_errors_us * self._severity
        spectra *= gains[:, None].astype(np.float32) * compute_delay_factors(delay_us, _FREQUENCY_MHZ)

    def _sample_element_errors(self, correlation_elements: float) -> Array:
        """Return unit-variance Gaussian values (elements,), correlated over `correlation_elements` around the ring."""
        white_noise = self._rng.standard_normal(_ELEMENT_COUNT)
        errors = ndimage.gaussian_filter1d(white_noise, correlation_elements / 2, mode="wrap")
        return np.asarray(errors[self._elements] / errors.std())

    def _sample_frequency_response(self) -> Array:
        """Return complex (frequencies,): a resonance, a power-law tilt, ripple, linear phase and a random polarity."""
        rng = self._rng
        gain = compute_transducer_gain(
            _FREQUENCY_MHZ, rng.uniform(2, 7.5), rng.uniform(0.5, 1.5), sample_log_uniform(rng, 0.08, 1)
        )
        tilt = np.clip(rng.normal(0, 0.4), -0.7, 1) if rng.random() < 0.9 else 1.0
        ripple = rng.normal(0, 0.15) * np.cos(rng.uniform(1, 4) * np.log(_FREQUENCY_MHZ + 0.1) + 7 * rng.random())
        phase = rng.normal(0, 0.4) + rng.normal(0, 0.12) * (_FREQUENCY_MHZ - 2)
        if rng.random() < 0.5:  # elevational focusing is weak at low frequencies, which then integrate a thick slab
            low_frequency_gain = self._severity * sample_log_uniform(rng, 0.5, 8)
            cutoff_mhz = sample_log_uniform(rng, 0.15, 1.5)
            gain = gain * (1 + low_frequency_gain / (1 + (_FREQUENCY_MHZ / cutoff_mhz) ** 2))
        response = gain * (_FREQUENCY_MHZ + 0.1) ** tilt * np.exp(ripple + 1j * phase * self._severity)
        return np.asarray(response * rng.choice([1, -1], p=[0.9, 0.1]), np.complex64)

    def _sample_noise(self, spectra: Array) -> Array:
        """Return white to pink noise with a common-mode term, scaled relative to `spectra` below 6 MHz."""
        rng = self._rng
        noise = rng.standard_normal((len(spectra), 2 * len(_FREQUENCY_MHZ)), np.float32).view(np.complex64)
        noise += noise[0] * np.float32(sample_log_uniform(rng, 0.01, 0.2))
        noise *= np.exp(rng.uniform(0, 0.3) * self._sample_element_errors(1)).astype(np.float32)[:, None]
        noise *= (_FREQUENCY_MHZ + 0.2) ** np.float32(-0.6 * rng.random() ** 2)
        is_in_band = _FREQUENCY_MHZ < 6
        level = sample_log_uniform(rng, 0.02, 0.2 + 0.7 * self._severity)
        return noise * np.float32(level * _estimate_norm(spectra[:, is_in_band]) / _estimate_norm(noise[:, is_in_band]))


def _estimate_norm(spectra: Array) -> float:
    """Return the L2 norm of every eighth element's spectrum, or 1 if that is zero."""
    return float(np.linalg.norm(spectra[::8])) or 1.0
