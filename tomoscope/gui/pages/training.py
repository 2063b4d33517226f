"""The training page: fine-tunes a network for the rig, and plots its loss curves."""

import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PySide6.QtWidgets import QWidget

from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.gui.services import Services
from tomoscope.gui.theme import Severity
from tomoscope.gui.widgets.controls import ComboBox, ProgressBar, create_button, create_line_edit
from tomoscope.gui.widgets.labels import ElidedLabel, create_heading, create_label
from tomoscope.gui.widgets.layouts import STRETCH, create_card, create_row
from tomoscope.gui.widgets.plots import PlotGrid
from tomoscope.gui.widgets.status import StatusList
from tomoscope.rendering.formatting import format_duration
from tomoscope.storage.files import find_unused_path

if TYPE_CHECKING:
    from tomoscope.training.checkpoint import RunState
    from tomoscope.workflows.train import TrainingResult

_REDRAW_INTERVAL_S = 2.0
_MAX_PLOTS = 9
_VERDICT_SEVERITIES: dict[bool | None, Severity] = {True: "ok", False: "warning", None: "info"}  # by `is_better`


class _AdaptationJob(NamedTuple):
    title: str
    recipe: str
    description: str


_ADAPTATION_JOBS = {  # by modality
    "fmt": _AdaptationJob(
        "Adapt MAP-PGAN to this rig", "map-pgan", "It learns from simulations of the connected FMT rig."
    ),
    "pat": _AdaptationJob(
        "Adapt PA-GAN to your scans", "pa-gan-adapt", "It learns from your sparse and full-view scans, unpaired."
    ),
}


def _create_loss_plot(name: str, steps: list[float], values: list[float]) -> Plot:
    series = PlotSeries(name, np.array(steps), np.array(values), "line" if len(steps) > 9 else "points")
    return Plot(name.replace("_", " ").capitalize(), "Step", "", (series,))


class TrainingPage(QWidget):
    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._worker = services.training_worker
        self._stop_event = threading.Event()
        self._data_directory: Path | None = None
        self._last_redraw_time = 0.0
        self._plotted_row_count = 0

        self.job_selector = ComboBox()
        self.description_label = create_label(role="muted", wrap=True)
        self.minutes_edit = create_line_edit("Minutes", "15")
        select_directory = partial(services.select_path, select_directory=True)
        self.data_button = create_button(
            "Choose the scans…", lambda: select_directory("Scans to train on", self._set_data_directory)
        )
        self.resume_button = create_button(
            "Resume a run…", lambda: select_directory("The run to resume", self._resume_training)
        )
        self.start_button = create_button("Start training", self._start_training, "primary")
        self.stop_button = create_button("Stop training", self._stop_training)
        self.status_label = ElidedLabel("strong")
        self.verdict_list = StatusList()
        self.progress_bar = ProgressBar()
        self.plot_grid = PlotGrid("Loss curves appear here while a network trains.")
        self._build_layout()

        for signal in (self.job_selector.currentIndexChanged, self._worker.busy_changed):
            signal.connect(self._update_controls)
        services.rig.connection_changed.connect(self._update_job_list)
        self._update_job_list()

    def _build_layout(self) -> None:
        duration_row = create_row(
            create_label("Train for", "muted"),
            self.minutes_edit,
            create_label("minutes", "muted"),
            expand=self.minutes_edit,
        )
        hint = create_label(
            "To use the new weights, choose them under Results, on the Reconstruct tab.", "small", wrap=True
        )
        settings = create_heading("Train"), self.job_selector, self.description_label, self.data_button, duration_row
        buttons = self.resume_button, self.stop_button, self.start_button
        sidebar = create_card(*settings, STRETCH, hint, *buttons, width=280)
        plots = create_card(
            self.status_label, self.progress_bar, self.verdict_list, self.plot_grid, expand=self.plot_grid
        )
        self.setLayout(create_row(sidebar, plots, expand=plots))

    def _update_job_list(self) -> None:
        if not self._worker.is_busy:
            recipe_names = sorted(path.stem for path in get_bundled_directory("models").glob("*.yaml"))
            choices = {modality: job.title for modality, job in _ADAPTATION_JOBS.items()}
            choices |= {name: f"Recipe: {name}" for name in recipe_names}
            profile = self._services.rig.profile
            self.job_selector.set_choices(choices, profile.modality if profile else None)
        self._update_controls()

    def _set_data_directory(self, directory: Path) -> None:
        self._data_directory = directory
        self._update_controls()

    def _update_controls(self) -> None:
        is_busy = self._worker.is_busy
        job_name = self.job_selector.currentData()
        profile = self._services.rig.profile
        job = _ADAPTATION_JOBS.get(job_name)
        description = job.description if job else "It runs the shipped recipe unchanged."
        if job_name == "pat" and self._data_directory:
            description += f"\n\n{self._data_directory}"
        self.description_label.setText(description)
        self.data_button.setVisible(job_name == "pat")
        self.stop_button.setVisible(is_busy)
        self.progress_bar.setVisible(bool(self.status_label.text()))
        for widget in (self.job_selector, self.minutes_edit, self.data_button, self.resume_button):
            widget.setEnabled(not is_busy)
        has_inputs = {"fmt": profile is not None and profile.modality == "fmt", "pat": self._data_directory is not None}
        self.start_button.setEnabled(not is_busy and has_inputs.get(job_name, True))

    def _start_training(self) -> None:
        job_name = self.job_selector.currentData()
        profile = self._services.rig.profile
        recipe = _ADAPTATION_JOBS[job_name].recipe if job_name in _ADAPTATION_JOBS else job_name
        overrides: dict[str, Any] = {"minutes": self.minutes_edit.text().strip() or None}
        if job_name == "fmt" and profile:
            overrides |= {"start_from": "shipped", "profile": str(profile.source)}
        elif job_name == "pat":
            overrides |= {"start_from": "shipped", "data": [self._data_directory]}
        run_directory = find_unused_path(self._services.scan_directory / "training", recipe, "")
        self._submit_training(recipe, run_directory, **overrides)

    def _resume_training(self, run_directory: Path) -> None:
        self._submit_training(run_directory / "recipe.yaml", run_directory, resume=True)

    def _submit_training(self, recipe: str | Path, run_directory: Path, **options: Any) -> None:
        def run_training() -> TrainingResult | None:
            from tomoscope.workflows.train import train

            return train(
                recipe, run_directory, on_progress=self._post_progress, should_stop=self._is_stop_requested, **options
            )

        def show_error(message: str) -> None:
            self.status_label.setText("The training did not finish.")
            self._services.show_message(message)

        self._stop_event.clear()
        self._plotted_row_count = 0
        self.status_label.setText("Preparing the data…")
        self.progress_bar.set_fraction(0)
        self.plot_grid.set_plots(())
        self.verdict_list.set_entries(())
        self._worker.submit_job(run_training, self._show_outcome, show_error)

    def _stop_training(self) -> None:
        self._stop_event.set()
        self.status_label.setText("Validating and saving the weights…")

    def _is_stop_requested(self) -> bool:
        return self._stop_event.is_set() or self._services.closing_event.is_set()

    def _post_progress(self, state: RunState) -> None:
        """Forward `state` from the training thread to the event loop, at most once per `_REDRAW_INTERVAL_S`."""
        if time.monotonic() - self._last_redraw_time > _REDRAW_INTERVAL_S and not self._is_stop_requested():
            self._last_redraw_time = time.monotonic()
            self._worker.post_callback(self._show_progress, state)

    def _show_progress(self, state: RunState) -> None:
        from tomoscope.training.model_card import extract_loss_curves

        elapsed_text = format_duration(state.seconds, whole_seconds=True)
        self.status_label.setText(f"Step {state.steps:,}  ·  {elapsed_text}  ·  {state.progress:.0%}")
        self.progress_bar.set_fraction(state.progress)
        history_rows = list(state.history)
        if len(history_rows) != self._plotted_row_count:
            self._plotted_row_count = len(history_rows)
            loss_curves = list(extract_loss_curves(history_rows).items())[:_MAX_PLOTS]
            self.plot_grid.set_plots([_create_loss_plot(name, steps, values) for name, (steps, values) in loss_curves])

    def _show_outcome(self, outcome: TrainingResult | None) -> None:
        if outcome is not None:
            state = outcome.state
            self._show_progress(state)
            self.status_label.setText(f"{state.progress:.0%} done, in {state.steps:,} steps: {outcome.weights}")
            self.verdict_list.set_entries(
                [(_VERDICT_SEVERITIES[outcome.comparison.is_better], outcome.comparison.summary)]
            )
