"""A second process that owns the light sources, and switches them off when the main process exits or hangs.

Requests arrive as JSON lines on its standard input, which closes however the main process ends. While a light is on,
the acquisition thread queries its state ten times a second. Each request is a heartbeat: none for `watchdog_s`
switches the light off.
"""

import json
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

import tomoscope
from tomoscope.acquisition.safety.lights import OFF_TIMEOUT_S, LightController, LightInfo, raise_if_unconfirmed
from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import AnyLight
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import LightState
from tomoscope.drivers.transcript import Exchange

_STARTUP_TIMEOUT_S = 60.0
_SHUTDOWN_TIMEOUT_S = 60.0  # how long an unreachable light is retried after the main process has exited
_SHUTDOWN_RETRY_INTERVAL_S = 0.2
_END_OF_STREAM = b""
_LAUNCH_CODE = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import run_watchdog; run_watchdog()"


def _start_line_reader(stream: IO[bytes]) -> queue.SimpleQueue[bytes]:
    """Return a queue that a thread fills with the complete lines of `stream`, and then _END_OF_STREAM."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_lines() -> None:
        with suppress(OSError), stream:
            for line in stream:
                if line.endswith(b"\n"):
                    lines.put(line)
        lines.put(_END_OF_STREAM)

    threading.Thread(target=read_lines, name="watchdog pipe", daemon=True).start()
    return lines


class WatchdogLightController(LightController):
    """A proxy for lights whose drivers run in the watchdog. If it dies, they are opened here and switched off."""

    def __init__(self, settings: Mapping[str, AnyLight], connections: Connections, heartbeat_timeout_s: float) -> None:
        super().__init__(settings, connections)
        self._reply_timeout_s = OFF_TIMEOUT_S + 10 * sum(light.timeout_s for light in settings.values())
        self._request_id = 0
        # A separate session or process group keeps Ctrl-C, or a kill of the parent's group, from reaching it.
        isolation_options: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            isolation_options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _LAUNCH_CODE, str(Path(tomoscope.__file__).parents[1])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **isolation_options,
        )
        assert self.process.stdout is not None
        self._replies = _start_line_reader(self.process.stdout)
        connections_type = type(connections)  # the watchdog constructs its own instance
        self._send_message(
            {
                "lights": {name: light.model_dump(mode="json") for name, light in settings.items()},
                "connections_type": f"{connections_type.__module__}:{connections_type.__qualname__}",
                "connections_arguments": [] if connections.server_port is None else [connections.server_port],
                "heartbeat_timeout_s": heartbeat_timeout_s,
                "has_transcript": connections.transcript.is_enabled,
            }
        )

    def open_light(self, name: str) -> LightInfo:
        fields = self._call_watchdog("open_light", name, extra_timeout_s=_STARTUP_TIMEOUT_S)
        power_range_mw = fields["power_range_mw"]
        return LightInfo(fields["identity"], power_range_mw and tuple(power_range_mw))

    def switch_on(self, name: str, power_mw: float | None) -> None:
        with self._lock:
            self.possibly_on.add(name)
            self._call_watchdog("switch_on", name, power_mw)

    def read_state(self, name: str) -> LightState:
        with self._lock:
            state = LightState(**self._call_watchdog("read_state", name))
            if state.on:
                self.possibly_on.add(name)
            return state

    def switch_all_off(self) -> None:
        with self._lock:
            if self.possibly_on:
                self._call_watchdog("switch_all_off")
                self.possibly_on.clear()

    def close(self) -> None:
        with self._lock:
            try:
                self.switch_all_off()
            finally:
                assert self.process.stdin is not None
                with suppress(OSError):
                    self.process.stdin.close()
                if not self.possibly_on:  # otherwise the watchdog outlives this process, and retries
                    with suppress(subprocess.TimeoutExpired):
                        self.process.wait(self._reply_timeout_s)
                self.possibly_on.clear()

    def _send_message(self, message: dict[str, Any]) -> None:
        assert self.process.stdin is not None
        with suppress(OSError, ValueError):  # a dead watchdog is detected by its missing reply
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def _call_watchdog(self, method: str, *arguments: Any, extra_timeout_s: float = 0.0) -> Any:
        with self._lock:
            self._request_id += 1
            self._send_message({"id": self._request_id, "method": method, "arguments": arguments})
            reply: dict[str, Any] = {}
            while reply.get("id") != self._request_id:  # Ctrl-C can leave an earlier reply unread
                reply = self._receive_reply(self._reply_timeout_s + extra_timeout_s)
            self._connections.warnings.extend(reply["warnings"])
            self._connections.transcript.exchanges.extend(map(Exchange._make, reply["exchanges"]))
            if "error" in reply:
                raise DeviceError(**reply["error"])
            return reply["value"]

    def _receive_reply(self, timeout_s: float) -> dict[str, Any]:
        line = _END_OF_STREAM
        if self.process.poll() is None:
            with suppress(queue.Empty):
                line = self._replies.get(timeout=timeout_s)
        if line == _END_OF_STREAM:
            self._switch_off_directly()
            raise DeviceError("watchdog", "has stopped, so the light was switched off. Connect to the rig again.")
        reply: dict[str, Any] = json.loads(line)
        return reply

    def _switch_off_directly(self) -> None:
        """Kill the watchdog, which frees the ports, and open each light's driver, which switches it off."""
        self.process.kill()
        self.process.wait()
        failures = self._attempt_switch_off(
            lambda name: self._connections.open_light(name, self._settings[name]).close()
        )
        raise_if_unconfirmed(failures, "The watchdog has stopped, and")


def run_watchdog() -> None:
    """The entry point of the watchdog process. The first line of input is its configuration."""
    with os.fdopen(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a vendor's library may print
        requests = _start_line_reader(os.fdopen(os.dup(0), "rb"))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: requests.put(_END_OF_STREAM))
        if (first_line := requests.get()) == _END_OF_STREAM:
            return
        config = json.loads(first_line)
        connections = pkgutil.resolve_name(config["connections_type"])(*config["connections_arguments"])
        connections.transcript.is_enabled = config["has_transcript"]
        lights = LightController(TypeAdapter(dict[str, AnyLight]).validate_python(config["lights"]), connections)
        try:
            _serve_requests(requests, replies, lights, connections, config["heartbeat_timeout_s"])
        finally:
            deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
            while not _try_switch_off(lights) and time.monotonic() < deadline:
                time.sleep(_SHUTDOWN_RETRY_INTERVAL_S)
            with suppress(DeviceError):
                lights.close()


def _try_switch_off(lights: LightController) -> bool:
    """Return whether every light has confirmed that it is off."""
    with suppress(DeviceError):
        lights.switch_all_off()
    return not lights.possibly_on


def _serve_requests(
    requests: queue.SimpleQueue[bytes],
    replies: IO[bytes],
    lights: LightController,
    connections: Connections,
    heartbeat_timeout_s: float,
) -> None:
    """Serve until a pipe closes. After a heartbeat timeout, state queries fail until another request arrives."""
    has_timed_out = False
    while True:
        try:
            line = requests.get(timeout=heartbeat_timeout_s)
        except queue.Empty:
            has_timed_out |= bool(lights.possibly_on)
            _try_switch_off(lights)
            continue
        if line == _END_OF_STREAM:
            return
        request = json.loads(line)
        has_timed_out &= request["method"] == "read_state"
        reply: dict[str, Any] = {"id": request["id"]}
        try:
            if has_timed_out:
                problem = f"switched the light off, because tomoscope sent no heartbeat for {heartbeat_timeout_s:g} s."
                raise DeviceError("watchdog", problem, code="light_cutoff")
            value: LightInfo | LightState | None = getattr(lights, request["method"])(*request["arguments"])
            reply["value"] = None if value is None else asdict(value)
        except DeviceError as error:
            reply["error"] = {"device": error.device, "problem": error.problem, "code": error.code}
        reply["warnings"] = [connections.warnings.popleft() for _ in range(len(connections.warnings))]
        reply["exchanges"] = list(connections.transcript.exchanges)
        connections.transcript.exchanges.clear()
        try:
            replies.write(json.dumps(reply).encode() + b"\n")
        except OSError:
            return
