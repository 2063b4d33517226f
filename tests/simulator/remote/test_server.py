"""The served simulator's loopback ports accept the next client after malformed input."""

import socket
from contextlib import closing

import pytest

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.instrument.simulation import Fault
from tomoscope.drivers.connections import Connections
from tomoscope.simulator.remote.client import LOOPBACK, RemoteSimulator
from tomoscope.simulator.remote.server import SimulatorServer

ALL_BYTES = bytes(range(256))
COM_PORT_REQUESTS = {  # RFC 2217 subnegotiations with a missing or invalid value
    "no-baud-rate": b"\x01",
    "unknown-parity": b"\x03\x63",
    "no-control-value": b"\x05",
}


def create_server(**changes):
    profile = load_profile("sim-pat")
    geometry = profile.geometry.copy_with(positions_mm=profile.geometry.positions_mm[::128])
    return SimulatorServer(
        profile.copy_with(geometry=geometry, simulation={"phantom": "none"}, **changes), sockets=True
    )


def send_and_disconnect(port, data):
    with socket.create_connection((LOOPBACK, port), timeout=30) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        while client.recv(4096):  # until the server has processed the input and closed its side
            pass


@pytest.mark.parametrize(
    ("driver", "messages"),
    [
        ("serial-line", [b"\xff\xfa\x2c" + request + b"\xff\xf0" for request in COM_PORT_REQUESTS.values()]),
        ("serial-line", [b"\xff\xf0", ALL_BYTES]),
        ("obis", [ALL_BYTES]),
        ("cobolt", [ALL_BYTES]),
    ],
    ids=["rfc2217-subnegotiation", "rfc2217-telnet", "obis", "cobolt"],
)
def test_light_port_accepts_client_after_malformed_bytes(driver, messages):
    with create_server(laser={"driver": driver, "port": "any"}) as server:
        settings = server.profile.laser
        for message in messages:
            send_and_disconnect(int(settings.port.rpartition(":")[2]), message)
        with closing(Connections().open_light("laser", settings)) as light:
            light.switch_on(None)
            assert server.simulator.is_light_on()


def test_control_port_accepts_client_after_malformed_requests():
    requests = [ALL_BYTES, b"7\n", b"[" * 200_000 + b"\n", b'[[], "x", 3]\n', b'["simulator", "inject_faults", [5]]\n']
    with create_server() as server:
        port = server.profile.simulation.server_port
        for request in requests:
            with socket.create_connection((LOOPBACK, port), timeout=30) as client:
                client.sendall(request)
        with closing(RemoteSimulator(port)) as simulator:
            assert simulator.get_ground_truth()["phantom"] == "none"
            with pytest.raises(InputError, match="no stage"):
                simulator.inject_faults([Fault(device="stage", kind="stall")])
