"""Colour maps as lookup tables, and the fixed colours of outlines and ROIs."""

from functools import cache
from typing import Literal

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result

type ColormapName = Literal["grey", "inferno", "viridis", "turbo", "green", "blue-red"]
type Rgb = tuple[int, int, int]

OUTLINE_RGB: Rgb = (140, 160, 185)
NOT_MEASURED_RGB: Rgb = (38, 58, 74)  # in none of the colour maps
_SERIES_COLORS = ("#4cc2d9", "#ff9d66", "#7bd88f", "#f78fb3", "#b79cf5", "#f0b849", "#8fb4ff", "#d6e06b")
_TABLE_SIZE = 256
_CONTROL_POINTS: dict[ColormapName, tuple[Rgb, ...]] = {
    "grey": ((0, 0, 0), (255, 255, 255)),
    "inferno": (
        (0, 0, 4), (22, 11, 57), (66, 10, 104), (106, 23, 110), (147, 38, 103), (188, 55, 84),
        (221, 81, 58), (243, 120, 25), (252, 165, 10), (246, 215, 70), (252, 255, 164),
    ),
    "viridis": (
        (68, 1, 84), (72, 36, 117), (65, 68, 135), (53, 95, 141), (42, 120, 142), (33, 145, 140),
        (34, 168, 132), (68, 191, 112), (122, 209, 81), (189, 223, 38), (253, 231, 37),
    ),
    "turbo": (
        (48, 18, 59), (69, 89, 203), (62, 155, 254), (25, 213, 205), (70, 248, 132), (164, 252, 60),
        (225, 221, 55), (254, 164, 49), (240, 91, 18), (195, 37, 3), (122, 4, 3),
    ),
    "green": ((0, 16, 0), (0, 150, 40), (60, 240, 70), (215, 255, 190)),
    "blue-red": ((0, 130, 255), (70, 70, 245), (165, 55, 200), (235, 35, 100), (255, 50, 0)),
}  # fmt: skip
COLORMAP_NAMES = tuple(_CONTROL_POINTS)


def select_colormap(result: Result) -> ColormapName:
    """Return the default: grey for initial pressure, blue to red for oxygen saturation, and inferno for an amount."""
    if result.quantity == "oxygen_saturation":
        return "blue-red"
    return "grey" if result.quantity == "initial_pressure" else "inferno"


@cache
def get_rgb_table(name: ColormapName) -> Array:
    """Return the cached (256, 3) uint8 lookup table, interpolated linearly between the map's control points."""
    control_points = np.array(_CONTROL_POINTS[name])
    positions = np.linspace(0, len(control_points) - 1, _TABLE_SIZE)
    channels = [np.interp(positions, range(len(control_points)), channel) for channel in control_points.T]
    return np.stack(channels, axis=1).round().astype(np.uint8)


def get_series_color(index: int) -> str:
    """Return the colour of the ROI or curve at `index`, for a dark background."""
    return _SERIES_COLORS[index % len(_SERIES_COLORS)]
