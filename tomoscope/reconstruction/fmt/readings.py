"""Converts an FMT scan's camera frames, or its readings table, to readings on the body's surface."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.channels import EXCITATION, FLUORESCENCE, READINGS, get_dark_channel
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Calibration, Flat
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.notes import Note
from tomoscope.core.scan import FrameRecord, Scan, ScanHeader
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.camera import PITCH_MM, get_camera_view
from tomoscope.fmt.inverse.operator import check_optodes
from tomoscope.fmt.readings import Readings, select_projection_indices
from tomoscope.reconstruction.fmt.frames import DarkModel, find_clipping_level

_MIN_READINGS = 12
_MIN_UNCLIPPED_FRACTION = 0.97  # of a patch's pixels; with more clipping, the remaining pixels are a biased sample
_CHANNELS = (EXCITATION, FLUORESCENCE)
_DARK_TILE_COUNT, _DARK_QUANTILE = 16, 0.03


class CameraExposure(NamedTuple):
    """A camera frame with its dark level and settings."""

    frame: Array
    dark: Array  # in counts: an image, or a scalar
    record: FrameRecord


class _ViewKey(NamedTuple):
    height_mm: float | None
    projection: int


def get_camera_geometry(header: ScanHeader) -> CameraGeometry:
    if not isinstance(header.geometry, CameraGeometry):
        raise InputError("The scan has camera frames but no camera geometry.")
    return header.geometry


def get_view_geometry(header: ScanHeader, height_mm: float | None) -> CameraGeometry:
    """Return the geometry with the laser at a frame's `height_mm`, corrected by the calibration of the laser spot."""
    geometry = get_camera_geometry(header)
    if height_mm is None:
        return geometry
    nominal_mm = (header.profile or {}).get("geometry", {}).get("source_height_mm", geometry.source_height_mm)
    return geometry.copy_with(source_height_mm=geometry.source_height_mm + (height_mm - nominal_mm))


def load_readings(
    scan: Scan, body: Body, point: int = 0, projection_count: int | None = None, dye: str | None = None
) -> tuple[Readings, tuple[Note, ...]]:
    """Return the usable readings of time point `point` at all heights, with notes on those that were excluded.

    `projection_count` counts the angles at each height. `dye` selects the frames of a scan with dyes, by default those
    of the first; cross-talk is not removed.
    """
    notes: tuple[Note, ...] = ()
    if scan.records(READINGS):
        readings = _load_table_readings(scan, point, projection_count)
        check_optodes(body, np.r_[readings.sources_mm, readings.detectors_mm])
    else:
        readings, notes = _load_camera_readings(scan, body, point, projection_count, scan.header.resolve_dye(dye))
    has_excitation = readings.excitation > 0
    usable_count = np.count_nonzero(has_excitation)
    if usable_count < _MIN_READINGS:
        causes = "".join(f" {note}" for note in notes if note.code == "saturated")
        raise InputError(
            f"Only {usable_count} readings have usable excitation light; {_MIN_READINGS} are needed.{causes}"
        )
    if excluded_count := len(readings) - usable_count:
        message = f"{excluded_count} of {len(readings)} readings had no excitation light and were left out."
        notes += (Note(message, "data_excluded"),)
    return readings[has_excitation], notes


def _select_projections(available_count: int, requested_count: int | None) -> Array:
    if requested_count is not None and requested_count > available_count:
        raise InputError(f"{requested_count} projections were requested, but the scan has {available_count}.")
    return select_projection_indices(available_count, requested_count or available_count)


def _load_table_readings(scan: Scan, point: int, projection_count: int | None) -> Readings:
    table_count = len(scan.records(READINGS))
    if point >= table_count:
        raise InputError(f"There is no frame {point}: the readings have {table_count}, counted from 0.")
    readings = Readings.from_table(scan.read(READINGS, point))
    projections = readings.compute_projection_indices()
    return readings[np.isin(projections, _select_projections(projections.max() + 1, projection_count))]


def _load_camera_readings(
    scan: Scan, body: Body, point: int, projection_count: int | None, dye: str | None
) -> tuple[Readings, tuple[Note, ...]]:
    header = scan.header
    frame_indices = {channel: _find_frame_indices(scan.records(channel), point, dye) for channel in _CHANNELS}
    complete_views = [view for view in frame_indices[EXCITATION] if view in frame_indices[FLUORESCENCE]]
    if not complete_views:
        raise InputError(f"Frame {point} of the scan has no projection with both excitation and fluorescence.")
    notes = []
    planned_count = len(header.protocol.positions) // (len(header.dyes) or 1) if header.protocol else 0
    if len(complete_views) < planned_count:
        notes.append(Note(f"Only {len(complete_views)} of the {planned_count} planned projections were acquired."))

    dark_model = DarkModel(scan)
    projections = np.unique([view.projection for view in complete_views])
    selected_projections = projections[_select_projections(len(projections), projection_count)]
    views = (
        (
            get_view_geometry(header, view.height_mm),
            [read_exposure(scan, dark_model, channel, frame_indices[channel][view]) for channel in _CHANNELS],
        )
        for view in complete_views
        if view.projection in selected_projections
    )
    calibration = header.calibration and header.calibration.select_dye(dye)
    readings, saturated_count = _bin_views(views, body, calibration, PITCH_MM)
    if saturated_count:
        notes.append(Note(f"{saturated_count} readings were saturated and were left out.", "saturated"))
    if not all(scan.records(get_dark_channel(channel)) for channel in _CHANNELS):
        notes.append(Note("The scan has no dark frames: the darkest region of each image was taken as zero."))
    return readings, tuple(notes)


def read_exposure(scan: Scan, dark_model: DarkModel, channel: str, index: int) -> CameraExposure:
    """Read a frame with its dark level, which is estimated from the frame itself if the scan has no dark frames."""
    frame, record = scan.read(channel, index), scan.records(channel)[index]
    dark = dark_model.estimate_dark(channel, record)
    return CameraExposure(frame, _estimate_offset(frame) if dark is None else dark, record)


def _find_frame_indices(records: Sequence[FrameRecord], point: int, dye: str | None) -> dict[_ViewKey, int]:
    """Map each view of a time point to the index of its newest frame of `dye`. `records` are sorted by time point."""
    start = bisect_left(records, point, key=attrgetter("point"))
    stop = bisect_right(records, point, key=attrgetter("point"))
    return {
        _ViewKey(record.height_mm, record.projection or 0): index
        for index, record in enumerate(records[start:stop], start)
        if record.dye == dye
    }


def _estimate_offset(frame: Array) -> Array:
    """Return the camera's offset in counts, as a low quantile of the means of the frame's tiles."""
    return np.asarray(np.quantile(split_into_tiles(frame, _DARK_TILE_COUNT).mean(-1), _DARK_QUANTILE), np.float32)


def extract_surface_readings(
    views: Iterable[Sequence[CameraExposure]],
    body: Body,
    geometry: CameraGeometry,
    calibration: Calibration | None,
    *,
    pitch_mm: float = PITCH_MM,
) -> Readings:
    """Bin each view's excitation frame, and optional fluorescence frame, into surface patches `pitch_mm` wide.

    A reading is in counts per mm², ms and mW, without filter or EM gain. Saturated patches are excluded.
    """
    return _bin_views(((geometry, exposures) for exposures in views), body, calibration, pitch_mm)[0]


def _bin_views(
    views: Iterable[tuple[CameraGeometry, Sequence[CameraExposure]]],
    body: Body,
    calibration: Calibration | None,
    pitch_mm: float,
) -> tuple[Readings, int]:
    """Return the readings of the unsaturated patches, and the number of saturated patches."""
    tables, projections, saturated_count = [], [], 0
    for geometry, exposures in views:
        image_shape = exposures[0].frame.shape
        patches = get_camera_view(body, geometry, exposures[0].record.angle_deg or 0.0, image_shape, pitch_mm)
        weights = compute_pixel_weights(calibration, image_shape).take(patches.pixels)
        exposure_counts = [exposure.frame.take(patches.pixels) for exposure in exposures]
        is_good_pixel = weights > 0
        is_usable = is_good_pixel.copy()
        for counts, exposure in zip(exposure_counts, exposures, strict=True):
            is_usable &= counts < min(exposure.record.full_scale or np.inf, find_clipping_level(counts[is_good_pixel]))
        weights *= is_usable
        pixel_counts = patches.sum_patches(is_usable)
        areas_mm2 = np.maximum(pixel_counts, 1) * geometry.pixel_mm**2

        intensities = np.zeros((len(_CHANNELS), len(areas_mm2)))
        for channel_index, (counts, exposure) in enumerate(zip(exposure_counts, exposures, strict=True)):
            dark = exposure.dark.take(patches.pixels) if exposure.dark.ndim else exposure.dark
            patch_sums = patches.sum_patches((counts - dark) * weights)
            intensities[channel_index] = patch_sums / (areas_mm2 * _compute_response(exposure.record, calibration))
        excitation, fluorescence = intensities
        if calibration and calibration.bleed:
            fluorescence -= calibration.bleed.ratio * excitation
        is_unsaturated = pixel_counts >= _MIN_UNCLIPPED_FRACTION * patches.sum_patches(is_good_pixel)
        tables.append(np.c_[patches.pairs, excitation, fluorescence][is_unsaturated])
        projections.append(np.full(len(tables[-1]), exposures[0].record.projection or 0))
        saturated_count += int(np.count_nonzero(~is_unsaturated))
    return Readings.from_table(np.concatenate(tables), np.concatenate(projections)), saturated_count


def _compute_response(record: FrameRecord, calibration: Calibration | None) -> float:
    """Return the product of exposure, EM gain, laser power and filter transmission."""
    gain = record.em_gain or 1
    if calibration and calibration.gain:
        gain = calibration.gain.interpolate_gain(gain)
    return (record.exposure_ms or 1) * gain * (record.power_mw or 1) * (record.transmission or 1)


def split_into_tiles(image: Array, tile_count: int) -> Array:
    """Split `image` into square tiles, about `tile_count` along its shorter side. Return (rows, columns, pixels)."""
    tile_size = max(min(image.shape) // tile_count, 1)
    row_count, column_count = (size // tile_size for size in image.shape)
    cropped = image[: row_count * tile_size, : column_count * tile_size]
    blocks = cropped.reshape(row_count, tile_size, column_count, tile_size)
    return blocks.swapaxes(1, 2).reshape(row_count, column_count, -1)


def compute_pixel_weights(calibration: Calibration | None, shape: tuple[int, ...]) -> Array:
    """Return the (rows, columns) flat-field correction, with 0 for hot and dead pixels."""
    dark, flat = (calibration.dark, calibration.flat) if calibration else (None, None)
    bad_pixels = (dark.hot_pixels if dark else ()) + (flat.dead_pixels if flat else ())
    return _build_pixel_weights(flat.coefficients if flat else ((1.0,),), bad_pixels, shape)


@lru_cache(maxsize=2)
def _build_pixel_weights(
    coefficients: tuple[tuple[float, ...], ...], bad_pixels: tuple[tuple[int, int], ...], shape: tuple[int, ...]
) -> Array:
    weights = 1 / Flat(coefficients=coefficients).compute_response(shape)
    for row, column in bad_pixels:
        weights[row : row + 1, column : column + 1] = 0  # a slice ignores pixels outside the image
    return weights
