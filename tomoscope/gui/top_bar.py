"""The bar that is always visible: the profile, device states, the light indicator and the Stop button."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QPushButton, QWidget

from tomoscope.acquisition.status import RigStatus
from tomoscope.core.errors import TomoscopeError
from tomoscope.core.instrument.profile import find_named_profiles
from tomoscope.gui import theme
from tomoscope.gui.services import Services
from tomoscope.gui.text import format_error
from tomoscope.gui.theme import Severity, set_style_role
from tomoscope.gui.widgets.controls import ComboBox, create_button
from tomoscope.gui.widgets.file_dialogs import YAML_FILTER
from tomoscope.gui.widgets.labels import ElidedLabel, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import STRETCH, clear_layout, create_column, create_row
from tomoscope.gui.widgets.status import StatusIcon
from tomoscope.workflows.acquire.planning import resolve_profile

_OPEN_FILE_CHOICE = "?"
_LIGHT_HOLD_S = 0.3  # the indicator stays on between consecutive exposures
_DEVICE_TITLES = {"wheel": "Filter", "backlight": "Back-light", "linear_stage": "Height"}


class IndicatorState(NamedTuple):
    severity: Severity
    text: str
    detail: str = ""


_INTERLOCK_STATES = {
    True: IndicatorState("ok", "closed"),
    False: IndicatorState("error", "OPEN", "Close the enclosure."),
    None: IndicatorState("idle", "unknown", "This rig does not report its interlock."),
}


class DeviceIndicator(QWidget):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.icon = StatusIcon()
        self.state_label = ElidedLabel()
        self._tooltip = ""
        self.setMinimumWidth(62)
        self.setMaximumWidth(128 if name == "stage" else 92)
        title = ElidedLabel("small")
        title.setText(_DEVICE_TITLES.get(name, name[0].upper() + name[1:]))
        labels = create_column(title, self.state_label, spacing=0)
        self.setLayout(create_row(self.icon, labels, expand=labels, spacing=4))

    def set_state(self, state: IndicatorState) -> None:
        self.icon.set_severity(state.severity)
        self.state_label.setText(state.text)
        tooltip = state.detail or state.text
        if tooltip != self._tooltip:
            self._tooltip = tooltip
            set_tooltip(self, tooltip)


def get_indicator_states(status: RigStatus) -> dict[str, IndicatorState]:
    """Return the state of each device, and of the cooling, the bath and the interlock."""
    states = {}
    for name, device in status.devices.items():
        detail = f"{device.identity}: {device.text}".lstrip(": ")
        if device.ok:
            states[name] = IndicatorState("busy" if device.light_on else "ok", device.text, detail)
        else:
            states[name] = IndicatorState("error", "Fault", detail)
    if status.cooled is not None and states["camera"].severity == "ok":
        temperature = f"{status.temperature_c:.0f} °C".replace("-", "−")
        detail = states["camera"].detail
        if status.cooled:
            states["camera"] = IndicatorState("ok", temperature, f"{detail}, stable")
            states["cooling"] = IndicatorState("ok", "stable")
        else:
            states["camera"] = IndicatorState("warning", temperature, detail)
            states["cooling"] = IndicatorState("warning", "cooling", detail)
    if "camera" not in states and status.temperature_c is not None:
        states["bath"] = IndicatorState("ok", f"{status.temperature_c:.1f} °C")
    states["interlock"] = _INTERLOCK_STATES[status.interlock_closed]
    return states


class TopBar(QFrame):
    def __init__(self, services: Services, on_stop: Callable[[], None]) -> None:
        super().__init__()
        set_style_role(self, "bar")
        self._services = services
        self._rig = services.rig
        self._profile_source: str | None = None
        self._light_hold_deadline = 0.0

        self.profile_selector = ComboBox()
        self.profile_selector.setFixedWidth(136)
        self.profile_selector.setAccessibleName("Profile")
        set_tooltip(self.profile_selector, "The instrument's profile")
        self.simulated_badge = create_label("SIMULATED RIG", "simulated")
        self.simulated_badge.setFixedHeight(22)
        self.connection_label = create_label(role="muted")
        self.indicators: dict[str, DeviceIndicator] = {}
        self._indicator_row = create_row(STRETCH, spacing=4)
        self.reconnect_button = create_button("Reconnect", lambda: self.connect_profile(self._profile_source))
        self.light_label = create_label("Light off", "light-off")
        self.light_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.light_label.setFixedSize(92, 34)
        # A plain QPushButton: unlike the other buttons, Stop must respond to both clicks of a double click.
        self.stop_button = set_style_role(QPushButton("■  Stop (Esc)"), "stop")
        self.stop_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        set_tooltip(self.stop_button, "Switches the light off and ends the scan. Stored frames are kept.")
        self._build_layout()

        self.stop_button.clicked.connect(lambda: on_stop())
        self.profile_selector.activated.connect(self._handle_profile_choice)
        self._rig.status_polled.connect(self._update_status)
        self._rig.connection_changed.connect(self._update_profile_list)
        self._update_profile_list()
        self._update_status()

    def _build_layout(self) -> None:
        logo = create_label()
        logo.setPixmap(theme.create_icon("logo", theme.ACCENT).pixmap(24))
        brand = create_row(logo, create_label("tomoscope", "title"), spacing=7)
        layout = create_row(brand, self.profile_selector, self.simulated_badge, self.connection_label, spacing=12)
        layout.addLayout(self._indicator_row, 1)
        layout.addLayout(create_row(self.reconnect_button, self.light_label, self.stop_button))
        layout.setContentsMargins(14, 8, 10, 8)
        self.setLayout(layout)

    def connect_profile(self, source: str | Path | None) -> None:
        """Load a profile and connect its rig. If loading fails, the current rig stays connected."""
        try:
            profile = resolve_profile(source)
        except TomoscopeError as error:
            self._services.show_message(format_error(error))
            return
        self._services.message_bar.clear_messages()
        self._rig.connect_rig(profile)
        self._services.write_setting("profile", self._profile_source)

    def _handle_profile_choice(self) -> None:
        selected_source = self.profile_selector.currentData()
        self._update_profile_list()
        if selected_source == _OPEN_FILE_CHOICE:
            self._services.select_path("Open a profile", self._connect_profile_if_idle, YAML_FILTER)
        elif selected_source and selected_source != self._profile_source:
            self.connect_profile(selected_source)

    def _connect_profile_if_idle(self, path: Path) -> None:
        if self._rig.worker.is_busy:
            message = "The rig is busy: change the profile when it has finished, or press Stop."
            self._services.show_message(message, "warning")
        else:
            self.connect_profile(path)

    def _update_profile_list(self) -> None:
        profile_paths = find_named_profiles()
        profile = self._rig.profile
        choices: dict[str | None, str] = {name: name for name in sorted(profile_paths)}
        if profile is None:
            choices = {None: "Choose a profile"} | choices
        else:
            matching_names = (name for name, path in profile_paths.items() if path.resolve() == profile.source)
            self._profile_source = next(matching_names, str(profile.source))
            choices.setdefault(self._profile_source, profile.name)
        self.profile_selector.set_choices(choices | {_OPEN_FILE_CHOICE: "Open a file…"}, self._profile_source)
        popup = self.profile_selector.view()
        popup.setMinimumWidth(popup.sizeHintForColumn(0) + 24)

    def _update_status(self) -> None:
        rig = self._rig
        states = get_indicator_states(rig.status) if rig.status and rig.session else {}
        self._update_indicators(states)
        self._update_light_label(rig.status)
        self.simulated_badge.setVisible(bool(rig.profile and rig.profile.simulated))
        self.connection_label.setText("Connecting…" if rig.is_connecting else "Not connected")
        self.connection_label.setVisible(rig.session is None)
        has_error = bool(rig.connection_error) or any(state.severity == "error" for state in states.values())
        self.reconnect_button.setVisible(has_error and not rig.worker.is_busy)
        self.profile_selector.setEnabled(not rig.worker.is_busy)

    def _update_indicators(self, states: dict[str, IndicatorState]) -> None:
        if list(states) != list(self.indicators):
            clear_layout(self._indicator_row)
            self.indicators = {name: DeviceIndicator(name) for name in states}
            for indicator in self.indicators.values():
                self._indicator_row.addWidget(indicator, indicator.maximumWidth())
            self._indicator_row.addStretch(1)
        for name, state in states.items():
            self.indicators[name].set_state(state)

    def _update_light_label(self, status: RigStatus | None) -> None:
        if status and status.light_on:
            self._light_hold_deadline = time.monotonic() + _LIGHT_HOLD_S
        if time.monotonic() < self._light_hold_deadline:
            set_style_role(self.light_label, "light-on").setText("LIGHT ON")
        else:
            set_style_role(self.light_label, "light-off").setText("Light off" if status else "No rig")
