"""The settings that determine how a result is drawn. They never affect its values."""

from dataclasses import dataclass

from tomoscope.core.errors import InputError
from tomoscope.rendering.colormaps import COLORMAP_NAMES, ColormapName
from tomoscope.rendering.levels import Levels, check_levels
from tomoscope.rendering.projections import Extent, SlicePoint

_MAX_COORDINATE_MM = 1e4


@dataclass(frozen=True)
class DisplaySettings:
    """None selects the result's default colour map or levels."""

    colormap: ColormapName | None = None
    levels: Levels | None = None
    anatomy: bool = True
    slices_mm: SlicePoint = None
    zoom_mm: tuple[Extent, ...] = ()  # the visible part of each plane; empty for the default

    def __post_init__(self) -> None:
        if self.colormap not in (None, *COLORMAP_NAMES):
            raise InputError(f"There is no colormap {self.colormap!r}: choose {', '.join(COLORMAP_NAMES)}.")
        if self.levels is not None:
            check_levels(self.levels)
        point_mm = self.slices_mm
        if point_mm is not None and (
            len(point_mm) != 3 or not all(abs(value) < _MAX_COORDINATE_MM for value in point_mm)
        ):
            raise InputError(f"slices_mm must be a point's x, y and z in millimetres, not {tuple(point_mm)}.")
