"""Reads an iThera MSOT scan directory: a .msot description in XML, and a .bin file of little-endian uint16 pulses."""

import math
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import compute_water_speed_m_s
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.importers import sinograms
from tomoscope.storage.importers.foreign_scan import ForeignScan
from tomoscope.storage.importers.frame_positions import arrange_frames, resolve_heights_mm

_MAX_XML_BYTES = 64 * 2**20
_SAMPLE_DTYPE = np.dtype("<u2")
_UNIT_PREFIXES = {"none": 1.0, "k": 1e3, "M": 1e6, "c": 1e-2, "m": 1e-3, "u": 1e-6, "n": 1e-9}
# The fields that normalise a pulse, in order of preference, each with its factor to pulse_energy_mj.
_ENERGY_FIELDS = {"POWER": 1e3, "OverallCorrectionFactor": 1.0, "LASER-ENERGY": 1e3}

type _PulseGrid = list[tuple[Element, ...]]  # (frames, wavelengths)


def open_ithera(path: Path) -> ForeignScan:
    """Open the iThera scan at `path`, which is its directory or its .msot file."""
    xml_paths = sorted(path.glob("*.msot")) if path.is_dir() else [path]
    if len(xml_paths) > 1:
        raise InputError(f"{path} holds {len(xml_paths)} .msot files: name the one to open.")
    xml_path = xml_paths[0]
    if xml_path.stat().st_size > _MAX_XML_BYTES:
        raise InputError(f"{xml_path} is larger than the limit of {_MAX_XML_BYTES >> 20} MB.")
    try:
        return _build_scan(path, xml_path.with_suffix(".bin"), ElementTree.parse(xml_path).getroot())
    except InputError:
        raise
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise InputError(f"{xml_path} is not a valid iThera description: {error}.") from None


def _build_scan(path: Path, binary_path: Path, root: Element) -> ForeignScan:
    notes: list[str] = []
    positions_mm = [
        [1e3 * _read_number(element, f"VALUE[@axis-ref='{axis}']") for axis in "123"]
        for element in root.iterfind(".//{*}FRAME-DESC/{*}PROJECTION")
    ]
    pulse_shape = len(positions_mm), int(_read_number(root, "RECORDED-LENGTH"))
    pulses = root.findall(".//{*}ScanFrames/{*}DataModelScanFrame")
    grid = _group_pulses(root, pulses)
    wavelengths_nm = tuple(_read_wavelength_nm(pulse) for pulse in grid[0])
    sinograms.check_sinogram_shape(len(grid), (len(wavelengths_nm), *pulse_shape), _SAMPLE_DTYPE, binary_path)
    sinograms.check_aperture(np.array(positions_mm), path)
    if unused_count := len(pulses) - len(grid) * len(wavelengths_nm):
        notes.append(f"The last {unused_count} pulses do not complete a set of wavelengths, and were left out.")
    heights_mm = resolve_heights_mm(_read_table(grid, "Z-POS", math.nan), path, "Z-POS")  # in mm, with no unit
    offsets = _read_byte_offsets(grid, len(pulses), pulse_shape, binary_path)

    def read_frame(index: int) -> Array:
        sample_count = math.prod(pulse_shape)
        traces = [np.fromfile(binary_path, _SAMPLE_DTYPE, sample_count, offset=offset) for offset in offsets[index]]
        return np.reshape(traces, (-1, *pulse_shape))

    conditions = sinograms.PulseConditions(
        path, _read_times_s(grid), _read_energies_mj(grid, notes), _read_table(grid, "TEMPERATURE")
    )
    if len(set(wavelengths_nm)) > 1 and _read_number(root, "PATH-LENGTH-IN-WATER", 0) > 0:
        notes.append("The pulse energies are not corrected for the absorption of light in the water bath.")
    rate_hz = np.array(_read_number(root, "SAMPLING-FREQUENCY"))
    geometry = {
        "kind": "array",
        "positions_mm": positions_mm,
        "sampling_rate_mhz": sinograms.convert_sampling_rate_mhz(rate_hz, path, "SAMPLING-FREQUENCY"),
        "sound_speed_m_s": _read_sound_speed_m_s(root, conditions.build_record(0).temperature_c, notes),
    }
    description = " ".join(root.findtext(f"{{*}}ScanNode/{{*}}{tag}", "") for tag in ("Name", "Comment")).strip()
    fields: dict[str, Any] = {
        "modality": "pat",
        "instrument": f"iThera {root.findtext('.//{*}SETUP-TYPE') or 'MSOT'}",
        "geometry": geometry,
        "wavelengths_nm": wavelengths_nm,
        "sample": {"notes": description},
        "notes": notes,
    }
    created = _read_date(root, grid[0][0])
    fields |= {"created": created} if created else {"undated": True}
    repeat_count = _count_unaveraged_shots(root, grid) if heights_mm is None else None
    channel = arrange_frames(len(grid), conditions.build_record, read_frame, heights_mm, repeat_count)
    return ForeignScan(path, ScanHeader.parse(fields, str(path)), {"sinogram": channel})


def _parse_number(element: Element) -> float:
    """Return the element's value in SI units."""
    return float(element.text or "") * _UNIT_PREFIXES[element.get("unit-modifier", "none")]


def _read_number(parent: Element, tag: str, default: float | None = None) -> float:
    """Return the value of the first descendant `tag`, in SI units. Without `default`, it is required."""
    element = parent.find(f".//{{*}}{tag}")
    if element is not None and element.text:
        return _parse_number(element)
    if default is None:
        raise ValueError(f"it has no {tag.partition('[')[0]}")
    return default


def _read_table(grid: _PulseGrid, tag: str, default: float = 0) -> Array:
    """Return a (frames, wavelengths) array of each pulse's `tag`, with `default` where it is absent."""
    return np.array([[_read_number(pulse, tag, default) for pulse in frame] for frame in grid], float)


def _read_wavelength_nm(pulse: Element) -> float:
    return round(1e9 * _read_number(pulse, "WAVELENGTH"), 3)


def _group_pulses(root: Element, pulses: list[Element]) -> _PulseGrid:
    """Group the pulses into frames that follow the WAVELENGTHS list, in which a wavelength may repeat."""
    pulse_wavelengths_nm = [_read_wavelength_nm(pulse) for pulse in pulses]
    entries = root.findall(".//{*}WAVELENGTHS/{*}WAVELENGTH")
    # The list is in nanometres even where it states no unit.
    sequence_nm = [round(float(entry.text or ""), 3) for entry in entries] or list(dict.fromkeys(pulse_wavelengths_nm))
    if unlisted_nm := set(pulse_wavelengths_nm) - set(sequence_nm):
        raise ValueError(f"it has pulses at {min(unlisted_nm):g} nm, which its WAVELENGTHS list lacks")
    pulses_by_wavelength: dict[float, list[Element]] = {wavelength_nm: [] for wavelength_nm in sequence_nm}
    for wavelength_nm, pulse in zip(pulse_wavelengths_nm, pulses, strict=True):
        pulses_by_wavelength[wavelength_nm].append(pulse)
    # A repeated wavelength repeats its iterator, so its entries take consecutive pulses.
    iterators = {wavelength_nm: iter(group) for wavelength_nm, group in pulses_by_wavelength.items()}
    grid = list(zip(*(iterators[wavelength_nm] for wavelength_nm in sequence_nm), strict=False))
    if not grid:
        raise ValueError(f"its {len(pulses)} pulses do not complete one set of wavelengths")
    return grid


def _count_unaveraged_shots(root: Element, grid: _PulseGrid) -> int:
    """Return NUMBER-OF-FRAMES if the instrument stored that many shots of each wavelength, and 1 if it averaged them.

    Stored shots share their RUN and REPETITION. At one position, those two count the time points.
    """
    shot_count = int(_read_number(root, "NUMBER-OF-FRAMES", 1))
    if not 1 < shot_count <= len(grid):
        return 1
    counters = np.hstack([_read_table(grid[:shot_count], tag, math.nan) for tag in ("RUN", "REPETITION")])
    return shot_count if (counters == counters[0]).all() else 1


def _read_byte_offsets(
    grid: _PulseGrid, pulse_count: int, pulse_shape: tuple[int, int], binary_path: Path
) -> list[list[int]]:
    pulse_bytes = math.prod(pulse_shape) * _SAMPLE_DTYPE.itemsize
    offsets = [[int(_read_number(pulse, "IDOffset")) * pulse_bytes for pulse in frame] for frame in grid]
    if not binary_path.is_file():
        raise InputError(f"{binary_path}, which holds the samples, is missing.")
    file_bytes = binary_path.stat().st_size
    if file_bytes % pulse_bytes or not all(0 <= offset < file_bytes for frame in offsets for offset in frame):
        raise InputError(
            f"{binary_path} has {file_bytes} bytes, which is not {pulse_count} frames of {pulse_shape[0]} x "
            f"{pulse_shape[1]}."
        )
    return offsets


def _read_ticks(pulse: Element) -> int:
    frame = pulse.find("{*}Frame")
    return 0 if frame is None else int(frame.get("timestamp", 0))


def _read_times_s(grid: _PulseGrid) -> Array:
    start_ticks = _read_ticks(grid[0][0])
    return np.array([[(_read_ticks(pulse) - start_ticks) / sinograms.TICKS_PER_S for pulse in frame] for frame in grid])


def _read_date(root: Element, first_pulse: Element) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(root.findtext("{*}CreationTime", "")).astimezone()
    return sinograms.convert_timestamps(np.array([_read_ticks(first_pulse)], float))[1]


def _read_energies_mj(grid: _PulseGrid, notes: list[str]) -> Array | None:
    """Return the (frames, wavelengths) factors that the counts are proportional to."""
    for tag, scale in _ENERGY_FIELDS.items():
        energies_mj = scale * _read_table(grid, tag)
        if (energies_mj > 0).any():
            if tag != "LASER-ENERGY":
                notes.append(f"The pulse energies are the file's {tag} values, which include the counts' scale factor.")
            return energies_mj
    return None


def _has_preset_speed(root: Element) -> bool:
    """Whether the software version is up to 1.1.0.24, or from 1.2 to 1.2.0.2. Those use the preset's ProdigySV."""
    version = tuple(map(int, re.findall(r"\d+", root.findtext(".//{*}SW_Version", ""))))
    return bool(version) and (version <= (1, 1, 0, 24) or (1, 2) <= version <= (1, 2, 0, 2))


def _read_sound_speed_m_s(root: Element, bath_c: float | None, notes: list[str]) -> float | None:
    """Return the preset's speed, or water's at `bath_c` plus the instrument's and the operator's offsets."""
    if _has_preset_speed(root):
        speed_m_s = _read_number(root, "ProdigySV")
        notes.append(f"The recorded sound speed, {speed_m_s:.0f} m/s, is the preset's ProdigySV.")
        return speed_m_s
    offset_m_s = _read_number(root, "SPEED-OF-SOUND-BASE", 0) + _read_number(root, "TrimSpeedOfSound", 0)
    if bath_c is None or not 5 <= bath_c <= 60:
        if offset_m_s:
            notes.append(f"The file has no bath temperature, so its offset of {offset_m_s:g} m/s gives no sound speed.")
        return None
    speed_m_s = round(compute_water_speed_m_s(bath_c) + offset_m_s, 0)  # the offsets have a resolution of 1 m/s
    notes.append(
        f"The recorded sound speed, {speed_m_s:.0f} m/s, is water's at {bath_c:.1f} °C plus the file's offsets."
    )
    return speed_m_s
