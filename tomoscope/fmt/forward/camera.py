"""Binning camera pixels into detector patches on the body's surface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.fmt.forward.body import Body

PITCH_MM = 2.0
_MAX_INCIDENCE_RAD = np.radians(78)  # at grazing incidence, a small axis error moves a pixel far along the surface
_MAX_HEIGHT_OFFSET_MM = 10.0  # from the laser's plane; the signal is negligible beyond it
_END_MARGIN_MM = 0.4


@dataclass(frozen=True, eq=False)
class CameraView:
    """The source and the detector patches at one stage angle."""

    source_mm: Array  # (3,): the beam's entry point
    detectors_mm: Array  # (patches, 3): patch centroids
    pixels: Array  # flat indices of the pixels in use, grouped by patch
    patch_starts: Array  # (patches,): offset of each patch in `pixels`

    @property
    def pairs(self) -> Array:
        """The source and detector position of each reading, (patches, 6), in mm."""
        pairs: Array = np.c_[np.broadcast_to(self.source_mm, self.detectors_mm.shape), self.detectors_mm]
        return pairs

    def sum_patches(self, values: Array) -> Array:
        """Sum `values`, one for each entry of `pixels`, over each patch."""
        return np.add.reduceat(values, self.patch_starts, dtype=float)


def locate_beam_entry(body: Body, geometry: CameraGeometry, angle_deg: float) -> Array:
    """Return the laser's entry point, (3,), in mm. The laser faces the camera, so its image offset is negated."""
    across_mm = np.array([-geometry.source_offset_mm])
    height_mm = np.array([geometry.source_height_mm])
    points, _ = body.intersect_rays(geometry.compute_azimuth_rad(angle_deg), across_mm, height_mm)
    entry_mm: Array = points[0]
    if np.isnan(entry_mm).any():
        raise InputError(f"The laser, {geometry.source_height_mm:g} mm above the base, misses the sample.")
    return entry_mm


def get_camera_view(
    body: Body, geometry: CameraGeometry, angle_deg: float, shape: tuple[int, ...], pitch_mm: float = PITCH_MM
) -> CameraView:
    """Divide the visible surface into patches about `pitch_mm` square, in rows centred on the laser's height.

    `shape` is the frame's (rows, columns). Results are cached.
    """
    return _get_view_cache(body)(geometry, angle_deg, shape, pitch_mm)


@lru_cache(maxsize=4)
def _get_view_cache(body: Body) -> Callable[..., CameraView]:
    """Return a cache for one body's views. Few bodies are retained, because a meshed body holds its factorisation."""
    return lru_cache(maxsize=128)(partial(_build_view, body))


def _build_view(
    body: Body, geometry: CameraGeometry, angle_deg: float, shape: tuple[int, ...], pitch_mm: float
) -> CameraView:
    across_mm, height_mm = geometry.convert_to_millimetres(*np.indices(shape).reshape(2, -1))
    patch_rows = np.round((height_mm - geometry.source_height_mm) / pitch_mm).astype(int)
    lower_mm, upper_mm = body.bounds_mm
    row_height_mm = geometry.source_height_mm + pitch_mm * patch_rows
    is_clear_of_ends = (
        np.minimum(row_height_mm - lower_mm[2], upper_mm[2] - row_height_mm) >= pitch_mm / 2 + _END_MARGIN_MM
    )
    is_near_laser = np.abs(patch_rows) <= _MAX_HEIGHT_OFFSET_MM / pitch_mm
    is_near_axis = np.abs(across_mm) < np.hypot(*(upper_mm - lower_mm)[:2])
    pixels = np.flatnonzero(is_clear_of_ends & is_near_laser & is_near_axis)
    points, cosines = body.intersect_rays(
        geometry.compute_azimuth_rad(angle_deg) + np.pi, across_mm[pixels], height_mm[pixels]
    )
    is_hit = cosines > 0
    pixels, points, cosines = pixels[is_hit], points[is_hit], cosines[is_hit]

    patches = _assign_patches(across_mm[pixels], patch_rows[pixels], pitch_mm, geometry.pixel_mm)
    selected_indices = np.flatnonzero((patches >= 0) & (cosines > np.cos(_MAX_INCIDENCE_RAD)))
    if not len(selected_indices):
        raise InputError("The sample is not in the camera's view: check its size and the profile's geometry.")
    selected_indices = selected_indices[np.argsort(patches[selected_indices], kind="stable")]
    _, patch_starts, pixel_counts = np.unique(patches[selected_indices], return_index=True, return_counts=True)
    detectors_mm = np.add.reduceat(points[selected_indices], patch_starts) / pixel_counts[:, None]
    return CameraView(
        locate_beam_entry(body, geometry, angle_deg), detectors_mm, pixels[selected_indices], patch_starts
    )


def _assign_patches(across_mm: Array, patch_rows: Array, pitch_mm: float, pixel_mm: float) -> Array:
    """Return each pixel's patch index, or -1. Each row is treated as a circular arc and divided into equal lengths."""
    patches = np.full(len(across_mm), -1)
    for row in np.unique(patch_rows):
        is_in_row = patch_rows == row
        left_mm, right_mm = across_mm[is_in_row].min(), across_mm[is_in_row].max()
        radius_mm = max((right_mm - left_mm) / 2, pixel_mm)
        patch_count = max(round(2 * _MAX_INCIDENCE_RAD * radius_mm / pitch_mm), 1)
        sines = np.clip((across_mm[is_in_row] - left_mm) / radius_mm - 1, -1, 1)
        arc_positions = np.arcsin(sines) / _MAX_INCIDENCE_RAD
        columns = ((arc_positions + 1) / 2 * patch_count).astype(int)
        patches[is_in_row] = np.where(np.abs(arc_positions) < 1, patches.max() + 1 + columns, -1)
    return patches
