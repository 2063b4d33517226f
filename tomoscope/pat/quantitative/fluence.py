"""The fluence in a body at each wavelength, fitted jointly with the images' scale and the water path.

An image is absorption x fluence, in an unknown unit. Given that unit, it is the sink of the diffusion equation, which
then gives the fluence. The unit, the water path and the tissue's water fraction are those for which image / fluence is
closest to a mixture of the spectra, under Gaussian priors. Without redundant wavelengths, only the priors apply.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, optimize

from tomoscope.core.arrays import Array
from tomoscope.pat.quantitative.diffusion import PlanarDiffusionSolver, compute_near_field
from tomoscope.pat.spectra import compute_absorption_per_mm

# Soft tissue: the reduced scattering at 800 nm, and the exponent of its power law.
_SCATTERING_PER_MM, _SCATTERING_EXPONENT = 0.9, 1.3
# The priors. The least absorbing quarter of the tissue in a shell under the skin is assumed to be muscle.
_MUSCLE_DEPTH_RANGE_MM = (0.8, 2.5)
_MUSCLE_BLOOD_FRACTION, _MUSCLE_SATURATION, _LOG_MUSCLE_DEVIATION = 0.035, 0.6, 0.5
_MUSCLE_PERCENTILE = 25
# The inner half of the depth holds organs. This prior stops the solution from diverging where the fluence is low.
_CORE_MUSCLE_RATIO, _LOG_CORE_DEVIATION = 2.5, 0.4
_WATER_FRACTION, _WATER_FRACTION_DEVIATION = 0.65, 0.2
_WATER_PATH_DEVIATION_MM = 25.0
# The spectral residual's error model.
_MIN_FITTED_DEPTH_MM = 1.2  # skin may hold melanin, and diffusion is inaccurate there
_RELATIVE_ERROR = 0.015
_INDEPENDENT_SAMPLE_COUNT = 15  # model errors are correlated over millimetres
_OUTLIER_SQUARED_RESIDUAL = 4.0
_LOW_FLUENCE = 0.1  # the model's relative error grows below this fraction of the incident fluence
# Below this fraction of the incident fluence, the absorption tends to muscle's, so that the solution stays positive.
_REGULARISATION_FLUENCE = 0.03
_MIN_SHIELDING_FACTOR = 0.3
_MIN_RELATIVE_ABSORPTION = 0.05  # of the shell's mean
_INITIAL_SHELL_MUSCLE_RATIO = 1.5
_MAX_ITERATION_COUNT = 15
_MAX_LOG_STEP, _LOG_TOLERANCE = 0.3, 0.004
BINNING = 2  # the fit runs on blocks of BINNING x BINNING pixels


@dataclass(frozen=True)
class FluenceFit:
    fluence: Array  # (wavelengths, y, x), as a fraction of the laser's, so including the loss in the water path
    water_signal: Array  # (wavelengths,): image / fluence of the tissue's water
    water_path_mm: float
    water_path_deviation_mm: float  # the posterior standard deviation


def fit_fluence(
    images: Array,
    body: Array,
    spacing_mm: float,
    wavelengths_nm: Sequence[float],
    mixing_matrix: Array,
    water_path_mm: float,
    is_water_path_known: bool,
) -> FluenceFit:
    """Fit `images`, (wavelengths, y, x) with no background, inside the mask `body`.

    `mixing_matrix` is (wavelengths, spectra). `water_path_mm` is the prior's mean, unless `is_water_path_known`.
    """
    scattering_per_mm = _SCATTERING_PER_MM * (np.asarray(wavelengths_nm) / 800) ** -_SCATTERING_EXPONENT
    near_field = compute_near_field(images * body, scattering_per_mm, spacing_mm)
    problem = _FluenceProblem(
        images, near_field, body, spacing_mm, wavelengths_nm, scattering_per_mm, mixing_matrix, water_path_mm,
        is_water_path_known,
    )  # fmt: skip
    diffuse_fluence, (log_scale, water_path_mm, water_fraction), path_deviation_mm = problem.solve()

    binned_fluence = np.zeros((len(images), *problem.mask.shape), np.float32)
    binned_fluence[:, problem.mask] = diffuse_fluence
    nearest_y, nearest_x = ndimage.distance_transform_edt(~problem.mask, return_distances=False, return_indices=True)
    upsampling = ndimage.zoom(np.eye(len(problem.mask)), (BINNING, 1), order=1, mode="nearest", grid_mode=True)
    upsampled_fluence = upsampling @ binned_fluence[:, nearest_y, nearest_x] @ upsampling.T
    transmittance = np.exp(-water_path_mm * problem.water_per_mm)[..., None]
    shielded_fluence = np.maximum(
        upsampled_fluence - np.exp(log_scale) / transmittance * near_field, _MIN_SHIELDING_FACTOR * upsampled_fluence
    )
    water_signal = water_fraction * problem.water_per_mm[:, 0] / np.exp(log_scale)
    return FluenceFit(
        (shielded_fluence * transmittance).astype(np.float32), water_signal, float(water_path_mm), path_deviation_mm
    )


def _bin_pixels(images: Array) -> Array:
    bin_count = images.shape[-1] // BINNING
    return np.asarray(images.reshape(*images.shape[:-2], bin_count, BINNING, bin_count, BINNING).mean(axis=(-3, -1)))


class _FluenceProblem:
    """Newton steps on the fluence alternate with Gauss-Newton steps on (log scale, water path, water fraction).

    Arrays are (wavelengths, pixels), over the binned pixels in the body. scale x image is absorption x fluence.
    """

    def __init__(
        self,
        images: Array,
        near_field: Array,
        body: Array,
        spacing_mm: float,
        wavelengths_nm: Sequence[float],
        scattering_per_mm: Array,
        mixing_matrix: Array,
        water_path_mm: float,
        is_water_path_known: bool,
    ) -> None:
        self.mask = _bin_pixels(body) >= 0.5
        self._solver = PlanarDiffusionSolver(self.mask, BINNING * spacing_mm)
        self._scattering_per_mm = scattering_per_mm
        self._images = _bin_pixels(images)[:, self.mask].astype(float)
        self._smooth_images, smooth_products = (
            ndimage.gaussian_filter(_bin_pixels(values), (0, 1, 1))[:, self.mask].astype(float)
            for values in (images, images * near_field)
        )
        mean_signal = np.abs(self._images).mean()
        self._near_field = smooth_products / np.maximum(self._smooth_images, 0.05 * mean_signal)  # signal-weighted
        self._image_deviations = _RELATIVE_ERROR * (np.maximum(self._smooth_images, 0).mean(axis=0) + mean_signal)
        depth_mm = (ndimage.distance_transform_edt(self.mask)[self.mask] - 0.5) * BINNING * spacing_mm
        self._is_shell = (depth_mm > _MUSCLE_DEPTH_RANGE_MM[0]) & (depth_mm < _MUSCLE_DEPTH_RANGE_MM[1])
        self._is_core = depth_mm > depth_mm.max() / 2
        self._is_fitted = depth_mm > _MIN_FITTED_DEPTH_MM

        oxy_per_mm, deoxy_per_mm, self.water_per_mm = (
            compute_absorption_per_mm(name, wavelengths_nm)[:, None] for name in ("HbO2", "Hb", "water")
        )
        blood_per_mm = _MUSCLE_SATURATION * oxy_per_mm + (1 - _MUSCLE_SATURATION) * deoxy_per_mm
        self._muscle_per_mm = _MUSCLE_BLOOD_FRACTION * blood_per_mm + _WATER_FRACTION * self.water_per_mm
        self._residual_projector = np.eye(len(images)) - mixing_matrix @ np.linalg.pinv(mixing_matrix)
        self._expected_path_mm = water_path_mm
        self._is_free = np.array([True, not is_water_path_known, True])

    def solve(self) -> tuple[Array, Array, float]:
        """Return the diffuse fluence, relative to the incident one; the parameters; and the water path's deviation."""
        no_sources = np.empty((0, self._images.shape[1]))
        optics = zip(self._scattering_per_mm, self._muscle_per_mm, strict=True)
        fluence = np.concatenate([self._solver.solve(*pair, no_sources) for pair in optics])
        parameters = np.array([0, self._expected_path_mm, _WATER_FRACTION])
        ratios = self._compute_muscle_ratios(self._compute_scales(parameters) * self._smooth_images / fluence)
        parameters[0] = -np.log(ratios[self._is_shell].mean() / _INITIAL_SHELL_MUSCLE_RATIO)
        for iteration in range(_MAX_ITERATION_COUNT):
            scales = self._compute_scales(parameters)
            fluence, derivative = self._update_fluence(fluence, scales)
            if iteration == 0:
                continue  # the first step on the fluence is too far from convergence to linearise about
            step, path_deviation_mm = self._compute_parameter_step(parameters, scales, fluence, derivative)
            log_steps = step[0] + step[1] * self.water_per_mm
            log_step_size = np.abs(log_steps).max()
            step_length = _MAX_LOG_STEP / max(log_step_size, _MAX_LOG_STEP)
            parameters += step_length * step
            fluence = np.maximum(fluence + step_length * log_steps * derivative, fluence / 3)
            if log_step_size < _LOG_TOLERANCE:
                break
        return fluence, parameters, path_deviation_mm

    def _compute_scales(self, parameters: Array) -> Array:
        return np.asarray(np.exp(parameters[0] + parameters[1] * self.water_per_mm))

    def _compute_muscle_ratios(self, absorption: Array) -> Array:
        """Return each pixel's absorption over that of muscle, averaged over the wavelengths and kept positive."""
        ratios = (absorption / self._muscle_per_mm).mean(axis=0)
        return np.asarray(np.maximum(ratios, _MIN_RELATIVE_ABSORPTION * np.abs(ratios[self._is_shell]).mean()))

    def _update_fluence(self, fluence: Array, scales: Array) -> tuple[Array, Array]:
        """Take one Newton step. Return the fluence, and its derivative with respect to the log of `scales`."""
        absorbed_energy = np.maximum(scales * self._images, 0)
        floor = _REGULARISATION_FLUENCE**2
        denominator = fluence**2 + floor
        absorption = (absorbed_energy * fluence + floor * self._muscle_per_mm) / denominator
        # The derivative of the sink, absorption x fluence, with respect to the fluence.
        sink_derivatives = floor * np.maximum(
            2 * absorbed_energy * fluence + self._muscle_per_mm * (floor - fluence**2), 0
        )
        sink_derivatives /= denominator**2
        sources = np.stack(
            [(sink_derivatives - absorption) * fluence, -absorbed_energy * fluence**2 / denominator], axis=1
        )
        systems = zip(self._scattering_per_mm, sink_derivatives, sources, strict=True)
        incident, correction, derivative = np.stack([self._solver.solve(*system) for system in systems], axis=1)
        return np.maximum(incident + correction, fluence / 3), derivative

    def _compute_parameter_step(
        self, parameters: Array, scales: Array, diffuse_fluence: Array, derivative: Array
    ) -> tuple[Array, float]:
        """Return a bounded Gauss-Newton step on the priors and the spectral residual, which has a Cauchy loss.

        The second value is the water path's posterior standard deviation in mm.
        """
        near_field = scales * self._near_field
        is_limited = diffuse_fluence - near_field < _MIN_SHIELDING_FACTOR * diffuse_fluence
        fluence = np.where(is_limited, _MIN_SHIELDING_FACTOR * diffuse_fluence, diffuse_fluence - near_field)
        # The derivative of log(absorption) with respect to log(scale).
        gains = 1 - np.where(is_limited, derivative / diffuse_fluence, (derivative - near_field) / fluence)
        absorption = scales * self._smooth_images / fluence
        deviations = self._image_deviations * (scales / fluence).mean(axis=0)
        deviations *= np.hypot(1, _LOW_FLUENCE / fluence.mean(axis=0))

        def project_to_residuals(values: Array) -> Array:
            return np.asarray((self._residual_projector @ values / deviations)[:, self._is_fitted])

        residuals = project_to_residuals(absorption - parameters[2] * self.water_per_mm)
        # The deviations vary with the scale, so that a smaller scale does not reduce the loss by itself.
        columns = [
            project_to_residuals(absorption * log_gains) - residuals * log_gains.mean(axis=0)[self._is_fitted]
            for log_gains in (gains, gains * self.water_per_mm)
        ]
        jacobian = np.stack([*columns, project_to_residuals(-self.water_per_mm)])
        weights = _INDEPENDENT_SAMPLE_COUNT / residuals.shape[1]
        weights /= 1 + (residuals**2).sum(axis=0) / _OUTLIER_SQUARED_RESIDUAL
        weighted_jacobian = (jacobian * weights).reshape(3, -1)

        prior_errors, prior_jacobian = self._linearise_priors(parameters, absorption, gains)
        hessian = weighted_jacobian @ jacobian.reshape(3, -1).T + prior_jacobian.T @ prior_jacobian
        gradient = weighted_jacobian @ residuals.ravel() + prior_jacobian.T @ prior_errors

        is_free = self._is_free
        lower_bounds, upper_bounds = (
            np.array([[-np.inf, 0, 0], [np.inf, 2 * self._expected_path_mm, 1]]) - parameters
        )[:, is_free]
        cholesky_factor = np.linalg.cholesky(hessian[np.ix_(is_free, is_free)])
        step = np.zeros(3)
        step[is_free] = optimize.lsq_linear(
            cholesky_factor.T,
            -np.linalg.solve(cholesky_factor, gradient[is_free]),
            (lower_bounds, upper_bounds),
            "bvls",
        ).x
        return step, float(np.sqrt(np.linalg.inv(hessian)[1, 1]))

    def _linearise_priors(self, parameters: Array, absorption: Array, gains: Array) -> tuple[Array, Array]:
        """Return the errors of the four priors, and their Jacobian, in standard deviations."""
        ratios = self._compute_muscle_ratios(absorption)
        shell_gain = gains[:, self._is_shell].mean()
        core_gain = np.average(gains[:, self._is_core].mean(axis=0), weights=ratios[self._is_core])
        errors = [
            np.log(np.percentile(ratios[self._is_shell], _MUSCLE_PERCENTILE)),
            np.log(ratios[self._is_core].mean() / _CORE_MUSCLE_RATIO),
            parameters[1] - self._expected_path_mm,
            parameters[2] - _WATER_FRACTION,
        ]
        log_scale_gradient = np.array([1, self.water_per_mm.mean(), 0])
        jacobian = np.array([shell_gain * log_scale_gradient, core_gain * log_scale_gradient, (0, 1, 0), (0, 0, 1)])
        deviations = np.array(
            [_LOG_MUSCLE_DEVIATION, _LOG_CORE_DEVIATION, _WATER_PATH_DEVIATION_MM, _WATER_FRACTION_DEVIATION]
        )
        return errors / deviations, jacobian / deviations[:, None]
