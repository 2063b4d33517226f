"""The camera sensor: dark level and hot pixels, flat field, and gain."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.calibration.statistics import compute_rms, estimate_robust_deviation
from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import Dark, Flat, Gain
from tomoscope.reconstruction.fmt.readings import split_into_tiles

_MAX_BAD_PIXEL_FRACTION = 0.01
_FLAT_DEGREE = 6
_FLAT_TILE_COUNT = 32
_MIN_SIGNAL_COUNTS = 100.0
_MIN_EXCESS_NOISE, _MAX_EXCESS_NOISE = 1.1, 1.7


class FramePair(NamedTuple):
    """Two frames of one constant scene."""

    exposure_ms: float
    first: Array
    second: Array


def fit_dark(short_frames: Array, long_frames: Array, exposure_difference_s: float) -> FitReport[Dark]:
    """Fit the bias, read noise and hot pixels to (frames, rows, columns) stacks of dark frames at two exposures.

    The residual is the dark current's range across the sensor, in counts/s.
    """
    short_frames, long_frames = short_frames.astype(np.float32), long_frames.astype(np.float32)
    difference = short_frames[1] - short_frames[0]
    is_inlier = np.abs(difference - np.median(difference)) < 6 * max(estimate_robust_deviation(difference), 1)
    read_noise = float(np.std(difference[is_inlier]) / np.sqrt(2))

    dark_signal = np.median(long_frames, 0) - short_frames.mean(0)  # the median rejects cosmic rays
    is_hot = dark_signal - np.median(dark_signal) > 6 * max(estimate_robust_deviation(dark_signal), 1)
    median_level = np.median(long_frames)
    stuck_level = median_level + 0.5 * (long_frames.max() - median_level) + 12 * max(read_noise, 1)
    is_hot |= long_frames.min(0) >= stuck_level
    tile_currents = (
        split_into_tiles(np.where(is_hot, np.median(dark_signal), dark_signal), 16).mean(-1) / exposure_difference_s
    )

    problem = None
    if is_hot.mean() > _MAX_BAD_PIXEL_FRACTION:
        problem = f"{is_hot.mean():.1%} of the pixels are hot: check the cooling, and for light leaks."
    fit = Dark(
        residual=float(np.ptp(np.quantile(tile_currents, [0.01, 0.99]))),
        bias_counts=round(float(np.median(short_frames.mean(0))), 2),
        read_noise_counts=round(read_noise, 3),
        hot_pixels=() if problem else _list_pixels(is_hot),
    )
    pixel_counts, bin_edges = np.histogram(dark_signal / exposure_difference_s, 200)
    bin_centres = (bin_edges[1:] + bin_edges[:-1]) / 2
    histogram = PlotSeries("Pixels", bin_centres[pixel_counts > 0], pixel_counts[pixel_counts > 0])
    summary = (
        f"The bias is {fit.bias_counts:.1f} counts and the read noise {read_noise:.2f}; {is_hot.sum()} pixels are hot."
    )
    return FitReport(fit, (summary,), (Plot("Dark signal", "Counts/s", "Pixels", (histogram,), log_y=True),), problem)


def fit_flat(image: Array, last_visible_row: float) -> FitReport[Flat]:
    """Fit a 2D Legendre polynomial to the tile medians of a dark-subtracted (rows, columns) image of uniform light.

    Rows beyond `last_visible_row` are ignored, because the stage may hide them. Per-pixel gain is not stored, since a
    reading averages hundreds of pixels. The residual is the RMS over tiles, in percent of the centre's level.
    """
    coordinate_grids = np.meshgrid(*(np.linspace(-1, 1, size) for size in image.shape), indexing="ij")
    is_visible = split_into_tiles(np.indices(image.shape)[0], _FLAT_TILE_COUNT).max(-1) <= last_visible_row
    rows, columns = (split_into_tiles(grid, _FLAT_TILE_COUNT).mean(-1)[is_visible] for grid in coordinate_grids)
    levels = np.median(split_into_tiles(image, _FLAT_TILE_COUNT), -1)[is_visible]
    if len(levels) < 100 or np.median(levels) < _MIN_SIGNAL_COUNTS:
        raise FitError("The image is dark: check that the back-light is on and that the stage is empty.")

    degrees = np.arange(_FLAT_DEGREE + 1)
    is_term_used = np.add.outer(degrees, degrees) <= _FLAT_DEGREE
    design_matrix = legendre.legvander2d(rows, columns, [_FLAT_DEGREE] * 2)[:, is_term_used.ravel()]
    coefficients = np.zeros(is_term_used.shape)
    coefficients[is_term_used] = np.linalg.lstsq(design_matrix, levels)[0]
    fitted_levels = design_matrix @ coefficients[is_term_used]
    radii = np.hypot(rows, columns)
    centre_level = max(float(fitted_levels[radii.argmin()]), _MIN_SIGNAL_COUNTS)
    fit = Flat(
        residual=100 * compute_rms(levels - fitted_levels) / centre_level,
        coefficients=(coefficients / centre_level).round(6).tolist(),
    )

    is_dead = image < 0.5 * centre_level * fit.compute_response(image.shape)
    is_dead[max(int(last_visible_row), 0) :] = False
    problem = None
    if is_dead.mean() > _MAX_BAD_PIXEL_FRACTION:
        problem = f"An object shades {is_dead.mean():.1%} of the image: empty the stage, and clean the filter."
    else:
        fit = fit.copy_with(dead_pixels=_list_pixels(is_dead))
    series = (
        PlotSeries("Measured", radii, levels / centre_level),
        PlotSeries("Fitted", radii, fitted_levels / centre_level),
    )
    min_sensitivity = fitted_levels.min() / centre_level
    return FitReport(
        fit,
        (f"The sensitivity falls to {min_sensitivity:.0%} of the centre's; {is_dead.sum()} pixels are dead.",),
        (Plot("Flat field", "Distance from the centre (1 is the edge)", "Sensitivity", series),),
        problem,
    )


def fit_gain(ramps: Mapping[int, Sequence[FramePair]], darks: Mapping[int, Array], is_usable: Array) -> FitReport[Gain]:
    """Fit the conversion gain and the true EM gains by the photon transfer method.

    `ramps` holds pairs at several exposures for each EM setting, including 1, and `darks` a dark frame for each.
    At setting 1, the slope of variance against mean is counts per electron. The EM gain is the slope of mean against
    exposure, relative to setting 1; the excess noise factor follows, and should be near 1.41. The residual is the
    largest nonlinearity of the mean, in percent.
    """
    longest_pair = max(ramps[1], key=lambda pair: pair.exposure_ms)
    signal = np.where(is_usable, longest_pair.first - darks[1], 0)
    if (peak_counts := np.quantile(signal, 0.999)) < _MIN_SIGNAL_COUNTS:
        raise FitError("The camera receives no light: check that the phantom is on the stage, and the laser hits it.")
    is_illuminated = signal > 0.3 * peak_counts

    counts_per_ms, variance_slopes, nonlinearities, transfer_series = {}, {}, [], []
    for setting, pairs in sorted(ramps.items()):
        exposures_ms = np.array([pair.exposure_ms for pair in pairs])
        means, variances = np.array([_compute_moments(pair, darks[setting], is_illuminated) for pair in pairs]).T
        linear_fit = np.polyfit(exposures_ms, means, 1)
        counts_per_ms[setting], variance_slopes[setting] = linear_fit[0], np.polyfit(means, variances, 1)[0]
        if min(counts_per_ms[setting], variance_slopes[setting], means.min()) <= 0:
            raise FitError(f"At em_gain={setting}, the signal and its noise do not increase with the exposure.")
        nonlinearities.append(np.abs(np.polyval(linear_fit, exposures_ms) - means).max() / means.max())
        transfer_series.append(PlotSeries(f"EM gain {setting}", means, variances))
    em_gains = {setting: rate / counts_per_ms[1] for setting, rate in counts_per_ms.items() if setting > 1}
    fit = Gain(
        residual=100 * max(nonlinearities),
        electrons_per_count=round(1 / variance_slopes[1], 4),
        em_gains=[(setting, round(gain, 3)) for setting, gain in em_gains.items()],
    )

    lines = [f"One count is {fit.electrons_per_count:.2f} electrons."]
    plots = [
        Plot("Photon transfer", "Mean (counts)", "Variance (counts²)", tuple(transfer_series), log_x=True, log_y=True)
    ]
    problem = None
    if em_gains:
        settings, true_gains = np.array(fit.em_gains).T
        max_setting, max_gain = max(em_gains), true_gains[-1]
        excess_noise = np.sqrt(variance_slopes[max_setting] / variance_slopes[1] / max_gain)
        lines.append(f"EM gain {max_setting} is {max_gain:.1f}, with an excess noise factor of {excess_noise:.2f}.")
        gain_ratios = PlotSeries("Measured", settings, true_gains / settings)
        plots.append(Plot("EM gain", "Setting", "True gain / setting", (gain_ratios,), log_x=True))
        if not _MIN_EXCESS_NOISE < excess_noise < _MAX_EXCESS_NOISE and max_gain > 10:
            problem = (
                f"Excess noise factor {excess_noise:.2f} at em_gain={max_setting} is outside {_MIN_EXCESS_NOISE} to "
                f"{_MAX_EXCESS_NOISE}; check for illumination drift or saturation."
            )
    return FitReport(fit, tuple(lines), tuple(plots), problem)


def _compute_moments(pair: FramePair, dark: Array, is_illuminated: Array) -> tuple[float, float]:
    """Return the mean and the temporal variance. The second frame is scaled to the first, to cancel laser flicker."""
    first_counts, second_counts = (
        frame[is_illuminated] - np.median(dark[is_illuminated]) for frame in (pair.first, pair.second)
    )
    difference = first_counts - second_counts * (first_counts.mean() / (second_counts.mean() or 1))
    return float(first_counts.mean() + second_counts.mean()) / 2, float(difference.var()) / 2


def _list_pixels(mask: Array) -> tuple[tuple[int, int], ...]:
    return tuple((row, column) for row, column in np.argwhere(mask).tolist())
