"""The outline of a body in water, as the outermost closed edge of a back-projection."""

import numpy as np
from scipy import ndimage

from tomoscope.core.arrays import Array

_RAY_COUNT = 180
_RADIAL_STEP = 0.5  # in pixels
_MAX_RADIAL_JUMP = 10  # radial steps between adjacent rays
_JUMP_PENALTY = 0.03  # times the jump to the power of 1.5; a saturated edge scores 1
_OUTER_EDGE_PENALTY = 0.7
_OUTER_EDGE_GAP = 8  # radial steps
_MIN_RADIUS = 8  # in pixels


def trace_outline(image: Array) -> tuple[Array, float]:
    """Return the mask inside the outline of `image`, (y, x), and the fraction of the outline that lies on an edge.

    The outline is the star-shaped curve that maximises the inward gradient, with a penalty for edges outside it.
    """
    smoothed_image = ndimage.gaussian_filter(image, 0.7)
    gradients = np.array(np.gradient(smoothed_image))
    magnitude = np.hypot(*gradients)
    if not magnitude.any():
        return np.zeros(image.shape, bool), 0.0
    centre = np.array(ndimage.center_of_mass(magnitude >= np.percentile(magnitude, 85)))
    azimuths_rad = np.linspace(-np.pi, np.pi, _RAY_COUNT, endpoint=False)
    directions = np.stack([np.sin(azimuths_rad), np.cos(azimuths_rad)])
    radii = np.arange(_MIN_RADIUS, 0.6 * len(image), _RADIAL_STEP)
    points = centre[:, None, None] + directions[..., None] * radii
    y_gradient, x_gradient = (ndimage.map_coordinates(gradient, points, order=1) for gradient in gradients)
    inward_gradients = np.maximum(-(y_gradient * directions[0, :, None] + x_gradient * directions[1, :, None]), 0)

    # Edges saturate at a few times the water's clutter, so that skin and a bright organ under it have equal weight.
    saturation_level = max(
        4 * np.percentile(magnitude, 30), 0.2 * np.median(inward_gradients.max(axis=1)), 1e-6 * magnitude.max()
    )
    edges = inward_gradients**2 / (inward_gradients**2 + saturation_level**2)
    outer_edges = np.maximum.accumulate(edges[:, ::-1], axis=1)[:, ::-1]
    outer_edges = np.pad(outer_edges[:, _OUTER_EDGE_GAP:], ((0, 0), (0, _OUTER_EDGE_GAP)))
    path = _find_closed_path(edges - _OUTER_EDGE_PENALTY * outer_edges)

    y_offsets, x_offsets = np.indices(image.shape) - centre[:, None, None]
    outline_radii = ndimage.gaussian_filter1d(radii[path], 1, mode="wrap")
    max_radii = np.interp(np.arctan2(y_offsets, x_offsets), azimuths_rad, outline_radii, period=2 * np.pi)
    return np.hypot(y_offsets, x_offsets) <= max_radii, float(np.mean(edges[np.arange(_RAY_COUNT), path] > 0.5))


def _find_closed_path(scores: Array) -> Array:
    """Return the radial index on each ray that maximises the total of `scores`, (rays, radii), less jump penalties.

    The Viterbi search covers 720 degrees, and the central 360 are returned, so that the path is closed.
    """
    ray_count, radius_count = scores.shape
    jumps = np.arange(-_MAX_RADIAL_JUMP, _MAX_RADIAL_JUMP + 1)
    predecessors = np.clip(np.arange(radius_count)[:, None] + jumps, 0, radius_count - 1)
    penalties = _JUMP_PENALTY * np.abs(jumps) ** 1.5
    cumulative_scores = np.zeros((2 * ray_count + 1, radius_count))
    for step in range(2 * ray_count):
        cumulative_scores[step + 1] = scores[step % ray_count] + (
            cumulative_scores[step][predecessors] - penalties
        ).max(axis=1)
    path = np.empty(2 * ray_count, int)
    index = cumulative_scores[-1].argmax()
    for step in reversed(range(2 * ray_count)):
        path[step] = index
        index = predecessors[index, (cumulative_scores[step][predecessors[index]] - penalties).argmax()]
    return np.roll(path[ray_count // 2 :][:ray_count], ray_count // 2)
