"""Operator prompts and progress for calibration and QC procedures."""

import threading
from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from tomoscope.acquisition.rig import Stopped
from tomoscope.gui.services import Services
from tomoscope.gui.widgets.controls import ProgressBar, create_button
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import create_column, create_row
from tomoscope.workflows.calibrate import Operator
from tomoscope.workflows.live import Session


class ProcedurePanel(QWidget):
    """Implements the `Operator` protocol, whose methods are called on the rig's thread. Hidden while idle."""

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._post_callback = services.rig.worker.post_callback
        self.is_running = False
        self._response_event = threading.Event()
        self._cancel_event = threading.Event()
        self.prompt_label = create_label(role="strong", wrap=True)
        self.progress_bar = ProgressBar()
        self.confirm_button = create_button("Done, go on", self._confirm_prompt, "primary")
        self.cancel_button = create_button("Cancel", services.rig.stop_operation)
        prompt_row = create_row(self.prompt_label, self.cancel_button, self.confirm_button, expand=self.prompt_label)
        self.setLayout(create_column(prompt_row, self.progress_bar))
        services.rig.stopped.connect(self._cancel_prompt)
        self.hide()

    def run_procedure[T](
        self, activity: str, procedure: Callable[[Session, Operator], T], on_success: Callable[[T], object]
    ) -> None:
        def end_procedure(error_message: str | None) -> None:
            self.is_running = False
            self.hide()
            if error_message:
                self._services.show_message(error_message)

        def handle_success(outcome: T) -> None:
            end_procedure(None)
            on_success(outcome)

        self.is_running = True
        self._cancel_event.clear()
        self._show_progress(0, f"{activity}…")
        self.show()
        self._services.rig.run_operation(
            activity, lambda session: procedure(session, self), handle_success, end_procedure
        )

    def ask(self, prompt: str) -> None:
        """Block until the operator confirms `prompt`. Raises if the procedure is stopped."""
        self._response_event.clear()
        if not self._cancel_event.is_set():
            self._post_callback(self._show_text, prompt, True)
            self._response_event.wait()
        if self._cancel_event.is_set():
            raise Stopped

    def progress(self, fraction: float, text: str) -> None:
        self._post_callback(self._show_progress, fraction, text)

    def _show_progress(self, fraction: float, text: str) -> None:
        self._show_text(text, needs_confirmation=False)
        self.progress_bar.set_fraction(fraction)

    def _show_text(self, text: str, needs_confirmation: bool) -> None:
        self.prompt_label.setText(text)
        self.confirm_button.setVisible(needs_confirmation)

    def _confirm_prompt(self) -> None:
        self._show_text("Measuring…", needs_confirmation=False)
        self._response_event.set()

    def _cancel_prompt(self) -> None:
        self._cancel_event.set()
        self._response_event.set()
