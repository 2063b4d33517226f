"""Respiratory self-gating: selects, from the signals alone, the pulses at which the animal was at rest.

An anaesthetised mouse rests at end-expiration for most of each breath, so that phase is the densest cluster of
pulses. The cluster is found among all wavelengths together, which gives each wavelength the same phase.
"""

from collections.abc import Sequence

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.pat.detector_array import select_element_indices
from tomoscope.pat.signals import Signals

_ELEMENT_COUNT = 32
_BAND_FRACTIONS = (0.01, 0.35)  # of the Nyquist frequency: 0.2 to 7 MHz at 40 MHz
_MAX_FREQUENCY_COUNT = 512
_CLUSTER_FRACTION = 1 / 3  # of the pulses; the resting phase is assumed to hold at least this many
_COMMON_PHASE_WEIGHT = 2.0  # a phase that every wavelength has scores higher than a denser one absent from some
_MAX_DISTANCE_RATIO = 6.0  # of a selected pulse's squared distance from its anchor, to that which noise explains
_ROUNDING_TOLERANCE = 1e-6  # on squared distances between unit vectors in float32


def compute_features(traces: Array, geometry: ArrayGeometry) -> Array:
    """Return the in-band spectra of a subset of `traces`, (elements, samples), as float32 (2, features).

    The two rows come from different frequencies, so their noise is independent.
    """
    subset = traces[select_element_indices(len(traces), min(_ELEMENT_COUNT, len(traces)))]
    subset = np.where(np.isfinite(subset).all(axis=1, keepdims=True), subset, 0)
    spectra = Signals.from_traces(subset, geometry.sampling_rate_mhz, geometry.delay_us, np.inf).spectra
    start, stop = (1 + int(fraction * spectra.shape[1]) for fraction in _BAND_FRACTIONS)
    band = spectra[:, start : min(stop, start + _MAX_FREQUENCY_COUNT)]
    pair_count = band.shape[1] // 2
    return np.stack([band[:, parity : 2 * pair_count : 2].ravel() for parity in (0, 1)]).view(np.float32)


def select_resting_pulses(features: Array, groups: Sequence[Array]) -> list[Array]:
    """Return the sorted indices of the pulses to average, for each wavelength's group of indices.

    `features` is (pulses, 2, features), and is normalised in place. Each group's anchor is its pulse that is most
    similar to the resting cluster.
    """
    powers = np.maximum(np.vecdot(features, features).sum(axis=1, dtype=float), np.finfo(np.float32).tiny)
    features /= np.sqrt(powers)[:, None, None].astype(np.float32)
    ranking_gram, validation_gram = (half @ half.T for half in features.transpose(1, 0, 2))
    correlations = ranking_gram + validation_gram
    np.fill_diagonal(correlations, -np.inf)
    resting_scores = _score_resting_phase(correlations, groups)
    noise_distances = _estimate_noise_distances(correlations, powers, groups)

    selections = []
    for group, noise_distance in zip(groups, noise_distances, strict=True):
        anchor = group[resting_scores[group].argmax()]
        max_distance = _MAX_DISTANCE_RATIO * noise_distance + _ROUNDING_TOLERANCE
        candidates = group[2 - 2 * correlations[anchor, group] <= max_distance]
        distances = ranking_gram.diagonal()[candidates] - 2 * ranking_gram[anchor, candidates]
        candidates = candidates[np.argsort(distances)]
        selected_count = _cross_validate_count(validation_gram, anchor, candidates)
        selections.append(np.sort(np.r_[anchor, candidates[:selected_count]]))
    return selections


def _score_resting_phase(correlations: Array, groups: Sequence[Array]) -> Array:
    """Return each pulse's correlation with the densest phase that every group has. The diagonal is -inf."""
    neighbour_count = max(round(_CLUSTER_FRACTION * len(correlations)), 1)
    densities = np.sort(correlations, axis=1)[:, -neighbour_count:].mean(axis=1)
    max_correlations = np.array([correlations[:, group].max(axis=1) for group in groups])  # (groups, pulses)
    min_group_correlations = np.ma.masked_invalid(max_correlations).min(axis=0)
    centre_index = (densities + _COMMON_PHASE_WEIGHT * min_group_correlations).argmax()
    cluster = [centre_index, *(group[correlations[centre_index, group].argmax()] for group in groups)]
    return np.asarray(np.ma.masked_invalid(correlations[:, cluster]).mean(axis=1))


def _estimate_noise_distances(correlations: Array, powers: Array, groups: Sequence[Array]) -> list[float]:
    """Return each group's squared distance between normalised pulses of one phase.

    A group may have no two pulses of one phase, so the closest pair of any group sets the level. Electronic noise is
    constant and physiological variation is proportional to the signal: the larger of the two scalings applies.
    """
    group_powers = np.array([np.median(powers[group]) for group in groups])
    min_distances = np.array([max(2 - 2 * float(correlations[np.ix_(group, group)].max()), 0) for group in groups])
    return [float(max(min_distances.min(), (min_distances * group_powers).min() / power)) for power in group_powers]


def _cross_validate_count(gram: Array, anchor: int, candidates: Array) -> int:
    """Return the number k of leading `candidates` whose mean best predicts the held-out `anchor`.

    The squared prediction error is motion bias^2 + noise variance / k + a constant, so its minimum is also that of
    the average's mean squared error.
    """
    if not len(candidates):
        return 0
    counts = np.arange(1, len(candidates) + 1)
    block_sums = gram[np.ix_(candidates, candidates)].cumsum(axis=0, dtype=float).cumsum(axis=1).diagonal()
    errors = block_sums / counts**2 - 2 * gram[anchor, candidates].cumsum(dtype=float) / counts
    return int(counts[errors <= errors.min() + _ROUNDING_TOLERANCE][-1])
