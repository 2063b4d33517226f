"""The projector's CUDA kernels, in Triton. `TensorProjector` documents the arrays and the columns of `rays`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIDE = 8  # of the square of pixels that one program gathers
_ELEMENT_BLOCK_SIZE = 16  # elements in one iteration of that program
_PIXEL_BLOCK_SIZE = 1024  # pixels that one program scatters


@triton.jit  # type: ignore[untyped-decorator]
def _compute_sample_index(
    ray: tl.tensor, x: tl.tensor, y: tl.tensor, sample_count: tl.tensor, has_body: tl.constexpr
) -> tl.tensor:
    """Return the index of the trace sample at the path length of each pixel, at column `x` and row `y`."""
    pixel_size = tl.load(ray + 2)
    dx, dy = tl.load(ray) + pixel_size * x, tl.load(ray + 1) + pixel_size * y
    path = tl.sqrt(dx * dx + dy * dy + tl.load(ray + 3))
    if has_body:  # the ray t (dx, dy) is inside the ellipse where a t^2 + 2 b t + c < 0
        a = (tl.load(ray + 6) * dx + 2 * tl.load(ray + 7) * dy) * dx + tl.load(ray + 8) * dy * dy + 1e-12
        b = tl.load(ray + 9) * dx + tl.load(ray + 10) * dy
        root = tl.sqrt(tl.maximum(b * b - a * tl.load(ray + 11), 0.0))
        inside_fraction = tl.minimum((root - b) / a, 1.0) - tl.maximum((-root - b) / a, 0.0)
        path *= 1 + tl.load(ray + 5) * tl.maximum(inside_fraction, 0.0)
    return tl.minimum(tl.maximum(path - tl.load(ray + 4), 0.0), sample_count - 1.0).to(tl.int32)


@triton.jit(do_not_specialize=["element_count", "sample_count", "pixel_count"])  # type: ignore[untyped-decorator]
def _gather_samples(
    images: tl.tensor,
    traces: tl.tensor,
    rays: tl.tensor,
    element_offsets: tl.tensor,
    element_count: tl.tensor,
    sample_count: tl.tensor,
    pixel_count: tl.tensor,
    has_body: tl.constexpr,
    tile_side: tl.constexpr,
    element_block_size: tl.constexpr,
) -> None:
    """Compute the delay-and-sum of one tile. The launch grid is (tiles, channels, views)."""
    tile, channel, view = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    left, top = tile % tl.cdiv(pixel_count, tile_side) * tile_side, tile // tl.cdiv(pixel_count, tile_side) * tile_side
    offsets = tl.arange(0, element_block_size * tile_side * tile_side)
    x, y = left + offsets % tile_side, top + offsets // tile_side % tile_side
    total = tl.zeros((element_block_size * tile_side * tile_side,), tl.float32)
    stop = tl.load(element_offsets + view + 1)
    for block_start in range(tl.load(element_offsets + view), stop, element_block_size):
        unclamped_element = block_start + offsets // (tile_side * tile_side)
        element = tl.minimum(unclamped_element, stop - 1)
        sample = _compute_sample_index(rays + 12 * element, x, y, sample_count, has_body)
        is_valid = (unclamped_element < stop) & (sample > 0) & (sample < sample_count - 1)
        total += tl.load(traces + (channel * element_count + element) * sample_count + sample, is_valid, 0.0)
    column = left + tl.arange(0, tile_side * tile_side) % tile_side
    row = top + tl.arange(0, tile_side * tile_side) // tile_side
    pointers = images + ((view * tl.num_programs(1) + channel) * pixel_count + row) * pixel_count + column
    tl.store(
        pointers,
        tl.sum(tl.reshape(total, (element_block_size, tile_side * tile_side)), 0),
        (column < pixel_count) & (row < pixel_count),
    )


@triton.jit(do_not_specialize=["sample_count", "pixel_count"])  # type: ignore[untyped-decorator]
def _scatter_pixels(
    images: tl.tensor,
    traces: tl.tensor,
    rays: tl.tensor,
    view_indices: tl.tensor,
    sample_count: tl.tensor,
    pixel_count: tl.tensor,
    has_body: tl.constexpr,
    pixel_block_size: tl.constexpr,
) -> None:
    """Add one block of pixels to one trace. The launch grid is (elements, pixel blocks, channels)."""
    element, channel = tl.program_id(0), tl.program_id(2)
    offsets = tl.program_id(1) * pixel_block_size + tl.arange(0, pixel_block_size)
    sample = _compute_sample_index(
        rays + 12 * element, offsets % pixel_count, offsets // pixel_count, sample_count, has_body
    )
    is_valid = (offsets < pixel_count * pixel_count) & (sample > 0) & (sample < sample_count - 1)
    image = images + (tl.load(view_indices + element) * tl.num_programs(2) + channel) * pixel_count * pixel_count
    values = tl.load(image + offsets, is_valid)
    tl.atomic_add(
        traces + (channel * tl.num_programs(0) + element) * sample_count + sample, values, is_valid, sem="relaxed"
    )


def back_project_traces(
    traces: Tensor, rays: Tensor, element_offsets: Tensor, pixel_count: int, has_body: bool
) -> Tensor:
    """Back-project `traces`, (channels, elements, samples), to images, (views, channels, y, x)."""
    channel_count, element_count, sample_count = traces.shape
    images = traces.new_empty(len(element_offsets) - 1, channel_count, pixel_count, pixel_count)
    with torch.cuda.device_of(traces):
        _gather_samples[triton.cdiv(pixel_count, _TILE_SIDE) ** 2, channel_count, len(images)](
            images,
            traces.contiguous(),
            rays,
            element_offsets,
            element_count,
            sample_count,
            pixel_count,
            has_body,
            _TILE_SIDE,
            _ELEMENT_BLOCK_SIZE,
        )
    return images


def project_images(images: Tensor, rays: Tensor, view_indices: Tensor, sample_count: int, has_body: bool) -> Tensor:
    """Project `images`, (views, channels, y, x), to traces, (channels, elements, samples)."""
    _, channel_count, pixel_count, _ = images.shape
    traces = images.new_zeros(channel_count, len(rays), sample_count)
    with torch.cuda.device_of(images):
        _scatter_pixels[len(rays), triton.cdiv(pixel_count**2, _PIXEL_BLOCK_SIZE), channel_count](
            images.contiguous(), traces, rays, view_indices, sample_count, pixel_count, has_body, _PIXEL_BLOCK_SIZE
        )
    return traces
