"""The daily QC page: the latest run's checks and their trends."""

from functools import partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from tomoscope.calibration.qc import QcRun, build_trend_plots
from tomoscope.gui import theme
from tomoscope.gui.pages.procedure_panel import ProcedurePanel
from tomoscope.gui.services import Services
from tomoscope.gui.widgets.controls import create_button
from tomoscope.gui.widgets.labels import create_heading, create_label
from tomoscope.gui.widgets.layouts import STRETCH, create_card, create_column, create_row
from tomoscope.gui.widgets.plots import PlotGrid
from tomoscope.gui.widgets.table import TextTable
from tomoscope.rendering.formatting import format_timestamp
from tomoscope.workflows.qc import load_qc_history, run_qc


class QcPage(QWidget):
    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._rig = services.rig
        self.procedure_panel = ProcedurePanel(services)
        self.verdict_label = create_label(role="title", wrap=True)
        self.date_label = create_label(role="muted")
        self.check_table = TextTable("No QC has been run on this rig yet.")
        self.plot_grid = PlotGrid("Each run adds a point here.")
        self.start_button = create_button("Run today's QC", self._start_qc, "primary")
        self._build_layout()
        self._rig.connection_changed.connect(self._load_history)
        self._rig.status_polled.connect(self._update_controls)

    def _build_layout(self) -> None:
        description_label = create_label(
            "Scans the QC phantom, and compares the rig with its state at calibration.", "muted", wrap=True
        )
        titles = create_column(create_label("Daily QC", "title"), description_label, spacing=3)
        header = create_card(create_row(titles, self.start_button, expand=titles), self.procedure_panel)
        latest_heading = create_row(create_heading("Latest run"), STRETCH, self.date_label)
        latest_run = create_card(
            latest_heading, self.verdict_label, self.check_table, expand=self.check_table, width=390
        )
        trends = create_card(create_heading("Trend"), self.plot_grid, expand=self.plot_grid)
        body = create_row(latest_run, trends, expand=trends)
        self.setLayout(create_column(header, body, expand=body))

    def showEvent(self, event: QShowEvent) -> None:
        self._load_history()

    def _update_controls(self) -> None:
        self.start_button.setVisible(not self.procedure_panel.is_running)
        self.start_button.setEnabled(self._rig.is_idle)

    def _start_qc(self) -> None:
        if self._rig.is_idle:
            self.procedure_panel.run_procedure("Daily QC", run_qc, lambda _: self._load_history())

    def _load_history(self) -> None:
        if self.isVisible() and (profile := self._rig.profile):
            self._services.interactive_worker.submit_job(
                partial(load_qc_history, profile), self._show_history, key="qc"
            )

    def _show_history(self, runs: list[QcRun]) -> None:
        latest_run = runs[-1] if runs else None
        self.verdict_label.setText(latest_run.verdict if latest_run else "")
        self.verdict_label.setStyleSheet(f"color: {theme.SUCCESS if latest_run and latest_run.passed else theme.ERROR}")
        self.date_label.setText(format_timestamp(latest_run.created) if latest_run else "")
        rows = []
        colors = []
        for check in latest_run.checks if latest_run else ():
            limits = f"{check.low:g} to {check.high:g}"
            rows.append((check.title, f"{check.value:g} {check.unit}", limits if check.passed else f"{limits}, failed"))
            colors.append(theme.SUCCESS if check.passed else theme.ERROR)
        self.check_table.set_rows(("Check", "Value", "Limits"), rows, colors)
        self.plot_grid.set_plots(build_trend_plots(runs))
