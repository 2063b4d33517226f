"""The interface of the datasets of full and sparse PAT views, and the synthetic dataset."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from tomoscope.core.arrays import Array
from tomoscope.pat.backends.tensors import convert_to_tensor
from tomoscope.pat.detector_array import select_element_indices
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.sparse_view.input_builder import InputBuilder
from tomoscope.pat.sparse_view.kriging import Kriging
from tomoscope.pat.sparse_view.network_inputs import NetworkInputs
from tomoscope.pat.view import ArrayView
from tomoscope.simulator.pat.phantoms import sample_log_uniform
from tomoscope.training.pat.replay_buffer import CountRange, ExampleKind
from tomoscope.training.pat.synthetic import PIXEL_MM, IdealSinogram, RandomRig

_CPU = torch.device("cpu")
_MIN_CACHED_PHANTOMS, _MAX_CACHED_PHANTOMS = 20, 80  # of each size
_RECORDINGS_PER_PHANTOM = 2.5
_VALIDATION_ELEMENT_COUNTS = (8, 16, 32, 64, 128)


def sample_sparse_view(view: ArrayView, rng: np.random.Generator, count_range: CountRange) -> ArrayView:
    """Select a log-uniform number of a full view's elements: evenly spaced (82%), with gaps (12%) or at random."""
    total_count, min_count = len(view.used_elements), count_range[0]
    target_count = sample_log_uniform(rng, *count_range)
    if rng.random() < 0.6:
        target_count = 2.0 ** round(np.log2(target_count))
    elif rng.random() < 0.1:
        target_count *= 2
    element_count = int(np.clip(target_count, min(min_count, total_count), max(total_count // 2, 1)))
    pattern_draw = rng.random()
    offset = rng.integers(total_count if view.array.is_closed else max(total_count // element_count, 1))
    if pattern_draw < 0.06:
        elements = rng.choice(total_count, element_count, replace=False)
    else:
        elements = (select_element_indices(total_count, element_count) + offset) % total_count
    if pattern_draw > 0.88 and element_count > min_count:
        elements = rng.permutation(elements)[: element_count - rng.integers(1, 2 + element_count // 8)]
    return view.select_signals(np.sort(elements))


@dataclass(frozen=True)
class ValidationCase:
    example: NetworkInputs
    interpolation_mse: float  # of the baseline method, in the example's normalised units


def build_example(view: ArrayView, grid: PixelGrid, full_view: ArrayView | None = None) -> NetworkInputs:
    """Build the network's inputs for a sparse `view` on the CPU, with the reference image if `full_view` is known."""
    kriging = Kriging(view, _CPU)
    full_spectra = (
        None if full_view is None else convert_to_tensor(full_view.interpolate_missing_signals().spectra, _CPU)
    )
    spectra, gains, fractions = (convert_to_tensor(array, _CPU) for array in kriging.fit_covariance(view.signals))
    with torch.autocast("cpu", enabled=False):
        return InputBuilder(view, grid, _CPU).build_inputs(kriging(spectra, gains, fractions), gains, full_spectra)


class PatDataset(ABC):
    """Recordings on grids of one or more sizes. Sparse examples are sampled independently of the full ones."""

    @abstractmethod
    def sample_size_index(self, rng: np.random.Generator, progress: float) -> int:
        """Return the index of the next batch's grid size."""

    @abstractmethod
    def sample_full_recording(self, rng: np.random.Generator, size_index: int) -> tuple[ArrayView, PixelGrid]:
        """Return a full view from the training set, and its working grid."""

    @abstractmethod
    def list_validation_recordings(self) -> list[tuple[ArrayView, PixelGrid]]:
        """Return the held-out full views."""

    def sample_sparse_recording(
        self, rng: np.random.Generator, size_index: int, count_range: CountRange
    ) -> tuple[ArrayView, PixelGrid]:
        view, grid = self.sample_full_recording(rng, size_index)
        return sample_sparse_view(view, rng, count_range), grid

    def sample_sparse_images(self, rng: np.random.Generator, batch_size: int) -> Array | None:
        """Return sparse-view images (batch, 1, y, x) that have no traces, or None if the dataset has none."""
        return None

    def create_example(self, rng: np.random.Generator, kind: ExampleKind, count_range: CountRange) -> NetworkInputs:
        """Return a sparse view alone, or a full view together with a subset of its elements."""
        if not kind.has_reference:
            return build_example(*self.sample_sparse_recording(rng, kind.size_index, count_range))
        full_view, grid = self.sample_full_recording(rng, kind.size_index)
        return build_example(sample_sparse_view(full_view, rng, count_range), grid, full_view)

    def create_validation_cases(self) -> list[ValidationCase]:
        cases = []
        for index, (full_view, grid) in enumerate(self.list_validation_recordings()):
            total_count = len(full_view.used_elements)
            element_count = min(_VALIDATION_ELEMENT_COUNTS[index % len(_VALIDATION_ELEMENT_COUNTS)], total_count // 2)
            view = full_view.select_signals(select_element_indices(total_count, element_count))
            inputs = build_example(view, grid, full_view)
            residual = (view.back_project_interpolated(grid) - full_view.back_project(grid)) / float(
                inputs.kriging_error
            )
            cases.append(ValidationCase(inputs, float(np.mean(residual**2))))
        return cases


class SyntheticDataset(PatDataset):
    """Random phantoms on random rigs, with a curriculum from small grids, which are fast, to large ones."""

    def __init__(self, pixel_counts: tuple[int, ...]) -> None:
        self._grids = [PixelGrid(pixel_count, PIXEL_MM) for pixel_count in sorted(pixel_counts)]
        self._sinograms = [deque[IdealSinogram](maxlen=_MAX_CACHED_PHANTOMS) for _ in pixel_counts]

    def sample_size_index(self, rng: np.random.Generator, progress: float) -> int:
        weights = np.exp((3 * progress - 2) * np.linspace(0, 1, len(self._grids)))
        return int(rng.choice(len(weights), p=weights / weights.sum()))

    def sample_full_recording(self, rng: np.random.Generator, size_index: int) -> tuple[ArrayView, PixelGrid]:
        sinograms, grid = self._sinograms[size_index], self._grids[size_index]
        is_new = len(sinograms) < _MIN_CACHED_PHANTOMS or rng.random() < 1 / _RECORDINGS_PER_PHANTOM
        if is_new:
            sinograms.append(IdealSinogram.from_random_phantom(rng, grid.field_mm * rng.uniform(0.9, 1.08)))
        signal_index, clutter_index = rng.integers(len(sinograms), size=2)
        return RandomRig(rng).record_view(sinograms[-1 if is_new else signal_index], sinograms[clutter_index]), grid

    def list_validation_recordings(self) -> list[tuple[ArrayView, PixelGrid]]:
        rng, grid = np.random.default_rng([2**40, 1]), self._grids[-1]
        sinograms = [
            IdealSinogram.from_random_phantom(rng, grid.field_mm) for _ in range(5 * len(_VALIDATION_ELEMENT_COUNTS))
        ]
        return [
            (RandomRig(rng).record_view(sinogram, sinograms[index - 1]), grid)
            for index, sinogram in enumerate(sinograms)
        ]
