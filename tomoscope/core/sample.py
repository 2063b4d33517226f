"""The description of the imaged animal or phantom."""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.record import Record, read_yaml
from tomoscope.core.volume import Absorption, Scattering, Volume

_PHANTOM_MUA_PER_MM, _MOUSE_MUA_PER_MM = 0.002, 0.03
DEFAULT_SILHOUETTE_COUNT = 15  # odd, because opposite views have the same outline
BASELINE = "baseline"  # the time point of a scan before injection
# The fields that describe the experiment rather than the body, and that can be corrected after the scan.
DESIGN_FIELDS = (
    *("study", "animal", "group", "baseline", "timepoint", "weight_g"),
    *("probe", "dose", "injected_at", "operator", "notes"),
)


def _get_default_absorption(fields: dict[str, Any]) -> float:
    return _PHANTOM_MUA_PER_MM if fields.get("shape", "cylinder") == "cylinder" else _MOUSE_MUA_PER_MM


class DyeOptics(Record):
    """The body's optics at one dye's wavelength."""

    mua_per_mm: Absorption
    musp_per_mm: Scattering


class Sample(Record):
    """Identity, shape and optics; PAT uses the identity alone.

    The defaults are the MAP-PGAN paper's cylinder, and for any other shape the optics of its mouse.
    """

    study: str = ""
    animal: str = ""
    group: str = ""
    baseline: bool = Field(False, description="The scan precedes the injection, and is subtracted from the others")
    timepoint: str = Field("", max_length=80, description="The time since injection, such as 24 h, or any other label")
    weight_g: float | None = Field(None, gt=0, le=5000, description="The animal's weight")
    probe: str = ""
    dose: str = Field("", description="With its unit, such as 2 nmol or 80 nmol/kg")
    injected_at: datetime | None = Field(None, description="The date and time of injection; local without an offset")
    operator: str = ""
    notes: str = ""

    shape: Literal["cylinder", "silhouettes", "volume"] = "cylinder"
    diameter_mm: float = Field(30.0, ge=5, le=80, description="Of a cylinder")
    height_mm: float = Field(15.0, ge=4, le=300, description="Of a cylinder")
    volume: Volume | None = None
    mua_per_mm: Absorption = Field(default_factory=_get_default_absorption)
    musp_per_mm: Scattering = 1.0
    refractive_index: float = Field(1.37, ge=1, le=1.7)
    dye_optics: dict[str, DyeOptics] = Field({}, description="By dye; the other dyes have the sample's optics")

    @model_validator(mode="before")
    @classmethod
    def _infer_shape(cls, fields: Any) -> Any:
        """Infer `shape` from a volume or a cylinder's size. `volume` may be a bare path."""
        if not isinstance(fields, dict):
            return fields
        if volume := fields.get("volume"):
            volume = {"file": volume} if isinstance(volume, str | Path) else volume
            return {"shape": "volume"} | fields | {"volume": volume}
        return {"shape": "cylinder"} | fields if fields.keys() & {"diameter_mm", "height_mm"} else fields

    @field_validator("injected_at", mode="before")
    @classmethod
    def _reject_number_as_time(cls, injected_at: Any) -> Any:
        """Pydantic would read a bare number as a Unix time."""
        if injected_at and not isinstance(injected_at, datetime) and ":" not in str(injected_at):
            raise ValueError("give a date and a time, such as 2027-03-01 09:30")
        return injected_at or None

    @field_validator("injected_at")
    @classmethod
    def _attach_time_zone(cls, injected_at: datetime | None) -> datetime | None:
        return injected_at.astimezone() if injected_at and injected_at.tzinfo is None else injected_at

    @model_validator(mode="after")
    def _validate_timepoint(self) -> Self:
        if self.baseline and self.timepoint.strip().casefold() not in ("", BASELINE):
            raise ValueError(f"a scan is either a baseline or at timepoint {self.timepoint!r}, not both")
        return self

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if self.shape == "volume" and self.volume is None:
            raise ValueError("'shape: volume' needs a line 'volume:' that names a NIfTI file")
        if self.shape != "volume" and self.volume is not None:
            raise ValueError(f"give either 'shape: {self.shape}' or a volume")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a sample file. A relative volume path is resolved against the file's directory."""
        fields = read_yaml(path)
        volume = fields.get("volume")
        section, key = (volume, "file") if isinstance(volume, dict) else (fields, "volume")
        if isinstance(section.get(key), str):
            section[key] = str(Path(path).parent / expand_user_path(section[key]))
        return cls.parse(fields, str(path))

    @property
    def is_baseline(self) -> bool:
        return self.baseline or self.timepoint.strip().casefold() == BASELINE

    @property
    def uses_silhouettes(self) -> bool:
        """Whether silhouettes determine the surface, or the position of the volume."""
        return self.shape == "silhouettes" or (self.volume is not None and not self.volume.has_placement)

    def merge_over(self, base: Self) -> Self:
        """Merge the explicitly set fields of this sample over those of `base`."""
        overrides = {name: getattr(self, name) for name in self.model_fields_set}
        inherited_fields = {name: getattr(base, name) for name in base.model_fields_set}
        if self.baseline or self.timepoint:  # each of the two replaces the other
            inherited_fields |= {"baseline": False, "timepoint": ""}
        if "shape" in overrides:
            inherited_fields["volume"] = None
            if (self.shape == "cylinder") != (base.shape == "cylinder"):
                inherited_fields.pop("mua_per_mm", None)  # a phantom's absorption does not apply to an animal
        return self.parse(inherited_fields | overrides)
