"""The time window of the traces that corresponds to a grid, and the filters between images and signals."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import fft

from tomoscope.core.arrays import Array
from tomoscope.pat.projector import PathAxis, PixelGrid
from tomoscope.pat.signals import SamplingPlan, Signals, compute_delay_factors

OVERSAMPLING = 4  # trace samples per pixel
SAMPLE_RADIUS_PIXELS = 70  # of a typical specimen; it sets the wavenumber at which angular aliasing begins
_TAPER_PIXELS = 8


@lru_cache(8)
def build_image_filters(pixel_count: int) -> tuple[Array, Array]:
    """Return a Tukey window, (y, x), and the ramp filter |k| in cycles per pixel, shaped for `rfft2`."""
    edge_distances = np.minimum(np.arange(pixel_count), np.arange(pixel_count)[::-1]) + 0.5
    taper = np.sin(np.pi / 2 * np.minimum(edge_distances / _TAPER_PIXELS, 1)) ** 2
    ramp = np.hypot(fft.fftfreq(pixel_count)[:, None], fft.rfftfreq(pixel_count))
    return np.outer(taper, taper).astype(np.float32), (ramp * (ramp < 0.5)).astype(np.float32)


@dataclass(frozen=True)
class PathWindow:
    """The path lengths `range_mm` from the elements to `grid`, sampled in proportion to its pixel size."""

    grid: PixelGrid
    range_mm: tuple[float, float]
    pitch_rad: float  # between the measured elements

    gain = np.pi * OVERSAMPLING  # scale from the projections of a ramp-filtered image to signals

    @cached_property
    def axis(self) -> PathAxis:
        near_mm, far_mm = self.range_mm
        pixel_mm = self.grid.spacing_mm
        diagonal_pixels = np.sqrt(2) * self.grid.pixels + 6  # gives all rings around one grid the same length
        span_pixels = max((far_mm - near_mm) / pixel_mm, diagonal_pixels)
        padded_pixels = 2 * fft.next_fast_len(int(span_pixels / 2) + _TAPER_PIXELS, real=True)
        return PathAxis(near_mm - _TAPER_PIXELS * pixel_mm, pixel_mm / OVERSAMPLING, padded_pixels * OVERSAMPLING)

    @cached_property
    def wavenumbers(self) -> Array:
        """The frequencies of the window's spectra in cycles per pixel, from 0 to below the grid's Nyquist frequency."""
        return np.linspace(0, 0.5, self.axis.sample_count // OVERSAMPLING // 2, endpoint=False, dtype=np.float32)

    @property
    def angular_coverage(self) -> Array:
        """The approximate fraction of the directions that the elements sample at each wavenumber."""
        return np.asarray(1 / (1 + self.wavenumbers * np.float32(self.pitch_rad * SAMPLE_RADIUS_PIXELS)))

    @property
    def taper(self) -> Array:
        """The Tukey window, (y, x), that brings an image to zero at its border."""
        return build_image_filters(self.grid.pixels)[0]

    @property
    def ramp(self) -> Array:
        """The filter |k| for an image's `rfft2`. Applied before projection, it does not amplify pixel aliasing."""
        return build_image_filters(self.grid.pixels)[1]

    def build_analysis_matrix(self, signals: Signals, speed_m_s: float) -> tuple[SamplingPlan, Array]:
        """Return a sampling plan, and the tapered DFT matrix, (samples, 2 wavenumbers), with interleaved parts."""
        start_mm = self.axis.start_mm
        span_mm = self.axis.sample_count * self.axis.step_mm
        rate_mhz = 1.2 * speed_m_s / 1e3 / self.grid.spacing_mm
        sampling = signals.plan_sampling(speed_m_s, (start_mm, start_mm + span_mm), rate_mhz)
        positions = (sampling.axis.compute_paths_mm() - start_mm) / span_mm  # 0 to 1 across the window
        edge_distances_pixels = np.minimum(positions, 1 - positions) * span_mm / self.grid.spacing_mm
        taper = (edge_distances_pixels / _TAPER_PIXELS).clip(0, 1)
        weights = (taper * sampling.axis.step_mm / span_mm).astype(np.float32)
        dft_matrix = compute_delay_factors(positions, np.arange(len(self.wavenumbers)))
        return sampling, (weights[:, None] * dft_matrix).view(np.float32)

    def compute_spectra(self, signals: Signals, speed_m_s: float) -> Array:
        """Return the Fourier coefficients, (elements, wavenumbers), of the tapered traces on `axis`."""
        sampling, analysis_matrix = self.build_analysis_matrix(signals, speed_m_s)
        return np.asarray(signals.compute_traces(sampling) @ analysis_matrix).view(np.complex64)
