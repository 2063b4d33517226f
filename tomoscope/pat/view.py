"""The signals of a subset of an array, and their direct back-projections."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.pat.detector_array import DetectorArray
from tomoscope.pat.projector import PixelGrid, Projector, SoundSpeedEllipse
from tomoscope.pat.signals import Signals
from tomoscope.pat.window import PathWindow

_WORKING_PIXEL_RANGE = (64, 512)
type BackProjector = Callable[[Projector, Array], Array]  # back-projection on some device


@dataclass(frozen=True, eq=False)
class ArrayView:
    """Signals from some elements of an array. Every method estimates the mean back-projection of all of them."""

    signals: Signals
    array: DetectorArray
    used_elements: Array  # the index in `array` of each signal
    speed_m_s: float
    body: SoundSpeedEllipse | None = None

    @property
    def positions_mm(self) -> Array:
        return np.asarray(self.array.positions_mm[self.used_elements])

    @property
    def is_complete(self) -> bool:
        return len(self.used_elements) == len(self.array)

    @property
    def missing_elements(self) -> Array:
        """The elements of `array` that have no signal."""
        return np.setdiff1d(np.arange(len(self.array)), self.used_elements)

    @property
    def arrangement(self) -> tuple[object, ...]:
        """A hashable key that is equal for views that differ only in their sample values."""
        signals = self.signals
        elements = (self.array.positions_mm.tobytes(), self.used_elements.tobytes())
        sampling = (
            signals.spectra.shape,
            signals.rate_mhz,
            signals.delay_us,
            signals.sample_count,
            signals.max_frequency_mhz,
        )
        return *elements, *sampling, self.speed_m_s, self.body

    @cached_property
    def interpolation_matrix(self) -> Array:
        """The (elements, used elements) matrix of linear interpolation weights."""
        return self.array.build_interpolation_matrix(self.used_elements)

    def select_signals(self, indices: Array) -> ArrayView:
        """Return the view with only the signals at `indices`."""
        return replace(self, signals=self.signals[indices], used_elements=self.used_elements[indices])

    def replace_with_full_signals(self, signals: Signals) -> ArrayView:
        """Return the view with `signals`, which has one for each element of the array."""
        return replace(self, signals=signals, used_elements=np.arange(len(self.array)))

    def interpolate_missing_signals(self) -> Signals:
        """Return a signal for each element of the array, interpolating missing ones linearly from their neighbours."""
        spectra = self.signals.spectra
        return self.signals if self.is_complete else replace(self.signals, spectra=self.interpolation_matrix @ spectra)

    def fill_missing_elements(self) -> ArrayView:
        """Return the complete view, with the missing signals interpolated linearly."""
        return self.replace_with_full_signals(self.interpolate_missing_signals())

    def compute_path_range_mm(self, grid: PixelGrid) -> tuple[float, float]:
        """Return the range of path lengths between the array and the grid."""
        near_mm, far_mm = grid.compute_distance_range_mm(self.array.positions_mm)
        margin_mm = 2 * max(self.body.semi_axes_mm) * abs(self.body.excess_slowness) if self.body else 0.0
        return near_mm - margin_mm, far_mm + margin_mm

    @property
    def working_pixel_mm(self) -> float:
        """0.1 mm for typical bands, and in proportion to the shortest wavelength for others."""
        return float(0.1 * np.clip(self.signals.max_frequency_mhz, 5, 7.5) / self.signals.max_frequency_mhz)

    def build_working_grid(self, output_grid: PixelGrid, multiple: int) -> PixelGrid:
        """Return a solver grid that resolves the band and covers `output_grid` and a typical sample.

        Its width in pixels is a multiple of `multiple`.
        """
        centre_mm, field_mm = output_grid.centre_mm, output_grid.field_mm
        if self.array.circle is not None:
            field_mm = float(np.clip(field_mm, 0.58 * self.array.circle[1], 1.4 * self.array.circle[1]))
        pixels = int(np.clip(np.ceil(field_mm / self.working_pixel_mm - 1e-6), *_WORKING_PIXEL_RANGE))
        pixels = math.ceil(pixels / multiple) * multiple
        return PixelGrid(pixels, max(self.working_pixel_mm, field_mm / pixels), centre_mm)

    def build_window(self, grid: PixelGrid) -> PathWindow:
        """Return the window for `grid`, at the mean angular pitch of the used elements."""
        return PathWindow(
            grid, self.compute_path_range_mm(grid), np.radians(self.array.coverage_deg or 90) / len(self.used_elements)
        )

    def back_project(self, grid: PixelGrid, back_projector: BackProjector = Projector.adjoint) -> Array:
        """Delay and sum onto `grid`, (y, x), weighting each used element by the fraction of the array it represents."""
        traces, axis = self.signals.sample_traces(self.speed_m_s, self.compute_path_range_mm(grid))
        traces *= (
            np.float32(1 / len(self.array)) if self.is_complete else self.interpolation_matrix.mean(axis=0)[:, None]
        )
        return back_projector(Projector(self.positions_mm, grid, axis, self.body), traces)

    def back_project_interpolated(self, grid: PixelGrid, back_projector: BackProjector = Projector.adjoint) -> Array:
        """Delay and sum onto `grid`, (y, x), after interpolating the missing elements linearly."""
        if self.is_complete:
            return self.back_project(grid, back_projector)
        traces, axis = self.signals.sample_traces(self.speed_m_s, self.compute_path_range_mm(grid))
        filled_traces = (self.interpolation_matrix / len(self.array)) @ traces
        return back_projector(Projector(self.array.positions_mm, grid, axis, self.body), filled_traces)
