"""The spatial covariance of a ring's or arc's elements at each frequency, fitted to the recorded signals.

For uncorrelated sources, the covariance of two elements an angle t apart, at wavenumber k, is the Fourier transform of
the source variance at 2 k sin(t / 2) (van Cittert-Zernike). The model is a mixture of three kinds of component: centred
discs, waves that travel along the array, and white noise. The signals' energy over time gives a prior for the mixture
in each band, which is then updated with the angular power spectrum of the elements (Whittle's likelihood).

The travelling waves come from light absorbed on or near the array. They cancel in a full view, but alias into the field
in a sparse one, and below 1 MHz they can be stronger than the sample's signal.
"""

from math import ceil

import numpy as np
from numba import njit
from scipy import fft, ndimage, special

from tomoscope.core.arrays import Array
from tomoscope.core.least_squares import solve_nnls_batch
from tomoscope.pat.signals import Signals, compute_delay_factors
from tomoscope.pat.view import ArrayView

_DISC_RADII = np.geomspace(0.005, 0.6, 20)  # relative to the array's radius
_BAND_CENTRES = 2.0 ** np.arange(-4, 1)  # relative to the upper edge of the pass band
_GROUP_FREQUENCY_RATIO = 1.1  # frequencies within this ratio use one covariance
_WEAK_GAIN_THRESHOLD = 0.6  # relative to the median of the neighbouring elements
_PRIOR_STD = 0.3  # of a mixture weight whose prior is 0
_PRIOR_RELATIVE_STD = 0.25
_GROUP_SMOOTHING_SIGMA = 4  # groups
_GROUPS_PER_KNOT = 3  # the mixture is fitted at these knots, and interpolated between them
_REWEIGHTING_COUNT = 3
_SPECTRUM_FLOOR = 0.02  # relative to the mean power; it bounds the weight of one angular mode
_PAIR_QUANTILES = np.array([1, 3, 5]) / 6  # the pairs of elements that represent each lag
_ARC_TAPER_FRACTION = 0.15
# The sample's time window, as path lengths from the centre in array radii. Echoes from the array arrive after it.
_GATE_FLAT_RADII = 0.3
_GATE_END_RADII = 0.5
_ENERGY_END_RADII = 0.4
# In the lowest bands, energy outside the sample's window is interference, which can hide the sample's extent.
_LOW_BAND_COUNT = 3
_MAX_LOW_BAND_NOISE = 0.5
# The mean and standard deviation of each wave's slowness along the array, relative to the bath's. A source on the
# circle gives sqrt(1 - (path / diameter)^2), which is 0.71 to 0.95 in the sample's window.
_WAVE_SLOWNESSES = ((0.95, 0.04), (0.86, 0.04), (0.76, 0.05))
_MAX_TRACE_COUNT = 32  # for the energy profile
_SUM_TO_ONE_PENALTY = 1e6

PHASES = np.geomspace(0.02, 20000, 1400)  # wavenumber x distance between two elements, in radians
_DISC_PHASES = np.outer(_DISC_RADII, PHASES)
# The correlation function of each disc, (discs, phases): a tapered jinc.
CORRELATIONS = 2 * special.j1(_DISC_PHASES) / _DISC_PHASES * np.exp(-(np.minimum(_DISC_PHASES / 30, 4) ** 2))
DISC_COUNT = len(_DISC_RADII)


def compute_wave_correlations(group_phases: Array, angles_rad: Array) -> Array:
    """Return the correlations, (groups, waves, angles), of the travelling waves at `angles_rad` from 0 to 2 pi.

    Both directions around the circle are summed, which keeps the covariance positive definite.
    """
    arcs_rad = np.stack([angles_rad, 2 * np.pi - angles_rad])
    phases = (group_phases[:, None, None] * arcs_rad).astype(np.float32)
    correlations = np.zeros((len(group_phases), len(_WAVE_SLOWNESSES), *arcs_rad.shape), np.float32)
    for index, (mean, std) in enumerate(_WAVE_SLOWNESSES):
        is_correlated = phases < 6 / std
        short_phases = phases[is_correlated]
        correlations[:, index][is_correlated] = np.cos(mean * short_phases) * np.exp(-((std * short_phases) ** 2) / 2)
    return np.asarray(correlations.sum(axis=2))


@njit(inline="always", fastmath=True)  # type: ignore[untyped-decorator]
def _compute_dot_product(left_vector: Array, right_vector: Array) -> float:
    dot_product = 0.0
    for index in range(len(left_vector)):
        dot_product += left_vector[index] * right_vector[index]
    return dot_product


@njit(cache=True, fastmath=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _build_energy_equations(analytic_signals: Array, sample_indices: Array, profiles: Array) -> tuple[Array, Array]:
    """Return the weighted normal equations that fit `profiles`, (components, samples), to the signals' energy."""
    components = analytic_signals.view(np.float32)
    power = np.zeros(components.shape[1], np.float32)
    for row in range(len(components)):
        for column in range(len(power)):
            power[column] += components[row, column] * components[row, column]
    energy = (power[2 * sample_indices] + power[2 * sample_indices + 1]).astype(np.float64)
    if energy.any():
        energy /= energy.max()
    weighted_profiles = profiles * (1 / (energy + 0.02))
    gram = np.empty((len(profiles), len(profiles)))
    right_hand_side = np.empty(len(profiles))
    for i in range(len(profiles)):
        right_hand_side[i] = _compute_dot_product(weighted_profiles[i], energy)
        for j in range(i + 1):
            gram[i, j] = gram[j, i] = _compute_dot_product(weighted_profiles[i], profiles[j])
        gram[i, i] += 1e-6 * gram[i, i] + 1e-9  # the smallest discs are nearly collinear
    return gram, right_hand_side


class CovarianceModel:
    """The parts of the model that depend only on a view's elements and sampling. It is fitted to each frame.

    Attributes:
        group_edges: The frequency indices, (groups + 1,), that delimit groups with a common covariance.
        group_phases: Each group's wavenumber times the array's radius, (groups,), in radians.
        phase_factors: The factors, (all elements, frequencies), that cancel each element's radial offset.
    """

    def __init__(self, view: ArrayView) -> None:
        assert view.array.circle is not None
        centre_mm, radius_mm = view.array.circle
        signals = view.signals
        frequency_mhz = signals.frequency_mhz[signals.frequency_mhz < 2 * signals.max_frequency_mhz]
        radial_offsets_mm = np.hypot(*(view.array.positions_mm[:, :2] - centre_mm).T) - radius_mm
        self.phase_factors = compute_delay_factors(-radial_offsets_mm / view.speed_m_s * 1e3, frequency_mhz)
        self._order = np.argsort(view.array.coordinates[view.used_elements])
        self._neighbourhoods = np.lib.stride_tricks.sliding_window_view(np.pad(self._order, 3, "reflect"), 7)

        group_count = int(np.log(len(frequency_mhz)) / np.log(_GROUP_FREQUENCY_RATIO))
        upper_edges = np.geomspace(1, len(frequency_mhz), group_count + 1).round().astype(int)
        self.group_edges = np.unique(np.r_[0, upper_edges])
        group_sizes = np.diff(self.group_edges)
        group_centres_mhz = np.add.reduceat(frequency_mhz, self.group_edges[:-1]) / group_sizes
        self.group_phases = np.maximum(2e3 * np.pi * group_centres_mhz / view.speed_m_s * radius_mm, 4)
        relative_centres = np.clip(group_centres_mhz / signals.max_frequency_mhz, _BAND_CENTRES[0], _BAND_CENTRES[-1])
        self._band_interpolation = np.maximum(1 - np.abs(np.log2(relative_centres[:, None] / _BAND_CENTRES)), 0)
        radii_per_us = view.speed_m_s / 1e3 / radius_mm
        self._bands = [_EnergyBand(signals, centre, radii_per_us) for centre in _BAND_CENTRES]

        offsets = _compute_path_offsets(signals, fft.next_fast_len(len(frequency_mhz)), radii_per_us)
        ramp = (_GATE_END_RADII - np.abs(offsets)) / (_GATE_END_RADII - _GATE_FLAT_RADII)
        self._time_gate = (np.sin(np.pi / 2 * ramp.clip(0, 1)) ** 2).astype(np.float32)
        element_count = len(self._order)
        taper = _build_element_taper(element_count, view.array.is_closed)
        sorted_elements = view.used_elements[self._order]
        self._tapered_phase_factors = self.phase_factors[sorted_elements] * taper[:, None].astype(np.float32)
        azimuths_rad = np.radians(view.array.coordinates[sorted_elements])
        self._design = _predict_angular_spectra(self.group_phases, azimuths_rad, taper)
        self._modes = np.arange(element_count // 2 + 1)
        # Modes m and -m are pooled. One frequency in five is independent, and smoothing pools about five groups.
        self._sample_counts = np.outer(group_sizes, np.where(2 * self._modes % element_count, 2, 1))
        identity = np.eye(len(group_sizes))
        self._knots = np.arange(0, len(identity), _GROUPS_PER_KNOT)
        self._knot_smoothing = ndimage.gaussian_filter1d(identity, _GROUP_SMOOTHING_SIGMA, 0, mode="nearest")[
            self._knots
        ]
        knot_positions = np.minimum(np.arange(len(identity)), self._knots[-1]) / _GROUPS_PER_KNOT
        self._knot_interpolation = np.maximum(1 - np.abs(knot_positions[:, None] - np.arange(len(self._knots))), 0)

    def estimate_gains(self, signals: Signals) -> Array:
        """Return the gain, (elements,), of each element that is much weaker than its neighbours, and otherwise 1."""
        norms = signals.compute_norms()
        local_medians = np.sort(norms[self._neighbourhoods])[:, 3]
        gains = np.empty(len(self._order), np.float32)
        gains[self._order] = norms[self._order] / np.maximum(local_medians, 1e-30)
        return np.where(gains < _WEAK_GAIN_THRESHOLD, np.maximum(gains, 0.1), 1)

    def fit_mixture_weights(self, signals: Signals, gains: Array) -> Array:
        """Return the variance fractions, (groups, components), of the discs, the waves and then the noise.

        The fit is iteratively reweighted NNLS: a periodogram's standard deviation is proportional to its mean.
        """
        prior_weights = self._fit_energy_profiles(signals)
        prior_precisions = 1 / (_PRIOR_STD + _PRIOR_RELATIVE_STD * prior_weights[self._knots]) ** 2
        measured_power = self._measure_angular_spectra(signals, gains)
        expected_power = (measured_power + np.matvec(self._design, prior_weights)) / 2
        for _ in range(_REWEIGHTING_COUNT):
            precisions = self._sample_counts / (expected_power + _SPECTRUM_FLOOR) ** 2
            weighted_design = self._design * precisions[..., None]
            # Batched small products: one large product would start BLAS threads, which compete with torch's.
            grams = (self._knot_smoothing @ (weighted_design.mT @ self._design).swapaxes(0, 1)).swapaxes(0, 1).copy()
            right_hand_sides = self._knot_smoothing @ np.vecmat(measured_power, weighted_design)
            np.einsum("gcc->gc", grams)[:] += prior_precisions
            right_hand_sides += prior_precisions * prior_weights[self._knots]
            knot_weights = solve_nnls_batch(grams + _SUM_TO_ONE_PENALTY, right_hand_sides + _SUM_TO_ONE_PENALTY)
            weights = self._knot_interpolation @ knot_weights
            expected_power = np.matvec(self._design, weights)
        return np.asarray(weights, np.float32)

    def _measure_angular_spectra(self, signals: Signals, gains: Array) -> Array:
        """Return the periodogram across the elements, (groups, modes), of the sample's time window, with mean 1."""
        frequency_count = self.group_edges[-1]
        aligned_spectra = signals.spectra[self._order, :frequency_count] * self._tapered_phase_factors
        aligned_spectra /= gains[self._order, None] * (np.abs(aligned_spectra.view(np.float32)).max() or 1)
        gated_signals = fft.ifft(aligned_spectra, len(self._time_gate), overwrite_x=True) * self._time_gate
        components = fft.fft2(gated_signals, overwrite_x=True).view(np.float32)[:, : 2 * frequency_count]
        power = np.add.reduceat(components**2, 2 * self.group_edges[:-1], axis=1).T.astype(float) + 1e-30
        power /= power.mean(axis=1, keepdims=True)
        return np.asarray(power[:, self._modes] + power[:, -self._modes]) / 2

    def _fit_energy_profiles(self, signals: Signals) -> Array:
        """Return the mixture weights, (groups, components), that fit the signals' energy over time. Waves get 0."""
        spectra = signals.spectra[:: ceil(len(signals.spectra) / _MAX_TRACE_COUNT)]
        grams, right_hand_sides = zip(*(band.build_normal_equations(spectra) for band in self._bands), strict=True)
        band_weights = solve_nnls_batch(np.array(grams), np.array(right_hand_sides))
        band_weights[:, -1] += 1e-9
        band_weights /= band_weights.sum(axis=1, keepdims=True)
        # A low band's noise above the limit is assigned to the discs that all bands show.
        pooled_discs = band_weights[:, :-1].sum(axis=0) + 1e-9
        excess_noise = np.maximum(band_weights[:_LOW_BAND_COUNT, -1] - _MAX_LOW_BAND_NOISE, 0)
        band_weights[:_LOW_BAND_COUNT] += np.outer(excess_noise, np.r_[pooled_discs / pooled_discs.sum(), -1])
        group_weights: Array = self._band_interpolation @ band_weights
        return np.insert(group_weights, [DISC_COUNT] * len(_WAVE_SLOWNESSES), 0, axis=1)


def _compute_path_offsets(signals: Signals, fft_length: int, radii_per_us: float) -> Array:
    """Return each sample's path length from the centre, in array radii, for an inverse FFT of `fft_length` points."""
    time_us = np.arange(fft_length) / fft_length / signals.frequency_mhz[1]
    is_recorded = time_us < signals.sample_count / signals.rate_mhz
    return np.where(is_recorded, (signals.delay_us + time_us) * radii_per_us - 1, np.inf)


def _build_element_taper(element_count: int, is_closed: bool) -> Array:
    """Return a window of unit norm, (elements,). An arc's ends are tapered against spectral leakage."""
    end_distances = np.minimum(np.arange(element_count), np.arange(element_count)[::-1]) + 0.5
    ramp = np.minimum(end_distances / (_ARC_TAPER_FRACTION * element_count), 1)
    taper = np.ones(element_count) if is_closed else np.sin(np.pi / 2 * ramp)
    return np.asarray(taper / np.linalg.norm(taper))


def _predict_angular_spectra(group_phases: Array, azimuths_rad: Array, taper: Array) -> Array:
    """Return each component's expected periodogram, (groups, modes, components), at the sorted `azimuths_rad`."""
    element_count = len(azimuths_rad)
    lags = np.arange(1, element_count)[:, None]
    first_indices = (_PAIR_QUANTILES * (element_count - lags)).astype(int)
    angles_rad = azimuths_rad[first_indices + lags] - azimuths_rad[first_indices]
    phase_indices = np.searchsorted(PHASES[:-1], group_phases[:, None, None] * 2 * np.sin(angles_rad / 2))
    discs = CORRELATIONS.T[phase_indices].mean(axis=2)
    waves = compute_wave_correlations(group_phases, angles_rad.ravel())
    waves = waves.reshape(*waves.shape[:2], *angles_rad.shape).mean(axis=3).mT
    # Lag 0 is 1 for every component, and the noise is 0 at every other lag.
    correlations = np.pad(np.concatenate([discs, waves], axis=2), ((0, 0), (1, 0), (0, 1)))
    lag_weights = 2 * np.correlate(taper, taper, "full")[element_count - 1 :]
    return np.asarray(np.maximum(1 + fft.rfft(correlations * lag_weights[:, None], axis=1).real, 0))


class _EnergyBand:
    """A log-Gaussian band-pass filter, and the energy profile over time of each mixture component."""

    def __init__(self, signals: Signals, relative_centre: float, radii_per_us: float) -> None:
        frequency_mhz = signals.frequency_mhz
        frequency_mhz = frequency_mhz[frequency_mhz < min(4 * relative_centre, 1.5) * signals.max_frequency_mhz]
        octaves = np.log2(np.maximum(frequency_mhz / signals.max_frequency_mhz / relative_centre, 1e-9))
        self._filter = np.exp(-2 * octaves**2).astype(np.complex64)
        self._fft_length = fft.next_fast_len(max(len(frequency_mhz), 256))
        offsets = _compute_path_offsets(signals, self._fft_length, radii_per_us)
        self._sample_indices = np.flatnonzero((offsets > -_DISC_RADII[-1]) & (offsets < _ENERGY_END_RADII))
        half_chords = np.sqrt(np.maximum(_DISC_RADII**2 - offsets[self._sample_indices, None] ** 2, 0))
        # Disc profiles have unit area. The noise has unit area over half the window, about a sample's extent.
        disc_profiles = half_chords / (np.pi / 2 * _DISC_RADII**2)
        noise_profile = np.full(len(half_chords), 1 / _DISC_RADII[-1])
        self._profiles = np.c_[disc_profiles, noise_profile].T.copy()

    def build_normal_equations(self, spectra: Array) -> tuple[Array, Array]:
        """Return the Gram matrix and the right-hand side for `spectra`, (elements, frequencies)."""
        frequency_count = len(self._filter)
        filtered = np.zeros((len(spectra), self._fft_length), np.complex64)
        np.multiply(spectra[:, :frequency_count], self._filter, out=filtered[:, :frequency_count])
        analytic_signals = fft.ifft(filtered, overwrite_x=True)
        gram, right_hand_side = _build_energy_equations(analytic_signals, self._sample_indices, self._profiles)
        return gram, right_hand_side
