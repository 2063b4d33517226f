"""The PAT routines, which record a point source at known positions."""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from tomoscope.acquisition.pat.rig import get_array_geometry
from tomoscope.calibration.fit_report import FitError, FitReport
from tomoscope.calibration.pat.reference import fit_point_reference
from tomoscope.calibration.pat.ring import fit_ring
from tomoscope.calibration.statistics import MAD_TO_STANDARD_DEVIATION
from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import Reference, Ring
from tomoscope.core.protocol import PatProtocol
from tomoscope.core.record import Record
from tomoscope.core.sample import Sample
from tomoscope.workflows.calibrate.station import PatStation

_QC_PULSE_COUNT = 16
_MAX_SATURATED_ELEMENT_FRACTION = 0.05
_MAX_BATH_TEMPERATURE_C = 60


class RingInputs(Record):
    pulses: int = Field(8, ge=1, le=200, description="Averaged at each position")
    temperature_c: float | None = Field(
        None, gt=0, lt=_MAX_BATH_TEMPERATURE_C, description="Of the bath, if the rig has no thermometer"
    )


class _PointRecording(NamedTuple):
    mean_traces: Array  # (elements, samples)
    noise: Array  # (elements,): the standard deviation in one pulse
    temperature_c: float | None


def calibrate_ring(station: PatStation, inputs: RingInputs) -> FitReport[Ring]:
    points_mm, recordings = station.phantoms.points_mm, []
    for index, point_mm in enumerate(points_mm):
        station.operator.progress(index / len(points_mm), f"Position {index + 1} of {len(points_mm)}")
        recordings.append(_record_point_source(station, point_mm, inputs.pulses))
    temperature_c = inputs.temperature_c
    measured_temperatures_c = [recording.temperature_c for recording in recordings if recording.temperature_c]
    if temperature_c is None and measured_temperatures_c:
        temperature_c = round(float(np.mean(measured_temperatures_c)), 2)
    traces = np.stack([recording.mean_traces for recording in recordings])
    return fit_ring(traces, np.array(points_mm), get_array_geometry(station.profile), temperature_c)


def record_reference(station: PatStation) -> FitReport[Reference]:
    station.operator.progress(0, "Recording the point source")
    point_mm = station.phantoms.points_mm[0]
    traces, noise, temperature_c = _record_point_source(station, point_mm, _QC_PULSE_COUNT)
    return fit_point_reference(
        traces, noise, point_mm, get_array_geometry(station.profile), station.calibration, temperature_c
    )


def measure_qc_metrics(station: PatStation, reference: Reference, metrics: dict[str, float]) -> None:
    """Add the metrics named in limits.yaml to `metrics`."""
    current = record_reference(station).fit
    metrics.update(current.values)
    metrics["laser_output"] = current.compute_percent_change(reference, "signal")
    metrics["noise"] = current.compute_percent_change(reference, "noise")


def _record_point_source(station: PatStation, point_mm: tuple[float, float], pulse_count: int) -> _PointRecording:
    instruction = f"Hold the point source at x = {point_mm[0]:g} mm, y = {point_mm[1]:g} mm, and close the enclosure."
    protocol = PatProtocol(frames=pulse_count, wavelengths_nm=station.profile.protocol.wavelengths_nm[:1])
    with station.stage_sample(instruction, Sample(), phantom="points", points_mm=[point_mm], uptake=0):
        frames = station.session.take(protocol)
    late_samples = slice(frames[0].data.shape[-1] // 4, None)  # after the laser's electrical pickup
    if frames[0].saturated[0, :, late_samples].any(1).mean() > _MAX_SATURATED_ELEMENT_FRACTION:
        raise FitError("The point source saturates the digitiser: lower the pulse energy or the amplifier's gain.")
    mean_traces = np.asarray(np.mean([frame.data[0] for frame in frames], 0, dtype=np.float32))
    deviations = np.abs(frames[0].data[0, :, late_samples] - mean_traces[:, late_samples])
    logged_c = [frame.record.temperature_c or 0 for frame in frames]
    plausible_c = [temperature_c for temperature_c in logged_c if 0 < temperature_c < _MAX_BATH_TEMPERATURE_C]
    temperature_c = float(np.mean(plausible_c)) if plausible_c else None
    return _PointRecording(mean_traces, MAD_TO_STANDARD_DEVIATION * np.median(deviations, 1), temperature_c)
