"""Assembles the slices of a stack into volumes, with one slice in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.result import SPATIAL_AXES, Result
from tomoscope.core.scan import Scan
from tomoscope.reconstruction import DATA_DESCRIPTIONS
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.reconstruction.pat.pulses import find_reference_slice
from tomoscope.storage.slices import HEIGHT_TOLERANCE_MM, list_heights_mm, list_slices
from tomoscope.storage.store.zarr3 import MAX_FRAME_BYTES

type SliceFunction = Callable[[PatOptions], Mapping[str, Result]]

_PINNED_OPTIONS = ("sound_speed_m_s", "body_sound_speed_m_s", "signal")
_OPTIONAL_ARRAYS = {"measured": True, "body": False, "uncertainty": 0}  # with the fill value for None


@dataclass(frozen=True)
class PlaneGrid:
    """Evenly spaced planes along z."""

    origin_mm: float
    spacing_mm: float
    plane_count: int

    @classmethod
    def from_heights(cls, heights_mm: Sequence[float]) -> Self:
        """Return the coarsest grid with a separate plane at each of the sorted `heights_mm`, within the tolerance."""
        offsets_mm = np.array(heights_mm) - heights_mm[0]
        step_count = len(heights_mm) - 1
        while offsets_mm[-1] / step_count > HEIGHT_TOLERANCE_MM / 10:
            spacing_mm = offsets_mm[-1] / step_count
            planes = np.rint(offsets_mm / spacing_mm)
            if np.diff(planes).all() and np.abs(planes * spacing_mm - offsets_mm).max() <= HEIGHT_TOLERANCE_MM:
                return cls(heights_mm[0], round(float(spacing_mm), 9), step_count + 1)
            step_count += 1
        raise InputError(
            f"Slices {np.diff(heights_mm).min():g} mm apart are too close for a volume: select one with height_mm."
        )

    def find_plane(self, height_mm: float) -> int:
        return round((height_mm - self.origin_mm) / self.spacing_mm)


class _VolumeBuilder:
    """Copies slices into a volume. The metadata and the residual are those of the reference slice."""

    def __init__(self, reference: Result, grid: PlaneGrid) -> None:
        self._reference = reference
        self._grid = grid
        self._shape = (grid.plane_count, *reference.image.shape)
        missing_value = np.nan if reference.quantity == "oxygen_saturation" else 0
        self._image = np.full(self._shape, missing_value, np.float32)
        self._arrays: dict[str, Array] = {}
        self._descriptions: dict[int, dict[str, Any]] = {}  # by plane
        self._notes = list(reference.notes)

    def add_slice(self, height_mm: float, result: Result) -> None:
        plane = self._grid.find_plane(height_mm)
        self._image[plane] = result.image
        for name, default in _OPTIONAL_ARRAYS.items():
            values = getattr(result, name)
            if values is not None and name not in self._arrays:
                self._arrays[name] = np.zeros(self._shape, values.dtype)
                self._arrays[name][list(self._descriptions)] = default
            if name in self._arrays:
                self._arrays[name][plane] = default if values is None else values
        self._descriptions[plane] = {name: result.options.get(name) or [] for name in DATA_DESCRIPTIONS}
        for note in result.notes:
            if note.code != "general" and all(note.code != existing_note.code for existing_note in self._notes):
                self._notes.append(Note(f"At z = {height_mm:g} mm: {note}", note.code))

    def build_volume(self, compute_classical: Callable[[Result], Result | None]) -> Result:
        """`compute_classical` receives the reference slice."""
        reference, grid, planes = self._reference, self._grid, sorted(self._descriptions)
        notes, arrays = list(self._notes), dict(self._arrays)
        if missing_count := grid.plane_count - len(planes):
            text = f"{missing_count} of the {grid.plane_count} planes, {grid.spacing_mm:g} mm apart, have no slice."
            notes.append(Note(text, "not_measured"))
            if "measured" not in arrays:
                arrays["measured"] = np.zeros(self._shape, bool)
                arrays["measured"][planes] = True
        descriptions = {
            name: values
            for name in DATA_DESCRIPTIONS
            if (values := [value for plane in planes for value in self._descriptions[plane][name]])
        }
        return replace(
            reference,
            image=self._image,
            origin_mm=(grid.origin_mm, *reference.origin_mm),
            spacing_mm=(grid.spacing_mm, *reference.spacing_mm),
            axes=SPATIAL_AXES,
            options=reference.options | descriptions | {"height_mm": None},
            notes=tuple(notes),
            compute_classical=partial(compute_classical, reference),
            measured=arrays.get("measured"),
            body=arrays.get("body"),
            uncertainty=arrays.get("uncertainty"),
        )


def reconstruct_slices(scan: Scan, options: PatOptions, reconstruct_slice: SliceFunction) -> dict[str, Result]:
    """Return the named images of `reconstruct_slice`, as (z, y, x) volumes if the scan is a stack.

    The reference slice is reconstructed first. Its sound speeds and signal are then used for all other slices.
    """
    heights_mm = list_heights_mm(scan, options.frame)
    if options.height_mm is not None or len(heights_mm) < 2:
        return dict(reconstruct_slice(options))
    grid = PlaneGrid.from_heights(heights_mm)
    _check_volume_size(grid, options.pixels)

    reference_height_mm = find_reference_slice(scan, options.frame).height_mm
    assert reference_height_mm is not None
    reference_results = reconstruct_slice(options.copy_with(height_mm=reference_height_mm))
    resolved_options = next(iter(reference_results.values())).options
    pinned_options = {name: resolved_options[name] for name in _PINNED_OPTIONS}
    builders = {name: _VolumeBuilder(reference, grid) for name, reference in reference_results.items()}
    for height_mm, _ in list_slices(scan, options.frame):
        assert height_mm is not None
        is_reference = height_mm == reference_height_mm
        results = (
            reference_results
            if is_reference
            else reconstruct_slice(options.copy_with(height_mm=height_mm, **pinned_options))
        )
        for name, builder in builders.items():
            builder.add_slice(height_mm, results[name])

    def compute_classical(name: str, reference: Result) -> Result | None:
        if reference.classical is None:
            return None
        classical_options = options.copy_with(method=reference.classical.method, weights=None, **pinned_options)
        return reconstruct_slices(scan, classical_options, reconstruct_slice)[name]

    return {name: builder.build_volume(partial(compute_classical, name)) for name, builder in builders.items()}


def _check_volume_size(grid: PlaneGrid, pixels: int) -> None:
    """Raise `InputError` if the volume exceeds `MAX_FRAME_BYTES`, before any slice is reconstructed."""
    max_pixels = int((MAX_FRAME_BYTES / np.dtype(np.float32).itemsize / grid.plane_count) ** 0.5)
    if pixels > max_pixels:
        raise InputError(
            f"A volume of {grid.plane_count} planes, {grid.spacing_mm:g} mm apart, at pixels={pixels} exceeds the "
            f"limit of {MAX_FRAME_BYTES >> 20} MB: use --pixels {max_pixels} or fewer, or one slice with --height-mm."
        )
