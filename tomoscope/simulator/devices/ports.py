"""Base classes of the simulated serial devices, and in-process replacements for pyserial's port."""

import re
from abc import ABC, abstractmethod
from collections import deque

from serial import SerialException

from tomoscope.drivers.clock import Clock
from tomoscope.drivers.serial_link import READ_TIMEOUT_S
from tomoscope.simulator.devices.models import LightModel
from tomoscope.simulator.faults import FaultScheduler

_LATE_REPLY_DELAY_S = 1.5
_MAX_LINE_LENGTH = 1000
_OUTPUT_LINES = ("dtr", "rts")
_INPUT_LINES = ("cts", "dsr", "cd")


class UsbDevice:
    """A device behind a USB serial adapter. A disconnection permanently invalidates the handles opened before it."""

    def __init__(self, name: str, faults: FaultScheduler) -> None:
        self.name = name
        self.faults = faults
        self.disconnection_count = 0
        faults.set_onset_callback(name, "vanished-port", self.disconnect_adapter)

    def disconnect_adapter(self) -> None:
        self.disconnection_count += 1

    @property
    def is_present(self) -> bool:
        return not self.faults.is_active(self.name, "vanished-port")


class SerialDevice(UsbDevice, ABC):
    """A device with a line-based protocol. Each reply is queued until its delivery time."""

    LINE_END_PATTERN = r"\r\n|\r|\n"

    def __init__(self, name: str, clock: Clock, faults: FaultScheduler) -> None:
        super().__init__(name, faults)
        self.clock = clock
        self.reply_delay_s = 0.0  # set by a command that replies only on completion
        self._partial_line = ""
        self._replies: deque[tuple[float, bytes]] = deque()  # with their delivery times

    @abstractmethod
    def handle_command(self, line: str) -> str:
        """Execute one command and return its reply, which is empty if the device sends none."""

    def disconnect_adapter(self) -> None:
        super().disconnect_adapter()
        self.clear_buffers()

    def clear_buffers(self) -> None:
        self._partial_line = ""
        self._replies.clear()

    def receive_bytes(self, data: bytes) -> None:
        text = self._partial_line[-_MAX_LINE_LENGTH:] + data.decode("latin-1")
        *lines, self._partial_line = re.split(self.LINE_END_PATTERN, text)
        for line in lines:
            self.reply_delay_s = 0.0
            if reply := self.handle_command(line):
                self.queue_reply(reply, self.reply_delay_s)

    def queue_reply(self, text: str, delay_s: float) -> None:
        """Queue `text`, modified by any active reply faults."""
        reply = text.encode("latin-1")
        delivery_time = self.clock.now() + delay_s
        if self.faults.consume_fault(self.name, "no-reply") or not self.is_present:
            return
        if self.faults.consume_fault(self.name, "late-reply"):
            delivery_time += _LATE_REPLY_DELAY_S
        if self.faults.consume_fault(self.name, "partial-reply"):
            reply = reply[: len(reply) // 2]
        if self.faults.consume_fault(self.name, "stray-bytes"):
            reply = reply[:-3] + b"\x00\xfe7" + reply[-3:]
        self._replies.append((delivery_time, reply))

    @property
    def has_pending_replies(self) -> bool:
        return bool(self._replies)

    def pop_due_replies(self) -> bytes:
        data = b""
        while self._replies and self._replies[0][0] <= self.clock.now():
            data += self._replies.popleft()[1]
        return data


class _PortHandle:
    def __init__(self, device: UsbDevice) -> None:
        self._usb_device = device
        self._disconnection_count = device.disconnection_count
        self._check_connected()

    def _check_connected(self) -> None:
        if not self._usb_device.is_present or self._disconnection_count != self._usb_device.disconnection_count:
            raise SerialException("no such device")

    def close(self) -> None:
        self._disconnection_count = -1


class SimulatedPort(_PortHandle):
    """The subset of serial.Serial that SerialLink uses."""

    def __init__(self, device: SerialDevice) -> None:
        super().__init__(device)
        self._device = device
        self._buffer = b""

    @property
    def in_waiting(self) -> int:
        self._check_connected()
        self._buffer += self._device.pop_due_replies()
        return len(self._buffer)

    def read(self, size: int) -> bytes:
        if not self.in_waiting:
            self._device.clock.sleep(READ_TIMEOUT_S)
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def write(self, data: bytes) -> None:
        self._check_connected()
        self._device.receive_bytes(data)

    def reset_input_buffer(self) -> None:
        self._check_connected()
        self._device.pop_due_replies()
        self._buffer = b""


class ControlLineDevice(UsbDevice):
    """A light wired to a port's DTR or RTS `line`. A disconnection deasserts the line."""

    def __init__(self, lamp: LightModel, line: str, faults: FaultScheduler) -> None:
        super().__init__(lamp.name, faults)
        self.lamp = lamp
        self.line = line
        self.is_asserted = False

    def set_line(self, is_asserted: bool) -> None:
        self.is_asserted = is_asserted
        self.lamp.set_emission(is_asserted)

    def disconnect_adapter(self) -> None:
        super().disconnect_adapter()
        self.set_line(False)


class ControlLinePort(_PortHandle):
    """The modem lines of serial.Serial. One output switches the light, and every input reports the interlock."""

    def __init__(self, device: ControlLineDevice) -> None:
        super().__init__(device)
        self._device = device

    def __getattr__(self, name: str) -> bool:
        if name not in _OUTPUT_LINES + _INPUT_LINES:
            raise AttributeError(name)
        self._check_connected()
        if name in _INPUT_LINES:
            return self._device.lamp.is_interlock_closed
        return self._device.is_asserted and name == self._device.line

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _OUTPUT_LINES:
            super().__setattr__(name, value)
        elif name == self._device.line:
            self._check_connected()
            self._device.set_line(bool(value))
