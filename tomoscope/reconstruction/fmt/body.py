"""Resolves the sample of an FMT reconstruction, and builds its body."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from tomoscope.core.channels import EXCITATION, SILHOUETTE, get_dark_channel
from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.body_factory import StageLabels, build_body, build_stage_labels
from tomoscope.fmt.geometry.shape import AZIMUTHS, Shape
from tomoscope.fmt.geometry.silhouettes import SurfaceFit, extract_outline, fit_surface
from tomoscope.reconstruction.fmt.frames import DarkModel, measure_lit_width_mm
from tomoscope.reconstruction.fmt.readings import get_camera_geometry, get_view_geometry, read_exposure

_OPTICS_FIELDS = ("mua_per_mm", "musp_per_mm")
_CYLINDER_FIELDS = ("diameter_mm", "height_mm")
_MAX_AXIS_OFFSET_MM = 0.25
_MAX_SILHOUETTE_MISFIT_MM = 0.12  # the misfit that remains when the body slips by about 1 mm
_MAX_OUTLINE_DISTANCE_MM = 0.7
_MAX_WIDTH_EXCESS_MM = 1.5

_surface_lock = threading.Lock()  # `prepare` and `reconstruct` may request one surface concurrently


def resolve_sample(stored_sample: Sample | None, override: Sample | Path | None) -> Sample:
    """Merge `override` over `stored_sample`. If that is None, a sample file must give the size and optics."""
    if override is None:
        if stored_sample is None:
            raise InputError("These readings do not describe the sample: give a sample file with its size and optics.")
        return stored_sample
    sample = Sample.load(override) if isinstance(override, Path) else override
    if stored_sample is not None:
        return sample.merge_over(stored_sample)
    required_names = (*_CYLINDER_FIELDS, *_OPTICS_FIELDS) if sample.shape == "cylinder" else _OPTICS_FIELDS
    missing_names = [name for name in required_names if name not in sample.model_fields_set]
    if isinstance(override, Path) and missing_names:
        raise InputError(f"{override} must give the sample's {', '.join(missing_names)}.")
    return sample


def load_body(scan: Scan, sample: Sample) -> tuple[Body, tuple[Note, ...]]:
    """Return the body of `sample`, with notes on its agreement with the scan's silhouettes."""
    if not scan.records(SILHOUETTE):
        return build_body(sample), ()
    if not sample.uses_silhouettes:
        body = build_body(sample)
        return body, _compare_with_silhouettes(scan, body)
    surface = _load_surface(scan)
    messages = []
    if (axis_offset_mm := abs(surface.axis_offset_mm)) > _MAX_AXIS_OFFSET_MM:
        messages.append(
            f"The silhouettes turn about an axis {axis_offset_mm:.1f} mm from the rig's: calibrate the axis."
        )
    if surface.misfit_mm > _MAX_SILHOUETTE_MISFIT_MM:
        messages.append(f"The silhouettes disagree by {surface.misfit_mm:.2f} mm: the sample may have moved.")
    body = build_body(sample, surface.shape, messages)
    return body, tuple(map(Note, messages))


def load_labels(scan: Scan, sample: Sample) -> StageLabels | None:
    """Return the labels of the sample's volume on the stage, or None without a volume."""
    if sample.volume is None:
        return None
    is_registered = sample.uses_silhouettes and scan.records(SILHOUETTE)
    return build_stage_labels(sample.volume, _load_surface(scan).shape if is_registered else None)


def check_cylinder_width(scan: Scan, sample: Sample) -> tuple[Note, ...]:
    """Return a note if the first excitation frame shows a body wider than the specified cylinder.

    The readings cannot show this, because the pixels beyond the specified outline are not used.
    """
    if sample.shape != "cylinder" or scan.records(SILHOUETTE) or not scan.records(EXCITATION):
        return ()
    frame, dark, record = read_exposure(scan, DarkModel(scan), EXCITATION, 0)
    width_mm = measure_lit_width_mm(frame - dark, get_view_geometry(scan.header, record.height_mm))
    if width_mm is None or width_mm <= sample.diameter_mm + _MAX_WIDTH_EXCESS_MM:
        return ()
    message = (
        f"The sample is {width_mm:.0f} mm wide in the excitation frames, but its diameter_mm is "
        f"{sample.diameter_mm:g}: correct that, or the geometry's pixel_mm."
    )
    return (Note(message, "poor_fit"),)


def _compare_with_silhouettes(scan: Scan, body: Body) -> tuple[Note, ...]:
    """Return a note if the silhouettes contradict a body that was specified without them."""
    try:
        distance_mm = _compute_outline_distance_mm(body, _load_surface(scan).shape)
    except InputError:  # the reconstruction does not depend on these silhouettes
        return ()
    if not distance_mm > _MAX_OUTLINE_DISTANCE_MM:
        return ()
    message = (
        f"The sample's specified shape is {distance_mm:.1f} mm from the scan's silhouettes: "
        "correct it, or reconstruct with 'shape: silhouettes'."
    )
    return (Note(message, "poor_fit"),)


def _compute_outline_distance_mm(body: Body, shape: Shape) -> float:
    """Return the RMS distance between the outlines of `body` and `shape`, over all heights and azimuths."""
    heights_mm = shape.heights_mm
    differences_mm = [
        np.subtract(body.compute_edges_mm(azimuth, heights_mm), shape.compute_edges_mm(azimuth, heights_mm))
        for azimuth in AZIMUTHS[::10]
    ]
    return float(np.sqrt(np.mean(np.square(differences_mm))))


@dataclass(frozen=True)
class _SurfaceKey:
    """A cache key that is equal for every opening of one scan with the same silhouettes."""

    identity: Hashable
    scan: Scan = field(compare=False)


def _load_surface(scan: Scan) -> SurfaceFit:
    """Return the cached surface of `scan`, which all of its time points use."""
    identity = scan.path, scan.header.created, scan.header.geometry, len(scan.records(SILHOUETTE))
    with _surface_lock:
        return _fit_cached_surface(_SurfaceKey(identity, scan))


@lru_cache(maxsize=8)
def _fit_cached_surface(key: _SurfaceKey) -> SurfaceFit:
    scan = key.scan
    geometry, calibration = get_camera_geometry(scan.header), scan.header.calibration
    dark_channel = get_dark_channel(SILHOUETTE)
    darks = [scan.read(dark_channel, index) for index in range(len(scan.records(dark_channel)))]
    dark = np.mean(darks, 0, dtype=np.float32) if darks else np.float32(0)
    flat = calibration.flat if calibration else None
    response = flat.compute_response(scan.read(SILHOUETTE, 0).shape) if flat else np.float32(1)
    outlines = [
        extract_outline((scan.read(SILHOUETTE, index) - dark) / response, geometry, record.angle_deg or 0.0)
        for index, record in enumerate(scan.records(SILHOUETTE))
    ]
    return fit_surface(outlines)
