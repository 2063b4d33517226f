"""Model-based reconstruction: a linear signal model and its inversion with total variation (TV)."""

from functools import cached_property

import numpy as np
from scipy import fft

from tomoscope.core.arrays import Array
from tomoscope.pat.projector import PixelGrid, Projector
from tomoscope.pat.view import ArrayView

_FISTA_ITERATION_COUNT = 60
_PROXIMAL_ITERATION_COUNT = 6
_POWER_ITERATION_COUNT = 8


class SignalModel:
    """The operator from a full-view image, (y, x), to a view's spectra, (elements, wavenumbers).

    It is pi |k| times the circular Radon transform. This inverts back-projection, so images have that method's scale.
    """

    def __init__(self, view: ArrayView, grid: PixelGrid) -> None:
        self.view = view
        self.window = view.build_window(grid)
        self.projector = Projector(view.positions_mm, grid, self.window.axis, view.body)
        self._gains = (self.window.gain / view.array.compute_visibility_weights()[view.used_elements, None]).astype(
            np.float32
        )

    @cached_property
    def measured_spectra(self) -> Array:
        return self.window.compute_spectra(self.view.signals, self.view.speed_m_s)

    def _apply_ramp_filter(self, image: Array) -> Array:
        return np.asarray(fft.irfft2(fft.rfft2(image) * self.window.ramp, image.shape))

    def forward(self, image: Array) -> Array:
        """Return the spectra that `image` predicts."""
        traces = self.projector.forward(self._apply_ramp_filter(image * self.window.taper))
        return np.asarray(self._gains * fft.rfft(traces, norm="forward")[:, : len(self.window.wavenumbers)])

    def adjoint(self, spectra: Array) -> Array:
        """Apply the adjoint of `forward` under the real inner product."""
        weighted_spectra = self._gains * spectra / 2  # irfft counts every bin but DC twice
        weighted_spectra[:, 0] *= 2
        image = self.projector.adjoint(fft.irfft(weighted_spectra, self.window.axis.sample_count))
        return np.asarray(self.window.taper * self._apply_ramp_filter(image))

    def compute_relative_residual(self, image: Array) -> float:
        """Return the norm of the measured minus the predicted spectra, relative to that of the measured spectra."""
        residuals = self.measured_spectra - self.forward(image)
        return float(np.linalg.norm(residuals) / (np.linalg.norm(self.measured_spectra) or 1))


def _apply_tv_prox(image: Array, strength: float, dual: Array) -> Array:
    """Approximate argmin |x - `image`|^2 / 2 + `strength` TV(x) by Chambolle's dual projection.

    `dual`, (2, y, x), is updated in place to warm-start the next call.
    """
    zero = np.float32(0)
    for _ in range(_PROXIMAL_ITERATION_COUNT):
        estimate = image + np.diff(dual[0], axis=0, prepend=zero) + np.diff(dual[1], axis=1, prepend=zero)
        dual[0, :-1] += np.diff(estimate, axis=0) / 4.2
        dual[1, :, :-1] += np.diff(estimate, axis=1) / 4.2
        dual *= strength / np.maximum(np.sqrt(dual[0] ** 2 + dual[1] ** 2), strength)
    return np.asarray(estimate)


def _estimate_lipschitz_constant(model: SignalModel, weights: Array, shape: tuple[int, ...]) -> float:
    """Return the largest eigenvalue of the weighted normal operator, by power iteration."""
    vector = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        vector = model.adjoint(weights * model.forward(vector / np.linalg.norm(vector)))
    return float(np.linalg.norm(vector))


def reconstruct_total_variation(view: ArrayView, grid: PixelGrid, initial_image: Array, weight: float) -> Array:
    """Solve weighted least squares with a TV penalty by FISTA. `weight` is relative to the RMS of `initial_image`."""
    model = SignalModel(view, grid)
    # With these weights a gradient step is a filtered back-projection, so all frequencies converge at the same rate.
    weights = model.window.angular_coverage / (model.window.wavenumbers + np.float32(1 / grid.pixels))
    step_size = 0.9 / _estimate_lipschitz_constant(model, weights, initial_image.shape)
    strength = weight * float(np.sqrt(np.mean(initial_image**2))) + 1e-30
    image = extrapolated = initial_image
    dual = np.zeros((2, *image.shape), np.float32)
    for iteration in range(_FISTA_ITERATION_COUNT):
        residuals = model.measured_spectra - model.forward(extrapolated)
        previous_image = image
        image = _apply_tv_prox(extrapolated + step_size * model.adjoint(weights * residuals), strength, dual)
        extrapolated = image + iteration / (iteration + 3) * (image - previous_image)
    return image
