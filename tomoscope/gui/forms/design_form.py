"""The form for a scan's study design fields."""

from collections.abc import Mapping
from typing import Any

from PySide6.QtWidgets import QCheckBox

from tomoscope.core.errors import InputError
from tomoscope.core.parsing.quantities import is_dose
from tomoscope.core.sample import DESIGN_FIELDS, Sample
from tomoscope.gui.forms.model_form import ModelForm

DOSE_PLACEHOLDER = "such as 2 nmol"
DESIGN_PLACEHOLDERS = {"timepoint": "such as 24 h", "dose": DOSE_PLACEHOLDER, "injected_at": "YYYY-MM-DD hh:mm"}
_TITLES = {"baseline": "Baseline, before the injection", "timepoint": "Time point", "injected_at": "Injected"}


def validate_dose(dose: str | None) -> None:
    if dose and not is_dose(dose):
        raise InputError(f"The dose '{dose}' needs a number and a unit, such as 2 nmol or 0.5 mg/kg.")


class DesignForm(ModelForm):
    """A baseline has no time point, so that row is disabled and empty while the box is checked."""

    def __init__(self) -> None:
        titles = {name: _TITLES.get(name, "") for name in DESIGN_FIELDS}
        super().__init__(Sample, titles, DESIGN_PLACEHOLDERS, label_width=66)
        baseline_box = self.editors["baseline"]
        assert isinstance(baseline_box, QCheckBox)
        baseline_box.toggled.connect(self._update_timepoint_row)

    def set_value(self, name: str, value: Any) -> None:
        super().set_value(name, value)
        self._update_timepoint_row()

    def update_values(self, values: Mapping[str, Any]) -> None:
        """Set the rows in `values`, and leave the other rows unchanged."""
        for name, value in values.items():
            self.set_value(name, value)

    def _update_timepoint_row(self) -> None:
        is_baseline = self.get_value("baseline")
        self.editors["timepoint"].setEnabled(not is_baseline)
        if is_baseline:
            super().set_value("timepoint", None)
