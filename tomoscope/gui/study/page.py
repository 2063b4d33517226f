"""The study page: the table of acquired and missing scans, and the cohort's analysis."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QStackedWidget, QTabWidget, QWidget

from tomoscope.core.errors import TomoscopeError
from tomoscope.gui.services import Services
from tomoscope.gui.study.analysis_panel import AnalysisChoices, AnalysisPanel, load_analysis_choices
from tomoscope.gui.study.grid import StudyCell, StudyGrid
from tomoscope.gui.study.plan_editor import PlanEditor
from tomoscope.gui.study.scan_editor import ScanEditor
from tomoscope.gui.text import format_error
from tomoscope.gui.widgets.controls import ComboBox, ToggleGroup, create_button
from tomoscope.gui.widgets.labels import ElidedLabel, create_label
from tomoscope.gui.widgets.layouts import create_card, create_column, create_frame, create_row, create_scroll_area
from tomoscope.gui.widgets.status import StatusEntry, StatusList
from tomoscope.rendering.formatting import format_count
from tomoscope.workflows.study.table import StudyPlan, StudyTable, load_study_table, save_study_plan

SCANS_VIEW, ANALYSIS_VIEW = "Scans", "Analysis"
_MAX_WARNINGS = 3


class _LoadedStudy(NamedTuple):
    table: StudyTable
    study_names: list[str]  # of the whole directory
    analysis_choices: AnalysisChoices


def _load_study(directory: Path, study_name: str | None) -> _LoadedStudy:
    """Load the study table, which is empty if `directory` is missing. An unknown `study_name` selects all scans."""
    if not directory.is_dir():
        return _LoadedStudy(StudyTable(directory, StudyPlan(), (), (), {}), [], AnalysisChoices())
    table = load_study_table(directory)
    study_names = sorted({row.sample.study.strip() for row in table.rows} - {""})
    if study_name in study_names:
        table = load_study_table(directory, study_name)
    return _LoadedStudy(table, study_names, load_analysis_choices(table))


def _format_summary(table: StudyTable) -> str:
    scan_count = sum(len(scans) for row in table.rows for scans in row.cells.values())
    missing_count = sum(len(row.missing_timepoints) for row in table.rows)
    summary_parts = [
        format_count(len(table.rows), "animal"),
        format_count(scan_count, "scan"),
        f"{missing_count} missing",
    ]
    return "  ·  ".join([*summary_parts, str(table.directory)])


def _list_warnings(table: StudyTable) -> list[StatusEntry]:
    row_counts = Counter((row.sample.study, row.sample.animal) for row in table.rows if row.sample.animal)
    entries: list[StatusEntry] = [("error", message) for message in table.errors.values()]
    entries += [
        ("warning", f"{animal} is in {count} groups, so it counts as {count} animals. Correct the group if it is one.")
        for (_, animal), count in row_counts.items()
        if count > 1
    ]
    if (hidden_count := len(entries) - _MAX_WARNINGS) > 0:
        entries[_MAX_WARNINGS:] = [("warning", f"And {hidden_count} more.")]
    return entries


class StudyPage(QWidget):
    setup_requested = Signal(object)  # the Sample of the scan to take
    open_requested = Signal(Path)
    scan_edited = Signal()

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self.table: StudyTable | None = None

        self.title_label = ElidedLabel("title")
        self.summary_label = ElidedLabel("muted", Qt.TextElideMode.ElideMiddle)
        self.study_selector = ComboBox()
        self.study_selector.setAccessibleName("Study")
        self.study_selector.setFixedWidth(170)
        self.view_selector = ToggleGroup(SCANS_VIEW, ANALYSIS_VIEW)
        self.grid = StudyGrid()
        self.hint_label = create_label(role="muted", wrap=True)
        self.warning_list = StatusList()
        self.scan_editor = ScanEditor(services)
        self.plan_editor = PlanEditor()
        self.sidebar = QTabWidget()
        self.analysis_panel = AnalysisPanel(services)
        self._views = QStackedWidget()
        self._build_layout()

        self.view_selector.selection_changed.connect(lambda name: self._views.setCurrentIndex(name == ANALYSIS_VIEW))
        self.study_selector.currentIndexChanged.connect(self.reload_study)
        self.grid.selection_changed.connect(self._show_selected_cell)
        self.grid.open_requested.connect(self.scan_editor.open_button.click)
        self.grid.setup_requested.connect(self._request_setup)
        self.scan_editor.setup_requested.connect(self._request_setup)
        self.scan_editor.open_requested.connect(self.open_requested)
        self.scan_editor.scan_edited.connect(self.scan_edited)
        self.scan_editor.scan_edited.connect(self.reload_study)
        self.plan_editor.save_requested.connect(self._save_plan)
        services.scan_directory_changed.connect(self.reload_study)

    def _build_layout(self) -> None:
        titles = create_column(self.title_label, self.summary_label, spacing=1)
        directory_button = create_button(
            "Directory…", self._services.select_scan_directory, tooltip="A study is a directory of scans"
        )
        header = create_row(titles, self.study_selector, self.view_selector, directory_button, expand=titles)
        self.sidebar.tabBar().setDrawBase(False)
        self.sidebar.addTab(create_scroll_area(create_column(self.plan_editor)), "Plan")
        self.sidebar.addTab(self.scan_editor, "Selected scan")
        grid_card = create_card(self.hint_label, self.grid, self.warning_list, expand=self.grid)
        self._views.addWidget(
            create_frame(create_row(grid_card, create_card(self.sidebar, width=320), expand=grid_card))
        )
        self._views.addWidget(self.analysis_panel)
        self.setLayout(create_column(header, self._views, expand=self._views, spacing=8))
        self.study_selector.hide()
        self._show_selected_cell()

    def showEvent(self, event: QShowEvent) -> None:
        self.reload_study()

    def show_view(self, name: str) -> None:
        self.view_selector.buttons[name].click()

    def reload_study(self) -> None:
        """Read the directory again. The analysis is discarded, because any scan, result or ROI may have changed."""
        self.analysis_panel.clear_study()
        if self.isVisible():
            load_study = partial(_load_study, self._services.scan_directory, self.study_selector.currentData())
            self._services.interactive_worker.submit_job(load_study, self._show_study, key="study")

    def _show_study(self, study: _LoadedStudy) -> None:
        table = self.table = study.table
        choices = {None: "All studies"} | {name: name for name in study.study_names}
        self.study_selector.set_choices(choices, self.study_selector.currentData())
        study_name = self.study_selector.currentData()
        self.study_selector.setVisible(len(study.study_names) > 1)
        single_study_name = study.study_names[0] if len(study.study_names) == 1 else ""
        self.title_label.setText(study_name or table.plan.study or single_study_name or "Study")
        self.summary_label.setText(_format_summary(table))
        self.hint_label.setText(
            "Click a missing scan to set it up. Select a stored one to open, correct or exclude it."
            if table.rows and table.timepoints
            else "Enter the time points and each group's animals under Plan. Every scan to take then has a cell here."
        )
        self.warning_list.set_entries(_list_warnings(table))
        self.plan_editor.set_plan(table.plan)
        current_tab = self.sidebar.currentIndex()
        self.grid.set_table(table, self.scan_editor.design.path if self.scan_editor.design else None)
        self._show_selected_cell()
        if self.sidebar.isTabEnabled(current_tab):
            self.sidebar.setCurrentIndex(current_tab)
        self.analysis_panel.set_study(table, study_name, study.analysis_choices)

    def _show_selected_cell(self) -> None:
        self.scan_editor.set_cell(self.grid.selected_cell)
        design = self.scan_editor.design
        editor_index = self.sidebar.indexOf(self.scan_editor)
        self.sidebar.setTabEnabled(editor_index, design is not None)
        self.sidebar.setCurrentIndex(editor_index if design else 0)

    def _request_setup(self, cell: StudyCell) -> None:
        self.setup_requested.emit(cell.animal.build_sample(cell.timepoint))

    def _save_plan(self) -> None:
        try:
            plan = self.plan_editor.parse_plan()
        except TomoscopeError as error:
            self._services.show_message(format_error(error))
            return
        save_plan = partial(save_study_plan, self._services.scan_directory, plan)
        self._services.interactive_worker.submit_job(save_plan, lambda _: self.reload_study())
