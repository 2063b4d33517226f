"""Simulated lasers that implement the real serial protocols."""

import math
import re

from tomoscope.drivers.clock import Clock
from tomoscope.drivers.serial_link import NUMBER_PATTERN
from tomoscope.simulator.devices.models import LightModel
from tomoscope.simulator.devices.ports import SerialDevice
from tomoscope.simulator.faults import FaultScheduler

MAX_POWER_MW = 100.0
_SHORT_KEYWORDS = (
    "SYST", "SOUR", "COMM", "HAND", "PROM", "INF", "WAV", "MOD", "SNUM", "STAT", "POW", "LEV", "IMM", "AMPL",
    "LIM", "INT", "EXT", "FAUL", "AUT", "ERR", "CLE", "TEMP", "APR",
)  # fmt: skip
_OBIS_MODES = {"SOUR:AM:INT": ("CWP", "CWC"), "SOUR:AM:EXT": ("DIGITAL", "ANALOG", "MIXED")}
_OBIS_SAFETY_DELAY_S = 5.0
_COBOLT_START_UP_S = 30.0
_COBOLT_PAUSE_COMMANDS = {"l0r": True, "l1r": False, "las:paus 1": True, "las:paus 0": False}
_UNKNOWN_COMMAND, _MISSING_PARAMETER, _INVALID_PARAMETER = "ERR-100", "ERR-109", "ERR-220"


def _abbreviate_keyword(keyword: str) -> str:
    """Return the SCPI short form."""
    return next((short_form for short_form in _SHORT_KEYWORDS if keyword.startswith(short_form)), keyword)


def _format_flag(flag: bool) -> str:
    return "ON" if flag else "OFF"


def _format_watts(power_mw: float) -> str:
    return f"{power_mw / 1000:.5f}"


class SimulatedObis(SerialDevice):
    """An OBIS laser that starts with prompts on and handshaking off, a state that the driver must recover from."""

    MIN_POWER_MW = 0.1

    def __init__(self, light: LightModel, clock: Clock, faults: FaultScheduler) -> None:
        super().__init__(light.name, clock, faults)
        self._light = light
        self._mode = "ANALOG"
        self._flags = {
            "SYST:COMM:HAND": False,
            "SYST:COMM:PROM": True,
            "SYST:CDRH": False,
            "SYST:AUT": False,
            "SOUR:TEMP:APR": True,
        }

    def handle_command(self, line: str) -> str:
        if not line.strip():
            return ""
        header, _, value = line.strip().upper().partition(" ")
        command = ":".join(map(_abbreviate_keyword, header.removesuffix("?").split(":")))
        if header.endswith("?"):
            result = self._get_query_replies().get(command, _UNKNOWN_COMMAND)
        else:
            result = self._execute_command(command, value)
        lines = [result] if result else []
        if not result.startswith("ERR"):
            lines.append("OK")
        if not self._flags["SYST:COMM:HAND"]:
            lines.pop()  # the last line is the handshake
        prompt = "> " if self._flags["SYST:COMM:PROM"] else ""
        return "".join(f"{line}\r\n" for line in lines) + prompt

    def _get_query_replies(self) -> dict[str, str]:
        light = self._light
        status_bits = {
            1: light.on,
            2: light.is_emitting,
            3: not light.on,
            4: light.on and not light.is_emitting,
            25: not light.is_key_on,
            26: not (light.is_interlock_closed and light.is_key_on),  # the key is in the interlock's circuit
        }
        return {name: _format_flag(flag) for name, flag in self._flags.items()} | {
            "*IDN": "Coherent, Inc - OBIS 785nm 100mW C - V1.0.1 - simulated",
            "*TST": "00000000",
            "SYST:INF:MOD": "OBIS 785LX",
            "SYST:INF:SNUM": "000000",
            "SYST:INF:WAV": "785",
            "SYST:STAT": f"{sum(flag << bit for bit, flag in status_bits.items()):08X}",
            "SYST:FAUL": "00000000",
            "SYST:LOCK": _format_flag(light.is_interlock_closed),
            "SOUR:AM:STAT": _format_flag(light.on),
            "SOUR:AM:SOUR": self._mode,
            "SOUR:POW:LEV:IMM:AMPL": _format_watts(light.power_mw),
            "SOUR:POW:LEV": _format_watts(light.is_emitting * light.power_mw),
            "SOUR:POW:LIM:LOW": _format_watts(self.MIN_POWER_MW),
            "SOUR:POW:LIM:HIGH": _format_watts(MAX_POWER_MW),
        }

    def _execute_command(self, command: str, value: str) -> str:
        """Return an error code, or an empty string on success."""
        light = self._light
        if command == "SYST:ERR:CLE":
            return ""
        if command not in (*self._flags, *_OBIS_MODES, "SOUR:AM:STAT", "SOUR:POW:LEV:IMM:AMPL"):
            return _UNKNOWN_COMMAND
        if not value:
            return _MISSING_PARAMETER
        if value in _OBIS_MODES.get(command, ()):
            self._mode = value
        elif command == "SOUR:POW:LEV:IMM:AMPL" and re.fullmatch(NUMBER_PATTERN, value):
            power_mw = 1000 * float(value)
            if not self.MIN_POWER_MW <= round(power_mw, 6) <= MAX_POWER_MW:
                return _INVALID_PARAMETER
            light.power_mw = power_mw
        elif command == "SOUR:AM:STAT" and value in ("ON", "OFF"):
            light.delay_s = _OBIS_SAFETY_DELAY_S if self._flags["SYST:CDRH"] else 0.0
            light.set_emission(value == "ON")
        elif command in self._flags and value in ("ON", "OFF"):
            self._flags[command] = value == "ON"
        else:
            return _INVALID_PARAMETER
        return ""


class SimulatedCobolt(SerialDevice):
    """A 06-DPL with autostart. It begins warm and paused, as an earlier session leaves it."""

    def __init__(self, light: LightModel, clock: Clock, faults: FaultScheduler) -> None:
        super().__init__(light.name, clock, faults)
        self.has_autostart = True
        self.pause_commands: tuple[str, ...] = ("l0r", "l1r")  # they depend on the firmware; the oldest has none
        self.needs_key_cycle = False  # after each restart
        self.start_up_count = 0
        self.min_command_interval_s = math.inf  # the shortest so far
        self._light = light
        self._is_running = self._is_paused = True
        self._is_awaiting_key = self._has_zero_current = self._is_constant_current = False
        self._warm_time = self._last_command_time = -math.inf

    def cycle_key(self) -> None:
        """Turn the key off and on, which continues a start-up that waits for it."""
        if self._is_awaiting_key:
            self._is_awaiting_key = False
            self._start_up()
            self._update_emission()

    def handle_command(self, line: str) -> str:
        if not (command := line.strip()):
            return ""
        self.min_command_interval_s = min(self.min_command_interval_s, self.clock.now() - self._last_command_time)
        self._last_command_time = self.clock.now()
        if not (self._light.is_interlock_closed and self._light.is_key_on):
            self._is_running = False
        return f"{self._execute_command(command)}\r\n"

    def _start_up(self) -> None:
        self.start_up_count += 1
        self._is_running, self._is_paused = True, False
        self._warm_time = self.clock.now() + _COBOLT_START_UP_S * self.has_autostart

    def _update_emission(self) -> None:
        is_gated = self._is_paused or (self._is_constant_current and self._has_zero_current)
        self._light.delay_s = max(self._warm_time - self.clock.now(), 0.0)
        self._light.set_emission(self._is_running and not is_gated)

    def _get_query_replies(self) -> dict[str, object]:
        light, is_warm = self._light, self.clock.now() >= self._warm_time
        return {
            "sn?": "100000",
            "gsn?": "100000",
            "glm?": "0785-06-91-0100-100",
            "gfv?": "simulated",
            "hrs?": "1.00",
            "l?": int(self._is_running and is_warm),  # also while paused
            "p?": _format_watts(light.power_mw),
            "pa?": _format_watts(light.is_emitting * light.power_mw),
            "gmlp?": f"{MAX_POWER_MW:.1f}",
            "ilk?": int(not light.is_interlock_closed),
            "f?": 0 if light.is_interlock_closed else 3,
            "gom?": (4 if is_warm else 3) if self._is_running else 2 * self._is_awaiting_key,
            "@cobas?": int(self.has_autostart),
            "@cobasks?": int(light.is_key_on),
        }

    def _execute_command(self, command: str) -> str:
        if command in (query_replies := self._get_query_replies()):
            return str(query_replies[command])
        if command in ("l0", "@cob0"):
            self._is_running = self._is_awaiting_key = False
        elif command == "@cob1" and self.needs_key_cycle:
            self._is_running, self._is_awaiting_key = False, True
        elif command == "@cob1" or (command == "l1" and not self.has_autostart):
            self._start_up()
        elif command in self.pause_commands:
            self._is_paused = _COBOLT_PAUSE_COMMANDS[command]
        elif command in ("ci", "cp"):
            self._is_constant_current = command == "ci"
        elif command == "slc 0":
            self._has_zero_current = True
        elif match := re.fullmatch(rf"(?:p|@cobasp) ({NUMBER_PATTERN})", command):
            power_mw = 1000 * float(match[1])
            if not 0 <= power_mw <= MAX_POWER_MW:
                return "Syntax error: value out of range"
            self._light.power_mw = power_mw
        elif command in ("@cobas 0", "@cobas 1"):
            self.has_autostart = command.endswith("1")
        elif command not in ("cf", "@cobasdr 0"):
            return "Syntax error: illegal command"
        self._update_emission()
        return "OK"
