"""Errors that are reported to users. A message names the cause; programs test `code`, never the message."""

from typing import Literal

type ErrorCode = Literal[
    "general",
    "layout_required",  # a file of bare data needs a layout or a profile
    "stopped",  # the operator pressed Stop
    "connection_failed",  # one or more devices did not open
    "rig_in_use",  # another process holds the rig
    "light_unconfirmed",  # a light source did not confirm that it is off
    "light_cutoff",  # the light was switched off during a frame, after a heartbeat or readout timeout
    "interlock_open",
    "scan_incomplete",  # the scan ended early and can be resumed
    "calibration_required",
]


class TomoscopeError(Exception):
    """`problem` is the cause. `cli_hint` is a corrective action for the CLI, which `str` appends after a colon.

    Other clients show `problem` with a client-specific hint for `code`. Pickling preserves all three.
    """

    exit_status = 1

    def __init__(self, problem: str = "", *, code: ErrorCode = "general", cli_hint: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.code: ErrorCode = code
        self.cli_hint = cli_hint

    def __str__(self) -> str:
        return f"{self.problem}: {self.cli_hint}" if self.cli_hint else str(self.problem)


class InputError(TomoscopeError, ValueError):
    """An invalid profile, option or file."""

    exit_status = 2


class ScanError(TomoscopeError):
    """A scan failed, or its stored data is corrupt."""


class DeviceError(ScanError):
    """A device failed, rejected a command or timed out."""

    def __init__(self, device: str, problem: str, *, code: ErrorCode = "general") -> None:
        super().__init__(problem, code=code)
        self.args = (device, problem)  # pickle passes these to the constructor
        self.device = device

    def __str__(self) -> str:
        return f"{self.device}: {self.problem}"
