"""The options of an FMT reconstruction."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tomoscope.core.options import Options
from tomoscope.core.sample import Sample


class FmtOptions(Options):
    sample: Path | Sample | None = None
    dye: str | None = Field(None, description="One of the scan's dyes; the first by default")
    yield_per_mm: float | None = Field(None, gt=0, description="The targets' fluorescence yield, when it is known")
    attenuation: Literal["sample", "measured"] = Field("sample", description="Or fitted to the excitation light")
