"""The inputs of the sparse-view networks, and the differentiable data-consistency operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tomoscope.pat.backends.tensors import TensorProjector, convert_to_tensor, view_as_complex_pairs, view_as_real_pairs
from tomoscope.pat.projector import Projector
from tomoscope.pat.window import OVERSAMPLING, SAMPLE_RADIUS_PIXELS, build_image_filters

IMAGE_CHANNELS = ("kriged", "predicted fine", "whitened", "sparse", "envelope", "fine envelope", "aliasing")
CONDITION_COUNT = 12


@dataclass(frozen=True)
class SquareSymmetry:
    """One of the eight symmetries of a square, acting on the last two axes."""

    transpose: bool = False
    flip_axes: tuple[int, ...] = ()

    def __call__(self, images: Tensor) -> Tensor:
        return (images.mT if self.transpose else images).flip(self.flip_axes)

    def transform_projector(self, projector: Projector) -> Projector:
        """Return the projector that gives the transformed image of the same traces."""
        signs = np.array([-1 if axis in self.flip_axes else 1 for axis in (-1, -2)])
        matrix = np.eye(2)[:: -1 if self.transpose else 1] * signs
        body = projector.body
        if body is not None:
            angle_rad = np.radians(body.angle_deg)
            x, y = np.array([np.cos(angle_rad), np.sin(angle_rad)]) @ matrix
            body = replace(body, centre_mm=tuple(body.centre_mm @ matrix), angle_deg=np.degrees(np.arctan2(y, x)))
        grid = replace(projector.grid, centre_mm=tuple(projector.grid.centre_mm @ matrix))
        positions_mm = np.c_[projector.positions_mm[:, :2] @ matrix, projector.positions_mm[:, 2]]
        return Projector(positions_mm, grid, projector.axis, body)


SQUARE_SYMMETRIES = tuple(
    SquareSymmetry(transpose, flip_axes) for transpose in (False, True) for flip_axes in ((), (-1,), (-2,), (-1, -2))
)


class FourierTransforms:
    """The ramp filter of images and the truncated DFT of traces, for one working grid and trace length.

    On a GPU the DFTs are dense matrices, because cuFFT would create a new plan for each element count.
    """

    def __init__(self, pixel_count: int, sample_count: int, device: torch.device) -> None:
        self._taper, self._ramp = (convert_to_tensor(array, device) for array in build_image_filters(pixel_count))
        self._sample_count = sample_count
        self._frequency_count = sample_count // OVERSAMPLING // 2
        self._analysis_matrix: Tensor | None = None
        self._synthesis_matrix: Tensor | None = None
        if device.type != "cpu":
            analysis_matrix = view_as_real_pairs(self.compute_spectra(torch.eye(sample_count))).contiguous()
            synthesis_matrix = self.compute_traces(view_as_complex_pairs(torch.eye(2 * self._frequency_count)))
            self._analysis_matrix = analysis_matrix.to(device)
            self._synthesis_matrix = synthesis_matrix.to(device)

    def apply_ramp_filter(self, images: Tensor) -> Tensor:
        """Taper and ramp-filter full-view `images`, (..., y, x), so that projecting them gives their signals."""
        filtered: Tensor = torch.fft.irfft2(torch.fft.rfft2(images * self._taper) * self._ramp)
        return filtered

    def compute_spectra(self, traces: Tensor) -> Tensor:
        """Transform `traces`, (..., samples), to spectra, (..., frequencies), up to the grid's Nyquist frequency."""
        if self._analysis_matrix is not None:
            return view_as_complex_pairs(traces @ self._analysis_matrix)
        spectra: Tensor = torch.fft.rfft(traces, norm="forward")[..., : self._frequency_count]
        return spectra

    def compute_traces(self, spectra: Tensor) -> Tensor:
        """Transform `spectra`, (..., frequencies), to traces, (..., samples)."""
        if self._synthesis_matrix is not None:
            return view_as_real_pairs(spectra) @ self._synthesis_matrix
        traces: Tensor = torch.fft.irfft(spectra, self._sample_count, norm="forward")
        return traces


get_fourier_transforms = lru_cache(8)(FourierTransforms)


@dataclass(frozen=True, eq=False)
class NetworkInputs:
    """A batch of sparse views on working grids. Signed values are in units of the expected kriging error."""

    images: Tensor  # (views, IMAGE_CHANNELS, y, x)
    conditions: Tensor  # (views, CONDITION_COUNT): array geometry, signal level and spectrum
    kriging_error: Tensor  # (views,): the expected kriging error
    measured_fraction: Tensor  # (views,): of the array's elements
    projector: TensorProjector
    spectra: Tensor  # (elements, frequencies): the data on the projector's axis, up to the grid's Nyquist frequency
    filters: Tensor  # (elements, 4, frequencies): one for each output of `back_project_residuals`
    gains: Tensor  # (elements, 1): scale from circular integrals to signals
    reference: Tensor  # (views, 1, y, x): the full-view image in training; otherwise it has zero channels

    @property
    def kriged(self) -> Tensor:
        return self.images[:, :1]

    @property
    def sparse(self) -> Tensor:
        return self.images[:, 3:4]

    @property
    def _transforms(self) -> FourierTransforms:
        return get_fourier_transforms(self.projector.pixel_count, self.projector.sample_count, self.projector.device)

    @classmethod
    def _list_tensor_fields(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name != "projector"]

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`, which must have equal image sizes."""
        projectors = tuple(projector for batch in batches for projector in batch.projector.projectors)
        tensors = {name: torch.cat([getattr(batch, name) for batch in batches]) for name in cls._list_tensor_fields()}
        return cls(projector=TensorProjector(projectors, batches[0].projector.device), **tensors)

    def map_tensors(self, convert: Callable[[Any], Any], device: torch.device) -> Self:
        """Return a copy with `convert` applied to each tensor, and with its projector on `device`."""
        tensors = {name: convert(getattr(self, name)) for name in self._list_tensor_fields()}
        return replace(self, projector=TensorProjector(self.projector.projectors, device), **tensors)

    def apply_symmetry(self, symmetry: SquareSymmetry) -> Self:
        """Return the inputs for samples that are transformed by `symmetry`."""
        projectors = tuple(map(symmetry.transform_projector, self.projector.projectors))
        projector = TensorProjector(projectors, self.projector.device)
        return replace(self, images=symmetry(self.images), reference=symmetry(self.reference), projector=projector)

    def back_project_residuals(self, sources: Tensor | None = None, variances: Tensor | None = None) -> Tensor:
        """Return four filtered back-projections, (views, 4, y, x), of the data minus the signals of `sources`.

        `sources`, (views, 2, y, x), holds an image and its quadrature component, which absorbs the transducer's phase.
        Outputs 0 and 1 are in phase and in quadrature. Outputs 2 and 3 distribute each sample along its circle in
        proportion to `variances`, (views, 2, y, x), as in Gaussian-process regression; output 3 is also whitened.
        """
        transforms = self._transforms
        filters = self.filters.transpose(0, 1)
        if sources is None or variances is None:
            return self.projector.adjoint(transforms.compute_traces(self.spectra * filters))
        projections = self.projector.forward(torch.cat([transforms.apply_ramp_filter(sources), variances], dim=1))
        source_traces, variance_traces = projections.split(2)
        predicted_spectra = transforms.compute_spectra(source_traces) * self.gains
        residuals = self.spectra - predicted_spectra[0] + 1j * predicted_spectra[1]
        unweighted_traces, weighted_traces = transforms.compute_traces(residuals * filters).split(2)

        normalisation = OVERSAMPLING / 2 / SAMPLE_RADIUS_PIXELS
        sample_variances = functional.avg_pool1d(variance_traces, 2 * OVERSAMPLING) * normalisation
        noise_variances = 0.2 * variances.mean((2, 3)).index_select(0, self.projector.view_indices).T[..., None]
        precisions = (sample_variances + noise_variances).reciprocal()
        weights = functional.interpolate(precisions, weighted_traces.shape[-1], mode="linear")
        images = self.projector.adjoint(torch.cat([unweighted_traces, weighted_traces * weights]))
        unweighted_images, weighted_images = images.split(2, dim=1)
        return torch.cat([unweighted_images, weighted_images * variances], dim=1)

    def simulate_sparse_images(self, images: Tensor) -> Tensor:
        """Return the sparse-view back-projections, (views, 1, y, x), that these elements give of full-view `images`."""
        element_weights = self.filters[:, 0, :1]  # 1 / element count
        return self.projector.adjoint(self._transforms.compute_traces(self._predict_spectra(images) * element_weights))

    def back_project_prediction_and_residual(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the back-projections, each (views, 1, y, x), of the signals of `images` and of the data minus them."""
        predicted = self._predict_spectra(images)
        traces = self._transforms.compute_traces(torch.cat([predicted, self.spectra - predicted]) * self.filters[:, 0])
        return self.projector.adjoint(traces).chunk(2, dim=1)

    def _predict_spectra(self, images: Tensor) -> Tensor:
        transforms = self._transforms
        return transforms.compute_spectra(self.projector.forward(transforms.apply_ramp_filter(images))) * self.gains
