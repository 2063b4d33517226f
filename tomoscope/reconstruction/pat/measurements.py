"""From a PAT scan to the measurements that a method inverts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.scan import Scan
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.pat.focusing import get_nominal_speed, resolve_focus
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.reconstruction.pat.preprocessing import Preprocessor
from tomoscope.reconstruction.pat.pulses import AveragedPulse, find_reference_slice, read_averaged_pulses
from tomoscope.storage.slices import find_slice


@dataclass(frozen=True, eq=False)
class PatMeasurements:
    """One slice at one wavelength: calibrated signals with their geometry, and the image grid."""

    view: ArrayView
    grid: PixelGrid
    unit: str
    is_sparse: bool
    is_ordered: bool  # the elements lie on a ring, an arc or a line, so each has neighbours
    is_calibrated: bool
    resolved_options: Mapping[str, Any]  # the values used for options that the scan or the data determine
    notes: tuple[Note, ...]


def load_measurements(scan: Scan, options: PatOptions) -> PatMeasurements:
    """Return the measurements of one slice at `options.wavelength_nm`."""
    return load_spectral_measurements(scan, options, [options.wavelength_nm])[0]


def load_spectral_measurements(
    scan: Scan, options: PatOptions, wavelengths_nm: Sequence[float | None]
) -> list[PatMeasurements]:
    """Gate, average, calibrate and filter one slice at each of `wavelengths_nm`.

    The slice is the one at `options.height_mm`, or else the reference slice. The sound speeds, the outline and the
    signal are resolved at the first wavelength, and used for all of them.
    """
    preprocessor = Preprocessor.from_scan(scan, options)
    if options.height_mm is None:
        frames = find_reference_slice(scan, options.frame)
    else:
        frames = find_slice(scan, options.frame, options.height_mm)
    recorded_wavelengths_nm = scan.header.wavelengths_nm
    wavelength_indices = [
        _find_wavelength_index(recorded_wavelengths_nm, wavelength_nm) for wavelength_nm in wavelengths_nm
    ]
    field_mm, centre_mm = preprocessor.resolve_field(options.field_mm)
    grid = PixelGrid(options.pixels, field_mm / options.pixels, centre_mm)
    nominal_speed_m_s = get_nominal_speed(scan, preprocessor, options, options.frame)

    pulses = read_averaged_pulses(scan, frames, wavelength_indices, options.gating)
    views, pulse_notes = zip(
        *(_build_view(preprocessor, pulse, grid, nominal_speed_m_s) for pulse in pulses), strict=True
    )
    focused_view, signal, focus_notes = resolve_focus(scan, preprocessor, options, views[0], grid)
    other_views = [
        replace(
            view, signals=view.signals.convert_signal(signal), speed_m_s=focused_view.speed_m_s, body=focused_view.body
        )
        for view in views[1:]
    ]
    body_speed_m_s = (
        round(focused_view.speed_m_s / (1 + focused_view.body.excess_slowness), 6) if focused_view.body else None
    )
    common_options: dict[str, Any] = {
        "projections": len(preprocessor.selected_elements),
        "band_mhz": list(preprocessor.band_mhz),
        "field_mm": field_mm,
        "signal": signal,
        "sound_speed_m_s": focused_view.speed_m_s,
        "body_sound_speed_m_s": body_speed_m_s,
    }
    if frames.height_mm is not None:
        common_options["slice_heights_mm"] = [frames.height_mm]

    layout = preprocessor.layout
    measurements = []
    for view, pulse, notes, index in zip(
        [focused_view, *other_views], pulses, pulse_notes, wavelength_indices, strict=True
    ):
        resolved_options = common_options | {
            "wavelength_nm": recorded_wavelengths_nm[index] if recorded_wavelengths_nm else None
        }
        if pulse.recorded_count > 1:
            resolved_options["averaged_pulses"] = [pulse.selected_count]
            notes.append(_describe_averaging(pulse, options.gating))
        measurements.append(
            PatMeasurements(
                view=view,
                grid=grid,
                unit=scan.header.unit,
                is_sparse=preprocessor.is_sparse,
                is_ordered=layout.circle is not None or layout.is_linear,
                is_calibrated=preprocessor.calibration is not None,
                resolved_options=resolved_options,
                notes=(*preprocessor.describe_orientation(), *notes, *focus_notes),
            )
        )
    return measurements


def _build_view(
    preprocessor: Preprocessor, pulse: AveragedPulse, grid: PixelGrid, speed_m_s: float
) -> tuple[ArrayView, list[Note]]:
    """Return the filtered signals of `pulse`, divided by its relative energy."""
    view, notes = preprocessor.build_view(pulse.traces, grid, speed_m_s, pulse.first_traces)
    notes += _check_signals(view, grid)
    if pulse.relative_energy is None:
        notes.append(Note("This pulse has no valid energy, so the image is not corrected for it.", "relative_scale"))
    elif pulse.relative_energy != 1:
        view = replace(view, signals=view.signals.apply_gain(1 / pulse.relative_energy))
    return view, notes


def _describe_averaging(pulse: AveragedPulse, is_gated: bool) -> Note:
    processing = "gated to the resting phase of breathing, then averaged" if is_gated else "averaged without gating"
    return Note(f"The {pulse.recorded_count} pulses of each slice and wavelength were {processing}.")


def _find_wavelength_index(available_nm: tuple[float, ...], requested_nm: float | None) -> int:
    if requested_nm is None:
        return 0
    distances_nm = np.abs(np.array(available_nm) - requested_nm)
    if not np.any(distances_nm < 0.5):
        wavelength_list = ", ".join(f"{wavelength_nm:g}" for wavelength_nm in available_nm)
        detail = f"it has {wavelength_list} nm" if available_nm else "it names no wavelengths"
        raise InputError(f"The scan has nothing at {requested_nm:g} nm: {detail}.")
    return int(distances_nm.argmin())


def _check_signals(view: ArrayView, grid: PixelGrid) -> list[Note]:
    """Raise `InputError` if the traces end before sound from `grid` arrives. Return a note if they are flat."""
    signals = view.signals
    end_us = signals.delay_us + signals.sample_count / signals.rate_mhz
    if view.compute_path_range_mm(grid)[0] > end_us * view.speed_m_s / 1e3:
        raise InputError("The traces end before sound from the field can arrive: check the positions and units.")
    return [] if signals.spectra.any() else [Note("The traces are flat, so the image is empty.")]
