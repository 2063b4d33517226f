"""One result as an image, as three orthogonal slices or projections, or as a 3D rendering."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np
from PySide6.QtCore import QRectF
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QBoxLayout, QStackedLayout, QWidget

from tomoscope.analysis.rois import Plane
from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.gui.text import format_result_title
from tomoscope.gui.viewer.image_pane import ColorBar, ImagePane
from tomoscope.gui.viewer.volume_view import VolumeView
from tomoscope.gui.widgets.labels import ElidedLabel, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import create_column, create_frame, create_row
from tomoscope.rendering.colormaps import ColormapName, select_colormap
from tomoscope.rendering.compositing import choose_plane_size, compose_plane, render_anatomy
from tomoscope.rendering.levels import Levels
from tomoscope.rendering.projections import (
    AnatomyLayer,
    Extent,
    ImagePlane,
    SlicePoint,
    compute_default_views,
    extract_planes,
    is_volume,
)
from tomoscope.rendering.result_text import format_scale_title, format_wavelengths

SLICE_MODE = "Slices"
PROJECTION_MODE = "Projection"
VOLUME_MODE = "3D"
_MIN_IMAGE_SIDE_PX = 320  # a coarser plane is interpolated before the colour map is applied


class ViewPlane(NamedTuple):
    """The axes of a pane, as indices into (x, y, z)."""

    horizontal: int
    vertical: int
    normal: int

    @property
    def name(self) -> Plane:
        return cast(Plane, "xyz"[self.horizontal] + "xyz"[self.vertical])


VIEW_PLANES = (ViewPlane(0, 1, 2), ViewPlane(0, 2, 1), ViewPlane(1, 2, 0))


def reorder_to_xyz(result: Result, values: Iterable[float], default: float) -> Array:
    """Reorder one value per axis of `result` to (x, y, z). An axis that `result` lacks gets `default`."""
    values_by_axis: dict[str, float] = dict(zip(result.axes, values, strict=True))
    return np.array([values_by_axis.get(axis, default) for axis in "xyz"], float)


def _convert_to_rect(extent_mm: Extent) -> QRectF:
    left, right, bottom, top = extent_mm
    return QRectF(left, bottom, right - left, top - bottom)


class ResultView(QWidget):
    """The panes, title and color bar of one result. Grid attributes are in (x, y, z) order."""

    def __init__(self, placeholder: str = "", *, show_title: bool = True) -> None:
        super().__init__()
        self.result: Result | None = None
        self.anatomy: AnatomyLayer | None = None
        self.planes: list[ImagePlane] = []  # as last drawn
        self._planes_key: tuple[SlicePoint, bool] | None = None
        self._large_plane_index = 0
        self.panes = [ImagePane(placeholder), ImagePane(), ImagePane()]
        for pane, plane in zip(self.panes, VIEW_PLANES, strict=True):
            pane.has_scale_bar = True
            pane.axes_text = f"{plane.name[0]} →  {plane.name[1]} ↑"
        self.title_label = ElidedLabel("strong")
        self.readout_label = create_label(role="muted")
        self.readout_label.setMinimumWidth(1)
        self.residual_label = create_label(role="muted")
        set_tooltip(
            self.residual_label, "The fraction of the measurements that this image does not explain. Lower is better."
        )
        self.color_bar = ColorBar()
        self.volume_view: VolumeView | None = None

        self._side_layout = create_column(*self.panes[1:], spacing=3)
        self._side_panes = create_frame(self._side_layout)
        self._pane_layout = create_row(self.panes[0], self._side_panes, spacing=3)
        self._pane_layout.setStretch(0, 3)
        self._pane_layout.setStretch(1, 2)
        self._stack = QStackedLayout()
        self._stack.addWidget(create_frame(self._pane_layout))
        header = create_frame(
            create_row(self.title_label, self.readout_label, self.residual_label, expand=self.title_label, spacing=16)
        )
        self.setLayout(create_column(header, self._stack, self.color_bar, expand=self._stack, spacing=4))
        header.setVisible(show_title)
        self.set_result(None)

    def set_result(self, result: Result | None, pat_image: Result | None = None) -> None:
        """`pat_image` is the anatomy under an unmixed image."""
        self.result = result
        self.anatomy = None if result is None else render_anatomy(result, pat_image)
        self.planes = []
        self._planes_key = None
        self._arrange_panes()
        self.set_residual(None)
        if result is None:
            self.title_label.setText("")
            self._stack.setCurrentIndex(0)
            self.panes[0].clear_image()
            self.color_bar.set_scale(None)
            return
        self.title_label.setText("  ·  ".join(filter(None, (format_result_title(result), format_wavelengths(result)))))
        self._default_views_mm = compute_default_views(result)
        self.origin_mm = reorder_to_xyz(result, result.origin_mm, default=0)
        self.spacing_mm = reorder_to_xyz(result, result.spacing_mm, default=1)
        self.shape = reorder_to_xyz(result, result.image.shape, default=1).astype(int)

    def set_large_plane(self, index: int) -> None:
        """Select which of a volume's `VIEW_PLANES` gets the large pane."""
        self._large_plane_index = index
        self._arrange_panes()

    def _arrange_panes(self) -> None:
        has_volume = self.result is not None and is_volume(self.result)
        self._side_panes.setVisible(has_volume)
        large_pane = self.panes[self._large_plane_index if has_volume else 0]
        if self._pane_layout.indexOf(large_pane) != 0:
            for pane in self.panes:
                if pane is not large_pane:
                    self._side_layout.removeWidget(pane)
                    self._side_layout.addWidget(pane)
            self._pane_layout.insertWidget(0, large_pane, 3)

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Arrange the side panes beside the main pane in a wide widget, and below it in a tall one."""
        horizontal, vertical = QBoxLayout.Direction.LeftToRight, QBoxLayout.Direction.TopToBottom
        is_wide = self.width() > 0.95 * self.height()
        self._pane_layout.setDirection(horizontal if is_wide else vertical)
        self._side_layout.setDirection(vertical if is_wide else horizontal)

    def set_residual(self, residual: float | None) -> None:
        self.residual_label.setText("" if residual is None else f"Relative residual {residual:.1%}")

    def find_voxel_index(self, point_mm: Array) -> Array:
        """Return the (x, y, z) index of the voxel nearest to `point_mm`."""
        index: Array = np.clip(np.rint((point_mm - self.origin_mm) / self.spacing_mm), 0, self.shape - 1)
        return index.astype(int)

    def snap_to_voxel(self, point_mm: Array) -> Array:
        return np.asarray(self.origin_mm + self.spacing_mm * self.find_voxel_index(point_mm))

    def get_slice_point(self, cursor_mm: Array, mode: str) -> SlicePoint:
        """Return the voxel centre that the slices contain, or None if no slices are displayed."""
        if self.result is None or not is_volume(self.result) or mode != SLICE_MODE:
            return None
        return tuple(map(float, self.snap_to_voxel(cursor_mm)))

    def draw_result(
        self,
        cursor_mm: Array,
        mode: str,
        levels: Levels,
        colormap: ColormapName | None = None,
        *,
        show_anatomy: bool = True,
    ) -> None:
        if (result := self.result) is None:
            return
        colormap = colormap or select_colormap(result)
        self.color_bar.set_scale(levels, format_scale_title(result), colormap)
        if is_volume(result) and mode == VOLUME_MODE:
            self._show_volume_view().draw_volume(result, levels, colormap)
            return
        self._stack.setCurrentIndex(0)
        slices_mm = self.get_slice_point(cursor_mm, mode)
        if self._planes_key != (slices_mm, show_anatomy):
            self._planes_key = slices_mm, show_anatomy
            self.planes = extract_planes(result, slices_mm, self.anatomy if show_anatomy else None)
            for pane, plane in zip(self.panes, self.planes, strict=False):
                pane.set_body_outline(plane.outline_mm)
        self.color_bar.has_unmeasured_swatch = any(plane.unmeasured.any() for plane in self.planes)
        for pane, axes, plane, view_mm in zip(
            self.panes, VIEW_PLANES, self.planes, self._default_views_mm, strict=False
        ):
            rgb = compose_plane(plane, levels, colormap, choose_plane_size(plane, _MIN_IMAGE_SIDE_PX))
            pane.set_image(rgb, _convert_to_rect(plane.extent_mm), default_view=_convert_to_rect(view_mm))
            pane.caption = plane.caption
            pane.is_slice_view = slices_mm is not None
            pane.set_crosshair(None if slices_mm is None else (slices_mm[axes.horizontal], slices_mm[axes.vertical]))

    def _show_volume_view(self) -> VolumeView:
        if self.volume_view is None:
            self.volume_view = VolumeView()
            self._stack.addWidget(self.volume_view)
        self._stack.setCurrentWidget(self.volume_view)
        return self.volume_view
