"""Rotation and linear stages on a serial port."""

from itertools import cycle
from typing import NamedTuple

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import SerialControllerSettings, SerialLinearStageSettings
from tomoscope.drivers.devices import Stage
from tomoscope.drivers.serial_link import NUMBER_PATTERN, SerialDriver, SerialLink

_SMC_FAULTS = (  # from bit 8 of the status word
    "negative limit", "positive limit", "peak current", "RMS current", "short circuit",
    "following error", "homing timeout", "wrong stage", "low voltage", "excess power",
)  # fmt: skip
_SMC_COMMAND_ERRORS = {
    "A": "unknown command", "B": "wrong address", "C": "bad parameter", "D": "not allowed", "G": "beyond its limits",
    "H": "it is not homed", "I": "it is being configured", "J": "it is disabled", "L": "it is homing",
    "M": "it is moving",
}  # fmt: skip
_SMC_NO_ERROR = "@"
_SMC_UNREFERENCED_STATES = range(0x0A, 0x12)
_SMC_READY_AFTER_HOMING = 0x32
_SMC_READY_STATES = range(0x32, 0x36)
_SMC_DISABLED_STATES = range(0x3C, 0x3F)
_SMC_MOVING_STATES = (0x1E, 0x1F, 0x28)


class _SmcStatus(NamedTuple):
    faults: list[str]
    state_code: int


class Smc100Stage(SerialDriver, Stage):
    """Newport SMC100 and CONEX-CC controllers."""

    DEFAULT_BAUD = 57600
    USES_XONXOFF = True

    def __init__(self, link: SerialLink, settings: SerialControllerSettings) -> None:
        super().__init__(link)
        self._address = settings.address
        self.identity = self._query_value("VE", r"[ -~]*").strip()
        self._pop_error_code()  # clears any error code from an earlier client
        self.limits = float(self._query_value("SL?", NUMBER_PATTERN)), float(self._query_value("SR?", NUMBER_PATTERN))

    def _query_value(self, command: str, value_pattern: str) -> str:
        reply_pattern = rf"0?{self._address}{command[:2]}({value_pattern})\r\n"
        return self._link.send_query(f"{self._address}{command}\r\n", reply_pattern)[1]

    def _pop_error_code(self) -> str:
        """Read and clear the last command error. The controller reports errors in no other way."""
        return self._query_value("TE", "[@A-Z]")

    def _send_command(self, command: str) -> None:
        self._link.send_text(f"{self._address}{command}\r\n")
        if (code := self._pop_error_code()) != _SMC_NO_ERROR:
            cause = _SMC_COMMAND_ERRORS.get(code, f"error {code}")
            raise DeviceError(self._link.name, f"refused {command}: {cause}.")

    def _read_status(self) -> _SmcStatus:
        status_word = int(self._query_value("TS", "[0-9A-Fa-f]{6}"), 16)
        faults = [fault for bit, fault in enumerate(_SMC_FAULTS, 8) if status_word >> bit & 1]
        return _SmcStatus(faults, status_word & 0xFF)

    def is_homed(self) -> bool:
        return self._read_status().state_code not in _SMC_UNREFERENCED_STATES

    def start_homing(self) -> None:
        self._send_command("OR")

    def start_move(self, position: float) -> None:
        if self._read_status().state_code in _SMC_DISABLED_STATES:  # a stall disables the controller
            self._send_command("MM1")
        self._send_command(f"PA{position:.4f}")

    def is_moving(self) -> bool:
        faults, state_code = self._read_status()
        if state_code in _SMC_MOVING_STATES:
            return True
        if state_code == _SMC_READY_AFTER_HOMING:  # a linear stage may find home on a limit switch
            faults = [fault for fault in faults if fault not in _SMC_FAULTS[:2]]
        if state_code in _SMC_READY_STATES and not faults:
            return False
        cause = ", ".join(faults) or f"state {state_code:02X}"
        raise DeviceError(self._link.name, f"stopped with a fault ({cause}). Check that nothing blocks it.")

    def read_position(self) -> float:
        return float(self._query_value("TP", NUMBER_PATTERN))

    def stop_motion(self) -> None:
        self._link.send_text(f"{self._address}ST\r\n")
        self._pop_error_code()  # a stationary stage may reject the command


_ZABER_FAULTS = {"FS": "stalled", "FD": "driver off", "FE": "limit error"}
_ZABER_UNHOMED_FLAGS = frozenset({"WR", "WH"})  # no reference position; and a position that homing did not set


class _ZaberReply(NamedTuple):
    is_busy: bool
    warning_flag: str  # the one with the highest priority
    data: str


class ZaberStage(SerialDriver, Stage):
    """Zaber stages, in the ASCII protocol. Message IDs and checksums detect stale and corrupt lines."""

    def __init__(self, link: SerialLink, settings: SerialControllerSettings) -> None:
        super().__init__(link)
        self._address = settings.address
        self._axis = settings.axis
        self._message_ids = cycle(range(100))
        if isinstance(settings, SerialLinearStageSettings):
            assert settings.microstep_um is not None, "the settings require it for this driver"
            self._steps_per_unit = 1000 / settings.microstep_um
            self.identity = f"Zaber {self._address}, {settings.microstep_um:g} µm a microstep"
        else:
            steps_per_revolution = self._query_integer("get limit.cycle.dist")
            if steps_per_revolution <= 0:
                raise DeviceError(link.name, "is not a rotary stage: its limit.cycle.dist is 0.")
            self._steps_per_unit = steps_per_revolution / 360
            self.identity = f"Zaber {self._address}, {steps_per_revolution} microsteps a turn"
        min_steps, max_steps = self._query_integer("get limit.min"), self._query_integer("get limit.max")
        self.limits = min_steps / self._steps_per_unit, max_steps / self._steps_per_unit

    def _send_command(self, command: str, data_pattern: str = r"[\w .-]+") -> _ZaberReply:
        message_id = next(self._message_ids)
        body = f"{self._address} {self._axis} {message_id:02d} {command}".strip()
        checksum = -sum(body.encode()) & 0xFF
        unrelated_lines_pattern = r"(?:[@#!][ -~]*\r\n)*"
        reply_line_pattern = (
            rf"@{self._address:02d} {self._axis} {message_id:02d} (OK|RJ) (IDLE|BUSY) (\S\S) ({data_pattern}|[A-Z]+)"
            r"(?::[0-9A-Fa-f]{2})?\r\n"
        )
        reply = self._link.send_query(
            f"/{body}:{checksum:02X}\n", unrelated_lines_pattern + reply_line_pattern + unrelated_lines_pattern
        )
        reply_flag, status, warning_flag, data = reply.groups()
        if reply_flag == "RJ":
            raise DeviceError(self._link.name, f"refused '{command}': {data}.")
        return _ZaberReply(status == "BUSY", warning_flag, data)

    def _query_integer(self, command: str) -> int:
        return int(self._send_command(command, r"-?\d+").data)

    def is_homed(self) -> bool:
        return _ZABER_UNHOMED_FLAGS.isdisjoint(self._send_command("warnings").data.split())

    def start_homing(self) -> None:
        self._send_command("warnings clear")
        self._send_command("home")

    def start_move(self, position: float) -> None:
        self._send_command("warnings clear")  # a stall flag stays set until cleared
        self._send_command(f"move abs {round(position * self._steps_per_unit)}")

    def is_moving(self) -> bool:
        reply = self._send_command("")
        if reply.warning_flag.startswith("F"):
            cause = _ZABER_FAULTS.get(reply.warning_flag, reply.warning_flag)
            raise DeviceError(self._link.name, f"stopped with a fault ({cause}). Check that nothing blocks it.")
        return reply.is_busy

    def read_position(self) -> float:
        return self._query_integer("get pos") / self._steps_per_unit

    def stop_motion(self) -> None:
        self._send_command("stop")
