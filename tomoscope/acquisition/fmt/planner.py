"""Validation, estimates and header fields of an FMT scan."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from tomoscope.acquisition.fmt.exposure import MAX_TEST_EXPOSURE_MS, Shot
from tomoscope.acquisition.fmt.rig import FmtRig, resolve_stage_position, validate_shot
from tomoscope.acquisition.fmt.runner import FmtRunner, build_initial_shot, order_channels
from tomoscope.acquisition.fmt.timing import estimate_frame_s, estimate_transition_s
from tomoscope.acquisition.planner import Planner
from tomoscope.core.channels import CAMERA_CHANNELS, FLUORESCENCE, SILHOUETTE, CameraChannel
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import apply_geometry_calibration, find_dye_name
from tomoscope.core.instrument.profile import FmtProfile
from tomoscope.core.protocol import FmtProtocol, FrameEvent, Position, compute_uniform_angles_deg
from tomoscope.core.sample import DEFAULT_SILHOUETTE_COUNT, Sample
from tomoscope.drivers.connections import Connections
from tomoscope.storage.calibrations import load_current_calibration

_BYTES_PER_PIXEL = 2
_INSUFFICIENT_SILHOUETTE_COUNTS = (1, 2, 3, 4, 6)  # opposite views have the same outline


class FmtPlanner(Planner[FmtProfile, FmtProtocol, FmtRig]):
    runner_type = FmtRunner

    def create_rig(self, profile: FmtProfile, connections: Connections) -> FmtRig:
        return FmtRig(profile, connections)

    def normalise_protocol(self, profile: FmtProfile, protocol: FmtProtocol) -> FmtProtocol:
        """Normalise the dye names to the profile's keys, and clear `heights_mm` if it is the fixed laser height."""
        is_fixed_height = not profile.linear_stage and protocol.heights_mm == (profile.geometry.source_height_mm,)
        dyes = tuple(find_dye_name(dye, profile.dyes) or dye for dye in protocol.dyes)
        if is_fixed_height or dyes != protocol.dyes:
            return protocol.copy_with(dyes=dyes, heights_mm=() if is_fixed_height else protocol.heights_mm)
        return protocol

    def resolve_protocol(self, profile: FmtProfile, protocol: FmtProtocol, sample: Sample) -> FmtProtocol:
        if sample.shape == "cylinder" and max(protocol.heights_mm, default=0) >= sample.height_mm:
            raise InputError(
                f"The laser, {max(protocol.heights_mm):g} mm above the base, would miss the sample, which is "
                f"{sample.height_mm:g} mm tall: lower heights_mm."
            )
        if not sample.uses_silhouettes:
            return protocol
        if not protocol.silhouettes and (profile.backlight or sample.shape == "silhouettes"):
            protocol = protocol.copy_with(silhouettes=DEFAULT_SILHOUETTE_COUNT)
        if protocol.silhouettes in _INSUFFICIENT_SILHOUETTE_COUNTS:
            raise InputError(
                f"{protocol.silhouettes} silhouettes are too few for a body's shape: take 5, or 7 or more."
            )
        return protocol

    def validate_protocol(self, profile: FmtProfile, protocol: FmtProtocol) -> None:
        for shot in _list_typical_shots(profile, protocol):
            validate_shot(profile, shot)
        if protocol.silhouettes:
            validate_shot(profile, Shot(SILHOUETTE, protocol.max_exposure_ms))
        for angle_deg in (*protocol.angles_deg, *compute_uniform_angles_deg(protocol.silhouettes)):
            resolve_stage_position(profile, angle_deg)

    def estimate_preparation_s(self, profile: FmtProfile, protocol: FmtProtocol) -> float:
        silhouettes = [Shot(SILHOUETTE, angle_deg=angle) for angle in compute_uniform_angles_deg(protocol.silhouettes)]
        shots = [Shot(), *silhouettes]
        for shot in _list_typical_shots(profile, protocol):
            if shot.em_gain > 1 or protocol.exposures[shot.channel].exposure_ms is None:
                shots.append(replace(shot, exposure_ms=min(shot.exposure_ms, MAX_TEST_EXPOSURE_MS), em_gain=1))
            shots += [replace(shot, dark=True)] * protocol.darks
        return _estimate_sequence_s(profile, shots)

    def estimate_event_s(self, profile: FmtProfile, protocol: FmtProtocol, event: FrameEvent) -> float:
        return self.estimate_point_s(profile, protocol) / protocol.frames_per_point

    def estimate_point_s(self, profile: FmtProfile, protocol: FmtProtocol) -> float:
        """A point follows the preparation or, in a series, the last position. Both end with the fluorescence."""
        shots = [
            _build_typical_shot(profile, protocol, FLUORESCENCE, protocol.positions[-1 if protocol.frames > 1 else 0])
        ]
        for position in protocol.positions:
            channels = order_channels(protocol, position, shots[-1].channel)
            shots += [_build_typical_shot(profile, protocol, channel, position) for channel in channels]
        return _estimate_sequence_s(profile, shots)

    def estimate_raw_bytes(self, rig: FmtRig, protocol: FmtProtocol) -> int:
        frame_count = (
            protocol.event_count
            + len(CAMERA_CHANNELS) * protocol.darks * (len(protocol.dyes) or 1)
            + protocol.silhouettes
        )
        row_count, column_count = rig.camera.shape
        return frame_count * row_count * column_count * _BYTES_PER_PIXEL

    def build_header_fields(self, rig: FmtRig, protocol: FmtProtocol) -> dict[str, Any]:
        calibration = load_current_calibration(rig.profile, rig.identities)
        return {"geometry": apply_geometry_calibration(rig.profile.geometry, calibration), "calibration": calibration}

    def list_scan_warnings(self, rig: FmtRig, protocol: FmtProtocol) -> list[str]:
        if rig.status.cooled is not False:
            return []
        action = "will wait for it" if protocol.wait_for_cooling else "will not wait for it"
        return [f"The camera is at {rig.status.devices['camera'].text}; the scan {action}."]

    def list_rig_warnings(self, rig: FmtRig) -> list[str]:
        if rig.status.cooled is not False:
            return []
        return ["camera: is not yet cold. A scan waits for it; an open window keeps it cold between scans."]


def _build_typical_shot(profile: FmtProfile, protocol: FmtProtocol, channel: CameraChannel, position: Position) -> Shot:
    """Auto-exposure is assumed to select a fifth of `max_exposure_ms` for excitation, and otherwise EM gain too."""
    shot = build_initial_shot(protocol, channel, position)
    if protocol.exposures[channel].exposure_ms is not None:
        return shot
    if channel == FLUORESCENCE:
        return replace(shot, em_gain=profile.camera.max_em_gain)
    return replace(shot, exposure_ms=max(shot.exposure_ms / 5, min(shot.exposure_ms, profile.camera.min_exposure_ms)))


def _list_typical_shots(profile: FmtProfile, protocol: FmtProtocol) -> list[Shot]:
    """Return a shot for each dye and channel, at the first height and angle."""
    return [
        _build_typical_shot(profile, protocol, channel, position)
        for position in protocol.positions[: len(protocol.dyes) or 1]
        for channel in protocol.channels
    ]


def _estimate_sequence_s(profile: FmtProfile, shots: list[Shot]) -> float:
    """Estimate the duration of all but the first of `shots`, which gives the rig's initial state."""
    return sum(
        estimate_transition_s(profile, previous_shot, shot) + estimate_frame_s(profile, shot)
        for previous_shot, shot in pairwise(shots)
    )
