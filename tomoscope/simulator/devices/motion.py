"""Simulated stages and a filter wheel that implement the real serial protocols."""

import math
import re
from enum import IntEnum

from tomoscope.drivers.clock import Clock
from tomoscope.drivers.serial_link import NUMBER_PATTERN
from tomoscope.simulator.devices.models import StageModel, WheelModel
from tomoscope.simulator.devices.ports import SerialDevice
from tomoscope.simulator.faults import FaultScheduler


class _SmcState(IntEnum):
    UNREFERENCED = 0x0A
    UNREFERENCED_AFTER_HOMING = 0x0B
    HOMING = 0x1E
    MOVING = 0x28
    READY_AFTER_HOMING = 0x32
    READY_AFTER_MOVING = 0x33
    DISABLED = 0x3D


_SMC_ERRORS_BY_STATE = {  # the error code of a move requested in that state
    _SmcState.UNREFERENCED: "H",
    _SmcState.UNREFERENCED_AFTER_HOMING: "H",
    _SmcState.HOMING: "L",
    _SmcState.MOVING: "M",
    _SmcState.DISABLED: "J",
}
_SMC_NEGATIVE_LIMIT, _SMC_FOLLOWING_ERROR, _SMC_HOMING_TIMEOUT = 0x01, 0x20, 0x40


class SimulatedSmc100(SerialDevice):
    def __init__(self, stage: StageModel, address: int, clock: Clock, faults: FaultScheduler) -> None:
        super().__init__(stage.name, clock, faults)
        self._stage = stage
        self._address = address
        self._error_code = "@"

    def _get_state(self) -> _SmcState:
        stage = self._stage
        if stage.is_moving:
            return _SmcState.HOMING if stage.is_homing else _SmcState.MOVING
        if not stage.is_homed:
            return _SmcState.UNREFERENCED_AFTER_HOMING if stage.is_stalled else _SmcState.UNREFERENCED
        if stage.is_stalled:
            return _SmcState.DISABLED
        return _SmcState.READY_AFTER_HOMING if stage.is_homing else _SmcState.READY_AFTER_MOVING

    def handle_command(self, line: str) -> str:
        match = re.fullmatch(r"(\d{1,2})([A-Z]{2})(.*)", line.replace(" ", "").upper())
        if not match or int(match[1]) != self._address:
            return ""
        command, value, stage = match[2], match[3], self._stage
        fault_bits = 0
        if stage.is_stalled and not stage.is_moving:
            fault_bits = _SMC_FOLLOWING_ERROR if stage.is_homed else _SMC_HOMING_TIMEOUT
        elif self._get_state() == _SmcState.READY_AFTER_HOMING and not stage.is_rotary and stage.limits[0] == 0:
            fault_bits = _SMC_NEGATIVE_LIMIT  # such a stage finds home on its limit switch
        query_replies = {
            "VE": " SMC_CC - Controller-driver version 3.1.2 (simulated)",
            "ID": "URS75BCC" if stage.is_rotary else "ILS100CC",
            "TP": f"{stage.position if stage.is_homed else 0:.5f}",
            "TS": f"{fault_bits:04X}{self._get_state():02X}",
            "TE": self._error_code,
            "VA": f"{stage.speed:g}",
            "SL": f"{stage.limits[0]:g}",
            "SR": f"{stage.limits[1]:g}",
        }
        if command in query_replies and value in ("", "?"):
            if command == "TE":
                self._error_code = "@"
            return f"{self._address}{command}{query_replies[command]}\r\n"
        self._error_code = self._execute_command(command, value) or self._error_code
        return ""

    def _execute_command(self, command: str, value: str) -> str | None:
        """Return an error code, or None on success."""
        stage = self._stage
        state_error = _SMC_ERRORS_BY_STATE.get(self._get_state())
        match command:
            case "ST":
                stage.stop_motion()
            case "RS":
                stage.stop_motion()
                stage.is_homed = stage.is_stalled = False
            case "MM" if value == "1":
                stage.is_stalled = False
            case "OR":
                if state_error != "H":
                    return "E" if state_error == "L" else state_error or "K"
                stage.start_homing()
            case "PA" | "PR":
                if state_error or not re.fullmatch(NUMBER_PATTERN, value):
                    return state_error or "C"
                target = float(value) + (stage.position if command == "PR" else 0)
                if not stage.is_within_limits(target):
                    return "G"
                stage.start_move(target)
            case _:
                return "A"
        return None


class SimulatedZaber(SerialDevice):
    STEPS_PER_TURN = 1_536_000

    def __init__(
        self, stage: StageModel, address: int, microstep_um: float | None, clock: Clock, faults: FaultScheduler
    ) -> None:
        """`microstep_um` is None for a rotary stage."""
        super().__init__(stage.name, clock, faults)
        self._steps_per_unit = 1000 / microstep_um if microstep_um else self.STEPS_PER_TURN / 360
        self._origin: float | None = None  # the true position at an arbitrary zero that `set pos` has defined
        self._stage = stage
        self._address = address

    def handle_command(self, line: str) -> str:
        match = re.fullmatch(r"/((\d{1,2})? ?(\d)? ?(\d{1,2})? ?(.*?))(?::([0-9A-Fa-f]{2}))?", line)
        if not match:
            return ""
        body, address, axis_text, message_id, command, checksum = match.groups()
        if int(address or 0) not in (0, self._address):
            return ""
        if checksum and (sum(body.encode("latin-1")) + int(checksum, 16)) % 256:
            return ""
        axis = int(axis_text or 0)
        is_accepted, data = self._execute_command(command.strip()) if axis <= 1 else (False, "BADAXIS")
        id_field = f" {int(message_id):02d}" if message_id else ""
        status = "BUSY" if self._stage.is_moving else "IDLE"
        warning = next(iter(self._list_warnings()), "--")
        return f"@{self._address:02d} {axis}{id_field} {'OK' if is_accepted else 'RJ'} {status} {warning} {data}\r\n"

    def _list_warnings(self) -> list[str]:
        """Return the active warning flags, highest priority first."""
        stage = self._stage
        flags = {
            "FS": stage.is_stalled and not stage.is_moving,
            "WR": not stage.is_homed and self._origin is None,
            "WH": not stage.is_homed,
        }
        return [flag for flag, is_set in flags.items() if is_set]

    def _execute_command(self, command: str) -> tuple[bool, str]:
        """Return whether the command was accepted, and the reply's data field."""
        stage, steps_per_unit = self._stage, self._steps_per_unit
        origin = self._origin or 0.0
        query_replies = {
            "get pos": round((stage.position - origin) * steps_per_unit),
            "get limit.cycle.dist": self.STEPS_PER_TURN * stage.is_rotary,
            "get limit.min": math.floor(stage.limits[0] * steps_per_unit),
            "get limit.max": math.ceil(stage.limits[1] * steps_per_unit),
            "get limit.home.triggered": int(stage.is_homed),
            "get comm.packet.size.max": 80,
            "get deviceid": 50000,
            "get device.id": 50000,
            "": 0,
        }
        if command in query_replies:
            return True, str(query_replies[command])
        if command in ("warnings", "warnings clear"):
            warnings = self._list_warnings()
            if command == "warnings clear":
                stage.is_stalled = False
            return True, " ".join([f"{len(warnings):02d}", *warnings])
        if match := re.fullmatch(r"move (abs|rel) (-?\d{1,12})", command):
            target = int(match[2]) / steps_per_unit + (stage.position if match[1] == "rel" else origin)
            if "WR" in self._list_warnings() or not stage.is_within_limits(target):
                return False, "BADDATA"
            stage.start_move(target)
        elif match := re.fullmatch(r"set pos (-?\d{1,12})", command):
            self._origin = stage.position - int(match[1]) / steps_per_unit
        elif command == "home":
            self._origin = None
            stage.start_homing()
        elif command == "stop":
            stage.stop_motion()
        else:
            return False, "BADCOMMAND"
        return True, "0"


class SimulatedFw102c(SerialDevice):
    LINE_END_PATTERN = r"\r"

    def __init__(self, wheel: WheelModel, clock: Clock, faults: FaultScheduler) -> None:
        super().__init__("wheel", clock, faults)
        self.flags = {"speed": "1", "trig": "0", "sensors": "1"}
        self._wheel = wheel

    def handle_command(self, line: str) -> str:
        result = self._execute_command(line.strip().lower())
        if not self.reply_delay_s:
            return f"{line}\r{result}> "
        self.queue_reply(f"{line}\r", 0.0)  # the echo is immediate, and the prompt follows the move
        return "> "

    def _execute_command(self, command: str) -> str:
        wheel = self._wheel
        query_replies = self.flags | {
            "*idn": "THORLABS FW102C/FW212C Filter Wheel version 1.07",
            "pos": str(wheel.slot),
            "pcount": str(wheel.SLOT_COUNT),
        }
        name, separator, value = command.partition("=")
        if command.endswith("?") and command[:-1] in query_replies:
            return f"{query_replies[command[:-1]]}\r"
        if not separator or name not in ("pos", *self.flags):
            return "Command error CMD_NOT_DEFINED\n\r"
        if name == "pos" and value in map(str, range(1, wheel.SLOT_COUNT + 1)):
            self.reply_delay_s = wheel.select_slot(int(value))
        elif name != "pos" and value in ("0", "1"):
            self.flags[name] = value
        else:
            return "Command error CMD_ARG_INVALID\n\r"
        return ""
