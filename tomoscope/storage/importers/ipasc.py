"""Reads IPASC photoacoustic files: HDF5, in SI units, with the axes (elements, samples, wavelengths, frames)."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import compute_bath_speed_m_s
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.importers import sinograms
from tomoscope.storage.importers.foreign_scan import ForeignScan, ReadAheadBuffer
from tomoscope.storage.importers.frame_positions import arrange_frames, resolve_heights_mm
from tomoscope.storage.importers.hdf5 import check_allocated, get_stored_dataset, open_hdf5, read_numbers, read_text
from tomoscope.storage.importers.pulse_tables import LeadingAxis, PulseTableReader
from tomoscope.storage.slices import HEIGHT_TOLERANCE_MM

DATA_PATH, DETECTORS_PATH = "binary_time_series_data", "meta_data_device/detectors"
EXTENSION_PATH = "meta_data/tomoscope"  # JSON with the header fields that IPASC lacks
LEADING_AXIS_ATTRIBUTE = "leading_axis"  # of the extension; without it, the tables are (wavelengths, frames)
_TEMPERATURE_TOLERANCE_K = 0.2
_POSES_FIELD = "measurement_spatial_poses"
_POSE_LENGTHS = (3, 6)  # a translation in metres, optionally followed by an orientation
_ORIENTATION_TOLERANCE = 1e-3
_MAX_TRAVEL_M = 0.15  # bare z positions that span more, or that exceed 1, are in millimetres

# The names that these fields had in drafts of the format.
_DRAFT_NAMES = {
    "acquisition_wavelengths": "acquisition_optical_wavelengths",
    "measurement_spatial_poses": "frame_acquisition_spacial_positions",
    "measurement_timestamps": "frame_acquisition_timestamps",
    "pulse_energy": "pulse_laser_energy",
    "speed_of_sound": "assumed_global_speed_of_sound",
}


@dataclass(frozen=True)
class _ReceiverGain:
    """The gains that the recording system applied. None means unit gain."""

    per_pulse: Array | None  # (frames, wavelengths)
    per_sample: Array | None  # broadcasts to (elements, samples)

    def remove_gain(self, block: Array, frames: slice) -> Array:
        """Divide a (frames, wavelengths, elements, samples) block by the gains. A gain of zero gives zeros."""
        if self.per_pulse is None and self.per_sample is None:
            return block
        corrected_block = block.astype(np.promote_types(block.dtype, np.float32))
        if self.per_sample is not None:
            if block.dtype.kind == "u":  # the digitiser adds its offset after the amplifier
                corrected_block -= np.median(corrected_block, axis=-1, keepdims=True)
            corrected_block /= np.where(self.per_sample > 0, self.per_sample, np.inf)
        if self.per_pulse is not None:
            corrected_block /= np.where(self.per_pulse[frames] > 0, self.per_pulse[frames], np.inf)[..., None, None]
        return corrected_block


def open_ipasc(path: Path) -> ForeignScan:
    """Open the IPASC file at `path`. Frames are read on demand, and the file is open only during a read."""
    notes: list[str] = []
    with open_hdf5(path) as file:
        _check_dimensionality(file, path)
        positions_mm = _read_positions_mm(file, path)
        wavelengths_nm = sinograms.convert_wavelengths_nm(_read_field(file, "acquisition_wavelengths"), path)
        shape = _read_shape(file, path, len(positions_mm), len(wavelengths_nm), notes)
        wavelength_count, frame_count = shape[2:]

        extension, declared_axis = _read_extension(file)
        timestamps = _read_field(file, "measurement_timestamps")
        tables = PulseTableReader(path, frame_count, wavelength_count)
        tables = replace(tables, leading_axis=tables.infer_leading_axis(timestamps) or declared_axis)
        z_mm = _convert_poses_to_z_mm(_read_field(file, _POSES_FIELD), tables, sinograms.find_normal_axis(positions_mm))
        heights_mm = resolve_heights_mm(z_mm, path, _POSES_FIELD, keep_constant=bool(extension))
        repeat_count = _read_repeat_count(file, path, frame_count, notes)
        timestamp_table = tables.arrange_table(timestamps, "measurement_timestamps", prefer_frames=True)
        times_s, created = (None, None) if timestamp_table is None else sinograms.convert_timestamps(timestamp_table)
        energies_mj = 1e3 * _read_field(file, "pulse_energy")
        temperatures = tables.arrange_table(
            _read_field(file, "temperature_control"),
            "temperature_control",
            tolerance=_TEMPERATURE_TOLERANCE_K,
            prefer_frames=True,
        )
        gain = _read_gain(file, tables, shape, notes)
        rate_hz = _read_field(file, "ad_sampling_rate")
        geometry = {
            "kind": "array",
            "positions_mm": positions_mm.tolist(),
            "sampling_rate_mhz": sinograms.convert_sampling_rate_mhz(rate_hz, path, "meta_data/ad_sampling_rate"),
            "sound_speed_m_s": sinograms.convert_sound_speed_m_s(_read_field(file, "speed_of_sound"), path, notes),
        }

    def read_block(frames: slice) -> Array:
        with open_hdf5(path) as file:
            dataset = file[DATA_PATH]
            block: Array = dataset[..., frames] if dataset.ndim == 4 or frame_count > 1 else dataset[()]
        return gain.remove_gain(block.reshape(*shape[:3], -1).transpose(3, 2, 0, 1), frames)

    read_frame = ReadAheadBuffer(read_block).read_frame
    energy_table = tables.arrange_energies(energies_mj, read_frame, notes)
    conditions = sinograms.PulseConditions(path, times_s, energy_table, temperatures)
    fields: dict[str, Any] = {"modality": "pat", "instrument": path.name, "unit": "arbitrary"}
    fields |= {"created": created} if created else {"undated": "created" not in extension}
    fields |= extension | {"geometry": geometry | extension.get("geometry", {})}
    header = ScanHeader.parse(fields | {"wavelengths_nm": wavelengths_nm, "notes": notes}, str(path))
    if declared_axis == "wavelengths":
        header = _replace_nominal_speed(header, conditions.build_record(0).temperature_c)

    channel = arrange_frames(frame_count, conditions.build_record, read_frame, heights_mm, repeat_count)
    return ForeignScan(path, header, {"sinogram": channel})


def _read_field(file: Any, name: str) -> Array:
    return read_numbers(file, f"meta_data/{name}", f"meta_data/{_DRAFT_NAMES.get(name, name)}")


def _check_dimensionality(file: Any, path: Path) -> None:
    dimensionality = read_text(file, "meta_data/dimensionality")
    if dimensionality.strip().lower() not in ("", "none", "time"):
        raise InputError(
            f"{path} has dimensionality {dimensionality[:40]!r}, but only 'time' holds the raw time series that "
            "reconstruction requires."
        )


def _read_positions_mm(file: Any, path: Path) -> Array:
    """Return the (elements, 3) positions, in the numerical order of the elements' names."""
    group = file.get(DETECTORS_PATH)
    if not isinstance(group, h5py.Group) or not 0 < len(group) <= sinograms.MAX_ELEMENTS:
        raise InputError(f"{path} must list from 1 to {sinograms.MAX_ELEMENTS} elements under {DETECTORS_PATH}.")
    positions_m = np.empty((len(group), 3))
    names = sorted(group, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(24), name))
    for name, position_m in zip(names, positions_m, strict=True):
        try:  # the low-level API is five times as fast
            dataset_id = h5py.h5d.open(group.id, f"{name}/detector_position".encode())
            if dataset_id.get_space().get_simple_extent_npoints() != 3:
                raise KeyError(name)
            dataset_id.read(h5py.h5s.ALL, h5py.h5s.ALL, position_m)
        except KeyError, OSError, TypeError:
            raise InputError(f"{path} gives no x, y and z position for element {name}.") from None
    sinograms.check_aperture(1e3 * positions_m, path)
    return 1e3 * positions_m


def _read_shape(file: Any, path: Path, element_count: int, wavelength_count: int, notes: list[str]) -> tuple[int, ...]:
    """Return (elements, samples, wavelengths, frames). `wavelength_count` is 0 if the file names none."""
    dataset = get_stored_dataset(file, DATA_PATH, path)
    shape = tuple(dataset.shape or ())
    shape_text = " x ".join(map(str, shape))
    if not 2 <= len(shape) <= 4 or shape[0] != element_count:
        raise InputError(
            f"{path} lists {element_count} elements but holds {shape_text or 'no'} values, where IPASC's axes are "
            "elements, samples, wavelengths, frames; `tomoscope import --profile P --axes A` reads other orders."
        )
    if len(shape) == 3 and wavelength_count == 1:
        shape = (*shape[:2], 1, shape[2])
    elif len(shape) == 3 and shape[2] > 1 and not wavelength_count:
        notes.append(f"The file names no wavelengths; in IPASC's order its third axis holds {shape[2]}.")
    shape = (*shape, 1, 1)[:4]
    if wavelength_count not in (0, shape[2]):
        raise InputError(f"{path} names {wavelength_count} wavelengths, but its {shape_text} values hold {shape[2]}.")
    sinograms.check_sinogram_shape(shape[3], (shape[2], *shape[:2]), dataset.dtype, path)
    check_allocated(dataset, path)
    return shape


def _convert_poses_to_z_mm(poses: Array, tables: PulseTableReader, normal_axis: int) -> Array | None:
    """Return each pulse's position along `normal_axis`, (frames, wavelengths). Reject any other motion.

    `poses` has a row of coordinates, or (from PATATO) only a z position, for each frame or each pulse.
    """
    frame_count, wavelength_count = tables.frame_count, tables.wavelength_count
    pulse_counts = frame_count, frame_count * wavelength_count
    is_single_row = poses.shape[:1] == (1,) and poses.size in _POSE_LENGTHS
    if not np.isfinite(poses).any() or (frame_count == 1 and not is_single_row):
        return None
    poses = poses.reshape(1, -1) if is_single_row else poses.squeeze()
    if poses.ndim < 2:
        return _convert_z_positions_mm(poses, tables) if poses.size in pulse_counts else None
    if not is_single_row:
        for table in (poses, poses.T):
            if table.shape != (frame_count, wavelength_count):
                continue
            z_mm = _convert_z_positions_mm(table, replace(tables, leading_axis="frames"))
            if not (np.ptp(z_mm, axis=1) > HEIGHT_TOLERANCE_MM).any():  # coordinates would differ within a row
                return z_mm
    is_transposed = poses.ndim == 2 and poses.shape[0] not in pulse_counts and poses.shape[1] in pulse_counts
    if not is_single_row and (is_transposed or poses.shape[-1] not in _POSE_LENGTHS):
        poses = np.moveaxis(poses, 0, -1)
    if poses.shape[-1] not in _POSE_LENGTHS:
        if np.ptp(np.nan_to_num(poses), axis=-1).any():
            raise InputError(f"{_POSES_FIELD} in {tables.path} must give one z, or 3 or 6 coordinates, for each frame.")
        return None

    ranges = np.ptp(np.nan_to_num(poses).reshape(-1, poses.shape[-1]), axis=0)
    if 1e3 * np.delete(ranges[:3], normal_axis).max() > HEIGHT_TOLERANCE_MM or any(ranges[3:] > _ORIENTATION_TOLERANCE):
        raise InputError(
            f"{_POSES_FIELD} in {tables.path} turns the array or moves it within the image plane, but slices may "
            f"differ only along {'xyz'[normal_axis]}."
        )
    z_m = poses[..., normal_axis] if ranges[normal_axis] else poses[..., normal_axis].ravel()[:1]
    return tables.arrange_table(1e3 * z_m, _POSES_FIELD, tolerance=HEIGHT_TOLERANCE_MM, prefer_frames=True)


def _convert_z_positions_mm(z_positions: Array, tables: PulseTableReader) -> Array:
    """Convert `z_positions` to millimetres from metres (IPASC) or millimetres (PATATO)."""
    finite_positions = z_positions[np.isfinite(z_positions)]
    scale = 1e3 if np.ptp(finite_positions) <= _MAX_TRAVEL_M and np.abs(finite_positions).max() < 1 else 1
    z_mm = tables.arrange_table(scale * z_positions, _POSES_FIELD, tolerance=HEIGHT_TOLERANCE_MM, prefer_frames=True)
    assert z_mm is not None
    return z_mm


def _read_repeat_count(file: Any, path: Path, frame_count: int, notes: list[str]) -> int | None:
    """Return measurements_per_image, or None if the file declares none that its frames can satisfy."""
    values = np.unique(_read_field(file, "measurements_per_image"))
    if frame_count == 1 or not (values > 0).any():
        return None
    if len(values) > 1 or not float(values[0]).is_integer():
        raise InputError(f"measurements_per_image in {path} is {values[-1]:g}, where one whole number is required.")
    if values[0] > frame_count:
        notes.append(f"measurements_per_image is {values[0]:g}, above the {frame_count} frames, so it is not used.")
        return None
    return int(values[0])


def _read_gain(file: Any, tables: PulseTableReader, shape: tuple[int, ...], notes: list[str]) -> _ReceiverGain:
    element_count, sample_count = shape[:2]
    gains: dict[str, Array] = {}
    for name in ("overall_gain", "element_dependent_gain", "time_gain_compensation"):
        values = _read_field(file, name)
        if not (np.isfinite(values) & (values >= 0)).all():
            raise InputError(f"{name} in {tables.path} must hold finite factors that are not negative.")
        if values.any() and (values != 1).any():
            gains[name] = values.squeeze()
    if gains:
        notes.append(f"The samples are divided by the file's {' and '.join(gains)}.")

    element_gains = gains.get("element_dependent_gain", np.ones(()))
    time_gains = gains.get("time_gain_compensation", np.ones(()))
    if time_gains.shape == (sample_count, element_count) != (element_count, sample_count):
        time_gains = time_gains.T
    if element_gains.shape not in ((), (element_count,)):
        raise InputError(
            f"element_dependent_gain in {tables.path} has shape {element_gains.shape}, for {element_count} elements."
        )
    if time_gains.shape not in ((), (sample_count,), (element_count, sample_count)):
        raise InputError(
            f"time_gain_compensation in {tables.path} has shape {time_gains.shape}, for {sample_count} samples."
        )
    per_sample = element_gains[..., None] * time_gains if gains.keys() - {"overall_gain"} else None
    return _ReceiverGain(tables.arrange_table(gains.get("overall_gain", np.empty(0)), "overall_gain"), per_sample)


def _read_extension(file: Any) -> tuple[dict[str, Any], LeadingAxis | None]:
    """Return the header fields of a tomoscope export and the leading axis of its tables, or ({}, None)."""
    fields = json.loads(read_text(file, EXTENSION_PATH) or "null")
    if not isinstance(fields, dict) or not isinstance(fields.get("geometry", {}), dict):
        return {}, None
    return fields, "frames" if LEADING_AXIS_ATTRIBUTE in file[EXTENSION_PATH].attrs else "wavelengths"


def _replace_nominal_speed(header: ScanHeader, temperature_c: float | None) -> ScanHeader:
    """Exports without LEADING_AXIS_ATTRIBUTE hold a rig's nominal sound speed, which its bath temperature overrides.

    An export of an imported scan holds the source's recorded speed, and is recognised by its `instrument`.
    """
    is_import = header.instrument.startswith("iThera ") or header.instrument.lower().endswith((".hdf5", ".h5"))
    speed_m_s = compute_bath_speed_m_s(header.calibration, temperature_c)
    if is_import or speed_m_s is None or not isinstance(header.geometry, ArrayGeometry):
        return header
    return header.copy_with(geometry=header.geometry.copy_with(sound_speed_m_s=speed_m_s))
