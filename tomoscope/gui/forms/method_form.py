"""The reconstruction method and its options."""

from typing import Any

from tomoscope.core.channels import SINOGRAM
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.gui.forms.model_form import ModelForm
from tomoscope.reconstruction import import_modality_module
from tomoscope.reconstruction.registry import list_methods
from tomoscope.storage.slices import is_stack
from tomoscope.workflows.reconstruct import derive_frame_options

_OPTION_TITLES = {
    "fmt": {
        "projections": "Projections",
        "attenuation": "Attenuation",
        "yield_per_mm": "Known yield",
        "sample": "Sample file",
    },
    "pat": {
        "projections": "Elements",
        "height_mm": "One slice",
        "sound_speed_m_s": "Sound speed",
        "body_sound_speed_m_s": "In the body",
        "field_mm": "Field",
        "pixels": "Pixels",
        "band_mhz": "Band",
        "signal": "Signal",
        "gating": "Gate the repeats by breathing",
    },
}
_PLACEHOLDERS = {
    "projections": "all",
    "height_mm": "the whole stack",
    "yield_per_mm": "not known",
    "sample": "the scan's",
    "weights": "shipped",
    "sound_speed_m_s": "automatic",
    "body_sound_speed_m_s": "same, or auto",
}


class MethodForm(ModelForm):
    """A form that is initialised with the options that reproduce the displayed result."""

    def __init__(self, scan: Scan) -> None:
        header = scan.header
        fields = {"method": "Method", **_OPTION_TITLES[header.modality], "weights": "Weights"}
        choices: dict[str, dict[Any, str]] = {
            "method": {None: "Default"} | {method.name: method.title for method in list_methods(header.modality)},
            "attenuation": {"sample": "As stated", "measured": "Measured"},
        }
        super().__init__(
            import_modality_module(header.modality).OPTIONS, fields, _PLACEHOLDERS, choices, label_width=80
        )
        self._scan = scan
        self._hidden_options: dict[str, Any] = {}  # the displayed result's options that no row shows
        if header.modality == "pat":
            self.set_row_visible("height_mm", is_stack(scan))
            self.set_row_visible("gating", any(record.repeat for record in scan.records(SINOGRAM)))

    def load_result_options(self, result: Result) -> None:
        options = derive_frame_options(self._scan, result, result.frame)
        # `sample` is stored as fields, whereas its row takes a path.
        self._hidden_options = {
            name: value for name, value in options.items() if name == "sample" or name not in self.editors
        }
        # The sound speed is shown as requested: a resolved one would apply to other time points without validation.
        self.set_values(
            {"gating": True} | options | {"sample": None, "sound_speed_m_s": result.request.get("sound_speed_m_s")}
        )

    def get_options(self) -> dict[str, Any]:
        options = self._hidden_options | self.get_values()
        if options.get("gating"):
            del options["gating"]  # the default; passing it would make the request differ from the CLI's
        return options
