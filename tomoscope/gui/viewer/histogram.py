"""The histogram of a raw frame."""

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from tomoscope.core.arrays import Array
from tomoscope.core.channels import SINOGRAM
from tomoscope.gui import theme
from tomoscope.gui.viewer.frame_pane import SATURATION_COLOR
from tomoscope.rendering.formatting import format_count
from tomoscope.workflows.live import Frame

_BIN_COUNT = 128
_Alignment = Qt.AlignmentFlag


class Histogram(QWidget):
    """Counts every raw value over the sensor's full range, on a logarithmic scale."""

    def __init__(self) -> None:
        super().__init__()
        self.summary = ""
        self._counts: Array | None = None
        self._value_range = (0.0, 1.0)
        self._is_saturated = False
        self.setFixedHeight(62)

    def set_frame(self, frame: Frame | None) -> None:
        self._counts = None
        if frame is not None:
            self._compute_counts(frame)
        self.update()

    def _compute_counts(self, frame: Frame) -> None:
        data = frame.data
        full_scale = frame.record.full_scale
        peak = max(float(data.max()), -float(data.min()))
        high = full_scale or peak or 1.0
        low = 0.0 if data.dtype.kind == "u" else -high
        bin_positions = (data.astype(np.float32) - low) * (_BIN_COUNT / (high - low))
        bin_indices = np.clip(bin_positions, 0, _BIN_COUNT - 1).astype(np.uint8)
        self._counts = np.bincount(bin_indices.ravel(), minlength=_BIN_COUNT)
        self._value_range = (low, high)

        saturated_count = int(np.count_nonzero(frame.saturated))
        self._is_saturated = saturated_count > 0
        if self._is_saturated:
            self.summary = (
                f"{format_count(saturated_count, 'sample' if frame.channel == SINOGRAM else 'pixel')} saturated"
            )
        elif full_scale:
            self.summary = f"Peak at {peak / full_scale:.0%} of full scale"
        else:
            self.summary = "Full scale is not known"

    def paintEvent(self, event: QPaintEvent) -> None:
        area = QRectF(0, 0, self.width(), self.height() - 18)
        with QPainter(self) as painter:
            painter.fillRect(area, QColor(theme.CANVAS))
            if self._counts is None:
                return
            bar_heights = np.log1p(self._counts) / np.log1p(self._counts.max()) * (area.height() - 3)
            bar_width = area.width() / _BIN_COUNT
            for index in np.flatnonzero(bar_heights):
                is_saturated_bin = self._is_saturated and index == _BIN_COUNT - 1
                color = SATURATION_COLOR if is_saturated_bin else QColor(theme.ACCENT).darker(130)
                painter.fillRect(QRectF(index * bar_width, area.bottom(), bar_width, -bar_heights[index]), color)
            low, high = self._value_range
            painter.setPen(QColor(theme.MUTED))
            painter.drawText(self.rect(), _Alignment.AlignBottom | _Alignment.AlignLeft, f"{low:,.0f}")
            painter.drawText(self.rect(), _Alignment.AlignBottom | _Alignment.AlignRight, f"{high:,.0f}")
            painter.setPen(QColor(theme.ERROR if self._is_saturated else theme.TEXT))
            painter.drawText(self.rect(), _Alignment.AlignBottom | _Alignment.AlignHCenter, self.summary)
