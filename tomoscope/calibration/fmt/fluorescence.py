"""The conversion from Born ratio to amount of dye: filter bleed-through, cross-talk and a dilution series."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.calibration.statistics import compute_rms
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.instrument.calibration import Bleed, Crosstalk, Dye
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.phantoms import compute_half_extent_mm, rasterise_targets
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.inverse.noise import Smoother
from tomoscope.fmt.readings import Readings

_BLEED_RELATIVE_DEVIATION = 0.05  # a filter's blocking depends on the angle of incidence
_VOXEL_MM = 0.5
_DIFFERENCE_STEP_MM = 0.1
_MAX_ITERATIONS, _MAX_STEP_MM, _CONVERGED_STEP_MM = 8, 2.0, 0.05
_MAX_POSITION_ERROR_MM = 3.0
_MAX_TUBE_RESIDUAL = 0.15


class TubeFit(NamedTuple):
    """One tube of dye, fitted to the readings."""

    amount_mm2: float
    centre_xyz_mm: Array
    relative_residual: float
    predicted_ratios: Array  # the Born ratio of each illuminated reading


def select_illuminated_readings(readings: Readings) -> Readings:
    """Exclude the readings outside the phantom's outline, which occur when it is off the axis."""
    if len(readings) < 30 or np.quantile(readings.excitation, 0.2) <= 0:
        raise FitError("The phantom transmits too little light, or saturates the camera: check it and the laser.")
    return readings[readings.excitation > 0.1 * np.median(readings.excitation)]


def estimate_throughput(readings: Readings, body: Body) -> float:
    """Return the excitation reading per unit of surface fluence: laser output times camera efficiency."""
    return float(np.median(readings.excitation / body.compute_excitation(readings.sources_mm, readings.detectors_mm)))


def fit_bleed(readings: Readings, body: Body) -> FitReport[Bleed]:
    """Fit a constant Born ratio to a phantom without dye. The residual is in expected standard deviations."""
    readings = select_illuminated_readings(readings)
    ratios, noise = _compute_born_ratios(readings)
    bleed_ratio = float(readings.fluorescence.sum() / readings.excitation.sum())
    residual = compute_rms((ratios - bleed_ratio) / np.hypot(noise, _BLEED_RELATIVE_DEVIATION * bleed_ratio))
    excitation_range = np.array([0, readings.excitation.max()])
    series = (
        PlotSeries("Measured", readings.excitation, readings.fluorescence),
        PlotSeries("Fitted", excitation_range, bleed_ratio * excitation_range, "line"),
    )
    return FitReport(
        Bleed(residual=residual, ratio=bleed_ratio, throughput=estimate_throughput(readings, body)),
        (f"Laser light that passes the emission filter adds {bleed_ratio:.3g} to the Born ratio.",),
        (Plot("Bleed-through", "Excitation", "Through the emission filter", series),),
    )


def fit_tube(readings: Readings, body: Body, tube: SimulatedTarget, *, fit_position: bool = True) -> TubeFit:
    """Fit a tube of known shape to the noise-weighted Born ratios, independently of any reconstruction method.

    The amount (mm²) is a linear least-squares fit. With `fit_position`, Gauss-Newton first refines the centre.
    """
    readings = select_illuminated_readings(readings)
    ratios, noise = _compute_born_ratios(readings)
    whitened_ratios = ratios / noise
    half_extent_mm = compute_half_extent_mm(tube) + _VOXEL_MM
    local_grid = VoxelGrid.from_bounds(-half_extent_mm, half_extent_mm, _VOXEL_MM)
    unit_yield = rasterise_targets([tube.copy_with(centre_xyz_mm=(0, 0, 0), yield_per_mm=1)], local_grid)
    unit_yield /= unit_yield.sum() * _VOXEL_MM**3
    normalisation = body.compute_excitation(readings.sources_mm, readings.detectors_mm) * noise

    def predict_unit_response(centre_mm: Array) -> Array:
        """The whitened ratios of 1 mm² at `centre_mm` (x, y, z)."""
        grid = VoxelGrid(tuple((local_grid.origin_mm + centre_mm[::-1]).tolist()), _VOXEL_MM, local_grid.shape)
        fluorescence = body.compute_fluorescence(readings.sources_mm, readings.detectors_mm, grid, unit_yield)
        return np.asarray(fluorescence / normalisation)

    centre_mm = np.array(tube.centre_xyz_mm)
    response = predict_unit_response(centre_mm)
    for _ in range(_MAX_ITERATIONS if fit_position else 0):
        derivatives = [
            (predict_unit_response(centre_mm + _DIFFERENCE_STEP_MM * direction) - response) / _DIFFERENCE_STEP_MM
            for direction in np.eye(3)
        ]
        amount_mm2, *moments = np.linalg.lstsq(np.stack([response, *derivatives], 1), whitened_ratios)[0]
        step_mm = np.clip(np.array(moments) / (abs(amount_mm2) or 1), -_MAX_STEP_MM, _MAX_STEP_MM)
        if body.compute_depth_mm(centre_mm + step_mm) < 1:
            break
        centre_mm = centre_mm + step_mm
        response = predict_unit_response(centre_mm)
        if np.abs(step_mm).max() < _CONVERGED_STEP_MM:
            break
    amount_mm2 = float(response @ whitened_ratios / (response @ response))
    relative_residual = compute_rms(whitened_ratios - amount_mm2 * response) / (compute_rms(whitened_ratios) or 1)
    return TubeFit(amount_mm2, centre_mm, relative_residual, amount_mm2 * response * noise)


def fit_dye(
    name: str, pmols: Sequence[float], scans: Sequence[Readings], body: Body, tube: SimulatedTarget
) -> FitReport[Dye]:
    """Fit mm² per pmol as the median over tubes of `pmols`, each scanned in the same bore.

    The strongest tube determines the position. The residual is the largest deviation from proportionality, in percent.
    """
    true_pmols = np.array(pmols)
    located_tube = _locate_tube(scans[int(true_pmols.argmax())], body, tube)
    amounts_mm2 = np.array(
        [fit_tube(readings, body, located_tube, fit_position=False).amount_mm2 for readings in scans]
    )
    if amounts_mm2.min() <= 0:
        raise FitError(
            f"The tube of {true_pmols[amounts_mm2.argmin()]:g} pmol gives no signal: start the series higher."
        )

    mm2_per_pmol = float(np.median(amounts_mm2 / true_pmols))
    residuals_percent = 100 * (amounts_mm2 / true_pmols / mm2_per_pmol - 1)
    min_pmol, max_pmol = true_pmols.min(), true_pmols.max()
    fit = Dye(
        name=name, residual=np.abs(residuals_percent).max(), mm2_per_pmol=mm2_per_pmol, range_pmol=(min_pmol, max_pmol)
    )
    amount_series = (
        PlotSeries("Tubes", true_pmols, amounts_mm2),
        PlotSeries("Fitted", np.sort(true_pmols), mm2_per_pmol * np.sort(true_pmols), "line"),
    )
    plots = (
        Plot("Dilution series", "Dye (pmol)", "Amount (mm²)", amount_series, log_x=True, log_y=True),
        Plot("Residuals", "Dye (pmol)", "Percent", (PlotSeries("Tubes", true_pmols, residuals_percent),), log_x=True),
    )
    summary = f"One picomole of {name} gives {mm2_per_pmol:.4g} mm², from {min_pmol:g} to {max_pmol:g} pmol."
    return FitReport(fit, (summary,), plots)


def fit_crosstalk(
    blank_scans: Mapping[str, Readings],
    tube_scans: Mapping[str, Mapping[str, Readings]],
    bodies: Mapping[str, Body],
    tube: SimulatedTarget,
) -> FitReport[Crosstalk]:
    """Fit each channel's bleed-through, and each dye's amount in every channel relative to that in its own.

    `tube_scans` is by dye and then by channel, and the others are by channel. No bleed-through has been subtracted.
    The residual is the largest of the blank's, as in `fit_bleed`.
    """
    bleeds = {channel: fit_bleed(readings, bodies[channel]).fit for channel, readings in blank_scans.items()}
    fractions: dict[str, dict[str, float]] = {}
    for dye, raw_scans in tube_scans.items():
        scans = {
            channel: replace(readings, fluorescence=readings.fluorescence - bleeds[channel].ratio * readings.excitation)
            for channel, readings in raw_scans.items()
        }
        located_tube = _locate_tube(scans[dye], bodies[dye], tube)
        amounts_mm2 = {
            channel: max(fit_tube(readings, bodies[channel], located_tube, fit_position=False).amount_mm2, 0)
            for channel, readings in scans.items()
        }
        fractions[dye] = {channel: amounts_mm2[channel] / amounts_mm2[dye] for channel in scans if channel != dye}
    try:
        fit = Crosstalk(residual=max(bleed.residual for bleed in bleeds.values()), fractions=fractions, bleeds=bleeds)
    except InputError:
        raise FitError("The channels do not separate the dyes: check the tubes' order, and the filters.") from None
    lines = [
        f"{dye} gives {fraction:.1%} of its signal in the channel of {channel}."
        for dye, channel_fractions in fractions.items()
        for channel, fraction in channel_fractions.items()
    ]
    lines += [f"Laser light adds {bleed.ratio:.3g} to the Born ratio of {dye}." for dye, bleed in bleeds.items()]
    return FitReport(fit, tuple(lines), ())


def _locate_tube(readings: Readings, body: Body, tube: SimulatedTarget) -> SimulatedTarget:
    """Return `tube` at its fitted position. Raise FitError unless one tube near the bore explains `readings`."""
    fit = fit_tube(readings, body, tube)
    position_error_mm = np.linalg.norm(fit.centre_xyz_mm - tube.centre_xyz_mm)
    if fit.amount_mm2 <= 0 or fit.relative_residual > _MAX_TUBE_RESIDUAL or position_error_mm > _MAX_POSITION_ERROR_MM:
        raise FitError("The light does not come from one tube in the phantom's bore: check the tube and the filters.")
    return tube.copy_with(centre_xyz_mm=fit.centre_xyz_mm.tolist())


def _compute_born_ratios(readings: Readings) -> tuple[Array, Array]:
    """Return each reading's Born ratio and its estimated standard deviation."""
    ratios = readings.fluorescence / readings.excitation
    scale = np.abs(ratios).mean() or 1.0
    smoother = Smoother(readings.sources_mm, readings.detectors_mm)
    return ratios, scale * smoother.estimate_noise(ratios / scale, readings.excitation / readings.excitation.mean())
