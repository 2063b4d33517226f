"""The time slider of a series, with a play button."""

from collections.abc import Mapping

from PySide6.QtCore import QSignalBlocker, QTimer, Signal
from PySide6.QtGui import QHideEvent
from PySide6.QtWidgets import QWidget

from tomoscope.gui.widgets.controls import Slider, create_button
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import create_row

_PLAY_INTERVAL_MS = 200  # the minimum; playback waits for each image, so that none is skipped


class TimeControls(QWidget):
    frame_requested = Signal()
    playback_stopped = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._times_s: Mapping[int, float] = {}
        self._displayed_frame: int | None = None
        self.play_button = create_button("Play", self._toggle_playback)
        self.play_button.setCheckable(True)
        self.play_button.setFixedWidth(62)
        self.slider = Slider("Time point")
        self.time_label = create_label()
        self.time_label.setMinimumWidth(130)
        self._timer = QTimer(self, interval=_PLAY_INTERVAL_MS)
        self.setLayout(create_row(self.play_button, self.slider, self.time_label, expand=self.slider))
        self._timer.timeout.connect(self._advance_frame)
        self.slider.valueChanged.connect(self.frame_requested)
        self.slider.sliderPressed.connect(self.stop_playback)

    @property
    def selected_frame(self) -> int | None:
        return list(self._times_s)[self.slider.value()] if self._times_s else None

    @property
    def is_playing(self) -> bool:
        return self._timer.isActive()

    def set_times(self, times_s: Mapping[int, float]) -> None:
        """`times_s` maps each time point's index to its time in seconds."""
        self.stop_playback()
        self._times_s = times_s
        self.setVisible(len(times_s) > 1)
        with QSignalBlocker(self.slider):
            self.slider.setRange(0, max(len(times_s) - 1, 0))
            self.slider.setValue(0)

    def show_frame(self, frame: int, *, move_slider: bool) -> None:
        self._displayed_frame = frame
        if frame not in self._times_s:
            return
        index = list(self._times_s).index(frame)
        self.time_label.setText(f"{self._times_s[frame]:z.1f} s  ({index + 1} of {len(self._times_s)})")
        if move_slider:
            with QSignalBlocker(self.slider):
                self.slider.setValue(index)

    def stop_playback(self) -> None:
        was_playing = self.is_playing
        self._timer.stop()
        self.play_button.setChecked(False)
        self.play_button.setText("Play")
        if was_playing:
            self.playback_stopped.emit()

    def hideEvent(self, event: QHideEvent) -> None:
        self.stop_playback()

    def _toggle_playback(self) -> None:
        if self.is_playing:
            self.stop_playback()
        else:
            self.play_button.setText("Pause")
            self._timer.start()

    def _advance_frame(self) -> None:
        if not self.isEnabled():  # the window is closing, and waits for its workers
            self.stop_playback()
        elif self._displayed_frame == self.selected_frame:
            self.slider.setValue((self.slider.value() + 1) % len(self._times_s))
