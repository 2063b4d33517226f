"""The PAT sample and the ring's hidden errors in a profile's `simulation` section."""

from typing import Literal

from pydantic import Field, PositiveFloat

from tomoscope.core.record import Record


class PatSimulation(Record):
    """Defaults are those of a calibrated rig. Random errors are standard deviations over elements."""

    seed: int = Field(0, ge=0, description="Seed of the phantom and the noise")
    phantom: Literal["discs", "vessels", "mouse", "torso", "points", "spheres", "none"] = "vessels"
    points_mm: tuple[tuple[float, float], ...] = Field(((0.0, 0.0),), description="(x, y) of the phantom 'points'")
    spheres_mm: tuple[tuple[float, float, float, PositiveFloat], ...] = Field(
        ((3.0, -2.0, 20.0, 3.0),), min_length=1, max_length=100, description="(x, y, z, diameter) of 'spheres'"
    )
    sound_speed_m_s: float | None = Field(None, ge=1000, le=2000, description="The bath's; the profile's by default")
    body_sound_speed_m_s: float | None = Field(None, ge=1000, le=2000, description="Inside the phantom 'mouse'")
    uptake: float = Field(0.5, ge=0, description="Peak relative signal increase from an injected dye")
    uptake_peak_s: float = Field(5.0, gt=0, description="Time of that peak")
    injected_at_start: bool = Field(True, description="Otherwise there is no dye until the injection is marked")
    breathing_mm: float = Field(0.0, ge=0, le=3, description="Peak displacement of a 'mouse' or 'torso' along y")
    breath_period_s: float = Field(1.3, ge=0.1, le=60, description="Mean duration of a breathing cycle")

    centre_mhz: float = Field(5.0, gt=0)
    bandwidth: float = Field(0.6, gt=0, le=2, description="Width at half amplitude, relative to centre_mhz")
    noise_counts: float = Field(12.0, ge=0)
    pickup_counts: float = Field(12000.0, ge=0, description="Amplitude of the laser's electrical pickup")

    rig_seed: int = Field(0, ge=0, description="Seed of the hidden errors, independent of the sample")
    position_error_mm: float = Field(0.003, ge=0, le=2)
    radius_error_mm: float = Field(0.0, ge=-5, le=5)
    ovality_mm: float = Field(0.0, ge=-5, le=5, description="Amplitude of a cos(2 x azimuth) error in the radius")
    delay_error_us: float = Field(0.002, ge=0, le=2)
    time_zero_error_us: float = Field(0.0, ge=-10, le=10, description="Delay common to all elements")
    gain_error: float = Field(0.05, ge=0, le=1, description="Standard deviation of the log gain")
    reversed_elements: int = Field(0, ge=0, description="Number of elements with reversed polarity")
    dead_elements: int = Field(0, ge=0, description="Number of elements that record only noise")
