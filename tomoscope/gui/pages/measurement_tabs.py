"""The tabs beside a result: targets and organs, ROI statistics, time courses and the scan's details."""

import threading
import time
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QTabWidget

from tomoscope.analysis.kinetics import compute_kinetics
from tomoscope.analysis.rois import Roi, RoiStatistics
from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.gui.services import Services
from tomoscope.gui.viewer.measuring.amount_tables import AmountTables
from tomoscope.gui.viewer.measuring.roi_table import RoiTable
from tomoscope.gui.viewer.result_viewer import ResultViewer
from tomoscope.gui.viewer.roi_layer import RoiLayer
from tomoscope.gui.viewer.time_course_plot import TimeCoursePlot
from tomoscope.gui.widgets.labels import set_tooltip
from tomoscope.gui.widgets.table import TextTable
from tomoscope.rendering.result_text import build_kinetics_table
from tomoscope.workflows.acquire.monitor import DEFAULT_CURVE_ROIS
from tomoscope.workflows.browsing import ScanOverview
from tomoscope.workflows.rois import measure_series, sum_targets
from tomoscope.workflows.viewing.images import DisplayedImage

_MAX_TIME_POINTS = 100
_REDRAW_INTERVAL_S = 0.3
_MAX_VISIBLE_KINETICS_ROWS = 3


def _compute_kinetics_table(curves: dict[str, tuple[Array, Array]]) -> list[list[str]]:
    return build_kinetics_table(
        {name: compute_kinetics(times_s.tolist(), values.tolist()) for name, (times_s, values) in curves.items()}
    )


class MeasurementTabs(QTabWidget):
    """Every statistic is computed from the displayed image."""

    def __init__(self, services: Services, viewer: ResultViewer) -> None:
        super().__init__()
        self._services = services
        self._overview: ScanOverview | None = None
        self._image: DisplayedImage | None = None
        self._curve_template: Result | None = None  # supplies the options of every time point's reconstruction
        self._is_time_course_complete = False
        self._cancel_event = threading.Event()

        self.roi_layer = RoiLayer(viewer)
        self.add_roi_buttons = self.roi_layer.create_add_buttons()
        self.amount_tables = AmountTables(self.roi_layer, viewer)
        self.target_table = self.amount_tables.target_table
        self.roi_table = RoiTable(self.roi_layer, viewer)
        self.kinetics_table = TextTable()
        self.time_course_plot = TimeCoursePlot(self.kinetics_table)
        self.details_table = TextTable()
        set_tooltip(
            self.time_course_plot, f"Up to {_MAX_TIME_POINTS} time points of the image shown. A CSV export has all."
        )
        self.tabBar().setDrawBase(False)
        self.addTab(self.amount_tables, "Targets")
        self.addTab(self.roi_table, "ROIs")
        self.addTab(self.time_course_plot, "Curve")
        self.addTab(self.details_table, "Details")

        self.roi_layer.roi_selected.connect(self._show_roi_tab)
        self.roi_layer.rois_edited.connect(self._save_rois)
        self.currentChanged.connect(self._update_time_course)
        self.time_course_plot.statistic_selector.currentIndexChanged.connect(self._update_kinetics)
        self.roi_table.validation_failed.connect(services.show_message)
        services.rois_changed.connect(self._sync_rois)

    def set_scan(self, overview: ScanOverview) -> None:
        self.roi_table.commit_edits()  # pending edits belong to the previous scan
        self._overview = overview
        modality = overview.scan.header.modality
        has_targets = modality == "fmt"
        self.setTabVisible(self.indexOf(self.amount_tables), has_targets)
        self.setTabVisible(self.indexOf(self.time_course_plot), len(overview.times_s) > 1)
        self.setCurrentWidget(self.amount_tables if has_targets else self.roi_table)
        self.details_table.set_pairs(overview.details)
        self.roi_layer.outline_tool.select_tool("")
        self.roi_layer.set_rois(())
        self.time_course_plot.reset_plot(modality)
        self.set_image(None)

    def set_image(self, image: DisplayedImage | None, *, is_same_series: bool = False) -> None:
        """Call this after the viewer shows `image`. With `is_same_series`, only the time point has changed."""
        self._image = image
        self.amount_tables.update_tables()
        if not is_same_series:
            self._curve_template = image.source if image else None
            self._invalidate_time_course()
        self._measure_rois()

    def _show_roi_tab(self) -> None:
        if self.currentWidget() is not self.time_course_plot:
            self.setCurrentWidget(self.roi_table)

    def _save_rois(self) -> None:
        if self._overview and self._image:
            self._services.update_rois(self._overview.scan, self._image.source, self.roi_layer.rois)

    def _sync_rois(self, scan_path: Path, rois: tuple[Roi, ...]) -> None:
        if self._overview and self._overview.scan.path == scan_path:
            self.roi_layer.sync_rois(rois)
            self._invalidate_time_course()
            self._measure_rois()

    def _measure_rois(self) -> None:
        image, rois = self._image, self.roi_layer.rois

        def compute_statistics() -> list[RoiStatistics]:
            return image.quantification.measure_prepared(image.result, rois) if image else []

        self._services.interactive_worker.submit_job(
            compute_statistics, self.roi_table.set_statistics, key="rois", cancel_running=False
        )

    def _invalidate_time_course(self) -> None:
        self._is_time_course_complete = False
        self.time_course_plot.set_series({}, None)
        self._update_kinetics()
        self._update_time_course()

    def _update_time_course(self) -> None:
        """Cancel a running computation, and restart it only if the time course tab is the current one."""
        self._cancel_event.set()
        is_required = self.currentWidget() is self.time_course_plot and not self._is_time_course_complete
        if is_required and self._overview and self._image and self._curve_template:
            self._submit_time_course(self._overview, self._image, self._curve_template)

    def _submit_time_course(self, overview: ScanOverview, image: DisplayedImage, template: Result) -> None:
        rois = self.roi_layer.rois or DEFAULT_CURVE_ROIS[overview.scan.header.modality]
        has_autofluorescence = any(note.code == "includes_autofluorescence" for note in image.result.notes)
        plots_targets = has_autofluorescence and not self.roi_layer.rois
        self._cancel_event = cancel_event = threading.Event()
        series: dict[str, list[tuple[float, RoiStatistics]]] = {}

        def show_series(snapshot: dict[str, list[tuple[float, RoiStatistics]]]) -> None:
            if not cancel_event.is_set():
                self.time_course_plot.set_series(snapshot, 0 if overview.is_injected else None)

        def compute_series() -> None:
            last_redraw_time = 0.0
            for point in measure_series(image.quantification, template, rois, _MAX_TIME_POINTS):
                if cancel_event.is_set() or self._services.closing_event.is_set():
                    return
                for statistics in [sum_targets(point), *point.numbers] if plots_targets else point.numbers:
                    series.setdefault(statistics.roi, []).append((point.time_s, statistics))
                if time.monotonic() - last_redraw_time > _REDRAW_INTERVAL_S:
                    last_redraw_time = time.monotonic()
                    snapshot = {name: list(curve) for name, curve in series.items()}
                    self._services.batch_worker.post_callback(show_series, snapshot)

        def finish_series(_: None) -> None:
            if not cancel_event.is_set():
                self._is_time_course_complete = True
                show_series(series)
                self._update_kinetics()

        self._services.batch_worker.submit_job(compute_series, finish_series, key="time course")

    def _update_kinetics(self) -> None:
        def show_table(table: list[list[str]]) -> None:
            self.kinetics_table.set_rows(table[0], table[1:])
            self.kinetics_table.fit_height(_MAX_VISIBLE_KINETICS_ROWS)
            self.kinetics_table.setVisible(len(table) > 1)

        curves = self.time_course_plot.get_plotted_values() if self._is_time_course_complete else {}
        self._services.interactive_worker.submit_job(
            partial(_compute_kinetics_table, curves), show_table, key="kinetics"
        )
