"""3D volume rendering, which requires OpenGL."""

from functools import cache
from importlib import import_module
from math import ceil

import numpy as np
from PySide6.QtGui import QColor, QGuiApplication, QOpenGLContext, QVector3D
from PySide6.QtWidgets import QWidget

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.gui import theme
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import create_column
from tomoscope.rendering.colormaps import NOT_MEASURED_RGB, OUTLINE_RGB, ColormapName, get_rgb_table
from tomoscope.rendering.contours import trace_outline
from tomoscope.rendering.levels import Levels
from tomoscope.rendering.projections import mask_unmeasured

_BODY_CONTOUR_COUNT = 9
_MAX_TEXTURE_SIDE = 160


@cache
def is_opengl_available() -> bool:
    if QGuiApplication.platformName() in ("offscreen", "minimal"):
        return False
    try:
        import_module("pyqtgraph.opengl")
    except ImportError:
        return False
    context = QOpenGLContext()
    return context.create() and context.format().version() >= (2, 1)


class VolumeView(QWidget):
    """A translucent rendering of a volume, inside the body's contours."""

    def __init__(self) -> None:
        super().__init__()
        self._gl = import_module("pyqtgraph.opengl")
        self.gl_widget = self._gl.GLViewWidget()
        self.gl_widget.setBackgroundColor(theme.CANVAS)
        self._rendered_inputs: tuple[Result, Levels, ColormapName] | None = None
        self._bounds_mm: tuple[float, ...] = ()
        hint = create_label(
            "Drag to rotate. The floor's squares are 5 mm wide. Dark contours were not measured.", "small"
        )
        hint.setMinimumWidth(1)
        self.setLayout(create_column(self.gl_widget, hint, expand=self.gl_widget, spacing=3))

    def draw_volume(self, result: Result, levels: Levels, colormap: ColormapName) -> None:
        if self._rendered_inputs == (result, levels, colormap):
            return
        self._rendered_inputs = result, levels, colormap
        spacing_mm = np.array(result.spacing_mm[::-1])
        corner_mm = np.array(result.origin_mm[::-1]) - spacing_mm / 2
        size_mm = spacing_mm * result.image.shape[::-1]
        self.gl_widget.clear()
        self._add_floor_grid(corner_mm, size_mm)
        if result.body is not None and result.body.any():
            self._add_body_contours(result.body, result.measured, corner_mm, spacing_mm)

        low, high = levels
        stride = ceil(max(result.image.shape[1:]) / _MAX_TEXTURE_SIDE)
        values = mask_unmeasured(result)[:, ::stride, ::stride].T
        intensity = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
        rgb = get_rgb_table(colormap)[(255 * intensity).astype(np.uint8)]
        rgba = np.concatenate([rgb, (200 * intensity[..., None] ** 2).astype(np.uint8)], axis=-1)
        volume_item = self._gl.GLVolumeItem(rgba, sliceDensity=2)
        volume_item.scale(*(size_mm / values.shape))
        volume_item.translate(*corner_mm)
        self.gl_widget.addItem(volume_item)

        bounds_mm = (*corner_mm, *size_mm)
        if bounds_mm != self._bounds_mm:
            self._bounds_mm = bounds_mm
            centre = QVector3D(*(corner_mm + size_mm / 2))
            distance = 2.3 * np.linalg.norm(size_mm)
            self.gl_widget.setCameraParams(center=centre, distance=distance, fov=30, elevation=28, azimuth=-60)

    def _add_floor_grid(self, corner_mm: Array, size_mm: Array) -> None:
        grid = self._gl.GLGridItem(color=(110, 127, 150, 40))
        grid.setSize(*(10 * np.ceil(size_mm[:2] / 10 + 0.1)))
        grid.setSpacing(5, 5)
        grid.translate(*(corner_mm + size_mm * (0.5, 0.5, 0)))
        self.gl_widget.addItem(grid)

    def _add_body_contours(self, body: Array, measured: Array | None, corner_mm: Array, spacing_mm: Array) -> None:
        """Add contours of `body` (z, y, x) at evenly spaced heights. The last two arguments are (x, y, z)."""
        right_mm, top_mm = corner_mm[:2] + spacing_mm[:2] * body.shape[:0:-1]
        extent_mm = corner_mm[0], right_mm, corner_mm[1], top_mm
        occupied_slices = np.flatnonzero(body.any(axis=(1, 2)))
        for z_index in np.linspace(occupied_slices[0], occupied_slices[-1], _BODY_CONTOUR_COUNT):
            outline_mm = trace_outline(body[round(z_index)], extent_mm)
            z_mm = corner_mm[2] + spacing_mm[2] * (z_index + 0.5)
            points = np.c_[outline_mm, np.full(len(outline_mm), z_mm)]
            segments = np.stack([points[:-1], points[1:]], axis=1)
            vertices = segments[np.isfinite(segments).all(axis=(1, 2))].reshape(-1, 3)
            is_measured = measured is None or (measured[round(z_index)] & body[round(z_index)]).any()
            color = QColor(*OUTLINE_RGB if is_measured else NOT_MEASURED_RGB)
            contour_item = self._gl.GLLinePlotItem(pos=vertices, mode="lines", color=color.getRgbF(), antialias=True)
            self.gl_widget.addItem(contour_item)
