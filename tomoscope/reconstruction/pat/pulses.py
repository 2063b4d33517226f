"""Reads the pulses of one slice, and averages those of each wavelength that gating selects."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.channels import SINOGRAM
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import Scan
from tomoscope.reconstruction.pat import gating
from tomoscope.storage.slices import SliceFrames, list_slices

MAX_GATED_PULSES = 4096  # of one slice, over all wavelengths
_REFERENCE_CANDIDATE_COUNT = 5
_MAX_CACHED_SLICES = 4096

# Both caches are keyed by frame indices, so they stay valid while a scan grows.
_GATING_CACHE: WeakKeyDictionary[Scan, dict[tuple[int, ...], Array]] = WeakKeyDictionary()
_SIGNAL_NORM_CACHE: WeakKeyDictionary[Scan, dict[int, float]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class AveragedPulse:
    """The mean of the selected pulses of one slice and wavelength."""

    traces: Array  # (elements, samples)
    first_traces: Array  # of one selected pulse, in which the digitiser's limits are still visible
    relative_energy: float | None  # over the scan's first positive one: 1 if none was recorded, None if invalid
    selected_count: int
    recorded_count: int


def read_averaged_pulses(
    scan: Scan, frames: SliceFrames, wavelength_indices: Sequence[int], use_gating: bool = True
) -> list[AveragedPulse]:
    """Return one average for each of `wavelength_indices`. Frames are read one at a time.

    Gating considers all of the scan's wavelengths, so its selection does not depend on `wavelength_indices`.
    """
    frame_indices = frames.frame_indices
    first_frame = scan.read(SINOGRAM, frame_indices[0])
    labels = np.array(scan.header.wavelengths_nm or range(len(first_frame)))  # a wavelength may repeat in a frame
    energies = _read_relative_energies(scan, frame_indices, len(labels))
    is_selected = np.zeros(energies.shape, bool)  # (frames, wavelengths)
    for label in set(labels.tolist()):
        is_valid = (energies > 0) & (labels == label)
        is_selected |= is_valid if is_valid.any() else labels == label
    if use_gating and is_selected.sum() > len(set(labels.tolist())):
        is_selected = _get_gated_selection(scan, frame_indices, labels, is_selected)

    masks = [is_selected & (labels == labels[index]) for index in wavelength_indices]
    first_traces: dict[int, Array] = {}
    sums: dict[int, Array] = {}
    for row in np.flatnonzero(np.any(masks, axis=(0, 2))):
        frame = scan.read(SINOGRAM, frame_indices[row]) if row else first_frame
        for output_index, column in np.argwhere([mask[row] for mask in masks]).tolist():
            if output_index not in first_traces:
                first_traces[output_index] = frame[column].copy() if len(frame_indices) > 1 else frame[column]
                continue
            if output_index not in sums:
                sums[output_index] = first_traces[output_index].astype(np.float64)
            sums[output_index] += frame[column]
    return [
        AveragedPulse(
            traces=(sums[index] / mask.sum()).astype(np.float32) if index in sums else first_traces[index],
            first_traces=first_traces[index],
            relative_energy=float(energies[mask].mean()) or None,
            selected_count=int(mask.sum()),
            recorded_count=len(frame_indices) * int(np.sum(labels == labels[wavelength_index])),
        )
        for index, (mask, wavelength_index) in enumerate(zip(masks, wavelength_indices, strict=True))
    ]


def find_reference_slice(scan: Scan, point: int) -> SliceFrames:
    """Return the slice from which a stack's settings are resolved: the strongest of a few evenly spaced ones."""
    slices = list_slices(scan, point)
    if len(slices) == 1:
        return slices[0]
    candidate_count = min(_REFERENCE_CANDIDATE_COUNT, len(slices))
    candidates = [slices[(2 * index + 1) * len(slices) // (2 * candidate_count)] for index in range(candidate_count)]
    signal_norms = _SIGNAL_NORM_CACHE.setdefault(scan, {})
    for index in {frames.frame_indices[0] for frames in candidates} - signal_norms.keys():
        signal_norms[index] = float(np.linalg.norm(_compute_features(scan, scan.read(SINOGRAM, index)[0])))
    return candidates[int(np.argmax([signal_norms[frames.frame_indices[0]] for frames in candidates]))]


def _compute_features(scan: Scan, traces: Array) -> Array:
    assert isinstance(scan.header.geometry, ArrayGeometry)
    return gating.compute_features(traces, scan.header.geometry)


def _read_relative_energies(scan: Scan, frame_indices: Sequence[int], wavelength_count: int) -> Array:
    """Return (frames, wavelengths) energies over the scan's first positive one: 1 if unrecorded, 0 if invalid."""
    records = scan.records(SINOGRAM)
    rows = [records[index].pulse_energy_mj for index in frame_indices]
    if not any(rows):
        return np.full((len(rows), wavelength_count), float(records[0].pulse_energy_mj is None))
    energies_mj = np.maximum([row or (0.0,) * wavelength_count for row in rows], 0)
    positive_mj = (energy_mj for record in records for energy_mj in record.pulse_energy_mj or () if energy_mj > 0)
    return np.asarray(energies_mj / next(positive_mj, 1.0))


def _get_gated_selection(scan: Scan, frame_indices: tuple[int, ...], labels: Array, is_candidate: Array) -> Array:
    """Return the (frames, wavelengths) mask of the candidates in the resting phase, computed once for each slice."""
    cache = _GATING_CACHE.setdefault(scan, {})
    if (is_selected := cache.get(frame_indices)) is not None:
        return is_selected
    rows, columns = np.nonzero(is_candidate)
    if len(rows) > MAX_GATED_PULSES:
        raise InputError(
            f"A slice has {len(rows)} pulses, and gating is limited to {MAX_GATED_PULSES}: average them all with "
            "--no-gating (gating=False)."
        )
    frames = (scan.read(SINOGRAM, index)[mask] for index, mask in zip(frame_indices, is_candidate, strict=True))
    features = np.array([_compute_features(scan, traces) for frame in frames for traces in frame])
    groups = [np.flatnonzero(labels[columns] == label) for label in np.unique(labels)]
    selected_indices = np.concatenate(gating.select_resting_pulses(features, groups))
    is_selected = np.zeros_like(is_candidate)
    is_selected[rows[selected_indices], columns[selected_indices]] = True
    if len(cache) >= _MAX_CACHED_SLICES:
        cache.clear()
    cache[frame_indices] = is_selected
    return is_selected
