"""Opens each device's driver. The simulator subclasses `Connections` to replace the ports and cores under them."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tomoscope.core.instrument.devices import (
    AnyLight,
    AnyLinearStage,
    AnyRing,
    AnyStage,
    AnyWheel,
    CameraSettings,
    ControlLineSettings,
    MicroManagerSettings,
    PluginSettings,
    ReplaySettings,
    SerialSettings,
    TranslationSettings,
)
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.drivers.camera import MicroManagerCamera
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.devices import Camera, Light, RingDigitiser, Stage, Wheel
from tomoscope.drivers.lasers import CoboltLaser, ControlLineLight, ObisLaser
from tomoscope.drivers.micromanager import (
    CoreDevice,
    MicroManagerShutter,
    MicroManagerStage,
    MicroManagerWheel,
    create_compiled_core,
)
from tomoscope.drivers.rings import PluginRing, ReplayRing
from tomoscope.drivers.serial_link import SerialDriver, SerialLink, SharedPort, open_serial_port
from tomoscope.drivers.stages import Smc100Stage, ZaberStage
from tomoscope.drivers.stream import StreamRing
from tomoscope.drivers.transcript import Transcript
from tomoscope.drivers.wheels import Fw102cWheel


class Connections:
    """A factory of drivers on real hardware. Each `open_` method returns a connected, configured driver."""

    is_in_process = False  # True if the devices exist only in this process, and so need no lock or watchdog
    server_port: int | None = None  # the control port, if `tomoscope simulate` serves the devices

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.warnings: deque[str] = deque(maxlen=100)  # errors that drivers recovered from; the caller consumes them
        self.transcript = Transcript(self.clock)
        self._cores: dict[str, Any] = {}
        self._ports: dict[str, SharedPort] = defaultdict(SharedPort)

    def open_light(self, name: str, settings: AnyLight) -> Light:
        if isinstance(settings, MicroManagerSettings):
            return self._open_core_driver(name, settings, MicroManagerShutter)
        if isinstance(settings, ControlLineSettings):
            return self._open_serial_driver(name, settings, ControlLineLight)
        if settings.driver == "obis":
            return self._open_serial_driver(name, settings, ObisLaser)
        return self._open_serial_driver(name, settings, CoboltLaser)

    def open_camera(self, settings: CameraSettings) -> Camera:
        return self._open_core_driver("camera", settings, MicroManagerCamera)

    def open_stage(self, settings: AnyStage | AnyLinearStage) -> Stage:
        name = "linear_stage" if isinstance(settings, TranslationSettings) else "stage"
        if isinstance(settings, MicroManagerSettings):
            return self._open_core_driver(name, settings, MicroManagerStage)
        if settings.driver == "smc100":
            return self._open_serial_driver(name, settings, Smc100Stage)
        return self._open_serial_driver(name, settings, ZaberStage)

    def open_wheel(self, settings: AnyWheel) -> Wheel:
        if isinstance(settings, MicroManagerSettings):
            return self._open_core_driver("wheel", settings, MicroManagerWheel)
        return self._open_serial_driver("wheel", settings, Fw102cWheel)

    def open_ring(self, settings: AnyRing, recording: Scan | None = None) -> RingDigitiser:
        """`recording` is the open scan that the replay driver requires."""
        if isinstance(settings, ReplaySettings):
            assert recording is not None, "the caller opens settings.recording"
            return ReplayRing(settings, recording, self.clock)
        return PluginRing(settings) if isinstance(settings, PluginSettings) else StreamRing(settings)

    def close(self) -> None:
        """Unload the additional devices that Micro-Manager configuration files loaded."""
        while self._cores:
            _, core = self._cores.popitem()
            core.unloadAllDevices()

    def _open_port(self, name: str, settings: SerialSettings, baud: int, xonxoff: bool) -> Any:
        """Return an object with the interface of serial.Serial."""
        return open_serial_port(settings, baud, xonxoff)

    def _get_port_key(self, name: str, settings: SerialSettings) -> str:
        """Return a key that is equal for the devices on one port."""
        return settings.port

    def _get_core(self, name: str, settings: MicroManagerSettings) -> Any:
        """Return an object with the interface of pymmcore.CMMCore. Devices of one configuration file use one core."""
        key = str(settings.config or name)
        if key not in self._cores:
            self._cores[key] = create_compiled_core(name, settings)
        return self._cores[key]

    def _open_serial_driver[D: SerialDriver](self, name: str, settings: SerialSettings, driver_class: type[D]) -> D:
        baud = settings.baud or driver_class.DEFAULT_BAUD
        open_port = partial(self._open_port, name, settings, baud, driver_class.USES_XONXOFF)
        shared_port = self._ports[self._get_port_key(name, settings)]
        link = SerialLink(name, settings, shared_port, open_port, self.clock, self.warnings.append, self.transcript)
        return _create_driver(driver_class, link, settings)

    def _open_core_driver[S: MicroManagerSettings, D](
        self, name: str, settings: S, driver_class: Callable[[CoreDevice, S], D]
    ) -> D:
        device = CoreDevice(name, settings, self._get_core(name, settings), self.transcript)
        return _create_driver(driver_class, device, settings)


def _create_driver[D](driver_class: Callable[..., D], connection: SerialLink | CoreDevice, settings: object) -> D:
    """Construct the driver, and close `connection` if its initialisation fails."""
    try:
        return driver_class(connection, settings)
    except BaseException:
        connection.close()
        raise


class SimulatedConnections(Connections, ABC):
    """Connections to a simulated rig, with the controls that a real rig lacks."""

    @abstractmethod
    def load_sample(self, sample: Sample | None, changes: dict[str, Any]) -> None:
        """Load `sample` (None for an empty rig), and apply `changes` to the profile's `simulation` section."""

    @abstractmethod
    def get_ground_truth(self) -> dict[str, Any]:
        """Return the ground truth: the simulated sample and the hidden errors."""

    @abstractmethod
    def set_time_since_injection(self, since_injection_s: float | None) -> None:
        """Set the time elapsed since the dye was injected; None if it has not been."""

    @abstractmethod
    def inject_faults(self, faults: Iterable[Fault]) -> None:
        """Schedule faults. Each `step` is counted from now."""

    @abstractmethod
    def clear_faults(self) -> None:
        """Cancel all active and scheduled faults."""

    @abstractmethod
    def is_light_on(self) -> bool:
        """Whether any simulated light is on, regardless of what its driver reports."""
