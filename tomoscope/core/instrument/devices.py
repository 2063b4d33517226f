"""The settings of each device in a profile. `driver` selects the settings class."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from tomoscope.core.record import Record


class SerialSettings(Record):
    port: str = Field(min_length=1, description="COM3, /dev/ttyUSB0, or a pyserial URL")
    baud: int | None = Field(None, gt=0, description="Defaults to the manufacturer's rate")
    timeout_s: float = Field(1.0, gt=0, le=60, description="Timeout for one reply")


class MicroManagerSettings(Record):
    """A device named by its adapter, or by its label in a Micro-Manager configuration file."""

    driver: Literal["micro-manager"] = "micro-manager"
    device: str = Field(min_length=1, description="Its name in the adapter, or its label in `config`")
    adapter: str | None = None
    config: Path | None = None
    adapter_folder: Path | None = Field(None, description="Micro-Manager's directory; MICROMANAGER_PATH by default")
    properties: dict[str, str] = Field({}, description="Set on connecting, and read back")
    timeout_s: float = Field(10.0, gt=0, le=600, description="Timeout for the device, excluding any exposure")

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.adapter is None) == (self.config is None):
            raise ValueError("give either an adapter or a config file")
        return self


class CameraSettings(MicroManagerSettings):
    temperature_c: int | None = Field(None, ge=-120, le=30, description="The cooler's set point")
    temperature_tolerance_c: float = Field(2.0, gt=0)
    cooling_timeout_s: float = Field(600.0, gt=0, le=7200)
    binning: int = Field(1, ge=1)
    roi: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = Field(
        None, description="x, y, width and height, in binned pixels"
    )
    gain_property: str = Field("Gain", description="The adapter's name for the EM gain")
    max_em_gain: int = Field(1, ge=1, le=1000, description="1 for a camera with no EM register")
    gain_settle_s: float = Field(3.0, ge=0, le=60, description="The EM gain's slew time, rising or falling")
    min_exposure_ms: float = Field(0.1, gt=0)
    full_scale: int = Field(65535, ge=255, le=65535, description="The ADC's maximum count")
    full_well_counts: int | None = Field(None, ge=255, description="Full-well capacity in counts, with no EM gain")

    def get_saturation_counts(self, em_gain: float) -> int:
        """Return the count at which a pixel saturates: the lower of the ADC's and the full well's limits."""
        return int(min(self.full_scale, (self.full_well_counts or self.full_scale) * em_gain))


class Motion(NamedTuple):
    """A stage's kinematics in its coordinate: an angle in degrees, or a height in mm."""

    unit: str  # as it follows a number
    limits: tuple[float, float]
    tolerance: float
    speed: float  # per second
    settle_s: float
    origin: float = 0.0  # the coordinate at the controller's position 0
    direction: int = 1  # -1 if the coordinate falls as the controller's position rises

    def convert_to_position(self, coordinate: float) -> float:
        """Return the controller's position at `coordinate`."""
        return (coordinate - self.origin) * self.direction

    def convert_to_coordinate(self, position: float) -> float:
        return self.origin + position * self.direction

    def estimate_move_s(self, travel: float) -> float:
        """Return the duration of a move by `travel`, with settling."""
        return abs(travel) / self.speed + self.settle_s if travel else 0.0


class RotationSettings(Record):
    limits_deg: tuple[float, float] = (-360.0, 360.0)
    tolerance_deg: float = Field(0.05, gt=0)
    speed_deg_s: float = Field(20.0, gt=0, description="The stage's configured speed, for estimates and timeouts")
    settle_s: float = Field(0.0, ge=0, le=60, description="The wait after each move")

    @model_validator(mode="after")
    def _check_limits_order(self) -> Self:
        if self.limits_deg[0] > self.limits_deg[1]:
            raise ValueError("limits_deg should read [lowest, highest]")
        return self

    @property
    def motion(self) -> Motion:
        return Motion("°", self.limits_deg, self.tolerance_deg, self.speed_deg_s, self.settle_s)


class TranslationSettings(Record):
    """Heights are of the laser's spot above the sample's base (FMT), or of the slice (PAT)."""

    limits_mm: tuple[float, float] = Field(description="The lowest and highest height")
    tolerance_mm: float = Field(0.02, gt=0)
    speed_mm_s: float = Field(2.0, gt=0, description="The stage's configured speed, for estimates and timeouts")
    settle_s: float = Field(0.0, ge=0, le=60, description="The wait after each move")
    zero_height_mm: float = Field(0.0, description="The height at the controller's position 0")
    reversed: bool = Field(False, description="The height falls as the controller's position rises")

    @model_validator(mode="after")
    def _check_limits_order(self) -> Self:
        if self.limits_mm[0] > self.limits_mm[1]:
            raise ValueError("limits_mm should read [lowest, highest]")
        return self

    @property
    def motion(self) -> Motion:
        direction = -1 if self.reversed else 1
        return Motion(
            " mm", self.limits_mm, self.tolerance_mm, self.speed_mm_s, self.settle_s, self.zero_height_mm, direction
        )


class SerialControllerSettings(SerialSettings):
    """A stage's controller. Those of a daisy chain have one port and different addresses."""

    driver: Literal["smc100", "zaber"]
    address: int = Field(1, ge=1, le=99)
    axis: int = Field(1, ge=1, le=9, description="Zaber only")


class SerialStageSettings(SerialControllerSettings, RotationSettings):
    pass


class SerialLinearStageSettings(SerialControllerSettings, TranslationSettings):
    microstep_um: float | None = Field(None, gt=0, description="Zaber only: the data sheet's microstep size")

    @model_validator(mode="after")
    def _require_microstep_size(self) -> Self:
        if self.driver == "zaber" and self.microstep_um is None:
            raise ValueError("a Zaber linear stage needs microstep_um, the microstep size in its data sheet")
        return self


class MicroManagerControllerSettings(MicroManagerSettings):
    homing: bool = Field(False, description="Home the stage before its first move; the adapter must support it")


class MicroManagerStageSettings(MicroManagerControllerSettings, RotationSettings):
    units_per_deg: float = Field(1.0, gt=0)

    @property
    def position_scale(self) -> float:
        return self.units_per_deg


class MicroManagerLinearStageSettings(MicroManagerControllerSettings, TranslationSettings):
    units_per_mm: float = Field(1000.0, gt=0, description="Micro-Manager's unit is the micrometre")

    @property
    def position_scale(self) -> float:
        return self.units_per_mm


class SerialWheelSettings(SerialSettings):
    driver: Literal["fw102c"]
    settle_s: float = Field(0.0, ge=0, le=60, description="The minimum wait for each slot that the wheel travels")


class MicroManagerWheelSettings(MicroManagerSettings):
    """An adapter may report the requested slot while the wheel is still turning."""

    settle_s: float = Field(2.0, ge=0, le=60, description="The minimum wait for each slot that the wheel travels")


class LaserSettings(SerialSettings):
    driver: Literal["obis", "cobolt"]
    channel: int | None = Field(None, ge=1, le=9, description="An OBIS's number behind a controller")
    settle_s: float = Field(0.0, ge=0, le=60, description="The wait after switching on or off")


class ControlLineSettings(SerialSettings):
    """A light that is on while a serial port's DTR or RTS line is asserted."""

    driver: Literal["serial-line"]
    line: Literal["dtr", "rts"] = "dtr"
    interlock_line: Literal["cts", "dsr", "cd"] | None = Field(
        None, description="Asserted while the interlock is closed"
    )
    settle_s: float = Field(0.1, ge=0, le=60, description="The wait after switching on or off")


class MicroManagerLightSettings(MicroManagerSettings):
    """An adapter may report the commanded state before the shutter has moved."""

    settle_s: float = Field(0.1, ge=0, le=60, description="The wait after switching on or off")


class RingSettings(Record):
    rate_hz: float = Field(10.0, gt=0, le=10_000, description="The laser's pulse rate")
    timeout_s: float = Field(5.0, gt=0, le=600, description="Timeout for one pulse's traces")
    channels: tuple[NonNegativeInt, ...] | None = Field(
        None, description="For each element, its row in a frame, counted from 0"
    )


class StreamSettings(RingSettings):
    driver: Literal["stream"]
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on")
    port: int = Field(5760, ge=0, le=65535)
    buffer_frames: int = Field(256, ge=1, le=10_000)


class ReplaySettings(RingSettings):
    driver: Literal["replay"]
    recording: Path


class PluginSettings(RingSettings):
    driver: Literal["plugin"]
    plugin: str = Field(description="An entry point in the group tomoscope.rings")
    options: dict[str, JsonValue] = Field({}, description="Keyword arguments for the plug-in")


def _create_driver_validator(*drivers: str) -> BeforeValidator:
    """Lower-case the `driver` field, and list `drivers` in the error if it is missing or unknown."""

    def normalise_driver(fields: Any) -> Any:
        if isinstance(fields, Record):
            return fields
        if not isinstance(fields, dict) or (driver := str(fields.get("driver")).lower()) not in drivers:
            raise ValueError(f"its driver should be {', '.join(drivers[:-1])} or {drivers[-1]}")
        return fields | {"driver": driver}

    return BeforeValidator(normalise_driver)


_DRIVER_DISCRIMINATOR = Field(discriminator="driver")
AnyStage = Annotated[
    SerialStageSettings | MicroManagerStageSettings,
    _DRIVER_DISCRIMINATOR,
    _create_driver_validator("smc100", "zaber", "micro-manager"),
]
AnyLinearStage = Annotated[
    SerialLinearStageSettings | MicroManagerLinearStageSettings,
    _DRIVER_DISCRIMINATOR,
    _create_driver_validator("smc100", "zaber", "micro-manager"),
]
AnyWheel = Annotated[
    SerialWheelSettings | MicroManagerWheelSettings,
    _DRIVER_DISCRIMINATOR,
    _create_driver_validator("fw102c", "micro-manager"),
]
AnyLight = Annotated[
    LaserSettings | ControlLineSettings | MicroManagerLightSettings,
    _DRIVER_DISCRIMINATOR,
    _create_driver_validator("obis", "cobolt", "serial-line", "micro-manager"),
]
AnyRing = Annotated[
    StreamSettings | ReplaySettings | PluginSettings,
    _DRIVER_DISCRIMINATOR,
    _create_driver_validator("stream", "replay", "plugin"),
]
