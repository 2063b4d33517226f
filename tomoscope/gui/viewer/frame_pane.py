"""Raw frames. Saturation is detected at full resolution, and its marks are enlarged to stay visible at any zoom."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainterPath, QPolygonF
from PySide6.QtWidgets import QGraphicsPathItem

from tomoscope.core.arrays import Array
from tomoscope.core.channels import SILHOUETTE, SINOGRAM
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.result import MEASURED_HALF_HEIGHT_MM
from tomoscope.gui import theme
from tomoscope.gui.viewer.image_pane import ImagePane
from tomoscope.workflows.live import Frame

SATURATION_COLOR = QColor("#ff3b30")
MAX_GREY_LEVEL = 254  # 255 is reserved for saturation marks
_BAND_COLOR = QColor(76, 194, 217, 26)
_HEIGHT_MARK_MM = 2.5
_MAX_IMAGE_WIDTH = 1024
_MAX_SATURATION_BLOCKS = 170


def convert_to_grey(frame: Frame, max_width: int, wavelength_index: int = 0) -> Array:
    """Subsample and scale a frame to uint8 values from 0 to `MAX_GREY_LEVEL`, using robust quantiles.

    A camera frame gives (rows, columns). A sinogram gives (elements, samples) of one wavelength, with the
    median at mid-grey.
    """
    if frame.channel == SINOGRAM:
        stride = ceil(frame.data.shape[-1] / max_width)
        image = frame.data[wavelength_index, :, ::stride].astype(np.float32)
        low, median, high = np.quantile(image[:: ceil(len(image) / 16)], (0.015, 0.5, 0.985))
        value_range = 3 * max(high - median, median - low) or 1.0
        low = median - value_range / 2
    else:
        stride = ceil(max(frame.data.shape) / max_width)
        image = frame.data[::stride, ::stride].astype(np.float32)
        low, high = np.quantile(image[::3, ::3], (0.01, 0.9995))
        value_range = max(high - low, 1)
        if frame.channel == SILHOUETTE:
            value_range *= 2  # halves the back-light's display brightness, for use in a dark room
    image -= low
    image *= MAX_GREY_LEVEL / value_range
    return image.clip(0, MAX_GREY_LEVEL, out=image).astype(np.uint8)


def find_saturated_pixels(frame: Frame) -> Array | None:
    """Return the 2D mask of pixels that are saturated at any wavelength, or None if there are none."""
    full_scale = frame.record.full_scale
    if not full_scale or -full_scale < float(frame.data.min()) <= float(frame.data.max()) < full_scale:
        return None
    return np.asarray(frame.saturated.reshape(-1, *frame.data.shape[-2:]).any(axis=0))


def downsample_mask(mask: Array, max_size: int) -> Array:
    """Max-pool a 2D boolean mask to at most `max_size` blocks along each axis."""
    for axis in (0, 1):
        size = mask.shape[axis]
        block_starts = np.linspace(0, size, min(max_size, size), endpoint=False).astype(int)
        mask = np.logical_or.reduceat(mask, block_starts, axis)
    return mask


class FramePane(ImagePane):
    def __init__(self, placeholder: str, *, lock_aspect: bool) -> None:
        super().__init__(placeholder, lock_aspect=lock_aspect, invert_y=True)
        self.band_item = QGraphicsPathItem()
        self.band_item.setPen(pg.mkPen(theme.ACCENT, style=Qt.PenStyle.DashLine))
        self.band_item.setBrush(_BAND_COLOR)
        self._height_marks = QGraphicsPathItem()
        self._height_marks.setPen(pg.mkPen(theme.ACCENT, width=2))
        for item in (self.band_item, self._height_marks):
            self.view_box.addItem(item, ignoreBounds=True)

    def set_measured_band(self, geometry: CameraGeometry, heights_mm: Sequence[float]) -> None:
        """Mark each laser height at the frame's sides, and shade the measured z range. Call after `set_frame`."""

        def map_point(lateral_mm: float, height_mm: float) -> QPointF:
            row, column = geometry.convert_to_pixels(np.array(lateral_mm), np.array(height_mm))
            return QPointF(float(column) + 0.5, float(row) + 0.5) * geometry.pixel_mm

        band, marks, frame_area = QPainterPath(), QPainterPath(), QPainterPath()
        frame_area.addRect(self.extent)
        left_mm = -(geometry.axis_column + 0.5) * geometry.pixel_mm
        right_mm = left_mm + self.extent.width()
        for height_mm in heights_mm if not self.extent.isEmpty() else ():
            low_mm, high_mm = height_mm - MEASURED_HALF_HEIGHT_MM, height_mm + MEASURED_HALF_HEIGHT_MM
            corners = (left_mm, low_mm), (right_mm, low_mm), (right_mm, high_mm), (left_mm, high_mm), (left_mm, low_mm)
            strip = QPainterPath()
            strip.addPolygon(QPolygonF([map_point(*corner) for corner in corners]))
            band = band.united(strip)
            for start_mm in (left_mm, right_mm - _HEIGHT_MARK_MM):
                marks.moveTo(map_point(start_mm, height_mm))
                marks.lineTo(map_point(start_mm + _HEIGHT_MARK_MM, height_mm))
        self.band_item.setPath(band.intersected(frame_area).simplified())
        self._height_marks.setPath(marks)

    def clear_image(self) -> None:
        super().clear_image()
        for item in (self.band_item, self._height_marks):
            item.setPath(QPainterPath())

    def set_frame(self, frame: Frame, pixel_mm: float | None = None, wavelength_index: int = 0) -> None:
        row_count, column_count = frame.data.shape[-2:]
        pixel_size = pixel_mm or 1
        extent = QRectF(0, 0, column_count * pixel_size, row_count * pixel_size)
        self.set_image(convert_to_grey(frame, _MAX_IMAGE_WIDTH, wavelength_index), extent, None)
        self.has_scale_bar = pixel_mm is not None
        self.axes_text = "time →  element ↓" if frame.channel == SINOGRAM else ""
        self.caption = frame.channel.capitalize()
        saturation_mask = None
        if (saturated := find_saturated_pixels(frame)) is not None:
            saturation_mask = downsample_mask(saturated, _MAX_SATURATION_BLOCKS)
            self.caption += f": {np.count_nonzero(saturated):,} saturated"
        self.set_overlay(saturation_mask, SATURATION_COLOR)
