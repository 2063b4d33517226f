"""The scan page: progress, incoming frames and the live reconstruction."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QStackedWidget

from tomoscope.analysis.rois import Roi
from tomoscope.core.channels import SILHOUETTE
from tomoscope.core.errors import TomoscopeError
from tomoscope.core.protocol import FmtProtocol, Protocol, compute_uniform_angles_deg
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.core.scan import ScanHeader
from tomoscope.gui.services import Services
from tomoscope.gui.text import format_error
from tomoscope.gui.theme import set_style_role
from tomoscope.gui.viewer.frame_pane import FramePane
from tomoscope.gui.viewer.projection_grid import ProjectionGrid
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.viewer.roi_layer import RoiLayer
from tomoscope.gui.viewer.time_course_plot import TimeCoursePlot
from tomoscope.gui.widgets.controls import ComboBox, ProgressBar, create_button, create_line_edit
from tomoscope.gui.widgets.labels import ElidedLabel, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import (
    RatioSplitter,
    create_card,
    create_column,
    create_empty_state,
    create_frame,
    create_row,
)
from tomoscope.gui.widgets.sound_speed import SoundSpeedControl
from tomoscope.rendering.formatting import format_count, format_duration
from tomoscope.workflows.acquire.monitor import ImageChoice, ScanMonitor, list_image_choices
from tomoscope.workflows.acquire.planning import generate_scan_path
from tomoscope.workflows.live import Frame, ScanOutcome, Session
from tomoscope.workflows.rois import load_scan_rois

_POLLS_PER_CURVE_UPDATE = 10
_ACTIVITY_HEIGHT = 32  # two lines while the scan runs, so that the controls below do not move
_WARNING_NOTE_CODES = ("poor_fit", "setting_corrected")  # shown when the scan ends; the results page lists all notes


def _format_frames_heading(protocol: Protocol, frame: Frame) -> str:
    """Return the heading of the raw frames, with the height of `frame` if `protocol` has several."""
    if frame.channel == SILHOUETTE:
        return "SILHOUETTES"
    record = frame.record
    heading_parts = ["PROJECTIONS" if isinstance(protocol, FmtProtocol) else "SIGNALS"]
    if len(protocol.heights_mm) > 1 and record.height_mm in protocol.heights_mm:
        height_number = protocol.heights_mm.index(record.height_mm) + 1
        heading_parts.append(f"{record.height_mm:g} mm ({height_number} of {len(protocol.heights_mm)})")
    return " · ".join(heading_parts)


class ScanPage(QStackedWidget):
    setup_requested = Signal()
    study_requested = Signal()
    results_requested = Signal(Path)
    progress_changed = Signal(str)  # a percentage, or "" after the scan has ended
    scan_stored = Signal(Path)  # its frames and its last image are on disk

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._rig = services.rig
        self.live_scan: ScanMonitor | None = None
        self.is_running = False
        self._header: ScanHeader | None = None
        self._poll_count = 0
        self._shown_warning_count = 0
        self._is_speed_fixed = False  # whether the operator has set the sound speed
        self._has_requested_rois = False
        self._image_choices: list[ImageChoice] = []
        self._wavelength_index = 0  # of the shown sinogram
        self._shown_height_mm: float | None = None  # of the frames in the projection grid

        self.activity_label = create_label(wrap=True)
        self.activity_label.setFixedHeight(_ACTIVITY_HEIGHT)
        self.path_label = ElidedLabel("muted", Qt.TextElideMode.ElideMiddle)
        self.progress_bar = ProgressBar()
        self.progress_label = ElidedLabel("muted")
        self.note_edit = create_line_edit("Note", placeholder="Add a note, and press Enter")
        self.injection_button = create_button("Injected now", self._mark_injection)
        self.pause_button = create_button("Pause", self._toggle_pause)
        self.pause_button.setCheckable(True)
        self.new_scan_button = create_button("New scan", self._request_next_scan)
        self.resume_button = create_button(
            "Resume scan", lambda: self.resume_scan(self._scan_path), "primary", "The animal must not have moved"
        )
        self.results_button = create_button(
            "Look and measure", lambda: self.results_requested.emit(self._scan_path), "primary"
        )
        self.projection_grid = ProjectionGrid()
        self.sinogram_pane = FramePane("Waiting for the first pulse…", lock_aspect=False)
        self.viewer = ResultViewer()
        self.image_selector = ComboBox()
        self.image_selector.setAccessibleName("Live image")
        self.image_selector.setFixedWidth(100)
        set_tooltip(self.image_selector, "The wavelength, unmixed image or dye that is shown and plotted")
        self.speed_control = SoundSpeedControl()
        self.roi_layer = RoiLayer(self.viewer)
        self.add_roi_buttons = self.roi_layer.create_add_buttons()
        clear_button = create_button("Clear", lambda: self.roi_layer.edit_rois(()), "link")
        self._roi_toolbar = create_frame(
            create_row(create_label("+ ROI", "muted"), *self.add_roi_buttons.values(), clear_button, spacing=2)
        )
        self.time_course_plot = TimeCoursePlot()
        self._build_layout()

        self.note_edit.returnPressed.connect(self._add_note)
        self.image_selector.currentIndexChanged.connect(self._select_image)
        self.speed_control.speed_requested.connect(self._set_sound_speed)
        self.roi_layer.rois_edited.connect(self._save_rois)
        services.rois_changed.connect(self._sync_rois)
        self._rig.status_polled.connect(self._poll_scan)

    def _build_layout(self) -> None:
        titles = create_column(self.activity_label, self.path_label, spacing=2)
        running_controls = create_row(self.injection_button, self.pause_button, expand=self.injection_button)
        finished_controls = create_row(self.new_scan_button, self.results_button, expand=self.results_button)
        progress = create_column(self.progress_bar, self.progress_label, spacing=4)
        header = create_card(titles, progress, self.note_edit, running_controls, self.resume_button, finished_controls)

        self._frames_heading = ElidedLabel("heading")
        self._time_course_card = create_card(self.time_course_plot)
        frames = create_column(self.projection_grid, self.sinogram_pane)
        frames_card = create_card(self._frames_heading, frames, expand=frames)
        plots = RatioSplitter("scan-plots", Qt.Orientation.Vertical, frames_card, self._time_course_card, 0.35)
        sidebar = create_frame(create_column(header, plots, expand=plots))
        tools = create_row(self.image_selector, self._roi_toolbar, self.speed_control, expand=self.speed_control)
        tools.addStretch()
        viewer_card = create_card(self.viewer, tools, expand=self.viewer)
        body = RatioSplitter("scan-sidebar", Qt.Orientation.Horizontal, sidebar, viewer_card, 0.24)

        setup_button = create_button("Set up a scan", self.setup_requested.emit, "primary")
        self.addWidget(
            create_empty_state("No scan is running", "Frames and images appear here while you scan.", setup_button)
        )
        self.addWidget(body)

    @property
    def _scan_path(self) -> Path:
        assert self.live_scan is not None
        return self.live_scan.path

    @property
    def _has_timepoint(self) -> bool:
        sample = self._header.sample if self._header else None
        return sample is not None and bool(sample.baseline or sample.timepoint)

    def _request_next_scan(self) -> None:
        (self.study_requested if self._has_timepoint else self.setup_requested).emit()

    def start_scan(self, protocol: Protocol, sample: Sample) -> None:
        def run_scan(live_scan: ScanMonitor, session: Session) -> ScanOutcome:
            return live_scan.run_scan(session, protocol, sample)

        assert self._rig.profile is not None
        path = generate_scan_path(self._services.scan_directory, self._rig.profile, sample)
        self._submit_scan(path, protocol.modality, run_scan)

    def resume_scan(self, path: Path) -> None:
        if not (self._rig.is_idle and self._rig.profile):
            self._services.show_message("The rig must be connected and idle before a scan can be resumed.", "warning")
            return
        self._submit_scan(path, self._rig.profile.modality, ScanMonitor.resume_scan)

    def _submit_scan(self, path: Path, modality: str, run_scan: Callable[[ScanMonitor, Session], ScanOutcome]) -> None:
        post_callback = self._rig.worker.post_callback

        def post_reconstruction_error(error: Exception) -> None:
            message = f"The frames are stored, but the reconstruction failed: {format_error(error)}"
            post_callback(self._services.show_message, message, "warning")

        self._services.message_bar.clear_messages()
        self.live_scan = ScanMonitor(path, partial(post_callback, self._show_result), post_reconstruction_error)
        self.is_running = True
        self._header = None
        self._shown_warning_count = 0
        self._is_speed_fixed = False
        self._has_requested_rois = False
        self._roi_toolbar.setEnabled(False)
        self._image_choices = []
        self._wavelength_index = 0
        self._reset_widgets(path, modality)
        self._poll_scan()
        self.setCurrentIndex(1)
        self._rig.run_operation("Starting", partial(run_scan, self.live_scan), self._handle_outcome, self._handle_abort)

    def _reset_widgets(self, path: Path, modality: str) -> None:
        self.projection_grid.reset_cells((), ())
        self.projection_grid.setVisible(modality == "fmt")
        self.sinogram_pane.clear_image()
        self.sinogram_pane.setVisible(modality == "pat")
        self._frames_heading.setText("PROJECTIONS" if modality == "fmt" else "SIGNALS")
        self.roi_layer.set_rois(())
        self.viewer.set_result(None)
        self.viewer.set_placeholder("The image appears here as soon as its frames are stored.")
        self.time_course_plot.reset_plot(modality)
        self.pause_button.setChecked(False)
        self.activity_label.setText("Starting")
        self.path_label.setText(path.name)
        set_tooltip(self.path_label, str(path))
        self.progress_bar.set_fraction(0)
        self.progress_label.clear()
        self._update_visibility()

    def _update_visibility(self, *, has_frames: bool = False, is_resumable: bool = False) -> None:
        for widget in (self.note_edit, self.injection_button, self.pause_button, self._roi_toolbar):
            widget.setVisible(self.is_running)
        set_style_role(self.activity_label, "strong" if self.is_running else "title")
        self.speed_control.setVisible(self.is_running and not self.sinogram_pane.isHidden())
        self.image_selector.setVisible(self.is_running and len(self._image_choices) > 1)
        self.new_scan_button.setText("Next in study" if self._has_timepoint else "New scan")
        self.new_scan_button.setVisible(not self.is_running)
        self.resume_button.setVisible(is_resumable)
        set_style_role(self.results_button, "" if is_resumable else "primary").setVisible(has_frames)

    def _handle_outcome(self, outcome: ScanOutcome) -> None:
        self._finish_scan("Scan complete" if outcome.complete else "Scan stopped", is_complete=outcome.complete)

    def _handle_abort(self, error_message: str | None) -> None:
        assert self.live_scan is not None
        has_started = self.live_scan.header is not None
        if not has_started:
            title = "The scan did not start"
        elif error_message:
            title = "Scan failed"
            error_message += "\nEvery frame taken so far is stored, and the scan can be resumed."
        else:
            title = "Scan stopped"
        self._finish_scan(title, is_complete=False)
        if error_message:
            self._services.show_message(error_message)

    def _finish_scan(self, title: str, *, is_complete: bool) -> None:
        live_scan = self.live_scan
        assert live_scan is not None
        self._poll_scan()
        self.is_running = False
        self.progress_changed.emit("")
        self.viewer.set_placeholder("Reconstructing…")
        self._services.reconstruction_worker.cancel_jobs("focus")
        self.activity_label.setText(title)
        if unsaved_note := self.note_edit.text().strip():
            self._services.show_message(f"The scan ended before this note was added: {unsaved_note}", "warning")
        self.note_edit.clear()
        self.note_edit.clearFocus()  # otherwise the focus moves to a button, and further typing would press it
        progress = live_scan.progress
        stored_count = progress.done if progress else 0
        self.progress_label.setText(
            f"{stored_count:,} of {format_count(progress.total, 'frame')} stored" if progress else ""
        )
        self._update_visibility(has_frames=stored_count > 0, is_resumable=not is_complete and live_scan.path.is_dir())

        def show_final_state(_: object) -> None:
            if live_scan is self.live_scan:
                self._update_curves(live_scan)
                self._show_result_warnings(live_scan.result)
                self.viewer.set_placeholder("There is no image of this scan yet.")
            if stored_count:
                self.scan_stored.emit(live_scan.path)

        self._services.reconstruction_worker.submit_job(live_scan.store_final_result, show_final_state)

    def _poll_scan(self) -> None:
        self.resume_button.setEnabled(self._rig.is_idle)
        if not self.is_running or (live_scan := self.live_scan) is None:
            return
        self._update_controls(live_scan)
        if self._header is None:
            if live_scan.header is None:
                return
            self._header = live_scan.header
            self._apply_protocol(live_scan.header.protocol)
        for frame in live_scan.pop_frames():
            self._show_frame(frame)
        self._update_progress(live_scan)
        for warning in live_scan.warnings[self._shown_warning_count :]:
            self._shown_warning_count += 1
            self._services.show_message(warning, "warning")
        self._poll_count += 1
        if self._poll_count % _POLLS_PER_CURVE_UPDATE == 0:
            self._update_curves(live_scan)

    def _update_controls(self, live_scan: ScanMonitor) -> None:
        self.pause_button.setText("Continue" if self.pause_button.isChecked() else "Pause")
        self.pause_button.setEnabled(live_scan.header is not None)  # None until the scan has started
        self.speed_control.setEnabled(self.viewer.result is not None)
        self.injection_button.setEnabled(live_scan.injected_s is None)
        self.injection_button.setText("Injected now" if live_scan.injected_s is None else "Injection marked")
        status = self._rig.status
        set_style_role(self.injection_button, "primary" if status and status.awaiting_injection else "")

    def _update_progress(self, live_scan: ScanMonitor) -> None:
        if (progress := live_scan.progress) is None:
            return
        activity = progress.activity
        if progress.next_point_in_s and progress.next_point_in_s > 1:
            activity += f", in {format_duration(progress.next_point_in_s, whole_seconds=True)}"
        self.activity_label.setText(activity)
        self.progress_bar.set_fraction(progress.done / progress.total)
        self.progress_changed.emit(f"{100 * progress.done // progress.total}%")
        frame_counts = f"{progress.done:,} of {format_count(progress.total, 'frame')}"
        remaining_time = format_duration(progress.remaining_s, whole_seconds=True)
        self.progress_label.setText(f"{frame_counts}  ·  about {remaining_time} left")

    def _apply_protocol(self, protocol: Protocol | None) -> None:
        assert protocol is not None
        self._time_course_card.setVisible(protocol.frames > 1)
        if isinstance(protocol, FmtProtocol):
            self.projection_grid.reset_cells((SILHOUETTE,), compute_uniform_angles_deg(protocol.silhouettes))
            if not protocol.silhouettes:
                self._reset_projection_grid(protocol, next(iter(protocol.heights_mm), None))
        self._image_choices = list_image_choices(protocol)
        self.image_selector.set_choices({index: choice.title for index, choice in enumerate(self._image_choices)})
        self._update_visibility()

    def _select_image(self, index: int) -> None:
        assert self.live_scan is not None
        choice = self._image_choices[index]
        if choice.wavelength_nm is not None:
            self._wavelength_index = index  # the wavelengths are listed first
        self.live_scan.select_image(choice)

    def _reset_projection_grid(self, protocol: FmtProtocol, height_mm: float | None) -> None:
        self._shown_height_mm = height_mm
        self.projection_grid.reset_cells(protocol.channels, protocol.angles_deg, protocol.dyes)

    def _show_frame(self, frame: Frame) -> None:
        protocol = self._header.protocol if self._header else None
        assert protocol is not None
        height_mm = frame.record.height_mm
        if isinstance(protocol, FmtProtocol):
            needs_grid_reset = frame.channel not in self.projection_grid.channels or height_mm != self._shown_height_mm
            if frame.channel != SILHOUETTE and needs_grid_reset:
                self._reset_projection_grid(protocol, height_mm)
            self.projection_grid.add_frame(frame)
        else:
            self.sinogram_pane.set_frame(frame, wavelength_index=self._wavelength_index)
        self._frames_heading.setText(_format_frames_heading(protocol, frame))

    def _show_result(self) -> None:
        image = self.live_scan.image if self.live_scan else None
        if image is not None and image.result is not self.viewer.result:
            if not self._is_speed_fixed:
                self.speed_control.set_speed(image.result.options.get("sound_speed_m_s"))
            self.viewer.set_result(image.result, keep_view=True, anatomy=image.anatomy)
            self._request_rois()

    def _request_rois(self) -> None:
        """At the first complete image, load the scan's ROIs and those propagated from the animal's other scans."""
        live_scan = self.live_scan
        if self._has_requested_rois or live_scan is None or (result := live_scan.result) is None:
            return
        self._has_requested_rois = True

        def show_rois(rois: tuple[Roi, ...]) -> None:
            self._sync_rois(live_scan.path, rois)
            self._roi_toolbar.setEnabled(live_scan is self.live_scan)

        self._services.interactive_worker.submit_job(
            lambda: load_scan_rois(live_scan.stored_scan, result), show_rois, key="live rois"
        )

    def _save_rois(self) -> None:
        if self.live_scan and (result := self.live_scan.result):
            self._services.update_rois(self.live_scan.stored_scan, result, self.roi_layer.rois)

    def _show_result_warnings(self, result: Result | None) -> None:
        for note in result.notes if result else ():
            if note.code in _WARNING_NOTE_CODES:
                self._services.show_message(note, "warning")

    def _set_sound_speed(self, speed: float | str) -> None:
        """Set the live reconstruction's sound speed in m/s, or run autofocus if `speed` is "auto"."""
        assert self.live_scan is not None
        self._is_speed_fixed = True
        worker = self._services.reconstruction_worker
        worker.cancel_jobs("focus")
        if speed == "auto":
            worker.submit_job(self.live_scan.find_focus_speed_m_s, self._set_sound_speed, key="focus")
        else:
            self.speed_control.set_speed(float(speed))
            self.live_scan.update_options(sound_speed_m_s=speed)

    def _update_curves(self, live_scan: ScanMonitor) -> None:
        curves = {roi.name: curve.points for roi, curve in live_scan.curves.items()}
        self.time_course_plot.set_curves(curves, live_scan.injected_s)

    def _sync_rois(self, scan_path: Path, rois: tuple[Roi, ...]) -> None:
        if self.live_scan and self.live_scan.path == scan_path:
            self.live_scan.rois = rois
            self.roi_layer.sync_rois(rois)

    def _mark_injection(self) -> None:
        if session := self._rig.session:
            session.mark_injected()

    def _toggle_pause(self) -> None:
        if session := self._rig.session:
            session.pause(self.pause_button.isChecked())

    def _add_note(self) -> None:
        if (session := self._rig.session) and (text := self.note_edit.text().strip()):
            try:
                session.note(text)
            except TomoscopeError as error:
                self._services.show_message(format_error(error))
                return
            self.note_edit.clear()
            self._services.show_message(f"Noted: {text}", "info")
