"""The projector and Fourier resampling in torch: batched, differentiable and on any device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tomoscope.core.arrays import Array
from tomoscope.pat.backends.threads import ParallelFor, run_in_openmp_team
from tomoscope.pat.projector import PathAxis, PixelGrid, Projector
from tomoscope.pat.signals import SamplingPlan

_MAX_INDEX_COUNT = 1 << 24  # pixels x elements in one chunk

type _Backend = Callable[[TensorProjector, Tensor, bool], Tensor]  # (projector, values, is_adjoint)


def convert_to_tensor(array: Array, device: torch.device) -> Tensor:
    """Return `array` as a contiguous tensor on `device`. Real and complex floats become single precision."""
    dtype = {"f": np.float32, "c": np.complex64}.get(array.dtype.kind)
    return torch.as_tensor(np.ascontiguousarray(array, dtype), device=device)


def view_as_real_pairs(spectra: Tensor) -> Tensor:
    """View a complex tensor, (..., n), as interleaved real and imaginary parts, (..., 2 n)."""
    return torch.view_as_real(spectra).flatten(-2)


def view_as_complex_pairs(pairs: Tensor) -> Tensor:
    """View interleaved real and imaginary parts, (..., 2 n), as a complex tensor, (..., n)."""
    return torch.view_as_complex(pairs.unflatten(-1, (-1, 2)))


def compute_traces(spectra: Tensor, sampling: SamplingPlan) -> Tensor:
    """Return the traces, (elements, samples), of `spectra`, (elements, frequencies), on `sampling.axis`."""
    traces = spectra.real.new_zeros(len(spectra), sampling.axis.sample_count)
    block_size = sampling.block_size if spectra.is_cpu else len(spectra)
    for spectra_block, traces_block in zip(spectra.split(block_size), traces.split(block_size), strict=True):
        resampled = torch.fft.irfft(spectra_block, sampling.fft_length, norm="forward")
        torch.mul(resampled[:, sampling.source], sampling.scale, out=traces_block[:, sampling.target])
    return traces


def compute_padded_spectra(traces: Tensor, sampling: SamplingPlan, frequency_count: int) -> Tensor:
    """Return the spectra, (elements, `frequency_count`), of `traces` on `sampling.axis`, zero-padded in time."""
    padded = functional.pad(traces[:, sampling.target], (sampling.source.start, 0))
    spectra = torch.fft.rfft(padded, sampling.fft_length, norm="forward") / sampling.scale
    return functional.pad(spectra, (0, frequency_count - spectra.shape[1]))


@dataclass(frozen=True, eq=False)
class TensorProjector:
    """A batch of projectors, one for each view, with equal pixel and sample counts.

    Images are (views, channels, y, x). Traces are (channels, elements, samples), with the views' elements concatenated.
    """

    projectors: tuple[Projector, ...]
    device: torch.device

    @property
    def pixel_count(self) -> int:
        return self.projectors[0].grid.pixels

    @property
    def sample_count(self) -> int:
        return self.projectors[0].axis.sample_count

    def adjoint(self, traces: Tensor) -> Tensor:
        """Back-project `traces` by delay-and-sum."""
        return _apply_projection(traces, self, True)

    def forward(self, images: Tensor) -> Tensor:
        """Project `images` to traces."""
        return _apply_projection(images, self, False)

    @cached_property
    def _element_counts(self) -> list[int]:
        return [len(projector.positions_mm) for projector in self.projectors]

    @cached_property
    def element_slices(self) -> list[slice]:
        """The range of elements of each view."""
        return [slice(start, stop) for start, stop in pairwise(accumulate(self._element_counts, initial=0))]

    @cached_property
    def element_offsets(self) -> Tensor:
        """The index of each view's first element, followed by the total count, (views + 1,) int32."""
        return convert_to_tensor(np.array([0, *accumulate(self._element_counts)], np.int32), self.device)

    @cached_property
    def view_indices(self) -> Tensor:
        """The view of each element, (elements,)."""
        return convert_to_tensor(np.repeat(np.arange(len(self.projectors)), self._element_counts), self.device)

    @property
    def has_body(self) -> bool:
        return any(projector.body for projector in self.projectors)

    @cached_property
    def ray_parameters(self) -> Tensor:
        """Each element's geometry in units of trace samples, (elements, 12).

        0-1   x and y of the first pixel, relative to the element
        2     the pixel size
        3     the element's squared distance from the image plane
        4     the path length at which sample 0 begins
        5     the body's relative excess slowness
        6-8   the quadratic form Q of its ellipse: xx, xy, yy
        9-10  Q r, where r is the element's position relative to the ellipse's centre
        11    r' Q r - 1
        """
        blocks = []
        for projector in self.projectors:
            x, y, elements, start, (centre_x, centre_y, xx, xy, yy, excess) = projector.kernel_geometry
            element_x, element_y, element_z = elements.T
            pixel_size = projector.grid.spacing_mm / projector.axis.step_mm
            offset_x, offset_y = element_x - centre_x, element_y - centre_y
            gradient_x, gradient_y = xx * offset_x + xy * offset_y, xy * offset_x + yy * offset_y
            level = gradient_x * offset_x + gradient_y * offset_y - 1
            ray_terms = x[0] - element_x, y[0] - element_y, pixel_size, element_z**2, start
            body_terms = excess, xx, xy, yy, gradient_x, gradient_y, level
            blocks.append(np.array(np.broadcast_arrays(*ray_terms, *body_terms)))
        return convert_to_tensor(np.concatenate(blocks, axis=1).T, self.device)


def project_with_numba(projector: TensorProjector, values: Tensor, is_adjoint: bool) -> Tensor:
    """Back-project traces if `is_adjoint`, and otherwise project images, with the CPU kernels."""

    def apply_to_channels(operator: Callable[[Array, ParallelFor], Array], channels: Tensor) -> Tensor:
        if len(channels) not in (3, 4):
            return torch.from_numpy(np.stack([operator(channel, run_in_openmp_team) for channel in channels.numpy()]))
        lanes = torch.stack([*channels, channels[0]][:4], dim=-1)  # four lanes fill a SIMD register
        if is_adjoint:
            lanes[:, 0] = lanes[:, -1] = 0  # avoids a copy in the projector
        return torch.from_numpy(operator(lanes.numpy(), run_in_openmp_team)).permute(2, 0, 1)[: len(channels)]

    if is_adjoint:
        views = zip(projector.projectors, projector.element_slices, strict=True)
        return torch.stack([apply_to_channels(view.adjoint, values[:, elements]) for view, elements in views])
    traces = [apply_to_channels(view.forward, image) for view, image in zip(projector.projectors, values, strict=True)]
    return torch.cat(traces, dim=1)


def project_with_torch(projector: TensorProjector, values: Tensor, is_adjoint: bool) -> Tensor:
    """Back-project traces if `is_adjoint`, and otherwise project images, with indexing operations on any device."""
    if is_adjoint:
        flat_traces = functional.pad(values[..., 1:-1], (1, 1)).flatten(1)
        images = values.new_zeros(len(projector.projectors), len(values), projector.pixel_count, projector.pixel_count)
        for view, indices in _iterate_sample_indices(projector):
            images[view] += flat_traces[:, indices].sum(1)
        return images
    flat_traces = values.new_zeros(values.shape[1], len(projector.ray_parameters) * projector.sample_count)
    for view, indices in _iterate_sample_indices(projector):
        flat_traces.index_add_(1, indices.flatten(), values[view].flatten(1).repeat(1, len(indices)))
    return functional.pad(flat_traces.unflatten(1, (-1, projector.sample_count))[..., 1:-1], (1, 1))


def _iterate_sample_indices(projector: TensorProjector) -> Iterator[tuple[int, Tensor]]:
    """Yield a view index and each pixel's index into the concatenated traces, (elements, y, x), chunk by chunk."""
    pixel_indices = torch.arange(projector.pixel_count, device=projector.device)
    chunk_size = max(1, _MAX_INDEX_COUNT // projector.pixel_count**2)
    for view, element_slice in enumerate(projector.element_slices):
        view_elements = torch.arange(
            element_slice.start, element_slice.stop, device=projector.device, dtype=torch.int32
        )
        for elements in view_elements.split(chunk_size):
            parameters = projector.ray_parameters[elements].T[..., None, None]
            x, y, pixel_size, z_squared, start, excess, xx, xy, yy, gradient_x, gradient_y, c = parameters
            dx, dy = x + pixel_size * pixel_indices, y + pixel_size * pixel_indices[:, None]
            paths = (dx**2 + (dy**2 + z_squared)).sqrt_()
            if projector.has_body:  # the ray t (dx, dy) is inside the ellipse where a t^2 + 2 b t + c < 0
                a = (xx * dx + 2 * xy * dy) * dx + yy * dy**2 + 1e-12
                b = gradient_x * dx + gradient_y * dy
                root = (b**2 - a * c).clamp_(min=0).sqrt_()
                inside_fractions = (((root - b) / a).clamp(max=1) - ((-root - b) / a).clamp(min=0)).clamp(min=0)
                paths *= 1 + excess * inside_fractions
            samples = paths.sub_(start).clamp_(0, projector.sample_count - 1).int()
            yield view, samples.add_(projector.sample_count * elements[:, None, None])


def project_with_triton(projector: TensorProjector, values: Tensor, is_adjoint: bool) -> Tensor:
    """Back-project traces if `is_adjoint`, and otherwise project images, with the CUDA kernels."""
    from tomoscope.pat.backends.triton_kernels import back_project_traces, project_images

    rays, has_body = projector.ray_parameters, projector.has_body
    if is_adjoint:
        return back_project_traces(values, rays, projector.element_offsets, projector.pixel_count, has_body)
    return project_images(values, rays, projector.view_indices, projector.sample_count, has_body)


@cache
def _select_backend(device: torch.device) -> _Backend:
    if device.type != "cuda":
        return project_with_numba if device.type == "cpu" else project_with_torch
    test_projector = TensorProjector((Projector(np.ones((1, 3)), PixelGrid(2, 1.0), PathAxis(0.0, 1.0, 4)),), device)
    try:
        project_with_triton(test_projector, torch.zeros(1, 1, 4, device=device), True)
    except Exception:  # Triton is absent on Windows, and raises various errors without a C compiler or on an old GPU
        return project_with_torch
    return project_with_triton


class _Projection(torch.autograd.Function):
    """The projector or its adjoint. The gradient of each is the other."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, projector: TensorProjector, is_adjoint: bool) -> Tensor:
        ctx.projector, ctx.is_adjoint = projector, is_adjoint
        return _select_backend(values.device)(projector, values.detach(), is_adjoint)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _apply_projection(gradients[0], ctx.projector, not ctx.is_adjoint), None, None


_apply_projection: Callable[[Tensor, TensorProjector, bool], Tensor] = _Projection.apply


def back_project_on_device(device: torch.device, projector: Projector, traces: Array) -> Array:
    """Back-project `traces`, (elements, samples), on `device`, and return the (y, x) image in host memory."""
    return TensorProjector((projector,), device).adjoint(convert_to_tensor(traces, device)[None])[0, 0].cpu().numpy()
