"""Arranges per-pulse metadata, whose shape and order IPASC does not specify, as (frames, wavelengths) tables."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError

_MAX_DEVIATION_RATIO = 0.3  # between the two interpretations of an ambiguous table

type LeadingAxis = Literal["frames", "wavelengths"]


@dataclass(frozen=True)
class PulseTableReader:
    """`leading_axis` is the slowest axis of the file's square or flattened tables, or None if that is unknown."""

    path: Path
    frame_count: int
    wavelength_count: int
    leading_axis: LeadingAxis | None = None

    def infer_leading_axis(self, timestamps: Array) -> LeadingAxis | None:
        """Return the order in which `timestamps` never decrease, given that a frame's pulses are consecutive."""
        timestamps = timestamps.squeeze()
        if timestamps.size != self.frame_count * self.wavelength_count:
            return None
        tables = self._list_full_tables(timestamps)
        orders = [axis for axis, table in tables.items() if (np.diff(table.ravel()) >= 0).all()]
        return orders[0] if len(orders) == 1 else None

    def arrange_table(
        self, values: Array, field_name: str, *, tolerance: float = 0.0, prefer_frames: bool = False
    ) -> Array | None:
        """Return `values` as (frames, wavelengths), or None if there are none.

        Two interpretations that differ by more than `tolerance` are an error. `prefer_frames` reads a vector as
        one value per frame when there are as many frames as wavelengths.
        """
        if not values.size:
            return None
        tables = self._list_tables(values.squeeze(), prefer_frames)
        description = (
            f"{field_name} in {self.path} has shape {values.shape}, for {self.frame_count} frames and "
            f"{self.wavelength_count} wavelengths"
        )
        if not tables:
            raise InputError(f"{description}: give one value for each frame, each wavelength or each pulse.")
        if not np.allclose(tables[0], tables[-1], rtol=0, atol=tolerance, equal_nan=True):
            raise InputError(
                f"{description}, so its axis order is ambiguous: store it as (frames, wavelengths), with "
                "measurement_timestamps of that shape."
            )
        return tables[0]

    def arrange_energies(self, energies: Array, read_frame: Callable[[int], Array], notes: list[str]) -> Array | None:
        """As `arrange_table`, but infer the axis order of an ambiguous shape from the signal amplitudes.

        Signals are proportional to pulse energy, so the correct order gives the smaller variation of RMS signal
        per unit energy across frames. `read_frame` returns (wavelengths, elements, samples).
        """
        tables = self._list_tables(energies.squeeze(), prefer_frames=False) if energies.size else []
        if len(tables) == 2 and (energies > 0).all() and not np.array_equal(tables[0], tables[1]):
            frames = map(read_frame, range(self.frame_count))
            rms = np.array([np.sqrt(np.nanmean(frame.var(axis=-1, dtype=float), axis=-1)) for frame in frames])
            log_deviations = [np.log(rms / table).std(axis=0).mean() if (rms > 0).all() else 0.0 for table in tables]
            if min(log_deviations) < _MAX_DEVIATION_RATIO * max(log_deviations):
                notes.append("The shape of pulse_energy is ambiguous; its axis order was inferred from the signals.")
                return tables[int(np.argmin(log_deviations))]
        return self.arrange_table(energies, "pulse_energy")

    def _list_tables(self, values: Array, prefer_frames: bool) -> list[Array]:
        """Return every (frames, wavelengths) interpretation of the squeezed `values`."""
        shape = self.frame_count, self.wavelength_count
        if values.size == 1:
            return [np.broadcast_to(values, shape)]
        if values.size == self.frame_count * self.wavelength_count:
            tables = self._list_full_tables(values)
            # Without `leading_axis`, a flat list is in acquisition order.
            leading_axis = self.leading_axis or ("frames" if values.ndim == 1 else None)
            return [tables[leading_axis]] if leading_axis in tables else list(tables.values())
        per_frame = [values[:, None]] if values.shape == (self.frame_count,) else []
        per_wavelength = [values[None]] if values.shape == (self.wavelength_count,) else []
        vectors = per_frame if per_frame and prefer_frames else per_frame + per_wavelength
        return [np.broadcast_to(vector, shape) for vector in vectors]

    def _list_full_tables(self, values: Array) -> dict[LeadingAxis, Array]:
        shape = self.frame_count, self.wavelength_count
        tables: dict[LeadingAxis, Array] = {}
        if values.ndim == 1 or values.shape == shape:
            tables["frames"] = values.reshape(shape)
        if values.ndim == 1 or values.shape == shape[::-1]:
            tables["wavelengths"] = values.reshape(shape[::-1]).T
        return tables
