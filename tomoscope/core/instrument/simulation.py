"""A profile's `simulation` section: the simulated sample, the devices' hidden errors, and injected faults."""

import re
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import FmtSimulation
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.record import Record

REPLY_FAULTS = ("late-reply", "partial-reply", "no-reply", "stray-bytes")
_PORT_FAULTS = (*REPLY_FAULTS, "vanished-port")
FAULTS = {
    "laser": (*_PORT_FAULTS, "open-interlock", "key-off"),
    "stage": (*_PORT_FAULTS, "stall"),
    "linear_stage": (*_PORT_FAULTS, "stall"),
    "wheel": (*_PORT_FAULTS, "moved-by-hand"),
    "camera": ("stops", "overflow", "never-cools"),
    "ring": ("stops", "overflow"),
}
# No read-back shows these faults, so only `tomoscope doctor --exercise` detects them.
SILENT_FAULTS = {
    "laser": ("lags", "leaks"),
    "wheel": ("echoes", "stuck"),
    "camera": ("false-gain", "slow-gain", "false-exposure"),
}


class Fault(Record):
    """A fault of a simulated device. It is permanent, unless `times` or `lasts_s` limits it."""

    device: str
    kind: str
    step: int = Field(0, ge=0, description="Moves, light switches, exposures and pulses before it starts")
    times: int | None = Field(None, ge=1, description="The number of replies or frames that it affects")
    lasts_s: float | None = Field(None, gt=0, description="Duration; 2 s by default for vanished-port")

    @model_validator(mode="after")
    def _check_device_and_kind(self) -> Self:
        device_type = "laser" if self.device.endswith(" laser") else self.device  # a dye's laser is "DYE laser"
        if device_type not in FAULTS:
            raise ValueError(f"'{self.device}' is no device; choose from {', '.join(FAULTS)}")
        kinds = FAULTS[device_type] + SILENT_FAULTS.get(device_type, ())
        if self.kind not in kinds:
            raise ValueError(f"the {self.device} has no fault '{self.kind}'; choose from {', '.join(kinds)}")
        return self

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse DEVICE:KIND or DEVICE:KIND@STEP."""
        match = re.fullmatch(r"([\w .+-]+):([\w-]+)(?:@(\d{1,9}))?", text)
        if not match:
            raise InputError(f"The fault '{text}' should read DEVICE:KIND or DEVICE:KIND@STEP, as in stage:stall@12.")
        return cls.parse({"device": match[1], "kind": match[2], "step": match[3] or 0}, f"The fault '{text}'")


class SimulatedDevices(Record):
    seed: int = Field(0, ge=0)
    noise_seed: int | None = Field(None, ge=0, description="Seed of the devices' noise; `seed` by default")
    calibrated: bool = Field(True, description="The rig has a built-in calibration")
    power_loss: float = Field(0.0, ge=0, lt=1, description="Fraction of the laser's output that is lost, unreported")
    faults: tuple[Fault, ...] = ()
    server_port: int | None = Field(None, ge=1, le=65535, description="The control port of `tomoscope simulate`")

    def create_noise_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed if self.noise_seed is None else self.noise_seed, 3])

    def dump_scene_fields(self) -> dict[str, Any]:
        """Return the fields that reproduce the sample and the hidden errors."""
        return self.model_dump(mode="json", exclude={"faults", "server_port"})


class CameraErrors(Record):
    """How the simulated camera and filters differ from their data sheets. `seed` draws the bounded errors."""

    seed: int = Field(0, ge=0)
    em_gain: float = Field(0.005, ge=0, le=0.5, description="Maximum relative error of the EM gain")
    conversion_gain: float = Field(0.0, ge=0, le=0.5, description="Maximum relative error of electrons per count")
    hot_pixels: int = Field(0, ge=0, le=10_000)
    flat_field: float = Field(
        0.0, ge=0, le=0.8, description="Loss of sensitivity in the corners; pixel variation is a tenth of it"
    )
    bleed_through: float = Field(
        0.0, ge=0, le=0.1, description="Fraction of the laser's light that the emission filter passes"
    )


class FmtRigSimulation(FmtSimulation, SimulatedDevices):
    camera_errors: CameraErrors = CameraErrors()
    starts_warm: bool = Field(False, description="The camera starts at room temperature")


class PatRigSimulation(PatSimulation, SimulatedDevices):
    pulse_energy_mj: float = Field(20.0, gt=0)
    energy_jitter: float = Field(0.02, ge=0, le=0.3, description="Relative standard deviation of the pulse energy")
    bath_c: float | None = Field(None, ge=0, le=60, description="The bath's temperature, if it is measured")
