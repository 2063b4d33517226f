"""One FMT inverse problem: a forward operator, normalised Born ratios and their noise."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.fmt.forward.body import MIN_FLUENCE
from tomoscope.fmt.inverse.operator import ForwardOperator

_LOG_OPTICS_PRIOR_STD = np.array([0.12, 0.4])  # of the sample's nominal (musp, mua)
_EFFECTIVE_READING_COUNT = 12  # model errors are spatially correlated, so few readings are independent


@dataclass(frozen=True, eq=False)
class InverseProblem:
    """The ratios are normalised to unit mean magnitude, so every solver is equivariant to the amount of dye."""

    operator: ForwardOperator
    ratios: Array  # (readings,): fluorescence / excitation, normalised
    noise: Array  # (readings,): standard deviation of each ratio
    scale: float  # converts amounts that fit the normalised ratios to mm^2
    excitation_misfit: Array  # (readings,): log(measured / modelled excitation), minus its median

    @classmethod
    def from_readings(cls, operator: ForwardOperator, excitation: Array, fluorescence: Array) -> Self:
        """Build from `excitation` and `fluorescence`, which have one value for each reading before binning."""
        ratios = operator.binning @ (fluorescence / excitation)
        scale = float(np.abs(ratios).mean()) or 1.0
        noise = operator.smoother.estimate_noise(ratios / scale, operator.binning @ (excitation / excitation.mean()))
        misfit = operator.binning @ np.log(excitation / np.maximum(operator.excitation, MIN_FLUENCE))
        misfit = (misfit - np.median(misfit)).clip(-2, 2)
        return cls(operator, ratios / scale, noise, scale / _estimate_scattering_factor(operator, misfit), misfit)

    @cached_property
    def whitened_modes(self) -> Array:
        """The operator's modes divided by the noise, (readings, modes)."""
        modes: Array = self.operator.modes / self.noise[:, None]
        return modes

    def compute_relative_residual(self, amounts: Array) -> float:
        """Return the relative norm of the whitened residuals for a (z, y, x) volume of `amounts` in mm^2."""
        residuals = (self.ratios - self.operator.predict_ratios(amounts) / self.scale) / self.noise
        return float(np.linalg.norm(residuals) / (np.linalg.norm(self.ratios / self.noise) or 1))


def _estimate_scattering_factor(operator: ForwardOperator, misfit: Array) -> float:
    """Return true / modelled musp, by ridge regression of the excitation misfit. Born ratios are proportional to it."""
    jacobian = (operator.optics_jacobian - operator.optics_jacobian.mean(0)) * _LOG_OPTICS_PRIOR_STD
    misfit = misfit - misfit.mean()
    residuals = misfit - jacobian @ np.linalg.lstsq(jacobian, misfit)[0]
    noise_variance = (residuals.var() + 0.003**2) * len(misfit) / _EFFECTIVE_READING_COUNT
    z_scores = np.linalg.solve(jacobian.T @ jacobian + noise_variance * np.eye(2), jacobian.T @ misfit)
    return float(np.exp(z_scores[0].clip(-2, 2) * _LOG_OPTICS_PRIOR_STD[0]))
