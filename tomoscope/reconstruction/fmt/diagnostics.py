"""Detects a result that its readings contradict, and names the likely cause.

The residual alone does not suffice: a flexible method fits any readings, and noise without dye is never fitted. The
excitation does not depend on the dye or the method, so its misfit identifies wrong settings.
"""

from typing import NamedTuple

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.notes import Note
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements

# (phantom, animal). An animal's organs leave a larger misfit even with correct settings.
_MAX_RESIDUALS = (0.25, 0.5)  # relative to the norm of the Born ratios
_MAX_EXCITATION_MISFITS = (0.2, 0.4)  # standard deviation of log(measured / model)
_MIN_RESIDUAL_TO_NOISE = 2.0
_MIN_SWAP_RESIDUAL_TO_NOISE = 3.0  # a smaller one means that the channels only differ in their units


class FitStatistics(NamedTuple):
    residual: float  # relative to the norm of the readings
    residual_to_noise: float  # root mean square
    excitation_misfit: float  # standard deviation of log(measured / model)


def diagnose_fit(measurements: FmtMeasurements, statistics: FitStatistics) -> tuple[Note, ...]:
    """Return a "poor_fit" note if the residual or the excitation's misfit invalidates a result."""
    residual, residual_to_noise, excitation_misfit = statistics
    is_animal = measurements.body.is_animal
    has_large_residual = residual > _MAX_RESIDUALS[is_animal] and residual_to_noise > _MIN_RESIDUAL_TO_NOISE
    has_large_misfit = excitation_misfit > _MAX_EXCITATION_MISFITS[is_animal]
    has_inverted_ratio = measurements.has_relative_scale and residual_to_noise > _MIN_SWAP_RESIDUAL_TO_NOISE
    is_suspect = has_large_residual or has_large_misfit or has_inverted_ratio

    if is_suspect and _has_swapped_channels(measurements):
        cause = (
            "The fluorescence channel matches the model of the excitation better than the excitation channel does, "
            "so the channels are probably swapped: check their order, or the filter slots."
        )
    elif has_large_misfit:
        cause = (
            f"The excitation light differs from the model by a factor of {np.exp(excitation_misfit):.2f} (RMS), so a "
            f"setting is probably wrong: check {_list_settings(measurements)}."
        )
    elif has_large_residual:
        cause = (
            f"Check {_list_settings(measurements)}. If they are correct, the dye is probably distributed more widely "
            "than this method can represent."
        )
    else:
        return ()
    symptom = f"The image leaves {residual:.0%} of the signal unexplained. " if has_large_residual else ""
    return (Note(symptom + cause, "poor_fit"),)


def _has_swapped_channels(measurements: FmtMeasurements) -> bool:
    readings = measurements.readings
    if not (readings.fluorescence > 0).all():
        return False
    predicted = np.maximum(measurements.body.compute_excitation(readings.sources_mm, readings.detectors_mm), 1e-25)
    # Fluorescence that exceeds the excitation is already evidence of a swap.
    required_ratio = 0.9 if measurements.has_relative_scale else 0.25
    fluorescence_misfit = _compute_log_misfit(readings.fluorescence, predicted)
    return fluorescence_misfit < required_ratio * _compute_log_misfit(readings.excitation, predicted)


def _compute_log_misfit(measured: Array, predicted: Array) -> float:
    return float(np.log(measured / predicted).std())


def _list_settings(measurements: FmtMeasurements) -> str:
    sample = measurements.sample
    if sample.shape == "cylinder":
        shape = f"diameter_mm ({sample.diameter_mm:g}), height_mm ({sample.height_mm:g})"
    else:
        shape = "shape and pose"
    return (
        f"the sample's {shape} and optics, then the geometry (pixel_mm, axis_column, reversed_stage) "
        "and the order of the angles and channels"
    )
