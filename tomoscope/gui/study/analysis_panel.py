"""The cohort's figures, tables and group comparison."""

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QCheckBox, QTabWidget, QWidget

from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.instrument.calibration import convert_to_picomoles
from tomoscope.gui.services import Services
from tomoscope.gui.study.output_views import CsvView, FigureView
from tomoscope.gui.study.outputs import StudyFiles, analyse_study
from tomoscope.gui.widgets.controls import ComboBox, ProgressBar, create_button
from tomoscope.gui.widgets.labels import create_heading, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import STRETCH, RatioSplitter, create_card, create_column, create_frame, create_row
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.study.table import StudyTable
from tomoscope.workflows.viewing.images import format_wavelength, list_images, resolve_spectra

_QUANTITY_TITLES = {
    None: "Automatic",
    "pmol": "Amount (pmol)",
    "percent_id": "% of injected dose",
    "percent_id_per_g": "% of injected dose per g",
    "target_to_background": "Target to background",
    "total": "Total",
    "mean": "Mean",
    "net_mean": "Net mean",
    "maximum": "Maximum",
    "volume": "Volume",
}
_TABLES = {  # by file name: the tab's title, and the text for an empty table
    "comparisons.csv": ("Comparison", "A comparison needs two groups, with two or more animals in each."),
    "groups.csv": ("Group means", ""),
    "kinetics.csv": ("Kinetics", "Kinetics need several time points after the injection."),
    "numbers.csv": ("Every scan", ""),
}


class AnalysisChoices(NamedTuple):
    components: tuple[str, ...] = ()  # dyes and unmixed images
    default_quantity: str | None = None


def load_analysis_choices(table: StudyTable) -> AnalysisChoices:
    """Inspect the last scan of each modality. A study whose probe is calibrated defaults to picomoles."""
    samples_by_modality = {
        design.modality: (design.path, row.sample)
        for row in table.rows
        for scans in row.cells.values()
        for design in scans
    }
    components: list[str] = []
    is_calibrated = False
    for path, sample in samples_by_modality.values():
        scan = StoredScan(path)
        wavelength_names = set(map(format_wavelength, scan.header.wavelengths_nm))
        with suppress(InputError):  # the protocol names a spectrum file that no longer exists
            components += [
                name for name in list_images(scan, resolve_spectra(scan, None)) if name not in wavelength_names
            ]
        is_calibrated = convert_to_picomoles(1.0, scan.header.calibration, sample.probe) is not None
    has_amounts = is_calibrated and list(samples_by_modality) == ["fmt"]
    return AnalysisChoices(tuple(components), "pmol" if has_amounts else None)


def _create_labelled_selector(title: str, selector: ComboBox) -> QWidget:
    selector.setAccessibleName(title)
    return create_frame(create_column(create_label(title, "muted"), selector, spacing=3))


class AnalysisPanel(QWidget):
    """The analysis runs whenever the panel is visible and its study or options have changed."""

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._table: StudyTable | None = None
        self._study_name: str | None = None
        self._default_quantity: str | None = None
        self._cancel_event = threading.Event()
        self._is_current = False  # whether the analysis of the current study and options has been submitted
        self.files: StudyFiles | None = None

        self.quantity_selector = ComboBox()
        self.quantity_selector.set_choices(_QUANTITY_TITLES)
        self.component_selector = ComboBox()
        self.control_selector = ComboBox()
        self.roi_selector = ComboBox()
        set_tooltip(self.roi_selector, "Open a scan to draw ROIs. They follow its animal through its other scans.")
        self.baseline_box = QCheckBox("Subtract each animal's baseline")
        self.baseline_box.setChecked(True)
        self.figure_selector = ComboBox()
        self.progress_bar = ProgressBar()
        self.figure_view = FigureView()
        self.table_tabs = QTabWidget()
        self.table_views = {name: CsvView(placeholder) for name, (_, placeholder) in _TABLES.items()}
        self.warning_view = CsvView("There are no warnings.")
        self.export_figure_button = create_button(
            "This figure (PNG)…", lambda: self._export_file(self.figure_selector.currentData())
        )
        self.export_table_button = create_button("This table (CSV)…", lambda: self._export_file(self._get_table_name()))
        self.export_report_button = create_button(
            "Write report", self._export_report, "primary", "Writes the report and every figure and table"
        )
        self._build_layout()

        for selector in (self.quantity_selector, self.component_selector, self.control_selector, self.roi_selector):
            selector.currentIndexChanged.connect(self._invalidate_analysis)
        self.baseline_box.toggled.connect(self._invalidate_analysis)
        self.figure_selector.currentIndexChanged.connect(self._show_figure)
        self.table_tabs.currentChanged.connect(self._update_buttons)
        self._show_files(None)

    def _build_layout(self) -> None:
        self.table_tabs.tabBar().setDrawBase(False)
        for name, (title, _) in _TABLES.items():
            self.table_tabs.addTab(self.table_views[name], title)
        self.table_tabs.addTab(self.warning_view, "Warnings")
        self._component_row = _create_labelled_selector("Image", self.component_selector)
        self._figure_row = _create_labelled_selector("Figure", self.figure_selector)
        sidebar = create_card(
            create_heading("Analysis"),
            _create_labelled_selector("Quantity", self.quantity_selector),
            self._component_row,
            _create_labelled_selector("Control group", self.control_selector),
            _create_labelled_selector("ROIs", self.roi_selector),
            self.baseline_box,
            self._figure_row,
            STRETCH,
            create_heading("Export"),
            self.export_figure_button,
            self.export_table_button,
            self.export_report_button,
            width=250,
        )
        figure_card = create_card(self.figure_view, self.progress_bar, expand=self.figure_view)
        body = RatioSplitter("study", Qt.Orientation.Vertical, figure_card, create_card(self.table_tabs), 0.64)
        self.setLayout(create_row(body, sidebar, expand=body))

    def clear_study(self) -> None:
        self._table = None
        self._invalidate_analysis()

    def set_study(self, table: StudyTable, study_name: str | None, options: AnalysisChoices) -> None:
        self._table, self._study_name = table, study_name
        self._default_quantity = options.default_quantity
        groups = filter(None, (row.sample.group for row in table.rows))
        roi_sources = {
            str(scan.path): f"Only those of {row.sample.animal or scan.path.stem}, {timepoint}"
            for row in table.rows
            for timepoint, scans in row.cells.items()
            for scan in scans
        }
        for selector, default_title, choices in (
            (self.component_selector, "Each scan's newest", {name: name for name in options.components}),
            (self.control_selector, "Automatic", {group: group for group in groups}),
            (self.roi_selector, "As drawn in the scans", roi_sources),
        ):
            selector.set_choices({None: default_title} | choices, selector.currentData())
        self._component_row.setVisible(bool(options.components))
        self._invalidate_analysis()

    def showEvent(self, event: QShowEvent) -> None:
        self._start_analysis()

    def _invalidate_analysis(self) -> None:
        self._cancel_event.set()
        self._services.batch_worker.cancel_jobs("study analysis")
        self._is_current = False
        self._show_files(None)
        self._start_analysis()

    def _start_analysis(self) -> None:
        if self._is_current or self._table is None or not self.isVisible():
            return
        if not any(scans for row in self._table.rows for scans in row.cells.values()):
            self._show_files(None, "The figure and the tables appear here when the study has scans.")
            return
        self._is_current = True
        self._cancel_event = cancel_event = threading.Event()
        worker = self._services.batch_worker

        def report_progress(completed_count: int, total_count: int) -> None:
            self._services.raise_if_closing()
            if cancel_event.is_set():
                raise ScanError("The analysis was replaced by a newer one.")
            worker.post_callback(self.progress_bar.set_fraction, completed_count / total_count)

        self.figure_view.set_image(None, "Measuring the scans…")
        self.progress_bar.set_fraction(0)
        self.progress_bar.show()
        job = partial(
            analyse_study,
            self._table.directory,
            study_name=self._study_name,
            quantity=self.quantity_selector.currentData() or self._default_quantity,
            component=self.component_selector.currentData(),
            control=self.control_selector.currentData(),
            rois=self.roi_selector.currentData(),
            subtract_baseline=self.baseline_box.isChecked(),
            progress=report_progress,
        )
        worker.submit_job(job, self._show_files, partial(self._show_files, None), key="study analysis")

    def _show_files(self, files: StudyFiles | None, placeholder: str = "") -> None:
        self.files = files
        self.progress_bar.hide()
        self.figure_view.set_image(None, placeholder)
        for name, view in self.table_views.items():
            view.set_table(files.tables.get(name) if files else None)
        self.warning_view.set_table(files.warnings if files else None)
        warning_count = len(self.warning_view.table.rows)
        warning_index = self.table_tabs.indexOf(self.warning_view)
        self.table_tabs.setTabText(warning_index, f"Warnings ({warning_count})" if warning_count else "Warnings")
        if files:
            titles = {name: Path(name).stem.replace("-", " ") for name in files.figures}
            self.figure_selector.set_choices(titles, self.figure_selector.currentData())
            self._show_figure()
        self._figure_row.setVisible(files is not None and len(files.figures) > 1)
        self._update_buttons()

    def _show_figure(self) -> None:
        if self.files:
            self.figure_view.set_image(self.files.figures.get(self.figure_selector.currentData()))

    def _get_table_name(self) -> str:
        """Return the file name of the current tab's table, or "" for the warnings."""
        return next((name for name, view in self.table_views.items() if view is self.table_tabs.currentWidget()), "")

    def _update_buttons(self) -> None:
        self.export_figure_button.setEnabled(self.figure_view.image is not None)
        self.export_table_button.setEnabled(self.files is not None and self._get_table_name() in self.files.tables)
        self.export_report_button.setEnabled(self.files is not None)

    def _export_file(self, name: str) -> None:
        files = self.files
        assert files is not None

        def write_file(output_path: Path) -> None:
            self._services.write_output(output_path.name, partial(files.write_file, name, output_path))

        self._services.select_path(f"Save {name}", write_file, f"*{Path(name).suffix}", save_name=name)

    def _export_report(self) -> None:
        assert self.files is not None
        assert self._table is not None
        self._services.write_output("the study report", partial(self.files.write_directory, self._table.directory))
