"""Filter wheels on a serial port."""

import re

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import SerialWheelSettings
from tomoscope.drivers.devices import Wheel
from tomoscope.drivers.serial_link import SerialDriver, SerialLink

MAX_TRAVEL_PER_SLOT_S = 2.0


class Fw102cWheel(SerialDriver, Wheel):
    """Thorlabs FW102C and FW212C wheels. They echo each command, and send a prompt when it completes."""

    def __init__(self, link: SerialLink, settings: SerialWheelSettings) -> None:
        super().__init__(link)
        link.send_text("\r")  # terminates a partial command left by an earlier client
        link.discard_input()
        self.identity = self._send_command("*idn?", r"[ -~]+\r")
        self.slot_count = int(self._send_command("pcount?", r"\d+\r"))
        self._send_command("sensors=0")  # the position sensors' LEDs would illuminate the camera

    def _send_command(self, command: str, value_pattern: str = "", timeout_s: float | None = None) -> str:
        echo_pattern = rf">? ?{re.escape(command)}\r"
        result_pattern = rf"(?:Command error (\w+)[\r\n]+|({value_pattern}))"
        prompt_pattern = "(?:> ?| )"  # the device sometimes omits the >
        reply = self._link.send_query(f"{command}\r", echo_pattern + result_pattern + prompt_pattern, timeout_s)
        if reply[1]:
            raise DeviceError(self._link.name, f"refused '{command}' ({reply[1]}).")
        return reply[2].strip()

    def select_slot(self, slot: int) -> None:
        if not 1 <= slot <= self.slot_count:
            raise DeviceError(self._link.name, f"has {self.slot_count} slots, so there is no slot {slot}.")
        distance = abs(slot - self.read_slot())
        if distance:
            travel_s = MAX_TRAVEL_PER_SLOT_S * min(distance, self.slot_count - distance)
            self._send_command(f"pos={slot}", timeout_s=travel_s + self._link.settings.timeout_s)
            if (actual_slot := self.read_slot()) != slot:
                raise DeviceError(self._link.name, f"was sent to slot {slot} but is at slot {actual_slot}.")

    def read_slot(self) -> int:
        return int(self._send_command("pos?", r"\d+\r"))
