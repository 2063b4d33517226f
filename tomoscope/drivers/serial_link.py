"""Request and reply exchanges on a serial port."""

import errno
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import serial

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import ControlLineSettings, SerialSettings
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.transcript import Transcript

NUMBER_PATTERN = r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
READ_TIMEOUT_S = 0.02
_MAX_REPLY_LENGTH = 512


def open_serial_port(settings: SerialSettings, baud: int, xonxoff: bool) -> serial.SerialBase:
    port = serial.serial_for_url(settings.port, baud, do_not_open=True, timeout=READ_TIMEOUT_S, xonxoff=xonxoff)
    port.exclusive = True
    if isinstance(settings, ControlLineSettings):
        port.dtr = port.rts = False  # pyserial asserts both on opening, which would switch the light on
    elif not settings.port.startswith("rfc2217:"):  # RFC 2217 ports have no write timeout
        port.write_timeout = settings.timeout_s
    port.open()
    return port


def _describe_open_error(error: Exception) -> str:
    """Return only the error's cause: pyserial's message repeats the port and the error number."""
    error_number = getattr(error, "errno", None)
    if error_number == errno.EAGAIN:
        return "it is in use"
    return os.strerror(error_number).lower() if error_number else str(error)


@dataclass
class SharedPort:
    """One physical port. The links to the devices of a daisy chain have the same instance."""

    handle: Any = None  # None while it is closed
    is_synchronised: bool = True  # no reply to an earlier request can still arrive
    last_used_at: float = -math.inf
    lock: threading.RLock = field(default_factory=threading.RLock)


class SerialLink:
    """Serialises exchanges on one port. A failed exchange is retried once, so every request must be idempotent."""

    def __init__(
        self,
        name: str,
        settings: SerialSettings,
        shared_port: SharedPort,
        open_port: Callable[[], Any],
        clock: Clock,
        on_warning: Callable[[str], None],
        transcript: Transcript,
    ) -> None:
        self.name = name
        self.settings = settings
        self.command_interval_s = 0.0  # the minimum pause before each request
        self.transcript = transcript
        self._clock = clock
        self._open_port = open_port
        self._on_warning = on_warning
        self._port = shared_port

    @contextmanager
    def acquire_port(self) -> Iterator[Any]:
        """Lock and yield the open port. A failed port is reopened on its next use, to recover from unplugging."""
        with self._port.lock:
            if self._port.handle is None:
                try:
                    self._port.handle = self._open_port()
                except (OSError, ValueError) as error:
                    raise DeviceError(
                        self.name,
                        f"port {self.settings.port} cannot be opened ({_describe_open_error(error)}). "
                        "Check the cable and the port's name, and close any other program that uses it.",
                    ) from None
            try:
                yield self._port.handle
            except DeviceError:
                raise
            except Exception as error:  # pyserial propagates termios.error, which is not an OSError
                self.close()
                raise DeviceError(
                    self.name, f"port {self.settings.port} was disconnected ({error}). Check its cable."
                ) from None

    def send_query(self, request: str, reply_pattern: str, timeout_s: float | None = None) -> re.Match[str]:
        """Send `request`, and return the full match of `reply_pattern` on the reply."""
        timeout_s = timeout_s or self.settings.timeout_s
        with self.acquire_port():
            if self._port.is_synchronised:
                _, match = self._attempt_query(request, reply_pattern, timeout_s)
                if match:
                    return match
            else:
                # Stale replies must be discarded first, but a switch-off command must not wait for that.
                self.send_text(request)
            self._port.is_synchronised = False
            self.discard_input(1.2 * self.settings.timeout_s)
            reply, match = self._attempt_query(request, reply_pattern, timeout_s)
            if match:
                self._port.is_synchronised = True
                self._on_warning(f"{self.name}: replied only after a retry. Check its cable.")
                return match
        command = request.strip()
        problem = f"answered {reply[:40]!a} to {command!a}" if reply else f"did not answer {command!a}"
        raise DeviceError(
            self.name, f"{problem} within {timeout_s:g} s. Check its power, its cable and the profile's port and baud."
        )

    def _attempt_query(self, request: str, reply_pattern: str, timeout_s: float) -> tuple[str, re.Match[str] | None]:
        """Return the text received and its match, which is None on timeout."""
        reply, match = "", None
        with self.acquire_port() as port:
            port.reset_input_buffer()
            self._write_request(port, request)
            for chunk in self._read_chunks(port, timeout_s):
                reply = (reply + chunk)[-_MAX_REPLY_LENGTH:]
                if match := re.fullmatch(reply_pattern, reply):
                    break
            self._port.last_used_at = self._clock.now()
        self.transcript.record_exchange(self.name, request, reply)
        return reply, match

    def send_text(self, text: str) -> None:
        with self.acquire_port() as port:
            self._write_request(port, text)
        self.transcript.record_exchange(self.name, text)

    def _write_request(self, port: Any, text: str) -> None:
        if (wait_s := self._port.last_used_at + self.command_interval_s - self._clock.now()) > 0:
            self._clock.sleep(wait_s)
        port.write(text.encode("ascii"))
        self._port.last_used_at = self._clock.now()

    def discard_input(self, duration_s: float = 0.1) -> None:
        """Read and discard all input for `duration_s`."""
        with self.acquire_port() as port:
            for _ in self._read_chunks(port, duration_s):
                pass

    def _read_chunks(self, port: Any, duration_s: float) -> Iterator[str]:
        deadline = self._clock.now() + duration_s
        while self._clock.now() < deadline:
            if chunk := port.read(port.in_waiting or 1):
                yield chunk.decode("latin-1")
        if port.in_waiting:  # the reply may have arrived in time while this process was descheduled
            yield port.read(port.in_waiting).decode("latin-1")

    def close(self) -> None:
        with self._port.lock:
            port, self._port.handle = self._port.handle, None
            if port is not None:
                with suppress(OSError):
                    port.close()


class SerialDriver:
    """Base class of the drivers that own a SerialLink."""

    DEFAULT_BAUD = 115200
    USES_XONXOFF = False

    def __init__(self, link: SerialLink) -> None:
        self._link = link

    def close(self) -> None:
        self._link.close()
