"""The setup page: the sample, the protocol, the preview and the readiness checks."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from tomoscope.acquisition.readiness import Readiness
from tomoscope.core.channels import EXCITATION, FLUORESCENCE
from tomoscope.core.errors import TomoscopeError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.protocol import FmtProtocol, Protocol
from tomoscope.core.sample import Sample
from tomoscope.gui.forms.protocol_form import ProtocolForm
from tomoscope.gui.forms.sample_form import SampleForm
from tomoscope.gui.pages.preview_panel import PreviewPanel
from tomoscope.gui.services import Services
from tomoscope.gui.text import format_error
from tomoscope.gui.theme import Severity
from tomoscope.gui.widgets.controls import create_button
from tomoscope.gui.widgets.file_dialogs import YAML_FILTER
from tomoscope.gui.widgets.labels import ElidedLabel, create_heading
from tomoscope.gui.widgets.layouts import (
    STRETCH,
    clear_layout,
    create_card,
    create_column,
    create_frame,
    create_row,
    create_scroll_area,
)
from tomoscope.gui.widgets.status import StatusEntry, StatusList
from tomoscope.rendering.formatting import format_byte_size, format_duration
from tomoscope.workflows.acquire.planning import load_protocol

_DEBOUNCE_MS = 250
_RECHECK_INTERVAL_MS = 1000
_PERSISTED_SAMPLE_FIELDS = ("study", "group", "probe", "dose", "operator")  # `animal` differs between sessions
_PASSED_CHECKS: list[StatusEntry] = [
    ("ok", "Devices respond."),
    ("ok", "The disk has room."),
    ("ok", "No calibration is due."),
]


def _create_form_card(title: str, content: QWidget, width: int, links: dict[str, Callable[[], object]]) -> QWidget:
    link_buttons = [create_button(text, on_click, "link") for text, on_click in links.items()]
    header = create_row(create_heading(title), STRETCH, *link_buttons, spacing=4)
    scroll_area = create_scroll_area(create_column(content, STRETCH))
    return create_card(header, scroll_area, expand=scroll_area, width=width)


class SetupPage(QWidget):
    scan_requested = Signal(object, object)  # the protocol and the sample
    library_requested = Signal()
    study_requested = Signal()

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._rig = services.rig
        self._profile: Profile | None = None
        self._is_ready = False

        self.sample_form = SampleForm()
        self.sample_form.identity_form.set_values(services.read_setting("sample", {}))
        self.protocol_form: ProtocolForm | None = None
        self._protocol_layout = create_column()
        self.preview_panel = PreviewPanel(services)
        self.summary_label = ElidedLabel("strong")
        self.check_list = StatusList()
        self.directory_label = ElidedLabel("muted", Qt.TextElideMode.ElideMiddle)
        self.injection_button = create_button(
            "Injected now", self._mark_injection, tooltip="Times the next scan from this moment"
        )
        self.reset_button = create_button("Back to the rig's defaults", partial(self.load_protocol, None), "link")
        self.start_button = create_button("Start scan", self._request_scan, "primary")
        self.start_button.setMinimumSize(150, 42)
        self._build_layout()

        self._check_timer = QTimer(self, singleShot=True)
        self._check_timer.timeout.connect(self.check_readiness)
        self.sample_form.changed.connect(self._schedule_check)
        self.preview_panel.exposure_selected.connect(self._apply_exposure)
        self._rig.connection_changed.connect(self._apply_profile)
        self._rig.status_polled.connect(self._update_controls)
        self._rig.worker.busy_changed.connect(self.check_readiness)
        services.scan_directory_changed.connect(self.check_readiness)

    def _build_layout(self) -> None:
        select_sample = partial(self._services.select_path, "Load a sample", self.load_sample, YAML_FILTER)
        select_protocol = partial(self._services.select_path, "Load a protocol", self.load_protocol, YAML_FILTER)
        sample_links: dict[str, Callable[[], object]] = {
            "Load…": select_sample,
            "From the study…": self.study_requested.emit,
        }
        sample_card = _create_form_card("Sample", self.sample_form, 262, sample_links)
        protocol_content = create_frame(
            create_column(self._protocol_layout, create_row(self.reset_button, STRETCH), spacing=4)
        )
        protocol_card = _create_form_card(
            "Protocol", protocol_content, 300, {"Load…": select_protocol, "Reuse…": self.library_requested.emit}
        )
        cards = create_row(sample_card, protocol_card, self.preview_panel, expand=self.preview_panel)

        checks = create_scroll_area(create_column(self.check_list, STRETCH))
        checks.setFixedHeight(60)
        change_button = create_button("Change…", self._services.select_scan_directory, "link")
        directory_row = create_row(self.directory_label, change_button, expand=self.directory_label)
        summary = create_frame(create_column(create_heading("This scan"), self.summary_label, directory_row, spacing=3))
        summary.setFixedWidth(380)
        footer = create_row(summary, checks, self.injection_button, self.start_button, expand=checks, spacing=16)
        self.setLayout(create_column(cards, create_card(footer), expand=cards))

    def load_protocol(self, source: Path | None) -> None:
        """Fill the form from a protocol file or a scan, or with the profile's defaults if `source` is None."""
        if self._profile and self.protocol_form:
            try:
                self.protocol_form.set_protocol(load_protocol(self._profile, source))
                if source:
                    self._services.show_message(f"Loaded the protocol from {source.name}.", "info")
            except TomoscopeError as error:
                self._services.show_message(format_error(error))

    def load_sample(self, path: Path) -> None:
        if self._profile:
            try:
                self.sample_form.load_sample(path, self._profile)
            except TomoscopeError as error:
                self._services.show_message(format_error(error))
            self.check_readiness()

    def _apply_exposure(self, protocol: FmtProtocol) -> None:
        if self.protocol_form:
            for channel in (EXCITATION, FLUORESCENCE):
                for name, value in getattr(protocol, channel):
                    self.protocol_form.settings_form.set_value(f"{channel}.{name}", value)

    def _apply_profile(self) -> None:
        profile = self._rig.profile
        if profile is not None and profile != self._profile:
            self._profile = profile
            clear_layout(self._protocol_layout)
            self.protocol_form = ProtocolForm(profile)
            with suppress(TomoscopeError):
                if saved_values := self._services.read_setting(f"protocols/{profile.name}", {}):
                    self.protocol_form.set_protocol(profile.protocol.parse(saved_values))
            self._protocol_layout.addWidget(self.protocol_form)
            self.protocol_form.changed.connect(self._schedule_check)
            self.protocol_form.settings_form.editing_finished.connect(self._schedule_check)
            self.sample_form.set_profile(profile)
        self.check_readiness()

    def showEvent(self, event: QShowEvent) -> None:
        self._check_timer.start(0)

    def _schedule_check(self) -> None:
        self._check_timer.start(_DEBOUNCE_MS)

    def _parse_forms(self) -> tuple[Protocol, Sample] | None:
        """Return the protocol and the sample. If either is invalid, show the error and return None."""
        if self.protocol_form is None:
            return None
        try:
            return self.protocol_form.parse_protocol(), self.sample_form.parse_sample()
        except TomoscopeError as error:
            self._disable_start("error", format_error(error))
            return None

    def _disable_start(self, severity: Severity, message: str) -> None:
        self._services.interactive_worker.cancel_jobs("readiness")
        self._is_ready = False
        self.summary_label.setText("Not ready")
        self.check_list.set_entries((severity, line) for line in message.splitlines())

    def check_readiness(self) -> None:
        if self._services.closing_event.is_set() or not self.isVisible():
            self._check_timer.stop()
            return
        self._check_timer.start(_RECHECK_INTERVAL_MS)
        directory = self._services.scan_directory
        self.directory_label.setText(f"Saved in {directory}")
        if self._rig.profile is None:
            self._disable_start("warning", "Choose an instrument's profile, at the top left.")
            return
        if (parsed_forms := self._parse_forms()) is None:
            self.preview_panel.set_protocol(None)
            return
        protocol, sample = parsed_forms
        session = self._rig.session
        if self._rig.connection_error:
            self._disable_start("error", self._rig.connection_error)
        elif session is None:
            self._disable_start("busy", "Connecting to the rig…")
        elif self._rig.worker.is_busy:
            self.check_list.set_entries([("busy", f"{session.status().activity or 'The rig is busy'}…")])
        else:
            is_editing = bool(self.protocol_form and self.protocol_form.settings_form.is_editing)
            self.preview_panel.set_protocol(protocol, is_editing=is_editing)
            self._services.interactive_worker.submit_job(
                lambda: session.readiness(protocol, directory, sample),
                partial(self._show_readiness, sample),
                partial(self._disable_start, "error"),
                key="readiness",
            )

    def _show_readiness(self, sample: Sample, readiness: Readiness) -> None:
        self._is_ready = readiness.ready
        disk_usage = f"{format_byte_size(readiness.bytes_needed)} of {format_byte_size(readiness.bytes_free)} free"
        summary = f"About {format_duration(readiness.duration_s)}  ·  {disk_usage}"
        self.summary_label.setText(summary if readiness.bytes_needed else "Not ready")
        entries: list[StatusEntry] = [("error", text) for text in readiness.faults]
        entries += [("warning", text) for text in readiness.warnings]
        if sample.study and not sample.animal:
            entries.append(("warning", "No animal is named. Type its name, or click its cell on the Study page."))
        if self._services.training_worker.is_busy:
            entries.append(("warning", "A network is training, which slows the live images."))
        self.check_list.set_entries(entries or _PASSED_CHECKS)

    def _mark_injection(self) -> None:
        if (session := self._rig.session) is None:
            return
        if session.injected_ago_s is None:
            session.mark_injected()
        else:
            message = "An injection is marked already, and the next scan is timed from it."
            self._services.show_message(message, "warning", ("Forget it", session.clear_injection_mark))

    def _update_controls(self) -> None:
        self.start_button.setEnabled(self._is_ready and self._rig.is_idle)
        self.injection_button.setEnabled(self._rig.is_idle)
        session = self._rig.session
        elapsed_s = session.injected_ago_s if session else None
        if elapsed_s is None:
            self.injection_button.setText("Injected now")
        else:
            self.injection_button.setText(f"Injected {format_duration(elapsed_s, whole_seconds=True)} ago")

    def _request_scan(self) -> None:
        if self._rig.is_idle and self._profile and (parsed_forms := self._parse_forms()):
            protocol, sample = parsed_forms
            self._services.write_setting("sample", {name: getattr(sample, name) for name in _PERSISTED_SAMPLE_FIELDS})
            self._services.write_setting(f"protocols/{self._profile.name}", protocol.model_dump(mode="json"))
            self.preview_panel.stop_preview()
            self.sample_form.clear_animal(sample)
            self.scan_requested.emit(protocol, sample)
