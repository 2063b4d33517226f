"""The form for a study's plan: the animals and time points that are expected."""

from collections import defaultdict

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLineEdit, QWidget

from tomoscope.core.sample import BASELINE
from tomoscope.gui.forms.design_form import DOSE_PLACEHOLDER, validate_dose
from tomoscope.gui.forms.model_form import ModelForm
from tomoscope.gui.widgets.controls import create_button, create_line_edit
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import STRETCH, clear_layout, create_column, create_frame, create_row
from tomoscope.workflows.study.table import StudyPlan

_LABEL_WIDTH = 72
_MIN_GROUP_ROWS = 2


def _split_names(editor: QLineEdit) -> list[str]:
    return [name for token in editor.text().split(",") if (name := token.strip())]


class PlanEditor(QWidget):
    save_requested = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._plan: StudyPlan | None = None
        self.form = ModelForm(StudyPlan, ("study", "probe", "dose"), {"dose": DOSE_PLACEHOLDER}, None, _LABEL_WIDTH)
        self.timepoints_edit = create_line_edit("Time points", placeholder=f"{BASELINE}, 1 h, 24 h")
        self.group_rows: list[tuple[QLineEdit, QLineEdit]] = []  # the editors of a group's name and of its animals
        self._group_layout = create_column(spacing=4)
        self.add_group_button = create_button("+ Add a group", self._add_group_row, "link")
        self.save_button = create_button("Save the plan", self.save_requested.emit, "primary")

        labels = [create_label("Time points", "muted"), create_label("Group", "small")]
        for label in labels:
            label.setFixedWidth(_LABEL_WIDTH)
        self.setLayout(
            create_column(
                create_column(self.form, create_row(labels[0], self.timepoints_edit, spacing=6), spacing=4),
                create_row(labels[1], create_label("Animals, separated by commas", "small"), spacing=6),
                self._group_layout,
                create_row(self.add_group_button, STRETCH),
                self.save_button,
                STRETCH,
                spacing=8,
            )
        )

    def set_plan(self, plan: StudyPlan) -> None:
        """Show `plan`. Unsaved text is kept if the stored plan has not changed."""
        if plan == self._plan:
            return
        self._plan = plan
        self.form.set_values(dict(plan))
        self.timepoints_edit.setText(", ".join(plan.timepoints))
        clear_layout(self._group_layout)
        self.group_rows = []
        animals_by_group = defaultdict(list)
        for planned_animal in plan.animals:
            animals_by_group[planned_animal.group].append(planned_animal.animal)
        for group, animals in animals_by_group.items():
            self._add_group_row(group, ", ".join(animals))
        while len(self.group_rows) < _MIN_GROUP_ROWS:
            self._add_group_row()

    def parse_plan(self) -> StudyPlan:
        """Validate the rows. Each animal's `weight_g` is copied from the stored plan."""
        values = self.form.get_values()
        validate_dose(values.get("dose"))
        weights_g = (
            {planned_animal.animal: planned_animal.weight_g for planned_animal in self._plan.animals}
            if self._plan
            else {}
        )
        animals = [
            {"animal": animal, "group": group_edit.text().strip(), "weight_g": weights_g.get(animal)}
            for group_edit, animals_edit in self.group_rows
            for animal in dict.fromkeys(_split_names(animals_edit))
        ]
        return StudyPlan.parse(values | {"timepoints": _split_names(self.timepoints_edit), "animals": animals}, "Plan")

    def _add_group_row(self, group: str = "", animals: str = "") -> None:
        editors = create_line_edit("Group", group, width=_LABEL_WIDTH), create_line_edit("Animals", animals)
        for editor in editors:
            editor.setCursorPosition(0)
        self.group_rows.append(editors)
        self._group_layout.addWidget(create_frame(create_row(*editors, spacing=6)))
