"""Subtracts an animal's registered baseline scan, to remove its autofluorescence from an FMT image."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tomoscope.analysis.registration import MAX_RESIDUAL_MM, BodyOutline, register_bodies, resample_volume
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError, TomoscopeError
from tomoscope.core.notes import Note, NoteCode
from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.reconstruction import reconstruct
from tomoscope.storage.results import StoredResult, iterate_newest_results
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.reconstruct import derive_frame_options, is_outdated
from tomoscope.workflows.study.design import ScanDesign

type Items = tuple[tuple[str, Any], ...]

_SCAN_SPECIFIC_OPTIONS = ("sample", "projections", "frame")
_OPTICS_FIELDS = ("mua_per_mm", "musp_per_mm", "refractive_index")


def has_note(result: Result, code: NoteCode) -> bool:
    return any(note.code == code for note in result.notes)


def apply_baseline(scan: Scan, result: Result, baseline: ScanDesign | None) -> Result:
    """Return `result` minus the animal's `baseline`, or else with a note that it includes autofluorescence.

    A PAT result, one that is already a difference, and a phantom's without a baseline are returned unchanged.
    """
    if result.quantity != "fluorescence_yield" or has_note(result, "baseline_subtracted"):
        return result
    sample = scan.header.sample
    if baseline is None and not (sample and (sample.animal or sample.shape != "cylinder")):
        return result
    cause = "no baseline scan was subtracted."
    if baseline is not None:
        try:
            return subtract_result(result, _load_matching_result(scan, result, baseline.path), baseline.path.name)
        except TomoscopeError as error:
            cause = f"the baseline {baseline.path.name} was not subtracted. {error}"
    elif has_note(result, "includes_autofluorescence"):
        return result
    note = Note(f"Includes autofluorescence: {cause}", "includes_autofluorescence")
    return replace(
        result, notes=(*(existing_note for existing_note in result.notes if existing_note.code != note.code), note)
    )


def subtract_result(result: Result, baseline: Result, baseline_name: str) -> Result:
    """Register `baseline` to `result` and subtract it. The `measured` mask is the intersection of both masks."""
    if has_note(baseline, "poor_fit"):
        raise InputError("Its image fits its data poorly.")
    if has_note(baseline, "relative_scale") != has_note(result, "relative_scale"):
        raise InputError("Only one of the two images is on an absolute scale.")
    body = np.ones(result.image.shape, bool) if result.body is None else result.body
    points_mm = (np.argwhere(body) * result.spacing_mm + result.origin_mm)[:, ::-1]
    outline, baseline_outline = BodyOutline.from_result(result), BodyOutline.from_result(baseline)
    if outline and baseline_outline:
        transform = register_bodies(outline, baseline_outline)
        if transform.residual_mm > MAX_RESIDUAL_MM:
            raise InputError(f"Its body's shape differs by {transform.residual_mm:.1f} mm RMS: is it another animal?")
        points_mm = transform.map_points(points_mm)

    def resample_baseline(volume: Array) -> Array:
        resampled = np.zeros(result.image.shape, np.float32)
        resampled[body] = resample_volume(baseline, volume, points_mm)
        return resampled

    z_mm, z_step_mm = baseline.axes_mm()[0], baseline.spacing_mm[0]
    measured = np.ones_like(body) if result.measured is None else result.measured.copy()
    measured[body] &= (points_mm[:, 2] > z_mm[0] - z_step_mm) & (points_mm[:, 2] < z_mm[-1] + z_step_mm)
    if baseline.measured is not None:
        measured &= ~body | (resample_baseline(baseline.measured) >= 0.5)
    if not (measured & body).any():
        raise InputError("It measured another part of the body.")
    autofluorescence = resample_baseline(baseline.image)
    uncertainty = result.uncertainty
    if uncertainty is not None and baseline.uncertainty is not None:
        uncertainty = np.hypot(uncertainty, resample_baseline(baseline.uncertainty))
    note = Note(f"The baseline {baseline_name} was subtracted.", "baseline_subtracted")
    difference = replace(
        result,
        image=result.image - autofluorescence,
        uncertainty=uncertainty,
        measured=None if measured.all() else measured,
        targets=tuple(_correct_target(target, result, autofluorescence) for target in result.targets),
        notes=(
            *(existing_note for existing_note in result.notes if existing_note.code != "includes_autofluorescence"),
            note,
        ),
    )
    return replace(difference, organs=tuple(_correct_organ(organ, result, autofluorescence) for organ in result.organs))


def _correct_target(target: Target, result: Result, autofluorescence: Array) -> Target:
    """Subtract the baseline's amount in the target's sphere."""
    axes_mm = np.meshgrid(*result.axes_mm(), indexing="ij", sparse=True)[::-1]
    squared_mm2 = sum((axis - centre) ** 2 for axis, centre in zip(axes_mm, target.centre_xyz_mm, strict=True))
    return _reduce_amount(target, result, autofluorescence[squared_mm2 <= (target.diameter_mm / 2) ** 2])


def _correct_organ(organ: OrganAmount, result: Result, autofluorescence: Array) -> OrganAmount:
    mask = np.asarray(result.labels == organ.label)
    return _reduce_amount(organ, result, autofluorescence[mask if result.measured is None else mask & result.measured])


def _reduce_amount[Region: (Target, OrganAmount)](region: Region, result: Result, values: Array) -> Region:
    """Subtract the integral of the voxels' `values`. The caller converts the new amount to picomoles."""
    if region.amount_mm2 is None:
        return region
    offset_mm2 = float(values.sum(dtype=float) * np.prod(result.spacing_mm))
    interval = region.amount_interval_mm2 and tuple(bound - offset_mm2 for bound in region.amount_interval_mm2)
    return region.model_copy(update={"amount_mm2": region.amount_mm2 - offset_mm2, "amount_interval_mm2": interval})


def _load_matching_result(scan: Scan, template: Result, baseline_path: Path) -> Result:
    """Return the baseline's image by the method of `template`: a stored one, or else a new one that is not stored."""
    baseline_scan = StoredScan(baseline_path)
    if baseline_scan.header.profile and baseline_scan.header.instrument != scan.header.instrument:
        raise InputError(f"It was recorded on {baseline_scan.header.instrument}, and not on {scan.header.instrument}.")
    options = derive_frame_options(scan, template, template.frame)
    options = {name: value for name, value in options.items() if name not in _SCAN_SPECIFIC_OPTIONS}
    optics = _get_optics(scan, template.options)

    def is_matching(stored_result: StoredResult) -> bool:
        info = stored_result.info
        return (
            (info.component, info.weights_sha256) == (template.component, template.weights_sha256)
            and all((info.options | {"method": info.method}).get(name) == value for name, value in options.items())
            and _get_optics(baseline_scan, info.options) == optics
            and not is_outdated(baseline_scan, info)
        )

    if stored_result := next(filter(is_matching, iterate_newest_results(baseline_path)), None):
        return stored_result.load()
    baseline = _reconstruct_cached(baseline_path, baseline_scan.header.created, tuple(options.items()), optics)
    if baseline.weights_sha256 != template.weights_sha256:
        raise InputError("The weights have changed since this scan was reconstructed: reconstruct it again.")
    return baseline


def _get_optics(scan: Scan, options: Mapping[str, Any]) -> Items:
    """Return the optical properties in `options` or the header. They determine the scale of the image."""
    fields = options.get("sample") or dict(scan.header.sample or {})
    return tuple((name, fields[name]) for name in _OPTICS_FIELDS if name in fields)


@lru_cache(maxsize=2)
def _reconstruct_cached(scan_path: Path, created: datetime, options: Items, optics: Items) -> Result:
    """`created` distinguishes a scan from an earlier one at the same path."""
    return reconstruct(StoredScan(scan_path), sample=Sample.parse(dict(optics)), **dict(options))
