"""The CPU kernels of `Projector`: delay-and-sum and its adjoint.

Lengths are in trace samples. Sample indices are computed in a separate loop, which the compiler vectorises. Images and
traces have a last axis of channels, processed as SIMD lanes, so eight channels cost little more than one.

Common arguments:
    x, y: The pixel coordinates along each axis.
    elements: The element positions, (elements, 3).
    start: The path length at which sample 0 begins.
    body: The ellipse's centre (x, y), its quadratic form (xx, xy, yy) and its relative excess slowness.
    lanes: A tuple with one entry for each channel, which makes the channel count a compile-time constant.
"""

import numpy as np
from numba import njit

from tomoscope.core.arrays import Array
from tomoscope.pat.backends.simd import (
    TILE_SIZE,
    TRACE_GROUP_SIZE,
    WINDOW_SIZE,
    gather_pixel,
    gather_tile,
    scatter_pixel,
)

BLOCK_SIZE = 32  # side of a square of pixels that fits the L1 cache with the samples that it reads
_MAX_SHUFFLE_PIXEL_SIZE = (WINDOW_SIZE / 2 - 1.01) / 8**0.5  # keeps a 4 x 4 tile within one window of samples


@njit(inline="always", fastmath=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _compute_sample_indices(
    indices: Array, x: Array, y: Array, elements: Array, start: np.float32, sample_count: int, body: Array
) -> None:
    """Write each pixel's index into the concatenated traces to `indices`, (elements, pixels). Unused rows are zero."""
    zero, one, last_sample = np.float32(0), np.float32(1), np.float32(sample_count - 1)
    indices[len(elements) :] = 0
    for element in range(len(elements)):
        row, trace_offset = indices[element], np.int32(element * sample_count)
        element_x, element_y = elements[element, 0], elements[element, 1]
        z_squared = elements[element, 2] * elements[element, 2]
        if body[5] == 0:
            for i in range(len(x)):
                dx, dy = x[i] - element_x, y[i] - element_y
                path = np.sqrt(dx * dx + dy * dy + z_squared)
                row[i] = trace_offset + np.int32(min(max(path - start, zero), last_sample))
            continue
        # The ray element + t (dx, dy) is inside the ellipse where a t^2 + 2 b t + c < 0.
        offset_x, offset_y = element_x - body[0], element_y - body[1]
        xx, xy, yy, excess = body[2], body[3], body[4], body[5]
        gradient_x, gradient_y = xx * offset_x + xy * offset_y, xy * offset_x + yy * offset_y
        c = gradient_x * offset_x + gradient_y * offset_y - one
        for i in range(len(x)):
            dx, dy = x[i] - element_x, y[i] - element_y
            a = (xx * dx + (xy + xy) * dy) * dx + yy * dy * dy + np.float32(1e-12)
            b = gradient_x * dx + gradient_y * dy
            root = np.sqrt(max(b * b - a * c, zero))
            inside_fraction = max(min((root - b) / a, one) - max((-root - b) / a, zero), zero)
            path = np.sqrt(dx * dx + dy * dy + z_squared) * (one + excess * inside_fraction)
            row[i] = trace_offset + np.int32(min(max(path - start, zero), last_sample))


@njit(cache=True)  # type: ignore[untyped-decorator]
def _list_block_pixels(top: int, left: int, height: int, width: int) -> tuple[Array, Array]:
    """Return the rows and columns of a block's pixels in 4 x 4 tiles. Tiles at the image's edge repeat pixels."""
    tile_column_count = (min(BLOCK_SIZE, width - left) + 3) // 4
    tile_row_count = (min(BLOCK_SIZE, height - top) + 3) // 4
    rows, columns = np.empty((2, tile_row_count, tile_column_count, TILE_SIZE), np.uint32)
    for tile_row, tile_column in np.ndindex(tile_row_count, tile_column_count):
        for i in range(TILE_SIZE):
            rows[tile_row, tile_column, i] = min(top + 4 * tile_row + i // 4, height - 1)
            columns[tile_row, tile_column, i] = min(left + 4 * tile_column + i % 4, width - 1)
    return rows.ravel(), columns.ravel()


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def gather_samples(
    image: Array,
    traces: Array,
    x: Array,
    y: Array,
    elements: Array,
    start: np.float32,
    body: Array,
    lanes: tuple[int, ...],
) -> None:
    """Overwrite `image`, (y, x, channels), with the delay-and-sum of `traces`, (elements, samples, channels)."""
    sample_count = traces.shape[1]
    indices = np.empty((TRACE_GROUP_SIZE, BLOCK_SIZE * BLOCK_SIZE + 4 * TILE_SIZE), np.int32)
    has_fine_pixels = len(x) > 1 and x[1] - x[0] < _MAX_SHUFFLE_PIXEL_SIZE
    can_shuffle = len(lanes) == 1 and body[5] == 0 and sample_count >= WINDOW_SIZE and has_fine_pixels
    for top in range(0, len(y), BLOCK_SIZE):
        for left in range(0, len(x), BLOCK_SIZE):
            rows, columns = _list_block_pixels(top, left, len(y), len(x))
            block_x, block_y = x[columns], y[rows]
            sums = np.zeros((len(rows), len(lanes)), np.float32)
            for group_start in range(0, len(elements), TRACE_GROUP_SIZE):
                group_traces = traces[group_start : group_start + TRACE_GROUP_SIZE]
                group_elements = elements[group_start : group_start + TRACE_GROUP_SIZE]
                _compute_sample_indices(indices, block_x, block_y, group_elements, start, sample_count, body)
                max_window_start = np.int32(group_traces.size - WINDOW_SIZE)
                for tile_start in range(0, len(block_x), TILE_SIZE):
                    if not (can_shuffle and gather_tile(sums, group_traces, indices, max_window_start, tile_start)):
                        for i in range(TILE_SIZE):
                            gather_pixel(sums, group_traces, indices, lanes, tile_start + i)
            for i in range(len(rows)):
                for lane in range(len(lanes)):
                    image[rows[i], columns[i], lane] = sums[i, lane]


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def scatter_pixels(
    image: Array,
    traces: Array,
    x: Array,
    y: Array,
    elements: Array,
    start: np.float32,
    body: Array,
    lanes: tuple[int, ...],
) -> None:
    """Add each pixel of `image` to the sample of each trace at its path length: the adjoint of `gather_samples`."""
    indices = np.empty((TRACE_GROUP_SIZE, len(x)), np.int32)
    row_y = np.empty_like(x)
    for group_start in range(0, len(elements), TRACE_GROUP_SIZE):
        group_traces = traces[group_start : group_start + TRACE_GROUP_SIZE]
        group_elements = elements[group_start : group_start + TRACE_GROUP_SIZE]
        for row in range(len(y)):
            row_y[:] = y[row]
            image_row = image[row]
            _compute_sample_indices(indices, x, row_y, group_elements, start, traces.shape[1], body)
            for i in range(len(x)):
                scatter_pixel(image_row, group_traces, indices, lanes, i)
