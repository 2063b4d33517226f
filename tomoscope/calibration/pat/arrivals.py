"""The arrival time, amplitude and waveform of a point source's pulse at each element."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from tomoscope.calibration.fit_report import FitError
from tomoscope.calibration.statistics import estimate_robust_deviation
from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.pat.signals import Signals

_COMMON_SEARCH_US = 12.0  # either side of the nominal time, for one offset common to all elements
_ELEMENT_SEARCH_US = 2.0  # either side of that offset, for each element
_WINDOW_US = 3.2
_LOW_CUTOFF_MHZ = 0.3
_ALIGNMENT_ITERATIONS = 3
_MIN_PEAK_TO_NOISE = 8
_MIN_LIVE_GAIN, _MIN_LIVE_CORRELATION = 0.2, 0.5


@dataclass(frozen=True, eq=False)
class Arrivals:
    """The arrays are (sources, elements), except `pulse`."""

    times_us: Array  # of the envelope's centre
    amplitudes: Array  # signed, and multiplied by the distance in mm to undo spherical spreading
    correlations: Array  # with `pulse`
    pulse: Array  # (samples,): the common waveform, centred, with a peak of 1

    @property
    def gains(self) -> Array:
        """Each element's signed gain relative to the median element; 0 for a dead element."""
        gains = np.median(self.amplitudes / np.median(np.abs(self.amplitudes), 1, keepdims=True), 0)
        is_dead = (np.abs(gains) < _MIN_LIVE_GAIN) | (np.median(np.abs(self.correlations), 0) < _MIN_LIVE_CORRELATION)
        if is_dead.all():
            return np.zeros_like(gains)
        return np.where(is_dead, 0, gains / np.median(np.abs(gains[~is_dead])))


def compute_distances_mm(sources_mm: Array, positions_mm: Array) -> Array:
    """Return (sources, elements), for (sources, 2) points in the plane of the (elements, 3) `positions_mm`."""
    sources_xyz_mm = np.c_[sources_mm, np.full(len(sources_mm), positions_mm[:, 2].mean())]
    return np.asarray(np.linalg.norm(positions_mm - sources_xyz_mm[:, None], axis=-1))


def find_arrivals(traces: Array, sources_mm: Array, geometry: ArrayGeometry, speed_m_s: float) -> Arrivals:
    """Locate the pulses in (sources, elements, samples) `traces`.

    The envelope's peak gives a first time that is independent of polarity. Iterative template matching refines it,
    with the first principal component of the aligned windows as the template.
    """
    rate_mhz = geometry.sampling_rate_mhz
    distances_mm = compute_distances_mm(sources_mm, np.array(geometry.positions_mm))
    expected_indices = (1e3 * distances_mm / speed_m_s - geometry.delay_us) * rate_mhz
    half_width = round(_WINDOW_US / 2 * rate_mhz)
    window_length = 2 * half_width + 1
    source_windows = [
        _extract_windows(source_traces, indices, source_mm, geometry, half_width)
        for source_traces, indices, source_mm in zip(traces, expected_indices, sources_mm, strict=True)
    ]
    windows, centre_indices, shifts = (np.array(arrays) for arrays in zip(*source_windows, strict=True))

    spectra, phase_ramp = fft.rfft(windows), 2j * np.pi * fft.rfftfreq(window_length)
    for _ in range(_ALIGNMENT_ITERATIONS):
        aligned_windows = fft.irfft(spectra * np.exp(phase_ramp * shifts[..., None]), window_length)
        normalised_windows = aligned_windows.reshape(-1, window_length)
        normalised_windows = normalised_windows / (
            np.linalg.norm(normalised_windows, axis=1, keepdims=True) + 1e-9
        )  # equal element weights
        template = np.linalg.eigh(normalised_windows.T @ normalised_windows)[1][:, -1]
        template *= np.sign(np.median(normalised_windows @ template))
        coefficients = aligned_windows @ template
        derivative = fft.irfft(fft.rfft(template) * phase_ramp, window_length)
        corrections = (
            aligned_windows @ derivative / (derivative @ derivative) / np.where(coefficients, coefficients, np.inf)
        )
        shifts = shifts - np.clip(corrections, -1, 1)
    peak = np.abs(template).max()
    return Arrivals(
        times_us=geometry.delay_us + (centre_indices + shifts) / rate_mhz,
        amplitudes=coefficients * peak * distances_mm,
        correlations=coefficients / (np.linalg.norm(aligned_windows, axis=-1) + 1e-9),
        pulse=template / peak,
    )


def _extract_windows(
    traces: Array, expected_indices: Array, source_mm: Array, geometry: ArrayGeometry, half_width: int
) -> tuple[Array, Array, Array]:
    """Return a window around the pulse in each of the (elements, samples) `traces`, and its position.

    The position is the index of the window's centre, and the envelope peak's fractional offset from it.
    """
    rate_mhz = geometry.sampling_rate_mhz
    signals = Signals.from_traces(traces, rate_mhz, geometry.delay_us, np.inf)
    signals = signals.apply_band_pass((_LOW_CUTOFF_MHZ, 0.45 * rate_mhz))
    analytic_signals = 2 * fft.ifft(signals.spectra, 2 * (signals.spectra.shape[1] - 1))[:, : signals.sample_count]
    envelope = np.abs(analytic_signals)

    def take_windows(values: Array, centres: Array, radius: int) -> Array:
        indices = np.clip(centres[:, None] + np.arange(-radius, radius + 1), 0, signals.sample_count - 1)
        return np.take_along_axis(values, indices, 1)

    def find_peak_offsets(centres: Array, search_us: float) -> Array:
        radius = round(search_us * rate_mhz)
        return np.asarray(take_windows(envelope, centres, radius).argmax(1) - radius)

    centre_indices = expected_indices.round().astype(int)
    centre_indices += int(np.median(find_peak_offsets(centre_indices, _COMMON_SEARCH_US)))
    centre_indices += find_peak_offsets(centre_indices, _ELEMENT_SEARCH_US)
    previous_values, peak_values, next_values = take_windows(envelope, centre_indices, 1).T
    if np.median(peak_values) < _MIN_PEAK_TO_NOISE * estimate_robust_deviation(
        analytic_signals.real[:, ::7]
    ) or not np.median(peak_values):
        position = ", ".join(f"{value:g}" for value in source_mm)
        raise FitError(
            f"No point source is detected at ({position}) mm: check the light, and that it is in the array's plane."
        )
    parabola_offsets = np.clip(
        (previous_values - next_values) / np.minimum(2 * (previous_values - 2 * peak_values + next_values), -1e-9),
        -1,
        1,
    )
    return take_windows(analytic_signals.real, centre_indices, half_width), centre_indices, parabola_offsets
