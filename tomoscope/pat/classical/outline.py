"""The two-speed model: an elliptical body with its own sound speed, fitted to the image."""

from dataclasses import replace

import numpy as np
from scipy import ndimage, optimize

from tomoscope.core.arrays import Array
from tomoscope.pat.classical.autofocus import (
    FINE_ELEMENT_COUNT,
    MIN_DENSE_ELEMENT_COUNT,
    SPEED_STEP_M_S,
    FocusMetric,
    HalfArrayImager,
    build_antialiased_metric,
    interpolate_peak,
)
from tomoscope.pat.projector import PixelGrid, SoundSpeedEllipse
from tomoscope.pat.view import ArrayView

_SLOWNESS_EXCESSES = np.arange(-0.09, 0.05, 0.005)  # trial values of bath speed / body speed - 1
_TISSUE_EXCESSES = -0.015 * np.arange(6)  # 0, then soft tissue, which is up to 7% faster than water
_MIN_TWO_SPEED_SCORE_RATIO = 1.2  # over the best single speed; the extra parameters alone give up to about 1.1
_MIN_TWO_SPEED_SCORE = 0.03
_MIN_BODY_FIELD_FRACTION = 0.35  # the mean diameter; a smaller outline is an absorber, and its speed is undetermined
_NOMINAL_BATH_SCORE_RATIO = 0.9  # of the best score; the two speeds trade off, so the nominal bath speed is preferred
# The median distance of the edges from the ellipse, relative to its size. With limbs in the slice it is about 0.06,
# and the ellipse, and with it the speeds, can change greatly between nearly equal frames.
_MAX_RESIDUAL = 0.1
_MAX_DETECTION_RESIDUAL = 0.05
_OUTLINE_BANDS = ((0.12, 1.0),)  # as fractions of the highest frequency
CHANNEL_COUNT = 2 * len(_OUTLINE_BANDS)
_OUTLINE_PIXEL_COUNT = 160
_RAY_COUNT = 96


def find_outline(
    view: ArrayView, grid: PixelGrid, body_m_s: float | None = None, max_residual: float = _MAX_RESIDUAL
) -> SoundSpeedEllipse | None:
    """Fit an ellipse to the outermost strong edges of the image, or return None if they form none.

    If `body_m_s` is set, the image is refocused with the first ellipse and fitted again.
    """
    view = view.fill_missing_elements()  # a sparse view's streaks would be detected as edges
    imager = HalfArrayImager(view, grid, _OUTLINE_BANDS, 2 * FINE_ELEMENT_COUNT, _OUTLINE_PIXEL_COUNT)
    body = _fit_ellipse(imager(view.speed_m_s)[0], imager.grid, max_residual)
    if body is None or body_m_s is None:
        return body
    excess = view.speed_m_s / body_m_s - 1
    refocused_images = imager(view.speed_m_s, replace(body, excess_slowness=excess))[0]
    return replace(_fit_ellipse(refocused_images, imager.grid, max_residual) or body, excess_slowness=excess)


def _fit_ellipse(half_images: Array, grid: PixelGrid, max_residual: float) -> SoundSpeedEllipse | None:
    """Robust (Cauchy) fit to the last strong envelope peak along radial rays. `half_images` is complex (2, y, x)."""
    envelope = ndimage.gaussian_filter(np.hypot(*np.abs(half_images)), 1)
    if not np.ptp(envelope):
        return None
    centroid = np.array(ndimage.center_of_mass(envelope > np.percentile(envelope, 90)))
    azimuths_rad = np.linspace(0, 2 * np.pi, _RAY_COUNT, endpoint=False)
    radii = np.arange(0, 0.6 * grid.pixels, 0.5)
    directions = np.stack([np.sin(azimuths_rad), np.cos(azimuths_rad)])
    profiles = ndimage.map_coordinates(envelope, centroid[:, None, None] + directions[..., None] * radii, order=1)
    background = np.percentile(envelope, 25)
    is_strong = profiles - background > 0.4 * (profiles.max(axis=1, keepdims=True) - background)
    is_peak = is_strong & (profiles == ndimage.maximum_filter1d(profiles, 7))
    edge_radii = radii[-1 - is_peak[:, ::-1].argmax(axis=1)]
    y_mm, x_mm = (centroid[:, None] + directions * edge_radii - (grid.pixels - 1) / 2) * grid.spacing_mm

    def compute_residuals_mm(ellipse: Array) -> Array:
        centre_x, centre_y, first_semi_axis, second_semi_axis, angle_rad = ellipse
        points = (x_mm - centre_x + 1j * (y_mm - centre_y)) * np.exp(-1j * angle_rad)
        relative_radii = np.hypot(points.real / first_semi_axis, points.imag / second_semi_axis)
        return np.asarray(np.abs(points) * (1 - 1 / relative_radii))

    radius_mm = np.median(edge_radii) * grid.spacing_mm
    if radius_mm < grid.spacing_mm:  # a point source
        return None
    initial_ellipse = [x_mm.mean(), y_mm.mean(), 1.05 * radius_mm, 0.95 * radius_mm, 0]
    fit = optimize.least_squares(compute_residuals_mm, initial_ellipse, loss="cauchy", f_scale=0.02 * grid.field_mm)
    centre_x_mm, centre_y_mm, first_semi_axis_mm, second_semi_axis_mm, angle_rad = map(float, fit.x)
    semi_axes_mm = (first_semi_axis_mm, second_semi_axis_mm)
    is_poor_fit = np.median(np.abs(fit.fun)) > max_residual * radius_mm
    if is_poor_fit or min(semi_axes_mm) <= 0 or max(semi_axes_mm) >= grid.field_mm:
        return None
    centre_mm = (centre_x_mm + grid.centre_mm[0], centre_y_mm + grid.centre_mm[1])
    return SoundSpeedEllipse(centre_mm, semi_axes_mm, float(np.degrees(angle_rad)))


def _compute_body_fraction(view: ArrayView, body: SoundSpeedEllipse) -> float:
    """Return the fraction of a typical path that lies in `body`.

    A bath speed of `view.speed_m_s * (1 + fraction * excess_slowness)` leaves that path's travel time unchanged.
    """
    distance_mm = np.hypot(*(view.positions_mm[:, :2] - body.centre_mm).T).mean()
    return 0.8 * float(np.mean(body.semi_axes_mm) / distance_mm)


def detect_two_speeds(view: ArrayView, grid: PixelGrid, nominal_bath_m_s: float) -> tuple[float, float] | None:
    """Return the (bath, body) speeds in m/s if they focus clearly better than one speed, else None.

    `view.speed_m_s` must be the best single speed, from opposite elements. The search is much coarser than that of
    `find_two_speeds`, and covers only bodies that are faster than the bath.
    """
    if len(view.used_elements) < MIN_DENSE_ELEMENT_COUNT:
        return None
    view = view.fill_missing_elements()
    body = find_outline(view, grid, max_residual=_MAX_DETECTION_RESIDUAL)
    if body is None or sum(body.semi_axes_mm) < _MIN_BODY_FIELD_FRACTION * grid.field_mm:
        return None
    metric = build_antialiased_metric(view, grid)
    body_fraction = _compute_body_fraction(view, body)

    def search_bath_speed(excess: float, step_count: int) -> tuple[float, float]:
        """Return the best score, and its bath speed, within `step_count` steps of the expected speed."""
        offsets_m_s = SPEED_STEP_M_S * np.arange(-step_count, step_count + 1)
        trials_m_s = view.speed_m_s * (1 + body_fraction * excess) + offsets_m_s
        scores = [metric(speed_m_s, replace(body, excess_slowness=excess)) for speed_m_s in trials_m_s]
        return max(scores), interpolate_peak(trials_m_s, scores)

    scores = [search_bath_speed(excess, 1 if excess else 2)[0] for excess in _TISSUE_EXCESSES]
    # A maximum at the boundary of the search range is rejected.
    if max(scores) <= max(_MIN_TWO_SPEED_SCORE_RATIO * scores[0], _MIN_TWO_SPEED_SCORE, scores[-1]):
        return None
    excess = interpolate_peak(_TISSUE_EXCESSES, scores)
    best_score, bath_m_s = search_bath_speed(excess, 2)
    bath_m_s = round(bath_m_s, 1)
    # The excess that compensates for the nominal bath speed.
    excesses = excess + (nominal_bath_m_s - bath_m_s) / (view.speed_m_s * body_fraction) + 0.006 * np.arange(-2, 3)
    scores = [metric(nominal_bath_m_s, replace(body, excess_slowness=trial)) for trial in excesses]
    if max(scores) >= _NOMINAL_BATH_SCORE_RATIO * best_score:
        bath_m_s, excess = nominal_bath_m_s, interpolate_peak(excesses, scores)
    return bath_m_s, float(round(bath_m_s / (1 + excess)))


def find_two_speeds(
    view: ArrayView, grid: PixelGrid, known_body_m_s: float | None, is_bath_known: bool
) -> tuple[float, float] | None:
    """Return the (bath, body) speeds in m/s by coordinate search on the focus metric, or None without an outline.

    `view.speed_m_s` is the bath's speed if `is_bath_known`, and otherwise the best single speed.
    """
    if is_bath_known and known_body_m_s is not None:
        return view.speed_m_s, known_body_m_s
    metric = FocusMetric(view, grid, FINE_ELEMENT_COUNT)
    bath_m_s, body_m_s = view.speed_m_s, known_body_m_s
    for _ in range(2):  # the second iteration uses the outline of a better focused image
        body = find_outline(replace(view, speed_m_s=bath_m_s), grid, body_m_s)
        if body is None:
            return None
        body_fraction = 0.0 if is_bath_known else _compute_body_fraction(view, body)
        body_m_s = known_body_m_s
        if body_m_s is None:
            offsets_m_s = np.zeros(1) if is_bath_known else SPEED_STEP_M_S * np.arange(-1, 2)
            bath_trials_m_s = view.speed_m_s * (1 + body_fraction * _SLOWNESS_EXCESSES[:, None]) + offsets_m_s
            scores = [
                max(metric(speed_m_s, replace(body, excess_slowness=excess)) for speed_m_s in speeds_m_s)
                for excess, speeds_m_s in zip(_SLOWNESS_EXCESSES, bath_trials_m_s, strict=True)
            ]
            best_excess = interpolate_peak(_SLOWNESS_EXCESSES, scores)
            body_m_s = round(view.speed_m_s * (1 + body_fraction * best_excess) / (1 + best_excess), 1)
        if not is_bath_known:
            expected_m_s = (1 - body_fraction) / (1 / view.speed_m_s - body_fraction / body_m_s)
            trials_m_s = expected_m_s + SPEED_STEP_M_S / 2 * np.arange(-8, 9)
            scores = [
                metric(speed_m_s, replace(body, excess_slowness=speed_m_s / body_m_s - 1)) for speed_m_s in trials_m_s
            ]
            bath_m_s = round(interpolate_peak(trials_m_s, scores), 1)
    return None if body_m_s is None else (bath_m_s, body_m_s)
