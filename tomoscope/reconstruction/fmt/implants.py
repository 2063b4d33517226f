"""Decides whether an animal's dye is in a few implants, which the compact fit locates best, or in its tissues."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import maximum_filter

from tomoscope.core.arrays import Array
from tomoscope.reconstruction.fmt.compact_targets import TargetEstimate
from tomoscope.reconstruction.fmt.distributed import AnimalEstimate
from tomoscope.reconstruction.fmt.results import is_measured_height

_MAX_IMPLANT_COUNT = 3
_IMPLANT_RADIUS_MM = 5.5
_MAX_HEIGHT_SPREAD_MM = 3.0  # of sources that count as one height
_MAX_BACKGROUND_ENERGY_FRACTION = 0.35  # of the squared yield, away from the implants
_MIN_DYE_FRACTION = 0.2


def may_have_implants(estimate: AnimalEstimate) -> bool:
    """Return whether a scan at one laser height has its dye near a few maxima, which justifies a compact fit."""
    problem, image = estimate.problem, _get_measured_image(estimate)
    if np.ptp(problem.measurements.readings.sources_mm[:, 2]) > _MAX_HEIGHT_SPREAD_MM:
        return False
    peaks = np.where(image == maximum_filter(image, 3), image, 0)
    peaks_mm = problem.grid.compute_points().reshape(-1, 3)[np.argsort(peaks, axis=None)[-_MAX_IMPLANT_COUNT:]]
    return _is_concentrated(estimate, list(peaks_mm))


def has_implants(estimate: AnimalEstimate, compact: TargetEstimate) -> bool:
    """Return whether the compact fit needs only one spot for each of a few targets, which hold much of the dye.

    An organ is larger than a spot, so its fit needs further spots, or leaves most of its dye to the background.
    """
    if not 0 < len(compact.targets) == len(compact.spots) <= _MAX_IMPLANT_COUNT:
        return False
    centres_mm = [np.array(target.centre_xyz_mm) for target in compact.targets]
    total_mm2 = _get_measured_image(estimate).sum() * estimate.problem.grid.step_mm**3
    return bool(
        sum(target.amount_mm2 for target in compact.targets) > _MIN_DYE_FRACTION * total_mm2
        and _is_concentrated(estimate, centres_mm)
    )


def _is_concentrated(estimate: AnimalEstimate, centres_mm: Sequence[Array]) -> bool:
    energy = _get_measured_image(estimate) ** 2
    offsets_mm = estimate.problem.grid.compute_points()[..., None, :] - np.array(centres_mm)
    is_background = np.linalg.norm(offsets_mm, axis=-1).min(-1) >= _IMPLANT_RADIUS_MM
    return bool(energy[is_background].sum() < _MAX_BACKGROUND_ENERGY_FRACTION * energy.sum())


def _get_measured_image(estimate: AnimalEstimate) -> Array:
    is_measured = is_measured_height(estimate.problem.measurements, estimate.problem.grid.compute_axes()[0])
    return np.asarray(estimate.image.cpu().numpy().astype(float) * is_measured[:, None, None])
