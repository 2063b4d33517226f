"""The results page: view, reconstruct, measure and export a stored scan."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QCheckBox, QMenu, QStackedWidget

from tomoscope.analysis.rois import Roi
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.gui.forms.method_form import MethodForm
from tomoscope.gui.pages.measurement_tabs import MeasurementTabs
from tomoscope.gui.services import Services
from tomoscope.gui.text import get_method_title
from tomoscope.gui.viewer.image_selector import LABEL_WIDTH, ImageSelector
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.viewer.time_controls import TimeControls
from tomoscope.gui.widgets.controls import ComboBox, create_button
from tomoscope.gui.widgets.file_dialogs import YAML_FILTER
from tomoscope.gui.widgets.labels import ElidedLabel, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import (
    STRETCH,
    RatioSplitter,
    clear_layout,
    create_column,
    create_empty_state,
    create_frame,
    create_row,
    create_scroll_area,
)
from tomoscope.gui.widgets.sound_speed import SoundSpeedControl
from tomoscope.gui.widgets.status import StatusList
from tomoscope.rendering.formatting import format_timestamp
from tomoscope.storage.exporters.registry import Exporter, list_exporters
from tomoscope.storage.results import StoredResult
from tomoscope.workflows.browsing import ResultComparison, ScanOverview, compute_comparison, load_scan_overview
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.reconstruct import (
    is_outdated,
    load_result,
    reconstruct_and_store,
    repeat_reconstruction,
    store_result,
)
from tomoscope.workflows.rois import load_scan_rois
from tomoscope.workflows.unmix import unmix
from tomoscope.workflows.viewing.images import DisplayedImage, Spectra, compute_images, get_image_name, prepare_image

type _Change = Literal["result", "image", "time", "speed"]  # what differs from the image that was displayed
type _Source = tuple[StoredResult | None, Result, Mapping[str, Result]]  # stored entry, result, sibling images

_COMPARISON_DEBOUNCE_MS = 250
_MAX_NOTES_HEIGHT = 96


def _write_report(*arguments: Any, **options: Any) -> Path:
    """Call `write_report`, deferring the import of matplotlib to the worker thread."""
    from tomoscope.workflows.report import write_report

    return write_report(*arguments, **options)


def _format_result_choice(stored_result: StoredResult, is_series: bool) -> str:
    info = stored_result.info
    label_parts = [f"{int(stored_result.name)}.  {info.component or get_method_title(info.method)}"]
    if projection_count := info.options.get("projections"):
        label_parts.append(f"{projection_count} {'proj.' if info.modality == 'fmt' else 'el.'}")
    return ", ".join([*label_parts, f"#{info.frame + 1}"] if is_series else label_parts)


class ResultsPage(QStackedWidget):
    library_requested = Signal()

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._worker = services.reconstruction_worker
        self.overview: ScanOverview | None = None
        self.image: DisplayedImage | None = None
        self.method_form: MethodForm | None = None
        self._stored_results: dict[str, StoredResult] = {}  # by name
        self._displayed_stored: StoredResult | None = None

        self.title_label = ElidedLabel("title")
        self.subtitle_label = ElidedLabel("muted")
        self.simulated_badge = create_label("SIMULATED DATA", "simulated")
        self.simulated_badge.setFixedHeight(22)
        self.viewer = ResultViewer()
        self.time_controls = TimeControls()
        self.time_slider = self.time_controls.slider
        self.speed_control = SoundSpeedControl()
        self.note_list = StatusList()
        self.measurement_tabs = MeasurementTabs(services, self.viewer)
        self.image_selector = ImageSelector(services)
        self.result_selector = ComboBox()
        self.result_selector.setAccessibleName("Result")
        self.baseline_box = QCheckBox("Subtract the animal's baseline")
        self._form_layout = create_column()
        self.reconstruct_button = create_button(
            "Reconstruct", self._reconstruct_scan, tooltip="Adds a result to the scan. Earlier ones stay."
        )
        self.export_button = create_button("Export  ▾", tooltip="Exports the image that is shown")
        self._export_menu = QMenu(self)
        self.export_button.setMenu(self._export_menu)
        self.report_button = create_button("Write report", self._request_report)
        self._comparison_timer = QTimer(self, singleShot=True, interval=_COMPARISON_DEBOUNCE_MS)
        self._build_layout()

        self.result_selector.activated.connect(self._load_selected_result)
        self.image_selector.image_requested.connect(self._select_image)
        self.baseline_box.clicked.connect(self._apply_baseline_setting)
        self.viewer.compare_box.toggled.connect(self._compute_comparison)
        self.time_controls.frame_requested.connect(lambda: self._preview_changes("time"))
        self.time_controls.playback_stopped.connect(self._comparison_timer.start)
        self.speed_control.speed_requested.connect(lambda speed: self._preview_changes("speed", sound_speed_m_s=speed))
        self._comparison_timer.timeout.connect(self._compute_comparison)

    def _build_layout(self) -> None:
        sliders = create_row(spacing=24)
        sliders.addWidget(self.time_controls, 1)
        sliders.addWidget(self.speed_control, 1)
        viewer_card = create_frame(create_column(self.viewer, sliders, expand=self.viewer, spacing=2, margin=8), "card")

        self.reconstruct_tab = create_scroll_area(create_column(self._form_layout, self.reconstruct_button, STRETCH))
        tabs = self.measurement_tabs
        tabs.insertTab(tabs.indexOf(tabs.details_table), self.reconstruct_tab, "Reconstruct")
        result_label, roi_label = create_label("Result", "muted"), create_label("+ ROI", "muted")
        for label in (result_label, roi_label):
            label.setFixedWidth(LABEL_WIDTH)
        self._roi_toolbar = create_frame(create_row(roi_label, *tabs.add_roi_buttons.values(), STRETCH, spacing=2))
        self._notes_area = create_scroll_area(create_column(self.note_list, STRETCH, spacing=0))
        self._notes_area.setMaximumHeight(_MAX_NOTES_HEIGHT)
        sidebar = create_column(
            create_column(self.title_label, self.subtitle_label, spacing=1),
            create_row(self.export_button, self.report_button, STRETCH, self.simulated_badge, spacing=6),
            create_row(result_label, self.result_selector, expand=self.result_selector, spacing=6),
            self.image_selector,
            self.baseline_box,
            self._roi_toolbar,
            tabs,
            self._notes_area,
            expand=tabs,
            spacing=6,
            margin=10,
        )
        browse_button = create_button("Browse scans", self.library_requested.emit, "primary")
        instructions = "Take a scan, choose a past one, or drop a file on this window."
        self.addWidget(create_empty_state("No scan is open", instructions, browse_button))
        self.addWidget(
            RatioSplitter(
                "results-sidebar", Qt.Orientation.Horizontal, viewer_card, create_frame(sidebar, "card"), 0.71
            )
        )

    def open_scan(self, path: Path) -> None:
        self.time_controls.stop_playback()
        self._worker.cancel_jobs("image", "comparison")
        self._worker.submit_job(partial(load_scan_overview, path), self._set_scan, key="scan")

    def is_showing(self, path: Path) -> bool:
        return self.overview is not None and self.overview.scan.path == path

    def _set_scan(self, overview: ScanOverview) -> None:
        self.overview = overview
        self._stored_results = {stored_result.name: stored_result for stored_result in overview.results}
        scan = overview.scan
        header = scan.header
        identity = [getattr(header.sample, name, "") for name in ("animal", "timepoint", "group")]
        self.title_label.setText(" · ".join(filter(None, identity)) or scan.path.stem)
        subtitle = getattr(header.sample, "study", ""), header.modality.upper(), format_timestamp(header.created)
        self.subtitle_label.setText(" · ".join(filter(None, (*subtitle, scan.path.name))))
        set_tooltip(self.subtitle_label, str(scan.path))
        self.simulated_badge.setVisible(header.simulated)
        self.speed_control.setVisible(header.modality == "pat")
        self.baseline_box.setChecked(True)
        self.image_selector.set_scan(scan)
        self.time_controls.set_times(overview.times_s)
        clear_layout(self._form_layout)
        self.method_form = MethodForm(scan)
        self._form_layout.addWidget(self.method_form)
        self._export_menu.clear()
        for exporter in list_exporters(header.modality):
            action = self._export_menu.addAction(exporter.description, partial(self._request_export, exporter))
            action.setEnabled(exporter.content != "movie" or len(overview.times_s) > 1)
        self._clear_image("Reconstructing…")
        self.measurement_tabs.set_scan(overview)
        self.setCurrentIndex(1)
        if not overview.results:
            self._reconstruct_scan()
            return

        def load_newest_result() -> _Source:
            """Load the newest result or, if it is outdated, an unstored reconstruction from all frames."""
            stored_result = None if is_outdated(scan, overview.results[0].info) else overview.results[0]
            return stored_result, load_result(scan.path, stored_result.name if stored_result else None), {}

        self._submit_image(load_newest_result, "result")

    def _clear_image(self, placeholder: str) -> None:
        self.image = self._displayed_stored = None
        self.viewer.set_placeholder(placeholder)
        self.viewer.set_result(None)
        self._update_sidebar()

    def _update_sidebar(self) -> None:
        assert self.overview is not None
        image, stored_result = self.image, self._displayed_stored
        choices: dict[str | None, str] = {} if stored_result else {None: "Not stored yet" if image else "None yet"}
        for name in sorted(self._stored_results, key=int, reverse=True):
            choices[name] = _format_result_choice(self._stored_results[name], len(self.overview.times_s) > 1)
        self.result_selector.set_choices(choices, stored_result.name if stored_result else None)
        notes = image.result.notes if image else ()
        self.note_list.set_entries(
            ("info" if isinstance(note, Note) and note.code == "baseline_subtracted" else "warning", note)
            for note in dict.fromkeys([*self.overview.warnings, *notes])
        )
        self._notes_area.setVisible(bool(self.note_list.entries))
        has_baseline = any(note.code == "baseline_subtracted" for note in notes)
        self.baseline_box.setVisible(has_baseline or not self.baseline_box.isChecked())
        if image:
            self.image_selector.show_result(image.source)
        self._enable_image_controls(image is not None)

    def _enable_image_controls(self, is_enabled: bool) -> None:
        """Set the controls' state. They are disabled during a computation, so that none acts on a stale image."""
        controls = self.export_button, self.report_button, self.speed_control, self.time_controls, self._roi_toolbar
        for widget in (*controls, self.baseline_box):
            widget.setEnabled(is_enabled)
        self.image_selector.setEnabled(self.image is not None)

    def _submit_image(
        self, load_source: Callable[[], _Source], change: _Change, on_error: Callable[[str], object] | None = None
    ) -> None:
        """Load or compute an image in the background, and display it."""
        assert self.overview is not None
        overview, subtract_baseline, is_first_image = self.overview, self.baseline_box.isChecked(), self.image is None
        is_slider_change = change in ("time", "speed")
        quantification = self.image.quantification if self.image and is_slider_change else None

        def load_image() -> tuple[StoredResult | None, DisplayedImage, tuple[Roi, ...] | None]:
            stored_result, source, siblings = load_source()
            image = prepare_image(
                overview.scan, source, siblings, subtract_baseline=subtract_baseline, quantification=quantification
            )
            return stored_result, image, load_scan_rois(overview.scan, source) if is_first_image else None

        def show_error(message: str) -> None:
            (on_error or self._services.show_message)(message)
            self.time_controls.stop_playback()
            if self.image is None:
                self._clear_image("There is no image of this scan yet.")
            self._update_sidebar()

        if not is_slider_change:
            self._enable_image_controls(False)
            self.viewer.readout_label.setText("Computing…")
        self._worker.cancel_jobs("comparison")
        self._worker.submit_job(
            load_image,
            lambda loaded_values: self._show_image(*loaded_values, change),
            show_error,
            key="image",
            cancel_running=not is_slider_change,
        )

    def _show_image(
        self, stored_result: StoredResult | None, image: DisplayedImage, rois: tuple[Roi, ...] | None, change: _Change
    ) -> None:
        assert self.method_form is not None
        self.image, self._displayed_stored = image, stored_result
        if stored_result:
            self._stored_results[stored_result.name] = stored_result
        source = image.source
        is_slider_change = change in ("time", "speed")
        self.viewer.set_result(image.result, keep_view=change != "result", anatomy=image.anatomy)
        self.viewer.compare_box.setVisible(bool(source.weights_sha256) and image.anatomy is None)
        self.method_form.load_result_options(source)
        if not self.speed_control.slider.isSliderDown():
            self.speed_control.set_speed(source.options.get("sound_speed_m_s"))
        self.time_controls.show_frame(source.frame, move_slider=not is_slider_change)
        self._update_sidebar()
        if rois is not None:
            self.measurement_tabs.roi_layer.set_rois(rois)
        self.measurement_tabs.set_image(image, is_same_series=change == "time")
        self._worker.cancel_jobs("comparison")
        if is_slider_change:
            self.viewer.set_comparison(None, is_pending=self._is_comparing)
            self._comparison_timer.start()
        else:
            self._compute_comparison()

    @property
    def _is_comparing(self) -> bool:
        return self.viewer.compare_box.isChecked() and not self.viewer.compare_box.isHidden()

    def _compute_comparison(self) -> None:
        """Compute the residual and, if it is selected, the classical image in the background."""
        image, is_comparing = self.image, self._is_comparing

        def show_comparison(comparison: ResultComparison) -> None:
            if image is self.image:
                self.viewer.set_comparison(comparison.comparison)
                self.viewer.main_view.set_residual(comparison.residual)
                self.viewer.comparison_view.set_residual(comparison.comparison_residual)

        self.viewer.set_comparison(None, is_pending=is_comparing)
        if image and not (self.time_controls.is_playing or self._services.closing_event.is_set()):
            job = partial(compute_comparison, image, include_classical=is_comparing)
            self._worker.submit_job(job, show_comparison, key="comparison")

    def _load_selected_result(self) -> None:
        if self.overview and (stored_result := self._stored_results.get(self.result_selector.currentData())):
            scan_path = self.overview.scan.path
            self._submit_image(lambda: (stored_result, load_result(scan_path, stored_result.name), {}), "result")

    def _select_image(self, name: str, new_spectra: Spectra) -> None:
        """Show the image `name` of the displayed time point. `new_spectra` invalidate the unmixed images."""
        if not (self.overview and self.image):
            return
        scan, image, spectra = self.overview.scan, self.image, self.image_selector.get_spectra()

        def load_source() -> _Source:
            images = {key: result for key, result in image.siblings.items() if not (new_spectra and result.component)}
            if name not in images:
                images |= compute_images(scan, image.source, name, spectra)
            return None, images[name], images

        self._submit_image(load_source, "image")

    def _apply_baseline_setting(self) -> None:
        if image := self.image:
            stored_result = self._displayed_stored
            self._submit_image(lambda: (stored_result, image.source, image.siblings), "image")

    def _preview_changes(self, change: _Change, **option_overrides: Any) -> None:
        """Recompute the displayed image at the selected time point with `option_overrides`, without storing it."""
        if self.overview and self.image:
            scan, template, frame = self.overview.scan, self.image.source, self.time_controls.selected_frame
            self._submit_image(
                lambda: (None, repeat_reconstruction(scan, template, frame, **option_overrides), {}), change
            )

    def _reconstruct_scan(self) -> None:
        assert self.overview is not None
        assert self.method_form is not None
        scan, frame = self.overview.scan, self.time_controls.selected_frame
        options = self.method_form.get_options()
        component = self.image.source.component if self.image and self.image.anatomy else None
        spectra = self.image_selector.get_spectra()

        def compute_source() -> _Source:
            """An unmixed image stays selected, and is the result that is stored."""
            if component is None:
                reconstruction = reconstruct_and_store(scan, frame=frame, **options)
                return reconstruction.stored, reconstruction.result, {}
            images = unmix(scan, spectra=spectra, frame=frame, **options)
            return store_result(scan.path, images[component]), images[component], images

        def show_error(message: str) -> None:
            needs_sample = scan.header.modality == "fmt" and scan.header.sample is None and "sample" not in options
            action = ("Choose the sample file…", self._select_sample_file) if needs_sample else None
            self._services.show_message(message, "error", action)

        self._submit_image(compute_source, "result", show_error)
        self.reconstruct_button.setEnabled(False)
        self.reconstruct_button.setText("Reconstructing…")
        self._worker.submit_job(lambda: None, lambda _: self._enable_reconstruct_button())  # runs after the job

    def _enable_reconstruct_button(self) -> None:
        self.reconstruct_button.setEnabled(True)
        self.reconstruct_button.setText("Reconstruct")

    def _select_sample_file(self) -> None:
        def reconstruct_with_sample(path: Path) -> None:
            if self.method_form and "sample" in self.method_form.editors:
                self.method_form.set_value("sample", path)
                self._reconstruct_scan()

        self._services.select_path("The sample's size and optics", reconstruct_with_sample, YAML_FILTER)

    def _request_export(self, exporter: Exporter) -> None:
        settings = asdict(self.viewer.get_display_settings())
        if exporter.content == "movie" and self.viewer.scale_controls.is_automatic:
            settings["levels"] = None  # the movie's levels span the series
        write_file = partial(export_scan, format=exporter.name, progress=self._services.raise_if_closing, **settings)
        self._request_output(exporter.description, exporter.suffix, write_file)

    def _request_report(self) -> None:
        write_file = partial(_write_report, display=self.viewer.get_display_settings())
        self._request_output("report", ".html", write_file)

    def _request_output(self, description: str, suffix: str, write_file: Callable[..., Path]) -> None:
        """Prompt for a path, and write the image that is displayed now. An unstored result is also stored."""
        assert self.overview is not None
        assert self.image is not None
        self.time_controls.stop_playback()
        scan_path, image, is_stored = self.overview.scan.path, self.image, self._displayed_stored is not None
        options = {
            "result": image.source,
            "rois": self.measurement_tabs.roi_layer.rois or None,
            "subtract_baseline": image.subtract_baseline,
        }

        def show_stored_result(stored_result: StoredResult) -> None:
            if self.image is image:
                self._displayed_stored = self._stored_results[stored_result.name] = stored_result
                self._update_sidebar()

        def submit_jobs(path: Path) -> None:
            if not is_stored:
                self._worker.submit_job(partial(store_result, scan_path, image.source), show_stored_result)
            self._services.write_output(path.name, partial(write_file, scan_path, path, overwrite=True, **options))

        image_name = get_image_name(image.source).replace(" ", "") if self.image_selector.isVisible() else ""
        save_name = "_".join(filter(None, (scan_path.stem, image_name))) + suffix
        self._services.select_path(f"Save the {description}", submit_jobs, f"*{suffix}", save_name=save_name)
