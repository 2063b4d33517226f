"""The sound-speed slider and the autofocus button."""

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QWidget

from tomoscope.gui.widgets.controls import Slider, create_button
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import create_row

_DEFAULT_MIN_SPEED_M_S = 1420
_DEFAULT_MAX_SPEED_M_S = 1600


class SoundSpeedControl(QWidget):
    speed_requested = Signal(object)  # a speed in m/s, or "auto"

    def __init__(self) -> None:
        super().__init__()
        self.slider = Slider("Sound speed")
        self.slider.setRange(_DEFAULT_MIN_SPEED_M_S, _DEFAULT_MAX_SPEED_M_S)
        self.slider.valueChanged.connect(self._request_speed)
        self.speed_label = create_label()
        self.speed_label.setFixedWidth(66)
        self.autofocus_button = create_button(
            "Autofocus", lambda: self._request_speed("auto"), tooltip="Finds the speed that gives the sharpest image"
        )
        title = create_label("Sound speed", "muted")
        self.setLayout(create_row(title, self.slider, self.speed_label, self.autofocus_button, expand=self.slider))

    def set_speed(self, speed_m_s: float | None) -> None:
        """Display `speed_m_s` without emitting a request, and extend the slider's range to include it."""
        if speed_m_s is None:
            return
        value = round(speed_m_s)
        with QSignalBlocker(self.slider):
            self.slider.setRange(min(_DEFAULT_MIN_SPEED_M_S, value), max(_DEFAULT_MAX_SPEED_M_S, value))
            self.slider.setValue(value)
        self.speed_label.setText(f"{value} m/s")

    def _request_speed(self, speed: int | str) -> None:
        self.speed_label.setText("Focusing…" if speed == "auto" else f"{speed} m/s")
        self.speed_requested.emit(speed)
