"""The sample's identity, shape and optical properties."""

from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from tomoscope.core.instrument.profile import Profile
from tomoscope.core.sample import DESIGN_FIELDS, Sample
from tomoscope.gui.forms.design_form import DESIGN_PLACEHOLDERS, DesignForm, validate_dose
from tomoscope.gui.forms.model_form import ModelForm, format_field_value
from tomoscope.gui.widgets.controls import ComboBox, create_button
from tomoscope.gui.widgets.labels import create_heading
from tomoscope.gui.widgets.layouts import create_column, create_frame

_BODY_FIELDS = {
    "shape": "Shape",
    "diameter_mm": "Diameter",
    "height_mm": "Height",
    "mua_per_mm": "Absorption",
    "musp_per_mm": "Scattering",
}
_SHAPE_TITLES = {"cylinder": "Cylinder", "silhouettes": "From silhouettes", "volume": "From a volume"}
_ANIMAL_FIELDS = ("animal", "weight_g", "injected_at")
_SCAN_FIELDS = ("baseline", "timepoint", "notes")


class SampleForm(QWidget):
    """An empty row takes the value from the profile or the loaded sample file, and shows it as a placeholder."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._profile_sample = self._base_sample = Sample()
        self._previous_sample = self._previous_base_sample = Sample()
        self.same_animal_button = create_button("", self._restore_animal, "link")
        self.same_animal_button.setMinimumWidth(40)  # a long name must not widen the form
        self.same_animal_button.hide()
        self.identity_form = DesignForm()
        self.body_form = ModelForm(Sample, _BODY_FIELDS, choices={"shape": _SHAPE_TITLES}, label_width=66)
        self._body_section = create_frame(create_column(create_heading("Body"), self.body_form, spacing=8))
        self.setLayout(create_column(self.same_animal_button, self.identity_form, self._body_section, spacing=8))
        for form in (self.identity_form, self.body_form):
            form.changed.connect(self.changed)

    def set_profile(self, profile: Profile) -> None:
        self._body_section.setVisible(profile.modality == "fmt")
        self._profile_sample = self._previous_base_sample = profile.sample
        self._set_base_sample(profile.sample)

    def set_design(self, sample: Sample) -> None:
        """Fill the identity form from `sample`, except for the `operator` field."""
        self._unload_animal_file()
        self.identity_form.set_values(dict(sample) | {"operator": self.identity_form.get_value("operator")})
        self.same_animal_button.hide()
        self.changed.emit()

    def clear_animal(self, scanned_sample: Sample) -> None:
        """Clear the animal-specific and scan-specific fields, so that the next scan cannot inherit them."""
        self._previous_sample = scanned_sample
        self._previous_base_sample = self._base_sample
        self._unload_animal_file()
        self.identity_form.update_values(dict.fromkeys((*_ANIMAL_FIELDS, *_SCAN_FIELDS)))
        self.same_animal_button.setText(f"Scan {scanned_sample.animal} again".replace("&", "&&"))
        self.same_animal_button.setVisible(bool(scanned_sample.animal))

    def _unload_animal_file(self) -> None:
        """Restore the profile's sample if the loaded file sets `animal`, because its shape is animal-specific."""
        if self._base_sample.animal != self._profile_sample.animal:
            self._set_base_sample(self._profile_sample)

    def _restore_animal(self) -> None:
        if self._previous_base_sample != self._base_sample:
            self._set_base_sample(self._previous_base_sample)
        self.identity_form.update_values({name: getattr(self._previous_sample, name) for name in _ANIMAL_FIELDS})
        self.same_animal_button.hide()
        self.changed.emit()

    def load_sample(self, path: Path, profile: Profile) -> None:
        sample: Sample = Sample.load(path)
        self._set_base_sample(sample.merge_over(profile.sample))
        for name in sample.model_fields_set.intersection(DESIGN_FIELDS):
            self.identity_form.set_value(name, getattr(sample, name))

    def _set_base_sample(self, sample: Sample) -> None:
        self._base_sample = sample
        self.identity_form.set_placeholders(
            {
                name: format_field_value(getattr(sample, name)) or DESIGN_PLACEHOLDERS.get(name, "")
                for name in DESIGN_FIELDS
            }
        )
        self.body_form.set_values({})
        shape_selector = self.body_form.editors["shape"]
        assert isinstance(shape_selector, ComboBox)
        shapes = {shape: title for shape, title in _SHAPE_TITLES.items() if shape != "volume" or sample.volume}
        shape_selector.set_choices(shapes, sample.shape)

    def parse_sample(self) -> Sample:
        """Validate the rows and merge them over the base sample. Also updates the rows that depend on the shape."""
        values = self.identity_form.get_values() | self.body_form.get_values()
        validate_dose(values.get("dose"))
        for name in ("diameter_mm", "height_mm"):
            self.body_form.set_row_visible(name, values["shape"] == "cylinder")
        if values["shape"] == self._base_sample.shape:
            del values["shape"]
        overrides: Sample = Sample.parse(values, "Sample")
        sample = overrides.merge_over(self._base_sample)
        self.body_form.set_placeholders({name: format_field_value(getattr(sample, name)) for name in _BODY_FIELDS})
        return sample
