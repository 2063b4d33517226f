"""The acquisition protocol and its schedule."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QHBoxLayout, QWidget

from tomoscope.analysis.unmixing import HAEMOGLOBIN_NAMES
from tomoscope.core.instrument.profile import FmtProfile, Profile
from tomoscope.core.protocol import Protocol
from tomoscope.gui.forms.choice_list import ChoiceList
from tomoscope.gui.forms.model_form import ModelForm, format_field_value
from tomoscope.gui.widgets.controls import create_button, create_line_edit
from tomoscope.gui.widgets.file_dialogs import open_file_dialog
from tomoscope.gui.widgets.labels import create_heading, create_label, set_tooltip
from tomoscope.gui.widgets.layouts import STRETCH, clear_layout, create_column, create_frame, create_row
from tomoscope.pat.spectra import BUILT_IN_NAMES

_PROTOCOL_FIELDS = {
    "fmt": {
        "projections": "Projections",
        "heights_mm": "Laser heights",
        "power_mw": "Laser power",
        "excitation.exposure_ms": "Excitation",
        "excitation.em_gain": "    EM gain",
        "fluorescence.exposure_ms": "Fluorescence",
        "fluorescence.em_gain": "    EM gain",
        "max_exposure_ms": "Longest auto",
        "darks": "Dark frames",
        "silhouettes": "Silhouettes",
        "wait_for_cooling": "Wait for the camera to cool",
    },
    "pat": {"projections": "Elements", "wavelengths_nm": "Wavelengths", "heights_mm": "Slices", "repeats": "Repeats"},
}
_TIMING_FIELDS = {"frames", "interval_s", "schedule"}
_SCHEDULE_COLUMN_WIDTHS = (66, 58, 78, 16)
_MIN_RANGE_LENGTH = 4  # fewer heights are shown as a list
_HEIGHTS_TOOLTIP = "A list, such as 10, 14, 18, or a range START:STOP:STEP, such as 10:30:2"


def format_heights(heights_mm: Sequence[float]) -> str:
    """Return evenly spaced heights as START:STOP:STEP, and any others as a list."""
    steps_mm = {round(next_mm - previous_mm, 9) for previous_mm, next_mm in pairwise(heights_mm)}
    if len(heights_mm) >= _MIN_RANGE_LENGTH and len(steps_mm) == 1:
        return ":".join(map(format_field_value, (heights_mm[0], heights_mm[-1], abs(steps_mm.pop()))))
    return format_field_value(heights_mm)


def _create_schedule_row(*cells: QWidget) -> QHBoxLayout:
    for cell, width in zip(cells, _SCHEDULE_COLUMN_WIDTHS, strict=False):
        cell.setFixedWidth(width)
    return create_row(*cells, STRETCH, spacing=6)


class _PhaseRow(QWidget):
    def __init__(self, phase: dict[str, Any]) -> None:
        super().__init__()
        self.frames_edit = create_line_edit("Time points", format_field_value(phase.get("frames")), "1")
        self.interval_edit = create_line_edit(
            "Interval", format_field_value(phase.get("interval_s") or None), "fastest"
        )
        self.injection_box = QCheckBox()
        self.injection_box.setChecked(bool(phase.get("after_injection")))
        self.injection_box.setAccessibleName("Injection first")
        set_tooltip(self.injection_box, "Wait for “Injected now”, and time the rest of the series from it")
        self.remove_button = create_button("✕", role="link", tooltip="Remove this phase")
        self.setLayout(
            _create_schedule_row(self.frames_edit, self.interval_edit, self.injection_box, self.remove_button)
        )

    def get_values(self) -> dict[str, Any]:
        return {
            "frames": self.frames_edit.text().strip() or 1,
            "interval_s": self.interval_edit.text().strip() or 0,
            "after_injection": self.injection_box.isChecked(),
        }


class ProtocolForm(QWidget):
    changed = Signal()

    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self._protocol_type: type[Protocol] = type(profile.protocol)
        fields = _PROTOCOL_FIELDS[profile.modality]
        placeholders = {name: "auto" for name in fields if "." in name} | {"silhouettes": "as needed"}
        if isinstance(profile, FmtProfile):
            placeholders["power_mw"] = format_field_value(profile.power_mw)
            placeholders["heights_mm"] = format_field_value(profile.geometry.source_height_mm)
            self._choice_field = "dyes"
            self.choice_list = ChoiceList(profile.dyes)
        else:
            placeholders |= {"projections": "all", "heights_mm": "list, or 10:30:2"}
            self._choice_field = "spectra"
            self.choice_list = ChoiceList(BUILT_IN_NAMES, HAEMOGLOBIN_NAMES)  # haemoglobin prevents cross-talk
        self._has_linear_stage = profile.linear_stage is not None
        self.choice_list.changed.connect(self.changed)
        self.spectrum_button = create_button("Add a file…", self._select_spectrum_file, "link", "A spectrum, as CSV")
        title = "Dyes" if self._choice_field == "dyes" else "Spectra to unmix"
        choice_header = create_row(create_heading(title), STRETCH, self.spectrum_button)
        self._choice_section = create_frame(create_column(choice_header, self.choice_list, spacing=4))
        self.spectrum_button.setVisible(self._choice_field == "spectra")
        self.settings_form = ModelForm(self._protocol_type, fields, placeholders)
        self.settings_form.changed.connect(self.changed)
        set_tooltip(self.settings_form.editors["heights_mm"], _HEIGHTS_TOOLTIP)
        self.phase_rows: list[_PhaseRow] = []
        self._phase_layout = create_column(spacing=4)
        self.add_phase_button = create_button(
            "+ Add a phase", self._add_phase, "link", "For a baseline, then dense and sparse time points"
        )

        header_labels = [create_label(text, "small") for text in ("Time points", "Every (s)", "Injection first")]
        phases = create_column(_create_schedule_row(*header_labels), self._phase_layout, spacing=4)
        schedule = create_column(
            create_heading("Series"), phases, create_row(self.add_phase_button, STRETCH), spacing=8
        )
        self.setLayout(create_column(self.settings_form, self._choice_section, schedule, spacing=14))
        self.set_protocol(profile.protocol)

    def set_protocol(self, protocol: Protocol) -> None:
        self._base_values = protocol.model_dump(exclude=_TIMING_FIELDS)
        silhouette_count = self._base_values.get("silhouettes") or None
        heights_text = format_heights(protocol.heights_mm)
        self.settings_form.set_values(self._base_values | {"silhouettes": silhouette_count, "heights_mm": heights_text})
        self.settings_form.set_row_visible("heights_mm", self._has_linear_stage or bool(heights_text))
        self.choice_list.set_selected(self._base_values[self._choice_field])
        self._choice_section.setVisible(bool(self.choice_list.boxes))
        self._set_phases([dict(phase) for phase in protocol.phases])

    def parse_protocol(self) -> Protocol:
        phases = [row.get_values() for row in self.phase_rows]
        timing: dict[str, Any] = {"schedule": phases}
        if len(phases) == 1 and not phases[0]["after_injection"]:
            timing = {name: phases[0][name] for name in ("frames", "interval_s")}
        values = self.settings_form.get_values(self._base_values)
        values[self._choice_field] = self.choice_list.get_selected()
        return self._protocol_type.parse(values | timing, "Protocol")

    def _select_spectrum_file(self) -> None:
        def add_spectrum(path: Path) -> None:
            self.choice_list.add_name(str(path))

        open_file_dialog(self, "Add a spectrum", add_spectrum, "CSV files (*.csv *.txt)")

    def _add_phase(self) -> None:
        self._set_phases([*(row.get_values() for row in self.phase_rows), {"frames": 10, "interval_s": 10}])

    def _remove_phase(self, removed_row: _PhaseRow) -> None:
        self._set_phases([row.get_values() for row in self.phase_rows if row is not removed_row])

    def _set_phases(self, phases: list[dict[str, Any]]) -> None:
        clear_layout(self._phase_layout)
        self.phase_rows = [_PhaseRow(phase) for phase in phases]
        for row in self.phase_rows:
            self._phase_layout.addWidget(row)
            row.remove_button.setVisible(len(phases) > 1)
            row.remove_button.clicked.connect(lambda _, row=row: self._remove_phase(row))
            for signal in (row.frames_edit.textEdited, row.interval_edit.textEdited, row.injection_box.toggled):
                signal.connect(self.changed)
        self.changed.emit()
