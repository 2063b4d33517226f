"""The options of a PAT reconstruction."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator
from pydantic_core import PydanticCustomError

from tomoscope.core.instrument.geometry import Signal
from tomoscope.core.options import Options

Speed = Annotated[float, Field(ge=300, le=6000)] | Literal["auto"] | None


class PatOptions(Options):
    wavelength_nm: float | None = Field(None, gt=0, description="The first one by default")
    height_mm: float | None = Field(None, description="One slice of a stack; by default, all of them as a volume")
    gating: bool = Field(True, description="Average only the repeats in the resting phase of breathing")
    sound_speed_m_s: Speed = Field(None, description="In the bath; 'auto' focuses. The scan's by default")
    body_sound_speed_m_s: Speed = Field(None, description="Inside the outline found in the image; 'auto' focuses")
    field_mm: float | None = Field(
        None, ge=0.1, le=1000, description="Full width; by default, derived from the array geometry"
    )
    pixels: int = Field(512, ge=8, le=4096)
    band_mhz: tuple[float, float] | None = Field(None, description="Lower and upper edge; 0.1 to 7 by default")
    signal: Signal | None = Field(None, description="The scan's by default, or else inferred from the data")
    deconvolve: bool | None = Field(None, description="Undo the impulse response; by default, only the profile's own")
    smoothing: float = Field(0.05, ge=0, le=10, description="Weight of total variation in the model-based method")

    @field_validator("sound_speed_m_s", "body_sound_speed_m_s", mode="wrap")
    @classmethod
    def _validate_speed(cls, speed: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Report one error, where pydantic would report one for each member of the union."""
        try:
            return handler(speed)
        except ValueError:
            raise PydanticCustomError("speed", "Give a speed from 300 to 6000 m/s, or 'auto'") from None

    @field_validator("band_mhz")
    @classmethod
    def _validate_band(cls, band: tuple[float, float] | None) -> tuple[float, float] | None:
        if band is not None and not 0 <= band[0] < band[1]:
            raise PydanticCustomError("band", "Give the lower edge, of at least 0, and then a higher one")
        return band
