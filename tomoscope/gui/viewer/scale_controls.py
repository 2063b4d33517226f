"""The controls of the colour scale: colour map, manual limits, contrast and anatomy."""

import math

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QCheckBox, QWidget

from tomoscope.core.errors import InputError
from tomoscope.core.result import Result
from tomoscope.gui.widgets.controls import ComboBox, Slider, create_line_edit
from tomoscope.gui.widgets.labels import create_label, set_tooltip
from tomoscope.gui.widgets.layouts import create_row
from tomoscope.rendering.colormaps import COLORMAP_NAMES, ColormapName, select_colormap
from tomoscope.rendering.levels import Levels, check_levels

_CONTRAST_STEPS_PER_DECADE = 75
_MAX_LIMIT = 1e30  # within the range of float32


class ScaleControls(QWidget):
    """The settings persist across images of the same quantity, so that scans can be compared on one scale."""

    changed = Signal()
    validation_failed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self._automatic_levels: Levels = (0.0, 1.0)
        self._manual_limits: list[float | None] = [None, None]
        self.colormap_selector = ComboBox()
        self.colormap_selector.setAccessibleName("Colour map")
        self.colormap_selector.set_choices({name: name.capitalize() for name in COLORMAP_NAMES})
        self.colormap_selector.setFixedWidth(84)
        self.limit_edits = [create_line_edit(name, width=76) for name in ("Lower limit", "Upper limit")]
        self.contrast_slider = Slider("Contrast")
        self.contrast_slider.setFixedWidth(70)
        self.anatomy_box = QCheckBox("Anatomy")
        self.anatomy_box.setChecked(True)
        set_tooltip(self.colormap_selector, "Colour map")
        set_tooltip(self.contrast_slider, "Contrast. It changes the automatic limits, and never a number")
        set_tooltip(self.anatomy_box, "Draw the signal over the silhouette, the CT or the photoacoustic image")
        for index, edit in enumerate(self.limit_edits):
            set_tooltip(edit, f"{edit.accessibleName()} of the colour scale. Leave it empty for automatic")
            edit.editingFinished.connect(lambda index=index: self._commit_limit(index))
        low_edit, high_edit = self.limit_edits
        limits = low_edit, create_label("to", "muted"), high_edit
        self.setLayout(create_row(self.anatomy_box, self.colormap_selector, *limits, self.contrast_slider, spacing=6))
        self.colormap_selector.currentIndexChanged.connect(self.changed)
        self.contrast_slider.valueChanged.connect(self.changed)
        self.anatomy_box.toggled.connect(self.changed)

    @property
    def colormap(self) -> ColormapName:
        name: ColormapName = self.colormap_selector.currentData()
        return name

    @property
    def is_automatic(self) -> bool:
        return self._manual_limits == [None, None] and self.contrast_slider.value() == 0

    def reset_controls(self, result: Result) -> None:
        """Restore the defaults for the quantity of `result`, without emitting `changed`."""
        self._manual_limits = [None, None]
        for edit in self.limit_edits:
            edit.clear()
        with QSignalBlocker(self.colormap_selector), QSignalBlocker(self.contrast_slider):
            self.colormap_selector.setCurrentIndex(self.colormap_selector.findData(select_colormap(result)))
            self.contrast_slider.setValue(0)
        self.contrast_slider.setVisible(result.quantity != "oxygen_saturation")

    def apply_contrast(self, levels: Levels) -> Levels:
        gain = 10 ** (-self.contrast_slider.value() / _CONTRAST_STEPS_PER_DECADE)
        return levels[0] * gain, levels[1] * gain

    def resolve_levels(self, automatic_levels: Levels) -> Levels:
        """Return the manual limits. An empty field defaults to `automatic_levels`, scaled by the contrast."""
        self._automatic_levels = automatic_low, automatic_high = self.apply_contrast(automatic_levels)
        for edit, value in zip(self.limit_edits, self._automatic_levels, strict=True):
            edit.setPlaceholderText(f"{value:.3g}")
        low, high = self._merge_limits(self._manual_limits)
        if low < high:
            return low, high
        level_range = automatic_high - automatic_low  # the automatic limit has crossed the manual limit
        return (low, low + level_range) if self._manual_limits[1] is None else (high - level_range, high)

    def _merge_limits(self, limits: list[float | None]) -> Levels:
        low, high = (
            automatic_limit if manual_limit is None else manual_limit
            for manual_limit, automatic_limit in zip(limits, self._automatic_levels, strict=True)
        )
        return low, high

    def _commit_limit(self, index: int) -> None:
        """Apply the manual limit at `index`. An invalid value is reported and reverted."""
        edit = self.limit_edits[index]
        limits = self._manual_limits.copy()
        try:
            limits[index] = _parse_limit(edit.text(), edit.accessibleName())
            low, high = limits
            if low is not None and high is not None:
                check_levels((low, high))
        except InputError as error:
            previous_limit = self._manual_limits[index]
            edit.setText("" if previous_limit is None else f"{previous_limit:g}")
            self.validation_failed.emit(str(error))
            return
        if limits != self._manual_limits:
            self._manual_limits = limits
            self.changed.emit()


def _parse_limit(text: str, name: str) -> float | None:
    if not text.strip():
        return None
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not abs(limit) < _MAX_LIMIT:
        raise InputError(f"{name} must be a finite number, not {text!r}.")
    return limit
