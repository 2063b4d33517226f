"""The calibration page: each routine's state, prompts and fit."""

from functools import partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from tomoscope.gui import theme
from tomoscope.gui.forms.model_form import ModelForm
from tomoscope.gui.pages.procedure_panel import ProcedurePanel
from tomoscope.gui.services import Services
from tomoscope.gui.theme import set_style_role
from tomoscope.gui.widgets.controls import create_button
from tomoscope.gui.widgets.labels import create_heading, create_label
from tomoscope.gui.widgets.layouts import STRETCH, clear_layout, create_card, create_column, create_row
from tomoscope.gui.widgets.plots import PlotGrid
from tomoscope.gui.widgets.status import StatusEntry, StatusList
from tomoscope.gui.widgets.table import TextTable
from tomoscope.storage.calibrations import CalibrationStatus, list_calibration_statuses
from tomoscope.workflows.calibrate import RoutineOutcome, run_routine, save
from tomoscope.workflows.calibrate.routines import Routine, select_routines

_STATE_COLORS = {
    "current": theme.SUCCESS,
    "built in": theme.SUCCESS,
    "stale": theme.WARNING,
    "mismatched": theme.ERROR,
    "missing": theme.DISABLED,
}


def _format_state(calibration: CalibrationStatus) -> str:
    if calibration.state == "current" and calibration.created:
        return f"{calibration.created.astimezone():%Y-%m-%d}"
    return calibration.state


class CalibrationPage(QWidget):
    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._rig = services.rig
        self.routines: list[Routine] = []
        self.outcome: RoutineOutcome | None = None
        self.input_form: ModelForm | None = None
        self._calibrations: dict[str, CalibrationStatus] = {}
        self._missing_prerequisites: list[str] = []

        self.routine_table = TextTable("Connect a rig to calibrate it.")
        self.title_label = create_label(role="title")
        self.purpose_label = create_label(role="muted", wrap=True)
        self.procedure_panel = ProcedurePanel(services)
        self.status_list = StatusList()
        self.plot_grid = PlotGrid("The fit appears here for review.")
        self._input_layout = create_row()
        self.start_button = create_button("Start", self._start_routine, "primary")
        self.save_button = create_button("Save and go on", self._save_calibration, "primary")
        self._build_layout()

        self.routine_table.row_selected.connect(self._show_selected_routine)
        self._rig.connection_changed.connect(self._update_routine_list)
        self._rig.status_polled.connect(self._update_controls)

    def _build_layout(self) -> None:
        titles = create_column(self.title_label, self.purpose_label, spacing=3)
        header = create_row(titles, self.start_button, self.save_button, expand=titles)
        inputs = create_row(self._input_layout, STRETCH)
        details = create_card(
            header, inputs, self.procedure_panel, self.status_list, self.plot_grid, expand=self.plot_grid
        )
        sidebar = create_card(create_heading("Calibration"), self.routine_table, expand=self.routine_table, width=340)
        self.setLayout(create_row(sidebar, details, expand=details))

    def showEvent(self, event: QShowEvent) -> None:
        if not self.procedure_panel.is_running and self.outcome is None:
            self._update_routine_list()

    def _update_routine_list(self) -> None:
        """List the routines with their states, and select the first one that is due."""
        self.routines = []
        self._calibrations = {}
        if session := self._rig.session:
            self.routines = select_routines(session.profile)
            self._calibrations = {
                status.name: status for status in list_calibration_statuses(session.profile, session.rig.identities)
            }
        calibrations = [self._calibrations[routine.name] for routine in self.routines]
        rows = [(routine.title, _format_state(self._calibrations[routine.name])) for routine in self.routines]
        colors = [_STATE_COLORS[calibration.state] for calibration in calibrations]
        self.routine_table.set_rows(("Routine", "State"), rows, colors)
        due_indices = (index for index, calibration in enumerate(calibrations) if calibration.problem)
        self.routine_table.selectRow(next(due_indices, max(self.routine_table.selected_row, 0)))
        self._show_selected_routine()

    @property
    def _selected_routine(self) -> Routine | None:
        index = self.routine_table.selected_row
        return self.routines[index] if index >= 0 else None

    def _show_selected_routine(self) -> None:
        routine = self._selected_routine
        self.outcome = None
        self.input_form = None
        self.title_label.setText(routine.title if routine else "")
        self.purpose_label.setText(routine.purpose if routine else "")
        self.plot_grid.set_plots(())
        clear_layout(self._input_layout)
        if routine is None:
            self.status_list.set_entries(())
            return
        if routine.inputs:
            self.input_form = ModelForm(routine.inputs, list(routine.inputs.model_fields))
            self.input_form.setFixedWidth(320)
            self._input_layout.addWidget(self.input_form)
        self._missing_prerequisites = [
            candidate.title
            for candidate in self.routines
            if candidate.name in routine.prerequisites and not self._calibrations[candidate.name].is_usable
        ]
        calibration = self._calibrations[routine.name]
        entries: list[StatusEntry] = []
        if calibration.problem:
            entries.append(("warning", f"This calibration {calibration.problem}."))
        else:
            entries.append(("ok", f"This calibration is {calibration.state}."))
        entries += [("warning", f"Do this first: {title}.") for title in self._missing_prerequisites]
        self.status_list.set_entries(entries)

    def _update_controls(self) -> None:
        if not self.isVisible():
            return
        is_accepted = self.outcome is not None and self.outcome.accepted
        is_running = self.procedure_panel.is_running
        self.routine_table.setEnabled(not is_running)
        set_style_role(self.start_button, "" if is_accepted else "primary")
        self.start_button.setText("Run again" if self.outcome else "Start")
        self.start_button.setVisible(not is_running and self._selected_routine is not None)
        self.start_button.setEnabled(self._rig.is_idle and not self._missing_prerequisites)
        self.save_button.setVisible(is_accepted)

    def _start_routine(self) -> None:
        routine = self._selected_routine
        if routine is None or not self._rig.is_idle:
            return
        inputs = self.input_form.get_values() if self.input_form else None
        self.outcome = None
        self.status_list.set_entries(())
        self.plot_grid.set_plots(())
        self.procedure_panel.run_procedure(
            "Calibrating",
            lambda session, operator: run_routine(session, routine.name, inputs, operator),
            self._show_outcome,
        )

    def _show_outcome(self, outcome: RoutineOutcome) -> None:
        self.outcome = outcome
        entries: list[StatusEntry] = [("ok" if outcome.accepted else "error", outcome.verdict)]
        entries += [("idle", line) for line in outcome.lines]
        self.status_list.set_entries(entries)
        self.plot_grid.set_plots(outcome.plots)

    def _save_calibration(self) -> None:
        if (session := self._rig.session) and (outcome := self.outcome):
            self.outcome = None
            self._services.interactive_worker.submit_job(
                partial(save, session, outcome), lambda _: self._update_routine_list()
            )
