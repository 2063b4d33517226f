"""Writes a PAT scan's sinograms as an IPASC file."""

import io
import json
import math
import uuid
from collections.abc import Buffer, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import compute_bath_speed_m_s
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import FrameRecord, Scan, ScanHeader
from tomoscope.storage.importers.ipasc import DATA_PATH, DETECTORS_PATH, EXTENSION_PATH, LEADING_AXIS_ATTRIBUTE
from tomoscope.storage.importers.sinograms import find_normal_axis
from tomoscope.storage.store.copying import ProgressCallback

_C_TYPES = {"i1": "char", "i2": "short", "i4": "int", "i8": "long", "f2": "half", "f4": "float", "f8": "double"}
_HALF_FIELD_MM = 12.8
_EXTENSION_FIELDS = {"created", "undated", "simulated", "instrument", "sample", "unit", "calibration"}
_MAX_PADDING_RATIO = 100  # padded samples for each recorded one


class _DeferredErrorFile(io.FileIO):
    """Stores a write error instead of raising it, because HDF5 cannot close a file after a failed write."""

    _error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        view = memoryview(data).cast("B")
        written_bytes = 0
        try:
            while self._error is None and written_bytes < len(view):
                written_bytes += super().write(view[written_bytes:])
        except OSError as error:
            self._error = error
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def raise_deferred_error(self) -> None:
        if self._error is not None:
            raise self._error


@contextmanager
def _open_output(path: Path) -> Iterator[_DeferredErrorFile]:
    with _DeferredErrorFile(path, "w+") as stream:
        try:
            yield stream
        finally:
            stream.raise_deferred_error()


def write_ipasc(scan: Scan, path: Path, progress: ProgressCallback | None = None) -> None:
    """IPASC's sample 0 is the laser pulse, so a delayed recording is shifted by the nearest whole number of samples."""
    geometry, records = scan.header.geometry, list(scan.records("sinogram"))
    if not isinstance(geometry, ArrayGeometry) or not records:
        raise InputError(f"{scan.path} has no sinograms, which are what an IPASC file holds.")
    shift_samples = round(geometry.delay_us * geometry.sampling_rate_mhz)
    first_frame = _align_to_pulse(scan.read("sinogram", 0), shift_samples)
    shape = (*first_frame.shape, len(records))
    device_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{scan.header.instrument}{geometry.positions_mm}"))
    c_type = _C_TYPES[first_frame.dtype.str[1:].replace("u", "i")]
    start_s = 0.0 if scan.header.undated else scan.header.created.timestamp()
    metadata = _build_pulse_tables(records, shape[2], start_s) | {
        # Zero means "unknown": PATATO cannot open a file without this field.
        "acquisition_wavelengths": np.divide(scan.header.wavelengths_nm or [0] * shape[2], 1e9),
        "uuid": str(uuid.uuid4()),
        "encoding": "UTF-8",
        "compression": "raw",
        "data_type": f"unsigned {c_type}" if first_frame.dtype.kind == "u" else c_type,
        "dimensionality": "time",
        "sizes": np.array(shape),
        "ad_sampling_rate": 1e6 * geometry.sampling_rate_mhz,
        "speed_of_sound": _get_sound_speed_m_s(scan.header, geometry, records[0]),
        "photoacoustic_imaging_device_reference": device_id,
    }
    metadata |= _build_position_fields(records, geometry)
    extension = scan.header.model_dump(mode="json", include=_EXTENSION_FIELDS)
    extension["geometry"] = geometry.model_dump(mode="json", include={"signal", "impulse_response"})
    extension["geometry"]["delay_us"] = geometry.delay_us - shift_samples / geometry.sampling_rate_mhz

    with _open_output(path) as stream, h5py.File(stream, "w") as file:
        file.create_group("meta_data").update({name: value for name, value in metadata.items() if value is not None})
        file[EXTENSION_PATH] = json.dumps(extension)
        file[EXTENSION_PATH].attrs[LEADING_AXIS_ATTRIBUTE] = "frames"
        _write_device(file, device_id, geometry)
        dataset = file.create_dataset(DATA_PATH, shape, first_frame.dtype, chunks=(*first_frame.shape, 1))
        for index in range(len(records)):
            frame = _align_to_pulse(scan.read("sinogram", index), shift_samples)
            dataset.id.write_direct_chunk((0, 0, 0, index), frame.tobytes())
            stream.raise_deferred_error()
            if progress:
                progress(index + 1, len(records))


def _get_sound_speed_m_s(header: ScanHeader, geometry: ArrayGeometry, record: FrameRecord) -> float | None:
    """An acquired scan's bath temperature overrides its profile's nominal speed. An imported speed is preserved."""
    bath_m_s = compute_bath_speed_m_s(header.calibration, record.temperature_c)
    is_imported = header.profile is None and not header.simulated
    return geometry.sound_speed_m_s if is_imported or bath_m_s is None else bath_m_s


def _align_to_pulse(frame: Array, shift_samples: int) -> Array:
    """Convert (wavelengths, elements, samples) to (elements, samples, wavelengths), with the pulse at sample 0.

    The samples before the recording are padded with each trace's mean.
    """
    sample_count = frame.shape[2]
    if not -sample_count < shift_samples < _MAX_PADDING_RATIO * sample_count:
        raise InputError("The scan's delay_us puts the laser pulse far from its samples, so IPASC cannot hold it.")
    if shift_samples > 0:
        return np.pad(frame, ((0, 0), (0, 0), (shift_samples, 0)), "mean").transpose(1, 2, 0)
    return frame[..., -shift_samples:].transpose(1, 2, 0)


def _build_pulse_tables(records: Sequence[FrameRecord], wavelength_count: int, start_s: float) -> dict[str, Any]:
    """Return the per-pulse fields as (frames, wavelengths), which is PATATO's order. Zero means "not measured"."""
    energies_mj = [record.pulse_energy_mj or [0.0] * wavelength_count for record in records]
    temperatures_k = np.nan_to_num([(record.temperature_c or math.nan) + 273.15 for record in records])
    times_s = np.array([start_s + record.time_s for record in records])
    tables = {
        "pulse_energy": np.divide(energies_mj, 1e3),
        "temperature_control": np.repeat(temperatures_k[:, None], wavelength_count, axis=1),
    }
    measured_tables = {name: table for name, table in tables.items() if table.any()}
    return measured_tables | {"measurement_timestamps": np.repeat(times_s[:, None], wavelength_count, axis=1)}


def _build_position_fields(records: Sequence[FrameRecord], geometry: ArrayGeometry) -> dict[str, Any]:
    """Return the repeat count, and each frame's pose: a translation in metres along the image plane's normal."""
    repeat_count = 1 + max(record.repeat or 0 for record in records)
    if records[0].height_mm is None:
        return {"measurements_per_image": repeat_count} if repeat_count > 1 else {}
    poses = np.zeros((len(records), 6))
    poses[:, find_normal_axis(np.array(geometry.positions_mm))] = [(record.height_mm or 0) / 1e3 for record in records]
    return {"measurements_per_image": repeat_count, "measurement_spatial_poses": poses}


def _compute_field_of_view_m(geometry: ArrayGeometry) -> Array:
    """Return (x_min, x_max, y_min, y_max, z_min, z_max) of the default field, in the plane of the array."""
    positions_mm = np.array(geometry.positions_mm)
    is_constant_axis = np.ptp(positions_mm, axis=0) < 1e-3
    plane_axes = np.delete([0, 1, 2], find_normal_axis(positions_mm))
    is_linear = is_constant_axis.sum() == 2
    depth_mm = (0, 2 * _HALF_FIELD_MM) if is_linear else (-_HALF_FIELD_MM, _HALF_FIELD_MM)
    bounds_mm: Array = np.repeat(positions_mm.mean(axis=0), 2).reshape(3, 2)
    bounds_mm[plane_axes] = (-_HALF_FIELD_MM, _HALF_FIELD_MM), depth_mm
    return bounds_mm.ravel() / 1e3


def _write_device(file: Any, device_id: str, geometry: ArrayGeometry) -> None:
    positions_m = np.array(geometry.positions_mm) / 1e3
    general_fields = {
        "unique_identifier": device_id,
        "field_of_view": _compute_field_of_view_m(geometry),
        "num_detectors": len(positions_m),
        "num_illuminators": 0,
    }
    file.create_group("meta_data_device/general").update(general_fields)
    file.create_group("meta_data_device/illuminators")
    for index, position_m in enumerate(positions_m):
        file[f"{DETECTORS_PATH}/{index:010d}/detector_position"] = position_m
