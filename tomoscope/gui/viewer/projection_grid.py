"""Thumbnails of an FMT scan's projections."""

from math import ceil

import numpy as np
from PySide6.QtCore import QRect, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPaintEvent, qRgb
from PySide6.QtWidgets import QWidget

from tomoscope.gui import theme
from tomoscope.gui.viewer.frame_pane import (
    MAX_GREY_LEVEL,
    SATURATION_COLOR,
    convert_to_grey,
    downsample_mask,
    find_saturated_pixels,
)
from tomoscope.gui.viewer.image_pane import draw_shaded_text
from tomoscope.workflows.live import Frame

_THUMBNAIL_WIDTH = 256
_CELL_SPACING = 3
_SATURATION_INDEX = MAX_GREY_LEVEL + 1
_COLOR_TABLE = [*(qRgb(level, level, level) for level in range(_SATURATION_INDEX)), SATURATION_COLOR.rgba()]

type _Band = tuple[str, str | None]  # a channel and a dye


class ProjectionGrid(QWidget):
    """One cell for each planned projection, dye and channel of one height, filled when its frame arrives."""

    def __init__(self) -> None:
        super().__init__()
        self.thumbnails: dict[tuple[_Band, int], QImage] = {}  # by band and projection index
        self.channels: tuple[str, ...] = ()
        self._bands: list[_Band] = []
        self._angles_deg: tuple[float, ...] = ()
        self.setMinimumSize(160, 120)

    def reset_cells(self, channels: tuple[str, ...], angles_deg: tuple[float, ...], dyes: tuple[str, ...] = ()) -> None:
        self.channels = channels
        self._bands = [(channel, dye) for dye in dyes or (None,) for channel in channels]
        self._angles_deg = angles_deg
        self.thumbnails = {}
        self.update()

    def add_frame(self, frame: Frame) -> None:
        pixels = convert_to_grey(frame, _THUMBNAIL_WIDTH)
        height, width = pixels.shape
        if (saturated := find_saturated_pixels(frame)) is not None:
            blocks = downsample_mask(saturated, _THUMBNAIL_WIDTH // 4)
            block_rows = np.arange(height) * blocks.shape[0] // height
            block_columns = np.arange(width) * blocks.shape[1] // width
            pixels[blocks[np.ix_(block_rows, block_columns)]] = _SATURATION_INDEX
        thumbnail = QImage(pixels.data, width, height, width, QImage.Format.Format_Indexed8)
        thumbnail.setColorTable(_COLOR_TABLE)
        dye = frame.record.dye if (frame.channel, frame.record.dye) in self._bands else None
        key = (frame.channel, dye), frame.record.projection or 0
        self.thumbnails[key] = thumbnail.convertToFormat(QImage.Format.Format_RGB32)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        projection_count = len(self._angles_deg)
        if not projection_count:
            return
        band_count = len(self._bands)
        pitch, projections_per_row = max(
            (self._compute_pitch(candidate_count), candidate_count)
            for candidate_count in range(1, projection_count + 1)
        )
        left_margin = (self.width() - pitch * projections_per_row * band_count) // 2
        cell_size = pitch - _CELL_SPACING
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            for projection in range(projection_count):
                row, index_in_row = divmod(projection, projections_per_row)
                for band_index, band in enumerate(self._bands):
                    column = index_in_row * band_count + band_index
                    cell = QRect(left_margin + pitch * column, pitch * row, cell_size, cell_size)
                    self._draw_cell(painter, cell, band, projection)

    def _compute_pitch(self, projections_per_row: int) -> int:
        """Return the largest cell pitch in pixels at which the grid fits the widget."""
        column_count = projections_per_row * len(self._bands)
        row_count = ceil(len(self._angles_deg) / projections_per_row)
        return min(self.width() // column_count, self.height() // row_count)

    def _draw_cell(self, painter: QPainter, cell: QRect, band: _Band, projection: int) -> None:
        channel, dye = band
        painter.fillRect(cell, QColor(theme.CANVAS))
        if thumbnail := self.thumbnails.get((band, projection)):
            target_rect = QRect(
                cell.topLeft(), thumbnail.size().scaled(cell.size(), Qt.AspectRatioMode.KeepAspectRatio)
            )
            target_rect.moveCenter(cell.center())
            painter.drawImage(target_rect, thumbnail)
        if cell.width() <= 45:
            return
        caption = f"{self._angles_deg[projection]:.0f}°"
        if cell.width() > 132:
            caption += f"  {channel}"
        elif cell.width() > 77 and len(self.channels) > 1:
            caption += f"  {channel[:3]}."
        if dye:
            caption += f"\n{dye}"
        color = theme.TEXT if thumbnail else theme.DISABLED
        draw_shaded_text(painter, cell.adjusted(6, 4, 0, 0), Qt.AlignmentFlag.AlignTop, caption, color)
