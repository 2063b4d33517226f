from dataclasses import dataclass

import mm_test_adapters
import pytest

from tomoscope.core.instrument.profile import load_profile
from tomoscope.drivers.clock import VirtualClock
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import Camera, Light, Stage, Wheel
from tomoscope.simulator.fmt.rig import FmtSimulator

SIMULATED_ADAPTER = {"driver": "micro-manager", "adapter": "Any", "device": "Any"}


@dataclass
class OpenDevice:
    driver: Camera | Light | Stage | Wheel
    connections: Connections
    simulator: FmtSimulator | None  # None on a compiled adapter

    def wait_until(self, get_result):
        """Poll for 60 s of the device's clock, and return the first result that is neither None nor False."""
        for _ in range(6000):
            if (result := get_result()) is not None and result is not False:
                return result
            self.connections.clock.sleep(0.01)
        pytest.fail("the condition was not met within 60 s")


@pytest.fixture(scope="session")
def adapter_directory():
    """The directory of Micro-Manager's compiled DemoCamera adapter."""
    return mm_test_adapters.device_adapter_path()


@pytest.fixture
def open_device(adapter_directory):
    """Open a real driver: on the compiled adapter for a `kind` such as DCam, and otherwise on the simulator."""
    resources = []

    def open_device(name, kind, prepare_simulator=lambda simulator: None, **overrides):
        profile, is_compiled = load_profile("sim-fmt"), kind.startswith("D")
        if is_compiled:
            fields = SIMULATED_ADAPTER | {"adapter": "DemoCamera", "device": kind, "adapter_folder": adapter_directory}
        elif kind == "ixon":
            fields = profile.camera.model_dump()
        else:
            fields = SIMULATED_ADAPTER if kind == "micro-manager" else {"driver": kind, "port": "any"}
        profile = profile.copy_with(**{name: fields | overrides})
        simulator = None if is_compiled else FmtSimulator(profile, VirtualClock())
        if simulator:
            prepare_simulator(simulator)
        connections = simulator or Connections()
        resources.append(connections)
        openers = {
            "laser": lambda settings: connections.open_light(name, settings),
            "camera": connections.open_camera,
            "stage": connections.open_stage,
            "wheel": connections.open_wheel,
        }
        driver = openers[name](profile.devices[name])
        resources.append(driver)
        return OpenDevice(driver, connections, simulator)

    yield open_device
    for resource in reversed(resources):
        resource.close()
