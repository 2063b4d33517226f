"""Signal processing from recorded traces to the band-limited signals that are back-projected."""

from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import median

import numpy as np
from numba import njit
from scipy import fft

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import Signal
from tomoscope.pat.backends.threads import get_thread_count
from tomoscope.pat.projector import PathAxis

_PICKUP_DURATION_US = 3.0  # of the electrical interference from the laser pulse
_MAX_BLOCK_SAMPLES = 1 << 18  # fits the CPU cache
_SAMPLES_PER_THREAD = 100_000
_DEAD_ELEMENT_THRESHOLD = 0.2  # relative to the median norm
_SAMPLES_PER_CYCLE = 20  # at the band's upper edge, for nearest-neighbour interpolation


@lru_cache(8)
def _compute_band_pass_gain(frequency_count: int, band_mhz: tuple[float, float], rate_mhz: float) -> Array:
    """Return the gain from DC to Nyquist of a zero-phase (forward-backward) third-order digital Butterworth filter."""
    frequency_mhz = np.linspace(0, rate_mhz / 2, frequency_count)
    warped_lower_edge, warped_upper_edge, warped_frequency = (
        np.tan(np.pi * np.clip(mhz / rate_mhz, 1e-9, 0.4999)) for mhz in (*band_mhz, frequency_mhz)
    )
    prototype_frequency = (warped_frequency**2 - warped_lower_edge * warped_upper_edge) / (
        warped_frequency * (warped_upper_edge - warped_lower_edge)
    )
    return np.asarray(1 / (1 + prototype_frequency**6), np.complex64)


def _count_fft_workers(array: Array) -> int:
    """Return the number of threads for the FFT of `array`. A small array uses one, to avoid dispatch overhead."""
    return min(get_thread_count(), 1 + array.size // _SAMPLES_PER_THREAD)


def compute_transducer_gain(frequency_mhz: Array, centre_mhz: float, bandwidth: float, shelf: float = 0.2) -> Array:
    """Return a resonant transducer's gain: about 0.5 at the edges of the fractional `bandwidth`, and `shelf` at DC."""
    relative_frequency = np.maximum(frequency_mhz / centre_mhz, 1e-9)
    resonance = 1 / np.sqrt(1 + 3 * ((relative_frequency - 1 / relative_frequency) / bandwidth) ** 2)
    return np.asarray(resonance + shelf * (1 - resonance) / (1 + relative_frequency**4))


def compute_delay_factors(delays_us: Array, frequency_mhz: Array) -> Array:
    """Return the phase factors, (elements, frequencies), that delay each element's signal by `delays_us`."""
    phases = np.outer((-2 * np.pi * delays_us).astype(np.float32), frequency_mhz.astype(np.float32))
    return np.asarray(np.cos(phases) + 1j * np.sin(phases))


@njit(cache=True, fastmath=True, nogil=True)  # type: ignore[untyped-decorator]
def _remove_mean_and_pad(traces: Array, start: int, stop: int) -> None:
    """Subtract the mean of each row's samples `start:stop`, and fill the padding with a ramp that makes it periodic.

    Baseline drift then causes no discontinuity, which would ring through the filters.
    """
    tail_length = traces.shape[1] - stop
    ramp = np.linspace(0, 1, tail_length + start).astype(np.float32)
    for row in range(len(traces)):
        samples = traces[row, start:stop]
        total = 0.0
        for i in range(len(samples)):
            total += samples[i]
        mean = np.float32(total / len(samples))
        for i in range(len(samples)):
            samples[i] -= mean
        start_level, end_level = samples[:8].mean(), samples[-8:].mean()
        tail, head = traces[row, stop:], traces[row, :start]
        for padding, fractions in ((tail, ramp[:tail_length]), (head, ramp[tail_length:])):
            for i in range(len(padding)):
                padding[i] = end_level + (start_level - end_level) * fractions[i]


@dataclass(frozen=True)
class SamplingPlan:
    """A plan for Fourier resampling: `traces[:, target] = scale * irfft(spectra, fft_length)[:, source]`."""

    axis: PathAxis
    fft_length: int
    source: slice
    target: slice
    scale: float

    @property
    def block_size(self) -> int:
        """The number of traces whose padded spectra fit the CPU cache."""
        return max(_MAX_BLOCK_SAMPLES // self.fft_length, 1)


@dataclass(frozen=True, eq=False)
class Signals:
    """Traces stored as one-sided spectra, so that filtering and resampling are fast and exact."""

    spectra: Array  # (elements, frequencies) complex64
    rate_mhz: float
    delay_us: float  # time of the first sample after the laser pulse
    sample_count: int  # number recorded; the transform is padded beyond them
    max_frequency_mhz: float  # upper edge of the band

    @classmethod
    def from_traces(cls, traces: Array, rate_mhz: float, delay_us: float = 0.0, quiet_us: float = 0.0) -> Signals:
        """Transform `traces`, (elements, samples), after removing the baseline and any pickup before `quiet_us`."""
        sample_count = traces.shape[1]
        masked_us = min(_PICKUP_DURATION_US, quiet_us) - delay_us
        masked_count = int(min(max(masked_us * rate_mhz, 0), sample_count // 4))
        fft_length = 2 * fft.next_fast_len(int(0.56 * sample_count) + 1, real=True)
        padded = np.empty((len(traces), fft_length), np.float32)
        padded[:, :sample_count] = traces
        _remove_mean_and_pad(padded, masked_count, sample_count)
        return cls(fft.rfft(padded, workers=_count_fft_workers(padded)), rate_mhz, delay_us, sample_count, rate_mhz / 2)

    @property
    def frequency_mhz(self) -> Array:
        return np.linspace(0, self.rate_mhz / 2, self.spectra.shape[1])

    def __getitem__(self, element_indices: Array) -> Signals:
        return replace(self, spectra=self.spectra[element_indices])

    def apply_gain(self, gain: Array | complex) -> Signals:
        """Multiply the spectra by `gain`, which broadcasts to (elements, frequencies)."""
        return replace(self, spectra=self.spectra * np.asarray(gain, np.complex64))

    def advance_signals(self, shifts_us: Array) -> Signals:
        """Shift each element's signal earlier by `shifts_us`, (elements,)."""
        return self.apply_gain(compute_delay_factors(-shifts_us, self.frequency_mhz))

    def apply_band_pass(self, band_mhz: tuple[float, float]) -> Signals:
        """Apply a zero-phase third-order Butterworth band-pass filter."""
        filtered = self.apply_gain(_compute_band_pass_gain(self.spectra.shape[1], band_mhz, self.rate_mhz))
        return replace(filtered, max_frequency_mhz=min(band_mhz[1], self.max_frequency_mhz))

    def deconvolve_response(self, impulse_response: Array) -> Signals:
        """Apply Wiener deconvolution of a centred `impulse_response`, regularised at a tenth of its peak gain.

        The gain at the peak frequency is unchanged.
        """
        lags_us = (np.arange(len(impulse_response)) - len(impulse_response) // 2) / self.rate_mhz
        response = np.exp(-2j * np.pi * np.outer(self.frequency_mhz, lags_us)) @ impulse_response
        response /= np.abs(response).max()
        return self.apply_gain(1.01 * response.conj() / (np.abs(response) ** 2 + 0.01))

    def convert_signal(self, signal: Signal) -> Signals:
        """Return the back-projection term: p, its Hilbert transform, or the universal formula's 2 p - 2 t dp/dt."""
        if signal == "hilbert":
            return self.apply_gain(-1j)
        if signal != "derivative":
            return self
        worker_count = _count_fft_workers(self.spectra)
        derivative = fft.irfft(self.apply_gain(2j * np.pi * self.frequency_mhz).spectra, workers=worker_count)
        time_us = self.delay_us + np.arange(derivative.shape[1]) / self.rate_mhz
        derivative *= time_us.astype(np.float32)
        return replace(self, spectra=2 * (self.spectra - fft.rfft(derivative, workers=_count_fft_workers(derivative))))

    def compute_norms(self) -> Array:
        """Return the L2 norm of each element's spectrum."""
        components = self.spectra.view(np.float32)
        return np.asarray(np.sqrt(np.vecdot(components, components)))

    def find_live_elements(self) -> Array:
        """Return a mask of the working elements. A dead element's norm is far below the median."""
        norms = self.compute_norms()
        return np.asarray(norms >= _DEAD_ELEMENT_THRESHOLD * median(norms[norms > 0].tolist() or [0]))

    def plan_sampling(
        self, speed_m_s: float, range_mm: tuple[float, float], rate_mhz: float | None = None
    ) -> SamplingPlan:
        """Plan traces that cover the path lengths `range_mm`, with zeros outside the recording.

        The default `rate_mhz` is high enough for nearest-neighbour interpolation.
        """
        input_length = 2 * (self.spectra.shape[1] - 1)
        min_length = input_length * (rate_mhz or _SAMPLES_PER_CYCLE * self.max_frequency_mhz) / self.rate_mhz
        output_length = fft.next_fast_len(int(np.ceil(min_length)), real=True)
        step_mm = speed_m_s / 1e3 / self.rate_mhz * input_length / output_length
        origin_mm = speed_m_s / 1e3 * self.delay_us
        start = int((range_mm[0] - origin_mm) // step_mm) - 2
        stop = int((range_mm[1] - origin_mm) // step_mm) + 4
        recorded_length = self.sample_count * output_length // input_length
        source_start, source_stop = np.clip([start + 1, stop - 1], 0, recorded_length).tolist()
        return SamplingPlan(
            axis=PathAxis(origin_mm + start * step_mm, step_mm, stop - start),
            fft_length=output_length,
            source=slice(source_start, source_stop),
            target=slice(source_start - start, source_stop - start),
            scale=1 / input_length,
        )

    def compute_traces(self, sampling: SamplingPlan) -> Array:
        """Return the traces, (elements, samples) float32, on `sampling.axis`."""
        traces = np.zeros((len(self.spectra), sampling.axis.sample_count), np.float32)
        for start in range(0, len(traces), sampling.block_size):
            rows = slice(start, start + sampling.block_size)
            resampled = fft.irfft(self.spectra[rows], sampling.fft_length, norm="forward", workers=get_thread_count())
            np.multiply(resampled[:, sampling.source], np.float32(sampling.scale), out=traces[rows, sampling.target])
        return traces

    def sample_traces(
        self, speed_m_s: float, range_mm: tuple[float, float], rate_mhz: float | None = None
    ) -> tuple[Array, PathAxis]:
        """Return the traces that cover the path lengths `range_mm`, and their axis."""
        sampling = self.plan_sampling(speed_m_s, range_mm, rate_mhz)
        return self.compute_traces(sampling), sampling.axis
