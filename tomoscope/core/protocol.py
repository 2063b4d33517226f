"""Acquisition protocols, and their expansion into one event for each data frame.

A protocol has three axes: time points, positions and channels. A subclass defines the last two. The frame count,
the progress, the duration estimate and the frames that a resumed scan lacks all follow from the events.
"""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from tomoscope.core.channels import EXCITATION, FLUORESCENCE, SINOGRAM, CameraChannel
from tomoscope.core.record import Record

MAX_FRAMES = 1_000_000
_MAX_INTERVAL_S = 7 * 86400
_INTERVAL_DESCRIPTION = "From start to start; 0 is the rig's maximum rate"
MAX_HEIGHTS = 1000
_MAX_HEIGHT_MM = 1000
_MAX_POSITIONS = 100_000  # in one time point
_MAX_DYES = 8


def _expand_height_ranges(heights: Any) -> Any:
    """Replace each string "START:STOP:STEP" by its heights, STOP included. A scalar is a list of one."""
    if isinstance(heights, str):
        heights = heights.replace(",", " ").split()
    elif isinstance(heights, int | float):
        heights = [heights]
    if not isinstance(heights, list | tuple):
        return heights
    expanded_heights: list[Any] = []
    for height in heights:
        expanded_heights += _parse_height_range(height) if isinstance(height, str) and ":" in height else [height]
        if len(expanded_heights) > MAX_HEIGHTS:
            raise ValueError(f"there are more than {MAX_HEIGHTS} heights")
    return expanded_heights


def _parse_height_range(text: str) -> list[float]:
    try:
        start_mm, stop_mm, step_mm = map(float, text.split(":"))
        step_count = abs((stop_mm - start_mm) / step_mm) + 1e-9
    except ValueError, ZeroDivisionError:
        raise ValueError(f"write the range '{text}' as START:STOP:STEP with a nonzero step, such as 10:30:2") from None
    if not step_count < MAX_HEIGHTS:
        raise ValueError(f"the range '{text}' has more than {MAX_HEIGHTS} heights")
    step_mm = math.copysign(step_mm, stop_mm - start_mm)
    return [round(start_mm + index * step_mm, 6) for index in range(int(step_count) + 1)]


def _reject_duplicates[T](values: tuple[T, ...]) -> tuple[T, ...]:
    if duplicates := [value for index, value in enumerate(values) if value in values[:index]]:
        raise ValueError(f"{duplicates[0]} is listed twice")
    return values


LaserHeights = Annotated[
    tuple[Annotated[float, Field(gt=0, le=_MAX_HEIGHT_MM)], ...],
    BeforeValidator(_expand_height_ranges),
    AfterValidator(_reject_duplicates),
]
SliceHeights = Annotated[
    tuple[Annotated[float, Field(ge=-_MAX_HEIGHT_MM, le=_MAX_HEIGHT_MM)], ...],
    BeforeValidator(_expand_height_ranges),
    AfterValidator(_reject_duplicates),
]
DyeName = Annotated[str, Field(min_length=1, max_length=80)]
DyeNames = Annotated[tuple[DyeName, ...], Field(max_length=_MAX_DYES), AfterValidator(_reject_duplicates)]


class Phase(Record):
    """Evenly spaced time points. The next phase begins one interval after this phase's last point."""

    frames: int = Field(ge=1, le=MAX_FRAMES)
    interval_s: float = Field(0.0, ge=0, le=_MAX_INTERVAL_S, description=_INTERVAL_DESCRIPTION)
    after_injection: bool = Field(False, description="Wait for the injection, and time the rest of the series from it")


class Deadline(NamedTuple):
    """When a time point is due."""

    offset_s: float
    after_injection: bool  # `offset_s` counts from the injection, not from the start of the series
    is_timed: bool  # false when the phase has no interval, so that the point cannot be late


@dataclass(frozen=True)
class Position:
    """A frame's coordinates within its time point, as in `FrameRecord`. None is an axis that the protocol lacks."""

    projection: int | None = None
    angle_deg: float | None = None
    height_mm: float | None = None
    repeat: int | None = None
    dye: str | None = None


@lru_cache(maxsize=8)
def list_positions(
    heights_mm: tuple[float, ...] = (), angles_deg: tuple[float, ...] = (), dyes: tuple[str, ...] = (), repeats: int = 1
) -> tuple[Position, ...]:
    """Return the Cartesian product of the axes, slowest first. An empty axis, or a single repeat, becomes None."""
    projections: list[tuple[int | None, float | None]] = [*enumerate(angles_deg)]
    axes = heights_mm or [None], projections or [(None, None)], dyes or [None]
    return tuple(
        Position(projection, angle_deg, height_mm, repeat if repeats > 1 else None, dye)
        for height_mm, (projection, angle_deg), dye in product(*axes)
        for repeat in range(repeats)
    )


def _check_position_count(*axis_lengths: int) -> None:
    if (position_count := math.prod(length or 1 for length in axis_lengths)) > _MAX_POSITIONS:
        raise ValueError(f"one time point has {position_count:,} positions, and the limit is {_MAX_POSITIONS:,}")


@dataclass(frozen=True)
class FrameEvent:
    """One data frame to acquire."""

    point: int
    position: Position
    channel: str
    index: int  # of the frame within its channel


class Series(Record):
    """The time axis, and the expansion of all three axes into events."""

    frames: int = Field(1, ge=1, le=MAX_FRAMES, description="Time points in the series")
    interval_s: float = Field(0.0, ge=0, le=_MAX_INTERVAL_S, description=_INTERVAL_DESCRIPTION)
    schedule: tuple[Phase, ...] = Field((), max_length=1000, description="Phases that replace frames and interval_s")

    @model_validator(mode="wrap")
    @classmethod
    def _derive_frames_from_schedule(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        series = validate(fields)
        if not series.schedule:
            return series
        point_count = sum(phase.frames for phase in series.schedule)
        if series.interval_s or series.frames not in (1, point_count):
            raise ValueError("give either a schedule, or frames and interval_s")
        if point_count > MAX_FRAMES:
            raise ValueError(f"the schedule has more than {MAX_FRAMES} time points")
        if sum(phase.after_injection for phase in series.schedule) > 1:
            raise ValueError("only one phase can wait for the injection")
        return series if series.frames == point_count else validate({**fields, "frames": point_count})

    @property
    @abstractmethod
    def positions(self) -> tuple[Position, ...]:
        """The positions of one time point, in acquisition order."""

    @property
    @abstractmethod
    def channels(self) -> tuple[str, ...]:
        """The channels that get one frame at each position."""

    @property
    def frames_per_point(self) -> int:
        return len(self.positions) * len(self.channels)

    @property
    def event_count(self) -> int:
        return self.frames * self.frames_per_point

    @property
    def has_injection_phase(self) -> bool:
        return any(phase.after_injection for phase in self.schedule)

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.schedule or (Phase(frames=self.frames, interval_s=self.interval_s),)

    def list_point_events(self, point: int) -> list[FrameEvent]:
        """Return the events of one time point, ordered by position and then by channel."""
        positions = self.positions
        return [
            FrameEvent(point, position, channel, index)
            for index, position in enumerate(positions, point * len(positions))
            for channel in self.channels
        ]

    def iter_pending_events(self, stored_counts: Mapping[str, int]) -> Iterator[FrameEvent]:
        """Yield the events that a scan lacks, given its frame count in each channel."""
        first_point = min(stored_counts.get(channel, 0) for channel in self.channels) // len(self.positions)
        for point in range(first_point, self.frames):
            for event in self.list_point_events(point):
                if event.index >= stored_counts.get(event.channel, 0):
                    yield event

    def get_deadline(self, point: int) -> Deadline:
        phases = self.phases
        first_points = [0, *accumulate(phase.frames for phase in phases)]
        phase_index = bisect_right(first_points, point) - 1
        offset_s, after_injection = 0.0, False
        for phase, first_point in zip(phases[: phase_index + 1], first_points, strict=False):
            if phase.after_injection:
                offset_s, after_injection = 0.0, True
            offset_s += phase.interval_s * min(phase.frames, point - first_point)
        return Deadline(offset_s, after_injection, is_timed=phases[phase_index].interval_s > 0)


class Exposure(Record):
    """One channel's camera settings. With no `exposure_ms`, auto-exposure selects both."""

    exposure_ms: float | None = Field(None, gt=0, le=600_000)
    em_gain: int | None = Field(
        None, ge=1, description="1, the default with a fixed exposure, turns multiplication off"
    )

    @model_validator(mode="after")
    def _require_exposure_with_gain(self) -> Self:
        if self.em_gain is not None and self.exposure_ms is None:
            raise ValueError("a fixed em_gain needs an exposure_ms too")
        return self


class FmtProtocol(Series):
    modality: Literal["fmt"] = "fmt"
    projections: int = Field(3, ge=1, le=360, description="Stage angles at each height, over a full turn")
    heights_mm: LaserHeights = Field((), description="Of the laser above the sample's base; the profile's by default")
    dyes: DyeNames = Field((), description="Dyes of the profile, each imaged with its own light source and filters")
    power_mw: float | None = Field(None, gt=0, description="The profile's by default")
    excitation: Exposure = Exposure()
    fluorescence: Exposure = Exposure()
    max_exposure_ms: float = Field(1500.0, ge=1, le=600_000, description="The upper limit of auto-exposure")
    darks: int = Field(2, ge=1, le=100, description="Dark frames for each camera setting")
    silhouettes: int = Field(0, ge=0, le=360, description="Back-lit views over a full turn, acquired first")
    wait_for_cooling: bool = True

    @model_validator(mode="after")
    def _limit_positions(self) -> Self:
        _check_position_count(len(self.heights_mm), self.projections, len(self.dyes))
        return self

    @property
    def angles_deg(self) -> tuple[float, ...]:
        return compute_uniform_angles_deg(self.projections)

    @property
    def positions(self) -> tuple[Position, ...]:
        return list_positions(self.heights_mm, self.angles_deg, self.dyes)

    @property
    def exposures(self) -> dict[CameraChannel, Exposure]:
        """The camera settings of each data channel."""
        return {EXCITATION: self.excitation, FLUORESCENCE: self.fluorescence}

    @property
    def channels(self) -> tuple[CameraChannel, ...]:
        return tuple(self.exposures)


class PatProtocol(Series):
    modality: Literal["pat"] = "pat"
    projections: int | None = Field(None, ge=1, description="Elements to record; all of them by default")
    wavelengths_nm: tuple[float, ...] = Field((800.0,), min_length=1, max_length=64)
    heights_mm: SliceHeights = Field((), description="The z of each slice; one slice where the rig is, by default")
    repeats: int = Field(1, ge=1, le=10_000, description="Pulses for each time point, slice and wavelength")
    spectra: tuple[str, ...] = Field((), max_length=32, description="Spectra that the wavelengths must separate")

    @model_validator(mode="after")
    def _limit_positions(self) -> Self:
        _check_position_count(len(self.heights_mm), self.repeats)
        return self

    @model_validator(mode="after")
    def _reject_duplicate_wavelengths(self) -> Self:
        if len(set(self.wavelengths_nm)) < len(self.wavelengths_nm):
            raise ValueError("a wavelength is listed twice")
        return self

    @property
    def positions(self) -> tuple[Position, ...]:
        return list_positions(self.heights_mm, repeats=self.repeats)

    @property
    def channels(self) -> tuple[str, ...]:
        return (SINOGRAM,)  # one frame holds every wavelength


Protocol = FmtProtocol | PatProtocol


def compute_uniform_angles_deg(view_count: int) -> tuple[float, ...]:
    """Return `view_count` stage angles in degrees, evenly spaced over 360."""
    return tuple(360 * index / view_count for index in range(view_count))
