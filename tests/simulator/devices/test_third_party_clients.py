"""Third-party clients drive the simulated devices, as an independent check of each protocol."""

import sys
import time

import pytest

from tomoscope.core.instrument.profile import load_profile
from tomoscope.simulator.remote.server import SimulatorServer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these clients need pseudo-terminals")


def create_server(**drivers) -> SimulatorServer:
    profile = load_profile("sim-fmt")
    profile = profile.copy_with(stage=profile.stage.copy_with(speed_deg_s=1000))
    return SimulatorServer(
        profile.copy_with(**{name: profile.devices[name].copy_with(driver=kind) for name, kind in drivers.items()})
    )


def test_zaber_motion_homes_and_moves_the_stage():
    from zaber_motion import CommandFailedException
    from zaber_motion.ascii import Connection

    with create_server(stage="zaber") as server, Connection.open_serial_port(server.profile.stage.port) as connection:
        connection.default_request_timeout = 20_000
        axis = connection.get_device(1).get_axis(1)
        assert "WR" in axis.warnings.get_flags()
        axis.home()
        axis.move_absolute(384_000)
        assert axis.get_position() == 384_000
        assert server.simulator.stage.position == 90
        with pytest.raises(CommandFailedException, match="BADDATA"):
            axis.move_absolute(10**8)


@pytest.mark.parametrize("kind", ["obis", "cobolt"])
def test_microscope_switches_the_laser(kind):
    from microscope.lights.cobolt import CoboltLaser
    from microscope.lights.obis import ObisLaser

    with create_server(laser=kind) as server:
        if kind == "obis":  # this client assumes these handshake settings
            device = server.simulator.devices["laser"]
            device.handle_command("SYST:COMM:HAND ON")
            device.handle_command("SYST:COMM:PROM OFF")
        laser = (ObisLaser if kind == "obis" else CoboltLaser)(server.profile.laser.port, timeout=20)
        laser.enable()
        laser.power = 0.25
        assert laser.get_is_on()
        assert server.simulator.is_light_on()
        assert laser.power == pytest.approx(0.25)
        assert server.simulator.lights["laser"].power_mw == pytest.approx(25)
        laser.disable()
        assert not server.simulator.is_light_on()
        laser.shutdown()
        laser.shutdown = lambda: None  # its finaliser would otherwise use the closed port


def test_microscope_selects_a_wheel_slot():
    from microscope.filterwheels.thorlabs import ThorlabsFilterWheel

    with create_server() as server:
        wheel = ThorlabsFilterWheel(server.profile.wheel.port, timeout=0.3)
        assert wheel.n_positions == 6
        wheel.position = 1
        while server.simulator.wheel.slot != 2 or server.simulator.devices["wheel"].has_pending_replies:
            time.sleep(0.01)
        wheel.connection.read()  # this client leaves the move's prompt unread
        assert wheel.position == 1
        wheel.connection.detach().close()  # the wrapper would otherwise flush the closed port when collected


def test_hvl_ccb_homes_and_moves_the_smc100():
    newport = pytest.importorskip("hvl_ccb.dev.newport")
    with create_server() as server:
        settings = {"user_position_offset": 0, "move_wait_sec": 0.2, "home_search_polling_interval": 0.05}
        stage = newport.NewportSMC100PP({"port": server.profile.stage.port, "timeout": 20}, settings)
        stage.com.open()
        stage.initialize()
        stage.wait_until_motor_initialized()
        stage.move_to_absolute_position(90)
        assert stage.get_position() == 90
        assert server.simulator.stage.position == 90
        with pytest.raises(newport.NewportControllerError, match="limits"):
            stage.move_to_absolute_position(999)
        stage.com.close()
