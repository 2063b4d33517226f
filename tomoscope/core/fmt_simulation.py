"""The FMT sample and the geometry errors in a profile's `simulation` section."""

import math
from typing import Annotated, Literal

from pydantic import Field

from tomoscope.core.record import Record

SIMULATED_MM2_PER_PMOL = 0.001  # the yield times volume of a picomole of any simulated dye

Dose = Literal["renal", "hepatic", "targeted", "none"]


class SimulatedTarget(Record):
    """A vertical cylinder of dye, or a sphere if `height_mm` is None."""

    centre_xyz_mm: tuple[float, float, float]
    diameter_mm: float = Field(3.0, ge=0.5, le=20)
    height_mm: float | None = Field(None, ge=0.5, le=40)
    yield_per_mm: float = Field(0.001, ge=0, le=1)


Targets = Literal["case1", "case2", "case3", "tubes", "random", "none"] | tuple[SimulatedTarget, ...]


class SimulatedTumour(Record):
    """An omitted value is random. The position is on the stage without a `pose_seed`; the tumour follows the pose."""

    site: Literal["subcutaneous", "deep"] = "subcutaneous"
    height_mm: float | None = Field(None, gt=0)
    centre_xyz_mm: tuple[float, float, float] | None = Field(None, description="Overrides site and height_mm")
    diameter_mm: float | None = Field(None, ge=2, le=15)
    pmol: float | None = Field(None, ge=0, le=1e6, description="After full uptake, and before any clearance")


class SimulatedDye(Record):
    """The spatial distribution of one of the profile's dyes."""

    targets: Targets = "none"
    dose: Dose = "none"


class GeometryErrors(Record):
    """Maximum differences between the rig's true geometry and its profile's. `rig_seed` draws the errors."""

    axis_mm: float = Field(0.03, ge=0, le=3)
    tilt_deg: float = Field(0.03, ge=0, le=5)
    scale: float = Field(0.001, ge=0, le=0.1)
    spot_mm: float = Field(0.05, ge=0, le=3)
    axis_moved_mm: float = Field(0.0, ge=-5, le=5, description="An additional, exact shift of the axis")


class FmtSimulation(Record):
    """A sample whose shape is `silhouettes` is simulated as a mouse. With a `dose`, it is an injected one.

    The dye of `targets`, `background_per_mm` and `dose` appears fully in every channel, and each of `dyes` in its own.
    """

    seed: int = Field(0, ge=0, description="Seed of the sample")
    rig_seed: int = Field(0, ge=0, description="Seed of the geometry errors")
    targets: Targets = "case1"
    background_per_mm: float = Field(0.0, ge=0, le=1, description="Uniform background yield")
    autofluorescence_per_mm: float = Field(2e-5, ge=0, le=1, description="A mouse's mean autofluorescence yield")
    uptake_s: float | None = Field(None, gt=0, description="Time constant of the dye's uptake")
    half_life_s: float | None = Field(None, gt=0, description="Of the dye's clearance")
    since_injection_s: float = Field(
        0.0, ge=0, description="At the start of a scan that does not wait for the injection"
    )
    dose: Dose | None = Field(None, description="The organs that take up an injected dye")
    muscle_pmol_per_mm3: float = Field(0.04, ge=0, le=100, description="Scales the dose in every organ")
    tumours: Literal["random", "none"] | Annotated[tuple[SimulatedTumour, ...], Field(max_length=20)] = "random"
    pose_seed: int | None = Field(None, ge=0, description="Turns, shifts and bends an injected mouse")
    dyes: dict[str, SimulatedDye] = Field({}, max_length=8)
    crosstalk: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(
        {}, description="By dye: the fraction of its signal that appears in each other dye's channel"
    )
    geometry_errors: GeometryErrors = GeometryErrors()
    optics_error: float = Field(0.02, ge=0, le=0.5, description="Maximum relative error of the optical properties")

    @property
    def is_injected(self) -> bool:
        return self.dose is not None or any(dye.dose != "none" for dye in self.dyes.values())

    @property
    def has_kinetics(self) -> bool:
        return self.is_injected or self.uptake_s is not None or self.half_life_s is not None

    def compute_dye_fraction(self, since_injection_s: float) -> float:
        """Return the fraction of the dye that is in the tissue. An injected mouse has none until the injection."""
        if self.uptake_s is None:
            uptake = float(since_injection_s > 0 or not self.is_injected)
        else:
            uptake = -math.expm1(-max(since_injection_s, 0) / self.uptake_s)
        return uptake * math.exp2(-max(since_injection_s, 0) / (self.half_life_s or math.inf))
