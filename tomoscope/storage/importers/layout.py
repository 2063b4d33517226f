"""Layouts: the acquisition metadata that a file of bare arrays lacks."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, field_validator, model_validator

from tomoscope.core.channels import EXCITATION, FLUORESCENCE
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import CrosstalkFractions, find_dye_name
from tomoscope.core.instrument.geometry import ArrayGeometry, CameraGeometry
from tomoscope.core.instrument.profile import FmtProfile, Profile, expand_positions, load_profile
from tomoscope.core.protocol import DyeName, LaserHeights, SliceHeights, list_positions
from tomoscope.core.record import Record, read_yaml

_MIN_ARRAY_EXTENT_MM, _MAX_ARRAY_EXTENT_MM = 5, 1000


class _BaseLayout(Record):
    instrument: str = ""
    unit: str = "counts"
    interval_s: float = Field(0.0, ge=0, description="Between time points")
    created: datetime = Field(default_factory=lambda: datetime.now(UTC), description="Time of the recording")

    @field_validator("created")
    @classmethod
    def _convert_to_local_time(cls, created: datetime) -> datetime:
        if not 1980 <= created.year < 2200:  # pydantic parses a bare number as a Unix timestamp
            raise ValueError("give a date such as 2024-05-01, or 2024-05-01 14:30")
        return created.astimezone()

    @field_validator("axes", mode="before", check_fields=False)
    @classmethod
    def _split_axes(cls, axes: Any) -> Any:
        return axes.replace(",", " ").split() if isinstance(axes, str) else axes

    @field_validator("axes", check_fields=False)
    @classmethod
    def _reject_duplicate_axes(cls, axes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(axes)) < len(axes):
            raise ValueError(f"duplicate axis in [{', '.join(axes)}]")
        return axes


class SinogramLayout(_BaseLayout):
    modality: Literal["pat"] = "pat"
    geometry: ArrayGeometry
    dataset: str | None = Field(None, description="The variable or dataset, when the file has several")
    axes: tuple[Literal["elements", "samples", "wavelengths", "frames", "heights", "repeats"], ...] = ()
    heights_mm: SliceHeights = Field((), description="The z of each slice along the heights axis")
    wavelengths_nm: tuple[Annotated[float, Field(ge=100, le=20_000)], ...] = ()

    _expand_positions = field_validator("geometry", mode="before")(expand_positions)

    @field_validator("geometry")
    @classmethod
    def _validate_position_unit(cls, geometry: ArrayGeometry) -> ArrayGeometry:
        extent_mm = np.ptp(geometry.positions_mm, axis=0).max()
        if len(geometry.positions_mm) > 1 and not _MIN_ARRAY_EXTENT_MM <= extent_mm <= _MAX_ARRAY_EXTENT_MM:
            raise ValueError(
                f"positions_mm span {extent_mm:.3g} mm, outside {_MIN_ARRAY_EXTENT_MM} to {_MAX_ARRAY_EXTENT_MM} mm: "
                "check that their unit is millimetres"
            )
        return geometry


class ChannelLayout(Record):
    """One channel's settings. The Born ratio needs both channels on one scale, so `exposure_ms` is required."""

    exposure_ms: PositiveFloat
    em_gain: PositiveFloat = 1.0
    power_mw: PositiveFloat | None = None
    transmission: float = Field(1.0, gt=0, le=1)


class DyeLayout(Record):
    """One dye's channel settings, where they differ from the layout's."""

    excitation: ChannelLayout | None = None
    fluorescence: ChannelLayout | None = None


def _expand_dye_names(dyes: Any) -> Any:
    """Convert a list of names to dyes with default settings."""
    return {str(name): {} for name in dyes} if isinstance(dyes, list | tuple) else dyes


class StackLayout(_BaseLayout):
    modality: Literal["fmt"] = "fmt"
    geometry: CameraGeometry
    angles_deg: tuple[float, ...] = Field(min_length=1, max_length=360)
    heights_mm: LaserHeights = Field((), description="Of the laser; geometry.source_height_mm by default")
    dyes: dict[DyeName, DyeLayout] = Field({}, description="In their order along the dyes axis")
    crosstalk: CrosstalkFractions = Field({}, description="As in a calibration")
    axes: tuple[Literal["frames", "heights", "projections", "dyes", "channels"], ...] = Field(
        (), description="Slowest first"
    )
    channels: tuple[Literal["excitation", "fluorescence"], ...] = Field((), description="Their order in one stack")
    excitation: ChannelLayout
    fluorescence: ChannelLayout
    dark_counts: float | None = Field(None, ge=0, description="The camera's offset, when there are no dark frames")
    full_scale: int | None = Field(None, gt=0, description="Counts at which the sensor saturates")

    _expand_dyes = field_validator("dyes", mode="before")(_expand_dye_names)

    @model_validator(mode="after")
    def _validate_axis_values(self) -> Self:
        for axis, name in (("heights", "heights_mm"), ("dyes", "dyes")):
            if axis in self.axes and not getattr(self, name):
                raise ValueError(f"the axis '{axis}' needs a list of {name}")
        named_dyes = {name for dye, fractions in self.crosstalk.items() for name in (dye, *fractions)}
        if unknown_names := sorted(named_dyes - self.dyes.keys()):
            raise ValueError(f"crosstalk names {unknown_names[0]}, which is not among the dyes")
        for dye in self.dyes or [None]:
            if len({self.get_channel(channel, dye).power_mw is None for channel in (EXCITATION, FLUORESCENCE)}) > 1:
                raise ValueError("give power_mw for both channels or for neither")
        return self

    def get_channel(self, channel: str, dye: str | None) -> ChannelLayout:
        """Return the settings of the excitation or fluorescence frames of `dye`."""
        settings: ChannelLayout = getattr(self.dyes.get(dye or ""), channel, None) or getattr(self, channel)
        return settings

    @property
    def position_sizes(self) -> dict[str, int]:
        """The length of each stage axis within one time point, slowest first."""
        return {"heights": len(self.heights_mm) or 1, "projections": len(self.angles_deg), "dyes": len(self.dyes) or 1}

    def list_stage_positions(self) -> list[dict[str, Any]]:
        """Return the FrameRecord fields of each stage position, in C order over `position_sizes`."""
        return [asdict(position) for position in list_positions(self.heights_mm, self.angles_deg, tuple(self.dyes))]


type Layout = SinogramLayout | StackLayout
_LAYOUT_TYPES: dict[str, type[Layout]] = {"pat": SinogramLayout, "fmt": StackLayout}


def load_layout(modality: str, path: Path | None, profile: str | Path | None = None, **overrides: Any) -> Layout:
    """Merge `overrides` over the layout file at `path`, and that over the instrument `profile`."""
    fields = read_yaml(path) if path else {}
    geometry = fields.get("geometry")
    if path and isinstance(geometry, dict) and isinstance(positions_file := geometry.get("positions_mm"), str):
        geometry["positions_mm"] = path.parent / positions_file
    if profile is not None:
        _apply_profile_defaults(fields, load_profile(profile), modality)
    fields |= {name: value for name, value in overrides.items() if value is not None}
    return _LAYOUT_TYPES[modality].parse(fields, str(path) if path else "The layout")


def _apply_profile_defaults(fields: dict[str, Any], profile: Profile, modality: str) -> None:
    """Add the profile's name, geometry and filter transmissions to `fields`, where they are absent."""
    if profile.modality != modality:
        raise InputError(
            f"The profile {profile.name} is for {profile.modality.upper()}, but this is {modality.upper()} data."
        )
    if isinstance(profile, FmtProfile):
        _apply_filter_transmissions(fields, profile)
    geometry = fields.get("geometry")
    if profile.geometry is not None and isinstance(geometry, dict | None):
        fields["geometry"] = profile.geometry.model_dump() | (geometry or {})
    fields.setdefault("instrument", profile.name)


def _apply_filter_transmissions(fields: dict[str, Any], profile: FmtProfile) -> None:
    """Default each channel's transmission in `fields` to that of its filter in `profile`, per dye if defined."""
    fields["dyes"] = dyes = _expand_dye_names(fields.get("dyes", {}))
    for channel in (EXCITATION, FLUORESCENCE):
        if not isinstance(common_settings := fields.get(channel), dict):
            continue
        for name, dye_fields in dyes.items() if isinstance(dyes, dict) else ():
            if isinstance(dye_fields, dict) and isinstance(settings := dye_fields.get(channel, common_settings), dict):
                filters = profile.select_dye(find_dye_name(str(name), profile.dyes)).filters
                dye_fields[channel] = {"transmission": filters.get_filter(channel).transmission} | settings
        common_settings.setdefault("transmission", profile.filters.get_filter(channel).transmission)
