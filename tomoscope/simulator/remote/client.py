"""The client of a simulator that `tomoscope simulate` serves from another process.

Serial devices and the frame stream use real ports and sockets. Micro-Manager's core has no wire protocol, so its calls
and the simulator's commands are sent as JSON lines on a loopback socket. A camera frame's bytes follow its reply line.
"""

import json
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum, auto
from functools import partial
from io import BufferedRWPair
from typing import Any

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import DeviceError, InputError
from tomoscope.core.instrument.devices import AnyRing, MicroManagerSettings, RingSettings, StreamSettings
from tomoscope.core.instrument.simulation import Fault
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.drivers.connections import SimulatedConnections
from tomoscope.drivers.devices import RingDigitiser
from tomoscope.drivers.stream import StreamRing
from tomoscope.simulator.pat.rig import SimulatedRing

LOOPBACK = "127.0.0.1"
_REPLY_TIMEOUT_S = 120.0  # the first projection of a new sample is slow to compute


class SimulatorCommand(StrEnum):
    """The requests addressed to the simulator itself, rather than to a device's core."""

    LOAD_SAMPLE = auto()
    GET_GROUND_TRUTH = auto()
    SET_INJECTION_TIME = auto()
    INJECT_FAULTS = auto()
    CLEAR_FAULTS = auto()
    GET_LIGHT_STATE = auto()
    START_STREAM = auto()


class _RemoteCore:
    """A proxy that forwards every method call to a simulated Micro-Manager core."""

    def __init__(self, send_request: Callable[..., Any]) -> None:
        self._send_request = send_request

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._send_request, method)


class _RemoteRing(StreamRing):
    """The real stream driver, on an ephemeral port to which the server sends frames."""

    def __init__(self, settings: RingSettings, send_command: Callable[..., Any]) -> None:
        super().__init__(StreamSettings(driver="stream", host=LOOPBACK, port=0, timeout_s=settings.timeout_s))
        self.identity = SimulatedRing.identity
        self._send_command = send_command

    @property
    def is_connected(self) -> bool:
        """The server connects on demand, so it counts as a connected sender."""
        return True

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        self._send_command(SimulatorCommand.START_STREAM, self.address[1], wavelengths_nm)
        super().start(wavelengths_nm)


class RemoteSimulator(SimulatedConnections):
    def __init__(self, server_port: int) -> None:
        super().__init__()
        self.server_port = server_port
        self._stream: BufferedRWPair | None = None
        self._lock = threading.Lock()

    def _get_core(self, name: str, settings: MicroManagerSettings) -> Any:
        return _RemoteCore(partial(self._send_request, name))

    def open_ring(self, settings: AnyRing, recording: Scan | None = None) -> RingDigitiser:
        return _RemoteRing(settings, self._send_command)

    def load_sample(self, sample: Sample | None, changes: dict[str, Any]) -> None:
        self._send_command(SimulatorCommand.LOAD_SAMPLE, sample, changes)

    def get_ground_truth(self) -> dict[str, Any]:
        return dict(self._send_command(SimulatorCommand.GET_GROUND_TRUTH))

    def set_time_since_injection(self, since_injection_s: float | None) -> None:
        self._send_command(SimulatorCommand.SET_INJECTION_TIME, since_injection_s)

    def inject_faults(self, faults: Iterable[Fault]) -> None:
        self._send_command(SimulatorCommand.INJECT_FAULTS, list(faults))

    def clear_faults(self) -> None:
        self._send_command(SimulatorCommand.CLEAR_FAULTS)

    def is_light_on(self) -> bool:
        return bool(self._send_command(SimulatorCommand.GET_LIGHT_STATE))

    def _send_command(self, command: SimulatorCommand, *arguments: Any) -> Any:
        return self._send_request("simulator", command, *arguments)

    def _send_request(self, target: str, method: str, *arguments: Any) -> Any:
        """Call `method` on the server's `target`, and return its value or raise its error."""
        request = json.dumps([target, method, arguments], default=lambda record: record.model_dump(mode="json"))
        with self._lock:
            try:
                reply, frame = self._exchange_messages(request)
            except BaseException as error:
                self._close_stream()  # otherwise a pending reply would be matched to the next request
                if not isinstance(error, OSError | ValueError):
                    raise
                raise DeviceError(
                    target, f"no simulator answers on port {self.server_port}. Start `tomoscope simulate` again."
                ) from None
        if "error" not in reply:
            return reply["value"] if frame is None else frame
        if reply["is_input_error"]:
            raise InputError(reply["error"], code=reply["code"])
        raise DeviceError(target, reply["error"])

    def _exchange_messages(self, request: str) -> tuple[dict[str, Any], Array | None]:
        if self._stream is None:
            with socket.create_connection((LOOPBACK, self.server_port), _REPLY_TIMEOUT_S) as connection:
                self._stream = connection.makefile("rwb")
        self._stream.write(request.encode() + b"\n")
        self._stream.flush()
        reply = json.loads(self._stream.readline())
        if "shape" not in reply:
            return reply, None
        row_count, column_count = reply["shape"]
        pixels = np.frombuffer(self._stream.read(2 * row_count * column_count), "<u2")
        return reply, pixels.reshape(row_count, column_count)

    def _close_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with suppress(OSError):
                stream.close()

    def close(self) -> None:
        self._close_stream()
