"""A 2D image with its caption, scale bar, body outline and crosshair, and the matching color bar."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRect, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QImage, QPainter, QPainterPath, QPaintEvent, QPen, QWheelEvent
from PySide6.QtWidgets import QGraphicsPathItem, QGraphicsView, QWidget

from tomoscope.core.arrays import Array
from tomoscope.gui import theme
from tomoscope.rendering.colormaps import NOT_MEASURED_RGB, OUTLINE_RGB, ColormapName, get_rgb_table
from tomoscope.rendering.formatting import format_number
from tomoscope.rendering.levels import Levels
from tomoscope.rendering.projections import Extent
from tomoscope.rendering.scale_bars import choose_scale_bar_mm

_Alignment = Qt.AlignmentFlag
_SWATCH_COLUMN_WIDTH = 100


def draw_shaded_text(painter: QPainter, area: QRect, alignment: Qt.AlignmentFlag, text: str, color: str) -> None:
    """Draw `text` on a translucent background, which keeps it legible over any image."""
    if text:
        background = painter.boundingRect(area, alignment, text).adjusted(-3, 0, 3, 0)
        painter.fillRect(background, QColor(8, 9, 12, 170))
        painter.setPen(QColor(color))
        painter.drawText(area, alignment, text)


class ImagePane(pg.GraphicsView):  # type: ignore[misc]
    """Dragging pans, Ctrl and the wheel zoom, and a double click resets the view."""

    clicked = Signal(float, float)  # x and y in image coordinates
    hovered = Signal(float, float)
    slice_stepped = Signal(int)

    def __init__(self, placeholder: str = "", *, lock_aspect: bool = True, invert_y: bool = False) -> None:
        super().__init__(background="k")
        self.placeholder = placeholder
        self.caption = ""
        self.axes_text = ""
        self.hint = ""  # instructions for the selected drawing tool
        self.has_scale_bar = False
        self.is_slice_view = False
        self.extent = QRectF()
        self._default_view = QRectF()
        self._default_range = QRectF()  # the default view, widened to the aspect ratio of the pane
        self.view_box = pg.ViewBox(lockAspect=lock_aspect, invertY=invert_y, enableMenu=False, defaultPadding=0)
        self.setCentralItem(self.view_box)
        self.setViewportUpdateMode(QGraphicsView.ViewportUpdateMode.FullViewportUpdate)
        self.setRenderHints(QPainter.RenderHint.SmoothPixmapTransform | QPainter.RenderHint.Antialiasing)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setMinimumSize(60, 50)

        self.image_item = pg.ImageItem(axisOrder="row-major")
        self.overlay_item = pg.ImageItem(axisOrder="row-major")
        self._body_outline = QGraphicsPathItem()
        self._body_outline.setPen(pg.mkPen(OUTLINE_RGB))
        self._crosshair_lines = [pg.InfiniteLine(angle=angle, pen=pg.mkPen(255, 255, 255, 48)) for angle in (90, 0)]
        for item in (self.image_item, self.overlay_item, self._body_outline, *self._crosshair_lines):
            self.view_box.addItem(item, ignoreBounds=True)
        self.set_crosshair(None)
        self.scene().sigMouseClicked.connect(self._handle_click)
        self.scene().sigMouseMoved.connect(
            lambda position: self.hovered.emit(*self.view_box.mapSceneToView(position).toTuple())
        )

    def sizeHint(self) -> QSize:
        return self.minimumSize()  # type: ignore[no-any-return]

    def set_image(
        self, image: Array, extent: QRectF, levels: Levels | None = None, *, default_view: QRectF | None = None
    ) -> None:
        """Display a grey or RGB `image` over `extent`. If `levels` is None, `image` must be uint8.

        `default_view` is the rectangle that a double click restores; by default, `extent`.
        """
        self.image_item.setImage(image, autoLevels=False, levels=levels, rect=extent)
        if extent != self.extent:
            self.extent = extent
            self._default_view = default_view or extent
            self.reset_view()

    def set_overlay(self, mask: Array | None, color: QColor) -> None:
        """Paint the true pixels of `mask`, stretched over the image's extent, in `color`."""
        self.overlay_item.setVisible(mask is not None)
        if mask is not None:
            lookup_table = np.array([(0, 0, 0, 0), color.getRgb()], np.uint8)
            self.overlay_item.setImage(mask.astype(np.uint8), levels=(0, 1), lut=lookup_table, rect=self.extent)

    def set_body_outline(self, outline_mm: Array | None) -> None:
        """`outline_mm` is (n, 2), with a row of NaN between contours."""
        path = QPainterPath() if outline_mm is None else pg.arrayToQPath(*outline_mm.T, connect="finite")
        self._body_outline.setPath(path)

    def set_crosshair(self, position: tuple[float, float] | None) -> None:
        for line, coordinate in zip(self._crosshair_lines, position or (0, 0), strict=True):
            line.setVisible(position is not None)
            line.setPos(coordinate)

    def clear_image(self) -> None:
        self.image_item.clear()
        self.overlay_item.clear()
        self.set_body_outline(None)
        self.set_crosshair(None)
        self.caption = ""
        self.extent = QRectF()
        self.viewport().update()

    def reset_view(self) -> None:
        if not self.extent.isEmpty():
            self.view_box.setRange(self._default_view, padding=0)
            self._default_range = self.view_box.viewRect()

    def get_visible_extent_mm(self) -> Extent:
        """Return the image's visible extent after a zoom or a pan, or else the default view."""
        visible_rect = self.view_box.viewRect().intersected(self.extent)
        if visible_rect.isEmpty() or self.view_box.viewRect() == self._default_range:
            visible_rect = self._default_view
        return (
            visible_rect.left(),
            visible_rect.right(),
            visible_rect.top(),
            visible_rect.bottom(),
        )  # QRectF's top is its minimum y

    def _handle_click(self, event: pg.GraphicsScene) -> None:
        if event.double():
            self.reset_view()
            self.view_box.sigRangeChangedManually.emit([True, True])
        elif event.button() == Qt.MouseButton.LeftButton:
            self.clicked.emit(*self.view_box.mapSceneToView(event.scenePos()).toTuple())

    def wheelEvent(self, event: QWheelEvent) -> None:
        if self.is_slice_view and not event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.slice_stepped.emit(int(np.sign(event.angleDelta().y())))
        else:
            super().wheelEvent(event)

    def resizeEvent(self, event: object) -> None:
        super().resizeEvent(event)
        if event is not None:
            self.reset_view()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        area = self.viewport().rect().adjusted(8, 6, -8, -6)
        with QPainter(self.viewport()) as painter:
            if self.image_item.image is None:
                painter.setPen(QColor(theme.MUTED))
                painter.drawText(area, _Alignment.AlignCenter | Qt.TextFlag.TextWordWrap, self.placeholder)
                return
            draw_shaded_text(painter, area, _Alignment.AlignTop | _Alignment.AlignLeft, self.caption, theme.TEXT)
            draw_shaded_text(painter, area, _Alignment.AlignBottom | _Alignment.AlignRight, self.axes_text, theme.MUTED)
            hint_alignment = _Alignment.AlignTop | _Alignment.AlignHCenter
            draw_shaded_text(painter, area.adjusted(0, 20, 0, 0), hint_alignment, self.hint, theme.WARNING)
            if self.has_scale_bar:
                self._draw_scale_bar(painter, area)

    def _draw_scale_bar(self, painter: QPainter, area: QRect) -> None:
        mm_per_pixel = self.view_box.viewRect().width() / self.viewport().width()
        length_mm = choose_scale_bar_mm(mm_per_pixel * area.width())
        draw_shaded_text(painter, area.adjusted(0, 0, 0, -5), _Alignment.AlignBottom, f"{length_mm:g} mm", theme.TEXT)
        painter.setPen(QPen(QColor(theme.TEXT), 2, c=Qt.PenCapStyle.FlatCap))
        start = QPointF(area.bottomLeft())
        painter.drawLine(start, start + QPointF(length_mm / mm_per_pixel, 0))


class ColorBar(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.levels: Levels | None = None
        self.title = ""
        self.has_unmeasured_swatch = False
        self._colormap: ColormapName = "grey"
        self.setFixedHeight(25)

    def set_scale(self, levels: Levels | None, title: str = "", colormap: ColormapName = "grey") -> None:
        self.levels = levels
        self.title = title
        self._colormap = colormap
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.levels is None:
            return
        low, high = self.levels
        lookup_table = get_rgb_table(self._colormap)
        area = self.rect().adjusted(0, 0, -_SWATCH_COLUMN_WIDTH if self.has_unmeasured_swatch else 0, 0)
        gradient_area = QRect(0, 0, area.width(), 8)
        with QPainter(self) as painter:
            painter.drawImage(
                gradient_area, QImage(lookup_table.data, len(lookup_table), 1, QImage.Format.Format_RGB888)
            )
            painter.setPen(QColor(theme.MUTED))
            painter.drawText(area, _Alignment.AlignBottom | _Alignment.AlignLeft, format_number(low))
            painter.drawText(area, _Alignment.AlignBottom | _Alignment.AlignHCenter, self.title)
            painter.drawText(area, _Alignment.AlignBottom | _Alignment.AlignRight, format_number(high))
            if self.has_unmeasured_swatch:
                swatch_area = self.rect().adjusted(area.width() + 14, 0, 0, 0)
                painter.fillRect(swatch_area.adjusted(0, 0, 0, 8 - self.height()), QColor(*NOT_MEASURED_RGB))
                painter.drawText(swatch_area, _Alignment.AlignBottom | _Alignment.AlignHCenter, "not measured")
