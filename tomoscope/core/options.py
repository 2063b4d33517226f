"""The options of a reconstruction that both modalities share."""

from pathlib import Path

from pydantic import Field, field_validator

from tomoscope.core.record import Record


class Options(Record):
    method: str | None = None
    projections: int | None = Field(None, ge=1)
    frame: int = Field(0, ge=0, description="Time point in the series")
    weights: Path | None = None
    device: str | None = None

    @field_validator("weights")
    @classmethod
    def _make_path_absolute(cls, weights: Path | None) -> Path | None:
        """A stored result names its weights, and may be repeated from another working directory."""
        return weights and weights.absolute()
