"""A PAT array's time zero and impulse response, and each element's position, delay, gain and polarity."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, sparse
from scipy.sparse.linalg import spsolve

from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.pat.arrivals import compute_distances_mm, find_arrivals
from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.calibration.statistics import compute_rms, estimate_robust_deviation
from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import Ring, compute_water_speed_m_s
from tomoscope.core.instrument.geometry import ArrayGeometry

DEFAULT_SOUND_SPEED_M_S = 1500.0

# Standard deviations of the Gaussian priors, and of a measured arrival time.
_ELEMENT_PRIOR_MM, _SOURCE_PRIOR_MM = 0.3, 0.05
_DELAY_PRIOR_US, _TIME_ZERO_PRIOR_US = 0.1, 10.0
_SPEED_PRIOR = 0.05  # relative
_WATER_SPEED_PRIOR = 2e-4  # relative; a thermometer error of about 0.1 °C
_TIME_NOISE_US = 0.002

_ITERATION_COUNT = 6
_MAX_WATER_SPEED_ERROR = 0.01  # a larger relative difference implies another couplant
_MAX_DEAD_FRACTION = 0.25
_MAX_SOURCE_ERROR_MM = 0.5
_MAX_SPEED_ERROR = 0.1
_MAX_LISTED_ELEMENTS = 30


@dataclass(frozen=True, eq=False)
class _TravelTimeFit:
    positions_mm: Array  # (elements, 3)
    sources_mm: Array  # (sources, 2)
    delays_us: Array  # (elements,), including time zero
    speed_m_s: float
    residuals_us: Array  # (sources, elements)


def fit_ring(traces: Array, sources_mm: Array, nominal: ArrayGeometry, temperature_c: float | None) -> FitReport[Ring]:
    """Fit the array to (sources, elements, samples) `traces` of point sources at the (sources, 2) `sources_mm`.

    The speed of sound is that of water at `temperature_c`. If that is None, or the times show that the bath is not
    water, the speed is fitted to the distances between the sources. The residual is the RMS timing error, in ns.
    """
    nominal_positions_mm = np.array(nominal.positions_mm)
    initial_speed_m_s = nominal.sound_speed_m_s or DEFAULT_SOUND_SPEED_M_S
    if temperature_c is not None:
        initial_speed_m_s = compute_water_speed_m_s(temperature_c)
    arrivals = find_arrivals(traces, sources_mm, nominal, initial_speed_m_s)
    gains = arrivals.gains
    is_live = gains != 0
    if is_live.mean() < 1 - _MAX_DEAD_FRACTION:
        raise FitError(
            f"Only {is_live.sum()} of {len(gains)} elements detect the source: check the cables and the water level."
        )
    problem_data = arrivals.times_us[:, is_live], nominal_positions_mm[is_live], sources_mm, initial_speed_m_s
    solution = _fit_travel_times(*problem_data, _SPEED_PRIOR)
    is_water = temperature_c is not None and abs(solution.speed_m_s / initial_speed_m_s - 1) < _MAX_WATER_SPEED_ERROR
    if is_water:
        solution = _fit_travel_times(*problem_data, _WATER_SPEED_PRIOR)

    time_zero_us = float(np.median(solution.delays_us))
    positions_mm, delays_us = nominal_positions_mm.copy(), np.zeros(len(gains))
    positions_mm[is_live], delays_us[is_live] = solution.positions_mm, solution.delays_us - time_zero_us
    impulse_response = _integrate_pulse(arrivals.pulse)
    fit = Ring(
        residual=1e3 * compute_rms(solution.residuals_us),
        time_zero_us=round(time_zero_us, 5),
        positions_mm=positions_mm.round(4).tolist(),
        delays_us=delays_us.round(4).tolist(),
        gains=gains.round(3).tolist(),
        impulse_response=impulse_response.round(4).tolist(),
        sound_speed_m_s=round(solution.speed_m_s, 2),
        temperature_c=temperature_c,
    )

    displacements_mm = np.linalg.norm(positions_mm - nominal_positions_mm, axis=1)[is_live]
    speed_origin = f"that of water at {temperature_c:.1f} °C" if is_water else "fitted to the sources' positions"
    lines = (
        f"Time zero is {time_zero_us:+.3f} µs. The speed of sound, {speed_origin}, is {solution.speed_m_s:.1f} m/s.",
        f"The elements are {compute_rms(displacements_mm):.3f} mm (RMS) from the profile's positions, and differ by "
        f"{1e3 * delays_us[is_live].std():.0f} ns in delay and {np.abs(gains[is_live]).std():.0%} in gain.",
        f"Dead: {format_element_list(~is_live)}. Reversed: {format_element_list(gains < 0)}.",
    )
    live_indices = np.flatnonzero(is_live)
    lags_us = (np.arange(len(impulse_response)) - len(impulse_response) // 2) / nominal.sampling_rate_mhz
    max_residuals_ns = 1e3 * np.abs(solution.residuals_us).max(0)
    plots = (
        Plot(
            "Distance from the nominal position",
            "Element",
            "mm",
            (PlotSeries("Fitted", live_indices, displacements_mm),),
        ),
        Plot("Gain and polarity", "Element", "Gain", (PlotSeries("Fitted", np.arange(len(gains)), gains),)),
        Plot("Timing residual", "Element", "ns", (PlotSeries("Worst source", live_indices, max_residuals_ns),)),
        Plot(
            "Impulse response",
            "Time (µs)",
            "Response",
            (PlotSeries("All elements", lags_us, impulse_response, "line"),),
        ),
    )
    return FitReport(fit, lines, plots, _find_problem(solution, sources_mm, initial_speed_m_s))


def format_element_list(mask: Array) -> str:
    """Format the zero-based indices at which `mask` is true."""
    indices = np.flatnonzero(mask)
    remainder = f" and {len(indices) - _MAX_LISTED_ELEMENTS} more" if len(indices) > _MAX_LISTED_ELEMENTS else ""
    return ", ".join(map(str, indices[:_MAX_LISTED_ELEMENTS])) + remainder or "none"


def _find_problem(solution: _TravelTimeFit, sources_mm: Array, initial_speed_m_s: float) -> str | None:
    source_errors_mm = np.linalg.norm(solution.sources_mm - sources_mm, axis=1)
    if source_errors_mm.max() > _MAX_SOURCE_ERROR_MM:
        requested_mm = tuple(sources_mm[source_errors_mm.argmax()].tolist())
        return f"The source was {source_errors_mm.max():.1f} mm from {requested_mm} mm."
    if abs(solution.speed_m_s / initial_speed_m_s - 1) > _MAX_SPEED_ERROR:
        return (
            f"The fitted sound speed of {solution.speed_m_s:.0f} m/s is far from the expected {initial_speed_m_s:.0f}: "
            "check the sampling rate and the positions."
        )
    return None


def _fit_travel_times(
    times_us: Array, positions_mm: Array, sources_mm: Array, speed_m_s: float, speed_prior: float
) -> _TravelTimeFit:
    """Fit time = |position - source| / speed + delay to (sources, elements) `times_us`.

    This is a maximum a posteriori fit by Gauss-Newton with robust reweighting. Parameters are offsets from the initial
    values, in units of their priors: element x and y, element delays, source x and y, relative slowness, time zero.
    From a small field, an element's distance and its delay are nearly degenerate. The priors divide the error between
    them, and the travel times are accurate regardless.
    """
    source_count, element_count = times_us.shape
    source_index, element_index = (indices.ravel() for indices in np.indices(times_us.shape))
    block_sizes = [2 * element_count, element_count, 2 * source_count, 1, 1]
    priors = np.repeat(
        [_ELEMENT_PRIOR_MM, _DELAY_PRIOR_US, _SOURCE_PRIOR_MM, speed_prior, _TIME_ZERO_PRIOR_US], block_sizes
    )
    block_starts = np.cumsum(block_sizes[:-1])
    delay_start, source_start, slowness_column, time_zero_column = block_starts
    # The seven parameters on which each arrival time depends.
    columns = np.c_[
        2 * element_index,
        2 * element_index + 1,
        delay_start + element_index,
        source_start + 2 * source_index,
        source_start + 2 * source_index + 1,
        np.full(times_us.size, slowness_column),
        np.full(times_us.size, time_zero_column),
    ]
    row_pointers = np.arange(0, columns.size + 1, columns.shape[1])

    parameters, weights, ones = np.zeros(len(priors)), np.ones(times_us.size), np.ones(times_us.size)
    for iteration in range(_ITERATION_COUNT):
        element_offsets, delays_us, source_offsets, slowness, time_zero_us = np.split(parameters * priors, block_starts)
        fitted_positions_mm = positions_mm + np.c_[element_offsets.reshape(-1, 2), np.zeros(element_count)]
        fitted_sources_mm = sources_mm + source_offsets.reshape(-1, 2)
        fitted_speed_m_s = speed_m_s / (1 + float(slowness[0]))
        total_delays_us = delays_us + time_zero_us
        distances_mm = compute_distances_mm(fitted_sources_mm, fitted_positions_mm)
        residuals_us = times_us - 1e3 * distances_mm / fitted_speed_m_s - total_delays_us
        residuals, distances = residuals_us.ravel(), distances_mm.ravel()
        if iteration > 1:  # down-weight pulses that were matched on the wrong cycle
            weights = 1 / np.hypot(1, residuals / (5 * max(estimate_robust_deviation(residuals), _TIME_NOISE_US)))
        separations_mm = fitted_positions_mm[element_index, :2] - fitted_sources_mm[source_index]
        position_gradient = separations_mm / distances[:, None] * 1e3 / fitted_speed_m_s
        derivatives = np.c_[position_gradient, ones, -position_gradient, 1e3 * distances / speed_m_s, ones]
        entries = derivatives * priors[columns] * weights[:, None] / _TIME_NOISE_US
        jacobian = sparse.csr_array((entries.ravel(), columns.ravel(), row_pointers))
        normal_matrix = (jacobian.T @ jacobian + sparse.eye_array(len(priors))).tocsc()
        parameters = parameters + spsolve(
            normal_matrix, jacobian.T @ (weights * residuals / _TIME_NOISE_US) - parameters
        )
    return _TravelTimeFit(fitted_positions_mm, fitted_sources_mm, total_delays_us, fitted_speed_m_s, residuals_us)


def _integrate_pulse(pulse: Array) -> Array:
    """Return the impulse response, with a peak of 1: a point source emits the time derivative of an impulse."""
    spectrum = fft.rfft(pulse)
    spectrum[1:] /= 1j * np.arange(1, len(spectrum))
    response = fft.irfft(spectrum, len(pulse))
    response -= (response[:4].mean() + response[-4:].mean()) / 2
    return np.asarray(response / np.abs(response).max())
