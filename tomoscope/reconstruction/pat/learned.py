"""The learned PAT methods."""

from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tomoscope.core.arrays import Array
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.models.cuda_graph import CudaGraphRunner
from tomoscope.models.pa_gan import merge_branches
from tomoscope.models.pa_gan_physics import PhysicsGenerator
from tomoscope.models.pat_networks import Architecture, Network, build_network
from tomoscope.models.weights import read_weights, select_device
from tomoscope.pat.backends import tensors
from tomoscope.pat.projector import PixelGrid, Projector
from tomoscope.pat.sparse_view.amplitudes import build_smoothing_matrix, refit_amplitudes, shrink_weak_corrections
from tomoscope.pat.sparse_view.input_builder import InputBuilder
from tomoscope.pat.sparse_view.kriging import Kriging
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.pat.classical import reconstruct_interpolated
from tomoscope.reconstruction.pat.measurements import PatMeasurements
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.reconstruction.pat.results import build_result, select_back_projector

# A series alternates between a few geometries when the temperature fluctuates or an element is nearly dead.
_PIPELINE_CACHE_SIZE = 4


def reconstruct_with_network(measurements: PatMeasurements, options: PatOptions) -> Result:
    """Estimate the full-view image with the network named by `options.method`."""
    view, grid = measurements.view, measurements.grid
    network = load_network(str(options.method), options.weights, options.device)
    notes = []
    if view.is_complete:
        image = view.back_project(grid, select_back_projector(str(network.device)))
        notes.append(Note(f"No element is missing, so {options.method} returns the back-projection unchanged."))
    else:
        image = network.reconstruct_image(view, grid)
    classical_options = options.model_copy(update={"method": "interpolate"})
    return replace(
        build_result(image, measurements, options, notes),
        weights_sha256=network.sha256,
        compute_classical=partial(reconstruct_interpolated, measurements, classical_options),
    )


@dataclass(frozen=True)
class _PipelineKey:
    """The cache key of a pipeline. `view` is an example of the arrangement, and is not compared."""

    arrangement: tuple[object, ...]
    grid: PixelGrid
    view: ArrayView = field(compare=False)


class _InferencePipeline:
    """A network with its precomputed operators for one element arrangement and one grid."""

    def __init__(self, network: Network, device: torch.device, key: _PipelineKey) -> None:
        view, grid = key.view, key.grid
        working_grid = view.build_working_grid(grid, network.size_multiple)
        self._network = network
        self._kriging = Kriging(view, device)
        self._input_builder = InputBuilder(view, working_grid, device)
        self._sampling = view.signals.plan_sampling(view.speed_m_s, view.compute_path_range_mm(grid))
        projector = Projector(view.array.positions_mm, grid, self._sampling.axis, view.body)
        self._projector = tensors.TensorProjector((projector,), device)
        if isinstance(network, PhysicsGenerator):
            self._smoothing = build_smoothing_matrix(working_grid.pixels, device)
        else:
            self._resampling = [
                tensors.convert_to_tensor(matrix, device) for matrix in working_grid.build_resampling_matrices(grid)
            ]
        self._graph_runner = CudaGraphRunner(self._compute_image, device)

    def __call__(self, view: ArrayView) -> Array:
        return self._graph_runner(*self._kriging.fit_covariance(view.signals))

    def _compute_image(self, spectra: Tensor, gains: Tensor, mixture_weights: Tensor) -> Tensor:
        """Krige the missing signals, add the network's correction and back-project. Returns (y, x)."""
        kriged_spectra = self._kriging(spectra, gains, mixture_weights)
        inputs = self._input_builder.build_inputs(kriged_spectra, gains)
        prediction: Tensor = self._network(inputs)[-1]
        if isinstance(self._network, PhysicsGenerator):
            prediction = shrink_weak_corrections(prediction, inputs, self._smoothing)
            correction = (refit_amplitudes(prediction, inputs, self._smoothing) - inputs.kriged) * inputs.kriging_error
            return self._back_project_spectra(self._input_builder.apply_correction(kriged_spectra, correction))
        x_resampling, y_resampling = self._resampling
        correction = (prediction - inputs.kriged) * inputs.kriging_error
        return self._back_project_spectra(kriged_spectra) + y_resampling @ correction[0, 0] @ x_resampling.T

    def _back_project_spectra(self, spectra: Tensor) -> Tensor:
        """Return the mean back-projection, (y, x), of `spectra`, (elements, frequencies)."""
        traces = tensors.compute_traces(spectra, self._sampling)
        return self._projector.adjoint(traces[None])[0, 0] / len(spectra)


class TrainedNetwork:
    """A network with its weights, on its device."""

    def __init__(self, name: str, weights_path: Path | None, device: str | None) -> None:
        weights = read_weights(name, weights_path)
        self.sha256 = weights.sha256
        self.device = select_device(device)
        self.network: Network = build_network(name, Architecture.parse(weights.config, str(weights.path)))
        weights.load_into(self.network)
        self.network.to(self.device).eval()
        if self.device.type != "cpu":
            merge_branches(self.network)
        self._get_pipeline = lru_cache(_PIPELINE_CACHE_SIZE)(partial(_InferencePipeline, self.network, self.device))

    def reconstruct_image(self, view: ArrayView, grid: PixelGrid) -> Array:
        """Return the kriged image, (y, x) on `grid`, plus the correction that the network makes on its working grid."""
        if not view.signals.spectra.any():
            return np.zeros((grid.pixels, grid.pixels), np.float32)
        return self._get_pipeline(_PipelineKey(view.arrangement, grid, view))(view)


def load_network(name: str, weights_path: Path | None, device: str | None) -> TrainedNetwork:
    """Return a cached network, which is reloaded when the file's modification time changes."""
    modified_ns = weights_path.stat().st_mtime_ns if weights_path and weights_path.is_file() else 0
    return _load_network_version(name, weights_path, device, modified_ns)


@lru_cache(2)
def _load_network_version(
    name: str, weights_path: Path | None, device: str | None, _modified_ns: int
) -> TrainedNetwork:
    return TrainedNetwork(name, weights_path, device)
