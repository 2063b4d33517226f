"""The base class of the in-process simulators, which replace the ports and cores under the real drivers."""

import threading
from collections.abc import Iterable
from typing import Any

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.devices import (
    AnyLight,
    AnyLinearStage,
    AnyStage,
    ControlLineSettings,
    MicroManagerSettings,
    SerialLinearStageSettings,
    SerialSettings,
)
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.instrument.simulation import REPLY_FAULTS, Fault, SimulatedDevices
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.connections import SimulatedConnections
from tomoscope.drivers.micromanager import get_device_label
from tomoscope.simulator.devices.lasers import SimulatedCobolt, SimulatedObis
from tomoscope.simulator.devices.mmcore import ShutterCore, SimulatedCore, StageCore
from tomoscope.simulator.devices.models import LightModel, StageModel
from tomoscope.simulator.devices.motion import SimulatedSmc100, SimulatedZaber
from tomoscope.simulator.devices.ports import ControlLineDevice, ControlLinePort, SerialDevice, SimulatedPort, UsbDevice
from tomoscope.simulator.faults import FaultScheduler

_SHUTTER_LAG_S = 0.05

type SimulatedDevice = SerialDevice | ControlLineDevice | SimulatedCore


class Simulator(SimulatedConnections):
    """Simulates the lights, linear stage and faults. Each modality's subclass adds its other devices and its scene."""

    is_in_process = True
    simulation: SimulatedDevices

    def __init__(self, profile: Profile, clock: Clock, power_mw: float) -> None:
        super().__init__(clock)
        self.faults = FaultScheduler(clock)
        self.lights = {name: LightModel(name, power_mw, clock, self.faults) for name in profile.lights}
        self.devices: dict[str, SimulatedDevice] = {
            name: self._create_light_device(name, settings) for name, settings in profile.lights.items()
        }
        self._height_motion = profile.linear_stage.motion if profile.linear_stage else None
        self.linear_stage = self._add_stage("linear_stage", profile.linear_stage) if profile.linear_stage else None
        self._device_names = set(profile.devices)
        self._injection_time: float | None = None
        self._scene_lock = threading.RLock()

    @property
    def height_mm(self) -> float | None:
        """The true height of the linear stage, or None if the rig has none."""
        if self.linear_stage is None or self._height_motion is None:
            return None
        return round(self._height_motion.convert_to_coordinate(self.linear_stage.position), 3)

    def _add_stage(self, name: str, settings: AnyStage | AnyLinearStage) -> StageModel:
        stage = StageModel(name, settings.motion, self.clock, self.faults)
        if isinstance(settings, MicroManagerSettings):
            self.devices[name] = StageCore(get_device_label(name, settings), stage, settings.position_scale)
        elif settings.driver == "smc100":
            self.devices[name] = SimulatedSmc100(stage, settings.address, self.clock, self.faults)
        else:
            microstep_um = settings.microstep_um if isinstance(settings, SerialLinearStageSettings) else None
            self.devices[name] = SimulatedZaber(stage, settings.address, microstep_um, self.clock, self.faults)
        return stage

    def _create_light_device(self, name: str, settings: AnyLight) -> SimulatedDevice:
        light = self.lights[name]
        if isinstance(settings, MicroManagerSettings | ControlLineSettings):
            light.lag_s = _SHUTTER_LAG_S
        if isinstance(settings, MicroManagerSettings):
            return ShutterCore(get_device_label(name, settings), light)
        if isinstance(settings, ControlLineSettings):
            return ControlLineDevice(light, settings.line, self.faults)
        laser_class = SimulatedObis if settings.driver == "obis" else SimulatedCobolt
        return laser_class(light, self.clock, self.faults)

    def _open_port(self, name: str, settings: SerialSettings, baud: int, xonxoff: bool) -> Any:
        device = self.devices[name]
        assert not isinstance(device, SimulatedCore)
        return SimulatedPort(device) if isinstance(device, SerialDevice) else ControlLinePort(device)

    def _get_port_key(self, name: str, settings: SerialSettings) -> str:
        return name  # each simulated device has its own port, even in a daisy chain

    def _get_core(self, name: str, settings: MicroManagerSettings) -> Any:
        return self.devices[name]

    def set_time_since_injection(self, since_injection_s: float | None) -> None:
        self._injection_time = None if since_injection_s is None else self.clock.now() - since_injection_s

    def _get_scene_time_s(self, clock_time: float) -> float:
        """Return the time since the dye injection, or 0 before it."""
        return 0.0 if self._injection_time is None else max(clock_time - self._injection_time, 0.0)

    def inject_faults(self, faults: Iterable[Fault]) -> None:
        faults = list(faults)
        for fault in faults:
            if fault.device not in self._device_names:
                raise InputError(f"This rig has no {fault.device}, so it cannot have the fault {fault.kind}.")
            if not self.is_fault_supported(fault):
                raise InputError(
                    f"This rig's {fault.device} is not driven in a way that can have the fault {fault.kind}."
                )
        self.faults.schedule_faults(faults)

    def is_fault_supported(self, fault: Fault) -> bool:
        device = self.devices.get(fault.device)
        if fault.kind in (*REPLY_FAULTS, "key-off"):
            return isinstance(device, SerialDevice)
        return fault.kind != "vanished-port" or isinstance(device, UsbDevice)

    def clear_faults(self) -> None:
        self.faults.clear_faults()

    def is_light_on(self) -> bool:
        return any(light.on for light in self.lights.values())
