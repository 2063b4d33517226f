"""The live preview, with its histogram, the stage's jog buttons and auto-exposure."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median_low

from PySide6.QtCore import Signal
from PySide6.QtGui import QHideEvent
from PySide6.QtWidgets import QFrame, QSizePolicy

from tomoscope.acquisition.fmt.runner import build_initial_shot
from tomoscope.core.channels import EXCITATION, FLUORESCENCE, SILHOUETTE
from tomoscope.core.errors import TomoscopeError
from tomoscope.core.instrument.profile import FmtProfile
from tomoscope.core.protocol import FmtProtocol, PatProtocol, Protocol
from tomoscope.core.result import MEASURED_HALF_HEIGHT_MM, Result
from tomoscope.gui.services import Services
from tomoscope.gui.text import format_error
from tomoscope.gui.theme import set_style_role
from tomoscope.gui.viewer.frame_pane import FramePane
from tomoscope.gui.viewer.histogram import Histogram
from tomoscope.gui.viewer.result_view import SLICE_MODE, ResultView
from tomoscope.gui.widgets.controls import ComboBox, ToggleGroup, create_button, create_line_edit
from tomoscope.gui.widgets.labels import ElidedLabel, create_heading, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import STRETCH, create_column, create_frame, create_row
from tomoscope.rendering.formatting import format_number
from tomoscope.rendering.levels import compute_display_levels
from tomoscope.workflows.acquire.monitor import ImageChoice, create_preview_reconstructor, list_image_choices
from tomoscope.workflows.live import Frame, Session, Shot

_CHANNEL_SHOTS = {"Excitation": Shot(EXCITATION), "Fluorescence": Shot(FLUORESCENCE), "Back-light": Shot(SILHOUETTE)}
_JOG_STEPS_DEG = (-30, -5, 5, 30)
_MAX_PREVIEW_EXPOSURE_MS = 200.0
_PLACEHOLDER = "The light stays off until you start the preview."


def _format_band(heights_mm: Sequence[float]) -> str:
    """Return the measured intervals of height, such as "7 to 21 and 33 to 47"."""
    intervals_mm: list[list[float]] = []
    for height_mm in sorted(heights_mm):
        low_mm, high_mm = max(height_mm - MEASURED_HALF_HEIGHT_MM, 0), height_mm + MEASURED_HALF_HEIGHT_MM
        if intervals_mm and low_mm <= intervals_mm[-1][1]:
            intervals_mm[-1][1] = high_mm
        else:
            intervals_mm.append([low_mm, high_mm])
    return " and ".join(f"{low_mm:g} to {high_mm:g}" for low_mm, high_mm in intervals_mm)


class PreviewPanel(QFrame):
    exposure_selected = Signal(object)  # the protocol, with the exposures and gains from auto-exposure

    def __init__(self, services: Services) -> None:
        super().__init__()
        set_style_role(self, "card")
        self._services = services
        self._rig = services.rig
        self._protocol: Protocol | None = None
        self._applied_protocol: Protocol | None = None
        self._latest_frame: Frame | None = None
        self._reconstruct_frame: Callable[[Frame], Result] | None = None
        self._is_reconstructing = False
        self._image_choices: list[ImageChoice] = []
        self._height_mm: float | None = None  # the value of `height_edit`

        self.preview_button = create_button("Start preview", self._toggle_preview)
        self.preview_button.setCheckable(True)
        self.channel_selector = ToggleGroup(*_CHANNEL_SHOTS)
        self.camera_pane = FramePane(_PLACEHOLDER, lock_aspect=True)
        self.sinogram_pane = FramePane("", lock_aspect=False)
        self.sinogram_pane.setFixedHeight(110)
        self.result_view = ResultView(_PLACEHOLDER, show_title=False)
        self.histogram = Histogram()
        self.auto_exposure_button = create_button(
            "Auto-exposure",
            self._run_auto_exposure,
            tooltip="Takes test shots at every angle, and fills in the protocol",
        )
        self.jog_buttons = {
            step_deg: create_button(f"{step_deg:+}°".replace("-", "−"), partial(self._jog_stage, step_deg))
            for step_deg in _JOG_STEPS_DEG
        }
        self.band_label = ElidedLabel("muted")
        self.image_selector = ComboBox()
        self.image_selector.setAccessibleName("Previewed dye or wavelength")
        self.image_selector.setFixedWidth(90)
        self.height_edit = create_line_edit("Preview height", width=52)
        set_tooltip(self.height_edit, "Press Enter to move the linear stage. The protocol does not change.")
        self._build_layout()

        self.image_selector.currentIndexChanged.connect(self._configure_preview)
        self.height_edit.returnPressed.connect(self._move_to_height)
        self.channel_selector.selection_changed.connect(self._configure_preview)
        self._rig.status_polled.connect(self._update_panel)
        self._rig.connection_changed.connect(self._apply_profile)
        self._rig.stopped.connect(self.stop_preview)
        self._apply_profile()

    def _build_layout(self) -> None:
        stage_row = create_row(
            create_label("Stage", "muted"), *self.jog_buttons.values(), STRETCH, self.auto_exposure_button, spacing=4
        )
        self._stage_controls = create_frame(stage_row)
        views = create_column(self.camera_pane, self.result_view, self.sinogram_pane, spacing=6)
        views.setStretch(0, 1)
        views.setStretch(1, 1)
        header = create_row(
            create_heading("Preview"), STRETCH, self.image_selector, self.channel_selector, self.preview_button
        )
        height_row = create_row(
            create_label("Height", "muted"), self.height_edit, create_label("mm", "small"), spacing=4
        )
        self._height_controls = create_frame(height_row)
        self._height_controls.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Preferred)
        footer = create_row(self._height_controls, self._stage_controls, expand=self._stage_controls)
        footer.addStretch()
        self.setLayout(
            create_column(header, views, self.band_label, self.histogram, footer, expand=views, spacing=8, margin=12)
        )

    def set_protocol(self, protocol: Protocol | None, *, is_editing: bool = False) -> None:
        """Apply `protocol` to a running preview, unless `is_editing` indicates a partially typed value."""
        if protocol != self._protocol:
            self._protocol = protocol
            self._update_image_choices()
            self._update_band()
        if protocol != self._applied_protocol and not is_editing:
            self._configure_preview()

    def _update_image_choices(self) -> None:
        if self._protocol is not None:
            self._image_choices = [choice for choice in list_image_choices(self._protocol) if not choice.component]
            titles = {choice.title: choice.title for choice in self._image_choices}
            self.image_selector.set_choices(titles, self.image_selector.currentData())
            self.image_selector.setVisible(len(titles) > 1)

    def _update_band(self) -> None:
        """Show the heights that the protocol's FMT scan will measure."""
        profile = self._rig.profile
        if isinstance(profile, FmtProfile) and self._protocol is not None:
            heights_mm = self._protocol.heights_mm or (profile.geometry.source_height_mm,)
            self.camera_pane.set_measured_band(profile.geometry, heights_mm)
            self.band_label.setText(f"The shaded band is measured: {_format_band(heights_mm)} mm above the base.")

    def stop_preview(self) -> None:
        self.preview_button.setChecked(False)
        if session := self._rig.session:
            session.stop_preview()

    def hideEvent(self, event: QHideEvent) -> None:
        """Switch the light off when the preview is no longer visible."""
        self.stop_preview()

    def _apply_profile(self) -> None:
        profile = self._rig.profile
        has_camera = profile is None or isinstance(profile, FmtProfile)
        for widget in (self.camera_pane, self.band_label, self.channel_selector, self._stage_controls):
            widget.setVisible(has_camera)
        self.result_view.setVisible(not has_camera)
        self.sinogram_pane.setVisible(not has_camera)
        has_backlight = isinstance(profile, FmtProfile) and profile.backlight is not None
        self.channel_selector.buttons["Excitation"].setChecked(True)
        self.channel_selector.buttons["Back-light"].setVisible(has_backlight)
        self._height_controls.setVisible(profile is not None and profile.linear_stage is not None)
        self.height_edit.clear()
        self.image_selector.hide()
        self._protocol = self._height_mm = None
        self._latest_frame = None
        self._reconstruct_frame = None
        self.camera_pane.clear_image()
        self.sinogram_pane.clear_image()
        self.result_view.set_result(None)
        self.histogram.set_frame(None)

    def _toggle_preview(self) -> None:
        if self.preview_button.isChecked():
            self._configure_preview()
        else:
            self.stop_preview()

    def _configure_preview(self) -> None:
        """Restart an active preview on the selected channel. Meter the exposure if the protocol does not fix it."""
        protocol = self._applied_protocol = self._protocol
        if protocol is None or not self.preview_button.isChecked() or (session := self._rig.session) is None:
            return
        choice_index = self.image_selector.currentIndex()
        height_mm = self._height_mm
        if height_mm is None and protocol.heights_mm:
            height_mm = median_low(protocol.heights_mm)
        if isinstance(protocol, PatProtocol):
            self._reconstruct_frame = create_preview_reconstructor(session, protocol, choice_index)
            self._start_slice_preview(protocol, height_mm)
            return
        dye = protocol.dyes[choice_index] if protocol.dyes else None
        shot = replace(_CHANNEL_SHOTS[self.channel_selector.selected_name], dye=dye, height_mm=height_mm)
        if shot.channel != SILHOUETTE and getattr(protocol, shot.channel).exposure_ms:
            self._start_preview(replace(build_initial_shot(protocol, shot.channel), dye=dye, height_mm=height_mm))
        else:
            shot = replace(shot, power_mw=protocol.power_mw)

            def meter_exposure(session: Session) -> Shot:
                return session.meter_exposure(shot, _MAX_PREVIEW_EXPOSURE_MS)

            self._rig.run_operation("Choosing the exposure", meter_exposure, self._start_preview, self._abort_preview)

    def _start_slice_preview(self, protocol: PatProtocol, height_mm: float | None) -> None:
        def move_stage(session: Session) -> PatProtocol:
            assert height_mm is not None
            session.move_to_height(height_mm)
            return protocol

        if height_mm is None:
            self._start_preview(protocol)
        else:
            self._rig.run_operation("Moving the linear stage", move_stage, self._start_preview, self._abort_preview)

    def _start_preview(self, settings: Shot | PatProtocol) -> None:
        def post_error(error: Exception) -> None:
            self._rig.worker.post_callback(self._abort_preview, format_error(error))

        if self.preview_button.isChecked() and (session := self._rig.session):
            try:
                session.start_preview(settings, self._set_latest_frame, post_error)
            except TomoscopeError as error:
                self._abort_preview(format_error(error))

    def _set_latest_frame(self, frame: Frame) -> None:
        self._latest_frame = frame

    def _abort_preview(self, error_message: str | None) -> None:
        self.stop_preview()
        if error_message:
            self._services.show_message(error_message)

    def _jog_stage(self, step_deg: float) -> None:
        def rotate_stage(session: Session) -> None:
            session.jog(step_deg)

        self._rig.run_operation("Turning the stage", rotate_stage)

    def _move_to_height(self) -> None:
        try:
            height_mm = float(self.height_edit.text())
        except ValueError:
            self._services.show_message(f"The height '{self.height_edit.text()}' is not a number of millimetres.")
            return

        def apply_height(_: object) -> None:
            self._height_mm = height_mm
            self._configure_preview()

        if self._rig.is_idle:
            self._rig.run_operation(
                "Moving the linear stage", lambda session: session.move_to_height(height_mm), apply_height
            )

    def _run_auto_exposure(self) -> None:
        if not isinstance(self._protocol, FmtProtocol):
            return
        automatic_protocol = self._protocol.copy_with(excitation={}, fluorescence={})

        def select_exposures(session: Session) -> FmtProtocol:
            return session.auto_exposure(automatic_protocol)

        self._rig.run_operation("Choosing the exposure", select_exposures, self.exposure_selected.emit)

    def _update_panel(self) -> None:
        is_idle = self._rig.is_idle
        is_previewing = self.preview_button.isChecked()
        can_start = is_idle and self._protocol is not None
        self.preview_button.setText("Stop preview" if is_previewing else "Start preview")
        self.preview_button.setEnabled(is_previewing or can_start)
        self.auto_exposure_button.setEnabled(can_start)
        for widget in (self.channel_selector, self.image_selector, *self.jog_buttons.values()):
            widget.setEnabled(is_idle)
        height_mm = self._rig.status.height_mm if self._rig.status else None
        self.height_edit.setPlaceholderText("" if height_mm is None else f"{height_mm:.4g}")
        frame, self._latest_frame = self._latest_frame, None
        if frame is not None and self._rig.session:
            self._show_frame(frame)

    def _show_frame(self, frame: Frame) -> None:
        self.histogram.set_frame(frame)
        if isinstance(profile := self._rig.profile, FmtProfile):
            previous_extent = self.camera_pane.extent
            self.camera_pane.set_frame(frame, profile.geometry.pixel_mm)
            if self.camera_pane.extent != previous_extent:
                self._update_band()
            self.camera_pane.axes_text = f"{format_number(frame.record.exposure_ms)} ms, gain {frame.record.em_gain:g}"
            return
        # A frame in flight may have fewer wavelengths than a protocol that has just been edited.
        wavelength_index = min(max(self.image_selector.currentIndex(), 0), len(frame.data) - 1)
        self.sinogram_pane.set_frame(frame, wavelength_index=wavelength_index)
        if self._reconstruct_frame and not self._is_reconstructing:
            self._is_reconstructing = True
            self._services.reconstruction_worker.submit_job(
                partial(self._reconstruct_frame, frame), self._show_result, self._disable_reconstruction
            )

    def _show_result(self, result: Result) -> None:
        self._is_reconstructing = False
        self.result_view.set_result(result)
        self.result_view.draw_result(self.result_view.origin_mm, SLICE_MODE, compute_display_levels(result))

    def _disable_reconstruction(self, error_message: str) -> None:
        self._is_reconstructing = False
        self._reconstruct_frame = None
        self._services.show_message(error_message, "warning")
