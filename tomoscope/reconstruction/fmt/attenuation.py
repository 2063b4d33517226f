"""Fits a sample's bulk absorption to the transmitted excitation light."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import Calibration
from tomoscope.core.notes import Note
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.readings import Readings
from tomoscope.reconstruction.fmt.body import load_body
from tomoscope.reconstruction.fmt.readings import load_readings

# Standard deviations of the log excitation. Pattern errors are smooth, so more readings do not reduce them.
_PATTERN_ERROR, _LEVEL_ERROR = 0.02, 0.08
_ORGAN_ERROR_FRACTION = (
    0.3  # the fraction of the residual pattern that is confounded with a change of the bulk absorption
)
_MUA_RANGE_PER_MM = (1e-4, 0.3)
_MAX_RESIDUAL, _MAX_RELATIVE_UNCERTAINTY = 0.8, 0.5
_MAX_ITERATIONS, _RELATIVE_TOLERANCE = 8, 0.02


class AttenuationFit(NamedTuple):
    mua_per_mm: float
    uncertainty_per_mm: float  # one standard deviation
    effective_per_mm: float  # sqrt(3 mua (mua + musp))
    log_residuals: Array  # log(reading / model) for each reading, minus the mean

    @property
    def residual(self) -> float:
        return float(self.log_residuals.std())

    @property
    def rejection_reason(self) -> str | None:
        """The reason to reject the fit, if there is one."""
        if self.residual > _MAX_RESIDUAL:
            return "The excitation light does not fit the sample's shape at any absorption."
        if self.uncertainty_per_mm > _MAX_RELATIVE_UNCERTAINTY * self.mua_per_mm:
            return (
                "The excitation light does not determine the absorption; that needs a rig with a 'bleed' calibration."
            )
        return None


def fit_attenuation(
    readings: Readings, sample: Sample, build_body: Callable[[float], Body], calibration: Calibration | None
) -> AttenuationFit:
    """Fit mua by weighted least squares on the log excitation, with secant steps in sqrt(mua).

    `build_body` takes mua in 1/mm. Continuous-wave light cannot separate absorption from scattering, so musp is fixed.
    The spatial pattern is always fitted, and the absolute level too if the rig's throughput is calibrated.
    """
    throughput = calibration.bleed.throughput if calibration and calibration.bleed else None
    log_excitation = np.log(readings.excitation / (throughput or 1))

    def compute_residuals(sqrt_mua: float) -> Array:
        predicted_excitation = build_body(sqrt_mua**2).compute_excitation(readings.sources_mm, readings.detectors_mm)
        return np.asarray(log_excitation - np.log(np.maximum(predicted_excitation, 1e-25)))

    def whiten_vector(values: Array, pattern_error: float) -> Array:
        pattern = (values - values.mean()) / (pattern_error * np.sqrt(len(values)))
        return np.asarray(np.r_[pattern, values.mean() / _LEVEL_ERROR if throughput else 0.0])

    min_sqrt_mua, max_sqrt_mua = np.sqrt(_MUA_RANGE_PER_MM)
    previous_sqrt_mua = float(np.clip(np.sqrt(sample.mua_per_mm), min_sqrt_mua, max_sqrt_mua))
    previous_residuals = compute_residuals(previous_sqrt_mua)
    sqrt_mua = previous_sqrt_mua * (1.2 if previous_sqrt_mua < max_sqrt_mua / 1.2 else 0.8)
    for _ in range(_MAX_ITERATIONS):
        residuals = compute_residuals(sqrt_mua)
        jacobian = (residuals - previous_residuals) / (sqrt_mua - previous_sqrt_mua)
        pattern_error = np.hypot(_PATTERN_ERROR, _ORGAN_ERROR_FRACTION * residuals.std())
        whitened_jacobian = whiten_vector(jacobian, pattern_error)
        sensitivity = float(np.linalg.norm(whitened_jacobian)) + 1e-9
        step = whitened_jacobian @ whiten_vector(residuals, pattern_error) / sensitivity**2
        previous_residuals, previous_sqrt_mua = residuals, sqrt_mua
        sqrt_mua = float(np.clip(sqrt_mua - step, min_sqrt_mua, max_sqrt_mua))
        if abs(sqrt_mua / previous_sqrt_mua - 1) < _RELATIVE_TOLERANCE:
            break
    residuals = residuals + jacobian * (sqrt_mua - previous_sqrt_mua)
    mua_per_mm = sqrt_mua**2
    return AttenuationFit(
        float(f"{mua_per_mm:.3g}"),
        2 * sqrt_mua / sensitivity,
        float(np.sqrt(3 * mua_per_mm * (mua_per_mm + sample.musp_per_mm))),
        residuals - residuals.mean(),
    )


def fit_scan_attenuation(scan: Scan, sample: Sample, dye: str | None = None) -> tuple[AttenuationFit, Readings]:
    """Fit the first time point, so that a series has one value. Return the fit and the readings that it used."""

    def build_body(mua_per_mm: float) -> Body:
        return load_body(scan, sample.copy_with(mua_per_mm=mua_per_mm))[0]

    readings, _ = load_readings(scan, load_body(scan, sample)[0], dye=dye)
    calibration = scan.header.calibration and scan.header.calibration.select_dye(scan.header.resolve_dye(dye))
    return fit_attenuation(readings, sample, build_body, calibration), readings


def apply_measured_attenuation(scan: Scan, sample: Sample, dye: str | None = None) -> tuple[Sample, Note]:
    """Return `sample` with the fitted absorption, or unchanged if the fit is rejected, and a note on the outcome."""
    fit, _ = fit_scan_attenuation(scan, sample, dye)
    if fit.rejection_reason:
        return sample, Note(f"{fit.rejection_reason} The sample's own mua_per_mm was used.")
    message = f"The excitation light gave an absorption of {fit.mua_per_mm:g}/mm, for {sample.mua_per_mm:g} stated."
    return sample.copy_with(mua_per_mm=fit.mua_per_mm), Note(message)
