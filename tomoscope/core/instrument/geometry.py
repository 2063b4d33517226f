"""The positions of an instrument's sources and detectors, relative to the sample."""

from typing import Literal

import numpy as np
from pydantic import Field

from tomoscope.core.arrays import Array
from tomoscope.core.record import Record

Signal = Literal["derivative", "direct", "hilbert"]


class CameraGeometry(Record):
    """An FMT rig: the laser and the camera face each other across the rotation axis.

    At stage angle a, the laser meets the sample at azimuth a (or -a when `reversed_stage`) and the camera looks from
    the opposite side. The view is orthographic. Row 0 is the top of the image, and columns increase with the azimuth.
    """

    kind: Literal["camera"] = "camera"
    pixel_mm: float = Field(gt=0, description="Width of one stored pixel at the sample")
    axis_column: float = Field(description="Column of the rotation axis at the sample's base")
    base_row: float = Field(description="Row of the sample's base, z = 0, on the axis")
    tilt_deg: float = Field(0.0, ge=-20, le=20, description="Tilt of the axis, positive towards higher columns")
    source_height_mm: float = Field(gt=0, description="Height of the laser spot")
    source_offset_mm: float = Field(0.0, description="Offset of the beam from the axis, towards higher columns")
    reversed_stage: bool = False

    def convert_to_pixels(self, across_mm: Array, height_mm: Array) -> tuple[Array, Array]:
        """Return the fractional (row, column) of a point `across_mm` from the axis and `height_mm` along it."""
        cos, sin = np.cos(np.radians(self.tilt_deg)), np.sin(np.radians(self.tilt_deg))
        return (
            self.base_row - (height_mm * cos - across_mm * sin) / self.pixel_mm,
            self.axis_column + (across_mm * cos + height_mm * sin) / self.pixel_mm,
        )

    def convert_to_millimetres(self, row: Array, column: Array) -> tuple[Array, Array]:
        """Return the (across_mm, height_mm) of a fractional pixel position."""
        cos, sin = np.cos(np.radians(self.tilt_deg)), np.sin(np.radians(self.tilt_deg))
        right_mm = (column - self.axis_column) * self.pixel_mm
        up_mm = (self.base_row - row) * self.pixel_mm
        return right_mm * cos - up_mm * sin, right_mm * sin + up_mm * cos

    def compute_azimuth_rad(self, angle_deg: float) -> float:
        """Return the laser's azimuth in the sample's frame at a stage angle."""
        return float(np.radians(-angle_deg if self.reversed_stage else angle_deg))


class ArrayGeometry(Record):
    """A PAT detector array, with one position for each stored trace."""

    kind: Literal["array"] = "array"
    positions_mm: tuple[tuple[float, float, float], ...] = Field(min_length=1)
    sampling_rate_mhz: float = Field(gt=0)
    delay_us: float = Field(0.0, description="Time of sample 0 after the laser pulse")
    sound_speed_m_s: float | None = Field(None, gt=0)
    signal: Signal | None = Field(None, description="The back-projection term; by default, estimated from the data")
    impulse_response: tuple[float, ...] | None = Field(None, description="At the sampling rate, centred")
