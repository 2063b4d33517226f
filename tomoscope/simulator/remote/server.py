"""Serves a simulated rig to other processes."""

import json
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.sample import Sample
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.stream import encode_frame
from tomoscope.simulator.devices.mmcore import SimulatedCore
from tomoscope.simulator.devices.ports import ControlLineDevice, SerialDevice
from tomoscope.simulator.factory import create_simulator
from tomoscope.simulator.pat.rig import PatSimulator, SimulatedRing
from tomoscope.simulator.remote.client import LOOPBACK, SimulatorCommand
from tomoscope.simulator.remote.port_servers import PortServer, PtyServer, Rfc2217Server, SocketPortServer

_POLL_INTERVAL_S = 0.05
_MAX_REQUEST_BYTES = 64 * 2**20


class SimulatorServer:
    """A context manager that runs a simulator in real time, on threads. Clients connect with `profile`."""

    def __init__(self, profile: Profile, sockets: bool = sys.platform == "win32") -> None:
        assert profile.simulation is not None
        self.simulator = create_simulator(profile, Clock())
        self.simulator.get_ground_truth()  # builds the scene, which is slow, before a client can switch a light on
        self._close_requested = threading.Event()
        self._threads: list[threading.Thread] = []
        self._stream_port: int | None = None
        self._link_directory = tempfile.TemporaryDirectory(prefix="tomoscope-rig-")
        self._listener = socket.create_server((LOOPBACK, 0))
        self._listener.settimeout(_POLL_INTERVAL_S)
        simulation = profile.simulation.copy_with(server_port=self._listener.getsockname()[1], faults=())
        served_devices = {}
        for name, device in self.simulator.devices.items():
            if not isinstance(device, SimulatedCore):
                port_server = self._create_port_server(device, sockets)
                served_devices[name] = profile.devices[name].copy_with(port=port_server.address)
                self._start_thread(port_server.serve_port, self._close_requested)
        self.profile: Profile = profile.replace_devices(served_devices).copy_with(simulation=simulation)
        self._start_thread(self._accept_clients)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_requested.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        self._link_directory.cleanup()

    def _create_port_server(self, device: SerialDevice | ControlLineDevice, use_sockets: bool) -> PortServer:
        if isinstance(device, ControlLineDevice):
            return Rfc2217Server(device)
        if use_sockets:
            return SocketPortServer(device)
        return PtyServer(device, Path(self._link_directory.name, device.name))

    def _start_thread(self, target: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=target, args=arguments, name="simulator", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept_clients(self) -> None:
        while not self._close_requested.is_set():
            with suppress(OSError):  # a timeout, or a connection that the client has already reset
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client: socket.socket) -> None:
        """Reply to requests until the client disconnects or sends a line that is not a request."""
        with suppress(OSError, ValueError, TypeError, RecursionError), client, client.makefile("rb") as requests:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (line := requests.readline(_MAX_REQUEST_BYTES)) and not self._close_requested.is_set():
                target, method, arguments = json.loads(line)
                client.sendall(self._handle_request(target, method, arguments))

    def _handle_request(self, target: str, method: str, arguments: list[Any]) -> bytes:
        try:
            value = self._get_handlers(target)[method](*arguments)
        except InputError as error:
            return _encode_line({"error": str(error), "is_input_error": True, "code": error.code})
        except Exception as error:  # a core reports a rejected call with any built-in exception
            return _encode_line({"error": str(error), "is_input_error": False})
        if isinstance(value, np.ndarray):
            return _encode_line({"shape": value.shape}) + value.astype("<u2").tobytes()
        return _encode_line({"value": value})

    def _get_handlers(self, target: str) -> dict[str, Callable[..., Any]]:
        simulator = self.simulator
        if isinstance(core := simulator.devices.get(target), SimulatedCore):
            return {name: getattr(core, name) for name in dir(core) if not name.startswith("_")}
        return {
            SimulatorCommand.LOAD_SAMPLE: self._load_sample,
            SimulatorCommand.GET_GROUND_TRUTH: simulator.get_ground_truth,
            SimulatorCommand.SET_INJECTION_TIME: simulator.set_time_since_injection,
            SimulatorCommand.INJECT_FAULTS: lambda faults: simulator.inject_faults(map(Fault.parse, faults)),
            SimulatorCommand.CLEAR_FAULTS: simulator.clear_faults,
            SimulatorCommand.GET_LIGHT_STATE: simulator.is_light_on,
            SimulatorCommand.START_STREAM: self._start_stream,
        }

    def _load_sample(self, sample_fields: dict[str, Any] | None, changes: dict[str, Any]) -> None:
        self.simulator.load_sample(None if sample_fields is None else Sample.parse(sample_fields), changes)

    def _start_stream(self, port: int, wavelengths_nm: list[float]) -> None:
        """Act as the vendor's script: send each pulse to the loopback `port` on which the client listens."""
        if isinstance(self.simulator, PatSimulator):
            self.simulator.ring.start(tuple(map(float, wavelengths_nm)))
            if port != self._stream_port:
                connection = socket.create_connection((LOOPBACK, port), timeout=10)
                self._stream_port = port
                self._start_thread(self._send_pulses, self.simulator.ring, connection, port)

    def _send_pulses(self, ring: SimulatedRing, connection: socket.socket, port: int) -> None:
        with suppress(OSError), connection:
            while self._stream_port == port and not self._close_requested.is_set():
                if pulse := ring.read(_POLL_INTERVAL_S):
                    connection.sendall(encode_frame(pulse))
        if self._stream_port == port:
            self._stream_port = None


def _encode_line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
