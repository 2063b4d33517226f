"""Calibrated FMT readings, one for each source-detector pair."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tomoscope.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Readings:
    """A table of readings. `excitation` and `fluorescence` have the same arbitrary unit."""

    sources_mm: Array  # (readings, 3)
    detectors_mm: Array  # (readings, 3)
    excitation: Array  # (readings,)
    fluorescence: Array  # (readings,)
    projections: Array | None = None  # (readings,): the stage angle's index, for readings from camera frames

    def __len__(self) -> int:
        return len(self.excitation)

    def __getitem__(self, rows: Array) -> Self:
        columns = self.sources_mm, self.detectors_mm, self.excitation, self.fluorescence
        sources_mm, detectors_mm, excitation, fluorescence = (column[rows] for column in columns)
        projections = None if self.projections is None else self.projections[rows]
        return type(self)(sources_mm, detectors_mm, excitation, fluorescence, projections)

    @classmethod
    def from_table(cls, table: Array, projections: Array | None = None) -> Self:
        """Build from (readings, 8) columns in field order. Rows are sorted, so their input order has no effect."""
        table = np.asarray(table, float)
        return cls(table[:, :3], table[:, 3:6], table[:, 6], table[:, 7], projections)[np.lexsort(table.T[::-1])]

    def compute_projection_indices(self) -> Array:
        """Return each reading's projection index, from 0. The same stage angle has the same index at every height.

        Without `projections`, it is the rank of the source's azimuth from +x, in whole degrees. If the sources form
        rings of equal size, it is the rank within the ring, because a tilted body changes the azimuth with the height.
        """
        if self.projections is not None:
            return _compute_ranks(self.projections)
        azimuths_deg = np.degrees(np.arctan2(self.sources_mm[:, 1], self.sources_mm[:, 0])).round() % 360
        ring_indices = _compute_ranks(self.sources_mm[:, 2].round(2))
        ring_masks = [ring_indices == index for index in range(ring_indices.max() + 1)]
        ring_size, *other_sizes = {len(np.unique(azimuths_deg[mask])) for mask in ring_masks}
        if other_sizes or ring_size == 1 or len(ring_masks) == 1:
            return _compute_ranks(azimuths_deg)
        indices = np.zeros(len(self), int)
        for mask in ring_masks:  # the offset gives index 0 to a source just below 0 degrees too
            indices[mask] = _compute_ranks((azimuths_deg[mask] + 90 / ring_size) % 360)
        return indices


def _compute_ranks(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def select_projection_indices(available_count: int, requested_count: int) -> Array:
    """Return the indices of `requested_count` evenly spaced projections out of `available_count`, starting at 0."""
    return np.floor(np.arange(requested_count) * available_count / requested_count + 0.5).astype(int)
