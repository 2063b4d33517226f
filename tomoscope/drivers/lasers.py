"""Light sources on a serial port."""

import math
from enum import IntFlag
from typing import NamedTuple

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import ControlLineSettings, LaserSettings
from tomoscope.drivers.devices import Light, LightState
from tomoscope.drivers.serial_link import NUMBER_PATTERN, SerialDriver, SerialLink

_TEXT_PATTERN = r"[ -~]+"
_HEX_WORD_PATTERN = "[0-9A-Fa-f]{8}"


def _check_power(name: str, power_mw: float, range_mw: tuple[float, float]) -> None:
    min_mw, max_mw = range_mw
    if not min_mw <= power_mw <= max_mw:
        raise DeviceError(name, f"cannot emit {power_mw:g} mW; its range is {min_mw:g} to {max_mw:g} mW.")


def _check_set_point(name: str, requested_mw: float, read_back_w: str) -> None:
    actual_mw = 1000 * float(read_back_w)
    if not math.isclose(actual_mw, requested_mw, rel_tol=0.005, abs_tol=0.006):
        raise DeviceError(name, f"was set to {requested_mw:g} mW but reads back {actual_mw:g} mW.")


class _ObisStatus(IntFlag):
    FAULT = 1 << 0
    EMISSION = 1 << 1
    SAFETY_DELAY = 1 << 4
    WARM_UP = 1 << 8
    KEY_OFF = 1 << 25
    INTERLOCK_OPEN = 1 << 26


_OBIS_FAULTS_BY_BIT = {
    0: "baseplate temperature",
    1: "diode temperature",
    2: "internal temperature",
    3: "supply",
    5: "current",
}


class ObisLaser(SerialDriver, Light):
    """Coherent OBIS lasers."""

    def __init__(self, link: SerialLink, settings: LaserSettings) -> None:
        super().__init__(link)
        self._channel = str(settings.channel or "")
        # Handshaking may be off and the laser may be emitting: switch off first, and expect no replies.
        for command in ("SOUR:AM:STAT OFF", "SYST:COMM:HAND ON", "SYST:COMM:PROM OFF"):
            link.send_text(self._format_line(command))
        link.discard_input()
        self.identity = self._query_value("*IDN?", _TEXT_PATTERN)
        self.switch_off()
        min_mw = 1000 * float(self._query_value("SOUR:POW:LIM:LOW?", NUMBER_PATTERN))
        max_mw = 1000 * float(self._query_value("SOUR:POW:LIM:HIGH?", NUMBER_PATTERN))
        self.power_range_mw = self._range_mw = (min_mw, max_mw)
        self._send_command("SOUR:AM:INT CWP")  # the set point does not limit the analogue modes
        if (mode := self._query_value("SOUR:AM:SOUR?", r"\w+")) != "CWP":
            raise DeviceError(link.name, f"stays in mode {mode}, not constant power.")

    def _format_line(self, command: str) -> str:
        return command.replace(":", f"{self._channel}:", 1) + "\r\n"

    def _send_command(self, command: str, payload_pattern: str = "") -> str:
        """Wait for the handshake, and return the payload that precedes it."""
        reply_pattern = rf"(?:OK\r\n)*?(?:(ERR-?\d+)|({payload_pattern})OK)\r\n"
        reply = self._link.send_query(self._format_line(command), reply_pattern)
        if reply[1]:
            raise DeviceError(self._link.name, f"refused '{command}' ({reply[1]}).")
        return reply[2].strip()

    def _query_value(self, command: str, value_pattern: str) -> str:
        return self._send_command(command, rf"{value_pattern}\r\n")

    def switch_on(self, power_mw: float | None) -> None:
        if power_mw is not None:
            _check_power(self._link.name, power_mw, self._range_mw)
            self._send_command(f"SOUR:POW:LEV:IMM:AMPL {power_mw / 1000:.5f}")
            _check_set_point(self._link.name, power_mw, self._query_value("SOUR:POW:LEV:IMM:AMPL?", NUMBER_PATTERN))
        self._send_command("SOUR:AM:STAT ON")

    def switch_off(self) -> None:
        self._send_command("SOUR:AM:STAT OFF")
        if self._query_value("SOUR:AM:STAT?", "(?:ON|OFF)") != "OFF":
            raise DeviceError(self._link.name, "reads back on after being switched off.")

    def read_state(self) -> LightState:
        status = _ObisStatus(int(self._query_value("SYST:STAT?", _HEX_WORD_PATTERN), 16))
        fault = "its key is off" if _ObisStatus.KEY_OFF in status else None
        if _ObisStatus.FAULT in status:
            fault_bits = int(self._query_value("SYST:FAUL?", _HEX_WORD_PATTERN), 16)
            causes = ", ".join(cause for bit, cause in _OBIS_FAULTS_BY_BIT.items() if fault_bits >> bit & 1)
            fault = f"it reports a fault ({causes or f'{fault_bits:08X}'})"
        return LightState(
            on=_ObisStatus.EMISSION in status,
            ready=not status & (_ObisStatus.SAFETY_DELAY | _ObisStatus.WARM_UP),
            # With the key off, the interlock's bit is set whether or not it is open.
            interlock_closed=None if _ObisStatus.KEY_OFF in status else _ObisStatus.INTERLOCK_OPEN not in status,
            fault=fault,
        )


_COBOLT_NO_FAULT = "0"
_COBOLT_INTERLOCK_FAULT = "3"
_COBOLT_FAULTS_BY_CODE = {"1": "temperature", "4": "power timeout"}


class _CoboltGate(NamedTuple):
    """The commands that interrupt and resume emission while the laser stays warm."""

    close_commands: tuple[str, ...]
    open_command: str


_COBOLT_PAUSE_GATES = (_CoboltGate(("l0r",), "l1r"), _CoboltGate(("las:paus 1",), "las:paus 0"))
_COBOLT_CURRENT_GATE = _CoboltGate(("slc 0", "ci"), "cp")  # zero constant current, for firmware with no pause
_COBOLT_COMMAND_INTERVAL_S = 0.1  # as in the manufacturer's library
_COBOLT_DARK_FRACTION = 0.002  # of the maximum power: the highest reading that counts as no emission
_COBOLT_DARK_ATTEMPTS = 3  # the power reading may lag


class CoboltLaser(SerialDriver, Light):
    """Cobolt (Hübner) lasers. Light is gated, because a restart requires a warm-up and usually a key-switch cycle.

    Autostart is not changed, since disabling it can bypass the key switch.
    """

    def __init__(self, link: SerialLink, settings: LaserSettings) -> None:
        super().__init__(link)
        link.command_interval_s = _COBOLT_COMMAND_INTERVAL_S
        self._is_gate_open = self._is_starting_up = False
        link.send_text("l0r\r")  # pauses emission, or terminates a partial command left by an earlier client
        link.discard_input()
        pause_gates = (gate for gate in _COBOLT_PAUSE_GATES if self._try_command(gate.close_commands[0]))
        self._gate = next(pause_gates, _COBOLT_CURRENT_GATE)
        self.power_range_mw = self._range_mw = (0.0, float(self._send_command("gmlp?", NUMBER_PATTERN)))
        self._dark_limit_mw = _COBOLT_DARK_FRACTION * self._range_mw[1]
        self.switch_off()
        if self._gate is not _COBOLT_CURRENT_GATE:
            self._send_command("cp")
        self.identity = f"Cobolt {self._send_command('sn?', _TEXT_PATTERN)}"
        self._has_autostart = self._query_flag("@cobas?")
        self._set_point_mw = 1000 * float(self._send_command("p?", NUMBER_PATTERN))
        self._is_set_point_verified = False

    def _exchange_command(self, command: str, value_pattern: str) -> tuple[str | None, str]:
        """Return the error text, if the command was refused, and the value."""
        reply = self._link.send_query(f"{command}\r", rf"(?:((?i:[ -~]*error[ -~]*))|({value_pattern}))\r\n")
        return reply[1], reply[2]

    def _try_command(self, command: str) -> bool:
        """Return whether the laser accepted `command`."""
        return self._exchange_command(command, "OK")[0] is None

    def _send_command(self, command: str, value_pattern: str = "OK") -> str:
        error_text, value = self._exchange_command(command, value_pattern)
        if error_text:
            raise DeviceError(self._link.name, f"refused '{command}' ({error_text}).")
        return value

    def _query_flag(self, command: str) -> bool:
        return self._send_command(command, "[01]") == "1"

    def _read_output_mw(self) -> float:
        return 1000 * float(self._send_command("pa?", NUMBER_PATTERN))

    def switch_on(self, power_mw: float | None) -> None:
        if power_mw is not None and not (self._is_set_point_verified and power_mw == self._set_point_mw):
            _check_power(self._link.name, power_mw, self._range_mw)
            self._is_set_point_verified = False
            self._send_command(f"p {power_mw / 1000:.5f}")
            _check_set_point(self._link.name, power_mw, self._send_command("p?", NUMBER_PATTERN))
            self._set_point_mw, self._is_set_point_verified = power_mw, True
        self._is_gate_open = True
        if self._query_flag("l?"):
            self._send_command(self._gate.open_command)
        else:
            self._is_starting_up = True
            self._send_command("@cob1" if self._has_autostart else "l1")

    def switch_off(self) -> None:
        """Close the gate. The laser is shut down only during a start-up, or if its output does not fall."""
        self._is_gate_open = False
        is_gated = not self._is_starting_up and all(map(self._try_command, self._gate.close_commands))
        if is_gated and any(self._read_output_mw() <= self._dark_limit_mw for _ in range(_COBOLT_DARK_ATTEMPTS)):
            return
        self._send_command("l0")
        if self._query_flag("l?"):
            raise DeviceError(self._link.name, "reads back on after being switched off.")
        self._is_starting_up = False

    def read_state(self) -> LightState:
        """While the output is at its set point, this takes two commands."""
        if self._is_starting_up:
            self._try_command(self._gate.open_command)  # it may be refused until the laser is warm
        is_interlock_closed = not self._query_flag("ilk?")
        output_mw = self._read_output_mw()
        if self._is_gate_open and output_mw > max(0.9 * self._set_point_mw - 0.1, 0):
            self._is_starting_up = False
            return LightState(True, interlock_closed=is_interlock_closed)
        is_running = self._query_flag("l?")  # also true while the gate is closed
        is_on = output_mw > self._dark_limit_mw or self._is_starting_up or (self._is_gate_open and is_running)
        fault = None if is_running else self._read_fault(is_interlock_closed)
        return LightState(is_on, not is_on, is_interlock_closed, fault, self._is_starting_up)

    def _read_fault(self, is_interlock_closed: bool) -> str | None:
        fault_code = self._send_command("f?", r"\d+")
        if fault_code == _COBOLT_INTERLOCK_FAULT and is_interlock_closed:  # the fault stays latched until cleared
            self._send_command("cf")
        if fault_code not in (_COBOLT_NO_FAULT, _COBOLT_INTERLOCK_FAULT):
            return f"it reports a fault ({_COBOLT_FAULTS_BY_CODE.get(fault_code, fault_code)})"
        # During a start-up, the operator may be turning the key off and on.
        if self._has_autostart and not self._is_starting_up and not self._query_flag("@cobasks?"):
            return "its key is off"
        return None


class ControlLineLight(SerialDriver, Light):
    """A light or shutter switched by a serial port's DTR or RTS line."""

    DEFAULT_BAUD = 9600

    def __init__(self, link: SerialLink, settings: ControlLineSettings) -> None:
        super().__init__(link)
        self._settings = settings
        self.identity = f"{settings.line.upper()} line of {settings.port}"
        self.power_range_mw = None
        self.switch_off()

    def _set_line(self, is_asserted: bool) -> None:
        with self._link.acquire_port() as port:
            setattr(port, self._settings.line, is_asserted)
        self._link.transcript.record_exchange(self._link.name, f"{self._settings.line}={is_asserted:d}")

    def switch_on(self, power_mw: float | None) -> None:
        self._set_line(True)

    def switch_off(self) -> None:
        self._set_line(False)

    def read_state(self) -> LightState:
        interlock_line = self._settings.interlock_line
        with self._link.acquire_port() as port:
            input_level = getattr(port, interlock_line or "cts")  # reading any input line detects a disconnected port
            is_on = bool(getattr(port, self._settings.line))
        return LightState(is_on, interlock_closed=bool(input_level) if interlock_line else None)
