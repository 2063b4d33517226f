"""The QC metrics of a calibrated array, from one point source."""

import numpy as np
from scipy.optimize import least_squares

from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.pat.arrivals import compute_distances_mm, find_arrivals
from tomoscope.calibration.pat.ring import DEFAULT_SOUND_SPEED_M_S, format_element_list
from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.calibration.statistics import compute_rms
from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import (
    Calibration,
    Reference,
    apply_geometry_calibration,
    compute_bath_speed_m_s,
)
from tomoscope.core.instrument.geometry import ArrayGeometry

_MAX_NOISE_RATIO = 3.0  # relative to the median element
_MIN_LIVE_ELEMENTS = 4


def fit_point_reference(
    traces: Array,
    noise: Array,
    point_mm: tuple[float, float],
    nominal: ArrayGeometry,
    calibration: Calibration | None,
    temperature_c: float | None,
) -> FitReport[Reference]:
    """Measure (elements, samples) `traces` of a source near `point_mm`. `noise` is each element's standard deviation.

    The source's position is fitted, so that the timing error is the array's alone. The signal is not divided by the
    pulse energy, so that a loss of laser output is detected. The residual is the percentage of the median trace's
    energy that the common pulse does not explain.
    """
    geometry, ring = apply_geometry_calibration(nominal, calibration), calibration.ring if calibration else None
    speed_m_s = compute_bath_speed_m_s(calibration, temperature_c) or nominal.sound_speed_m_s or DEFAULT_SOUND_SPEED_M_S
    arrivals = find_arrivals(traces[None], np.array([point_mm]), geometry, speed_m_s)
    gains, delays_us = (np.array(ring.gains), np.array(ring.delays_us)) if ring else (np.ones(len(traces)), 0.0)
    was_live, has_response = gains != 0, arrivals.gains != 0
    is_live, is_newly_dead = was_live & has_response, was_live & ~has_response
    if is_live.sum() < _MIN_LIVE_ELEMENTS:
        raise FitError(f"Only {is_live.sum()} elements detect the source: check the cables and the water level.")
    times_us, positions_mm = (arrivals.times_us[0] - delays_us)[is_live], np.array(geometry.positions_mm)[is_live]

    def compute_residuals_ns(source_mm: Array) -> Array:
        return np.asarray(1e3 * (times_us - 1e3 * compute_distances_mm(source_mm[None], positions_mm)[0] / speed_m_s))

    source_fit = least_squares(compute_residuals_ns, point_mm)
    is_noisy = (noise > _MAX_NOISE_RATIO * np.median(noise)) & was_live
    metrics = {
        "signal": float(np.median(np.abs(arrivals.amplitudes[0, is_live] / gains[is_live]))),
        "noise": float(np.mean(noise[is_live & ~is_noisy])),
        "timing": compute_rms(source_fit.fun),
        "source_position": float(np.linalg.norm(source_fit.x - point_mm)),
        "new_dead_elements": is_newly_dead.sum(),
        "noisy_elements": is_noisy.sum(),
    }
    summary = (
        f"The timing error is {metrics['timing']:.1f} ns (RMS). "
        f"Newly dead: {format_element_list(is_newly_dead)}. Noisy: {format_element_list(is_noisy)}."
    )
    return FitReport(
        Reference(residual=100 * (1 - np.median(arrivals.correlations[0, is_live] ** 2)), values=metrics),
        (summary,),
        (Plot("Timing residual", "Element", "ns", (PlotSeries("Measured", np.flatnonzero(is_live), source_fit.fun),)),),
    )
