"""Exposes simulated serial devices to other processes, on pseudo-terminals or loopback sockets."""

import os
import select
import socket
import struct
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from serial import rfc2217

from tomoscope.simulator.devices.ports import ControlLineDevice, ControlLinePort, SerialDevice, UsbDevice
from tomoscope.simulator.remote.client import LOOPBACK

_IDLE_POLL_S = 0.05
_BUSY_POLL_S = 0.005
_MODEM_LINE_POLL_S = 0.02
_SEND_TIMEOUT_S = 1.0  # a client that stops reading is disconnected
# pyserial's RFC 2217 parser does not validate its input, and fails with any of these.
_RFC2217_PARSE_ERRORS = (struct.error, LookupError, TypeError, ValueError, AttributeError)


def _get_poll_interval_s(device: SerialDevice) -> float:
    return _BUSY_POLL_S if device.has_pending_replies else _IDLE_POLL_S


class PortServer(ABC):
    """Serves one device's port. It is unavailable during a vanished-port fault."""

    address: str  # the value of `port` in a client's profile

    def __init__(self, device: UsbDevice) -> None:
        self._usb_device = device
        self._disconnection_count = device.disconnection_count

    @abstractmethod
    def _serve_connection(self, close_requested: threading.Event) -> None:
        """Serve one connection until it closes or `_is_connected` returns False."""

    def serve_port(self, close_requested: threading.Event) -> None:
        while not close_requested.is_set():
            if self._usb_device.is_present:
                self._disconnection_count = self._usb_device.disconnection_count
                self._serve_connection(close_requested)
            else:
                close_requested.wait(_IDLE_POLL_S)

    def _is_connected(self, close_requested: threading.Event) -> bool:
        return not close_requested.is_set() and self._usb_device.disconnection_count == self._disconnection_count


class PtyServer(PortServer):
    """Its address is a symbolic link, which is stable across reconnections as those in /dev/serial/by-id are."""

    def __init__(self, device: SerialDevice, link_path: Path) -> None:
        super().__init__(device)
        self.address = str(link_path)
        self._device = device
        self._link_path = link_path
        self._descriptors = self._open_pty() if device.is_present else None

    def _open_pty(self) -> tuple[int, int]:
        if sys.platform == "win32":
            raise OSError("Windows has no pseudo-terminals")
        import tty

        server_fd, client_fd = os.openpty()  # client_fd stays open, so that clients can close and reopen the port
        tty.setraw(client_fd)
        os.set_blocking(server_fd, False)
        self._link_path.symlink_to(os.ttyname(client_fd))
        return server_fd, client_fd

    def _serve_connection(self, close_requested: threading.Event) -> None:
        server_fd, client_fd = self._descriptors or self._open_pty()
        self._descriptors = None
        try:
            while self._is_connected(close_requested):
                with suppress(BlockingIOError):  # no client is reading the replies
                    readable, _, _ = select.select([server_fd], [], [], _get_poll_interval_s(self._device))
                    if readable:
                        self._device.receive_bytes(os.read(server_fd, 4096))
                    if replies := self._device.pop_due_replies():
                        os.write(server_fd, replies)
        finally:
            self._link_path.unlink(missing_ok=True)
            os.close(server_fd)
            os.close(client_fd)


def _receive_bytes(client: socket.socket, timeout_s: float) -> bytes:
    """Return no bytes on timeout, and raise EOFError if the client has disconnected."""
    readable, _, _ = select.select([client], [], [], timeout_s)
    if not readable:
        return b""
    if not (data := client.recv(4096)):
        raise EOFError
    return data


class _TcpPortServer(PortServer):
    """Serves one client at a time, as a serial port does."""

    URL_SCHEME: str

    def __init__(self, device: UsbDevice) -> None:
        super().__init__(device)
        self._listener = socket.create_server((LOOPBACK, 0))
        self._listener.settimeout(_IDLE_POLL_S)
        self.address = f"{self.URL_SCHEME}://{LOOPBACK}:{self._listener.getsockname()[1]}"

    @abstractmethod
    def _serve_client(self, client: socket.socket, close_requested: threading.Event) -> None: ...

    def serve_port(self, close_requested: threading.Event) -> None:
        with self._listener:
            super().serve_port(close_requested)

    def _serve_connection(self, close_requested: threading.Event) -> None:
        with suppress(OSError, EOFError), self._listener.accept()[0] as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.settimeout(_SEND_TIMEOUT_S)
            self._serve_client(client, close_requested)


class SocketPortServer(_TcpPortServer):
    """Raw bytes over TCP, for systems without pseudo-terminals."""

    URL_SCHEME = "socket"

    def __init__(self, device: SerialDevice) -> None:
        super().__init__(device)
        self._device = device

    def _serve_client(self, client: socket.socket, close_requested: threading.Event) -> None:
        self._device.clear_buffers()  # discards the previous client's partial command and unread replies
        while self._is_connected(close_requested):
            self._device.receive_bytes(_receive_bytes(client, _get_poll_interval_s(self._device)))
            client.sendall(self._device.pop_due_replies())


class _Rfc2217Port(ControlLinePort):
    """Adds the other members of serial.Serial that rfc2217.PortManager uses."""

    ri = xonxoff = rtscts = break_condition = False
    baudrate, bytesize, parity, stopbits = 9600, 8, "N", 1

    def reset_input_buffer(self) -> None:
        """A control-line port carries no data."""

    reset_output_buffer = reset_input_buffer


class Rfc2217Server(_TcpPortServer):
    """Serves control lines, which pseudo-terminals lack, by RFC 2217 (serial over Telnet)."""

    URL_SCHEME = "rfc2217"

    def __init__(self, device: ControlLineDevice) -> None:
        super().__init__(device)
        self._device = device

    def _serve_client(self, client: socket.socket, close_requested: threading.Event) -> None:
        """A malformed request disconnects the client."""
        port: Any = _Rfc2217Port(self._device)
        connection: Any = SimpleNamespace(write=client.sendall)
        manager = rfc2217.PortManager(port, connection)
        try:
            with suppress(*_RFC2217_PARSE_ERRORS):
                while self._is_connected(close_requested):
                    list(manager.filter(_receive_bytes(client, _MODEM_LINE_POLL_S)))  # the generator runs the commands
                    manager.check_modem_lines()
        finally:
            self._device.set_line(False)  # closing a port deasserts its lines
