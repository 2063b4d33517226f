"""The camera geometry: the rotation axis, the pixel size and the laser spot."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.optimize import approx_fprime, least_squares

from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.calibration.statistics import compute_rms
from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import Axis, Spot
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.readings import Readings

_AXIS_FIELDS = ("pixel_mm", "axis_column", "base_row", "tilt_deg")
_LEFT_EDGE, _TOP_EDGE, _RIGHT_EDGE = -1, 0, 1
_MAX_SCALE_ERROR = 0.1
_MIN_BACKLIGHT_COUNTS = 50
_MIN_READINGS_PER_VIEW = 20
_DIFFERENCE_STEP_MM = 0.05  # the diffusion model is tabulated, so a smaller step would differentiate its rounding
_NO_OUTLINE_MESSAGE = (
    "The phantom's outline is not in the image: check the back-light, and that the phantom is on the stage."
)


def fit_axis(
    silhouettes: Sequence[Array], angles_deg: Sequence[float], phantom: Cylinder, nominal_geometry: CameraGeometry
) -> FitReport[Axis]:
    """Fit the axis and the pixel size to a cylinder's outline, by robust (soft L1) least squares.

    `silhouettes` are flat-fielded, back-lit (rows, columns) images at `angles_deg`, over a full turn. The cylinder's
    own offset and tilt rotate with the stage, and are fitted as nuisance parameters. The residual is the RMS distance
    from the outline to the model, in mm.
    """
    outlines = [_extract_outline(image, nominal_geometry) for image in silhouettes]
    rows, columns, edges = np.concatenate(outlines).T
    point_angles_deg = np.repeat(angles_deg, [len(outline) for outline in outlines])
    rotation_basis = np.c_[np.cos(np.radians(point_angles_deg)), np.sin(np.radians(point_angles_deg))]

    def compute_residuals_mm(parameters: Array) -> Array:
        """`parameters` are the `_AXIS_FIELDS`, then the phantom's offset (2) and its tilt (2)."""
        geometry = nominal_geometry.model_copy(update=dict(zip(_AXIS_FIELDS, parameters, strict=False)))
        lateral_mm, height_mm = geometry.convert_to_millimetres(rows, columns)
        offset_mm, tilt = rotation_basis @ parameters[4:6], rotation_basis @ parameters[6:]
        side_residuals = lateral_mm - offset_mm - tilt * height_mm - edges * phantom.radius_mm
        top_residuals = height_mm + tilt * lateral_mm - phantom.height_mm
        return np.asarray(np.where(edges == _TOP_EDGE, top_residuals, side_residuals))

    initial_parameters = np.r_[[getattr(nominal_geometry, name) for name in _AXIS_FIELDS], np.zeros(4)]
    coarse_parameters = least_squares(compute_residuals_mm, initial_parameters, x_scale="jac").x
    parameters = least_squares(
        compute_residuals_mm, coarse_parameters, x_scale="jac", loss="soft_l1", f_scale=nominal_geometry.pixel_mm
    ).x
    residuals_mm = compute_residuals_mm(parameters)
    axis_values = np.r_[abs(parameters[0]), parameters[1:4]].round(6)
    fit = Axis(residual=compute_rms(residuals_mm), **dict(zip(_AXIS_FIELDS, axis_values, strict=True)))

    scale_error, shift_mm = fit.pixel_mm / nominal_geometry.pixel_mm - 1, compute_axis_shift_mm(fit, nominal_geometry)
    summary_lines = (
        f"The axis is {shift_mm:+.3f} mm from the profile's, and is tilted by {fit.tilt_deg:+.2f}°.",
        f"A pixel is {fit.pixel_mm:.5f} mm, {scale_error:+.2%} from the profile's.",
        f"The phantom was {np.hypot(*parameters[4:6]):.2f} mm off the axis.",
    )
    series = tuple(
        PlotSeries(label, point_angles_deg[edges == edge][::4], residuals_mm[edges == edge][::4])
        for label, edge in (("Left", _LEFT_EDGE), ("Top", _TOP_EDGE), ("Right", _RIGHT_EDGE))
    )
    problem = None
    if abs(scale_error) > _MAX_SCALE_ERROR:
        problem = (
            f"The outline is {phantom.diameter_mm / (1 + scale_error):.1f} mm wide by the profile's pixel_mm, but the "
            f"phantom's diameter_mm is {phantom.diameter_mm:g}: check both."
        )
    plot = Plot("Outline against the fitted cylinder", "Stage angle (°)", "Residual (mm)", series)
    return FitReport(fit, summary_lines, (plot,), problem)


def compute_axis_shift_mm(fit: Axis, geometry: CameraGeometry) -> float:
    """Return the signed lateral distance from the axis of `geometry` to the fitted one, at the laser's height."""
    fitted_geometry = geometry.model_copy(update={name: getattr(fit, name) for name in _AXIS_FIELDS})
    axis_pixel = fitted_geometry.convert_to_pixels(np.zeros(1), np.array([geometry.source_height_mm]))
    lateral_mm, _ = geometry.convert_to_millimetres(*axis_pixel)
    return float(lateral_mm[0])


def _extract_outline(image: Array, nominal: CameraGeometry) -> Array:
    """Return (points, 3): the row, column and edge label of sub-pixel points on the largest shadow's outline."""
    image = image[: max(round(nominal.base_row - 2 / nominal.pixel_mm), 1)]  # exclude the stage, with a 2 mm margin
    backlight_level = np.quantile(image[::4, ::4], 0.97)
    labels, label_count = ndimage.label(ndimage.grey_opening(image < backlight_level / 2, 3))
    if backlight_level < _MIN_BACKLIGHT_COUNTS or not label_count:
        raise FitError(_NO_OUTLINE_MESSAGE)
    largest_index = np.bincount(labels.ravel())[1:].argmax()
    rows, columns = ndimage.find_objects(labels)[largest_index]
    border_distance = min(rows.start, columns.start, image.shape[1] - columns.stop)
    if border_distance < 6 or rows.stop - rows.start < 12:
        raise FitError(_NO_OUTLINE_MESSAGE)
    shadow = labels == largest_index + 1
    side_rows, top_columns = _trim_corners(rows), _trim_corners(columns)
    left_columns = _locate_edges(image[side_rows], shadow[side_rows])
    right_columns = image.shape[1] - 1 - _locate_edges(image[side_rows, ::-1], shadow[side_rows, ::-1])
    top_rows = _locate_edges(image.T[top_columns], shadow.T[top_columns])
    edges = (
        (side_rows, left_columns, _LEFT_EDGE),
        (side_rows, right_columns, _RIGHT_EDGE),
        (top_rows, top_columns, _TOP_EDGE),
    )
    return np.concatenate([np.stack(np.broadcast_arrays(*edge), 1) for edge in edges])


def _trim_corners(span: slice) -> Array:
    """Return the indices of `span` without an eighth at each end."""
    margin = (span.stop - span.start) // 8
    return np.arange(span.start + margin, span.stop - margin)


def _locate_edges(profiles: Array, shadow: Array) -> Array:
    """Return the sub-pixel index at which each of the (lines, pixels) `profiles` enters the boolean `shadow`.

    Partial-area method: the normalised intensity, summed over a window across the edge, is its illuminated length.
    """
    first_shadow_index = shadow.argmax(1)
    window_indices = np.clip(first_shadow_index[:, None] + np.arange(-6, 6), 0, profiles.shape[1] - 1)
    window = np.take_along_axis(profiles, window_indices, 1)
    bright_level, dark_level = (
        ndimage.uniform_filter1d(np.median(window_end, 1), 15) for window_end in (window[:, :3], window[:, -3:])
    )
    illuminated_fraction = (window[:, 3:-3] - dark_level[:, None]) / np.maximum(bright_level - dark_level, 1)[:, None]
    edge_indices: Array = first_shadow_index - 3.5 + illuminated_fraction.clip(-0.3, 1.3).sum(1)
    return edge_indices


def fit_spot(
    views: Sequence[Readings], azimuths_rad: Sequence[float], rod: Cylinder, nominal: CameraGeometry
) -> FitReport[Spot]:
    """Fit the laser's offset and height (mm) to the light transmitted by a thin rod, by least squares on its logarithm.

    Each view is fitted separately, and the mean over a full turn cancels the rod's offset from the axis. The rod's
    optical properties change the width of the pattern but not its position, so they need only be approximate. The
    residual is the RMS deviation from the diffusion model, in percent.
    """
    views = [_select_central_readings(view, azimuth, rod) for view, azimuth in zip(views, azimuths_rad, strict=True)]
    if min(map(len, views)) < _MIN_READINGS_PER_VIEW:
        raise FitError("The rod transmits no light, or saturates the camera: check that the laser hits it.")

    def compute_residuals(spot_mm: Array, view: Readings, azimuth_rad: float) -> Array:
        """`spot_mm` is (offset, height). Terms that are symmetric about the spot are projected out."""
        source_mm = np.broadcast_to(
            rod.intersect_rays(azimuth_rad, -spot_mm[:1], spot_mm[1:])[0], view.detectors_mm.shape
        )
        log_ratio = np.log(view.excitation / np.maximum(rod.compute_excitation(source_mm, view.detectors_mm), 1e-25))
        beam_coordinate_mm = view.detectors_mm[:, :2] @ [np.cos(azimuth_rad), np.sin(azimuth_rad)]
        distances_mm = np.linalg.norm(view.detectors_mm - source_mm, axis=1)
        nuisance_basis = np.c_[np.ones(len(view)), distances_mm, beam_coordinate_mm]
        return np.asarray(log_ratio - nuisance_basis @ np.linalg.lstsq(nuisance_basis, log_ratio)[0])

    def compute_jacobian(spot_mm: Array, view: Readings, azimuth_rad: float) -> Array:
        return np.asarray(approx_fprime(spot_mm, compute_residuals, _DIFFERENCE_STEP_MM, view, azimuth_rad))

    lower_bounds_mm, upper_bounds_mm = (
        np.array([-0.7 * rod.radius_mm, 0.5]),
        np.array([0.7 * rod.radius_mm, rod.height_mm - 0.5]),
    )
    initial_spot_mm = np.clip([nominal.source_offset_mm, nominal.source_height_mm], lower_bounds_mm, upper_bounds_mm)
    solutions = [
        least_squares(
            compute_residuals,
            initial_spot_mm,
            compute_jacobian,
            (lower_bounds_mm, upper_bounds_mm),
            xtol=1e-4,
            args=(view, azimuth),
        )
        for view, azimuth in zip(views, azimuths_rad, strict=True)
    ]
    offset_mm, height_mm = np.mean([solution.x for solution in solutions], 0)
    residuals_percent = 100 * np.concatenate([solution.fun for solution in solutions])
    fit = Spot(
        residual=compute_rms(residuals_percent),
        source_offset_mm=round(offset_mm, 4),
        source_height_mm=round(height_mm, 4),
    )

    heights_mm = np.concatenate([view.detectors_mm[:, 2] for view in views])
    measured_excitation = np.concatenate([view.excitation for view in views])
    fitted_excitation = measured_excitation * np.exp(-residuals_percent / 100)
    series = (
        PlotSeries("Measured", heights_mm, measured_excitation),
        PlotSeries("Fitted", heights_mm, fitted_excitation),
    )
    is_at_bound = any(solution.active_mask.any() for solution in solutions)
    return FitReport(
        fit,
        (f"The laser hits the sample {height_mm:.2f} mm above the base, and {offset_mm:+.2f} mm from the axis.",),
        (Plot("Light transmitted by the rod", "Height (mm)", "Excitation", series, log_y=True),),
        "The laser hits only the edge of the rod: aim it at the axis." if is_at_bound else None,
    )


def _select_central_readings(view: Readings, azimuth_rad: float, rod: Cylinder) -> Readings:
    """Select bright readings away from the outline, which lie on the rod even if it is slightly off the axis."""
    viewing_cosine = view.detectors_mm[:, :2] @ [-np.cos(azimuth_rad), -np.sin(azimuth_rad)] / rod.radius_mm
    return view[(viewing_cosine > 0.5) & (view.excitation > 0.03 * view.excitation.max(initial=0))]
