"""Back-projection for a dense ring whose calibrated element spacing is non-uniform.

A dense ring samples fine detail close to the Nyquist limit, so the streaks of bright features cancel only with uniform
spacing. The bright features are estimated from a first image. Their contribution through the actual elements is
replaced by that through uniformly spaced elements, and the rest of the data is used as recorded.
"""

import numpy as np
from scipy import fft, ndimage

from tomoscope.core.arrays import Array
from tomoscope.pat.detector_array import build_circle_positions
from tomoscope.pat.projector import PixelGrid, Projector
from tomoscope.pat.view import ArrayView, BackProjector

_MIN_JITTER_PITCHES = 0.08  # RMS deviation from uniform spacing above which streaks are significant
_MIN_ARC_GAP_PITCHES = 5.0
_BRIGHT_POWER_RATIO = 15.0  # relative to the median local power
_POWER_SIGMA_MM = 0.2


def back_project_nonuniform(view: ArrayView, grid: PixelGrid, back_project: BackProjector = Projector.adjoint) -> Array:
    """Return the back-projection, (y, x), corrected for non-uniform spacing.

    No correction is applied for a uniform ring, an array of less than 180 degrees, or coarse pixels.
    """
    image = view.back_project(grid, back_project)
    if grid.spacing_mm > view.working_pixel_mm or view.array.coverage_deg < 180 or not image.any():
        return image
    uniform_positions_mm, jitter_pitches = _fit_uniform_positions(view)
    if jitter_pitches < _MIN_JITTER_PITCHES:
        return image

    power = ndimage.gaussian_filter(np.square(image / np.abs(image).max()), _POWER_SIGMA_MM / grid.spacing_mm)
    bright_features = image * power / (power + _BRIGHT_POWER_RATIO * np.median(power) + 1e-12)
    near_mm, far_mm = view.compute_path_range_mm(grid)
    axis = view.signals.plan_sampling(view.speed_m_s, (near_mm - 1, far_mm + 1)).axis
    # Projection followed by back-projection has the transfer function 2 / k, which this ramp filter inverts.
    cycles_per_pixel = np.hypot(fft.fftfreq(grid.pixels)[:, None], fft.rfftfreq(grid.pixels))
    ramp = (np.pi * cycles_per_pixel * grid.spacing_mm / axis.step_mm).astype(np.float32)
    source = fft.irfft2(fft.rfft2(bright_features) * ramp, image.shape)
    fft_length = fft.next_fast_len(axis.sample_count, real=True)
    cutoff_per_mm = min(1.5e3 * view.signals.max_frequency_mhz / view.speed_m_s, 0.5 / grid.spacing_mm)
    relative_frequency = fft.rfftfreq(fft_length, axis.step_mm) / cutoff_per_mm
    low_pass = np.exp(-(np.minimum(relative_frequency, 1.6) ** 8)).astype(np.float32)

    def reproject_source(positions_mm: Array, weights: Array | np.float32) -> Array:
        projector = Projector(positions_mm, grid, axis, view.body)
        traces = fft.irfft(fft.rfft(projector.forward(source), fft_length) * low_pass, fft_length)[
            :, : axis.sample_count
        ]
        return back_project(projector, traces * weights)

    uniform_weight = np.float32(1 / len(view.array))
    actual_weights = uniform_weight if view.is_complete else view.interpolation_matrix.mean(axis=0)[:, None]
    uniform_image = reproject_source(uniform_positions_mm, uniform_weight)
    return np.asarray(image + uniform_image - reproject_source(view.positions_mm, actual_weights))


def _fit_uniform_positions(view: ArrayView) -> tuple[Array, float]:
    """Return uniformly spaced positions, (elements, 3), fitted to each arc, and the RMS deviation in pitches."""
    assert view.array.circle is not None
    centre_mm, radius_mm = view.array.circle
    azimuths_deg = np.sort(view.array.coordinates)
    pitch_deg = view.array.pitch_deg
    arc_starts = np.flatnonzero(np.diff(azimuths_deg) > _MIN_ARC_GAP_PITCHES * pitch_deg) + 1
    fitted_arcs = []
    for arc_deg in np.split(azimuths_deg, arc_starts):
        indices = np.arange(len(arc_deg))
        fitted_arcs.append(np.polyval(np.polyfit(indices, arc_deg, min(len(arc_deg) - 1, 1)), indices))
    uniform_deg = np.concatenate(fitted_arcs)
    jitter_pitches = float(np.std(azimuths_deg - uniform_deg)) / pitch_deg
    return build_circle_positions(np.radians(uniform_deg), radius_mm) + np.r_[centre_mm, 0], jitter_pitches
