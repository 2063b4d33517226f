"""The FMT routines: the phantom that each requests, and the frames that it acquires."""

import math
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.fmt.alignment import compute_axis_shift_mm, fit_axis, fit_spot
from tomoscope.calibration.fmt.fluorescence import (
    estimate_throughput,
    fit_bleed,
    fit_crosstalk,
    fit_dye,
    fit_tube,
    select_illuminated_readings,
)
from tomoscope.calibration.fmt.sensor import FramePair, fit_dark, fit_flat, fit_gain
from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.core.channels import EXCITATION, FLUORESCENCE
from tomoscope.core.fmt_simulation import SIMULATED_MM2_PER_PMOL, SimulatedTarget
from tomoscope.core.instrument.calibration import (
    Axis,
    Bleed,
    Crosstalk,
    Dark,
    Dye,
    Flat,
    Gain,
    Reference,
    Spot,
    find_dye_name,
)
from tomoscope.core.protocol import compute_uniform_angles_deg
from tomoscope.core.record import Record
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.body_factory import build_body
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.phantoms import compute_half_extent_mm
from tomoscope.fmt.readings import Readings
from tomoscope.reconstruction.fmt.readings import compute_pixel_weights, extract_surface_readings
from tomoscope.workflows.calibrate.station import FmtStation
from tomoscope.workflows.live import Shot

_EMPTY_STAGE_PROMPT = "Take everything off the stage, and close the enclosure."
_BLANK_BLOCK_PROMPT = "Stand the blank block in the middle of the stage, and close the enclosure."
_ROD_PROMPT = "Stand the rod in the middle of the stage, and close the enclosure."
_QC_PHANTOM_PROMPT = (
    "Stand the QC phantom in the middle of the stage with its mark on the stage's, and close the enclosure."
)
_POSITION_KEYS = ("x_mm", "y_mm", "z_mm")
_MAX_TARGET_ERROR_MM = 2.0
_SPOT_PITCH_MM = 0.5  # averaging over 2 mm patches would bias the fitted spot by 3%
_DARK_EXPOSURE_DIFFERENCE_MS = 2000.0
_RAMP_FRACTIONS = (0.1, 0.4, 0.7, 1.0)
_MAX_RAMP_EXPOSURE_MS = 3000.0
_EM_SETTING_COUNT = 4
_MAX_SATURATED_FRACTION = 0.005
_CROSSTALK_PMOL = 60  # in a simulated tube; the fit does not use it


class DyeInputs(Record):
    probe: str = Field("ICG", min_length=1, max_length=80, pattern=r"\w", description="As samples will name it")
    pmol: tuple[PositiveFloat, ...] = Field(
        (2, 6, 20, 60, 200), min_length=3, max_length=24, description="In each tube"
    )

    @model_validator(mode="after")
    def _validate_pmol_range(self) -> Self:
        if not 10 <= max(self.pmol) / min(self.pmol) <= 1e6:
            raise ValueError("the largest pmol must be from ten to a million times the smallest")
        return self


def calibrate_dark(station: FmtStation) -> FitReport[Dark]:
    with station.load_phantom(_EMPTY_STAGE_PROMPT, None):
        return _measure_dark(station)


def calibrate_flat(station: FmtStation) -> FitReport[Flat]:
    with station.load_phantom(_EMPTY_STAGE_PROMPT, None):
        return fit_flat(np.mean(station.acquire_silhouettes([0.0] * 3), 0), station.geometry.base_row)


def calibrate_gain(station: FmtStation) -> FitReport[Gain]:
    """Record an exposure ramp of one constant scene at each EM setting."""
    camera, settings = station.profile.camera, [1]
    if camera.max_em_gain >= (min_em_gain := station.rig.camera.read_min_em_gain()):
        em_gains = np.geomspace(min_em_gain, camera.max_em_gain, _EM_SETTING_COUNT)
        settings += sorted({round(em_gain) for em_gain in em_gains})
    ramps, darks = {}, {}
    with station.load_phantom(_BLANK_BLOCK_PROMPT, station.phantoms.block):
        full_scale_ms, power_mw = _select_ramp_illumination(station)
        for index, setting in enumerate(settings):
            station.operator.progress(index / len(settings), f"Photon transfer at EM gain {setting}")
            max_exposure_ms = min(full_scale_ms / setting, _MAX_RAMP_EXPOSURE_MS)
            max_exposure_ms = max(max_exposure_ms, camera.min_exposure_ms / _RAMP_FRACTIONS[0])
            shots = [
                Shot(EXCITATION, round(fraction * max_exposure_ms, 3), setting, power_mw)
                for fraction in _RAMP_FRACTIONS
            ]
            darks[setting] = station.acquire_dark(shots[0])
            repeat_count = 3 if setting == 1 else 1
            pairs = [station.session.take([shot] * 2) for shot in shots * repeat_count]
            for frame in pairs[-1]:
                if frame.record.em_gain != setting or frame.saturated.mean() > _MAX_SATURATED_FRACTION:
                    raise FitError(f"The block is too bright for em_gain={setting}: add a neutral density filter.")
            ramps[setting] = [
                FramePair(first.record.exposure_ms or 0.0, first.data, second.data) for first, second in pairs
            ]
    return fit_gain(ramps, darks, compute_pixel_weights(station.calibration, darks[1].shape) > 0)


def calibrate_axis(station: FmtStation) -> FitReport[Axis]:
    with station.load_phantom(_BLANK_BLOCK_PROMPT, station.phantoms.block):
        return _measure_axis(station, view_count=8)


def calibrate_spot(station: FmtStation) -> FitReport[Spot]:
    rod, geometry, angles_deg = _build_cylinder(station.phantoms.rod), station.geometry, compute_uniform_angles_deg(16)
    with station.load_phantom(_ROD_PROMPT, station.phantoms.rod):
        views = station.acquire_views([station.session.meter_exposure(Shot(angle_deg=0.0))], angles_deg)
    readings = [
        extract_surface_readings([view], rod, geometry, station.calibration, pitch_mm=_SPOT_PITCH_MM) for view in views
    ]
    return fit_spot(readings, [geometry.compute_azimuth_rad(angle_deg) for angle_deg in angles_deg], rod, geometry)


def calibrate_bleed(station: FmtStation) -> FitReport[Bleed]:
    with station.load_phantom(_BLANK_BLOCK_PROMPT, station.phantoms.block):
        return fit_bleed(station.acquire_readings(4, subtract_bleed=False), build_body(station.phantoms.block))


def calibrate_crosstalk(station: FmtStation) -> FitReport[Crosstalk]:
    """Scan the blank block, and then a tube of each dye alone, in every dye's channel."""
    block, dyes = station.phantoms.block, list(station.profile.dyes)

    def scan_channels() -> dict[str, Readings]:
        return {channel: station.acquire_readings(3, channel, subtract_bleed=False) for channel in dyes}

    with station.load_phantom(_BLANK_BLOCK_PROMPT, block):
        blank_scans = scan_channels()
    tube_scans = {}
    for dye in dyes:
        instruction = f"Put a tube of {dye} alone in the block's bore, and close the enclosure."
        with station.load_phantom(instruction, block, _fill_simulated_tube(station, _CROSSTALK_PMOL), dye=dye):
            tube_scans[dye] = scan_channels()
    bodies = {channel: station.build_block(channel) for channel in dyes}
    return fit_crosstalk(blank_scans, tube_scans, bodies, station.phantoms.bore)


def calibrate_dye(station: FmtStation, inputs: DyeInputs) -> FitReport[Dye]:
    """Fit a dilution series of `inputs.probe`. If it is a dye of the profile, use that dye's laser and filters."""
    dye, scans = find_dye_name(inputs.probe, station.profile.dyes), []
    amounts_pmol = sorted(inputs.pmol)  # ascending order minimises the effect of carry-over
    for amount_pmol in amounts_pmol:
        instruction = (
            f"Put the tube with {amount_pmol:g} pmol of {inputs.probe} in the block's bore, and close the enclosure."
        )
        with station.load_phantom(instruction, station.phantoms.block, _fill_simulated_tube(station, amount_pmol)):
            scans.append(station.acquire_readings(3, dye))
    return fit_dye(inputs.probe.strip(), amounts_pmol, scans, station.build_block(dye), station.phantoms.bore)


def _fill_simulated_tube(station: FmtStation, pmol: float) -> SimulatedTarget:
    bore = station.phantoms.bore
    volume_mm3 = np.pi * np.prod(compute_half_extent_mm(bore)) * (2 if bore.height_mm else 4 / 3)
    return bore.copy_with(yield_per_mm=min(pmol * SIMULATED_MM2_PER_PMOL / volume_mm3, 1))


def record_reference(station: FmtStation) -> FitReport[Reference]:
    with station.load_phantom(_QC_PHANTOM_PROMPT, station.phantoms.block, station.phantoms.standard):
        return _measure_qc_phantom(station, _measure_dark(station).fit)


def measure_qc_metrics(station: FmtStation, reference: Reference, metrics: dict[str, float]) -> None:
    """Add the metrics named in limits.yaml to `metrics`, so that those measured before a `FitError` are retained."""
    geometry, calibration = station.geometry, station.calibration
    known_hot_pixels = calibration.dark.hot_pixels if calibration and calibration.dark else ()
    with station.load_phantom(_QC_PHANTOM_PROMPT, station.phantoms.block, station.phantoms.standard):
        dark_report = _measure_dark(station)
        if dark_report.problem:
            raise FitError(dark_report.problem)
        metrics["new_hot_pixels"] = len(set(dark_report.fit.hot_pixels) - set(known_hot_pixels))
        if station.profile.backlight:
            axis = _measure_axis(station, view_count=4).fit
            metrics["axis_shift"] = compute_axis_shift_mm(axis, geometry)
            metrics["axis_tilt"] = axis.tilt_deg - geometry.tilt_deg
            metrics["pixel_scale"] = 100 * (axis.pixel_mm / geometry.pixel_mm - 1)
        current_reference = _measure_qc_phantom(station, dark_report.fit).fit
    metrics["laser_output"] = current_reference.compute_percent_change(reference, "throughput")
    metrics["fluorescence"] = current_reference.compute_percent_change(reference, "amount_mm2")
    metrics["read_noise"] = current_reference.compute_percent_change(reference, "read_noise_counts")
    current_mm, reference_mm = ([fit.values[key] for key in _POSITION_KEYS] for fit in (current_reference, reference))
    metrics["target_position"] = math.dist(current_mm, reference_mm)


def _measure_dark(station: FmtStation) -> FitReport[Dark]:
    station.operator.progress(0, "Taking dark frames")
    short_shot = Shot(FLUORESCENCE, max(station.profile.camera.min_exposure_ms, 1.0), dark=True)
    long_shot = replace(short_shot, exposure_ms=short_shot.exposure_ms + _DARK_EXPOSURE_DIFFERENCE_MS)
    short_frames, long_frames = station.acquire_frames(short_shot, 3), station.acquire_frames(long_shot, 3)
    return fit_dark(short_frames, long_frames, _DARK_EXPOSURE_DIFFERENCE_MS / 1000)


def _select_ramp_illumination(station: FmtStation) -> tuple[float, float]:
    """Return the metered exposure (ms) at EM gain 1 and the laser power (mW) that it applies to.

    An adjustable laser's power is reduced, so that exposures at high EM gain are long enough to be accurate.
    """
    shot = station.session.meter_exposure(Shot(angle_deg=0.0), _MAX_RAMP_EXPOSURE_MS)
    exposure_ms, power_mw = shot.sensitivity, station.profile.power_mw
    if not (power_range_mw := station.rig.light_info["laser"].power_range_mw):
        return exposure_ms, power_mw
    target_mw = power_mw * exposure_ms / _MAX_RAMP_EXPOSURE_MS
    min_power_mw = max(power_range_mw[0], 0.01 * power_range_mw[1])
    dimmed_mw = round(float(np.clip(target_mw, min_power_mw, power_mw)), 3)
    return exposure_ms * power_mw / dimmed_mw, dimmed_mw


def _measure_axis(station: FmtStation, view_count: int) -> FitReport[Axis]:
    angles_deg = compute_uniform_angles_deg(view_count)
    images = station.acquire_silhouettes(angles_deg)
    flat = station.calibration and station.calibration.flat
    response = flat.compute_response(images[0].shape) if flat else 1
    corrected_images = [image / response for image in images]
    return fit_axis(corrected_images, angles_deg, _build_cylinder(station.phantoms.block), station.profile.geometry)


def _measure_qc_phantom(station: FmtStation, dark: Dark) -> FitReport[Reference]:
    readings, body = select_illuminated_readings(station.acquire_readings(3)), build_body(station.phantoms.block)
    tube = fit_tube(readings, body, station.phantoms.standard)
    if tube.amount_mm2 <= 0:
        raise FitError("The phantom does not fluoresce: check that it is the QC phantom, and check the filters.")
    values = {
        "throughput": estimate_throughput(readings, body),
        "amount_mm2": tube.amount_mm2,
        "read_noise_counts": dark.read_noise_counts,
        **dict(zip(_POSITION_KEYS, tube.centre_xyz_mm.tolist(), strict=True)),
    }
    position_error_mm = np.linalg.norm(tube.centre_xyz_mm - station.phantoms.standard.centre_xyz_mm)
    problem = None
    if position_error_mm > _MAX_TARGET_ERROR_MM:
        problem = (
            f"The target is {position_error_mm:.1f} mm from its expected position: "
            "check the phantom's mark, and reversed_stage."
        )
    position = ", ".join(f"{coordinate:.2f}" for coordinate in tube.centre_xyz_mm)
    ratios = PlotSeries("Readings", tube.predicted_ratios, readings.fluorescence / readings.excitation)
    return FitReport(
        Reference(residual=100 * tube.relative_residual, values=values),
        (f"The QC phantom's target is at ({position}) mm, with an amount of {tube.amount_mm2:.4g} mm².",),
        (Plot("Born ratios", "Predicted for one tube", "Measured", (ratios,)),),
        problem,
    )


def _build_cylinder(sample: Sample) -> Cylinder:
    body = build_body(sample)
    assert isinstance(body, Cylinder), "phantoms.yaml defines only cylinders"
    return body
