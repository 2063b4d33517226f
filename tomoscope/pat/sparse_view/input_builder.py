"""Building a network's inputs from a sparse view's signals, and converting its correction back to signals."""

from functools import cached_property
from math import sqrt

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from tomoscope.core.arrays import Array
from tomoscope.pat.backends import tensors
from tomoscope.pat.backends.tensors import TensorProjector, convert_to_tensor, view_as_complex_pairs, view_as_real_pairs
from tomoscope.pat.projector import PixelGrid, Projector
from tomoscope.pat.sparse_view.network_inputs import NetworkInputs, get_fourier_transforms
from tomoscope.pat.view import ArrayView

# The wavenumbers, relative to the grid's Nyquist frequency, at which the spectrum conditions the network.
_CONDITION_WAVENUMBERS = np.array([0.02, 0.05, 0.1, 0.2, 0.4, 0.8])
# The missing elements receive the entire correction. An exponent of 1 would restore its low frequencies exactly, but
# would overshoot at high ones, where a subset of the elements aliases.
_MISSING_FRACTION_EXPONENT = 2 / 3


def _compute_rms(values: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(view_as_real_pairs(values) if values.is_complex() else values)
    return norm / sqrt(values.numel()) + 1e-30


def _compute_power(values: Tensor) -> Tensor:
    return (values * values.conj()).real


def _compute_log_envelope_spectra(spectra: Tensor) -> Tensor:
    """Return the spectra of the normalised log envelopes of `spectra`, (channels, elements, frequencies)."""
    analytic_signals = torch.fft.ifft(spectra, 2 * spectra.shape[-1])
    power = functional.avg_pool1d(_compute_power(analytic_signals), 3, 1, 1)
    log_power = (power / (power.mean((1, 2), keepdim=True) + 1e-30) + 1e-3).log()
    envelope_spectra: Tensor = torch.fft.rfft(log_power, norm="forward")[..., :-1]
    return envelope_spectra


def _build_second_difference_matrix(coordinates: Array) -> Array:
    """Return the matrix, (elements, elements), that subtracts from each element the mean of its two neighbours."""
    order = np.argsort(coordinates)
    matrix = np.empty((len(order), len(order)))
    matrix[np.ix_(order, order)] = ndimage.convolve1d(np.eye(len(order)), [-0.5, 1, -0.5], axis=0, mode="nearest")
    return matrix


class InputBuilder:
    """Precomputed for one view's elements and sampling and one working grid. Its methods never synchronise a GPU."""

    def __init__(self, view: ArrayView, grid: PixelGrid, device: torch.device) -> None:
        self._view = view
        self._device = device
        self._window = window = view.build_window(grid)
        measured_count, total_count = len(view.used_elements), len(view.array)
        frequency_count = len(window.wavenumbers)
        self._transforms = get_fourier_transforms(grid.pixels, window.axis.sample_count, device)
        self._sampling, analysis_matrix = window.build_analysis_matrix(view.signals, view.speed_m_s)
        self._analysis_matrix = convert_to_tensor(analysis_matrix, device)
        self._measured_indices = convert_to_tensor(view.used_elements, device)
        self._dense_projector = self._build_projector(np.arange(total_count))
        self._sparse_projector = self._build_projector(view.used_elements)
        self._gains = convert_to_tensor(window.gain / view.array.compute_visibility_weights()[:, None], device)

        self._second_difference = convert_to_tensor(
            _build_second_difference_matrix(view.array.coordinates[view.used_elements]), device
        )
        self._spectral_smoothing = convert_to_tensor(ndimage.gaussian_filter1d(np.eye(frequency_count), 4), device)
        self._angular_coverage = convert_to_tensor(window.angular_coverage, device)
        self._sqrt_wavenumbers = convert_to_tensor(np.sqrt(window.wavenumbers), device)
        is_missing = ~np.isin(np.arange(total_count), view.used_elements)
        self._missing_detail_filter = convert_to_tensor(np.outer(is_missing, 1 - window.angular_coverage), device)
        phases = np.array([[1], [1j], [1], [1]])
        self._residual_filters = convert_to_tensor(phases * window.angular_coverage / measured_count, device)
        self._condition_indices = convert_to_tensor((frequency_count * _CONDITION_WAVENUMBERS).astype(int), device)
        array_conditions = [
            np.log(measured_count / 32),
            np.log(window.pitch_rad * 5),
            view.array.coverage_deg / 90 - 3,
            4 * measured_count / total_count,
        ]
        self._array_conditions = convert_to_tensor(np.array(array_conditions), device)
        self._size_condition = convert_to_tensor(np.log([grid.pixels / 192]), device)
        self._measured_fraction = convert_to_tensor(np.array([measured_count / total_count]), device)

    def _build_projector(self, element_indices: Array) -> TensorProjector:
        positions_mm = self._view.array.positions_mm[element_indices]
        projector = Projector(positions_mm, self._window.grid, self._window.axis, self._view.body)
        return TensorProjector((projector,), self._device)

    def _compute_window_spectra(self, spectra: Tensor) -> Tensor:
        """Convert the spectra of whole traces to those of the window, (elements, wavenumbers)."""
        return view_as_complex_pairs(tensors.compute_traces(spectra, self._sampling) @ self._analysis_matrix)

    def _back_project_channels(self, projector: TensorProjector, channels: list[Tensor]) -> Tensor:
        return projector.adjoint(self._transforms.compute_traces(torch.stack(channels)))

    def build_inputs(
        self, kriged_spectra: Tensor, gains: Tensor, reference_spectra: Tensor | None = None
    ) -> NetworkInputs:
        """Return the inputs for one view.

        `kriged_spectra` and the full view's `reference_spectra` are (all elements, frequencies). `gains` is
        (measured elements,). The expected kriging error is estimated from second differences between elements.
        """
        measured_count, coverage = len(gains), self._angular_coverage
        kriged = self._compute_window_spectra(kriged_spectra)
        recorded_spectra = kriged[self._measured_indices]
        equalised_spectra = recorded_spectra / gains[:, None]
        roughness = view_as_complex_pairs(self._second_difference @ view_as_real_pairs(equalised_spectra))
        spectral_error = _compute_rms(roughness * coverage.sqrt()) + 1e-4 * _compute_rms(equalised_spectra)
        error = spectral_error * (len(coverage) / measured_count) ** 0.5
        normalised_spectra = equalised_spectra / error
        amplitude_spectrum = (_compute_power(normalised_spectra).mean(0) @ self._spectral_smoothing).sqrt()
        amplitude_spectrum = amplitude_spectrum / (amplitude_spectrum.max() + 1e-30)
        whitening = self._sqrt_wavenumbers / (amplitude_spectrum + 0.02)
        unaliased_spectra = normalised_spectra * coverage
        whitening = whitening * (_compute_rms(unaliased_spectra) / _compute_rms(unaliased_spectra * whitening))

        dense_channels = [kriged, kriged * self._missing_detail_filter, kriged * whitening]
        if reference_spectra is not None:
            dense_channels.append(self._compute_window_spectra(reference_spectra))
        dense_images = self._back_project_channels(self._dense_projector, dense_channels) / (error * len(kriged))
        envelopes = _compute_log_envelope_spectra(torch.stack([normalised_spectra, normalised_spectra * whitening]))
        sparse_channels = [recorded_spectra / error, *envelopes, roughness * (coverage / error)]
        sparse_images = self._back_project_channels(self._sparse_projector, sparse_channels) / measured_count

        level_condition = _compute_rms(dense_images[:, 0]).clamp(min=1e-6).log()[None]
        spectrum_conditions = (amplitude_spectrum[self._condition_indices] + 0.01).log() / 2 + 0.7
        conditions = torch.cat([self._array_conditions, level_condition, self._size_condition, spectrum_conditions])
        filters = torch.cat([self._residual_filters[:3], self._residual_filters[3:] * whitening])
        return NetworkInputs(
            images=torch.cat([dense_images[:, :3], sparse_images], dim=1),
            conditions=conditions[None],
            kriging_error=error[None],
            measured_fraction=self._measured_fraction,
            projector=self._sparse_projector,
            spectra=normalised_spectra,
            filters=filters.expand(measured_count, -1, -1),
            gains=self._gains[self._measured_indices],
            reference=dense_images[:, 3:].clone(),
        )

    @cached_property
    def _missing_indices(self) -> Tensor:
        return convert_to_tensor(self._view.missing_elements, self._device)

    @cached_property
    def _missing_projector(self) -> TensorProjector:
        return self._build_projector(self._view.missing_elements)

    def apply_correction(self, kriged_spectra: Tensor, correction: Tensor) -> Tensor:
        """Add the signals of the image `correction`, (1, 1, y, x), to the missing elements' spectra, in place.

        Recorded signals are unchanged, and an added source gets the weak streaks that it has in the full view.
        """
        missing_indices, axis = self._missing_indices, self._window.axis
        total_count, frequency_count = kriged_spectra.shape
        projections = self._missing_projector.forward(self._transforms.apply_ramp_filter(correction))[0]
        spectra = self._transforms.compute_spectra(projections)
        # The inverse of the analysis matrix is its transpose times twice the number of samples in the window.
        inverse_scale = 2 * axis.sample_count * axis.step_mm / self._sampling.axis.step_mm
        scale = inverse_scale / max(len(missing_indices) / total_count, 0.5) ** _MISSING_FRACTION_EXPONENT
        traces = view_as_real_pairs(spectra * (self._gains[missing_indices] * scale)) @ self._analysis_matrix.T
        increments = tensors.compute_padded_spectra(traces, self._sampling, frequency_count)
        view_as_real_pairs(kriged_spectra).index_add_(0, missing_indices, view_as_real_pairs(increments))
        return kriged_spectra
