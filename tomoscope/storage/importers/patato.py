"""Reads PATATO's HDF5 files, whose `raw_data` has the axes (frames, wavelengths, elements, samples)."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.importers import sinograms
from tomoscope.storage.importers.foreign_scan import ForeignScan
from tomoscope.storage.importers.frame_positions import arrange_frames, resolve_heights_mm
from tomoscope.storage.importers.hdf5 import check_allocated, decode_text, get_stored_dataset, open_hdf5, read_numbers
from tomoscope.storage.importers.pulse_tables import PulseTableReader

_DATA_PATH = "raw_data"


def open_patato(path: Path) -> ForeignScan:
    notes: list[str] = []
    with open_hdf5(path) as file:
        dataset = get_stored_dataset(file, _DATA_PATH, path)
        if dataset.ndim != 4:
            raise InputError(f"{_DATA_PATH} in {path} must have 4 axes: frames, wavelengths, elements and samples.")
        frame_count, wavelength_count, element_count, _ = dataset.shape
        sinograms.check_sinogram_shape(frame_count, dataset.shape[1:], dataset.dtype, path)
        check_allocated(dataset, path)
        attributes = dict(file.attrs) | dict(dataset.attrs)
        geometry = _read_geometry(file, attributes, element_count, path, notes)
        wavelengths_nm = sinograms.convert_wavelengths_nm(read_numbers(file, "wavelengths"), path)
        if len(wavelengths_nm) not in (0, wavelength_count):
            raise InputError(f"{path} names {len(wavelengths_nm)} wavelengths, but holds {wavelength_count}.")

        tables = PulseTableReader(path, frame_count, wavelength_count, "frames")
        z_mm = tables.arrange_table(read_numbers(file, "Z-POS"), "Z-POS", prefer_frames=True)
        heights_mm = resolve_heights_mm(z_mm, path, "Z-POS")
        ticks = tables.arrange_table(read_numbers(file, "timestamp"), "timestamp", prefer_frames=True)
        energies_mj = tables.arrange_table(_read_correction_factors(file), "OverallCorrectionFactor")
        temperatures_c = tables.arrange_table(read_numbers(file, "TEMPERATURE"), "TEMPERATURE", prefer_frames=True)
        if "irf" in file:
            notes.append("The file's impulse response (irf) is not deconvolved.")

    times_s, created = (None, None) if ticks is None else sinograms.convert_timestamps(ticks)
    if times_s is not None and created is None:  # ticks since the start of the recording
        times_s = times_s / sinograms.TICKS_PER_S
    with suppress(KeyError, ValueError):
        created = datetime.fromisoformat(decode_text(attributes["date"])).astimezone()
    description = " ".join(decode_text(attributes.get(name, "")) for name in ("name", "comment")).strip()
    fields: dict[str, Any] = {
        "modality": "pat",
        "instrument": path.name,
        "geometry": geometry,
        "wavelengths_nm": wavelengths_nm,
        "sample": {"notes": description} if description else None,
        "notes": notes,
    }
    header = ScanHeader.parse(fields | ({"created": created} if created else {"undated": True}), str(path))

    def read_frame(index: int) -> Array:
        with open_hdf5(path) as file:
            return np.asarray(file[_DATA_PATH][index])

    conditions = sinograms.PulseConditions(path, times_s, energies_mj, temperatures_c)
    channel = arrange_frames(frame_count, conditions.build_record, read_frame, heights_mm)
    return ForeignScan(path, header, {"sinogram": channel})


def _read_geometry(
    file: Any, attributes: dict[str, Any], element_count: int, path: Path, notes: list[str]
) -> dict[str, Any]:
    positions_mm = 1e3 * read_numbers(file, "GEOMETRY")
    if positions_mm.shape == (element_count, 2):
        positions_mm = np.pad(positions_mm, ((0, 0), (0, 1)))
    if positions_mm.shape != (element_count, 3):
        raise InputError(f"GEOMETRY in {path} has shape {positions_mm.shape}, for {element_count} elements.")
    sinograms.check_aperture(positions_mm, path)
    rate_hz, speeds = (np.asarray(attributes.get(name, ()), float) for name in ("fs", "speedofsound"))
    return {
        "kind": "array",
        "positions_mm": positions_mm.tolist(),
        "sampling_rate_mhz": sinograms.convert_sampling_rate_mhz(rate_hz, path, "the attribute fs"),
        "sound_speed_m_s": sinograms.convert_sound_speed_m_s(speeds, path, notes),
    }


def _read_correction_factors(file: Any) -> Array:
    """Return the factors that PATATO divides each pulse by. In older files they are NaN, and POWER holds them."""
    factors, power = read_numbers(file, "OverallCorrectionFactor"), read_numbers(file, "POWER")
    return power if power.size and not (factors.size and np.isfinite(factors).all()) else factors
