"""A result and a comparison image, with a shared cursor, view mode and colour scale."""

import numpy as np
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QWidget

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.gui.viewer.image_pane import ImagePane
from tomoscope.gui.viewer.result_view import (
    PROJECTION_MODE,
    SLICE_MODE,
    VIEW_PLANES,
    VOLUME_MODE,
    ResultView,
    ViewPlane,
    reorder_to_xyz,
)
from tomoscope.gui.viewer.scale_controls import ScaleControls
from tomoscope.gui.viewer.volume_view import is_opengl_available
from tomoscope.gui.widgets.controls import ComboBox, ToggleGroup
from tomoscope.gui.widgets.labels import set_tooltip
from tomoscope.gui.widgets.layouts import STRETCH, create_column, create_frame, create_row
from tomoscope.rendering.display import DisplaySettings
from tomoscope.rendering.formatting import format_number
from tomoscope.rendering.levels import Levels, compute_display_levels, merge_levels
from tomoscope.rendering.projections import SlicePoint, is_volume, mask_unmeasured


class ResultViewer(QWidget):
    """Display levels affect only the rendering: every statistic is computed from the result's values."""

    redrawn = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.main_view = ResultView()
        self.comparison_view = ResultView("Computing…")
        self.cursor_mm = np.zeros(3)
        self._automatic_levels: dict[ResultView, Levels] = {}
        self._image_kind: tuple[str, str | None, str] | None = None  # the quantity, component and unit
        self.mode_selector = ToggleGroup(SLICE_MODE, PROJECTION_MODE, VOLUME_MODE)
        self.plane_selector = ComboBox()
        self.plane_selector.setAccessibleName("Large view")
        self.plane_selector.set_choices({plane.name: plane.name for plane in VIEW_PLANES})
        self.plane_selector.setFixedWidth(50)
        self.readout_label = self.main_view.readout_label
        self.compare_box = QCheckBox("Classical")
        self.compare_box.hide()  # a page that can compute the classical image shows it
        self.shared_scale_box = QCheckBox("One scale")
        self.scale_controls = ScaleControls()
        self.contrast_slider = self.scale_controls.contrast_slider
        set_tooltip(self.plane_selector, "The plane in the large view")
        set_tooltip(self.compare_box, "Show a classical reconstruction of the same data beside the learned one")
        set_tooltip(self.shared_scale_box, "Show both images on the same colour scale")

        selectors = self.mode_selector, self.plane_selector, self.compare_box, self.shared_scale_box
        self._toolbar = create_frame(create_row(*selectors, STRETCH, self.scale_controls, spacing=8))
        views = create_row()
        for view, other_view in ((self.main_view, self.comparison_view), (self.comparison_view, self.main_view)):
            views.addWidget(view, 1)
            self.plane_selector.currentIndexChanged.connect(view.set_large_plane)
            for plane, pane, linked_pane in zip(VIEW_PLANES, view.panes, other_view.panes, strict=True):
                self._connect_pane(view, plane, pane, linked_pane)
        self.setLayout(create_column(self._toolbar, views, expand=views, spacing=4))
        for signal in (
            self.mode_selector.selection_changed,
            self.shared_scale_box.toggled,
            self.scale_controls.changed,
        ):
            signal.connect(self.redraw_views)
        self.scale_controls.validation_failed.connect(self.readout_label.setText)
        self.set_result(None)

    @property
    def result(self) -> Result | None:
        return self.main_view.result

    @property
    def slices_mm(self) -> SlicePoint:
        return self.main_view.get_slice_point(self.cursor_mm, self.mode_selector.selected_name)

    def get_display_settings(self) -> DisplaySettings:
        """Return the settings that reproduce the main view in an exported figure."""
        view = self.main_view
        is_rendered_in_3d = self.mode_selector.isVisible() and self.mode_selector.selected_name == VOLUME_MODE
        panes = [] if is_rendered_in_3d else view.panes[: len(view.planes)]
        return DisplaySettings(
            self.scale_controls.colormap,
            view.color_bar.levels,
            self.scale_controls.anatomy_box.isChecked(),
            self.slices_mm,
            tuple(pane.get_visible_extent_mm() for pane in panes),
        )

    def set_result(self, result: Result | None, *, keep_view: bool = False, anatomy: Result | None = None) -> None:
        """`anatomy` is a PAT image to draw in grey under an unmixed `result`.

        With `keep_view`, as for the next image of a series, the cursor stays, and for an image of the same kind the
        automatic levels can only widen.
        """
        keep_view = keep_view and self.result is not None and result is not None and self.result.axes == result.axes
        self.main_view.set_result(result, anatomy)
        self._toolbar.setVisible(result is not None)
        self.set_comparison(None)
        if result is None:
            return
        levels = compute_display_levels(result)
        image_kind = result.quantity, result.component, result.unit
        if image_kind != self._image_kind:
            self._image_kind = image_kind
            self.scale_controls.reset_controls(result)
        elif keep_view:
            levels = merge_levels([levels, self._automatic_levels[self.main_view]])
        if not keep_view:
            self.mode_selector.setVisible(is_volume(result))
            self.plane_selector.setVisible(is_volume(result))
            self.mode_selector.buttons[VOLUME_MODE].setVisible(is_volume(result) and is_opengl_available())
            self.cursor_mm = self._find_initial_cursor(result)
        self.readout_label.clear()
        self.scale_controls.anatomy_box.setVisible(self.main_view.anatomy is not None)
        self._automatic_levels[self.main_view] = levels
        self.redraw_views()

    def _find_initial_cursor(self, result: Result) -> Array:
        """Return (x, y, z) in mm: the first target's centre, FMT's maximum, or the centre of a PAT image."""
        view = self.main_view
        if result.modality == "pat":
            return view.snap_to_voxel(view.origin_mm + view.spacing_mm * (view.shape // 2))
        if result.targets:
            return np.array(result.targets[0].centre_xyz_mm)
        peak_index = np.unravel_index(np.argmax(np.nan_to_num(mask_unmeasured(result))), result.image.shape)
        peak_xyz = reorder_to_xyz(result, map(float, peak_index), default=0)
        return np.asarray(view.origin_mm + view.spacing_mm * peak_xyz)

    def set_placeholder(self, text: str) -> None:
        pane = self.main_view.panes[0]
        pane.placeholder = text
        pane.viewport().update()

    def set_comparison(self, result: Result | None, *, is_pending: bool = False) -> None:
        """With `is_pending`, reserve space for an image that is still being computed."""
        self.comparison_view.set_result(result)
        for widget in (self.comparison_view, self.shared_scale_box):
            widget.setVisible(result is not None or is_pending)
        if result is not None:
            self._automatic_levels[self.comparison_view] = compute_display_levels(result)
            self.redraw_views()

    def move_cursor(self, point_mm: Array) -> None:
        self.cursor_mm = np.array(point_mm, float)
        self.redraw_views()

    def redraw_views(self) -> None:
        if self.result is not None:
            controls = self.scale_controls
            main_levels = controls.resolve_levels(self._automatic_levels[self.main_view])
            for view in (self.main_view, self.comparison_view):
                if view.result is None:
                    continue
                has_main_scale = view is self.main_view or self.shared_scale_box.isChecked()
                view.draw_result(
                    self.cursor_mm,
                    self.mode_selector.selected_name,
                    main_levels if has_main_scale else controls.apply_contrast(self._automatic_levels[view]),
                    controls.colormap,
                    show_anatomy=controls.anatomy_box.isChecked(),
                )
        self.redrawn.emit()

    def _connect_pane(self, view: ResultView, plane: ViewPlane, pane: ImagePane, linked_pane: ImagePane) -> None:
        def convert_to_point(x: float, y: float) -> Array:
            point_mm = self.cursor_mm.copy()
            point_mm[[plane.horizontal, plane.vertical]] = x, y
            return point_mm

        def step_slice(slice_count: int) -> None:
            point_mm = self.cursor_mm.copy()
            point_mm[plane.normal] += slice_count * view.spacing_mm[plane.normal]
            self.move_cursor(view.snap_to_voxel(point_mm))

        def update_readout(x: float, y: float) -> None:
            if view.result is None or not view.planes or not pane.extent.contains(x, y):
                view.readout_label.clear()
                return
            index = view.find_voxel_index(convert_to_point(x, y))
            value = float(view.planes[VIEW_PLANES.index(plane)].pixels[index[plane.vertical], index[plane.horizontal]])
            position_text = f"{plane.name[0]} {x:z.1f}, {plane.name[1]} {y:z.1f} mm"
            value_text = "not measured" if np.isnan(value) else f"{format_number(value)} {view.result.unit}"
            view.readout_label.setText(f"{position_text}:  {value_text}")

        pane.clicked.connect(lambda x, y: self.move_cursor(convert_to_point(x, y)))
        pane.slice_stepped.connect(step_slice)
        pane.hovered.connect(update_readout)
        pane.view_box.sigRangeChangedManually.connect(
            lambda: linked_pane.view_box.setRange(pane.view_box.viewRect(), padding=0)
        )
