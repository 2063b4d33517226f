"""Removes the cross-talk between the channels of several dyes, in the Born ratios.

Channel i measures the sum over dyes j of M[i, j] W_i x_j, where W_i is the forward operator at that channel's optics
and x_j the dye's distribution. With equal optics, inverting the mixing matrix M gives each W_j x_j. Otherwise the
difference (W_i - W_j) x_j is estimated from a linear reconstruction of x_j, and subtracted first.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.fmt.forward.body import MIN_FLUENCE, Body
from tomoscope.fmt.inverse.classical import solve_l2
from tomoscope.fmt.inverse.operator import get_operator
from tomoscope.fmt.inverse.problem import InverseProblem
from tomoscope.fmt.readings import Readings


def remove_crosstalk(channels: Sequence[Readings], bodies: Sequence[Body], mixing_matrix: Array) -> list[Readings]:
    """Return each dye's readings, for the source-detector pairs that every channel has.

    `channels` and `bodies` have one entry for each dye, and `mixing_matrix` is (channels, dyes).
    """
    channels = _select_common_pairs(channels)
    ratios = np.array([channel.fluorescence / channel.excitation for channel in channels])
    first_estimates = np.linalg.solve(mixing_matrix, ratios)
    for dye_index, (channel, body) in enumerate(zip(channels, bodies, strict=True)):
        if any(other_body != body for other_body in bodies):
            predicted = _predict_ratios(_replace_ratios(channel, first_estimates[dye_index]), body, bodies)
            ratios -= mixing_matrix[:, [dye_index]] * (predicted - predicted[dye_index])
    separated_ratios = np.linalg.solve(mixing_matrix, ratios)
    return [_replace_ratios(*pair) for pair in zip(channels, separated_ratios, strict=True)]


def _replace_ratios(readings: Readings, ratios: Array) -> Readings:
    return replace(readings, fluorescence=ratios * readings.excitation)


def _select_common_pairs(channels: Sequence[Readings]) -> list[Readings]:
    """Drop the pairs that saturation or darkness removed from any channel. `Readings` are sorted by pair."""
    pairs = [np.c_[channel.sources_mm, channel.detectors_mm] for channel in channels]
    pair_indices = np.unique(np.concatenate(pairs), axis=0, return_inverse=True)[1]
    channel_indices = np.split(pair_indices, np.cumsum([len(channel) for channel in channels[:-1]]))
    common_indices = reduce(np.intersect1d, channel_indices)
    if not len(common_indices):
        raise InputError("The dyes have no usable reading in common, so their cross-talk cannot be removed.")
    return [
        channel[np.isin(indices, common_indices)] for channel, indices in zip(channels, channel_indices, strict=True)
    ]


def _predict_ratios(readings: Readings, channel_body: Body, bodies: Sequence[Body]) -> Array:
    """Reconstruct `readings` in `channel_body`, and return the image's (bodies, pairs) Born ratios in `bodies`."""
    pairs_mm = readings.sources_mm, readings.detectors_mm
    operator = get_operator(channel_body, *pairs_mm)
    amounts_mm2 = solve_l2(InverseProblem.from_readings(operator, readings.excitation, readings.fluorescence))
    yield_per_mm = amounts_mm2 / operator.grid.step_mm**3
    return np.array(
        [
            body.compute_fluorescence(*pairs_mm, operator.grid, yield_per_mm)
            / np.maximum(body.compute_excitation(*pairs_mm), MIN_FLUENCE)
            for body in bodies
        ]
    )
