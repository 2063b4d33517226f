"""One instrument: its devices, geometry and limits."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from tomoscope.core.channels import EXCITATION, FLUORESCENCE, SILHOUETTE
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.devices import (
    AnyLight,
    AnyLinearStage,
    AnyRing,
    AnyStage,
    AnyWheel,
    CameraSettings,
    MicroManagerSettings,
    ReplaySettings,
    SerialControllerSettings,
)
from tomoscope.core.instrument.geometry import ArrayGeometry, CameraGeometry
from tomoscope.core.instrument.simulation import FmtRigSimulation, PatRigSimulation
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.core.paths.home import expand_user_path, get_home_directory
from tomoscope.core.protocol import FmtProtocol, PatProtocol
from tomoscope.core.record import Record, read_yaml
from tomoscope.core.sample import Sample

DEFAULT_PROFILE = "sim-fmt"
_PATH_KEYS = ("config", "adapter_folder", "recording", "positions_mm")
_LIGHT_NAMES = ("laser", "backlight")
_DYE_NAME_PATTERN = r"\w[\w .+-]{0,39}"
_MAX_DYES = 8
_MAX_ELEMENTS = 16384
# Only x, y and z in mm: another order or unit must not be skipped silently.
_POSITIONS_HEADERS = (["x", "y"], ["x", "y", "z"])
_MIN_ARRAY_EXTENT_MM, _MAX_ARRAY_EXTENT_MM = 1.0, 1000.0
_MAX_POSITIONS_BYTES = 4 * 2**20

type DeviceSettings = CameraSettings | AnyStage | AnyLinearStage | AnyWheel | AnyLight | AnyRing


class BaseProfile(Record):
    """The fields that the profiles of both modalities have."""

    DEVICES: ClassVar[tuple[str, ...]]

    name: str = Field(min_length=1, max_length=80)
    source: Path | None = Field(None, description="The file that the profile was read from")
    sample: Sample = Field(Sample(), description="The default sample; a scan's sample overrides its fields")
    watchdog_s: float = Field(2.0, ge=0.5, le=30, description="The heartbeat timeout that switches the lights off")
    linear_stage: AnyLinearStage | None = Field(None, description="Moves the laser's spot (FMT) or the slice (PAT)")

    @property
    def devices(self) -> dict[str, DeviceSettings]:
        """The settings of each installed device, by name."""
        return {name: getattr(self, name) for name in self.DEVICES if getattr(self, name) is not None}

    @property
    def lights(self) -> dict[str, AnyLight]:
        return {name: getattr(self, name) for name in _LIGHT_NAMES if getattr(self, name, None) is not None}

    def replace_devices(self, devices: Mapping[str, DeviceSettings]) -> Self:
        """Return a copy with new settings for some of `self.devices`."""
        return self.copy_with(**devices)

    @model_validator(mode="after")
    def _require_distinct_controllers(self) -> Self:
        stages = [settings for settings in self.devices.values() if isinstance(settings, SerialControllerSettings)]
        if len({(stage.port, stage.driver, stage.address, stage.axis) for stage in stages}) < len(stages):
            raise ValueError("stage and linear_stage have one port, so they need different addresses")
        return self

    @model_validator(mode="after")
    def _require_separate_light_configs(self) -> Self:
        configs = {
            name: settings.config
            for name, settings in self.devices.items()
            if isinstance(settings, MicroManagerSettings) and settings.config
        }
        other_configs = {config for name, config in configs.items() if name not in self.lights}
        for name in self.lights:
            if configs.get(name) in other_configs:
                raise ValueError(f"the watchdog holds the {name}, so it needs a config file without the other devices")
        return self


class Filter(Record):
    slot: int = Field(ge=1, le=64, description="Counted from 1")
    transmission: float = Field(1.0, gt=0, le=1, description="The fraction of the channel's light that passes")


class Filters(Record):
    excitation: Filter
    fluorescence: Filter
    silhouette: Filter | None = Field(None, description="The excitation filter by default")

    @model_validator(mode="after")
    def _require_distinct_slots(self) -> Self:
        if self.excitation.slot == self.fluorescence.slot:
            raise ValueError("excitation and fluorescence need different slots")
        return self

    def get_filter(self, channel: str) -> Filter:
        filters: dict[str, Filter] = {
            EXCITATION: self.excitation,
            FLUORESCENCE: self.fluorescence,
            SILHOUETTE: self.silhouette or self.excitation,
        }
        return filters[channel]


class DyeSettings(Record):
    """The light source and filters that image one dye. Each omitted setting defaults to the profile's."""

    laser: AnyLight | None = None
    filters: Filters | None = None
    power_mw: float | None = Field(None, gt=0)
    max_power_mw: float | None = Field(None, gt=0)
    excitation_nm: float | None = Field(None, ge=200, le=3000)
    emission_nm: float | None = Field(None, ge=200, le=3000)


class FmtProfile(BaseProfile):
    DEVICES = ("laser", "backlight", "camera", "stage", "linear_stage", "wheel")

    modality: Literal["fmt"] = "fmt"
    camera: CameraSettings
    stage: AnyStage
    wheel: AnyWheel
    laser: AnyLight
    backlight: AnyLight | None = None
    filters: Filters
    power_mw: float = Field(gt=0, description="The default, and the only power of a laser with on/off control only")
    max_power_mw: float = Field(gt=0)
    dyes: dict[str, DyeSettings] = Field({}, max_length=_MAX_DYES, description="By the name that protocols use")
    geometry: CameraGeometry
    protocol: FmtProtocol = Field(FmtProtocol(), description="This rig's defaults")
    simulation: FmtRigSimulation | None = None

    @model_validator(mode="after")
    def _check_default_power(self) -> Self:
        if self.power_mw > self.max_power_mw:
            raise ValueError("power_mw is above max_power_mw")
        return self

    @model_validator(mode="after")
    def _check_default_height(self) -> Self:
        if self.linear_stage:
            min_mm, max_mm = self.linear_stage.limits_mm
            if not min_mm <= self.geometry.source_height_mm <= max_mm:
                raise ValueError("geometry.source_height_mm, the default height, is outside linear_stage.limits_mm")
        return self

    @model_validator(mode="after")
    def _check_dyes(self) -> Self:
        dyes_by_light_path: dict[tuple[str, int], str] = {}
        for dye in self.dyes:
            if not re.fullmatch(_DYE_NAME_PATTERN, dye):
                raise ValueError(f"the dye name {dye!r} must have 1 to 40 letters, digits, spaces or . + - _")
            dye_profile = self.select_dye(dye)
            if dye_profile.power_mw > dye_profile.max_power_mw:
                raise ValueError(f"the power_mw of {dye} is above its max_power_mw")
            light_path = self.get_laser_name(dye), dye_profile.filters.fluorescence.slot
            if (other_dye := dyes_by_light_path.setdefault(light_path, dye)) != dye:
                raise ValueError(f"{other_dye} and {dye} need different lasers or different fluorescence filters")
        return self

    @property
    def _dye_lasers(self) -> dict[str, AnyLight]:
        return {self.get_laser_name(dye): settings.laser for dye, settings in self.dyes.items() if settings.laser}

    @property
    def devices(self) -> dict[str, DeviceSettings]:
        return {**super().devices, **self._dye_lasers}

    @property
    def lights(self) -> dict[str, AnyLight]:
        return super().lights | self._dye_lasers

    def replace_devices(self, devices: Mapping[str, DeviceSettings]) -> Self:
        dyes = {
            dye: settings.copy_with(laser=devices.get(self.get_laser_name(dye), settings.laser))
            for dye, settings in self.dyes.items()
            if settings.laser
        }
        base_devices = {name: settings for name, settings in devices.items() if name in self.DEVICES}
        return self.copy_with(dyes=self.dyes | dyes, **base_devices)

    def get_laser_name(self, dye: str | None) -> str:
        """Return the key in `lights` of the laser that excites `dye`."""
        return f"{dye} laser" if dye is not None and self._get_dye_settings(dye).laser else "laser"

    def select_dye(self, dye: str | None) -> Self:
        """Return a single-dye profile with the laser, filters and powers of `dye`. None returns `self`."""
        if dye is None:
            return self
        settings = self._get_dye_settings(dye)
        overrides = {name: value for name, value in settings if value is not None and name in FmtProfile.model_fields}
        return self.model_copy(update=overrides | {"dyes": {}})

    def _get_dye_settings(self, dye: str) -> DyeSettings:
        if dye not in self.dyes:
            hint = f"choose from {', '.join(self.dyes)}" if self.dyes else "its profile has no 'dyes' section"
            raise InputError(f"The rig '{self.name}' has no dye '{dye}': {hint}.")
        return self.dyes[dye]

    @property
    def simulated(self) -> bool:
        return self.simulation is not None


class Arc(Record):
    """Elements evenly spaced on a circle about the origin, with the first and last at the given angles."""

    elements: int = Field(ge=1, le=_MAX_ELEMENTS)
    radius_mm: float = Field(gt=0)
    from_deg: float
    to_deg: float

    @model_validator(mode="after")
    def _check_angular_span(self) -> Self:
        if self.elements > 1 and abs(self.to_deg - self.from_deg) >= 360:
            last_deg = self.from_deg + np.sign(self.to_deg - self.from_deg) * 360 * (1 - 1 / self.elements)
            raise ValueError(f"to_deg is the last element's own angle, so for a full ring it should be {last_deg:.7g}")
        return self

    def compute_positions_mm(self) -> list[list[float]]:
        angles = np.radians(np.linspace(self.from_deg, self.to_deg, self.elements))
        return [[self.radius_mm * np.cos(angle), self.radius_mm * np.sin(angle), 0.0] for angle in angles]


def expand_positions(geometry: Any) -> Any:
    """Return the fields of an array geometry, with `positions_mm` expanded if it is a Path or a list of arcs."""
    positions = geometry.get("positions_mm") if isinstance(geometry, dict) else None
    if isinstance(positions, Path):
        return geometry | {"positions_mm": _read_positions(positions)}
    if isinstance(positions, list) and all(isinstance(arc, dict) for arc in positions):
        arcs = [Arc.model_validate(arc) for arc in positions]
        if (element_count := sum(arc.elements for arc in arcs)) > _MAX_ELEMENTS:
            raise ValueError(f"the arcs have {element_count:,} elements, and the limit is {_MAX_ELEMENTS:,}")
        rows = [xyz for arc in arcs for xyz in arc.compute_positions_mm()]
        if len({(round(x, 6), round(y, 6)) for x, y, _ in rows}) < len(rows):
            raise ValueError("two elements have the same position: from_deg and to_deg are the end elements' angles")
        return geometry | {"positions_mm": rows}
    return geometry


def _read_positions(path: Path) -> list[list[float]]:
    """Read one x, y, z row for each element. The delimiter is a comma, a semicolon or whitespace.

    The first line may name the columns, in that order. Without a z column, z is 0.
    """
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_POSITIONS_BYTES + 1)
        if len(content) > _MAX_POSITIONS_BYTES:
            raise ValueError(f"the limit is {_MAX_POSITIONS_BYTES >> 20} MB")
        lines = [line.partition("#")[0].strip() for line in content.decode("utf-8-sig").splitlines()]
        lines = [line for line in lines if line]
        if lines and re.findall(r"[^\W_]+", lines[0].lower().replace("mm", "")) in _POSITIONS_HEADERS:
            del lines[0]
        if not lines:
            raise ValueError("it has no rows")
        delimiter = next((character for character in ";," if character in lines[0]), None)
        table = np.loadtxt(lines, delimiter=delimiter, ndmin=2)
        if table.shape[1] not in (2, 3):
            raise ValueError(f"it has {table.shape[1]} columns")
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} must hold one 'x, y, z' line for each element ({error})") from None
    rows: list[list[float]] = np.pad(table, ((0, 0), (0, 3 - table.shape[1]))).tolist()
    return rows


class PatProfile(BaseProfile):
    DEVICES = ("laser", "ring", "linear_stage")

    modality: Literal["pat"] = "pat"
    ring: AnyRing
    laser: AnyLight | None = Field(None, description="Omit it only when tomoscope cannot switch the light")
    samples: int | None = Field(None, ge=16, le=65536, description="In each trace; a replay has its own")
    geometry: ArrayGeometry | None = Field(None, description="A replay has its own")
    wavelength_range_nm: tuple[float, float] = (200.0, 3000.0)
    protocol: PatProtocol = Field(PatProtocol(), description="This rig's defaults")
    simulation: PatRigSimulation | None = None

    @field_validator("geometry", mode="before")
    @classmethod
    def _expand_geometry(cls, geometry: Any) -> Any:
        return expand_positions(geometry)

    @model_validator(mode="after")
    def _check_array_description(self) -> Self:
        if (self.simulated or not isinstance(self.ring, ReplaySettings)) and None in (self.geometry, self.samples):
            raise ValueError("geometry and samples are needed, except to replay a recording")
        channels = self.ring.channels
        element_count = len(self.geometry.positions_mm) if self.geometry else None
        if channels is not None and element_count and not len(channels) == len(set(channels)) == element_count:
            raise ValueError(f"ring.channels must name a different row for each of the {element_count} elements")
        if self.simulated and self.laser is None:
            raise ValueError("a simulated rig needs a laser")
        return self

    @model_validator(mode="after")
    def _check_position_unit(self) -> Self:
        if self.geometry and len(self.geometry.positions_mm) > 1:
            extent_mm = np.ptp(self.geometry.positions_mm, axis=0).max()
            if not _MIN_ARRAY_EXTENT_MM <= extent_mm <= _MAX_ARRAY_EXTENT_MM:
                raise ValueError(
                    f"geometry.positions_mm spans {extent_mm:.3g} mm, outside {_MIN_ARRAY_EXTENT_MM:g} to "
                    f"{_MAX_ARRAY_EXTENT_MM:g} mm: give the positions in millimetres, not metres or micrometres"
                )
        return self

    @property
    def simulated(self) -> bool:
        return self.simulation is not None


Profile = FmtProfile | PatProfile
_PROFILE_TYPES: dict[str, type[Profile]] = {"fmt": FmtProfile, "pat": PatProfile}


def parse_profile(fields: Mapping[str, Any], source_name: str) -> Profile:
    """Validate `fields` as a profile of the modality that they name. `source_name` prefixes any error."""
    modality = str(fields.get("modality")).lower()
    if modality not in _PROFILE_TYPES:
        raise InputError(
            f"{source_name} is not an instrument profile: it needs a line 'modality: fmt' or 'modality: pat'."
        )
    return _PROFILE_TYPES[modality].parse({**fields, "modality": modality}, source_name)


def find_named_profiles() -> dict[str, Path]:
    """Return the path of each named profile: those that are bundled, and those in TOMOSCOPE_HOME/profiles."""
    directories = (get_bundled_directory("drivers"), get_home_directory() / "profiles")
    return {path.stem: path for directory in directories for path in sorted(directory.glob("*.yaml"))}


def load_profile(name: str | Path | None = None) -> Profile:
    """Load a profile by name or path. The default is TOMOSCOPE_PROFILE, or else the simulated FMT rig."""
    name = str(name or os.environ.get("TOMOSCOPE_PROFILE") or DEFAULT_PROFILE)
    named_paths = find_named_profiles()
    path = named_paths.get(name, expand_user_path(name))
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        raise InputError(f"There is no profile '{name}': name a YAML file, or one of {', '.join(named_paths)}.")
    fields = read_yaml(path)
    if fields.get("simulation", {}) is None:  # ambiguous, and a dry run must never switch on a real laser
        raise InputError(
            f"{path}: its 'simulation' section is empty; write 'simulation: {{}}' for a simulated rig, "
            "or remove the line for a real one."
        )
    _resolve_paths(fields, path.resolve().parent)
    return parse_profile({"name": path.stem, **fields, "source": path.resolve()}, str(path))


def _resolve_paths(fields: dict[str, Any], directory: Path) -> None:
    """Make the paths in each section of `fields` absolute, in place. Relative paths resolve against `directory`."""
    dyes = fields.get("dyes")
    dye_lasers = [dye.get("laser") for dye in dyes.values() if isinstance(dye, dict)] if isinstance(dyes, dict) else []
    for section in (*fields.values(), *dye_lasers):
        for key in _PATH_KEYS:
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = directory / expand_user_path(section[key])
