"""The acoustic operator: the circular Radon transform of an image, and its adjoint, delay-and-sum."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.pat.backends import cpu_kernels
from tomoscope.pat.backends.threads import ParallelFor, run_in_thread_pool

_LANCZOS_RADIUS = 6
_MIN_PARALLEL_WORK = 1_000_000  # pixels x elements; below it, thread dispatch overhead exceeds the speedup
_ELEMENTS_PER_TASK = 8


@dataclass(frozen=True)
class PixelGrid:
    """A square pixel grid. Images are indexed (y, x)."""

    pixels: int  # along each side
    spacing_mm: float
    centre_mm: tuple[float, float] = (0.0, 0.0)  # (x, y)

    @property
    def field_mm(self) -> float:
        return self.pixels * self.spacing_mm

    def compute_axes_mm(self) -> tuple[Array, Array]:
        """Return the pixel centres along x and along y."""
        offsets_mm = (np.arange(self.pixels) - (self.pixels - 1) / 2) * self.spacing_mm
        return offsets_mm + self.centre_mm[0], offsets_mm + self.centre_mm[1]

    def build_resampling_matrices(self, target: PixelGrid) -> list[Array]:
        """Return the Lanczos interpolation matrices along x and y, (target pixels, pixels), with zero padding."""
        matrices = []
        for source_mm, target_mm in zip(self.compute_axes_mm(), target.compute_axes_mm(), strict=True):
            offsets = ((target_mm[:, None] - source_mm) / self.spacing_mm).astype(np.float32)
            is_in_support = np.abs(offsets) < _LANCZOS_RADIUS
            matrix = np.zeros(offsets.shape, np.float32)
            matrix[is_in_support] = np.sinc(offsets[is_in_support]) * np.sinc(offsets[is_in_support] / _LANCZOS_RADIUS)
            matrices.append(matrix)
        return matrices

    def resample_image(self, image: Array, target: PixelGrid) -> Array:
        """Interpolate `image` from this grid onto `target`."""
        x_matrix, y_matrix = self.build_resampling_matrices(target)
        return np.asarray(y_matrix @ image @ x_matrix.T)

    def compute_distance_range_mm(self, positions_mm: Array) -> tuple[float, float]:
        """Return the minimum and maximum distance from any of `positions_mm`, (elements, 3), to the square."""
        half_field_mm = self.field_mm / 2
        x = np.abs(positions_mm[:, 0] - self.centre_mm[0])
        y = np.abs(positions_mm[:, 1] - self.centre_mm[1])
        z_squared = positions_mm[:, 2] ** 2
        nearest_squared = np.maximum(x - half_field_mm, 0) ** 2 + np.maximum(y - half_field_mm, 0) ** 2 + z_squared
        farthest_squared = (x + half_field_mm) ** 2 + (y + half_field_mm) ** 2 + z_squared
        return float(nearest_squared.min()) ** 0.5, float(farthest_squared.max()) ** 0.5


@dataclass(frozen=True)
class SoundSpeedEllipse:
    """An elliptical region with its own sound speed, in the straight-ray approximation."""

    centre_mm: tuple[float, float]
    semi_axes_mm: tuple[float, float]
    angle_deg: float  # of the first semi-axis, from x towards y
    excess_slowness: float = 0.0  # relative excess slowness: bath speed / body speed - 1

    @property
    def quadratic_form(self) -> Array:
        """The (2, 2) matrix Q for which r' Q r < 1 inside, with r in mm from the centre."""
        cos, sin = np.cos(np.radians(self.angle_deg)), np.sin(np.radians(self.angle_deg))
        to_unit_circle = np.array([[cos, sin], [-sin, cos]]) / np.array(self.semi_axes_mm)[:, None]
        return np.asarray(to_unit_circle.T @ to_unit_circle)


@dataclass(frozen=True)
class PathAxis:
    """The time axis of a trace, expressed as acoustic path length in the bath."""

    start_mm: float
    step_mm: float
    sample_count: int

    def compute_paths_mm(self) -> Array:
        """Return the path length of each sample."""
        return self.start_mm + self.step_mm * np.arange(self.sample_count)


class KernelGeometry(NamedTuple):
    """The geometry arguments of the CPU kernels, as float32 and in units of trace samples."""

    x: Array
    y: Array
    elements: Array
    start: np.float32
    body: Array


def _convert_to_channels_last(array: Array) -> Array:
    return np.ascontiguousarray(np.atleast_3d(array), np.float32)


@dataclass(frozen=True, eq=False)
class Projector:
    """The operator between an image, (y, x), on `grid` and traces, (elements, samples), on `axis`.

    It uses nearest-neighbour interpolation, so `axis` must oversample the signal several times. Paths out of range
    map to the first or last sample, and those are treated as zero. Both arrays may have a last axis of a few channels.
    """

    positions_mm: Array  # (elements, 3)
    grid: PixelGrid
    axis: PathAxis
    body: SoundSpeedEllipse | None = None

    def adjoint(self, traces: Array, parallel_for: ParallelFor = run_in_thread_pool) -> Array:
        """Back-project by delay-and-sum: for each pixel, add every trace's sample at that pixel's path length."""
        channels = _convert_to_channels_last(traces)
        if channels[:, [0, -1]].any():
            channels = channels.copy()
            channels[:, [0, -1]] = 0
        image = np.empty((self.grid.pixels, self.grid.pixels, channels.shape[2]), np.float32)
        x, y, elements, start, body = self.kernel_geometry
        lanes = (0,) * channels.shape[2]

        def gather_rows(rows: slice) -> None:
            cpu_kernels.gather_samples(image[rows], channels, x, y[rows], elements, start, body, lanes)

        parallel_for(gather_rows, self._split_tasks(len(y), cpu_kernels.BLOCK_SIZE))
        return image.reshape(image.shape[:2] + traces.shape[2:])

    def forward(self, image: Array, parallel_for: ParallelFor = run_in_thread_pool) -> Array:
        """Project: sum `image` over the curves of equal path length from each element."""
        channels = _convert_to_channels_last(image)
        traces = np.zeros((len(self.positions_mm), self.axis.sample_count, channels.shape[2]), np.float32)
        x, y, elements, start, body = self.kernel_geometry
        lanes = (0,) * channels.shape[2]

        def scatter_to_traces(rows: slice) -> None:
            cpu_kernels.scatter_pixels(channels, traces[rows], x, y, elements[rows], start, body, lanes)

        parallel_for(scatter_to_traces, self._split_tasks(len(traces), _ELEMENTS_PER_TASK))
        traces[:, [0, -1]] = 0
        return traces.reshape(traces.shape[:2] + image.shape[2:])

    @cached_property
    def kernel_geometry(self) -> KernelGeometry:
        step_mm = self.axis.step_mm
        body = np.zeros(6, np.float32)
        if self.body is not None:
            form = self.body.quadratic_form * step_mm**2
            body[:] = (
                *np.divide(self.body.centre_mm, step_mm),
                form[0, 0],
                form[0, 1],
                form[1, 1],
                self.body.excess_slowness,
            )
        x, y, elements = (
            np.ascontiguousarray(lengths_mm / step_mm, np.float32)
            for lengths_mm in (*self.grid.compute_axes_mm(), self.positions_mm)
        )
        return KernelGeometry(x, y, elements, np.float32(self.axis.start_mm / step_mm - 0.5), body)

    def _split_tasks(self, row_count: int, rows_per_task: int) -> list[slice]:
        if len(self.positions_mm) * self.grid.pixels**2 < _MIN_PARALLEL_WORK:
            return [slice(None)]
        return [slice(start, start + rows_per_task) for start in range(0, row_count, rows_per_task)]
