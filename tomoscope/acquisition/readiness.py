"""The checks and estimates that precede a scan."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tomoscope.acquisition.modalities import get_planner
from tomoscope.acquisition.rig import Rig
from tomoscope.acquisition.stages import validate_height
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.protocol import Protocol

_MIN_COMPRESSION_RATIO = 0.5  # lz4 compresses a noisy frame to about 0.6 of its size


@dataclass(frozen=True)
class Readiness:
    duration_s: float  # an estimate that excludes waits for cooling and for the injection
    bytes_needed: int  # before compression
    bytes_free: int
    faults: tuple[str, ...]  # each prevents the scan from starting
    warnings: tuple[str, ...]

    @property
    def ready(self) -> bool:
        return not self.faults


def check_modality(profile: Profile, protocol: Protocol) -> None:
    if protocol.modality != profile.modality:
        raise InputError(
            f"The protocol is for {protocol.modality.upper()}, but the rig '{profile.name}' is for "
            f"{profile.modality.upper()}."
        )


def validate_protocol(profile: Profile, protocol: Protocol) -> None:
    """Raise InputError for a protocol outside the profile's limits. No device is needed."""
    check_modality(profile, protocol)
    for height_mm in protocol.heights_mm:
        validate_height(profile, height_mm)
    get_planner(profile).validate_protocol(profile, protocol)


def find_device_faults(rig: Rig[Any], protocol: Protocol) -> list[str]:
    """Return the faults in the rig's latest status, and the settings that exceed a device's limits."""
    faults = [f"{name}: {device.text}" for name, device in rig.status.devices.items() if not device.ok]
    faults += rig.find_limit_faults(protocol) + get_planner(rig.profile).find_device_faults(rig, protocol)
    return [*dict.fromkeys(faults)]


def get_free_bytes(path: Path) -> int:
    """Return the free space of the file system that holds `path`, or its nearest existing parent."""
    absolute_path = path.absolute()
    existing_directory = next(filter(os.path.isdir, (absolute_path, *absolute_path.parents)))
    return shutil.disk_usage(existing_directory).free


def assess_readiness(rig: Rig[Any], protocol: Protocol, output: Path, stored_count: int = 0) -> Readiness:
    """Assess a validated protocol, of whose events `stored_count` are already stored. `output` need not exist."""
    planner = get_planner(rig.profile)
    pending_fraction = 1 - stored_count / protocol.event_count
    faults = find_device_faults(rig, protocol)
    warnings = []

    bytes_free = get_free_bytes(output)
    bytes_needed = round(pending_fraction * planner.estimate_raw_bytes(rig, protocol))
    disk_usage = f"The scan takes up to {bytes_needed / 1e6:,.0f} MB, and its disk has {bytes_free / 1e6:,.0f} MB free"
    if bytes_free < _MIN_COMPRESSION_RATIO * bytes_needed:
        faults.append(f"{disk_usage}: free some space, or choose another disk.")
    elif bytes_free < bytes_needed:
        warnings.append(f"{disk_usage}: it fits only if it compresses well.")
    warnings += planner.list_scan_warnings(rig, protocol)

    point_s = planner.estimate_point_s(rig.profile, protocol)
    phases = protocol.phases
    if any(phase.frames > 1 and 0 < phase.interval_s < 0.8 * point_s for phase in phases):
        warnings.append(
            f"A time point takes about {point_s:.2g} s, which is longer than the interval: some will be late."
        )
    final_wait_s = max(phases[-1].interval_s - point_s, 0)
    series_s = sum(phase.frames * max(phase.interval_s, point_s) for phase in phases) - final_wait_s
    initial_move_s = sum(
        axis.estimate_approach_s(targets[0]) for axis, targets in rig.list_axis_targets(protocol).items()
    )
    duration_s = initial_move_s + planner.estimate_preparation_s(rig.profile, protocol) + pending_fraction * series_s
    return Readiness(duration_s, bytes_needed, bytes_free, tuple(faults), tuple(warnings))
